"""Read Arrow streams, pyarrow data sets and DuckDB results as record batches."""

from collections.abc import Iterator
from typing import Any

from fieldwise.data.readers.frames import get_library_name

# The PyCapsule interface; a pyarrow data set or scanner; a DuckDB connection that has a result.
_STREAM_METHODS = ("__arrow_c_stream__", "to_batches", "to_arrow_reader")
# Of data sets and DuckDB results. Unlike a reader, none is empty because it is exhausted.
_REPEATABLE_METHODS = ("scanner", "to_arrow_reader")
_CHUNK_ROWS = 1 << 13  # Bounds what a producer reads ahead. Small batches are joined afterwards.


def is_arrow_table(data: Any) -> bool:
    """Return whether `data` is a `pyarrow.Table` or a `pyarrow.RecordBatch`."""
    return hasattr(type(data), "to_pydict")


def is_arrow_stream(data: Any) -> bool:
    """Return whether `data` produces record batches, and is not a table in memory."""
    data_type = type(data)
    if not any(hasattr(data_type, name) for name in _STREAM_METHODS):
        return False
    is_column = hasattr(data_type, "num_chunks")  # Its stream has values, not rows.
    return not (is_column or is_arrow_table(data) or get_library_name(data))


def iter_record_batches(data: Any) -> Iterator[Any]:
    """Yield the record batches of `data`, or a table with no rows if it is known to be empty."""
    reader = _open_reader(data)
    if reader is None:  # A DuckDB connection whose result has been fetched.
        return
    has_batches = False
    with reader:
        for record_batch in reader:
            has_batches = True
            yield record_batch
    if not has_batches and any(hasattr(data, name) for name in _REPEATABLE_METHODS):
        yield reader.schema.empty_table()


def _open_reader(data: Any) -> Any:
    import pyarrow as pa

    if hasattr(data, "to_arrow_reader"):  # Its default is a million rows in each batch.
        return data.to_arrow_reader(_CHUNK_ROWS)
    if isinstance(data, pa.RecordBatchReader):  # Exporting it would hide its exceptions' types.
        return data
    if hasattr(data, "__arrow_c_stream__"):
        return pa.RecordBatchReader.from_stream(data)
    if hasattr(data, "scanner"):  # With threads, it would read ahead of a slow consumer.
        data = data.scanner(batch_size=_CHUNK_ROWS, use_threads=False)
    return data.to_reader()


def concat_tables(tables: list[Any]) -> Any:
    """Return one table with the rows of tables and record batches that have the same schema."""
    import pyarrow as pa

    return pa.concat_tables(map(pa.table, tables))
