"""Choose a catalogue's id column, and keep one row for each item."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Int64Array
from fieldwise.data.base.names import has_id_name
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.errors import DataError
from fieldwise.kernels.parsing.cells import MISSING_KEY
from fieldwise.model.exclusions import IdIndex, compute_column_keys, sort_distinct
from fieldwise.model.partial_encoder import PartialEncoder

# In a catalogue, a column whose name ends in one of these words is an id too.
_ITEM_NAME_PATTERN = re.compile(r"(?i)(^|[\W_])(item|product)\s*$")
# Under another name, an id has many values and few repeats, unlike an attribute such as a brand.
MIN_ID_COUNT = 10
MAX_ROWS_PER_ID = 2


class DistinctItems(NamedTuple):
    ids: IdIndex  # Its table has one row for each item.
    source_rows: Int64Array  # (items,): the row of the input that each item has.
    row_items: Int64Array  # (rows of the input,): the item of each row.


def _has_item_id_name(name: str) -> bool:
    return has_id_name(name) or bool(_ITEM_NAME_PATTERN.search(name))


def _compute_keys(table: InMemoryTable, column: str) -> Int64Array:
    return np.concatenate([compute_column_keys(batch, column) for batch in table.batches])


def _count_distinct(keys: Int64Array) -> int:
    return len(sort_distinct(keys))


def _group_equal_rows(table: InMemoryTable) -> Int64Array:
    """Return a code for each row, which it shares with the rows that equal it in every column."""
    codes = np.zeros(len(table), np.int64)
    for column in table.first_batch.names:
        try:
            distinct_keys, key_codes = np.unique(_compute_keys(table, column), return_inverse=True)
        except DataError:  # The model does not read this column, and cannot.
            return np.arange(len(table))
        if len(distinct_keys) == len(table):
            return key_codes
        _, codes = np.unique(codes * len(distinct_keys) + key_codes, return_inverse=True)
    return codes


def _infer_id_column(
    table: InMemoryTable, encoder: PartialEncoder, group: str | None
) -> tuple[str, bool]:
    """Return the default id column, and whether rows with equal values in it are one item."""
    batch = table.first_batch
    first_column = encoder.find_id_column(table)
    category_indices = {batch.find_column(name) for name in encoder.list_category_columns()}
    columns = [name for index, name in enumerate(batch.names) if index in category_indices]
    if columns[:1] == [first_column]:
        with suppress(DataError):
            if _count_distinct(table.compute_keys(first_column, numeric_keys=False)) == len(table):
                return first_column, True
    columns += [name for name in batch.names if _has_item_id_name(name) and name != group]
    distinct_counts = {}
    for column in dict.fromkeys(columns):
        with suppress(DataError):  # A column of lists or objects is no id.
            distinct_counts[column] = _count_distinct(table.compute_keys(column, False))
    if not distinct_counts:
        return first_column, False
    column = max(distinct_counts, key=distinct_counts.__getitem__)
    id_count = distinct_counts[column]
    if _has_item_id_name(column) or id_count == len(table):
        return column, True
    distinct_row_count = _count_distinct(_group_equal_rows(table))
    if id_count >= max(MIN_ID_COUNT, distinct_row_count / MAX_ROWS_PER_ID):
        return column, True
    return first_column, False


def _group_rows_by_id(table: InMemoryTable, column: str) -> Int64Array:
    """Return a code for each row's id. Rows without an id are grouped only if they are equal."""
    keys = _compute_keys(table, column)
    _, codes = np.unique(keys, return_inverse=True)
    is_missing = keys == MISSING_KEY
    if is_missing.any():
        codes[is_missing] = len(table) + _group_equal_rows(table)[is_missing]
    return codes


def find_distinct_items(
    table: InMemoryTable,
    encoder: PartialEncoder,
    item_id: str | None,
    group: str | None,
    dropped_columns: Sequence[str],
) -> DistinctItems:
    """Keep the last row of each item, without `dropped_columns`. `group` is no default id."""
    all_rows = np.arange(len(table))
    if table.has_entries:
        column = table.resolve_column_name(item_id or encoder.find_id_column(table))
        return DistinctItems(IdIndex(table, column, numeric_keys=False), all_rows, all_rows)
    column, is_identifier = (item_id, True) if item_id else _infer_id_column(table, encoder, group)
    column = table.resolve_column_name(column)
    table = table.create_view(None, [name for name in dropped_columns if name != column])
    codes = _group_rows_by_id(table, column) if is_identifier else _group_equal_rows(table)

    last_rows = np.zeros(codes.max(initial=-1) + 1, np.int64)
    np.maximum.at(last_rows, codes, all_rows)
    source_rows = np.flatnonzero(last_rows[codes] == all_rows)
    if len(source_rows) < len(table):
        table = table.create_view(source_rows)

    ids = IdIndex(table, column, encoder.has_numeric_keys(column))
    if ids.numeric_keys and is_identifier:
        text_ids = IdIndex(table, column, numeric_keys=False)
        if _count_distinct(text_ids.keys) > _count_distinct(ids.keys):  # Such as 7 and 007.
            ids = text_ids
    return DistinctItems(ids, source_rows, np.searchsorted(source_rows, last_rows[codes]))
