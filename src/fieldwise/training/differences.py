"""Confidence intervals and verdicts for the difference between two models' metrics."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fieldwise.arrays import Int64Array
from fieldwise.errors import FieldwiseError
from fieldwise.training.group_metrics import GroupValues
from fieldwise.training.metrics import Record

DEFAULT_CONFIDENCE = 0.95
DEFAULT_MARGIN = 0.01  # Of the baseline's loss. Retraining with another seed changes it by less.
# Of the baseline's metric. Writing the same scores with six digits can change it by this much.
MIN_RELATIVE_DIFFERENCE = 1e-6
MIN_SAMPLE_SIZE = 2  # A sample variance is undefined for fewer.
MIN_RELIABLE_GROUPS = 20  # With fewer, the normal approximation gives too narrow an interval.


@dataclass(frozen=True, slots=True)
class Difference:
    """One metric of two models on the same data."""

    value: float
    other_value: float
    standard_error: float  # Of `value - other_value`.
    higher_is_better: bool
    supports_normal_approximation: bool


@dataclass(frozen=True, slots=True)
class DifferenceTest:
    confidence: float
    margin: float  # The tolerated deterioration, as a fraction of the other model's metric.

    def __post_init__(self) -> None:
        if not 0 <= self.margin < np.inf:
            raise FieldwiseError(
                f"`margin` is {self.margin!r}. Give a fraction of the baseline's loss or NDCG, "
                "such as 0.01."
            )
        if not 0 < self.confidence < 1:
            raise FieldwiseError(
                f"`confidence` is {self.confidence!r}. Give a number between 0 and 1, such as 0.95."
            )

    def summarize_differences(self, differences: dict[str, Difference]) -> dict[str, Record]:
        """Return the result of `contrast`. The first metric gets the non-inferiority test."""
        z_score = NormalDist().inv_cdf(0.5 + self.confidence / 2)
        results: dict[str, Record] = {}
        for name, metric in differences.items():
            half_width = z_score * metric.standard_error
            difference = metric.value - metric.other_value
            gain = difference if metric.higher_is_better else -difference
            is_clear = abs(gain) > max(half_width, MIN_RELATIVE_DIFFERENCE * metric.other_value)
            verdict = ("better" if gain > 0 else "worse") if is_clear else "unclear"
            results[name] = {
                "model": metric.value,
                "other": metric.other_value,
                "difference": difference,
                "low": difference - half_width,
                "high": difference + half_width,
                "verdict": verdict,
            }
            if len(results) == 1:
                margin = self.margin * metric.other_value
                is_reliable = metric.supports_normal_approximation
                results[name] |= {
                    "margin": margin,
                    "enough_rows": is_reliable,
                    "not_worse": is_reliable and half_width - gain <= margin,
                }
        return results


def compute_standard_error(square_sum: float, sample_size: float) -> float:
    """`square_sum` is over the influences of `sample_size` independent observations."""
    return float(np.sqrt(square_sum * sample_size / (sample_size - 1)))


def compute_group_differences(
    metrics: dict[str, GroupValues],
    other_metrics: dict[str, GroupValues],
    clusters: Int64Array | None = None,
) -> dict[str, Difference]:
    """Pair the ranking metrics of the same groups. Omit those with too few groups for a variance.

    Groups are independent, unless they have the same key in `clusters`.
    """
    differences = {}
    for name, metric in metrics.items():
        other_metric = other_metrics[name]
        groups = np.flatnonzero(metric.weights)
        keys = groups if clusters is None else clusters[groups]
        distinct_keys, cluster_indices = np.unique(keys, return_inverse=True)
        if len(distinct_keys) < MIN_SAMPLE_SIZE:
            continue
        values, other_values = metric.values[groups], other_metric.values[groups]
        residuals = values - other_values - (metric.mean - other_metric.mean)
        weight_fractions = metric.weights[groups] / metric.weights.sum()
        influences = np.bincount(cluster_indices, residuals * weight_fractions)
        square_sum = float(np.square(influences).sum())
        # Groups in which both models miss everything say nothing about the variance.
        n_informative = np.count_nonzero(np.bincount(cluster_indices, values + other_values))
        differences[name] = Difference(
            value=metric.mean,
            other_value=other_metric.mean,
            standard_error=compute_standard_error(square_sum, len(distinct_keys)),
            higher_is_better=True,
            supports_normal_approximation=bool(n_informative >= MIN_RELIABLE_GROUPS),
        )
    return differences
