"""Sum the pairwise terms of a score by pair of fields.

For rows a and b, B(a, b)[f, g] is the sum of the terms between a's entries in field f and b's in
field g. With m the mean row, each class computes B(m, m) once, and B(x, x) and B(x, m) for each
row x. The diagonal of B(x, x) has each pair of distinct entries within a field once.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, Int32Array
from fieldwise.data.encoding.rows import Rows
from fieldwise.model.family import hash_feature_pairs, list_entry_pairs
from fieldwise.model.pooling import compute_chunk_size, compute_entry_rows, pool_vectors
from fieldwise.model.scorer import Scorer

# Each distinct feature of a chunk is hashed with every entry of the mean row, so Poly2 samples it.
MAX_MEAN_ENTRIES = 2048
MIN_MEAN_ENTRIES_PER_FIELD = 8  # Fewer would not represent a field of a wide model.
FLOATS_PER_HASHED_PAIR = 8  # The size of the int64 temporaries of one pair.


def sum_by_field(rows: Rows, entry_terms: Float64Array) -> Float64Array:
    """Sum an array with a row for each entry of sparse `rows`. Return (rows, fields, ...)."""
    sums = np.zeros((len(rows), rows.n_fields, *entry_terms.shape[1:]))
    np.add.at(sums, (compute_entry_rows(rows), rows.arrays.fields), entry_terms)
    return sums


def _iter_field_entries(mean_row: Rows) -> Iterator[tuple[Int32Array, Float32Array]]:
    """Yield the features and the values of each field."""
    _, fields, features, values = mean_row.arrays
    for start, stop in pairwise(np.searchsorted(fields, np.arange(mean_row.n_fields + 1))):
        yield features[start:stop], values[start:stop]


class VectorPairTerms:
    """Multiplies pooled vectors, as `model.pooling` describes."""

    def __init__(self, scorer: Scorer, mean_row: Rows) -> None:
        self._factors = factors = scorer.parameters.factors
        self._fields = fields = np.arange(mean_row.n_fields)
        # An FM has one vector for each feature, whatever the partner field.
        self._partner_fields = fields if scorer.family.keeps_fields else np.zeros_like(fields)
        self.floats_per_pair = factors.shape[2]
        self._mean_vectors = np.zeros((len(fields), len(fields), factors.shape[2]))
        chunk_size = compute_chunk_size(factors[0].size)
        for field, (features, values) in enumerate(_iter_field_entries(mean_row)):
            for start in range(0, len(features), chunk_size):
                chunk = slice(start, start + chunk_size)
                self._mean_vectors[field] += np.einsum(
                    "i,igk->gk", values[chunk], factors[features[chunk]], dtype=np.float64
                )
        self.mean_terms = np.einsum("fgk,gfk->fg", self._mean_vectors, self._mean_vectors)

    def count_pairs(self, rows: Rows) -> int:
        """Return a bound on the pairs that `compute_terms` holds in memory for one of `rows`."""
        return max(rows.max_row_length, rows.n_fields) * rows.n_fields

    def compute_terms(self, rows: Rows) -> tuple[Float64Array, Float64Array]:
        """Return B(x, x) and B(x, m) for sparse rows, each of shape (rows, fields, fields)."""
        _, entry_fields, features, values = rows.arrays
        fields = self._fields
        pooled = pool_vectors(rows, self._factors, fields, self._partner_fields)
        terms = np.einsum("rfgk,rgfk->rfg", pooled, pooled, dtype=np.float64)
        # terms[r, f, f] counts each pair within field f twice, and each entry with itself once.
        vectors = self._factors[features, self._partner_fields[entry_fields]] * values[:, None]
        self_terms = sum_by_field(rows, np.square(vectors, dtype=np.float64).sum(axis=1))
        terms[:, fields, fields] = (terms[:, fields, fields] - self_terms) / 2
        return terms, np.einsum("rfgk,gfk->rfg", pooled, self._mean_vectors)


class HashedPairTerms:
    """Looks up the weights of Poly2, which has no vectors to pool."""

    floats_per_pair = FLOATS_PER_HASHED_PAIR

    def __init__(self, scorer: Scorer, mean_row: Rows) -> None:
        self._linear = scorer.parameters.linear
        self._n_features = scorer.encoder.n_features
        self._pair_ids = scorer.encoder.pair_ids
        max_entries = max(MAX_MEAN_ENTRIES // mean_row.n_fields, MIN_MEAN_ENTRIES_PER_FIELD)
        self._mean_entries = [
            _sample_entries(features, values, max_entries)
            for features, values in _iter_field_entries(mean_row)
        ]
        self.mean_terms = np.array(
            [values @ self._pair_with_mean_row(features) for features, values in self._mean_entries]
        )

    def count_pairs(self, rows: Rows) -> int:
        """Return a bound on the pairs that `compute_terms` holds in memory for one of `rows`."""
        return max(rows.max_row_length, rows.n_fields) ** 2

    def _look_up_weights(self, left: Int32Array, right: Int32Array) -> Float32Array:
        n_hashed_pairs = len(self._linear) - self._n_features
        return self._linear[
            hash_feature_pairs(left, right, self._n_features, n_hashed_pairs, self._pair_ids)
        ]

    def _pair_with_mean_row(self, features: Int32Array) -> Float64Array:
        """Return (features, fields): the terms of a feature with each field of the mean row."""
        terms = np.empty((len(features), len(self._mean_entries)))
        for field, (mean_features, mean_values) in enumerate(self._mean_entries):
            chunk_size = compute_chunk_size(FLOATS_PER_HASHED_PAIR * len(mean_features))
            for start in range(0, len(features), chunk_size):
                chunk = slice(start, start + chunk_size)
                weights = self._look_up_weights(features[chunk, None], mean_features)
                terms[chunk, field] = weights @ mean_values
        return terms

    def compute_terms(self, rows: Rows) -> tuple[Float64Array, Float64Array]:
        """Return B(x, x) and B(x, m) for sparse rows, each of shape (rows, fields, fields)."""
        _, fields, features, values = rows.arrays
        left, right = list_entry_pairs(rows)
        weights = self._look_up_weights(features[left], features[right]) * (left != right)
        terms = np.zeros((len(rows), rows.n_fields, rows.n_fields))
        indices = compute_entry_rows(rows)[left], fields[left], fields[right]
        np.add.at(terms, indices, weights.astype(np.float64) * values[left] * values[right])
        terms += terms.transpose(0, 2, 1) * ~np.eye(rows.n_fields, dtype=bool)

        distinct_features, feature_indices = np.unique(features, return_inverse=True)
        entry_terms = self._pair_with_mean_row(distinct_features)[feature_indices] * values[:, None]
        return terms, sum_by_field(rows, entry_terms)


def _sample_entries(
    features: Int32Array, values: Float32Array, max_entries: int
) -> tuple[Int32Array, Float64Array]:
    """Return a systematic sample of up to `max_entries`, in proportion to the values' sizes."""
    if len(features) <= max_entries:
        return features, values.astype(np.float64)
    cumulative_sizes = np.cumsum(np.abs(values), dtype=np.float64)
    step = cumulative_sizes[-1] / max_entries
    indices = np.searchsorted(cumulative_sizes, step * (np.arange(max_entries) + 0.5))
    return features[indices], step * np.sign(values[indices], dtype=np.float64)
