"""Forecast a time series by exponential smoothing, with a half-life that a backtest selects.

A *position* is the fraction of the rows that precede a time. A series has one value for each
*interval* between consecutive `bounds`, which are positions that ascend from 0 to 1.
"""

import numpy as np

from fieldwise.arrays import Float64Array, FloatArray

# In positions, in descending order. The first gives nearly uniform weights, and the last gives
# nearly all weight to the last interval.
HALF_LIVES = np.array([1000, *0.5 ** np.arange(1, 9)])
MAX_INTERVALS = 64  # The cost of a backtest is quadratic in the number of intervals.
HORIZON = 0.2  # In positions. With a shorter one, a transient effect would appear to persist.
MIN_ORIGIN = 0.25  # A forecast from fewer rows cannot distinguish the long half-lives.
ERROR_TOLERANCE = 1.1  # The backtest is noisy, so the longest half-life within this ratio is used.


class ExponentialSmoother:
    """Forecasts what follows position 1 or, if `is_backward`, what precedes position 0."""

    def __init__(self, bounds: Float64Array, *, is_backward: bool) -> None:
        order = slice(None, None, -1 if is_backward else 1)
        if is_backward:
            bounds = 1 - bounds[order]
        self._weights = _compute_window_weights(bounds)[:, order]
        self._error_forms = _compute_error_forms(bounds)[:, order, order]

    def select_weights(self, series: FloatArray) -> Float64Array:
        """Return the weight of each interval in the forecast. The weights have a sum of 1.

        `series` has shape (n_intervals, n_series), and all of them get the same half-life.
        """
        deviations = series.astype(np.float64) - series[0]
        # Unlike BLAS, `einsum` rounds the same way for any number of threads.
        gram_matrix = np.einsum("is,js->ij", deviations, deviations)
        errors = np.einsum("hij,ij->h", self._error_forms, gram_matrix)
        return self._weights[np.argmax(errors <= ERROR_TOLERANCE * errors.min())]


def select_interval_bounds(bin_bounds: Float64Array) -> Float64Array:
    """Return those of `bin_bounds` that give at most `MAX_INTERVALS` intervals of similar width."""
    return np.unique(bin_bounds[np.searchsorted(bin_bounds, np.linspace(0, 1, MAX_INTERVALS + 1))])


def resample_series(
    values: FloatArray, source_bounds: Float64Array, bounds: Float64Array
) -> Float64Array:
    """Return the means of a piecewise constant series over the intervals between `bounds`.

    `values` has shape (len(source_bounds) - 1, n_series).
    """
    integrals = np.cumsum(np.diff(source_bounds)[:, None] * values, axis=0)
    indices = np.searchsorted(source_bounds[1:-1], bounds)
    excess_widths = source_bounds[indices + 1] - bounds
    integrals_at_bounds = integrals[indices] - excess_widths[:, None] * values[indices]
    return np.diff(integrals_at_bounds, axis=0) / np.diff(bounds)[:, None]


def _compute_window_weights(bounds: Float64Array) -> Float64Array:
    """Return, for each half-life, the interval weights of a window that ends at `bounds[-1]`."""
    weights = np.diff(np.exp2((bounds - bounds[-1]) / HALF_LIVES[:, None]))
    return weights / weights.sum(axis=1, keepdims=True)


def _compute_error_forms(bounds: Float64Array) -> Float64Array:
    """Return, for each half-life, the quadratic form that maps a series to its backtest error.

    At each origin, the backtest compares the forecast with the series' mean over `HORIZON`.
    """
    n_intervals = len(bounds) - 1
    forms = np.zeros((len(HALF_LIVES), n_intervals, n_intervals))
    for index in np.flatnonzero(bounds[:-1] >= MIN_ORIGIN):
        origin = bounds[index]
        horizon_widths = np.diff(np.minimum(bounds[index:], origin + HORIZON))
        coefficients = np.empty((len(HALF_LIVES), n_intervals))
        coefficients[:, :index] = _compute_window_weights(bounds[: index + 1])
        coefficients[:, index:] = -horizon_widths / horizon_widths.sum()
        origin_weight = horizon_widths[0] * horizon_widths.sum()
        forms += origin_weight * coefficients[:, :, None] * coefficients[:, None, :]
    return forms
