"""Detect what the distinct values of a column are written as: numbers, dates or lists."""

import re
from collections.abc import Sequence

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.data.base.cells import MAX_EXACT_FLOAT, NumberCells, TextCells, find_rounded_ids
from fieldwise.data.base.dates import find_invalid_dates, find_present_cells, parse_date_candidates
from fieldwise.data.base.list_text import DEFAULT_LIST_SEPARATOR, LIST_SEPARATORS
from fieldwise.data.base.time_formats import parse_seconds
from fieldwise.data.profiling.value_counters import ColumnValueCounter
from fieldwise.kernels.parsing.cells import EMPTY, NULL_MARKER, NUMBER, TEXT, ZERO_PADDED

DateCandidates = dict[bool | None, Float64Array]  # See `parse_date_candidates`.

MAX_INCONCLUSIVE_VALUES = 12  # So few distinct values do not show a column's intended format.
MIN_FRACTIONS_PER_TYPO = 10  # Words that are rarer than this among fractions are typos.
MIN_VALUES_PER_STRAY_WORD = 50  # Words that are this rare among integers may be typos.
AMOUNT_PROBE_VALUES = 20  # Bounds the number of words that are matched in Python.
DATE_PROBE_VALUES = 20  # Parsed first, to reject a column of other text cheaply.
INVALID_DATE_PROBE_VALUES = 50  # Likewise, for a column in which a few dates may be invalid.
MAX_PROBE_INVALID_FRACTION = 0.2  # Above the next limit, as the probe is a small sample.
MAX_INVALID_DATE_FRACTION = 0.1  # With more invalid dates, the column is ordinary text.

# Quantities in formats that are not parsed. As categories, nearly all would be too rare to learn.
_DIGITS = r"\d[\d.,'\s]*"
_CURRENCY = "[$€£¥₹]"
_AMOUNT_PATTERN = re.compile(
    rf"[-+]?{_CURRENCY}\s?-?{_DIGITS}"  # $4.50
    rf"|[-+]?{_DIGITS}({_CURRENCY}|%)"  # 12%
    rf"|\({_CURRENCY}?{_DIGITS}\)"  # (3.20)
    rf"|{_DIGITS}-"  # 3.20-
    r"|[-+]?\d+[.,]\d+(\s[^\W\d]{1,4})?"  # 4,5 kg
    r"|[-+]?\d{1,3}(([\s',]\d{3})+\.|([\s'.]\d{3})+,)\d{1,2}"  # 1 234.50
)


def is_empty_column(counter: ColumnValueCounter) -> bool:
    cell_kinds, _ = counter.parse_numbers()
    return bool((cell_kinds == EMPTY).all())


def has_text(counter: ColumnValueCounter) -> bool:
    cell_kinds, _ = counter.parse_numbers()
    return bool((cell_kinds == TEXT).any())


# Numbers.


def is_numeric_column(counter: ColumnValueCounter) -> bool:
    """Whether there is a number, and no text or leading zero, so that keys can be numeric."""
    cell_kinds, _ = counter.parse_numbers()
    return (
        not np.isin(cell_kinds, (TEXT, ZERO_PADDED)).any()
        and not np.isin(cell_kinds, (EMPTY, NULL_MARKER)).all()
    )


def find_words(counter: ColumnValueCounter) -> Int64Array:
    """Return the codes of the values that are neither numbers nor missing."""
    cell_kinds, numbers = counter.parse_numbers()
    return np.flatnonzero((cell_kinds == TEXT) & np.isnan(numbers))


def has_malformed_numbers(counter: ColumnValueCounter, word_codes: Int64Array) -> bool:
    """Whether the words are typos among fractions, or amounts such as $4.50."""
    cell_kinds, numbers = counter.parse_numbers()
    n_values = len(cell_kinds)
    n_fractions = np.count_nonzero((cell_kinds == NUMBER) & (np.floor(numbers) < numbers))
    if n_fractions > max(MIN_FRACTIONS_PER_TYPO * len(word_codes), n_values / 2):
        return True
    words = [counter.get_text(code).strip() for code in word_codes[:AMOUNT_PROBE_VALUES]]
    return n_values > MAX_INCONCLUSIVE_VALUES and all(map(_AMOUNT_PATTERN.fullmatch, words))


