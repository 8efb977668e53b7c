"""The design is a full factorial of 5,000 rows, so its costs follow from the value counts.

A component costs 2000 + 2.5 * n_rows = 14,500, plus k * (1 + k / 16) times 4 for each pattern pair
and 10 for each nonzero. Here a field has as many patterns and nonzeros as values.
"""

import numpy as np
import pytest
from sampler_inputs import build_design, build_problem, make_factorial_table

from fieldwise.training.bayes import pair_budget as pair_budget_module
from fieldwise.training.bayes.pair_budget import PairBudget

A, B, C, D, AB, AC, BC, AD, BD, CD = range(10)  # The components. Field d has only 5 values.
LINEAR_ALLOCATION = dict.fromkeys([A, B, C, D], 4)
MIN_ALLOCATION = dict.fromkeys(range(10), 4)
MAX_ALLOCATION = MIN_ALLOCATION | {AB: 8, AC: 8, BC: 8}

N_ROWS = 5000
DEFAULT_BUDGET = 2000 * N_ROWS
LINEAR_COST = 4 * 14_500 + 5 * (4 + 10) * (10 + 10 + 10 + 5)
LARGE_PAIR_COST = 14_500 + 5 * (4 * 100 + 10 * 20)  # AB, AC or BC, with 4 factors.
LARGE_PAIR_MAX_COST = 14_500 + 12 * (4 * 100 + 10 * 20)  # With 8 factors.
SMALL_PAIR_COST = 14_500 + 5 * (4 * 50 + 10 * 15)  # AD, BD or CD.
MAX_COST = LINEAR_COST + 3 * LARGE_PAIR_MAX_COST + 3 * SMALL_PAIR_COST


@pytest.fixture(scope="module")
def design():
    return build_design(build_problem(make_factorial_table(a=10, b=10, c=10, d=5)))


def create_budget(design, budget=DEFAULT_BUDGET, max_padded_factors=8):
    return PairBudget(design, 4 * N_ROWS, max_padded_factors, budget / DEFAULT_BUDGET)


def revise(pair_budget, evidence, allocation=MIN_ALLOCATION, budget_multiplier=1):
    """Components that are not in the dict `evidence` get a negative value, which is dropped."""
    values = np.array([evidence.get(component, -5.0) for component in range(10)])
    return pair_budget.revise_allocation(allocation, values, budget_multiplier)


def test_costs_follow_the_operation_counts(design):
    pair_budget = create_budget(design)
    assert pair_budget.estimate_cost(LINEAR_ALLOCATION) == LINEAR_COST
    assert pair_budget.estimate_cost({AB: 4}) == LARGE_PAIR_COST
    assert pair_budget.estimate_cost(MAX_ALLOCATION) == MAX_COST


@pytest.mark.parametrize(("n_entries", "expected"), [(20_000, DEFAULT_BUDGET), (10**6, 25e6)])
def test_the_budget_is_the_larger_of_those_for_rows_and_entries(design, n_entries, expected):
    assert PairBudget(design, n_entries, 8, budget_multiplier=2).budget == 2 * expected


def test_the_initial_allocation_has_the_maximum_factors_only_within_one_and_a_half_budgets(design):
    sufficient = create_budget(design, budget=MAX_COST / 1.49)
    insufficient = create_budget(design, budget=MAX_COST / 1.51)
    assert sufficient.create_initial_allocation() == MAX_ALLOCATION
    assert insufficient.create_initial_allocation() == MIN_ALLOCATION


@pytest.mark.parametrize(("limit", "expected"), [(4, MIN_ALLOCATION), (16, MAX_ALLOCATION)])
def test_factors_exceed_neither_the_limit_nor_the_pattern_counts(design, limit, expected):
    assert create_budget(design, max_padded_factors=limit).create_initial_allocation() == expected


def test_cheap_sweeps_are_at_most_doubled_and_expensive_ones_are_not_reduced(design):
    pair_budget = create_budget(design)
    assert pair_budget.compute_sweep_multiplier(MAX_ALLOCATION) == 2
    assert pair_budget.compute_sweep_multiplier({AB: 1000}) == 1


def test_linear_components_are_kept_with_no_budget_and_no_evidence(design):
    assert revise(create_budget(design, budget=1), evidence={}) == LINEAR_ALLOCATION


def test_strong_pairs_are_kept_with_no_budget(design):
    revised = revise(create_budget(design, budget=1), {AB: 10.5, AC: 9.5})
    assert revised == LINEAR_ALLOCATION | {AB: 4}


def test_factors_double_above_20_evidence_per_factor_up_to_the_limit(design):
    evidence = {AB: 81, AC: 79, BC: 1000, AD: 1000}
    revised = revise(create_budget(design), evidence, allocation=MIN_ALLOCATION | {BC: 8})
    assert revised == LINEAR_ALLOCATION | {AB: 8, AC: 4, BC: 8, AD: 4}


def test_pairs_with_a_negligible_fraction_of_the_evidence_are_dropped(design):
    pair_budget = create_budget(design)
    # The threshold is 2e-4 * 30,000 - 1 = 5.
    revised = revise(pair_budget, {AD: 29_990, AB: 5.5, AC: 4.5})
    assert revised == LINEAR_ALLOCATION | {AD: 4, AB: 4}
    assert revise(pair_budget, {AB: 5.5, AC: 4.5}) == LINEAR_ALLOCATION | {AB: 4, AC: 4}


@pytest.mark.parametrize("budget_multiplier", [1, 2])
def test_weak_pairs_are_admitted_by_evidence_until_the_budget_is_spent(design, budget_multiplier):
    budget = (LINEAR_COST + 1.5 * LARGE_PAIR_COST) / budget_multiplier
    evidence = {AB: 2, AC: 6, BC: 4}
    revised = revise(create_budget(design, budget), evidence, budget_multiplier=budget_multiplier)
    assert revised == LINEAR_ALLOCATION | {AC: 4, BC: 4}


def test_of_pairs_with_equal_evidence_the_cheaper_is_admitted_first(design):
    revised = revise(create_budget(design, budget=LINEAR_COST + 1), {AB: 5, CD: 5})
    assert revised == LINEAR_ALLOCATION | {CD: 4}


def test_a_dropped_pair_is_not_readmitted(design):
    revised = revise(create_budget(design), {AB: 1000}, allocation=LINEAR_ALLOCATION)
    assert revised == LINEAR_ALLOCATION


@pytest.mark.parametrize(
    ("small_data_budget", "evidence", "expected_pairs"),
    [
        (0, {AB: 1000, AC: 0.6, BC: 0.4}, [AB, AC]),  # The absolute limit is 0.525.
        (0, {AB: 1, AC: 0.03, BC: 0.02}, [AB, AC]),  # The relative limit is 0.024.
        (LINEAR_COST + 2.5 * LARGE_PAIR_COST, {AB: 1000, AC: 0.6, BC: 0.4}, [AB, AC, BC]),
    ],
)
def test_beyond_the_small_data_budget_pairs_need_enough_evidence_for_their_cost(
    design, monkeypatch, small_data_budget, evidence, expected_pairs
):
    pair_budget = create_budget(design)
    monkeypatch.setattr(pair_budget_module, "MAX_SMALL_DATA_BUDGET", small_data_budget)
    values = np.array([evidence.get(component, 0.0) for component in range(10)])
    allocation = LINEAR_ALLOCATION | dict.fromkeys(evidence, 4)
    expected = LINEAR_ALLOCATION | dict.fromkeys(expected_pairs, 4)
    assert pair_budget.drop_inefficient_pairs(allocation, values) == expected
