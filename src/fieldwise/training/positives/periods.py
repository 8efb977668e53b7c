"""Cut a log into *periods*, within which the items' popularity and columns count as constant."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fieldwise.arrays import Float32Array, Float64Array, Int32Array, Int64Array
from fieldwise.kernels.embeddings import Positives
from fieldwise.training.positives.inputs.log import Log, find_last_indices
from fieldwise.training.positives.popularity import Popularity

HALF_LIVES_PER_PERIOD = 8
MIN_PERIOD_ROWS = 8192  # The counts of a shorter period are too noisy.
MAX_CONTEXT_POSITIVES = 4096  # A context with more is split, which bounds a batch's candidates.


@dataclass(frozen=True, eq=False)
class Period:
    context_rows: Int64Array  # For each context of `positives`, its row in `Log.contexts`.
    item_rows: Int64Array  # For each item of `positives`, its row in `Log.items`.
    positives: Positives
    shares: Float64Array  # Of each item. Their sum is 1.

    @cached_property
    def cumulative_shares(self) -> Float64Array:
        return np.cumsum(self.shares)

    @cached_property
    def context_weights(self) -> Float32Array:
        return np.add.reduceat(self.positives.weights, self.positives.offsets[:-1])


def choose_period_rows(popularity: Popularity) -> float:
    return max(MIN_PERIOD_ROWS, HALF_LIVES_PER_PERIOD * popularity.half_life)


def split_into_periods(log: Log, period_rows: float) -> list[Period]:
    """The candidates of a period are the items that it has, with their last columns in it."""
    n_periods = max(int(len(log) / period_rows), 1)
    periods = []
    for start, stop in pairwise(np.linspace(0, len(log), n_periods + 1).astype(int).tolist()):
        part = log.take(slice(start, stop))
        _, items = np.unique(part.positive_item_ids, return_inverse=True)
        item_rows = part.item_rows[find_last_indices(part.positive_item_ids)]
        periods.append(build_period(part, items, item_rows, np.bincount(items, part.weights)))
    return periods


def build_period(
    log: Log, items: Int64Array, item_rows: Int32Array | Int64Array, counts: NDArray[Any]
) -> Period:
    """`items` has each positive's index into `item_rows` and `counts`, which are all above 0."""
    pairs, pair_indices = np.unique(
        log.context_rows.astype(np.int64) * len(counts) + items, return_inverse=True
    )
    context_rows, pair_items = np.divmod(pairs, len(counts))
    ranks = np.arange(len(pairs)) - np.searchsorted(context_rows, context_rows)
    starts = np.flatnonzero(ranks % MAX_CONTEXT_POSITIVES == 0)
    positives = Positives(
        np.append(starts, len(pairs)),
        pair_items.astype(np.int32),
        np.bincount(pair_indices, log.weights).astype(np.float32),
    )
    return Period(
        context_rows[starts], item_rows.astype(np.int64), positives, counts / counts.sum()
    )
