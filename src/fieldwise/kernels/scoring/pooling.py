"""Pool a row's entries into one table row for each field, and distribute gradients back to them.

With v[i, g] the vector of feature i for partner field g, and x_i its value, define

    p[f, g] = sum of x_i * v[i, g] over the row's features i in field f.

`row_addresses[f]` is the address of p[f, :], which `tiles` reads. For a field with one feature of
value 1, that is the feature's table row. Any other field with entries is *pooled*: its sum is
computed in a scratch table row. The pairs within a pooled field f, its *intra-field score*, sum to

    (|p[f, f]|^2 - sum of |x_i * v[i, f]|^2) / 2.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.arrays import (
    Float32Array,
    Float32Array2D,
    Int16Array,
    Int32Array,
    Int64Array,
    Int64Array2D,
)
from fieldwise.kernels.base.jit import inline
from fieldwise.kernels.base.layout import (
    BASE_OFFSET,
    BLOCK_FIELDS,
    PARTITION_COLUMNS,
    PARTNER_START,
    PARTNER_STOP,
    ROW_STRIDE,
)
from fieldwise.kernels.base.loops import scalar_range
from fieldwise.kernels.base.simd import (
    Pointer,
    get_address,
    get_pointer,
    load4,
    load8,
    splat4,
    splat8,
    store,
    sum_lanes,
    to_pointer,
)


class RowArrays(NamedTuple):
    """Encoded rows, in dense or sparse form.

    Dense: `offsets` is empty, and in field f row r has the feature `features[r * n_fields + f]`,
    with value 1. Sparse: row r has the entries from `offsets[r]` up to `offsets[r + 1]`, in any
    order.
    """

    offsets: Int64Array
    fields: Int16Array
    features: Int32Array
    values: Float32Array


class TableView(NamedTuple):
    """A factor table, its dimensions, and the partition of it that the caller operates on."""

    table: Float32Array2D  # (n_features, stride)
    n_fields: int
    padded_factors: int
    partition: Int64Array2D  # From `layout.compute_partition`.


@inline
def pad_field_count(n_fields: int) -> int:
    """Round `n_fields` up to whole blocks."""
    return (n_fields + BLOCK_FIELDS - 1) // BLOCK_FIELDS * BLOCK_FIELDS


@inline
def get_entry_bounds(rows: RowArrays, r: int, n_fields: int) -> tuple[int, int]:
    if len(rows.offsets):
        return rows.offsets[r], rows.offsets[r + 1]
    return r * n_fields, (r + 1) * n_fields


@inline
def get_feature_address(view: TableView, f: int, feature: int) -> int:
    """Return the address of the table row of `feature`, which is in field `f`."""
    field_layout = get_pointer(view.partition, PARTITION_COLUMNS * f)
    return get_address(view.table, field_layout[BASE_OFFSET] + feature * field_layout[ROW_STRIDE])


@inline
def locate_features(rows: RowArrays, r: int, view: TableView, row_addresses: Pointer) -> None:
    """Set `row_addresses[f]` to the table row of row `r`'s last feature in each field f.

    For a dense row, that is p[f, :]. For a sparse row, it is only useful for prefetching.
    """
    start, stop = get_entry_bounds(rows, r, view.n_fields)
    if len(rows.offsets):
        for e in scalar_range(start, stop, 1):
            address = get_feature_address(view, rows.fields[e], rows.features[e])
            row_addresses[rows.fields[e]] = address
    else:
        for f in scalar_range(0, view.n_fields, 1):
            row_addresses[f] = get_feature_address(view, f, get_pointer(rows.features, start)[f])


@inline
def _add_scaled(
    out: Pointer, base: Pointer, addend: Pointer, scale: np.float32, start: int, stop: int
) -> None:
    """Set `out = base + scale * addend` from `start` up to `stop`, a multiple of 4 floats."""
    for k in scalar_range(start, stop - 7, 8):
        store(out, k, load8(base, k) + splat8(scale) * load8(addend, k))
    if (stop - start) & 4:
        store(out, stop - 4, load4(base, stop - 4) + splat4(scale) * load4(addend, stop - 4))


@inline
def pool_row(
    rows: RowArrays,
    r: int,
    view: TableView,
    row_addresses: Pointer,
    pooled_rows: Pointer,
    zeros_address: int,
    intra_field_scores: Pointer,
) -> None:
    """Set `row_addresses[f]` and `intra_field_scores[f]` for each field f of sparse row `r`.

    `pooled_rows` is scratch memory with a table row for each field. `zeros_address` is the address
    of a table row of zeros, which stands for a field without entries.
    """
    stride = view.table.shape[1]
    padded_factors = view.padded_factors
    for f in scalar_range(0, view.n_fields, 1):
        row_addresses[f] = zeros_address
        intra_field_scores[f] = 0
    for e in scalar_range(rows.offsets[r], rows.offsets[r + 1], 1):
        f = rows.fields[e]
        x = rows.values[e]
        feature_address = get_feature_address(view, f, rows.features[e])
        sum_address = row_addresses[f]  # The sum over the field's earlier entries.
        if sum_address == zeros_address and x == 1:
            row_addresses[f] = feature_address
            continue
        partner_start = view.partition[f, PARTNER_START]
        partner_stop = view.partition[f, PARTNER_STOP]
        feature_row = to_pointer(feature_address)
        sum_row = to_pointer(sum_address)
        if sum_address != zeros_address and partner_start <= f < partner_stop:
            products = splat4(0.0)
            for k in scalar_range(f * padded_factors, (f + 1) * padded_factors, 4):
                products = products + load4(sum_row, k) * load4(feature_row, k)
            intra_field_scores[f] += x * sum_lanes(products)
        row_addresses[f] = get_address(pooled_rows, f * stride)
        if partner_stop == view.n_fields:  # The last tiles also read the padding.
            partner_stop = min(pad_field_count(partner_stop), stride // padded_factors)
        _add_scaled(
            to_pointer(row_addresses[f]),
            sum_row,
            feature_row,
            x,
            partner_start * padded_factors,
            partner_stop * padded_factors,
        )


@inline
def is_pooled(view: TableView, row_addresses: Pointer, pooled_rows: Pointer, f: int) -> bool:
    """Return whether `pool_row` computed p[f, :] in `pooled_rows`."""
    return row_addresses[f] == get_address(pooled_rows, f * view.table.shape[1])


@inline
def add_pooled_gradient(
    view: TableView,
    f: int,
    x: np.float32,
    feature_address: int,
    pooled_address: int,
    gradient_address: int,
    target_address: int,
    step_size: np.float32,
) -> None:
    """Add `step_size` times the gradient by one feature of pooled field `f` to a table row.

    The feature has the value `x`. The addresses are those of its table row, of p[f, :], of the
    gradient of the score by p[f, :], and of the table row to add to.
    """
    partner_start = view.partition[f, PARTNER_START]
    partner_stop = view.partition[f, PARTNER_STOP]
    padded_factors = view.padded_factors
    feature_row = to_pointer(feature_address)
    pooled_row = to_pointer(pooled_address)
    target_row = to_pointer(target_address)
    if partner_start <= f < partner_stop:  # The gradient of the intra-field score.
        for k in scalar_range(f * padded_factors, (f + 1) * padded_factors, 4):
            other_features = load4(pooled_row, k) - splat4(x) * load4(feature_row, k)
            store(target_row, k, load4(target_row, k) + splat4(step_size * x) * other_features)
    _add_scaled(
        target_row,
        target_row,
        to_pointer(gradient_address),
        step_size * x,
        partner_start * padded_factors,
        partner_stop * padded_factors,
    )


@inline
def clear_table_row(view: TableView, f: int, address: int) -> None:
    """Zero the slice of the table row at `address` that the partition has for field `f`."""
    start = view.partition[f, PARTNER_START] * view.padded_factors
    stop = view.partition[f, PARTNER_STOP] * view.padded_factors
    for k in scalar_range(start, stop, 4):
        store(to_pointer(address), k, splat4(0.0))
