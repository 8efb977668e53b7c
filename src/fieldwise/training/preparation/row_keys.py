"""Find rows with equal cells: each has a 64-bit key, and a sample keeps equal keys together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fieldwise.arrays import Float32Array, FloatArray, Int64Array
from fieldwise.data.base.batch import Batch
from fieldwise.data.base.cells import ListCells
from fieldwise.data.base.float_lists import FloatLists, hash_vectors
from fieldwise.data.encoding.cross_lookup import mix_keys
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.profiling.value_counters import compute_spelling_keys
from fieldwise.kernels.parsing.hash_table import SALT

MAX_SAMPLE_ROWS = 200_000  # Bounds the memory and the time of a test on a sample.
MAX_MODULUS = 1 << 30  # Ends the thinning if rows without features, whose key is 0, fill a sample.


def _sum_segments(keys: Int64Array, offsets: Int64Array) -> Int64Array:
    """Sum the `keys` between consecutive `offsets`, with wraparound."""
    return np.diff(np.concatenate([[0], np.cumsum(keys)])[offsets])


def iter_cell_keys(batch: Batch, columns: Sequence[str]) -> Iterator[Int64Array]:
    """Yield each row's key in each of `columns`, and then the key of all its sparse entries."""
    for index, name in enumerate(columns):
        cells = batch.read_column(name)
        salt = SALT * np.array([index + 1])
        if isinstance(cells, FloatLists) and (dense_form := cells.to_matrix()):
            matrix, codes = dense_form
            yield np.append(mix_keys(hash_vectors(matrix) + salt), 0)[codes]
            continue
        items = cells.items if isinstance(cells, ListCells) else cells
        keys = mix_keys(compute_spelling_keys(items) + salt)
        yield _sum_segments(keys, cells.offsets) if isinstance(cells, ListCells) else keys
    if entries := batch.entries:
        field_keys = 0 if entries.fields is None else mix_keys(entries.fields)
        keys = mix_keys(mix_keys(entries.features + field_keys) + entries.values.view(np.int32))
        yield _sum_segments(keys, entries.offsets)


def compute_row_keys(batch: Batch, columns: Sequence[str]) -> Int64Array:
    return sum(iter_cell_keys(batch, columns), np.zeros(len(batch), np.int64))


def compute_encoded_row_keys(rows: Rows) -> Int64Array:
    """Rows with equal features have equal keys."""
    if rows.is_dense:
        multipliers = mix_keys(np.arange(1, rows.n_fields + 1))
        return mix_keys(np.einsum("ij,j->i", rows.matrix, multipliers))
    features = rows.arrays.features
    feature_keys = mix_keys(np.arange(1, features.max(initial=0) + 2))
    return _sum_segments(feature_keys[features], rows.arrays.offsets)


def combine_with_labels(keys: Int64Array, labels: Float32Array) -> Int64Array:
    return mix_keys(keys + (labels + np.float32(0)).view(np.int32))  # Adding 0 turns -0 into 0.


def compute_label_disagreement(labels: FloatArray) -> float:
    """Return the probability that two random `labels` differ."""
    _, counts = np.unique(labels, return_counts=True)
    return 1 - float(np.sum((counts / max(len(labels), 1)) ** 2))


@dataclass(frozen=True, slots=True, eq=False)
class RowSample:
    """The rows whose key is a multiple of `modulus`, in their original order."""

    keys: Int64Array
    labels: Float32Array
    modulus: int = 1

    @classmethod
    def create_empty(cls) -> Self:
        return cls(np.empty(0, np.int64), np.empty(0, np.float32))

    def __len__(self) -> int:
        return len(self.keys)

    def merge(self, other: "RowSample") -> "RowSample":
        keys = np.concatenate([self.keys, other.keys])
        labels = np.concatenate([self.labels, other.labels])
        modulus = max(self.modulus, other.modulus)
        while len(rows := np.flatnonzero(keys & (modulus - 1) == 0)) > MAX_SAMPLE_ROWS:
            if modulus == MAX_MODULUS:
                break
            modulus *= 2
        rows = rows[:MAX_SAMPLE_ROWS]
        return RowSample(keys[rows], labels[rows], modulus)
