from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest

from fieldwise.data.readers.partitions.keys import parse_partition
from fieldwise.data.readers.partitions.listing import DataFile
from fieldwise.data.readers.partitions.selection import select_files
from fieldwise.errors import FieldwiseError

NAMES = [
    "day=2024-01-30/hour=09/land=no",
    "day=2024-01-31/hour=10/land=Trinidad and Tobago",
    "day=2024-02-01/hour=2/land=a%2Cb",
    "day=2024-02-02/hour=23/land=__HIVE_DEFAULT_PARTITION__",
]


def select_indices(where, names=NAMES):
    files = [DataFile(Path(name), name, parse_partition(name.split("/"))) for name in names]
    return [names.index(file.name) for file in select_files(files, where, "log")]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("day>=2024-02-01", [2, 3]),
        ("day < '2024-2-1'", [0, 1]),
        ("Day==20240131", [1]),
        ("day>latest-3", [1, 2, 3]),
        ("day<today - 1", [0, 1, 2, 3]),
        ("hour>=9", [0, 1, 3]),
        ("hour=9", [0]),
        ("hour>latest-14", [1, 3]),
        ("land=Trinidad and Tobago", [1]),
        ("land=Trinidad and Tobago AND hour>2", [1]),
        ("land in (no, 'a,b', null) and day!=2024-01-30", [2, 3]),
        ("land not in (no, null)", [1, 2]),
        ("land!=no", [1, 2, 3]),
        (["land=no", "land=", "hour<=23"], [0, 3]),
        ({"land": ["no", None]}, [0, 3]),
        ({"day": {">": date(2024, 1, 30), "<=": datetime(2024, 2, 1)}, "hour": range(5)}, [2]),
        ([], [0, 1, 2, 3]),
    ],
)
def test_conditions_select_partitions(where, expected):
    assert select_indices(where) == expected


def test_date_stands_for_year_month_and_day():
    today = datetime.now(UTC)
    days = [today - timedelta(days=age) for age in (400, 45, 30, 0)]
    names = [f"year={day.year}/month={day.month}/day={day.day}" for day in days]
    assert select_indices("date>today-40", names) == [2, 3]


def test_a_date_stands_for_all_times_of_its_day():
    names = ["time=2024-01-31 10%3A00%3A00", "time=2024-02-01 00%3A00%3A00"]
    assert select_indices("time<=2024-01-31", names) == [0]
    assert select_indices("time>2024-01-31 10:00", names) == [1]


@pytest.mark.parametrize(
    ("where", "expected_message"),
    [
        ("price>1", "'price', which is not a partition key of log; its keys are 'day', 'hour'"),
        ("day>2025-01-01", "No partition .* 'day' is from '2024-01-30' to '2024-02-02'"),
        ("day>01/02/2024", "cannot compare the partitions with '01/02/2024'"),
        ("hour>today", "cannot compare"),
        ("land>5", "cannot compare"),
        ("land!=no or hour=2", "expected conditions"),
        ("day=date(2024, 1, 31)", "expected conditions"),
        ("day", "expected conditions"),
        ("", "expected conditions"),
        ({"day": {"~": 1}}, "is not an operator"),
        ({"hour": {">": [1, 2]}}, "Give one value"),
        (len, "`where` has type"),
    ],
)
def test_an_invalid_condition_is_named(where, expected_message):
    with pytest.raises(FieldwiseError, match=expected_message):
        select_indices(where)
