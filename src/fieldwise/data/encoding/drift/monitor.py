"""Count each column's missing, unseen and out-of-range values, and compare them with training.

Encoded rows give most of these counts. They cannot show whether a number in an outer bin is out of
range, or whether a category without a feature for missing values is missing or unseen. For those
columns, the raw cells are encoded again by a *probe*: an encoder whose only bin edges are the
limits of the range, and whose only known category is the missing value.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fieldwise.arrays import BoolArray, Float64Array, Int64Array
from fieldwise.data.base.batch import Batch
from fieldwise.data.encoding.drift.ranges import compute_expected_range, describe_range
from fieldwise.data.encoding.encoder import Encoder, RawRows
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.encoding.vocabulary import ValueCounts, build_vocabulary
from fieldwise.errors import DataError, quote_value
from fieldwise.kernels.parsing.cells import MISSING_KEY

# Sampling.
MIN_WARNING_ROWS = 20  # A fraction of fewer values is too noisy.
MAX_INSPECTED_ROWS = 300  # Bounds the cost for each batch.
GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples cover a range evenly, and have no period.
MAX_CACHED_PROBES = 32  # Bounds memory. Each set of columns has its own probe.

# Warnings.
MAX_DRIFT_FRACTION = 0.5  # Warn only if most values of a column are affected,
MAX_DRIFT_EXCESS = 0.3  # and if that is this far above the fraction that training predicts.
MIN_OUT_OF_RANGE_FRACTION = 0.1  # However constant a column is, fewer values get no warning.
DEFAULT_MISSING_FRACTION = 0.8  # For format 1. So high that only an empty column gets a warning.

_MISSING_VALUE_COUNTS = ValueCounts(np.array([MISSING_KEY]), np.ones(1))
_NO_FEATURE = -1


class DriftCounts(NamedTuple):
    """Each array has an element for each of `DriftMonitor.columns`. A list counts its items."""

    values: Float64Array  # Includes the other three, which are disjoint.
    missing: Float64Array
    unseen: Float64Array  # Categories that get the fallback feature, so rare ones too.
    out_of_range: Float64Array


def _create_probe_transform(transform: ColumnTransform) -> ColumnTransform:
    if not transform.is_binned:
        return transform
    low, high = compute_expected_range(transform)
    return replace(transform, edges=(np.nextafter(low, -np.inf), high))  # A bin excludes its start.


def select_sample_rows(n_rows: int, max_rows: int) -> Int64Array:
    """Return at most `max_rows` row indices that represent sorted or periodic rows."""
    if n_rows <= max_rows:
        return np.arange(n_rows)
    return (np.arange(max_rows) * GOLDEN_RATIO % 1 * n_rows).astype(np.int64)


def _divide_counts(counts: Float64Array, totals: Float64Array) -> Float64Array:
    """Return fractions, which are 0 where the total is too small for a warning."""
    return counts / np.where(totals >= MIN_WARNING_ROWS, totals, np.inf)


class DriftMonitor:
    """Measures drift for an encoder that has a vocabulary. Threads may share a monitor."""

    def __init__(self, encoder: Encoder) -> None:
        indices_by_column: dict[str, int] = {}
        for index, transform in enumerate(encoder.base.transforms):
            if not transform.definition.is_secondary:
                indices_by_column.setdefault(transform.column, index)
        self.columns = list(indices_by_column)
        indices = list(indices_by_column.values())
        self._transform_indices = np.array(indices, np.intp)
        self._transforms = [encoder.transforms[index] for index in indices]
        self._feature_transforms = encoder.feature_transforms
        # A copy: a reference cycle with `encoder` would delay the release of its memory.
        self._probe_template: Any = replace(encoder.base)  # type: ignore[type-var]
        self._probes: dict[bytes, Encoder] = {}

        # By transform: the fallback feature, then the outer bins, the missing value's feature
        # or the first coordinate.
        vocabulary = encoder.get_vocabulary()
        self._fallback_features = vocabulary.starts[:-1]
        self._marked_features = np.full((2, len(encoder.transforms)), _NO_FEATURE)
        self._expected_missing = np.zeros(len(indices))
        for column_index, index in enumerate(indices):
            transform = encoder.transforms[index]
            start, stop = vocabulary.starts[index : index + 2]
            if not transform.is_counted:
                last_marked = start + 1 if transform.is_vector else stop - 1
                self._marked_features[:, index] = start + 1, last_marked
                self._expected_missing[column_index] = (
                    transform.summary.missing_fraction
                    if transform.summary
                    else DEFAULT_MISSING_FRACTION
                )
            else:
                for feature in start + np.flatnonzero(vocabulary.keys[start:stop] == MISSING_KEY):
                    self._marked_features[:, index] = feature
                    total_count = vocabulary.counts[start:stop].sum() or 1
                    self._expected_missing[column_index] = vocabulary.counts[feature] / total_count

        self._is_binned = np.array([transform.is_binned for transform in self._transforms], bool)
        # The column index, first feature, rank and range of norms of each vector's coordinates.
        self._vector_columns = [
            (
                column_index,
                vocabulary.starts[index] + 1,
                item.get_projection().rank,
                compute_expected_range(item),
            )
            for column_index, (index, item) in enumerate(
                zip(indices, self._transforms, strict=True)
            )
            if item.is_vector
        ]
        lacks_missing_feature = self._marked_features[0, indices] == _NO_FEATURE
        self._needs_probe = self._is_binned | (lacks_missing_feature & encoder.is_tabular)
        unseen = np.array([encoder.estimate_unseen_fraction(index) or 0 for index in indices])
        expected_present = 1 - self._expected_missing
        expected_unseen = unseen / np.where(expected_present > 0, expected_present, 1)
        self._max_unseen = np.maximum(expected_unseen + MAX_DRIFT_EXCESS, MAX_DRIFT_FRACTION)
        self._max_missing = np.maximum(
            self._expected_missing + MAX_DRIFT_EXCESS, MAX_DRIFT_FRACTION
        )
        # A change of unit leaves zeros as they are, so it is enough that most other values move.
        extremes = np.array(
            [item.summary.extreme_fraction if item.summary else 0 for item in self._transforms]
        )
        moved = MAX_DRIFT_FRACTION * (1 - extremes)
        self._max_out_of_range = np.maximum(moved, MIN_OUT_OF_RANGE_FRACTION)
        self._min_probed_fractions = np.where(
            self._is_binned, extremes + moved, np.minimum(self._max_unseen, 1)
        )

    # Counting.

    def _count_features(self, rows: Rows) -> Float64Array:
        """Return each column's number of entries, of fallback features and of marked features."""
        features = rows.arrays.features
        indices = self._feature_transforms.take(features).astype(np.intp)
        first_marked, last_marked = self._marked_features.take(indices, axis=1)
        masks = (
            None,
            features == self._fallback_features.take(indices),
            (features == first_marked) | (features == last_marked),
        )
        counts = [np.bincount(indices, mask, len(self._fallback_features)) for mask in masks]
        return np.array(counts, np.float64).take(self._transform_indices, axis=1)

    def _get_probe(self, column_indices: Int64Array) -> Encoder:
        key = column_indices.tobytes()
        probe = self._probes.get(key)
        if probe is None:
            transforms = [_create_probe_transform(self._transforms[i]) for i in column_indices]
            counts = [None if item.is_binned else _MISSING_VALUE_COUNTS for item in transforms]
            vocabulary = build_vocabulary(transforms, counts, min_count=0)
            probe = replace(self._probe_template, transforms=transforms, vocabulary=vocabulary)
            if len(self._probes) >= MAX_CACHED_PROBES:
                self._probes.clear()
            self._probes[key] = probe
        return probe

    def _count_with_probe(self, raw_rows: RawRows, column_mask: BoolArray) -> Float64Array:
        """Return, for the columns in the mask, the numbers out of range or the missing values."""
        counts = np.zeros(len(column_mask))
        column_indices = np.flatnonzero(column_mask)
        probe = self._get_probe(column_indices)
        # The order of day and month can be ambiguous in a sample, though its batch was valid.
        with suppress(DataError):
            is_batch = isinstance(raw_rows, Batch)
            rows = probe.encode(raw_rows) if is_batch else probe.encode_records(raw_rows)  # type: ignore[arg-type]
            feature_counts = np.bincount(rows.arrays.features, minlength=probe.n_features)
            below_range = (
                feature_counts[probe.feature_starts[:-1] + 1] * self._is_binned[column_mask]
            )
            # The last feature is the bin above the range, or the missing value.
            counts[column_indices] = below_range + feature_counts[probe.feature_starts[1:] - 1]
        return counts

    def count_values(self, rows: Rows, raw_rows: RawRows, *, is_exact: bool = True) -> DriftCounts:
        """Count the values of `rows`, which encode some or all columns of `raw_rows`.

        Unless `is_exact`, the probe skips the columns whose counts are too low for a warning.
        """
        values, fallback, marked = self._count_features(rows)
        missing = np.where(self._is_binned, fallback, marked)
        unseen = fallback * ~self._is_binned
        out_of_range = np.zeros(len(values))
        ambiguous = np.where(self._is_binned, marked, fallback) * self._needs_probe
        if is_exact:  # The same columns in every call, so that one probe suffices.
            column_mask = self._needs_probe & (values > 0) & ambiguous.any()
        else:
            min_counts = self._min_probed_fractions * (values - missing)
            column_mask = (ambiguous >= min_counts) & (ambiguous > 0)
        if column_mask.any():
            probe_counts = self._count_with_probe(raw_rows, column_mask)
            out_of_range = probe_counts * self._is_binned
            missing_categories = probe_counts - out_of_range
            missing += missing_categories
            unseen -= missing_categories
        for index, first_feature, rank, (low, high) in self._vector_columns:
            features = rows.arrays.features
            is_coordinate = (features >= first_feature) & (features < first_feature + rank)
            norms = np.linalg.norm(rows.arrays.values[is_coordinate].reshape(-1, rank), axis=1)
            values[index], missing[index] = fallback[index] + marked[index], fallback[index]
            unseen[index] = 0
            out_of_range[index] = np.count_nonzero((norms < low) | (norms > high))
        return DriftCounts(values, missing, unseen, out_of_range)

    def count_sample(self, rows: Rows, raw_rows: RawRows) -> DriftCounts:
        """Return counts that suffice for `describe_drift`, at a cost that is bounded."""
        if len(rows) > MAX_INSPECTED_ROWS:
            sample = select_sample_rows(len(rows), MAX_INSPECTED_ROWS)
            rows = rows.take(sample)
            if isinstance(raw_rows, Batch):
                raw_rows = raw_rows.take(sample)
            else:
                raw_rows = [raw_rows[row] for row in sample.tolist()]
        return self.count_values(rows, raw_rows, is_exact=False)

    # Warnings.

    def describe_drift(self, counts: DriftCounts) -> Iterator[tuple[str, str]]:
        """Yield a key, which is the same in every call, and a message for each drifted column."""
        present = counts.values - counts.missing
        missing = _divide_counts(counts.missing, counts.values)
        unseen = _divide_counts(counts.unseen, present)
        out_of_range = _divide_counts(counts.out_of_range, present)
        # This detects an empty column even if most of its training values were missing too.
        is_empty = (present == 0) & (
            counts.values * (1 - self._expected_missing) >= MIN_WARNING_ROWS
        )
        for index in ((missing > self._max_missing) | is_empty).nonzero()[0].tolist():
            cause = "are missing, far more than in training. Check the source of that column"
            yield self._format_warning(index, missing[index], cause)
        for index in (unseen > self._max_unseen).nonzero()[0].tolist():
            cause = (
                "were not seen in training. Check that it is the right column, and that its "
                "values have the same format as in training"
            )
            yield self._format_warning(index, unseen[index], cause)
        is_out_of_range = (out_of_range > self._max_out_of_range) & (
            counts.out_of_range > MAX_DRIFT_FRACTION * MIN_WARNING_ROWS
        )
        for index in is_out_of_range.nonzero()[0].tolist():
            cause = describe_range(self._transforms[index])
            yield self._format_warning(index, out_of_range[index], cause)

    def _format_warning(self, column_index: int, fraction: float, cause: str) -> tuple[str, str]:
        subject = f"the values in {quote_value(self.columns[column_index])}"
        return f"{column_index} {cause}", f"{fraction:.0%} of {subject} {cause}."
