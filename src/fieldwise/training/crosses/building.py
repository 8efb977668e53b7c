"""Build an encoder with crosses from their counts, and append the crosses to training rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from fieldwise.arrays import Int32Array
from fieldwise.data.base.batch import make_unique_name
from fieldwise.data.encoding.cross_lookup import CrossLookup
from fieldwise.data.encoding.crossed_encoder import CrossedEncoder
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.target_statistics import TargetStatistic, compute_statistic_bins
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.encoding.vocabulary import ValueCounts
from fieldwise.losses import LOGISTIC, Loss
from fieldwise.training.base.problem import Problem
from fieldwise.training.crosses.counting import FoldCounts, ProblemCounter
from fieldwise.training.crosses.folds import N_FOLDS, Folds
from fieldwise.training.preparation.memory import estimate_feature_bytes
from fieldwise.training.preparation.pipeline import TrainingData

CrossKind = Literal["cross", "statistic"]

MAX_TOTAL_KEYS = 6_000_000  # Of all crosses: about 600 MB in training, and 100 MB in a model file.
MAX_KEYS_PER_CROSS = 3_000_000  # Counting takes about 150 bytes for each.
KEY_BYTES = 100  # In training: a key, its count and sum, its hash slots, and a feature per fold.
MAX_EMBEDDED_FEATURES = 100_000  # Of one cross. Each has a table row.
MIN_EMBEDDED_COUNT = 5  # Rarer combinations cannot train a vector for every field.
FREQUENT_KEY_COUNT = 20  # A cross is embedded if combinations with this many rows
MIN_FREQUENT_FRACTION = 0.8  # cover this fraction of the rows.
# A cross with fewer keys for each value of one member only renames that member. Its statistic,
# paired with the member's own vector, would reveal the labels of a row's fold.
MIN_KEYS_PER_MEMBER_VALUE = 1.2
# The edges of a statistic's mean, as offsets from the best constant score in units of the noise of
# one label. They are denser near 0, where most means lie.
MEAN_EDGE_OFFSETS = np.array([-2, -1.5, -1, -0.7, -0.4, -0.2, 0, 0.2, 0.4, 0.7, 1, 1.5, 2])
MAX_NOISE_SCALE = 2  # That of balanced classes, in logits. Rare classes need no wider bins.
BIN_CHUNK_KEYS = 1 << 16  # Bounds the temporary arrays of `compute_statistic_bins`.


class Cross(NamedTuple):
    members: tuple[int, ...]  # Indices of transforms, in ascending order.
    kind: CrossKind | None = None  # If None, the counts determine it.


@dataclass(frozen=True, slots=True, eq=False)
class CrossEncoding:
    """An encoder with crosses, and the means to encode the rows that those were counted in."""

    encoder: CrossedEncoder
    folds: Folds
    fold_lookup: CrossLookup  # Has the features of every fold.

    def apply(self, data: TrainingData) -> TrainingData:
        """Append the crosses to rows of `encoder.base`."""
        append_crosses, folds = self.fold_lookup.append_crosses, self.folds
        return data.map_rows(
            self.encoder,
            lambda window: append_crosses(window.rows, folds.assign_training_rows(window)),
            lambda window: append_crosses(window.rows, folds.assign_validation_rows(window.rows)),
        )


def add_crosses(
    data: TrainingData, crosses: Sequence[Cross], folds: Folds, max_memory: int | None
) -> TrainingData:
    """Count `crosses` in the training rows of `data`, which has none, and append them."""
    if not crosses:
        return data
    count_cross = ProblemCounter(data.problem, folds).count_cross
    return build_cross_encoding(data, crosses, folds, max_memory, count_cross).apply(data)


def build_cross_encoding(
    data: TrainingData,
    crosses: Sequence[Cross],
    folds: Folds,
    max_memory: int | None,
    count_cross: Callable[[Sequence[int], int], FoldCounts],
) -> CrossEncoding:
    """`count_cross` takes a cross's members and the number of keys to admit."""
    problem = data.problem
    base = problem.encoder
    max_keys, max_features = compute_key_limits(data, len(crosses), max_memory)
    transforms: list[ColumnTransform] = []
    tables: list[ValueCounts | TargetStatistic] = []
    local_features: list[Int32Array] = []
    for members, kind in crosses:
        counts = _keep_frequent_keys(count_cross(members, max_keys), max_keys)
        kind = kind or choose_cross_kind(problem, members, counts.counts.sum(axis=1))
        names = [*base.field_names, *(transform.field for transform in transforms)]
        name = make_unique_name(format_cross_name(base, members, kind), names)
        if kind == "statistic":
            transform = create_statistic_transform(problem, name, members)
            totals = counts.counts.sum(axis=1), counts.sums.sum(axis=1)
            tables.append(TargetStatistic(counts.keys, *totals))
            local_features.append(_compute_fold_bins(transform, counts, folds))
        else:
            transform = ColumnTransform(name, kind, field=name, members=members)
            min_count = max(MIN_EMBEDDED_COUNT, data.plan.min_count)
            counts = _keep_frequent_keys(counts, max_features, min_count)
            tables.append(ValueCounts(counts.keys, counts.counts.sum(axis=1, dtype=np.float64)))
            local_features.append(1 + np.arange(len(counts.keys), dtype=np.int32)[:, None])
        transforms.append(transform)

    encoder = CrossedEncoder.from_base(base, transforms, tables)
    lookup = encoder.cross_lookup
    key_features = np.empty((len(lookup.key_features), N_FOLDS + 1), np.int32)
    start = 0
    for features, first_feature in zip(local_features, lookup.fallback_features, strict=True):
        key_features[start : start + len(features)] = features + np.int32(first_feature)
        start += len(features)
    return CrossEncoding(encoder, folds, replace(lookup, key_features=key_features))


