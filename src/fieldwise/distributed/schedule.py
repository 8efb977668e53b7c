"""The SGD schedule of a distributed run.

The deltas of frequent features are aggregated after every round, and those of rarer features after
every few rounds. A feature is shrunk when it is aggregated, so its penalty is applied once. At the
end of a *cycle* of rounds, all features have been aggregated and all replicas are equal.
"""

import math
from functools import partial

import numpy as np

from fieldwise.arrays import Float32Array
from fieldwise.kernels.base.layout import compute_row_stride
from fieldwise.training.base.problem import Problem
from fieldwise.training.sgd.schedule import (
    AVERAGING_ORDER,
    MIN_ROUND_ROWS,
    Schedule,
    create_bucket,
)
from fieldwise.training.sgd.smoothing import create_bin_chains
from fieldwise.training.sgd.warm_start import compute_update_averaging_weight

MAX_CYCLE_ROUNDS = 16  # A power of two, so that every bucket's period divides a cycle.
# A cycle sends every feature, so an epoch has several only if each worker has this many rows.
MIN_CYCLE_ROWS = 1 << 21
MIN_CYCLE_ROWS_PER_FEATURE = 8
ENTRIES_PER_DELTA = 1000  # Aggregating a feature costs about as much as training on 30 entries.
MIN_ROUND_FLOATS = 1 << 20  # Aggregating this many takes no longer than a round's messages.
DELTA_OVERHEAD_FLOATS = 16  # The fixed cost of one feature's delta.
WARMUP_EXPONENT = 1.5  # The first rounds are short, as workers diverge while factors are small.


def count_cycles(worker_rows: int, n_features: int) -> tuple[int, int]:
    """Return the rounds of a cycle and the cycles of an epoch."""
    max_rounds = max(worker_rows // MIN_ROUND_ROWS, 1)
    cycle_rounds = min(MAX_CYCLE_ROUNDS, 1 << (max_rounds.bit_length() - 1))
    cycle_rows = max(MIN_CYCLE_ROWS, MIN_CYCLE_ROWS_PER_FEATURE * n_features)
    return cycle_rounds, max(worker_rows // cycle_rows, 1)


def count_aggregated_features(n_entries: float, stride: int) -> int:
    """Return how many features to aggregate after all workers have trained on `n_entries`."""
    min_features = MIN_ROUND_FLOATS / (stride + DELTA_OVERHEAD_FLOATS)
    return int(max(n_entries / ENTRIES_PER_DELTA, min_features))


def get_cycle_rounds(schedule: Schedule) -> int:
    return schedule.buckets[-1].period


def create_distributed_schedule(
    problem: Problem, n_factors: int, n_workers: int, total_counts: Float32Array | None = None
) -> Schedule:
    """Put the features into buckets of period 1, 2, 4 and so on, the most frequent first.

    An update passes `total_counts`, as for `create_bucket`. Its rounds are equal, because trained
    factors need no warm-up.
    """
    statistics = problem.statistics
    worker_rows = -(-statistics.n_rows // n_workers)
    cycle_rounds, n_cycles = count_cycles(worker_rows, problem.n_weights)
    rounds_per_epoch = cycle_rounds * n_cycles
    stride = compute_row_stride(problem.n_fields, n_factors)
    features_per_round = count_aggregated_features(statistics.n_entries / rounds_per_epoch, stride)

    chains = create_bin_chains(problem, total_counts)
    n_bins = len(chains.features)
    counts = problem.feature_counts.copy()
    counts[chains.features] = np.inf  # Smoothing needs all bins of a number in every round.
    by_frequency = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    buckets = []
    start = 0
    for exponent in range(cycle_rounds.bit_length()):
        period = 1 << exponent
        stop = n_bins + features_per_round * period if period < cycle_rounds else len(by_frequency)
        features = np.sort(by_frequency[start:stop])
        buckets.append(create_bucket(problem, chains, period, features, total_counts))
        start = stop
    if total_counts is not None:
        return Schedule(rounds_per_epoch, buckets, chains, compute_update_averaging_weight)
    return Schedule(
        rounds_per_epoch,
        buckets,
        chains,
        partial(_compute_averaging_weight, cycle_rounds, rounds_per_epoch),
        partial(_compute_elapsed_rounds, cycle_rounds),
    )


def _compute_elapsed_rounds(cycle_rounds: int, n_rounds: int) -> float:
    if n_rounds >= cycle_rounds:
        return n_rounds
    return cycle_rounds * math.pow(n_rounds / cycle_rounds, WARMUP_EXPONENT)


def _compute_averaging_weight(
    cycle_rounds: int, rounds_per_epoch: int, term_number: int, terms_per_epoch: int
) -> float:
    """The counterpart of `compute_epoch_averaging_weight` for rounds of unequal length."""
    period = rounds_per_epoch // terms_per_epoch
    start = _compute_elapsed_rounds(cycle_rounds, (term_number - 1) * period)
    end = _compute_elapsed_rounds(cycle_rounds, term_number * period)
    return 1 - min(math.exp((start - end) / rounds_per_epoch), (start / end) ** AVERAGING_ORDER)
