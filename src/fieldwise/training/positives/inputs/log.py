"""An encoded log of positives, which stores each distinct context and item once."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fieldwise.arrays import BoolArray, Float32Array, Float64Array, Int32Array, Int64Array, RowIndex
from fieldwise.data.base.batch import Source
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.encoding.cross_lookup import mix_keys
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.target import Target
from fieldwise.model.pooling import compute_entry_rows, filter_entries
from fieldwise.training.preparation.examples import ExampleReader

FIELD_NAMES = "context", "item"
CONTEXT_FIELD, ITEM_FIELD = range(len(FIELD_NAMES))


def get_feature_range(encoder: Encoder, column: str | None) -> slice:
    """Return the features of an id column. The first is its fallback feature."""
    index = [transform.column for transform in encoder.transforms].index(str(column))
    return slice(*encoder.feature_starts[index : index + 2].tolist())


def extract_ids(rows: Rows, feature_range: slice) -> Int32Array:
    """Return each row's *id*: its one feature in `feature_range`, counted from the fallback."""
    features = rows.arrays.features
    is_id = (features >= feature_range.start) & (features < feature_range.stop)
    return features[is_id] - np.int32(feature_range.start)


def find_last_indices(ids: Int32Array | Int64Array) -> Int64Array:
    """Return the index of the last occurrence of each distinct id, in the order of the ids."""
    _, reversed_indices = np.unique(ids[::-1], return_index=True)
    return len(ids) - 1 - reversed_indices


@dataclass(frozen=True, eq=False)
class Log:
    contexts: Rows
    items: Rows  # An item whose columns change has several rows.
    context_ids: Int32Array  # For each row of `contexts`.
    item_ids: Int32Array  # For each row of `items`.
    # For each positive:
    context_rows: Int32Array
    item_rows: Int32Array
    weights: Float32Array

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def positive_item_ids(self) -> Int32Array:
        """The item id of each positive."""
        return self.item_ids[self.item_rows]

    @cached_property
    def positive_context_ids(self) -> Int32Array:
        """The context id of each positive."""
        return self.context_ids[self.context_rows]

    def take(self, positives: RowIndex | BoolArray) -> Self:
        return replace(
            self,
            context_rows=self.context_rows[positives],
            item_rows=self.item_rows[positives],
            weights=self.weights[positives],
        )

    def select_latest_items(self) -> Rows:
        """Return the entries of each item's last positive, in the order of the ids."""
        return self.items.take(self.item_rows[find_last_indices(self.positive_item_ids)])

    def count_features(self, n_features: int) -> Float64Array:
        """Return the sum of weight * |value| over the positives, for each feature."""
        counts = np.zeros(n_features)
        for rows, indices in (self.contexts, self.context_rows), (self.items, self.item_rows):
            row_weights = np.bincount(indices, self.weights, len(rows))
            entry_weights = row_weights[compute_entry_rows(rows)] * np.abs(rows.arrays.values)
            counts += np.bincount(rows.arrays.features, entry_weights, n_features)
        return counts


class _DistinctRows:
    """Collects the distinct rows of one field."""

    def __init__(self, field: int) -> None:
        self._field = field
        self._counter = KeyCounter()
        no_entries = np.empty(0)
        self._chunks = [Rows.from_sparse(len(FIELD_NAMES), [0], *[no_entries] * 3)]  # type: ignore[arg-type]
        self._indices = [np.empty(0, np.int32)]

    def add_rows(self, rows: Rows) -> None:
        rows = filter_entries(rows, rows.arrays.fields == self._field)
        indices, first_rows = self._counter.add(_hash_rows(rows))
        self._chunks.append(rows.take(first_rows))
        self._indices.append(indices)

    def concat_rows(self) -> tuple[Rows, Int32Array]:
        """Return the distinct rows, and the index there of each row that was added."""
        return Rows.concat(self._chunks), np.concatenate(self._indices)


def _hash_rows(rows: Rows) -> Int64Array:
    """Return the sum of the hashes of each row's entries. No row is empty."""
    offsets, _, features, values = rows.arrays
    hashes = mix_keys(features.astype(np.int64) << 32 | values.view(np.uint32))
    return np.add.reduceat(hashes, offsets[:-1])


def encode_log(
    source: Source, encoder: Encoder, target: Target, time_column: str | None, threads: int
) -> tuple[Log, Float64Array | None]:
    """Return the positives whose item has a feature, and their times if there is a time column."""
    reader = ExampleReader(encoder, target, Rows.to_sparse, threads, time_column)
    context_collector, item_collector = _DistinctRows(CONTEXT_FIELD), _DistinctRows(ITEM_FIELD)
    weights = [np.empty(0, np.float32)]
    times = []
    for examples, batch_times in reader.iter_examples(source):
        context_collector.add_rows(examples.rows)
        item_collector.add_rows(examples.rows)
        weights.append(examples.sample_weights_or_ones)
        if batch_times is not None:
            times.append(batch_times)
    contexts, context_rows = context_collector.concat_rows()
    items, item_rows = item_collector.concat_rows()
    log = Log(
        contexts,
        items,
        extract_ids(contexts, get_feature_range(encoder, target.context_id)),
        extract_ids(items, get_feature_range(encoder, target.item_columns[0])),
        context_rows,
        item_rows,
        np.concatenate(weights),
    )
    is_known = log.positive_item_ids > 0
    return log.take(is_known), np.concatenate(times)[is_known] if times else None
