"""The pair term of one row, and its gradient, over a run of tiles (see `layout`).

The pairs between fields f < g sum to dot(p[f, g], p[g, f]). `pooling` defines p, and sets
`row_addresses[f]` to the address of p[f, :]. `tiles` points to the flattened result of
`layout.list_tiles`, so tile t starts at the fields `tiles[2 * t]` and `tiles[2 * t + 1]`.

There are three code paths: for two fields, for 4 padded factors, and the general one. With 4 padded
factors, the vector for partner g is at offset `4 * g`, and an 8-lane register holds the vectors for
two partners. A tile is then processed as four *quadrants* of 2 x 2 field pairs, where a0 to a3 are
the table rows of its first block and b0 to b3 those of its second.
"""

from typing import TypeAlias

import numpy as np

from fieldwise.kernels.base.jit import inline
from fieldwise.kernels.base.layout import BLOCK_FIELDS, CACHE_LINE_FLOATS
from fieldwise.kernels.base.loops import scalar_range
from fieldwise.kernels.base.simd import (
    Pointer,
    Vector,
    load4,
    load8,
    prefetch,
    splat4,
    splat8,
    store,
    sum_lanes,
    to_pointer,
    transpose,
)

# Callers prefetch about this many table rows ahead of the row that they score, to hide latency.
PREFETCH_TABLE_ROWS = 32

# For two adjacent fields: their table rows, their target rows and their step sizes.
_HalfBlock: TypeAlias = tuple[Pointer, Pointer, Pointer, Pointer, Vector, Vector]


@inline
def _get_block_rows(row_addresses: Pointer, f: int) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """Return the table rows of the block that starts at field `f`."""
    return (
        to_pointer(row_addresses[f]),
        to_pointer(row_addresses[f + 1]),
        to_pointer(row_addresses[f + 2]),
        to_pointer(row_addresses[f + 3]),
    )


@inline
def _score_quadrant(
    a0: Pointer, a1: Pointer, a_offset: int, b0: Pointer, b1: Pointer, b_offset: int
) -> Vector:
    """Return 8 lanes that sum to the score of the pairs between (a0, a1) and (b0, b1)."""
    b_low, b_high = transpose(load8(b0, b_offset), load8(b1, b_offset))
    return load8(a0, a_offset) * b_low + load8(a1, a_offset) * b_high


@inline
def _score_pair(row_addresses: Pointer, f: int, g: int, k: int, padded_factors: int) -> Vector:
    """Return p[f, g] * p[g, f] for the 4 factors that start at `k`."""
    f_vector = load4(to_pointer(row_addresses[f]), g * padded_factors + k)
    g_vector = load4(to_pointer(row_addresses[g]), f * padded_factors + k)
    return f_vector * g_vector


@inline
def _prefetch_tile(row_addresses: Pointer, f: int, g: int) -> None:
    for i in range(BLOCK_FIELDS):
        prefetch(to_pointer(row_addresses[f + i]), 4 * g)
        prefetch(to_pointer(row_addresses[g + i]), 4 * f)


