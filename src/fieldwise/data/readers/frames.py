"""In-memory data as a source: pandas, Polars and Arrow tables, arrays, sparse matrices and dicts.

No table library is imported with this module. Polars processes only input that is already a
Polars frame, because its thread pool does not survive a fork.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fieldwise.data.base.batch import Batch, BatchLoader, Entries, check_column_names
from fieldwise.data.base.cells import Cells
from fieldwise.data.base.float_lists import convert_python_values
from fieldwise.data.readers.column_conversion import (
    convert_numpy_array,
    convert_pandas_series,
    convert_polars_series,
)
from fieldwise.data.readers.columns.arrow_rows import ArrowRows
from fieldwise.data.readers.columns.nesting import RecordColumn, flatten_columns
from fieldwise.data.readers.polars_frames import collect_frame
from fieldwise.errors import DataError, quote_value
from fieldwise.limits import MAX_VALUE

_TARGET_BATCH_CELLS = 1 << 21  # Bounds the memory of a batch, whatever the table's width.
_MIN_BATCH_ROWS = 1 << 10  # Amortizes the overhead of each column in a wide table.
_MAX_BATCH_ROWS = 1 << 17  # Splits a narrow table into batches that threads can load in parallel.
_ARROW_DTYPE_NAMES = "Struct", "Map", "Extension", "ArrowDtype"  # Of Polars, and one of pandas.


def get_library_name(value: object) -> str:
    """Return "pandas", "polars" or "scipy" if `value` inherits from one of their types, or ""."""
    packages = (base.__module__.partition(".")[0] for base in type(value).__mro__)
    return next((name for name in packages if name in ("pandas", "polars", "scipy")), "")


def make_default_names(n_columns: int) -> list[str]:
    return [f"x{index}" for index in range(n_columns)]


def choose_batch_size(cells_per_row: int) -> int:
    """Return the number of rows in a batch."""
    n_rows = _TARGET_BATCH_CELLS // max(cells_per_row, 1)
    return min(max(n_rows, _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)


def as_records(rows: Sequence[Any]) -> list[Mapping[Any, Any]]:
    """Return `rows` as mappings. Converts dict-like rows, such as those of a pandas frame."""
    if all(issubclass(row_type, Mapping) for row_type in set(map(type, rows))):
        return list(rows)
    for row in rows:
        if not hasattr(row, "keys"):
            raise DataError(f"A row is a {type(row).__name__}. Pass a dict from column to value.")
    return list(map(dict, rows))


def _is_record_list(data: Any) -> bool:
    """Whether `data` is a list of dicts, or of pandas Series whose index is not just positions."""
    if not (isinstance(data, (list, tuple)) and data):
        return False
    if isinstance(row := data[0], Mapping):
        return True
    return get_library_name(row) == "pandas" and row.ndim == 1 and row.index.dtype.kind not in "iu"


def _is_arrow_table(data: Any) -> bool:
    return hasattr(type(data), "to_pydict") and hasattr(type(data), "schema")


def is_table(data: Any) -> bool:
    """Return whether `data` has named columns."""
    if get_library_name(data) in ("pandas", "polars"):
        return hasattr(type(data), "columns")
    return isinstance(data, Mapping) or _is_record_list(data) or _is_arrow_table(data)


def is_lazy_frame(data: Any) -> bool:
    return get_library_name(data) == "polars" and hasattr(data, "collect")


def materialize_table(data: Any) -> Any:
    """Collect a Polars `LazyFrame`. Pass other data on."""
    return collect_frame(data) if is_lazy_frame(data) else data


def read_column_slice(column: Any, start: int, stop: int) -> Cells:
    """Convert the rows from `start` up to `stop` of a Series, an array or a list."""
    if "read_cells" in vars(type(column)):  # An `ArrowColumn`. `hasattr` is slow on Polars types.
        return column.read_cells(start, stop)
    library = get_library_name(column)
    if library == "pandas":
        is_partial = stop - start < len(column)
        return convert_pandas_series(column.iloc[start:stop] if is_partial else column)
    if library == "polars":
        return convert_polars_series(column.slice(start, stop - start))
    if isinstance(column, np.ndarray):
        return convert_numpy_array(column[start:stop])
    return convert_python_values(column[start:stop])


def _wrap_arrow_series(column: Any) -> Any:
    """Return an `ArrowColumn` for a Series of a type that only Arrow describes, else `column`."""
    dtype = getattr(column, "dtype", None)
    if dtype is None or isinstance(dtype, np.dtype):
        return column
    while hasattr(dtype, "inner"):  # A Polars list.
        dtype = dtype.inner
    type_name = type(dtype).__name__
    if type_name == "Object":
        return column.to_list()
    if type_name not in _ARROW_DTYPE_NAMES:
        return column
    from fieldwise.data.readers.columns.arrow_columns import ArrowColumn

    return ArrowColumn.from_series(column)


def _is_column(value: Any) -> bool:
    if isinstance(value, (str, bytes, Mapping)) or not hasattr(value, "__getitem__"):
        return False
    return getattr(value, "shape", None) != ()  # NumPy scalars have `__getitem__`.


def _count_dict_rows(columns: Mapping[Any, Any]) -> int:
    """Return the common length of a dict's columns. Raise `DataError` if they have none."""
    if not columns:
        raise DataError("The dict has no columns. Pass a dict from column name to values.")
    for name, column in columns.items():
        if not _is_column(column):
            raise DataError(
                f"The dict's value for {quote_value(name)} has type {type(column).__name__}; "
                "expected a column of values. For one row, use predict_one."
            )
    lengths = set(map(len, columns.values()))
    if len(lengths) > 1:
        raise DataError(
            f"The dict's columns have lengths from {min(lengths):,} to {max(lengths):,}; "
            "expected equal lengths. For one row, use predict_one."
        )
    return lengths.pop()


