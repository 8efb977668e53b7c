"""XGBoost's `label:weight` at the start of a line of libsvm or libffm text.

In libsvm text it has the syntax of an entry, with which a line that has no label starts.
"""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fieldwise.arrays import UInt8Array
from fieldwise.data.base.cells import TextCells
from fieldwise.data.readers.text import TextFile
from fieldwise.kernels.parsing.characters import COLON

_CLASS_LABELS = frozenset(("0", "1", "-1", "+1"))
_PAIR_PATTERN = re.compile(r"([-+]?\d+(?:\.\d*)?):((?:\d++\.?|\.\d)[-+\deE]*)")
_NON_ID_LABEL_PATTERN = re.compile(r"[-+]1|.*\..*")
_UNIT_WEIGHT_PATTERN = re.compile(r"1(\.0*)?")
_WEIGHTED_CLASS_LINE_PATTERN = re.compile(rb"(?m)^[ \t]*[-+]?[01](\.0*)?:[^\s:]+\s")
_MAX_INTEGER_LABELS = 11  # Ratings from 0 to 10. More distinct first ids are those of features.
_MAX_CHUNK_SAMPLE_ROWS = 100  # Bounds the rows of a chunk that are examined in Python.
_MAX_SAMPLE_ROW_TOKENS = 50  # Likewise, for the tokens of a row.


def _are_ascending(ids: list[str]) -> bool:
    return all((len(left), left) < (len(right), right) for left, right in pairwise(ids))


def _has_unit_value(token: str) -> bool:
    return _UNIT_WEIGHT_PATTERN.fullmatch(token.partition(":")[2]) is not None


def has_label_weights(file: TextFile, first_rows: list[list[str]], has_fields: bool) -> bool:
    """Return whether lines start with `label:weight`. `first_rows` are lists of tokens."""
    if _starts_with_weights(first_rows, has_fields):
        return True
    pairs = [_PAIR_PATTERN.fullmatch(row[0]) for row in first_rows]
    if not all(pair and pair[1] in _CLASS_LABELS for pair in pairs):
        return False
    for chunk in file.iter_chunks():  # The file may be sorted by label, or have few positives.
        lines = chunk.splitlines()
        rows = [
            line.partition("#")[0].split()[:_MAX_SAMPLE_ROW_TOKENS]
            for label in "01"
            for line in [line for line in lines if line[:1] == label][:_MAX_CHUNK_SAMPLE_ROWS]
        ]
        if _starts_with_weights([*first_rows, *rows], has_fields):
            return True
    return False


def _starts_with_weights(rows: list[list[str]], has_fields: bool) -> bool:
    rows_with_pair = [row for row in rows if _PAIR_PATTERN.fullmatch(row[0])]
    if not rows_with_pair or has_fields:
        return bool(rows_with_pair)
    id_rows = [[token.partition(":")[0] for token in row] for row in rows_with_pair]
    labels = {ids[0] for ids in id_rows}
    precedes_query_id = any(ids[1:2] == ["qid"] for ids in id_rows)
    if precedes_query_id or any(map(_NON_ID_LABEL_PATTERN.fullmatch, labels)):
        return True
    if plain_labels := {row[0] for row in rows if ":" not in row[0]}:
        return labels <= plain_labels | _CLASS_LABELS
    if len(labels) > _MAX_INTEGER_LABELS:
        return False
    are_classes = labels <= _CLASS_LABELS
    are_entries_sorted = all(_are_ascending(ids[1:]) for ids in id_rows)
    if any(ids[0] in ids[1:] for ids in id_rows):  # As an entry, the pair would repeat an id.
        return are_classes or are_entries_sorted
    if all(_has_unit_value(row[0]) for row in rows_with_pair):
        return False
    if are_classes:
        # A feature 1 would also follow a feature 0, with values like those that it has elsewhere.
        tokens = [token for row in rows_with_pair for token in row[1:2] if token.startswith("1:")]
        first_tokens = [row[0] for row in rows_with_pair if row[0].startswith("1:")]
        has_unlike_values = all(map(_has_unit_value, tokens)) > all(
            map(_has_unit_value, first_tokens)
        )
        return len(labels) > 1 and (not tokens or has_unlike_values)
    return are_entries_sorted and len(labels) > 1 and not all(map(_are_ascending, id_rows))


def has_weighted_class_line(text: UInt8Array) -> bool:
    """Return whether a line starts with a weight after the label 0, 1 or -1."""
    return _WEIGHTED_CLASS_LINE_PATTERN.search(text.data) is not None


def split_label_weights(cells: TextCells) -> tuple[TextCells, TextCells]:
    """Split cells such as `1:5` into labels and weights. A cell with no colon has no weight."""
    colons = np.append(np.flatnonzero(cells.text == COLON), len(cells.text))
    label_stops = np.minimum(colons[np.searchsorted(colons, cells.starts)], cells.stops)
    weight_starts = np.minimum(label_stops + 1, cells.stops)
    return replace(cells, stops=label_stops), replace(cells, starts=weight_starts)
