"""Write a command's rows to standard output, or to a CSV, TSV or Parquet file."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import polars as pl

from fieldwise.data.base.values import format_bytes
from fieldwise.data.readers.formula_guard import SCORE_COLUMN, format_text_cells
from fieldwise.locations.paths import Location
from fieldwise.streams import (
    copy_to_stream,
    is_stream,
    report_temporary_file_errors,
    report_write_errors,
)
from fieldwise.system import atomic_write

MAX_BUFFERED_BYTES = 1 << 24  # Longer output is buffered on disk, to bound memory.


def _convert_for_csv(column: pl.Series) -> pl.Series:
    """Convert a column of a type that CSV lacks to text. A flat list remains a list."""
    dtype = column.dtype
    if isinstance(dtype, pl.Duration):
        return column.dt.to_string("iso")
    if isinstance(dtype, pl.Binary):
        texts = [format_bytes(value) if value else None for value in column.to_list()]
        return pl.Series(column.name, texts, pl.String)
    item_dtype = dtype.inner if isinstance(dtype, (pl.List, pl.Array)) else dtype
    if item_dtype.is_nested() or item_dtype in (pl.Object, pl.Duration, pl.Binary):
        from fieldwise.data.readers.columns.original_values import format_json

        return pl.Series(column.name, list(map(format_json, column.to_list())), pl.String)
    return column


def _prepare_for_csv(frame: pl.DataFrame, separator: str) -> pl.DataFrame:
    """Join the items of lists, and format the text cells and the column names as CSV cells."""
    frame = pl.DataFrame(list(map(_convert_for_csv, frame)))
    names = pl.select(format_text_cells(pl.lit(pl.Series(frame.columns)), separator)).to_series()
    columns = []
    for index, (name, dtype) in enumerate(zip(names, frame.dtypes, strict=True)):
        cells = pl.nth(index)
        if dtype.is_nested():
            cells = cells.cast(pl.List(pl.String)).list.join("|")
        if not (dtype.is_numeric() or dtype.is_temporal()):
            cells = format_text_cells(cells.cast(pl.String), separator)
        columns.append(cells.alias(name))
    return frame.select(columns)


@contextmanager
def _open_output(path: Location | None, permissions_source: Location | None) -> Iterator[IO[bytes]]:
    """Yield a file whose content reaches `path`, or standard output, only if the block succeeds.

    The file has no name, so a process that is killed while it computes rows leaves nothing behind.
    """
    if path is None or is_stream(path):
        with report_temporary_file_errors(), SpooledTemporaryFile(MAX_BUFFERED_BYTES) as buffer:
            yield buffer
            buffer.seek(0)
            copy_to_stream(buffer, path)
        return
    directory = str(path.resolve().parent) if isinstance(path, Path) else None
    with (
        report_write_errors(path) if directory else report_temporary_file_errors(),
        SpooledTemporaryFile(MAX_BUFFERED_BYTES, dir=directory) as buffer,
    ):
        yield buffer
        buffer.seek(0)
        with (
            atomic_write(path, permissions_source=permissions_source) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            shutil.copyfileobj(buffer, file)


def _write_parquet(frames: Iterator[Any], file: IO[bytes]) -> None:
    from fieldwise.cli.parquet_output import write_parquet

    frames = chain([next(frames, pl.DataFrame({SCORE_COLUMN: []}))], frames)
    tables = (frame.to_arrow() if isinstance(frame, pl.DataFrame) else frame for frame in frames)
    write_parquet(tables, file)


def _write_csv(
    frames: Iterator[pl.DataFrame], file: IO[bytes], separator: str, include_header: bool
) -> None:
    for index, frame in enumerate(frames):
        if include_header:  # Output without a header has only numbers.
            frame = _prepare_for_csv(frame, separator)
        text = frame.write_csv(
            include_header=include_header and index == 0, separator=separator, quote_style="never"
        )
        file.write(text.encode())


def is_parquet_path(path: Location | None) -> bool:
    return path is not None and path.suffix.lower() == ".parquet"


def write_table(
    frames: Iterable[Any],
    path: Location | None,
    *,
    include_header: bool = True,
    permissions_source: Location | None = None,
) -> None:
    """Write `frames` as one table, in the format of the suffix of `path`. The default is CSV.

    They are Polars frames, or for Parquet, also Arrow tables.
    A file gets no wider permissions than `permissions_source`.
    """
    suffix = path.suffix.lower() if path else ""
    with _open_output(path, permissions_source) as file:
        if is_parquet_path(path):
            _write_parquet(iter(frames), file)
        else:
            separator = "\t" if suffix == ".tsv" else ","
            _write_csv(iter(frames), file, separator, include_header)
