"""Split CSV text into cells."""

from fieldwise.arrays import Int64Array, Int64Array2D, UInt8Array
from fieldwise.kernels.base.jit import helper, inline, kernel
from fieldwise.kernels.parsing.characters import (
    CARRIAGE_RETURN,
    COMMA,
    LOWERCASE_BIT,
    NEWLINE,
    POINT,
    QUOTE,
    SPACE,
    is_letter,
)

# Error codes of `split_records`.
NO_ERROR = 0
WRONG_CELL_COUNT = 1
STRAY_QUOTE = 2  # Text follows the closing quote of a cell.

# Quoting modes: the meaning of a quote at the start of a cell.
STRICT_QUOTING = 0  # It opens a quoted cell.
NO_QUOTING = 1  # It is part of the value.
INFERRED_QUOTING = 2  # It opens a quoted cell, unless the row is complete without that.

REPEATED_COMMAS = 1  # From `find_last_marks`, for a cell such as 1,2,3.

# Results of `_classify_quote`.
_OPENING_QUOTE = 0
_BARE_QUOTE = 1
_UNDECIDED_QUOTE = 2  # The decision needs the next chunk.


@inline
def _skip_whitespace(text: UInt8Array, i: int, first_separator_byte: int) -> int:
    while text[i] <= SPACE and text[i] != NEWLINE and text[i] != first_separator_byte:
        i += 1
    return i


@helper
def _is_separator(text: UInt8Array, i: int, separator: UInt8Array) -> bool:
    """`separator` has no newline, so the comparison ends inside `text`."""
    n_equal = 0
    while n_equal < len(separator) and text[i + n_equal] == separator[n_equal]:
        n_equal += 1
    return n_equal == len(separator)


@helper
def _count_cells(text: UInt8Array, i: int, separator: UInt8Array) -> tuple[int, int]:
    """Ignoring quotes, return the number of cells from `i` to the line end, and its index."""
    n_cells = 1
    while text[i] != NEWLINE:
        is_separator = _is_separator(text, i, separator)
        n_cells += is_separator
        i += len(separator) if is_separator else 1
    return n_cells, i


@helper
def _encloses_cell(text: UInt8Array, i: int, separator: UInt8Array) -> bool:
    """Return whether the quote at `i` is closed at the first separator or line end after it."""
    i += 1
    while text[i] != QUOTE or text[i + 1] == QUOTE:
        if text[i] == NEWLINE or (text[i] == separator[0] and _is_separator(text, i, separator)):
            return False
        i += 1 + (text[i] == QUOTE)
    i = _skip_whitespace(text, i + 1, separator[0])
    return text[i] == NEWLINE or _is_separator(text, i, separator)


@helper
def _classify_quote(
    text: UInt8Array, i: int, separator: UInt8Array, column: int, n_columns: int, is_last: bool
) -> int:
    """The quote at `i` is bare if its line and the next one each have `n_columns` cells."""
    n_cells, line_end = _count_cells(text, i, separator)
    if column + n_cells != n_columns:
        return _OPENING_QUOTE
    while line_end < len(text) and (text[line_end] == NEWLINE or text[line_end] == CARRIAGE_RETURN):
        line_end += 1
    if line_end == len(text):
        return _BARE_QUOTE if is_last else _UNDECIDED_QUOTE
    is_complete = _count_cells(text, line_end, separator)[0] == n_columns
    return _BARE_QUOTE if is_complete else _OPENING_QUOTE


