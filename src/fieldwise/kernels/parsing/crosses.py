"""Compute the keys of crosses from encoded rows, and append their features to those rows.

Each feature of a column has a hash. The *key* of a cross in a row is the sum of the hashes of the
features that its members have in that row. Rows are dense if `offsets` is empty, and then have one
entry for each element of `transform_hashes` but the last. That element is always 0, so the member
index -1 pads a cross that has fewer members than `members` has columns.
"""

import numpy as np

from fieldwise.arrays import (
    Float32Array,
    Int16Array,
    Int32Array,
    Int32Array2D,
    Int64Array,
    Int64Array2D,
    UInt8Array,
)
from fieldwise.kernels.base.jit import inline, kernel
from fieldwise.kernels.parsing.hash_table import PREFETCH_KEYS, find_key, prefetch_key


@inline
def _get_entry_bounds(offsets: Int64Array, r: int, n_dense_entries: int) -> tuple[int, int]:
    if len(offsets):
        return offsets[r], offsets[r + 1]
    return r * n_dense_entries, (r + 1) * n_dense_entries


@kernel
def compute_cross_keys(
    offsets: Int64Array,
    features: Int32Array,
    feature_hashes: Int64Array,
    feature_transforms: Int16Array,
    members: Int64Array2D,
    n_transforms: int,
    keys: Int64Array2D,
) -> None:
    """Write the key of cross c in row r to `keys[r, c]`. `members[c]` has its transform indices."""
    transform_hashes = np.zeros(n_transforms + 1, np.int64)
    for r in range(len(keys)):
        start, stop = _get_entry_bounds(offsets, r, n_transforms)
        for e in range(start, stop):
            transform_hashes[feature_transforms[features[e]]] = feature_hashes[features[e]]
        for c in range(len(members)):
            key = 0
            for i in range(members.shape[1]):
                key += transform_hashes[members[c, i]]
            keys[r, c] = key


@kernel
def append_cross_entries(
    offsets: Int64Array,
    fields: Int16Array,
    features: Int32Array,
    values: Float32Array,
    n_fields: int,
    keys: Int64Array2D,
    folds: UInt8Array,
    hash_table: Int64Array2D,
    key_features: Int32Array2D,
    fallback_features: Int64Array,
    new_offsets: Int64Array,
    new_fields: Int16Array,
    new_features: Int32Array,
    new_values: Float32Array,
) -> None:
    """Copy each row to the `new_` arrays, followed by an entry of value 1 for each cross.

    Cross c has the field `n_fields + c`. A key with the code i in `hash_table` has the feature
    `key_features[i, folds[r]]`, and any other key has `fallback_features[c]`. If `folds` is empty,
    every row has fold 0. For dense rows, only `new_features` is written.
    """
    n_rows, n_crosses = keys.shape
    is_sparse = len(offsets) > 0
    flat_keys = keys.reshape(-1)
    for i in range(min(PREFETCH_KEYS, len(flat_keys))):
        prefetch_key(hash_table, flat_keys[i])
    n_entries = 0
    for r in range(n_rows):
        start, stop = _get_entry_bounds(offsets, r, n_fields)
        for e in range(start, stop):
            new_features[n_entries] = features[e]
            if is_sparse:
                new_fields[n_entries] = fields[e]
                new_values[n_entries] = values[e]
            n_entries += 1
        fold = folds[r] if len(folds) else 0
        for c in range(n_crosses):
            later_index = min(r * n_crosses + c + PREFETCH_KEYS, len(flat_keys) - 1)
            prefetch_key(hash_table, flat_keys[later_index])
            code = find_key(hash_table, keys[r, c])
            new_features[n_entries] = fallback_features[c] if code < 0 else key_features[code, fold]
            if is_sparse:
                new_fields[n_entries] = n_fields + c
                new_values[n_entries] = 1
            n_entries += 1
        if is_sparse:
            new_offsets[r + 1] = n_entries
