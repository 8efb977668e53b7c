"""Evaluate a model on labeled data."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.data.base.batch import Batch
from fieldwise.errors import DataError, FieldwiseError
from fieldwise.model.model import Model
from fieldwise.model.top_k import DEFAULT_K, check_k
from fieldwise.model.wrappers import FittedEstimator, unwrap_model
from fieldwise.training.analysis.baselines import BaselineOptions, ScoreScale
from fieldwise.training.analysis.collector import RowCollector, open_baseline
from fieldwise.training.analysis.scored_rows import ScoredRows
from fieldwise.training.analysis.segments import SegmentColumns
from fieldwise.training.differences import DEFAULT_CONFIDENCE, DEFAULT_MARGIN, DifferenceTest
from fieldwise.training.metrics import MetricAccumulator


def iter_labeled_scores(
    model: Model,
    data: Any,
    label: str | None = None,
    weight: str | None = None,
    n_jobs: int | None = None,
) -> Iterator[tuple[Batch, Float64Array, Float64Array, Float64Array | None]]:
    """Yield (batch, labels, scores, sample_weights) for each batch that has rows.

    `label` and `weight` override the model's column names. Scores precede the inverse link, and
    include the logarithm of any exposure.
    """
    target = replace(model.target, column=label or model.target.column)
    has_rows = False
    for batch, raw_scores in model.score_batches(data, n_jobs):
        if not len(batch):
            continue
        has_rows = True
        weight_target = replace(target, weight=weight) if weight else target.adapt_to_batch(batch)
        labels = target.read_labels(batch)
        sample_weights = weight_target.read_sample_weights(batch)
        scores = target.compute_scores(raw_scores)
        if (exposures := target.read_exposures(batch)) is not None:
            # A row without exposure has a sample weight of 0, so any finite score will do.
            scores = scores + np.log(np.where(exposures > 0, exposures, target.exposure_scale))
        yield batch, labels, scores, sample_weights
    if not has_rows:
        source_name = getattr(data, "name", "The data")
        raise DataError(f"{source_name} has no rows. Check the step that wrote it.")


def read_group_keys(batch: Batch, column: str) -> Int64Array:
    """Return the key of each row's value in the column that `group` names."""
    return batch.read_scalars(column).compute_keys(numeric_keys=False)


def resolve_group(group: str | None, *models: Model) -> str | None:
    """Return `group`, or else the group column of a model of slates. A ranker requires one."""
    group = next(filter(None, [group, *(model.target.group for model in models)]), None)
    if group is None and any(model.target.loss.is_ranking for model in models):
        raise FieldwiseError(
            "A model that was trained on positives has only ranking metrics. Give the catalogue "
            "with `evaluate_ranking(items=...)`, or the column of labeled slates as `group`."
        )
    return group


def evaluate(
    model: Model | FittedEstimator,
    data: Any,
    *,
    label: str | None = None,
    weight: str | None = None,
    group: str | None = None,
    k: int = DEFAULT_K,
    by: SegmentColumns = None,
    against: Model | FittedEstimator | None = None,
    against_scores: Any = None,
    against_column: str | None = None,
    against_scale: ScoreScale | None = None,
    against_class: Any = None,
    confidence: float = DEFAULT_CONFIDENCE,
    margin: float = DEFAULT_MARGIN,
    n_jobs: int | None = None,
) -> dict[str, Any]:
    """Return a model's metrics on labeled rows: overall, by segment, and against a baseline.

    Parameters
    ----------
    model : Model or fitted estimator
        The model to evaluate.
    data : frame, path or stream
        Rows that have the model's columns and its label.
    label : str, optional
        The label column. By default, that of training.
    weight : str, optional
        The column of sample weights. By default, that of training if `data` has it.
    group : str, optional
        Adds NDCG@k, MRR, MAP@k and the AUC within the groups of this column. A ranker has only
        those, and its `group` defaults to that of its training.
    k : int
        The cutoff of the ranking metrics.
    by : str or list of str, optional
        Adds `segments`: the metrics for each value of a column, or each combination of several.
        Numbers and times with many values are binned. A suffix selects the segments, as in
        `"time.hour"`, `"price.bins=5"`, `"age.edges=18/65"`, `"age.values"` and `"user.seen"`.
    against : Model or fitted estimator, optional
        A baseline. Adds the result of `contrast` as `against`, overall and in each segment.
    against_scores : array, Series, frame or path, optional
        Another tool's score for each row of `data`, in order, as the baseline.
    against_column : str, optional
        The column of those scores: in `against_scores` if that is given, and else in `data`.
    against_scale : {"prediction", "raw", "rate", "rank"}, optional
        Whether those scores are predictions (the default), precede the inverse link as logits do,
        are predictions for one unit of exposure, or only order the rows of a `group`.
    against_class : optional
        The class whose probabilities those scores are. By default, the model's positive class.
    confidence : float
        The level of the intervals of the differences.
    margin : float
        The deterioration that "not_worse" tolerates, as a fraction of the baseline's metric.
    n_jobs : int, optional
        The number of threads. By default, the cores that the process may use.

    Returns
    -------
    dict
        The metrics by name, as JSON-serializable values. An undefined metric is None.

    Examples
    --------
    >>> import fieldwise
    >>> rows = fieldwise.datasets.make_clicks(2000, fields=3, largest=20)
    >>> model = fieldwise.fit(rows[:1000])
    >>> metrics = fieldwise.evaluate(model, rows[1000:], by="c0", against_scores=[0.9] * 1000)
    >>> metrics["rows"], metrics["against"]["logloss"]["verdict"]
    (1000, 'better')
    """
    model = unwrap_model(model)
    against = None if against is None else unwrap_model(against, "against")
    check_k(k)
    test = DifferenceTest(confidence, margin)
    options = BaselineOptions(against, against_scores, against_column, against_scale, against_class)
    group = resolve_group(group, model, against or model)
    baseline, data = open_baseline(
        model, data, options, iter_labeled_scores, label=label, group=group, n_jobs=n_jobs
    )
    overall = MetricAccumulator(model.target.loss, k)
    collector = RowCollector(model, k, test, baseline, by)
    scored_batches = iter_labeled_scores(model, data, label, weight, n_jobs)
    for batch, labels, scores, sample_weights in scored_batches:
        groups = read_group_keys(batch, group) if group else None
        overall.add(labels, scores, sample_weights, groups)
        collector.add_batch(batch, ScoredRows(labels, scores, sample_weights, groups))
    return overall.compute_metrics() | collector.compute_results()
