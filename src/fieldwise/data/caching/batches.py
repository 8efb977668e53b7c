"""`PackedBatch`, the compact and picklable form of a batch."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fieldwise.data.base.batch import Batch, Entries
from fieldwise.data.base.cells import Cells
from fieldwise.data.caching.columns import PackedArray, PackedCells, PackedEntries, pack_cells
from fieldwise.errors import DataError, FieldwiseError


class PackedBatch(NamedTuple):
    metadata: Batch  # Without its cells, entries and line numbers.
    line_steps: PackedArray  # The differences between the line numbers.
    first_line: int
    # An unreadable column has its error, which is raised only if a pass reads that column.
    columns: list[PackedCells | FieldwiseError]
    entries: PackedEntries | None

    def to_batch(self, entries: Entries | None) -> Batch:
        line_numbers = self.first_line + np.cumsum(self.line_steps.unpack())
        return replace(
            self.metadata,
            read_column_at=self.read_column_at,
            line_numbers=line_numbers,
            entries=entries,
        )

    def unpack(self, field_names: Mapping[int, str]) -> Batch:
        return self.to_batch(self.entries and self.entries.unpack(field_names))

    def read_column_at(self, index: int) -> Cells:
        column = self.columns[index]
        if isinstance(column, FieldwiseError):
            raise column
        return column.unpack()


def _pack_column(batch: Batch, index: int) -> PackedCells | FieldwiseError:
    try:
        return pack_cells(batch.read_column_at(index))
    except DataError as error:
        return error.with_traceback(None)


def pack_batch(
    batch: Batch, field_names: dict[int, str], unused_columns: Collection[str], keeps_records: bool
) -> PackedBatch:
    """`field_names` is as for `PackedEntries.pack`, and the others as for `CachedSource`."""
    # The first column is the label of a table with no header.
    unused_indices = set(map(batch.find_column, unused_columns)) - {0}
    unused_error = DataError(f"{batch.origin}: an ignored column is in use. Remove its role.")
    cleared: dict[str, Any] = dict.fromkeys(["read_column_at", "line_numbers", "entries"])
    entries = batch.entries
    records = batch.records if keeps_records else None
    first_line = int(batch.line_numbers[0]) if len(batch) else 0
    return PackedBatch(
        metadata=replace(batch, frame=None, records=records, **cleared),
        line_steps=PackedArray.pack(np.diff(batch.line_numbers, prepend=first_line)),
        first_line=first_line,
        columns=[
            unused_error if index in unused_indices else _pack_column(batch, index)
            for index in range(len(batch.names))
        ],
        entries=None if entries is None else PackedEntries.pack(entries, field_names),
    )
