"""From encoded rows to the keys of crosses, and from those keys to features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fieldwise.arrays import Int16Array, Int32Array, Int64Array, UInt8Array
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.kernels.parsing.crosses import append_cross_entries, compute_cross_keys
from fieldwise.kernels.parsing.hash_table import SALT
from fieldwise.kernels.scoring.pooling import RowArrays
from fieldwise.limits import MAX_CROSS_MEMBERS

# The steps of SplitMix64's finalizer, as (shift, multiplier). Part of the model format.
_MIXING_STEPS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
HASH_BITS = 60  # The sum of a cross's hashes then fits an int64, as an ONNX graph requires.
NO_FOLDS = np.empty(0, np.uint8)


def mix_keys(keys: Int64Array) -> Int64Array:
    """Apply a bijection in which every bit of a key affects every bit of the result."""
    hashes = keys.view(np.uint64)
    for shift, multiplier in _MIXING_STEPS:
        hashes = (hashes ^ hashes >> np.uint64(shift)) * np.uint64(multiplier)
    return hashes.view(np.int64)


def compute_feature_hashes(encoder: Encoder) -> Int64Array:
    """Hash each feature's key and transform index, which an update does not change."""
    salts = SALT * (1 + encoder.feature_transforms.astype(np.int64))
    hashes = mix_keys(encoder.get_vocabulary().keys + salts).view(np.uint64)
    return (hashes >> np.uint64(64 - HASH_BITS)).view(np.int64)


@dataclass(frozen=True, slots=True, eq=False)
class CrossHasher:
    """Computes the keys of some crosses in the rows of an encoder that has none."""

    feature_hashes: Int64Array
    feature_transforms: Int16Array
    members: Int64Array  # (n_crosses, MAX_CROSS_MEMBERS): transform indices, padded with -1.
    n_transforms: int

    @classmethod
    def create(cls, encoder: Encoder, crosses: Sequence[Sequence[int]]) -> Self:
        """Each of `crosses` has the indices of transforms that are not lists."""
        members = np.full((len(crosses), MAX_CROSS_MEMBERS), -1, np.int64)
        for row, cross in zip(members, crosses, strict=True):
            row[: len(cross)] = cross
        hashes = compute_feature_hashes(encoder)
        return cls(hashes, encoder.feature_transforms, members, len(encoder.transforms))

    def compute_keys(self, rows: Rows) -> Int64Array:
        """Return an array of shape (n_rows, n_crosses)."""
        keys = np.empty((len(rows), len(self.members)), np.int64)
        offsets, _, features, _ = rows.arrays
        compute_cross_keys(
            offsets,
            features,
            self.feature_hashes,
            self.feature_transforms,
            self.members,
            self.n_transforms,
            keys,
        )
        return keys


@dataclass(frozen=True, slots=True, eq=False)
class CrossLookup:
    """Maps the keys of all crosses to their features."""

    hasher: CrossHasher
    hash_table: Int64Array  # Maps a key to its row of `key_features`.
    # (n_keys, n_folds). A model has one fold. In training, a statistic's bin depends on the fold.
    key_features: Int32Array
    fallback_features: Int64Array  # Of each cross.

    def append_crosses(self, rows: Rows, folds: UInt8Array = NO_FOLDS) -> Rows:
        """Return `rows` with a field for each cross. `folds` has each row's fold, or is empty."""
        keys = self.hasher.compute_keys(rows)
        n_entries = len(rows.arrays.features) + keys.size
        n_offsets = len(rows.arrays.offsets)
        n_sparse_entries = n_entries if n_offsets else 0
        arrays = RowArrays(
            np.zeros(n_offsets, np.int64),
            np.empty(n_sparse_entries, np.int16),
            np.empty(n_entries, np.int32),
            np.empty(n_sparse_entries, np.float32),
        )
        append_cross_entries(
            *rows.arrays,
            rows.n_fields,
            keys,
            folds,
            self.hash_table,
            self.key_features,
            self.fallback_features,
            *arrays,
        )
        return Rows(rows.n_fields + len(self.fallback_features), arrays)
