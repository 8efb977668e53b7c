"""The similarity of two items: the correlation, over contexts, of their interaction terms.

With the symbols of `model.ranking`, the interaction term of a context c and an item a is
dot(q(c), e(a)). If C is the covariance of q, the correlation of the terms of a and b is

    e(a) C e(b) / sqrt(e(a) C e(a) * e(b) C e(b))

The cosine of e would depend on how training happened to divide each product between q and e, and
would count what all contexts agree on, which is popularity. The correlation depends on neither.

C comes from the model's feature frequencies. Context columns are taken as independent, so C has
one diagonal block for each context field.
"""

from collections.abc import Sequence

import numpy as np

from fieldwise.arrays import Float32Array, Int64Array
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.vectors.projection import COORDINATE_DEVIATION
from fieldwise.errors import FieldwiseError
from fieldwise.model.explanation.mean_row import build_mean_row
from fieldwise.model.items.embeddings import ItemEmbeddings
from fieldwise.model.partial_encoder import PartialEncoder
from fieldwise.model.pooling import compute_chunk_size, filter_entries
from fieldwise.model.scorer import Scorer

MAX_COVARIANCE_FEATURES = 20_000  # The most frequent of a column. More barely change the estimate.


class ItemSimilarity:
    """The similarities within one catalogue. Threads may share an instance."""

    def __init__(
        self, scorer: Scorer, context_encoder: PartialEncoder, embeddings: ItemEmbeddings
    ) -> None:
        if not scorer.parameters.n_factors:
            raise FieldwiseError(
                "The model has no factors, so it orders the items alike for every context. "
                "For similar items, train an ffm or fm model."
            )
        self._embeddings = embeddings
        # The shape of one item's e.
        self._shape = (
            len(embeddings.item_fields),
            len(embeddings.context_fields),
            scorer.parameters.n_factors,
        )
        mean_row = context_encoder.remove_other_side(build_mean_row(scorer.encoder))
        if not scorer.encoder.is_tabular:  # The encoder does not know the fields of each side.
            is_item_entry = np.isin(mean_row.arrays.fields, embeddings.encoder_fields)
            mean_row = filter_entries(mean_row, ~is_item_entry)
        self._covariances = self._estimate_covariances(scorer, mean_row, context_encoder.columns)

        variances = np.empty(len(embeddings), np.float32)
        chunk_size = compute_chunk_size(int(np.prod(self._shape)))
        for start in range(0, len(embeddings), chunk_size):
            items = np.arange(start, min(start + chunk_size, len(embeddings)))
            vectors = self._gather_vectors(items)
            variances[items] = np.einsum("fdi,fdi->i", vectors, self._covariances @ vectors)
        # 0 for an item whose term is constant, such as an unseen id with no other columns.
        self.inverse_deviations = np.where(variances > 0, variances, np.inf) ** -0.5

    def _estimate_covariances(
        self, scorer: Scorer, mean_row: Rows, context_columns: Sequence[str]
    ) -> Float32Array:
        """Return the blocks of C: a matrix over (item field, factor) for each context field."""
        n_item_fields, n_context_fields, n_factors = self._shape
        width = n_item_fields * n_factors
        covariances = np.zeros((n_context_fields, width, width), np.float32)
        _, fields, features, means = scorer.transform_rows(mean_row).arrays
        encoder, factors = scorer.encoder, scorer.parameters.factors
        vector_indices = [
            index
            for index, transform in enumerate(encoder.transforms)
            if transform.is_vector and transform.column in context_columns
        ]
        if not (len(features) or vector_indices):  # An imported model has no frequencies.
            return covariances + np.eye(width, dtype=np.float32)
        for index in vector_indices:  # Their coordinates are uncorrelated.
            start, stop = encoder.feature_starts[index : index + 2]
            vectors = factors[start + 1 : stop, self._embeddings.item_fields].reshape(-1, width)
            field = encoder.transform_fields[index] if scorer.family.keeps_fields else 0
            block = np.searchsorted(self._embeddings.context_fields, field)
            covariances[block] += COORDINATE_DEVIATION**2 * vectors.T @ vectors
        transforms = encoder.feature_transforms[features]
        for transform in np.setdiff1d(transforms, np.array(vector_indices, np.int16)):
            entries = np.flatnonzero(transforms == transform)
            entries = entries[np.argsort(-np.abs(means[entries]))[:MAX_COVARIANCE_FEATURES]]
            weights = np.abs(means[entries])
            vectors = factors[features[entries, None], self._embeddings.item_fields]
            vectors = vectors.reshape(len(entries), width)
            vectors -= np.average(vectors, axis=0, weights=weights)
            block = np.searchsorted(self._embeddings.context_fields, fields[entries[0]])
            covariances[block] += (vectors.T * weights) @ vectors
        return covariances

    def _gather_vectors(self, items: Int64Array) -> Float32Array:
        """Return e with shape (context fields, item fields * factors, items)."""
        blocks = self._embeddings.take(items).to_blocks().reshape(*self._shape, len(items))
        return blocks.swapaxes(0, 1).reshape(*self._covariances.shape[:2], len(items))

    def compute_similarities(
        self, query_items: Int64Array, items: Int64Array | None
    ) -> Float32Array:
        """Return the similarities to `items`, or to all items, as (query items, items).

        A query item whose term is constant is similar to nothing, so its row is -inf.
        """
        n_item_fields, n_context_fields, n_factors = self._shape
        query_scales = self.inverse_deviations[query_items]
        vectors = self._covariances @ self._gather_vectors(query_items) * query_scales
        blocks = (
            vectors.reshape(n_context_fields, n_item_fields, n_factors, len(query_items))
            .transpose(1, 3, 0, 2)
            .reshape(n_item_fields, len(query_items), self._embeddings.block_width)
        )
        queries = self._embeddings.build_queries(blocks, item_score_weight=0)
        similarities = self._embeddings.multiply_queries(queries, items)
        similarities *= self.inverse_deviations if items is None else self.inverse_deviations[items]
        np.clip(similarities, -1, 1, out=similarities)  # Rounding may exceed the range.
        similarities[query_scales == 0] = -np.inf
        return similarities
