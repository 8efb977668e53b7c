"""Extract zip and tar archives, and any archives or compressed files inside them.

All members go to one anonymous temporary file, so their names are never used as paths.
"""

import io
import os
import re
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from threading import Lock
from typing import IO, Any, Literal, Self

from fieldwise.data.readers.compression import find_decompressor, report_corruption
from fieldwise.data.readers.formats.signatures import is_tar, is_zip
from fieldwise.data.readers.partitions.listing import is_hidden
from fieldwise.data.readers.text import MAGIC_SIZE
from fieldwise.errors import DataError
from fieldwise.limits import (
    MAX_ARCHIVE_DEPTH,
    MAX_ARCHIVE_MEMBERS,
    MAX_EXPANSION_RATIO,
    MIN_EXPANSION_LIMIT,
)
from fieldwise.streams import (
    COPY_CHUNK_BYTES,
    RangeReader,
    create_anonymous_file,
    report_temporary_file_errors,
)

_TAR_BUFFER_BYTES = 1 << 16  # `tarfile` copies its buffer for each header that it reads.
_ENCRYPTED_FLAG = 1  # In the flags of a zip member.
_UNIX_MODE_SHIFT = 16  # The position of the file mode in a zip member's external attributes.
_WORKBOOK_MEMBERS = frozenset(("[Content_Types].xml", "mimetype"))  # Of .xlsx and of .ods.
_NON_DATA_NAME_PATTERN = re.compile(
    r"(?i)(read_?me|licen[cs]e|copying|notice|citation|change(s|log)|(md5|sha\d*)sums?)([-_.].*)?"
    r"|thumbs\.db|desktop\.ini"
    r"|.*\.(md|rst|pdf|html?|docx?|png|jpe?g|py|ipynb|sh|pl|md5|sha\d*|crc)"
)


