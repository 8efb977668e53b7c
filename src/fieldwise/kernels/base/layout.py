"""The memory layout of the factors, and the division of field pairs into units of work.

The *factor table* has one *table row* of floats for each feature. A table row holds the feature's
vector for partner field 0, then for partner field 1, and so on. Each vector is padded with zeros to
`padded_factors`, a multiple of 4. Each table row is padded to `stride`, a multiple of 64 bytes.

Four consecutive fields are a *block*, and the field pairs between two blocks are a *tile*. A *part*
is a run of tiles with its own partial score. A thread owns a run of parts, and its *partition* is
the factors that those tiles use. No factor belongs to two tiles, so partitions are disjoint.
"""

from functools import cache

import numpy as np

from fieldwise.arrays import Float32Array, Int64Array

FLOAT_BYTES = 4
CACHE_LINE_BYTES = 64
CACHE_LINE_FLOATS = CACHE_LINE_BYTES // FLOAT_BYTES
VECTOR_LANES = 4  # Floats in the narrowest SIMD vector that the kernels load.
BLOCK_FIELDS = 4  # With 4 padded factors, the vectors for one block fill one cache line.
MAX_PARTS = 16  # Each part adds a partial score to every row. This also limits the thread count.
MIN_TILES_PER_PART = 6  # Amortizes the cost of a partial score. This many tiles make two parts.
DIAGONAL_TILE_COST = 0.5  # A block paired with itself has about half the pairs of another tile.

# A partition is described by an array with a row for each field, and these columns. The table row
# of a feature starts at float `BASE_OFFSET + feature * ROW_STRIDE` of the table, but only the
# vectors for the partner fields from PARTNER_START up to PARTNER_STOP need be stored there.
BASE_OFFSET = 0
ROW_STRIDE = 1
PARTNER_START = 2
PARTNER_STOP = 3  # 0 if the partition has no factors of this field.
PARTITION_COLUMNS = 4


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def pad_factor_count(n_factors: int) -> int:
    return round_up(n_factors, VECTOR_LANES)


def compute_row_stride(n_fields: int, n_factors: int) -> int:
    """Return the number of floats in a table row, including its padding."""
    return round_up(n_fields * pad_factor_count(n_factors), CACHE_LINE_FLOATS)


def allocate_aligned_zeros(*shape: int) -> Float32Array:
    """Allocate zeros that start on a cache line. NumPy requests huge pages for a large array."""
    size = int(np.prod(shape, dtype=np.int64))
    buffer = np.zeros(size + CACHE_LINE_FLOATS, np.float32)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES // FLOAT_BYTES
    return buffer[start : start + size].reshape(shape)


def get_factor_view(table: Float32Array, n_fields: int, n_factors: int) -> Float32Array:
    """Return a writable view of `table` without padding: (n_features, n_fields, n_factors)."""
    padded_factors = pad_factor_count(n_factors)
    vectors = table[:, : n_fields * padded_factors].reshape(len(table), n_fields, padded_factors)
    return vectors[:, :, :n_factors]


@cache
def list_tiles(n_fields: int) -> Int64Array:
    """Return the first fields (f, g) of the two blocks of every tile, with f <= g.

    Tiles are sorted by g and then by f, so any run of them uses one contiguous slice of each
    table row.
    """
    block_starts = range(0, n_fields, BLOCK_FIELDS)
    tiles = [(f, g) for g in block_starts for f in block_starts if f <= g]
    return np.array(tiles, np.int64).reshape(-1, 2)


def split_tiles(tiles: Int64Array) -> Int64Array:
    """Split `tiles` into parts of equal cost. Return the bounds of the parts.

    The number of parts is a power of two. It depends only on the number of fields, so the sum of
    the partial scores rounds in the same way for any number of threads.
    """
    min_parts = 2 if len(tiles) >= MIN_TILES_PER_PART else 1
    target_parts = max(len(tiles) // MIN_TILES_PER_PART, min_parts)
    n_parts = min(MAX_PARTS, 1 << (target_parts.bit_length() - 1))
    costs = np.where(tiles[:, 0] == tiles[:, 1], DIAGONAL_TILE_COST, 1.0)
    midpoints = np.cumsum(costs) - costs / 2
    return np.searchsorted(midpoints, np.linspace(0, costs.sum(), n_parts + 1)).astype(np.int64)


def compute_partition(
    tiles: Int64Array, n_fields: int, n_factors: int, field_bounds: Int64Array | None = None
) -> Int64Array:
    """Return the partition of a run of `tiles`, with shape (n_fields, PARTITION_COLUMNS).

    Without `field_bounds`, it addresses the *host layout*, which the module docstring describes.

    With `field_bounds`, field f has the features from `field_bounds[f]` up to
    `field_bounds[f + 1]`, and their table rows are rearranged so that each partition's slices of
    them are contiguous. Threads that wrote adjacent cache lines ran at half the speed of one
    thread, because each core's hardware prefetcher takes cache lines from the other.
    """
    partition = np.zeros((n_fields + BLOCK_FIELDS, PARTITION_COLUMNS), np.int64)
    for f, g in tiles.tolist():
        for block_start, partner_start in (f, g), (g, f):
            block = slice(block_start, block_start + BLOCK_FIELDS)
            if not partition[block_start, PARTNER_STOP]:
                partition[block, PARTNER_START] = partner_start
            partition[block, PARTNER_STOP] = min(partner_start + BLOCK_FIELDS, n_fields)
    partition = partition[:n_fields]
    stride = compute_row_stride(n_fields, n_factors)
    if field_bounds is None:
        partition[:, ROW_STRIDE] = stride
        return partition

    padded_factors = pad_factor_count(n_factors)
    slice_starts = partition[:, PARTNER_START] * padded_factors
    # The slice that has the last partner field also has the padding of the table row.
    has_padding = partition[:, PARTNER_STOP] == n_fields
    slice_stops = np.where(has_padding, stride, partition[:, PARTNER_STOP] * padded_factors)
    slice_widths = slice_stops - slice_starts
    first_features = field_bounds[:-1]
    storage_offsets = first_features * stride + np.diff(field_bounds) * slice_starts
    partition[:, ROW_STRIDE] = slice_widths
    partition[:, BASE_OFFSET] = storage_offsets - first_features * slice_widths - slice_starts
    return partition
