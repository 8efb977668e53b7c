"""Expand a local or remote path, directory or glob pattern to the files that hold data."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path, PurePosixPath

from fieldwise.data.readers.partitions.keys import Partition, is_partition_name, parse_partition
from fieldwise.errors import DataError
from fieldwise.locations.paths import Location, PathOrUrl, parse_location
from fieldwise.locations.remote_path import RemotePath
from fieldwise.locations.urls import is_url
from fieldwise.streams import describe_failure

STDIN_PATH = "-"
_WILDCARD_PATTERN = re.compile(r"[*?[]")
# What Hadoop, Spark and Databricks write beside the parts.
_MARKER_PATTERN = re.compile(
    r"_(SUCCESS|temporary|(common_)?metadata|(started|committed)_\w+)|.*(\.crc|_\$folder\$)"
)
_NUMBERED_DIRECTORY_PATTERN = re.compile(r"(?<==)\d+(?=/)")
_MAX_INTEGER_DIGITS = 20  # Of a uint64.


@dataclass(frozen=True, slots=True)
class DataFile:
    path: Location
    name: str  # The file's name in messages.
    partition: Partition = field(default_factory=dict)  # From all directories of the path.
    inner_keys: tuple[str, ...] = ()  # The keys of the directories that a listing found.
    is_part: bool = False  # One of several files of a data set, so it may be empty.


def format_pattern(pattern: PathOrUrl) -> str:
    """Return the name of a path in messages."""
    if pattern == STDIN_PATH:
        return "standard input"
    if isinstance(pattern, RemotePath) or is_url(pattern):
        return str(parse_location(pattern))
    return os.fspath(pattern)


def _split_path(path: Location) -> tuple[str, ...]:
    return PurePosixPath(path.as_posix()).parts


def is_hidden(name: str) -> bool:
    """As in Spark, a partition key may start with an underscore."""
    return name.startswith(".") or (name.startswith("_") and not is_partition_name(name))


def _list_directory(directory: Location) -> Sequence[Location]:
    if isinstance(directory, RemotePath):
        return directory.list_files()
    return [path for path in directory.rglob("*") if path.is_file()]


def _iter_matches(pattern: Location) -> Iterator[Location]:
    """Yield the files that match, and those in partition directories that match."""
    matches: Sequence[tuple[Location, bool]]
    if isinstance(pattern, RemotePath):
        matches = pattern.list_matches()
    else:
        paths = map(Path, glob.glob(str(pattern), recursive=True))
        matches = [(path, path.is_dir()) for path in paths if path.is_dir() or path.is_file()]
    is_recursive = pattern.name == "**"  # The files of each directory are matches already.
    for path, is_directory in matches:
        if not is_directory:
            yield path
        elif is_partition_name(path.name) and not is_recursive:
            yield from _list_directory(path)


def compute_sort_key(file: DataFile) -> str:
    """Put `day=2` before `day=10`, since training takes the order of the rows as that of time."""
    return _NUMBERED_DIRECTORY_PATTERN.sub(
        lambda match: match[0].zfill(_MAX_INTEGER_DIGITS), file.path.as_posix()
    )


def _list_parts(root: Location, is_directory: bool) -> list[DataFile]:
    root_names = _split_path(root)
    if is_directory:
        paths, root_depth = _list_directory(root), len(root_names)
    else:
        paths = list(dict.fromkeys(_iter_matches(root)))
        root_depth = len([*takewhile(lambda name: not _WILDCARD_PATTERN.search(name), root_names)])
    includes_hidden = any(map(is_hidden, root_names[root_depth:]))  # As in "_part*.csv".
    files = []
    for path in paths:
        names = _split_path(path)
        if not any(
            _MARKER_PATTERN.fullmatch(name) or (is_hidden(name) and not includes_hidden)
            for name in names[root_depth:]
        ):
            inner_keys = tuple(parse_partition(names[root_depth:-1]))
            partition = parse_partition(names[:-1])
            files.append(DataFile(path, str(path), partition, inner_keys, is_part=True))
    return sorted(files, key=compute_sort_key)


def _expand_pattern(pattern: PathOrUrl, has_siblings: bool) -> list[DataFile]:
    name = format_pattern(pattern)
    root = parse_location(pattern)
    if has_siblings and _MARKER_PATTERN.fullmatch(root.name):  # A shell has expanded "parts/*".
        return []
    if pattern == STDIN_PATH:
        return [DataFile(root, name)]
    try:
        if isinstance(root, RemotePath):
            status = root.find_status()
            exists, is_directory = status is not None, status is not None and status.is_directory
        else:
            exists, is_directory = os.path.exists(name), os.path.isdir(name)
        if exists and not is_directory:
            partition = parse_partition(_split_path(root)[:-1])
            is_part = has_siblings and (bool(partition) or root.name.startswith("part-"))
            return [DataFile(root, name, partition, is_part=is_part)]
        files = _list_parts(root, is_directory) if name else []
    except OSError as error:
        failure = describe_failure(error, "Check the path")
        raise DataError(f"Cannot read {name}: {failure}") from None
    if not files and not (has_siblings and is_directory and is_partition_name(root.name)):
        raise DataError(f"There is no file at {name}. Check the path.")
    return files


def list_data_files(patterns: Sequence[PathOrUrl]) -> list[DataFile]:
    """Return the files of each pattern in turn, without markers, checksums and hidden files."""
    files = [file for pattern in patterns for file in _expand_pattern(pattern, len(patterns) > 1)]
    if patterns and not files:
        raise DataError(f"There is no data in {format_pattern(patterns[0])}. Check the path.")
    return files
