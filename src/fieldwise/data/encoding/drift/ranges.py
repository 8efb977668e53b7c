"""The range in which the values of a number, a date or a vector are expected."""

import numpy as np

from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.kernels.parsing.dates import SECONDS_PER_DAY

RANGE_TOLERANCE = 1e-6  # Relative. A limit of the range remains inside it as a float32.
MAX_MODEL_AGE_SECONDS = 3653 * SECONDS_PER_DAY  # Dates up to ten years after training are normal.
UNIX_TIME_RANGE = 6.3e8, 4.1e9  # The years 1990 to 2100. Few quantities lie entirely within it.
NORM_TOLERANCE = 1.5  # A factor. New vectors vary more than those that a projection was fitted to.
UNITS_PER_SECOND = 1, 1e3, 1e6, 1e9  # Unix times are in seconds, ms, microseconds or ns.


def _get_training_range(transform: ColumnTransform) -> tuple[float, float]:
    if transform.summary:
        return transform.summary.low, transform.summary.high
    if len(transform.edges) < 2:
        return -np.inf, np.inf
    # Format 1 has no summary. Edges are midpoints, so this covers a frequent value in an outer bin.
    low, high = transform.edges[0], transform.edges[-1]
    return 2 * low - high, 2 * high - low


def compute_expected_range(transform: ColumnTransform) -> tuple[float, float]:
    """Return the range outside which the values of a number or a date count as drift.

    A model scores times after its training period, and in cross-validation those before it. The
    range of a date, or of a number that is a Unix time, therefore extends beyond that period.
    """
    low, high = _get_training_range(transform)
    if transform.is_vector:  # The range of the norm of its coordinates.
        return low / NORM_TOLERANCE**2, high * NORM_TOLERANCE
    earliest, latest = UNIX_TIME_RANGE
    time_units = [
        unit for unit in UNITS_PER_SECOND if earliest <= low / unit <= high / unit <= latest
    ]
    if transform.kind == "time":
        time_units = [1]
    if time_units:
        max_age = MAX_MODEL_AGE_SECONDS * time_units[0]
        period = max(high - low, SECONDS_PER_DAY * time_units[0])
        low, high = low - period, high + max(period, max_age)
    return low - abs(low) * RANGE_TOLERANCE, high + abs(high) * RANGE_TOLERANCE


def describe_range(transform: ColumnTransform) -> str:
    """Return the predicate of a warning about values outside the expected range."""
    if transform.is_vector:
        return (
            "are unlike the training vectors. Check that they come from the same embedding model, "
            "with the same normalization"
        )
    if transform.kind == "time":
        return "are far outside the training period. Check the format of the dates"
    low, high = _get_training_range(transform)
    return (
        f"are outside the training range, about {low:.4g} to {high:.4g}. "
        "Check that it is the right column, and that its unit is the same as in training"
    )
