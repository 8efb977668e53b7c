"""`HttpFile`, which reads one response in order, because many servers ignore ranges."""

import io
import os
import weakref
from contextlib import suppress
from typing import IO, Any

from fieldwise.limits import MAX_LINE_BYTES
from fieldwise.locations.remote_file import RemoteFile
from fieldwise.streams import COPY_CHUNK_BYTES, copy_to_temporary_file

# The bytes that stay in memory. Format detection reads the first lines, and then starts again.
MAX_HEAD_BYTES = MAX_LINE_BYTES + 2 * COPY_CHUNK_BYTES
IDLE_TIMEOUT_SECONDS = 300  # aiohttp's default, which it would apply to the whole response.


def _open_response(file_system: Any, path: str) -> IO[bytes]:
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(connect=IDLE_TIMEOUT_SECONDS, sock_read=IDLE_TIMEOUT_SECONDS)
    # With any `size`, fsspec makes no request for the actual one.
    return file_system.open(path, "rb", block_size=0, size=-1, timeout=timeout)


class HttpFile(RemoteFile):
    """A read that is out of order, as for a Parquet footer, ends the streaming.

    Later reads request ranges, or use a temporary copy if the server ignores those.
    """

    def __init__(self, url: str, file_system: Any, path: str) -> None:
        self._file_system = file_system
        self._path = path
        self._response = _open_response(file_system, path)
        self._close_response = weakref.finalize(self, self._response.close)
        self._is_streaming = True
        self._response_head = bytearray()
        self._response_offset = 0
        self._is_response_complete = False
        super().__init__(url, io.BytesIO())

    def _read_response(self, size: int) -> bytes:
        with self._record_errors():
            data = self._response.read(size)
        if self._response_offset < MAX_HEAD_BYTES:
            self._response_head += data
        self._response_offset += len(data)
        self._is_response_complete = not data
        return data

    def _open_seekable_stream(self) -> IO[bytes]:
        with suppress(ValueError):  # The server gives no size, or ignores the range.
            stream = self._file_system.open(self._path, "rb", block_size=self.BLOCK_BYTES)
            try:
                stream.seek(-1, os.SEEK_END)
                if stream.read(1):
                    return stream
            except BaseException:
                stream.close()
                raise
        with _open_response(self._file_system, self._path) as response:
            self._local_path = copy_to_temporary_file(response, owner=self)
        return self._local_path.open("rb")

    def _stop_streaming(self) -> None:
        self._close_response()
        self._response_head.clear()
        with self._record_errors():
            self._attach_stream(self._open_seekable_stream())
        self._is_streaming = False

    def get_size(self) -> int:
        while self._is_streaming and not self._is_response_complete:
            if self._response_offset < MAX_HEAD_BYTES:
                self._read_response(COPY_CHUNK_BYTES)
            else:
                self._stop_streaming()
        return self._response_offset if self._is_streaming else super().get_size()

    def read_range(self, start: int, size: int) -> bytes:
        if self._is_streaming:
            if start < len(self._response_head):
                return bytes(self._response_head[start : start + size])
            if start >= self._response_offset and self._is_response_complete:
                return b""
            if start == self._response_offset:
                return self._read_response(size)
            self._stop_streaming()
        return super().read_range(start, size)
