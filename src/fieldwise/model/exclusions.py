"""Look up contexts and items by id, and convert exclusions and candidates to sets of items."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fieldwise.arrays import BoolArray, Int64Array, compute_offsets
from fieldwise.data.base.batch import Batch
from fieldwise.data.base.cells import ListCells, ScalarCells, TextCells, convert_objects_to_cells
from fieldwise.data.base.list_text import DEFAULT_LIST_SEPARATOR
from fieldwise.data.readers.frames import get_library_name, read_column_slice
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.errors import DataError, quote_value

# An index into a (contexts, items) matrix.
ScoreIndex = tuple[Int64Array | slice, Int64Array] | BoolArray


def has_columns(value: Any) -> bool:
    """Return whether `value` is a table or a source, as opposed to one or more ids."""
    if get_library_name(value):
        return hasattr(type(value), "columns")
    if isinstance(value, (list, tuple)):
        return bool(value) and isinstance(value[0], Mapping)
    is_source = hasattr(type(value), "iter_batch_loaders")
    return is_source or isinstance(value, (Mapping, os.PathLike))


def compute_column_keys(batch: Batch, column: str, numeric_keys: bool = False) -> Int64Array:
    """Return one key for each cell. A list is keyed by its text."""
    cells = batch.read_column(column)
    if isinstance(cells, ListCells):
        cells = TextCells.from_strings(cells.to_strings())
    return cells.compute_keys(numeric_keys)


def read_list_keys(
    batches: Sequence[Batch],
    column: str,
    numeric_keys: bool,
    separator: str = DEFAULT_LIST_SEPARATOR,
) -> tuple[Int64Array, Int64Array]:
    """Read each cell as a list, as `a|b` is. Return their lengths, and the keys of the elements."""
    lists = [batch.read_column(column).as_lists(separator) for batch in batches]
    return (
        np.concatenate([np.diff(cells.offsets) for cells in lists]),
        np.concatenate([cells.items.compute_keys(numeric_keys) for cells in lists]),
    )


def convert_scalars(values: Any) -> ScalarCells | None:
    """Convert one value, or an iterable of values, to cells. Return None if any is nested."""
    if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
        values = [values]
    if isinstance(values, (list, tuple)) and set(map(type, values)) == {int}:
        with suppress(OverflowError):  # An array is ten times faster to convert than objects.
            values = np.array(values, np.int64)
    try:
        if get_library_name(values) or isinstance(values, np.ndarray):
            cells = read_column_slice(values, 0, len(values))
        else:
            cells = convert_objects_to_cells(values)
    except (TypeError, AttributeError):  # A frame lacks the attributes of a Series.
        return None
    return None if isinstance(cells, ListCells) else cells


def sort_distinct(values: Int64Array) -> Int64Array:
    """Return `np.unique(values)`. That function hashes integers, which is many times slower."""
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


def _locate_items(item_rows: Int64Array, items: Int64Array) -> tuple[BoolArray, Int64Array]:
    """Return the mask of `item_rows` that are in the sorted `items`, and their indices there."""
    indices = np.searchsorted(items, item_rows)
    is_found = np.append(items, -1)[indices] == item_rows
    return is_found, indices[is_found]


def _join_sorted(sorted_keys: Int64Array, query_keys: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Return the indices into `query_keys` and `sorted_keys` of every match: an inner join."""
    match_starts = np.searchsorted(sorted_keys, query_keys)
    match_counts = np.searchsorted(sorted_keys, query_keys, side="right") - match_starts
    query_indices = np.repeat(np.arange(len(query_keys)), match_counts)
    shifts = match_starts - compute_offsets(match_counts)[:-1]
    return query_indices, np.arange(len(query_indices)) + shifts[query_indices]


