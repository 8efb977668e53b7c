"""Parse the text of one cell as a number, or as a 64-bit key.

Equal values get equal keys, whatever their source. An integer is its own key, true and false are 1
and 0, and other text is hashed with FNV-1a. A column of numbers has *numeric keys*: `+7`, `007` and
`7e0` are also 7, a fraction is keyed by its float32 bits, and `n/a` is missing.

Model files store keys, so these rules are part of the format. docs/format.md specifies them.
"""

import numpy as np

from fieldwise.arrays import Float64Array, Int8Array, Int64Array, UInt8Array
from fieldwise.kernels.base.jit import helper, inline, kernel
from fieldwise.kernels.parsing.characters import (
    ASCII_LIMIT,
    COMMA,
    LOWERCASE_BIT,
    MAX_WORD_BYTES,
    MINUS,
    NINE,
    PLUS,
    POINT,
    ZERO,
    is_digit,
    pack_word,
    read_packed_word,
    trim_whitespace,
)

# Kinds of cell. Code compares them by order.
EMPTY = 0
INTEGER = 1  # An integer in plain notation, or true or false.
NUMBER = 2  # Any other number.
ZERO_PADDED = 3  # An integer with leading zeros, such as 007.
NULL_MARKER = 4  # One of `_NULL_MARKERS`.
TEXT = 5

MISSING_KEY = -0x6D15_5106_A4C3_9E71  # The key of a missing value.
FRACTION_KEY = 0x4F2A_C710_0000_0000  # Added to the float32 bits of a number that is no integer.
MAX_INT64_DIGITS = 18  # Any integer with this many digits fits an int64.

_FNV_OFFSET_BASIS = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)
_TEN = np.uint64(10)  # A signed literal would make arithmetic on a uint64 signed or floating.
_MAX_UINT64 = np.uint64(2**64 - 1)
_MAX_FLOAT64_EXPONENT = 308  # Of the largest finite power of ten.
_MAX_PARSED_EXPONENT = 9999  # Far outside the float64 range. Prevents an integer overflow.
_POWERS_OF_TEN = 10.0 ** np.arange(_MAX_FLOAT64_EXPONENT + 1)
_GROUP_DIGITS = 3  # Digits after a thousands separator.

# UTF-8 byte sequences.
_NO_BREAK_SPACE = tuple("\N{NO-BREAK SPACE}".encode())
_NARROW_NO_BREAK_SPACE = tuple("\N{NARROW NO-BREAK SPACE}".encode())
_UNICODE_MINUS = tuple("\N{MINUS SIGN}".encode())

_TRUE = pack_word("true")
_FALSE = pack_word("false")
_INF = pack_word("inf")
_INFINITY = pack_word("infinity")
_NULL_MARKERS = "na n/a nan null none nil <na> nat ? - \\n #n/a #div/0! #value! #ref! #num! #name?"
_PACKED_NULL_MARKERS = np.array([pack_word(marker) for marker in _NULL_MARKERS.split()])


@inline
def _compute_number_key(number: float) -> int | np.integer:
    if np.isnan(number):
        return MISSING_KEY
    if number == np.floor(number) and abs(number) < 2.0**64:
        return np.int64(np.uint64(abs(number))) * (-1 if number < 0 else 1)
    return FRACTION_KEY + np.float32(number).view(np.uint32)


@helper
def _parse_word(
    text: UInt8Array, start: int, unsigned_start: int, stop: int
) -> tuple[int, int, float]:
    """Implement `parse_cell` for a cell that is no decimal. `unsigned_start` is after any sign."""
    if stop - unsigned_start <= MAX_WORD_BYTES:
        word = read_packed_word(text, unsigned_start, stop)
        if word == _INF or word == _INFINITY:
            number = np.inf if unsigned_start == start or text[start] == PLUS else -np.inf
            return NUMBER, _compute_number_key(number), number
    if stop - start <= MAX_WORD_BYTES:
        word = read_packed_word(text, start, stop)
        if word == _TRUE or word == _FALSE:
            return INTEGER, int(word == _TRUE), 1.0 * (word == _TRUE)
        for marker in _PACKED_NULL_MARKERS:
            if word == marker:
                return NULL_MARKER, MISSING_KEY, np.nan
    return TEXT, 0, np.nan


