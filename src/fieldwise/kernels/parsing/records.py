"""Encode a few records in one call, where the overhead of a call for each column would dominate.

The records are serialized as text, with one cell for each transform. Every cell ends with
`CELL_TERMINATOR`, and every item of a list starts with `ITEM_PREFIX`. This is a fast path: it
rejects any cell that needs the checks of the column-wise encoder.
"""

import numpy as np

from fieldwise.arrays import (
    Float32Array,
    Float64Array,
    Int16Array,
    Int32Array,
    Int64Array,
    Int64Array2D,
    UInt8Array,
)
from fieldwise.kernels.base.jit import helper, inline, kernel
from fieldwise.kernels.parsing.cells import (
    EMPTY,
    INTEGER,
    NULL_MARKER,
    TEXT,
    compute_cell_key,
    parse_cell,
)
from fieldwise.kernels.parsing.characters import (
    OPEN_BRACE,
    OPEN_BRACKET,
    OPEN_PARENTHESIS,
    POINT,
    trim_whitespace,
)
from fieldwise.kernels.parsing.dates import (
    CLOCK,
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
    convert_number_to_time,
    parse_clock,
    parse_time,
)
from fieldwise.kernels.parsing.hash_table import find_key, prefetch_key
from fieldwise.kernels.parsing.lists import is_list_separator
from fieldwise.limits import MAX_ROW_FEATURES

# Kinds of transform. Those from NUMBER up are binned, and those after NUMBER parse a time.
CATEGORY = 0
MEAN_LIST = 1
SUM_LIST = 2
NUMBER = 3
TIME = 4
WEEKDAY = 5
HOUR = 6
MINUTE = 7  # Of the day.

# The columns of `descriptors`, which has a row for each transform.
KIND = 0
FIELD = 1
FIRST_FEATURE = 2  # The fallback feature, or the bin of missing numbers.
TRANSFORM_SALT = 3  # Added to a key before its lookup.
KEY_MODE = 4
EDGE_START = 5  # The transform's bin edges are `edges[EDGE_START:EDGE_STOP]`.
EDGE_STOP = 6
TIME_NOTATION = 7  # One of the codes in `dates`.
LIST_SEPARATOR = 8  # As `split_lists` takes it.

# Values in the KEY_MODE column.
TEXT_KEYS = 0
NUMERIC_KEYS = 1
NUMERIC_KEYS_WITH_LONG_IDS = 2  # The vocabulary has integers that a float64 cannot represent.

CELL_TERMINATOR = 0x1E  # The ASCII record separator.
ITEM_PREFIX = 0x1F  # The ASCII unit separator.
REJECTED = -1  # Returned for input that the fast path does not handle.

_MAX_EXACT_INTEGER = 2.0**53  # Above this magnitude, a float64 skips integers.
_WEEKDAY_OF_1970 = 3  # 1970-01-01 was a Thursday, and Monday is 0.


@inline
def _find_bin(
    transform_kind: int, number: float, edges: Float64Array, edge_start: int, edge_stop: int
) -> int:
    """Return 0 for NaN, and otherwise 1 plus the number of the transform's edges below `number`."""
    if np.isnan(number):
        return 0
    if transform_kind == WEEKDAY:
        number = (np.floor(number / SECONDS_PER_DAY) + _WEEKDAY_OF_1970) % 7
    elif transform_kind == HOUR:
        number = np.floor(number / SECONDS_PER_HOUR) % 24
    elif transform_kind == MINUTE:
        number = np.floor(number / 60) % (24 * 60)
    i = edge_start
    n_candidates = edge_stop - edge_start
    while n_candidates > 1:  # A branchless binary search.
        half = n_candidates >> 1
        i = i + half * (edges[i + half - 1] < number)
        n_candidates -= half
    return 1 + i - edge_start + (n_candidates > 0 and edges[i] < number)


@kernel
def bin_numbers(
    transform_kind: int,
    numbers: Float64Array,
    edges: Float64Array,
    first_feature: int,
    features: Int32Array,
) -> None:
    """Write `first_feature` plus the bin of `numbers[i]` to `features[i]`."""
    for i in range(len(numbers)):
        bin_index = _find_bin(transform_kind, numbers[i], edges, np.int64(0), len(edges))
        features[i] = first_feature + bin_index


