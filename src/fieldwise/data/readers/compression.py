"""Decompress gzip, zstd, bzip2 and xz files, which may consist of several streams."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import IO, Any, cast

from fieldwise.errors import DataError

_INPUT_BLOCK_BYTES = 1 << 16  # A decompressor copies the input that it has not consumed.
_MAX_ZSTD_WINDOW_LOG = 31  # That of `zstd --long=31`, with which large dumps are published.

_GZIP_MAGIC = b"\x1f\x8b"
_XZ_MAGIC = b"\xfd7zXZ"
# "BZh" alone could start a text file, so the level and a block or an end marker must follow.
_BZIP2_MAGIC_PATTERN = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
# A data frame, or a skippable frame, with which pzstd starts a file (RFC 8878, section 3.1).
_ZSTD_MAGIC_PATTERN = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")


class _CorruptStreamError(Exception):
    """A decompressor rejected its input."""


_DECOMPRESSION_ERRORS = _CorruptStreamError, EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError


class _MultiStreamReader(io.RawIOBase):
    """Decompresses consecutive streams, with any zero padding between them.

    `bz2.open` and `lzma.open` end without an error at padding, and at a later corrupt stream.
    """

    def __init__(
        self, file: IO[bytes], create_decompressor: Callable[[], Any], error_type: type[Exception]
    ) -> None:
        self._file = file
        self._create_decompressor = create_decompressor
        self._error_type = error_type
        self._decompressor = create_decompressor()

    def readable(self) -> bool:
        return True

    def _read_next_stream_start(self) -> bytes:
        block = self._decompressor.unused_data.lstrip(b"\0")
        while not block and (padded_block := self._file.read(_INPUT_BLOCK_BYTES)):
            block = padded_block.lstrip(b"\0")
        return block

    def readinto(self, buffer: Any) -> int:
        output = b""
        while not output:
            block = b""
            if self._decompressor.eof:
                if not (block := self._read_next_stream_start()):
                    return 0
                self._decompressor = self._create_decompressor()
            elif self._decompressor.needs_input:
                block = self._file.read(_INPUT_BLOCK_BYTES)
                if not block:
                    raise EOFError("it ends inside a compressed stream")
            try:
                output = self._decompressor.decompress(block, len(buffer))
            except self._error_type as error:
                raise _CorruptStreamError(error) from None
        buffer[: len(output)] = output
        return len(output)


def _open_streams(
    create_decompressor: Callable[[], Any], error_type: type[Exception], file: IO[bytes]
) -> IO[bytes]:
    return io.BufferedReader(_MultiStreamReader(file, create_decompressor, error_type))


def _open_gzip(file: IO[bytes]) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(file))


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    options = {zstd.DecompressionParameter.window_log_max: _MAX_ZSTD_WINDOW_LOG}
    return _open_streams(partial(zstd.ZstdDecompressor, options=options), zstd.ZstdError, file)


def find_decompressor(magic: bytes) -> Callable[[IO[bytes]], IO[bytes]] | None:
    """Return the function that decompresses a file which starts with `magic`, if it needs one.

    Closing the stream that the function returns leaves its argument open.
    """
    if magic.startswith(_GZIP_MAGIC):
        return _open_gzip
    if magic.startswith(_XZ_MAGIC):
        return partial(_open_streams, lzma.LZMADecompressor, lzma.LZMAError)
    if _BZIP2_MAGIC_PATTERN.match(magic):
        return partial(_open_streams, bz2.BZ2Decompressor, OSError)
    return _open_zstd if _ZSTD_MAGIC_PATTERN.match(magic) else None


@contextmanager
def report_corruption(file_name: str, *other_errors: type[Exception]) -> Iterator[None]:
    """Convert the errors of decompression, and `other_errors`, to `DataError`."""
    errors = _DECOMPRESSION_ERRORS + other_errors
    try:
        yield
    except DataError:
        raise
    except errors as error:
        cause = str(error) or "it ends early"
        raise DataError(f"{file_name} is corrupt or truncated ({cause}). Copy it again.") from None