def has_stray_words(counter: ColumnValueCounter, word_codes: Int64Array) -> bool:
    """Whether a few words are all that prevents the column from being numeric."""
    cell_kinds, _ = counter.parse_numbers()
    has_few_words = 0 < MIN_VALUES_PER_STRAY_WORD * len(word_codes) <= len(cell_kinds)
    return has_few_words and not (cell_kinds == ZERO_PADDED).any()


def has_rounded_ids(counter: ColumnValueCounter) -> bool:
    """Whether a value is a float that is too large to represent every integer."""
    _, numbers = counter.parse_numbers()
    has_long_numbers = (np.abs(numbers) > MAX_EXACT_FLOAT).any()
    return any(
        len(find_rounded_ids(chunk))
        for chunk in counter.chunks
        if has_long_numbers or (isinstance(chunk, NumberCells) and chunk.is_float)
    )


# Dates.


def parse_column_dates(counter: ColumnValueCounter) -> DateCandidates:
    """Return the seconds of each value, for each order of day and month that fits all values."""
    chunk_candidates = []
    for chunk in counter.chunks:
        if not parse_date_candidates(chunk.take(slice(DATE_PROBE_VALUES))):
            return {}
        candidates = parse_date_candidates(chunk)
        if not candidates:
            return {}
        chunk_candidates.append(candidates)
    is_order_irrelevant = all(None in candidates for candidates in chunk_candidates)
    column_candidates: DateCandidates = {}
    for day_first in [None] if is_order_irrelevant else [True, False]:
        chunk_seconds = [
            candidates[key]
            for candidates in chunk_candidates
            if (key := None if None in candidates else day_first) in candidates
        ]
        if len(chunk_seconds) == len(chunk_candidates):
            column_candidates[day_first] = np.concatenate(chunk_seconds)
    return column_candidates


def find_invalid_date(counter: ColumnValueCounter, *, has_date_role: bool) -> int | None:
    """Return the code of a value that made `parse_column_dates` fail.

    Return None if the column neither has the date role nor consists almost entirely of dates.
    """
    if not has_date_role:
        probe = counter.chunks[0].take(slice(INVALID_DATE_PROBE_VALUES))
        if find_invalid_dates(probe).mean() > MAX_PROBE_INVALID_FRACTION:
            return None
    is_invalid = np.concatenate([find_invalid_dates(chunk) for chunk in counter.chunks])
    is_mostly_dates = (
        len(is_invalid) > MAX_INCONCLUSIVE_VALUES and is_invalid.mean() <= MAX_INVALID_DATE_FRACTION
    )
    if not (has_date_role or is_mostly_dates):
        return None
    # If every value is valid within its chunk, the chunks disagree on the order of day and month.
    return int(np.argmax(is_invalid)) if is_invalid.any() else len(is_invalid) - 1


def parse_column_seconds(counter: ColumnValueCounter, time_format: str) -> Float64Array:
    """Return the seconds of each value, or NaN."""
    return np.concatenate([parse_seconds(chunk, time_format) for chunk in counter.chunks])


def has_conclusive_times(counter: ColumnValueCounter) -> bool:
    """A few values such as `16:10` or `7 days` may be codes, but `7 days 01:00:00` is not."""
    if sum(map(len, counter.chunks)) > MAX_INCONCLUSIVE_VALUES:
        return True
    texts = (text for chunk in counter.chunks for text in chunk.to_strings())
    return any("day" in text and ":" in text for text in texts)


