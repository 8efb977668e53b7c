"""The files of the kernel cache. One that is damaged is a cache miss, and is written again."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import IO, Any

from numba.core.caching import IndexDataCacheFile

CHECKSUM_BYTES = 4  # A CRC-32.


def _compute_checksum(content: bytes) -> bytes:
    # The seed of 1 makes a file of zeros invalid: the CRC-32 of no content would otherwise be 0.
    return zlib.crc32(content, 1).to_bytes(CHECKSUM_BYTES)


def _is_intact(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return content[-CHECKSUM_BYTES:] == _compute_checksum(content[:-CHECKSUM_BYTES])


class VerifiedCacheFile(IndexDataCacheFile):
    """Appends a checksum to each index and data file, which `pickle` ignores as trailing bytes.

    Catching the errors of `pickle` is not sufficient: garbled machine code loads, and then crashes
    or computes wrong results.
    """

    def __init__(self, directory: str, filename_base: str) -> None:
        # `filename_base` has a hash of the source, so no timestamp is needed.
        super().__init__(directory, filename_base, source_stamp=None)

    def is_writable(self) -> bool:
        with suppress(OSError):
            os.makedirs(self._cache_path, exist_ok=True)
        return os.access(self._cache_path, os.W_OK)

    def try_save(self, key: Any, data: Any) -> bool:
        """Return False if the disk is full or the directory is read-only."""
        try:
            os.makedirs(self._cache_path, exist_ok=True)
            self.save(key, (self._version, key, data))
        except OSError:
            return False
        return True

    def load(self, key: Any) -> Any:
        # Numba writes the index before the data file, and reuses file names. After a failed or a
        # concurrent write, the index may therefore name the code of another signature.
        entry = super().load(key)
        return entry[-1] if entry and entry[:-1] == (self._version, key) else None

    def _load_index(self) -> dict[Any, str]:
        return super()._load_index() if _is_intact(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_intact(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[IO[bytes]]:
        buffer = BytesIO()
        yield buffer
        content = buffer.getvalue()
        with super()._open_for_write(path) as file:
            file.write(content + _compute_checksum(content))
