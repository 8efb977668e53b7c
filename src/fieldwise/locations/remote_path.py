"""`RemotePath`, a URL with the methods of `pathlib.Path` that fieldwise uses."""

import io
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import ENOENT
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, NamedTuple, Self

from fieldwise.locations.driver_errors import convert_driver_errors
from fieldwise.locations.http_file import HttpFile
from fieldwise.locations.remote_file import RemoteFile
from fieldwise.locations.urls import HTTP_PROTOCOLS, redact_url, remove_user_info, split_url
from fieldwise.streams import RemoteError

# An upload to these replaces the object in one step. Elsewhere, it takes a rename.
_OBJECT_STORE_PROTOCOLS = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oci", "oss", "hf"}
# By default, s3fs holds ten parts of 50 MiB in memory.
_S3_UPLOAD_OPTIONS = {"chunksize": RemoteFile.BLOCK_BYTES, "max_concurrency": 2}
_UPLOAD_OPTIONS = {"s3": _S3_UPLOAD_OPTIONS, "s3a": _S3_UPLOAD_OPTIONS}
# The keys of `info`, in lowercase, that a write changes. `ukey` would also hash the access time.
_VERSION_KEYS = {
    "size", "etag", "generation", "blob_id", "content-md5", "digest", "created", "updated",
    "mtime", "modify", "modificationtime", "lastmodified", "last_modified", "last-modified",
}  # fmt: skip
_RANDOM_NAME_BYTES = 8  # Keeps the temporary names of concurrent writers distinct.


class RemoteStatus(NamedTuple):
    st_size: int
    is_directory: bool = False
    version: tuple[str, ...] = ()  # Changes with any write.


def _parse_info(info: dict[str, Any]) -> RemoteStatus:
    version = sorted(f"{key}={info[key]}" for key in info if key.lower() in _VERSION_KEYS)
    return RemoteStatus(info.get("size") or 0, info["type"] == "directory", tuple(version))


