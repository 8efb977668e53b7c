"""Parse libffm and libsvm text into entries, and encode the entries as features.

A token is `field:feature:value` if `has_fields` is true (libffm), and otherwise `feature:value`
(libsvm). In the innermost loops, a `np.uint64` index skips Numba's negative index handling.
"""

import numpy as np

from fieldwise.arrays import (
    Float32Array,
    Int16Array,
    Int32Array,
    Int64Array,
    Int64Array2D,
    UInt8Array,
)
from fieldwise.kernels.base.jit import helper, inline, kernel
from fieldwise.kernels.parsing.cells import (
    INTEGER,
    MAX_INT64_DIGITS,
    ZERO_PADDED,
    compute_cell_key,
    parse_cell,
)
from fieldwise.kernels.parsing.characters import (
    COLON,
    COMMA,
    HASH,
    MINUS,
    NEWLINE,
    ONE,
    POINT,
    SPACE,
    ZERO,
    is_digit,
    pack_word,
    read_packed_word,
)
from fieldwise.kernels.parsing.hash_table import (
    FALLBACK_KEY,
    PREFETCH_KEYS,
    SALT,
    find_key,
    prefetch_key,
)
from fieldwise.limits import MAX_VALUE

# Status codes of a token.
NO_ERROR = 0
MALFORMED = 1
INVALID_VALUE = 2
NEGATIVE_FIELD = 3
NAMED_ID = 4  # Valid, but its field or feature is a name, not an integer.

# The rows of `label_spans`.
_LABEL_START = 0
_LABEL_STOP = 1
_LINE_NUMBER = 2
_QUERY_START = 3
_QUERY_STOP = 4
N_ROW_VALUES = 5

_QUERY_PREFIX = pack_word("qid:")
_QUERY_PREFIX_BYTES = len("qid:")


@inline
def _parse_digits(text: UInt8Array, i: int) -> tuple[int, int]:
    """Return the integer that starts at `i`, and the index after it. `text` ends in a newline."""
    value = 0
    while is_digit(text[np.uint64(i)]):
        value = 10 * value + text[np.uint64(i)] - ZERO
        i += 1
    return value, i


@inline
def _is_integer(text: UInt8Array, start: int, stop: int) -> bool:
    return _parse_digits(text, start + (text[start] == MINUS))[1] == stop


@helper
def _compute_id_key(text: UInt8Array, start: int, stop: int) -> int:
    """Return the key of a field or feature id. `007` is 7, but `1e3` is a name, not 1000."""
    decimal_mark = np.int64(POINT)
    cell_kind, numeric_key, _ = parse_cell(text, start, stop, decimal_mark)
    if cell_kind == INTEGER or cell_kind == ZERO_PADDED:
        return numeric_key
    return compute_cell_key(text, start, stop, decimal_mark, numeric_keys=False)


@helper
def _parse_token(
    text: UInt8Array, start: int, has_fields: bool
) -> tuple[int, int, int, int, int, float]:
    """Parse the token at `start`, whatever its form.

    Return the index after it, its number of colons, its status code, and its field key, feature
    key and value.
    """
    stop = start
    n_colons = 0
    first_colon = start
    last_colon = start
    last_comma = -1
    while text[stop] > SPACE:
        if text[stop] == COLON:
            first_colon = first_colon if n_colons else stop
            last_colon = stop
            n_colons += 1
        elif text[stop] == COMMA:
            last_comma = stop
        stop += 1
    feature_start = first_colon + 1 if has_fields else start
    if (
        n_colons != 1 + has_fields
        or first_colon == start
        or last_colon == feature_start
        or last_colon + 1 == stop
    ):
        return stop, n_colons, MALFORMED, 0, 0, 0.0
    _, _, value = parse_cell(text, last_colon + 1, stop, np.int64(POINT))
    # A value may not have thousands separators.
    is_number = not np.isnan(value) and last_comma < last_colon
    if not is_number or abs(value) > MAX_VALUE:
        return stop, n_colons, INVALID_VALUE, 0, 0, 0.0
    if has_fields and text[start] == MINUS:
        return stop, n_colons, NEGATIVE_FIELD, 0, 0, 0.0
    field_key = _compute_id_key(text, start, first_colon) if has_fields else 0
    is_named = not (
        _is_integer(text, feature_start, last_colon) and _is_integer(text, start, first_colon)
    )
    status = NAMED_ID * is_named
    feature_key = _compute_id_key(text, feature_start, last_colon)
    return stop, n_colons, status, field_key, feature_key, value


@inline
def _is_query_id(text: UInt8Array, start: int, stop: int) -> bool:
    return (
        stop - start > _QUERY_PREFIX_BYTES
        and read_packed_word(text, start, start + _QUERY_PREFIX_BYTES) == _QUERY_PREFIX
    )


