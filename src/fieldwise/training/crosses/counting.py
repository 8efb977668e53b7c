"""Count the rows and sum the labels of each key of a cross, by fold, in bounded memory."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fieldwise.arrays import Float32Array, FloatArray, Int32Array, Int64Array, UInt8Array
from fieldwise.data.base.key_counter import KeyCounter, look_up_keys
from fieldwise.data.encoding.cross_lookup import CrossHasher
from fieldwise.training.base.problem import Problem
from fieldwise.training.crosses.folds import N_FOLDS, Folds

MERGE_CHUNK_CELLS = 1 << 18  # Bounds the keys that a merge admits beyond its limit.

# Yields the result of a picklable function for the `Problem` of each shard of the training rows.
ProblemMapper = Callable[[Callable[[Problem], Any]], Iterable[Any]]


class FoldCells(NamedTuple):
    """The nonzero cells of `FoldCounts` as parallel arrays, which are smaller for rare keys."""

    keys: Int64Array
    folds: UInt8Array
    counts: Float32Array
    sums: Float32Array


class FoldCounts(NamedTuple):
    keys: Int64Array  # Distinct.
    counts: Float32Array  # (n_keys, N_FOLDS): sums of sample weights.
    sums: Float32Array  # (n_keys, N_FOLDS): weighted sums of raw labels.

    def select_keys(self, indices: Int64Array) -> "FoldCounts":
        return FoldCounts(self.keys[indices], self.counts[indices], self.sums[indices])

    def to_cells(self) -> FoldCells:
        indices, folds = cells = np.nonzero(self.counts)
        return FoldCells(
            self.keys[indices], folds.astype(np.uint8), self.counts[cells], self.sums[cells]
        )


class FoldCounter:
    """Admits new keys until it has `max_keys`, and from then on counts only those."""

    def __init__(
        self, max_keys: int, n_folds: int = N_FOLDS, dtype: DTypeLike = np.float32
    ) -> None:
        self._max_keys = max_keys
        self._n_folds = n_folds
        self._counter = KeyCounter()
        self._key_chunks = [np.empty(0, np.int64)]
        self._counts = np.zeros(0, dtype)  # Flattened from (capacity, n_folds).
        self._sums = np.zeros(0, dtype)

    def add(
        self, keys: Int64Array, folds: np.ndarray | int, counts: FloatArray, sums: FloatArray
    ) -> None:
        """The arrays are parallel."""
        codes = self._assign_codes(keys)
        cells = codes.astype(np.int64) * self._n_folds + folds
        if codes.min(initial=0) < 0:
            is_known = codes >= 0
            cells, counts, sums = cells[is_known], counts[is_known], sums[is_known]
        np.add.at(self._counts, cells, counts)
        np.add.at(self._sums, cells, sums)

    def _assign_codes(self, keys: Int64Array) -> Int32Array:
        """Return each key's code, or -1. One call may exceed `max_keys` by its new keys."""
        if self._counter.size >= self._max_keys:
            return look_up_keys(self._counter.hash_table, keys)
        codes, new_key_indices = self._counter.add(keys)
        self._key_chunks.append(keys[new_key_indices])
        if self._counter.size * self._n_folds > len(self._counts):
            capacity = max(self._counter.size, min(2 * self._counter.size, self._max_keys))
            padding = 0, capacity * self._n_folds - len(self._counts)
            self._counts = np.pad(self._counts, padding)
            self._sums = np.pad(self._sums, padding)
        return codes

    def get_counts(self) -> FoldCounts:
        keys = np.concatenate(self._key_chunks)
        counts, sums = (
            array.reshape(-1, self._n_folds)[: len(keys)] for array in (self._counts, self._sums)
        )
        return FoldCounts(keys, counts, sums)


def merge_fold_cells(shard_cells: Iterable[FoldCells], max_keys: int) -> FoldCounts:
    """Add the counts of several shards, in order, with one shard's in memory at a time."""
    counter = FoldCounter(max_keys)
    for keys, folds, counts, sums in shard_cells:
        for start in range(0, len(keys), MERGE_CHUNK_CELLS):
            chunk = slice(start, start + MERGE_CHUNK_CELLS)
            counter.add(keys[chunk], folds[chunk], counts[chunk], sums[chunk])
    return counter.get_counts()


class ProblemCounter:
    """Counts crosses in the rows of a problem, which has no crosses, with one pass for each."""

    def __init__(self, problem: Problem, folds: Folds) -> None:
        self._problem = problem
        self._folds = folds
        self._window_folds: list[np.ndarray] = []  # One byte for each row.

    def count_cross(self, members: Sequence[int], max_keys: int) -> FoldCounts:
        hasher = CrossHasher.create(self._problem.encoder, [members])
        counter = FoldCounter(max_keys)
        for index, window in enumerate(self._problem.examples.iter_windows()):
            if index == len(self._window_folds):
                self._window_folds.append(self._folds.assign_training_rows(window))
            weights = window.sample_weights_or_ones
            keys = hasher.compute_keys(window.rows).reshape(-1)
            counter.add(keys, self._window_folds[index], weights, weights * window.labels)
        return counter.get_counts()


def _count_shard(
    folds: Folds, members: Sequence[int], max_keys: int, problem: Problem
) -> FoldCells:
    return ProblemCounter(problem, folds).count_cross(members, max_keys).to_cells()


def count_cross_in_shards(
    map_problems: ProblemMapper, folds: Folds, members: Sequence[int], max_keys: int
) -> FoldCounts:
    return merge_fold_cells(map_problems(partial(_count_shard, folds, members, max_keys)), max_keys)
