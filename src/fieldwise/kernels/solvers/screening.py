"""Sum values of training rows by the key of a candidate cross."""

from fieldwise.arrays import (
    Float32Array2D,
    Float32Array3D,
    Int32Array2D,
    Int64Array,
    Int64Array2D,
    UInt8Array,
)
from fieldwise.kernels.base.jit import kernel
from fieldwise.kernels.base.simd import load4, store
from fieldwise.kernels.parsing.hash_table import find_key

N_SUMMED_VALUES = 4  # One SIMD vector.


@kernel
def sum_by_key(
    columns: Int32Array2D,
    members: Int64Array,
    feature_hashes: Int64Array,
    hash_table: Int64Array2D,
    folds: UInt8Array,
    values: Float32Array2D,
    totals: Float32Array3D,
) -> None:
    """Add `values[r]` to `totals[code, folds[r]]` for each row r whose key has a code.

    `columns[t, r]` is the row's feature of transform t. The last axis of `values` and of `totals`
    has `N_SUMMED_VALUES` elements.
    """
    n_folds = totals.shape[1]
    for r in range(columns.shape[1]):
        key = 0
        for i in range(len(members)):
            key += feature_hashes[columns[members[i], r]]
        code = find_key(hash_table, key)
        if code >= 0:
            offset = (code * n_folds + folds[r]) * N_SUMMED_VALUES
            store(totals, offset, load4(totals, offset) + load4(values, r * N_SUMMED_VALUES))
