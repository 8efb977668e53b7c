"""Convert the extension types in which Ray Data stores NumPy cells and Python objects."""

from typing import Any

import pandas as pd
import pyarrow as pa
from ray.data.extensions import ArrowVariableShapedTensorType, TensorDtype

_EXTENSION_PREFIX = "ray.data."


def _is_ray_type(data_type: pa.DataType) -> bool:
    return getattr(data_type, "extension_name", "").startswith(_EXTENSION_PREFIX)


def _is_numeric_vector(data_type: Any) -> bool:
    """Whether the storage is a plain list. Ray stores text as UTF-32, and flattens a matrix."""
    if len(getattr(data_type, "shape", ())) != 1:
        return False
    return pa.types.is_integer(data_type.value_type) or pa.types.is_floating(data_type.value_type)


def _unwrap_vectors(column: pa.ChunkedArray) -> pa.ChunkedArray:
    lists = pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
    return lists.flatten()[0] if isinstance(column.type, ArrowVariableShapedTensorType) else lists


def _convert_to_objects(column: pa.ChunkedArray) -> "pd.Series[Any]":
    cells = [
        cell if is_valid else None
        for chunk in column.chunks
        for cell, is_valid in zip(
            chunk.to_numpy(zero_copy_only=False), chunk.is_valid().to_pylist(), strict=True
        )
    ]
    return pd.Series(cells, dtype=object)


def _convert_table(table: pa.Table) -> Any:
    for index, field in enumerate(table.schema):
        if _is_ray_type(field.type) and _is_numeric_vector(field.type):
            table = table.set_column(index, field.name, _unwrap_vectors(table[index]))
    if not any(map(_is_ray_type, table.schema.types)):
        return table
    convert = {True: _convert_to_objects, False: pd.arrays.ArrowExtensionArray}
    columns = zip(table.column_names, table.columns, strict=True)
    return pd.DataFrame(
        {name: convert[_is_ray_type(column.type)](column) for name, column in columns}
    )


def _convert_frame(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.copy(deep=False)
    for index, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, TensorDtype):
            cells = list(frame.iloc[:, index].to_numpy())
            frame.isetitem(index, pd.Series(cells, frame.index, object))
    return frame


def convert_block(block: Any) -> Any:
    """Return a frame with the cells that were given to Ray, such as lists in place of tensors."""
    if isinstance(block, pa.Table):
        return _convert_table(block)
    return _convert_frame(block) if isinstance(block, pd.DataFrame) else block