class _Connection:
    """The file system of a URL. A forked child, or another node, creates its own."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._resolved: tuple[int, Any, str] | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self._url,)

    def resolve_url(self) -> tuple[Any, str]:
        """Return the file system, and the path of the URL within it."""
        if self._resolved is None or self._resolved[0] != os.getpid():
            from fsspec.core import url_to_fs

            file_system, path = url_to_fs(self._url)
            self._resolved = os.getpid(), file_system, path
        return self._resolved[1:]


class RemotePath:
    """Its text has no secrets. It is not an `os.PathLike`, so it never reaches a local call.

    Methods raise `RemoteError`, or `MissingExtraError` if the driver is not installed.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self._parts = split_url(url)
        self._connection = _Connection(url)
        self._listed_path: str | None = None  # Within the file system, if a listing returned it.
        self._listed_size: int | None = None

    def __str__(self) -> str:
        return redact_url(self.url)

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self.url == other.url

    def __hash__(self) -> int:
        return hash(self.url)

    # Names.

    def as_posix(self) -> str:
        """Return the host and the path, without the protocol or any secret."""
        return remove_user_info(self._parts.path)

    @property
    def name(self) -> str:
        return PurePosixPath(self.as_posix()).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def is_http(self) -> bool:
        return self._parts.protocol in HTTP_PROTOCOLS

    def _with_path(self, path: str) -> "RemotePath":
        return RemotePath(f"{self._parts.start}{path}{self._parts.query}{self._parts.target}")

    def with_name(self, name: str) -> "RemotePath":
        return self._with_path(posixpath.join(posixpath.dirname(self._parts.path), name))

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.with_name(self.name.removesuffix(self.suffix) + suffix)

    def absolute(self) -> Self:
        return self

    def resolve(self) -> Self:
        return self

    # Metadata.

    @contextmanager
    def _access_file_system(self) -> Iterator[tuple[Any, str]]:
        """Yield the file system and the path within it, and convert the errors of the block."""
        with convert_driver_errors(self.url):
            file_system, path = self._connection.resolve_url()
            # fsspec keeps listings for the life of a process. A fresh one saves a request per file.
            if self._listed_path is None:
                file_system.invalidate_cache(path)
                file_system.invalidate_cache(posixpath.dirname(path))
            yield file_system, self._listed_path or path

    def allows_concurrent_reads(self) -> bool:
        """A synchronous driver may have one connection, which threads cannot share.

        An HTTP server would close a response that waits for earlier files to be read.
        """
        with convert_driver_errors(self.url):
            return not self.is_http and bool(self._connection.resolve_url()[0].async_impl)

    def stat(self) -> RemoteStatus:
        if self._listed_size is not None:
            return RemoteStatus(self._listed_size)
        with self._access_file_system() as (file_system, path):
            return _parse_info(file_system.info(path))

    def find_status(self) -> RemoteStatus | None:
        """Like `stat`, but return None if nothing has this path."""
        try:
            return self.stat()
        except RemoteError as error:
            if error.errno != ENOENT:
                raise
            return None

    def exists(self) -> bool:
        """Like `os.path.exists`, also False on failure: S3 may answer 403 for a missing key."""
        with suppress(RemoteError):
            return self.find_status() is not None
        return False

    def is_file(self) -> bool:
        status = self.find_status()
        return status is not None and not status.is_directory

    def is_dir(self) -> bool:
        status = self.find_status()
        return status is not None and status.is_directory

    # Listing.

    def list_files(self) -> list["RemotePath"]:
        """Return the files in this directory, at any depth."""
        with convert_driver_errors(self.url):
            file_system, path = self._connection.resolve_url()
            file_system.invalidate_cache()
            infos = file_system.find(self._listed_path or path, detail=True)
        # An object whose name ends in a slash stands for a directory.
        return [
            self._create_listed_path(name, info)
            for name, info in infos.items()
            if info["type"] != "directory" and not name.endswith("/")
        ]

    def list_matches(self) -> list[tuple["RemotePath", bool]]:
        """Return each match of this glob pattern, and whether it is a directory."""
        with self._access_file_system() as (file_system, path):
            file_system.invalidate_cache()
            infos = {} if self.is_http else file_system.glob(path, detail=True)
        return [
            (self._create_listed_path(name, info), info["type"] == "directory")
            for name, info in infos.items()
            if not name.endswith("/")
        ]

    def _create_listed_path(self, path: str, info: dict[str, Any]) -> "RemotePath":
        """A file system's paths may lack the host, so only the part that differs is replaced."""
        own_path = (self._listed_path or self._connection.resolve_url()[1]).rstrip("/")
        common_length = len(os.path.commonprefix([own_path, path]))  # noqa: RUF071
        prefix = self._parts.path.rstrip("/").removesuffix(own_path[common_length:])
        listed = self._with_path(prefix + path[common_length:])
        listed._connection, listed._listed_path = self._connection, path
        listed._listed_size = info.get("size")
        return listed

    # Reading.

    def fetch_file(self, prefetch_bytes: int = 0) -> RemoteFile:
        """Open the current version of the file, and read its first `prefetch_bytes`."""
        with self._access_file_system() as (file_system, path):
            if self.is_http:
                return HttpFile(self.url, file_system, path)
            stream = file_system.open(path, "rb", block_size=RemoteFile.BLOCK_BYTES)
            if isinstance(stream, io.BytesIO):  # memory:// gives all readers the same object.
                stream = io.BytesIO(stream.getvalue())
            return RemoteFile(self.url, stream, prefetch_bytes)

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return self.fetch_file().open(mode)

    def read_bytes(self) -> bytes:
        with self.open("rb") as stream:
            return stream.read()

    # Writing.

    def _create_temporary_name(self, path: str) -> str:
        """Return a sibling of `path`, hidden so that no reader takes it for a part file."""
        name = f".{self.name}.{os.urandom(_RANDOM_NAME_BYTES).hex()}.draft"
        return posixpath.join(posixpath.dirname(path), name)

    def _reject_unwritable(self) -> None:
        if self.is_http:
            raise RemoteError(None, "an HTTP URL can only be read")
        if not self.name or self._parts.path.endswith("/"):
            raise RemoteError(None, "it is a directory")

    def check_writable(self) -> None:
        """Write and remove an empty sibling, which is the only test that every driver has."""
        self._reject_unwritable()
        with suppress(RemoteError):  # A writer may have no permission to read.
            if self.is_dir():
                raise IsADirectoryError(None, "it is a directory")
        with self._access_file_system() as (file_system, path):
            temporary_path = self._create_temporary_name(path)
            file_system.pipe_file(temporary_path, b"")
            with suppress(Exception):  # Nor any to delete.
                file_system.rm_file(temporary_path)

    def upload_file(self, local_path: Path) -> None:
        """Replace this file with a copy of `local_path`. A failure leaves it unchanged."""
        self._reject_unwritable()
        with self._access_file_system() as (file_system, path):
            if self._parts.protocol in _OBJECT_STORE_PROTOCOLS:
                options = _UPLOAD_OPTIONS.get(self._parts.protocol, {})
                file_system.put_file(str(local_path), path, **options)
                return
            if file_system.isdir(path):  # `mv` would move the file into it.
                raise RemoteError(None, "it is a directory")
            temporary_path = self._create_temporary_name(path)
            try:
                file_system.put_file(str(local_path), temporary_path)
                file_system.mv(temporary_path, path)
            except BaseException:
                with suppress(Exception):
                    file_system.rm_file(temporary_path)
                raise

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.exists():
            with self._access_file_system() as (file_system, path):
                file_system.rm_file(path)