def _split_into_columns(data: Any) -> tuple[list[Any] | None, list[Any], int]:
    """Return the column names (None for a plain array), the columns and the row count."""
    if isinstance(data, Mapping):
        return list(data), list(data.values()), _count_dict_rows(data)
    if isinstance(data, ArrowRows):
        return [column.field.name for column in data.columns], list(data.columns), data.stop
    if _is_record_list(data):
        names = list({name: None for record in data for name in record})
        return names, [RecordColumn(data, name) for name in names], len(data)
    if is_table(data):
        is_polars = get_library_name(data) == "polars"
        columns = data.get_columns() if is_polars else [column for _, column in data.items()]
        return list(data.columns), columns, len(data)
    array = np.asarray(data, dtype=object if isinstance(data, (list, tuple)) else None)
    if array.dtype.names:
        return list(array.dtype.names), [array[name] for name in array.dtype.names], len(array)
    if array.ndim != 2:
        # scikit-learn's estimator checks match "Reshape your data".
        raise DataError(
            f"Expected a table, but got {type(data).__name__} with {array.ndim} dimensions. "
            "Reshape your data to rows and columns."
        )
    return None, list((data if np.ma.isMaskedArray(data) else array).T), len(array)


def _read_sparse_rows(matrix: Any, start: int, stop: int) -> Entries:
    """Convert the rows from `start` up to `stop` of a CSR matrix, and sum duplicate entries."""
    rows = matrix[start:stop]
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    offsets = rows.indptr.astype(np.int64)
    is_valid = np.abs(rows.data.astype(np.float64)) <= MAX_VALUE  # False for NaN.
    if len(invalid_entries := np.flatnonzero(~is_valid)):
        entry_index = invalid_entries[0]
        row = start + np.searchsorted(offsets, entry_index, side="right") - 1
        raise DataError(
            f"The sparse matrix holds {rows.data[entry_index]} in row {row}, column "
            f"{rows.indices[entry_index]}. Remove NaN, inf and magnitudes above {MAX_VALUE:g}."
        )
    return Entries(
        offsets=offsets,
        fields=None,
        features=rows.indices.astype(np.int64),
        values=rows.data.astype(np.float32),
        matrix_width=matrix.shape[1],
    )


class FrameSource:
    """An in-memory table or sparse matrix.

    `extras` are further columns, such as the labels. Messages call the data `name`, and number its
    rows from `first_row`.
    """

    def __init__(
        self,
        data: Any,
        extras: Mapping[str, Any] | None = None,
        name: str = "The data",
        first_row: int = 0,
    ) -> None:
        self.name = name
        self.first_row = first_row
        data = materialize_table(data)
        if _is_arrow_table(data):
            from fieldwise.data.readers.columns.arrow_columns import list_table_columns

            data = ArrowRows(list_table_columns(data), 0, len(data))
        library = get_library_name(data)
        self._arrow_rows = data if isinstance(data, ArrowRows) else None
        self.records = as_records(data) if _is_record_list(data) else None
        self.polars_frame = data if library == "polars" else None
        self.sparse_matrix = data.tocsr() if library == "scipy" and data.ndim == 2 else None
        if self.sparse_matrix is None:
            header, self.columns, self.n_rows = _split_into_columns(self.records or data)
        else:
            header = None
            self.columns = []
            self.n_rows = data.shape[0]
        self.has_header = header is not None
        if header is None:
            self.names = make_default_names(len(self.columns))
        else:
            columns = list(map(_wrap_arrow_series, self.columns))
            self.names, self.columns = flatten_columns(list(map(str, header)), columns)
        for column_name, column in (extras or {}).items():
            self._append_column(column_name, column)
        check_column_names(self.names, name, n_exempt_columns=len(extras or {}))

    def _append_column(self, column_name: str, column: Any) -> None:
        if len(column) != self.n_rows:
            # "inconsistent numbers of samples" is scikit-learn's wording for this error.
            raise DataError(
                f"{self.name} has {self.n_rows} rows, but {column_name} has {len(column)}. "
                "These are inconsistent numbers of samples: pass one value for each row."
            )
        self.names.append(column_name)
        self.columns.append(column)

    def read_batch(self, start: int, stop: int) -> Batch:
        """Return the rows from `start` up to `stop`."""
        matrix = self.sparse_matrix
        frame = None if self.polars_frame is None else self.polars_frame.slice(start, stop - start)
        if self._arrow_rows is not None:
            frame = replace(self._arrow_rows, start=start, stop=stop)
        return Batch(
            origin=self.name,
            names=self.names,
            read_column_at=lambda index: read_column_slice(self.columns[index], start, stop),
            line_numbers=np.arange(start, stop) + self.first_row,
            has_header=self.has_header,
            entries=None if matrix is None else _read_sparse_rows(matrix, start, stop),
            frame=frame,
            records=None if self.records is None else self.records[start:stop],
        )

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        """Yield at least one loader, so that a table with no rows still reports its columns."""
        if self.sparse_matrix is None:
            cells_per_row = len(self.columns)
        else:
            cells_per_row = self.sparse_matrix.nnz // max(self.n_rows, 1)
        batch_size = choose_batch_size(cells_per_row)
        for start in range(0, max(self.n_rows, 1), batch_size):
            yield partial(self.read_batch, start, min(start + batch_size, self.n_rows))