def compute_key_limits(
    data: TrainingData, n_crosses: int, max_memory: int | None
) -> tuple[int, int]:
    """Return the limits on the keys of one cross, and on the features of an embedded one."""
    max_keys = min(MAX_KEYS_PER_CROSS, MAX_TOTAL_KEYS // n_crosses)
    if max_memory is None:
        return max_keys, MAX_EMBEDDED_FEATURES
    problem = data.problem
    feature_bytes = estimate_feature_bytes(problem.n_fields + n_crosses, data.plan.n_factors)
    n_bins = create_statistic_transform(problem, "", ()).n_fixed_features
    spare_bytes = max_memory - (problem.n_weights + n_crosses * n_bins) * feature_bytes
    cross_bytes = max(spare_bytes, 0) // n_crosses
    return (
        min(max_keys, cross_bytes // KEY_BYTES),
        min(MAX_EMBEDDED_FEATURES, cross_bytes // (feature_bytes + KEY_BYTES)),
    )


def _keep_frequent_keys(counts: FoldCounts, max_keys: int, min_count: float = 0) -> FoldCounts:
    """If any key is dropped or `min_count` is given, the result has the most frequent first."""
    if len(counts.keys) <= max_keys and not min_count:
        return counts
    totals = counts.counts.sum(axis=1, dtype=np.float64)
    n_kept = min(max_keys, int(np.count_nonzero(totals >= min_count)))
    return counts.select_keys(np.argsort(-totals, kind="stable")[:n_kept])


def choose_cross_kind(
    problem: Problem, members: Sequence[int], key_counts: np.ndarray
) -> CrossKind:
    """Embed frequent combinations, and give rare ones a statistic."""
    frequent_weight = key_counts[key_counts >= FREQUENT_KEY_COUNT].sum(dtype=np.float64)
    is_frequent = frequent_weight >= MIN_FREQUENT_FRACTION * problem.statistics.weight_sum
    return "cross" if is_frequent or is_alias(problem, members, len(key_counts)) else "statistic"


def is_alias(problem: Problem, members: Sequence[int], n_keys: int) -> bool:
    """Whether one of `members` nearly determines a cross that has `n_keys` distinct keys."""
    starts = problem.encoder.feature_starts
    n_values = max(
        np.count_nonzero(problem.feature_counts[starts[index] : starts[index + 1]])
        for index in members
    )
    return bool(n_keys < MIN_KEYS_PER_MEMBER_VALUE * n_values)


def format_cross_name(base: Encoder, members: Sequence[int], kind: CrossKind) -> str:
    name = "*".join(base.transforms[index].name for index in members)
    return f"mean({name})" if kind == "statistic" else name


def create_statistic_transform(
    problem: Problem, name: str, members: tuple[int, ...]
) -> ColumnTransform:
    loss, score, scale = problem.loss, problem.initial_score, 1.0
    if loss.is_ranking:  # Bin the labels as rates: fractions of the largest label.
        statistics = problem.statistics
        scale = max(float(statistics.sample.labels.max()), statistics.mean_label) or 1.0
        loss = LOGISTIC
        score = loss.compute_initial_score(statistics.label_sum / scale, statistics.weight_sum)
    edge_scores = score + MEAN_EDGE_OFFSETS * _compute_noise_scale(loss, score)
    edges = scale * loss.link.apply_inverse(edge_scores)
    return ColumnTransform(
        name,
        "statistic",
        field=name,
        edges=tuple(edges.tolist()),
        members=members,
        prior=scale * float(loss.link.apply_inverse(np.float64(score))),
    )


def _compute_noise_scale(loss: Loss, score: float) -> float:
    _, hessians = loss.compute_derivatives(0.0, np.array([score]))
    return float(min(hessians[0] ** -0.5, MAX_NOISE_SCALE))


def _compute_fold_bins(transform: ColumnTransform, counts: FoldCounts, folds: Folds) -> np.ndarray:
    """Return the bin of each key for a row of each fold, with shape (n_keys, N_FOLDS + 1)."""
    visibility = folds.visibility.astype(np.float64)
    bins = np.empty((len(counts.keys), N_FOLDS + 1), np.uint8)
    for start in range(0, len(bins), BIN_CHUNK_KEYS):
        chunk = slice(start, start + BIN_CHUNK_KEYS)
        # `einsum` does not call BLAS, whose rounding depends on its thread count.
        visible_counts, visible_sums = (
            np.einsum("ki,ij->kj", array[chunk], visibility) for array in counts[1:]
        )
        bins[chunk] = compute_statistic_bins(transform, visible_counts, visible_sums)
    return bins
