"""Convert times that are not written as calendar dates to seconds.

A *time format* names their notation. Profiling detects it, and a transform stores it.
"""

import re
from collections.abc import Callable, Mapping

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.base.batch import Batch
from fieldwise.data.base.cells import NumberCells, ScalarCells, TextCells
from fieldwise.data.base.dates import NOT_A_DATE_CAUSE, find_present_cells
from fieldwise.kernels.parsing import dates as date_kernels

CLOCK = "clock"  # A time of day: 13:45:10. A number is the seconds since midnight.
DURATION = "duration"  # 2 days 01:30:00, or P2DT1H30M. A number is seconds.
PERIOD = "period"  # 2024-01, 2024Q1 or 2024-01-01/2024-01-07, which stands for its start.
COMPACT = "yyyymmdd"
# The code in `kernels.parsing.dates` of each format that the record kernel implements.
KERNEL_CODES: Mapping[str | None, int] = {
    None: date_kernels.CALENDAR_DATE,
    CLOCK: date_kernels.CLOCK,
    "serial": date_kernels.SERIAL_DAYS,
    "unix-s": date_kernels.UNIX_SECONDS,
    "unix-ms": date_kernels.UNIX_SECONDS + 1,
    "unix-us": date_kernels.UNIX_SECONDS + 2,
    "unix-ns": date_kernels.UNIX_SECONDS + 3,
    COMPACT: date_kernels.COMPACT_DATE,
}
NUMBER_FORMATS = CLOCK, DURATION  # Those of the kind `number`. The others give Unix timestamps.
TIME_FORMATS = frozenset([*KERNEL_CODES, DURATION, PERIOD])

# The numbers by which each format is detected. The ranges are disjoint.
_NUMBER_RANGES = {
    "serial": (20_000, 80_000),  # The years 1954 to 2119.
    COMPACT: (1900_01_01, 2199_12_31),
    "unix-s": (1e8, 1e10),  # The years 1973 to 2286.
    "unix-ms": (1e11, 1e13),
    "unix-us": (1e14, 1e16),
    "unix-ns": (1e17, 1e19),
}
_CAUSES = {
    CLOCK: "holds {}, which is not a time of day like the others. Write times as 13:45:10",
    DURATION: "holds {}, which is not a duration like the others. Write it as a number of seconds",
}

_NUMBER = r"\d{1,15}(?:\.\d+)?"
_CLOCK_DURATION_PATTERN = re.compile(  # As pandas, Python and SQL databases print it.
    r"(?:(-?\d{1,9}) days?,? ?)?(?:([-+]?)(\d{1,9}):([0-5]\d):([0-5]\d(?:\.\d+)?))?"
)
_ISO_DURATION_PATTERN = re.compile(
    rf"(-?)P(?=.*\d)(?:({_NUMBER})D)?(?:T(?:({_NUMBER})H)?(?:({_NUMBER})M)?(?:({_NUMBER})S)?)?"
)
_PERIOD_PATTERN = re.compile(r"(\d{4})(?:-(0[1-9]|1[0-2])|-?Q([1-4])|-(\d\d)-(\d\d)/[-\d]{10})")
_MONTHS_PER_QUARTER = 3


def detect_number_format(numbers: Float64Array) -> str | None:
    """Return the format in which the median of `numbers` is a plausible date, if there is one."""
    numbers = numbers[numbers > 0]  # Zero and -1 often stand for an unknown time.
    median = np.median(numbers) if len(numbers) else 0
    return next(
        (name for name, (low, high) in _NUMBER_RANGES.items() if low <= median < high), None
    )


def _sum_seconds(*units: str | None) -> float:
    days, hours, minutes, seconds = (float(unit or 0) for unit in units)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _parse_duration(text: str) -> float:
    if match := _ISO_DURATION_PATTERN.fullmatch(text):
        return _sum_seconds(*match.groups()[1:]) * (-1 if match[1] else 1)
    if text and (match := _CLOCK_DURATION_PATTERN.fullmatch(text)):
        days, sign, *clock = match.groups()
        clock_seconds = _sum_seconds(None, *clock) * (-1 if sign == "-" else 1)
        return _sum_seconds(days, None, None, None) + clock_seconds
    return np.nan


def _parse_period(text: str) -> float:
    if not (match := _PERIOD_PATTERN.fullmatch(text)):
        return np.nan
    year, month, quarter, start_month, start_day = match.groups()
    month = month or start_month or _MONTHS_PER_QUARTER * (int(quarter) - 1) + 1
    return TextCells.from_strings([f"{year}-{month}-{start_day or 1}"]).parse_times(False)[0]


def _parse_distinct_texts(cells: TextCells, parse: Callable[[str], float]) -> Float64Array:
    texts = cells.to_strings()
    seconds_by_text = {text: parse(" ".join(text.split())) for text in set(texts)}
    return np.array([seconds_by_text[text] for text in texts], np.float64)


def parse_seconds(cells: ScalarCells, time_format: str) -> Float64Array:
    """Return the seconds of each cell, or NaN. A format of dates also accepts calendar dates."""
    _, numbers = cells.parse_numbers()
    if isinstance(cells, NumberCells) and cells.is_time:
        return np.full(len(cells), np.nan) if time_format in NUMBER_FORMATS else numbers
    seconds = numbers
    if time_format not in NUMBER_FORMATS:
        seconds = np.full(len(cells), np.nan)
        if time_format in KERNEL_CODES:
            date_kernels.convert_numbers_to_times(numbers, KERNEL_CODES[time_format], seconds)
    if isinstance(cells, TextCells) and len(text_rows := np.flatnonzero(np.isnan(numbers))):
        seconds[text_rows] = _parse_texts(cells.take(text_rows), time_format)
    return seconds


def _parse_texts(cells: TextCells, time_format: str) -> Float64Array:
    if time_format == DURATION:
        return _parse_distinct_texts(cells, _parse_duration)
    if time_format == CLOCK:
        seconds = np.empty(len(cells))
        date_kernels.parse_text_clocks(cells.text, cells.starts, cells.stops, seconds)
        return seconds
    seconds = cells.parse_times(cells.day_first is not False)
    if cells.day_first is None:  # An ambiguous date is invalid.
        seconds[np.abs(seconds - cells.parse_times(False)) > 0] = np.nan
    if time_format == PERIOD:
        return np.where(np.isnan(seconds), _parse_distinct_texts(cells, _parse_period), seconds)
    return seconds


def get_invalid_time_cause(time_format: str) -> str:
    """Return a cause for `Batch.check_rows`."""
    return _CAUSES.get(time_format, NOT_A_DATE_CAUSE)


def read_seconds(batch: Batch, name: str, time_format: str) -> Float64Array:
    """Parse a column in `time_format`, with NaN for missing cells."""
    cells = batch.read_scalars(name)
    seconds = parse_seconds(cells, time_format)
    is_invalid = np.isnan(seconds) & find_present_cells(cells)
    batch.check_rows(is_invalid, name, get_invalid_time_cause(time_format))
    return seconds
