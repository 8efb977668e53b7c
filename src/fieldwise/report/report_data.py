"""Compute everything that the report shows, in one pass over the held-out rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.arrays import Int64Array
from fieldwise.data.base.batch import Batch
from fieldwise.data.encoding.encoder import MISSING_NAME, Encoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.errors import DataError
from fieldwise.losses import Loss
from fieldwise.model.explanation.field_values import MEMBER_SEPARATOR
from fieldwise.model.explanation.frames import ImportanceAccumulator, accumulate_importance
from fieldwise.model.model import Model
from fieldwise.model.top_k import DEFAULT_K
from fieldwise.report.identifiers import is_id_like
from fieldwise.report.item_join import iter_joined_batches
from fieldwise.report.ranking_results import (
    RankingResults,
    compute_group_results,
    compute_list_results,
)
from fieldwise.report.sorted_predictions import SortedPredictions
from fieldwise.training.analysis.baselines import BaselineOptions
from fieldwise.training.analysis.collector import RowCollector, open_baseline
from fieldwise.training.analysis.scored_rows import ScoredRows
from fieldwise.training.differences import DEFAULT_CONFIDENCE, DEFAULT_MARGIN, DifferenceTest
from fieldwise.training.evaluation import iter_labeled_scores, read_group_keys
from fieldwise.training.metrics import MetricAccumulator
from fieldwise.training.retrieval import RetrievalTask

IMPORTANCE_SAMPLE_ROWS = 20_000  # A sample this large gives importances to within a few percent.
MAX_FREQUENT_VALUES = 4  # They fit on one line of the table of columns.
MIN_SHOWN_FRACTION = 0.01  # Of a column's entries. A rarer value may identify someone.
DRIFT_THRESHOLD = 0.1  # A larger excess in a column's fraction of unseen values gets a warning.


@dataclass(frozen=True, slots=True)
class TransformSummary:
    """A row of the report's table of columns."""

    name: str
    field: str
    treatment: str
    is_binned: bool
    is_cross: bool
    n_features: int  # Without the fallback feature.
    frequent_values: list[str]  # The most frequent in the report's rows.
    has_hidden_values: bool  # The column is id-like, or the model has only keys.
    # Of rare or unseen values or combinations; for the bins of a column, of missing values.
    unseen_fraction: float | None
    expected_unseen_fraction: float | None  # As estimated from the training counts.

    @property
    def has_drifted(self) -> bool:
        if self.unseen_fraction is None or self.expected_unseen_fraction is None:
            return False
        return self.unseen_fraction > self.expected_unseen_fraction + DRIFT_THRESHOLD


@dataclass(frozen=True, eq=False)
class ReportData:
    metrics: dict[str, Any]
    importance: ImportanceAccumulator
    transforms: list[TransformSummary]
    ranking: RankingResults | None
    # None if only the order of the scores is measured.
    sorted_predictions: SortedPredictions | None = None
    # The fraction by which the primary metric is below that of the best constant prediction.
    relative_improvement: float | None = None
    # Of the baseline, if there is one and it has predictions.
    other_predictions: SortedPredictions | None = None


