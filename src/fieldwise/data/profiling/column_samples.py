"""The numbers and labels of the first rows, from which a column of integers gets its role."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.base.cells import Cells, ListCells

MAX_SAMPLE_CELLS = 1 << 22  # Over all columns: 32 MiB.
MAX_SAMPLE_ROWS = 1 << 18  # Bounds the time to analyze each column of a narrow table.


class ColumnSample(NamedTuple):
    numbers: Float64Array  # NaN where a cell is not a number.
    labels: Float64Array


class ColumnSamples:
    """Keeps the first `max_rows` rows that are added or merged."""

    def __init__(self, columns: Collection[str]) -> None:
        self.max_rows = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // len(columns)) if columns else 0
        self._n_rows = 0
        self._label_chunks: list[Float64Array] = []
        self._number_chunks: dict[str, list[Float64Array]] = {name: [] for name in columns}

    def add(self, columns: Mapping[str, Cells], labels: Float64Array) -> None:
        capacity = self.max_rows - self._n_rows
        if capacity <= 0:
            return
        self._add_labels(labels[:capacity])
        for name, cells in columns.items():
            if not isinstance(cells, ListCells):
                _, numbers = cells.take(slice(capacity)).parse_numbers()
                self._number_chunks[name].append(numbers)

    def merge(self, other: "ColumnSamples", *, flip_labels: bool) -> None:
        """Append the rows of `other`. With `flip_labels`, each of its labels y becomes 1 - y."""
        capacity = self.max_rows - self._n_rows
        if capacity <= 0:
            return
        labels = _concat_chunks(other._label_chunks)[:capacity]
        self._add_labels(1 - labels if flip_labels else labels)
        for name, chunks in other._number_chunks.items():
            self._number_chunks[name].append(_concat_chunks(chunks)[:capacity])

    def _add_labels(self, labels: Float64Array) -> None:
        self._label_chunks.append(labels)
        self._n_rows += len(labels)

    def replace_outlier_labels(self, low: float, high: float, replacement: float) -> None:
        labels = _concat_chunks(self._label_chunks)
        self._label_chunks = [np.where((labels < low) | (labels > high), replacement, labels)]

    def get_sample(self, column: str) -> ColumnSample:
        """Return the sample of `column`, which is empty if any of its batches held lists."""
        numbers = _concat_chunks(self._number_chunks[column])
        if len(numbers) != self._n_rows:
            return ColumnSample(np.empty(0), np.empty(0))
        return ColumnSample(numbers, _concat_chunks(self._label_chunks))


def _concat_chunks(chunks: list[Float64Array]) -> Float64Array:
    return np.concatenate([np.empty(0), *chunks])
