"""Batches of an *open schema*, which a column may first appear in later, or be absent from.

Such a column is missing in the rows that lack it, as in the parts of a data set.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fieldwise.data.base.batch import (
    INLINE_WEIGHT_COLUMN,
    Batch,
    check_column_names,
    normalize_name,
)
from fieldwise.data.base.cells import Cells, TextCells
from fieldwise.data.base.names import is_nested_in


def add_missing_columns(batch: Batch, names: Sequence[str]) -> Batch:
    """Append columns of missing values. The weights of sparse entries are 1 instead."""

    def read_column(name: str) -> Cells:
        if batch.entries is None:
            return TextCells.create_empty(len(batch))
        return TextCells.from_strings(["1"]).take(np.zeros(len(batch), np.int64))

    return batch.append_columns(names, read_column) if names else batch


class ColumnUnion:
    """The columns of the batches that were added, in order of their first appearance."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def accepts_batch(self, batch: Batch) -> bool:
        """Return False if `batch` has no column in common: it is another table, and must fail."""
        if not self.names:
            return batch.has_header
        return batch.has_header and any(batch.find_column(name) is not None for name in self.names)

    def add_batch(self, batch: Batch) -> None:
        if batch.names == self.names:
            return
        known_indices = set(map(batch.find_column, self.names))
        new_names = [name for index, name in enumerate(batch.names) if index not in known_indices]
        if self.names and new_names:
            check_column_names([*self.names, *new_names], batch.origin)
        self.names += new_names

    def list_missing_columns(self, batch: Batch) -> list[str]:
        """Return the columns that `batch` lacks. Sparse entries can lack only their weights."""
        names = self.names
        if batch.entries is not None:
            names = [name for name in names if name == INLINE_WEIGHT_COLUMN]
        return [name for name in names if batch.find_column(name) is None]

    def list_unseen_columns(self, expected_names: Iterable[str]) -> list[str]:
        """Return those that match no column, nor a struct or a field that they can derive from."""
        normalized_names = set(map(normalize_name, self.names))
        return [
            expected
            for expected in expected_names
            if normalize_name(expected) not in normalized_names
            and not any(
                is_nested_in(expected, name) or is_nested_in(name, expected) for name in self.names
            )
        ]

    def include_batch(self, batch: Batch) -> None:
        """Like `add_batch`, but only for a batch that `fill_batch` would extend."""
        if self.accepts_batch(batch) and (batch.has_open_schema or not self.names):
            self.add_batch(batch)

    def fill_batch(self, batch: Batch) -> Batch:
        """Return `batch` with all columns, if its schema is open and it is of this table."""
        if not (batch.has_open_schema and self.accepts_batch(batch)):
            return batch
        return add_missing_columns(batch, self.list_missing_columns(batch))


def unify_columns(batches: Sequence[Batch]) -> list[Batch]:
    """Give each batch of an open schema the columns of all."""
    union = ColumnUnion()
    for batch in batches:
        union.include_batch(batch)
    return list(map(union.fill_batch, batches))


def mark_open_schema(batch: Batch, missing_names: Sequence[str] = ()) -> Batch:
    """Return `batch` with `has_open_schema` set, and with the columns `missing_names`."""
    return replace(add_missing_columns(batch, missing_names), has_open_schema=True)
