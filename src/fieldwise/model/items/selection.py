"""Combine candidates, a filter and exclusions into the items that each context may get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from typing import Any, TypedDict

import numpy as np

from fieldwise.arrays import Float32Array, Int64Array
from fieldwise.data.base.batch import Batch
from fieldwise.data.readers.frames import get_library_name
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.errors import DataError
from fieldwise.kernels.parsing.cells import MISSING_KEY
from fieldwise.model.exclusions import (
    IdIndex,
    ItemSets,
    PairedItems,
    SharedItems,
    build_item_sets,
    compute_column_keys,
    convert_scalars,
    has_columns,
    read_list_keys,
)
from fieldwise.model.items.filters import Predicate

# A chunk of contexts is scored on the union of its candidates, so the work is quadratic in its
# size. At this size, that work is less than the work of gathering the candidates.
PAIRED_CHUNK_CONTEXTS = 32


class SelectionOptions(TypedDict, total=False):
    """The keyword arguments of `Model.recommend` that `Catalogue` shares."""

    request_id: str | None
    candidates: Any
    filter: Any
    exclude_columns: str | Sequence[str] | None


@dataclass(frozen=True, slots=True, eq=False)
class Selection:
    """The items that each context may get. A chunk is the contexts from `start` up to `stop`."""

    exclusions: Sequence[ItemSets] = ()
    candidates: ItemSets | None = None
    predicates: Sequence[Predicate] = ()

    def limit_chunk(self, item_count: int) -> tuple[int, int]:
        """Return the maximum numbers of contexts and of items in a chunk."""
        no_limit = np.iinfo(np.int64).max
        if self.candidates is None:
            return no_limit, item_count
        if not isinstance(self.candidates, PairedItems):
            return no_limit, len(self.candidates.item_rows)
        longest_list = int(np.bincount(self.candidates.groups).max(initial=0))
        return PAIRED_CHUNK_CONTEXTS, min(PAIRED_CHUNK_CONTEXTS * longest_list, item_count)

    def list_items(self, start: int, stop: int) -> Int64Array | None:
        """Return the sorted items to score for a chunk, or None for all."""
        items = None if self.candidates is None else self.candidates.list_items(start, stop)
        if not self.predicates:
            return items
        mask = reduce(np.logical_and, (predicate(items) for predicate in self.predicates))
        return np.flatnonzero(mask) if items is None else items[mask]

    def mask_scores(self, scores: Float32Array, start: int, items: Int64Array | None) -> None:
        """Set the scores of forbidden pairs to -inf. `items` is the result of `list_items`."""
        stop = start + len(scores)
        if isinstance(self.candidates, PairedItems):
            index = self.candidates.get_score_index(start, stop, items)
            candidate_scores = scores[index]
            scores.fill(-np.inf)
            scores[index] = candidate_scores
        for exclusions in self.exclusions:
            scores[exclusions.get_score_index(start, stop, items)] = -np.inf


def build_shared_selection(
    items: IdIndex, exclude: Any, candidates: Any, predicates: Sequence[Predicate]
) -> Selection:
    """Return a selection without contexts. Each argument is None, ids, or a table of items."""

    def convert_ids(value: Any, name: str) -> SharedItems:
        if has_columns(value):
            return SharedItems(items.find_rows_in_table(InMemoryTable(value, name)))
        return SharedItems(items.find_rows(value, name))

    return Selection(
        [] if exclude is None else [convert_ids(exclude, "exclude")],
        None if candidates is None else convert_ids(candidates, "candidates"),
        predicates,
    )


def _is_list_of_lists(value: Any) -> bool:
    """A list of tuples does not count, since it is more likely to hold (context, item) pairs."""
    if isinstance(value, np.ndarray) and value.ndim == 2:
        return True
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(ids, (list, set, np.ndarray)) or get_library_name(ids) for ids in value)


@dataclass(frozen=True, slots=True, eq=False)
class SelectionBuilder:
    """Converts the arguments of `recommend`. Contexts are read only if an argument needs them."""

    items: IdIndex
    context_count: int
    get_contexts: Callable[[], InMemoryTable]
    # Takes the first batch of a table of pairs, and a column of the contexts or None for its id.
    index_contexts: Callable[[Batch, str | None], IdIndex]

    def _pair_rows(self, context_rows: Int64Array, item_keys: Int64Array) -> PairedItems:
        item_rows = np.where(item_keys == MISSING_KEY, -1, self.items.find_first_rows(item_keys))
        context_groups = np.arange(self.context_count)
        return PairedItems.from_rows(context_groups, self.items, context_rows, item_rows)

    def _convert_lists(self, lists: Any, name: str) -> PairedItems:
        if len(lists) != self.context_count:
            raise DataError(
                f"{name} has {len(lists):,} lists, and there are {self.context_count:,} contexts. "
                "Give one list of item ids for each context, or one flat list for all."
            )
        cells = convert_scalars(lists.ravel() if hasattr(lists, "ravel") else [*chain(*lists)])
        if cells is None:
            raise self.items.make_non_scalar_error(name)
        context_rows = np.repeat(np.arange(len(lists)), list(map(len, lists)))
        return self._pair_rows(context_rows, cells.compute_keys(self.items.numeric_keys))

    def _index_by_first_present(self, columns: Sequence[str | None], pairs: Batch) -> IdIndex:
        """Index the contexts by the first of `columns` that `pairs` has, or else by the first."""
        indices = [self.index_contexts(pairs, column) for column in columns]
        present = (index for index in indices if pairs.find_column(index.column) is not None)
        return next(present, indices[0])

    def convert_item_sets(self, value: Any, name: str, columns: Sequence[str | None]) -> ItemSets:
        """Convert the argument `name`. A table of pairs is matched on one of `columns`."""
        if _is_list_of_lists(value):
            return self._convert_lists(value, name)
        index_contexts = partial(self._index_by_first_present, columns)
        return build_item_sets(value, index_contexts, self.items, name)

    def read_item_column(self, column: str) -> PairedItems:
        """Return the items that each context names in `column`, as one id or as a list."""
        batches = self.get_contexts().list_batches_with_column(column)
        numeric_keys = self.items.numeric_keys
        lengths, element_keys = read_list_keys(batches, column, numeric_keys)
        cell_keys = [compute_column_keys(batch, column, numeric_keys) for batch in batches]
        rows = np.arange(self.context_count)
        return self._pair_rows(
            np.concatenate([rows, np.repeat(rows, lengths)]),
            np.concatenate([*cell_keys, element_keys]),
        )

    def build_selection(
        self,
        compile_filter: Callable[[Any], Sequence[Predicate]],
        exclude: Any,
        context_id: str | None,
        *,
        request_id: str | None = None,
        candidates: Any = None,
        filter: Any = None,
        exclude_columns: str | Sequence[str] | None = None,
    ) -> Selection:
        # Exclusions usually belong to a user, and candidates to a request.
        id_columns = [context_id, request_id] if request_id else [context_id]
        if isinstance(exclude_columns, str):
            exclude_columns = [exclude_columns]
        exclusions: list[ItemSets] = [
            self.read_item_column(str(column)) for column in dict.fromkeys(exclude_columns or ())
        ]
        if exclude is not None:
            exclusions.append(self.convert_item_sets(exclude, "exclude", id_columns))
        if candidates is not None:
            candidates = self.convert_item_sets(candidates, "candidates", id_columns[::-1])
        return Selection(exclusions, candidates, compile_filter(filter))
