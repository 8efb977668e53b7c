"""Quantized changes to table rows, which distributed workers exchange.

The delta of a table row is an int8 for each factor, in `quantized`, times one float32, in `scales`.
`partitions` is the stack of the threads' partitions of `table` (see `layout`), while `base_table`
is in the host layout. A feature index past the end of the table is the bias, which has no factors.
"""

import numpy as np

from fieldwise.arrays import (
    Float32Array,
    Float32Array2D,
    Int8Array,
    Int8Array2D,
    Int16Array,
    Int32Array,
    Int64Array,
    Int64Array3D,
)
from fieldwise.kernels.base.jit import inline, kernel
from fieldwise.kernels.base.layout import BASE_OFFSET, PARTNER_START, PARTNER_STOP, ROW_STRIDE
from fieldwise.kernels.base.loops import scalar_range
from fieldwise.kernels.base.simd import Pointer, get_pointer, load4, store

_MAGNITUDE_MASK = 0x7FFFFFFF  # All bits of a float32 except the sign.
_MAX_QUANTIZED = 127  # The largest magnitude that an int8 has with either sign.
_MIN_SCALE = 1e-30  # Keeps the reciprocal finite for a delta of zeros.


@inline
def _quantize_delta(delta: Float32Array, quantized: Int8Array) -> np.float32:
    """Write `delta` to `quantized` as integer multiples of a scale. Return the scale."""
    bits = delta.view(np.int32)
    max_bits = np.int32(0)
    for k in range(len(delta)):  # Magnitudes sort like their bits, and an integer max vectorizes.
        max_bits = max(max_bits, np.int32(bits[k] & _MAGNITUDE_MASK))
    scale = np.int32(max_bits).view(np.float32) / np.float32(_MAX_QUANTIZED)
    inverse_scale = np.float32(1) / max(scale, np.float32(_MIN_SCALE))
    for k in range(len(delta)):
        quantized[k] = np.int32(np.rint(delta[k] * inverse_scale))
    return scale


@inline
def _get_row_slice(
    table: Float32Array, field_layout: Int64Array, padded_factors: int, feature: int
) -> tuple[Pointer, int, int]:
    """Return the table row of `feature` in a partition, and the bounds of the floats stored there.

    `field_layout` is the partition's row for the field of `feature`.
    """
    table_row = get_pointer(table, field_layout[BASE_OFFSET] + feature * field_layout[ROW_STRIDE])
    start = field_layout[PARTNER_START] * padded_factors
    stop = field_layout[PARTNER_STOP] * padded_factors
    return table_row, start, stop


@kernel
def compute_factor_deltas(
    table: Float32Array2D,
    partitions: Int64Array3D,
    padded_factors: int,
    feature_fields: Int16Array,
    base_table: Float32Array2D,
    features: Int32Array,
    scales: Float32Array,
    quantized: Int8Array2D,
) -> None:
    """Write `table - base_table` for `features[i]` to `scales[i]` and `quantized[i]`."""
    delta = np.zeros(table.shape[1], np.float32)
    for i in range(len(features)):
        feature = features[i]
        if feature < len(table):
            base_row = get_pointer(base_table, feature * len(delta))
            for thread_index in range(len(partitions)):
                field_layout = partitions[thread_index, feature_fields[feature]]
                table_row, start, stop = _get_row_slice(
                    table, field_layout, padded_factors, feature
                )
                for k in scalar_range(start, stop, 4):
                    store(delta, k, load4(table_row, k) - load4(base_row, k))
            scales[i] = _quantize_delta(delta, quantized[i])


@kernel
def sum_factor_deltas(
    order: Int64Array,
    group_bounds: Int64Array,
    scales: Float32Array,
    quantized: Int8Array2D,
    sum_scales: Float32Array,
    sum_quantized: Int8Array2D,
) -> None:
    """Set output delta i to the sum of the deltas `order[group_bounds[i] : group_bounds[i+1]]`."""
    delta_sum = np.empty(quantized.shape[1], np.float32)
    for i in range(len(sum_scales)):
        delta_sum[:] = 0
        for j in order[group_bounds[i] : group_bounds[i + 1]]:
            scale = scales[j]
            quantized_row = quantized[j]
            for k in range(len(delta_sum)):
                delta_sum[k] += scale * np.float32(quantized_row[k])
        sum_scales[i] = _quantize_delta(delta_sum, sum_quantized[i])


@kernel
def apply_factor_deltas(
    table: Float32Array2D,
    partitions: Int64Array3D,
    padded_factors: int,
    feature_fields: Int16Array,
    base_table: Float32Array2D,
    features: Int32Array,
    scales: Float32Array,
    quantized: Int8Array2D,
) -> None:
    """Set `table` to `base_table` plus delta i for each `features[i]`. The tables may be one."""
    delta = np.empty(table.shape[1], np.float32)
    for i in range(len(features)):
        feature = features[i]
        if feature < len(table):
            base_row = get_pointer(base_table, feature * len(delta))
            scale = scales[i]
            quantized_row = quantized[i]
            for k in range(len(delta)):
                delta[k] = scale * np.float32(quantized_row[k])
            for thread_index in range(len(partitions)):
                field_layout = partitions[thread_index, feature_fields[feature]]
                table_row, start, stop = _get_row_slice(
                    table, field_layout, padded_factors, feature
                )
                for k in scalar_range(start, stop, 4):
                    store(table_row, k, load4(base_row, k) + load4(delta, k))
