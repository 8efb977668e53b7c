"""Partitioned data sets, as other tools write them."""

import gzip
import json
from datetime import date

import polars as pl
import pytest
from data.encoded import encode_training_data, read_batches
from numpy.testing import assert_array_equal

import fieldwise
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.errors import DataError

CITIES = ["Oslo", "São Paulo", "a/b=c%20+d", None]
TABLE = pl.DataFrame(
    {
        "label": [0, 1, 1] * 8,
        "item": [f"i{index}" for index in range(24)],
        "city": CITIES * 6,
        "day": [date(2024, 1, 31)] * 12 + [date(2024, 2, 1)] * 12,
    }
)


def write_files(directory, contents):
    for name, content in contents.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pl.DataFrame):
            content.write_parquet(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def read_rows(data):
    return InMemoryTable(data, "").frame.to_dicts()


def write_with_duckdb(directory):
    import duckdb

    connection = duckdb.connect(config={"threads": 1})
    connection.register("clicks", TABLE.to_arrow())
    connection.execute(f"COPY clicks TO '{directory}' (FORMAT parquet, PARTITION_BY (city, day))")


@pytest.mark.parametrize(
    "write",
    [
        lambda path: TABLE.write_parquet(path, partition_by=["city", "day"]),
        lambda path: (
            TABLE.with_columns(pl.col("day").cast(str))
            .to_pandas()
            .to_parquet(path, partition_cols=["city", "day"])
        ),
        write_with_duckdb,
    ],
    ids=["polars", "pandas", "duckdb"],
)
def test_directories_become_columns(write, tmp_path):
    write(tmp_path / "log")
    shell_expansion = sorted(tmp_path.glob("log/*/*/*"))
    patterns = "log", "log/city=*", "log/**", "log/**/*.parquet"
    for data in [*(tmp_path / pattern for pattern in patterns), shell_expansion]:
        rows = sorted(read_rows(data), key=lambda row: int(row["item"][1:]))
        assert rows == TABLE.to_dicts()
    assert encode_training_data(tmp_path / "log") == encode_training_data(
        read_rows(tmp_path / "log")
    )


def test_markers_checksums_and_empty_parts_are_skipped(tmp_path):
    contents = {
        "_SUCCESS": "",
        "_temporary/0/_day=1/part-0": "a\n9\n",
        "_day=2/.part-0.crc": b"\xff",
        "_day=2/_committed_12": "{}",
        "_day=2/part-0": "",
        "_day=2/part-1.gz": gzip.compress(b""),
        "_day=2/part-2": pl.DataFrame(schema={"a": int}),
        "_day=2/part-3": "a\nx\n",
        "_day=2/part-3.crc": b"\xff",
        "_day=10/part-0": "a\ny\n",
    }
    write_files(tmp_path, contents)
    for pattern in "", "*", "**/*":
        source = fieldwise.scan_files(tmp_path / pattern, header=True)
        assert read_rows(source) == [{"a": "x", "_day": 2}, {"a": "y", "_day": 10}]
    with pytest.raises(DataError, match="is empty"):
        read_rows(tmp_path / "_day=2/part-0")


@pytest.mark.parametrize("file_format", ["parquet", "csv", "ndjson"])
def test_parts_may_differ_in_order_width_and_added_columns(file_format, tmp_path):
    parts = [
        pl.DataFrame({"label": [0, 1], "item_id": pl.Series([1, 2], dtype=pl.Int8)}),
        pl.DataFrame({"price": [0.5, 1.5], "item_id": [2, 2**40], "label": [1, 0]}),
        pl.DataFrame({"item_id": [1, 1], "label": [1, 0]}),
    ]
    for index, part in enumerate(parts):
        (tmp_path / f"slot={index}").mkdir()
        getattr(part, f"write_{file_format}")(tmp_path / f"slot={index}" / "part")
    slots = pl.Series("slot", [0, 0, 1, 1, 2, 2])
    expected = pl.concat(parts, how="diagonal_relaxed").with_columns(slots)
    assert read_rows(tmp_path) == expected.to_dicts()
    assert encode_training_data(tmp_path) == encode_training_data(expected)


def test_an_unrelated_file_gets_no_columns_of_the_parts(tmp_path):
    write_files(tmp_path, {"1": pl.DataFrame({"a": [1]}), "2": pl.DataFrame({"b": [1]})})
    assert [batch.names for batch in read_batches(tmp_path)] == [["a"], ["b"]]


def test_parts_without_a_header_get_their_keys(tmp_path):
    write_files(tmp_path, {"c=a/part-0": "0,5,7\n1,6,7\n", "c=b/part-0": "1,5,8\n0,6,8\n"})
    table = {"label": [0, 1, 1, 0], "x1": [5, 6, 5, 6], "x2": [7, 7, 8, 8], "c": list("aabb")}
    assert encode_training_data(tmp_path) == encode_training_data(table)


def test_a_key_in_the_given_path_is_scored_but_not_trained_on(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.write_parquet("run=1/log", partition_by="day")
    for path in tmp_path.rglob("*.parquet"):
        pl.read_parquet(path, hive_partitioning=False).drop("day").write_parquet(path)
    options = "-o", "m.fw", "--threads", 1, "--epochs", 1, "--effort", 0.01
    cli("train", "run=1/log", "--valid", "run=1/log/day=2024-02-01", *options)
    model = fieldwise.load("m.fw")
    assert list(model.encoder.training_columns) == ["item", "city", "day"]
    assert model.training["validation_rows"] == 12
    assert_array_equal(model.predict("run=1/log/day=2024-02-01"), model.predict(TABLE[12:]))
    cli("train", "run=1/log/day=2024-02-01", "--resume", "m.fw", "-o", "m.fw", "--threads", 1)

    where = "--where", "day=latest"
    assert json.loads(cli("evaluate", "m.fw", "run=1/log", *where, "--json"))["rows"] == 12
    lines = cli("predict", "m.fw", "run=1/log", *where, "--keep", "day").splitlines()
    assert [line.split(",")[0] for line in lines] == ["day"] + ["2024-02-01"] * 12


@pytest.mark.parametrize(
    "command",
    [
        "train log -o new.fw",
        "compare log",
        "predict m.fw log",
        "evaluate m.fw log",
        "report m.fw log",
        "recommend m.fw log --items log",
        "similar m.fw 1 --items log",
    ],
)
def test_every_command_that_reads_data_takes_where(command, cli, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    model = (request.config.rootpath / "tests/fixtures/format1_table.fw").read_bytes()
    write_files(tmp_path, {"log/day=1/part": "", "m.fw": model})
    message = cli(*command.split(), "--where", "day=2", ok=False)
    assert "No partition of log meets --where: 'day' is from '1' to '1'" in message
