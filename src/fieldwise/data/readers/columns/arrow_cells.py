"""Convert an Arrow array to `Cells`.

Values are read from the buffers, because `to_numpy` and `pa.array` import pandas, which is slow.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray
from pyarrow import types

from fieldwise.arrays import BoolArray, Int64Array, compute_offsets
from fieldwise.data.base.cells import (
    Cells,
    CellTypeError,
    ListCells,
    NumberCells,
    TextCells,
    convert_objects_to_cells,
)
from fieldwise.data.base.float_lists import wrap_float_lists
from fieldwise.data.base.values import format_map_entry, format_uuid
from fieldwise.data.readers.column_conversion import (
    NESTED_LIST_MESSAGE,
    convert_numpy_array,
    mark_categorical,
)
from fieldwise.kernels.parsing.characters import ASCII_LIMIT

UUID_EXTENSION = "arrow.uuid"


def view_values(array: pa.Array, dtype: DTypeLike, n_extra: int = 0) -> NDArray[Any]:
    """Return the fixed-width values of `array`, or with `n_extra` of 1, its offsets."""
    if not len(array):
        return np.zeros(n_extra, dtype)
    stop = array.offset + len(array) + n_extra
    return np.frombuffer(array.buffers()[1], dtype, stop)[array.offset :]


def _read_bits(array: pa.Array, buffer_index: int) -> BoolArray:
    first_byte, first_bit = divmod(array.offset, 8)
    bitmap = np.frombuffer(array.buffers()[buffer_index], np.uint8)[first_byte:]
    bits = np.unpackbits(bitmap, count=first_bit + len(array), bitorder="little")
    return bits[first_bit:].view(bool)


def find_nulls(array: pa.Array) -> BoolArray | None:
    return ~_read_bits(array, 0) if array.null_count else None


def _read_offsets(array: pa.Array, is_large: bool) -> Int64Array:
    return view_values(array, np.int64 if is_large else np.int32, n_extra=1).astype(np.int64)


def _fill_nulls(array: pa.Array, values: NDArray[Any], replacement: Any) -> NDArray[Any]:
    nulls = find_nulls(array)
    return values if nulls is None else np.where(nulls, replacement, values)


def _convert_integers(array: pa.Array) -> NumberCells:
    if types.is_boolean(array.type):
        values = _read_bits(array, 1).view(np.int8)
    else:
        values = view_values(array, str(array.type))
    return NumberCells(_fill_nulls(array, values, 0), missing=find_nulls(array))


def _convert_times(array: pa.Array) -> Cells:
    """Convert dates, timestamps and durations. A timestamp is stored in UTC, whatever its zone."""
    unit = {pa.date32(): "D", pa.date64(): "ms"}.get(array.type) or array.type.unit
    dtype = np.dtype(f"{'m' if types.is_duration(array.type) else 'M'}8[{unit}]")
    times = view_values(array, f"i{array.type.byte_width}").astype(dtype)
    return convert_numpy_array(_fill_nulls(array, times, np.array("NaT", dtype)))


def _convert_strings(array: pa.Array) -> TextCells:
    offsets = _read_offsets(array, is_large=types.is_large_string(array.type))
    text = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]].copy()
    offsets -= offsets[0]
    is_ascii = text.max(initial=0) < ASCII_LIMIT
    if not is_ascii:
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:
            raise CellTypeError("A cell holds invalid UTF-8. Write the text as UTF-8.") from None
    stops = _fill_nulls(array, offsets[1:], offsets[:-1])
    return TextCells(text, offsets[:-1], stops, may_be_decomposed=not is_ascii)


def _convert_lists(array: pa.Array) -> ListCells:
    """Convert lists, or maps, whose entries become items such as `size=3`."""
    if types.is_fixed_size_list(array.type):
        offsets = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    else:
        offsets = _read_offsets(array, is_large=types.is_large_list(array.type))
    elements = array.values[offsets[0] : offsets[-1]]
    offsets -= offsets[0]
    if types.is_map(array.type):
        keys, values = (_convert_elements(part).to_strings() for part in elements.flatten())
        entries = [format_map_entry(*entry) for entry in zip(keys, values, strict=True) if entry[1]]
        entry_offsets = compute_offsets(np.array(list(map(bool, values)), np.int64))
        lists = ListCells(entry_offsets[offsets], TextCells.from_strings(entries))
    else:
        lists = ListCells(offsets, _convert_elements(elements))
    nulls = find_nulls(array)
    if nulls is None or not np.diff(lists.offsets)[nulls].any():
        return wrap_float_lists(lists)
    # A null may cover elements, which are not its items. It selects an appended empty list.
    padded_lists = ListCells(np.append(lists.offsets, lists.offsets[-1]), lists.items)
    return wrap_float_lists(padded_lists).take(np.where(nulls, len(lists), np.arange(len(lists))))


def _convert_elements(elements: pa.Array) -> TextCells | NumberCells:
    cells = convert_arrow_array(elements)
    if isinstance(cells, ListCells):
        raise CellTypeError(NESTED_LIST_MESSAGE)
    return cells


def _convert_dictionary(array: pa.Array) -> Cells:
    if len(array.dictionary) > len(array) or array.null_count:
        cells = convert_arrow_array(array.dictionary_decode())
    else:
        indices = view_values(array.indices, str(array.type.index_type)).astype(np.int64)
        cells = convert_arrow_array(array.dictionary).take(indices)
    return mark_categorical(cells)


def convert_arrow_array(array: pa.Array) -> Cells:
    data_type = array.type
    if isinstance(data_type, pa.BaseExtensionType):
        if data_type.extension_name != UUID_EXTENSION:
            return convert_arrow_array(array.storage)
        values = array.storage.to_pylist()
        return TextCells.from_strings([format_uuid(value) if value else "" for value in values])
    if types.is_null(data_type) or not len(array):
        return TextCells.create_empty(len(array))
    if types.is_integer(data_type) or types.is_boolean(data_type):
        return _convert_integers(array)
    if types.is_floating(data_type):
        return NumberCells(
            _fill_nulls(array, view_values(array, f"f{data_type.byte_width}"), np.nan)
        )
    if types.is_string(data_type) or types.is_large_string(data_type):
        return _convert_strings(array)
    if types.is_date(data_type) or types.is_timestamp(data_type) or types.is_duration(data_type):
        return _convert_times(array)
    if types.is_time(data_type):  # Without fractions of a second, as Polars prints it.
        return _convert_strings(array.cast(pa.time32("s"), safe=False).cast(pa.large_string()))
    if types.is_decimal(data_type) or types.is_string_view(data_type):
        return _convert_strings(array.cast(pa.large_string()))
    if types.is_dictionary(data_type):
        return _convert_dictionary(array)
    if isinstance(data_type, (pa.ListType, pa.LargeListType, pa.FixedSizeListType)):  # Or a map.
        return _convert_lists(array)
    return convert_objects_to_cells(array.to_pylist())
