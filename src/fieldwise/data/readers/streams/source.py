"""`StreamSource`: input that arrives as a sequence of frames, and may be readable only once."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any
from weakref import WeakSet

from fieldwise.data.base.batch import Batch, BatchLoader
from fieldwise.data.readers.frames import (
    FrameSource,
    as_records,
    choose_batch_size,
    get_library_name,
    is_lazy_frame,
    is_table,
)
from fieldwise.data.readers.polars_frames import collect_batches, concat_frames
from fieldwise.data.readers.streams.arrow import (
    concat_tables,
    is_arrow_stream,
    is_arrow_table,
    iter_record_batches,
)
from fieldwise.data.readers.streams.late_columns import ColumnUnion, mark_open_schema
from fieldwise.errors import DataError

_RECORDS_PER_FRAME = 1 << 13  # Bounds the dicts in memory, which are far larger than cells.
_MAX_JOINED_FRAMES = 256  # Bounds the memory that many tiny frames take while they wait.
_MAX_UNFINISHED_ITERATORS = 4  # Bounds the memory that `_unfinished_iterators` keeps alive.

# A second read of these would silently miss the rows that the first has taken.
_started_iterators: WeakSet[Any] = WeakSet()
# The same for iterators that allow no weak reference, such as `map`, until they are exhausted.
_unfinished_iterators: deque[Any] = deque(maxlen=_MAX_UNFINISHED_ITERATORS)


def is_frame_stream(data: Any) -> bool:
    """Return whether `data` is an Arrow stream, a `LazyFrame`, an iterator, or a list of frames."""
    if isinstance(data, (list, tuple)):
        first_item = data[0] if data else None
        is_frame = bool(get_library_name(first_item)) and is_table(first_item)
        return is_frame or is_arrow_table(first_item) or is_arrow_stream(first_item)
    return isinstance(data, Iterator) or is_lazy_frame(data) or is_arrow_stream(data)


def _is_record(item: Any) -> bool:
    """Tell one row from a dict of columns, all of whose values are sequences."""
    return isinstance(item, Mapping) and any(
        isinstance(value, (str, bytes, Mapping)) or not hasattr(value, "__len__")
        for value in item.values()
    )


def _concat_frames(frames: list[Any]) -> Any:
    if len(frames) == 1:
        return frames[0]
    return concat_tables(frames) if is_arrow_table(frames[0]) else concat_frames(frames)


def _join_small_frames(frames: Iterable[Any]) -> Iterator[Any]:
    """Concatenate consecutive Arrow or Polars frames of one schema, up to the size of a batch."""
    pending: list[Any] = []
    n_rows = 0
    for frame in frames:
        has_schema = is_arrow_table(frame) or get_library_name(frame) == "polars"
        if pending and not (
            type(frame) is type(pending[0])
            and frame.schema == pending[0].schema
            and n_rows + len(frame) <= choose_batch_size(len(frame.schema))
            and len(pending) < _MAX_JOINED_FRAMES
        ):
            yield _concat_frames(pending)
            pending, n_rows = [], 0
        if has_schema:
            pending.append(frame)
            n_rows += len(frame)
        else:
            yield frame
    if pending:
        yield _concat_frames(pending)


def _group_records(records: Iterator[Any]) -> Iterator[list[Any]]:
    while chunk := as_records(list(islice(records, _RECORDS_PER_FRAME))):
        yield chunk


def _load_with_missing_columns(load_batch: BatchLoader, names: Sequence[str]) -> Batch:
    return mark_open_schema(load_batch(), names)


class StreamSource:
    """Any input for which `is_frame_stream` is true. It holds only the frames in use.

    Messages call the data `name`, and number its rows from `first_row`. Unless
    `has_one_schema`, which an Arrow stream and a query imply, a frame gets those of the earlier
    frames' columns and of `awaited_columns` that it lacks. Some frame must have each of the latter.
    """

    def __init__(
        self, data: Any, name: str = "The data", first_row: int = 0, has_one_schema: bool = False
    ) -> None:
        self.name = name
        self.awaited_columns: Sequence[str] = ()
        self._first_row = first_row
        self._data = data
        self._has_one_schema = has_one_schema or is_arrow_stream(data) or is_lazy_frame(data)

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        union = ColumnUnion()
        unseen_names: Sequence[str] = ()
        first_row = self._first_row
        for frame in self.iter_frames():
            source = FrameSource(frame, name=self.name, first_row=first_row)
            first_row += source.n_rows
            loaders = source.iter_batch_loaders()
            if self._has_one_schema or not union.accepts_batch(header := source.read_batch(0, 0)):
                yield from loaders
                continue
            union.add_batch(header)
            unseen_names = union.list_unseen_columns(self.awaited_columns)
            if len(unseen_names) == len(self.awaited_columns):  # Its reader fails at once.
                unseen_names = ()
            names = [*union.list_missing_columns(header), *unseen_names]
            yield from (partial(_load_with_missing_columns, loader, names) for loader in loaders)
        for name in unseen_names:
            replace(header, names=union.names).get_column_index(name)  # Raises `DataError`.

    def iter_frames(self) -> Iterator[Any]:
        """Yield at least one input of `FrameSource`. Raise `DataError` if the stream is used up."""
        data = self._data
        if isinstance(data, Iterator):
            self._claim_iterator(data)
        has_frames = False
        for frame in _join_small_frames(self._expand_item(data)):
            has_frames = True
            yield frame
        if isinstance(data, Iterator) and data in _unfinished_iterators:
            _unfinished_iterators.remove(data)
        if not has_frames:
            raise DataError(
                f"{self.name} is a stream with no rows: it is empty, or it has already been read. "
                "Create the stream again for each call."
            )

    def _claim_iterator(self, iterator: Iterator[Any]) -> None:
        if iterator in _started_iterators or iterator in _unfinished_iterators:
            raise DataError(
                f"{self.name} is a {type(iterator).__name__}, which can be read only once, and it "
                "has already been read. Create the stream again for each call."
            )
        try:
            _started_iterators.add(iterator)
        except TypeError:
            _unfinished_iterators.append(iterator)

    def _expand_item(self, item: Any) -> Iterator[Any]:
        if is_arrow_stream(item):
            return iter_record_batches(item)
        if is_lazy_frame(item):
            return _iter_query_frames(item)
        if is_frame_stream(item):
            return self._expand_items(iter(item))
        if is_table(item) or len(getattr(item, "shape", ())) == 2:
            return iter([item])
        raise DataError(
            f"{self.name} yields a {type(item).__name__}; expected frames, Arrow record batches or "
            "dicts, with the label as a column. For files, pass a path or a list of paths."
        )

    def _expand_items(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            if _is_record(item):
                yield from _group_records(chain([item], items))
            elif not (isinstance(item, list) and not item):
                yield from self._expand_item(item)


def _iter_query_frames(query: Any) -> Iterator[Any]:
    """Yield the result of a `LazyFrame`. An empty result is one frame with no rows."""
    import polars as pl

    schema = query.collect_schema()
    has_frames = False
    for frame in collect_batches(query, choose_batch_size(len(schema))):
        has_frames = True
        yield frame
    if not has_frames:
        yield pl.DataFrame(schema=schema)