@inline
def _score_tiles_by_quadrant(
    row_addresses: Pointer, prefetch_addresses: Pointer, tiles: Pointer, t: int, tile_stop: int
) -> np.float32:
    """Implement `score_tiles` for 4 padded factors, starting at tile `t`."""
    sum8 = splat8(0.0)
    sum4 = splat4(0.0)
    while t < tile_stop:  # Each iteration scores a run of tiles with the same second block.
        g = tiles[2 * t + 1]
        b0, b1, b2, b3 = _get_block_rows(row_addresses, g)
        run_stop = min(t + (g - tiles[2 * t]) // BLOCK_FIELDS + 1, tile_stop)
        field_stop = tiles[2 * t] + BLOCK_FIELDS * (run_stop - t)
        for f in scalar_range(tiles[2 * t], field_stop, BLOCK_FIELDS):
            _prefetch_tile(prefetch_addresses, f, g)
            a0, a1, a2, a3 = _get_block_rows(row_addresses, f)
            tile_sum = _score_quadrant(a0, a1, 4 * g + 8, b2, b3, 4 * f)
            if f == g:  # A diagonal tile has one quadrant and two more pairs.
                sum4 = sum4 + _score_pair(row_addresses, f, f + 1, 0, 4)
                sum4 = sum4 + _score_pair(row_addresses, f + 2, f + 3, 0, 4)
            else:
                tile_sum = tile_sum + _score_quadrant(a0, a1, 4 * g, b0, b1, 4 * f)
                tile_sum = tile_sum + _score_quadrant(a2, a3, 4 * g, b0, b1, 4 * f + 8)
                tile_sum = tile_sum + _score_quadrant(a2, a3, 4 * g + 8, b2, b3, 4 * f + 8)
            sum8 = sum8 + tile_sum
        t = run_stop
    return sum_lanes(sum8) + sum_lanes(sum4)


@inline
def score_tiles(
    row_addresses: Pointer,
    prefetch_addresses: Pointer,
    tiles: Pointer,
    tile_start: int,
    tile_stop: int,
    n_fields: int,
    padded_factors: int,
) -> np.float32:
    """Return the score of the pairs in the tiles from `tile_start` up to `tile_stop`.

    Also prefetch those tiles for a later row, whose table rows are at `prefetch_addresses`.
    """
    if n_fields == 2:  # Users and items. Iterating over tiles would cost more than the one pair.
        sum4 = splat4(0.0)
        for k in scalar_range(0, padded_factors, 4):
            prefetch(to_pointer(prefetch_addresses[0]), padded_factors + k)
            prefetch(to_pointer(prefetch_addresses[1]), k)
            sum4 = sum4 + _score_pair(row_addresses, 0, 1, k, padded_factors)
        return sum_lanes(sum4)
    if padded_factors == 4:
        return _score_tiles_by_quadrant(
            row_addresses, prefetch_addresses, tiles, tile_start, tile_stop
        )
    sum8 = splat8(0.0)
    sum4 = splat4(0.0)
    for t in scalar_range(tile_start, tile_stop, 1):
        f_start = tiles[2 * t]
        g_start = tiles[2 * t + 1]
        for g in scalar_range(g_start, min(g_start + BLOCK_FIELDS, n_fields), 1):
            g_row = to_pointer(row_addresses[g])
            field_sum = splat8(0.0)
            for f in scalar_range(f_start, min(f_start + BLOCK_FIELDS, g), 1):
                f_row = to_pointer(row_addresses[f])
                f_offset = g * padded_factors
                g_offset = f * padded_factors
                for k in scalar_range(0, padded_factors, CACHE_LINE_FLOATS):
                    prefetch(to_pointer(prefetch_addresses[f]), f_offset + k)
                    prefetch(to_pointer(prefetch_addresses[g]), g_offset + k)
                for k in scalar_range(0, padded_factors - 7, 8):
                    field_sum = field_sum + load8(f_row, f_offset + k) * load8(g_row, g_offset + k)
                if padded_factors & 4:
                    tail_start = padded_factors - 4
                    sum4 = sum4 + _score_pair(row_addresses, f, g, tail_start, padded_factors)
            sum8 = sum8 + field_sum
    return sum_lanes(sum8) + sum_lanes(sum4)


@inline
def _load_half_blocks(
    row_addresses: Pointer, target_addresses: Pointer, step_sizes: Pointer, f: int
) -> tuple[_HalfBlock, _HalfBlock]:
    """Load the operands of the block that starts at field `f`.

    They are read before any store, so they can stay in registers for the whole tile.
    """
    row0, row1, row2, row3 = _get_block_rows(row_addresses, f)
    target0, target1, target2, target3 = _get_block_rows(target_addresses, f)
    return (
        (row0, row1, target0, target1, splat8(step_sizes[f]), splat8(step_sizes[f + 1])),
        (row2, row3, target2, target3, splat8(step_sizes[f + 2]), splat8(step_sizes[f + 3])),
    )


@inline
def _update_quadrant(a_half: _HalfBlock, a_offset: int, b_half: _HalfBlock, b_offset: int) -> None:
    a0, a1, a0_target, a1_target, a0_step, a1_step = a_half
    b0, b1, b0_target, b1_target, b0_step, b1_step = b_half
    a_low, a_high = transpose(load8(a0, a_offset), load8(a1, a_offset))
    b_low, b_high = transpose(load8(b0, b_offset), load8(b1, b_offset))
    new_a0 = load8(a0_target, a_offset) + a0_step * b_low
    new_a1 = load8(a1_target, a_offset) + a1_step * b_high
    new_b0 = load8(b0_target, b_offset) + b0_step * a_low
    new_b1 = load8(b1_target, b_offset) + b1_step * a_high
    store(a0_target, a_offset, new_a0)
    store(a1_target, a_offset, new_a1)
    store(b0_target, b_offset, new_b0)
    store(b1_target, b_offset, new_b1)


@inline
def _update_pair(
    row_addresses: Pointer,
    target_addresses: Pointer,
    step_sizes: Pointer,
    f: int,
    g: int,
    k: int,
    padded_factors: int,
) -> None:
    """Update the 4 factors that start at `k` for the pair of fields `f` and `g`."""
    f_offset = g * padded_factors + k
    g_offset = f * padded_factors + k
    f_vector = load4(to_pointer(row_addresses[f]), f_offset)
    g_vector = load4(to_pointer(row_addresses[g]), g_offset)
    f_target = to_pointer(target_addresses[f])
    g_target = to_pointer(target_addresses[g])
    new_f = load4(f_target, f_offset) + splat4(step_sizes[f]) * g_vector
    new_g = load4(g_target, g_offset) + splat4(step_sizes[g]) * f_vector
    store(f_target, f_offset, new_f)
    store(g_target, g_offset, new_g)


@inline
def _update_tiles_by_quadrant(
    row_addresses: Pointer,
    target_addresses: Pointer,
    step_sizes: Pointer,
    tiles: Pointer,
    t: int,
    tile_stop: int,
) -> None:
    """Implement `update_tiles` for 4 padded factors, starting at tile `t`."""
    while t < tile_stop:  # Each iteration updates a run of tiles with the same second block.
        g = tiles[2 * t + 1]
        b01, b23 = _load_half_blocks(row_addresses, target_addresses, step_sizes, g)
        run_stop = min(t + (g - tiles[2 * t]) // BLOCK_FIELDS + 1, tile_stop)
        field_stop = tiles[2 * t] + BLOCK_FIELDS * (run_stop - t)
        for f in scalar_range(tiles[2 * t], min(field_stop, g), BLOCK_FIELDS):
            a01, a23 = _load_half_blocks(row_addresses, target_addresses, step_sizes, f)
            _update_quadrant(a01, 4 * g, b01, 4 * f)
            _update_quadrant(a01, 4 * g + 8, b23, 4 * f)
            _update_quadrant(a23, 4 * g, b01, 4 * f + 8)
            _update_quadrant(a23, 4 * g + 8, b23, 4 * f + 8)
        if field_stop > g:  # The run ends with the diagonal tile.
            _update_quadrant(b01, 4 * g + 8, b23, 4 * g)
            _update_pair(row_addresses, target_addresses, step_sizes, g, g + 1, 0, 4)
            _update_pair(row_addresses, target_addresses, step_sizes, g + 2, g + 3, 0, 4)
        t = run_stop


@inline
def update_tiles(
    row_addresses: Pointer,
    target_addresses: Pointer,
    step_sizes: Pointer,
    tiles: Pointer,
    tile_start: int,
    tile_stop: int,
    n_fields: int,
    padded_factors: int,
) -> None:
    """Take a step along the gradient of `score_tiles`.

    For both orders (f, g) of each field pair, add `step_sizes[f] * p[g, f]` to the vector for
    partner g in the table row at `target_addresses[f]`. That may be `row_addresses[f]`.
    """
    if n_fields == 2:
        for k in scalar_range(0, padded_factors, 4):
            _update_pair(row_addresses, target_addresses, step_sizes, 0, 1, k, padded_factors)
        return
    if padded_factors == 4:
        _update_tiles_by_quadrant(
            row_addresses, target_addresses, step_sizes, tiles, tile_start, tile_stop
        )
        return
    for t in scalar_range(tile_start, tile_stop, 1):
        f_start = tiles[2 * t]
        g_start = tiles[2 * t + 1]
        for g in scalar_range(g_start, min(g_start + BLOCK_FIELDS, n_fields), 1):
            g_row = to_pointer(row_addresses[g])
            g_target = to_pointer(target_addresses[g])
            g_step = step_sizes[g]
            for f in scalar_range(f_start, min(f_start + BLOCK_FIELDS, g), 1):
                f_row = to_pointer(row_addresses[f])
                f_target = to_pointer(target_addresses[f])
                f_step = step_sizes[f]
                for k in scalar_range(0, padded_factors - 7, 8):
                    f_offset = g * padded_factors + k
                    g_offset = f * padded_factors + k
                    f_vector = load8(f_row, f_offset)
                    g_vector = load8(g_row, g_offset)
                    new_f = load8(f_target, f_offset) + splat8(f_step) * g_vector
                    new_g = load8(g_target, g_offset) + splat8(g_step) * f_vector
                    store(f_target, f_offset, new_f)
                    store(g_target, g_offset, new_g)
                if padded_factors & 4:
                    tail_start = padded_factors - 4
                    _update_pair(
                        row_addresses,
                        target_addresses,
                        step_sizes,
                        f,
                        g,
                        tail_start,
                        padded_factors,
                    )
