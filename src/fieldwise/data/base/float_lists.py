"""`FloatLists`, a column of lists of floats that stores a repeated list only once."""

import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, Self

import numpy as np

from fieldwise.arrays import FloatArray, Int64Array, RowIndex, compute_offsets
from fieldwise.data.base.cells import (
    Cells,
    ListCells,
    NumberCells,
    TextCells,
    convert_objects_to_cells,
)
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.base.values import is_null
from fieldwise.kernels.parsing.cells import EMPTY

CHUNK_FLOATS = 1 << 16  # A copy of this many stays in the CPU cache.
SEQUENCE_TYPES = frozenset((list, tuple, np.ndarray))
_TYPE_PROBE_CELLS = 100  # JSON may write the first lists of a float column with integers only.
_HALF_WORD_BITS = 16


class FloatLists(ListCells):
    """Behaves like `dictionary.take(codes)`, whose items it creates only if a caller reads them."""

    dictionary: ListCells  # Its items are floats. Its lists need not be distinct, or all in use.
    codes: Int64Array

    def __init__(self, dictionary: ListCells, codes: Int64Array) -> None:
        vars(self).update(dictionary=dictionary, codes=codes)
        object.__setattr__(self, "texts", None)

    @classmethod
    def from_elements(cls, offsets: Int64Array, elements: FloatArray) -> Self:
        return cls(ListCells(offsets, NumberCells(elements)), np.arange(len(offsets) - 1))

    @classmethod
    def from_matrix(cls, matrix: FloatArray) -> Self:
        return cls.from_elements(np.arange(len(matrix) + 1) * matrix.shape[1], matrix.ravel())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dictionary, self.codes)

    @cached_property
    def _expanded(self) -> ListCells:
        return self.dictionary.take(self.codes)

    @cached_property
    def offsets(self) -> Int64Array:  # type: ignore[override]
        return compute_offsets(np.diff(self.dictionary.offsets)[self.codes])

    @property
    def items(self) -> TextCells | NumberCells:  # type: ignore[override]
        return self._expanded.items

    @property
    def elements(self) -> FloatArray:
        """The items of `dictionary`."""
        assert isinstance(self.dictionary.items, NumberCells)
        return self.dictionary.items.values

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: RowIndex) -> "FloatLists":
        return FloatLists(self.dictionary, self.codes[rows])

    def to_matrix(self) -> tuple[FloatArray, Int64Array] | None:
        """Return a matrix of lists, and each cell's index in it, which is -1 for an empty list.

        Return None if two other lists differ in length. The matrix may have unused rows.
        """
        lengths = np.diff(self.dictionary.offsets)
        width = lengths.max(initial=1)
        is_present = lengths > 0
        if len(self.elements) != width * np.count_nonzero(is_present):
            used_codes, codes = np.unique(self.codes, return_inverse=True)
            if len(used_codes) == len(lengths):
                return None
            return FloatLists(self.dictionary.take(used_codes), codes).to_matrix()
        matrix = self.elements.reshape(-1, width)
        indices = self.codes
        if len(matrix) < len(lengths):
            indices = np.where(is_present, np.cumsum(is_present) - 1, -1)[indices]
        if 2 * len(indices) < len(matrix):  # A few rows of a large dictionary.
            used_indices, new_indices = np.unique(indices[indices >= 0], return_inverse=True)
            matrix, indices = matrix[used_indices], np.minimum(indices, 0)
            indices[indices == 0] = new_indices
        return matrix, indices

    def deduplicate(self) -> "FloatLists":
        """Return equal cells. If their lengths are equal, the dictionary has each list once."""
        if (dense_form := self.to_matrix()) is None:
            return self
        matrix, indices = dense_form
        codes, first_indices = KeyCounter().add(hash_vectors(matrix))
        if len(first_indices) < len(matrix):
            matrix = matrix[first_indices]
        offsets = np.append(np.arange(len(matrix) + 1) * matrix.shape[1], matrix.size)
        dictionary = ListCells(offsets, NumberCells(matrix.ravel()))  # Its last list is empty.
        return FloatLists(dictionary, np.append(codes.astype(np.int64), len(matrix))[indices])


def iter_row_chunks(matrix: FloatArray) -> Iterator[slice]:
    """Split the rows of `matrix` into ranges that fit in the CPU cache."""
    n_rows = CHUNK_FLOATS // matrix.shape[1] + 1
    return (slice(start, start + n_rows) for start in range(0, len(matrix), n_rows))


