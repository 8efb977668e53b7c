"""Fit the vectors by a sampled softmax, with AdaGrad.

A step takes a batch of one period's contexts, each with all its positives. Its *candidates* are
those positives and some draws from the period's popularity. A candidate's term in the partition
function is weighted by its share over its probability of being a candidate, which makes the sum an
estimate of that over all items. The scores and the gradients are three matrix products.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, Int64Array
from fieldwise.data.encoding.rows import Rows
from fieldwise.errors import DivergedError
from fieldwise.kernels.embeddings import (
    collect_candidates,
    convert_to_logit_gradients,
    step_vectors,
    sum_vectors,
)
from fieldwise.training.base.solver import ProgressCallback
from fieldwise.training.positives.periods import Period

MAX_BATCH_CONTEXTS = 256  # Bounds the scores that a step computes for each positive.
MAX_CANDIDATES = 4096  # Expected in a batch. More take time and memory, and gain nothing.
BATCH_COUNT_GROWTH = 1.25  # Until a batch has no more candidates than that.
CONTEXT_OVERHEAD_SCORES = 250  # Summing and stepping a context's vectors costs about this many.
MIN_BATCHES = 16  # In an epoch, as a small log needs many steps too.
N_DRAWS = 128  # Supplies negatives to a batch that has few positives.
MAX_LOGIT = 30  # Keeps the exponentials, and their products with shares, normal float32 numbers.
INITIAL_ACCUMULATOR = 0.1  # Damps the first step of a feature whose gradient is small.
ACCUMULATOR_DECAY = 0.3  # After each epoch, so that early gradients do not slow later steps.
DEFAULT_LEARNING_RATE = 0.8  # The length of a vector's longest step.
BIAS_INPUT = 0.5  # The last element of q. It scales the steps of the biases.


@dataclass(frozen=True, eq=False)
class Embeddings:
    """Each feature's vector, whose last element is b / `BIAS_INPUT`, and its accumulator."""

    table: Float32Array  # (features, factors + 1)
    accumulators: Float32Array

    @classmethod
    def create_zeros(cls, n_features: int, n_factors: int) -> Self:
        table = np.zeros((n_features, n_factors + 1), np.float32)
        return cls(table, np.full(n_features, INITIAL_ACCUMULATOR, np.float32))

    def randomize_vectors(
        self, features: Int64Array, norm: float, rng: np.random.Generator
    ) -> None:
        n_factors = self.table.shape[1] - 1
        vectors = rng.standard_normal((len(features), n_factors), np.float32)
        self.table[features, :-1] = vectors * (norm / max(n_factors, 1) ** 0.5)

    def embed_items(self, items: Rows, indices: Int64Array) -> Float32Array:
        return sum_vectors(items.arrays, indices, self.table)  # type: ignore[no-any-return]

    def embed_contexts(self, contexts: Rows, indices: Int64Array) -> Float32Array:
        queries: Float32Array = sum_vectors(contexts.arrays, indices, self.table)
        queries[:, -1] = BIAS_INPUT
        return queries


def _compute_inclusions(shares: Float64Array, n_positives: float) -> Float64Array:
    """Return the probability that each item is a candidate of a batch."""
    return -np.expm1(-(n_positives + N_DRAWS) * shares)


def _count_candidates(period: Period, n_batches: float) -> float:
    """Return the expected number of a batch's candidates."""
    return float(_compute_inclusions(period.shares, len(period.positives.items) / n_batches).sum())


def _count_batches(period: Period, n_periods: int) -> int:
    n_contexts = len(period.context_rows)
    n_batches = max(n_contexts / MAX_BATCH_CONTEXTS, MIN_BATCHES / n_periods)
    while _count_candidates(period, n_batches) > MAX_CANDIDATES:
        n_batches *= BATCH_COUNT_GROWTH
    return min(math.ceil(n_batches), n_contexts)


def estimate_epoch_scores(periods: Sequence[Period]) -> float:
    """Return the work of an epoch, in scores."""
    n_scores = 0.0
    for period in periods:
        n_candidates = _count_candidates(period, _count_batches(period, len(periods)))
        n_scores += len(period.context_rows) * (n_candidates + CONTEXT_OVERHEAD_SCORES)
    return n_scores


