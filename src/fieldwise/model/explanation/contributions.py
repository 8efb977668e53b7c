"""Decompose scores exactly into the contributions of fields and of pairs of fields.

A *part* of an explanation is one field or one pair of fields. Training may put the main effect of
a field into its pairwise terms, so these are centered on the mean row m. With B as in `pair_terms`,
and L(x)[f] the linear terms of field f in the row x,

    pair f, g = B(x - m, x - m)[f, g]
    field f   = L(x - m)[f] + B(x, x)[f, f] + sum over g != f of B(x - m, m)[f, g]
    bias      = the model's bias + sum of L(m) + sum over f < g of B(m, m)[f, g]

This is the functional ANOVA for independent fields. Contributions have the units of
`decision_function`, and with the bias they sum to the score, whatever m is.
"""

from collections.abc import Iterator

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.encoding.rows import Rows
from fieldwise.model.explanation.mean_row import build_mean_row
from fieldwise.model.explanation.pair_terms import HashedPairTerms, VectorPairTerms, sum_by_field
from fieldwise.model.pooling import compute_chunk_size
from fieldwise.model.scorer import Scorer


class Decomposer:
    """Splits the scores of one scorer. Threads may share an instance."""

    def __init__(self, scorer: Scorer, mean_row: Rows | None = None) -> None:
        """The default `mean_row` is that of the training rows."""
        self.scorer = scorer
        if mean_row is None:
            mean_row = build_mean_row(scorer.encoder)
        self._pair_terms: HashedPairTerms | VectorPairTerms | None = None
        if scorer.family.has_hashed_pairs:
            self._pair_terms = HashedPairTerms(scorer, mean_row)
        elif scorer.parameters.n_factors:
            self._pair_terms = VectorPairTerms(scorer, mean_row)

        fields = np.arange(scorer.encoder.n_fields)
        self._pairs = np.triu_indices(len(fields) if self._pair_terms else 0, k=1)
        # The fields of each part. Single fields come first, and have the same index in both.
        self.left_fields = np.concatenate([fields, self._pairs[0]])
        self.right_fields = np.concatenate([fields, self._pairs[1]])

        (self._mean_linear_terms,) = self._sum_linear_terms(mean_row)
        raw_bias = scorer.parameters.bias + self._mean_linear_terms.sum()
        if self._pair_terms:
            raw_bias += self._pair_terms.mean_terms[self._pairs].sum()
        self.bias = scorer.target.compute_scores(float(raw_bias))

    @property
    def n_parts(self) -> int:
        return len(self.left_fields)

    def iter_contributions(self, rows: Rows) -> Iterator[Float64Array]:
        """Yield a (rows, parts) array for each chunk of encoded rows."""
        floats_per_row = max(rows.max_row_length, rows.n_fields)
        if pair_terms := self._pair_terms:
            floats_per_row = pair_terms.count_pairs(rows) * pair_terms.floats_per_pair
        chunk_size = compute_chunk_size(floats_per_row)
        for start in range(0, len(rows), chunk_size):
            chunk = rows.take(slice(start, start + chunk_size)).to_sparse()
            # `target.shift` belongs to the bias, so only the scale applies.
            yield self.scorer.target.scale * self._decompose_rows(chunk)

    def _sum_linear_terms(self, rows: Rows) -> Float64Array:
        weights = self.scorer.parameters.linear[rows.arrays.features]
        return sum_by_field(rows, weights.astype(np.float64) * rows.arrays.values)

    def _decompose_rows(self, rows: Rows) -> Float64Array:
        field_parts = self._sum_linear_terms(rows) - self._mean_linear_terms
        if self._pair_terms is None:
            return field_parts
        terms, terms_with_mean = self._pair_terms.compute_terms(rows)
        main_effects = terms_with_mean - self._pair_terms.mean_terms  # B(x - m, m)
        fields = np.arange(rows.n_fields)
        main_effects[:, fields, fields] = 0
        field_parts += terms[:, fields, fields] + main_effects.sum(axis=2)
        terms -= main_effects
        terms -= terms_with_mean.transpose(0, 2, 1)
        return np.hstack([field_parts, terms[:, *self._pairs]])
