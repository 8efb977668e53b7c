"""Update a model's crosses: add the new rows to the statistics, and embed new combinations.

The new rows get the bins of the previous statistics, so no row sees its own label. Those of a
large update get the bins of the new statistics without their own fold, as in a first fit.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, cast

import numpy as np

from fieldwise.arrays import FloatArray, Int64Array
from fieldwise.data.encoding.cross_lookup import CrossHasher
from fieldwise.data.encoding.crossed_encoder import CrossedEncoder
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.encoding.target_statistics import TargetStatistic
from fieldwise.data.encoding.vocabulary import ValueCounts
from fieldwise.data.spec import DataSpec
from fieldwise.errors import FieldwiseError, quote_value
from fieldwise.model.model import Model
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.statistics import DatasetStatistics
from fieldwise.training.crosses.building import (
    KEY_BYTES,
    MIN_EMBEDDED_COUNT,
    compute_key_limits,
)
from fieldwise.training.crosses.counting import FoldCounter, FoldCounts, ProblemMapper
from fieldwise.training.crosses.encoded_shards import EncodedShards
from fieldwise.training.crosses.named import resolve_named_crosses
from fieldwise.training.crosses.repeats import create_out_of_fold_converter, has_counted_rows
from fieldwise.training.metrics import reweight_negatives
from fieldwise.training.preparation.memory import CROSS_MEMORY_FRACTION, estimate_feature_bytes
from fieldwise.training.preparation.pending_counts import PendingCounts
from fieldwise.training.preparation.pipeline import RowConverter, TrainingData
from fieldwise.training.preparation.vocabulary_update import (
    FeatureMap,
    create_warm_start,
    extend_features,
)
from fieldwise.training.sgd.warm_start import WarmStart

# Counts are multiplied by (previous weight / total weight) to this power. The product of those
# ratios does not depend on how the rows are divided into updates. Doubling the rows keeps 93%.
DECAY_EXPONENT = 0.1
# An update with more than this fraction of the previous weight moves counts to bins that the
# previous statistics would leave untrained.
MAX_UPDATE_RATIO = 1
MAX_NAMES_LENGTH = 200  # Of the crosses' names in an error message.


def check_requested_crosses(model: Model, spec: DataSpec) -> None:
    """Refuse `spec.crosses` unless it is "auto" or names the crosses that `model` has."""
    if spec.crosses == "auto":
        return
    encoder = model.encoder
    requested = resolve_named_crosses(spec.named_crosses, encoder.base, model.scorer.family)
    if {cross.members for cross in requested} != {cross.members for cross in encoder.crosses}:
        names = ", ".join(cross.field for cross in encoder.crosses)
        raise FieldwiseError(
            f"`crosses` is {quote_value(spec.crosses)}, but the model has "
            f"{quote_value(names, MAX_NAMES_LENGTH) if names else 'none'}, and an update cannot "
            "change them. Omit that option, or train a new model."
        )


def compute_reserved_bytes(model: Model, max_memory: int | None) -> int:
    """Return the part of `max_memory` that the columns' features must leave for the crosses."""
    encoder = model.encoder
    if max_memory is None or not encoder.crosses:
        return 0
    feature_bytes = estimate_feature_bytes(encoder.n_fields, model.parameters.n_factors)
    reserved_bytes = int(CROSS_MEMORY_FRACTION * max_memory)
    if encoder.n_features * feature_bytes + encoder.n_cross_keys * KEY_BYTES <= max_memory:
        # The model fits, so the columns keep the memory that they already use.
        reserved_bytes = min(reserved_bytes, max_memory - encoder.base.n_features * feature_bytes)
    n_fixed_features = sum(cross.n_fixed_features for cross in encoder.crosses)
    return max(reserved_bytes, n_fixed_features * feature_bytes)


