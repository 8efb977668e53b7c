"""Files of an HTTP server on loopback, with and without ranges."""

import gzip
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from data.sample_files import set_chunk_size
from numpy.testing import assert_array_equal

from fieldwise.data.readers import text
from fieldwise.errors import DataError
from fieldwise.locations import http_file


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, byte_range = self.server, self.headers["Range"]
        content = server.content
        server.ranges.append(byte_range)
        if is_partial := byte_range and server.accepts_ranges:
            start, end = map(int, byte_range.removeprefix("bytes=").split("-"))
            content = content[start : end + 1]
        self.send_response(206 if is_partial else 200)
        self.send_header("Content-Length", str(len(content) + server.n_lost_bytes))
        self.end_headers()
        self.wfile.write(content)

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """Its `content` is larger than the bytes that a client keeps in memory."""
    monkeypatch.setattr(text, "HEAD_SIZE", 500)
    monkeypatch.setattr(http_file, "MAX_HEAD_BYTES", 20_000)
    monkeypatch.setattr(http_file, "COPY_CHUNK_BYTES", 1000)
    set_chunk_size(monkeypatch, 50_000)
    copy_to_temporary_file = http_file.copy_to_temporary_file

    def count_copy(stream, owner):
        server.copy_count += 1
        return copy_to_temporary_file(stream, owner)

    monkeypatch.setattr(http_file, "copy_to_temporary_file", count_copy)
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/rows"
        server.ranges, server.accepts_ranges = [], False
        server.copy_count = server.n_lost_bytes = 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def rows(clicks):
    return clicks.sample(20_000, with_replacement=True, seed=0)


def write_bytes(write, **options):
    buffer = io.BytesIO()
    write(buffer, **options)
    return buffer.getvalue()


SEQUENTIAL_FORMATS = {
    "csv": lambda rows: rows.write_csv().encode(),
    "gzip": lambda rows: gzip.compress(rows.write_csv().encode(), 1),
    "json": lambda rows: json.dumps(rows.to_dicts(), indent=0).encode(),
    "arrow stream": lambda rows: write_bytes(rows.write_ipc_stream),
}


@pytest.mark.parametrize("convert", SEQUENTIAL_FORMATS.values(), ids=SEQUENTIAL_FORMATS)
def test_a_sequential_format_takes_one_response_and_no_copy(convert, server, rows, models):
    server.content = convert(rows)
    assert len(server.content) > 2 * http_file.MAX_HEAD_BYTES
    assert_array_equal(models[0].predict(server.url), models[0].predict(rows))
    assert (server.ranges, server.copy_count) == ([None], 0)


@pytest.mark.parametrize("accepts_ranges", [True, False])
def test_parquet_is_copied_only_if_the_server_ignores_ranges(accepts_ranges, server, rows, models):
    server.content = write_bytes(rows.write_parquet, compression="uncompressed", row_group_size=500)
    server.accepts_ranges = accepts_ranges
    assert_array_equal(models[0].predict(server.url), models[0].predict(rows))
    assert server.copy_count == (not accepts_ranges)


def test_a_response_that_ends_early_is_an_error(server, rows, models):
    server.content, server.n_lost_bytes = rows.write_csv().encode(), 100
    with pytest.raises(DataError, match="Cannot read http://.*Check the URL"):
        models[0].predict(server.url)
