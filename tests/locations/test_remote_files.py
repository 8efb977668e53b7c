"""URLs in Python and in the commands, on memory:// and on an HTTP server on loopback."""

import gzip
import io
import json
import sys
import threading
import traceback
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import polars as pl
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_allclose, assert_array_equal

import fieldwise
from fieldwise.data.readers import files
from fieldwise.errors import DataError, FieldwiseError, MissingExtraError, ModelFileError
from fieldwise.locations.remote_file import RemoteFile

FAST_OPTIONS = "--solver", "sgd", "--epochs", 1, "--threads", 1, "--effort", 0.01, "-q"


def convert_to_parquet(frame):
    buffer = io.BytesIO()
    frame.write_parquet(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "convert",
    [
        convert_to_parquet,
        lambda frame: frame.write_csv().encode(),
        lambda frame: gzip.compress(frame.write_ndjson().encode()),
    ],
    ids=["parquet", "csv", "json.gz"],
)
def test_a_file_of_many_blocks_gives_the_scores_of_its_rows(
    convert, memory, models, clicks, monkeypatch
):
    monkeypatch.setattr(files, "PREFETCH_BYTES", 100)
    monkeypatch.setattr(RemoteFile, "BLOCK_BYTES", 64)
    memory.pipe("/logs/rows", convert(clicks))
    for url in "memory://logs/rows", "memory://logs/", "memory://logs/r?w*":
        assert_array_equal(models[0].predict(url), models[0].predict(clicks))


def test_a_lost_connection_is_not_reported_as_corruption(memory, models, clicks, monkeypatch):
    class FailingFile(io.BufferedReader):
        def read(self, size):
            if self.tell():
                raise ConnectionResetError("Connection reset")
            return super().read(size)

    content = gzip.compress(clicks.write_csv().encode())
    memory.pipe("/rows", content)
    monkeypatch.setattr(files, "PREFETCH_BYTES", len(content) - 20)
    monkeypatch.setattr(MemoryFileSystem, "open", lambda *_, **__: FailingFile(io.BytesIO(content)))
    with pytest.raises(
        DataError, match="Cannot read memory://rows: Connection reset. Check the URL"
    ):
        models[0].predict("memory://rows")


def test_the_commands_read_and_write_urls(cli, memory, clicks, tmp_path):
    clicks.write_csv(tmp_path / "rows.csv")
    memory.pipe("/rows.csv", (tmp_path / "rows.csv").read_bytes())
    cli("train", tmp_path / "rows.csv", "-o", tmp_path / "m.fw", *FAST_OPTIONS)
    cli("train", "memory://rows.csv", "-o", "memory://m.fw", *FAST_OPTIONS, "--checkpoint-every", 0)
    expected = fieldwise.load(tmp_path / "m.fw").predict(clicks)
    cli("predict", "memory://m.fw", "memory://rows.csv", "-o", "memory://scores.parquet")
    assert_array_equal(pl.read_parquet(memory.cat("/scores.parquet"))["score"], expected)
    cli("export", "memory://m.fw", "-o", "memory://small.fw", "--bits", 16)
    assert_allclose(fieldwise.load("memory://small.fw", True).predict(clicks), expected, atol=1e-3)
    update = "train", "memory://rows.csv", "--resume", "memory://m.fw", "--threads", 1, "-o"
    cli(*update, "memory://m.fw")
    description = json.loads(cli("info", "memory://m.fw", "--json"))
    assert (description["updates"], description["bytes"]) == (1, memory.size("/m.fw"))
    assert "also an input" in cli(*update, "memory://rows.csv", ok=False)
    assert memory.find("/") == ["/m.fw", "/rows.csv", "/scores.parquet", "/small.fw"]


def test_a_failed_upload_leaves_the_old_file_and_nothing_else(memory, models, monkeypatch):
    def write_half_and_fail(self, local_path, path):
        self.pipe_file(path, b"half")
        raise TimeoutError("Timed out")

    models[0].save("memory://m.fw")
    monkeypatch.setattr(MemoryFileSystem, "put_file", write_half_and_fail)
    with pytest.raises(FieldwiseError, match="Cannot write memory://m.fw: Timed out"):
        models[1].save("memory://m.fw")
    assert memory.cat(memory.find("/")) == {"/m.fw": models[0].to_bytes()}


