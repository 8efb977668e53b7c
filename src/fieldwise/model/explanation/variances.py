"""Estimate, from a model alone, how much each feature makes the raw score vary.

The transforms are taken to be independent, with the mean values m and the mean squared values s
that training recorded. The score's variance is then a sum over main effects and pairs, as in
`contributions`. For feature i of field f, with M[g] and C[g] the mean and the covariance of the
pooled vector that field g has for f, and without the feature's own terms in those,

    main effect  e_i = w_i + sum over g of dot(v[i, g], M[g])
    variance of i    = s_i * (e_i^2 + sum over g of v[i, g]' C[g] v[i, g])

where e and v are centered within a transform whose values sum to 1. The variances of a transform
sum to half the mean squared change of the score when its input is drawn again: its total effect.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.data.encoding.vectors.projection import COORDINATE_DEVIATION
from fieldwise.model.explanation.mean_row import build_mean_row
from fieldwise.model.family import hash_feature_pairs
from fieldwise.model.pooling import compute_chunk_size
from fieldwise.model.scorer import Scorer

MAX_EXCLUSIVE_ENTRIES = 1.25  # For each row, on average. It allows for an inexact row count.
N_PARTNER_DRAWS = 32  # Poly2 has no vectors to pool, so it samples each transform's features.


@dataclass(frozen=True, eq=False)
class _Distribution:
    """The values of those features of one transform that occur."""

    features: Int64Array
    means: Float64Array
    variance_weights: Float64Array  # s if `is_centered`, and otherwise s - m^2.
    is_centered: bool  # The values in a row sum to 1.
    is_exclusive: bool  # A row has one of the features at most, so they form no pairs.

    def iter_chunks(self, floats_per_feature: int) -> Iterator[slice]:
        size = compute_chunk_size(floats_per_feature)
        return (slice(start, start + size) for start in range(0, len(self.features), size))

    def compute_main_variances(self, effects: Float64Array) -> Float64Array:
        center = self.means @ effects if self.is_centered else 0
        return self.variance_weights * (effects - center) ** 2


def _iter_distributions(scorer: Scorer, n_rows: float) -> Iterator[_Distribution]:
    encoder = scorer.encoder
    mean_row = build_mean_row(encoder).arrays
    all_means = np.bincount(mean_row.features, mean_row.values, encoder.n_features).astype(float)
    for index, transform in enumerate(encoder.transforms):
        start, stop = encoder.feature_starts[index : index + 2]
        squares = means = all_means[start:stop]
        n_entries = 1.0
        if transform.is_list or transform.kind == "entries":
            counts = np.maximum(encoder.get_vocabulary().counts[start:stop], 0, dtype=np.float64)
            frequencies = counts / max(n_rows, counts.max(), 1)
            n_entries = frequencies.sum()
            # The items of a list share its sum. Entries are scaled to a mean square of about 1.
            squares = means * means.sum() / max(n_entries, 1) if transform.is_list else frequencies
        elif transform.is_vector:  # The fallback feature, and then uncorrelated coordinates.
            squares = np.full(len(means), (1 - means[0]) * COORDINATE_DEVIATION**2)
            squares[0] = means[0]
            n_entries = len(means)
        is_centered = bool(np.isclose(means.sum(), 1, atol=1e-3))
        weights = squares if is_centered else np.maximum(squares - means**2, 0)
        used = np.flatnonzero((weights != 0) | (means != 0))
        is_exclusive = n_entries < MAX_EXCLUSIVE_ENTRIES
        yield _Distribution(start + used, means[used], weights[used], is_centered, is_exclusive)


class _VectorEffects:
    """The effects of a family with vectors. An FM has one field, and a linear model no factors."""

    def __init__(self, scorer: Scorer, distributions: list[_Distribution]) -> None:
        self._factors = scorer.parameters.factors
        _, n_fields, n_factors = self._factors.shape
        self._fields = scorer.encoder.transform_fields * scorer.family.keeps_fields
        self._distributions = distributions
        # By field and partner field.
        self._means = np.zeros((n_fields, n_fields, n_factors))
        self._covariances = np.zeros((n_fields, n_fields, n_factors, n_factors), np.float32)
        self._transform_means = []  # By transform and partner field.
        self._own_covariances = []  # By transform, for its own field.
        for field, distribution in zip(self._fields, distributions, strict=True):
            means = np.zeros((n_fields, n_factors))
            for chunk, vectors in self._iter_vectors(distribution):
                means += distribution.means[chunk] @ vectors
            covariances = np.zeros((n_fields, n_factors, n_factors))
            for chunk, vectors in self._iter_vectors(distribution):
                vectors -= distribution.is_centered * means[:, None]
                covariances += vectors.mT * distribution.variance_weights[chunk] @ vectors
            self._means[field] += means
            self._covariances[field] += covariances
            self._transform_means.append(means)
            self._own_covariances.append(covariances[field].copy())

    def _iter_vectors(self, distribution: _Distribution) -> Iterator[tuple[slice, Float64Array]]:
        """Yield each chunk of features, with their vectors as (fields, features, factors)."""
        for chunk in distribution.iter_chunks(self._factors[0].size):
            vectors = self._factors[distribution.features[chunk]]
            yield chunk, vectors.transpose(1, 0, 2).astype(np.float64, "C")

    def compute_effects(self, index: int) -> tuple[Float64Array, Float64Array]:
        """Return the pair terms' part of each feature's main effect, and of its squared effect."""
        distribution, field = self._distributions[index], self._fields[index]
        own_means = self._transform_means[index]
        means = self._means[:, field].copy()
        covariances = self._covariances[:, field].astype(np.float64)
        if distribution.is_exclusive:
            means[field] -= own_means[field]
            covariances[field] -= self._own_covariances[index]
        effects, squares = np.zeros((2, len(distribution.features)))
        for chunk, vectors in self._iter_vectors(distribution):
            effects[chunk] = np.einsum("gik,gk->i", vectors, means)
            if not distribution.is_exclusive:  # A feature forms no pair with itself.
                effects[chunk] -= distribution.means[chunk] * np.square(vectors[field]).sum(axis=1)
            vectors -= distribution.is_centered * own_means[:, None]
            squares[chunk] = np.einsum("gik,gik->i", vectors @ covariances, vectors)
            if not distribution.is_exclusive:
                own_squares = np.square(vectors[field]).sum(axis=1) ** 2
                squares[chunk] -= distribution.variance_weights[chunk] * own_squares
        return effects, squares


class _HashedEffects:
    """The effects of Poly2, against draws of the features of each transform."""

    def __init__(self, scorer: Scorer, distributions: list[_Distribution]) -> None:
        self._scorer = scorer
        self._distributions = distributions
        self._draws = np.zeros((len(distributions), N_PARTNER_DRAWS), np.int32)
        self._value_sums = np.array([item.means.sum() for item in distributions])
        quantiles = (np.arange(N_PARTNER_DRAWS) + 0.5) / N_PARTNER_DRAWS
        for draws, item in zip(self._draws, distributions, strict=True):
            if len(item.features):
                cumulative = np.cumsum(np.abs(item.means))
                draws[:] = item.features[np.searchsorted(cumulative, quantiles * cumulative[-1])]

    def _look_up_weights(self, features: Int64Array) -> Float64Array:
        """Return the weights of the pairs with the draws, as (features, transforms, draws)."""
        encoder, linear = self._scorer.encoder, self._scorer.parameters.linear
        left = features.astype(np.int32)[:, None, None]
        n_pairs = len(linear) - encoder.n_features
        pairs = hash_feature_pairs(left, self._draws, encoder.n_features, n_pairs, encoder.pair_ids)
        return np.where(left == self._draws, 0, linear[pairs].astype(np.float64))

    def compute_effects(self, index: int) -> tuple[Float64Array, Float64Array]:
        """See `_VectorEffects.compute_effects`."""
        distribution = self._distributions[index]
        value_sums = self._value_sums.copy()
        value_sums[index] *= not distribution.is_exclusive
        center = np.zeros(self._draws.shape)
        for chunk in distribution.iter_chunks(self._draws.size) if distribution.is_centered else ():
            weights = self._look_up_weights(distribution.features[chunk])
            center += np.tensordot(distribution.means[chunk], weights, 1)
        effects, squares = np.zeros((2, len(distribution.features)))
        for chunk in distribution.iter_chunks(self._draws.size):
            weights = self._look_up_weights(distribution.features[chunk])
            effects[chunk] = weights.mean(axis=2) @ value_sums
            squares[chunk] = (weights - center).var(axis=2) @ np.abs(value_sums)
        return effects, squares


def estimate_feature_variances(scorer: Scorer, n_rows: float) -> Float64Array:
    """Return the variance of each feature. `n_rows` is the number that the encoder has counted."""
    distributions = list(_iter_distributions(scorer, n_rows))
    effects_type = _HashedEffects if scorer.family.has_hashed_pairs else _VectorEffects
    pair_effects = effects_type(scorer, distributions)
    variances = np.zeros(scorer.encoder.n_features)
    for index, distribution in enumerate(distributions):
        effects, squares = pair_effects.compute_effects(index)
        effects += scorer.parameters.linear[distribution.features]
        pair_variances = distribution.variance_weights * np.maximum(squares, 0)
        variances[distribution.features] = (
            distribution.compute_main_variances(effects) + pair_variances
        )
    return variances
