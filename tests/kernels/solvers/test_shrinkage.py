import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from kernels import formula
from kernels.sgd_harness import INITIAL_ACCUMULATOR, make_backend
from numpy.testing import assert_allclose

from fieldwise.training.base.backend import ShrinkageInputs

SHAPES_WITH_FACTORS = formula.SHAPES.filter(lambda shape: shape[1] > 0)


@given(shape=SHAPES_WITH_FACTORS, threads=st.integers(1, 3), seed=formula.SEEDS)
def test_factors_are_shrunk_and_averaged(shape, threads, seed):
    n_fields, n_factors = shape
    rng = np.random.default_rng(seed)
    parameters = formula.make_random_parameters(rng, n_fields, n_factors)
    v = parameters.factors.astype(np.float64)
    features = np.flatnonzero(rng.random(len(v)) < 0.7)
    fields = (features // formula.FEATURES_PER_FIELD).astype(np.int16)
    rates, row_fractions = rng.random((2, len(features)), np.float32)
    penalties = rng.random((n_fields, n_fields), np.float32)

    expected_v = v.copy()
    expected_v[features] /= (1 + rates[:, None] * penalties[fields])[:, :, None]
    expected_norms = np.zeros_like(penalties)
    feature_norms = (expected_v[features] ** 2).sum(axis=2)
    np.add.at(expected_norms, fields, row_fractions[:, None] * feature_norms)

    backend, weights = make_backend(parameters, threads)
    # The rate of a feature is its prior fraction, over the root of its accumulator.
    inputs = ShrinkageInputs(
        features,
        fields,
        rates,
        row_fractions,
        epoch_fraction=INITIAL_ACCUMULATOR**0.5,
        linear_penalty=1.0,
        factor_rate=1.0,
        penalties=penalties,
        averaging_weight=0.25,
    )
    squared_norms, is_linear_bounded = backend.shrink_and_average(inputs)
    assert is_linear_bounded
    assert_allclose(
        weights.linear[features, 0], parameters.linear[features] / (1 + rates), atol=1e-6
    )
    with backend.host_layout():
        assert_allclose(weights.current.factors, expected_v, atol=1e-6)
    assert_allclose(weights.average.factors, 0.75 * v + 0.25 * expected_v, atol=1e-6)
    assert_allclose(squared_norms, expected_norms, atol=1e-5)
