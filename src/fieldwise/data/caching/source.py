"""`CachedSource`, which gives every pass the same rows and reads its input only once."""

import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from functools import partial
from itertools import count
from threading import Lock
from typing import Any

import numpy as np

from fieldwise.data.base.batch import Batch, BatchLoader, Source, close_iterator, map_batches
from fieldwise.data.caching.batches import PackedBatch, pack_batch
from fieldwise.data.encoding.store import SpillFile
from fieldwise.data.readers.files import expose_outer_keys, limit_read_ahead, open_source
from fieldwise.data.readers.frames import FrameSource
from fieldwise.data.readers.streams.late_columns import ColumnUnion
from fieldwise.errors import DataError
from fieldwise.system import map_in_order

MAX_IN_MEMORY_BYTES = 8 << 20  # Later batches go to disk, where the page cache manages them.


class _BatchStore:
    """Pickled batches, in memory up to `MAX_IN_MEMORY_BYTES` and then in an anonymous file."""

    def __init__(self, unused_columns: Collection[str], keeps_records: bool) -> None:
        self._unused_columns = unused_columns
        self._keeps_records = keeps_records
        self._field_names: dict[int, str] = {}
        self._lock = Lock()  # Threads share the position of the spill file.
        self._n_bytes = 0
        self._spill_file: SpillFile | None = None

    def add_batch(self, batch: Batch) -> tuple[Batch, bytes | slice]:
        """Store `batch`. Return it as `load` will, and the argument to pass to `load`."""
        packed = pack_batch(batch, self._field_names, self._unused_columns, self._keeps_records)
        payload = pickle.dumps(packed, pickle.HIGHEST_PROTOCOL)
        # Unpacked columns are quicker to read than the originals, but entries are not.
        return packed.to_batch(batch.entries), self._write_payload(payload)

    def load_batch(self, location: bytes | slice) -> Batch:
        packed: PackedBatch = pickle.loads(self._read_payload(location))
        return packed.unpack(self._field_names)

    def _read_payload(self, location: bytes | slice) -> bytes | memoryview:
        if isinstance(location, bytes):
            return location
        assert self._spill_file is not None
        payload = np.empty(location.stop - location.start, np.uint8)
        with self._lock:
            self._spill_file.read(location.start, [payload])
        return payload.data

    def _write_payload(self, payload: bytes) -> bytes | slice:
        with self._lock:
            self._n_bytes += len(payload)
            if self._n_bytes <= MAX_IN_MEMORY_BYTES:
                return payload
            if self._spill_file is None:
                self._spill_file = SpillFile()
            start = self._spill_file.append([np.frombuffer(payload, np.uint8)])
        return slice(start, start + len(payload))


class _CachedBatch:
    """Calls `load_original` on the first `load`, which may be on any thread and in any order."""

    def __init__(self, load_original: BatchLoader, store: _BatchStore) -> None:
        self._load = load_original
        self._store = store
        self._is_stored = False
        self._lock = Lock()

    def load_batch(self) -> Batch:
        with self._lock:
            if not self._is_stored:
                batch, location = self._store.add_batch(self._load())
                self._load = partial(self._store.load_batch, location)
                self._is_stored = True
                return batch
        return self._load()


