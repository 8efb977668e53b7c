"""Choose which field pairs the sampler draws, and with how many factors.

Costs are estimated from operation counts, never timed, so the choice is the same on every run.
Their unit is about a nanosecond. A component's *evidence* is the log likelihood that it explains.
"""

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.kernels.solvers.gibbs_arrays import FACTOR_MULTIPLE, LINEAR
from fieldwise.training.bayes.design_matrix import DesignMatrix

Allocation = dict[int, int]  # The padded_factors of each component that is sampled.

# The budget of a sweep.
BUDGET_PER_ENTRY = 25  # Keeps the time linear in the data, though the pairs are quadratic.
SMALL_DATA_BUDGET_PER_ROW = 2000  # Small data sets are fast anyway, so they may exceed that.
MAX_SMALL_DATA_BUDGET = 25e6  # About 25 ms.
INITIAL_BUDGET_MULTIPLIER = 1.5  # The first epoch may exceed the budget: pairs are dropped later.
CHEAP_SWEEP_FRACTION = 0.5  # Of the small-data budget. Cheaper sweeps are repeated more often.
MAX_SWEEP_MULTIPLIER = 2  # Bounds that repetition.

# The cost of a component.
COST_PER_COMPONENT = 2000  # The overhead that does not depend on its size.
COST_PER_ROW = 2.5  # Summing the rows into pattern pairs, and updating their residuals.
COST_PER_PATTERN_PAIR = 4  # For each factor: accumulating the Gram blocks.
COST_PER_NONZERO = 10  # For each factor: drawing the coefficients.
COST_PER_LINEAR_NONZERO = 5  # Half of that, as the count includes a linear component's field twice.
QUADRATIC_COST_FACTORS = 16  # With this many factors, Gram matrices double the cost per factor.
LIKELIHOOD_COST_PER_ROW = 25  # Once for each sweep: drawing the precisions.

# Evidence thresholds.
MIN_EVIDENCE_FRACTION = 2e-4  # A pair with a smaller fraction of all evidence adds only noise.
EVIDENCE_TOLERANCE = 1  # Evidence is a noisy estimate, so this shortfall does not drop a pair.
STRONG_EVIDENCE = 10.0  # A pair with more is kept beyond the budget.
GROWTH_EVIDENCE_PER_FACTOR = 2 * STRONG_EVIDENCE  # A pair with more can fit twice the factors.

# Beyond the small-data budget, a pair is dropped if its evidence per cost is below both limits.
MIN_EVIDENCE_PER_COST = 3e-5  # About 0.001 for each row, if every row is its own pattern pair.
MIN_RELATIVE_EVIDENCE_PER_COST = 0.15  # Relative to that of all components together.


