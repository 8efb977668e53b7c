"""Decide whether sample weights count events or express importance, and normalize the latter.

The solvers take a weight as an amount of evidence. That is right for counts. Importance has no
scale, so it is converted in two steps:

1. Each class's weights are divided by their mean. A constant factor between the classes only
   shifts every logit, so it goes into the intercept, and no row loses its evidence.
2. All are scaled to sum to Kish's effective sample size, (sum of w)^2 / (sum of w^2).
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.base.batch import Batch, Source, map_batches
from fieldwise.data.base.cells import Cells, NumberCells
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.encoding.target import Target, read_weight_column
from fieldwise.data.profiling.profile import drop_excluded_rows
from fieldwise.data.spec import WeightKind
from fieldwise.training.metrics import Record
from fieldwise.training.preparation.pipeline import ProfiledData
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.row_keys import (
    RowSample,
    combine_with_labels,
    compute_row_keys,
)

# Among rows with equal cells, of the pairs with equal labels to the others. Chance gives 1 or more.
MAX_EQUAL_LABEL_RATIO = 0.1
MIN_DIFFERENT_LABEL_PAIRS = 10  # Fewer could occur by chance, unless they are most of the table.
# Of the positive rows in each group of equal cells, relative to the variance of independent rows.
MAX_AGGREGATED_DISPERSION = 0.25
MIN_DISPERSION_GROUPS = 20  # With fewer groups, the dispersion could be that low by chance.
MAX_RATE_IMBALANCE = 0.25  # Groups with a row for each label have about as many of each.


@dataclass(frozen=True, slots=True, eq=False)
class WeightStatistics:
    # (2, 3): for the negative and the positive rows, the sums of the weights to the powers 0, 1, 2.
    # With impressions, each row counts that many times. Rows without a class count as negative.
    moments: Float64Array
    sample: RowSample | None  # None unless all weights are whole numbers.

    def merge(self, other: "WeightStatistics") -> "WeightStatistics":
        if self.sample is None or other.sample is None:
            return WeightStatistics(self.moments + other.moments, None)
        return WeightStatistics(self.moments + other.moments, self.sample.merge(other.sample))

    @property
    def is_unweighted(self) -> bool:
        row_count, weight_sum, square_sum = self.moments.sum(axis=0)
        return bool(row_count == weight_sum == square_sum)

    @property
    def is_aggregated(self) -> bool:
        """Whether the weights are whole numbers, on rows that were grouped by cells and label."""
        sample = self.sample
        return sample is not None and (_has_one_row_per_label(sample) or _is_underdispersed(sample))


def _has_classes(target: Target) -> bool:
    return target.loss.is_classification and not target.impressions


def collect_weight_statistics(
    target: Target, columns: Sequence[str], threads: int, source: Source
) -> WeightStatistics:
    """Make one pass over `source`. `columns` are those that rows may have been grouped by."""

    def summarize_batch(batch: Batch) -> WeightStatistics:
        batch, _ = drop_excluded_rows(batch, target)
        if not len(batch):
            return empty
        labels = target.read_labels(batch)
        weights = replace(target, impressions=None).read_sample_weights(batch)
        assert weights is not None
        impressions = replace(target, weight=None).read_sample_weights(batch)
        classes = labels.astype(np.intp) * _has_classes(target)
        row_counts = 1 if impressions is None else impressions
        moments = [np.bincount(classes, row_counts * weights**power, 2) for power in range(3)]
        sample = None
        if impressions is None and (weights == np.floor(weights)).all():
            sample = RowSample(compute_row_keys(batch, columns), labels.astype(np.float32))
        return WeightStatistics(np.column_stack(moments), sample)

    empty = WeightStatistics(np.zeros((2, 3)), RowSample.create_empty())
    return reduce(WeightStatistics.merge, map_batches(summarize_batch, source, threads), empty)


def _count_equal_pairs(keys: np.ndarray) -> float:
    _, counts = np.unique(keys, return_counts=True)
    return float((counts * (counts - 1)).sum() / 2)


def _has_one_row_per_label(sample: RowSample) -> bool:
    n_equal = _count_equal_pairs(combine_with_labels(sample.keys, sample.labels))
    n_different = _count_equal_pairs(sample.keys) - n_equal
    has_evidence = n_different >= min(MIN_DIFFERENT_LABEL_PAIRS, max(len(sample) / 4, 1))
    return has_evidence and n_equal <= MAX_EQUAL_LABEL_RATIO * n_different


def _is_underdispersed(sample: RowSample) -> bool:
    """Detect rows that were also grouped by a column that is absent, such as the day."""
    if not np.isin(sample.labels, (0, 1)).all():
        return False
    counter = KeyCounter()
    codes, _ = counter.add(sample.keys)
    is_repeated = counter.counts > 1
    if np.count_nonzero(is_repeated) < MIN_DISPERSION_GROUPS:
        return False
    row_counts = counter.counts[is_repeated]
    positive_counts = np.bincount(codes, sample.labels)[is_repeated]
    rate = positive_counts.sum() / row_counts.sum()
    variance = np.mean((positive_counts - rate * row_counts) ** 2 / row_counts)
    is_balanced = abs(rate - 0.5) < MAX_RATE_IMBALANCE
    return bool(is_balanced and variance < MAX_AGGREGATED_DISPERSION * rate * (1 - rate))


@dataclass(frozen=True, slots=True)
class WeightNormalizer:
    """Replaces the weight column of a batch."""

    target: Target
    class_scales: tuple[float, float]  # The factors for negative and for positive rows.

    @classmethod
    def from_statistics(cls, target: Target, statistics: WeightStatistics) -> "WeightNormalizer":
        row_counts, weight_sums, square_sums = statistics.moments.T
        if not row_counts.all():  # One class, so there is no ratio between classes.
            scale = float(weight_sums.sum() / square_sums.sum())
            return cls(target, (scale, scale))
        scales = row_counts / weight_sums
        scales *= row_counts.sum() / (scales**2 * square_sums).sum()
        return cls(target, (float(scales[0]), float(scales[1])))

    @property
    def logit_shift(self) -> float:
        """What restores the ratio between the classes, if it is added to every logit."""
        negative_scale, positive_scale = self.class_scales
        return math.log(negative_scale / positive_scale)

    def __call__(self, batch: Batch) -> Batch:
        assert self.target.weight is not None
        batch, _ = drop_excluded_rows(batch, self.target)
        if not len(batch):
            return batch
        classes = self.target.read_labels(batch).astype(np.intp) if self.logit_shift else 0
        weights = read_weight_column(batch, self.target.weight) * np.take(
            self.class_scales, classes
        )
        if batch.find_column(self.target.weight) is None:  # Sparse text may omit its weights.
            batch = replace(batch, names=[*batch.names, self.target.weight])
        # Rounding makes equal weights exactly 1, and the result independent of their scale.
        cells = NumberCells(weights.astype(np.float32).astype(np.float64))
        weight_index = batch.get_column_index(self.target.weight)

        def read_column_at(index: int) -> Cells:
            return cells if index == weight_index else batch.read_column_at(index)

        return replace(batch, read_column_at=read_column_at, frame=None, records=None)


class Weighting(NamedTuple):
    """How the weights of one fit or update are used."""

    kind: WeightKind = "auto"  # "auto" if there are no weights, or if all are 1.
    normalizer: WeightNormalizer | None = None
    logit_shift: float = 0.0

    def record_weighting(self, profiled: ProfiledData, other_shift: float) -> ProfiledData:
        """Record the weighting in `profiled`, whose shift becomes this one plus `other_shift`."""
        options = {"weight_kind": self.kind, "weight_shift": self.logit_shift}
        plan = replace(profiled.plan, recorded_options=profiled.plan.recorded_options | options)
        return profiled._replace(plan=plan, logit_shift=self.logit_shift + other_shift)


def choose_weighting(
    target: Target,
    columns: Sequence[str],
    request: TrainingRequest,
    map_shards: Callable[[Callable[[Source], WeightStatistics]], Iterable[WeightStatistics]],
    previous_training: Record | None = None,
) -> Weighting:
    """`target` has a weight column. An update passes the model's `training`, as a few rows show
    neither that they are aggregated nor, if they have one class, the ratio of the classes.
    """
    previous = previous_training or {}
    kind = request.spec.weight_kind
    if kind == "counts":
        return Weighting(kind)
    collect = partial(collect_weight_statistics, target, columns, request.threads)
    statistics = reduce(WeightStatistics.merge, map_shards(collect))
    has_integer_weights = statistics.sample is not None
    if kind == "auto" and has_integer_weights and previous.get("weight_kind") == "counts":
        return Weighting("counts")
    has_both_classes = statistics.moments[:, 0].all()
    default_shift = 0.0 if has_both_classes else previous.get("weight_shift", 0.0)
    if statistics.is_unweighted:
        return Weighting(kind, logit_shift=default_shift)
    if kind == "auto" and statistics.is_aggregated:
        request.observer.on_message("The weights count events, as the rows are grouped by label.")
        return Weighting("counts")
    request.observer.on_message("The weights express importance, so their scale does not matter.")
    normalizer = WeightNormalizer.from_statistics(target, statistics)
    return Weighting("importance", normalizer, normalizer.logit_shift + default_shift)
