"""A fully loaded table, from which rows can be returned with their original values and types."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from fieldwise.arrays import Int64Array, compute_offsets
from fieldwise.data.base.batch import Batch, make_unique_name
from fieldwise.data.base.cells import LIST_TYPES, MAX_EXACT_FLOAT, TextCells
from fieldwise.data.readers.columns.arrow_rows import ArrowRows
from fieldwise.data.readers.columns.nesting import add_nested_values
from fieldwise.data.readers.files import open_source
from fieldwise.data.readers.frames import FrameSource, get_library_name
from fieldwise.data.readers.polars_frames import concat_frames, take_rows
from fieldwise.data.readers.streams.late_columns import unify_columns
from fieldwise.errors import DataError

if TYPE_CHECKING:
    import polars as pl

# Sparse input has no columns. This virtual column identifies its rows, numbered from 0.
ROW_NUMBER_COLUMN = "row"


def drop_columns(batch: Batch, names: Iterable[str]) -> Batch:
    """Return `batch` without the columns that match `names`. It need not have them."""
    dropped_indices = set(map(batch.find_column, names)) - {None}
    if not dropped_indices:
        return batch
    indices = [index for index in range(len(batch.names)) if index not in dropped_indices]
    return replace(
        batch,
        names=[batch.names[index] for index in indices],
        read_column_at=lambda index: batch.read_column_at(indices[index]),
        frame=None,
        records=None,
    )


class InMemoryTable:
    """All rows of a frame, a list of dicts, a file or a source, read once.

    Messages call in-memory data `name`. A file keeps its file name.
    """

    def __init__(self, data: Any, name: str) -> None:
        if isinstance(data, (list, tuple)) and not data:
            raise DataError(f"{name} has no rows. Pass at least one.")
        self.source = source = open_source(data, name)
        self.is_pandas = get_library_name(data) == "pandas"
        # Copies of the input, so that the caller may modify it afterwards.
        self.records: list[Mapping[Any, Any]] | None = None
        self._input_frame = data.copy() if self.is_pandas else None
        if isinstance(source, FrameSource):
            source.name = name
            if isinstance(data, (list, tuple)) and source.has_header:
                self.records = [dict(record) for record in data]
            elif isinstance(data, Mapping):
                self._input_frame = _build_polars_frame(data)
            elif source.polars_frame is not None:
                self._input_frame = source.polars_frame.clone()
        self.name = source.name
        self.batches = unify_columns([load_batch() for load_batch in source.iter_batch_loaders()])
        for batch in self.batches:
            if isinstance(batch.frame, ArrowRows):  # The file may be overwritten afterwards.
                for column in batch.frame.columns:
                    column.load_rows(0, 0)
        if not self.batches:
            raise DataError(f"{self.name} has no rows. Check the step that wrote it.")
        self.first_batch = self.batches[0]
        self.has_entries = self.first_batch.entries is not None
        if not (self.first_batch.has_header or self.has_entries):
            raise DataError(f"{self.name} does not name its columns. Add a header.")

    def __len__(self) -> int:
        return sum(map(len, self.batches))

    def _is_row_number(self, column: str) -> bool:
        return self.has_entries and column == ROW_NUMBER_COLUMN

    def resolve_column_name(self, column: str) -> str:
        """Return the exact name of the column that matches `column`."""
        if self._is_row_number(column):
            return ROW_NUMBER_COLUMN
        return self.first_batch.names[self.first_batch.get_column_index(column)]

    def list_batches_with_column(self, column: str) -> list[Batch]:
        """Return batches that all have `column`. It is empty where JSON lines have no such key."""
        if all(batch.find_column(column) is None for batch in self.batches):
            self.first_batch.get_column_index(column)  # Raises an error that lists the columns.

        def create_empty_column(batch: Batch) -> Batch:
            cells = TextCells.create_empty(len(batch))
            return replace(batch, names=[column], read_column_at=lambda _: cells)

        return [
            create_empty_column(batch) if batch.find_column(column) is None else batch
            for batch in self.batches
        ]

    def create_view(
        self, rows: Int64Array | None, dropped_columns: Sequence[str] = ()
    ) -> "InMemoryTable":
        """Return a view of the increasing `rows`, or of all, without `dropped_columns`."""
        if rows is None and all(self.first_batch.find_column(n) is None for n in dropped_columns):
            return self
        return _TableView(self, rows, dropped_columns)

    def compute_keys(self, column: str, numeric_keys: bool) -> Int64Array:
        """Return the key of each cell in `column`."""
        if self._is_row_number(column):
            return np.arange(len(self))
        return np.concatenate(
            [batch.read_scalars(column).compute_keys(numeric_keys) for batch in self.batches]
        )

    @cached_property
    def frame(self) -> Any:
        """All rows, as a pandas frame if the input is one, and otherwise as a Polars frame."""
        if self._input_frame is not None:
            return self._input_frame
        import polars as pl

        if self.has_entries:
            return pl.DataFrame({ROW_NUMBER_COLUMN: np.arange(len(self))})
        if self.records is not None:
            return _build_polars_frame(_collect_columns(self.records))
        if self._json_columns is not None:
            columns = self._json_columns.items()
            return _build_polars_frame({name: _flatten_cells(cells) for name, cells in columns})
        from fieldwise.data.readers.columns.original_values import read_original_frame

        frame = concat_frames(list(map(read_original_frame, self.batches)))
        if self.first_batch.frame is not None:  # The columns already have their dtypes.
            return frame
        return pl.DataFrame(list(map(_cast_to_numbers_if_lossless, frame)))

    @cached_property
    def _json_columns(self) -> dict[Any, list[Any]] | None:
        """The parsed values of each column, if all rows are from JSON files."""
        if any(batch.records is None for batch in self.batches):
            return None
        return _collect_columns([row for batch in self.batches for row in batch.records or ()])

    def take(self, rows: Int64Array, before: Mapping[str, Any], **after: Any) -> Any:
        """Return a frame of `rows`, with the columns `before` prepended and `after` appended.

        An added column whose name is already in use gets an underscore suffix.
        """
        if self.is_pandas:
            return _add_pandas_columns(self.frame.iloc[rows].reset_index(drop=True), before, after)
        return _add_polars_columns(take_rows(self.frame, rows), before, after)

    def take_column(self, column: str, rows: Int64Array) -> Any:
        """Return `rows` of `column` as a Series."""
        names = [str(name) for name in self.frame.columns]
        if column not in names:  # A field of a struct or a dict.
            records = (add_nested_values(record, [column]) for record in self.take_records(rows))
            return _build_polars_series(column, [record.get(column) for record in records])
        index = names.index(column)
        return self.frame.iloc[rows, index] if self.is_pandas else self.frame.to_series(index)[rows]

    def take_records(self, rows: Sequence[int] | Int64Array) -> list[dict[Any, Any]]:
        """Return `rows` as dicts of built-in Python values."""
        if self.records is not None:
            return [dict(self.records[row]) for row in rows]
        if (columns := self._json_columns) is not None:
            return [{name: cells[row] for name, cells in columns.items()} for row in rows]
        if not self.is_pandas:
            return [self.frame.row(int(row), named=True) for row in rows]
        selection = self.frame.iloc[list(rows)].astype(object)
        records = selection.where(selection.notna(), None).to_dict("records")
        return [
            {name: _normalize_list_type(cell) for name, cell in record.items()}
            for record in records
        ]


class _TableView(InMemoryTable):
    """The result of `InMemoryTable.select`."""

    def __init__(
        self, table: InMemoryTable, rows: Int64Array | None, dropped_columns: Sequence[str]
    ) -> None:
        self._table = table
        self._rows = np.arange(len(table)) if rows is None else rows
        self.source, self.name, self.records = table.source, table.name, table.records
        self.is_pandas, self.has_entries = table.is_pandas, table.has_entries
        batches = [drop_columns(batch, dropped_columns) for batch in table.batches]
        self._dropped_names = set(table.first_batch.names) - set(batches[0].names)
        if rows is not None:
            offsets = compute_offsets(list(map(len, batches)))[:-1]
            batch_rows = np.split(rows, np.searchsorted(rows, offsets[1:]))
            batches = [
                batch.take(selected_rows - offset)
                for batch, selected_rows, offset in zip(batches, batch_rows, offsets, strict=True)
            ]
        self.batches = [batch for batch in batches if len(batch)] or batches[:1]
        self.first_batch = self.batches[0]
        if self.records is not None:
            self.records = [*self.take_records(np.arange(len(self)))]

    @cached_property
    def frame(self) -> Any:
        frame = self._table.frame
        is_kept = [str(name) not in self._dropped_names for name in frame.columns]
        if self.is_pandas:
            return frame.iloc[self._rows, is_kept]
        return take_rows(type(frame)(list(compress(frame.get_columns(), is_kept))), self._rows)

    def take_records(self, rows: Sequence[int] | Int64Array) -> list[dict[Any, Any]]:
        return [
            {name: cell for name, cell in record.items() if str(name) not in self._dropped_names}
            for record in self._table.take_records(self._rows[np.asarray(rows, np.int64)])
        ]


def _collect_columns(records: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    names = {name: None for record in records for name in record}
    return {name: [record.get(name) for record in records] for name in names}


def _flatten_cells(cells: list[Any]) -> list[Any]:
    """Return a column of JSON values, as JSON text if it has objects or nested lists."""
    elements = (element for cell in cells if type(cell) is list for element in cell)
    if dict not in map(type, cells) and {dict, list}.isdisjoint(map(type, elements)):
        return cells
    return [None if cell is None else json.dumps(cell, ensure_ascii=False) for cell in cells]


def _convert_to_pandas_array(values: Any) -> Any:
    library = get_library_name(values)
    if library == "pandas":
        return values.array  # Inserting a Series would align it by index.
    array = np.asarray(values)
    if library == "polars" and values.dtype.is_integer() and array.dtype.kind == "f":
        return np.array(values.to_list(), object)  # With a null, or 128 bits, NumPy has rounded.
    return array


def _add_pandas_columns(frame: Any, before: Mapping[str, Any], after: Mapping[str, Any]) -> Any:
    for index, (name, values) in enumerate(before.items()):
        frame.insert(index, make_unique_name(name, list(frame)), _convert_to_pandas_array(values))
    return frame.assign(
        **{make_unique_name(name, list(frame)): values for name, values in after.items()}
    )


def _add_polars_columns(
    frame: "pl.DataFrame", before: Mapping[str, Any], after: Mapping[str, Any]
) -> "pl.DataFrame":
    def build_series(name: str, values: Any) -> "pl.Series":
        return _build_polars_series(make_unique_name(name, frame.columns), values)

    for index, (name, values) in enumerate(before.items()):
        frame.insert_column(index, build_series(name, values))
    return frame.hstack([build_series(name, values) for name, values in after.items()])


def _cast_to_numbers_if_lossless(strings: "pl.Series") -> "pl.Series":
    """Cast a column if the numbers convert back to the same text: 7 does, but 007 does not."""
    import polars as pl

    for dtype in pl.Int64, pl.Float64:
        numbers = strings.cast(dtype, strict=False)
        if numbers.cast(pl.String).equals(strings) and numbers.is_finite().all():
            return numbers
    return strings


def _normalize_list_type(cell: Any) -> Any:
    """Convert any of `LIST_TYPES` to `list`. Return other values unchanged."""
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    return list(cell) if isinstance(cell, LIST_TYPES) else cell


def _build_polars_series(name: str, values: Any) -> "pl.Series":
    import polars as pl

    if get_library_name(values) == "pandas":
        if isinstance(values.dtype, np.dtype) and values.dtype.kind in "iu":
            return pl.Series(name, values.to_numpy())
        values = values.astype(object).where(values.notna(), None).tolist()
    if isinstance(values, list) and any(isinstance(value, Mapping) for value in values):
        return pl.Series(name, values, pl.Object)
    if isinstance(values, list) and any(isinstance(value, LIST_TYPES) for value in values):
        values = [
            cell if cell is None or isinstance(cell, list) else [cell]
            for cell in map(_normalize_list_type, values)
        ]
    series = pl.Series(name, values, strict=False)
    if isinstance(values, list) and series.dtype.is_numeric() and _has_lost_digits(values, series):
        return pl.Series(name, [None if value is None else str(value) for value in values])
    return series


def _has_lost_digits(values: list[Any], series: "pl.Series") -> bool:
    """Return whether `series` has rounded an integer of `values`, or replaced it with null."""
    return any(
        type(value) is int and abs(value) > MAX_EXACT_FLOAT and value != stored
        for value, stored in zip(values, series.to_list(), strict=True)
    )


def _build_polars_frame(columns: Mapping[Any, Any]) -> "pl.DataFrame":
    import polars as pl

    return pl.DataFrame(
        [_build_polars_series(str(name), values) for name, values in columns.items()]
    )
