"""The output of commands to terminals, descriptors, private files and full disks."""

import io
import os
import stat
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fieldwise
from fieldwise.cli import table_writer
from fieldwise.data.encoding.store import SpillFile
from fieldwise.errors import FieldwiseError, FieldwiseWarning
from fieldwise.progress import ConsoleObserver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux")

CONTROL_TEXT = "a\x1b[2J\x07\x9b1m\u202eb"
ESCAPED_TEXT = r"a\x1b[2J\x07\x9b1m\u202eb"
PREDICT = "predict", "model.fw", "rows.csv"
RECOMMEND = "recommend", "model.fw", "users.csv", "--items", "items.csv"


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    rows = {"user_id": rng.integers(5, size=200), "item_id": rng.integers(5, size=200)}
    options = {"solver": "sgd", "max_epochs": 1, "learning_rate": 0.1, "l2": 1.0, "n_jobs": 1}
    return fieldwise.FFMClassifier(**options).fit(rows, rng.integers(2, size=200)).model_


@pytest.fixture(autouse=True)
def working_directory(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.fw")
    rows = pl.DataFrame({"user_id": [1, 2], "item_id": [1, 2], "label": [0, 1]})
    rows = rows.with_columns(pl.lit(CONTROL_TEXT).alias(CONTROL_TEXT))
    rows.write_csv("rows.csv")
    rows.select("user_id").write_csv("users.csv")
    rows.drop("user_id").write_csv("items.csv")


def read_until_closed(descriptor):
    output = b""
    with suppress(OSError), open(descriptor, "rb", buffering=0) as file:  # EIO ends the output.
        while chunk := file.read(1 << 16):
            output += chunk
    return output.decode()


@pytest.mark.parametrize(
    "arguments",
    [
        (*PREDICT, "--keep", CONTROL_TEXT),
        (*PREDICT, "--keep", CONTROL_TEXT, "-o", "/dev/fd/{descriptor}"),
        (*RECOMMEND, "-o", "{device}"),
        ("evaluate", "model.fw", "rows.csv", "--by", CONTROL_TEXT),
    ],
    ids=["standard output", "descriptor", "device", "printed table"],
)
def test_a_terminal_gets_no_control_characters(arguments, cli, monkeypatch):
    controller, terminal = os.openpty()
    paths = {"descriptor": terminal, "device": os.ttyname(terminal)}
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read_until_closed, controller)
        with open(terminal, "w") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            cli(*(argument.format(**paths) for argument in arguments))
    assert ESCAPED_TEXT in reader.result()
    assert reader.result().replace("\r\n", "").isprintable()


def test_a_pipe_gets_the_exact_cells(cli):
    assert cli(*PREDICT, "--keep", CONTROL_TEXT).count(CONTROL_TEXT) == 3


def test_progress_messages_are_escaped(capsys):
    ConsoleObserver().on_message(CONTROL_TEXT)
    assert capsys.readouterr().err == f"{ESCAPED_TEXT}\n"


def test_messages_escape_file_names(cli):
    Path("parts").mkdir()
    Path("parts", CONTROL_TEXT).touch()
    assert f"parts/{ESCAPED_TEXT} is empty" in cli("predict", "model.fw", "parts", ok=False)
    assert str(FieldwiseError(CONTROL_TEXT)) == str(FieldwiseWarning(CONTROL_TEXT)) == ESCAPED_TEXT


@pytest.mark.parametrize("command", [PREDICT, RECOMMEND])
@pytest.mark.parametrize("file_name", ["out.csv", "out.parquet"])
def test_a_table_is_as_private_as_its_model(command, file_name, cli):
    os.chmod("model.fw", 0o600)
    cli(*command, "-o", file_name)
    assert stat.S_IMODE(os.stat(file_name).st_mode) == 0o600


def test_a_table_has_no_file_until_its_rows_are_computed(monkeypatch):
    monkeypatch.setattr(table_writer, "MAX_BUFFERED_BYTES", 1)
    expected_names = set(os.listdir())

    def iter_frames():
        yield pl.DataFrame({"score": [0.5]})
        assert set(os.listdir()) == expected_names

    table_writer.write_table(iter_frames(), Path("out.csv"))
    assert Path("out.csv").read_text() == "score\n0.5\n"


def test_a_model_on_standard_output_is_not_mixed_with_messages(cli):
    options = "--solver sgd --epochs 1 --learning-rate 0.1 --l2 1 --threads 1 -q"
    original_descriptor = os.dup(1)
    try:
        with open("out.fw", "wb") as file:
            os.dup2(file.fileno(), 1)
        assert cli("train", "rows.csv", "-o", "/dev/stdout", *options.split()) == ""
    finally:
        os.dup2(original_descriptor, 1)
        os.close(original_descriptor)
    assert fieldwise.load("out.fw").target.column == "label"


@contextmanager
def limit_file_size(n_bytes):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)  # An import would truncate its .pyc file.
        resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("buffered_bytes", [1, 1 << 24])
@pytest.mark.parametrize("file_name", ["out.csv", "out.tsv", "out.parquet"])
def test_a_full_disk_gives_a_plain_error_for_a_table(file_name, buffered_bytes, monkeypatch):
    monkeypatch.setattr(table_writer, "MAX_BUFFERED_BYTES", buffered_bytes)
    expected_names = set(os.listdir())
    frame = pl.DataFrame({"score": np.random.default_rng(0).random(10_000)})
    message = f"^Cannot write {file_name}: File too large. Choose another path"
    with pytest.raises(FieldwiseError, match=message), limit_file_size(100):
        table_writer.write_table([frame], Path(file_name))
    assert set(os.listdir()) == expected_names


@pytest.mark.parametrize("file_name", ["out.fw", "out.onnx"])
def test_a_full_disk_gives_a_plain_error_for_a_model(file_name, cli):
    if file_name.endswith(".onnx"):
        pytest.importorskip("onnx")
    with limit_file_size(100):
        message = cli("export", "model.fw", "-o", file_name, ok=False)
    assert message.startswith(f"Error: Cannot write {file_name}: File too large. Choose")


@pytest.mark.parametrize("arguments", [PREDICT, ("info", "model.fw"), ("--help",)])
def test_a_full_disk_gives_a_plain_error_for_standard_output(arguments, cli, monkeypatch):
    with open("/dev/full", "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        message = cli(*arguments, ok=False)
    assert message.startswith("Error: Cannot write standard output: No space left on device.")


def test_a_full_temporary_directory_gives_a_plain_error(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(table_writer, "MAX_BUFFERED_BYTES", 1)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"user_id,item_id\n1,1\n")))
    expected = f"Cannot write temporary data to {tmp_path}: File too large. Set TMPDIR"
    with limit_file_size(10):
        assert expected in cli("predict", "model.fw", "-", ok=False)
        assert expected in cli(*PREDICT, ok=False)
        with pytest.raises(FieldwiseError, match="Set TMPDIR"):
            SpillFile().append([np.zeros(10)])
