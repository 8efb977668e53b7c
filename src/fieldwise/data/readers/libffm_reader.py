"""Read libffm text, `label field:feature:value ...`, and libsvm text, which has no fields."""

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Int64Array, UInt8Array
from fieldwise.data.base.batch import Batch, BatchLoader, Entries
from fieldwise.data.base.cells import TextCells, encode_utf8
from fieldwise.data.base.unicode import normalize_unicode
from fieldwise.data.readers.formats.label_weights import (
    has_label_weights,
    has_weighted_class_line,
    split_label_weights,
)
from fieldwise.data.readers.formats.sparse_batch import build_sparse_batch
from fieldwise.data.readers.input_file import InputFile
from fieldwise.data.readers.text import TextFile
from fieldwise.errors import DataError, quote_value
from fieldwise.kernels.parsing import entries as entry_kernels
from fieldwise.kernels.parsing.cells import TEXT
from fieldwise.limits import MAX_VALUE

_LIBFFM_ENTRY_PATTERN = re.compile(r"[^:,;]+:[^:]+:[^:,;]*")
_LIBSVM_ENTRY_PATTERN = re.compile(r"[^:,;]+:[-+.\d][^:,;]*")
_LABEL_PATTERN = re.compile(r"[^,;|]+|[\d,]+")
_NUMBER_PATTERN = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")
_QUERY_PREFIX = "qid:"
_TOKEN_PATTERN = re.compile(rb"[^\x00- ]*")
# Other tools put commas inside or between entries. Such lines must not be read as CSV.
_COMMAS_INSIDE_PATTERN = re.compile(r"[-+]?\d+ +(\d+,\d+,[-+.\de]+)( +\d+,\d+,[-+.\de]+)* *")
_VALUE_REGEX = r"(?:\d|[-+]?\d*\.\d+)"  # Does not match the two digits that end a time of day.
_COMMAS_BETWEEN_PATTERN = re.compile(rf"[-+]?[\d.]+(,\d+:(?:\d+:)?{_VALUE_REGEX},)\d+:.*")

_MAX_SAMPLE_LINES = 200  # Bounds the search for lines that are not blank or comments.
_MAX_SAMPLE_LINE_LENGTH = 10_000  # Bounds the cost of matching a pattern against a line.
_MAX_SAMPLE_ROWS = 50  # Bounds the number of rows whose tokens are classified.
_MAX_SAMPLE_ROW_TOKENS = 200  # Bounds the number of tokens classified in each of those rows.
_MAX_TYPO_COUNT = 3  # More named entries than this among numbered ones are deliberate.
_MIN_ENTRIES_PER_TYPO = 20  # Named entries are also deliberate if over 1 in 20.
_MAX_ERROR_TOKEN_BYTES = 1000  # Bounds the text that is copied to quote an invalid token.


def try_read_libffm(file: InputFile) -> Iterator[BatchLoader] | None:
    """Accept both libffm and libsvm text."""
    if file.options.separator is not None:  # An explicit separator selects CSV.
        return None
    rows = _sample_rows(file.text.head, file.name)
    tokens = [token for row in rows for token in (row if ":" in row[0] else row[1:])]
    tokens = [token for token in tokens if not token.startswith(_QUERY_PREFIX)] or tokens
    n_libffm_entries = sum(bool(_LIBFFM_ENTRY_PATTERN.fullmatch(token)) for token in tokens)
    n_libsvm_entries = sum(bool(_LIBSVM_ENTRY_PATTERN.fullmatch(token)) for token in tokens)
    # Over 2/3 of the tokens must be entries. The parser reports the remaining ones.
    if 3 * (n_libffm_entries + n_libsvm_entries) <= 2 * len(tokens):
        return None
    n_first_pairs = sum(row[0].count(":") == 1 for row in rows)  # Each may be label:weight.
    has_fields = n_libffm_entries >= max(n_libsvm_entries - n_first_pairs, 1)
    has_weights = has_label_weights(file.text, rows, has_fields)
    return _iter_batch_loaders(file.text, has_fields, has_weights)


