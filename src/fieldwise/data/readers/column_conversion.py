"""Convert a NumPy array, a pandas Series or a Polars Series to `Cells`.

`fill_null` takes a strategy here, because with a value it would hang in a forked child.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fieldwise.arrays import compute_offsets
from fieldwise.data.base.cells import (
    Cells,
    CellTypeError,
    ListCells,
    NumberCells,
    TextCells,
    convert_objects_to_cells,
)
from fieldwise.data.base.float_lists import FloatLists, convert_python_values, wrap_float_lists

NESTED_LIST_MESSAGE = "A cell holds a nested list. Flatten the column, or ignore it."

# Values of `dtype.kind`.
_BOOL_KIND = "b"
_UNSIGNED_KIND = "u"
_FLOAT_KIND = "f"
_COMPLEX_KIND = "c"
_DATETIME_KIND = "M"
_TIMEDELTA_KIND = "m"
_OBJECT_KIND = "O"
_INTEGER_KINDS = "biu"
_NUMERIC_KINDS = "biufMm"


def convert_numpy_array(array: NDArray[Any]) -> Cells:
    dtype_code = array.dtype.kind
    if dtype_code == _COMPLEX_KIND:
        # scikit-learn's estimator checks match the first sentence.
        raise CellTypeError("Complex data not supported. Pass real numbers or text.")
    is_masked = np.ma.isMaskedArray(array)
    if array.ndim == 2 and dtype_code == _FLOAT_KIND and not is_masked:
        return FloatLists.from_matrix(array)
    if array.ndim != 1 or dtype_code not in _NUMERIC_KINDS or is_masked:
        return convert_python_values(array.tolist())
    if dtype_code == _DATETIME_KIND:
        timestamps = array.astype("M8[s]").astype(np.int64)
        return NumberCells(np.where(np.isnat(array), np.nan, timestamps), is_time=True)
    if dtype_code == _TIMEDELTA_KIND:
        return NumberCells(array / np.timedelta64(1, "s"), is_duration=True)
    return NumberCells(array.astype(np.int8) if dtype_code == _BOOL_KIND else array)


def mark_categorical(cells: Cells) -> Cells:
    return cells if isinstance(cells, ListCells) else replace(cells, is_categorical=True)


def convert_pandas_series(series: Any) -> Cells:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != _OBJECT_KIND:
        return convert_numpy_array(series.to_numpy())
    if getattr(dtype, "tz", None):
        return convert_numpy_array(series.dt.tz_convert(None).to_numpy())
    if dtype.kind in _INTEGER_KINDS:  # A nullable extension dtype.
        integer_dtype = np.uint64 if dtype.kind == _UNSIGNED_KIND else np.int64
        values = series.to_numpy(integer_dtype, na_value=False if dtype.kind == _BOOL_KIND else 0)
        return NumberCells(values, missing=series.isna().to_numpy())
    if dtype.kind == _FLOAT_KIND:
        return NumberCells(series.to_numpy(getattr(dtype, "numpy_dtype", float), na_value=np.nan))
    try:
        codes, distinct_values = series.factorize(use_na_sentinel=True)
    except (TypeError, NotImplementedError):  # Lists are not hashable.
        return convert_python_values(series.tolist())
    # A missing value has the code -1, which selects the trailing None.
    cells = convert_python_values([*distinct_values.tolist(), None]).take(codes)
    return mark_categorical(cells) if dtype.name == "category" else cells


def convert_polars_series(series: Any) -> Cells:
    import polars as pl

    dtype = series.dtype
    if isinstance(dtype, pl.Array) and dtype.inner.is_float() and not series.null_count():
        return FloatLists.from_matrix(series.to_numpy())
    if isinstance(dtype, (pl.List, pl.Array)):
        return _convert_polars_lists(
            series.arr.to_list() if isinstance(dtype, pl.Array) else series
        )
    if dtype == pl.Boolean:
        return convert_polars_series(series.cast(pl.Int8))
    if dtype.is_integer() and dtype not in (pl.Int128, pl.UInt128):
        if not series.null_count():
            return NumberCells(series.to_numpy())
        values = series.fill_null(strategy="zero").to_numpy()
        return NumberCells(values, missing=series.is_null().to_numpy())
    if dtype.is_float() or isinstance(dtype, (pl.Date, pl.Datetime, pl.Duration)):
        return convert_numpy_array(series.to_numpy())
    if isinstance(dtype, (pl.Struct, pl.Object, pl.Binary)):
        return convert_objects_to_cells(series.to_list())
    cells = _convert_polars_to_text(series)
    return mark_categorical(cells) if isinstance(dtype, (pl.Categorical, pl.Enum)) else cells


def _convert_polars_lists(series: Any) -> ListCells:
    lengths = series.list.len().fill_null(strategy="zero")
    is_present = lengths > 0
    items = convert_polars_series(
        (series if is_present.all() else series.filter(is_present)).explode()
    )
    if isinstance(items, ListCells):
        raise CellTypeError(NESTED_LIST_MESSAGE)
    return wrap_float_lists(ListCells(compute_offsets(lengths.to_numpy()), items))


def _convert_polars_to_text(series: Any) -> TextCells:
    import polars as pl

    strings = series.cast(pl.String).fill_null(strategy="zero")  # The empty string.
    byte_lengths = strings.str.len_bytes()
    if byte_lengths.sum() != strings.str.len_chars().sum():  # ASCII needs no normalization.
        strings = strings.str.normalize("NFC")
        byte_lengths = strings.str.len_bytes()
    buffer = bytearray(strings.str.join("").cast(pl.Binary).item())
    return TextCells.from_offsets(
        np.frombuffer(buffer, np.uint8), compute_offsets(byte_lengths.to_numpy())
    )
