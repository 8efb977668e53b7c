"""Convert a user's path or URL to a `Location`."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeGuard
from urllib.parse import unquote

from fieldwise.locations.remote_path import RemotePath
from fieldwise.locations.urls import is_url
from fieldwise.streams import PathLike

Location = Path | RemotePath
PathOrUrl = PathLike | RemotePath

_FILE_URL_PREFIXES = "file://localhost/", "file:///"


def parse_location(path: PathOrUrl) -> Location:
    """Call this before `path` can reach a message: the result's text has no secrets."""
    if isinstance(path, RemotePath):
        return path
    text = os.fspath(path)
    if not is_url(text):
        return Path(text)
    for prefix in _FILE_URL_PREFIXES:
        if text.startswith(prefix):
            return Path("/", unquote(text.removeprefix(prefix)))
    return RemotePath(text)


def is_path(value: object) -> TypeGuard[PathOrUrl]:
    return isinstance(value, (str, os.PathLike, RemotePath))


def is_same_file(first: Location, second: Location) -> bool:
    """Return whether both name one file. A local file must exist."""
    if isinstance(first, Path) and isinstance(second, Path):
        return first.is_file() and second.exists() and first.samefile(second)
    return str(first) == str(second)


def copy_file(source: Location, destination: Path) -> None:
    if isinstance(source, Path):
        shutil.copyfile(source, destination)  # Copies within the kernel.
        return
    with source.open("rb") as stream, destination.open("wb") as copy:
        shutil.copyfileobj(stream, copy)


@contextmanager
def open_local_file(location: Location) -> Iterator[IO[bytes]]:
    """Open `location`, or a temporary copy if it is remote, so that it can be memory-mapped."""
    remote_file = location.fetch_file() if isinstance(location, RemotePath) else None
    with (remote_file.get_local_path() if remote_file else location).open("rb") as stream:
        yield stream
