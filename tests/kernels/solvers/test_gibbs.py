import numpy as np
import polars as pl
import pytest
from kernels import formula
from numpy.testing import assert_allclose
from sampler_inputs import build_problem, create_chain, run_sweeps

from fieldwise.data.spec import DataSpec
from fieldwise.datasets import make_clicks
from fieldwise.kernels.solvers.gibbs_arrays import LINEAR
from fieldwise.training.bayes import chain as chain_module


def compute_reference_scores(problem, chain, padded_factors):
    """Score the training rows with the chain's current draw, by the FFM formula."""
    linear = np.zeros(problem.n_weights)
    factors = np.zeros((problem.n_weights, problem.n_fields, padded_factors))
    for component in chain.active_components:
        f, g = chain.design.components[component]
        for side, field in enumerate(chain.design.get_side_fields(component)):
            coefficients = chain.get_coefficients(component, side)
            vectors = chain.design.fields[field].compute_feature_vectors(coefficients)
            features = slice(*problem.field_bounds[field : field + 2])
            if g == LINEAR:
                linear[features] = vectors[:, 0]
            else:
                factors[features, f if side else g] = vectors
    assert np.abs(factors).max() > 0.01
    offsets, *entry_columns = problem.examples.load_all().rows.arrays
    rows = np.split(np.array(list(zip(*entry_columns)), object), offsets[1:-1])
    return [formula.compute_score(row, chain.bias, linear, factors) for row in rows]


@pytest.fixture(scope="module")
def problem():
    """A problem with categories, a list, a number and a pooled field."""
    table = make_clicks(400, fields=5, largest=60, lists=1).with_columns(x=np.linspace(0, 1, 400))
    return build_problem(table, DataSpec(fields={"pooled": ["c1", "c2"]}))


@pytest.mark.parametrize("padded_factors", [4, 8, 12])
def test_incremental_scores_match_the_formula_for_the_current_draw(problem, padded_factors):
    chain = create_chain(problem, padded_factors)
    run_sweeps(chain, 8)
    expected = compute_reference_scores(problem, chain, padded_factors)
    assert_allclose(chain.scores, expected, atol=1e-3)


def test_scores_match_the_formula_after_dropping_a_pair_and_adding_factors(problem):
    chain = create_chain(problem, padded_factors=4)
    run_sweeps(chain, 8)
    components = chain.design.components[:-1]
    chain.set_allocation({c: 4 if g == LINEAR else 8 for c, (_, g) in enumerate(components)})
    assert_allclose(chain.scores, compute_reference_scores(problem, chain, 8), atol=1e-3)
    run_sweeps(chain, 2)
    assert_allclose(chain.scores, compute_reference_scores(problem, chain, 8), atol=1e-3)


def test_draws_have_the_exact_posterior_of_a_gaussian_model(monkeypatch):
    n_rows = 12
    noise_precision = 4
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"a": list("ppqqqqrrrrrr"), "label": rng.normal(size=n_rows)})
    chain = create_chain(build_problem(table, DataSpec(task="regression")), padded_factors=4)
    labels = chain.likelihood.examples.labels

    # With a fixed prior scale and noise precision, the model is a Bayesian linear regression.
    monkeypatch.setattr(chain_module, "FIXED_SCALE_SWEEPS", np.inf)
    observations = np.full(n_rows, noise_precision, np.float32), labels
    monkeypatch.setattr(chain.likelihood, "draw_observations", lambda rng, scores: observations)
    draws = []
    for _ in range(6000):
        run_sweeps(chain, 1)
        draws.append(chain.scores)

    regressors = np.column_stack([np.ones(n_rows), table["a"].to_dummies().to_numpy()])
    prior_precisions = np.diag([0.1, *[1 / 0.3**2] * 3])  # Of the bias and the three weights.
    covariance = np.linalg.inv(noise_precision * regressors.T @ regressors + prior_precisions)
    score_covariance = regressors @ covariance @ regressors.T
    expected_means = score_covariance @ (noise_precision * labels)
    assert_allclose(np.mean(draws, axis=0), expected_means, atol=0.02)
    assert_allclose(np.var(draws, axis=0), np.diag(score_covariance), rtol=0.12)
