import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose

from fieldwise.kernels.base.simd import load4, store
from fieldwise.kernels.solvers.loss import (
    MAX_LOG_MEAN,
    MAX_TWEEDIE_GRADIENT,
    compute_loss_gradients,
)
from fieldwise.losses import LOSSES, POISSON, TweedieLoss


@njit
def write_kernel_gradients(loss_code, parameter, scores, labels, gradients):
    for i in range(0, len(scores), 4):
        vector = compute_loss_gradients(loss_code, parameter, load4(scores, i), load4(labels, i))
        store(gradients, i, vector)


def compute_kernel_gradients(loss, scores, label):
    assert len(scores) % 4 == 0
    gradients = np.empty_like(scores)
    labels = np.full_like(scores, label)
    write_kernel_gradients(loss.kernel_code, loss.kernel_parameter, scores, labels, gradients)
    return gradients


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("label", [0.0, 0.25, 1.0])
def test_kernel_gradients_match_the_loss(loss, label):
    scores = np.float32([*np.linspace(-30, 30, 601), -1e4, 1e4, 1e-3])
    expected, _ = loss.compute_derivatives(label, scores.astype(np.float64))
    assert_allclose(compute_kernel_gradients(loss, scores, label), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("power", [1.0, 1.5, 1.99])
@pytest.mark.parametrize("label", [0.0, 0.25, 40.0, 1e30])
def test_tweedie_gradients_match_the_formula_within_their_limits(power, label):
    scores = np.float32([*np.linspace(-30, 30, 601), -1e4, 1e4, 1e-3])
    means = np.exp(np.clip(scores.astype(np.float64), -MAX_LOG_MEAN, MAX_LOG_MEAN))
    expected = np.maximum(means ** (1 - power) * (means - label), -MAX_TWEEDIE_GRADIENT)
    gradients = compute_kernel_gradients(TweedieLoss(power), scores, label)
    assert_allclose(gradients, expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("loss", [*LOSSES.values(), POISSON], ids=[*LOSSES, "poisson"])
def test_a_nan_score_gives_a_nan_gradient_in_its_lane_only(loss):
    gradients = compute_kernel_gradients(loss, np.float32([0, np.nan, 1, 2]), label=1.0)
    assert np.isnan(gradients).tolist() == [False, True, False, False]
