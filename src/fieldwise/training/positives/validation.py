"""Measure NDCG on held-out positives, with every item of the training rows as a candidate."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fieldwise.arrays import Float32Array, Int32Array, Int64Array, compute_offsets, take_ragged
from fieldwise.data.encoding.rows import Rows
from fieldwise.losses import RANKING
from fieldwise.model.pooling import compute_chunk_size
from fieldwise.model.top_k import select_top_k
from fieldwise.training.group_metrics import compute_top_k_metrics
from fieldwise.training.metrics import Record
from fieldwise.training.positives.inputs.log import Log
from fieldwise.training.positives.popularity import Popularity
from fieldwise.training.positives.solver import Embeddings

TOP_K = 10
MAX_SCORES = 1 << 27  # Contexts times items: a fraction of a second.
MIN_CONTEXTS = 1000  # On fewer, noise would decide between trials.


@dataclass(frozen=True, eq=False)
class Validator:
    candidates: Rows
    candidate_ids: Int32Array  # In increasing order.
    log_shares: Float32Array  # Of each candidate.
    validation: Log  # Only the positives of the sampled contexts.
    # The candidates that each context id excludes, as a ragged array.
    excluded_offsets: Int64Array
    excluded_candidates: Int64Array

    @classmethod
    def from_log(
        cls,
        candidates: Rows,
        candidate_ids: Int32Array,
        validation: Log,
        popularity: Popularity,
        excluded: Log | None = None,
    ) -> Self:
        """The items of `excluded`, which are all candidates, are left out for their context ids."""
        contexts = np.random.default_rng(0).permutation(np.unique(validation.context_rows))
        n_contexts = max(MAX_SCORES // len(candidate_ids), MIN_CONTEXTS)
        validation = validation.take(np.isin(validation.context_rows, contexts[:n_contexts]))

        excluded = excluded or validation.take(slice(0))
        # Id 0 stands for all unknown contexts.
        known_ids = validation.positive_context_ids[validation.positive_context_ids > 0]
        excluded = excluded.take(np.isin(excluded.positive_context_ids, known_ids))
        counts = np.bincount(
            excluded.positive_context_ids, minlength=validation.positive_context_ids.max() + 1
        )
        order = np.argsort(excluded.positive_context_ids)
        return cls(
            candidates,
            candidate_ids,
            np.log(popularity.compute_shares()[candidate_ids]).astype(np.float32),
            validation,
            compute_offsets(counts),
            np.searchsorted(candidate_ids, excluded.positive_item_ids[order]),
        )

    def compute_metrics(self, embeddings: Embeddings) -> Record:
        log = self.validation
        vectors = embeddings.embed_items(self.candidates, np.arange(len(self.candidates)))
        context_rows, contexts = np.unique(log.context_rows.astype(np.int64), return_inverse=True)
        chunk_size = compute_chunk_size(len(vectors))
        chunks = []
        for start in range(0, len(context_rows), chunk_size):
            rows = context_rows[start : start + chunk_size]
            scores = embeddings.embed_contexts(log.contexts, rows) @ vectors.T
            scores += self.log_shares
            offsets, indices = take_ragged(self.excluded_offsets, log.context_ids[rows])
            score_rows = np.repeat(np.arange(len(rows)), np.diff(offsets))
            scores[score_rows, self.excluded_candidates[indices]] = -np.inf
            top_rows, ranks, candidates = select_top_k(scores, TOP_K)
            chunks.append((top_rows + start, ranks, self.candidate_ids[candidates]))
        top_contexts, ranks, items = np.hstack(chunks)
        metrics = compute_top_k_metrics(
            (top_contexts, ranks, items), (contexts, log.positive_item_ids.astype(np.int64)), TOP_K
        )
        return {RANKING.primary_metric: metrics[RANKING.primary_metric]}