def _sample_rows(head: str, file_name: str) -> list[list[str]]:
    """Return the tokens of the first rows, or no rows if they are a table's."""
    first_lines = head.split("\n", _MAX_SAMPLE_LINES)[:_MAX_SAMPLE_LINES]
    lines = {
        line_number: line[:_MAX_SAMPLE_LINE_LENGTH]
        for line_number, line in enumerate(first_lines, 1)
        if line.strip()[:1] not in ("", "#")
    }
    if not lines:
        return []
    line_number, first_line = next(iter(lines.items()))
    _reject_comma_entries(first_line, location=f"{file_name}, line {line_number}")
    if ":" not in first_line and not _NUMBER_PATTERN.fullmatch(first_line.strip()):
        return []  # A header, or the first row of a table.
    rows = [line.partition(" #")[0].split()[:_MAX_SAMPLE_ROW_TOKENS] for line in lines.values()]
    rows = rows[:_MAX_SAMPLE_ROWS]
    n_invalid_labels = sum(not _LABEL_PATTERN.fullmatch(row[0]) for row in rows)
    return [] if 2 * n_invalid_labels > len(rows) else rows


def _reject_comma_entries(line: str, location: str) -> None:
    if match := _COMMAS_INSIDE_PATTERN.fullmatch(line) or _COMMAS_BETWEEN_PATTERN.fullmatch(line):
        raise DataError(
            f"{location}: {quote_value(match[1])} is not field:feature:value. Write entries with "
            "colons inside and spaces between, as in '1 0:17:1 3:2:0.5'."
        )


def _count_lines(text: UInt8Array) -> int:
    return int(np.count_nonzero(text == ord("\n")))


class _TokenError(NamedTuple):
    byte_offset: int  # The start of the token in its chunk.
    cause: str  # Follows the token in the message.


class _ParsedChunk:
    """The output of the parsing kernel for `text`, which consists of `n_lines` complete lines."""

    def __init__(self, text: UInt8Array, n_lines: int, has_fields: bool, has_weights: bool) -> None:
        self._text = text
        self._has_fields = has_fields
        colons_per_entry = 2 if has_fields else 1
        capacity = np.count_nonzero(text == ord(":")) // colons_per_entry + 1
        offsets = np.zeros(n_lines + 1, np.int64)
        row_info = np.empty((entry_kernels.N_ROW_VALUES, n_lines + 1), np.int64)
        fields, features = np.empty((2, capacity), np.int64)
        values = np.empty(capacity, np.float32)
        self._entry_starts = np.empty(capacity, np.int32)
        (
            n_rows,
            self._error_code,
            self._error_offset,
            self.n_named_entries,  # Entries whose field or feature is not a number.
            self._first_named_offset,
        ) = entry_kernels.parse_entries(
            text,
            has_fields,
            has_weights,
            offsets,
            row_info,
            self._entry_starts,
            fields,
            features,
            values,
        )
        label_starts, label_stops, self.line_offsets, *query_spans = row_info[:, :n_rows]
        self.query_ids = TextCells(text, query_spans[0], query_spans[1])
        self.labels = TextCells(text, label_starts, label_stops)
        self.weights = None
        if has_weights:
            self.labels, self.weights = split_label_weights(self.labels)
        n_entries = offsets[n_rows]
        self._offsets = offsets[: n_rows + 1]
        self._fields = fields[:n_entries] if has_fields else None
        self._features = features[:n_entries]
        self._values = values[:n_entries]

    @property
    def lacks_labels(self) -> bool:
        """Whether a line starts with something other than a plain label."""
        return bool(self._error_code or (self.labels.stops == self.labels.starts).any())

    def to_entries(self) -> Entries:
        return Entries(
            offsets=self._offsets,
            fields=self._fields,
            features=self._features,
            values=self._values,
            get_field_name=self._get_field_name,
            get_feature_names=self._get_feature_names if self.n_named_entries else None,
        )

    def _get_field_name(self, entry_index: int) -> str:
        return self._get_names(np.array([entry_index]), n_colons=0).to_strings()[0]

    def _get_feature_names(self, entry_indices: Int64Array) -> TextCells:
        return self._get_names(entry_indices, n_colons=int(self._has_fields))

    def _get_names(self, entry_indices: Int64Array, n_colons: int) -> TextCells:
        """Return the name that follows the first `n_colons` colons of each entry."""
        starts, stops = np.empty((2, len(entry_indices)), np.int64)
        entry_starts = self._entry_starts[entry_indices]
        entry_kernels.find_id_spans(self._text, entry_starts, n_colons, starts, stops)
        return TextCells(self._text, starts, stops)

    def find_error(self, expects_names: bool) -> _TokenError | None:
        """Return an invalid token, if any. Unless `expects_names`, a rare name is a typo."""
        syntax = "field:feature:value" if self._has_fields else "feature:value"
        example = "3:17:1" if self._has_fields else "17:1"
        malformed_cause = f"is not {syntax}. Write entries like {example}, with spaces between them"
        if self._error_code:
            causes = {
                entry_kernels.MALFORMED: malformed_cause,
                entry_kernels.INVALID_VALUE: (
                    f"does not end in a finite number of magnitude {MAX_VALUE:g} or less. "
                    f"Write entries like {example}"
                ),
                entry_kernels.NEGATIVE_FIELD: "has a negative field. Number fields from 0",
            }
            return _TokenError(self._error_offset, causes[self._error_code])
        max_typos = min(_MAX_TYPO_COUNT, self._offsets[-1] / _MIN_ENTRIES_PER_TYPO)
        if not expects_names and 0 < self.n_named_entries <= max_typos:
            cause = "has a name where the other entries have numbers. Correct it"
            return _TokenError(self._first_named_offset, cause)
        if len(stray_rows := self._find_stray_text_rows()):
            return _TokenError(self.labels.starts[stray_rows[0]], malformed_cause)
        return None

    def _find_stray_text_rows(self) -> Int64Array:
        """Return the rows that are a single word which is not the label of any row with entries."""
        empty_rows = np.flatnonzero(np.diff(self._offsets) == 0)
        if not len(empty_rows):
            return empty_rows
        text_rows = empty_rows[self.labels.take(empty_rows).parse_numbers()[0] == TEXT]
        label_keys = self.labels.compute_keys(numeric_keys=False)
        return text_rows[~np.isin(label_keys[text_rows], np.delete(label_keys, empty_rows))]


