import numpy as np
from numpy.testing import assert_allclose

from fieldwise.training.base.smoothing import ExponentialSmoother, resample_series

BOUNDS = np.linspace(0, 1, 41)


def select_weights(series, is_backward=False):
    return ExponentialSmoother(BOUNDS, is_backward=is_backward).select_weights(series)


def test_independent_noise_gets_uniform_weights():
    noise = np.random.default_rng(0).normal(5, 1, (40, 20))
    assert_allclose(select_weights(noise), 1 / 40, rtol=0.01)


def test_a_trend_gets_the_weights_of_the_nearest_end():
    trend = np.arange(40.0)[:, None]
    assert select_weights(trend)[-2:].sum() > 0.8
    assert select_weights(trend, is_backward=True)[:2].sum() > 0.8


def test_a_random_walk_gets_recent_weights():
    walks = np.random.default_rng(0).normal(size=(40, 20)).cumsum(axis=0)
    assert select_weights(walks)[-8:].sum() > 0.7


def test_resampling_weights_values_by_their_overlap():
    values = np.array([[1.0], [3.0], [7.0]])
    resampled = resample_series(values, np.array([0, 0.25, 0.75, 1]), np.array([0, 0.25, 0.5, 1]))
    assert_allclose(resampled, [[1], [3], [5]])
