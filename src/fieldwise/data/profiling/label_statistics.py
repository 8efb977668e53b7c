"""Mergeable statistics of the labels and the sample weights."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from fieldwise.arrays import BoolArray, Float64Array, Int32Array
from fieldwise.data.base.batch import Batch
from fieldwise.data.encoding.target import Target, normalize_label
from fieldwise.errors import quote_value

N_CLASSES = 2  # Only binary classification is supported.
SHIFT_PRECISION_BITS = 10  # `shift` is rounded to within 2^-10 of `scale`.
# The logarithm of a count loss's unit is rounded to this, far below the precision of a float32.
LOG_UNIT_RESOLUTION = 2.0**-40
KNOWN_LABEL_RANGE = 5  # In standard deviations: labels that an existing model takes as ordinary.

MAX_OUTLIERS = 16  # On each side. More labels than this are a part of the distribution.
MIN_ROWS_PER_OUTLIER = 20  # Fewer rows do not show the range of the labels.
# The gap to one outlier, in ranges of the other labels. A Pareto tail of index 1.5 has such a gap
# in 1% of samples. Labels that confirm each other need that times the square of their number.
MIN_RELATIVE_GAP = 20


class ClassIndexer:
    """Numbers the classes in order of first appearance, before the positive one is known."""

    def __init__(self) -> None:
        self._spellings: dict[Any, Any] = {}  # Maps a normalized label to its first spelling.

    @property
    def classes(self) -> list[Any]:
        return list(self._spellings.values())

    def add(self, labels: list[Any], codes: Int32Array, batch: Batch, column: str) -> Float64Array:
        """Return each row's class index, given the result of `Target.read_distinct_labels`.

        Raise `DataError` at the first row of a third class.
        """
        for code, label in enumerate(labels):
            self._spellings.setdefault(normalize_label(label), label)
            if len(self._spellings) > N_CLASSES:
                first_class, second_class, _ = map(quote_value, self.classes)
                cause = (
                    f"has a third class, {{}}, after {first_class} and {second_class}. Only binary "
                    "classification is supported. For continuous labels, use `threshold` or "
                    "`task='regression'`"
                )
                batch.check_rows(codes == code, column, cause)
        class_indices = [list(self._spellings).index(normalize_label(label)) for label in labels]
        return np.array(class_indices, np.float64)[codes]

    def can_merge(self, other: "ClassIndexer") -> bool:
        return len(self._spellings | other._spellings) <= N_CLASSES

    def merge(self, other: "ClassIndexer") -> bool:
        """Add the classes of `other`. Return whether its class indices are the reverse of these."""
        for normalized_label, label in other._spellings.items():
            self._spellings.setdefault(normalized_label, label)
        if not other._spellings:
            return False
        return next(iter(other._spellings)) != next(iter(self._spellings))


class LabelStatistics:
    """The weighted mean and variance of the labels, accumulated batch by batch."""

    def __init__(self) -> None:
        self.weight_sum = 0.0
        self.has_integer_weights = True
        self.mean = 0.0
        self.squared_deviation_sum = 0.0  # Weighted, from `mean`.

    def add(self, labels: Float64Array, sample_weights: Float64Array) -> None:
        if not len(labels):
            return
        self._update_moments(labels, sample_weights)
        self.has_integer_weights &= bool((sample_weights == np.floor(sample_weights)).all())

    def merge(self, other: "LabelStatistics", *, flip_labels: bool) -> None:
        """Add the rows of `other`. With `flip_labels`, each of its labels y counts as 1 - y."""
        if not other.weight_sum:
            return
        other_mean = 1 - other.mean if flip_labels else other.mean
        self._update_moments(np.array([other_mean]), np.array([other.weight_sum]))
        self.squared_deviation_sum += other.squared_deviation_sum
        self.has_integer_weights &= other.has_integer_weights

    def _update_moments(self, labels: Float64Array, sample_weights: Float64Array) -> None:
        batch_weight = float(sample_weights.sum())
        batch_mean = float(np.average(labels, weights=sample_weights))
        batch_fraction = batch_weight / (self.weight_sum + batch_weight)
        mean_difference = batch_mean - self.mean
        within_batch = float((sample_weights * (labels - batch_mean) ** 2).sum())
        between_batches = mean_difference**2 * self.weight_sum * batch_fraction
        self.squared_deviation_sum += within_batch + between_batches
        self.mean += mean_difference * batch_fraction
        self.weight_sum += batch_weight

    def compute_shift_and_scale(self) -> tuple[float, float]:
        """Return the mean, and the standard deviation or 1 if that is 0.

        Both are rounded, so that the model does not depend on the order of summation.
        """
        scale = float(np.float32(np.sqrt(self.squared_deviation_sum / self.weight_sum))) or 1.0
        resolution = 2.0 ** np.floor(np.log2(scale) - SHIFT_PRECISION_BITS)
        shift = float(np.round(self.mean / resolution) * resolution)
        return shift, scale


class WeightedLabels(NamedTuple):
    labels: Float64Array
    sample_weights: Float64Array
    exposures: Float64Array

    @classmethod
    def from_columns(cls, labels: Float64Array, *optional: Float64Array | None) -> Self:
        """An optional column that is None has only ones."""
        return cls(labels, *(np.ones(len(labels)) if x is None else x for x in optional))

    def select_rows(self, mask: BoolArray) -> "WeightedLabels":
        return WeightedLabels(*(column[mask] for column in self))


class ExtremeLabels:
    """Withholds the lowest and the highest labels, until it is known whether they are outliers.

    One outlier would determine the mean and the scale of all labels, so its row is left out.
    """

    def __init__(self) -> None:
        self.withheld = WeightedLabels(*np.empty((3, 0)))

    def withhold_extremes(self, new_rows: WeightedLabels) -> WeightedLabels:
        """Return those of the given and the withheld labels that are no longer extreme."""
        rows = np.hstack([np.stack(self.withheld), np.stack(new_rows)])
        n_rows, n_extremes = rows.shape[1], MAX_OUTLIERS + 1
        is_extreme = np.ones(n_rows, bool)
        if n_rows > 2 * n_extremes:
            order = np.argpartition(rows[0], [n_extremes, n_rows - n_extremes - 1])
            is_extreme[order[n_extremes:-n_extremes]] = False
        self.withheld = WeightedLabels(*rows[:, is_extreme])
        return WeightedLabels(*rows[:, ~is_extreme])

    def find_label_range(
        self, n_rows: int, known_range: tuple[float, float] | None
    ) -> tuple[float, float] | None:
        """Return a range that excludes only the outliers of `n_rows` labels, or None if none is.

        `known_range` is that of an existing model, with which any number of rows suffices.
        """
        labels = np.sort(self.withheld.labels)
        n_candidates = (n_rows - 1) // 2 if known_range else n_rows // MIN_ROWS_PER_OUTLIER
        n_candidates = min(n_candidates, MAX_OUTLIERS)
        inliers = [labels[n_candidates], labels[-1 - n_candidates], *(known_range or ())]
        low, high = min(inliers), max(inliers)
        candidates = labels[(labels < low) | (labels > high)]
        nearest_first = candidates[np.argsort(np.abs(candidates - (low + high) / 2))]
        for index, label in enumerate(nearest_first if high > low else ()):
            min_gap = MIN_RELATIVE_GAP * (high - low)
            if max(low - label, label - high) > min_gap * (len(candidates) - index) ** 2:
                low, high = float(low - min_gap), float(high + min_gap)
                return None if self._is_explained_by_exposure(high) else (low, high)
            low, high = min(low, label), max(high, label)
        return None

    def _is_explained_by_exposure(self, max_label: float) -> bool:
        """Whether a label exceeds `max_label` by less than its exposure exceeds the usual one."""
        labels, _, exposures = self.withheld
        is_above = labels > max_label
        next_rows = np.argsort(np.where(is_above, -np.inf, labels))[-MAX_OUTLIERS:]
        exposure_ratios = exposures[is_above] / np.median(exposures[next_rows])
        return bool((labels[is_above] <= max_label * exposure_ratios).any())


class LabelProfile:
    """The statistics of the labels of `target`. A regression's outliers do not enter them."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.has_outlier_test = target.loss.standardizes_labels or target.power is not None
        self.statistics = LabelStatistics()
        self._rate_statistics = LabelStatistics()  # For a count loss.
        self._extremes = ExtremeLabels()

    def add(self, rows: WeightedLabels) -> None:
        self._add_inliers(self._extremes.withhold_extremes(rows) if self.has_outlier_test else rows)

    def _add_inliers(self, rows: WeightedLabels) -> None:
        self.statistics.add(rows.labels, rows.sample_weights)
        if self._target.power is not None:
            self._rate_statistics.add(*self._target.convert_to_rates(*rows))

    def merge(self, other: "LabelProfile", *, flip_labels: bool) -> None:
        self.statistics.merge(other.statistics, flip_labels=flip_labels)
        self._rate_statistics.merge(other._rate_statistics, flip_labels=False)
        self.add(other._extremes.withheld)

    def compute_sample_labels(self, rows: WeightedLabels) -> Float64Array:
        """Return the labels to infer roles from. A square root evens out the variance of rates."""
        if self._target.power is None:
            return rows.labels
        return np.sqrt(self._target.convert_to_rates(*rows)[0])

    def find_outliers(self, n_rows: int, *, is_update: bool) -> "LabelOutliers | None":
        """Add the withheld labels to the statistics, except outliers. Call it once, at the end."""
        target = self._target
        radius = KNOWN_LABEL_RANGE * target.scale
        known_range = target.shift - radius, target.shift + radius
        has_known_range = is_update and target.loss.standardizes_labels
        label_range = self._extremes.find_label_range(
            n_rows, known_range if has_known_range else None
        )
        rows = self._extremes.withheld
        low, high = label_range or (-np.inf, np.inf)
        is_inlier = (low <= rows.labels) & (rows.labels <= high)
        self._add_inliers(rows.select_rows(is_inlier))
        if label_range is None:
            return None
        return LabelOutliers(rows.select_rows(~is_inlier), rows.labels[is_inlier], low, high)

    def describe_sample_range(self, outliers: "LabelOutliers") -> tuple[float, float, float]:
        """Return the bounds and the typical value of the sample labels that are not outliers."""
        if self._target.power is None:
            return outliers.min_label, outliers.max_label, self.statistics.mean
        max_sample_label = np.nextafter(self.compute_sample_labels(outliers.rows).min(), 0)
        return 0, float(max_sample_label), math.sqrt(self._rate_statistics.mean)

    def set_units(self, target: Target) -> Target:
        """Return `target` with the shift and the scales that convert labels for the solvers.

        For a count loss, the rates and the weights of the exposures then have means of 1.
        """
        if target.loss.standardizes_labels:
            shift, scale = self.statistics.compute_shift_and_scale()
            return replace(target, shift=shift, scale=scale)
        if target.power is None:
            return target
        rates = self._rate_statistics
        log_mean_weight = math.log(rates.weight_sum / self.statistics.weight_sum)
        shift, log_scale = (
            round(logarithm / LOG_UNIT_RESOLUTION) * LOG_UNIT_RESOLUTION
            for logarithm in (math.log(rates.mean or 1), log_mean_weight / (2 - target.power))
        )
        return replace(target, shift=shift, exposure_scale=math.exp(log_scale))


class LabelOutliers(NamedTuple):
    rows: WeightedLabels
    extreme_inliers: Float64Array  # Labels, which include the lowest and the highest ordinary one.
    min_label: float
    max_label: float
