"""Detect churn: transforms that keep getting new values as time passes.

The training rows are divided into an earlier and a later half. A value is *new* if only the later
half has it. A model of the earlier half would score the later rows of new and of rare values with
the fallback feature. So those rows represent the future rows of that feature.

If the rows are exchangeable, a value of c rows is new with probability p^c, where p is the fraction
of rows in the later half. A transform has churn if its new values have far more rows than that.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fieldwise.arrays import BoolArray, Float64Array, FloatArray, Int64Array
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.kernels.solvers.feature_counts import count_features
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.smoothing import (
    ExponentialSmoother,
    resample_series,
    select_interval_bounds,
)
from fieldwise.training.base.time_order import extract_bins, list_time_transforms, sort_time_bins

MIN_HALF_FRACTION = 0.1  # Of the rows. Coarse times may leave a half too small to compare with.
MIN_NEW_VALUES = 3  # Fewer are single events, which do not predict further ones.
MIN_EXCESS_FRACTION = 0.01  # Of the later half. Less churn does not affect the loss.
MIN_EXCESS_RATIO = 0.25  # To the rows of rare values. Less churn hardly changes their mean.
MIN_EXCESS_DEVIATIONS = 4  # In standard deviations, so that chance gives no column churn.

# Takes a window and the index of its first row, and marks its rows of the earlier half.
_RowSelector = Callable[[Examples, int], BoolArray]


@dataclass(frozen=True, slots=True, eq=False)
class NewValues:
    """The features of one transform that represent its future unseen values."""

    is_new: BoolArray  # For each of its untied features. True for the fallback feature.
    fallback_fraction: float  # Scales all rows of the fallback feature to those of the later half.
    mean_label: float  # Of those features in the later half, plus the trend of all labels.
    n_tied_features: int = 0  # The transform's last features: see `preparation.unseen_values`.


Churn = Mapping[ColumnTransform, NewValues]  # Not keyed by index, which a structure changes.


def detect_churn(
    problem: Problem, time_column: str | None, validation: ExampleStore | None
) -> Churn:
    """Order the rows by their likeliest event time, and then by their position in the data.

    `validation` has rows that the user gave. Their values, but not their labels, show whether
    future rows continue the training period or are spread over it.
    """
    encoder = problem.encoder
    counts = _FeatureCounts(problem, validation)
    churn: dict[ColumnTransform, NewValues] = {}
    if not any(transform.is_counted for transform in encoder.transforms):
        return churn
    for halves in _iter_halves(problem, time_column):
        if not MIN_HALF_FRACTION <= halves.later_fraction <= 1 - MIN_HALF_FRACTION:
            continue
        for index, transform in enumerate(encoder.transforms):
            if not transform.is_counted or transform in churn:
                continue
            features = slice(*encoder.feature_starts[index : index + 2])
            is_new = halves.earlier_counts[features] == 0
            is_new[0] = True
            if not _has_churn(counts, features, is_new, halves.later_fraction):
                continue
            if halves.time_bins is None and validation is None and _is_sort_key(problem, features):
                continue
            label_sum, weight_sum = halves.later_sums[:, features][:, is_new].sum(axis=1)
            score = problem.loss.compute_initial_score(label_sum, weight_sum) + halves.score_trend
            mean_label = float(problem.loss.link.apply_inverse(score))
            churn[transform] = NewValues(is_new, halves.later_fraction, mean_label)
    return churn


class _Halves:
    """One division of the training rows into an earlier and a later half."""

    def __init__(
        self, problem: Problem, select_earlier: _RowSelector, time_bins: Int64Array | None
    ) -> None:
        self._problem = problem
        self._select_earlier = select_earlier
        self.time_bins = time_bins  # The trained bins in time order. None for the row order.
        self.earlier_counts = np.zeros(problem.n_weights)  # The rows of each feature.
        n_earlier_rows = 0
        for window, is_earlier in self._iter_windows():
            if is_earlier.any():
                _add_row_values(window.rows, is_earlier.astype(np.float32), self.earlier_counts)
                n_earlier_rows += int(np.count_nonzero(is_earlier))
        self.later_fraction = 1 - n_earlier_rows / len(problem.examples)

    def _iter_windows(self) -> Iterator[tuple[Examples, BoolArray]]:
        first_row = 0
        for window in self._problem.examples.iter_windows():
            yield window, self._select_earlier(window, first_row)
            first_row += len(window)

    @cached_property
    def later_sums(self) -> Float64Array:
        """(2, n_weights): the later half's sums of weighted labels, and of sample weights."""
        sums = np.zeros((2, self._problem.n_weights))
        for window, is_earlier in self._iter_windows():
            weights = window.sample_weights_or_ones * ~is_earlier
            _add_row_values(window.rows, weights * window.labels, sums[0])
            _add_row_values(window.rows, weights, sums[1])
        return sums

    @cached_property
    def score_trend(self) -> float:
        """The change of the best constant score from the later half to future rows.

        The parameters of a model's time bins would not do: they also encode the age of each value.
        """
        if self.time_bins is None:
            return 0.0
        problem = self._problem
        label_sums = _sum_rows(
            problem.examples,
            lambda window: window.labels * window.sample_weights_or_ones,
            problem.n_weights,
        )
        weights = problem.feature_counts[self.time_bins].astype(np.float64)
        cumulative_weights = np.append(0, np.cumsum(weights))
        bin_bounds = cumulative_weights / cumulative_weights[-1]
        bounds = select_interval_bounds(bin_bounds)
        series = resample_series(
            (label_sums[self.time_bins] / weights)[:, None], bin_bounds, bounds
        )
        window = ExponentialSmoother(bounds, is_backward=False).select_weights(series)
        forecast = (window * series[:, 0]).sum()
        label_sum, weight_sum = self.later_sums[:, self.time_bins].sum(axis=1)
        compute_score = problem.loss.compute_initial_score
        return compute_score(forecast * weight_sum, weight_sum) - compute_score(
            label_sum, weight_sum
        )


