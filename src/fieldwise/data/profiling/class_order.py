"""Decide which of two labels is the positive class."""

import re
import warnings
from collections.abc import Sequence
from math import isclose
from typing import Any

from fieldwise.data.encoding.target import CONVENTIONAL_CLASS_INDICES, normalize_labels
from fieldwise.errors import DataError, FieldwiseWarning, quote_value

_NEGATIVE_WORD_PATTERN = re.compile(
    r"0|-|no|not|non|none|nothing|never|without|cannot|false|neg|negative|absent|off"
    r"|(did|does|do|is|was|has|have|wo|ca)nt"
)
_POSITIVE_WORD_PATTERN = re.compile(r"yes|true|pos|positive")
_NEGATING_PREFIXES = "no", "not", "non", "un", "in", "im", "il", "ir", "dis", "didnot"
STEM_LENGTH = 4  # "unclicked" negates "clicks", but a shorter match is likely a coincidence.

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_APOSTROPHE_PATTERN = re.compile("['\N{RIGHT SINGLE QUOTATION MARK}]")
_WORD_PATTERN = re.compile(r"[^\W\d_]+|\d+|^-$")


def _split_words(label: Any) -> list[str]:
    text = _APOSTROPHE_PATTERN.sub("", _CAMEL_CASE_BOUNDARY.sub(" ", str(label)))
    return _WORD_PATTERN.findall(text.casefold())


def _has_negating_prefix(word: str, other_word: str) -> bool:
    """Whether `word` is a negating prefix followed by `other_word` or by a form of it."""
    stems = (word.removeprefix(prefix) for prefix in _NEGATING_PREFIXES if word.startswith(prefix))
    return any(stem[:STEM_LENGTH] == other_word[:STEM_LENGTH] for stem in stems)


def _compute_polarity(words: list[str], other_words: list[str]) -> int:
    """Return -1, 0 or 1 for a label, from those of its `words` that the other label lacks."""
    distinct_words = [word for word in words if word not in other_words]
    if any(map(_NEGATIVE_WORD_PATTERN.fullmatch, distinct_words)):
        return -1
    candidates = [*other_words, "".join(other_words)]
    if any(_has_negating_prefix(word, other) for word in distinct_words for other in candidates):
        return -1
    return int(any(map(_POSITIVE_WORD_PATTERN.fullmatch, distinct_words)))


def _find_positive_index(labels: Sequence[Any], pos_label: Any) -> int | None:
    """Return the index of the positive one of two `labels`, or None if neither implies it."""
    normalized_labels = first, second = normalize_labels(labels)
    if pos_label is not None:
        (normalized_pos_label,) = normalize_labels([pos_label])
        if normalized_pos_label not in normalized_labels:
            names = " and ".join(map(quote_value, labels))
            raise DataError(
                f"`pos_label` is {quote_value(pos_label)}, but the classes are {names}. "
                "Give one of them."
            )
        return normalized_labels.index(normalized_pos_label)
    if isinstance(first, (int, float)) and isinstance(second, (int, float)):
        return int(second > first)
    class_indices = [CONVENTIONAL_CLASS_INDICES.get(label) for label in normalized_labels]
    if set(class_indices) == {0, 1}:
        return class_indices.index(1)
    first_words, second_words = map(_split_words, labels)
    first_polarity = _compute_polarity(first_words, second_words)
    second_polarity = _compute_polarity(second_words, first_words)
    return None if first_polarity == second_polarity else int(second_polarity > first_polarity)


def order_classes(labels: Sequence[Any], second_fraction: float, pos_label: Any) -> tuple[Any, Any]:
    """Return two `labels` as (negative, positive). `second_fraction` of the rows have the second.

    The positive class is `pos_label`, or else follows from the labels, or else is the rarer one.
    """
    index = _find_positive_index(labels, pos_label)
    if index is None:
        if isclose(second_fraction, 0.5):
            index, reason = int(str(labels[1]) > str(labels[0])), "sorts after"
        else:
            index, reason = int(second_fraction < 0.5), "is rarer than"
        message = (
            f"{quote_value(labels[index])} is taken as the positive class, as it {reason} "
            f"{quote_value(labels[1 - index])}. Name the class with `pos_label`."
        )
        warnings.warn(message, FieldwiseWarning, stacklevel=2)
    return labels[1 - index], labels[index]
