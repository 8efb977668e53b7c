"""Loss functions, each with its link. No other module depends on which task a model has.

A *score* is the model's output before the inverse link: a logit for the logistic loss, a value in
the label's units for the squared loss, and a logarithm for a count loss (Poisson or Tweedie). A
*prediction* is the inverse link of a score.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import ClassVar, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.arrays import BoolArray, Float64Array, FloatArray
from fieldwise.defaults import mark_default
from fieldwise.errors import FieldwiseError
from fieldwise.kernels.solvers.loss import LOGISTIC_LOSS, SQUARED_LOSS, TWEEDIE_LOSS
from fieldwise.limits import MAX_VALUE
from fieldwise.links import ARRAY_OPS, MAX_LOG_PREDICTION, IdentityLink, Link, LogitLink, LogLink

# The name of a task, as users and model files give it.
Task = Literal["binary", "regression", "ranking"]
RegressionLossName = Literal["squared", "poisson", "tweedie"]
MIN_POWER = 1  # Poisson. No distribution has a power between 0 and this.
MAX_POWER = 2  # Excluded: a gamma distribution has no zeros.
DEFAULT_POWER = mark_default(1.5)  # Halfway between the Poisson and the gamma distribution.


class Loss(ABC):
    """A loss of one row, as a function of its label and its score."""

    name: ClassVar[Task]
    power: float | None = None  # Of the mean, in the variance of a label. Only for a count loss.
    kernel_code: ClassVar[int]  # Selects the gradient in the Numba and Triton kernels.
    link: ClassVar[Link]
    # The metrics of an epoch, with their display names. Early stopping follows the first.
    epoch_metrics: ClassVar[Mapping[str, str]]
    is_classification: ClassVar[bool] = False  # Labels are two classes, so an AUC is defined.
    standardizes_labels: ClassVar[bool] = False  # Solvers get labels of mean 0 and variance 1.
    is_ranking: ClassVar[bool] = False  # Only the order of scores matters. Metrics are maximized.
    supports_sampler: ClassVar[bool] = False
    label_requirement: ClassVar[str] = f"a number of magnitude {MAX_VALUE:g} or less"

    @property
    def primary_metric(self) -> str:
        return next(iter(self.epoch_metrics))

    @property
    def kernel_parameter(self) -> float:
        """The argument of the gradient that `kernel_code` selects."""
        return self.power or 0.0

    def find_invalid_labels(self, labels: Float64Array) -> BoolArray:
        """Mark the numeric labels that violate `label_requirement`."""
        return np.abs(labels) > MAX_VALUE

    @abstractmethod
    def compute_losses(self, labels: ArrayLike, scores: ArrayLike) -> Float64Array:
        """Return the loss of each row."""

    def compute_objective(self, labels: ArrayLike, scores: ArrayLike) -> Float64Array:
        """Return each row's training objective, which `compute_derivatives` differentiates."""
        return self.compute_losses(labels, scores)

    @abstractmethod
    def compute_derivatives(
        self, labels: FloatArray | float, scores: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return each row's gradient and Hessian of the training objective by its score."""

    @abstractmethod
    def compute_initial_score(self, label_sum: float, weight_sum: float) -> float:
        """Return the best constant score, given the weighted sum of the labels."""

    @abstractmethod
    def compute_bias_correction(
        self, scores: Float64Array, sample_weights: FloatArray | None, mean_label: float
    ) -> float:
        """Return the constant to add to `scores` so that the mean prediction is `mean_label`."""

    @abstractmethod
    def estimate_squared_gradient(self, mean_label: float) -> float:
        """Return the expected squared gradient of a row under the best constant score."""

    @abstractmethod
    def compute_primary_metric(self, mean_loss: float) -> tuple[float, float]:
        """Return the primary metric, and its derivative by `mean_loss`."""

    @abstractmethod
    def compute_summary_metrics(
        self, weight_sum: float, loss_sum: float, label_sum: float, prediction_sum: float
    ) -> dict[str, float]:
        """Return the metrics that `evaluate` reports after the primary metric and the AUC.

        The sums are weighted NumPy floats, so an undefined metric is NaN or infinite.
        """


class LogisticLoss(Loss):
    """log(1 + exp(score)) - label * score, for a label from 0 to 1."""

    name = "binary"
    kernel_code = LOGISTIC_LOSS
    link = LogitLink()
    epoch_metrics: ClassVar[Mapping[str, str]] = {"logloss": "log loss", "auc": "AUC"}
    is_classification = True
    supports_sampler = True

    PSEUDO_COUNT = 0.5  # Added to each class, so that one class alone has a finite logit.
    NEWTON_STEPS = 4  # A trained bias is close to its optimum, so few steps converge.
    MAX_NEWTON_STEP = 1  # In logits. Longer steps overshoot where the sigmoid saturates.
    MIN_RELATIVE_HESSIAN = 1e-3  # Times the mean label: prevents a division by zero.
    MIN_SQUARED_GRADIENT = 0.01  # Keeps the estimate positive for rows of one class.

    def compute_losses(self, labels: ArrayLike, scores: ArrayLike) -> Float64Array:
        logits = np.asarray(scores, np.float64)
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        return softplus - np.asarray(labels) * logits

    def compute_derivatives(
        self, labels: FloatArray | float, scores: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        probabilities = self.link.apply_inverse(scores)
        return probabilities - labels, probabilities * (1 - probabilities)

    def compute_initial_score(self, label_sum: float, weight_sum: float) -> float:
        positives = label_sum + self.PSEUDO_COUNT
        negatives = weight_sum - label_sum + self.PSEUDO_COUNT
        return float(np.log(positives / negatives))

    def compute_bias_correction(
        self, scores: Float64Array, sample_weights: FloatArray | None, mean_label: float
    ) -> float:
        if not 0 < mean_label < 1:
            return 0.0
        correction = 0.0
        for _ in range(self.NEWTON_STEPS):
            gradients, hessians = self.compute_derivatives(mean_label, scores + correction)
            gradient = float(np.average(gradients, weights=sample_weights))
            hessian = float(np.average(hessians, weights=sample_weights))
            step = gradient / max(hessian, self.MIN_RELATIVE_HESSIAN * mean_label)
            correction -= float(np.clip(step, -self.MAX_NEWTON_STEP, self.MAX_NEWTON_STEP))
        return correction

    def estimate_squared_gradient(self, mean_label: float) -> float:
        return max(mean_label * (1 - mean_label), self.MIN_SQUARED_GRADIENT)

    def compute_primary_metric(self, mean_loss: float) -> tuple[float, float]:
        return mean_loss, 1.0

    def compute_summary_metrics(
        self, weight_sum: float, loss_sum: float, label_sum: float, prediction_sum: float
    ) -> dict[str, float]:
        base_rate = label_sum / weight_sum
        entropy = -base_rate * np.log(base_rate) - (1 - base_rate) * np.log1p(-base_rate)
        return {
            "normalized_entropy": loss_sum / weight_sum / entropy,
            "calibration": prediction_sum / label_sum,
            "base_rate": base_rate,
        }


class SquaredLoss(Loss):
    """(label - score)^2. The training objective is half of that."""

    name: ClassVar[Task] = "regression"
    kernel_code = SQUARED_LOSS
    link = IdentityLink()
    epoch_metrics: ClassVar[Mapping[str, str]] = {"rmse": "RMSE"}
    standardizes_labels = True
    supports_sampler = True

    def compute_losses(self, labels: ArrayLike, scores: ArrayLike) -> Float64Array:
        return np.square(np.subtract(labels, scores))

    def compute_objective(self, labels: ArrayLike, scores: ArrayLike) -> Float64Array:
        return self.compute_losses(labels, scores) / 2

    def compute_derivatives(
        self, labels: FloatArray | float, scores: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        return scores - labels, np.ones_like(scores)

    def compute_initial_score(self, label_sum: float, weight_sum: float) -> float:
        return label_sum / weight_sum

    def compute_bias_correction(
        self, scores: Float64Array, sample_weights: FloatArray | None, mean_label: float
    ) -> float:
        return mean_label - float(np.average(scores, weights=sample_weights))

    def estimate_squared_gradient(self, mean_label: float) -> float:
        return 1  # The variance of standardized labels.

    def compute_primary_metric(self, mean_loss: float) -> tuple[float, float]:
        rmse = float(np.sqrt(mean_loss))
        return rmse, 1 / (2 * rmse) if rmse else 0.0

    def compute_summary_metrics(
        self, weight_sum: float, loss_sum: float, label_sum: float, prediction_sum: float
    ) -> dict[str, float]:
        return {
            "mean_label": label_sum / weight_sum,
            "mean_prediction": prediction_sum / weight_sum,
        }


class RankingLoss(SquaredLoss):
    """Scores that only order the rows of a group, or the items of a context.

    No row has a loss of its own: `training.slates.objective` has that of a group. The inherited
    squared error only fits scores to other scores, as for the features of unseen values.
    """

    SQUARED_GRADIENT = 0.1  # About that of a slate of ten rows with one positive.

    name = "ranking"
    kernel_code = LOGISTIC_LOSS  # With an offset for each row, it has the gradient of a softmax.
    epoch_metrics: ClassVar[Mapping[str, str]] = {"ndcg@10": "NDCG@10"}
    is_ranking = True
    standardizes_labels = False
    supports_sampler = False
    label_requirement = f"a relevance from 0 to {MAX_VALUE:g}, such as 0 or 1"

    def find_invalid_labels(self, labels: Float64Array) -> BoolArray:
        return (labels < 0) | (labels > MAX_VALUE)

    def compute_initial_score(self, label_sum: float, weight_sum: float) -> float:
        return 0.0

    def compute_bias_correction(
        self, scores: Float64Array, sample_weights: FloatArray | None, mean_label: float
    ) -> float:
        return 0.0  # The level of the scores is unrelated to that of the labels.

    def estimate_squared_gradient(self, mean_label: float) -> float:
        return self.SQUARED_GRADIENT


@dataclass(frozen=True)
class TweedieLoss(Loss):
    """The deviance of a label whose mean is exp(score), and whose variance is mean^power.

    A power of 1 gives the Poisson deviance. The training objective is half of the deviance.
    Multiplying the label and the mean by c multiplies the deviance by c^(2 - power), so a row
    with an exposure equals the row of its rate with a sample weight of exposure^(2 - power).
    """

    power: float = 1.0

    name = "regression"
    kernel_code = TWEEDIE_LOSS
    link = LogLink()
    epoch_metrics: ClassVar[Mapping[str, str]] = {"deviance": "deviance"}
    supports_sampler = True
    label_requirement = f"a count or an amount from 0 to {MAX_VALUE:g}"

    MIN_MEAN_LABEL = 1e-6  # For rows without a positive label, whose best score is not finite.
    MIN_DISPERSION = 1e-5  # Of labels whose mean is 1. Keeps precisions finite for an exact fit.

    def find_invalid_labels(self, labels: Float64Array) -> BoolArray:
        return (labels < 0) | (labels > MAX_VALUE)

    def compute_losses(self, labels: ArrayLike, scores: ArrayLike) -> Float64Array:
        labels, scores = np.asarray(labels, np.float64), np.asarray(scores, np.float64)
        scores = np.clip(scores, -MAX_LOG_PREDICTION, MAX_LOG_PREDICTION)
        # With the ratio r = label / mean, the deviance is 2 * mean^b * (r * L(r) - r + 1) / b,
        # where b = 2 - power and L(r) = (r^(1 - power) - 1) / (1 - power), or log(r) for Poisson.
        ratios = labels * np.exp(-scores)
        logs = np.log(np.where(ratios > 0, ratios, 1))
        if self.power != 1:
            logs = np.expm1((1 - self.power) * logs) / (1 - self.power)
        exponent = 2 - self.power
        return 2 / exponent * np.exp(exponent * scores) * np.maximum(ratios * (logs - 1) + 1, 0)

    def compute_objective(self, labels: ArrayLike, scores: ArrayLike) -> Float64Array:
        return self.compute_losses(labels, scores) / 2

    def compute_derivatives(
        self, labels: FloatArray | float, scores: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        power = self.power
        mean_terms = ARRAY_OPS.exp((2 - power) * scores)
        label_terms = labels * ARRAY_OPS.exp((1 - power) * scores)
        return mean_terms - label_terms, (2 - power) * mean_terms + (power - 1) * label_terms

    def compute_initial_score(self, label_sum: float, weight_sum: float) -> float:
        return float(np.log(label_sum / weight_sum or self.MIN_MEAN_LABEL))

    def compute_bias_correction(
        self, scores: Float64Array, sample_weights: FloatArray | None, mean_label: float
    ) -> float:
        if not mean_label > 0:
            return 0.0
        scores = np.clip(np.asarray(scores, np.float64), -MAX_LOG_PREDICTION, MAX_LOG_PREDICTION)
        return float(np.log(mean_label / np.average(np.exp(scores), weights=sample_weights)))

    def estimate_dispersion(
        self, labels: FloatArray, scores: FloatArray, sample_weights: FloatArray
    ) -> float:
        """Return the ratio of a label's variance to mean^power, for a sample weight of 1.

        It is the variance of the gradient over its expected derivative. Unlike Pearson's
        statistic, that is not dominated by an event at a tiny mean or exposure.
        """
        gradients, _ = self.compute_derivatives(labels, scores)
        square_sum = np.square(sample_weights * gradients, dtype=np.float64).sum()
        informations = sample_weights * ARRAY_OPS.exp((2 - self.power) * scores)
        repeat_count = max(sample_weights.mean(), 1)  # Only weights that count rows exceed 1.
        dispersion = square_sum / informations.sum(dtype=np.float64) / repeat_count
        return max(float(dispersion), self.MIN_DISPERSION)

    def estimate_squared_gradient(self, mean_label: float) -> float:
        return 1  # For a label whose mean and variance are 1.

    def compute_primary_metric(self, mean_loss: float) -> tuple[float, float]:
        return mean_loss, 1.0

    def compute_summary_metrics(
        self, weight_sum: float, loss_sum: float, label_sum: float, prediction_sum: float
    ) -> dict[str, float]:
        means = SQUARED.compute_summary_metrics(weight_sum, loss_sum, label_sum, prediction_sum)
        return {"calibration": prediction_sum / label_sum, **means}


LOGISTIC = LogisticLoss()
RANKING = RankingLoss()
SQUARED = SquaredLoss()
_get_tweedie_loss = cache(TweedieLoss)  # Like the other losses, each power has one instance.
POISSON = _get_tweedie_loss(1.0)
# The losses of one row, whose gradients the kernels compute.
LOSSES: Mapping[str, Loss] = {loss.name: loss for loss in (LOGISTIC, SQUARED)}
TASKS: Mapping[str, Loss] = {**LOSSES, RANKING.name: RANKING}
# The display name of every metric that an epoch may report.
EPOCH_METRICS: Mapping[str, str] = {
    metric: display_name
    for loss in (*TASKS.values(), POISSON)
    for metric, display_name in loss.epoch_metrics.items()
}


def get_loss(task: object, power: float | None = None) -> Loss:
    """Return the loss of a task name, or raise `FieldwiseError`. `power` selects a count loss."""
    if not isinstance(task, str) or task not in TASKS:
        raise FieldwiseError(f"`task` is {task!r}. Use one of {', '.join(TASKS)}.")
    if power is None:
        return TASKS[task]
    if TASKS[task] is not SQUARED:
        raise FieldwiseError(
            f"A Poisson or Tweedie `loss` is for regression, but `task` is {task!r}. Remove one."
        )
    return _get_tweedie_loss(check_power(power))


def check_power(power: object) -> float:
    if isinstance(power, bool) or not (
        isinstance(power, Real) and MIN_POWER <= float(power) < MAX_POWER
    ):
        raise FieldwiseError(f"`power` is {power!r}. Give a number of at least 1 and below 2.")
    return float(power)


def resolve_power(loss_name: object, power: float) -> float | None:
    """Return `Loss.power` for the options `loss` and `power`, or raise `FieldwiseError`."""
    names = get_args(RegressionLossName)
    if loss_name not in names:
        raise FieldwiseError(f"`loss` is {loss_name!r}. Use one of {', '.join(names)}.")
    if loss_name == "tweedie":
        return check_power(power)
    return POISSON.power if loss_name == "poisson" else None


def get_loss_name(loss: Loss) -> str:
    """Return the value of the option `loss` that selects `loss`, or else the name of its task."""
    if loss.power is not None:
        return "poisson" if loss == POISSON else "tweedie"
    return "squared" if loss is SQUARED else loss.name
