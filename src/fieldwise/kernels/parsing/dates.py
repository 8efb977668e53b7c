"""Parse the text of a cell as a date and time, in seconds since 1970-01-01 UTC."""

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array, UInt8Array
from fieldwise.kernels.base.jit import helper, kernel
from fieldwise.kernels.parsing.characters import (
    COLON,
    COMMA,
    MINUS,
    PLUS,
    POINT,
    SLASH,
    SPACE,
    ZERO,
    is_digit,
    is_letter,
    pack_word,
    read_packed_word,
    trim_whitespace,
)

SECONDS_PER_HOUR = 3600.0
SECONDS_PER_DAY = 86_400.0

# The notation of a column's times.
CALENDAR_DATE = 0
CLOCK = 1  # A time of day without a date.
SERIAL_DAYS = 2  # As in spreadsheets. This code and those after it are of numbers.
COMPACT_DATE = 3  # As in 20240131.
UNIX_SECONDS = 4  # Each further code has a unit that is 1,000 times shorter.

_SERIAL_DAY_OF_1970 = 25_569
_MAX_COMPACT_DATE = 9999_12_31
_UNIX_UNITS_PER_SECOND = np.array([1, 1e3, 1e6, 1e9])
_MONTH_ABBREVIATIONS = "jan feb mar apr may jun jul aug sep oct nov dec"
_PACKED_MONTHS = np.array([pack_word(name) for name in _MONTH_ABBREVIATIONS.split()])
_MIN_MONTH_LETTERS = 3  # Only this prefix of a month's name is compared.
_MAX_MONTH_LETTERS = len("september")
_DAYS_BEFORE_MONTH = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])  # No leap day.
_DAYS_BEFORE_1970 = 719_162  # Counted from 0001-01-01 in the Gregorian calendar.
_CENTURY_PIVOT = 69  # Two-digit years from this one up are 19xx, as in POSIX strptime.
_MAX_FRACTION_DIGITS = 12  # Fractional seconds are accepted down to picoseconds, and discarded.

_AM = pack_word("am")
_PM = pack_word("pm")
_UTC = pack_word("utc")
_ZULU = pack_word("z")
_MAX_SUFFIX_LETTERS = len("utc")


@helper
def _parse_digits(text: UInt8Array, i: int, stop: int, max_digits: int) -> tuple[int, int]:
    """Return the integer that starts at `i`, and the index after it."""
    value = 0
    stop = min(stop, i + max_digits)
    while i < stop and is_digit(text[i]):
        value = 10 * value + text[i] - ZERO
        i += 1
    return value, i


@helper
def _parse_date_token(text: UInt8Array, start: int, stop: int) -> tuple[int, int, int]:
    """Parse a number or a month's name. Return its value, its digit count and the index after it.

    The digit count of a name is 0, and the value of an unknown name is -1.
    """
    value, token_stop = _parse_digits(text, start, stop, max_digits=4)
    if token_stop > start:
        return value, token_stop - start, token_stop
    while token_stop < stop and is_letter(text[token_stop]):
        token_stop += 1
    if _MIN_MONTH_LETTERS <= token_stop - start <= _MAX_MONTH_LETTERS:
        for month in range(12):
            if read_packed_word(text, start, start + _MIN_MONTH_LETTERS) == _PACKED_MONTHS[month]:
                return month + 1, 0, token_stop
    return -1, 0, token_stop


@helper
def _skip_separators(text: UInt8Array, i: int, stop: int) -> int:
    """Return the index after any hyphens, periods, slashes, spaces and commas at `i`."""
    while i < stop and (MINUS <= text[i] <= SLASH or text[i] == SPACE or text[i] == COMMA):
        i += 1
    return i


@helper
def _parse_time_of_day(text: UInt8Array, i: int, stop: int) -> float:
    """Return the seconds since midnight UTC of `T09:30:00.5+02:00` or ` 9:30 PM`, or NaN."""
    i, stop = trim_whitespace(text, i + 1, stop)
    hour, colon_index = _parse_digits(text, i, stop, max_digits=2)
    if colon_index == i or colon_index == stop or text[colon_index] != COLON:
        return np.nan
    minute, i = _parse_digits(text, colon_index + 1, stop, max_digits=2)
    second = 0
    if i < stop and text[i] == COLON:
        second, i = _parse_digits(text, i + 1, stop, max_digits=2)
    if i < stop and text[i] == POINT:
        _, i = _parse_digits(text, i + 1, stop, max_digits=_MAX_FRACTION_DIGITS)
    # Two bytes must follow the first colon. 24:00 and a leap second are valid.
    if i < colon_index + 3 or hour > 24 or minute > 59 or second > 60:
        return np.nan
    i, stop = trim_whitespace(text, i, stop)
    suffix = read_packed_word(text, i, stop) if stop - i <= _MAX_SUFFIX_LETTERS else -1
    if suffix == _AM or suffix == _PM:
        hour = hour % 12 + 12 * (suffix == _PM)
    elif i < stop and suffix != _UTC and suffix != _ZULU:
        if text[i] != PLUS and text[i] != MINUS:
            return np.nan
        offset_sign = 1 if text[i] == PLUS else -1
        offset_hours, i = _parse_digits(text, i + 1, stop, max_digits=2)
        minutes_start = i + (i < stop and text[i] == COLON)
        offset_minutes, i = _parse_digits(text, minutes_start, stop, max_digits=2)
        i, stop = trim_whitespace(text, i, stop)
        if i < stop and (
            stop - i != _MAX_SUFFIX_LETTERS or read_packed_word(text, i, stop) != _UTC
        ):
            return np.nan
        minute -= offset_sign * (60 * offset_hours + offset_minutes)
    return SECONDS_PER_HOUR * hour + 60 * minute + second