@inline
def _match_thousands_separator(text: UInt8Array, i: int, stop: int, decimal_mark: int) -> int:
    """Return the byte length of a thousands separator at `i` that three digits follow, or 0."""
    length = 0
    if text[i] == COMMA + POINT - decimal_mark:  # Whichever of the two is not the decimal mark.
        length = 1
    elif i + 1 < stop and text[i] == _NO_BREAK_SPACE[0] and text[i + 1] == _NO_BREAK_SPACE[1]:
        length = 2
    elif (
        i + 2 < stop
        and text[i] == _NARROW_NO_BREAK_SPACE[0]
        and text[i + 1] == _NARROW_NO_BREAK_SPACE[1]
        and text[i + 2] == _NARROW_NO_BREAK_SPACE[2]
    ):
        length = 3
    digits_stop = i + length
    while digits_stop < stop and is_digit(text[digits_stop]):
        digits_stop += 1
    return length if digits_stop == i + length + _GROUP_DIGITS else 0


@inline
def _parse_sign(text: UInt8Array, i: int, stop: int) -> tuple[int, int]:
    """Return the sign, 1 or -1, of the number that starts at `i`, and the index after the sign."""
    if (
        i + 2 < stop
        and text[i] == _UNICODE_MINUS[0]
        and text[i + 1] == _UNICODE_MINUS[1]
        and text[i + 2] == _UNICODE_MINUS[2]
    ):
        return -1, i + 3
    return -1 if text[i] == MINUS else 1, i + (text[i] == MINUS or text[i] == PLUS)


