"""Decide which columns are id-like, so that the report does not show their values."""

import re

import numpy as np

from fieldwise.data.encoding.encoder import Encoder

MAX_CATEGORIES = 50  # A column with more values may identify people, whatever its name.
MIN_ROWS_PER_CATEGORY = 20  # On average. In a small table, even ids have few distinct values.
MAX_RARE_FRACTION = 0.1  # Of the training rows. The vocabulary does not count the rare values.

_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Matches the last word of a name: `user` and `order_id` identify, but `user_country` does not.
_ID_WORD_PATTERN = re.compile(
    r"ids?|key|ip|ssn|iban|imei|idfa|[ug]?uid|[a-z]*(mail|name|phone|address|token|hash|number)s?"
    r"|(user|customer|client|account|visitor|patient|employee|person|session|cookie|login)(s|id)?"
    r"|(item|member|device|order)id"
)
# An email address, an IPv4 address, a hexadecimal digest, or a long number such as a phone's.
_ID_VALUE_PATTERN = re.compile(r"\S@\S|\d+(\.\d+){3}|[0-9a-fA-F]{8}|(\d[ ()-]*){7}")


def is_id_like(encoder: Encoder, transform_index: int) -> bool:
    """Judge a transform by its name and its training values. A cross is as its members are."""
    transform = encoder.transforms[transform_index]
    if transform.is_cross:
        return any(is_id_like(encoder, index) for index in transform.members)
    if not transform.is_counted:
        return False
    words = _WORD_PATTERN.findall(transform.column)
    if words and _ID_WORD_PATTERN.fullmatch(words[-1].lower()):
        return True
    fallback_feature, stop = encoder.feature_starts[transform_index : transform_index + 2]
    counts = encoder.get_vocabulary().counts[fallback_feature:stop]
    features = np.arange(fallback_feature + 1, stop)
    return bool(
        len(features) > min(MAX_CATEGORIES, counts.sum() / MIN_ROWS_PER_CATEGORY)
        or counts[0] > MAX_RARE_FRACTION * counts.sum()
        or any(map(_ID_VALUE_PATTERN.search, encoder.get_feature_names(features)))
    )