@dataclass(frozen=True, eq=False)
class IdIndex:
    """An index of a table's rows by one column, whose values may repeat."""

    table: InMemoryTable
    column: str
    numeric_keys: bool  # If True, 7, +7 and 7e0 are the same id.

    @cached_property
    def keys(self) -> Int64Array:
        """The key of each row's id."""
        return self.table.compute_keys(self.column, self.numeric_keys)

    @cached_property
    def _sorted_keys_and_rows(self) -> tuple[Int64Array, Int64Array]:
        rows = np.argsort(self.keys, kind="stable")
        return self.keys[rows], rows

    @cached_property
    def first_rows(self) -> Int64Array:
        """For each row, the first row that has its id."""
        return self.find_first_rows(self.keys)

    @cached_property
    def has_repeated_ids(self) -> bool:
        return bool((self.first_rows != np.arange(len(self.keys))).any())

    def find_first_rows(self, query_keys: Int64Array) -> Int64Array:
        """Return the first row that has each key, or -1."""
        sorted_keys, sorted_rows = self._sorted_keys_and_rows
        if not len(sorted_keys):
            return np.full(len(query_keys), -1)
        indices = np.searchsorted(sorted_keys, query_keys).clip(max=len(sorted_keys) - 1)
        return np.where(sorted_keys[indices] == query_keys, sorted_rows[indices], -1)

    def find_all_rows(self, query_keys: Int64Array) -> Int64Array:
        """Return each row that has one of the keys, once and in increasing order."""
        sorted_keys, sorted_rows = self._sorted_keys_and_rows
        return np.sort(sorted_rows[_join_sorted(sorted_keys, sort_distinct(query_keys))[1]])

    def find_rows(self, ids: Any, name: str) -> Int64Array:
        """Return the rows that have any of `ids`, the argument `name`. Unknown ids are ignored.

        `ids` is one id, or an iterable of ids.
        """
        cells = convert_scalars(ids)
        if cells is None:
            raise self.make_non_scalar_error(name)
        return self.find_all_rows(cells.compute_keys(self.numeric_keys))

    def require_rows(self, item_id: Any) -> Int64Array:
        """Return the rows of one id, or raise `DataError` if there is none."""
        cells = convert_scalars([item_id])
        rows = None if cells is None else self.find_all_rows(cells.compute_keys(self.numeric_keys))
        if rows is None or not len(rows):
            raise DataError(
                f"{self.table.name} has no item whose {quote_value(self.column)} is "
                f"{quote_value(item_id)}. Give one id from that column, or name another column "
                "as the catalogue's `item_id`."
            )
        return rows

    def find_rows_in_table(self, id_table: InMemoryTable) -> Int64Array:
        """Return the rows whose id occurs in the column of the same name of `id_table`."""
        return self.find_all_rows(id_table.compute_keys(self.column, self.numeric_keys))

    def make_non_scalar_error(self, name: str) -> DataError:
        return DataError(
            f"{name} contains a non-scalar value. Give values of {quote_value(self.column)}, "
            "or a frame of context ids and item ids."
        )


@dataclass(frozen=True, slots=True, eq=False)
class SharedItems:
    """One set of items for every context. The methods are as in `PairedItems`."""

    item_rows: Int64Array  # Sorted.

    def list_items(self, start: int, stop: int) -> Int64Array:
        return self.item_rows

    def get_score_index(self, start: int, stop: int, items: Int64Array | None = None) -> ScoreIndex:
        if items is None:
            return slice(None), self.item_rows
        return slice(None), _locate_items(self.item_rows, items)[1]


