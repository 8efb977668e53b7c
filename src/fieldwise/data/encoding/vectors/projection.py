"""The linear map from a dense vector x to the values of its entries, its *coordinates*:

    z = clip(weights @ (x - mean), -MAX_COORDINATE, MAX_COORDINATE)

Coordinate k is the value of the transform's feature 1 + k. So the field's pooled vector for each
partner field is a linear map of x, whose *rank* is the number of coordinates. A missing vector has
one entry, the fallback feature. `training.preparation.vectors` learns the projection.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fieldwise.arrays import Float32Array, FloatArray, Int64Array, Tensors
from fieldwise.data.base.batch import Batch
from fieldwise.data.base.float_lists import iter_row_chunks
from fieldwise.data.encoding.vectors.reading import Vectors
from fieldwise.kernels.parsing.vectors import insert_coordinates, project_vectors
from fieldwise.kernels.scoring.pooling import RowArrays
from fieldwise.limits import MAX_VECTOR_LENGTH

# In training, coordinates are centered and uncorrelated. Four have the norm of one category.
COORDINATE_DEVIATION = 0.5

# The flat coordinates of some vectors, and the code of each row's vector, or -1 if it is missing.
Coordinates = tuple[Float32Array, Int64Array]


@dataclass(frozen=True, eq=False)
class Projection:
    mean: Float32Array  # (length,)
    weights: Float32Array  # (rank, length)

    @classmethod
    def create_empty(cls, length: int) -> Self:
        """Return a projection of rank 0, with which every row gets the fallback feature."""
        return cls(np.zeros(length, np.float32), np.zeros((0, length), np.float32))

    @property
    def length(self) -> int:
        return len(self.mean)

    @property
    def rank(self) -> int:
        return len(self.weights)

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the cached properties."""
        return type(self), (self.mean, self.weights)

    @cached_property
    def _kernel_arrays(self) -> tuple[Float32Array, Float32Array]:
        return self.mean.copy(), self.weights.flatten()  # Writable, as the kernel requires.

    @cached_property
    def _struct(self) -> struct.Struct:
        return struct.Struct(f"{self.length}f")

    def project_matrix(self, matrix: FloatArray) -> Float32Array:
        """Return (n_vectors, rank) coordinates, which are NaN for a vector that is not finite."""
        coordinates = np.empty((len(matrix), self.rank), np.float32)
        with np.errstate(over="ignore"):
            for rows in iter_row_chunks(matrix):
                elements = np.require(matrix[rows], np.float32, ("C", "W", "A")).ravel()
                project_vectors(elements, *self._kernel_arrays, coordinates[rows].ravel())
        return coordinates

    def project_vectors(self, vectors: Vectors, batch: Batch, column: str) -> Coordinates:
        """`vectors` are those of `column`. Raise `DataError` if one is not finite."""
        coordinates = self.project_matrix(vectors.matrix)
        if np.isnan(coordinates).any():
            vectors.check_finite(~np.isnan(coordinates), batch, column)
        return coordinates.ravel(), vectors.codes

    def project_cells(self, cells: Sequence[Any]) -> Coordinates | None:
        """The fast path for a few Python values. Return None if they need `read_vectors`."""
        buffer = bytearray()
        codes = []
        try:
            for cell in cells:
                codes.append(-1 if cell is None else len(buffer) // self._struct.size)
                if type(cell) is list or type(cell) is tuple:
                    buffer += self._struct.pack(*cell)
                elif type(cell) is np.ndarray and cell.shape == self.mean.shape:
                    with np.errstate(over="ignore"):
                        buffer += cell.astype(np.float32, "C", "same_kind", copy=False).data
                elif cell is not None:
                    return None
        except (struct.error, OverflowError, TypeError):
            return None
        coordinates = np.empty(len(buffer) // self._struct.size * self.rank, np.float32)
        if project_vectors(np.frombuffer(buffer, np.float32), *self._kernel_arrays, coordinates):
            return coordinates, np.array(codes)
        return None

    def insert_entries(
        self, rows: RowArrays, fallback_feature: int, coordinates: Coordinates
    ) -> RowArrays:
        """Replace `fallback_feature`, which each sparse row has once. Modifies `rows.offsets`."""
        flat_coordinates, codes = coordinates
        rank = self.rank
        capacity = len(rows.features) + len(codes) * (rank - 1)
        fields = np.empty(capacity, np.int16)
        features = np.empty(capacity, np.int32)
        values = np.empty(capacity, np.float32)
        n_entries = insert_coordinates(
            *rows, fallback_feature, rank, codes, flat_coordinates, fields, features, values
        )
        if n_entries < capacity:
            fields, features, values = fields[:n_entries], features[:n_entries], values[:n_entries]
        return RowArrays(rows.offsets, fields, features, values)

    def to_tensors(self) -> Tensors:
        return {"mean": self.mean, "weights": self.weights}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        """Invert `to_tensors`. Raise ValueError if the tensors are invalid."""
        mean, weights = tensors["mean"], tensors["weights"]
        if not (
            mean.ndim == 1
            and weights.shape[1:] == mean.shape
            and 1 <= len(weights) <= len(mean) <= MAX_VECTOR_LENGTH
        ):
            raise ValueError(
                f"a projection's tensors have the shapes {mean.shape} and {weights.shape}; "
                f"expected (length,) and (rank, length), with 1 <= rank <= length <= "
                f"{MAX_VECTOR_LENGTH}"
            )
        for name, tensor in ("mean", mean), ("weights", weights):
            if tensor.dtype != np.float32 or not np.isfinite(tensor).all():
                raise ValueError(f"a projection's {name!r} is invalid; expected finite float32")
        return cls(mean, weights)
