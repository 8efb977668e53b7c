"""The pass over the weights between SGD rounds: apply the L2 penalty, and update the average.

The penalty is a proximal step, weight /= 1 + rate * penalty. The running average then moves towards
the weight by the fraction `averaging_weight`; a fraction of 1 copies the weight exactly.

The bins of a number have a proximal step of their own, which makes adjacent bins similar.
A *chain* is the bins of one number. Each bin's value x is a point s of a curve, plus a deviation.
The step replaces the values u of a chain with the x that minimize, together with s, the sum of

    (x[i] - u[i])^2 / (rates[i] * penalty)
    + (x[i] - s[i])^2 / deviation_variances[i]
    + widths[i] * s[i]^2
    + couplings[i] * (s[i + 1] - s[i])^2

Eliminating x leaves a tridiagonal system in s, which the Thomas algorithm solves.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, Float32Array2D, Int16Array, Int64Array, Int64Array3D
from fieldwise.kernels.base.jit import kernel
from fieldwise.kernels.base.layout import (
    BASE_OFFSET,
    CACHE_LINE_FLOATS,
    PARTITION_COLUMNS,
    PARTNER_START,
    PARTNER_STOP,
    ROW_STRIDE,
    VECTOR_LANES,
)
from fieldwise.kernels.base.loops import scalar_range
from fieldwise.kernels.base.simd import get_pointer, load4, prefetch, splat4, store
from fieldwise.kernels.solvers.workspace import ACCUMULATOR, LINEAR_COLUMNS, WEIGHT

MAX_LINEAR_WEIGHT = 1e4  # A weight of this magnitude means that training has diverged.
_PREFETCH_FLOATS = 2048  # Floats processed between a prefetch and its use, to hide its latency.
_DENORMAL_GUARD = 1e-10  # Adding and subtracting it rounds tiny factors to 0, not to denormals.
_MIN_VARIANCE = 1e-12  # Prevents a division by zero where a rate or a penalty is 0.


class SmoothingInputs(NamedTuple):
    """The arrays from `features` to `deviation_variances` have an element for each bin."""

    chain_bounds: Int64Array  # (n_chains + 1,): the bounds of each chain's bins. None is empty.
    chain_fields: Int16Array
    features: Int64Array
    rates: Float32Array
    widths: Float32Array  # Positive.
    couplings: Float32Array  # With the next bin. 0 for the last bin of a chain.
    deviation_variances: Float32Array  # With 0, the bin lies on the curve.
    penalties: Float32Array2D  # (n_fields, n_fields): by field and partner field.


@kernel
def shrink_and_average_linear(
    features: Int64Array,
    prior_fractions: Float32Array,
    penalty: float,
    averaging_weight: float,
    linear: Float32Array2D,
    average_linear: Float32Array,
    rates: Float32Array,
) -> bool:
    """Shrink and average the linear weights of `features`. Return False if any has diverged.

    `prior_fractions[i]` is the fraction of `penalty` to apply to `features[i]`. `rates[i]` is set
    to that fraction over the square root of the feature's accumulator.
    """
    is_bounded = True
    for i in scalar_range(0, len(features), 1):
        linear_row = get_pointer(linear, LINEAR_COLUMNS * features[i])
        average = get_pointer(average_linear, features[i])
        rates[i] = prior_fractions[i] / np.sqrt(linear_row[ACCUMULATOR])
        linear_row[WEIGHT] /= np.float32(1) + rates[i] * np.float32(penalty)
        average[0] = linear_row[WEIGHT] + np.float32(1 - averaging_weight) * (
            average[0] - linear_row[WEIGHT]
        )
        is_bounded &= abs(linear_row[WEIGHT]) < MAX_LINEAR_WEIGHT
    return is_bounded


@kernel
def shrink_and_average_factors(
    table: Float32Array2D,
    partitions: Int64Array3D,
    padded_factors: int,
    features: Int64Array,
    fields: Int16Array,
    rates: Float32Array,
    row_fractions: Float32Array,
    penalties: Float32Array2D,
    averaging_weight: float,
    average_table: Float32Array2D,
    weighted_squares: Float32Array2D,
) -> None:
    """Shrink and average the factors of `features`.

    `partitions` is the stack of the threads' partitions of `table`, while `average_table` is in the
    host layout. `fields`, `rates` and `row_fractions` have an element for each of `features`. A
    vector of field f for partner g has the penalty `penalties[f, g]`. Each squared factor, times
    its feature's row fraction, is added to `weighted_squares[f]`, which is laid out as a table row.
    """
    one = np.float32(1)
    decay = splat4(np.float32(1 - averaging_weight))
    stride = average_table.shape[1]
    n_fields = len(penalties)
    for i in scalar_range(0, len(features), 1):
        feature = features[i]
        f = fields[i]
        row_fraction = splat4(row_fractions[i])
        rate = rates[i]
        prefetch_index = min(i + 1 + _PREFETCH_FLOATS // stride, len(features) - 1)
        prefetch_distance = features[prefetch_index] - feature  # In table rows.
        average_row = get_pointer(average_table, feature * stride)
        squares_row = get_pointer(weighted_squares, f * weighted_squares.shape[1])
        field_penalties = get_pointer(penalties, f * n_fields)
        for k in scalar_range(0, stride, CACHE_LINE_FLOATS):
            prefetch(average_row, prefetch_distance * stride + k)
        for thread_index in scalar_range(0, len(partitions), 1):
            field_layout = get_pointer(
                partitions, PARTITION_COLUMNS * (thread_index * n_fields + f)
            )
            row_offset = field_layout[BASE_OFFSET] + feature * field_layout[ROW_STRIDE]
            table_row = get_pointer(table, row_offset)
            slice_start = field_layout[PARTNER_START] * padded_factors
            slice_stop = field_layout[PARTNER_STOP] * padded_factors
            for k in scalar_range(slice_start, slice_stop, CACHE_LINE_FLOATS):
                prefetch(table_row, prefetch_distance * field_layout[ROW_STRIDE] + k)
            for g in scalar_range(field_layout[PARTNER_START], field_layout[PARTNER_STOP], 1):
                shrinkage = splat4(one / (one + rate * field_penalties[g]))
                for k in scalar_range(g * padded_factors, (g + 1) * padded_factors, 4):
                    factors = load4(table_row, k) * shrinkage
                    factors = factors + splat4(_DENORMAL_GUARD) - splat4(_DENORMAL_GUARD)
                    store(table_row, k, factors)
                    store(average_row, k, factors + decay * (load4(average_row, k) - factors))
                    store(squares_row, k, load4(squares_row, k) + row_fraction * factors * factors)


@kernel
def smooth_chains(
    table: Float32Array2D, partitions: Int64Array3D, padded_factors: int, inputs: SmoothingInputs
) -> None:
    """Apply the step to each factor of each chain. `partitions` is a stack, as above."""
    one = np.float32(1)
    n_fields = len(inputs.penalties)
    max_length = 0
    for chain in scalar_range(0, len(inputs.chain_fields), 1):
        max_length = max(max_length, inputs.chain_bounds[chain + 1] - inputs.chain_bounds[chain])
    # Row j + 1 is for bin j of a chain. It holds the right-hand side, and then the curve.
    curve = np.zeros((max_length + 2, n_fields * padded_factors), np.float32)
    # The pivots without their coupling to the next bin, so that no subtraction loses precision.
    partial_pivots = np.ones((max_length + 1, n_fields), np.float32)
    precisions = np.ones((max_length + 1, n_fields), np.float32)  # Of u, given the curve.

    for chain in scalar_range(0, len(inputs.chain_fields), 1):
        start = inputs.chain_bounds[chain]
        length = inputs.chain_bounds[chain + 1] - start
        f = inputs.chain_fields[chain]
        for thread_index in scalar_range(0, len(partitions), 1):
            base_offset = partitions[thread_index, f, BASE_OFFSET]
            row_stride = partitions[thread_index, f, ROW_STRIDE]
            partner_start = partitions[thread_index, f, PARTNER_START]
            partner_stop = partitions[thread_index, f, PARTNER_STOP]

            for j in scalar_range(0, length, 1):  # Forward elimination.
                i = start + j
                table_row = get_pointer(table, base_offset + inputs.features[i] * row_stride)
                previous_row = get_pointer(curve, j * curve.shape[1])
                curve_row = get_pointer(previous_row, curve.shape[1])
                coupling = inputs.couplings[i - 1] if j else np.float32(0)
                variance = inputs.deviation_variances[i] + np.float32(_MIN_VARIANCE)
                for g in scalar_range(partner_start, partner_stop, 1):
                    precision = one / (inputs.rates[i] * inputs.penalties[f, g] + variance)
                    multiplier = coupling / (partial_pivots[j, g] + coupling)
                    precisions[j + 1, g] = precision
                    partial_pivots[j + 1, g] = (
                        precision + inputs.widths[i] + multiplier * partial_pivots[j, g]
                    )
                    for k in scalar_range(
                        g * padded_factors, (g + 1) * padded_factors, VECTOR_LANES
                    ):
                        carried = splat4(multiplier) * load4(previous_row, k)
                        store(curve_row, k, splat4(precision) * load4(table_row, k) + carried)

            for n_solved in scalar_range(0, length, 1):  # Back substitution.
                j = length - 1 - n_solved
                i = start + j
                table_row = get_pointer(table, base_offset + inputs.features[i] * row_stride)
                curve_row = get_pointer(curve, (j + 1) * curve.shape[1])
                next_row = get_pointer(curve_row, curve.shape[1])
                coupling = inputs.couplings[i]
                for g in scalar_range(partner_start, partner_stop, 1):
                    inverse_pivot = splat4(one / (partial_pivots[j + 1, g] + coupling))
                    kept_fraction = splat4(inputs.deviation_variances[i] * precisions[j + 1, g])
                    for k in scalar_range(
                        g * padded_factors, (g + 1) * padded_factors, VECTOR_LANES
                    ):
                        carried = splat4(coupling) * load4(next_row, k)
                        point = (load4(curve_row, k) + carried) * inverse_pivot
                        store(curve_row, k, point)
                        store(table_row, k, point + kept_fraction * (load4(table_row, k) - point))


def smooth_gathered_rows(
    table_rows: Float32Array, padded_factors: int, inputs: SmoothingInputs
) -> None:
    """Like `smooth_chains`, for a contiguous array with the table row of each bin, in order."""
    n_fields = len(inputs.penalties)
    partitions = np.zeros((1, n_fields, PARTITION_COLUMNS), np.int64)
    partitions[..., ROW_STRIDE] = table_rows.shape[1]
    partitions[..., PARTNER_STOP] = n_fields
    row_indices = np.arange(len(table_rows))
    smooth_chains(table_rows, partitions, padded_factors, inputs._replace(features=row_indices))
