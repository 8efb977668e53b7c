"""Detect long ids that a spreadsheet has rounded. It keeps 15 digits, and may save only 6."""

import re
import warnings
from collections.abc import Sequence

import numpy as np

from fieldwise.arrays import BoolArray
from fieldwise.data.base.cells import ScalarCells, TextCells
from fieldwise.errors import FieldwiseWarning, quote_value

_MAX_PROBE_VALUES = 200  # Bounds the number of values that are matched in Python.
_SIGNIFICANT_DIGITS = 15
_MIN_SCIENTIFIC_EXPONENT = 11  # Excel writes a number of up to 11 digits in full.
_MIN_ZERO_FILLED_IDS = 8  # So many distinct ids do not all end in 0 by chance.
_SCIENTIFIC_PATTERN = re.compile(r"[1-9](?:[.,](?P<fraction>\d+))?E\+(?P<exponent>\d\d)")
_EXPONENT_BYTES = len("E+14")
_ZERO_FILLED_PATTERN = re.compile(rf"[1-9]\d{{{_SIGNIFICANT_DIGITS - 1}}}0+")


def _find_rounding_exponent(cell: str) -> int | None:
    """Return the exponent of a cell such as 7.12346E+14, which omits digits of a long integer."""
    match = _SCIENTIFIC_PATTERN.fullmatch(cell)
    if match is None:
        return None
    exponent = int(match["exponent"])
    is_rounded = exponent >= max(_MIN_SCIENTIFIC_EXPONENT, len(match["fraction"] or "") + 1)
    return exponent if is_rounded else None


def _has_rounded_ids(cells: ScalarCells) -> bool:
    if not isinstance(cells, TextCells):
        return False
    cells = cells.take(np.flatnonzero(cells.stops - cells.starts > _EXPONENT_BYTES))
    rows = np.flatnonzero(cells.text[cells.stops - _EXPONENT_BYTES + 1] == ord("+"))
    if len(rows):
        texts = cells.take(rows[:_MAX_PROBE_VALUES]).to_strings()
        return any(_find_rounding_exponent(text.strip()) for text in texts)
    cells = cells.take(np.flatnonzero(cells.stops - cells.starts > _SIGNIFICANT_DIGITS))
    if len(cells) < _MIN_ZERO_FILLED_IDS or (cells.text[cells.stops - 1] != ord("0")).any():
        return False
    ids = set(cells.take(slice(_MAX_PROBE_VALUES)).to_strings())
    # A timestamp with a coarse resolution has fewer significant digits.
    uses_all_digits = any(len(text.rstrip("0")) == _SIGNIFICANT_DIGITS for text in ids)
    is_rounded = uses_all_digits and all(map(_ZERO_FILLED_PATTERN.fullmatch, ids))
    return is_rounded and len(ids) >= _MIN_ZERO_FILLED_IDS


def _has_one_exponent(cells: ScalarCells) -> bool:
    """Whether every value is rounded and has the same number of digits, unlike quantities."""
    texts = filter(None, map(str.strip, cells.take(slice(_MAX_PROBE_VALUES)).to_strings()))
    exponents = set(map(_find_rounding_exponent, texts))
    return len(exponents) == 1 and None not in exponents


def check_spreadsheet_ids(column: str, chunks: Sequence[ScalarCells], is_binned: bool) -> None:
    """Warn if `chunks`, the distinct training values of `column`, are rounded ids."""
    if any(map(_has_rounded_ids, chunks)) and (not is_binned or _has_one_exponent(chunks[0])):
        _warn_about_ids(column)


def check_unseen_spreadsheet_ids(column: str, cells: ScalarCells, is_unseen: BoolArray) -> None:
    """Warn if the first of the cells that a model has no feature for are rounded ids."""
    if not isinstance(cells, TextCells):
        return
    rows = np.flatnonzero(is_unseen)[:_MAX_PROBE_VALUES]
    if len(rows) and _has_rounded_ids(cells.take(rows)):
        _warn_about_ids(column)


def _warn_about_ids(column: str) -> None:
    """The message is the same in training and for every batch, so it is shown once."""
    message = (
        f"Column {quote_value(column)} holds ids that a spreadsheet has rounded, as to "
        "7.12346E+14 or to 15 digits. Export the data again, with that column formatted as text."
    )
    warnings.warn(message, FieldwiseWarning, stacklevel=1)
