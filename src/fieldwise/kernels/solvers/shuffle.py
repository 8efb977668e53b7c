"""Shuffle the blocks of rows that make up a window.

All blocks use one `permutation`, which is as long as the largest block. A smaller block skips the
indices that are out of its range.
"""

from fieldwise.arrays import Float32Array, Int32Array2D, Int64Array
from fieldwise.kernels.base.jit import kernel
from fieldwise.kernels.base.loops import scalar_range
from fieldwise.kernels.base.simd import get_pointer, load4, store
from fieldwise.kernels.scoring.pooling import RowArrays


@kernel
def shuffle_block(
    permutation: Int64Array,
    features: Int32Array2D,
    labels: Float32Array,
    shuffled_features: Int32Array2D,
    shuffled_labels: Float32Array,
) -> None:
    """Copy a block's `features`, of shape (n_rows, n_fields), and `labels` in permuted order."""
    n_fields = features.shape[1]
    n_copied = 0
    for r in permutation:
        if r < len(labels):
            source = get_pointer(features, r * n_fields)
            target = get_pointer(shuffled_features, n_copied * n_fields)
            get_pointer(shuffled_labels, n_copied)[0] = get_pointer(labels, r)[0]
            if n_fields < 4:
                for f in scalar_range(0, n_fields, 1):
                    target[f] = source[f]
            else:  # Copy 4 features at a time. The last copy may overlap the previous one.
                for f in scalar_range(0, n_fields - 4, 4):
                    store(target, f, load4(source, f))
                store(target, n_fields - 4, load4(source, n_fields - 4))
            n_copied += 1


@kernel
def shuffle_sparse_block(
    row_order: Int64Array, rows: RowArrays, shuffled: RowArrays, first_row: int
) -> None:
    """Copy sparse `rows` in `row_order` to `shuffled`, whose rows before `first_row` are set."""
    n_entries = shuffled.offsets[first_row]
    for i in scalar_range(0, len(row_order), 1):
        start = rows.offsets[row_order[i]]
        length = rows.offsets[row_order[i] + 1] - start
        for e in scalar_range(0, length, 1):
            get_pointer(shuffled.fields, n_entries)[e] = get_pointer(rows.fields, start)[e]
            get_pointer(shuffled.features, n_entries)[e] = get_pointer(rows.features, start)[e]
            get_pointer(shuffled.values, n_entries)[e] = get_pointer(rows.values, start)[e]
        n_entries += length
        shuffled.offsets[first_row + i + 1] = n_entries


@kernel
def interleave_blocks(
    permutation: Int64Array, block_sizes: Int64Array, block_cursors: Int64Array, order: Int64Array
) -> None:
    """Fill `order` with the index of the next row of each shuffled block in turn.

    `block_cursors` must hold the index of each block's first row. It is overwritten.
    """
    n_written = 0
    for r in permutation:
        for block in scalar_range(0, len(block_sizes), 1):
            if r < get_pointer(block_sizes, 0)[block]:
                get_pointer(order, 0)[n_written] = get_pointer(block_cursors, 0)[block]
                get_pointer(block_cursors, 0)[block] += 1
                n_written += 1
