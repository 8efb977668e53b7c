"""Dictionary encoding of text cells: find the distinct byte strings of a column."""

import numpy as np

from fieldwise.arrays import Int32Array, Int64Array, UInt8Array
from fieldwise.kernels.base.jit import kernel

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / golden ratio, for Fibonacci hashing.
_SLOT_SHIFT = np.uint64(32)  # The upper bits of a product are the well-mixed ones.
_BYTE_BITS = np.uint64(8)
_MAX_PACKED_BYTES = 7  # With the length, they fill 64 bits, which then identify the cell exactly.


@kernel
def encode_dictionary(
    text: UInt8Array,
    starts: Int64Array,
    stops: Int64Array,
    slots: Int32Array,
    codes: Int32Array,
    first_rows: Int64Array,
    fingerprints: Int64Array,
) -> int:
    """Number the distinct cells in order of first occurrence, and return their count.

    Write each cell's code to `codes`, and the row where a code first occurs to `first_rows`.
    `slots` is a hash table of codes plus one. It is all zeros, and its length is a power of two
    above the cell count. `fingerprints` is a workspace with an element for each cell.
    """
    n_codes = 0
    mask = len(slots) - 1
    for row in range(len(starts)):
        start = starts[row]
        length = stops[row] - start
        digest = np.uint64(length)
        if length <= _MAX_PACKED_BYTES:
            for i in range(length):
                digest = digest << _BYTE_BITS | np.uint64(text[np.uint64(start + i)])
        else:
            for i in range(length):
                digest = (digest ^ np.uint64(text[np.uint64(start + i)])) * _MULTIPLIER
        fingerprint = np.int64(digest)
        slot = np.int64((digest ^ digest >> _SLOT_SHIFT) * _MULTIPLIER >> _SLOT_SHIFT) & mask
        while slots[slot]:
            code = slots[slot] - 1
            if fingerprints[code] == fingerprint:
                other_start = starts[first_rows[code]]
                is_equal = stops[first_rows[code]] - other_start == length
                if is_equal and length > _MAX_PACKED_BYTES:
                    for i in range(length):
                        is_equal &= text[np.uint64(start + i)] == text[np.uint64(other_start + i)]
                if is_equal:
                    break
            slot = (slot + 1) & mask
        if not slots[slot]:
            first_rows[n_codes] = row
            fingerprints[n_codes] = fingerprint
            n_codes += 1
            slots[slot] = n_codes
        codes[row] = slots[slot] - 1
    return n_codes
