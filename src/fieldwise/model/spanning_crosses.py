"""Score the crosses that have members in both the context and the item.

The context encoder gives such a *spanning* cross its fallback feature, so the matrix product of
`model.ranking` is exact for each pair whose key is unknown. This module corrects the other pairs.

A cross's key is a sum of hashes: the *partial key* of the context plus that of the item. Items with
equal partial keys share one lookup for each context.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Self, cast

import numpy as np

from fieldwise.arrays import Float32Array, Int64Array, compute_offsets
from fieldwise.data.base.key_counter import look_up_keys
from fieldwise.data.encoding.crossed_encoder import CrossedEncoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.kernels.base.layout import pad_factor_count
from fieldwise.kernels.scoring.cross_corrections import add_cross_corrections
from fieldwise.model.pooling import compute_chunk_size, filter_entries
from fieldwise.model.scorer import Scorer

FLOATS_PER_LOOKUP = 3  # The size of an int64 key and its int32 code.


class SpanningCrosses:
    """The spanning crosses of one catalogue. Threads may share an instance."""

    def __init__(self, scorer: Scorer, transform_indices: Sequence[int], item_rows: Rows) -> None:
        """`transform_indices` is not empty. `item_rows` are from the item encoder."""
        encoder = cast(CrossedEncoder, scorer.encoder)
        self._scorer = scorer
        self.names = [encoder.transforms[index].name for index in transform_indices]
        self._lookup = encoder.cross_lookup
        cross_indices = np.subtract(transform_indices, len(encoder.base.transforms))
        hasher = self._lookup.hasher
        self._hasher = replace(hasher, members=hasher.members[cross_indices])
        self._fallback_features = self._lookup.fallback_features[cross_indices]
        self._fields = encoder.transform_fields[list(transform_indices)].astype(np.int64)
        if not scorer.family.keeps_fields:
            self._fields[:] = 0

        self._index_items(item_rows)

    def take(self, items: Int64Array) -> Self:
        """Return the crosses of a subset of the items."""
        selected = copy(self)
        selected._index_items(self._item_rows.take(items))
        return selected

    def _index_items(self, item_rows: Rows) -> None:
        self._item_rows = self._scorer.transform_rows(item_rows)
        distinct_keys, key_indices = zip(
            *(
                np.unique(keys, return_inverse=True)
                for keys in self._compute_partial_keys(item_rows).T
            ),
            strict=True,
        )
        self._item_keys = np.concatenate(distinct_keys)  # Grouped by cross.
        self._key_counts = np.array(list(map(len, distinct_keys)))
        self._key_offsets = compute_offsets(self._key_counts)
        self._item_key_indices = (np.column_stack(key_indices) + self._key_offsets[:-1]).astype(
            np.int32, order="C"
        )

    def _compute_partial_keys(self, rows: Rows) -> Int64Array:
        """Return (rows, crosses). A member that has no entry in `rows` adds 0 to the key."""
        # The hasher has no hashes for the features of crosses.
        is_base_feature = rows.arrays.features < len(self._hasher.feature_hashes)
        return self._hasher.compute_keys(filter_entries(rows, is_base_feature))

    def add_corrections(self, context_rows: Rows, scores: Float32Array) -> None:
        """Update `scores`, of shape (contexts, items), for the rows of the context encoder."""
        parameters = self._scorer.parameters
        context_keys = self._compute_partial_keys(context_rows)
        context_rows = self._scorer.transform_rows(context_rows)
        chunk_size = compute_chunk_size(FLOATS_PER_LOOKUP * len(self._item_keys))
        for start in range(0, len(context_rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            keys = np.repeat(context_keys[chunk], self._key_counts, axis=1)
            keys += self._item_keys
            codes = look_up_keys(self._lookup.hash_table, keys.ravel()).reshape(keys.shape)
            add_cross_corrections(
                tuple(context_rows.take(chunk).arrays),
                tuple(self._item_rows.arrays),
                parameters.linear,
                parameters.table,
                pad_factor_count(parameters.n_factors),
                self._fields,
                self._fallback_features,
                self._key_offsets,
                self._item_key_indices,
                codes,
                self._lookup.key_features,
                scores[chunk],
            )