class _RowReservoir:
    """A uniform sample of a stream of rows: the `capacity` rows with the lowest random keys."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rng = np.random.default_rng(0)  # The same input gives the same report.
        self._sort_keys = np.empty(0)
        self._chunks: list[Rows] = []  # At most one.

    def add_rows(self, rows: Rows) -> None:
        sort_keys = np.concatenate([self._sort_keys, self._rng.random(len(rows))])
        kept_indices = np.argsort(sort_keys)[: self._capacity]
        self._chunks = [Rows.concat([*self._chunks, rows]).take(kept_indices)]
        self._sort_keys = sort_keys[kept_indices]

    @property
    def rows(self) -> Rows:
        return self._chunks[0]


def _format_member_feature(encoder: Encoder, transform_index: int, feature: int) -> str:
    if not encoder.transforms[transform_index].is_binned:
        return encoder.get_feature_names(np.array([feature]))[0]
    bin_number = feature - encoder.feature_starts[transform_index]
    return f"bin {bin_number}" if bin_number else MISSING_NAME


def _format_combinations(
    encoder: Encoder, cross_index: int, features: Int64Array, sample_rows: Rows
) -> list[str]:
    """Return the members' values for each of a cross's `features` that occurs in `sample_rows`.

    The encoder stores only a hash of each combination, so the values must come from a row.
    """
    entry_features = sample_rows.arrays.features
    entry_transforms = encoder.feature_transforms[entry_features]
    # A cross and each of its members have exactly one entry in every row.
    cross_features, row_indices = np.unique(
        entry_features[entry_transforms == cross_index], return_index=True
    )
    features = features[np.isin(features, cross_features)]
    row_indices = row_indices[np.searchsorted(cross_features, features)]
    member_values = [
        [
            _format_member_feature(encoder, index, feature)
            for feature in entry_features[entry_transforms == index][row_indices].tolist()
        ]
        for index in encoder.transforms[cross_index].members
    ]
    return [MEMBER_SEPARATOR.join(values) for values in zip(*member_values, strict=True)]


def _summarize_transform(
    encoder: Encoder,
    transform_index: int,
    feature_counts: Int64Array,
    sample_rows: Rows,
    *,
    show_ids: bool,
) -> TransformSummary:
    """`feature_counts` has the occurrences of each of the encoder's features in all rows."""
    transform = encoder.transforms[transform_index]
    start, stop = encoder.feature_starts[transform_index : transform_index + 2].tolist()
    frequent_values = []
    has_hidden_values = False
    unseen_fraction = None
    if encoder.has_vocabulary:
        fallback_count = feature_counts[start]
        start += 1  # Skip the fallback feature.
        value_counts = feature_counts[start:stop]
        if total_count := fallback_count + value_counts.sum():
            unseen_fraction = float(fallback_count / total_count)
        has_hidden_values = transform.is_counted and (
            not encoder.get_vocabulary().has_texts
            or (not show_ids and is_id_like(encoder, transform_index))
        )
        if transform.is_counted and not has_hidden_values:
            min_count = 0 if show_ids else MIN_SHOWN_FRACTION * total_count
            top_indices = np.argsort(-value_counts, kind="stable")[:MAX_FREQUENT_VALUES]
            features = start + top_indices[value_counts[top_indices] > min_count]
            if transform.is_cross:
                frequent_values = _format_combinations(
                    encoder, transform_index, features, sample_rows
                )
            else:
                frequent_values = encoder.get_feature_names(features)
    return TransformSummary(
        name=transform.name,
        field=transform.field,
        treatment=transform.kind,
        is_binned=transform.is_binned,
        is_cross=transform.is_cross,
        n_features=stop - start,
        frequent_values=frequent_values,
        has_hidden_values=has_hidden_values,
        unseen_fraction=unseen_fraction,
        expected_unseen_fraction=encoder.estimate_unseen_fraction(transform_index),
    )


def _compute_relative_improvement(
    loss: Loss, metrics: dict[str, Any], rows: ScoredRows
) -> float | None:
    """Return `ReportData.relative_improvement`, or None if a constant predicts the labels."""
    if loss.is_classification:
        # The initial score of a classifier is smoothed, whereas this ratio uses the exact rate.
        ratio = metrics["normalized_entropy"]
        return None if ratio is None else 1 - ratio
    labels, sample_weights = rows.labels, rows.sample_weights_or_ones
    if not np.ptp(labels):
        return None
    # With exposures, the constant is a rate.
    offsets = np.zeros(len(rows)) if rows.log_exposures is None else rows.log_exposures
    mean_label = float(np.average(labels, weights=sample_weights))
    scores = offsets + loss.compute_bias_correction(offsets, sample_weights, mean_label)
    mean_loss = np.average(loss.compute_losses(labels, scores), weights=sample_weights)
    constant_metric, _ = loss.compute_primary_metric(float(mean_loss))
    return 1 - metrics[loss.primary_metric] / constant_metric if constant_metric else None


