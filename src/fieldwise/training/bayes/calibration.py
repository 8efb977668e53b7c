"""Platt scaling: a scale and a shift that calibrate logits."""

import numpy as np

from fieldwise.arrays import FloatArray
from fieldwise.losses import LOGISTIC

SCALE_PRIOR_PRECISION = 10.0  # Keeps the scale near 1 when there are few rows.
INTERCEPT_PRIOR_PRECISION = 0.01  # Nearly flat, but keeps the intercept finite for one class.
MAX_NEWTON_STEPS = 20  # Bounds the time if the iteration does not converge.
MAX_NEWTON_STEP = 0.5  # Longer steps overshoot where the sigmoid saturates.
STEP_TOLERANCE = 1e-4  # A smaller step has no visible effect on the probabilities.
MIN_SCALE = 0.05  # Positive, to preserve the ranking: factors are multiplied by its square root.
MAX_SCALE = 4  # Limits overconfidence on separable rows.


def fit_scale_and_shift(
    logits: FloatArray, labels: FloatArray, sample_weights: FloatArray
) -> tuple[float, float]:
    """Return (scale, shift) such that `scale * logits + shift` is calibrated for `labels`.

    This is a logistic regression on the centered logits, with a weak prior at the identity map.
    """
    logits = logits.astype(np.float64)
    mean_logit = float(np.average(logits, weights=sample_weights))
    regressors = np.stack([logits - mean_logit, np.ones(len(logits))])
    prior_means = np.array([1.0, mean_logit])
    prior_precisions = np.array([SCALE_PRIOR_PRECISION, INTERCEPT_PRIOR_PRECISION])
    estimate = prior_means.copy()  # The scale and the intercept.
    for _ in range(MAX_NEWTON_STEPS):
        probabilities = LOGISTIC.link.apply_inverse(estimate @ regressors)
        gradient = regressors @ (sample_weights * (labels - probabilities))
        gradient -= prior_precisions * (estimate - prior_means)
        row_hessians = sample_weights * probabilities * (1 - probabilities)
        hessian = (regressors * row_hessians) @ regressors.T + np.diag(prior_precisions)
        step = np.linalg.solve(hessian, gradient)
        step_length = np.abs(step).max()
        estimate += step / max(1.0, step_length / MAX_NEWTON_STEP)
        if step_length < STEP_TOLERANCE:
            break
    scale = float(np.clip(estimate[0], MIN_SCALE, MAX_SCALE))
    return scale, float(estimate[1] - scale * mean_logit)
