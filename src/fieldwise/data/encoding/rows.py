"""Encoded rows and examples, in the array layout that the kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from fieldwise.arrays import (
    Float32Array,
    Int16Array,
    Int32Array,
    Int64Array,
    RowIndex,
    compute_offsets,
    take_ragged,
)
from fieldwise.kernels.scoring.pooling import RowArrays

_EMPTY_OFFSETS = np.empty(0, np.int64)
_EMPTY_FIELDS = np.empty(0, np.int16)
_EMPTY_VALUES = np.empty(0, np.float32)
# Numba would compile each kernel again for a strided or read-only array.
_CONTIGUOUS_AND_WRITABLE: Final = "C", "W"


@dataclass(frozen=True, slots=True, eq=False)
class Rows:
    """Rows in the dense or the sparse form that `kernels.scoring.pooling` describes.

    Dense rows have one entry of value 1 in each field, so they store only `arrays.features`.
    """

    n_fields: int
    arrays: RowArrays

    @classmethod
    def from_dense(cls, features: Int32Array) -> "Rows":
        """Create dense rows from `features` of shape (n_rows, n_fields)."""
        flat_features = np.require(features, np.int32, _CONTIGUOUS_AND_WRITABLE).reshape(-1)
        arrays = RowArrays(_EMPTY_OFFSETS, _EMPTY_FIELDS, flat_features, _EMPTY_VALUES)
        return cls(features.shape[1], arrays)

    @classmethod
    def from_sparse(
        cls,
        n_fields: int,
        offsets: Int64Array,
        fields: Int16Array,
        features: Int32Array,
        values: Float32Array,
    ) -> "Rows":
        """Create sparse rows. Arrays of another dtype or layout are converted."""
        arrays = RowArrays(
            np.require(offsets, np.int64, _CONTIGUOUS_AND_WRITABLE),
            np.require(fields, np.int16, _CONTIGUOUS_AND_WRITABLE),
            np.require(features, np.int32, _CONTIGUOUS_AND_WRITABLE),
            np.require(values, np.float32, _CONTIGUOUS_AND_WRITABLE),
        )
        return cls(n_fields, arrays)

    @property
    def is_dense(self) -> bool:
        return not len(self.arrays.offsets)

    def __len__(self) -> int:
        offsets, _, features, _ = self.arrays
        return len(features) // self.n_fields if self.is_dense else len(offsets) - 1

    @property
    def matrix(self) -> Int32Array:
        """The features of dense rows, with shape (n_rows, n_fields)."""
        return self.arrays.features.reshape(-1, self.n_fields)

    @property
    def max_row_length(self) -> int:
        return self.n_fields if self.is_dense else int(np.diff(self.arrays.offsets).max(initial=0))

    def to_sparse(self) -> "Rows":
        if not self.is_dense:
            return self
        n_rows = len(self)
        return Rows.from_sparse(
            self.n_fields,
            offsets=np.arange(n_rows + 1) * self.n_fields,
            fields=np.tile(np.arange(self.n_fields, dtype=np.int16), n_rows),
            features=self.arrays.features,
            values=np.ones(n_rows * self.n_fields, np.float32),
        )

    def densify_if_possible(self) -> "Rows":
        """Return the dense form, which is smaller and faster, or `self` if there is none."""
        offsets, fields, features, values = self.arrays
        shape = len(self), self.n_fields
        if (
            self.is_dense
            or len(features) != shape[0] * shape[1]
            or (np.diff(offsets) != self.n_fields).any()
            or (values != 1).any()
        ):
            return self
        if (fields.reshape(shape) == np.arange(self.n_fields, dtype=np.int16)).all():
            return Rows.from_dense(features.reshape(shape))
        # Sort each row by field. A row that repeats one field leaves -1 in another.
        matrix = np.full(shape, -1, np.int32)
        np.put_along_axis(matrix, fields.reshape(shape), features.reshape(shape), axis=1)
        return self if (matrix < 0).any() else Rows.from_dense(matrix)

    def take(self, rows: RowIndex) -> "Rows":
        if self.is_dense:
            matrix = self.matrix[rows] if isinstance(rows, slice) else self.matrix.take(rows, 0)
            return Rows.from_dense(matrix)
        offsets, fields, features, values = self.arrays
        entries: RowIndex
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            entries = slice(offsets[start], offsets[stop])
            new_offsets = offsets[start : stop + 1] - offsets[start]
        else:
            new_offsets, entries = take_ragged(offsets, rows)
        return Rows.from_sparse(
            self.n_fields, new_offsets, fields[entries], features[entries], values[entries]
        )

    @classmethod
    def concat(cls, chunks: Sequence["Rows"]) -> "Rows":
        if len(chunks) == 1:
            return chunks[0]
        if all(chunk.is_dense for chunk in chunks):
            return cls.from_dense(np.concatenate([chunk.matrix for chunk in chunks]))
        sparse_chunks = [chunk.to_sparse().arrays for chunk in chunks]
        row_lengths = np.concatenate([np.diff(chunk.offsets) for chunk in sparse_chunks])
        return cls.from_sparse(
            chunks[0].n_fields,
            offsets=compute_offsets(row_lengths),
            fields=np.concatenate([chunk.fields for chunk in sparse_chunks]),
            features=np.concatenate([chunk.features for chunk in sparse_chunks]),
            values=np.concatenate([chunk.values for chunk in sparse_chunks]),
        )

    def check_bounds(self, n_fields: int, n_features: int) -> None:
        """Raise ValueError if a kernel would index outside these rows or a table of this shape."""
        if cause := self._find_bounds_violation(n_fields, n_features):
            raise ValueError(
                f"These rows do not fit a model of {n_fields} fields and {n_features} features: "
                f"{cause}. Encode them with the model's own encoder."
            )

    def _find_bounds_violation(self, n_fields: int, n_features: int) -> str | None:
        offsets, fields, features, values = self.arrays
        if self.n_fields != n_fields:
            return f"they have {self.n_fields} fields"
        # A negative index is large when viewed as unsigned, so one maximum checks both bounds.
        if features.view(np.uint32).max(initial=0) >= n_features:
            return (
                f"their features range from {features.min(initial=0)} to {features.max(initial=0)}"
            )
        if self.is_dense:
            return None
        if offsets[0] != 0:
            return f"offsets[0] is {offsets[0]}; expected 0"
        if not offsets[-1] == len(fields) == len(features) == len(values):
            lengths = len(fields), len(features), len(values)
            return f"fields, features and values have lengths {lengths}; expected {offsets[-1]}"
        if (np.diff(offsets) < 0).any():
            return f"offsets decrease at row {np.argmax(np.diff(offsets) < 0)}"
        if fields.view(np.uint16).max(initial=0) >= n_fields:
            return f"their fields range from {fields.min(initial=0)} to {fields.max(initial=0)}"
        return None


@dataclass(frozen=True, slots=True, eq=False)
class Examples:
    """Rows with their labels and sample weights."""

    rows: Rows
    labels: Float32Array
    sample_weights: Float32Array | None = None  # None if all are 1.
    groups: Int64Array | None = None  # For slates: the key of each row's group.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def sample_weights_or_empty(self) -> Float32Array:
        """The form that kernels and spill files take: an empty array means that all are 1."""
        return _EMPTY_VALUES if self.sample_weights is None else self.sample_weights

    @property
    def sample_weights_or_ones(self) -> Float32Array:
        if self.sample_weights is None:
            return np.ones(len(self), np.float32)
        return self.sample_weights

    def find_group_bounds(self) -> Int64Array:
        """Return the offsets of the runs of rows that have the same group."""
        assert self.groups is not None
        is_bound = np.ones(len(self) + 1, bool)
        is_bound[1:-1] = self.groups[1:] != self.groups[:-1]
        return np.flatnonzero(is_bound)

    def take(self, rows: RowIndex) -> "Examples":
        sample_weights = None if self.sample_weights is None else self.sample_weights[rows]
        groups = None if self.groups is None else self.groups[rows]
        return Examples(self.rows.take(rows), self.labels[rows], sample_weights, groups)

    @classmethod
    def concat(cls, chunks: Sequence["Examples"]) -> "Examples":
        sample_weights = None
        if any(chunk.sample_weights is not None for chunk in chunks):
            sample_weights = np.concatenate([chunk.sample_weights_or_ones for chunk in chunks])
        groups = [chunk.groups for chunk in chunks if chunk.groups is not None]
        return cls(
            Rows.concat([chunk.rows for chunk in chunks]),
            np.concatenate([chunk.labels for chunk in chunks]),
            sample_weights,
            np.concatenate(groups) if groups else None,
        )
