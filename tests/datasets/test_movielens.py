import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest

from fieldwise import DataError
from fieldwise.datasets import load_movielens

FILE_CONTENTS = {
    "u.data": "2\t1\t4\t880000000\n1\t2\t3\t880000060\n",
    "u.user": "1|31|F|baker|01234\n2|45|M|pilot|T8H1N\n",
    "u.item": '1|Été "bleu" (1994)|05-Mar-1994||link|0|1|0|0|0|1' + "|0" * 13 + "\n"
    "2|unknown||||1" + "|0" * 18 + "\n",
}


class MockResponse(NamedTuple):
    body: bytes
    status: int = 200
    missing_bytes: int = 0  # Content-Length exceeds the body by this much.


def build_archive(file_contents):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in file_contents.items():
            archive.writestr(f"ml-100k/{name}", text.encode("latin-1"))
    return buffer.getvalue()


class MockRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        response = self.server.response
        self.send_response(response.status)
        self.send_header("Content-Length", len(response.body) + response.missing_bytes)
        self.end_headers()
        self.wfile.write(response.body)


@pytest.fixture
def mock_server(tmp_path, monkeypatch):
    """A loopback server that sends its `response`. The home directory becomes `tmp_path`."""
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), MockRequestHandler) as server:
        server.request_count = 0
        server.url = f"http://127.0.0.1:{server.server_port}/ml-100k.zip"
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_the_archive_is_downloaded_once(mock_server):
    mock_server.response = MockResponse(build_archive(FILE_CONTENTS))
    assert load_movielens(url=mock_server.url).rows() == [
        (2, 1, 4, 880000000, 1),
        (1, 2, 3, 880000060, 0),
    ]
    assert [row[5:] for row in load_movielens(side=True, url=mock_server.url).rows()] == [
        (45, "M", "pilot", "T8H1N", 'Été "bleu" (1994)', 1994, ["Action", "Comedy"]),
        (31, "F", "baker", "01234", "unknown", None, ["unknown"]),
    ]
    assert mock_server.request_count == 1


@pytest.mark.parametrize(
    "response",
    [
        pytest.param(MockResponse(b"", status=404), id="not found"),
        pytest.param(MockResponse(b"<html>"), id="not an archive"),
        pytest.param(MockResponse(b"PK", missing_bytes=99), id="truncated"),
        pytest.param(MockResponse(build_archive({"u.data": ""})), id="missing files"),
    ],
)
def test_a_failed_download_raises_and_writes_no_file(response, mock_server, tmp_path):
    mock_server.response = response
    with pytest.raises(DataError, match="Cannot download .* pass its directory"):
        load_movielens(url=mock_server.url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(None, id="missing"),
        pytest.param("", id="empty"),
        pytest.param("1\t2\t3\t4\n1\t2", id="truncated"),
        pytest.param("user\titem\trating\ttime\n", id="not integers"),
    ],
)
def test_an_invalid_ratings_file_is_rejected(content, tmp_path):
    if content is not None:
        (tmp_path / "u.data").write_text(content)
    with pytest.raises(DataError, match="u.data"):
        load_movielens(tmp_path)


def test_the_published_files_load(shared):
    ratings = load_movielens(shared / "ml-100k", side=True)
    assert len(ratings) == 100_000
    assert ratings["user_id"].n_unique() == 943
    assert ratings["genres"].list.len().min() == 1
