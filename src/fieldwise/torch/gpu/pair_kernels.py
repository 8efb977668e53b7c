"""Triton kernels for the score and its gradient. `kernels.scoring.pooling` has the formula.

A *row-field* is one field of one row, numbered `row * N_FIELDS + field`. Row-field c owns the
entries from `offsets[c]` up to `offsets[c + 1]`. For dense rows, `offsets` and `values` are None,
and row-field c is entry c.

A *unit* is four adjacent factors of the pooled vector p[f, g]. A row's units are numbered in the
order of its features' table rows, so a warp adds to whole cache lines, which takes the fewest
atomic operations. A unit's *partner* is the same four factors of p[g, f]: the derivative of the
score by that unit. The axes of a block are (row, unit or field, lane).

`TableLayout` defines N_FIELDS, N_FACTORS, PADDED_FACTORS and STRIDE, and `tiling` the block sizes.
"""

# Triton parses the annotations of a kernel, and accepts only its own types.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from fieldwise.kernels.base.layout import VECTOR_LANES

LANES = tl.constexpr(VECTOR_LANES)  # A kernel can read a global only if it is a `constexpr`.


@triton.jit
def load_entry_range(offsets, row_field, mask):
    """Return the first entry of a row-field, and its number of entries."""
    if offsets is None:
        first_entry = row_field
        entry_count = mask.to(tl.int32)
    else:
        first_entry = tl.load(offsets + row_field, mask, other=0)
        entry_count = (tl.load(offsets + row_field + 1, mask, other=0) - first_entry).to(tl.int32)
    return first_entry, entry_count


@triton.jit
def count_iterations(offsets, entry_count):
    """Return the most entries of any row-field. For dense rows, the compiler removes the loop."""
    return 1 if offsets is None else tl.max(entry_count)


@triton.jit
def load_entry(features, values, entry, mask):
    """Return the feature and the value of an entry."""
    feature = tl.load(features + entry, mask, other=0).to(tl.int64)
    value = 1.0 if values is None else tl.load(values + entry, mask, other=0.0)
    return feature, value


@triton.jit
def load_weights(pointers, mask):
    """Bypass the L1 cache, which is not coherent: a frequent feature would stay stale there."""
    return tl.load(pointers, mask, other=0.0, cache_modifier=".cg")


@triton.jit
def pool_entries(table, features, values, offsets, row_field, mask, columns, STRIDE: tl.constexpr):
    """Sum value * `table[feature, columns]` over a row-field's entries, and also its square."""
    first_entry, entry_count = load_entry_range(offsets, row_field, mask)
    feature, value = load_entry(features, values, first_entry, entry_count > 0)
    pooled = value * load_weights(table + feature * STRIDE + columns, entry_count > 0)
    squares = pooled * pooled
    if offsets is not None:
        for j in range(1, tl.max(entry_count)):
            feature, value = load_entry(features, values, first_entry + j, entry_count > j)
            scaled = value * load_weights(table + feature * STRIDE + columns, entry_count > j)
            pooled += scaled
            squares += scaled * scaled
    return pooled, squares


