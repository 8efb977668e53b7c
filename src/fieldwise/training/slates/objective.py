"""The objective of slates: the cross-entropy of a softmax over the rows of each group.

A row has a score s, a sample weight w, and a relevance t: its NDCG gain, scaled to range from 0 to
1 in its group. With sums over the group, its probability p and its target probability q are

    p = w * exp(s) / sum of w * exp(s)        q = w * t / total        total = sum of w * t

and the group's loss is `total * sum of q * log(q / p)`. So a weight of 2 equals a repeated row, and
a group whose labels are all equal has no loss.

While the other scores are fixed, p is sigmoid(s + offset), and the gradient by s is
`total * (p - q)`. That is a weighted logistic loss, which the row-wise SGD kernel can minimize.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, FloatArray
from fieldwise.data.encoding.rows import Examples
from fieldwise.training.group_metrics import compute_gains

MIN_COMPLEMENT = 1e-9  # Of a probability, so that a row without competitors has a finite offset.


class LogisticRows(NamedTuple):
    """Rows whose logistic loss has the gradient and the diagonal Hessian of the softmax."""

    examples: Examples  # The labels are q, and the sample weights are the totals.
    score_offsets: Float32Array


class GroupSoftmax:
    """The softmax of `examples`, in which the rows of each group are adjacent."""

    def __init__(self, examples: Examples, raw_scores: FloatArray) -> None:
        self._examples = examples
        # Scores that have diverged become NaN, which the optimizer reports, without warnings here.
        self._raw_scores = raw_scores = np.where(np.isfinite(raw_scores), raw_scores, np.nan)
        bounds = examples.find_group_bounds()
        starts, sizes = bounds[:-1], np.diff(bounds)

        def reduce_groups(operation: np.ufunc, values: FloatArray) -> FloatArray:
            return np.repeat(operation.reduceat(values, starts), sizes)

        tiny = np.finfo(np.float64).tiny
        weights = examples.sample_weights_or_ones.astype(np.float64)
        gains = compute_gains(examples.labels)
        gains -= reduce_groups(np.minimum, gains)
        self._masses = weights * gains / np.maximum(reduce_groups(np.maximum, gains), tiny)
        self._totals = reduce_groups(np.add, self._masses)
        self._targets = self._masses / np.maximum(self._totals, tiny)
        logits = raw_scores + np.log(np.maximum(weights, tiny))
        logits -= reduce_groups(np.maximum, logits)
        self._log_probabilities = logits - np.log(reduce_groups(np.add, np.exp(logits)))

    def sum_losses(self) -> float:
        rows = np.flatnonzero(self._targets)
        log_ratios = np.log(self._targets[rows]) - self._log_probabilities[rows]
        return float((self._masses[rows] * log_ratios).sum())

    def to_logistic_rows(self) -> LogisticRows:
        complements = np.maximum(-np.expm1(self._log_probabilities), MIN_COMPLEMENT)
        offsets = self._log_probabilities - np.log(complements) - self._raw_scores
        examples = Examples(
            self._examples.rows, self._targets.astype(np.float32), self._totals.astype(np.float32)
        )
        return LogisticRows(examples, offsets.astype(np.float32))
