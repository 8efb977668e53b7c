"""The sparse step of the pilot model in `training.preparation.vectors.pilot`."""

import numpy as np

from fieldwise.arrays import Float32Array
from fieldwise.kernels.base.jit import kernel
from fieldwise.kernels.base.loops import scalar_range
from fieldwise.kernels.base.simd import get_pointer, load4, prefetch, splat4, store, sum_lanes
from fieldwise.kernels.scoring.pooling import RowArrays

LANES = 4  # The width of every matrix is a multiple of this.
PREFETCH_ENTRIES = 8  # A feature's rows are scattered in memory.


@kernel
def step_features(
    columns: RowArrays,
    width: int,
    precisions: Float32Array,
    partners: Float32Array,
    hessians: Float32Array,
    gradients: Float32Array,
    table: Float32Array,
    sums: Float32Array,
) -> None:
    """Take a Newton step on each feature's vector in turn. Matrices are flat, with `width` columns.

    Row n has the score dot(`sums[n]`, `partners[n]`), where `sums[n]` adds value * `table[j]` over
    its features j. `columns` lists the rows and values of each feature. The loss is quadratic, with
    `gradients` and `hessians` by the scores, plus `precisions` * `table`^2 / 2. The direction uses
    the diagonal of the Hessian, and the length is exact. Updates the last three arrays.
    """
    offsets, _, rows, values = columns
    scratch = np.empty(2 * width, np.float32)
    direction, diagonal = get_pointer(scratch, 0), get_pointer(scratch, width)
    score_changes = np.empty(len(rows), np.float32)
    for j in scalar_range(0, len(offsets) - 1, 1):
        vector, precision = get_pointer(table, j * width), get_pointer(precisions, j * width)
        for k in scalar_range(0, width, 1):
            direction[k] = -precision[k] * vector[k]
            diagonal[k] = precision[k]
        for e in scalar_range(offsets[j], offsets[j + 1], 1):
            later_row = np.int64(rows[min(e + PREFETCH_ENTRIES, len(rows) - 1)])
            prefetch(partners, later_row * width)
            prefetch(sums, later_row * width)
            partner = get_pointer(partners, rows[e] * width)
            gradient = splat4(gradients[rows[e]] * values[e])
            hessian = splat4(hessians[rows[e]] * values[e] * values[e])
            for k in scalar_range(0, width, LANES):
                lanes = load4(partner, k)
                store(direction, k, load4(direction, k) - gradient * lanes)
                store(diagonal, k, load4(diagonal, k) + hessian * lanes * lanes)
        slope = curvature = 0.0
        for k in scalar_range(0, width, 1):
            direction[k] /= diagonal[k]
            slope += diagonal[k] * direction[k] * direction[k]
            curvature += precision[k] * direction[k] * direction[k]
        for e in scalar_range(offsets[j], offsets[j + 1], 1):
            partner = get_pointer(partners, rows[e] * width)
            products = splat4(0.0)
            for k in scalar_range(0, width, LANES):
                products = products + load4(direction, k) * load4(partner, k)
            score_changes[e] = values[e] * sum_lanes(products)
            curvature += hessians[rows[e]] * score_changes[e] * score_changes[e]
        step = np.float32(slope / curvature if curvature > 0 else 0)
        for k in scalar_range(0, width, 1):
            vector[k] += step * direction[k]
        for e in scalar_range(offsets[j], offsets[j + 1], 1):
            gradients[rows[e]] += step * hessians[rows[e]] * score_changes[e]
            row_sum = get_pointer(sums, rows[e] * width)
            scale = splat4(step * values[e])
            for k in scalar_range(0, width, LANES):
                store(row_sum, k, load4(row_sum, k) + scale * load4(direction, k))
    scratch[0] = 0  # Numba frees an array after its last use, even if pointers into it remain.
