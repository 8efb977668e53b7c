"""`ArrowColumn`, a column of Arrow data that is loaded only when its rows are read."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fieldwise.data.base.cells import Cells, CellTypeError, TextCells
from fieldwise.data.readers.column_conversion import mark_categorical
from fieldwise.data.readers.columns.arrow_cells import convert_arrow_array, find_nulls, view_values

# pandas stores these as integers and as structs. Their cells are the text that it writes to CSV.
PERIOD_EXTENSION = "pandas.period"
INTERVAL_EXTENSION = "pandas.interval"
_EXTENSION_NAME_KEY = b"ARROW:extension:name"
_EXTENSION_METADATA_KEY = b"ARROW:extension:metadata"

# The months, days and remainder of an SQL interval, and the remainder's units in a microsecond.
_ARROW_INTERVAL = np.dtype("<i4,<i4,<i8"), 1e3
_PARQUET_INTERVAL = np.dtype("<u4,<u4,<u4"), 1e-3
_DAYS_PER_MONTH = 30  # As SQL databases compare intervals.
_MICROSECONDS_PER_DAY = 86_400 * 10**6


@dataclass(frozen=True, slots=True, eq=False)
class ArrowColumn:
    field: pa.Field
    n_rows: int
    load_rows: Callable[[int, int], Any]  # Returns an array or a chunked array for (start, stop).
    is_categorical: bool = False  # Parquet has a dictionary type only for categories of text.
    is_parquet_interval: bool = False  # pyarrow reads that type as bytes.

    @classmethod
    def from_array(cls, field: pa.Field, array: Any) -> Self:
        return cls(field, len(array), lambda start, stop: array[start:stop])

    @classmethod
    def from_series(cls, series: Any) -> Self:
        """Wrap a Polars Series, or a pandas Series whose dtype is an `ArrowDtype`."""
        dtype = series.dtype
        array = series.to_arrow() if hasattr(series, "to_arrow") else pa.array(series)
        metadata = None
        if hasattr(dtype, "ext_name") and not isinstance(array.type, pa.BaseExtensionType):
            metadata = {
                _EXTENSION_NAME_KEY: dtype.ext_name(),
                _EXTENSION_METADATA_KEY: dtype.ext_metadata() or "",
            }
        return cls.from_array(pa.field(str(series.name), array.type, metadata=metadata), array)

    def __len__(self) -> int:
        return self.n_rows

    @property
    def extension_name(self) -> str:
        """The name of the extension type, whether or not it is registered, or the empty string."""
        if isinstance(self.field.type, pa.BaseExtensionType):
            return self.field.type.extension_name
        return (self.field.metadata or {}).get(_EXTENSION_NAME_KEY, b"").decode(errors="replace")

    def list_children(self) -> list["ArrowColumn"]:
        """Return the fields of a struct, which are null where it is. Other types have none."""
        if not pa.types.is_struct(self.field.type) or self.extension_name:
            return []
        return [
            ArrowColumn(field, self.n_rows, partial(self._load_child_rows, index))
            for index, field in enumerate(self.field.type)
        ]

    def _load_child_rows(self, index: int, start: int, stop: int) -> pa.Array:
        return self.read_array(start, stop).flatten()[index]

    def read_array(self, start: int, stop: int) -> pa.Array:
        """Return the rows from `start` up to `stop`. SQL intervals become durations."""
        array = self.load_rows(start, stop)
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        if self.is_parquet_interval:
            return _convert_intervals(array, *_PARQUET_INTERVAL)
        if array.type == pa.month_day_nano_interval():
            return _convert_intervals(array, *_ARROW_INTERVAL)
        return array

    def read_cells(self, start: int, stop: int) -> Cells:
        array = self.read_array(start, stop)
        cells: Cells
        if self.extension_name in (PERIOD_EXTENSION, INTERVAL_EXTENSION):
            cells = self._format_pandas_values(array)
        else:
            cells = convert_arrow_array(array)
        return mark_categorical(cells) if self.is_categorical else cells

    def _format_pandas_values(self, array: pa.Array) -> TextCells:
        try:
            import pandas as pd
        except ImportError:
            raise CellTypeError(
                f"The type {self.extension_name} needs pandas. Run `pip install pandas`."
            ) from None
        if isinstance(array, pa.ExtensionArray):
            metadata, array = array.type.__arrow_ext_serialize__(), array.storage
        else:
            metadata = self.field.metadata.get(_EXTENSION_METADATA_KEY, b"")
        try:
            parameters = json.loads(metadata)
            if self.extension_name == INTERVAL_EXTENSION:
                bounds = (bound.to_pandas() for bound in array.flatten())
                values = pd.IntervalIndex.from_arrays(*bounds, closed=parameters["closed"])
            else:
                ordinals = array.fill_null(pd.NaT.value).to_numpy()
                values = pd.PeriodIndex.from_ordinals(ordinals, freq=parameters["freq"])
        except (ValueError, TypeError, KeyError) as error:
            raise CellTypeError(
                f"The type {self.extension_name} is invalid ({error}). Write the column as text."
            ) from None
        codes, distinct_values = values.factorize()  # The code of a missing value is -1.
        return TextCells.from_strings([*map(str, distinct_values), ""]).take(codes)


def _convert_intervals(array: pa.Array, dtype: np.dtype[Any], units: float) -> pa.Array:
    parts = view_values(array, dtype)
    days = parts["f0"].astype(np.int64) * _DAYS_PER_MONTH + parts["f1"]
    microseconds = days * _MICROSECONDS_PER_DAY + np.rint(parts["f2"] / units).astype(np.int64)
    return pa.array(microseconds, pa.duration("us"), mask=find_nulls(array))


def list_table_columns(table: Any) -> list[ArrowColumn]:
    """Return the columns of a `pa.Table` or a `pa.RecordBatch`."""
    categorical_names = find_categorical_names(table.schema)
    return [
        replace(
            ArrowColumn.from_array(field, array), is_categorical=field.name in categorical_names
        )
        for field, array in zip(table.schema, table.columns, strict=True)
    ]


def find_categorical_names(schema: pa.Schema) -> set[str]:
    """Return the columns that had the dtype `category` in the pandas frame that was saved."""
    try:
        columns = (schema.pandas_metadata or {}).get("columns", ())
        return {item["name"] for item in columns if item["pandas_type"] == "categorical"}
    except (ValueError, LookupError, TypeError, AttributeError):  # The values remain readable.
        return set()
