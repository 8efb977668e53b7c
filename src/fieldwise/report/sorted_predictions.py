"""Labeled predictions in descending order, and the curves that are computed from them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float64Array

MAX_ROC_POINTS = 400  # Enough for a smooth curve, and it bounds the size of the image.
ROWS_PER_CALIBRATION_BIN = 100  # With fewer rows, a bin's mean label is mostly noise.
MIN_CALIBRATION_BINS = 2  # A curve needs two points.
MAX_CALIBRATION_BINS = 15  # More would crowd a small chart.


class RocCurve(NamedTuple):
    false_positive_rates: Float64Array
    true_positive_rates: Float64Array


class CalibrationCurve(NamedTuple):
    """One element for each bin, in descending order of prediction."""

    mean_predictions: Float64Array
    mean_labels: Float64Array
    standard_errors: Float64Array  # Of `mean_labels`.


@dataclass(frozen=True, eq=False)
class SortedPredictions:
    """Rows in descending order of prediction, which is a probability for a classifier."""

    predictions: Float64Array
    labels: Float64Array
    sample_weights: Float64Array

    def compute_roc_curve(self) -> RocCurve | None:
        """Return the ROC curve from the origin, or None if the rows have only one class."""
        class_weights = self.sample_weights * np.array([1 - self.labels, self.labels])
        cumulative_weights = np.cumsum(class_weights, axis=1)  # Negatives, then positives.
        class_totals = cumulative_weights[:, -1:]
        if not class_totals.all():
            return None
        # A threshold can only follow the last of a run of equal predictions.
        run_ends = np.flatnonzero(np.diff(self.predictions, append=-np.inf))
        n_points = min(MAX_ROC_POINTS, len(run_ends))
        point_rows = run_ends[np.linspace(0, len(run_ends) - 1, n_points).astype(int)]
        rates = cumulative_weights[:, point_rows] / class_totals
        return RocCurve(*np.insert(rates, 0, 0, axis=1))

    def compute_calibration_curve(self) -> CalibrationCurve:
        """Average the rows in bins of about equal weight. Equal predictions are in one bin."""
        weights = self.sample_weights
        n_bins = len(self.labels) // ROWS_PER_CALIBRATION_BIN
        n_bins = int(np.clip(n_bins, MIN_CALIBRATION_BINS, MAX_CALIBRATION_BINS))
        cumulative_weights = np.cumsum(weights)
        run_starts = np.searchsorted(-self.predictions, -self.predictions)
        quantiles = (cumulative_weights - weights)[run_starts] / cumulative_weights[-1]
        _, row_bins = np.unique((quantiles * n_bins).astype(int), return_inverse=True)

        bin_weights = np.bincount(row_bins, weights)
        mean_predictions = np.bincount(row_bins, weights * self.predictions) / bin_weights
        mean_labels = np.bincount(row_bins, weights * self.labels) / bin_weights
        weighted_residuals = weights * (self.labels - mean_labels[row_bins])
        standard_errors = np.sqrt(np.bincount(row_bins, weighted_residuals**2)) / bin_weights
        return CalibrationCurve(mean_predictions, mean_labels, standard_errors)
