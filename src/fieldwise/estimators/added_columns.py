"""Append arrays such as `y` to the rows of a file or a stream, whose length is not yet known."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.data.base.batch import (
    Batch,
    BatchLoader,
    Source,
    check_column_names,
    make_batch_loader,
)
from fieldwise.data.base.cells import Cells
from fieldwise.data.readers.frames import read_column_slice
from fieldwise.errors import DataError


@dataclass(frozen=True, eq=False)
class SourceWithColumns:
    """The rows of `source`, followed by `columns`. A scalar applies to every row."""

    source: Source
    columns: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.source.name

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        n_rows = 0
        for load_batch in self.source.iter_batch_loaders():
            batch = load_batch()  # The next slice of the columns depends on its length.
            self._check_lengths(n_rows + len(batch), is_complete=False)
            yield make_batch_loader(self._append_columns(batch, n_rows))
            n_rows += len(batch)
        self._check_lengths(n_rows, is_complete=True)

    def _check_lengths(self, n_rows: int, *, is_complete: bool) -> None:
        for name, values in self.columns.items():
            if np.isscalar(values):
                continue
            if len(values) < n_rows or (is_complete and len(values) > n_rows):
                raise DataError(
                    f"{self.name} has {'' if is_complete else 'at least '}{n_rows} rows, but "
                    f"{name} has {len(values)}. These are inconsistent numbers of samples: pass "
                    "one value for each row, or the name of a column."
                )

    def _append_columns(self, batch: Batch, first_row: int) -> Batch:
        names = [*batch.names, *self.columns]
        check_column_names(names, batch.origin, n_exempt_columns=len(self.columns))

        def read_column(name: str) -> Cells:
            values = self.columns[name]
            if np.isscalar(values):
                return read_column_slice(np.full(len(batch), values), 0, len(batch))
            return read_column_slice(values, first_row, first_row + len(batch))

        return replace(batch.append_columns(self.columns, read_column), frame=None)
