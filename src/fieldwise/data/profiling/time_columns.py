"""Create the transforms of a column of dates, from a histogram of its times in seconds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.encoding.transforms import ColumnTransform, TransformKind
from fieldwise.data.profiling.column_formats import parse_column_dates, parse_column_seconds
from fieldwise.data.profiling.numeric_columns import Histogram, build_histogram, compute_bin_edges
from fieldwise.data.profiling.profile import Profile

SECONDS_PER_MINUTE = 60
SECONDS_PER_HOUR = 3600
HOURS_PER_DAY = 24
DAYS_PER_WEEK = 7
SECONDS_PER_DAY = SECONDS_PER_HOUR * HOURS_PER_DAY
EDGE_MARGIN = 0.5  # An edge lies between two integers, so that no integer equals it.
MIN_DISTINCT_HOURS = 3  # Local midnights alone give two UTC hours, through daylight saving time.

# Step lengths in seconds, by field suffix. Each divides the previous one, so the bins are nested.
PERIOD_STEPS: Mapping[str, int] = {
    "week": DAYS_PER_WEEK * SECONDS_PER_DAY,
    "day": SECONDS_PER_DAY,
    "6h": 6 * SECONDS_PER_HOUR,
    "2h": 2 * SECONDS_PER_HOUR,
    "30min": 30 * SECONDS_PER_MINUTE,
    "10min": 10 * SECONDS_PER_MINUTE,
    "2min": 2 * SECONDS_PER_MINUTE,
}
TIME_OF_DAY_STEPS: Mapping[str, int] = {
    "15min": 15 * SECONDS_PER_MINUTE,
    "5min": 5 * SECONDS_PER_MINUTE,
}
MAX_OPTIONAL_STEPS = 3  # Of each kind. Every field makes training slower.
MAX_OPTIONAL_BINS = 4096  # Bounds the size of the edges in a model file.
MIN_MEAN_BIN_COUNT = 200  # With fewer rows in a bin, its factors are mostly noise.
MIN_REFINEMENT_RATIO = 1.1  # A step must give this many times the bins of the coarser transform.


def create_time_transforms(
    column: str, histogram: Histogram, day_first: bool | None, time_format: str | None = None
) -> list[ColumnTransform]:
    """Return the transforms that a column always has: quantile bins, weekday and hour."""
    times, counts = histogram
    # The margin makes `compute_bin_edges` treat times as continuous, not as integers.
    edges = compute_bin_edges(times + EDGE_MARGIN, counts)
    time_transform = ColumnTransform(
        column, "time", field=column, edges=edges, day_first=day_first, time_format=time_format
    )
    transforms = [_add_outer_bins(time_transform, times)]
    if len(times) and times[-1] - times[0] >= DAYS_PER_WEEK * SECONDS_PER_DAY:
        weekdays = np.arange(1.0, DAYS_PER_WEEK)
        transforms.append(_derive_transform(time_transform, "weekday", "weekday", weekdays))
    if _count_distinct_hours(times) >= MIN_DISTINCT_HOURS:
        hours = np.arange(1.0, HOURS_PER_DAY)
        transforms.append(_derive_transform(time_transform, "hour", "hour", hours))
    return transforms


def create_optional_time_transforms(
    profile: Profile, transforms: Sequence[ColumnTransform]
) -> list[ColumnTransform]:
    """Return finer transforms of the date columns in `transforms`, each with a new field.

    Those of one column are its periods, and then its times of day, both from coarse to fine.
    A column that shares its field has none.
    """
    field_sizes = Counter(transform.field for transform in transforms)
    candidates = []
    for transform in transforms:
        has_own_field = transform.field == transform.column and field_sizes[transform.field] == 1
        if transform.kind != "time" or not has_own_field:
            continue
        counter = profile.column_counters[profile.resolve_column_name(transform.column)]
        if transform.time_format:
            seconds = parse_column_seconds(counter, transform.time_format)
        else:
            seconds = parse_column_dates(counter)[transform.day_first]
        histogram = build_histogram(seconds, counter.estimate_counts())
        candidates += _create_period_transforms(transform, histogram)
        candidates += _create_time_of_day_transforms(transform, histogram)
    return [candidate for candidate in candidates if candidate.field not in field_sizes]


def _add_outer_bins(transform: ColumnTransform, times: Float64Array) -> ColumnTransform:
    """Add a bin before `times` and one after them, which `training.base.extrapolation` fills."""
    if not len(times):
        return transform
    edges = float(times[0] - EDGE_MARGIN), *transform.edges, float(times[-1] + EDGE_MARGIN)
    return replace(transform, edges=edges)


def _count_distinct_hours(times: Float64Array) -> int:
    return len(np.unique(times % SECONDS_PER_DAY // SECONDS_PER_HOUR))


def _derive_transform(
    time_transform: ColumnTransform, kind: TransformKind, suffix: str, bin_starts: Float64Array
) -> ColumnTransform:
    """Return a transform with its own field. `bin_starts` are those of all bins but the first."""
    edges = tuple((bin_starts - EDGE_MARGIN).tolist())
    field = f"{time_transform.column}.{suffix}"
    return replace(time_transform, kind=kind, field=field, edges=edges)


def _select_steps(
    steps: Mapping[str, int], histogram: Histogram, coarser_bin_count: int
) -> dict[str, Float64Array]:
    """Return the start of each non-empty bin, for those of `steps` that suit `histogram`."""
    max_bin_count = min(MAX_OPTIONAL_BINS, histogram.counts.sum() / MIN_MEAN_BIN_COUNT)
    starts_by_suffix: dict[str, Float64Array] = {}
    for suffix, step in steps.items():
        bin_starts = np.unique(histogram.values // step) * step
        if len(bin_starts) > max_bin_count or len(starts_by_suffix) == MAX_OPTIONAL_STEPS:
            break
        if len(bin_starts) > MIN_REFINEMENT_RATIO * coarser_bin_count:
            starts_by_suffix[suffix] = bin_starts
            coarser_bin_count = len(bin_starts)
    return starts_by_suffix


def _create_period_transforms(
    time_transform: ColumnTransform, histogram: Histogram
) -> list[ColumnTransform]:
    """An empty period joins the previous bin, so a gap or an outlier adds no empty bins."""
    quantile_bin_count = len(np.unique(np.searchsorted(time_transform.edges, histogram.values)))
    return [
        _add_outer_bins(
            _derive_transform(time_transform, "time", suffix, bin_starts[1:]), histogram.values
        )
        for suffix, bin_starts in _select_steps(PERIOD_STEPS, histogram, quantile_bin_count).items()
    ]


def _create_time_of_day_transforms(
    time_transform: ColumnTransform, histogram: Histogram
) -> list[ColumnTransform]:
    times_of_day = Histogram(histogram.values % SECONDS_PER_DAY, histogram.counts)
    hour_count = _count_distinct_hours(histogram.values)
    return [
        _derive_transform(time_transform, "minute", suffix, bin_starts[1:] / SECONDS_PER_MINUTE)
        for suffix, bin_starts in _select_steps(TIME_OF_DAY_STEPS, times_of_day, hour_count).items()
    ]
