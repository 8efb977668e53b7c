"""Compare a model with a constant on rows that it did not learn from, and shrink it if it loses."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.target import Target
from fieldwise.model.parameters import Parameters
from fieldwise.training.metrics import Record, compute_epoch_metrics

MIN_HELD_OUT_ROWS = 50  # On fewer, a good model often loses by chance.
# The least is positive, which preserves the ranking and lets an update move the factors.
SCALES = 0.75, 0.5, 0.3, 0.1, 0.03, 1e-2, 1e-4, 1e-8


class Fallback(NamedTuple):
    """The model whose raw score is `constant + scale * (raw score - constant)`."""

    constant: float
    scale: float
    metrics: Record  # On the held-out rows.
    reason: str

    def shrink_parameters(self, parameters: Parameters) -> None:
        parameters.bias = self.constant + self.scale * (parameters.bias - self.constant)
        parameters.linear = parameters.linear * np.float32(self.scale)
        parameters.table *= np.float32(math.sqrt(self.scale))


def choose_fallback(
    target: Target,
    constant: float,
    metrics: Record,
    iter_examples: Callable[[], Iterable[Examples]],
    compute_scores: Callable[[], list[Float64Array]],
) -> Fallback | None:
    """Return None unless the model's `metrics` on held-out examples lose to the raw `constant`.

    `compute_scores` returns the model's raw scores for each element of `iter_examples()`.
    """
    name = target.loss.primary_metric
    constant_scores = ((window, np.full(len(window), constant)) for window in iter_examples())
    constant_loss = compute_epoch_metrics(target, constant_scores)[name]
    loss = math.inf if metrics[name] is None else metrics[name]
    if constant_loss is None or loss <= constant_loss:
        return None

    window_scores = compute_scores()

    def compute_scaled_metrics(scale: float) -> Record:
        scores = (constant + scale * (raw_scores - constant) for raw_scores in window_scores)
        return compute_epoch_metrics(target, zip(iter_examples(), scores, strict=True))

    candidates = [(scale, compute_scaled_metrics(scale)) for scale in SCALES]
    scale, scaled_metrics = min(candidates, key=lambda candidate: candidate[1][name] or math.inf)
    result = f"shrunk to {scale:.0%} of its effects" if scale > 1e-2 else "almost a constant"
    reason = (
        f"On held-out rows, the model has {name} {loss:.5g}, and a constant has "
        f"{constant_loss:.5g}. The saved model is {result}. Check that the columns predict the "
        "label, or give more rows."
    )
    return Fallback(constant, scale, scaled_metrics, reason)
