"""A typed value has the feature of its text, in Parquet and in each library's reading of it."""

import io
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.encoded import build_encoder_and_target, encode_data, get_treatments, read_batches
from data.single_column import build_column_encoder, encode_as_records, make_labeled_table

from fieldwise.data.readers.columns.arrow_cells import convert_arrow_array
from fieldwise.data.readers.parquet_columns import iter_parquet_loaders
from fieldwise.errors import DataError

UUIDS = [UUID(bytes=np.random.default_rng(seed).bytes(16), version=4) for seed in range(3)]
TIMES = [datetime(2024, 1, 1 + 5 * index, 9 * index, 30, tzinfo=UTC) for index in range(3)]
DECIMALS = [Decimal("0.25"), Decimal("-1.50"), Decimal("300.00")]
MONTHS = ["2024-01", "2024-02", "1999-12"]
MAPS = [[("size", 1), ("new", None)], [("size", 2), ("new", 1)], [("new", 0)]]


def make_array(values, data_type=None):
    return pa.array([*values, None], data_type)


# An array that ends with a null, and the other values as text.
ARRAYS_AND_TEXTS = {
    "uuid": (make_array([value.bytes for value in UUIDS], pa.uuid()), list(map(str, UUIDS))),
    "fixed offset": (make_array(TIMES, pa.timestamp("us", "+05:30")), list(map(str, TIMES))),
    "date": (make_array([date(1969, 12, 31), date(2024, 2, 29)]), ["1969-12-31", "2024-02-29"]),
    "decimal": (make_array(DECIMALS, pa.decimal128(10, 2)), ["0.25", "-1.5", "300"]),
    "wide decimal": (make_array(DECIMALS, pa.decimal256(76, 38)), ["0.25", "-1.5", "300"]),
    "time": (make_array([time(0, 0), time(13, 45, 10)]), ["00:00:00", "13:45:10"]),
    "duration": (
        make_array([timedelta(seconds=1.5), timedelta(days=2, hours=1), timedelta(hours=-1)]),
        ["PT1.5S", "2 days 01:00:00", "-1 days +23:00:00"],
    ),
    "boolean": (make_array([True, False]), ["true", "false"]),
    "text": (make_array(["e\u0301", "b"]), ["é", "b"]),
    "list": (make_array([["a", "b"], ["b"]]), ["[a, b]", "[b]"]),
    "map": (
        make_array(MAPS, pa.map_(pa.string(), pa.int64())),
        ["[size=1]", "[size=2, new=1]", "[new=0]"],
    ),
    "period": (pa.array(pd.PeriodIndex([*MONTHS, None], freq="M").array), MONTHS),
}
TYPES_THAT_POLARS_LACKS = "fixed offset", "wide decimal"


@pytest.mark.parametrize("type_name", ARRAYS_AND_TEXTS)
def test_a_typed_value_has_the_feature_of_its_text(type_name, tmp_path):
    array, texts = ARRAYS_AND_TEXTS[type_name]
    texts = [*texts, None]
    encoder = build_column_encoder(texts * 12)
    expected = encode_data(encoder, {"x": texts})
    assert len(set(map(str, expected))) == len(texts)

    path = tmp_path / "rows.parquet"
    table = pa.table({"x": array})
    pq.write_table(table, path, row_group_size=2)
    forms = [path, table, pd.read_parquet(path), table.to_pandas(types_mapper=pd.ArrowDtype)]
    if type_name not in TYPES_THAT_POLARS_LACKS:
        forms.append(pl.read_parquet(path))
    for data in forms:
        assert encode_data(encoder, data) == expected, type(data)
    assert encode_data(encoder, table.slice(1)) == expected[1:]
    assert encode_as_records(encoder, pd.read_parquet(path)["x"].tolist()) == expected


def test_a_model_that_has_uuids_as_raw_bytes_keeps_their_features():
    raw_texts = [value.bytes.decode(errors="backslashreplace") for value in UUIDS]
    encoder = build_column_encoder(raw_texts * 2)  # The vocabulary that format 1 has.
    expected = [[(0, feature, 1.0)] for feature in (1, 2, 3)]
    values = [value.bytes for value in UUIDS]
    assert encode_data(encoder, pa.table({"x": pa.array(values, pa.uuid())})) == expected
    assert encode_as_records(encoder, values) == expected


def test_an_sql_interval_is_a_duration():
    table = pa.table({"x": pa.array([(1, 2, 3 * 10**9), None], pa.month_day_nano_interval())})
    assert read_batches(table)[0].read_column("x").to_strings() == [str(32 * 86_400 + 3), ""]


def test_elements_under_a_null_list_are_not_items():
    lists = pa.ListArray.from_arrays(
        [0, 1, 3, 4], [1, 2, 3, 4], mask=pa.array([False, True, False])
    )
    assert convert_arrow_array(lists).to_lists() == [["1"], [], ["4"]]


def test_a_categorical_dtype_is_a_category_in_every_library(tmp_path):
    versions = np.arange(40) / 10
    frame = pd.DataFrame(make_labeled_table(x=pd.Categorical(versions)))
    frame.to_parquet(tmp_path / "rows.parquet")
    texts = pl.Series(versions).cast(pl.String).cast(pl.Categorical)
    for data in frame, tmp_path / "rows.parquet", pa.table(frame), make_labeled_table(x=texts):
        assert get_treatments(data) == {"x": "category"}
    assert get_treatments(frame, columns={"x": "number"}) == {"x": "number"}
    assert get_treatments(make_labeled_table(x=versions)) == {"x": "number"}


def test_only_the_columns_that_are_read_are_decoded():
    file = io.BytesIO()
    pq.write_table(pa.table({"used": range(100), "unused": range(100)}), file)
    offset = pq.read_metadata(file).row_group(0).column(1).dictionary_page_offset
    file.getbuffer()[offset : offset + 20] = b"\xff" * 20
    (load_batch,) = iter_parquet_loaders(file, "rows.parquet")
    assert load_batch().read_numbers("used").tolist() == list(range(100))
    with pytest.raises(DataError, match="rows.parquet is a corrupt"):
        load_batch().read_column("unused")


def test_the_levels_of_an_unnamed_index_are_not_inputs(tmp_path):
    day = pd.DataFrame(make_labeled_table(site=list("abcd") * 5))
    frame = pd.concat([pd.concat([day, day], keys=["mon", "tue"])], keys=["2024"])
    frame.to_parquet(tmp_path / "rows.parquet")
    frame.to_csv(tmp_path / "rows.csv")
    paths = [tmp_path / "rows.parquet", tmp_path / "rows.csv"]
    for data in *paths, pl.read_parquet(paths[0]):
        assert get_treatments(data) == {"site": "category"}
    # Format 1 trained on the second level of a CSV file, as x1.
    days = {"x1": ["mon"] * 20 + ["tue"] * 20}
    encoder, _ = build_encoder_and_target(make_labeled_table(**days))
    assert encode_data(encoder, paths[1]) == encode_data(encoder, days)
