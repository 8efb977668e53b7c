"""Write to streams and anonymous files, and convert failed writes to `FieldwiseError`.

A *stream* is a pipe, a device, or an open file descriptor such as /dev/stdout.
"""

import codecs
import io
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeGuard

from fieldwise.errors import FieldwiseError
from fieldwise.terminal import escape_control_characters

PathLike = str | os.PathLike[str]

STDOUT_DESCRIPTOR = 1
MAX_SYMLINK_DEPTH = 40  # The limit of Linux. It ends the resolution of a cycle.
TERMINAL_CHUNK_BYTES = 1 << 16  # Bounds the memory for escaping text.
COPY_CHUNK_BYTES = 1 << 20  # Bounds the memory for copying a stream.
REMOTE_REMEDY = "Check the URL and the credentials"
_DESCRIPTOR_PATTERN = re.compile(r"(?:/dev|/proc/(?P<pid>\d+)(?:/task/\d+)?)/fd/(?P<number>\d+)")
_RUST_ERRNO_PATTERN = re.compile(r"\(os error (\d+)\)")  # As in the messages of safetensors.


class RemoteError(OSError):
    """A failure of a remote file system. Its `strerror` has no secrets."""

    def __str__(self) -> str:
        return str(self.strerror)


class RangeReader(io.RawIOBase):
    """A seekable stream with its own position, over a function that reads a range of bytes.

    `read_range(start, size)` returns up to `size` bytes, and none only at the end.
    """

    def __init__(
        self, read_range: Callable[[int, int], bytes], get_size: Callable[[], int]
    ) -> None:
        self._read_range = read_range
        self._get_size = get_size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self._position if whence == os.SEEK_CUR else self._get_size()
        self._position = max(offset, 0)  # As `io.BytesIO` does for a relative offset.
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._read_range(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _describe_os_error(error: OSError) -> str:
    match = _RUST_ERRNO_PATTERN.search(str(error))
    return error.strerror or (os.strerror(int(match[1])) if match else str(error))


def describe_failure(error: OSError, local_remedy: str) -> str:
    """Return the cause and the remedy, as the end of a message."""
    remedy = REMOTE_REMEDY if isinstance(error, RemoteError) else local_remedy
    return f"{_describe_os_error(error)}. {remedy}."


def build_write_error(path: object, error: OSError) -> FieldwiseError:
    failure = describe_failure(error, "Choose another path, or free disk space")
    return FieldwiseError(f"Cannot write {path}: {failure}")


@contextmanager
def report_write_errors(path: object) -> Iterator[None]:
    """Convert an `OSError` to a `FieldwiseError` that names `path`. None is standard output."""
    try:
        yield
    except BrokenPipeError:  # The consumer has exited, which needs no message.
        raise
    except OSError as error:
        raise build_write_error(path or "standard output", error) from None


@contextmanager
def report_temporary_file_errors() -> Iterator[None]:
    """Convert an `OSError` to a `FieldwiseError` that names the temporary directory."""
    try:
        yield
    except BrokenPipeError:  # From an output, since a temporary file is never a pipe.
        raise
    except OSError as error:
        directory = tempfile.tempdir or "any directory"  # None if `gettempdir` itself failed.
        raise FieldwiseError(
            f"Cannot write temporary data to {directory}: {_describe_os_error(error)}. "
            "Set TMPDIR to a directory with more free space."
        ) from None


def _discard_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing repeats a failed flush, which has already been reported.
        file.close()


def create_anonymous_file(owner: object) -> io.BufferedRandom:
    """Open a temporary file that is closed with `owner`. Having no name, it outlives no process."""
    with report_temporary_file_errors():
        file = tempfile.TemporaryFile(prefix="fieldwise-")  # noqa: SIM115
    weakref.finalize(owner, _discard_file, file)
    return file


def _create_reopenable_file(owner: object) -> tuple[IO[bytes], Path]:
    """Return a temporary file that lasts as long as `owner`, and a path by which to read it."""
    # Unlike /proc/self, this directory is also valid in worker processes.
    descriptor_directory = Path(f"/proc/{os.getpid()}/fd")
    if descriptor_directory.is_dir():
        file = create_anonymous_file(owner)
        return file, descriptor_directory / str(file.fileno())
    with report_temporary_file_errors():  # Without /proc, only a named file can be reopened.
        named_file = tempfile.NamedTemporaryFile(prefix="fieldwise-")  # noqa: SIM115
    weakref.finalize(owner, named_file.close)
    return named_file, Path(named_file.name)


def copy_to_temporary_file(stream: IO[bytes], owner: object) -> Path:
    """Copy the rest of `stream` to a file that lasts as long as `owner`, and return its path."""
    copy, path = _create_reopenable_file(owner)
    while chunk := stream.read(COPY_CHUNK_BYTES):
        with report_temporary_file_errors():
            copy.write(chunk)
            copy.flush()
    return path


def _match_descriptor_path(path: PathLike) -> re.Match[str] | None:
    """Follow the symlinks of `path` until one is an entry of a file descriptor directory.

    `os.path.realpath` would also follow that entry, to the file that the descriptor has open.
    """
    link_path = os.fspath(path)
    for _ in range(MAX_SYMLINK_DEPTH):
        directory, name = os.path.split(link_path)
        directory = os.path.realpath(directory)
        link_path = os.path.join(directory, name)
        match = _DESCRIPTOR_PATTERN.fullmatch(link_path)
        if match or not os.path.islink(link_path):
            return match
        link_path = os.path.join(directory, os.readlink(link_path))
    return None


def _find_own_descriptor(path: PathLike) -> int | None:
    """Return the file descriptor of this process that `path` names, if any."""
    match = _match_descriptor_path(path)
    return int(match["number"]) if match and match["pid"] in (None, str(os.getpid())) else None


def is_stream(path: object) -> TypeGuard[PathLike]:
    if not isinstance(path, (str, os.PathLike)):  # A URL.
        return False
    is_special_file = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special_file or _match_descriptor_path(path) is not None


def is_standard_output(path: object) -> bool:
    """Return whether `path` is a stream whose content would mix with that of standard output."""
    try:
        return is_stream(path) and os.path.samestat(os.stat(path), os.fstat(STDOUT_DESCRIPTOR))
    except OSError:
        return False


def check_stream_writable(path: PathLike) -> None:
    """Raise `FieldwiseError` if `path` names a file descriptor that is closed or read-only."""
    if (descriptor := _find_own_descriptor(path)) is not None:
        with report_write_errors(path):
            os.write(descriptor, b"")


@contextmanager
def _open_stream(path: PathLike | None) -> Iterator[IO[bytes]]:
    if sys.stdout is not None:
        sys.stdout.flush()  # Text that is already printed must precede the stream's content.
    if path is None:
        yield sys.stdout.buffer
    elif (descriptor := _find_own_descriptor(path)) is not None:
        # Opening the path again would lose the offset and the append mode that the shell has set.
        with open(descriptor, "wb", closefd=False) as stream:
            yield stream
    else:
        with open(path, "ab") as stream:
            yield stream


def copy_to_stream(source: IO[bytes], path: PathLike | None) -> None:
    """Copy `source` to the stream `path`, or to standard output if that is None.

    A terminal gets control characters escaped. Any other stream gets the exact bytes.
    """
    with report_write_errors(path), _open_stream(path) as stream:
        if stream.isatty():
            chunks = iter(lambda: source.read(TERMINAL_CHUNK_BYTES), b"")
            for text in codecs.iterdecode(chunks, "utf-8", "backslashreplace"):
                stream.write(escape_control_characters(text).encode())
        else:
            shutil.copyfileobj(source, stream)
        stream.flush()
