"""Infer the decimal mark of a CSV file from its first numbers that have one, wherever they are."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fieldwise.arrays import BoolArray, Int64Array, UInt8Array
from fieldwise.data.base.cells import TextCells
from fieldwise.kernels.parsing.cells import EMPTY, NULL_MARKER, TEXT
from fieldwise.kernels.parsing.characters import COMMA, POINT
from fieldwise.kernels.parsing.delimited import REPEATED_COMMAS, find_last_marks

AMBIGUOUS_NUMBER_CAUSE = (
    "may have a decimal mark or a thousands separator. Pass `scan_files(decimal=...)` with the "
    "file's decimal mark"
)
# The rows that vote, from the first conclusive one. A version number far below it has no effect.
_EVIDENCE_ROWS = 300
# The marks in a number such as 1,250 that the separator does not disambiguate. Comma-separated
# files use decimal points, and semicolon-separated files often use decimal commas.
_AMBIGUOUS_MARKS_BY_SEPARATOR = {",": (), ";": (COMMA, POINT)}
_DEFAULT_AMBIGUOUS_MARKS = (COMMA,)

# A chunk's text, and the starts and stops of its cells, of shape (n_columns, n_rows).
CellSpans = tuple[UInt8Array, Int64Array, Int64Array]


class DecimalMarkDetector:
    """Examines the chunks of a file in order, until one has a cell such as `12,5` or `12.5`."""

    def __init__(
        self, separator: str, decimal_mark: str | None, reread: Callable[[], Iterator[CellSpans]]
    ) -> None:
        """`decimal_mark` is the user's. `reread` yields all chunks, to resolve an ambiguous one."""
        self._separator = separator
        self._mark = ord(decimal_mark) if decimal_mark else None
        self._reread: Callable[[], Iterator[CellSpans]] | None = reread
        self._text_columns: set[int] = set()  # Of words, or of lists such as 501,502,503.

    @property
    def mark(self) -> int:
        return self._mark or POINT

    def add_chunk(self, spans: CellSpans) -> dict[int, int]:
        """Update `mark`. Return each column's first ambiguous row, if the file has no evidence."""
        if self._mark:
            return {}
        ambiguous_rows = self._examine_chunk(spans)
        if ambiguous_rows and not self._mark and self._reread:
            chunks, self._reread = self._reread(), None
            for other_spans in chunks:
                self._examine_chunk(other_spans)
                if self._mark:
                    break
        return {} if self._mark else ambiguous_rows

    def _examine_chunk(self, spans: CellSpans) -> dict[int, int]:
        text, starts, stops = spans
        ambiguous_marks = _AMBIGUOUS_MARKS_BY_SEPARATOR.get(
            self._separator, _DEFAULT_AMBIGUOUS_MARKS
        )
        if ambiguous_marks and not ((text == POINT).any() or (text == COMMA).any()):
            return {}
        ambiguous_rows = {}
        # The first row that is valid with only one mark, by that mark.
        evidence_rows = dict.fromkeys((POINT, COMMA), np.inf)
        last_marks = np.empty(starts.shape[1], np.uint8)
        for column in set(range(len(starts))) - self._text_columns:
            if not find_last_marks(text, starts[column], stops[column], last_marks):
                continue
            cells = TextCells(text, starts[column], stops[column])
            is_valid = _validate_numbers(cells)
            if is_valid is None or (last_marks == REPEATED_COMMAS).any():
                self._text_columns.add(column)
                continue
            is_ambiguous = is_valid[POINT] & is_valid[COMMA]
            for mark in evidence_rows:
                rows = np.flatnonzero((last_marks == mark) & is_valid[mark] & ~is_ambiguous)
                evidence_rows[mark] = min([evidence_rows[mark], *rows[:1]])
            if len(rows := np.flatnonzero(is_ambiguous & np.isin(last_marks, ambiguous_marks))):
                ambiguous_rows[column] = int(rows[0])
        if evidence_rows[COMMA] + _EVIDENCE_ROWS < evidence_rows[POINT]:
            self._mark = COMMA
        elif evidence_rows[POINT] < np.inf or not ambiguous_marks:
            self._mark = POINT
        return ambiguous_rows


def _validate_numbers(cells: TextCells) -> dict[int, BoolArray] | None:
    """Mask the cells that are numbers with each decimal mark. Return None if most are words."""
    kinds = {mark: replace(cells, decimal_mark=mark).parse_numbers()[0] for mark in (POINT, COMMA)}
    is_valid = {mark: cell_kinds != TEXT for mark, cell_kinds in kinds.items()}
    n_words = np.count_nonzero(~(is_valid[POINT] | is_valid[COMMA]))
    n_present = np.count_nonzero((kinds[POINT] != EMPTY) & (kinds[POINT] != NULL_MARKER))
    return None if 2 * n_words > n_present else is_valid
