"""Evaluate top-k recommendations against held-out interactions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.data.base.batch import Batch, BatchLoader
from fieldwise.data.encoding.target import Target
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.errors import DataError, FieldwiseError
from fieldwise.model.exclusions import Exclusions, IdIndex, build_exclusions, compute_column_keys
from fieldwise.model.model import Model
from fieldwise.model.ranking import Catalogue, RankedItems
from fieldwise.model.top_k import DEFAULT_K, check_k
from fieldwise.model.wrappers import FittedEstimator, unwrap_model
from fieldwise.training.group_metrics import TopKHits
from fieldwise.training.group_metrics import compute_top_k_metrics as compute_top_k_metrics
from fieldwise.training.metrics import Record, compute_means
from fieldwise.training.popularity import (
    Popularity,
    count_items,
    rank_by_popularity,
    read_training_counts,
)


@dataclass(frozen=True, slots=True, eq=False)
class EvaluatedLists:
    """A top-k list for each held-out context."""

    k: int
    hits: TopKHits
    coverage: float  # The fraction of the catalogue's ids that are in some list.

    def compute_metrics(self) -> Record:
        means = compute_means(self.hits.compute_group_values(self.k))
        return means | {f"coverage@{self.k}": self.coverage}


class RetrievalTask:
    """Held-out interactions, with the contexts and the exclusions that every method is given.

    The first of `models` defines the labels and the id columns. Contexts are distinct in the
    columns that any of them reads. The other arguments are those of `evaluate_ranking`.
    """

    def __init__(
        self,
        models: Sequence[Model],
        data: Any,
        items: Any,
        exclude: Any = None,
        *,
        context_id: str | None = None,
        label: str | None = None,
    ) -> None:
        self._target = models[0].target
        self._label = label
        self._exclude = list(exclude) if isinstance(exclude, Iterator) else exclude
        catalogue = models[0].catalogue(items)
        self.item_ids = catalogue.ids
        if not len(self.item_ids.keys):
            raise DataError(f"{catalogue.items.name} has no rows. Give the items to rank.")
        others = (model.catalogue(catalogue, catalogue.item_id) for model in models[1:])
        self.catalogues = [catalogue, *others]

        self.table = table = InMemoryTable(data, "The data")
        if table.has_entries:
            raise DataError(
                f"{table.name} has sparse entries. Give a table of contexts and item ids."
            )
        self._rows = _find_positive_rows(table, self._target, label)
        if not len(self._rows):
            raise DataError(f"{table.name} has no positive row. Give the held-out interactions.")

        trained_ids = [model.target.context_id for model in models]
        self._context_id = context_id or _find_first_column(table, trained_ids)
        context_columns = _find_context_columns(
            table,
            input_columns=[
                name for each in self.catalogues for name in each.context_encoder.columns
            ],
            item_columns=catalogue.items.first_batch.names,
            context_id=self._context_id,
        )
        self.contexts, self._row_contexts = _deduplicate_contexts(
            table, self._rows, context_columns
        )
        self._context_index = catalogue.build_context_index(self.contexts, self._context_id)
        self._excludes_pairs = False  # `_build_exclusions` sets it.
        self._exclusions = self._build_exclusions(self.item_ids)

    def _build_exclusions(self, item_ids: IdIndex) -> Exclusions:
        def index_contexts(exclude: Batch) -> IdIndex:
            find_item_column = item_ids.table.first_batch.find_column
            self._excludes_pairs = any(find_item_column(name) is None for name in exclude.names)
            return self._context_index

        return build_exclusions(self._exclude, index_contexts, item_ids)

    @property
    def clusters(self) -> Int64Array | None:
        """The key of each context's id, if one is named. A user's contexts are not independent."""
        return self._context_index.keys if self._context_id else None

    def _evaluate_lists(
        self, chunks: Iterable[RankedItems], item_ids: IdIndex, k: int
    ) -> EvaluatedLists:
        row_items = self.table.compute_keys(item_ids.column, item_ids.numeric_keys)[self._rows]
        contexts, ranks, items = np.hstack(
            [(chunk.contexts, chunk.ranks, item_ids.keys[chunk.items]) for chunk in chunks]
        )
        hits = TopKHits((contexts, ranks, items), (self._row_contexts, row_items))
        coverage = len(np.unique(items)) / len(np.unique(item_ids.keys))
        return EvaluatedLists(k, hits, coverage)

    def evaluate_catalogue(self, catalogue: Catalogue, k: int) -> EvaluatedLists:
        """Evaluate the lists of one of `catalogues`."""
        item_ids = catalogue.ids
        is_first = item_ids is self.item_ids
        exclusions = self._exclusions if is_first else self._build_exclusions(item_ids)
        return self._evaluate_lists(catalogue.rank(self.contexts, k, exclusions), item_ids, k)

    def evaluate_popularity(self, popularity: Popularity, k: int) -> EvaluatedLists:
        n_contexts = len(self.contexts)
        chunks = rank_by_popularity(popularity, self.item_ids, n_contexts, k, self._exclusions)
        return self._evaluate_lists(chunks, self.item_ids, k)

    @cached_property
    def popularity(self) -> Popularity | None:
        """The best available counts of past positives. They never come from the held-out rows.

        The training counts of a model of labeled rows include its negatives, so they come last.
        """
        training_counts = read_training_counts(self.catalogues[0])
        if training_counts is not None and self._target.item_columns:
            return Popularity("training positives", training_counts)
        if self._excludes_pairs and (counts := self._count_excluded_positives()).any():
            return Popularity("excluded pairs", counts)
        return None if training_counts is None else Popularity("training rows", training_counts)

    def _count_excluded_positives(self) -> Float64Array:
        table = InMemoryTable(self._exclude, "exclude")
        label = _find_first_column(table, [self._label])
        try:
            rows = _find_positive_rows(table, self._target, label)
        except DataError:  # Exclusions require no labels, so invalid ones are not an error.
            rows = np.arange(len(table))
        # A table of two columns may be matched by position.
        column = _find_first_column(table, [self.item_ids.column]) or table.first_batch.names[-1]
        keys = table.compute_keys(column, self.item_ids.numeric_keys)
        return count_items(keys[rows], self.item_ids)


def check_item_arguments(
    items: Any, exclude: Any, context_id: str | None, *, weight: str | None, group: str | None
) -> None:
    """Raise `FieldwiseError` if arguments for a catalogue are mixed with those for labeled rows."""
    if items is not None and (weight or group):
        raise FieldwiseError("items cannot be combined with weight or group. Remove one.")
    if items is None and (exclude is not None or context_id):
        raise FieldwiseError("`exclude` and `context_id` require `items`. Give the catalogue.")


def evaluate_ranking(
    model: Model | FittedEstimator,
    data: Any,
    items: Any,
    k: int = DEFAULT_K,
    exclude: Any = None,
    *,
    context_id: str | None = None,
    label: str | None = None,
) -> dict[str, Any]:
    """Return the model's top-k metrics on held-out rows of a context and an item id.

    They are recall, NDCG, MRR, MAP, hit rate and coverage. `most_popular` has the same for lists
    of the most popular items, and the `source` of the counts. It is None if there are no counts.

    Parameters
    ----------
    model : Model
        Any model that can recommend.
    data : frame or path
        The held-out rows. Those that are equal in all context columns share one list.
    items : frame, list of dict, path or Catalogue
        The items to rank.
    k : int, default 10
        The length of each list.
    exclude : list or table, optional
        Items to omit, as in `Model.recommend`.
    context_id : str, optional
        The context column that a table of `exclude` refers to.
    label : str, optional
        The label's column; by default, that of training. If the rows have it, and the model is a
        classifier or a ranker, only the positive rows count.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> items = clicks.select("c1").unique()
    >>> fieldwise.evaluate_ranking(model, clicks, items, k=10)["recall@10"]
    1.0
    """
    model = unwrap_model(model)
    check_k(k)
    task = RetrievalTask([model], data, items, exclude, context_id=context_id, label=label)
    metrics = task.evaluate_catalogue(task.catalogues[0], k).compute_metrics()
    baseline = None
    if popularity := task.popularity:
        baseline_metrics = task.evaluate_popularity(popularity, k).compute_metrics()
        baseline = {"source": popularity.source, **baseline_metrics}
    return {"contexts": len(task.contexts), **metrics, "most_popular": baseline}


def _find_first_column(table: InMemoryTable, names: Iterable[str | None]) -> str | None:
    """Return the first of `names` that is a column of `table`."""
    find_column = table.first_batch.find_column
    return next((name for name in names if name and find_column(name) is not None), None)


def _find_positive_rows(table: InMemoryTable, target: Target, label: str | None) -> Int64Array:
    """Return the indices of the rows with a label above 0, or of all rows if there is no label."""
    target = replace(target, column=label or target.column)
    has_negatives = target.loss.is_classification or target.loss.is_ranking
    if label or (has_negatives and table.first_batch.find_column(target.column) is not None):
        labels = np.concatenate([target.read_labels(batch) for batch in table.batches])
        return np.flatnonzero(labels > 0)
    return np.arange(len(table))


def _find_context_columns(
    table: InMemoryTable,
    input_columns: Iterable[str],
    item_columns: Iterable[str],
    context_id: str | None,
) -> list[str]:
    """Return the columns of `table` that are `context_id`, or inputs that the items lack."""
    batch = table.first_batch
    indices = {batch.find_column(name) for name in input_columns}
    indices -= {batch.find_column(name) for name in item_columns}
    if context_id:
        indices.add(batch.get_column_index(context_id))
    columns = [name for index, name in enumerate(batch.names) if index in indices]
    if not columns:
        raise DataError(
            f"{table.name} has no context column that the items lack. "
            "Give only item columns as items."
        )
    return columns


def _deduplicate_contexts(
    table: InMemoryTable, rows: Int64Array, columns: Sequence[str]
) -> tuple[InMemoryTable, Int64Array]:
    """Return the distinct contexts of `rows` in order of appearance, and each row's index there."""
    column_keys = [
        np.concatenate([compute_column_keys(batch, column) for batch in table.batches])
        for column in columns
    ]
    _, first_indices, row_codes = np.unique(
        np.column_stack(column_keys)[rows], return_index=True, return_inverse=True, axis=0
    )
    sorted_first_indices = np.sort(first_indices)
    contexts = InMemoryTable(_TableSubset(table, rows[sorted_first_indices], columns), table.name)
    return contexts, np.searchsorted(sorted_first_indices, first_indices)[row_codes.ravel()]


@dataclass(frozen=True, eq=False)
class _TableSubset:
    """A `Source` of some rows and columns of `table`."""

    table: InMemoryTable
    rows: Int64Array  # In increasing order.
    columns: Sequence[str]

    @property
    def name(self) -> str:
        return self.table.name

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        first_row = 0
        for batch in self.table.batches:
            yield partial(self._select_from_batch, batch, first_row)
            first_row += len(batch)

    def _select_from_batch(self, batch: Batch, first_row: int) -> Batch:
        start, stop = np.searchsorted(self.rows, [first_row, first_row + len(batch)])
        selected = batch.take(self.rows[start:stop] - first_row)
        return replace(
            selected,
            names=self.columns,
            read_column_at=lambda index: selected.read_column(self.columns[index]),
        )
