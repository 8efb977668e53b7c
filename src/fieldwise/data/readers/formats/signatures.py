"""Recognize containers and unsupported binary formats by a file's first bytes."""

import re

from fieldwise.errors import DataError

_ZIP_MAGICS = b"PK\x03\x04", b"PK\x05\x06"  # The second is that of an empty archive.
_TAR_MAGIC_PATTERN = re.compile(rb"(?s).{257}ustar(\x0000|  \x00)")
# A CSV header may start with these letters too, but has no control character near them.
_PARQUET_MAGIC_PATTERN = re.compile(rb"(?s)PAR1(?:\Z|.*[\x00\x15])")
_ARROW_MAGICS = b"ARROW1\0", b"\xff\xff\xff\xff"  # Of a file, and of a stream.
_EXTRACTION_REMEDY = "Extract it, or use zip, tar, gzip, zstd, bzip2 or xz"
_UNSUPPORTED_FORMATS = {
    b"\xd0\xcf\x11\xe0": ("a workbook", "Save the table as CSV or Parquet"),
    b"7z\xbc\xaf\x27\x1c": ("a 7z archive", _EXTRACTION_REMEDY),
    b"Rar!\x1a\x07": ("a RAR archive", _EXTRACTION_REMEDY),
    b"\x04\x22\x4d\x18": ("compressed with LZ4", _EXTRACTION_REMEDY),
}


def is_zip(magic: bytes) -> bool:
    return magic.startswith(_ZIP_MAGICS)


def is_tar(magic: bytes) -> bool:
    return _TAR_MAGIC_PATTERN.match(magic) is not None


def is_parquet(magic: bytes) -> bool:
    return _PARQUET_MAGIC_PATTERN.match(magic) is not None


def is_columnar(magic: bytes) -> bool:
    return is_parquet(magic) or magic.startswith(_ARROW_MAGICS)


def reject_unsupported_format(magic: bytes, file_name: str) -> None:
    for prefix, (description, remedy) in _UNSUPPORTED_FORMATS.items():
        if magic.startswith(prefix):
            raise DataError(f"{file_name} is {description}. {remedy}.")
