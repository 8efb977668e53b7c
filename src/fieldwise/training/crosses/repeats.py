"""Handle an update whose rows the model's statistics have already counted.

A loop of `partial_fit` over one table does this. Those statistics hold each row's own label, so
the rows of a fold are subtracted from them again, as in a first fit.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from fieldwise.data.base.key_counter import build_hash_table, look_up_keys
from fieldwise.data.encoding.cross_lookup import CrossHasher, CrossLookup, compute_feature_hashes
from fieldwise.data.encoding.crossed_encoder import CrossedEncoder
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.encoding.target_statistics import TargetStatistic, compute_statistic_bins
from fieldwise.data.encoding.transforms import STATISTIC_COUNT_EDGES
from fieldwise.training.base.problem import Problem
from fieldwise.training.crosses.counting import ProblemMapper, count_cross_in_shards
from fieldwise.training.crosses.folds import N_FOLDS, HashedFolds
from fieldwise.training.preparation.pipeline import RowConverter

# A *singleton* is a key that one row had. New rows have about as many unknown keys as singletons,
# and labels that often differ from the singletons' labels. Counted rows have neither.
MIN_SINGLETON_ROWS = 30  # Fewer could agree by chance.
MAX_UNKNOWN_PER_SINGLETON = 0.25  # Not 0, as a first fit may not count its validation rows.
MIN_LABEL_AGREEMENT = 0.95
LABEL_TOLERANCE = 1e-3  # Above the rounding of a float32 sum that has decayed.


def has_counted_rows(encoder: CrossedEncoder, problem: Problem) -> bool:
    """Whether some statistic of `encoder` shows that it counted the rows of `problem`."""
    return any(
        _matches_singletons(statistic, encoder.transforms[index].members, problem)
        for index, statistic in encoder.statistics.items()
    )


def _matches_singletons(
    statistic: TargetStatistic, members: tuple[int, ...], problem: Problem
) -> bool:
    sample = problem.statistics.sample
    keys = CrossHasher.create(problem.encoder, [members]).compute_keys(sample.rows).reshape(-1)
    codes = look_up_keys(build_hash_table(statistic.keys), keys)
    known_rows = np.flatnonzero(codes >= 0)
    rows = known_rows[statistic.counts[codes[known_rows]] < STATISTIC_COUNT_EDGES[1]]
    n_unknown = len(codes) - len(known_rows)
    if len(rows) < MIN_SINGLETON_ROWS or n_unknown > MAX_UNKNOWN_PER_SINGLETON * len(rows):
        return False
    expected_sums = sample.labels[rows] * statistic.counts[codes[rows]]
    agrees = np.abs(statistic.sums[codes[rows]] - expected_sums) < LABEL_TOLERANCE
    return bool(agrees.mean() >= MIN_LABEL_AGREEMENT)


def create_out_of_fold_converter(
    encoder: CrossedEncoder, problem: Problem, map_problems: ProblemMapper
) -> RowConverter:
    """Return a picklable function that appends the crosses to rows, without their own fold."""
    folds = HashedFolds(compute_feature_hashes(problem.encoder))
    lookup = encoder.cross_lookup
    key_features = np.repeat(lookup.key_features, N_FOLDS, axis=1)
    start = 0
    for index, (keys, _) in enumerate(encoder.iter_key_features(), len(encoder.base.transforms)):
        if statistic := encoder.statistics.get(index):
            transform = encoder.transforms[index]
            fold_counts = count_cross_in_shards(
                map_problems, folds, transform.members, max_keys=2 * len(keys)
            )
            codes = look_up_keys(lookup.hash_table, fold_counts.keys)
            _, counts, sums = fold_counts.select_keys(np.flatnonzero(codes >= 0))
            codes = codes[codes >= 0]
            key_features[codes] = encoder.feature_starts[index] + compute_statistic_bins(
                transform,
                statistic.counts[codes - start, None] - counts,
                statistic.sums[codes - start, None] - sums,
            )
        start += len(keys)
    return partial(_append_crosses_by_fold, replace(lookup, key_features=key_features), folds)


def _append_crosses_by_fold(lookup: CrossLookup, folds: HashedFolds, window: Examples) -> Rows:
    return lookup.append_crosses(window.rows, folds.assign_training_rows(window))
