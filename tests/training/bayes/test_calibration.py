import numpy as np
import pytest
from scipy.special import expit

from fieldwise.training.bayes.calibration import fit_scale_and_shift


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.5, -1), (2, 0.7), (1.3, -4)])
def test_a_known_scale_and_shift_are_recovered(scale, shift):
    logits = np.linspace(-3, 5, 101)
    click_rates = expit(scale * logits + shift)
    impressions = np.full(len(logits), 1e5)  # Enough to make the prior negligible.
    estimate = fit_scale_and_shift(logits, click_rates, impressions)
    assert estimate == pytest.approx((scale, shift), abs=1e-3)


def test_a_sample_weight_is_equivalent_to_repeating_the_row():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=200)
    labels = (rng.random(200) < expit(2 * logits)).astype(float)
    counts = rng.integers(4, size=200)
    expected = fit_scale_and_shift(
        np.repeat(logits, counts), np.repeat(labels, counts), np.ones(counts.sum())
    )
    assert fit_scale_and_shift(logits, labels, counts.astype(float)) == pytest.approx(expected)


def test_the_prior_keeps_the_scale_near_1_for_two_separable_rows():
    scale, shift = fit_scale_and_shift(np.array([-1.0, 1.0]), np.array([0.0, 1.0]), np.ones(2))
    # At the optimum, the gradients of the prior and of the likelihood cancel.
    assert 10 * (scale - 1) == pytest.approx(2 * expit(-scale), abs=1e-3)
    assert shift == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("true_scale", "expected"), [(-1, 0.05), (8, 4)])
def test_the_scale_is_clipped_to_a_positive_range(true_scale, expected):
    logits = np.linspace(-1, 1, 101)
    scale, _ = fit_scale_and_shift(logits, expit(true_scale * logits), np.full(101, 1e5))
    assert scale == expected
