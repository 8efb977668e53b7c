"""Find the transforms that order encoded rows in time."""

import numpy as np

from fieldwise.arrays import Int64Array
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Rows


def list_time_transforms(
    encoder: Encoder, time_column: str | None, *, with_categories: bool = False
) -> list[int]:
    """Return the first binned transform of each date column, the likeliest event time first.

    `with_categories` also accepts a `time_column` whose numbers are encoded as categories.
    """
    indices_by_column: dict[str, int] = {}
    for index, transform in enumerate(encoder.transforms):
        is_numeric = transform.kind == "number" or (
            with_categories and transform.kind == "category" and transform.numeric_keys
        )
        if transform.kind == "time" or (is_numeric and transform.column == time_column):
            indices_by_column.setdefault(transform.column, index)
    columns_with_hours = {
        transform.column for transform in encoder.transforms if transform.kind == "hour"
    }
    columns = sorted(
        indices_by_column, key=lambda name: (name != time_column, name not in columns_with_hours)
    )
    return [indices_by_column[name] for name in columns]


def sort_time_bins(encoder: Encoder, transform_index: int) -> Int64Array:
    """Return the indices of a time transform's features, counted from its first, in time order."""
    start, stop = encoder.feature_starts[transform_index : transform_index + 2]
    if encoder.transforms[transform_index].is_binned:
        return np.arange(stop - start)
    return np.argsort(encoder.get_vocabulary().keys[start:stop], kind="stable")


def extract_bins(rows: Rows, first_feature: int, n_bins: int) -> Int64Array:
    """Return the entries of the transform that has `n_bins` features, from `first_feature`.

    A table's transform that is not a list has one entry in every row.
    """
    features = rows.arrays.features
    if rows.is_dense and len(rows):  # The transform is one column, which the first row identifies.
        first_bins = features[: rows.n_fields] - first_feature
        features = rows.matrix[:, np.argmax((first_bins >= 0) & (first_bins < n_bins))]
    bins = features - np.int64(first_feature)
    return bins[(bins >= 0) & (bins < n_bins)]