class CachedSource:
    """The batches of `source`, each read when a pass first needs it. They have no `frame`.

    If the first has an open schema, all are read before the first pass, to find every column.

    `unused_columns` are neither converted nor stored. With `keeps_records`, batches keep their
    `records`, which a model of sparse entries needs to score dicts.
    """

    def __init__(
        self, source: Source, unused_columns: Collection[str] = (), keeps_records: bool = False
    ) -> None:
        self.name = source.name
        self._loaders = _limit_inner_read_ahead(source).iter_batch_loaders()
        self._is_complete = False
        self._store = _BatchStore(unused_columns, keeps_records)
        self._batches: list[_CachedBatch] = []
        self._error: BaseException | None = None
        self._union: ColumnUnion | None = None

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        union = self.find_columns()
        for load_batch in self._iter_stored_loaders():
            yield partial(_load_with_all_columns, load_batch, union)

    def find_columns(
        self,
        threads: int = 1,
        on_rows: Callable[[int], None] = lambda _: None,
        label: str | None = None,
    ) -> ColumnUnion:
        """Read as many batches as it takes. Call `on_rows` with the rows so far after each.

        The first rows must have the column `label`, so that a wrong name fails before the rest.
        """
        if self._union is not None:
            return self._union
        union = ColumnUnion()
        loaders = self._iter_stored_loaders()
        if (load_first_batch := next(loaders, None)) is not None:
            union.include_batch(first_batch := load_first_batch())
            if first_batch.has_open_schema:
                row_count = len(first_batch)
                if label is not None and row_count:
                    first_batch.get_column_index(label)
                for batch in map_in_order(lambda load_batch: load_batch(), loaders, threads):
                    union.include_batch(batch)
                    row_count += len(batch)
                    on_rows(row_count)
        self._union = union
        return union

    def _iter_stored_loaders(self) -> Iterator[BatchLoader]:
        for index in count():
            if index == len(self._batches) and not self._fetch_batch():
                return
            yield self._batches[index].load_batch

    def _fetch_batch(self) -> bool:
        """Append the next batch of the input to `_batches`. Return False if there is none."""
        if self._error is not None:  # A generator that has raised would appear to be complete.
            raise self._error
        try:
            load_batch = next(self._loaders, None)
        except BaseException as error:
            self._error = error
            raise
        if load_batch is not None:
            self._batches.append(_CachedBatch(load_batch, self._store))
        self._is_complete = load_batch is None
        return not self._is_complete

    def release_input(self) -> None:
        """Close the input. If it has unread batches, a pass that reaches them raises an error."""
        if not self._is_complete:
            close_iterator(self._loaders)
            self._error = self._error or DataError(
                f"{self.name} was closed after an error. Open it again."
            )


def _load_with_all_columns(load_batch: BatchLoader, union: ColumnUnion) -> Batch:
    return union.fill_batch(load_batch())


def _limit_inner_read_ahead(source: Any) -> Source:
    """Apply `limit_read_ahead` to `source`, or to the source that it wraps."""
    if is_dataclass(type(source)) and hasattr(source, "source"):
        return replace(source, source=_limit_inner_read_ahead(source.source))
    return limit_read_ahead(source)


def _unwrap_source(source: Source) -> Source:
    """Return the innermost source. A wrapper has the source that it reads as its `source`."""
    return _unwrap_source(source.source) if hasattr(source, "source") else source


def open_cached_source(
    data: Any, unused_columns: Collection[str] = (), keeps_records: bool = False
) -> Source:
    """Like `open_source`, for several passes. See `CachedSource` for the other parameters."""
    source = open_source(data)
    if isinstance(_unwrap_source(source), (FrameSource, CachedSource)):
        return source
    return CachedSource(source, unused_columns, keeps_records)


def open_scored_source(data: Any) -> Source:
    """Like `open_cached_source`, for rows that a model will score."""
    return open_cached_source(expose_outer_keys(open_source(data)), keeps_records=True)


def fill_cache(source: Source, threads: int) -> None:
    """Read all of `source` now, which releases its file or its database connection."""
    for _ in map_batches(len, source, threads):
        pass


def find_all_columns(
    source: Source, threads: int, on_rows: Callable[[int], None], label: str | None
) -> None:
    """Call `CachedSource.find_columns`, which the first pass would do on one thread."""
    if isinstance(source, CachedSource):
        with release_on_error(source):
            source.find_columns(threads, on_rows, label)


@contextmanager
def release_on_error(source: Source) -> Iterator[None]:
    """Stop reading `source` if the block raises.

    A notebook keeps the traceback, and DuckDB refuses a query while that holds an open result.
    """
    try:
        yield
    except BaseException:
        if isinstance(cached_source := _unwrap_source(source), CachedSource):
            cached_source.release_input()
        raise