@kernel
def split_records(
    raw_text: UInt8Array,
    text: UInt8Array,
    separator: UInt8Array,
    quoting: int,
    is_last: bool,
    starts: Int64Array2D,
    stops: Int64Array2D,
    line_numbers: Int64Array,
) -> tuple[int, int, int, int, int, int]:
    """Find the cells of the complete records in `text`, which must end in a newline.

    `text` is a copy of `raw_text` in which each CR that no LF follows is an LF. Quoted cells are
    unescaped into it, with their original line ends. `is_last` is true if no text follows.

    The cell bounds go to `starts` and `stops`, of shape (n_columns, row capacity), and each row's
    line number, from 0, to `line_numbers`. Records with no content are skipped. A record with an
    unterminated quote is left for the next call.

    Return:
    - the number of rows;
    - the numbers of bytes and of lines consumed, which exclude a record with an error;
    - the line number of the first record that has only separators, or -1;
    - an error code, and the number of cells read from the record with the error.
    """
    n_columns = len(starts)
    first_byte = separator[0]
    n_rows = 0
    i = 0
    line = 0
    first_empty_line = -1
    while i < len(text):
        record_start = i
        record_line = line
        column = 0
        has_content = False
        quote_kind = _UNDECIDED_QUOTE  # Decided once for each record, which bounds the time.
        while True:
            start = i = _skip_whitespace(text, i, first_byte)
            is_quoted = text[i] == QUOTE and quoting != NO_QUOTING
            if is_quoted and quoting == INFERRED_QUOTING and not _encloses_cell(text, i, separator):
                if quote_kind == _UNDECIDED_QUOTE:
                    quote_kind = _classify_quote(text, i, separator, column, n_columns, is_last)
                if quote_kind == _UNDECIDED_QUOTE:
                    return n_rows, record_start, record_line, first_empty_line, NO_ERROR, 0
                is_quoted = quote_kind == _OPENING_QUOTE
            if is_quoted:
                start = stop = i = i + 1
                while i < len(text) and (text[i] != QUOTE or text[i + 1] == QUOTE):
                    i += text[i] == QUOTE
                    line += text[i] == NEWLINE
                    text[stop] = raw_text[i]
                    stop += 1
                    i += 1
                if i == len(text):
                    return n_rows, record_start, record_line, first_empty_line, NO_ERROR, 0
                # In a file with one column, "" is a row with a missing value.
                has_content = has_content or n_columns == 1
                i = _skip_whitespace(text, i + 1, first_byte)
                is_closed = text[i] == NEWLINE or (
                    text[i] == first_byte
                    and (len(separator) == 1 or _is_separator(text, i, separator))
                )
                if not is_closed:
                    n_cells = column + 1
                    return n_rows, record_start, record_line, first_empty_line, STRAY_QUOTE, n_cells
            else:
                while True:
                    while text[i] != first_byte and text[i] != NEWLINE:
                        i += 1
                    if len(separator) == 1 or text[i] == NEWLINE:
                        break
                    if _is_separator(text, i, separator):
                        break
                    i += 1
                stop = i
                if text[i] == NEWLINE and i > start and text[i - 1] == CARRIAGE_RETURN:
                    stop = i - 1
            if column < n_columns:
                starts[column, n_rows], stops[column, n_rows] = start, stop
            column += 1
            has_content = has_content or stop > start
            if text[i] == NEWLINE:
                break
            i += len(separator)
        i += 1
        line += 1
        if has_content:
            if column != n_columns:
                return n_rows, record_start, record_line, first_empty_line, WRONG_CELL_COUNT, column
            line_numbers[n_rows] = record_line
            n_rows += 1
        elif first_empty_line < 0 and 1 < column == n_columns:
            first_empty_line = record_line
    return n_rows, i, line, first_empty_line, NO_ERROR, 0


@kernel
def find_last_marks(
    text: UInt8Array, starts: Int64Array, stops: Int64Array, last_marks: UInt8Array
) -> bool:
    """Write each cell's possible decimal mark, `REPEATED_COMMAS` or 0. Return whether any is set.

    That is its last point or comma, if it occurs once and the cell has no letter but `e`.
    """
    has_marks = False
    for cell in range(len(starts)):
        n_commas = n_points = last_mark = 0
        for i in range(starts[cell], stops[cell]):
            if text[i] == COMMA or text[i] == POINT:
                last_mark = text[i] + 0
                n_commas += text[i] == COMMA
                n_points += text[i] == POINT
            elif is_letter(text[i]) and text[i] | LOWERCASE_BIT != ord("e"):
                last_mark = 0
                break
        if last_mark == COMMA and n_commas > 1:
            last_mark = REPEATED_COMMAS
        elif last_mark == POINT and n_points > 1:
            last_mark = 0
        last_marks[cell] = last_mark
        has_marks = has_marks or last_mark > 0
    return has_marks


@kernel
def gather_text(
    text: UInt8Array, starts: Int64Array, stops: Int64Array, packed_text: UInt8Array
) -> None:
    """Concatenate the cells `text[starts[i] : stops[i]]` into `packed_text`."""
    n_bytes = 0
    for cell in range(len(starts)):
        for i in range(starts[cell], stops[cell]):
            packed_text[n_bytes] = text[i]
            n_bytes += 1
