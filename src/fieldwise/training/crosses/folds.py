"""Divide rows into folds, so that a row's target statistic never includes its own label.

Leaving out only the row itself would reveal its label, as the total of its key is fixed. So would
the other rows of its slate, which compete for a label: a group's rows always share a fold.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fieldwise.arrays import FloatArray, Int64Array, UInt8Array
from fieldwise.data.encoding.cross_lookup import compute_feature_hashes, mix_keys
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.training.base.time_order import extract_bins, list_time_transforms
from fieldwise.training.preparation.pipeline import TrainingData

N_FOLDS = 10  # A training row's statistic has nine tenths of the rows that a new row's has.
NEW_ROW_FOLD = N_FOLDS  # The fold of a row whose statistic includes all training rows.
MIN_TIME_BINS = 3  # With fewer, the order of the rows is almost unknown.
# Validation rows lie inside the training period if their quartiles are this close to the training
# rows' quartiles, as fractions of the training rows.
MAX_QUARTILE_DISTANCE = 0.2
_QUARTILES = np.array([0.25, 0.5, 0.75])


class Folds(Protocol):
    @property
    def visibility(self) -> FloatArray:
        """(N_FOLDS, N_FOLDS + 1): 1 where the rows of fold i count for a row of fold j, else 0."""

    def assign_training_rows(self, examples: Examples) -> UInt8Array: ...

    def assign_validation_rows(self, rows: Rows) -> UInt8Array: ...


@dataclass(frozen=True, slots=True, eq=False)
class HashedFolds:
    """A row sees all other folds. Copies of a row share a fold, so they never see each other."""

    feature_hashes: Int64Array

    @property
    def visibility(self) -> FloatArray:
        return 1 - np.eye(N_FOLDS, N_FOLDS + 1, dtype=np.float32)

    def assign_training_rows(self, examples: Examples) -> UInt8Array:
        if examples.groups is not None:
            return (mix_keys(examples.groups) % N_FOLDS).astype(np.uint8)
        rows = examples.rows
        offsets, _, features, _ = rows.arrays
        row_starts = np.arange(len(rows)) * rows.n_fields if rows.is_dense else offsets[:-1]
        row_hashes = np.add.reduceat(self.feature_hashes[features], row_starts)
        return (row_hashes % N_FOLDS).astype(np.uint8)

    def assign_validation_rows(self, rows: Rows) -> UInt8Array:
        return np.full(len(rows), NEW_ROW_FOLD, np.uint8)


@dataclass(frozen=True, slots=True, eq=False)
class TimeFolds:
    """The folds are consecutive ranges of time, and a row sees only the earlier ones."""

    first_feature: int  # Of the transform that orders the rows.
    bin_folds: UInt8Array  # The fold of each of its features.

    @property
    def visibility(self) -> FloatArray:
        return np.triu(np.ones((N_FOLDS, N_FOLDS + 1), np.float32), k=1)

    def assign_training_rows(self, examples: Examples) -> UInt8Array:
        folds = np.minimum(self.assign_validation_rows(examples.rows), N_FOLDS - 1)
        if examples.groups is None:
            return folds
        bounds = examples.find_group_bounds()
        return np.repeat(np.minimum.reduceat(folds, bounds[:-1]), np.diff(bounds))

    def assign_validation_rows(self, rows: Rows) -> UInt8Array:
        return self.bin_folds[extract_bins(rows, self.first_feature, len(self.bin_folds))]


def choose_folds(data: TrainingData, time_column: str | None) -> Folds:
    """Order the rows by time, unless the user's validation rows show that new rows are not later.

    Under drift, a statistic that includes later rows looks more reliable than it will be.
    """
    encoder = data.problem.encoder.base
    for index in list_time_transforms(encoder, time_column):
        start, stop = encoder.feature_starts[index : index + 2].tolist()
        counts = data.problem.feature_counts[start:stop].astype(np.float64)
        if np.count_nonzero(counts) < MIN_TIME_BINS:
            continue
        earlier_fractions = (np.cumsum(counts) - counts) / counts.sum()
        midpoints = earlier_fractions + counts / counts.sum() / 2
        if not _is_validated_inside_period(data, start, midpoints):
            is_later = np.arange(len(counts)) > np.flatnonzero(counts)[-1]
            folds = np.where(is_later, NEW_ROW_FOLD, np.floor(earlier_fractions * N_FOLDS))
            return TimeFolds(start, folds.astype(np.uint8))
    return HashedFolds(compute_feature_hashes(encoder))


def _is_validated_inside_period(
    data: TrainingData, first_feature: int, bin_positions: FloatArray
) -> bool:
    """`bin_positions` has the fraction of the training rows that precede the middle of each bin."""
    if data.validator is None or data.is_validation_split:
        return False
    n_bins = len(bin_positions)
    counts = np.zeros(n_bins)
    for window in data.validator.examples.iter_windows():
        counts += np.bincount(extract_bins(window.rows, first_feature, n_bins), minlength=n_bins)
    quartile_bins = np.searchsorted(np.cumsum(counts), _QUARTILES * counts.sum())
    return bool(np.abs(bin_positions[quartile_bins] - _QUARTILES).max() <= MAX_QUARTILE_DISTANCE)
