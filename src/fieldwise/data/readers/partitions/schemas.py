"""Find the columns that only some parts of a data set have."""

import io
import os
from collections.abc import Callable, Sequence

from fieldwise.data.base.batch import Batch
from fieldwise.data.readers.partitions.columns import ConstantColumn, describe_columns
from fieldwise.data.readers.partitions.listing import DataFile
from fieldwise.data.readers.partitions.prefetching import map_files

_PARQUET_MAGIC = b"PAR1"
_LENGTH_BYTES = 4  # A Parquet file ends with its footer, the footer's length and the magic number.
_TRAILER_BYTES = _LENGTH_BYTES + len(_PARQUET_MAGIC)
_TAIL_BYTES = 1 << 16  # Holds most footers, so that one request suffices.


def _read_parquet_footer(file: DataFile) -> bytes | None:
    with file.path.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(size - _TAIL_BYTES, 0))
        tail = stream.read(_TAIL_BYTES)
        if not tail.endswith(_PARQUET_MAGIC):
            return None
        length = int.from_bytes(tail[-_TRAILER_BYTES:][:_LENGTH_BYTES], "little") + _TRAILER_BYTES
        if len(tail) < length <= size:
            stream.seek(size - length)
            return stream.read(length)
        return tail[-length:]


def _read_parquet_names(file: DataFile) -> frozenset[str] | None:
    """Return None for another format, and for a failure, which reading the file will report."""
    try:
        footer = _read_parquet_footer(file)
    except OSError:
        return None
    if footer is None:
        return None
    import polars as pl

    try:
        return frozenset(pl.read_parquet_schema(io.BytesIO(_PARQUET_MAGIC + footer)))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        return None


def merge_columns(
    parts: Sequence[DataFile],
    read_first_batch: Callable[[DataFile], Batch | None],
    is_partitioned: bool,
) -> dict[str, ConstantColumn]:
    """Return a null column for each column of any part, or none if all have the same columns.

    Parquet needs only its footers. Text is read twice, so it is merged only in partitions.
    """
    if len(parts) < 2 or not (is_partitioned or any(map(_read_parquet_names, parts[:2]))):
        return {}
    name_sets = list(map_files(_read_parquet_names, parts))
    if None not in name_sets and len(set(name_sets)) == 1:
        return {}
    columns: dict[str, ConstantColumn] = {}
    merged_name_sets = set()
    for part, names in zip(parts, name_sets, strict=True):
        if names is not None and names in merged_name_sets:
            continue
        batch = read_first_batch(part)
        if batch is not None and batch.has_header and batch.entries is None:
            merged_name_sets.add(names)
            if not columns or any(name in columns for name in batch.names):
                new_columns = describe_columns(batch).items()
                columns |= {name: column for name, column in new_columns if name not in columns}
    return columns
