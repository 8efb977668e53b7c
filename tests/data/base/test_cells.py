"""Cell parsing and keys, with Python's own parsers as the reference."""

import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fieldwise.data.base.cells import NumberCells, TextCells, format_cell
from fieldwise.kernels.parsing.cells import MISSING_KEY, TEXT

DATETIMES = st.datetimes(datetime(1000, 1, 2), datetime(9999, 12, 30))
NUMBER_FORMATS = st.sampled_from(["", "+", "e", "E", ".18e", "f", ",.2f", ".30g"])
OVERFLOW_THRESHOLD = 1.7e308  # Above this, rounding of the last digit may give infinity.


def parse_number(text, decimal_mark="."):
    cells = replace(TextCells.from_strings([text]), decimal_mark=ord(decimal_mark))
    _, numbers = cells.parse_numbers()
    return numbers[0]


def compute_key(text, numeric_keys):
    return TextCells.from_strings([text]).compute_keys(numeric_keys)[0]


def parse_time(text, day_first=True):
    return TextCells.from_strings([text]).parse_times(day_first)[0]


def compute_timestamp(value):
    """Return whole seconds since the Unix epoch. A naive datetime is in UTC."""
    aware_value = value if value.tzinfo else value.replace(tzinfo=UTC)
    return aware_value.replace(microsecond=0).timestamp()


@given(st.floats(allow_nan=False), NUMBER_FORMATS)
def test_number_parsing_matches_float(value, number_format):
    text = format(value, number_format)
    expected = float(text.replace(",", ""))
    if abs(expected) < OVERFLOW_THRESHOLD:
        assert parse_number(text) == pytest.approx(expected, rel=1e-15, abs=1e-320)


@given(st.decimals(-(10**9), 10**9, places=4))
def test_short_decimals_parse_exactly_with_either_decimal_mark(value):
    assert parse_number(str(value)) == float(value)
    decimal_comma_text = f"{value:,}".translate(str.maketrans(",.", ".,"))
    assert parse_number(decimal_comma_text, decimal_mark=",") == float(value)


@given(st.text("0123456789+-.eE", min_size=1, max_size=6).filter(lambda text: text != "-"))
def test_cell_is_a_number_only_if_float_accepts_it(text):
    try:
        expected = float(text)
    except ValueError:
        cell_kinds, _ = TextCells.from_strings([text]).parse_numbers()
        assert cell_kinds[0] == TEXT
    else:
        assert parse_number(text) == pytest.approx(expected, rel=1e-15, abs=1e-320)


@given(st.integers(-(2**63), 2**63 - 1), st.sampled_from(["{}", " {} ", "{}.0", "{}.000"]))
def test_key_of_an_integer_equals_its_value(value, template):
    text = template.format(value)
    assert compute_key(text, numeric_keys=False) == compute_key(text, numeric_keys=True) == value


@given(st.floats(), st.booleans())
def test_float_has_the_same_key_in_an_array_and_as_text(value, numeric_keys):
    array_key = NumberCells(np.array([value])).compute_keys(numeric_keys)[0]
    assert array_key == compute_key(format_cell(value), numeric_keys)


@pytest.mark.parametrize(
    ("left", "right", "equal_as_numbers", "equal_as_text"),
    [
        ("7", "7.0", True, True),
        ("7", "007", True, False),
        ("1000", "1e3", True, False),
        ("1.5", "1.50", True, False),
        ("-2.5", "−2.5", True, False),
        ("", "NA", True, False),
        ("TRUE", "1", True, True),
        ("Zu\u0308rich", "Z\u00fcrich", True, True),
        ("oslo", "Oslo", False, False),
        ("inf", "0", False, False),
        ("inf", "-inf", False, False),
        ("9007199254740993", "9007199254740992", False, False),
        ("1" * 30, "1" * 29 + "2", False, False),
    ],
)
def test_key_equality_depends_on_numeric_keys(left, right, equal_as_numbers, equal_as_text):
    for numeric_keys, expected in (True, equal_as_numbers), (False, equal_as_text):
        assert (compute_key(left, numeric_keys) == compute_key(right, numeric_keys)) == expected


@pytest.mark.parametrize("value", [None, math.nan, np.float32("nan"), np.datetime64("NaT", "s")])
def test_null_objects_have_the_missing_key(value):
    assert compute_key(format_cell(value), numeric_keys=False) == MISSING_KEY


@given(DATETIMES, st.integers(-14 * 60, 14 * 60), st.sampled_from("T "))
def test_iso_time_parsing_matches_datetime(naive_time, offset_minutes, separator):
    aware_time = naive_time.replace(tzinfo=timezone(timedelta(minutes=offset_minutes)))
    for value in naive_time, aware_time:
        expected = compute_timestamp(value)
        assert parse_time(value.isoformat(separator)) == expected
        assert parse_time(format_cell(value)) == expected


@given(DATETIMES)
@pytest.mark.parametrize(
    ("date_format", "day_first"),
    [
        ("%Y/%m/%d", False),
        ("%d/%m/%Y %H:%M", True),
        ("%m/%d/%Y %I:%M:%S %p", False),
        ("%m/%d/%y", False),
        ("%d.%m.%Y", False),
        ("%d-%b-%y", False),
        ("%B %d, %Y", True),
        ("%Y-%m-%d %H:%M:%S UTC", True),
    ],
)
def test_date_parsing_matches_strptime(date_format, day_first, value):
    text = value.strftime(date_format)
    assert parse_time(text, day_first) == compute_timestamp(datetime.strptime(text, date_format))


@pytest.mark.parametrize(
    "text",
    ["2023-02-29", "2024-13-01", "0000-00-00", "1.2.3", "2024-01-05 :", "2024-01-05 9:", "x"],
)
def test_invalid_date_parses_as_nan(text):
    assert np.isnan(parse_time(text))


@given(st.lists(st.text("ab ü,|", min_size=1).map(str.strip).filter(bool), max_size=5))
def test_list_parsing_inverts_repr(items):
    assert TextCells.from_strings([repr(items)]).as_lists().to_lists() == [items]