@helper
def _parse_decimal(
    text: UInt8Array, start: int, stop: int, decimal_mark: int
) -> tuple[int, int | np.int64, float]:
    """Implement `parse_cell` for any non-empty cell. A number is `mantissa * 10^exponent`."""
    sign, unsigned_start = _parse_sign(text, start, stop)
    i = unsigned_start
    mantissa = np.uint64(0)
    exponent = 0
    n_pending_digits = 0  # Trailing zeros, and digits that did not fit: not yet in `mantissa`.
    n_digits = 0
    is_plain = text[start] != PLUS  # No plus sign, thousands separator or exponent.
    is_exact = True  # Every nonzero digit is in `mantissa`.
    has_fraction = False
    is_grouped = False
    while i < stop:
        if is_digit(text[i]):
            digit = np.uint64(text[i] - ZERO)
            n_digits += 1
            exponent -= has_fraction
            n_pending_digits += 1
            if digit and is_exact:
                while n_pending_digits > 1 and mantissa <= _MAX_UINT64 // _TEN:
                    mantissa = mantissa * _TEN
                    n_pending_digits -= 1
                is_exact = n_pending_digits == 1 and bool(mantissa <= (_MAX_UINT64 - digit) // _TEN)
                if is_exact:
                    mantissa = mantissa * _TEN + digit
                    n_pending_digits = 0
        elif text[i] == decimal_mark and not has_fraction:
            has_fraction = True
        else:
            may_group = not has_fraction and n_digits and (is_grouped or n_digits <= _GROUP_DIGITS)
            separator_length = (
                _match_thousands_separator(text, i, stop, decimal_mark)
                if may_group and text[unsigned_start] != ZERO
                else 0
            )
            if not separator_length:
                break
            i = i + separator_length - 1
            is_plain = False
            is_grouped = True
        i += 1
    if n_digits and i + 1 < stop and text[i] | LOWERCASE_BIT == ord("e"):
        is_exponent_negative = text[i + 1] == MINUS
        exponent_magnitude = 0
        is_plain = False
        i += 2 if i + 2 < stop and (is_exponent_negative or text[i + 1] == PLUS) else 1
        while i < stop and is_digit(text[i]):
            exponent_magnitude = min(10 * exponent_magnitude + text[i] - ZERO, _MAX_PARSED_EXPONENT)
            i += 1
        exponent += -exponent_magnitude if is_exponent_negative else exponent_magnitude
    if i < stop or not n_digits:
        return _parse_word(text, start, unsigned_start, stop)

    exponent = exponent + n_pending_digits if mantissa else 0
    while is_exact and exponent > 0 and mantissa <= _MAX_UINT64 // _TEN:
        mantissa = mantissa * _TEN
        exponent -= 1
    scale = _POWERS_OF_TEN[min(abs(exponent), _MAX_FLOAT64_EXPONENT)]
    number = sign * (mantissa * scale if exponent > 0 else mantissa / scale)
    if exponent < -_MAX_FLOAT64_EXPONENT:
        number *= 0.1 ** float(-_MAX_FLOAT64_EXPONENT - exponent)
    if is_exact and exponent == 0:
        is_zero_padded = (
            text[unsigned_start] == ZERO
            and unsigned_start + 1 < stop
            and is_digit(text[unsigned_start + 1])
        )
        key = np.int64(mantissa) * sign
        return ZERO_PADDED if is_zero_padded else INTEGER if is_plain else NUMBER, key, number
    # A plain integer that overflows 64 bits is an id. As a float, it would collide with others.
    return TEXT if is_plain and not has_fraction else NUMBER, _compute_number_key(number), number


@inline
def parse_cell(
    text: UInt8Array, start: int, stop: int, decimal_mark: int
) -> tuple[int, int, float]:
    """Return the kind, numeric key and number of a cell whose whitespace has been trimmed."""
    if start == stop:
        return EMPTY, MISSING_KEY, np.nan
    i = start
    integer = 0
    while i < stop and is_digit(text[i]):
        integer = 10 * integer + text[i] - ZERO
        i += 1
    if (
        i == stop
        and stop - start <= MAX_INT64_DIGITS
        and (text[start] != ZERO or stop - start == 1)
    ):
        return INTEGER, integer, 1.0 * integer
    if i < stop and text[i] > NINE and text[i] < ASCII_LIMIT:  # A letter excludes most numbers.
        if i == start:
            return _parse_word(text, start, start, stop)
        if text[i] | LOWERCASE_BIT != ord("e"):
            return TEXT, 0, np.nan
    return _parse_decimal(text, start, stop, decimal_mark)


@inline
def compute_cell_key(
    text: UInt8Array, start: int, stop: int, decimal_mark: int, numeric_keys: bool
) -> np.int64:
    start, stop = trim_whitespace(text, start, stop)
    cell_kind, numeric_key, _ = parse_cell(text, start, stop, decimal_mark)
    if cell_kind <= INTEGER or (numeric_keys and cell_kind != TEXT):
        return numeric_key
    text_hash = _FNV_OFFSET_BASIS
    for i in range(start, stop):
        text_hash = (text_hash ^ np.uint64(text[i])) * _FNV_PRIME
    return np.int64(text_hash)


@kernel
def compute_text_keys(
    text: UInt8Array,
    starts: Int64Array,
    stops: Int64Array,
    decimal_mark: int,
    numeric_keys: bool,
    keys: Int64Array,
) -> None:
    """Write the key of the cell `text[starts[i] : stops[i]]` to `keys[i]`."""
    for i in range(len(starts)):
        start, stop = np.int64(starts[i]), np.int64(stops[i])
        keys[i] = compute_cell_key(text, start, stop, decimal_mark, numeric_keys)


@kernel
def parse_text_numbers(
    text: UInt8Array,
    starts: Int64Array,
    stops: Int64Array,
    decimal_mark: int,
    cell_kinds: Int8Array,
    numbers: Float64Array,
) -> None:
    """Write the kind of each cell to `cell_kinds`, and its number, or NaN, to `numbers`."""
    for i in range(len(starts)):
        start, stop = trim_whitespace(text, np.int64(starts[i]), np.int64(stops[i]))
        cell_kinds[i], _, numbers[i] = parse_cell(text, start, stop, decimal_mark)


@kernel
def compute_number_keys(numbers: Float64Array, keys: Int64Array) -> None:
    """Write the numeric key of `numbers[i]` to `keys[i]`."""
    for i in range(len(numbers)):
        keys[i] = _compute_number_key(numbers[i])
