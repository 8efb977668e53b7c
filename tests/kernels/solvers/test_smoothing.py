import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from kernels import formula
from kernels.sgd_harness import make_backend, make_smoothing_inputs
from numpy.testing import assert_allclose, assert_array_equal

SHAPES_WITH_FACTORS = formula.SHAPES.filter(lambda shape: shape[1] > 0)


def compute_reference(factors, inputs):
    """Minimize the objective through the dense prior covariance of each chain."""
    expected = factors.astype(np.float64)
    for chain, f in enumerate(inputs.chain_fields):
        bins = slice(*inputs.chain_bounds[chain : chain + 2])
        features = inputs.features[bins]
        differences = np.diff(np.eye(len(features)), axis=0)
        curve_precision = differences.T * inputs.couplings[bins][:-1] @ differences
        curve_precision += np.diag(inputs.widths[bins])
        covariance = np.linalg.inv(curve_precision) + np.diag(inputs.deviation_variances[bins])
        for g, penalty in enumerate(inputs.penalties[f]):
            noise = np.diag(inputs.rates[bins] * penalty)
            solution = np.linalg.solve(covariance + noise, factors[features, g])
            expected[features, g] = covariance @ solution
    return expected


def run_smoothing(parameters, inputs, threads):
    backend, weights = make_backend(parameters, threads)
    backend.smooth_factors(inputs)
    with backend.host_layout():
        return weights.current.factors


@given(shape=SHAPES_WITH_FACTORS, threads=st.integers(2, 3), seed=formula.SEEDS)
def test_chains_match_the_dense_solution_on_any_number_of_threads(shape, threads, seed):
    rng = np.random.default_rng(seed)
    parameters = formula.make_random_parameters(rng, *shape)
    inputs = make_smoothing_inputs(rng, parameters.n_fields, formula.FEATURES_PER_FIELD)
    factors = run_smoothing(parameters, inputs, threads=1)
    assert_allclose(factors, compute_reference(parameters.factors, inputs), atol=1e-5)
    assert_array_equal(run_smoothing(parameters, inputs, threads), factors)
