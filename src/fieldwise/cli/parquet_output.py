"""Write tables whose column types may differ as one Parquet file, without changing a value."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from fieldwise.data.readers.columns.arrow_columns import ArrowColumn
from fieldwise.data.readers.columns.original_values import convert_to_polars, format_json
from fieldwise.errors import FieldwiseWarning, quote_value
from fieldwise.streams import report_temporary_file_errors

MAX_SPOOLED_BYTES = 1 << 24  # Further tables wait on disk, to bound memory.


class _TableSpool:
    """Keeps tables until the last one has shown which types the file needs."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._sizes: list[int] = []

    def append_table(self, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        with report_temporary_file_errors():
            self._sizes.append(self._file.write(sink.getvalue()))
            self._file.flush()

    def __iter__(self) -> Iterator[pa.Table]:
        self._file.seek(0)
        for size in self._sizes:
            yield pa.ipc.open_stream(self._file.read(size)).read_all()


def _cast_column(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray:
    """Raise `pa.ArrowException` if a value would change."""
    if column.type == data_type:
        return column
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), data_type)])
    return column.cast(data_type)


def _decode_dictionary(field: pa.Field) -> pa.Field:
    return field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field


def _find_common_field(fields: list[pa.Field], spool: _TableSpool) -> pa.Field | None:
    """Return a field that holds the values of all `fields`, or None if only text does."""
    if len(fields) == 1:
        return fields[0]
    schemas = [pa.schema([_decode_dictionary(field)]) for field in fields]
    with suppress(pa.ArrowException):
        field = pa.unify_schemas(schemas, promote_options="permissive").field(0)
        for table in spool:
            _cast_column(table[field.name], field.type)
        return field
    return None


def _convert_to_text(table: pa.Table, name: str) -> pa.Array:
    series = convert_to_polars(
        ArrowColumn.from_array(table.field(name), table[name]), 0, len(table)
    )
    values = series.to_list()
    if not (series.dtype.is_nested() or series.dtype.is_numeric()):
        values = [str(value) if series.dtype.is_temporal() and value else value for value in values]
    return pa.array(list(map(format_json, values)), pa.large_string())


def write_parquet(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    """`tables` are one or more, with the same column names. Each column gets their widest type."""
    with SpooledTemporaryFile(MAX_SPOOLED_BYTES) as spool_file:
        spool = _TableSpool(spool_file)
        typed_fields: dict[str, dict[pa.DataType, pa.Field]] = {}
        first_schema = None
        for table in tables:
            first_schema = first_schema or table.schema
            table = table.rename_columns(first_schema.names)
            spool.append_table(table)
            for field, column in zip(table.schema, table.columns, strict=True):
                if column.null_count < len(column):  # The type of a column of nulls is arbitrary.
                    typed_fields.setdefault(field.name, {}).setdefault(field.type, field)
        assert first_schema is not None

        fields = []
        text_names = set()
        for field in first_schema:
            variants = list(typed_fields.get(field.name, {}).values()) or [field]
            common_field = _find_common_field(variants, spool)
            if common_field is None:
                text_names.add(field.name)
                common_field = pa.field(field.name, pa.large_string())
                type_names = " and ".join(str(variant.type) for variant in variants)
                message = (
                    f"Column {quote_value(field.name)} has the types {type_names}, so it is "
                    "written as text. Give it one type in every file."
                )
                warnings.warn(message, FieldwiseWarning, stacklevel=2)
            fields.append(common_field)

        schema = pa.schema(fields)
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for table in spool:
                columns = [
                    _convert_to_text(table, field.name)
                    if field.name in text_names
                    else _cast_column(table[field.name], field.type)
                    for field in fields
                ]
                writer.write_table(pa.Table.from_arrays(columns, schema=schema))
