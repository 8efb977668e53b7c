"""The baseline that recommends the most popular items to every context."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.model.exclusions import Exclusions, IdIndex
from fieldwise.model.partial_encoder import split_encoder
from fieldwise.model.pooling import compute_chunk_size, compute_entry_rows
from fieldwise.model.ranking import Catalogue, RankedItems
from fieldwise.model.top_k import select_top_k


@dataclass(frozen=True, slots=True, eq=False)
class Popularity:
    source: str  # What was counted, for display.
    counts: Float64Array  # For each row of the catalogue. Of a repeated id, the first row counts.


def read_training_counts(catalogue: Catalogue) -> Float64Array | None:
    """Return how often each item's id occurred in training, or None if no id has a count.

    An id that was too rare to get a feature has a count of 0.
    """
    encoder = catalogue.scorer.encoder
    if not (encoder.has_vocabulary and encoder.is_tabular):
        return None
    find_column = catalogue.items.first_batch.find_column
    feature_counts = np.zeros(encoder.n_features)
    for index, transform in enumerate(encoder.base.transforms):
        if find_column(transform.column) == find_column(catalogue.ids.column):
            features = slice(encoder.feature_starts[index] + 1, encoder.feature_starts[index + 1])
            feature_counts[features] = encoder.get_vocabulary().counts[features]
    _, item_encoder = split_encoder(encoder, catalogue.items)
    rows = item_encoder.encode(catalogue.items)
    entry_counts = feature_counts[rows.arrays.features]
    counts = np.bincount(compute_entry_rows(rows), entry_counts, len(rows)).astype(np.float64)
    return counts if counts.any() else None


def count_items(keys: Int64Array, item_ids: IdIndex) -> Float64Array:
    """Return how many of `keys` are the id of each row of the catalogue."""
    item_rows = item_ids.find_first_rows(keys)
    return np.bincount(item_rows[item_rows >= 0], minlength=len(item_ids.keys)).astype(np.float64)


def rank_by_popularity(
    popularity: Popularity, item_ids: IdIndex, n_contexts: int, k: int, exclusions: Exclusions
) -> Iterator[RankedItems]:
    """Yield the top items for each chunk of contexts, as `Catalogue.rank` does."""
    # Keys break ties, because the order of the catalogue's rows may depend on the held-out rows.
    keys, first_rows = np.unique(item_ids.keys, return_index=True)
    order = first_rows[np.lexsort((keys, -popularity.counts[first_rows]))]
    item_scores = np.full(len(item_ids.keys), -np.inf, np.float32)
    item_scores[order] = -np.arange(len(order))
    chunk_size = compute_chunk_size(len(item_scores))
    for start in range(0, n_contexts, chunk_size):
        stop = min(start + chunk_size, n_contexts)
        scores = np.tile(item_scores, (stop - start, 1))
        scores[exclusions.get_score_index(start, stop)] = -np.inf
        contexts, ranks, items = select_top_k(scores, min(k, len(item_scores)))
        yield RankedItems(contexts + start, ranks, items, popularity.counts[items])
