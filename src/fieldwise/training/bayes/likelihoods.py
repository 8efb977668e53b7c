"""The likelihoods of the sampler. No other module of the sampler depends on the loss."""

import math
from abc import ABC, abstractmethod

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.profiling.label_tails import FeatureEffects
from fieldwise.kernels.solvers.loss import MAX_LOG_MEAN
from fieldwise.losses import LOGISTIC, SQUARED, Loss, TweedieLoss
from fieldwise.training.bayes.calibration import fit_scale_and_shift

POLYA_GAMMA_SERIES_TERMS = 3  # The n-th term's variance decays as 1 / n^4.
MIN_ABSOLUTE_SCORE = np.float32(1e-3)  # The mean of a Polya-Gamma draw is 0 / 0 at a score of 0.
MIN_PRECISION = np.float32(1e-20)  # A row's target is divided by its precision.
MIN_FLOAT32_LOGIT = -60  # exp(-logit) overflows a float32 below about -88.
MIN_NOISE_VARIANCE = 1e-4  # Of standardized labels. Keeps the precision finite for an exact fit.
OUTLIER_THRESHOLD = 3.0  # In standard deviations, which Gaussian noise rarely exceeds.
EFFECT_MULTIPLE = 3.0  # A residual within this multiple of an effect of its row is not an outlier.
AVERAGING_WEIGHT = 0.25  # Of one draw. The average forgets its start within an epoch.
OUTLIER_DEVIANCE = 12.0  # In dispersions: about 3.5 standard deviations.
# A negative binomial count is closer to a Poisson one with a larger size, but mixes more slowly.
COUNT_SIZE_PER_MEAN = 3.0
MIN_COUNT_SIZE = 2.0  # With less, the likelihood of a rare event hardly bounds its mean.
SLOPE_PRIOR_PRECISION = 4.0  # Keeps the scale near 1 when a few labels would determine it.


class Likelihood(ABC):
    """The likelihood of `examples`, with the auxiliary variables of one chain."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    @abstractmethod
    def draw_observations(
        self, rng: np.random.Generator, scores: Float32Array
    ) -> tuple[Float32Array, Float32Array]:
        """Draw (precisions, targets), given which a row's target is N(score, 1 / precision)."""

    @abstractmethod
    def compute_gradients(self, scores: Float32Array) -> Float32Array:
        """Return the gradient of each row's log likelihood by its score, for a weight of 1."""

    @abstractmethod
    def fit_calibration(self, mean_scores: Float64Array, variance: float) -> tuple[float, float]:
        """Return the scale and the shift to apply to the posterior mean of the score.

        `mean_scores` are leave-one-out posterior means, and `variance` is their mean variance.
        """

    def summarize_fit(self) -> dict[str, float]:
        """Return the entries of `Model.training` that an update needs."""
        return {}


class PolyaGammaLikelihood(Likelihood):
    """Logistic likelihood, with the data augmentation of Polson, Scott and Windle (2013)."""

    def draw_observations(
        self, rng: np.random.Generator, scores: Float32Array
    ) -> tuple[Float32Array, Float32Array]:
        examples = self.examples
        precisions = draw_polya_gamma(rng, scores, examples.sample_weights)
        targets = examples.sample_weights_or_ones * (examples.labels - 0.5) / precisions
        return precisions, targets.astype(np.float32, copy=False)

    def compute_gradients(self, scores: Float32Array) -> Float32Array:
        probabilities = LOGISTIC.link.apply_inverse(np.maximum(scores, MIN_FLOAT32_LOGIT))
        return self.examples.labels - probabilities

    def fit_calibration(self, mean_scores: Float64Array, variance: float) -> tuple[float, float]:
        # The sigmoid of the mean logit is more extreme than the mean probability. The probit
        # approximation of that mean gives the scale at which the prior is centered.
        shrinkage = 1 / math.sqrt(1 + math.pi * variance / 8)
        scale, shift = fit_scale_and_shift(
            shrinkage * mean_scores, self.examples.labels, self.examples.sample_weights_or_ones
        )
        return scale * shrinkage, shift