class PairBudget:
    def __init__(
        self,
        design: DesignMatrix,
        n_entries: int,
        max_padded_factors: int,
        budget_multiplier: float,
    ) -> None:
        self._n_rows = design.n_rows
        self._budget_multiplier = budget_multiplier
        self._small_data_budget = min(
            SMALL_DATA_BUDGET_PER_ROW * self._n_rows, MAX_SMALL_DATA_BUDGET
        )
        self.budget = budget_multiplier * max(BUDGET_PER_ENTRY * n_entries, self._small_data_budget)

        arrays = design.arrays
        fields = np.array(design.components)
        is_within_field = fields[:, 0] == fields[:, 1]
        self._is_linear = fields[:, 1] == LINEAR
        fields[self._is_linear, 1] = fields[self._is_linear, 0]

        field_nonzeros = np.diff(
            arrays.nonzero_offsets[arrays.coefficient_offsets[arrays.group_offsets]]
        )
        nonzero_costs = np.where(self._is_linear, COST_PER_LINEAR_NONZERO, COST_PER_NONZERO)
        self._factor_costs = COST_PER_PATTERN_PAIR * np.diff(design.pattern_pair_offsets)
        self._factor_costs += nonzero_costs * field_nonzeros[fields].sum(axis=1)

        # The rank of a pair of distinct fields cannot exceed the smaller number of patterns.
        ranks = np.where(is_within_field, max_padded_factors, arrays.n_patterns[fields].min(axis=1))
        pair_limits = np.clip(
            ranks // FACTOR_MULTIPLE * FACTOR_MULTIPLE, FACTOR_MULTIPLE, max_padded_factors
        )
        self._factor_limits = np.where(self._is_linear, FACTOR_MULTIPLE, pair_limits)

    def estimate_cost(self, allocation: Allocation) -> float:
        """Return the cost of drawing each component in `allocation` once."""
        return float(self._estimate_component_costs(*_to_arrays(allocation)).sum())

    def _estimate_component_costs(
        self, components: Int64Array, padded_factors: Int64Array
    ) -> Float64Array:
        fixed_cost = COST_PER_COMPONENT + COST_PER_ROW * self._n_rows
        linear_costs = self._factor_costs[components] * padded_factors
        return fixed_cost + linear_costs * (1 + padded_factors / QUADRATIC_COST_FACTORS)

    def create_initial_allocation(self) -> Allocation:
        """Give all components their maximum factors if that is affordable, or else the minimum."""
        allocation = dict(enumerate(self._factor_limits.tolist()))
        if self.estimate_cost(allocation) <= INITIAL_BUDGET_MULTIPLIER * self.budget:
            return allocation
        return dict.fromkeys(allocation, FACTOR_MULTIPLE)

    def compute_sweep_multiplier(self, allocation: Allocation) -> float:
        """Return the factor by which to lengthen the chains, which exceeds 1 for cheap sweeps."""
        sweep_cost = self.estimate_cost(allocation) + LIKELIHOOD_COST_PER_ROW * self._n_rows
        multiplier = self._small_data_budget * CHEAP_SWEEP_FRACTION / sweep_cost
        return float(np.clip(multiplier, 1, MAX_SWEEP_MULTIPLIER))

    def revise_allocation(
        self, allocation: Allocation, evidence: Float64Array, budget_multiplier: float
    ) -> Allocation:
        """Double the factors of the strongest pairs, and drop the weak or unaffordable ones.

        Pairs are admitted in order of evidence for their cost, until `budget_multiplier * budget`
        is spent. Linear components are always kept. `evidence` is indexed by component.
        """
        components, padded_factors = _to_arrays(allocation)
        evidence = np.where(self._is_linear[components], np.inf, evidence[components])
        padded_factors = np.where(
            evidence > GROWTH_EVIDENCE_PER_FACTOR * padded_factors,
            np.minimum(2 * padded_factors, self._factor_limits[components]),
            padded_factors,
        )
        costs = self._estimate_component_costs(components, padded_factors)
        order = np.argsort(-evidence / np.sqrt(costs), kind="stable")
        is_affordable = np.cumsum(costs[order]) - costs[order] < budget_multiplier * self.budget
        total_evidence = np.maximum(evidence[np.isfinite(evidence)], 0).sum()
        is_useful = evidence[order] > MIN_EVIDENCE_FRACTION * total_evidence - EVIDENCE_TOLERANCE
        is_strong = evidence[order] > STRONG_EVIDENCE
        kept = np.sort(order[(is_affordable & is_useful) | is_strong])
        return dict(zip(components[kept].tolist(), padded_factors[kept].tolist(), strict=True))

    def drop_inefficient_pairs(self, allocation: Allocation, evidence: Float64Array) -> Allocation:
        """Drop the pairs of a large job that take much of its time and explain little.

        Pairs with many parameters gain evidence slowly, so call this only at the end of burn-in.
        """
        components, padded_factors = _to_arrays(allocation)
        costs = self._estimate_component_costs(components, padded_factors)
        is_linear = self._is_linear[components]
        evidence = np.where(is_linear, 0, np.maximum(evidence[components], 0))
        threshold = min(
            MIN_EVIDENCE_PER_COST, MIN_RELATIVE_EVIDENCE_PER_COST * evidence.sum() / costs.sum()
        )
        efficiencies = np.where(is_linear, np.inf, evidence / costs)
        order = np.argsort(-efficiencies, kind="stable")
        is_cheap = np.cumsum(costs[order]) - costs[order] < MAX_SMALL_DATA_BUDGET
        is_efficient = efficiencies[order] * self._budget_multiplier >= threshold
        kept = np.sort(components[order[is_cheap | is_efficient]])
        return {component: allocation[component] for component in kept.tolist()}


def _to_arrays(allocation: Allocation) -> tuple[Int64Array, Int64Array]:
    """Return the components and their padded_factors."""
    return np.array(list(allocation)), np.array(list(allocation.values()))