def test_an_update_does_not_overwrite_another(memory, models, clicks):
    models[0].save("memory://m.fw")
    estimator = fieldwise.FFMClassifier.load("memory://m.fw").set_params(n_jobs=1)
    estimator.partial_fit(clicks.drop("label"), clicks["label"])
    models[1].save("memory://m.fw")
    with pytest.raises(ModelFileError, match="was replaced"):
        estimator.save("memory://m.fw")


def test_a_missing_driver_gets_the_command_that_installs_it(models, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    for use_url in fieldwise.load, models[0].save, models[0].predict:
        with pytest.raises(MissingExtraError, match=r"gs://bucket/a .* pip install gcsfs$"):
            use_url("gs://bucket/a")
    with pytest.raises(DataError, match="Protocol not known: s33"):
        models[0].predict("s33://bucket/a")


def test_a_message_of_the_driver_cannot_reveal_a_secret(memory, models, monkeypatch):
    def raise_with_path(self, path, *_, **__):
        raise RuntimeError(path.upper())

    url = "memory://user:hunter2@host/a?token=hunter2"
    monkeypatch.setattr(MemoryFileSystem, "info", raise_with_path)
    monkeypatch.setattr(MemoryFileSystem, "_open", raise_with_path)
    for use_url in fieldwise.load, models[0].save, models[0].predict:
        with pytest.raises(FieldwiseError, match=r"memory://\*\*\*@host/a\?\*\*\*") as caught:
            use_url(url)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value)).lower()


def test_a_signed_http_url_is_read_from_a_server_without_ranges(cli, models, clicks, tmp_path):
    class QuietHandler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    clicks.write_parquet(tmp_path / "rows")
    models[0].save(tmp_path / "m.fw")
    with HTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            get_url = f"http://127.0.0.1:{server.server_port}/{{}}?signature=secret".format
            scores = fieldwise.load(get_url("m.fw")).predict(get_url("rows"))
            cli("train", get_url("rows"), "-o", tmp_path / "new.fw", *FAST_OPTIONS)
            messages = [
                cli("info", get_url("absent"), ok=False),
                cli("info", get_url("rows"), ok=False),
                cli("export", get_url("m.fw"), "-o", get_url("small.fw"), ok=False),
            ]
        finally:
            server.shutdown()
    assert_array_equal(scores, models[0].predict(clicks))
    assert b"secret" not in (tmp_path / "new.fw").read_bytes()
    causes = "No such file", "not a fieldwise model", "can only be read"
    assert all(cause in text and "secret" not in text for cause, text in zip(causes, messages))


def test_a_model_is_saved_to_a_file_object_and_loaded_from_one_or_from_bytes(models, clicks):
    buffer = io.BytesIO()
    models[0].save(buffer)
    content = buffer.getvalue()
    assert content == models[0].to_bytes()
    after_prefix = io.BytesIO(b"prefix" + content)
    after_prefix.seek(len("prefix"))
    compressed = gzip.open(io.BytesIO(gzip.compress(content)))  # noqa: SIM115
    for given in content, bytearray(content), memoryview(content), after_prefix, compressed:
        assert_array_equal(fieldwise.load(given).predict(clicks), models[0].predict(clicks))
    output = io.BytesIO()
    fieldwise.FFMClassifier.load(content).save(output)
    assert output.getvalue() == content
    with pytest.raises(ModelFileError, match=r"seek\(0\)"):
        fieldwise.load(buffer)
    with pytest.raises(ModelFileError, match="^The file object is damaged: it is truncated"):
        fieldwise.load(io.BytesIO(content[:-1]))
    for use_file in fieldwise.load, models[0].save:
        with pytest.raises(TypeError, match="text mode"):
            use_file(io.StringIO())
        with pytest.raises(TypeError, match="expected a path"):
            use_file(None)
