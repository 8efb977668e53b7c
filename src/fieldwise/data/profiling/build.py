"""Build an encoder from a profile."""

from collections.abc import Sequence

import numpy as np

from fieldwise.data.base.cells import compute_name_keys
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.entry_encoder import EntryEncoder
from fieldwise.data.encoding.table_encoder import TableEncoder
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.encoding.vocabulary import ValueCounts, build_vocabulary
from fieldwise.data.profiling.profile import Profile


def _compute_column_counts(profile: Profile, transform: ColumnTransform) -> ValueCounts | None:
    if not transform.is_counted:
        return None
    counter = profile.column_counters[profile.resolve_column_name(transform.column)]
    if transform.is_list:
        counter = counter.count_items(transform.split_cells)
    return counter.compute_value_counts(transform.numeric_keys)


def collect_value_counts(
    profile: Profile, transforms: Sequence[ColumnTransform]
) -> list[ValueCounts | None]:
    """Return each transform's value counts: None if it counts none, or if its field is absent."""
    if profile.entry_counter:
        counts_by_field = profile.entry_counter.compute_value_counts()
        field_keys = compute_name_keys([transform.column for transform in transforms])
        return [counts_by_field.get(key) for key in field_keys.tolist()]
    return [_compute_column_counts(profile, transform) for transform in transforms]


def find_min_count_for_budget(
    value_counts: Sequence[ValueCounts | None], min_count: float, n_features: int
) -> float:
    """Return the smallest count, from `min_count` up, that at most `n_features` values reach."""
    counts = np.concatenate([np.empty(0), *(values.counts for values in value_counts if values)])
    if np.count_nonzero(counts >= min_count) <= n_features:
        return min_count
    largest_excluded_count = np.partition(counts, -n_features - 1)[-n_features - 1]
    return float(np.floor(largest_excluded_count) + 1)


def build_encoder(
    profile: Profile,
    transforms: Sequence[ColumnTransform],
    value_counts: Sequence[ValueCounts | None],
    min_count: float,
) -> Encoder:
    """Return an encoder in which values rarer than `min_count` get the fallback feature."""
    vocabulary = build_vocabulary(transforms, value_counts, min_count)
    if profile.entry_counter:
        entries = profile.first_batch.entries
        width = entries.matrix_width if entries else None
        return EntryEncoder(transforms, vocabulary, profile.id_fields, matrix_width=width)
    label_column = profile.target.column
    return TableEncoder(
        transforms,
        vocabulary,
        training_columns=profile.input_columns,
        label_position=(label_column, profile.first_batch.get_column_index(label_column)),
    )