def find_time_format(counter: ColumnValueCounter, time_formats: Sequence[str]) -> str | None:
    """Return the one of `time_formats` that fits the column's words best, if it fits nearly all."""
    cell_kinds, _ = counter.parse_numbers()
    is_word = cell_kinds == TEXT
    if is_word.sum() <= np.count_nonzero((cell_kinds > EMPTY) & (cell_kinds < NULL_MARKER)):
        return None
    probe = counter.chunks[0].take(slice(INVALID_DATE_PROBE_VALUES))
    probe = probe.take(np.flatnonzero(find_present_cells(probe)))
    invalid_fractions = {
        name: np.isnan(parse_column_seconds(counter, name)[is_word]).mean()
        for name in time_formats
        if np.isnan(parse_seconds(probe, name)).sum() <= MAX_PROBE_INVALID_FRACTION * len(probe)
    }
    best_format = min(invalid_fractions, key=invalid_fractions.__getitem__, default=None)
    is_fit = best_format and invalid_fractions[best_format] <= MAX_INVALID_DATE_FRACTION
    return best_format if is_fit else None


# Lists.

_MAX_SAMPLE_VALUES = 2000  # Bounds the number of values that are examined in Python.
_MAX_PRINTED_LIST_PROBES = 50  # Likewise, for a test that every column without a role gets.
# A separator in fewer values than this fraction of the most frequent one's is part of an item.
_MIN_RELATIVE_FREQUENCY = 0.1
_OPENERS = "[", "{", "('", '("', "array(["

_ITEMS_REGEX = r"""(?:(?:'[^']*+'|"[^"]*+"|-?\d++|np\.\w++\([^()]*+\))(?:,\s*+|(?=[)}])))*+"""
# Excludes coordinates such as (59.9, 10.7), amounts such as (320), and JSON objects.
_PRINTED_LIST_PATTERN = re.compile(
    rf"(?s)|set\(\)|array\(\[.*\)|\{{{_ITEMS_REGEX}\}}|\((?!\d++\)){_ITEMS_REGEX}\)"
)


def has_text_lists(counter: ColumnValueCounter) -> bool:
    return _has_bracketed_lists(counter) or _has_printed_lists(counter)


def _has_bracketed_lists(counter: ColumnValueCounter) -> bool:
    """Whether every value that is not empty is text of the form `[...]`."""
    for chunk in counter.chunks:
        if not isinstance(chunk, TextCells):
            return False
        is_present = chunk.stops > chunk.starts
        first_bytes = chunk.text[chunk.starts[is_present]]
        last_bytes = chunk.text[chunk.stops[is_present] - 1]
        if (first_bytes != ord("[")).any() or (last_bytes != ord("]")).any():
            return False
    return True


def _sample_texts(counter: ColumnValueCounter, max_values: int) -> list[str]:
    """Return distinct values of text, evenly spaced in the order of their first occurrence."""
    chunks = [chunk for chunk in counter.chunks if isinstance(chunk, TextCells)]
    step = sum(map(len, chunks)) // max_values + 1
    return [
        text.strip() for chunk in chunks for text in chunk.take(slice(0, None, step)).to_strings()
    ]


def _has_printed_lists(counter: ColumnValueCounter) -> bool:
    """Whether the values are tuples, sets or arrays as Python prints them."""
    texts = _sample_texts(counter, _MAX_PRINTED_LIST_PROBES)
    return any(texts) and all(map(_PRINTED_LIST_PATTERN.fullmatch, texts))


def infer_list_separator(counter: ColumnValueCounter) -> str:
    """Return what separates the items of the values that have no brackets."""
    if counter.is_list:
        return DEFAULT_LIST_SEPARATOR
    texts = [
        text
        for text in _sample_texts(counter, _MAX_SAMPLE_VALUES)
        if not (text.startswith(_OPENERS) or _PRINTED_LIST_PATTERN.fullmatch(text))
    ]
    counts = {mark: sum(mark in text for text in texts) for mark in LIST_SEPARATORS}
    min_count = _MIN_RELATIVE_FREQUENCY * max(counts.values())
    return next(mark for mark, count in counts.items() if count >= min_count)
