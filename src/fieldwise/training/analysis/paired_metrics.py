"""The difference between a model's metrics and a baseline's on the same rows, and its variance.

Their errors are correlated, so the difference has far less variance than either metric. Each
metric is a smooth function of means over rows, so its variance follows from each row's influence
on it. For the AUC, this is the method of DeLong et al. (Biometrics, 1988). A ranking metric is a
mean over groups, so those are its observations.

An *event* is one independent observation. A row with n impressions is n events, whereas a row with
a large sample weight is one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.losses import Loss
from fieldwise.training.analysis.scored_rows import ScoredRows
from fieldwise.training.differences import (
    MIN_RELIABLE_GROUPS,
    MIN_SAMPLE_SIZE,
    Difference,
    compute_group_differences,
    compute_standard_error,
)
from fieldwise.training.metrics import GroupedRows, RankTable

# With less data, the losses that a model rarely incurs are missing, and the interval is too narrow.
MIN_RELIABLE_EVENTS = 100
MIN_RELIABLE_CLASS_EVENTS = 10

_Estimate = tuple[float, Float64Array]  # A metric, and each row's influence per unit of weight.


def _split_click_rates(rows: ScoredRows) -> ScoredRows:
    """Replace each row of impressions by one of its positive events and one of its negative."""
    positives, negatives = (
        replace(
            rows,
            labels=np.full(len(rows), label),
            sample_weights=rows.sample_weights_or_ones * fractions,
            impressions=rows.impressions_or_ones * fractions,
        )
        for label, fractions in ((1.0, rows.labels), (0.0, 1 - rows.labels))
    )
    return ScoredRows.concat([positives, negatives])


def _compute_placements(
    scores: Float64Array, weights: Float64Array | None, rows: Int64Array, sorted_rows: Int64Array
) -> Float64Array:
    """Return the midrank of each of `rows` among `sorted_rows`, as a fraction of their weight."""
    table = RankTable(scores[sorted_rows], None if weights is None else weights[sorted_rows])
    return table.compute_midranks(scores[rows]) / table.total_weight


@dataclass(frozen=True, eq=False)
class Events:
    """Rows of positive weight, each of which stands for `impressions` events with one label."""

    loss: Loss
    rows: ScoredRows

    @classmethod
    def from_rows(cls, loss: Loss, rows: ScoredRows) -> "Events":
        if rows.impressions is not None:
            rows = _split_click_rates(rows)
        return cls(loss, rows.drop_zero_weights())

    @cached_property
    def _group_indices(self) -> Int64Array | None:
        groups = self.rows.groups
        return None if groups is None else np.unique(groups, return_inverse=True)[1]

    @cached_property
    def sample_size(self) -> float:
        """The number of independent observations. Events in a group are not independent."""
        if self._group_indices is None:
            return float(self.rows.impressions_or_ones.sum())
        return float(self._group_indices.max(initial=-1) + 1)

    @cached_property
    def _min_class_count(self) -> float:
        """Infinite for a loss without classes."""
        if not self.loss.is_classification:
            return np.inf
        counts, labels = self.rows.impressions_or_ones, self.rows.labels
        return float(min((counts * labels).sum(), (counts * (1 - labels)).sum()))

    @property
    def _supports_normal_approximation(self) -> bool:
        return bool(
            self.rows.impressions_or_ones.sum() >= MIN_RELIABLE_EVENTS
            and self._min_class_count >= MIN_RELIABLE_CLASS_EVENTS
            and self.sample_size >= MIN_RELIABLE_GROUPS
        )

    def compare_losses(self) -> dict[str, Difference]:
        """Return the primary metric, or nothing if there are too few events for a variance."""
        if self.sample_size < MIN_SAMPLE_SIZE:
            return {}
        difference = self._compare(self._estimate_primary_metric, higher_is_better=False)
        return {self.loss.primary_metric: difference}

    def compare_aucs(self) -> dict[str, Difference]:
        """Return the AUC, or nothing unless both classes are present."""
        has_both_classes = self.loss.is_classification and self._min_class_count > 0
        if self.sample_size < MIN_SAMPLE_SIZE or not has_both_classes:
            return {}
        return {"auc": self._compare(self._estimate_auc, higher_is_better=True)}

    def _compare(
        self, estimate_metric: Callable[[Float64Array], _Estimate], *, higher_is_better: bool
    ) -> Difference:
        rows = self.rows
        assert rows.baseline_scores is not None
        value, influences = estimate_metric(rows.scores)
        other_value, other_influences = estimate_metric(rows.baseline_scores)
        influences -= other_influences
        influences *= rows.sample_weights_or_ones  # Now of all the events of a row.
        if self._group_indices is None:
            square_sum = (influences**2 / rows.impressions_or_ones).sum()
        else:
            square_sum = (np.bincount(self._group_indices, influences) ** 2).sum()
        return Difference(
            value=value,
            other_value=other_value,
            standard_error=compute_standard_error(square_sum, self.sample_size),
            higher_is_better=higher_is_better,
            supports_normal_approximation=self._supports_normal_approximation,
        )

    def _estimate_primary_metric(self, scores: Float64Array) -> _Estimate:
        losses = self.loss.compute_losses(self.rows.labels, scores)
        mean_loss = float(np.average(losses, weights=self.rows.sample_weights))
        value, derivative = self.loss.compute_primary_metric(mean_loss)
        return value, (losses - mean_loss) * (derivative / self.rows.sample_weights_or_ones.sum())

    def _estimate_auc(self, scores: Float64Array) -> _Estimate:
        """Use DeLong's placement values: the fraction of an event's pairs in the correct order."""
        weights = self.rows.sample_weights
        positives, negatives = (
            rows[np.argsort(scores[rows])]
            for rows in (np.flatnonzero(self.rows.labels == label) for label in (1, 0))
        )
        influences = np.empty(len(scores))
        influences[positives] = _compute_placements(scores, weights, positives, negatives)
        influences[negatives] = 1 - _compute_placements(scores, weights, negatives, positives)
        weights = self.rows.sample_weights_or_ones
        value = float(np.average(influences[positives], weights=weights[positives]))
        influences -= value
        for class_rows in positives, negatives:
            influences[class_rows] /= weights[class_rows].sum()
        return value, influences


def compare_rankings(loss: Loss, rows: ScoredRows, k: int) -> dict[str, Difference]:
    """Return the ranking metrics that enough groups have."""
    if rows.groups is None:
        return {}
    assert rows.baseline_scores is not None
    metrics, other_metrics = (
        GroupedRows.from_batch(
            rows.groups, rows.labels, scores, rows.sample_weights
        ).compute_group_values(loss, k)
        for scores in (rows.scores, rows.baseline_scores)
    )
    return compute_group_differences(metrics, other_metrics)


def compare_rows(
    loss: Loss, rows: ScoredRows, k: int, *, has_common_loss: bool
) -> dict[str, Difference]:
    """Return the metrics that have a variance. The first is the loss, or else NDCG@k."""
    differences = {}
    if has_common_loss:
        events = Events.from_rows(loss, rows)
        differences = events.compare_losses() | events.compare_aucs()
    return differences | compare_rankings(loss, rows, k)
