"""Read a column as vectors of one length, from lists of numbers or from their text."""

from typing import NamedTuple

import numpy as np

from fieldwise.arrays import BoolArray, FloatArray, Int64Array, compute_offsets
from fieldwise.data.base.batch import Batch
from fieldwise.data.base.cells import Cells, ListCells, NumberCells, TextCells
from fieldwise.data.base.float_lists import FloatLists
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.errors import DataError
from fieldwise.kernels.parsing.cells import EMPTY, NULL_MARKER
from fieldwise.kernels.parsing.characters import POINT

TEXT_CHUNK_CELLS = 1024  # Bounds the memory for the spans of the elements.
_ELLIPSIS = "..."


class Vectors(NamedTuple):
    matrix: FloatArray  # (n_vectors, length). It may have rows that no code refers to.
    codes: Int64Array  # (n_rows,) The index in `matrix`, or -1 for a missing vector.

    def check_finite(self, is_finite: BoolArray, batch: Batch, column: str) -> None:
        """Raise `DataError` for the first row whose vector has a False in the 2D `is_finite`."""
        for row in np.flatnonzero(~np.append(is_finite.all(axis=1), True)[self.codes])[:1].tolist():
            magnitudes = np.abs(self.matrix[self.codes[row]])
            index = int(np.argmax(magnitudes))  # That of the first NaN, if there is one.
            if np.isnan(magnitudes[index]):
                problem = "is not a number"
            else:
                problem = f"is {self.matrix[self.codes[row], index]:g}"
            batch.raise_row_error(
                row,
                column,
                f"holds a vector whose element {index} {problem}. Give finite float32 numbers, "
                "or leave the whole cell empty",
            )


def _parse_items(lists: ListCells) -> FloatLists:
    items = lists.items
    if isinstance(items, TextCells):  # A printed list has points, whatever the file's decimal mark.
        items = TextCells(items.text, items.starts, items.stops, POINT)
    return FloatLists.from_elements(lists.offsets, items.parse_numbers()[1])


def _parse_text(cells: TextCells, separator: str | None) -> FloatLists:
    """Parse each distinct text once."""
    codes, first_rows = KeyCounter().add(cells.compute_keys(numeric_keys=False))
    texts = cells.take(first_rows)
    is_missing = np.isin(texts.parse_numbers()[0], (EMPTY, NULL_MARKER))
    texts = TextCells(texts.text, texts.starts, np.where(is_missing, texts.starts, texts.stops))
    lengths, elements = [], []
    for start in range(0, max(len(texts), 1), TEXT_CHUNK_CELLS):
        chunk = _parse_items(texts.take(slice(start, start + TEXT_CHUNK_CELLS)).as_lists(separator))
        lengths.append(np.diff(chunk.offsets))
        with np.errstate(over="ignore"):  # `Vectors.check_finite` reports the infinity.
            elements.append(chunk.elements.astype(np.float32))
    offsets = compute_offsets(np.concatenate(lengths))
    return FloatLists.from_elements(offsets, np.concatenate(elements)).take(codes)


def convert_to_float_lists(cells: Cells, separator: str | None) -> FloatLists:
    """An item that is not a number becomes NaN. A missing cell becomes an empty list."""
    if isinstance(cells, FloatLists):
        return cells
    if isinstance(cells, TextCells):
        return _parse_text(cells, separator)
    if isinstance(cells, NumberCells):
        _, numbers = cells.parse_numbers()
        is_present = ~np.isnan(numbers)
        return FloatLists.from_elements(compute_offsets(is_present), numbers[is_present])
    return _parse_items(cells.as_lists(separator))


def read_vectors(batch: Batch, column: str, length: int, separator: str | None) -> Vectors:
    """Raise `DataError` for a vector of another `length`. The caller checks the elements."""
    cells = batch.read_column(column)
    try:
        lists = convert_to_float_lists(cells, separator)
    except DataError as error:  # NumPy has abbreviated an array.
        row = next(row for row, text in enumerate(cells.to_strings()) if _ELLIPSIS in text)
        batch.raise_row_error(row, column, f"is incomplete: {str(error).removesuffix('.')}")
    lengths = np.diff(lists.dictionary.offsets)
    is_invalid = (lengths != length) & (lengths > 0)
    if is_invalid.any():
        for row in np.flatnonzero(is_invalid[lists.codes])[:1].tolist():
            batch.raise_row_error(
                row,
                column,
                f"holds a vector of length {lengths[lists.codes[row]]:,}; expected {length:,}. "
                "Correct the cell, or leave it empty",
            )
    dense_form = lists.to_matrix()
    assert dense_form is not None
    matrix, codes = dense_form
    if matrix.shape[1] != length:  # Every vector is missing.
        matrix = np.empty((0, length), np.float32)
    return Vectors(matrix, codes)
