"""When SGD applies its penalty and updates its running average.

An epoch is divided into *rounds*. Steps apply no penalty. After a round, each bucket of features
that is due is shrunk by its fraction of the epoch's penalty, and averaged. The bins of numbers are
smoothed instead of shrunk, after every round.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, Int16Array, Int64Array
from fieldwise.kernels.base.layout import compute_row_stride
from fieldwise.training.base.problem import Problem
from fieldwise.training.sgd.smoothing import BinChains, create_bin_chains

ROUNDS_PER_EPOCH = 8  # Each round ends with a pass over the table, so more would cost time.
MIN_ROUND_ROWS = 250  # A shorter round would take less time than that pass.
MAX_ROUND_ROWS = 1 << 21  # Bounds the number of steps that go without a penalty.
# Above either size, a pass over the whole table would cost as much as the round itself.
LARGE_TABLE_FLOATS = 1 << 20
LARGE_TABLE_FEATURES = 20_000
FREQUENT_ROWS_PER_ROUND = 4  # In a large table, rarer features are shrunk once an epoch.
AVERAGING_ORDER = 3  # Term n has the weight 3 / (n + 2), so the average soon forgets early terms.

# The weight of the newest term of the average, from its number (from 1) and the terms per epoch.
AveragingRule = Callable[[int, int], float]


class FeatureBucket(NamedTuple):
    """Features that are shrunk and averaged together. The arrays are parallel."""

    period: int  # In rounds. It divides `Schedule.rounds_per_epoch`.
    features: Int64Array
    fields: Int16Array
    row_fractions: Float32Array  # The fraction of all sample weight that has the feature.
    prior_fractions: Float32Array  # The fraction of the feature's prior that one epoch applies.


@dataclass(frozen=True, eq=False)
class Schedule:
    rounds_per_epoch: int
    buckets: Sequence[FeatureBucket]
    chains: BinChains  # Their features are all in the first bucket, whose period is 1.
    compute_averaging_weight: AveragingRule
    # The total length of the first n rounds, in units of an epoch's mean round.
    compute_elapsed_rounds: Callable[[int], float] = lambda n_rounds: n_rounds

    def compute_round_ends(self, epoch_index: int, n_rows: int) -> Int64Array:
        """Return the row count at which each round of an epoch ends, except the last round."""
        n_rounds = self.rounds_per_epoch
        ends = [
            self.compute_elapsed_rounds(epoch_index * n_rounds + count) % n_rounds
            for count in range(1, n_rounds)
        ]
        return (np.array(ends) * n_rows // n_rounds).astype(np.int64)

    def compute_epoch_fraction(self, completed_rounds: int, period: int) -> float:
        """Return the fraction of an epoch that the last `period` rounds covered."""
        end = self.compute_elapsed_rounds(completed_rounds)
        start = self.compute_elapsed_rounds(completed_rounds - period)
        return (end - start) / self.rounds_per_epoch


def compute_epoch_averaging_weight(term_number: int, terms_per_epoch: int) -> float:
    """Average over about one epoch, and over less at the start of training."""
    exponential_weight = 1 - float(np.exp(-1 / terms_per_epoch))
    return max(exponential_weight, AVERAGING_ORDER / (term_number + AVERAGING_ORDER - 1))


def create_bucket(
    problem: Problem,
    chains: BinChains,
    period: int,
    features: Int64Array,
    total_counts: Float32Array | None = None,
) -> FeatureBucket:
    """`total_counts` adds the rows of earlier training, among which the prior is divided."""
    counts = problem.feature_counts[features]
    is_shrunk = ~np.isin(features, chains.features)
    prior_fractions = is_shrunk.astype(np.float32)
    if total_counts is not None:
        np.divide(counts, total_counts[features], out=prior_fractions, where=is_shrunk)
    row_fractions = counts / np.float32(problem.statistics.weight_sum)
    fields = problem.feature_fields[features]
    return FeatureBucket(period, features, fields, row_fractions, prior_fractions)


def create_schedule(
    problem: Problem,
    n_factors: int,
    averaging_rule: AveragingRule = compute_epoch_averaging_weight,
    total_counts: Float32Array | None = None,
) -> Schedule:
    """Return a schedule of equal rounds, for training in one process."""
    n_rows = problem.statistics.n_rows
    n_rounds = max(min(ROUNDS_PER_EPOCH, n_rows // MIN_ROUND_ROWS), n_rows // MAX_ROUND_ROWS, 1)
    table_floats = problem.n_weights * compute_row_stride(problem.n_fields, n_factors)
    is_large = table_floats > LARGE_TABLE_FLOATS or problem.n_weights > LARGE_TABLE_FEATURES
    min_frequent_count = FREQUENT_ROWS_PER_ROUND * n_rounds if is_large else 0
    is_present = problem.feature_counts > 0
    is_frequent = is_present & (problem.feature_counts >= min_frequent_count)
    chains = create_bin_chains(problem, total_counts)
    is_frequent[chains.features] = True
    buckets = [
        create_bucket(problem, chains, period, np.flatnonzero(mask), total_counts)
        for period, mask in ((1, is_frequent), (n_rounds, is_present & ~is_frequent))
    ]
    return Schedule(n_rounds, buckets, chains, averaging_rule)
