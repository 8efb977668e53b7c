"""Loss gradients for the SGD kernel. `fieldwise.losses` defines the losses."""

from fieldwise.kernels.base.jit import inline
from fieldwise.kernels.base.simd import Vector, clamp, splat4

# Values of `Loss.kernel_code`.
SQUARED_LOSS = 0
LOGISTIC_LOSS = 1
TWEEDIE_LOSS = 2  # Its parameter is the power, which is 1 for the Poisson loss.

_MAX_LOGIT = 20.0  # Beyond this magnitude, the sigmoid is within 3e-9 of 0 or 1.
# Of a Tweedie score. Labels have a mean of 1, so this spans 13 orders of magnitude around it.
MAX_LOG_MEAN = 15.0
MAX_TWEEDIE_GRADIENT = 1e12  # Keeps a sum of squared gradients finite in float32.
_SQUARINGS = 5  # Reduces the argument of exp to at most 20 / 2^5, where the series converges fast.
_TAYLOR_DEGREE = 7  # Enough for five significant digits.
_ARGUMENT_SCALE = 1 / 2**_SQUARINGS


@inline
def _compute_exponential(values: Vector, multiplier: float) -> Vector:
    """Return exp(multiplier * values), as a Taylor series squared repeatedly."""
    one = splat4(1.0)
    x = values * splat4(multiplier * _ARGUMENT_SCALE)
    exponential = one
    for degree in range(_TAYLOR_DEGREE, 0, -1):
        exponential = one + exponential * x * splat4(1 / degree)
    for _ in range(_SQUARINGS):
        exponential = exponential * exponential
    return exponential


@inline
def _compute_sigmoid(scores: Vector) -> Vector:
    one = splat4(1.0)
    logits = clamp(scores, splat4(-_MAX_LOGIT), splat4(_MAX_LOGIT))
    return one / (one + _compute_exponential(logits, -1.0))


@inline
def _compute_tweedie_gradients(power: float, scores: Vector, labels: Vector) -> Vector:
    """Return mean^(1 - power) * (mean - label), where the mean is exp(score)."""
    log_means = clamp(scores, splat4(-MAX_LOG_MEAN), splat4(MAX_LOG_MEAN))
    residuals = _compute_exponential(log_means, 1.0) - labels
    gradients = _compute_exponential(log_means, 1.0 - power) * residuals
    return clamp(gradients, splat4(-MAX_TWEEDIE_GRADIENT), splat4(MAX_TWEEDIE_GRADIENT))


@inline
def compute_loss_gradients(
    loss_code: int, loss_parameter: float, scores: Vector, labels: Vector
) -> Vector:
    """Return d(loss)/d(score) for a vector of four rows."""
    if loss_code == TWEEDIE_LOSS:
        return _compute_tweedie_gradients(loss_parameter, scores, labels)
    return (_compute_sigmoid(scores) if loss_code == LOGISTIC_LOSS else scores) - labels
