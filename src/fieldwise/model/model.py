"""`Model`, the public interface for scoring, ranking, explaining, saving and loading."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import starmap
from operator import methodcaller
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from fieldwise.arrays import Float64Array, Tensors
from fieldwise.data.base.batch import Batch, map_batches
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.target import Target
from fieldwise.data.readers.files import expose_outer_keys, limit_read_ahead, open_source
from fieldwise.limits import MAX_VALUE
from fieldwise.links import SCALAR_OPS, Link
from fieldwise.locations.paths import PathOrUrl, is_path, parse_location
from fieldwise.model.explanation.contributions import Decomposer
from fieldwise.model.explanation.frames import compute_importance, explain_rows
from fieldwise.model.family import FamilyName, get_family
from fieldwise.model.file import (
    ModelContents,
    read_model,
    read_model_from_bytes,
    read_model_from_file,
    write_model,
    write_model_to_bytes,
)
from fieldwise.model.parameters import Parameters
from fieldwise.model.quantization import Bits
from fieldwise.model.ranking import Catalogue
from fieldwise.model.scorer import Scorer
from fieldwise.system import resolve_thread_count


@dataclass(eq=False, repr=False)
class Model:
    """A trained model, as `fit` and `load` return it, and as an estimator's `model_`.

    Scoring does not modify a model, so any number of threads may share one. A model pickles as
    the bytes of its model file, so later releases can unpickle it.

    Parameters
    ----------
    encoder : Encoder
        Converts raw rows to features.
    parameters : object
        The weights: `bias`, `linear` and `factors`.
    target : object
        The `task`, the `classes` and the conversion of scores to predictions.
    family : {"ffm", "fm", "poly2", "linear"}, default "ffm"
        The form of the interaction term.
    training : dict
        The chosen settings, the `history` of the epochs, and the validation `metrics`.
    state : dict of arrays
        What an update needs besides the weights.
    source_path : path, optional
        The file that the model was loaded from.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> model.family, model.training["rows"]
    ('ffm', 200)
    """

    # A pickle records the class's module. The public one remains valid if this file moves.
    __module__ = "fieldwise"

    encoder: Encoder
    parameters: Parameters
    target: Target
    family: FamilyName = "ffm"
    training: dict[str, Any] = field(default_factory=dict)  # Chosen settings and epoch history.
    state: Tensors = field(default_factory=dict)  # Required to resume training.
    # The file that it was loaded from. Nothing written from the model has wider permissions.
    source_path: Path | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _ = self.scorer  # Raises ValueError if the parameters do not match the encoder.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in Scorer.__dataclass_fields__:
            self._clear_cached_properties()

    def __repr__(self) -> str:
        return (
            f"<Model: {self.target.task} {self.family}, {self.encoder.n_fields} fields, "
            f"{self.encoder.n_features:,} features, {self.parameters.n_factors} factors>"
        )

    @cached_property
    def scorer(self) -> Scorer:
        """The same object until `encoder`, `parameters`, `target` or `family` is assigned."""
        return Scorer(self.encoder, self.parameters, self.target, get_family(self.family))

    @cached_property
    def _link(self) -> Link:
        return self.target.loss.link  # Cached for the latency of `predict_one`.

    @cached_property
    def decomposer(self) -> Decomposer:
        """Cached like `scorer`, because centering reads the weights of every feature."""
        return Decomposer(self.scorer)

    def _clear_cached_properties(self) -> None:
        for name in "scorer", "_link", "decomposer":
            vars(self).pop(name, None)

    # Scoring.

    def compute_raw_scores(self, batch: Batch, threads: int = 1) -> Float64Array:
        """Return the raw scores of a batch, which `target` converts to scores or predictions."""
        rows = self.encoder.encode(batch)
        self.encoder.warn_about_drift(rows, batch)
        return self.parameters.score_unchecked(self.scorer.transform_rows(rows), threads)

    def score_batches(
        self, data: Any, n_jobs: int | None = None
    ) -> Iterator[tuple[Batch, Float64Array]]:
        """Yield each batch of `data` with its raw scores, in input order."""
        return map_batches(
            lambda batch: (self.encoder.align_columns(batch), self.compute_raw_scores(batch)),
            expose_outer_keys(self.encoder.open_source(data)),
            resolve_thread_count(n_jobs),
        )

    def predict(self, data: Any, n_jobs: int | None = None) -> Float64Array:
        """Return probabilities of the positive class, or values for a regressor.

        If the model has an exposure column, `data` needs it too, and it multiplies the prediction.

        Parameters
        ----------
        data : frame, array, stream or path
            A pandas or Polars frame, an array, a sparse matrix, a list of dicts, a dict of columns,
            a stream of frames, or a path or URL. Columns are matched by name.
        n_jobs : int, optional
            The number of threads. By default, the cores that the process may use.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> model.predict(clicks).shape
        (200,)
        """
        batches = self.score_batches(limit_read_ahead(open_source(data)), n_jobs)
        chunks = starmap(self.target.compute_batch_predictions, batches)
        return np.concatenate([np.empty(0), *chunks])

    def decision_function(self, data: Any, n_jobs: int | None = None) -> Float64Array:
        """Return the scores before the inverse link, such as a classifier's logits.

        With a Poisson or Tweedie loss, a score is the log of the prediction for an exposure of 1.

        Parameters
        ----------
        data : frame, array, stream or path
            As in `predict`.
        n_jobs : int, optional
            The number of threads. By default, the cores that the process may use.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> model.decision_function(clicks).shape
        (200,)
        """
        batches = self.score_batches(limit_read_ahead(open_source(data)), n_jobs)
        chunks = [raw_scores for _, raw_scores in batches]
        return self.target.compute_scores(np.concatenate([np.empty(0), *chunks]))

    def predict_records(self, records: Sequence[Mapping[Any, Any]]) -> Float64Array:
        """Return the result of `predict` for a short list of dicts, with far less overhead.

        Parameters
        ----------
        records : sequence of dict
            Each maps column names to values.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> model.predict_records([{"c0": 1, "c1": 2}, {"c0": 3, "c1": None}]).shape
        (2,)
        """
        if not records:
            return np.empty(0)
        rows = self.encoder.encode_records(records)
        self.encoder.warn_about_drift(rows, records)
        rows = self.scorer.transform_rows(rows)
        predictions = self.target.compute_predictions(self.parameters.score_unchecked(rows))
        if self.target.exposure is None:
            return predictions
        exposures = self._get_exposures(records)
        return predictions * exposures if exposures else self.predict(list(records), n_jobs=1)

    def _get_exposures(self, records: Sequence[Mapping[Any, Any]]) -> list[float]:
        """Return an empty list if an exposure needs `predict`, which parses or rejects it."""
        exposures: list[Any] = [record.get(self.target.exposure) for record in records]
        is_valid = all(isinstance(x, (int, float)) and 0 <= x <= MAX_VALUE for x in exposures)
        return exposures if is_valid else []

    def predict_one(self, row: Mapping[Any, Any]) -> float:
        """Return the prediction for one row, with the least latency.

        Parameters
        ----------
        row : dict
            Maps column names to values.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> 0 < model.predict_one({"c0": 1, "c1": 2}) < 1
        True
        """
        rows = self.encoder.encode_records((row,))
        if not self.scorer.family.keeps_fields:  # Otherwise, the call would return `rows`.
            rows = self.scorer.transform_rows(rows)
        raw_score = self.parameters.score_unchecked(rows).item()
        prediction = self._link.apply_inverse(self.target.compute_scores(raw_score), SCALAR_OPS)
        if self.target.exposure is None:
            return prediction
        exposures = self._get_exposures((row,))
        return prediction * exposures[0] if exposures else self.predict([row], n_jobs=1).item()

    # Ranking.

    def catalogue(self, items: Any, item_id: str | None = None) -> Catalogue:
        """Precompute the item vectors for ranking, and return them as a `Catalogue`.

        A model of positives needs its item columns. For another model, the columns that `items`
        lacks belong to the context. Of several rows with one id, the last counts.

        Parameters
        ----------
        items : frame, list of dict, path or Catalogue
            A catalogue of this model is returned unchanged. One of another model is rebuilt.
        item_id : str, optional
            The id column. A model of positives has its own, and otherwise it is inferred.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> model.catalogue([{"c1": 1}, {"c1": 2}])
        <Catalogue: 2 items, by 'c1'>
        """
        if isinstance(items, Catalogue) and items.scorer is self.scorer and not item_id:
            return items
        return Catalogue(self.scorer, items, item_id)

    def recommend(
        self,
        context: Any,
        items: Any,
        k: int = 10,
        exclude: Any = None,
        *,
        context_id: str | None = None,
        request_id: str | None = None,
        candidates: Any = None,
        filter: Mapping[str, Any] | None = None,
        exclude_columns: str | Sequence[str] | None = None,
    ) -> Any:
        """Return the top `k` rows of `items`, best first, with their predictions as `score`.

        The result is a pandas frame if `items` is one, and otherwise a Polars frame. For several
        contexts, it starts with the columns `request_id` if given, `context_id` and `rank`.

        Parameters
        ----------
        context : dict, frame or path
            One context as a dict, or a table of contexts.
        items : frame, list of dict, path or Catalogue
            Any argument or result of `catalogue`.
        k : int, default 10
            The length of each list.
        exclude : list or table, optional
            Items to omit: ids for all contexts, a list of ids for each context, or a table of
            item ids with `context_id` or `request_id`.
        context_id : str, optional
            The default is that of a model of positives, or else the first context column that
            the model uses.
        request_id : str, optional
            A context column that distinguishes the requests of one `context_id`.
        candidates : list or table, optional
            The only items to rank, in any form of `exclude`.
        filter : dict, optional
            Maps item columns to a value, a list of values, or operators with their operands:
            `{"in_stock": True, "brand": ["a", "b"], "price": {">=": 5, "<": 20}}`.
        exclude_columns : str or sequence of str, optional
            Context columns that hold further ids to omit.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> model.recommend({"c0": 1}, [{"c1": 1}, {"c1": 2}], exclude=[1])["c1"].to_list()
        [2]
        """
        return self.catalogue(items).recommend(
            context,
            k,
            exclude,
            context_id,
            request_id=request_id,
            candidates=candidates,
            filter=filter,
            exclude_columns=exclude_columns,
        )

    # Explaining.

    def explain(self, data: Any, top: int | None = None) -> Any:
        """Split each row's `decision_function` into parts, the largest first and the bias last.

        The result has a row for each part, with the columns `row`, `kind`, `part` (the field
        names), `value` (the fields' values) and `contribution`.

        Parts are relative to the mean training row, whose score is the bias. A value that has no
        feature of its own is marked "(unseen)". A result that is too large raises `DataError`.

        Parameters
        ----------
        data : dict, frame or path
            One row as a dict, or a table.
        top : int, optional
            The parts beyond this many are summed into one, named "rest".

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> sorted(model.explain({"c0": 1, "c1": 2})["kind"])
        ['bias', 'field', 'field', 'pair']
        """
        return explain_rows(self.decomposer, data, top)

    def importance(self, data: Any) -> Any:
        """Rank fields and pairs by the standard deviation of their contributions over `data`.

        Parameters
        ----------
        data : frame or path
            Rows that are typical of those that the model will score.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> model.importance(clicks).columns
        ['kind', 'part', 'importance', 'share', 'mean']
        """
        return compute_importance(self.decomposer, data)

    # Serialization.

    def save(self, path: PathOrUrl | IO[bytes]) -> None:
        """Write the model file, which `fieldwise.load` reads.

        Parameters
        ----------
        path : str, path or binary file object
            A path or a URL is replaced atomically.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> model.save("clicks.fw")
        """
        write_model(
            self.scorer, self.training, self.state, path, permissions_source=self.source_path
        )

    def to_bytes(self) -> bytes:
        """Return the bytes that `save` writes.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> type(model.to_bytes())
        <class 'bytes'>
        """
        return write_model_to_bytes(self.scorer, self.training, self.state)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read the bytes of a model file, with the checks of `fieldwise.load`.

        Parameters
        ----------
        data : bytes
            The result of `to_bytes`, or the content of a model file.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> fieldwise.Model.from_bytes(model.to_bytes()).family
        'ffm'
        """
        return cls(**_unpack_contents(read_model_from_bytes(data)))

    def __reduce__(self) -> tuple[Callable[[Any], Any], tuple[type[Self]]]:
        # Not the bound method `from_bytes`: cloudpickle, which Ray and joblib use, would embed
        # its bytecode and the names of internal modules.
        return methodcaller("from_bytes", self.to_bytes()), (type(self),)

    # Without these two methods, `copy` would use `__reduce__`, which shares no arrays, rejects
    # non-finite weights and converts `training` to JSON.

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        copied._clear_cached_properties()
        return copied

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = self.__copy__()
        vars(copied).update(deepcopy(dict(vars(copied)), memo))
        return copied


def strip_for_serving(model: Model) -> Model:
    """Return a model with the same scores, without training state or the text of any value."""
    encoder = model.encoder
    if encoder.has_vocabulary:
        encoder = replace(encoder, vocabulary=encoder.get_vocabulary().remove_texts())  # type: ignore[type-var]
    return replace(model, encoder=encoder, state={})


def save_for_serving(model: Model, path: PathOrUrl, bits: Bits = 32) -> None:
    """Write a smaller model file, without training state or the text of any value.

    Parameters
    ----------
    model : Model
        The model to write.
    path : str or path
        The output file or URL, which is replaced atomically.
    bits : {32, 16, 8}, default 32
        The precision of the stored weights.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> from fieldwise.interop import save_for_serving
    >>> save_for_serving(model, "small.fw", bits=8)
    >>> fieldwise.load("small.fw").state
    {}
    """
    model = strip_for_serving(model)
    write_model(model.scorer, model.training, model.state, path, bits, model.source_path)


def load(path: PathOrUrl | IO[bytes] | bytes, mmap: bool = False) -> Model:
    """Read a model file, and return its `Model`.

    Parameters
    ----------
    path : str, path, binary file object or bytes
        A path, a URL, or the content of the file.
    mmap : bool, default False
        Whether processes that load the same local file share its weights. It must then not be
        modified in place while the model is in use. Replacing it, as `save` does, is safe.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> model.save("clicks.fw")
    >>> fieldwise.load("clicks.fw").predict(clicks).shape
    (200,)
    """
    if isinstance(path, (bytes, bytearray, memoryview)):
        return Model.from_bytes(path)
    if not is_path(path):
        return Model(**_unpack_contents(read_model_from_file(path)))
    location = parse_location(path)
    source_path = location.absolute() if isinstance(location, Path) else None
    return Model(**_unpack_contents(read_model(location, mmap)), source_path=source_path)


def _unpack_contents(contents: ModelContents) -> dict[str, Any]:
    """Return the keyword arguments of `Model`."""
    scorer = contents.scorer
    return {
        "encoder": scorer.encoder,
        "parameters": scorer.parameters,
        "target": scorer.target,
        "family": scorer.family.name,
        "training": contents.training,
        "state": contents.state,
    }