@kernel
def parse_entries(
    text: UInt8Array,
    has_fields: bool,
    has_weights: bool,
    offsets: Int64Array,
    label_spans: Int64Array2D,
    token_starts: Int32Array,
    field_keys: Int64Array,
    feature_keys: Int64Array,
    values: Float32Array,
) -> tuple[int, int, int, int, int]:
    """Parse lines of a label followed by tokens. `text` must end in a newline.

    `label_spans[:, r]` is set to the start and stop of row r's label, which may be empty, and to
    the row's line number. If the row has a `qid:` token, the start and stop of its value follow.
    `token_starts[e]` is set to the index of entry e in `text`. Blank lines and comments are
    skipped. If `has_weights`, a first token with one colon is `label:weight`, and the label's
    span covers all of it.

    Return:
    - the number of rows;
    - the status code of the first invalid token, or `NO_ERROR`, and that token's index in `text`;
    - the number of `NAMED_ID` tokens, and the index of the first in `text`.
    """
    n_rows = 0
    n_entries = 0
    i = 0
    line_number = 0
    n_named = 0
    first_named_start = 0
    while i < len(text):
        has_row = False
        label_spans[_QUERY_START, n_rows] = label_spans[_QUERY_STOP, n_rows] = 0
        while True:
            while text[np.uint64(i)] <= SPACE and text[np.uint64(i)] != NEWLINE:
                i += 1
            if text[np.uint64(i)] == NEWLINE:
                break
            start = i
            value = 1.0
            # The fast path: nearly every token is `digits:digits:1`.
            field_key, colon_index = _parse_digits(text, i) if has_fields else (0, i - 1)
            is_simple = not has_fields or (
                text[colon_index] == COLON and i < colon_index <= i + MAX_INT64_DIGITS
            )
            feature_key, i = _parse_digits(text, colon_index + 1) if is_simple else (0, i)
            is_simple = (
                is_simple
                and text[i] == COLON
                and colon_index + 1 < i <= colon_index + 1 + MAX_INT64_DIGITS
            )
            may_be_weighted = has_weights and not has_row
            if is_simple and text[i + 1] == ONE and text[i + 2] <= SPACE and not may_be_weighted:
                i += 2
            elif text[start] == HASH:
                i = start
                while text[i] != NEWLINE:
                    i += 1
                break
            else:
                i, n_colons, status, field_key, feature_key, value = _parse_token(
                    text, start, has_fields
                )
                is_query_id = n_colons == 1 and _is_query_id(text, start, i)
                if n_colons <= may_be_weighted and not has_row and not is_query_id:
                    label_spans[_LABEL_START, n_rows] = start
                    label_spans[_LABEL_STOP, n_rows] = i
                    has_row = True
                    continue
                if is_query_id:
                    label_spans[_QUERY_START, n_rows] = start + _QUERY_PREFIX_BYTES
                    label_spans[_QUERY_STOP, n_rows] = i
                    continue
                if status == NAMED_ID:
                    first_named_start = first_named_start if n_named else start
                    n_named += 1
                elif status:
                    return n_rows, status, start, n_named, first_named_start
            if not has_row:  # The line has no label.
                label_spans[_LABEL_START, n_rows] = start
                label_spans[_LABEL_STOP, n_rows] = start
                has_row = True
            token_starts[n_entries] = start
            field_keys[n_entries] = field_key
            feature_keys[n_entries] = feature_key
            values[n_entries] = value
            n_entries += 1
        if has_row:
            label_spans[_LINE_NUMBER, n_rows] = line_number
            n_rows += 1
            offsets[n_rows] = n_entries
        i += 1
        line_number += 1
    return n_rows, NO_ERROR, 0, n_named, first_named_start


@kernel
def find_id_spans(
    text: UInt8Array, token_starts: Int32Array, n_colons: int, starts: Int64Array, stops: Int64Array
) -> None:
    """Write the bounds of the id that follows `n_colons` colons in each of some valid tokens."""
    for token in range(len(token_starts)):
        i = np.int64(token_starts[token]) - 1
        for _ in range(n_colons + 1):
            i += 1
            starts[token] = i
            while text[i] != COLON:
                i += 1
        stops[token] = i


@kernel
def encode_entries(
    hash_table: Int64Array2D,
    feature_fields: Int16Array,
    feature_scales: Float32Array,
    max_value: float,
    raw_offsets: Int64Array,
    field_keys: Int64Array,
    feature_keys: Int64Array,
    raw_values: Float32Array,
    offsets: Int64Array,
    fields: Int16Array,
    features: Int32Array,
    values: Float32Array,
) -> int:
    """Encode parsed entries as sparse rows, in the last four arrays. Return the number of entries.

    Entries with a value of 0 or an unknown field are dropped. `feature_scales` may be empty.
    A scaled value is clipped at a magnitude of `max_value`.
    """
    n_entries = 0
    last_entry = len(field_keys) - 1
    for r in range(len(raw_offsets) - 1):
        for e in range(raw_offsets[r], raw_offsets[r + 1]):
            later_entry = min(e + PREFETCH_KEYS, last_entry)
            prefetch_key(hash_table, feature_keys[later_entry] + SALT * field_keys[later_entry])
            feature = find_key(hash_table, feature_keys[e] + SALT * field_keys[e])
            if feature < 0:
                feature = find_key(hash_table, FALLBACK_KEY + SALT * field_keys[e])
            if feature >= 0 and raw_values[e] != 0:
                value = (
                    raw_values[e] * feature_scales[feature]
                    if len(feature_scales)
                    else raw_values[e]
                )
                fields[n_entries] = feature_fields[feature]
                features[n_entries] = feature
                values[n_entries] = min(max(value, -max_value), max_value)
                n_entries += 1
        offsets[r + 1] = n_entries
    return n_entries
