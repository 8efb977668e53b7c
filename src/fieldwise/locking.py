"""Serialize the processes that read a file and then replace it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from fieldwise.locations.paths import PathOrUrl, parse_location
from fieldwise.locations.remote_path import RemotePath
from fieldwise.streams import RemoteError
from fieldwise.system import PathLike


@contextmanager
def lock_file(
    path: PathOrUrl, on_wait: Callable[[], None] = lambda: None
) -> Iterator[Callable[[], bool]]:
    """Hold an exclusive advisory lock on the regular file at `path`, if there is one.

    Yield a function that returns whether a writer without the lock has since changed `path`.
    The lock is on the file itself, so a killed process leaves nothing to remove. A remote file
    has no lock, so only that function reveals a conflict.
    """
    path = parse_location(path)
    if isinstance(path, RemotePath):
        yield _watch_remote_file(path)
        return
    while os.path.isfile(path):
        with open(path, "rb+") as file:  # NFS grants an exclusive lock only to a writer.
            _acquire_lock(file, on_wait)
            version = _get_version(file.fileno())
            if _get_version(path) != version:  # The previous holder has replaced the file.
                continue
            if sys.platform == "win32":  # An open file cannot be replaced.
                file.close()
            yield lambda version=version: _get_version(path) != version  # type: ignore[misc]
            return
    yield lambda: False


def _watch_remote_file(path: RemotePath) -> Callable[[], bool]:
    def find_status() -> object:
        with suppress(RemoteError):  # A writer may have no permission to read.
            return path.find_status()
        return None

    status = find_status()
    return lambda: status is not None and find_status() not in (None, status)


def _acquire_lock(file: BinaryIO, on_wait: Callable[[], None]) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:  # The file system has no locks. The version still reveals a conflict.
            pass


def _get_version(file: PathLike | int) -> tuple[int, int] | None:
    """Return the inode and the modification time, or None if the file does not exist."""
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns
