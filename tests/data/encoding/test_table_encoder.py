"""A value has the same feature in every container, and in a batch as in a single record."""

from datetime import UTC, date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from data.encoded import build_encoder_and_target, encode_data, write_file
from data.single_column import DATETIMES, LONG_IDS, build_column_encoder, encode_as_records

from fieldwise import DataError
from fieldwise.data.readers.frames import FrameSource

COLUMNS = {
    "integer": [3, None, 70412, -5],
    "long id": [LONG_IDS[0], None, LONG_IDS[2], LONG_IDS[1]],
    "fraction": [0.25, None, 1e-7, 3.0],
    "boolean": [True, None, False, True],
    "text": ["NA", None, "007", "Å b"],
    "date": [date(2024, 5, 1), None, date(1969, 1, 1), date(2024, 2, 29)],
    "datetime": [DATETIMES[0], None, DATETIMES[1], DATETIMES[2] + timedelta(seconds=1)],
    "UTC datetime": [
        DATETIMES[0].replace(tzinfo=UTC),
        None,
        DATETIMES[9].replace(tzinfo=UTC),
        None,
    ],
}

# Each converts an Arrow table.
IN_MEMORY_CONVERTERS = {
    "pandas": lambda table: table.to_pandas(),
    "pandas with Arrow dtypes": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas with nullable dtypes": lambda table: pd.DataFrame(
        {"x": pd.array(table["x"].to_pylist())}
    ),
    "pandas categorical": lambda table: table.to_pandas().astype("category"),
    "Arrow": lambda table: table,
    "Polars": pl.from_arrow,
    "records": lambda table: table.to_pylist(),
}
SERIALIZERS = {
    # The second column keeps a row with a missing value from being a blank line.
    "CSV": lambda table: table.to_pandas().assign(id="r").to_csv(index=False),
    "JSON lines": lambda table: pl.from_arrow(table).write_ndjson(),
    "Parquet": lambda table: table.to_pandas().to_parquet(),
}


@pytest.mark.parametrize("container", [*IN_MEMORY_CONVERTERS, *SERIALIZERS])
def test_a_value_has_the_same_feature_in_every_container(container, tmp_path):
    for name, values in COLUMNS.items():
        role = "category" if name in ("integer", "long id") else None
        encoder = build_column_encoder(values * 3, role)
        expected = encode_as_records(encoder, values)
        assert len(set(map(str, expected))) == len(set(values)), name
        table = pa.table({"x": values})
        if container in SERIALIZERS:
            data = write_file(tmp_path, SERIALIZERS[container](table))
        else:
            data = IN_MEMORY_CONVERTERS[container](table)
        assert encode_data(encoder, data) == expected, name


@pytest.mark.parametrize(
    "values", [["a", "b", None], [1, 2, None], [0.5, 1.5, 2.5, None], DATETIMES]
)
def test_all_missing_values_share_a_dedicated_feature(values):
    encoder = build_column_encoder(values)
    missing_values = [None, "", np.nan, pd.NA, pd.NaT, Decimal("NaN")]
    rows = encode_data(encoder, {"x": missing_values}) + encode_as_records(encoder, missing_values)
    assert all(row == rows[0] for row in rows)
    assert rows[0] not in encode_data(encoder, {"x": [value for value in values if value]})


def test_categorical_times_and_durations_match_across_types():
    encoder = build_column_encoder(np.array(DATETIMES[:2], "M8[ns]"), "category")
    times = [date(2024, 1, 1), pd.Timestamp("2024-01-02 08:00+01:00"), np.datetime64(DATETIMES[1])]
    assert encode_as_records(encoder, times) == [[(0, 1, 1)], [(0, 2, 1)], [(0, 2, 1)]]
    encoder = build_column_encoder(pd.Series(pd.to_timedelta([90, 30], "s")), "category")
    assert encode_as_records(encoder, [timedelta(seconds=30), 90]) == [[(0, 2, 1)], [(0, 1, 1)]]


def test_a_frame_with_numbered_columns_encodes_like_its_array():
    array = np.array([[1, 2], [2, 1]])
    encoder, _ = build_encoder_and_target(FrameSource(array, {"label": [0, 1]}))
    assert encode_data(encoder, pd.DataFrame(array)) == encode_data(encoder, array)


def test_leading_zeros_matter_only_if_the_training_column_had_them():
    text_encoder = build_column_encoder(["007", "7"])
    assert encode_as_records(text_encoder, ["007", 7]) == [[(0, 1, 1)], [(0, 2, 1)]]
    numeric_encoder = build_column_encoder([7, 8])
    assert encode_as_records(numeric_encoder, ["007", 7]) == [[(0, 1, 1)]] * 2


def test_long_ids_as_floats_match_unless_they_collide():
    ids = [*LONG_IDS, 2**64 - 5]
    encoder = build_column_encoder(np.array(ids, np.uint64), "category")
    assert encode_as_records(encoder, map(float, ids)) == encode_as_records(encoder, ids)
    assert encode_as_records(encoder, [ids[0] + 1]) == [[(0, 0, 1)]]
    encoder = build_column_encoder([10**18, 10**18 + 1], "category")
    with pytest.raises(DataError, match="matches several training ids"):
        encode_as_records(encoder, [float(10**18 + 1)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": [1]}, "no column 'x'; it has 'y'"),
        ({"x": ["tall"]}, "row 0: column 'x' holds 'tall', which is not a number"),
        ({"x": [1, [2, 3]]}, "row 1: column 'x' holds a list"),
        ({"x": 1.5}, "For one row, use predict_one"),
        ([{"x": 1}, 2], "A row is a int"),
        (np.ones(3), "Reshape your data"),
        (np.ones((3, 3)), "3 columns and no header"),
        (np.ones((3, 1), complex), "column 'x': Complex data"),
    ],
)
def test_rows_that_do_not_match_the_training_columns_are_rejected(data, message):
    with pytest.raises(DataError, match=message):
        encode_data(build_column_encoder([0.5, 1.5, 2.5]), data)