def hash_vectors(matrix: FloatArray) -> Int64Array:
    """Return a key for the bits of each row."""
    dtype = np.promote_types(matrix.dtype, np.float32)
    n_words = matrix.shape[1] * dtype.itemsize // np.dtype(np.uint32).itemsize
    multipliers = np.random.PCG64(0).random_raw(n_words)
    keys = np.empty(len(matrix), np.uint64)
    for rows in iter_row_chunks(matrix):
        words = np.ascontiguousarray(matrix[rows], dtype).view(np.uint32)
        # The shift lets a sign bit affect the low bits of the key.
        keys[rows] = np.einsum("ij,j->i", words ^ words >> _HALF_WORD_BITS, multipliers)
    return keys.view(np.int64)


def wrap_float_lists(lists: ListCells) -> ListCells:
    """Return `lists` as `FloatLists` if their items are plain floats."""
    items = lists.items
    if (
        isinstance(items, NumberCells)
        and items.is_float
        and not (items.is_time or items.is_duration)
    ):
        return FloatLists(lists, np.arange(len(lists)))
    return lists


def concat_float_lists(chunks: Sequence[Cells]) -> FloatLists | None:
    """Return None unless some chunk is `FloatLists`, and the others have only empty cells."""
    if not any(isinstance(chunk, FloatLists) for chunk in chunks):
        return None
    parts = []
    for chunk in chunks:
        if isinstance(chunk, FloatLists):
            parts.append(chunk.deduplicate())
        elif isinstance(chunk, ListCells) or (chunk.parse_numbers()[0] != EMPTY).any():
            return None
        else:
            offsets = np.zeros(len(chunk) + 1, np.int64)
            parts.append(FloatLists.from_elements(offsets, np.empty(0, np.float16)))
    lengths = np.concatenate([np.diff(part.dictionary.offsets) for part in parts])
    elements = np.concatenate([part.elements for part in parts])
    first_codes = compute_offsets([len(part.dictionary) for part in parts])
    codes = np.concatenate([part.codes + first_codes[index] for index, part in enumerate(parts)])
    return FloatLists(
        ListCells(compute_offsets(lengths), NumberCells(elements)), codes
    ).deduplicate()


# Conversion of Python values.


def _starts_with_float_lists(values: Sequence[Any]) -> bool:
    n_probed = 0
    for value in values:
        if type(value) not in SEQUENCE_TYPES:
            if not is_null(value):
                return False
        elif type(value) is np.ndarray and value.dtype.kind == "f":
            return True
        elif getattr(value, "ndim", 1) == 1 and len(value):
            if any(isinstance(item, (float, np.floating)) and item % 1 > 0 for item in value):
                return True
            if (n_probed := n_probed + 1) == _TYPE_PROBE_CELLS or isinstance(value[0], str):
                return False
    return False


def _are_float_arrays(values: Sequence[Any]) -> bool:
    """This is faster than `_convert_to_array`, as it calls no Python function for each value."""
    return (
        set(map(type, values)) == {np.ndarray}
        and set(map(attrgetter("ndim"), values)) == {1}
        and all(dtype.kind == "f" for dtype in set(map(attrgetter("dtype"), values)))
    )


def _convert_to_array(value: Any) -> FloatArray:
    """Raise `struct.error` unless `value` is null, or a flat sequence of numbers."""
    if type(value) is np.ndarray:
        if value.ndim == 1 and value.dtype.kind == "f":
            return value
        value = value.tolist()
    if type(value) in SEQUENCE_TYPES:
        try:  # Unlike `np.array`, this does not parse strings, and it is faster.
            return np.frombuffer(struct.Struct(f"{len(value)}d").pack(*value))
        except struct.error:
            numbers = [np.nan if item is None else item for item in value]
            return np.frombuffer(struct.pack(f"{len(value)}d", *numbers))
    if is_null(value):
        return np.empty(0, np.float16)  # The dtype that leaves that of other arrays unchanged.
    raise struct.error


def convert_python_values(values: Sequence[Any]) -> Cells:
    """Like `convert_objects_to_cells`, but convert each object that is a list of floats once."""
    if not _starts_with_float_lists(values):
        return convert_objects_to_cells(values)
    ids = np.fromiter(map(id, values), np.int64, len(values))
    codes, first_rows = KeyCounter(capacity=len(values) + 1).add(ids)
    arrays = values if len(first_rows) == len(values) else [values[row] for row in first_rows]
    if not _are_float_arrays(arrays):
        try:
            arrays = list(map(_convert_to_array, arrays))
        except struct.error:
            return convert_objects_to_cells(values)
    lists = FloatLists.from_elements(compute_offsets([*map(len, arrays)]), np.concatenate(arrays))
    return lists.take(codes.astype(np.int64))
