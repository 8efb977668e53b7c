"""Verify that another tool's scores are in the order of the evaluated rows."""

from contextlib import suppress
from typing import Any

import numpy as np

from fieldwise.arrays import Int64Array
from fieldwise.data.base.batch import Batch
from fieldwise.data.base.cells import NumberCells
from fieldwise.data.base.names import has_id_name, is_index_level_name
from fieldwise.data.readers.frames import get_library_name
from fieldwise.errors import DataError, quote_value

MAX_MATCHED_COLUMNS = 3  # Each costs a pass over its cells. A reordering rarely preserves three.
_ORDER_REMEDY = "Give the scores of the evaluated rows, in their order"
# An odd multiplier and a shift, which make a sum of keys depend on more than their total.
_HASH_MULTIPLIER, _HASH_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(29)


def check_index_order(scores: Any, data: Any) -> None:
    """Raise `DataError` if two pandas objects have the same index labels in different orders.

    The default index of `scores` says nothing: the frame may have been shuffled before scoring.
    """
    if not get_library_name(scores) == get_library_name(data) == "pandas":
        return
    index = scores.index
    if len(index) != len(data) or index.equals(data.index):
        return
    if index.isin(data.index).all() and not np.array_equal(index, np.arange(len(index))):
        raise DataError(
            "`against_scores` has the index of the data in another order. Pass "
            "scores.loc[data.index] to match them by index, or scores.to_numpy() by position."
        )


def _read_keys(batch: Batch, name: str) -> Int64Array:
    cells = batch.read_scalars(name)
    return cells.compute_keys(numeric_keys=not (isinstance(cells, NumberCells) and cells.is_time))


def _sum_hashes(keys: Int64Array) -> int:
    hashes = keys.view(np.uint64) * _HASH_MULTIPLIER
    return int(((hashes ^ hashes >> _HASH_SHIFT) * _HASH_MULTIPLIER).sum())


class ColumnMatcher:
    """Compares a column that both the scores and the evaluated rows have.

    A difference is an error in a column of ids, or if the values differ only in their order. Any
    other column may have another meaning or format, as a `label` with predicted classes has.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._hash_difference = 0
        self._first_mismatch: str | None = None

    def add_rows(self, score_rows: Batch, data_rows: Batch) -> None:
        name = self._name
        keys, data_keys = _read_keys(score_rows, name), _read_keys(data_rows, name)
        mismatches = np.flatnonzero(keys != data_keys)
        self._hash_difference += _sum_hashes(keys[mismatches]) - _sum_hashes(data_keys[mismatches])
        if len(mismatches) and self._first_mismatch is None:
            row = mismatches[0]
            cell, data_cell = (
                quote_value(batch.read_column(name).take(mismatches[:1]).to_strings()[0])
                for batch in (score_rows, data_rows)
            )
            self._first_mismatch = (
                f"{score_rows.format_location(row)}: column {quote_value(name)} holds {cell}, "
                f"but {data_rows.format_location(row)} has {data_cell}"
            )

    def check_order(self) -> None:
        is_permutation = self._hash_difference % 2**64 == 0
        if self._first_mismatch and (is_permutation or has_id_name(self._name)):
            raise DataError(f"{self._first_mismatch}. {_ORDER_REMEDY}.")


def create_matchers(score_batch: Batch, data_batch: Batch, score_name: str) -> list[ColumnMatcher]:
    """Return a matcher for some of the columns that both have: ids, and then the most varied."""
    distinct_counts = {}
    for name in score_batch.names if score_batch.has_header else ():
        if name != score_name and not is_index_level_name(name):
            with suppress(DataError):  # The data lacks the column, or it has lists.
                _read_keys(score_batch, name)
                distinct_counts[name] = len(np.unique(_read_keys(data_batch, name)))
    names = sorted(
        distinct_counts, key=lambda name: (not has_id_name(name), -distinct_counts[name])
    )
    return list(map(ColumnMatcher, names[:MAX_MATCHED_COLUMNS]))
