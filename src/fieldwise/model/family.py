"""The model families. Each is an FFM over transformed rows, so all share the same kernels.

An FM is an FFM with one field. A linear model is an FFM with no factors. Poly2 is a linear model
with an additional feature for each pair of features, hashed into a fixed number of weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fieldwise.arrays import Int32Array, Int64Array, compute_offsets
from fieldwise.data.encoding.rows import Rows
from fieldwise.errors import DataError, FieldwiseError

FamilyName = Literal["ffm", "fm", "poly2", "linear"]
PAIR_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2^64 / golden ratio. Part of the model format.
MAX_PAIRED_FEATURES = 1000  # In one row: the number of hashed pairs is quadratic in it.
MIN_HASHED_PAIRS = 1024  # Limits collisions on tiny data sets.
MAX_HASHED_PAIRS = 1 << 22  # 16 MiB of weights.


@dataclass(frozen=True, slots=True)
class Family:
    name: FamilyName
    title: str
    has_factors: bool
    keeps_fields: bool  # If False, the parameters have one field, which holds every feature.
    has_hashed_pairs: bool = False  # Their weights follow those of the encoder's features.

    @property
    def supports_sampler(self) -> bool:
        return not self.has_hashed_pairs

    def count_fields(self, n_encoder_fields: int) -> int:
        """Return the number of fields that the parameters have."""
        return n_encoder_fields if self.keeps_fields else 1

    def count_hashed_pairs(self, n_rows: int, n_entries: int) -> int:
        """Return the number of weights to hash pairs into: half the pairs in the data."""
        if not self.has_hashed_pairs:
            return 0
        return int(min(MAX_HASHED_PAIRS, max(MIN_HASHED_PAIRS, n_entries**2 / n_rows / 4)))

    def transform_rows(
        self, rows: Rows, n_features: int, n_weights: int, pair_ids: Int32Array | None = None
    ) -> Rows:
        """Convert an encoder's rows, over `n_features`, for parameters with `n_weights`.

        `pair_ids` are those of the encoder, which has none before its first update.
        """
        if self.keeps_fields:
            return rows
        rows = rows.to_sparse()
        if self.has_hashed_pairs:
            return _add_hashed_pairs(rows, n_features, n_weights - n_features, pair_ids)
        return Rows(1, rows.arrays._replace(fields=np.zeros_like(rows.arrays.fields)))


LINEAR = Family("linear", "Linear model", has_factors=False, keeps_fields=True)
POLY2 = Family("poly2", "Poly2 model", has_factors=False, keeps_fields=False, has_hashed_pairs=True)
FM = Family("fm", "Factorization machine", has_factors=True, keeps_fields=False)
FFM = Family("ffm", "Field-aware factorization machine", has_factors=True, keeps_fields=True)
FAMILIES: Mapping[str, Family] = {family.name: family for family in (LINEAR, POLY2, FM, FFM)}


def get_family(name: object) -> Family:
    """Return the family with this name, or raise `FieldwiseError`."""
    if not isinstance(name, str) or name not in FAMILIES:
        raise FieldwiseError(f"`family` is {name!r}. Use one of {', '.join(FAMILIES)}.")
    return FAMILIES[name]


def list_entry_pairs(rows: Rows) -> tuple[Int64Array, Int64Array]:
    """Pair each entry of sparse rows with itself, and with the later entries of its row."""
    if rows.max_row_length > MAX_PAIRED_FEATURES:
        raise DataError(
            f"Poly2 takes up to {MAX_PAIRED_FEATURES:,} features in a row. Choose another family."
        )
    offsets = rows.arrays.offsets
    entries = np.arange(offsets[-1])
    partner_counts = np.repeat(offsets[1:], np.diff(offsets)) - entries
    left = np.repeat(entries, partner_counts)
    pair_starts = np.repeat(compute_offsets(partner_counts)[:-1], partner_counts)
    return left, left + np.arange(len(left)) - pair_starts


def hash_feature_pairs(
    left: Int32Array,
    right: Int32Array,
    n_features: int,
    n_hashed_pairs: int,
    pair_ids: Int32Array | None,
) -> Int32Array:
    """Return the index of the weight of each pair of features. The arrays are broadcast."""
    if pair_ids is not None and len(pair_ids):
        left, right = pair_ids[left], pair_ids[right]
    half = np.uint64(32)
    keys = np.minimum(left, right).astype(np.uint64) << half
    keys |= np.maximum(left, right).astype(np.uint64)
    hashes = keys * np.uint64(PAIR_HASH_MULTIPLIER) >> half
    return (n_features + (hashes * np.uint64(n_hashed_pairs) >> half)).astype(np.int32)


def _add_hashed_pairs(
    rows: Rows, n_features: int, n_hashed_pairs: int, pair_ids: Int32Array | None
) -> Rows:
    offsets, _, features, values = rows.arrays
    lengths = np.diff(offsets)
    left, right = list_entry_pairs(rows)
    left_features = features[left]
    pair_features = hash_feature_pairs(
        left_features, features[right], n_features, n_hashed_pairs, pair_ids
    )
    is_linear_term = left == right
    return Rows.from_sparse(
        1,
        compute_offsets(lengths * (lengths + 1) // 2),
        np.zeros(len(left), np.int16),
        np.where(is_linear_term, left_features, pair_features),
        np.where(is_linear_term, values[left], values[left] * values[right]),
    )
