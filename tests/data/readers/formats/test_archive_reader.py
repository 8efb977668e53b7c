"""Zip and tar archives: their members, corruption and limits."""

import gzip
import lzma

import pytest
from data.archives import pack_tar, pack_zip
from data.encoded import read_batches, write_file
from data.sample_files import (
    CSV_TEXT,
    ROWS,
    assert_equivalent_to_sample_table,
    assert_file_is_rejected,
    convert_csv_to_parquet,
    format_csv,
)

from fieldwise.data.readers.formats import extraction
from fieldwise.limits import MAX_ARCHIVE_DEPTH

TABLE = CSV_TEXT.encode()
PARTS = format_csv(ROWS[:25]).encode(), format_csv(ROWS[25:]).encode()


def pack_tar_gz(members):
    return gzip.compress(pack_tar(members), 6)


MEMBER_VARIANTS = {
    "documents and hidden files": {
        "./data/README.txt": b"Clicks, by day\n",
        "__MACOSX/data/._t.csv": b"\0\5",
        "./data/t.csv": TABLE,
    },
    "unsorted parts": {"p-2.csv.xz": lzma.compress(PARTS[1]), "p-1.csv": PARTS[0], "p-3.csv": b""},
    "parts with unlike names": {"april.csv": PARTS[0], "may.csv": PARTS[1]},
    "inner archive": {"inner.zip": pack_zip({"t.csv": TABLE})},
}


@pytest.mark.parametrize("pack", [pack_zip, pack_tar, pack_tar_gz])
@pytest.mark.parametrize("variant", MEMBER_VARIANTS)
def test_archive_gives_the_rows_of_its_table(variant, pack, tmp_path):
    assert_equivalent_to_sample_table(tmp_path, pack(MEMBER_VARIANTS[variant]))


@pytest.mark.parametrize("pack", [gzip.compress, lambda content: pack_zip({"t": content})])
def test_parquet_may_be_compressed_or_archived(pack, tmp_path):
    assert_equivalent_to_sample_table(tmp_path, pack(convert_csv_to_parquet(CSV_TEXT)))


def test_partition_directories_in_an_archive_are_columns(tmp_path):
    content = pack_zip({f"log/hour={hour}/part.csv": b"label,ad\n1,a\n" for hour in (10, 2)})
    batches = read_batches(write_file(tmp_path, content))
    assert [batch.read_column("hour").to_strings() for batch in batches] == [["2"], ["10"]]


@pytest.mark.parametrize("pack", [pack_zip, pack_tar])
def test_member_names_are_never_written_to(pack, tmp_path, monkeypatch):
    directory = tmp_path / "inputs"
    directory.mkdir()
    monkeypatch.chdir(directory)
    content = pack({f"../../{tmp_path.name}/1.csv": PARTS[0], str(tmp_path / "2.csv"): PARTS[1]})
    assert sum(map(len, read_batches(write_file(directory, content)))) == len(ROWS)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["inputs", "rows.txt"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a.csv": TABLE, "b.csv": b"id,title\n1,x\n"}, "different tables: 'a.csv', 'b.csv'"),
        ({"train.csv": TABLE, "test.csv": TABLE}, "different tables: 'test.csv', 'train.csv'"),
        ({"README.md": b"Hello"}, "no data file"),
        ({"[Content_Types].xml": b"", "xl/workbook.xml": b""}, "is a workbook"),
        ({"t.csv": TABLE + b"1,2\n"}, "/t.csv, line 42: 2 cells"),
    ],
)
def test_archive_that_is_not_one_valid_table_is_rejected(members, message, tmp_path):
    assert_file_is_rejected(tmp_path, pack_zip(members), message)


def test_suggested_url_selects_a_member(tmp_path):
    write_file(tmp_path, pack_tar_gz({"train.csv": PARTS[0], "test.csv": PARTS[1]}), "t.tar.gz")
    assert sum(map(len, read_batches(f"tar://train.csv::{tmp_path}/t.tar.gz"))) == 25


def test_corrupt_archive_is_rejected(tmp_path):
    members = {"p1.csv": PARTS[0], "p2.csv": PARTS[1]}
    tar = pack_tar(members)
    for content in (
        tar.replace(b"p2.csv", b"p3.csv"),  # The checksum of the second header is then wrong.
        tar[: tar.index(b"p2.csv") + 100],
        pack_tar_gz(members)[:-8] + bytes(8),
        pack_zip(members)[:-30],
    ):
        assert_file_is_rejected(tmp_path, content, "is corrupt or truncated")


def test_nesting_limit_is_exact(tmp_path):
    content = TABLE
    for _ in range(MAX_ARCHIVE_DEPTH):
        content = pack_zip({"t": content})
    assert_equivalent_to_sample_table(tmp_path, content)
    assert_file_is_rejected(tmp_path, gzip.compress(content), "over 4 nested layers")


@pytest.mark.parametrize(
    "pack", [pack_zip, pack_tar_gz, lambda members: pack_zip({"t.gz": gzip.compress(members["t"])})]
)
def test_expansion_past_the_limit_is_rejected(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "MIN_EXPANSION_LIMIT", 1 << 20)
    assert_file_is_rejected(tmp_path, pack({"t": b"1,1\n" * (1 << 19)}), "over 200 times its size")


def test_too_many_members_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "MAX_ARCHIVE_MEMBERS", 2)
    assert_file_is_rejected(tmp_path, pack_tar(dict.fromkeys("abc", b"")), "over 2 members")