def update_crosses(
    data: TrainingData,
    column_start: WarmStart,
    pending: PendingCounts,
    shards: EncodedShards,
    max_memory: int | None,
) -> tuple[TrainingData, WarmStart, PendingCounts]:
    """Extend the first three arguments, which have only the columns, with the model's crosses.

    The result's encoder and validation rows have the updated statistics, as the new model will.
    """
    model = column_start.model
    old_encoder = model.encoder
    if not old_encoder.crosses:
        return data, column_start, pending
    max_keys, max_features = compute_key_limits(data, len(old_encoder.crosses), max_memory)
    map_problems: ProblemMapper = partial(shards.map_problems, data)
    feature_map, pending = _update_embedded_crosses(
        model, data, map_problems, pending, max_keys, max_features
    )
    base = data.problem.encoder
    previous_encoder = cast(CrossedEncoder, feature_map.encoder).replace_base(base)
    # The bins of the statistics were trained at the negative rate of the first fit.
    statistic_shift = model.state.get("statistic_shift", np.array([model.target.shift]))
    multiplier = math.exp(statistic_shift[0] - data.target.shift)
    problem, map_problems = _reweight_negatives(data.problem, map_problems, multiplier)
    encoder, convert = _update_statistics(model, previous_encoder, problem, map_problems, max_keys)
    data = shards.convert_shards(data, partial(_convert_rows, encoder, convert))
    crosses = slice(old_encoder.base.n_features, None)
    source_features = np.append(column_start.source_features, feature_map.source_features[crosses])
    is_new = np.append(column_start.is_new, feature_map.is_new[crosses])
    warm_start = create_warm_start(model, source_features, is_new)
    return data, replace(warm_start, extra_state={"statistic_shift": statistic_shift}), pending


def _convert_rows(
    encoder: CrossedEncoder, convert_training_rows: RowConverter, data: TrainingData
) -> TrainingData:
    return data.map_rows(encoder, convert_training_rows, partial(_append_crosses, encoder))


def _append_crosses(encoder: CrossedEncoder, window: Examples) -> Rows:
    return encoder.cross_lookup.append_crosses(window.rows)


def _create_key_counter(known_keys: Int64Array, max_new_keys: int) -> FoldCounter:
    counter = FoldCounter(len(known_keys) + max_new_keys, n_folds=1, dtype=np.float64)
    counter.add(known_keys, 0, np.zeros(len(known_keys)), np.zeros(len(known_keys)))
    return counter


def _count_shard_keys(
    members: tuple[int, ...], known_keys: Int64Array, max_new_keys: int, problem: Problem
) -> FoldCounts:
    counter = _create_key_counter(known_keys, max_new_keys)
    hasher = CrossHasher.create(problem.encoder, [members])
    for window in problem.examples.iter_windows():
        weights = window.sample_weights_or_ones.astype(np.float64)
        keys = hasher.compute_keys(window.rows).reshape(-1)
        counter.add(keys, 0, weights, weights * window.labels)
    fold_counts = counter.get_counts()
    return fold_counts.select_keys(np.flatnonzero(fold_counts.counts[:, 0]))


def _count_keys(
    map_problems: ProblemMapper, members: tuple[int, ...], known_keys: Int64Array, max_new_keys: int
) -> tuple[Int64Array, FloatArray, FloatArray]:
    """Return the keys, with `known_keys` first, and their counts and label sums in the new rows."""
    shard_counts = map_problems(partial(_count_shard_keys, members, known_keys, max_new_keys))
    counter = _create_key_counter(known_keys, max_new_keys)
    for keys, counts, sums in shard_counts:
        counter.add(keys, 0, counts[:, 0], sums[:, 0])
    keys, counts, sums = counter.get_counts()
    return keys, counts[:, 0], sums[:, 0]


def _update_embedded_crosses(
    model: Model,
    data: TrainingData,
    map_problems: ProblemMapper,
    pending: PendingCounts,
    max_keys: int,
    max_features: int,
) -> tuple[FeatureMap, PendingCounts]:
    """Add frequent combinations, then evict the stalest. The columns' features do not change."""
    encoder = model.encoder
    indices = [
        index for index, transform in enumerate(encoder.transforms) if transform.kind == "cross"
    ]
    value_counts: list[ValueCounts | None] = [None] * len(encoder.transforms)
    for index in indices:
        start, stop = encoder.feature_starts[index : index + 2]
        known_keys = encoder.get_vocabulary().keys[start + 1 : stop]
        members = encoder.transforms[index].members
        keys, counts, _ = _count_keys(map_problems, members, known_keys, max_keys)
        value_counts[index] = ValueCounts(keys, counts.astype(np.float64))
    min_count = max(MIN_EMBEDDED_COUNT, data.plan.min_count)
    feature_map = extend_features(
        model, encoder, pending.promote_values(value_counts, min_count), min_count
    )

    grown = feature_map.encoder
    mask = np.ones(grown.n_features, bool)
    for index in indices:
        start, stop = grown.feature_starts[index : index + 2]
        by_priority = feature_map.sort_by_priority(np.arange(start + 1, stop))
        mask[by_priority[max_features:]] = False
    feature_map = feature_map.select_features(mask)
    return feature_map, pending.record_values(value_counts, feature_map.encoder)


