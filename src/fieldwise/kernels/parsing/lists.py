"""Split list cells, such as `a|b`, `["a", "b"]` and `[1 2]`, into items."""

from fieldwise.arrays import BoolArray, Int64Array, UInt8Array
from fieldwise.kernels.base.jit import inline, kernel
from fieldwise.kernels.parsing.characters import (
    APOSTROPHE,
    BACKSLASH,
    CLOSE_BRACKET,
    CLOSE_PARENTHESIS,
    COMMA,
    MINUS,
    OPEN_BRACE,
    OPEN_BRACKET,
    OPEN_PARENTHESIS,
    PIPE,
    PLUS,
    POINT,
    QUOTE,
    SPACE,
    is_digit,
    pack_word,
    read_packed_word,
    trim_whitespace,
)

FORMAT_1_SEPARATOR = 0  # Only bars separate items, or commas between square brackets.

_ARRAY_PREFIX = pack_word("array")
_EMPTY_SET = pack_word("set()")
_PREFIX_BYTES = len("array")


def get_separator_code(separator: str | None) -> int:
    return ord(separator) if separator else FORMAT_1_SEPARATOR


@inline
def is_list_separator(byte: int, separator: int) -> bool:
    """Outside brackets, a bar always separates items. A space stands for any whitespace."""
    if separator == FORMAT_1_SEPARATOR:
        return byte == PIPE
    return byte == PIPE or byte == separator or byte < SPACE == separator


@inline
def _has_only_numbers(text: UInt8Array, start: int, stop: int) -> bool:
    """Return whether a span has only whitespace and the characters of numbers, but no ellipsis."""
    i = start
    while i < stop and (
        is_digit(text[i])
        or text[i] <= SPACE
        or text[i] == MINUS
        or text[i] == PLUS
        or (i > start and text[i] == ord("e"))
        or (text[i] == POINT and text[i - 1] != POINT)
    ):
        i += 1
    return i == stop


@kernel
def split_lists(
    text: UInt8Array,
    starts: Int64Array,
    stops: Int64Array,
    separator: int,
    item_offsets: Int64Array,
    item_starts: Int64Array,
    item_stops: Int64Array,
    is_irregular: BoolArray,
) -> int:
    """Return the number of items. `separator` applies to cells without square brackets.

    Items past the end of `item_starts` are only counted, so a first call can size the arrays.
    `is_irregular` marks the cells that may be in a notation which needs a complete parser.
    """
    n_items = 0
    for cell in range(len(starts)):
        # Here and below, adding 0 widens an integer to int64.
        i, stop = trim_whitespace(text, starts[cell] + 0, stops[cell] + 0)
        has_pair = stop - i >= 2
        is_bracketed = has_pair and text[i] == OPEN_BRACKET and text[stop - 1] == CLOSE_BRACKET
        needs_parser = has_pair and (text[i] == OPEN_PARENTHESIS or text[i] == OPEN_BRACE)
        if stop - i >= _PREFIX_BYTES and text[stop - 1] == CLOSE_PARENTHESIS:
            prefix = read_packed_word(text, i, i + _PREFIX_BYTES)
            needs_parser = needs_parser or prefix == _ARRAY_PREFIX or prefix == _EMPTY_SET
        cell_separator = separator
        if is_bracketed:
            i, stop = i + 1, stop - 1
            if separator != FORMAT_1_SEPARATOR and _has_only_numbers(text, i, stop):
                is_bracketed, cell_separator = False, SPACE
        has_quoted_item = has_bare_item = False
        while i < stop:
            i, _ = trim_whitespace(text, i, stop)
            is_quoted = is_bracketed and i < stop and (text[i] == QUOTE or text[i] == APOSTROPHE)
            item_start = item_stop = i + is_quoted
            if is_bracketed:
                terminator = text[i] + 0 if is_quoted else COMMA
                while item_stop < stop and text[item_stop] != terminator:
                    byte = text[item_stop]
                    is_unusual = byte <= SPACE or byte == OPEN_PARENTHESIS
                    needs_parser |= byte == BACKSLASH or (is_unusual and not is_quoted)
                    item_stop += 1
                has_quoted_item |= is_quoted
                has_bare_item |= is_quoted == (item_stop == item_start)  # Or an empty string.
            else:
                while item_stop < stop and not is_list_separator(text[item_stop], cell_separator):
                    item_stop += 1
            if item_stop > item_start:
                if n_items < len(item_starts):
                    item_starts[n_items], item_stops[n_items] = item_start, item_stop
                n_items += 1
            i = item_stop + 1
        item_offsets[cell + 1] = n_items
        is_irregular[cell] = needs_parser or (has_quoted_item and has_bare_item)
    return n_items
