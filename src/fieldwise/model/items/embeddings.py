"""The embeddings e(a) of a catalogue, and their products with queries. See `model.ranking`."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, Int64Array
from fieldwise.data.encoding.rows import Rows
from fieldwise.model.pooling import compute_chunk_size, filter_entries, pool_vectors
from fieldwise.model.scorer import Scorer

MIN_DEDUPLICATED_WIDTH = 16  # Multiplying a shorter vector is faster than gathering its product.
MAX_DISTINCT_FRACTION = 0.5  # Of the items. With more distinct values, deduplication saves little.
GATHER_COST = 32  # Gathering an item's embedding takes as long as multiplying this many.
MAX_GATHERED_FRACTION = 0.5  # Of the items. Bounds the memory of the gathered copy.


class _DeduplicatedField(NamedTuple):
    """An item field's block of e, stored once for each distinct value, such as a brand."""

    vectors: Float32Array  # (context fields * factors, distinct values)
    vector_indices: Int64Array  # (items,): each item's column of `vectors`.

    def take(self, items: Int64Array) -> "_DeduplicatedField":
        vector_indices = self.vector_indices[items]
        if len(items) >= self.vectors.shape[1]:
            return _DeduplicatedField(self.vectors, vector_indices)
        return _DeduplicatedField(self.vectors.take(vector_indices, axis=1), np.arange(len(items)))


class ItemEmbeddings:
    """e and s(a), in this order: the dense fields, s(a), and the deduplicated fields.

    The *block* of an item field has the factors for each context field. *Queries* are a matrix for
    the dense fields with s(a), and then one for each deduplicated field.
    """

    def __init__(self, scorer: Scorer, context_fields: Int64Array, rows: Rows) -> None:
        self._scorer = scorer
        parameters = scorer.parameters
        self.encoder_fields = np.unique(rows.arrays.fields)  # In which the items have entries.
        rows = scorer.transform_rows(rows)
        item_scores = parameters.score_unchecked(rows) - parameters.bias

        # An FM's parameters have only field 0, whatever the fields of the encoder.
        self.context_fields = context_fields if scorer.family.keeps_fields else np.zeros(1, np.intp)
        self.block_width = len(self.context_fields) * parameters.n_factors
        fields = np.unique(rows.arrays.fields).tolist() if parameters.n_factors else []
        dense_fields: dict[int, Float32Array] = {}
        deduplicated_fields: dict[int, _DeduplicatedField] = {}
        for field in fields:
            field_rows = filter_entries(rows, rows.arrays.fields == field)
            if deduplicated := self._deduplicate_field(field_rows, field):
                deduplicated_fields[field] = deduplicated
            else:
                dense_fields[field] = self._pool_item_field(field_rows, field)

        self._dense = np.vstack([*dense_fields.values(), item_scores.astype(np.float32)])
        self._deduplicated_fields = list(deduplicated_fields.values())
        self.item_fields = np.array([*dense_fields, *deduplicated_fields], np.intp)

    def __len__(self) -> int:
        return self._dense.shape[1]

    def _deduplicate_field(self, rows: Rows, field: int) -> _DeduplicatedField | None:
        """Return None unless each item has one entry of value 1, and deduplication saves time."""
        offsets, _, features, values = rows.arrays
        if self.block_width < MIN_DEDUPLICATED_WIDTH:
            return None
        if (np.diff(offsets) != 1).any() or (values != 1).any():
            return None
        _, first_rows, vector_indices = np.unique(features, return_index=True, return_inverse=True)
        if len(first_rows) >= MAX_DISTINCT_FRACTION * len(rows):
            return None
        vectors = self._pool_item_field(rows.take(first_rows), field)
        return _DeduplicatedField(vectors, vector_indices)

    def _pool_item_field(self, rows: Rows, field: int) -> Float32Array:
        """Return the block of e, (block width, rows), of rows whose entries are all in `field`."""
        factors = self._scorer.parameters.factors
        width = self.block_width
        vectors = np.empty((width, len(rows)), np.float32)
        chunk_size = compute_chunk_size(width * rows.max_row_length)
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            pooled = pool_vectors(rows.take(chunk), factors, np.array([field]), self.context_fields)
            vectors[:, chunk] = pooled.reshape(len(pooled), width).T
        return vectors

    def take(self, items: Int64Array) -> Self:
        """Return the embeddings of `items`, in time proportional to their number."""
        selected = copy(self)
        selected._dense = self._dense.take(items, axis=1)
        selected._deduplicated_fields = [field.take(items) for field in self._deduplicated_fields]
        return selected

    def to_matrix(self) -> Float32Array:
        """Return a column for each item, whose elements match those of concatenated queries."""
        blocks = [field.vectors[:, field.vector_indices] for field in self._deduplicated_fields]
        return np.vstack([self._dense, *blocks])

    def to_blocks(self) -> Float32Array:
        """Return e without s(a), with shape (item fields, block width, items)."""
        blocks = np.delete(self.to_matrix(), len(self._dense) - 1, axis=0)
        return blocks.reshape(len(self.item_fields), self.block_width, len(self))

    def build_queries(self, blocks: Float32Array, item_score_weight: float) -> list[Float32Array]:
        """Arrange `blocks`, of shape (item fields, contexts, block width), as queries."""
        n_dense = len(blocks) - len(self._deduplicated_fields)
        weights = np.full(blocks.shape[1], item_score_weight, np.float32)  # They multiply s(a).
        return [np.column_stack([*blocks[:n_dense], weights]), *blocks[n_dense:]]

    def compute_queries(self, rows: Rows) -> tuple[Float64Array, list[Float32Array]]:
        """Return s(c) and the queries of encoded contexts."""
        parameters = self._scorer.parameters
        rows = self._scorer.transform_rows(rows)
        pooled = pool_vectors(rows, parameters.factors, self.context_fields, self.item_fields)
        shape = len(self.item_fields), len(rows), self.block_width
        blocks = pooled.transpose(2, 0, 1, 3).reshape(shape)
        return parameters.score_unchecked(rows), self.build_queries(blocks, item_score_weight=1)

    def should_gather(self, items: Int64Array, n_contexts: int) -> bool:
        """Return whether scoring `take(items)` is faster than scoring all items."""
        return len(items) < len(self) * min(n_contexts / GATHER_COST, MAX_GATHERED_FRACTION)

    def multiply_queries(
        self, queries: Sequence[Float32Array], items: Int64Array | None = None
    ) -> Float32Array:
        """Return the products with `items`, or with all items, as (contexts, items)."""
        dense_query, *field_queries = queries
        if items is not None and self.should_gather(items, len(dense_query)):
            return self.take(items).multiply_queries(queries)
        products = dense_query @ self._dense
        for field, query in zip(self._deduplicated_fields, field_queries, strict=True):
            # The indices are in range, so the default mode's error check is unnecessary.
            products += (query @ field.vectors).take(field.vector_indices, axis=1, mode="wrap")
        return products if items is None else products.take(items, axis=1, mode="wrap")