@triton.jit
def locate_units(
    offsets, row_mask, first_unit,
    N_FIELDS: tl.constexpr, PADDED_FACTORS: tl.constexpr, STRIDE: tl.constexpr,
    BLOCK_UNITS: tl.constexpr,
):  # fmt: skip
    """Return the fields f and g of a block of units, their factors, and which units are in use."""
    unit = first_unit + tl.arange(0, BLOCK_UNITS)[None, :, None]
    f = unit // (STRIDE // LANES)
    unit_in_row = unit % (STRIDE // LANES)
    g = unit_in_row // (PADDED_FACTORS // LANES)
    factor = unit_in_row % (PADDED_FACTORS // LANES) * LANES + tl.arange(0, LANES)[None, None, :]
    mask = row_mask & (f < N_FIELDS) & (g < N_FIELDS)
    if offsets is None:
        mask &= f != g
    return f, g, factor, mask


@triton.jit
def load_partners(
    table, features, values, offsets, row, f, g, factor, mask,
    N_FIELDS: tl.constexpr, PADDED_FACTORS: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    columns = f * PADDED_FACTORS + factor
    partners, _ = pool_entries(
        table, features, values, offsets, row * N_FIELDS + g, mask, columns, STRIDE
    )
    return partners


@triton.jit
def compute_pair_terms(
    table, features, values, offsets, row, row_mask,
    N_FIELDS: tl.constexpr, N_FACTORS: tl.constexpr, PADDED_FACTORS: tl.constexpr,
    STRIDE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_UNITS: tl.constexpr,
):  # fmt: skip
    """Return each row's pair term, the squared norm of its partners, and the last block of them."""
    terms = tl.zeros((BLOCK_ROWS, BLOCK_UNITS, 1), tl.float32)
    squared_norms = tl.zeros((BLOCK_ROWS, BLOCK_UNITS, 1), tl.float32)
    partners = tl.zeros((BLOCK_ROWS, BLOCK_UNITS, LANES), tl.float32)
    for first_unit in range(0, N_FIELDS * STRIDE // LANES, BLOCK_UNITS):
        f, g, factor, mask = locate_units(
            offsets, row_mask, first_unit, N_FIELDS, PADDED_FACTORS, STRIDE, BLOCK_UNITS
        )
        columns = g * PADDED_FACTORS + factor
        pooled, squares = pool_entries(
            table, features, values, offsets, row * N_FIELDS + f, mask, columns, STRIDE
        )
        partners = load_partners(
            table, features, values, offsets, row, f, g, factor, mask,
            N_FIELDS, PADDED_FACTORS, STRIDE,
        )  # fmt: skip
        products = pooled * partners
        if offsets is not None:  # An entry is not its own partner.
            products -= tl.where(f == g, squares, 0.0)
        if N_FACTORS < PADDED_FACTORS:  # An initializer may have filled a module's padding.
            products = tl.where(factor < N_FACTORS, products, 0.0)
        terms += tl.sum(products, 2, keep_dims=True)
        squared_norms += tl.sum(partners * partners, 2, keep_dims=True)
    pair_terms = tl.sum(terms, 1, keep_dims=True) / 2  # Each pair occurs in both orders.
    return pair_terms, tl.sum(squared_norms, 1, keep_dims=True), partners


@triton.jit
def compute_linear_terms(
    linear, features, values, offsets, row, row_mask,
    N_FIELDS: tl.constexpr, BLOCK_FIELDS: tl.constexpr, LINEAR_STRIDE: tl.constexpr,
):  # fmt: skip
    """Return the linear term of each row, without the bias."""
    f = tl.arange(0, BLOCK_FIELDS)[None, :, None]
    mask = row_mask & (f < N_FIELDS)
    terms, _ = pool_entries(
        linear, features, values, offsets, row * N_FIELDS + f, mask, 0, LINEAR_STRIDE
    )
    return tl.sum(terms, 1, keep_dims=True)


@triton.jit
def load_updated_entries(offsets, row_field, f, g, mask):
    """Like `load_entry_range`, without the units on which the score does not depend."""
    first_entry, entry_count = load_entry_range(offsets, row_field, mask)
    return first_entry, tl.where((f == g) & (entry_count < 2), 0, entry_count)


@triton.jit
def compute_entry_derivatives(
    table, offsets, feature, value, partners, columns, is_same_field, STRIDE: tl.constexpr
):
    """Return the derivative of the score by `table[feature, columns]`, for an entry of field f."""
    if offsets is not None:  # An entry is not its own partner.
        partners -= value * load_weights(table + feature * STRIDE + columns, is_same_field)
    return value * partners


@triton.jit(do_not_specialize=["row_count"])
def score_rows(
    table, linear, features, values, offsets, scores, row_count,
    N_FIELDS: tl.constexpr, N_FACTORS: tl.constexpr, PADDED_FACTORS: tl.constexpr,
    STRIDE: tl.constexpr, LINEAR_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_UNITS: tl.constexpr, BLOCK_FIELDS: tl.constexpr,
):  # fmt: skip
    """Store the rows' scores without the bias, and without the linear term if `linear` is None."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None, None]
    row_mask = row < row_count
    score = tl.zeros((BLOCK_ROWS, 1, 1), tl.float32)
    if linear is not None:
        score += compute_linear_terms(
            linear, features, values, offsets, row, row_mask, N_FIELDS, BLOCK_FIELDS, LINEAR_STRIDE
        )
    if N_FACTORS > 0:
        pair_terms, _, _ = compute_pair_terms(
            table, features, values, offsets, row, row_mask,
            N_FIELDS, N_FACTORS, PADDED_FACTORS, STRIDE, BLOCK_ROWS, BLOCK_UNITS,
        )  # fmt: skip
        score += pair_terms
    tl.store(scores + row, score, row_mask)


@triton.jit(do_not_specialize=["row_count"])
def add_gradient(
    table, features, values, offsets, slots, score_gradients, table_gradient, row_count,
    N_FIELDS: tl.constexpr, N_FACTORS: tl.constexpr, PADDED_FACTORS: tl.constexpr,
    STRIDE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_UNITS: tl.constexpr,
):  # fmt: skip
    """Add each entry's gradient, scaled by `score_gradients`, to `table_gradient[slots[entry]]`.

    The grid is (blocks of rows, blocks of units).
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None, None]
    row_mask = row < row_count
    first_unit = tl.program_id(1) * BLOCK_UNITS
    f, g, factor, mask = locate_units(
        offsets, row_mask, first_unit, N_FIELDS, PADDED_FACTORS, STRIDE, BLOCK_UNITS
    )
    partners = load_partners(
        table, features, values, offsets, row, f, g, factor, mask, N_FIELDS, PADDED_FACTORS, STRIDE
    )
    score_gradient = tl.load(score_gradients + row, row_mask, other=0.0)
    columns = g * PADDED_FACTORS + factor
    first_entry, entry_count = load_updated_entries(offsets, row * N_FIELDS + f, f, g, mask)
    for j in range(count_iterations(offsets, entry_count)):
        feature, value = load_entry(features, values, first_entry + j, entry_count > j)
        gradient = score_gradient * compute_entry_derivatives(
            table, offsets, feature, value, partners, columns, (entry_count > j) & (f == g), STRIDE
        )
        if N_FACTORS < PADDED_FACTORS:
            gradient = tl.where(factor < N_FACTORS, gradient, 0.0)
        slot = tl.load(slots + first_entry + j, entry_count > j, other=0).to(tl.int64)
        pointers = table_gradient + slot * STRIDE + columns
        is_added = entry_count > j
        if values is not None:  # Padding repeats a feature, whose atomics would contend.
            is_added &= value != 0
        tl.atomic_add(pointers, gradient, is_added, sem="relaxed")
