"""Return the columns of a batch with their original values and types, for output."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import types

from fieldwise.data.base.batch import Batch
from fieldwise.data.base.names import is_index_level_name, is_nested_in
from fieldwise.data.base.values import format_bytes
from fieldwise.data.readers.columns.arrow_columns import ArrowColumn
from fieldwise.data.readers.columns.arrow_rows import ArrowRows
from fieldwise.data.readers.columns.nesting import ABSENT, find_nested_value


def format_json(value: Any) -> str | None:
    """Return a string or None unchanged, and any other value as JSON."""
    if value is None or isinstance(value, str):
        return value
    return json.dumps(
        _convert_keys_to_text(value),
        ensure_ascii=False,
        default=lambda item: format_bytes(item) if isinstance(item, bytes) else str(item),
    )


def _convert_keys_to_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _convert_keys_to_text(item) for key, item in value.items()}
    return list(map(_convert_keys_to_text, value)) if isinstance(value, list) else value


def _has_polars_dtype(data_type: pa.DataType) -> bool:
    """Whether Polars keeps the values of this type. It panics on some others."""
    if types.is_timestamp(data_type):  # Of the fixed offsets, it knows only whole hours.
        return ":" not in (data_type.tz or "") or data_type.tz.endswith(":00")
    if types.is_dictionary(data_type):
        return _has_polars_dtype(data_type.value_type)
    if isinstance(data_type, pa.BaseExtensionType) or types.is_decimal256(data_type):
        return False
    if types.is_interval(data_type) or types.is_union(data_type):
        return False
    fields = map(data_type.field, range(data_type.num_fields))
    return all(_has_polars_dtype(field.type) for field in fields)


def convert_to_polars(column: ArrowColumn, start: int, stop: int) -> pl.Series:
    """Return some rows with their type, or as text if Polars has no such type."""
    name = column.field.name
    array = column.read_array(start, stop)
    if not column.extension_name and _has_polars_dtype(array.type):
        return pl.Series(name, array)
    if types.is_timestamp(array.type):
        return pl.Series(name, array.cast(pa.large_string()))
    if types.is_nested(array.type) and not column.extension_name:
        return pl.Series(name, list(map(format_json, array.to_pylist())), pl.String)
    return _build_text_series(name, column.read_cells(start, stop).to_strings())


def _build_text_series(name: str, texts: Sequence[str]) -> pl.Series:
    return pl.Series(name, [text or None for text in texts], pl.String)


def _read_text_series(batch: Batch, name: str) -> pl.Series:
    return _build_text_series(name, batch.read_column(name).to_strings())


def read_original_frame(batch: Batch) -> pl.DataFrame:
    """Return all columns, with structs whole. Those of a text file are strings."""
    rows = batch.frame
    if isinstance(rows, ArrowRows):
        columns = [convert_to_polars(column, rows.start, rows.stop) for column in rows.columns]
    else:
        columns = [] if rows is None else rows.get_columns()
    typed_names = {column.name for column in columns}
    columns += [
        _read_text_series(batch, name)
        for name in batch.names
        if name not in typed_names and not any(is_nested_in(name, other) for other in typed_names)
    ]
    return pl.DataFrame([column for column in columns if not is_index_level_name(column.name)])


def _find_typed_column(batch: Batch, name: str) -> tuple[ArrowColumn, int, int] | None:
    """Return a column or a struct's field in `batch.frame`, and the range of the batch's rows."""
    rows = batch.frame
    if rows is None:
        return None
    if isinstance(rows, ArrowRows):
        columns, start, stop = list(rows.columns), rows.start, rows.stop
    else:
        series = (item for item in rows if item.name == name or is_nested_in(name, item.name))
        columns, start, stop = list(map(ArrowColumn.from_series, series)), 0, len(rows)
    named_columns = [(column.field.name, column) for column in columns]
    for path, column in named_columns:  # The loop also visits the fields that it appends.
        if path == name:
            return column, start, stop
        if is_nested_in(name, path):
            named_columns += [
                (f"{path}.{item.field.name}", item) for item in column.list_children()
            ]
    return None


def _read_json_values(batch: Batch, name: str) -> list[Any]:
    """Return a column of `batch.records`. An object whose fields have dotted keys is rebuilt."""
    records = batch.records or ()
    field_names = [other for other in batch.names if is_nested_in(other, name)]

    def read_value(record: Any) -> Any:
        if (value := find_nested_value(record, name)) is not ABSENT:
            return value
        return {key[len(name) + 1 :]: record[key] for key in field_names if key in record} or None

    return list(map(read_value, records))


def _has_empty_struct(data_type: pa.DataType) -> bool:
    field_types = [data_type.field(index).type for index in range(data_type.num_fields)]
    return data_type == pa.struct([]) or any(map(_has_empty_struct, field_types))


def _format_json_cell(value: Any) -> str | None:
    """Return the text of a CSV cell, in which the items of a flat list are joined by bars."""
    if isinstance(value, list) and not any(isinstance(item, (list, dict)) for item in value):
        return "|".join(format_json(item) or "" for item in value) or None
    return format_json(value)


def _convert_json_values(values: list[Any]) -> pa.Array:
    """Return an array of the one type that holds `values`, or else of their JSON text."""
    if not {bool, float} <= set(map(type, values)):  # pyarrow would convert true to 1.0.
        for data_type in None, pa.uint64():
            with suppress(pa.ArrowException, OverflowError):
                array = pa.array(values, data_type)
                if not _has_empty_struct(array.type) and array.to_pylist() == values:
                    return array
            if not set(map(type, values)) <= {int, type(None)}:
                break
    return pa.array(list(map(format_json, values)), pa.large_string())


def resolve_original_name(batch: Batch, name: str) -> str:
    """Return the exact name of a column, or `name` if it is that of a struct or a dict."""
    if batch.find_column(name) is None and any(is_nested_in(other, name) for other in batch.names):
        return name
    return batch.names[batch.get_column_index(name)]


def read_original_series(batch: Batch, name: str) -> pl.Series:
    """Return a column for output as text. `name` is a result of `resolve_original_name`."""
    if (typed_column := _find_typed_column(batch, name)) is not None:
        return convert_to_polars(*typed_column).alias(name)
    if _is_in_records(batch, name):
        texts = list(map(_format_json_cell, _read_json_values(batch, name)))
        return pl.Series(name, texts, pl.String)
    return _read_text_series(batch, name)


def _is_in_records(batch: Batch, name: str) -> bool:
    """False for a column that was added to the rows, such as that of a partition."""
    if batch.records is None:
        return False
    return batch.find_column(name) is None or any(
        find_nested_value(record, name) is not ABSENT for record in batch.records
    )


def read_original_array(batch: Batch, name: str) -> tuple[pa.Field, pa.Array]:
    """Like `read_original_series`, but with the exact type, for output as Parquet."""
    metadata = None
    if (typed_column := _find_typed_column(batch, name)) is not None:
        column, start, stop = typed_column
        array, metadata = column.read_array(start, stop), column.field.metadata
    elif _is_in_records(batch, name):
        array = _convert_json_values(_read_json_values(batch, name))
    else:
        array = _read_text_series(batch, name).to_arrow()
    return pa.field(name, array.type, metadata=metadata), array
