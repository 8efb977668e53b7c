"""Links, whose inverses map scores to predictions in NumPy, PyTorch or ONNX."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fieldwise.arrays import Float64Array

MIN_LOGIT = -700  # exp(-logit) overflows a float64 below about -709.
MAX_LOG_PREDICTION = 300  # Even the square of such a prediction is finite as a float64.


class ElementwiseOps(Protocol):
    """The functions that an inverse link may call. The `torch` module satisfies this protocol."""

    def exp(self, values: Any, /) -> Any: ...

    def sigmoid(self, values: Any, /) -> Any: ...


@dataclass(frozen=True, slots=True)
class _HostOps:
    """`ElementwiseOps` for NumPy arrays or Python floats."""

    unbounded_exp: Callable[[Any], Any]
    minimum: Callable[[Any, Any], Any]
    maximum: Callable[[Any, Any], Any]

    def exp(self, values: Any) -> Any:
        return self.unbounded_exp(self.minimum(values, MAX_LOG_PREDICTION))

    def sigmoid(self, values: Any) -> Any:
        return 1 / (1 + self.unbounded_exp(-self.maximum(values, MIN_LOGIT)))


ARRAY_OPS = _HostOps(np.exp, np.minimum, np.maximum)
SCALAR_OPS = _HostOps(math.exp, min, max)  # For one row: a NumPy call costs a microsecond.


class Link(Protocol):
    """Maps scores to predictions, in NumPy, PyTorch or ONNX according to `ops`."""

    score_units: str  # For display.

    def apply(self, predictions: Float64Array) -> Float64Array:
        """Return the scores: infinite at a bound of the predictions' range, and NaN outside it."""

    def apply_inverse(self, scores: Any, ops: ElementwiseOps = ARRAY_OPS) -> Any: ...


class IdentityLink:
    score_units = "the label\N{RIGHT SINGLE QUOTATION MARK}s units"

    def apply(self, predictions: Float64Array) -> Float64Array:
        return predictions

    def apply_inverse(self, scores: Any, ops: ElementwiseOps = ARRAY_OPS) -> Any:
        return scores


class LogitLink:
    score_units = "logits"

    def apply(self, predictions: Float64Array) -> Float64Array:
        return np.log(predictions) - np.log1p(-predictions)

    def apply_inverse(self, scores: Any, ops: ElementwiseOps = ARRAY_OPS) -> Any:
        return ops.sigmoid(scores)


class LogLink:
    score_units = "natural logarithms"

    def apply(self, predictions: Float64Array) -> Float64Array:
        return np.log(predictions)

    def apply_inverse(self, scores: Any, ops: ElementwiseOps = ARRAY_OPS) -> Any:
        return ops.exp(scores)