class SoftmaxSolver:
    """Modifies `embeddings`. Run it with one BLAS thread, as more would change the rounding."""

    def __init__(
        self,
        contexts: Rows,
        items: Rows,
        periods: Sequence[Period],
        embeddings: Embeddings,
        penalties: Float32Array,
        rng: np.random.Generator,
    ) -> None:
        for rows in contexts, items:
            rows.check_bounds(rows.n_fields, len(embeddings.table))
        self._contexts = contexts
        self._items = items
        self._periods = periods
        self.embeddings = embeddings
        self._penalties = penalties
        self._rng = rng
        self.n_completed_epochs = 0
        n_items = max(len(period.shares) for period in periods)
        self._candidates = np.empty(n_items, np.int64)
        self._item_slots = np.full(n_items, -1, np.int32)
        self._feature_slots = np.full(len(embeddings.table), -1, np.int32)

    def run_epochs(
        self,
        n_epochs: int,
        learning_rate: float,
        on_progress: ProgressCallback = lambda _: None,
        accumulator_decay: float = ACCUMULATOR_DECAY,
        should_stop: Callable[[], bool] = lambda: False,  # Called after each epoch.
    ) -> None:
        """The learning rate is constant for half of the steps, and then falls linearly to zero."""
        accumulators = self.embeddings.accumulators
        batch_counts = [_count_batches(period, len(self._periods)) for period in self._periods]
        for epoch in range(n_epochs):
            batches = [
                (period, contexts)
                for period, n_batches in zip(self._periods, batch_counts, strict=True)
                for contexts in np.array_split(
                    self._rng.permutation(len(period.context_rows)), n_batches
                )
            ]
            for step, index in enumerate(self._rng.permutation(len(batches)).tolist()):
                progress = (epoch + step / len(batches)) / n_epochs
                on_progress(progress)
                rate = learning_rate * min(1, 2 * (1 - progress))
                period, contexts = batches[index]
                self._take_step(period, contexts, rate)
            self.n_completed_epochs += 1
            accumulators *= accumulator_decay
            accumulators += (1 - accumulator_decay) * INITIAL_ACCUMULATOR
            if not np.isfinite(accumulators).all() or should_stop():
                break
        if not np.isfinite(accumulators).all():
            raise DivergedError("Training diverged. Lower the learning rate or the penalty l2.")

    @np.errstate(over="ignore", invalid="ignore")  # `run_epochs` detects divergence.
    def _take_step(self, period: Period, contexts: Int64Array, learning_rate: float) -> None:
        embeddings = self.embeddings
        positives = period.positives
        draws = np.searchsorted(period.cumulative_shares[:-1], self._rng.random(N_DRAWS))
        n_candidates = collect_candidates(
            positives, contexts, draws, self._item_slots, self._candidates
        )
        candidates = self._candidates[:n_candidates]
        context_weights = period.context_weights[contexts]
        n_positives = (positives.offsets[contexts + 1] - positives.offsets[contexts]).sum()
        shares = period.shares[candidates]
        inclusions = _compute_inclusions(shares, n_positives)
        candidate_weights = (shares / inclusions).astype(np.float32)

        context_rows, item_rows = period.context_rows[contexts], period.item_rows[candidates]
        queries = embeddings.embed_contexts(self._contexts, context_rows)
        vectors = embeddings.embed_items(self._items, item_rows)
        gradients = queries @ vectors.T
        np.exp(np.clip(gradients, -MAX_LOGIT, MAX_LOGIT, out=gradients), out=gradients)
        convert_to_logit_gradients(
            gradients,
            candidate_weights,
            inclusions.astype(np.float32),
            positives,
            contexts,
            self._item_slots,
        )
        self._item_slots[candidates] = -1

        query_gradients = gradients @ vectors
        query_gradients[:, -1] = 0
        item_weights = candidate_weights * context_weights.sum()
        for rows, indices, row_gradients, row_weights in (
            (self._contexts, context_rows, query_gradients, context_weights),
            (self._items, item_rows, gradients.T @ queries, item_weights),
        ):
            step_vectors(
                rows.arrays,
                indices,
                row_gradients,
                row_weights,
                self._penalties,
                learning_rate,
                embeddings.table,
                embeddings.accumulators,
                self._feature_slots,
            )
