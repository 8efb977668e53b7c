"""`RemoteFile`, one version of a remote file that several readers open in turn."""

import io
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

from fieldwise.locations.driver_errors import convert_driver_errors
from fieldwise.streams import RangeReader, RemoteError, copy_to_temporary_file


class RemoteFile:
    """Format detection opens a file several times, so its first bytes stay in memory."""

    BLOCK_BYTES = 1 << 23  # Of a request. Hides its latency; the 50 MiB of s3fs would add memory.

    def __init__(self, url: str, stream: IO[bytes], prefetch_bytes: int = 0) -> None:
        self._url = url
        self._local_path: Path | None = None
        self.error: RemoteError | None = None  # Of a read. A parser may report it as corruption.
        self._attach_stream(stream, prefetch_bytes)

    def _attach_stream(self, stream: IO[bytes], prefetch_bytes: int = 0) -> None:
        """Read from `stream`, which is seekable, and close it with this object."""
        self._stream = stream
        weakref.finalize(self, stream.close)
        self._size = stream.seek(0, os.SEEK_END) or stream.tell()  # Some drivers return None.
        stream.seek(0)
        self._head = stream.read(prefetch_bytes)

    @contextmanager
    def _record_errors(self) -> Iterator[None]:
        try:
            with convert_driver_errors(self._url):
                yield
        except RemoteError as error:
            self.error = error
            raise

    def get_size(self) -> int:
        return self._size

    def read_range(self, start: int, size: int) -> bytes:
        """Return up to `size` bytes from the offset `start`, and none only at the end."""
        if start < len(self._head) or start >= self._size:
            return self._head[start : start + size]
        with self._record_errors():
            self._stream.seek(start)
            return self._stream.read(min(size, self.BLOCK_BYTES))

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        """Return a seekable stream with its own position."""
        return io.BufferedReader(RangeReader(self.read_range, self.get_size))

    def get_local_path(self) -> Path:
        """Return a temporary copy that lasts as long as this object, for a library that maps it."""
        if self._local_path is None:
            with self.open("rb") as stream:
                self._local_path = copy_to_temporary_file(stream, owner=self)
        return self._local_path