class _Spool:
    """An anonymous file that threads append to and read from."""

    def __init__(self) -> None:
        self._file = create_anonymous_file(owner=self)
        self._lock = Lock()
        self.size = 0

    def append_stream(self, stream: IO[bytes]) -> None:
        while block := stream.read(COPY_CHUNK_BYTES):
            with self._lock, report_temporary_file_errors():
                self._file.seek(self.size)
                self.size += self._file.write(block)
                self._file.flush()

    def read_range(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


@dataclass(frozen=True, eq=False)
class ArchiveMember:
    """The bytes of `spool` from `start` up to `stop`."""

    name: str  # The path in the archive. It is empty for the content of a compressed file.
    spool: _Spool
    start: int
    stop: int

    def open(self, mode: Literal["rb"] = "rb") -> IO[bytes]:
        return io.BufferedReader(RangeReader(self._read_range, lambda: self.stop - self.start))

    def _read_range(self, offset: int, size: int) -> bytes:
        start = min(self.start + offset, self.stop)
        return self.spool.read_range(start, min(size, self.stop - start))

    def as_posix(self) -> str:
        return self.name


class _ExpansionCounter:
    """Raises `DataError` once its total exceeds the limit for an archive of `archive_bytes`."""

    def __init__(self, archive_name: str, archive_bytes: int) -> None:
        self._archive_name = archive_name
        self._spare_bytes = max(MIN_EXPANSION_LIMIT, MAX_EXPANSION_RATIO * archive_bytes)

    def add_bytes(self, n_bytes: int) -> None:
        self._spare_bytes -= max(n_bytes, 0)
        if self._spare_bytes < 0:
            raise DataError(
                f"{self._archive_name} expands to over {MAX_EXPANSION_RATIO} times its size and "
                f"over {MIN_EXPANSION_LIMIT >> 20} MiB, which is the limit for an archive. "
                "If you trust it, extract it and pass its files."
            )


class _CountingReader(io.RawIOBase):
    """Yields `prefix` and then the rest of `stream`, whose bytes it adds to `counter`."""

    def __init__(self, prefix: bytes, stream: IO[bytes], counter: _ExpansionCounter | None) -> None:
        self._prefix = io.BytesIO(prefix)
        self._stream = stream
        self._counter = counter

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._prefix.read(len(buffer)) or self._stream.read(len(buffer))
        if self._counter is not None:
            self._counter.add_bytes(len(block))
        buffer[: len(block)] = block
        return len(block)


class _StrictTarInfo(tarfile.TarInfo):
    """`tarfile` takes a corrupt header after the first one for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if str(error) in ("end of file header", "empty header"):
                raise
            raise tarfile.ReadError(str(error)) from None


def _is_data_member(name: str) -> bool:
    path = PurePosixPath(name)
    is_skipped = any(is_hidden(part) for part in path.parts if part != "..")
    return not (is_skipped or _NON_DATA_NAME_PATTERN.fullmatch(path.name))


class _Extractor:
    def __init__(self, archive_name: str, archive_bytes: int) -> None:
        self._archive_name = archive_name
        self._spool = _Spool()
        # Headers give the sizes of members before they are read, but not those of streams.
        self._member_bytes = _ExpansionCounter(archive_name, archive_bytes)
        self._stream_bytes = _ExpansionCounter(archive_name, archive_bytes)
        self._n_members = 0
        self.members: dict[str, ArchiveMember] = {}  # As in `tar -x`, a later copy replaces one.

    def _count_member(self, n_bytes: int) -> None:
        self._member_bytes.add_bytes(n_bytes)
        self._n_members += 1
        if self._n_members > MAX_ARCHIVE_MEMBERS:
            raise DataError(
                f"{self._archive_name} has over {MAX_ARCHIVE_MEMBERS:,} members, which is the "
                "limit. Extract it, and pass the directory."
            )

    def _store_member(self, name: str, stream: IO[bytes]) -> ArchiveMember:
        start = self._spool.size
        self._spool.append_stream(stream)
        return ArchiveMember(name, self._spool, start, self._spool.size)

    def extract_stream(
        self, name: str, stream: IO[bytes], depth: int, is_stream: bool = False
    ) -> None:
        """`depth` counts the layers around `stream`. If `is_stream`, the last is compression."""
        magic = stream.read(MAGIC_SIZE)
        counter = self._stream_bytes if is_stream else None
        content = io.BufferedReader(_CountingReader(magic, stream, counter))
        decompress = find_decompressor(magic)
        if not (decompress or is_zip(magic) or is_tar(magic)):
            self.members[name] = self._store_member(name, content)
        elif depth == MAX_ARCHIVE_DEPTH:
            raise DataError(
                f"{self._archive_name} has over {MAX_ARCHIVE_DEPTH} nested layers of archives and "
                "compression, which is the limit. Extract it, and pass its files."
            )
        elif is_tar(magic):
            self._extract_tar(name, content, depth + 1)
        elif decompress:
            self.extract_stream(name, decompress(content), depth + 1, is_stream=True)
        else:  # The index of a zip archive is at its end.
            self._extract_zip(
                name, self._store_member(name, content).open() if depth else stream, depth + 1
            )

    def _extract_tar(self, name: str, stream: IO[bytes], depth: int) -> None:
        # With `ignore_zeros`, it reads concatenated archives, and so reaches any final checksum.
        with tarfile.open(
            mode="r|",
            fileobj=stream,
            bufsize=_TAR_BUFFER_BYTES,
            tarinfo=_StrictTarInfo,
            ignore_zeros=True,
            encoding="utf-8",
            errors="backslashreplace",
        ) as archive:
            for info in archive:
                self._count_member(info.size)
                if info.isfile() and _is_data_member(info.name):
                    content = archive.extractfile(info)
                    assert content is not None
                    self.extract_stream(_join_names(name, info.name), content, depth)

    def _extract_zip(self, name: str, stream: IO[bytes], depth: int) -> None:
        with zipfile.ZipFile(stream) as archive:
            if not _WORKBOOK_MEMBERS.isdisjoint(archive.namelist()):
                location = f"{self._archive_name}/{name}" if name else self._archive_name
                raise DataError(f"{location} is a workbook. Save the table as CSV or Parquet.")
            for info in archive.infolist():
                self._count_member(info.file_size)
            for info in archive.infolist():
                member_name = info.filename.replace("\\", "/")  # As PowerShell 5 writes it.
                is_link = stat.S_ISLNK(info.external_attr >> _UNIX_MODE_SHIFT)
                if is_link or member_name.endswith("/") or not _is_data_member(member_name):
                    continue
                if info.flag_bits & _ENCRYPTED_FLAG:
                    raise DataError(f"{self._archive_name} is encrypted. Extract it first.")
                with archive.open(info) as content:
                    self.extract_stream(_join_names(name, member_name), content, depth)


def _join_names(parent_name: str, name: str) -> str:
    return str(PurePosixPath(parent_name, name.lstrip("/")))


@contextmanager
def _report_archive_errors(name: str) -> Iterator[None]:
    """On a corrupt header, the two libraries also raise built-in exceptions."""
    builtin_errors = ValueError, OverflowError, IndexError, RecursionError
    try:
        with report_corruption(name, tarfile.TarError, zipfile.BadZipFile, *builtin_errors):
            yield
    except NotImplementedError as error:
        raise DataError(f"Cannot extract {name} ({error}). Extract it first.") from None


def extract_members(stream: IO[bytes], archive_name: str) -> list[ArchiveMember]:
    """Return the decompressed files of a seekable `stream`, except hidden ones and documents."""
    extractor = _Extractor(archive_name, archive_bytes=stream.seek(0, os.SEEK_END))
    stream.seek(0)
    with _report_archive_errors(archive_name):
        extractor.extract_stream("", stream, depth=0)
    return list(extractor.members.values())
