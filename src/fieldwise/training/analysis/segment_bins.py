"""The bins of numbers and the periods of times that segments are made of, with their names."""

from collections.abc import Callable, Mapping, Sequence
from decimal import ROUND_FLOOR, Decimal
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.data.profiling.numeric_columns import Histogram
from fieldwise.data.profiling.time_columns import (
    DAYS_PER_WEEK,
    HOURS_PER_DAY,
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
)

DEFAULT_BIN_COUNT = 10  # Deciles.
EDGE_DIGITS = 2  # Of the distance to a neighboring edge. Rounding moves an edge by under 10% of it.
_MONTHS_PER_YEAR, _MONTHS_PER_QUARTER = 12, 3
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0.
_WEEKDAY_NAMES = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"


def choose_quantile_edges(histogram: Histogram, n_bins: int) -> list[float]:
    """Return the lower bounds of all but the first of up to `n_bins` bins of about equal size.

    A frequent value, such as 0, takes one bin, and the other rows share the remaining bins.
    """
    values, cumulative_counts = histogram.values, np.cumsum(histogram.counts)
    starts = [0]
    while len(starts) < n_bins and starts[-1] < len(values) - 1:
        n_binned = cumulative_counts[starts[-1] - 1] if starts[-1] else 0
        bin_size = (cumulative_counts[-1] - n_binned) / (n_bins + 1 - len(starts))
        stop = np.searchsorted(cumulative_counts, n_binned + bin_size) + 1
        starts.append(min(int(stop), len(values) - 1))
    if len(starts) == 1:
        return []
    bounds = values[starts]
    gaps = np.diff(bounds / 2)  # Halved first, as the difference could overflow.
    distances = np.minimum(gaps, np.append(gaps[1:], np.inf))
    exponents = np.floor(np.log10(distances) + np.log10(2)).astype(int) + 1 - EDGE_DIGITS
    # Rounding down keeps a frequent value in the bin that it starts.
    return [
        float(Decimal(repr(bound)).quantize(Decimal(1).scaleb(exponent), ROUND_FLOOR))
        for bound, exponent in zip(bounds[1:].tolist(), exponents.tolist(), strict=True)
    ]


def format_bins(edges: Sequence[float]) -> list[str]:
    """Return the name of each of the bins that `edges` separate."""
    texts = [f"{edge:.15g}" for edge in edges]
    if not texts:
        return ["all"]
    return [
        f"< {texts[0]}",
        *(f"[{low}, {high})" for low, high in pairwise(texts)),
        f">= {texts[-1]}",
    ]


class TimePart(NamedTuple):
    compute_indices: Callable[[Int64Array], Int64Array]  # From Unix timestamps, in time order.
    format_index: Callable[[int], str]


def _count_units(seconds: Int64Array, unit: str) -> Int64Array:
    """Return the whole days, months or years since 1970."""
    times: NDArray[Any] = seconds.astype("M8[s]")
    return times.astype(f"M8[{unit}]").astype(np.int64)


def _define_period(unit: str) -> TimePart:
    return TimePart(
        lambda seconds: _count_units(seconds, unit),
        lambda index: str(np.array(index).astype(f"M8[{unit}]")),
    )


def _compute_weekdays(seconds: Int64Array) -> Int64Array:
    return (seconds // SECONDS_PER_DAY + _EPOCH_WEEKDAY) % DAYS_PER_WEEK


def _compute_days_of_month(seconds: Int64Array) -> Int64Array:
    month_starts = _count_units(seconds, "M").astype("M8[M]").astype("M8[D]").astype(np.int64)
    return seconds // SECONDS_PER_DAY - month_starts + 1


def _format_quarter(first_month: int) -> str:
    year, month = divmod(first_month, _MONTHS_PER_YEAR)
    return f"{_YEAR.format_index(year)}Q{month // _MONTHS_PER_QUARTER + 1}"


_DAY, _YEAR = _define_period("D"), _define_period("Y")
# From fine to coarse. A week has the name of its Monday.
PERIODS: Mapping[str, TimePart] = {
    "date_hour": TimePart(
        lambda seconds: seconds // SECONDS_PER_HOUR,
        lambda index: f"{np.datetime64(index, 'h')}:00".replace("T", " "),
    ),
    "day": _DAY,
    "week": TimePart(
        lambda seconds: seconds // SECONDS_PER_DAY - _compute_weekdays(seconds), _DAY.format_index
    ),
    "month": _define_period("M"),
    "quarter": TimePart(
        lambda seconds: _count_units(seconds, "M") // _MONTHS_PER_QUARTER * _MONTHS_PER_QUARTER,
        _format_quarter,
    ),
    "year": _YEAR,
}
HOUR = TimePart(lambda seconds: seconds // SECONDS_PER_HOUR % HOURS_PER_DAY, str)
TIME_PARTS: Mapping[str, TimePart] = {
    "hour": HOUR,
    "weekday": TimePart(_compute_weekdays, _WEEKDAY_NAMES.__getitem__),
    "day_of_month": TimePart(_compute_days_of_month, str),
    "month_of_year": TimePart(
        lambda seconds: _count_units(seconds, "M") % _MONTHS_PER_YEAR + 1, str
    ),
    "date": _DAY,
    **PERIODS,
}


def choose_period(seconds: Float64Array, max_count: int) -> TimePart:
    """Return the finest period of which the finite `seconds` have at most `max_count`."""
    hours = np.unique(seconds // SECONDS_PER_HOUR).astype(np.int64) * SECONDS_PER_HOUR
    suitable_periods = (
        period
        for period in PERIODS.values()
        if len(np.unique(period.compute_indices(hours))) <= max_count
    )
    return next(suitable_periods, _YEAR)
