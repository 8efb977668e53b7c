import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from fieldwise.locations.paths import parse_location


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://bucket/day=2024-01-0?/hour=1", "s3://bucket/day=2024-01-0?/hour=1"),
        ("hf://datasets/a/b@main/c.csv", "hf://datasets/a/b@main/c.csv"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("sftp://user:secret@host:22/a", "sftp://***@host:22/a"),
        ("s3://key:se/cr@et@bucket/a", "s3://***@bucket/a"),
        ("https://secret@host/a?secret#secret", "https://***@host/a?***"),
        ("https://user:se?cret@host/a", "https://***"),
        ("zip://a::b.zip", "zip://a::b.zip"),
        ("ftp://user:se::cret@[::1]/a", "ftp://***@[::1]/a"),
        ("az://container/a?sv=1&sig=secret", "az://container/a?***"),
        ("zip://a::simplecache::ftp://u:secret@h/b", "zip://a::simplecache::ftp://***@h/b"),
    ],
)
def test_the_text_of_a_url_has_no_secret(url, expected):
    location = pickle.loads(pickle.dumps(parse_location(url)))
    assert (str(location), location.url) == (expected, url)
    assert expected in repr(location)


def test_a_sibling_keeps_the_credentials_and_the_query():
    location = parse_location("az://user:secret@host/a/m.fw?sig=x/y")
    assert location.with_suffix(".json").url == "az://user:secret@host/a/m.json?sig=x/y"


@pytest.mark.parametrize("path", ["a::b.csv", "day=1/a:b", "C://data"])
def test_other_text_is_a_local_path(path):
    assert parse_location(path) == Path(path)


def test_a_file_url_is_a_local_path(tmp_path):
    assert parse_location((tmp_path / "a b.csv").as_uri()) == tmp_path / "a b.csv"


def test_local_paths_do_not_import_fsspec(tmp_path):
    program = """
import sys
import fieldwise.cli.main
from fieldwise.data.readers.partitions.listing import list_data_files
from fieldwise.system import atomic_write
with atomic_write("a.csv") as path:
    path.write_text("label,a")
list_data_files(["a.csv", "*.csv", "."])
assert "fsspec" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
