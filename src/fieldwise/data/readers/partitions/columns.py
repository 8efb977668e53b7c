"""Give a part's batches the columns of its directories, and those that only other parts have."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fieldwise.data.base.batch import Batch, BatchLoader
from fieldwise.data.base.cells import Cells, TextCells
from fieldwise.data.readers.columns.arrow_rows import ArrowRows
from fieldwise.data.readers.frames import read_column_slice
from fieldwise.data.readers.partitions.listing import DataFile

_INTEGER_PATTERN = re.compile(r"0|-?[1-9]\d{0,17}")  # Fits in an int64, and has one spelling.
_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")


class ConstantColumn(NamedTuple):
    value: Any  # None is null.
    dtype: Any  # In a Polars frame: a Polars dtype, or a Python type.


def _choose_type(texts: Collection[str]) -> type:
    """Return a type that holds every value without changing its text."""
    if all(map(_INTEGER_PATTERN.fullmatch, texts)):
        return int
    with suppress(ValueError):
        if all(_DATE_PATTERN.fullmatch(text) and date.fromisoformat(text) for text in texts):
            return date
    return str


_PARSERS: dict[type, Callable[[str], Any]] = {int: int, date: date.fromisoformat, str: str}


class PartitionColumns:
    """The partition keys of a data set.

    A key is *outer* if it is in the path that the user gave and has one value, as in
    `runs/seed=1/train.csv` or `clicks/day=7/`. It becomes a column only on request.
    """

    def __init__(self, files: Sequence[DataFile]) -> None:
        values: dict[str, set[str | None]] = {}
        for file in files:
            for key, value in file.partition.items():
                values.setdefault(key, set()).add(value)
        inner_keys = {key for file in files for key in file.inner_keys}
        self._types = {key: _choose_type([*filter(None, values[key])]) for key in values}
        self.keys = [key for key in values if key in inner_keys or len(values[key]) > 1]

    def get_columns(self, file: DataFile, includes_outer: bool) -> dict[str, ConstantColumn]:
        columns = {}
        for key in self._types if includes_outer else self.keys:
            text, value_type = file.partition.get(key), self._types[key]
            value = None if text is None else _PARSERS[value_type](text)
            columns[key] = ConstantColumn(value, value_type)
        return columns


def describe_columns(batch: Batch) -> dict[str, ConstantColumn]:
    """Return a null column for each column of `batch`."""
    frame = batch.frame
    if isinstance(frame, ArrowRows):
        from fieldwise.data.readers.columns.original_values import convert_to_polars

        schema = {
            column.field.name: convert_to_polars(column, frame.start, frame.start).dtype
            for column in frame.columns
        }
    else:
        schema = {} if frame is None else frame.schema
    return {name: ConstantColumn(None, schema.get(name, str)) for name in batch.names}


def _create_series(name: str, column: ConstantColumn, row_count: int) -> Any:
    import polars as pl

    # `Series.clear` would be shorter for nulls, but hangs in a forked child.
    return pl.Series(name, [column.value]).cast(column.dtype).new_from_index(0, row_count)


def _load_arrow_rows(name: str, column: ConstantColumn, start: int, stop: int) -> Any:
    return _create_series(name, column, stop - start).to_arrow()


def _create_arrow_column(name: str, column: ConstantColumn, row_count: int) -> Any:
    from fieldwise.data.readers.columns.arrow_columns import ArrowColumn

    field = ArrowColumn.from_series(_create_series(name, column, 1)).field
    return ArrowColumn(field, row_count, partial(_load_arrow_rows, name, column))


def _create_cells(name: str, column: ConstantColumn, row_count: int) -> Cells:
    if column.dtype not in _PARSERS:  # A column that other parts have, with a Polars dtype.
        return read_column_slice(_create_series(name, column, row_count), 0, row_count)
    cells = TextCells.from_strings(["" if column.value is None else str(column.value)])
    return cells.take(np.zeros(row_count, np.int64))


def load_with_columns(
    load_batch: BatchLoader,
    partition_columns: Mapping[str, ConstantColumn],
    merged_columns: Mapping[str, ConstantColumn],
) -> Batch:
    """Load a batch, and append those of the columns that it lacks. Sparse entries have none."""
    batch = load_batch()
    # A file that has no column in common with the first part is not a part, so it must fail.
    is_mergeable = batch.has_header and any(name in merged_columns for name in batch.names)
    candidates = {**(merged_columns if is_mergeable else {}), **partition_columns}
    added = {name: column for name, column in candidates.items() if batch.find_column(name) is None}
    if not added or batch.entries is not None:
        return batch
    row_count = len(batch)
    batch = batch.append_columns(added, lambda name: _create_cells(name, added[name], row_count))
    frame, records = batch.frame, batch.records
    if isinstance(frame, ArrowRows):
        columns = [_create_arrow_column(name, column, frame.stop) for name, column in added.items()]
        frame = replace(frame, columns=[*frame.columns, *columns])
    elif frame is not None:
        series = [_create_series(name, column, row_count) for name, column in added.items()]
        frame = type(frame)([*frame.get_columns(), *series])
    if records is not None:  # They hold JSON values, which include no dates.
        values = {
            name: str(value) if isinstance(value, date) else value
            for name, (value, _) in added.items()
        }
        records = [{**record, **values} for record in records]
    return replace(batch, frame=frame, records=records)
