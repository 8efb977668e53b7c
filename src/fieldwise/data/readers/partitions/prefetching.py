"""Overlap the requests for remote files with each other, and with the parsing of earlier files."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fieldwise.data.readers.partitions.listing import DataFile
from fieldwise.locations.remote_path import RemotePath
from fieldwise.system import map_in_order

ResultT = TypeVar("ResultT")

PREFETCH_BYTES = 1 << 20  # Of each file; covers format detection. A driver reads ahead of it.
_CONCURRENT_FILES = 4  # Hides the latency of a request, and bounds the memory of waiting files.


def map_files(
    function: Callable[[DataFile], ResultT], files: Sequence[DataFile]
) -> Iterator[ResultT]:
    """Like `map`, but several files ahead of the consumer if their driver allows that."""
    if all(isinstance(f.path, RemotePath) and f.path.allows_concurrent_reads() for f in files):
        return map_in_order(function, files, _CONCURRENT_FILES)
    return map(function, files)