@dataclass(frozen=True, slots=True, eq=False)
class PairedItems:
    """A set of items for each group of contexts, as distinct and sorted (group, item id) pairs.

    An item id is stored as its first row. Pairs are expanded to rows for one chunk of contexts at a
    time, since both sides may repeat.
    """

    context_groups: Int64Array  # (contexts,)
    items: IdIndex
    groups: Int64Array  # (pairs,)
    item_rows: Int64Array  # (pairs,)

    @classmethod
    def from_rows(
        cls, context_groups: Int64Array, items: IdIndex, groups: Int64Array, item_rows: Int64Array
    ) -> Self:
        """Sort and deduplicate the pairs, and drop those with -1 on either side."""
        n_items = max(len(items.keys), 1)
        pair_codes = (groups * n_items + item_rows)[(groups >= 0) & (item_rows >= 0)]
        return cls(context_groups, items, *np.divmod(sort_distinct(pair_codes), n_items))

    def _list_pairs(self, start: int, stop: int) -> tuple[Int64Array, Int64Array]:
        context_indices, pair_indices = _join_sorted(self.groups, self.context_groups[start:stop])
        return context_indices, self.item_rows[pair_indices]

    def list_items(self, start: int, stop: int) -> Int64Array:
        """Return the sorted union of the sets of the contexts from `start` up to `stop`."""
        _, item_rows = self._list_pairs(start, stop)
        if self.items.has_repeated_ids:
            return self.items.find_all_rows(self.items.keys[item_rows])
        return sort_distinct(item_rows)

    def get_score_index(self, start: int, stop: int, items: Int64Array | None = None) -> ScoreIndex:
        """Return the pairs' index into the scores of the contexts from `start` up to `stop`.

        The scores have a column for each of the sorted `items`, or else for every item.
        """
        context_indices, item_rows = self._list_pairs(start, stop)
        columns = None
        if self.items.has_repeated_ids:
            first_rows = self.items.first_rows if items is None else self.items.first_rows[items]
            items, columns = np.unique(first_rows, return_inverse=True)
        if items is None:
            return context_indices, item_rows
        is_found, item_indices = _locate_items(item_rows, items)
        index = context_indices[is_found], item_indices
        if columns is None:
            return index
        mask = np.zeros((len(self.context_groups[start:stop]), len(items)), bool)
        mask[index] = True
        return mask[:, columns]


ItemSets = SharedItems | PairedItems
Exclusions = ItemSets


def build_exclusions(
    exclude: Any, index_contexts: Callable[[Batch], IdIndex], items: IdIndex
) -> Exclusions:
    """Convert `exclude`: None, or a `value` of `build_item_sets`."""
    if exclude is None:
        return SharedItems(np.empty(0, np.int64))
    return build_item_sets(exclude, index_contexts, items, "exclude")


def build_item_sets(
    value: Any, index_contexts: Callable[[Batch], IdIndex], items: IdIndex, name: str
) -> ItemSets:
    """Convert the argument `name`: item ids, a table of items, or one of context ids and item ids.

    `index_contexts` is called only for the last, with its first batch.
    """
    if not has_columns(value):
        return SharedItems(items.find_rows(value, name))
    table = InMemoryTable(value, name)
    names = table.first_batch.names
    if len(names) == 1:
        return SharedItems(items.find_rows_in_table(table))

    contexts = index_contexts(table.first_batch)
    context_column, item_column = _choose_id_columns(table, contexts.column, items.column)
    if table.first_batch.find_column(context_column) is None:
        if all(items.table.first_batch.find_column(column) is not None for column in names):
            return SharedItems(items.find_rows_in_table(table))
        raise DataError(
            f"{table.name} has no column {quote_value(context_column)}, the id of a context. Name "
            "another with `context_id` or `request_id`, or give only the "
            f"item ids as `{name}`."
        )
    groups = contexts.find_first_rows(table.compute_keys(context_column, contexts.numeric_keys))
    item_rows = items.find_first_rows(table.compute_keys(item_column, items.numeric_keys))
    return PairedItems.from_rows(contexts.first_rows, items, groups, item_rows)


def _choose_id_columns(
    table: InMemoryTable, context_column: str, item_column: str
) -> tuple[str, str]:
    """Match by name, or by position if the table has two columns that the names do not identify."""
    batch = table.first_batch
    has_either_name = any(
        batch.find_column(name) is not None for name in (context_column, item_column)
    )
    if len(batch.names) == 2 and (context_column == item_column or not has_either_name):
        return batch.names[0], batch.names[1]
    return context_column, item_column
