"""Times in other notations have the features of the dates or seconds that they stand for."""

from datetime import datetime, time, timedelta

import numpy as np
import pandas as pd
import pytest
from data.encoded import encode_data, get_treatments
from data.single_column import (
    DATETIMES,
    build_column_encoder,
    encode_as_records,
    make_labeled_table,
)

from fieldwise.errors import DataError

EPOCH = datetime(1970, 1, 1)
SECONDS = [int((value - EPOCH).total_seconds()) for value in DATETIMES]
DAYS = [value.replace(hour=0) for value in DATETIMES]
MONTHS = [datetime(2020 + index // 12, 1 + index % 12, 1) for index in range(40)]
CLOCK_SECONDS = list(range(0, 86_400, 2161))
VALUES_AND_DATES = {
    "unix-s": ([value + 0.5 for value in SECONDS], DATETIMES),
    "unix-ms": ([str(value * 10**3) for value in SECONDS], DATETIMES),
    "unix-us": ([value * 10**6 for value in SECONDS], DATETIMES),
    "unix-ns": ([value * 10**9 for value in SECONDS], DATETIMES),
    "serial": (
        [round((value - datetime(1899, 12, 30)) / timedelta(days=1), 6) for value in DATETIMES],
        DATETIMES,
    ),
    "yyyymmdd": ([int(f"{value:%Y%m%d}") for value in DAYS], DAYS),
    "period": ([f"{value:%Y-%m}" for value in MONTHS], MONTHS),
}


def restore_encoder(encoder):
    return type(encoder).from_state(*encoder.to_state())


@pytest.mark.parametrize("time_format", VALUES_AND_DATES)
def test_a_column_with_the_date_role_has_the_features_of_its_dates(time_format):
    values, dates = ([*column, None] for column in VALUES_AND_DATES[time_format])
    expected = encode_data(build_column_encoder(dates), {"x": dates})
    encoder = restore_encoder(build_column_encoder(values, "date"))
    assert {transform.time_format for transform in encoder.transforms} == {time_format}
    for column in values, dates, pd.Series(dates):
        assert encode_data(encoder, {"x": column}) == expected
    assert encode_as_records(encoder, values) == expected
    with pytest.raises(DataError, match="'soon', which is not a date"):
        encode_as_records(encoder, ["soon"])


def test_unix_times_are_dates_if_they_are_the_time_column():
    table = make_labeled_table(x=SECONDS)
    assert list(get_treatments(table, time_column="x").values()) == ["time", "hour", "weekday"]


@pytest.mark.parametrize("role", [None, "number", "date"])
def test_times_of_day_are_binned_as_seconds(role):
    times = [time(value // 3600, value // 60 % 60, value % 60) for value in CLOCK_SECONDS]
    encoder = restore_encoder(build_column_encoder(list(map(str, times)), role))
    expected = encode_data(build_column_encoder(CLOCK_SECONDS, "number"), {"x": CLOCK_SECONDS})
    for values in times, CLOCK_SECONDS, [f"{value:%I:%M:%S %p}" for value in times]:
        assert encode_data(encoder, {"x": values}) == expected
        assert encode_as_records(encoder, values) == expected
    with pytest.raises(DataError, match="'25:00', which is not a time of day"):
        encode_as_records(encoder, ["25:00"])


def test_a_few_values_like_times_are_categories():
    table = make_labeled_table(x=["16:10", "21:09"] * 9, y=["3 days", "7 days"] * 9)
    assert get_treatments(table) == {"x": "category", "y": "category"}


def test_a_model_of_durations_reads_them_as_text():
    durations = pd.Series(pd.to_timedelta(np.arange(40) * 3, unit="h"))
    encoder = build_column_encoder(durations)
    expected = encode_data(encoder, {"x": durations})
    for format_value in str, pd.Timedelta.isoformat, lambda value: str(value.to_pytimedelta()):
        assert encode_as_records(encoder, map(format_value, durations)) == expected


def test_fractions_that_are_equal_as_float32_get_their_own_bins():
    timestamps = 1_700_000_000.5 + np.arange(60)
    edges = build_column_encoder(timestamps, "number").transforms[0].edges
    assert edges == build_column_encoder(list(map(str, timestamps)), "number").transforms[0].edges
    assert len(edges) > 3
