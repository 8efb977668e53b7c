"""The formula guard of CSV output: how it is written, and how the reader removes it.

Text that a spreadsheet would evaluate is written in quotes, after an apostrophe: `"'=1+1"`. So is
such text after apostrophes of its own, which makes the guard reversible.

In other files, an apostrophe is part of the value, and models have been trained on such values. The
reader therefore removes it only from a quoted cell, and only if the header ends in an unquoted
score column. Other writers quote either all text, with the header, or only the text that needs it.
"""

import re
from typing import TYPE_CHECKING

import numpy as np

from fieldwise.arrays import Int64Array, UInt8Array
from fieldwise.kernels.parsing.characters import APOSTROPHE, QUOTE

if TYPE_CHECKING:
    import polars as pl

SCORE_COLUMN = "score"  # The last column of every output table.
_FORMULA_REGEX = r"'*[=+\-@\t\r\n]"
_SIGNED_NUMBER_REGEX = r"^[+-](\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?$"
_GUARDED_CELL_PATTERN = re.compile(f"'{_FORMULA_REGEX}".encode())
_OUTPUT_HEADER_END_PATTERN = re.compile(rf"[,\t]{SCORE_COLUMN}_*$")


def format_text_cells(cells: "pl.Expr", separator: str) -> "pl.Expr":
    """Return strings as CSV cells: guarded if they are formulas, and quoted where necessary."""
    import polars as pl

    is_formula = cells.str.contains(f"^{_FORMULA_REGEX}") & ~cells.str.contains(
        _SIGNED_NUMBER_REGEX
    )
    needs_quotes = cells.str.contains(f'^$|["\r\n{separator}]')  # "" is not a missing value.
    escaped = cells.str.replace_all('"', '""', literal=True)
    return (
        pl.when(is_formula)
        .then("\"'" + escaped + '"')
        .when(needs_quotes)
        .then('"' + escaped + '"')
        .otherwise(cells)
    )


def is_output_header(header_text: str) -> bool:
    """Return whether the unparsed header of a file is that of an output table."""
    return _OUTPUT_HEADER_END_PATTERN.search(header_text) is not None


def remove_name_guard(name: str, header_text: str) -> str:
    """Return a column name of the output header `header_text` without its guard."""
    is_quoted = '"' + name.replace('"', '""') in header_text
    return name[1:] if is_quoted and _GUARDED_CELL_PATTERN.match(name.encode()) else name


def skip_cell_guards(text: UInt8Array, starts: Int64Array, stops: Int64Array) -> Int64Array:
    """Return a copy of `starts` that is past the guard of each cell of an output table."""
    starts = starts.copy()
    for row in np.flatnonzero((text[starts] == APOSTROPHE) & (text[starts - 1] == QUOTE)):
        if _GUARDED_CELL_PATTERN.match(text.data, starts[row], stops[row]):
            starts[row] += 1
    return starts