def _reweight_negatives(
    problem: Problem, map_problems: ProblemMapper, multiplier: float
) -> tuple[Problem, ProblemMapper]:
    """Multiply the sample weight of the negative class by `multiplier`.

    The returned problem has the new statistics, and the returned function the new rows.
    """
    if math.isclose(multiplier, 1):
        return problem, map_problems

    def map_reweighted(function: Callable[[Problem], Any]) -> Any:
        return map_problems(partial(_call_with_reweighted_rows, function, multiplier))

    shard_statistics = map_reweighted(partial(_get_statistics, problem.statistics.n_rows))
    statistics = reduce(DatasetStatistics.merge, shard_statistics)
    return replace(problem, statistics=statistics), map_reweighted


def _call_with_reweighted_rows(
    function: Callable[[Problem], Any], multiplier: float, problem: Problem
) -> Any:
    examples = problem.examples.map_windows(partial(reweight_negatives, factor=multiplier))
    return function(Problem.from_examples(examples, problem.encoder, problem.loss, problem.family))


def _get_statistics(n_total_rows: int, problem: Problem) -> DatasetStatistics:
    return problem.statistics.limit_sample(n_total_rows)


def _update_statistics(
    model: Model,
    previous_encoder: CrossedEncoder,
    problem: Problem,
    map_problems: ProblemMapper,
    max_keys: int,
) -> tuple[CrossedEncoder, RowConverter]:
    """Return the updated encoder, and a function that appends crosses to the rows of `problem`."""
    if not previous_encoder.statistics:
        return previous_encoder, partial(_append_crosses, previous_encoder)
    if has_counted_rows(previous_encoder, problem):
        return previous_encoder, create_out_of_fold_converter(
            previous_encoder, problem, map_problems
        )
    # Every row has one of a statistic's bins, and bins are never evicted.
    is_bin = model.encoder.feature_transforms == min(previous_encoder.statistics)
    previous_weight = max(float(model.state["counts"][is_bin].sum(dtype=np.float64)), 0)
    new_weight = problem.statistics.weight_sum
    retention = float((previous_weight / (previous_weight + new_weight)) ** DECAY_EXPONENT)
    statistics = {
        index: _update_statistic(model, index, statistic, retention, map_problems, max_keys)
        for index, statistic in previous_encoder.statistics.items()
    }
    encoder = replace(previous_encoder, statistics=statistics)
    if new_weight > MAX_UPDATE_RATIO * previous_weight:
        return encoder, create_out_of_fold_converter(encoder, problem, map_problems)
    return encoder, partial(_append_crosses, previous_encoder)


def _update_statistic(
    model: Model,
    index: int,
    statistic: TargetStatistic,
    retention: float,
    map_problems: ProblemMapper,
    max_keys: int,
) -> TargetStatistic:
    """Decay the statistic of transform `index`, add the rows, and keep the highest counts."""
    members = model.encoder.transforms[index].members
    keys, counts, sums = _count_keys(map_problems, members, statistic.keys, max_keys)
    counts[: len(statistic.keys)] += retention * statistic.counts
    sums[: len(statistic.keys)] += retention * statistic.sums
    if len(keys) > max_keys:
        kept_indices = np.argsort(-counts, kind="stable")[:max_keys]
        keys, counts, sums = keys[kept_indices], counts[kept_indices], sums[kept_indices]
    return TargetStatistic(keys, counts.astype(np.float32), sums.astype(np.float32))
