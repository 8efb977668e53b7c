from string import ascii_lowercase
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sampler_inputs import build_problem, create_chain, make_factorial_table, run_sweeps

from fieldwise.data.spec import DataSpec
from fieldwise.training.bayes import posterior as posterior_module
from fieldwise.training.bayes.posterior import Posterior

N_VALUES = 12  # In each field of the factorial problem.


class Draws(NamedTuple):
    vectors: np.ndarray
    biases: np.ndarray
    scores: np.ndarray  # From the chain, whose scores `test_gibbs` compares with the formula.


def record_draws(chain, draw_count):
    draws = []
    for _ in range(draw_count):
        run_sweeps(chain, 2)
        draws.append((chain.state.vectors.copy(), chain.bias, chain.scores.copy()))
    return Draws(*map(np.array, zip(*draws)))


def add_draws(posterior, chain, draws, averaging_weight=1.0, kept_components=None):
    kept_components = kept_components or chain.active_components
    mean_bias = float(draws.biases.mean())
    posterior.add_samples(chain, draws.vectors, mean_bias, averaging_weight, kept_components)


def compute_scores(posterior, problem, chain, scale=1.0, shift=0.0):
    parameters = posterior.compress_to_parameters(chain.design.components, scale, shift)
    return parameters.score(problem.examples.load_all().rows)


@pytest.fixture(scope="module")
def problem():
    """A problem with basis functions, a list and a pooled field."""
    rng = np.random.default_rng(0)
    n_rows = 400
    table = pl.DataFrame(
        {
            **{name: rng.integers(25, size=n_rows).astype(str) for name in "abc"},
            "tags": rng.choice(list(ascii_lowercase), (n_rows, 2)).tolist(),
            "x": np.linspace(0, 1, n_rows),
            "label": rng.integers(2, size=n_rows),
        }
    )
    return build_problem(table, DataSpec(fields={"pooled": ["a", "b"]}))


@pytest.fixture
def chain(problem):
    return create_chain(problem, padded_factors=4)


@pytest.fixture
def posterior(problem):
    return Posterior(problem, n_factors=16)  # Four draws of four factors need no truncation.


@pytest.mark.parametrize(("scale", "shift"), [(1.0, 0.0), (0.6, -1.5)])
def test_scores_are_the_scaled_and_shifted_mean_of_the_draws(
    problem, chain, posterior, scale, shift
):
    draws = record_draws(chain, 4)
    add_draws(posterior, chain, draws)
    assert draws.scores.std(axis=0).mean() > 0.1
    expected = scale * draws.scores.mean(axis=0) + shift
    assert_allclose(compute_scores(posterior, problem, chain, scale, shift), expected, atol=2e-3)


@pytest.mark.parametrize("averaging_weight", [0.25, 1.0])
def test_new_draws_enter_the_mean_with_the_averaging_weight(
    problem, chain, posterior, averaging_weight
):
    old_draws = record_draws(chain, 2)
    new_draws = record_draws(chain, 2)
    add_draws(posterior, chain, old_draws)
    add_draws(posterior, chain, new_draws, averaging_weight)
    expected = np.average(
        [old_draws.scores.mean(axis=0), new_draws.scores.mean(axis=0)],
        weights=[1 - averaging_weight, averaging_weight],
        axis=0,
    )
    assert_allclose(compute_scores(posterior, problem, chain), expected, atol=2e-3)


def test_a_dropped_pair_is_removed_from_the_mean(problem, chain, posterior):
    draws = record_draws(chain, 1)
    add_draws(posterior, chain, draws)
    n_pairs = posterior.n_pairs
    *kept_components, dropped = chain.active_components
    add_draws(posterior, chain, draws, averaging_weight=0.5, kept_components=kept_components)
    assert posterior.n_pairs == n_pairs - 1

    contributions = chain.state.contributions[chain.design.get_pattern_pair_slice(dropped)]
    row_contributions = contributions[chain.design.arrays.row_pattern_pairs[dropped]]
    assert np.abs(row_contributions).max() > 0.02
    expected = draws.scores[0] - row_contributions
    assert_allclose(compute_scores(posterior, problem, chain), expected, atol=2e-3)


def compress_interactions(variances, n_factors=None):
    """Compress a two-field draw whose interactions are orthogonal summands of these `variances`.

    Return the compressed parameters, and each summand as a (N_VALUES, N_VALUES) matrix.
    """
    problem = build_problem(make_factorial_table(a=N_VALUES, b=N_VALUES))
    chain = create_chain(problem, padded_factors=N_VALUES)
    pair = chain.design.components.index((0, 1))
    rng = np.random.default_rng(0)
    # Orthogonal columns with a mean square of 1.
    left, right = np.sqrt(N_VALUES) * np.linalg.qr(rng.normal(size=(2, N_VALUES, len(variances)))).Q
    left *= np.sqrt(variances)
    for side, vectors in enumerate([left, right]):
        chain.get_coefficients(pair, side)[1:, : len(variances)] = vectors  # 0 is the fallback.
    posterior = Posterior(problem, n_factors)
    posterior.add_samples(chain, chain.state.vectors[None], 0.0, 1.0, chain.active_components)
    parameters = posterior.compress_to_parameters(chain.design.components, scale=1.0, shift=0.0)
    return parameters, np.einsum("ik,jk->kij", left, right)


@pytest.mark.parametrize(
    ("variances", "expected_rank"),
    [
        ([1] * 4, 4),
        ([1] * 5, 8),
        ([1] * 9, 16),
        ([1] * 4 + [4e-4] * 2, 4),  # Rank 4 loses less than the tolerance of 1e-3.
        ([1] * 4 + [6e-4] * 2, 8),
    ],
)
def test_the_rank_is_the_smallest_that_loses_negligible_variance(variances, expected_rank):
    parameters, _ = compress_interactions(variances)
    assert parameters.n_factors == expected_rank


@pytest.mark.parametrize(
    ("limit_name", "limit", "expected_rank"),
    [
        ("MAX_FLOATS_PER_ROW", 15 * 2 * 2, 8),
        ("MAX_TABLE_FLOATS", 15 * 2 * 2 * (N_VALUES + 1), 8),
        ("MAX_TABLE_FLOATS", 1, 4),
    ],
)
def test_size_limits_reduce_the_rank_to_no_less_than_4(
    monkeypatch, limit_name, limit, expected_rank
):
    monkeypatch.setattr(posterior_module, limit_name, limit)
    parameters, _ = compress_interactions([1] * 9)
    assert parameters.n_factors == expected_rank


def test_n_factors_keeps_the_summands_with_the_largest_variance():
    parameters, summands = compress_interactions([0.1, 2, 0.3, 1, 0.2], n_factors=2)
    assert parameters.n_factors == 2
    left, right = np.split(parameters.factors, 2)
    assert_allclose(left[1:, 1] @ right[1:, 0].T, summands[1] + summands[3], atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_within_field_pair_of_deficient_rank_keeps_its_interactions(seed):
    rng = np.random.default_rng(seed)
    tags = rng.choice(list(ascii_lowercase[:12]), (200, 3)).tolist()
    problem = build_problem(pl.DataFrame({"tags": tags, "label": rng.integers(2, size=200)}))
    chain = create_chain(problem, padded_factors=4)
    draws = record_draws(chain, 1)  # Rank 4, for 13 features and 16 factors.
    posterior = Posterior(problem, n_factors=16)
    add_draws(posterior, chain, draws)
    assert_allclose(compute_scores(posterior, problem, chain), draws.scores[0], atol=5e-3)
