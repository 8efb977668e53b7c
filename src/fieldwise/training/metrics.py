"""Evaluation metrics: the AUC, and the accumulation of a loss's metrics over batches."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fieldwise.arrays import (
    BoolArray,
    Float32Array,
    Float64Array,
    FloatArray,
    Int64Array,
    Tensors,
)
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.target import Target
from fieldwise.losses import EPOCH_METRICS, Loss
from fieldwise.model.top_k import DEFAULT_K
from fieldwise.training.group_metrics import GroupValues, RankedGroups

Record = dict[str, Any]  # JSON-serializable values by name.
AUC_CHUNK_ROWS = 1 << 22  # Positives that are ranked at a time: 32 MiB for each temporary array.


class RankTable:
    """Ranks scores among `sorted_scores`. Every AUC is a weighted mean of these ranks.

    A score's *midrank* is the weight of the lower scores plus half the weight of the equal ones.
    Without `weights`, each score has a weight of 1.
    """

    def __init__(self, sorted_scores: NDArray[Any], weights: Float64Array | None = None) -> None:
        self._sorted_scores = sorted_scores
        self._prefix_sums = None if weights is None else np.concatenate([[0], np.cumsum(weights)])

    @property
    def total_weight(self) -> float:
        if self._prefix_sums is None:
            return len(self._sorted_scores)
        return float(self._prefix_sums[-1])

    def iter_rank_bounds(self, scores: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """Yield the weight below each score, and then the weight below or equal to it."""
        for side in "left", "right":
            counts = np.searchsorted(self._sorted_scores, scores, side)
            yield counts if self._prefix_sums is None else self._prefix_sums[counts]

    def compute_midranks(self, scores: NDArray[Any]) -> Float64Array:
        lower, upper = self.iter_rank_bounds(scores)
        return (lower + upper) / 2


def auc(labels: ArrayLike, scores: ArrayLike, weights: FloatArray | None = None) -> float:
    """Return the probability that a positive has a higher score than a negative.

    Labels above 0 are positive, and a tie counts half. The result is NaN if a class is absent.
    """
    is_positive = np.asarray(labels) > 0
    scores = np.asarray(scores)
    negatives = RankTable(*_select_and_sort(scores, weights, ~is_positive))
    # Sorted queries make the binary searches cache-friendly.
    positive_scores, positive_weights = _select_and_sort(scores, weights, is_positive)
    midrank_sum = 0.0
    for start in range(0, len(positive_scores), AUC_CHUNK_ROWS):
        chunk = slice(start, start + AUC_CHUNK_ROWS)
        for ranks in negatives.iter_rank_bounds(positive_scores[chunk]):
            if positive_weights is not None:
                ranks *= positive_weights[chunk]
            midrank_sum += float(ranks.sum()) / 2
    positive_weight = len(positive_scores) if positive_weights is None else positive_weights.sum()
    pair_weight = float(negatives.total_weight * positive_weight)
    return midrank_sum / pair_weight if pair_weight else float("nan")


def _select_and_sort(
    scores: NDArray[Any], weights: FloatArray | None, mask: BoolArray
) -> tuple[NDArray[Any], Float64Array | None]:
    """Return the scores in `mask` in increasing order, and their weights."""
    selected = scores[mask]
    if weights is None:
        selected.sort()
        return selected, None
    order = np.argsort(selected)
    return selected[order], weights[mask][order].astype(np.float64)


class _AucRows(NamedTuple):
    """What the AUC needs of some rows: 5 bytes a row, or 9 with sample weights."""

    is_positive: BoolArray
    scores: Float32Array
    sample_weights: Float32Array | None

    @property
    def sample_weights_or_ones(self) -> Float32Array:
        if self.sample_weights is None:
            return np.ones(len(self.scores), np.float32)
        return self.sample_weights


class GroupedRows(NamedTuple):
    """What the ranking metrics need of some rows: 28 bytes a row."""

    groups: Int64Array
    labels: Float64Array
    scores: Float64Array
    sample_weights: Float32Array

    @classmethod
    def from_batch(
        cls,
        groups: Int64Array,
        labels: FloatArray,
        scores: FloatArray,
        sample_weights: FloatArray | None,
    ) -> Self:
        """Copy the rows, except those with a sample weight of 0."""
        weights = np.ones(len(labels)) if sample_weights is None else sample_weights
        rows = np.flatnonzero(weights)
        return cls(
            groups[rows],
            labels[rows].astype(np.float64),
            scores[rows].astype(np.float64),
            weights[rows].astype(np.float32),
        )

    def rank_groups(self) -> RankedGroups:
        return RankedGroups(self.groups, self.labels, self.scores)

    def compute_group_values(self, loss: Loss, k: int) -> dict[str, GroupValues]:
        return self.rank_groups().compute_group_values(
            k, self.sample_weights, labels_are_rates=loss.is_classification
        )


class MetricAccumulator:
    """Accumulates batches of rows into the metrics of `loss`.

    It retains every row's score if the loss has an AUC, or if the rows have groups. `k` is the
    cutoff of the ranking metrics, which are the only metrics of a ranking loss.
    """

    def __init__(self, loss: Loss, k: int = DEFAULT_K) -> None:
        self.loss = loss
        self.k = k
        self.n_rows = 0
        self._sums = np.zeros(4)  # Weighted sums of 1, the loss, the label and the prediction.
        self._auc_batches: list[_AucRows] = []
        self._group_batches: list[GroupedRows] = []

    def add(
        self,
        labels: FloatArray,
        scores: FloatArray,
        sample_weights: FloatArray | None = None,
        groups: Int64Array | None = None,
    ) -> None:
        """Add a batch. `scores` precede the inverse link, and a class label may be a click rate.

        `groups` has a key for each row, for the ranking metrics. Pass it with all batches or none.
        """
        self.n_rows += len(labels)
        if groups is not None:
            rows = GroupedRows.from_batch(groups, labels, scores, sample_weights)
            self._group_batches.append(rows)
        if self.loss.is_ranking:
            return
        weights = np.ones(len(labels)) if sample_weights is None else sample_weights
        losses = self.loss.compute_losses(labels, scores)
        predictions = self.loss.link.apply_inverse(np.asarray(scores, np.float64))
        self._sums += [
            np.sum(weights * values, dtype=np.float64)
            for values in (1, losses, labels, predictions)
        ]
        if not self.loss.is_classification:
            return
        if ((labels > 0) & (labels < 1)).any():  # Split each row into a positive and a negative.
            sample_weights = np.concatenate([weights * labels, weights * (1 - labels)])
            labels = np.repeat([1.0, 0.0], len(labels))
            scores = np.tile(scores, 2)
        self._auc_batches.append(
            _AucRows(
                is_positive=labels > 0,
                scores=scores.astype(np.float32),
                sample_weights=None
                if sample_weights is None
                else sample_weights.astype(np.float32),
            )
        )

    def merge(self, other: "MetricAccumulator") -> None:
        """Add the rows of `other`, which has the same loss."""
        self.n_rows += other.n_rows
        self._sums += other._sums
        self._auc_batches += other._auc_batches
        self._group_batches += other._group_batches

    def compute_metrics(self) -> Record:
        """Return the row count and the metrics. An undefined one, such as 0 / 0, is None."""
        metrics: Record = {"rows": self.n_rows}
        if not self.loss.is_ranking:
            metrics |= _replace_undefined(self._compute_row_metrics())
        if self._group_batches:
            group_values = self.merge_grouped_rows().compute_group_values(self.loss, self.k)
            metrics["groups"] = int(np.count_nonzero(group_values[f"ndcg@{self.k}"].weights))
            metrics |= compute_means(group_values)
        return metrics

    def _compute_row_metrics(self) -> dict[str, float]:
        weight_sum, loss_sum, label_sum, prediction_sum = self._sums
        with np.errstate(all="ignore"):
            primary_value, _ = self.loss.compute_primary_metric(loss_sum / weight_sum)
            metrics = {self.loss.primary_metric: primary_value}
            if self.loss.is_classification:
                metrics["auc"] = auc(*self._merge_auc_batches()) if self.n_rows else np.nan
            return metrics | self.loss.compute_summary_metrics(
                weight_sum, loss_sum, label_sum, prediction_sum
            )

    def merge_grouped_rows(self) -> GroupedRows:
        """Return the rows that were added with groups. There must be a batch of them."""
        merged = GroupedRows(*map(np.concatenate, zip(*self._group_batches, strict=True)))
        self._group_batches = [merged]
        return merged

    def _merge_auc_batches(self) -> _AucRows:
        """Replace the batches by their concatenation, so that the rows are in memory only once."""
        batches = self._auc_batches
        sample_weights = None
        if any(batch.sample_weights is not None for batch in batches):
            sample_weights = np.concatenate([batch.sample_weights_or_ones for batch in batches])
        merged = _AucRows(
            is_positive=np.concatenate([batch.is_positive for batch in batches]),
            scores=np.concatenate([batch.scores for batch in batches]),
            sample_weights=sample_weights,
        )
        self._auc_batches = [merged]
        return merged

    def to_tensors(self) -> Tensors:
        """Return the accumulated state, which later calls to `add` do not modify."""
        tensors: Tensors = {"n_rows": np.array([self.n_rows], np.int64), "sums": self._sums.copy()}
        if self._auc_batches:
            rows = self._merge_auc_batches()
            tensors["is_positive"] = rows.is_positive.view(np.uint8)
            tensors["scores"] = rows.scores
            if rows.sample_weights is not None:
                tensors["sample_weights"] = rows.sample_weights
        if self._group_batches:
            columns = self.merge_grouped_rows()._asdict()
            tensors |= {f"grouped_{name}": column for name, column in columns.items()}
        return tensors

    @classmethod
    def from_tensors(cls, loss: Loss, tensors: Tensors) -> Self:
        """Invert `to_tensors`. The tensors are copied, so they may be read-only memory maps."""
        copies = {name: np.array(tensor) for name, tensor in tensors.items()}
        accumulator = cls(loss)
        accumulator.n_rows = int(copies["n_rows"][0])
        accumulator._sums = copies["sums"]
        if "scores" in copies:
            is_positive = copies["is_positive"].view(np.bool_)
            rows = _AucRows(is_positive, copies["scores"], copies.get("sample_weights"))
            accumulator._auc_batches.append(rows)
        if "grouped_scores" in copies:
            columns = (copies[f"grouped_{name}"] for name in GroupedRows._fields)
            accumulator._group_batches.append(GroupedRows(*columns))
        return accumulator


def _replace_undefined(metrics: dict[str, float]) -> Record:
    return {name: float(value) if np.isfinite(value) else None for name, value in metrics.items()}


def compute_means(group_values: dict[str, GroupValues]) -> Record:
    """Return the mean of each metric over the groups, or None if no group has a value."""
    return _replace_undefined({name: values.mean for name, values in group_values.items()})


def get_logit_shift(target: Target) -> float:
    """Return the log of the factor by which training rows underweight the negatives."""
    return target.shift if target.loss.is_classification else 0.0


def reweight_negatives(examples: Examples, factor: float) -> Examples:
    """Multiply the weight of the negatives by `factor`. A label may be a rate."""
    labels = examples.labels
    factors = labels + np.float32(factor) * (1 - labels)
    sample_weights = examples.sample_weights_or_ones * factors
    return Examples(examples.rows, (labels / factors).astype(np.float32), sample_weights)


def accumulate_metrics(
    accumulator: MetricAccumulator, target: Target, examples: Examples, raw_scores: Float64Array
) -> None:
    """Add encoded `examples` and their `raw_scores`, converted to the units of the user's label.

    The classes get the ratio that the model predicts, which undoes any downsampling.
    """
    if logit_shift := get_logit_shift(target):
        examples = reweight_negatives(examples, math.exp(-logit_shift))
    labels = target.restore_labels(examples.labels)
    scores = target.compute_scores(raw_scores)
    sample_weights: FloatArray | None = examples.sample_weights
    if target.exposure:
        exposures, sample_weights = target.restore_exposures(examples.sample_weights_or_ones)
        labels, scores = labels * exposures, scores + np.log(exposures)
    accumulator.add(labels, scores, sample_weights, examples.groups)


def compute_epoch_metrics(
    target: Target, scored_examples: Iterable[tuple[Examples, Float64Array]]
) -> Record:
    """Each element of `scored_examples` has examples and their raw scores."""
    accumulator = MetricAccumulator(target.loss)
    for examples, raw_scores in scored_examples:
        accumulate_metrics(accumulator, target, examples, raw_scores)
    return select_epoch_metrics(accumulator.compute_metrics())


def select_epoch_metrics(metrics: Record) -> Record:
    """Return the metrics that an epoch reports. Early stopping uses the first."""
    return {name: metrics[name] for name in EPOCH_METRICS if name in metrics}
