"""Distinguish quantities from ids, and compute the bin edges of quantities.

A column is given as a histogram: its sorted, distinct, finite `values`, and their `counts`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fieldwise.arrays import Float64Array
from fieldwise.data.profiling.column_samples import ColumnSample

# Bins.
MIN_BINS = 8  # Gives a small data set some resolution.
MAX_BINS = 128  # Bounds the number of quantile bins of a column.
MIN_BIN_COUNT = 10  # Rows that a frequent integer, or a bin of the other values, should have.
MAX_INTEGER_BINS = 2000  # Bounds the number of integers that are frequent enough for their own bin.

# The distribution of the values.
MAX_CATEGORICAL_VALUES = 12  # So few integers can each have a feature, whatever they mean.
MAX_RARE_COUNT = 2  # A value may occur this often by chance. Above it, the value recurs.
MAX_UNIFORM_DISTANCE = 0.15  # Values whose distribution function is closer to a line are uniform.
MIN_RECURRING_FRACTION = (
    0.15  # Of the rows: too many for sparse, uniform values to recur by chance.
)
MIN_TAIL_RATIO = 10  # A range this much longer above the median than below it is a heavy tail.

# The dependence of the labels on the values.
MIN_SAMPLE_ROWS = 50  # With fewer rows, only the distribution decides.
MIN_TREND_Z_SCORE = 4.0  # At this significance, the labels override the distribution.
MIN_ID_EFFECT_Z_SCORE = 5.0  # Likewise, for labels that differ between the values of one bin.
MIN_ID_TEST_VALUES = 256  # The test for id effects needs several values in each bin,
MIN_ID_TEST_RECURRING_FRACTION = 0.75  # and most rows must have a value that recurs.
MAX_TREND_BINS = 15  # Coarse bins give the test for a trend more power.
VALUES_PER_TREND_BIN = 4  # The variance within a bin needs several values.
MAX_EFFECTIVE_ROWS = 50  # Bounds the weight of one value in the test for a trend.
MIN_VARIANCE = 1e-12  # Prevents a division by zero.
MIN_LOG_ARGUMENT = 1e-9  # Prevents a logarithm of zero.
BARTLETT_CORRECTION = 2.5  # -(n - 2.5) * log(1 - r^2) is about chi-squared for n pairs.


class Histogram(NamedTuple):
    values: Float64Array
    counts: Float64Array


class _LabelEvidence(NamedTuple):
    """z-scores from a nested analysis of variance of the labels: rows in values in bins."""

    trend: float  # The labels differ between bins.
    id_effect: float  # The labels differ between the values of one bin.


def build_histogram(numbers: Float64Array, counts: Float64Array) -> Histogram:
    """Sum the `counts` of equal `numbers`, and drop those that are not finite."""
    is_finite = np.isfinite(numbers)
    values, codes = np.unique(numbers[is_finite], return_inverse=True)
    return Histogram(values, np.bincount(codes, counts[is_finite]).astype(np.float64))


def are_integers(values: Float64Array) -> bool:
    return bool((values == np.floor(values)).all())


def compute_bin_edges(values: Float64Array, counts: Float64Array) -> tuple[float, ...]:
    """Return edges at quantiles, with a separate bin for each frequent value."""
    if len(values) < 2:
        return ()
    total_count = counts.sum()
    n_bins = int(np.clip(np.sqrt(total_count) / 2, MIN_BINS, MAX_BINS))
    if are_integers(values):
        is_frequent = counts >= max(MIN_BIN_COUNT, total_count / MAX_INTEGER_BINS)
    else:
        is_frequent = counts >= max(MAX_RARE_COUNT, total_count / n_bins)
    # However few rows the other values have, they get about `MIN_BINS` bins if these can be filled.
    other_counts = np.where(is_frequent, 0, counts)
    max_rows_per_bin = max(other_counts.sum() / MIN_BINS, MIN_BIN_COUNT)
    rows_per_bin = max(min(total_count / n_bins, max_rows_per_bin), 1)
    quantile_bins = np.floor((np.cumsum(other_counts) - other_counts / 2) / rows_per_bin)
    is_edge = is_frequent[1:] | is_frequent[:-1] | (np.diff(quantile_bins) > 0)
    midpoints = values[:-1] / 2 + values[1:] / 2  # Halved first, as the sum could overflow.
    return tuple(np.unique(midpoints[is_edge]).tolist())


def _has_quantity_distribution(values: Float64Array, counts: Float64Array) -> bool:
    """Ids fill a range, or are uniform over one. Quantities are concentrated, with sparse tails."""
    total_count = counts.sum()
    value_range = values[-1] - values[0]
    is_sparse = len(values) < value_range / 2
    is_very_sparse = len(values) < value_range / 4
    is_rare = counts <= MAX_RARE_COUNT

    distances = np.abs((values - values[0]) / value_range - np.linspace(0, 1, len(values)))
    is_uniform = distances.max() < MAX_UNIFORM_DISTANCE
    has_recurring_values = counts[~is_rare].sum() > MIN_RECURRING_FRACTION * total_count
    if is_very_sparse and is_uniform and has_recurring_values:
        return False
    if is_very_sparse and counts[is_rare].sum() > total_count / 2:
        return True

    quartile_indices = np.searchsorted(np.cumsum(counts), total_count * np.array([0.25, 0.5, 0.75]))
    lower_quartile, median, upper_quartile = values[quartile_indices]
    is_concentrated = upper_quartile - lower_quartile < value_range / 4
    if is_sparse and is_concentrated and np.median(counts) <= MAX_RARE_COUNT:
        return True
    has_heavy_tail = values[-1] - median > MIN_TAIL_RATIO * (median - values[0] + 1)
    return bool(is_sparse and has_heavy_tail)


def _compute_z_score(f_ratio: float, numerator_dof: int, denominator_dof: int) -> float:
    """Convert a ratio of mean squares, given their degrees of freedom, to a z-score."""
    standard_error = np.sqrt(2 / numerator_dof + 2 / denominator_dof)
    return float(np.log(max(f_ratio, MIN_LOG_ARGUMENT)) / standard_error)


def _compute_sums_of_squares(
    bins: NDArray[np.intp], label_means: Float64Array, weights: NDArray[Any]
) -> tuple[float, float]:
    """Return the weighted sums of squares of `label_means` between bins, and within bins."""
    bin_means = (np.bincount(bins, weights * label_means) / np.bincount(bins, weights))[bins]
    bin_effects = bin_means - np.average(label_means, weights=weights)
    return float(weights @ bin_effects**2), float(weights @ (label_means - bin_means) ** 2)


def _compute_label_evidence(sample: ColumnSample, edges: Float64Array) -> _LabelEvidence:
    numbers, labels = sample
    values, codes, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    label_means = np.bincount(codes, labels) / counts
    _, bins = np.unique(np.searchsorted(edges, values), return_inverse=True)
    between_dof = bins[-1]
    within_dof = len(values) - bins[-1] - 1
    residual_dof = len(labels) - len(values)
    between_sum, within_sum = _compute_sums_of_squares(bins, label_means, counts)
    if between_dof < 1 or within_dof < 1 or within_sum <= MIN_VARIANCE * between_sum:
        return _LabelEvidence(trend=0.0, id_effect=0.0)

    residual_sum = ((labels - label_means[codes]) ** 2).sum()
    residual_variance = max(residual_sum / max(residual_dof, 1), MIN_VARIANCE)
    id_effect = 0.0
    if residual_dof:
        f_ratio = within_sum / within_dof / residual_variance
        id_effect = _compute_z_score(f_ratio, within_dof, residual_dof)

    # One frequent id can shift the mean of its bin, which is not a trend. So weight the values as
    # a random-effects model does, with the variance of the effects estimated from the data.
    excess_sum = between_sum + within_sum - (len(values) - 1) * residual_variance
    effect_variance = max(
        excess_sum / (len(labels) - counts @ counts / len(labels)),
        residual_variance / MAX_EFFECTIVE_ROWS,
    )
    weights = 1 / (effect_variance + residual_variance / counts)
    between_sum, within_sum = _compute_sums_of_squares(bins, label_means, weights)
    f_ratio = between_sum / between_dof / (within_sum / within_dof)
    general_trend = _compute_z_score(f_ratio, between_dof, within_dof)

    # Most trends are monotonic, and a test of the correlation detects those with fewer rows.
    (bin_variance, covariance), (_, label_variance) = np.cov(bins, label_means, aweights=weights)
    unexplained = max(1 - covariance**2 / (bin_variance * label_variance), MIN_LOG_ARGUMENT)
    monotonic_trend = float(np.sqrt(-(len(values) - BARTLETT_CORRECTION) * np.log(unexplained)))
    return _LabelEvidence(trend=max(general_trend, monotonic_trend), id_effect=id_effect)


def _has_id_effects(histogram: Histogram, sample: ColumnSample) -> bool:
    """Whether the labels depend on individual values, so that binning would lose information."""
    values, counts = histogram
    recurring_count = counts[counts > MAX_RARE_COUNT].sum()
    if len(values) <= MIN_ID_TEST_VALUES:
        return False
    if recurring_count <= MIN_ID_TEST_RECURRING_FRACTION * counts.sum():
        return False
    edges = np.array(compute_bin_edges(values, counts))
    return _compute_label_evidence(sample, edges).id_effect > MIN_ID_EFFECT_Z_SCORE


def _has_label_trend(n_values: int, sample: ColumnSample) -> bool:
    n_bins = min(MAX_TREND_BINS, n_values // VALUES_PER_TREND_BIN + 1)
    edges = np.quantile(sample.numbers, np.linspace(0, 1, n_bins + 1)[1:-1])
    return _compute_label_evidence(sample, edges).trend > MIN_TREND_Z_SCORE


def is_quantity(histogram: Histogram, sample: ColumnSample) -> bool:
    """Whether to bin a numeric column, instead of giving each of its values a feature."""
    values, counts = histogram
    if len(values) <= 2:
        return False
    if not are_integers(values):
        return True
    values_recur = counts.sum() >= (MAX_RARE_COUNT + 1) * len(values)
    if len(values) <= MAX_CATEGORICAL_VALUES and values_recur:
        return False
    is_finite = np.isfinite(sample.numbers)
    sample = ColumnSample(sample.numbers[is_finite], sample.labels[is_finite])
    if len(sample.numbers) < MIN_SAMPLE_ROWS:
        return _has_quantity_distribution(values, counts)
    if _has_id_effects(histogram, sample):
        return False
    return _has_quantity_distribution(values, counts) or _has_label_trend(len(values), sample)
