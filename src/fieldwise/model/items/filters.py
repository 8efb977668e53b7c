"""Select items by the values of their columns.

A filter maps a column to a *condition*: a value, a list of values, or a mapping from operators to
operands, as in `{"in_stock": True, "brand": ["a", "b"], "price": {">=": 5, "<": 20}}`. An item
must meet every condition.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from fieldwise.arrays import (
    BoolArray,
    FloatArray,
    Int8Array,
    Int64Array,
    compute_offsets,
    take_ragged,
)
from fieldwise.data.base.batch import Batch, normalize_name
from fieldwise.data.base.cells import NumberCells, ScalarCells
from fieldwise.data.base.dates import parse_date_candidates
from fieldwise.data.base.list_text import DEFAULT_LIST_SEPARATOR
from fieldwise.data.base.operators import COMPARISONS, EQUALS, NOT_EQUALS, OPERATORS
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.errors import FieldwiseError, quote_value
from fieldwise.kernels.parsing.cells import INTEGER, NUMBER, TEXT, ZERO_PADDED
from fieldwise.model.exclusions import (
    compute_column_keys,
    convert_scalars,
    read_list_keys,
    sort_distinct,
)

MAX_FILTER_COLUMNS = 64  # Each takes a pass over the items.

# Maps the indices of some items, or None for all, to the mask of those that meet a condition.
Predicate = Callable[[Int64Array | None], BoolArray]


def _read_cell_kinds(batch: Batch, column: str, separator: str) -> Int8Array:
    """Return the kind of each cell or list element. A time is compared as text."""
    cells = batch.read_column(column).as_lists(separator).items
    if isinstance(cells, NumberCells) and cells.is_time:
        return np.full(len(cells), TEXT, np.int8)
    return cells.parse_numbers()[0]


def _read_numbers(batch: Batch, column: str) -> FloatArray:
    cells = batch.read_scalars(column)
    if isinstance(cells, NumberCells) and cells.is_float:
        return cells.values  # A bound is then rounded like the cells, so float32 0.1 is <= 0.1.
    return batch.read_numbers(column)


class _ListElements:
    """The keys of the elements of a column's lists, indexed both by item and by key."""

    def __init__(self, lengths: Int64Array, keys: Int64Array) -> None:
        self._offsets = compute_offsets(lengths)
        self._keys = keys
        order = np.argsort(keys, kind="stable")
        self._sorted_keys = keys[order]
        self._sorted_items = np.repeat(np.arange(len(lengths)), lengths)[order]

    def mark_matches(self, keys: Int64Array, items: Int64Array | None, mask: BoolArray) -> None:
        """Set `mask`, which is over `items` or all items, where a list has one of `keys`."""
        if items is not None:
            offsets, elements = take_ragged(self._offsets, items)
            matches = np.flatnonzero(np.isin(self._keys[elements], keys))
            mask[np.searchsorted(offsets, matches, side="right") - 1] = True
            return
        starts = np.searchsorted(self._sorted_keys, keys)
        stops = np.searchsorted(self._sorted_keys, keys, side="right")
        for index in np.flatnonzero(starts < stops):
            mask[self._sorted_items[starts[index] : stops[index]]] = True


