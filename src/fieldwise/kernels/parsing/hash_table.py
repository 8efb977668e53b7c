"""A hash table with linear probing, from 64-bit keys to consecutive codes.

`hash_table` has shape (n_slots, 2), where `n_slots` is a power of two. A slot holds a key and its
code plus one, so a slot of zeros is empty.
"""

import numpy as np

from fieldwise.arrays import Float64Array, Int32Array, Int64Array, Int64Array2D
from fieldwise.kernels.base.jit import inline, kernel
from fieldwise.kernels.base.simd import prefetch

SALT = -0x61C8_8646_80B5_83EB  # 2^64 / golden ratio. `key + SALT * field_key` separates fields.
FALLBACK_KEY = 0x07E2_B1D9_5C3A_F481  # The key of a field's fallback feature.
PREFETCH_KEYS = 16  # Lookups between a prefetch and its use, so that cache misses overlap.

# The columns of a slot.
_KEY = 0
_CODE_PLUS_ONE = 1
_SLOT_COLUMNS = 2

# The multipliers of MurmurHash3's 64-bit finalizer. Integers are their own keys, so need mixing.
_FIRST_MULTIPLIER = 0xFF51AFD7ED558CCD
_SECOND_MULTIPLIER = 0xC4CEB9FE1A85EC53


@inline
def _compute_initial_slot(hash_table: Int64Array, key: int) -> np.int64:
    key_hash = np.uint64(key) * np.uint64(_FIRST_MULTIPLIER)
    key_hash = (key_hash ^ key_hash >> np.uint64(32)) * np.uint64(_SECOND_MULTIPLIER)
    return np.int64(key_hash >> np.uint64(32)) & (len(hash_table) - 1)


@inline
def _find_slot(hash_table: Int64Array, key: int) -> int:
    """Return the slot that holds `key`, or the empty slot where it would be inserted."""
    slot = _compute_initial_slot(hash_table, key)
    while hash_table[slot, _CODE_PLUS_ONE] and hash_table[slot, _KEY] != key:
        slot = (slot + 1) & (len(hash_table) - 1)
    return slot


@inline
def prefetch_key(hash_table: Int64Array, key: int) -> None:
    prefetch(hash_table, _SLOT_COLUMNS * _compute_initial_slot(hash_table, key))


@inline
def find_key(hash_table: Int64Array, key: int) -> int:
    """Return the code of `key`, or -1."""
    return hash_table[_find_slot(hash_table, key), _CODE_PLUS_ONE] - 1


@kernel
def find_keys(
    hash_table: Int64Array2D, keys: Int64Array, salt: int, default: int, codes: Int32Array
) -> None:
    """Write the code of `keys[i] + salt` to `codes[i]`, or `default` if it is absent."""
    for i in range(len(keys)):
        prefetch_key(hash_table, keys[min(i + PREFETCH_KEYS, len(keys) - 1)] + salt)
        code = find_key(hash_table, keys[i] + salt)
        codes[i] = default if code < 0 else code


@kernel
def add_keys(
    hash_table: Int64Array2D,
    n_codes: int,
    keys: Int64Array,
    start: int,
    codes: Int32Array,
    counts: Float64Array,
    first_indices: Int64Array,
) -> tuple[int, int]:
    """Insert and count `keys[start:]`, and write their codes to `codes`.

    A new key gets the next code, and `first_indices[code]` is set to its index in `keys`. Stop at a
    new key if `counts` is full. Return the index of the first unprocessed key, and `n_codes`.
    """
    for i in range(start, len(keys)):
        prefetch_key(hash_table, keys[min(i + PREFETCH_KEYS, len(keys) - 1)])
        slot = _find_slot(hash_table, keys[i])
        if not hash_table[slot, _CODE_PLUS_ONE]:
            if n_codes == len(counts):
                return i, n_codes
            first_indices[n_codes] = i
            n_codes += 1
            hash_table[slot, _KEY], hash_table[slot, _CODE_PLUS_ONE] = keys[i], n_codes
        codes[i] = hash_table[slot, _CODE_PLUS_ONE] - 1
        counts[codes[i]] += 1
    return len(keys), n_codes
