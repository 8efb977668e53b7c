"""Compression, character encodings and line endings."""

import bz2
import gzip
import lzma
import struct
import sys
from importlib import import_module

import pytest
from data.sample_files import (
    CSV_TEXT,
    REVERSED_CSV_TEXT,
    assert_equivalent_to_sample_table,
    assert_file_is_rejected,
)

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

HALVES = CSV_TEXT.encode()[:700], CSV_TEXT.encode()[700:]
FILE_VARIANTS = {
    "crlf": CSV_TEXT.replace("\n", "\r\n"),
    "cr": CSV_TEXT.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CSV_TEXT,
    "no final newline": CSV_TEXT.rstrip(),
    "gzip": gzip.compress(CSV_TEXT.encode()),
    "bzip2": bz2.compress(CSV_TEXT.encode(), compresslevel=1),
    "padded xz streams": bytes(8).join([*map(lzma.compress, HALVES), b""]),
    "bzip2 streams, the first empty": b"".join(map(bz2.compress, [b"", *HALVES])),
    "pzstd": b"".join(
        struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame
        for frame in map(zstd.compress, HALVES)
    ),
    "gzip twice": gzip.compress(gzip.compress(CSV_TEXT.encode())),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_compression_and_line_endings_do_not_change_the_rows(variant, tmp_path):
    assert_equivalent_to_sample_table(tmp_path, FILE_VARIANTS[variant])


@pytest.mark.parametrize(
    ("content", "encoding"),
    [(CSV_TEXT.encode("utf-16"), "utf-16"), ("\ufeff" + REVERSED_CSV_TEXT, "utf-8")],
    ids=["utf-16", "utf-8 with a byte-order mark"],
)
def test_encoding_option_selects_the_decoder(content, encoding, tmp_path):
    assert_equivalent_to_sample_table(tmp_path, content, encoding=encoding)


def test_decoding_error_suggests_the_encoding_option(tmp_path):
    message = "is not UTF-8 text. Pass its encoding with `scan_files"
    assert_file_is_rejected(tmp_path, CSV_TEXT.encode("cp1252"), message)


@pytest.mark.parametrize("module", [gzip, bz2, lzma, zstd], ids=["gzip", "bzip2", "xz", "zstd"])
def test_corrupt_or_truncated_later_stream_is_rejected(module, tmp_path):
    first, second = map(module.compress, HALVES)
    for damaged in second[:-20], b"?" + second[1:]:
        assert_file_is_rejected(tmp_path, first + damaged, "is corrupt or truncated")
