"""Score rows with a field-aware factorization machine.

For a row whose features i have fields f_i and values x_i, the raw score is

    bias + sum of w_i * x_i + sum over i < j of dot(v[i, f_j], v[j, f_i]) * x_i * x_j

where w is `linear` and v is the factor table.
"""

import numpy as np

from fieldwise.arrays import (
    Float32Array,
    Float32Array2D,
    Float64Array,
    Int16Array,
    Int32Array,
    Int64Array,
    Int64Array2D,
)
from fieldwise.kernels.base.jit import kernel
from fieldwise.kernels.base.layout import CACHE_LINE_FLOATS
from fieldwise.kernels.base.loops import scalar_range
from fieldwise.kernels.base.simd import get_address, get_pointer, prefetch
from fieldwise.kernels.scoring.pooling import (
    RowArrays,
    TableView,
    get_entry_bounds,
    locate_features,
    pad_field_count,
    pool_row,
)
from fieldwise.kernels.scoring.tiles import PREFETCH_TABLE_ROWS, score_tiles


@kernel
def score_rows(
    offsets: Int64Array,
    fields: Int16Array,
    features: Int32Array,
    values: Float32Array,
    bias: float,
    linear: Float32Array,
    table: Float32Array2D,
    padded_factors: int,
    tiles: Int64Array2D,
    partition: Int64Array2D,
    row_start: int,
    row_stop: int,
    raw_scores: Float64Array,
) -> None:
    """Write `raw_scores[r]` for each row r from `row_start` up to `row_stop`.

    The members of `RowArrays` and `TableView` are separate arguments, because Numba takes
    microseconds to determine the type of a tuple.
    """
    rows = RowArrays(offsets, fields, features, values)
    n_fields = len(partition)
    view = TableView(table, n_fields, padded_factors, partition)
    padded_fields = pad_field_count(n_fields)
    stride = table.shape[1]
    is_sparse = len(offsets) > 0

    # A table row of zeros, the pooled table rows if rows are sparse, and the intra-field scores.
    scratch = np.empty((n_fields * is_sparse + 1) * stride + n_fields, np.float32)
    intra_field_scores = get_pointer(scratch, len(scratch) - n_fields)
    for k in scalar_range(0, stride, 1):
        scratch[k] = 0
    zeros_address = get_address(scratch, 0)
    addresses = np.empty(2 * padded_fields, np.intp)
    for f in scalar_range(0, 2 * padded_fields, 1):
        addresses[f] = zeros_address
    row_addresses = get_pointer(addresses, 0)
    prefetch_addresses = get_pointer(addresses, padded_fields)

    if row_start < row_stop:  # No iteration prefetches the first row, the only one in predict_one.
        entry_start, entry_stop = get_entry_bounds(rows, row_start, n_fields)
        for e in scalar_range(entry_start, entry_stop, 1):
            prefetch(linear, features[e])
            for k in scalar_range(0, stride, CACHE_LINE_FLOATS):
                prefetch(table, features[e] * stride + k)
    for r in scalar_range(row_start, row_stop, 1):
        score = bias
        entry_start, entry_stop = get_entry_bounds(rows, r, n_fields)
        for e in scalar_range(entry_start, entry_stop, 1):
            score += linear[features[e]] * (values[e] if is_sparse else np.float32(1))
        if padded_factors:
            prefetch_row = min(r + 1 + PREFETCH_TABLE_ROWS // padded_fields, row_stop - 1)
            locate_features(rows, prefetch_row, view, prefetch_addresses)
            entry_start, entry_stop = get_entry_bounds(rows, prefetch_row, n_fields)
            for e in scalar_range(entry_start, entry_stop, 1):
                prefetch(linear, features[e])
            if is_sparse:
                pooled_rows = get_pointer(scratch, stride)
                pool_row(
                    rows, r, view, row_addresses, pooled_rows, zeros_address, intra_field_scores
                )
                for f in scalar_range(0, n_fields, 1):
                    score += intra_field_scores[f]
            else:
                locate_features(rows, r, view, row_addresses)
            score += score_tiles(
                row_addresses,
                prefetch_addresses,
                get_pointer(tiles, 0),
                tile_start=np.intp(0),
                tile_stop=len(tiles),
                n_fields=n_fields,
                padded_factors=padded_factors,
            )
        raw_scores[r] = score
    # Numba frees an array after its last use, even if pointers into it remain. This is that use.
    scratch[0] = addresses[0] = 0
