"""The gradient of the pair term by the factors, for a caller that has its own optimizer."""

import numpy as np

from fieldwise.arrays import Float32Array, Float32Array2D, Int64Array, Int64Array2D
from fieldwise.kernels.base.jit import inline, kernel
from fieldwise.kernels.base.layout import CACHE_LINE_FLOATS
from fieldwise.kernels.base.simd import get_address, get_pointer, prefetch
from fieldwise.kernels.scoring.pooling import (
    RowArrays,
    TableView,
    add_pooled_gradient,
    clear_table_row,
    get_entry_bounds,
    get_feature_address,
    is_pooled,
    locate_features,
    pad_field_count,
    pool_row,
)
from fieldwise.kernels.scoring.tiles import update_tiles


@inline
def _prefetch_table_row(table: Float32Array, i: int) -> None:
    for k in range(0, table.shape[1], CACHE_LINE_FLOATS):
        prefetch(table, i * table.shape[1] + k)


@kernel
def add_gradient(
    rows: RowArrays,
    score_gradients: Float32Array,
    view: TableView,
    tiles: Int64Array2D,
    output_indices: Int64Array,
    output: Float32Array2D,
) -> None:
    """Add the gradient of each row r's pair term, times `score_gradients[r]`, to `output`.

    The gradient by the table row of entry e is added to `output[output_indices[e]]`.
    """
    n_fields = view.n_fields
    padded_fields = pad_field_count(n_fields)
    stride = view.table.shape[1]
    is_sparse = len(rows.offsets) > 0

    scratch = np.zeros((2 * n_fields * is_sparse + 2, stride), np.float32)
    zeros_address = get_address(scratch, 0)
    discard_address = get_address(scratch, stride)  # The target of fields without entries.
    pooled_rows = get_pointer(scratch, 2 * stride)
    pooled_gradients = get_pointer(scratch, (2 + n_fields) * stride)
    addresses = np.empty(2 * padded_fields, np.intp)
    field_values = np.zeros(2 * padded_fields, np.float32)
    row_addresses = get_pointer(addresses, 0)
    target_addresses = get_pointer(addresses, padded_fields)
    step_sizes = get_pointer(field_values, 0)
    intra_field_scores = get_pointer(field_values, padded_fields)
    for f in range(padded_fields):
        row_addresses[f] = zeros_address

    for r in range(len(score_gradients)):
        next_row = min(r + 1, len(score_gradients) - 1)
        entry_start, entry_stop = get_entry_bounds(rows, next_row, n_fields)
        for e in range(entry_start, entry_stop):
            _prefetch_table_row(view.table, rows.features[e])
            _prefetch_table_row(output, output_indices[e])
        entry_start, entry_stop = get_entry_bounds(rows, r, n_fields)
        if is_sparse:
            pool_row(rows, r, view, row_addresses, pooled_rows, zeros_address, intra_field_scores)
        else:
            locate_features(rows, r, view, row_addresses)
        for f in range(padded_fields):
            target_addresses[f] = discard_address
        for e in range(entry_start, entry_stop):
            f = rows.fields[e] if is_sparse else e - entry_start
            if is_pooled(view, row_addresses, pooled_rows, f):
                target_addresses[f] = get_address(pooled_gradients, f * stride)
                step_sizes[f] = 1
                clear_table_row(view, f, target_addresses[f])
            else:
                target_addresses[f] = get_address(output, output_indices[e] * stride)
                step_sizes[f] = score_gradients[r]
        update_tiles(
            row_addresses,
            target_addresses,
            step_sizes,
            get_pointer(tiles, 0),
            tile_start=0,
            tile_stop=len(tiles),
            n_fields=n_fields,
            padded_factors=view.padded_factors,
        )
        for e in range(entry_start, entry_stop if is_sparse else entry_start):
            f = rows.fields[e]
            if is_pooled(view, row_addresses, pooled_rows, f):
                add_pooled_gradient(
                    view,
                    f,
                    rows.values[e],
                    feature_address=get_feature_address(view, f, rows.features[e]),
                    pooled_address=row_addresses[f],
                    gradient_address=target_addresses[f],
                    target_address=get_address(output, output_indices[e] * stride),
                    step_size=score_gradients[r],
                )
    # Numba frees an array after its last use, even if pointers into it remain. This is that use.
    scratch[0, 0] = field_values[0] = addresses[0] = 0
