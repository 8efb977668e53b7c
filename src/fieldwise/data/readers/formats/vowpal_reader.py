"""Read Vowpal Wabbit text, `label importance tag|namespace:scale feature:value ...`.

A namespace is a field. Tokens are found with array operations, and parsed as `TextCells`.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from fieldwise.arrays import BoolArray, Float64Array, Int64Array, UInt8Array, compute_offsets
from fieldwise.data.base.batch import Batch, BatchLoader, Entries
from fieldwise.data.base.cells import TextCells, compute_name_keys, encode_utf8
from fieldwise.data.base.unicode import normalize_unicode
from fieldwise.data.readers.formats.sparse_batch import build_sparse_batch
from fieldwise.data.readers.input_file import InputFile
from fieldwise.errors import DataError, quote_value
from fieldwise.kernels.parsing.cells import TEXT
from fieldwise.kernels.parsing.characters import (
    APOSTROPHE,
    COLON,
    COMMA,
    LOWERCASE_BIT,
    NEWLINE,
    PIPE,
    SPACE,
)
from fieldwise.limits import MAX_VALUE

DEFAULT_NAMESPACE = "default"  # The field of the features after a bar with no name.

_MAX_SAMPLE_LINES = 50  # Bounds the number of lines that are classified.
_MAX_SAMPLE_LINE_LENGTH = 1000  # Bounds the cost of matching a pattern against a line.
_NUMBER_REGEX = r"[-+]?\.?\d[-+\d.eE:]*"  # With a colon, the label of another reduction.
# Up to three numbers and a tag. A tag that does not touch the bar follows a label or a quote.
_LINE_START_PATTERN = re.compile(
    rf" *(?:(?:{_NUMBER_REGEX}[ \t]+){{0,3}}(?:'[^\s|]* *)?"
    rf"|(?:{_NUMBER_REGEX} +){{0,3}}[^\s|]+|(?:{_NUMBER_REGEX} +){{1,3}}[^\s|]+ +|shared +)\|"
)
# Each alternative is rare in a table with bars between its cells.
_EVIDENCE_PATTERN = re.compile(
    r"(?:^|^[^|]* [^|]*|\s)\|[^\s|]+\s+[^\s|]"  # A namespace and its first feature.
    r"|\s[^\W\d][^\s|:]*:[-+]?\.?\d"  # A feature with a value.
    r"|^[^|]*\|\s+[^\s|:]+(?::|\s+[^\s|])[^|]*$"  # Only the default namespace.
)
_IMPORTANCE_PATTERN = re.compile(r"\n[ \t]*+[^\s|]++[ \t]++[-+.\d][-+.\deE]*+[ \t]")
_EXAMPLE = "as in '1 |user u7 age:0.4 |item i3'"
_LABEL, _IMPORTANCE, _BASE = range(3)  # The indices of the numbers before the first bar.


def try_read_vowpal(file: InputFile) -> Iterator[BatchLoader] | None:
    if file.options.separator is not None:  # An explicit separator selects CSV.
        return None
    first_lines = file.text.head.split("\n", _MAX_SAMPLE_LINES)[:_MAX_SAMPLE_LINES]
    lines = [line[:_MAX_SAMPLE_LINE_LENGTH] for line in first_lines if line.strip()]
    if not lines or not _LINE_START_PATTERN.match(lines[0]):
        return None
    n_examples = sum(
        bool(_LINE_START_PATTERN.match(line) and _EVIDENCE_PATTERN.search(line)) for line in lines
    )
    return _iter_batch_loaders(file) if 2 * n_examples > len(lines) else None


def _iter_batch_loaders(file: InputFile) -> Iterator[BatchLoader]:
    """Batches have weights from the first chunk that has any."""
    has_weights = has_open_schema = False
    first_line = 1
    for chunk in file.text.iter_chunks():
        has_weights = has_weights or bool(_IMPORTANCE_PATTERN.search("\n" + chunk))
        has_open_schema = has_open_schema or not has_weights
        text = encode_utf8(normalize_unicode(chunk) + DEFAULT_NAMESPACE)
        yield partial(_parse_batch, text, file.name, first_line, has_weights, has_open_schema)
        first_line += int(np.count_nonzero(text == NEWLINE))


def _parse_batch(
    text: UInt8Array, file_name: str, first_line: int, has_weights: bool, has_open_schema: bool
) -> Batch:
    """`text` is complete lines followed by `DEFAULT_NAMESPACE`, to which a span can then refer."""
    chunk = _TokenizedChunk(text, file_name, first_line)
    labels, weights = chunk.read_labels_and_weights()
    batch = build_sparse_batch(
        file_name,
        first_line + chunk.row_lines,
        chunk.read_entries(),
        labels,
        weights if has_weights else None,
    )
    return replace(batch, has_open_schema=has_open_schema)


class _TokenizedChunk:
    def __init__(self, text: UInt8Array, file_name: str, first_line: int) -> None:
        self._text = text
        self._file_name = file_name
        self._first_line = first_line
        lines = text[: -len(DEFAULT_NAMESPACE)]
        self._newlines = np.flatnonzero(lines == NEWLINE)
        self._bars = np.flatnonzero(lines == PIPE)
        is_in_token = (lines > SPACE) & (lines != PIPE)
        starts, stops = np.flatnonzero(np.diff(is_in_token, prepend=False)).reshape(-1, 2).T
        tokens = TextCells(text, starts.copy(), stops.copy())
        token_lines = np.searchsorted(self._newlines, starts)
        bar_lines = np.searchsorted(self._newlines, self._bars)
        self.row_lines = np.unique(bar_lines)  # From 0. Blank lines are not rows.
        rows_by_line = np.full(len(self._newlines), -1)
        rows_by_line[self.row_lines] = np.arange(len(self.row_lines))
        rows = rows_by_line[token_lines]
        self._check_tokens(tokens, rows < 0, f"is on a line with no bar. Write lines {_EXAMPLE}")

        token_bars = np.searchsorted(self._bars, starts) - 1  # The last bar before each token.
        is_prefix = (token_bars < 0) | (bar_lines[token_bars] != token_lines)
        is_namespace = ~is_prefix & (text[starts - 1] == PIPE)
        is_feature = ~(is_prefix | is_namespace)
        self._prefixes, self._prefix_rows = tokens.take(is_prefix), rows[is_prefix]
        self._namespaces, self._named_bars = tokens.take(is_namespace), token_bars[is_namespace]
        self._features, self._feature_rows = tokens.take(is_feature), rows[is_feature]
        self._feature_bars = token_bars[is_feature]
        self._colons = np.append(np.flatnonzero(lines == COLON), len(text))
        self._commas = np.append(np.flatnonzero(lines == COMMA), len(text))

    def _check_tokens(self, tokens: TextCells, is_invalid: BoolArray, cause: str) -> None:
        if is_invalid.any():
            token = tokens.take(np.flatnonzero(is_invalid)[:1])
            line_number = self._first_line + np.searchsorted(self._newlines, token.starts[0])
            raise DataError(
                f"{self._file_name}, line {line_number}: in Vowpal Wabbit text, "
                f"{quote_value(token.to_strings()[0])} {cause}."
            )

    def read_labels_and_weights(self) -> tuple[TextCells, TextCells]:
        """Return a cell for each row, which is empty if the row omits it."""
        tokens, rows, text = self._prefixes, self._prefix_rows, self._text
        indices = np.arange(len(rows)) - np.searchsorted(rows, rows)
        cell_kinds, numbers = tokens.parse_numbers()
        is_word = cell_kinds == TEXT
        has_colon = _find_first(self._colons, tokens) < tokens.stops
        touches_bar = text[tokens.stops] == PIPE
        is_tag = (np.diff(rows, append=-1) != 0) & (
            (text[tokens.starts] == APOSTROPHE)
            | (touches_bar & is_word)
            | ((indices > _LABEL) & (touches_bar | (is_word & ~has_colon)))
        )
        self._check_tokens(
            tokens,
            ~is_tag & (is_word | (indices > _BASE)),
            f"is not a label or an importance weight. Give each line one number, {_EXAMPLE}",
        )
        self._check_tokens(
            tokens,
            ~is_tag & (indices == _BASE) & (numbers != 0),
            "is an initial prediction, which is not supported. Remove it, or make it a feature",
        )

        def select_cells(index: int) -> TextCells:
            is_selected = ~is_tag & (indices == index)
            starts, stops = np.zeros((2, len(self.row_lines)), np.int64)
            starts[rows[is_selected]] = tokens.starts[is_selected]
            stops[rows[is_selected]] = tokens.stops[is_selected]
            return TextCells(text, starts, stops)

        return select_cells(_LABEL), select_cells(_IMPORTANCE)

    def _split_values(self, tokens: TextCells) -> tuple[TextCells, Float64Array]:
        """Split `name:value` tokens. The default value is 1, and `name:word` is one name."""
        colons = _find_first(self._colons, tokens)
        has_colon = colons < tokens.stops
        suffixes = TextCells(self._text, np.minimum(colons + 1, tokens.stops), tokens.stops)
        cell_kinds, numbers = suffixes.parse_numbers()
        first_bytes = self._text[suffixes.starts] | LOWERCASE_BIT
        is_word = (cell_kinds == TEXT) & (first_bytes >= ord("a"))
        has_value = has_colon & ~is_word
        has_comma = _find_first(self._commas, suffixes) < tokens.stops
        self._check_tokens(
            tokens,
            has_value & (has_comma | ~(np.abs(numbers) <= MAX_VALUE)),
            f"does not end in a finite number of magnitude {MAX_VALUE:g} or less. Correct it",
        )
        names = replace(tokens, stops=np.where(has_value, colons, tokens.stops))
        return names, np.where(has_value, numbers, 1)

    def read_entries(self) -> Entries:
        text = self._text
        names, named_scales = self._split_values(self._namespaces)
        starts = np.full(len(self._bars), len(text) - len(DEFAULT_NAMESPACE))
        stops = np.full(len(self._bars), len(text))
        is_named = names.stops > names.starts
        starts[self._named_bars[is_named]] = names.starts[is_named]
        stops[self._named_bars[is_named]] = names.stops[is_named]
        namespaces = TextCells(text, starts, stops)
        scales = np.ones(len(self._bars))
        scales[self._named_bars] = named_scales

        features, values = self._split_values(self._features)
        self._check_tokens(
            self._features, features.stops == features.starts, f"has no name. Add one, {_EXAMPLE}"
        )
        bars = self._feature_bars
        values = np.clip(values * scales[bars], -MAX_VALUE, MAX_VALUE)
        return Entries(
            offsets=compute_offsets(np.bincount(self._feature_rows, minlength=len(self.row_lines))),
            fields=compute_name_keys(namespaces)[bars],
            features=compute_name_keys(features),
            values=values.astype(np.float32),
            get_field_name=lambda entry: namespaces.take(bars[[entry]]).to_strings()[0],
            get_feature_names=features.take,
        )


def _find_first(positions: Int64Array, tokens: TextCells) -> Int64Array:
    """Return the first of the sorted `positions` that is not before the start of each token."""
    return positions[np.searchsorted(positions, tokens.starts)]
