"""What a model is compared with: the options that select it, its interface, and another model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol, get_args

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.base.batch import Batch, Source
from fieldwise.errors import DataError, FieldwiseError
from fieldwise.model.model import Model
from fieldwise.training.analysis.scored_rows import ScoredRows
from fieldwise.training.differences import DifferenceTest
from fieldwise.training.metrics import Record

# Predictions in the label's units, scores before the inverse link, predictions for one unit of
# exposure, or scores that only order rows.
ScoreScale = Literal["prediction", "raw", "rate", "rank"]
# `training.evaluation.iter_labeled_scores`, with a model, a source, `label` and `n_jobs`.
ScoreRows = Callable[..., Iterator[tuple[Batch, Float64Array, Float64Array, Float64Array | None]]]


@dataclass(frozen=True, slots=True, eq=False)
class BaselineOptions:
    """The arguments `against` and `against_*` of `evaluate`."""

    model: Model | None = None
    scores: Any = None
    column: str | None = None
    scale: ScoreScale | None = None
    scored_class: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model | None):
            raise FieldwiseError(
                f"`against` is a {type(self.model).__name__}; expected a model. Load a model file "
                "with fieldwise.load, or pass another tool's scores as `against_scores`."
            )
        if self.model is not None and self.has_scores:
            raise FieldwiseError(
                "`against` cannot be combined with `against_scores` or `against_column`. "
                "Give one baseline."
            )
        if not self.has_scores and (self.scale is not None or self.scored_class is not None):
            raise FieldwiseError(
                "`against_scale` and `against_class` describe another tool's scores. "
                "Give `against_scores` or `against_column`."
            )
        if self.scale not in (None, *get_args(ScoreScale)):
            raise FieldwiseError(
                f"`against_scale` is {self.scale!r}. Use one of {', '.join(get_args(ScoreScale))}."
            )

    @property
    def has_scores(self) -> bool:
        return self.scores is not None or self.column is not None

    def reject_scores(self) -> None:
        """Raise `FieldwiseError` if there are scores, which a catalogue cannot be ranked by."""
        if self.has_scores:
            raise FieldwiseError(
                "`items` ranks a whole catalogue, but `against_scores` and `against_column` have "
                "scores only for the evaluated rows. Compare labeled slates with `group`."
            )


class Baseline(Protocol):
    """Scores for the evaluated rows, which are read in step with them."""

    @property
    def has_common_loss(self) -> bool:
        """False if only the order of the scores is comparable with the model's."""

    def read_scores(self, batch: Batch, rows: ScoredRows) -> Float64Array:
        """Return the scores of the next batch, of which `rows` has the labels and the weights."""

    def finalize_scores(self, rows: ScoredRows, test: DifferenceTest) -> Float64Array:
        """Validate the `baseline_scores` of all rows, and return those to compare with."""

    def describe_scores(self) -> Record:
        """After `finalize_scores`, return any keys that the result of `evaluate` gains."""


class ModelBaseline:
    """Another model, which makes its own pass over `source`."""

    def __init__(
        self,
        model: Model,
        other: Model,
        source: Source,
        score_rows: ScoreRows,
        *,
        label: str | None,
        group: str | None,
        n_jobs: int | None,
    ) -> None:
        loss = model.target.loss
        self.has_common_loss = loss == other.target.loss and not loss.is_ranking
        if not (self.has_common_loss or group):
            tasks = f"tasks: {model.target.task!r} and {other.target.task!r}"
            raise FieldwiseError(
                f"The models have different {'losses' if loss.name == other.target.task else tasks}"
                ". Compare their rankings with `group` or `items`, or pass the baseline's "
                "predictions as `against_scores`."
            )
        self._source_name = source.name
        self._results: Iterator[tuple[Float64Array | None, Float64Array]]
        if self.has_common_loss:
            batches = score_rows(other, source, label or model.target.column, n_jobs=n_jobs)
            self._results = ((labels, scores) for _, labels, scores, _ in batches)
        else:
            self._results = (
                (None, other.target.compute_scores(raw_scores))
                for batch, raw_scores in other.score_batches(source, n_jobs)
                if len(batch)
            )

    def read_scores(self, batch: Batch, rows: ScoredRows) -> Float64Array:
        labels, scores = next(self._results)
        if labels is not None and not np.array_equal(labels, rows.labels):
            raise DataError(
                f"The two models read the labels of {self._source_name} differently. "
                "Compare models trained with the same classes, `pos_label` and `threshold`."
            )
        return scores

    def finalize_scores(self, rows: ScoredRows, test: DifferenceTest) -> Float64Array:
        next(self._results, None)  # Ends the pass, and so its threads.
        assert rows.baseline_scores is not None
        return rows.baseline_scores

    def describe_scores(self) -> Record:
        return {}