@helper
def _compute_midnight(year: int, month: int, day: int) -> float:
    """Return the time at which a day starts, or NaN if there is no such day."""
    is_leap_year = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    if not (1 <= month <= 12 and year >= 1):
        return np.nan
    month_length = _DAYS_BEFORE_MONTH[month] - _DAYS_BEFORE_MONTH[month - 1]
    if not 1 <= day <= month_length + (is_leap_year and month == 2):
        return np.nan
    past_years = year - 1
    days = 365 * past_years + past_years // 4 - past_years // 100 + past_years // 400
    days -= _DAYS_BEFORE_1970
    days += _DAYS_BEFORE_MONTH[month - 1] + (is_leap_year and month > 2) + day - 1
    return SECONDS_PER_DAY * days


@helper
def parse_time(text: UInt8Array, start: int, stop: int, day_first: bool) -> float:
    """Return the time of a cell, or NaN. `day_first` decides only forms such as 01/02/2024."""
    start, stop = trim_whitespace(text, start, stop)
    first, first_digits, first_stop = _parse_date_token(text, start, stop)
    is_dotted = first_stop < stop and text[first_stop] == POINT
    middle_start = _skip_separators(text, first_stop, stop)
    middle, middle_digits, middle_stop = _parse_date_token(text, middle_start, stop)
    last_start = _skip_separators(text, middle_stop, stop)
    last, last_digits, date_stop = _parse_date_token(text, last_start, stop)
    if (
        middle_start == first_stop
        or last_start == middle_stop
        or middle_digits > 2
        or not last_digits
    ):
        return np.nan
    if first_digits == 4 and last_digits <= 2:
        year, month, day = first, middle, last
    elif first_digits <= 2 and (
        last_digits == 4 or (last_digits == 2 and (text[first_stop] == SLASH or not middle_digits))
    ):
        year = last if last_digits == 4 else last + (2000 if last < _CENTURY_PIVOT else 1900)
        day, month = (
            (first, middle)
            if first_digits and (not middle_digits or is_dotted or day_first)
            else (middle, first)
        )
    else:
        return np.nan
    return _compute_midnight(year, month, day) + (
        _parse_time_of_day(text, date_stop, stop) if date_stop < stop else 0.0
    )


@helper
def parse_clock(text: UInt8Array, start: int, stop: int) -> float:
    """Return the seconds since midnight UTC of a cell such as `13:45:10`, or NaN."""
    return _parse_time_of_day(text, start - 1, stop) % SECONDS_PER_DAY


@helper
def convert_number_to_time(number: float, notation: int) -> float:
    """Return the time that `number` stands for in `notation`, from `SERIAL_DAYS` up, or NaN."""
    if not np.isfinite(number):
        return np.nan
    if notation >= UNIX_SECONDS:
        return np.floor(number / _UNIX_UNITS_PER_SECOND[notation - UNIX_SECONDS])
    if notation == SERIAL_DAYS:  # Rounded, because a fraction of a day is not exact.
        return np.floor((number - _SERIAL_DAY_OF_1970) * SECONDS_PER_DAY + 0.5)
    if not 0 < number <= _MAX_COMPACT_DATE or number != np.floor(number):
        return np.nan
    digits = int(number)
    return _compute_midnight(digits // 10_000, digits // 100 % 100, digits % 100)


@kernel
def parse_text_times(
    text: UInt8Array, starts: Int64Array, stops: Int64Array, day_first: bool, seconds: Float64Array
) -> None:
    """Write the time of the cell `text[starts[i] : stops[i]]`, or NaN, to `seconds[i]`."""
    for i in range(len(starts)):
        seconds[i] = parse_time(text, np.int64(starts[i]), np.int64(stops[i]), day_first)


@kernel
def parse_text_clocks(
    text: UInt8Array, starts: Int64Array, stops: Int64Array, seconds: Float64Array
) -> None:
    """Write the time of day of the cell `text[starts[i] : stops[i]]`, or NaN, to `seconds[i]`."""
    for i in range(len(starts)):
        seconds[i] = parse_clock(text, np.int64(starts[i]), np.int64(stops[i]))


@kernel
def convert_numbers_to_times(numbers: Float64Array, notation: int, seconds: Float64Array) -> None:
    """Write the time that `numbers[i]` stands for, or NaN, to `seconds[i]`."""
    for i in range(len(numbers)):
        seconds[i] = convert_number_to_time(numbers[i], notation)
