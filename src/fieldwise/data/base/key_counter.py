"""Count and look up 64-bit keys. `fieldwise.kernels.parsing.hash_table` defines the table."""

import numpy as np

from fieldwise.arrays import Float64Array, Int32Array, Int64Array
from fieldwise.kernels.parsing.hash_table import add_keys, find_keys

_DEFAULT_CAPACITY = 256  # Small, because each column has a counter. It doubles when full.
_MAX_SPARE_CAPACITY = 200_000  # A low load factor speeds up misses only while the table is cached.


class KeyCounter:
    """Counts keys, and gives the distinct ones consecutive codes in order of first occurrence."""

    def __init__(self, capacity: int = _DEFAULT_CAPACITY) -> None:
        self.size = 0  # The number of distinct keys.
        self._allocate_arrays(capacity)

    @property
    def counts(self) -> Float64Array:
        """The total weight of each key, indexed by code."""
        return self._counts[: self.size]

    def add(
        self, keys: Int64Array, weights: Float64Array | None = None
    ) -> tuple[Int32Array, Int64Array]:
        """Count `keys`. Return their codes, and the first index in `keys` of each new key."""
        keys = np.ascontiguousarray(keys)
        codes = np.empty(len(keys), np.int32)
        previous_size = self.size
        n_added = 0
        while True:
            n_added, self.size = add_keys(
                self.hash_table, self.size, keys, n_added, codes, self._counts, self._first_indices
            )
            if n_added == len(keys):
                break
            self._double_capacity()
        if weights is not None:
            np.add.at(self._counts, codes, weights - 1)  # The kernel has added 1 for each key.
        return codes, self._first_indices[previous_size : self.size].copy()

    def _allocate_arrays(self, capacity: int) -> None:
        n_slots = 1 << (capacity * 3 // 2).bit_length()  # The load factor stays below 2/3.
        self.hash_table = np.zeros((n_slots, 2), np.int64)
        self._counts = np.zeros(capacity)
        self._first_indices = np.empty(capacity, np.int64)

    def _double_capacity(self) -> None:
        """Rehash a full counter. Inserting the keys in order of code preserves the codes."""
        occupied_slots = self.hash_table[self.hash_table[:, 1] > 0]
        keys = np.empty(self.size, np.int64)
        keys[occupied_slots[:, 1] - 1] = occupied_slots[:, 0]
        counts = self.counts
        first_indices = self._first_indices
        self._allocate_arrays(2 * len(first_indices))
        codes = np.empty(self.size, np.int32)
        add_keys(self.hash_table, 0, keys, 0, codes, self._counts, self._first_indices)
        self._counts[: self.size] = counts
        self._first_indices[: self.size] = first_indices


def build_hash_table(keys: Int64Array) -> Int64Array:
    """Return a hash table that maps each of the distinct `keys` to its index."""
    counter = KeyCounter(capacity=len(keys) + 1 + min(len(keys), _MAX_SPARE_CAPACITY))
    counter.add(keys)
    if counter.size != len(keys):
        raise ValueError(f"{len(keys):,} features have only {counter.size:,} distinct keys")
    return counter.hash_table


def look_up_keys(
    hash_table: Int64Array, keys: Int64Array, salt: int = 0, default: int = -1
) -> Int32Array:
    """Return the code of `key + salt` for each of `keys`, or `default` where it is absent."""
    codes = np.empty(len(keys), np.int32)
    find_keys(hash_table, keys, salt, default, codes)
    return codes