class RobustGaussianLikelihood(Likelihood):
    """Gaussian noise, whose precision has a gamma prior, with less weight on outlying residuals.

    Under purely Gaussian noise, an extreme label is so improbable that a field pair fits that one
    row exactly. The noise variance then falls, which makes the next label extreme, and so on.
    Here a residual's gradient decays beyond a threshold, as under Student's t, while the variance
    counts it in full. The threshold is higher where other rows support a large label.
    """

    def __init__(self, examples: Examples) -> None:
        super().__init__(examples)
        self.noise_precision = 1.0
        self._recent_scores = np.zeros(len(examples), np.float32)  # A moving average of the draws.
        n_features = int(examples.rows.arrays.features.max(initial=0)) + 1
        effects = FeatureEffects([examples], n_features).compute_largest_effects(examples)
        self._min_thresholds = (EFFECT_MULTIPLE * effects).astype(np.float32)

    def _compute_robustness_weights(self, residuals: Float32Array) -> Float32Array:
        """Return 1 up to a row's threshold, and beyond it the squared ratio to the residual."""
        threshold = np.float32(OUTLIER_THRESHOLD / math.sqrt(self.noise_precision))
        thresholds = np.maximum(self._min_thresholds, threshold)
        return np.square(thresholds / np.maximum(np.abs(residuals), thresholds))

    def draw_observations(
        self, rng: np.random.Generator, scores: Float32Array
    ) -> tuple[Float32Array, Float32Array]:
        labels = self.examples.labels
        sample_weights = self.examples.sample_weights_or_ones
        self._recent_scores += np.float32(AVERAGING_WEIGHT) * (scores - self._recent_scores)
        residuals = labels - scores
        squared_error = np.sum(sample_weights * residuals**2, dtype=np.float64)
        weight_sum = sample_weights.sum(dtype=np.float64)
        self.noise_precision = rng.gamma(
            shape=1 + weight_sum / 2, scale=2 / (MIN_NOISE_VARIANCE * weight_sum + squared_error)
        )
        weights = sample_weights * self._compute_robustness_weights(residuals)
        return weights * np.float32(self.noise_precision), labels

    def compute_gradients(self, scores: Float32Array) -> Float32Array:
        residuals = self.examples.labels - scores
        weights = self._compute_robustness_weights(residuals)
        return np.float32(self.noise_precision) * weights * residuals

    def fit_calibration(self, mean_scores: Float64Array, variance: float) -> tuple[float, float]:
        """Restore the discounted part of the residuals, by a linear regression on the scores."""
        sample_weights = self.examples.sample_weights_or_ones.astype(np.float64)
        residuals = self.examples.labels - self._recent_scores
        excesses = residuals * (1 - self._compute_robustness_weights(residuals))
        mean_excess = np.average(excesses, weights=sample_weights)
        mean_score = np.average(self._recent_scores, weights=sample_weights)
        deviations = mean_scores - np.average(mean_scores, weights=sample_weights)
        products = sample_weights * deviations * (excesses - mean_excess)
        square_sum = sample_weights @ deviations**2
        # The slope's posterior mean. Its sampling variance is sum(products^2) / square_sum^2.
        denominator = square_sum**2 + SLOPE_PRIOR_PRECISION * products @ products
        slope = max(products.sum() * square_sum / denominator, 0) if denominator else 0
        return float(1 + slope), float(mean_excess - slope * mean_score)