def _iter_batch_loaders(
    file: TextFile, has_fields: bool, has_weights: bool
) -> Iterator[BatchLoader]:
    head = file.head
    parsed_head = _ParsedChunk(encode_utf8(head), head.count("\n"), has_fields, has_weights)
    expects_names = parsed_head.n_named_entries > _MAX_TYPO_COUNT
    first_line = 1
    for chunk in file.iter_chunks():
        text = encode_utf8(normalize_unicode(chunk))
        n_lines = _count_lines(text)
        yield partial(
            _parse_batch,
            text,
            file_name=file.name,
            first_line=first_line,
            n_lines=n_lines,
            has_fields=has_fields,
            has_weights=has_weights,
            expects_labels=not parsed_head.lacks_labels,
            expects_names=expects_names,
        )
        first_line += n_lines


def _parse_batch(
    text: UInt8Array,
    *,
    file_name: str,
    first_line: int,
    n_lines: int,
    has_fields: bool,
    has_weights: bool,
    expects_labels: bool,
    expects_names: bool,
) -> Batch:
    parsed = _ParsedChunk(text, n_lines, has_fields, has_weights)
    if expects_labels and not has_weights and parsed.lacks_labels and has_weighted_class_line(text):
        parsed = _ParsedChunk(text, n_lines, has_fields, has_weights=True)
    if (error := parsed.find_error(expects_names)) is not None:
        excerpt = text[error.byte_offset : error.byte_offset + _MAX_ERROR_TOKEN_BYTES].tobytes()
        token = _TOKEN_PATTERN.findall(excerpt)[0].decode(errors="replace")
        line_number = first_line + _count_lines(text[: error.byte_offset])
        raise DataError(f"{file_name}, line {line_number}: {quote_value(token)} {error.cause}.")
    line_numbers = parsed.line_offsets + first_line
    entries = parsed.to_entries()
    return build_sparse_batch(
        file_name, line_numbers, entries, parsed.labels, parsed.weights, parsed.query_ids
    )