@helper
def _encode_cell(
    text: UInt8Array,
    start: int,
    stop: int,
    descriptors: Int64Array,
    t: int,
    hash_table: Int64Array,
    edges: Float64Array,
) -> int:
    """Return the feature that transform `t` gives a cell or a list item, or `REJECTED`."""
    transform_kind = descriptors[t, KIND]
    first_feature = descriptors[t, FIRST_FEATURE]
    decimal_mark = np.int64(POINT)
    if transform_kind < NUMBER:
        if descriptors[t, KEY_MODE] == NUMERIC_KEYS_WITH_LONG_IDS:
            start, stop = trim_whitespace(text, start, stop)
            cell_kind, _, number = parse_cell(text, start, stop, decimal_mark)
            if cell_kind != INTEGER and abs(number) > _MAX_EXACT_INTEGER:
                return REJECTED  # It may be a long id that was rounded to a float.
        numeric_keys = descriptors[t, KEY_MODE] != TEXT_KEYS
        key = compute_cell_key(text, start, stop, decimal_mark, numeric_keys)
        feature = find_key(hash_table, key + descriptors[t, TRANSFORM_SALT])
        return first_feature if feature < 0 else feature
    start, stop = trim_whitespace(text, start, stop)
    cell_kind, _, number = parse_cell(text, start, stop, decimal_mark)
    notation = descriptors[t, TIME_NOTATION]
    is_present = cell_kind != EMPTY and cell_kind != NULL_MARKER
    if is_present and (notation == CLOCK if cell_kind == TEXT else notation > CLOCK):
        if notation == CLOCK:
            number = parse_clock(text, start, stop)
        else:
            number = convert_number_to_time(number, notation)
        if np.isnan(number):
            return REJECTED
    elif is_present and transform_kind > NUMBER:
        # `day_first` is True and then False. Literals would make Numba compile `parse_time` twice.
        number = parse_time(text, start, stop, day_first=transform_kind > 0)
        if number != parse_time(text, start, stop, day_first=transform_kind < 0):
            return REJECTED  # The date is ambiguous, or invalid and therefore NaN.
    elif cell_kind == TEXT:
        return REJECTED
    edge_start, edge_stop = descriptors[t, EDGE_START], descriptors[t, EDGE_STOP]
    return first_feature + _find_bin(transform_kind, number, edges, edge_start, edge_stop)


@inline
def _is_list_syntax(byte: int, separator: int) -> bool:
    is_opener = byte == OPEN_BRACKET or byte == OPEN_BRACE or byte == OPEN_PARENTHESIS
    return is_opener or is_list_separator(byte, separator)


@helper
def _prefetch_record(
    text: UInt8Array, i: int, descriptors: Int64Array, hash_table: Int64Array
) -> None:
    """Prefetch the slots of the categories in the record at `i`, so that cache misses overlap."""
    for t in range(len(descriptors)):
        start = i
        while i < len(text) and text[i] != CELL_TERMINATOR:
            i += 1
        if descriptors[t, KIND] == CATEGORY and i < len(text):
            numeric_keys = descriptors[t, KEY_MODE] != TEXT_KEYS
            key = compute_cell_key(text, start, i, np.int64(POINT), numeric_keys)
            prefetch_key(hash_table, key + descriptors[t, TRANSFORM_SALT])
        i += 1


@kernel
def encode_records(
    text: UInt8Array,
    descriptors: Int64Array2D,
    hash_table: Int64Array2D,
    edges: Float64Array,
    offsets: Int64Array,
    fields: Int16Array,
    features: Int32Array,
    values: Float32Array,
) -> int:
    """Encode `text` as sparse rows, in the last four arrays.

    Return the number of entries, or `REJECTED`.
    """
    i = 0
    n_entries = 0
    for r in range(len(offsets) - 1):
        _prefetch_record(text, i, descriptors, hash_table)
        for t in range(len(descriptors)):
            is_list = MEAN_LIST <= descriptors[t, KIND] <= SUM_LIST
            first_entry = n_entries
            while i < len(text):
                is_item = text[i] == ITEM_PREFIX
                start = i = i + is_item
                while text[i] != CELL_TERMINATOR and text[i] != ITEM_PREFIX:
                    if (
                        is_list
                        and not is_item
                        and _is_list_syntax(text[i], descriptors[t, LIST_SEPARATOR])
                    ):
                        return REJECTED  # A list written as text, which needs `split_lists`.
                    i += 1
                feature = _encode_cell(text, start, i, descriptors, t, hash_table, edges)
                if (
                    feature < 0
                    or n_entries == len(features)
                    or (text[i] == ITEM_PREFIX and not is_item)
                ):
                    return REJECTED
                if is_item and not is_list:
                    return REJECTED
                fields[n_entries] = descriptors[t, FIELD]
                features[n_entries] = feature
                n_entries += 1
                if text[i] == CELL_TERMINATOR:
                    break
            i += 1
            for e in range(first_entry, n_entries):
                values[e] = (
                    1 / (n_entries - first_entry) if descriptors[t, KIND] == MEAN_LIST else 1
                )
        if n_entries - offsets[r] > MAX_ROW_FEATURES:
            return REJECTED
        offsets[r + 1] = n_entries
    return n_entries if i == len(text) else REJECTED
