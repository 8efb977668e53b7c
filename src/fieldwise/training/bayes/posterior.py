"""The running mean of the sampler's draws, and the ordinary FFM that approximates it."""

from collections.abc import Collection, Container, Sequence

import numpy as np

from fieldwise.arrays import Float32Array
from fieldwise.kernels.solvers.gibbs_arrays import FACTOR_MULTIPLE, LINEAR
from fieldwise.model.parameters import Parameters
from fieldwise.training.base.problem import Problem
from fieldwise.training.bayes.chain import MarkovChain
from fieldwise.training.bayes.low_rank import Factorization, LowRankSum

CANDIDATE_RANKS = 4, 8, 16, 32, 64  # The model's n_factors, unless the user sets it.
MAX_FLOATS_PER_ROW = 64_000  # rank * n_fields^2, which bounds the time to score a row.
MAX_TABLE_FLOATS = 1 << 26  # A factor table of 256 MiB.
MAX_TRUNCATED_VARIANCE = 1e-3  # Of the score: what a smaller rank may lose.
EXPENSIVE_FLOATS_PER_ROW = 8000  # Above this, the tolerated loss grows with the cost of a row.
MIN_SUM_RANK = 16  # Of a running sum. It suffices for a pair that is drawn with the fewest factors.
SUM_RANK_RATIO = 1.5  # Running sums exceed the model's rank, as each addition truncates them.


class Posterior:
    """The posterior mean of the score.

    A field pair's interactions form a matrix, so their mean is a matrix too, which an SVD
    truncates. Averaging the factors would lose most of the gain, as they rotate between draws.
    """

    def __init__(self, problem: Problem, n_factors: int | None) -> None:
        self._problem = problem
        self._ranks = _list_candidate_ranks(problem) if n_factors is None else [n_factors]
        self._bias = 0.0
        self._linear = np.zeros(problem.n_weights, np.float32)
        self._pair_means: dict[int, LowRankSum] = {}  # By component.
        # With these weights, a squared singular value is a mean square of the score over the rows.
        self._feature_weights = [
            np.sqrt(counts / counts.sum())
            for counts in np.split(problem.feature_counts + 1, problem.field_bounds[1:-1])
        ]

    @property
    def n_pairs(self) -> int:
        return len(self._pair_means)

    def add_samples(
        self,
        chain: MarkovChain,
        draws: Sequence[Float32Array],
        mean_bias: float,
        averaging_weight: float,
        kept_components: Container[int],
    ) -> None:
        """Move the mean by the fraction `averaging_weight` toward the mean of `draws`.

        `draws` has copies of `state.vectors`, from chains with the allocation of `chain`.
        Field pairs that are not in `kept_components` are dropped.
        """
        self._bias += averaging_weight * (mean_bias - self._bias)
        self._pair_means = {
            component: mean
            for component, mean in self._pair_means.items()
            if component in kept_components and averaging_weight < 1
        }
        for component in chain.active_components:
            if chain.design.components[component][1] == LINEAR:
                self._add_linear_samples(chain, component, draws, averaging_weight)
            elif component in kept_components:
                self._add_pair_samples(chain, component, draws, averaging_weight)

    def _add_linear_samples(
        self,
        chain: MarkovChain,
        component: int,
        draws: Sequence[Float32Array],
        averaging_weight: float,
    ) -> None:
        f, _ = chain.design.components[component]
        coefficients = np.mean(
            [chain.get_coefficients(component, 0, draw)[:, 0] for draw in draws], axis=0
        )
        sample_mean = chain.design.fields[f].compute_feature_vectors(coefficients)
        running_mean = self._linear[self._get_field_slice(f)]
        running_mean += np.float32(averaging_weight) * (sample_mean - running_mean)

    def _add_pair_samples(
        self,
        chain: MarkovChain,
        component: int,
        draws: Sequence[Float32Array],
        averaging_weight: float,
    ) -> None:
        if component not in self._pair_means:
            f, g = chain.design.components[component]
            max_rank = MIN_SUM_RANK
            if chain.get_padded_factors(component) > FACTOR_MULTIPLE:
                max_rank = max(max_rank, int(self._ranks[-1] * SUM_RANK_RATIO))
            self._pair_means[component] = LowRankSum(
                self._feature_weights[f], self._feature_weights[g], max_rank
            )
        # With the draws concatenated along the factor axis, one product sums over all of them.
        side_vectors = [
            chain.design.fields[field].compute_feature_vectors(
                np.hstack([chain.get_coefficients(component, side, draw) for draw in draws])
            )
            for side, field in enumerate(chain.design.get_side_fields(component))
        ]
        self._pair_means[component].add_product(
            left=side_vectors[0],
            right=side_vectors[-1] * (averaging_weight / len(draws)),
            decay=1 - averaging_weight,
        )

    def compress_to_parameters(
        self, components: Sequence[tuple[int, int]], scale: float, shift: float
    ) -> Parameters:
        """Return parameters whose score approximates `scale * mean_score + shift`.

        `components` has the fields of each component, as in `DesignMatrix`.
        """
        factorizations = {
            components[component]: mean.compute_factorization(
                is_symmetric=len(set(components[component])) == 1
            )
            for component, mean in self._pair_means.items()
        }
        rank = self._choose_rank(factorizations.values())
        parameters = Parameters.create_zeros(self._problem.n_weights, self._problem.n_fields, rank)
        parameters.bias = scale * self._bias + shift
        parameters.linear[:] = scale * self._linear
        factors = parameters.factors
        for (f, g), (left, right, _) in factorizations.items():
            for field, partner_field, vectors in (f, g, left), (g, f, right):
                features = self._get_field_slice(field)
                truncated = vectors[:, :rank]
                factors[features, partner_field, : truncated.shape[1]] = truncated * scale**0.5
        return parameters

    def _choose_rank(self, factorizations: Collection[Factorization]) -> int:
        """Return the smallest candidate that loses negligible variance, or else the largest."""
        for rank in self._ranks:
            lost_variance = sum((pair.singular_values[rank:] ** 2).sum() for pair in factorizations)
            relative_cost = rank * self._problem.n_fields**2 / EXPENSIVE_FLOATS_PER_ROW
            if lost_variance < MAX_TRUNCATED_VARIANCE * max(1, relative_cost):
                return rank
        return self._ranks[-1]

    def _get_field_slice(self, f: int) -> slice:
        return slice(*self._problem.field_bounds[f : f + 2])


def _list_candidate_ranks(problem: Problem) -> list[int]:
    """Return the ranks within the size limits. The smallest is always allowed."""
    max_rank = min(
        MAX_FLOATS_PER_ROW // problem.n_fields**2,
        MAX_TABLE_FLOATS // (problem.n_fields * problem.n_weights),
    )
    return [rank for rank in CANDIDATE_RANKS if rank <= max(max_rank, CANDIDATE_RANKS[0])]
