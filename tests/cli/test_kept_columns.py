"""`predict --keep` returns values and types unchanged."""

import csv
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from random_models import fit_random_model

UUID_VALUE = UUID("12345678-9abc-4ef0-9234-56789abcdef0")
TIME = datetime(2024, 1, 31, tzinfo=UTC)
ARRAYS_AND_TEXTS = {
    "uuid": (pa.array([UUID_VALUE.bytes], pa.uuid()), str(UUID_VALUE)),
    "zoned": (pa.array([TIME], pa.timestamp("ms", "+05:30")), "2024-01-31 05:30:00.000+0530"),
    "decimal": (pa.array([Decimal("1.50")], pa.decimal256(50, 2)), "1.50"),
    "duration": (pa.array([timedelta(minutes=90)]), "PT1H30M"),
    "period": (pa.array(pd.PeriodIndex(["2024-01"], freq="M").array), "2024-01"),
    "struct": (pa.array([{"age": 7}]), '{"age": 7}'),
    "map": (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), '{"a": 1}'),
    "lists": (pa.array([[[1], [2]]]), "[[1], [2]]"),
}


@pytest.fixture(scope="module")
def model():
    return fit_random_model({"ad": ["a", "b"] * 10, "label": [0, 1] * 10})


@pytest.fixture(autouse=True)
def working_directory(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.fw")


def test_typed_columns_keep_their_types_in_parquet_and_their_values_in_csv(cli):
    arrays = {name: array for name, (array, _) in ARRAYS_AND_TEXTS.items()}
    pq.write_table(pa.table({"ad": ["a"], **arrays}), "rows.parquet")
    command = "predict", "model.fw", "rows.parquet", "--keep", ",".join([*arrays, "struct.age"])
    cli(*command, "-o", "scores.parquet")
    scores = pq.read_table("scores.parquet")
    assert scores.select(list(arrays)).equals(pq.read_table("rows.parquet", columns=list(arrays)))
    (row,) = csv.DictReader(cli(*command).splitlines())
    del row["score"]
    assert row == {name: text for name, (_, text) in ARRAYS_AND_TEXTS.items()} | {"struct.age": "7"}


def test_files_with_different_types_get_one_that_holds_all_values(cli):
    first = {"price": 1, "sku": 1, "coupon": None, "long": 2**60 + 1}
    second = {"price": 2.75, "sku": "007", "coupon": "x", "long": 0.5}
    for name, row in ("1.parquet", first), ("2.parquet", second):
        pq.write_table(pa.Table.from_pylist([{"ad": "a", **row}]), name)
    cli(
        "predict",
        "model.fw",
        "1.parquet",
        "2.parquet",
        "--keep",
        ",".join(first),
        "-o",
        "o.parquet",
    )
    assert pq.read_table("o.parquet", columns=list(first)).to_pydict() == {
        "price": [1, 2.75],
        "sku": ["1", "007"],
        "coupon": [None, "x"],
        "long": [str(2**60 + 1), "0.5"],
    }


def test_json_values_keep_their_types(cli):
    rows = [
        {"id": 2**63, "price": 1, "new": True, "tags": [1, 2], "user": {"age": 7}, "mixed": 1},
        {"id": 2, "price": 2.5, "new": False, "tags": [], "user": None, "mixed": "007"},
    ]
    Path("rows.jsonl").write_text("\n".join(json.dumps({"ad": "a", **row}) for row in rows))
    command = "predict", "model.fw", "rows.jsonl", "--keep", ",".join(rows[0])
    cli(*command, "-o", "scores.parquet")
    actual = pq.read_table("scores.parquet", columns=list(rows[0])).to_pylist()
    assert actual == [rows[0] | {"mixed": "1"}, rows[1]]
    first_row = list(csv.reader(cli(*command).splitlines()))[1]
    assert first_row[:-1] == [str(2**63), "1", "true", "1|2", '{"age": 7}', "1"]