class _FilterColumn:
    """One column of the items. Each form of its cells is computed on first use."""

    def __init__(self, table: InMemoryTable, name: str, separator: str) -> None:
        self._name = name
        self._separator = separator
        self._batches = table.list_batches_with_column(name)

    @cached_property
    def _has_numeric_keys(self) -> bool:
        """As in training, 2.50 equals 2.5 unless a cell is a word or has a leading zero."""
        cell_kinds = np.unique(
            np.concatenate(
                [_read_cell_kinds(batch, self._name, self._separator) for batch in self._batches]
            )
        )
        return bool({INTEGER, NUMBER} & set(cell_kinds)) and not {ZERO_PADDED, TEXT} & set(
            cell_kinds
        )

    @cached_property
    def _cell_keys(self) -> Int64Array:
        return np.concatenate(
            [
                compute_column_keys(batch, self._name, self._has_numeric_keys)
                for batch in self._batches
            ]
        )

    @cached_property
    def _list_elements(self) -> _ListElements | None:
        """None if no cell is a list."""
        lengths, keys = read_list_keys(
            self._batches, self._name, self._has_numeric_keys, self._separator
        )
        if np.array_equal(keys, np.repeat(self._cell_keys, lengths)):
            return None
        return _ListElements(lengths, keys)

    @cached_property
    def _numbers(self) -> FloatArray:
        return np.concatenate([_read_numbers(batch, self._name) for batch in self._batches])

    @cached_property
    def _times(self) -> FloatArray:
        return np.concatenate([batch.read_times(self._name) for batch in self._batches])

    def _match_keys(
        self, keys: Int64Array, is_negated: bool, items: Int64Array | None
    ) -> BoolArray:
        cell_keys = self._cell_keys if items is None else self._cell_keys[items]
        mask = np.isin(cell_keys, keys, kind="sort")  # For a few keys, that kind only compares.
        if self._list_elements is not None:
            self._list_elements.mark_matches(keys, items, mask)
        return ~mask if is_negated else mask

    def build_predicate(self, symbol: str, operand: Any) -> Predicate:
        location = f"filter: {quote_value(symbol)} for {quote_value(self._name)}"
        if symbol not in OPERATORS:
            raise FieldwiseError(f"{location} is not an operator. Use {', '.join(OPERATORS)}.")
        cells = convert_scalars(operand)
        if cells is None:
            raise FieldwiseError(f"{location} has a nested value. Give a value, or a flat list.")
        if symbol not in COMPARISONS:
            keys = sort_distinct(cells.compute_keys(self._has_numeric_keys))
            return partial(self._match_keys, keys, symbol == NOT_EQUALS)
        bound, is_time = _parse_bound(cells)
        if np.isnan(bound):
            raise FieldwiseError(
                f"{location} has the bound {quote_value(operand)}. "
                "Give one number, or a date such as 2024-01-31."
            )
        values = self._times if is_time else self._numbers
        return lambda items: COMPARISONS[symbol](values if items is None else values[items], bound)


def _parse_bound(cells: ScalarCells) -> tuple[float, bool]:
    """Return a number or a timestamp, or NaN if there is none, and whether it is a timestamp."""
    if len(cells) != 1:
        return np.nan, False
    number = float(cells.parse_numbers()[1][0])
    times = parse_date_candidates(cells).get(None) if np.isnan(number) else None
    return (number, False) if times is None else (float(times[0]), True)


class FilterCompiler:
    """Compiles filters for one table, and caches their columns. Threads may share an instance."""

    def __init__(self, table: InMemoryTable, transforms: Sequence[ColumnTransform] = ()) -> None:
        """A column of lists is split as the model's `transforms` split it."""
        self._table = table
        self._separators = {
            normalize_name(t.column): t.separator for t in transforms if t.separator
        }
        self._columns: dict[str, _FilterColumn] = {}

    def _get_column(self, name: str) -> _FilterColumn:
        batch = self._table.list_batches_with_column(name)[-1]
        name = batch.names[batch.get_column_index(name)]
        if name not in self._columns:
            separator = self._separators.get(normalize_name(name), DEFAULT_LIST_SEPARATOR)
            self._columns[name] = _FilterColumn(self._table, name, separator)
        return self._columns[name]

    def compile_filter(self, item_filter: Any) -> list[Predicate]:
        if item_filter is None:
            return []
        if not isinstance(item_filter, Mapping):
            raise FieldwiseError(
                f"filter has type {type(item_filter).__name__}. Give a mapping from column to "
                'value, as in {"in_stock": 1, "brand": ["a", "b"], "price": {"<": 20}}.'
            )
        if len(item_filter) > MAX_FILTER_COLUMNS:
            raise FieldwiseError(
                f"filter has {len(item_filter):,} columns, and the limit is {MAX_FILTER_COLUMNS}."
            )
        predicates = []
        for name, condition in item_filter.items():
            column = self._get_column(str(name))
            operands = condition if isinstance(condition, Mapping) else {EQUALS: condition}
            predicates += [column.build_predicate(*item) for item in operands.items()]
        return predicates
