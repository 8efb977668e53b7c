"""The vectors of a column in a pilot model, and a Newton step on a linear map of them."""

from typing import NamedTuple

import numpy as np

from fieldwise.arrays import BoolArray, Float32Array, FloatArray, Int64Array, compute_offsets
from fieldwise.data.encoding.rows import Rows
from fieldwise.kernels.embeddings import sum_vectors
from fieldwise.training.preparation.vectors.regression import VectorRegression

MIN_MEAN_SQUARE = 1e-8  # Of a partner's element. Keeps the step of an unused one finite.
HALF_WEIGHT_ROWS = 20  # With so many rows, a vector's traits are about as uncertain as e is large.
HESSIAN_PRIOR_ROWS = 5  # The mean Hessian of fewer rows is too noisy to scale a step.


def transpose_entries(
    rows: Int64Array, features: Int64Array, values: Float32Array, n_features: int
) -> Rows:
    """Return a sparse row for each feature, whose entries are the rows that have it."""
    order = np.argsort(features << 32 | rows)
    offsets = compute_offsets(np.bincount(features, minlength=n_features))
    return Rows.from_sparse(1, offsets, np.empty(0, np.int16), rows[order], values[order])  # type: ignore[arg-type]


def sum_by_feature(columns: Rows, row_values: FloatArray) -> Float32Array:
    """Return the sum of value * `row_values` over the rows of each feature."""
    table = np.ascontiguousarray(row_values, np.float32).reshape(len(row_values), -1)
    return sum_vectors(columns.arrays, np.arange(len(columns)), table)  # type: ignore[no-any-return]


def compute_dots(left: Float32Array, right: Float32Array) -> Float32Array:
    return np.einsum("ij,ij->i", left, right)  # type: ignore[no-any-return]


class VectorDesign(NamedTuple):
    """The vectors of one column, for the rows of a pilot model."""

    regression: VectorRegression
    codes: Int64Array  # -1 if missing.
    row_counts: Int64Array  # Of each vector.
    columns: Rows  # The rows of each vector.

    @classmethod
    def create(cls, regression: VectorRegression, codes: Int64Array) -> "VectorDesign":
        rows = np.flatnonzero(codes >= 0)
        values = np.ones(len(rows), np.float32)
        columns = transpose_entries(rows, codes[rows], values, len(regression.matrix))
        return cls(regression, codes, np.diff(columns.arrays.offsets), columns)

    def expand_rows(self, vector_values: Float32Array) -> Float32Array:
        """Return the values of each row's vector, or zeros if it is missing."""
        row_values = vector_values.take(self.codes, axis=0)
        row_values[self.codes < 0] = 0
        return row_values


def compute_vector_weights(row_counts: Int64Array) -> FloatArray:
    return row_counts / (row_counts + HALF_WEIGHT_ROWS)


class MapStep(NamedTuple):
    """A Newton step on the linear map of a vector column. Matrices have a row for each vector."""

    targets: Float32Array  # Each vector's values after a step of its own.
    information: Float32Array  # The precision of `targets`.
    coefficients: Float32Array  # Of the regression of `targets` on the vectors.
    changes: Float32Array  # Of the map's outputs, for a length of 1.
    length: float


def compute_map_step(
    design: VectorDesign,
    values: Float32Array,
    outputs: Float32Array,
    partners: Float32Array,
    gradients: Float32Array,
    hessians: Float32Array,
    mask: BoolArray | None,
) -> MapStep:
    """Each vector's `values` include the map's `outputs`. Only the columns in `mask` change."""
    counts = design.row_counts[:, None].astype(np.float32)
    hessian_sums = sum_by_feature(design.columns, hessians) + HESSIAN_PRIOR_ROWS * hessians.mean()
    mean_squares = hessians @ np.square(partners) / hessians.sum() + MIN_MEAN_SQUARE
    information = hessian_sums * (counts / (counts + HESSIAN_PRIOR_ROWS)) * mean_squares
    gradient_sums = sum_by_feature(design.columns, gradients[:, None] * partners)
    gradient_sums /= np.where(counts > 0, information, np.float32(1))
    targets = values - gradient_sums
    coefficients = design.regression.fit_coefficients(targets)
    if mask is not None:
        coefficients *= mask
    changes = design.regression.matrix @ coefficients - outputs
    # Shorten the step if its curvature exceeds what `information` predicts.
    curvature = float(hessians @ compute_dots(design.expand_rows(changes), partners) ** 2)
    predicted = float(compute_dots(information * changes, changes).sum())
    length = predicted / curvature if curvature > predicted else 1.0
    return MapStep(targets, information, coefficients, changes, length)
