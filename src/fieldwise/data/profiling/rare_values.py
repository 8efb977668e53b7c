"""Collect the values that are too rare for a feature, before the profile releases their counts."""

from collections.abc import Mapping, Sequence

import numpy as np

from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.encoding.vocabulary import ValueCounts

MAX_RARE_VALUES = 50_000  # Of all transforms. Each may take a table row.
MIN_RARE_FRACTION = 1e-3  # Of a transform's rows. Fewer do not justify encoding the data again.

RareValues = Mapping[ColumnTransform, ValueCounts]


def collect_rare_values(
    transforms: Sequence[ColumnTransform],
    value_counts: Sequence[ValueCounts | None],
    min_count: float,
) -> RareValues:
    """Return the values below `min_count`, for the transforms that have few enough of them."""
    rare_values = {}
    for transform, values in zip(transforms, value_counts, strict=True):
        if values is None:
            continue
        indices = np.flatnonzero(values.counts < min_count)
        counts = values.counts[indices]
        if (
            len(indices) > MAX_RARE_VALUES
            or counts.sum() <= MIN_RARE_FRACTION * values.counts.sum()
        ):
            continue
        texts = None if values.texts is None else values.texts.take(indices).compact()
        rare_values[transform] = ValueCounts(values.keys[indices], counts, texts)
    return rare_values