def _iter_halves(problem: Problem, time_column: str | None) -> Iterator[_Halves]:
    encoder = problem.encoder
    for index in list_time_transforms(encoder, time_column, with_categories=True)[:1]:
        start, stop = encoder.feature_starts[index : index + 2].tolist()
        order = sort_time_bins(encoder, index)
        counts = problem.feature_counts[start:stop][order].astype(np.float64)
        is_earlier_bin = np.empty(len(order), bool)
        is_earlier_bin[order] = np.cumsum(counts) - counts / 2 < counts.sum() / 2
        select_earlier = partial(_select_by_time, start, is_earlier_bin)
        yield _Halves(problem, select_earlier, start + order[counts > 0])
        if encoder.transforms[index].column == time_column:
            return
    if not _has_sorted_labels(problem.examples):
        yield _Halves(problem, partial(_select_by_position, len(problem.examples) // 2), None)


def _select_by_time(
    first_feature: int, is_earlier_bin: BoolArray, window: Examples, _: int
) -> BoolArray:
    return is_earlier_bin[extract_bins(window.rows, first_feature, len(is_earlier_bin))]


def _select_by_position(n_earlier_rows: int, window: Examples, first_row: int) -> BoolArray:
    return np.arange(len(window)) < n_earlier_rows - first_row


class _FeatureCounts:
    """Sums over the rows of each feature. Those that take a pass are computed on first use."""

    def __init__(self, problem: Problem, validation: ExampleStore | None) -> None:
        self._problem = problem
        self._validation = validation
        self.weights = problem.feature_counts

    @cached_property
    def row_counts(self) -> FloatArray:
        problem = self._problem
        if problem.statistics.sample.sample_weights is None:
            return self.weights
        return _sum_rows(problem.examples, lambda window: np.ones(len(window)), problem.n_weights)

    @cached_property
    def validation_weights(self) -> Float64Array | None:
        if self._validation is None:
            return None
        return _sum_rows(
            self._validation, lambda window: window.sample_weights_or_ones, self._problem.n_weights
        )


def _sum_rows(
    examples: ExampleStore, get_row_values: Callable[[Examples], FloatArray], n_weights: int
) -> Float64Array:
    feature_sums = np.zeros(n_weights)
    for window in examples.iter_windows():
        _add_row_values(window.rows, get_row_values(window), feature_sums)
    return feature_sums


def _add_row_values(rows: Rows, row_values: FloatArray, feature_sums: Float64Array) -> None:
    is_pooled_field = np.zeros(rows.n_fields, bool)
    count_features(rows.arrays, np.require(row_values, np.float32), feature_sums, is_pooled_field)


def _has_churn(
    counts: _FeatureCounts, features: slice, is_new: BoolArray, later_fraction: float
) -> bool:
    """Compare the weight of the new values with that which exchangeable rows would give them."""
    weights = counts.weights[features].astype(np.float64)
    if np.count_nonzero(weights[1:][is_new[1:]]) < MIN_NEW_VALUES:
        return False
    probabilities = later_fraction ** counts.row_counts[features].astype(np.float64)
    probabilities[0] = 0
    expected = (weights * probabilities).sum()
    deviation = np.sqrt((weights**2 * probabilities * (1 - probabilities)).sum())
    excess = weights[is_new].sum() - weights[0] - expected
    if excess <= max(
        MIN_EXCESS_FRACTION * later_fraction * weights.sum(),
        MIN_EXCESS_RATIO * (expected + later_fraction * weights[0]),
        MIN_EXCESS_DEVIATIONS * deviation,
    ):
        return False
    if counts.validation_weights is None:
        return True
    # Later rows have new values at least as often as the later half. Rows that are spread over the
    # period have them as often as the training rows, plus the rare values that those missed.
    spread_weight = weights[is_new].sum() + expected
    threshold = (spread_weight + excess * (1 / later_fraction - 1) / 2) / weights.sum()
    validation_weights = counts.validation_weights[features]
    return bool(validation_weights[is_new].sum() > threshold * validation_weights.sum())


def _has_sorted_labels(examples: ExampleStore) -> bool:
    """Whether the rows are ordered by label, so that their position is not a time."""
    has_ascent = has_descent = False
    previous = np.empty(0, np.float32)
    for window in examples.iter_windows():
        steps = np.diff(window.labels, prepend=previous)
        has_ascent |= bool((steps > 0).any())
        has_descent |= bool((steps < 0).any())
        if has_ascent and has_descent:
            return False
        previous = window.labels[-1:]
    return True


def _is_sort_key(problem: Problem, features: slice) -> bool:
    """Whether the rows of each value are adjacent, which makes values new in any later half."""
    n_values = np.count_nonzero(problem.feature_counts[features][1:])
    n_changes = 0
    previous = np.empty(0, np.int64)
    for window in problem.examples.iter_windows():
        values = extract_bins(window.rows, features.start, features.stop - features.start)
        values = np.concatenate([previous, values[values > 0]])
        n_changes += int(np.count_nonzero(np.diff(values)))
        if n_changes >= n_values:
            return False
        previous = values[-1:]
    return True
