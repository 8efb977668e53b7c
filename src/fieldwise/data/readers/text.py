"""Decompress and decode a text file, and read it in chunks."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from typing import IO, Literal, Protocol

from fieldwise.data.readers.compression import find_decompressor, report_corruption
from fieldwise.errors import DataError, EmptyFileError
from fieldwise.limits import MAX_LINE_BYTES

CHUNK_SIZE = 1 << 21  # Characters. A chunk becomes one batch, so this bounds a batch's memory.
HEAD_SIZE = 1 << 16  # Characters. Bounds the cost of detecting the format and the layout.
MAGIC_SIZE = 512  # Bytes: the header of a tar member, which is the longest magic number.
_MAX_CHARACTER_BYTES = 4  # In UTF-8.
_MAX_READ_LENGTH = MAX_LINE_BYTES + 3  # Characters: a valid line, a byte-order mark and a CRLF.
_BYTE_ORDER_MARK = "\ufeff"


class BinaryFile(Protocol):
    """A local file, a remote one, or a member of an archive."""

    def open(self, mode: Literal["rb"], /) -> IO[bytes]:
        """Return a new seekable stream."""
        ...


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """Options for reading text files. An option that is None is detected from the file."""

    encoding: str = "utf-8-sig"
    separator: str | None = None
    header: bool | None = None
    skip_lines: int | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    label: str | None = None  # A first row that contains this name is a header.
    columns: tuple[str, ...] = ()  # A first row that is mostly these names is a header.


def read_magic(path: BinaryFile) -> bytes:
    """Return the first bytes of a file, which identify its compression or its binary format."""
    with path.open("rb") as stream:
        return stream.read(MAGIC_SIZE)


@contextmanager
def open_decompressed(path: BinaryFile, file_name: str) -> Iterator[IO[bytes]]:
    """Yield a stream of the file's bytes, after decompression if it is compressed."""
    with path.open("rb") as stream, report_corruption(file_name):
        decompress = find_decompressor(stream.read(MAGIC_SIZE))
        stream.seek(0)
        yield decompress(stream) if decompress else stream


def is_too_long(line: str) -> bool:
    """Return whether `line` exceeds the limit in UTF-8, without its line end or byte-order mark."""
    if len(line) * _MAX_CHARACTER_BYTES <= MAX_LINE_BYTES:
        return False
    content = line.removeprefix(_BYTE_ORDER_MARK).rstrip("\r\n")
    return len(content.encode(errors="replace")) > MAX_LINE_BYTES


@dataclass(frozen=True)
class TextFile:
    """A text file, which may be compressed with gzip, zstd, bzip2 or xz."""

    path: BinaryFile
    name: str  # The file's name in messages.
    options: ReadOptions

    @contextmanager
    def _open_text(self, newline: str | None = None) -> Iterator[IO[str]]:
        encoding = self.options.encoding
        with open_decompressed(self.path, self.name) as stream:
            try:
                text_stream = io.TextIOWrapper(stream, encoding, newline=newline)
            except LookupError:
                raise DataError(
                    f"{encoding!r} is not an encoding. Try `scan_files(encoding='latin-1')`."
                ) from None
            try:
                with text_stream:
                    yield text_stream
            except UnicodeError:
                raise DataError(
                    f"{self.name} is not {encoding.removesuffix('-sig').upper()} text. Pass its "
                    "encoding with `scan_files(encoding=...)`, such as latin-1 or utf-16, or save "
                    "it as UTF-8 CSV."
                ) from None

    @cached_property
    def prefix(self) -> str:
        """Like `head`, but a line that exceeds the limit is truncated instead of rejected."""
        with self._open_text() as text_stream:
            prefix = text_stream.read(HEAD_SIZE) + text_stream.readline(_MAX_READ_LENGTH)
        return prefix.removeprefix(_BYTE_ORDER_MARK)

    @cached_property
    def head(self) -> str:
        """The first lines, for format detection. Raises `DataError` if they are blank."""
        head = self.prefix.removesuffix("\n")
        self._check_line_length(head.rpartition("\n")[2])
        if not head.strip():
            raise EmptyFileError(f"{self.name} is empty. Check the step that wrote it.")
        return head + "\n"

    def _check_line_length(self, line: str) -> None:
        if not is_too_long(line):
            return
        # The file is read again, so that valid files need not pay for counting their lines.
        with self._open_text() as text_stream:
            lines = iter(partial(text_stream.readline, _MAX_READ_LENGTH), "")
            line_number = 1 + sum(1 for _ in takewhile(lambda line: not is_too_long(line), lines))
        raise DataError(
            f"{self.name}, line {line_number}: a line of over {MAX_LINE_BYTES >> 20} MiB, which "
            "is the limit. Check that it is a text file with one row on each line."
        )

    def iter_chunks(
        self, chunk_size: int = CHUNK_SIZE, *, keep_line_ends: bool = False
    ) -> Iterator[str]:
        """Yield `chunk_size` characters at a time, extended to the end of the line.

        Every chunk ends in a line end. Unless `keep_line_ends`, CR and CRLF are converted to LF.
        """
        with self._open_text(newline="" if keep_line_ends else None) as text_stream:
            while chunk := text_stream.read(chunk_size):
                # A chunk is shorter than the limit, so only its last line can exceed it.
                last_line_start = chunk.rfind("\n") + 1
                last_line_start = chunk.rfind("\r", last_line_start) + 1 or last_line_start
                chunk += text_stream.readline(_MAX_READ_LENGTH)
                self._check_line_length(chunk[last_line_start:])
                chunk = chunk.removeprefix(_BYTE_ORDER_MARK)
                yield chunk if chunk.endswith(("\n", "\r")) else chunk + "\n"

    def iter_blocks(self, block_size: int = CHUNK_SIZE) -> Iterator[str]:
        """Yield `block_size` characters at a time, whatever the length of the lines."""
        with self._open_text() as text_stream:
            yield text_stream.read(block_size).removeprefix(_BYTE_ORDER_MARK)
            yield from iter(partial(text_stream.read, block_size), "")
