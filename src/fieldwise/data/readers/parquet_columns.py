"""Read a Parquet file with pyarrow, and decode only the columns that a caller reads."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from fieldwise.data.base.batch import BatchLoader
from fieldwise.data.base.names import format_index_level_name
from fieldwise.data.readers.columns.arrow_columns import ArrowColumn, find_categorical_names
from fieldwise.data.readers.columns.arrow_lists import DistinctLists, is_float_list_type
from fieldwise.data.readers.columns.arrow_rows import ArrowRows
from fieldwise.data.readers.frames import FrameSource, choose_batch_size
from fieldwise.errors import DataError

MAX_DECODED_FLOATS = 1 << 26  # A column of lists with more is read in chunks, and deduplicated.
CHUNK_FLOATS = 1 << 21  # Bounds the memory of such a chunk.
CHUNK_BUFFER_BYTES = (
    8 << 20
)  # Without a buffer size, pyarrow reads all of a column's pages at once.


@contextmanager
def _report_parquet_errors(file_name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:  # pyarrow sets none for invalid content.
            raise DataError(f"Cannot read {file_name}: {error.strerror}. Check the file.") from None
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DataError(
            f"{file_name} is a corrupt or truncated Parquet file ({cause}). Write it again."
        ) from None


class _ParquetFile:
    """An open file. Its batches keep it open, since they may read a column at any time."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        weakref.finalize(self, stream.close)
        self._stream = stream
        self._name = name
        self._lock = threading.Lock()  # pyarrow's reader is not thread-safe.
        with _report_parquet_errors(name):
            # `pre_buffer` and `use_threads` would use thread pools, whatever `n_jobs` is.
            self._file = pq.ParquetFile(stream, pre_buffer=False)
            schema = self._file.schema_arrow
            self.fields = [field for field in schema if field.name != format_index_level_name(0)]
            self._categorical_names = find_categorical_names(schema)
            self._interval_names = {
                column.path for column in self._file.schema if column.converted_type == "INTERVAL"
            }
            metadata = self._file.metadata
            self._group_sizes = [
                metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)
            ]

    def iter_group_ranges(self, max_rows: int) -> Iterator[range]:
        """Join consecutive row groups while they have at most `max_rows` rows together."""
        start = n_rows = 0
        for index, group_size in enumerate(self._group_sizes):
            if n_rows and n_rows + group_size > max_rows:
                yield range(start, index)
                start, n_rows = index, 0
            n_rows += group_size
        if n_rows:
            yield range(start, len(self._group_sizes))

    def open_rows(self, groups: range) -> ArrowRows:
        """Return the rows of `groups`. Each column is decoded once, when it is first read."""
        n_rows = sum(self._group_sizes[groups.start : groups.stop])
        arrays: dict[str, pa.ChunkedArray | DistinctLists] = {}

        def load_rows(field: pa.Field, start: int, stop: int) -> pa.ChunkedArray:
            name = field.name
            if name not in arrays:
                with self._lock, _report_parquet_errors(self._name):
                    if name not in arrays:
                        arrays[name] = self._read_column(groups, field, n_rows)
            return arrays[name][start:stop]

        columns = [
            ArrowColumn(
                field,
                n_rows,
                partial(load_rows, field),
                is_categorical=field.name in self._categorical_names,
                is_parquet_interval=field.name in self._interval_names,
            )
            for field in self.fields
        ]
        return ArrowRows(columns, 0, n_rows)

    def _count_items(self, groups: range, name: str) -> int:
        """Return the number of items in a column of lists."""
        indices = [
            index
            for index, leaf in enumerate(self._file.schema)
            if leaf.path.startswith(f"{name}.")
        ]
        row_groups = map(self._file.metadata.row_group, groups)
        return sum(group.column(index).num_values for group in row_groups for index in indices)

    def _read_distinct_lists(
        self, groups: range, field: pa.Field, chunk_rows: int
    ) -> DistinctLists:
        file = pq.ParquetFile(
            self._stream,
            metadata=self._file.metadata,
            pre_buffer=False,
            buffer_size=CHUNK_BUFFER_BYTES,
        )
        batches = file.iter_batches(chunk_rows, list(groups), [field.name], use_threads=False)
        return DistinctLists((batch[field.name] for batch in batches), field.type)

    def _read_column(
        self, groups: range, field: pa.Field, n_rows: int
    ) -> pa.ChunkedArray | DistinctLists:
        name = field.name
        n_floats = self._count_items(groups, name) if is_float_list_type(field.type) else 0
        if n_floats > MAX_DECODED_FLOATS:
            array = self._read_distinct_lists(groups, field, CHUNK_FLOATS * n_rows // n_floats + 1)
        else:
            array = self._file.read_row_groups(list(groups), [name], use_threads=False)[name]
        if len(array) != n_rows:
            raise pa.ArrowInvalid(f"a column has {len(array):,} rows; expected {n_rows:,}")
        is_nested = field.type.num_fields or pa.types.is_dictionary(field.type)
        if is_nested and not isinstance(array, DistinctLists):
            array.validate(full=True)  # Kernels trust offsets and indices.
        return array


def iter_parquet_loaders(stream: IO[bytes], name: str) -> Iterator[BatchLoader]:
    """`stream` is seekable, and is closed when no batch needs it. Messages call it `name`."""
    file = _ParquetFile(stream, name)
    first_row = 1
    for groups in file.iter_group_ranges(choose_batch_size(len(file.fields))):
        rows = FrameSource(file.open_rows(groups), name=name, first_row=first_row)
        yield from rows.iter_batch_loaders()
        first_row += rows.n_rows
