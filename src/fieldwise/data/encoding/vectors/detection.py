"""Decide whether a column holds vectors, as opposed to lists of ids or tags."""

from typing import NamedTuple

import numpy as np

from fieldwise.data.base.cells import Cells, ListCells, NumberCells, TextCells
from fieldwise.data.base.float_lists import FloatLists
from fieldwise.data.base.list_text import DEFAULT_LIST_SEPARATOR, LIST_SEPARATORS
from fieldwise.data.encoding.vectors.reading import convert_to_float_lists
from fieldwise.errors import DataError
from fieldwise.kernels.parsing.cells import EMPTY, NULL_MARKER

MAX_PROBE_CELLS = 200  # Bounds the time for each column of lists.
MIN_INFERRED_LENGTH = 2  # A list of one number is as likely a tag.
# The fraction of lists that must have the same length. The others are then errors.
MIN_EQUAL_FRACTION = 0.9
LONG_LIST_LENGTH = 16  # Such lists of fractions are hardly ever tags,
MIN_LONG_EQUAL_FRACTION = 0.5  # so a majority suffices.
MIN_NUMBER_FRACTION = 0.5  # Of the items. The others are then errors.
_PRINTED_PREFIXES = "[", "array([", "{"
_QUOTES = "'", '"'


class VectorFormat(NamedTuple):
    length: int
    separator: str | None  # Between the elements of a text without brackets.


def select_probe_cells(cells: Cells) -> Cells:
    """Return some of the cells that are not missing."""
    if isinstance(cells, ListCells):
        rows = np.flatnonzero(np.diff(cells.offsets))
    else:
        first_cells = cells.take(slice(MAX_PROBE_CELLS))
        if not np.isin(first_cells.parse_numbers()[0], (EMPTY, NULL_MARKER)).any():
            return first_cells  # Avoids parsing every cell of an ordinary column.
        rows = np.flatnonzero(~np.isin(cells.parse_numbers()[0], (EMPTY, NULL_MARKER)))
    return cells.take(rows[:: len(rows) // MAX_PROBE_CELLS + 1])


def are_empty_lists(probe: Cells) -> bool:
    """Whether every cell is the text `[]`."""
    has_only_pairs = isinstance(probe, TextCells) and (probe.stops - probe.starts == 2).all()
    return bool(has_only_pairs) and set(probe.to_strings()) == {"[]"}


def _infer_separator(probe: Cells) -> str:
    text = probe.take(slice(1)).to_strings()[0].strip() if isinstance(probe, TextCells) else ""
    if text.startswith(_PRINTED_PREFIXES):
        return DEFAULT_LIST_SEPARATOR
    return next((mark for mark in LIST_SEPARATORS if mark in text), DEFAULT_LIST_SEPARATOR)


def _may_hold_floats(probe: Cells) -> bool:
    """Strings are tags even if they spell numbers, and so is text without brackets."""
    if isinstance(probe, ListCells):
        return isinstance(probe, FloatLists)
    if isinstance(probe, NumberCells):
        return False
    text = probe.take(slice(1)).to_strings()[0].strip()
    return text.startswith(_PRINTED_PREFIXES) and not any(quote in text for quote in _QUOTES)


def detect_vector_format(probe: Cells, *, has_vector_role: bool) -> VectorFormat | None:
    """Return None for a column of other values. `probe` is from `select_probe_cells`."""
    if not (has_vector_role or _may_hold_floats(probe)):
        return None
    separator = _infer_separator(probe)
    try:
        lists = convert_to_float_lists(probe, separator)
    except DataError:
        if has_vector_role:
            raise
        return None  # The role `list` reports it.
    lengths = np.diff(lists.offsets)
    lengths = lengths[lengths > 0]
    if not len(lengths):
        return None
    length = int(np.bincount(lengths).argmax())
    if has_vector_role:
        return VectorFormat(length, separator)
    _, numbers = lists.items.parse_numbers()
    min_fraction = MIN_LONG_EQUAL_FRACTION if length >= LONG_LIST_LENGTH else MIN_EQUAL_FRACTION
    is_vector = (
        length >= MIN_INFERRED_LENGTH
        and (lengths == length).mean() >= min_fraction
        and np.isfinite(numbers).mean() >= MIN_NUMBER_FRACTION
        and (np.floor(numbers) < numbers).any()  # Whole numbers are ids, whatever their type.
    )
    return VectorFormat(length, separator) if is_vector else None