class _FeatureAccumulator:
    """Counts the features of raw rows, and samples the rows. It needs no labels."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._feature_counts = np.zeros(model.encoder.n_features, np.int64)
        self._reservoir = _RowReservoir(IMPORTANCE_SAMPLE_ROWS)

    def add_batch(self, batch: Batch) -> None:
        rows = self._model.encoder.encode(batch)
        np.add.at(self._feature_counts, rows.arrays.features, 1)
        self._reservoir.add_rows(rows)

    def compute_importance(self) -> ImportanceAccumulator:
        return accumulate_importance(self._model.decomposer, lambda: [self._reservoir.rows])

    def summarize_transforms(self, *, show_ids: bool) -> list[TransformSummary]:
        encoder = self._model.encoder
        return [
            _summarize_transform(
                encoder, index, self._feature_counts, self._reservoir.rows, show_ids=show_ids
            )
            for index in range(len(encoder.transforms))
        ]


def _sort_predictions(loss: Loss, rows: ScoredRows) -> SortedPredictions:
    sample_weights = rows.sample_weights_or_ones
    order = np.argsort(-rows.scores)
    order = order[sample_weights[order] > 0]
    predictions = loss.link.apply_inverse(rows.scores)
    return SortedPredictions(predictions[order], rows.labels[order], sample_weights[order])


def compute_report_data(
    model: Model,
    data: Any,
    against: BaselineOptions | None = None,
    *,
    label: str | None = None,
    weight: str | None = None,
    group: str | None = None,
    k: int = DEFAULT_K,
    n_jobs: int | None = None,
    show_ids: bool = False,
) -> ReportData:
    """Measure `model`, and any baseline, on labeled rows. A ranker requires `group`."""
    loss = model.target.loss
    options = against or BaselineOptions()
    baseline, data = open_baseline(
        model, data, options, iter_labeled_scores, label=label, group=group, n_jobs=n_jobs
    )
    test = DifferenceTest(DEFAULT_CONFIDENCE, DEFAULT_MARGIN)
    collector = RowCollector(model, k, test, baseline, retains_rows=True)
    metric_accumulator = MetricAccumulator(loss, k)
    features = _FeatureAccumulator(model)
    scored_batches = iter_labeled_scores(model, data, label, weight, n_jobs)
    for batch, labels, scores, sample_weights in scored_batches:
        groups = read_group_keys(batch, group) if group else None
        metric_accumulator.add(labels, scores, sample_weights, groups)
        collector.add_batch(batch, ScoredRows(labels, scores, sample_weights, groups))
        features.add_batch(batch)

    rows = collector.rows
    if not rows.sample_weights_or_ones.any():
        raise DataError("Every row has a sample weight of zero. Check the weight column.")
    metrics = metric_accumulator.compute_metrics() | collector.compute_results()
    sorted_predictions = other_predictions = improvement = None
    if not loss.is_ranking:
        sorted_predictions = _sort_predictions(loss, rows)
        improvement = _compute_relative_improvement(loss, metrics, rows.drop_zero_weights())
    if baseline and baseline.has_common_loss and rows.baseline_scores is not None:
        other_predictions = _sort_predictions(loss, replace(rows, scores=rows.baseline_scores))
    return ReportData(
        metrics=metrics,
        importance=features.compute_importance(),
        transforms=features.summarize_transforms(show_ids=show_ids),
        ranking=compute_group_results(rows, loss, k) if group else None,
        sorted_predictions=sorted_predictions,
        relative_improvement=improvement,
        other_predictions=other_predictions,
    )


def compute_retrieval_report_data(
    model: Model, task: RetrievalTask, k: int, *, show_ids: bool
) -> ReportData:
    """Measure the top `k` items of `model`, which is the first model of `task`."""
    ranking = compute_list_results(task, k)
    features = _FeatureAccumulator(model)
    for batch in iter_joined_batches(task, model.encoder.required_columns):
        features.add_batch(batch)
    return ReportData(
        metrics={"rows": len(task.table)},
        importance=features.compute_importance(),
        transforms=features.summarize_transforms(show_ids=show_ids),
        ranking=ranking,
    )