class TweedieLikelihood(Likelihood):
    """The quasi-likelihood of a count loss, whose dispersion is estimated in each sweep.

    Near a row's recent score, it is that of a scaled Poisson count. That is approximated by a
    negative binomial count, which has the same gradient there and a Polya-Gamma augmentation. As
    in `RobustGaussianLikelihood`, a label that is improbably large has less weight.
    """

    def __init__(self, examples: Examples, loss: TweedieLoss) -> None:
        super().__init__(examples)
        self._loss = loss
        labels, weights = examples.labels, examples.sample_weights_or_ones
        self._recent_scores = np.zeros(len(examples), np.float32)  # A moving average of the draws.
        # The scale that converts a label to a count, and the count's size parameter over it.
        self._scales: Float32Array = np.ones(len(examples), np.float32)
        self._sizes: Float32Array = self._scales
        # Unbounded, the dispersion and the draws reinforce each other. It lies between that of
        # Poisson events of the smallest positive label, and that around a constant.
        self._max_dispersion = loss.estimate_dispersion(labels, self._recent_scores, weights)
        self._dispersion = self._max_dispersion
        event_sizes = (weights * labels ** (2 - loss.power))[labels > 0]
        self._min_dispersion = float(event_sizes.min(initial=self._max_dispersion))

    def _compute_count_scales(self, scores: Float32Array) -> Float32Array:
        loss, labels = self._loss, self.examples.labels
        weights = self.examples.sample_weights_or_ones
        estimate = loss.estimate_dispersion(labels, scores, weights)
        dispersion = self._dispersion = min(
            max(estimate, self._min_dispersion), self._max_dispersion
        )
        scales = weights * np.exp((1 - loss.power) * self._recent_scores) / dispersion
        rows = np.flatnonzero(labels > np.exp(scores))
        deviances = np.minimum(weights[rows], 1) * loss.compute_losses(labels[rows], scores[rows])
        scales[rows] /= np.maximum(deviances / (OUTLIER_DEVIANCE * dispersion), 1)
        return np.maximum(scales, MIN_PRECISION)

    def draw_observations(
        self, rng: np.random.Generator, scores: Float32Array
    ) -> tuple[Float32Array, Float32Array]:
        scores = np.clip(scores, -MAX_LOG_MEAN, MAX_LOG_MEAN)
        self._recent_scores += np.float32(AVERAGING_WEIGHT) * (scores - self._recent_scores)
        means: Float32Array = np.exp(self._recent_scores)
        scales = self._compute_count_scales(scores)
        min_sizes = MIN_COUNT_SIZE * np.minimum(self.examples.sample_weights_or_ones, 1)
        self._sizes = (COUNT_SIZE_PER_MEAN * means + min_sizes / scales).astype(np.float32)
        self._scales = (scales * (1 + means / self._sizes)).astype(np.float32)
        successes, failures = self._scales * self.examples.labels, self._scales * self._sizes
        offsets = np.log(self._sizes)
        precisions = draw_polya_gamma(rng, scores - offsets, successes + failures)
        targets = offsets + (successes - failures) / (2 * precisions)
        return precisions, targets.astype(np.float32, copy=False)

    def compute_gradients(self, scores: Float32Array) -> Float32Array:
        """The gradients include the sample weights, so that leaving a row out removes all of it."""
        means = np.exp(np.minimum(scores, MAX_LOG_MEAN))
        return self._scales * (self.examples.labels - means) / (1 + means / self._sizes)

    def fit_calibration(self, mean_scores: Float64Array, variance: float) -> tuple[float, float]:
        """Restore the mean label: that of exp(score) exceeds exp of the mean score."""
        weights = self.examples.sample_weights_or_ones
        mean_label = float(np.average(self.examples.labels, weights=weights))
        return 1.0, self._loss.compute_bias_correction(mean_scores, weights, mean_label)

    def summarize_fit(self) -> dict[str, float]:
        return {"dispersion": self._dispersion}


def create_likelihood(loss: Loss, examples: Examples) -> Likelihood:
    """Return the likelihood of a loss that has `supports_sampler`."""
    if isinstance(loss, TweedieLoss):
        return TweedieLikelihood(examples, loss)
    likelihood_types = {LOGISTIC: PolyaGammaLikelihood, SQUARED: RobustGaussianLikelihood}
    return likelihood_types[loss](examples)


def draw_polya_gamma(
    rng: np.random.Generator, scores: Float32Array, sample_weights: Float32Array | None
) -> Float32Array:
    """Approximate PG(sample_weight, score): the exact mean, plus a truncated series for noise."""
    magnitudes = np.maximum(np.abs(scores), MIN_ABSOLUTE_SCORE)
    shapes = np.float32(1) if sample_weights is None else sample_weights
    draws = shapes * np.tanh(magnitudes / 2) / (2 * magnitudes)
    half_squares = magnitudes * magnitudes / 2
    for n in range(POLYA_GAMMA_SERIES_TERMS):
        if sample_weights is None:
            gammas = rng.standard_exponential(len(scores), np.float32)
        else:
            gammas = rng.standard_gamma(sample_weights, dtype=np.float32)
        draws += (gammas - shapes) / (np.float32(2 * np.pi**2 * (n + 0.5) ** 2) + half_squares)
    return np.maximum(draws, MIN_PRECISION)
