"""Detect a column that numbers the rows.

Such a column leaks the label if the rows were once sorted by it, and later rows have other numbers.
It differs from a quantity in that it has no ties: among independent draws of an integer, equal
values are about half as frequent as values that differ by 1. That holds in any row order.
"""

import re

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.profiling.numeric_columns import are_integers
from fieldwise.data.profiling.profile import Profile
from fieldwise.data.profiling.value_counters import MAX_VALUES, ColumnValueCounter

MIN_UNIT_GAPS = 30  # A quantity with this many has no tie with a probability of about exp(-15).
MAX_RUNS = 32  # A row number restarts in each of a few files. A position in a list does so often.
MIN_RUN_LENGTH = 100  # A shorter cycle is more likely a position, an hour or a seat.
MIN_INDEX_DENSITY = 0.25  # Of its range: what an index with repeats still fills after a filter.
MAX_TEXT_SAMPLE_ROWS = 4096  # Bounds a Python loop.
MAX_EXACT_INTEGER = 2**53  # A float64 cannot show whether larger integers are consecutive.
UNIX_TIME_RANGE = 1.1e9, 2.2e9  # In seconds: the years 2004 to 2039.
UNIX_TIME_UNITS = 1, 1e3, 1e6  # Per second.

_INDEX_NAME_PATTERN = re.compile(
    r"|unnamed_\d+|(row|line|record)_?(n|no|nr|num|number|id|idx|index)?"
    r"|index|idx|(index_)?level_0|seq"
)
_QUANTITY_NAME_PATTERN = re.compile(
    r"(^|_)(t|ts|at|ms|\w*time|timestamp|date|epoch|elapsed|duration|sec|second|minute|hour|day"
    r"|week|month|year|age|price|cost|cent|amount|revenue|income|salary|balance|total|count|size"
    r"|length|distance|score|rank)s?(_|$)"
)
_NAME_SEPARATOR_PATTERN = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_NUMBERED_TEXT_PATTERN = re.compile(r"(\D*)(\d{1,15})")  # As in row_17.


def _parse_numbered_texts(counter: ColumnValueCounter) -> Float64Array:
    """Return the numbers of the first values if all have one prefix, or else an empty array."""
    texts = counter.chunks[0].take(slice(MAX_TEXT_SAMPLE_ROWS)).to_strings()
    matches = list(filter(None, map(_NUMBERED_TEXT_PATTERN.fullmatch, texts)))
    if len(matches) < len(texts) or len({match[1] for match in matches}) > 1:
        return np.empty(0)
    return np.array([int(match[2]) for match in matches], np.float64)


def _are_unix_times(values: Float64Array) -> bool:
    earliest, latest = UNIX_TIME_RANGE
    return any(earliest <= values[0] / unit <= latest for unit in UNIX_TIME_UNITS)


def _count_unit_gaps(values: Float64Array) -> int:
    """Count the neighbors among sorted `values` that differ by the common divisor of all gaps."""
    gaps = np.diff(values).astype(np.int64)
    return int(np.count_nonzero(gaps == np.gcd.reduce(gaps)))


def _is_restarting_counter(numbers: Float64Array) -> bool:
    """Whether `numbers` are a few long runs that count up from the same start.

    Runs of equal length are excluded: those list the same entities in each period.
    """
    starts = np.flatnonzero(np.diff(numbers, prepend=np.nan) != 1)
    run_lengths = np.diff(starts, append=len(numbers))
    return bool(
        len(starts) <= MAX_RUNS
        and (numbers[starts] == numbers[0]).all()
        and numbers[0] in (0, 1)
        and run_lengths.mean() >= MIN_RUN_LENGTH
        and len(set(run_lengths.tolist())) > 1
    )


def _is_repeated_index(values: Float64Array) -> bool:
    """Whether sorted `values` fill a long range from about 0, as concatenated indices do."""
    is_dense = values[0] >= 0 and len(values) >= MIN_INDEX_DENSITY * values[-1]
    return bool(is_dense and len(values) >= MIN_RUN_LENGTH)


def is_row_number(profile: Profile, column: str, *, has_id_name: bool) -> bool:
    """Whether `column` numbers the rows. Its name decides where its values are ambiguous."""
    counter = profile.column_counters[column]
    name = _NAME_SEPARATOR_PATTERN.sub("_", column).strip("_").casefold()
    has_index_name = bool(_INDEX_NAME_PATTERN.fullmatch(name))
    has_typed_values = counter.is_time or counter.is_duration or counter.is_categorical
    if counter.is_list or has_typed_values or _QUANTITY_NAME_PATTERN.search(name):
        return False
    n_values = sum(map(len, counter.chunks))
    n_countable_rows = min(profile.n_rows, MAX_VALUES // 2 - 1)  # The counter drops further values.
    if n_values * MAX_RUNS < n_countable_rows:
        return False

    numbers = profile.samples.get_sample(column).numbers
    if np.isnan(numbers).all() and n_values >= profile.n_rows:
        numbers = _parse_numbered_texts(counter)
    if not (are_integers(numbers) and (np.abs(numbers) < MAX_EXACT_INTEGER).all()):
        return False
    values = np.unique(numbers)
    if len(values) <= MIN_UNIT_GAPS:
        return False
    is_unique = len(values) == len(numbers) and n_values >= n_countable_rows
    if has_index_name:
        return is_unique or _is_repeated_index(values)
    if is_unique:
        return _count_unit_gaps(values) >= MIN_UNIT_GAPS and not _are_unix_times(values)
    return not has_id_name and _is_restarting_counter(numbers)
