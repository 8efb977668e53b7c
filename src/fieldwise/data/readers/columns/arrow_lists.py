"""`DistinctLists`, an Arrow column of float lists that stores a repeated list only once."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from fieldwise.arrays import Int64Array
from fieldwise.data.base.float_lists import FloatLists, hash_vectors
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.readers.columns.arrow_cells import convert_arrow_array, find_nulls

_EMPTY_KEY, _NULL_KEY, _FIRST_ROW_KEY = range(3)


def is_float_list_type(data_type: pa.DataType) -> bool:
    is_list = isinstance(data_type, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))
    return is_list and bool(pa.types.is_floating(data_type.value_type))


def _compute_list_keys(array: pa.Array, first_row: int) -> Int64Array:
    """If the lists differ in length, each gets its own key."""
    cells = convert_arrow_array(array)
    dense_form = cells.to_matrix() if isinstance(cells, FloatLists) else None
    if dense_form is None or array.values.null_count:  # A null item would equal a NaN.
        return _FIRST_ROW_KEY + first_row + np.arange(len(array))
    matrix, codes = dense_form
    keys = np.append(hash_vectors(matrix), _EMPTY_KEY)[codes]
    nulls = find_nulls(array)
    return keys if nulls is None else np.where(nulls, _NULL_KEY, keys)


class DistinctLists:
    """A slice of it is the plain array of those rows of `chunks`, which it reads one at a time."""

    def __init__(self, chunks: Iterable[pa.Array], data_type: pa.DataType) -> None:
        counter = KeyCounter()
        arrays, codes = [], [np.empty(0, np.int32)]
        n_rows = 0
        for chunk in chunks:
            chunk.validate(full=True)
            chunk_codes, first_rows = counter.add(_compute_list_keys(chunk, n_rows))
            arrays.append(chunk if len(first_rows) == len(chunk) else chunk.take(first_rows))
            codes.append(chunk_codes)
            n_rows += len(chunk)
        self._lists = pa.chunked_array(arrays, data_type).combine_chunks()
        self._codes = np.concatenate(codes)

    def __len__(self) -> int:
        return len(self._codes)

    def __getitem__(self, rows: slice) -> pa.Array:
        return self._lists.take(self._codes[rows])
