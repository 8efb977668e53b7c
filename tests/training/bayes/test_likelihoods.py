import numpy as np
import pytest
from numpy.testing import assert_allclose

from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.losses import LOSSES
from fieldwise.training.bayes.likelihoods import create_likelihood, draw_polya_gamma

SAMPLER_TASKS = [name for name, loss in LOSSES.items() if loss.supports_sampler]


@pytest.mark.parametrize(("score", "sample_weight"), [(0.01, None), (3.0, None), (-2.0, 7.5)])
def test_polya_gamma_draws_have_the_analytic_moments(score, sample_weight):
    n_draws = 200_000
    sample_weights = None if sample_weight is None else np.full(n_draws, sample_weight, np.float32)
    scores = np.full(n_draws, score, np.float32)
    draws = draw_polya_gamma(np.random.default_rng(0), scores, sample_weights)
    mean = np.tanh(score / 2) / (2 * score)
    variance = (np.sinh(score) - score) / (4 * score**3 * np.cosh(score / 2) ** 2)
    expected = (sample_weight or 1) * np.array([mean, variance])
    assert_allclose([draws.mean(), draws.var()], expected, rtol=0.03)


@pytest.mark.parametrize("task", SAMPLER_TASKS)
def test_each_supported_loss_has_a_likelihood_with_the_opposite_gradient(task):
    loss = LOSSES[task]
    labels = np.array([0, 1, 0.25], np.float32)
    scores = np.array([-2, 0.5, 3], np.float32)
    examples = Examples(Rows.from_dense(np.zeros((3, 1), np.int32)), labels)
    loss_gradients, _ = loss.compute_derivatives(labels, scores)
    assert_allclose(create_likelihood(loss, examples).compute_gradients(scores), -loss_gradients)
