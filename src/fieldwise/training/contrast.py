"""The difference between a model's metrics and a baseline's, with a confidence interval.

`training.analysis.paired_metrics` has the method for labeled rows. For a catalogue, the
observations are the contexts.
"""

from typing import Any

from fieldwise.errors import DataError, FieldwiseError
from fieldwise.model.model import Model
from fieldwise.model.top_k import DEFAULT_K, check_k
from fieldwise.model.wrappers import FittedEstimator, unwrap_model
from fieldwise.training.analysis.baselines import BaselineOptions, ScoreScale
from fieldwise.training.differences import (
    DEFAULT_CONFIDENCE,
    DEFAULT_MARGIN,
    MIN_SAMPLE_SIZE,
    Difference,
    DifferenceTest,
    compute_group_differences,
)
from fieldwise.training.evaluation import evaluate
from fieldwise.training.retrieval import RetrievalTask, check_item_arguments


def contrast(
    model: Model | FittedEstimator,
    other: Any,
    data: Any,
    *,
    label: str | None = None,
    weight: str | None = None,
    group: str | None = None,
    k: int = DEFAULT_K,
    items: Any = None,
    exclude: Any = None,
    context_id: str | None = None,
    against_column: str | None = None,
    against_scale: ScoreScale | None = None,
    against_class: Any = None,
    confidence: float = DEFAULT_CONFIDENCE,
    margin: float = DEFAULT_MARGIN,
    n_jobs: int | None = None,
) -> dict[str, dict[str, Any]]:
    """Compare a model with another model, or with another tool's scores, on the same rows.

    Parameters
    ----------
    model : Model or fitted estimator
        The model to judge. It determines how the labels are read.
    other : Model, fitted estimator, array, Series, frame, path or None
        The baseline: a model, or a score for each row as in `against_scores` of `evaluate`. None
        if `against_column` names a column of `data`.
    data : frame, path or stream
        Labeled rows or, with `items`, held-out interactions.
    label : str, optional
        The label column. By default, that of `model`.
    weight : str, optional
        The column of sample weights.
    group : str, optional
        A column, such as the user, within which rows are not independent. It adds the ranking
        metrics of `evaluate`. Rankers, and models with different tasks, have only those.
    k : int
        The cutoff of the ranking metrics.
    items : frame, path or Catalogue, optional
        A catalogue. The metrics are then those of `evaluate_ranking`, and `other` is a model.
    exclude : frame or path, optional
        With `items`: the pairs of a context and an item that are not recommended.
    context_id : str, optional
        With `items`: the column that identifies a context.
    against_column : str, optional
        The column of the scores: in `other` if that is given, and else in `data`.
    against_scale : {"prediction", "raw", "rate", "rank"}, optional
        The scale of the scores, as in `evaluate`.
    against_class : optional
        The class whose probabilities the scores are. By default, the model's positive class.
    confidence : float
        The level of the two-sided intervals.
    margin : float
        The tolerated deterioration of the first metric, as a fraction of the baseline's value.
    n_jobs : int, optional
        The number of threads. By default, the cores that the process may use.

    Returns
    -------
    dict
        For each metric: "model", "other", their "difference", its interval from "low" to "high",
        and a "verdict" on `model`. That is "better" or "worse" if the interval excludes zero, and
        otherwise "unclear". The first metric, which is the loss or else NDCG@k, also has a
        non-inferiority test: "not_worse" is true if the whole interval is within "margin", in the
        metric's units, and if there are "enough_rows" for the interval to be valid.

    Examples
    --------
    >>> import fieldwise
    >>> rows = fieldwise.datasets.make_clicks(2000, fields=3, largest=20)
    >>> model = fieldwise.fit(rows[:1000])
    >>> fieldwise.contrast(model, [0.9] * 1000, rows[1000:])["logloss"]["verdict"]
    'better'
    """
    model = unwrap_model(model)
    if hasattr(type(other), "fit"):  # An estimator, and not scores.
        other = unwrap_model(other, "other")
    if other is None and against_column is None:
        raise FieldwiseError("`other` is None. Give a model, scores or `against_column`.")
    against, scores = (other, None) if isinstance(other, Model) else (None, other)
    check_item_arguments(items, exclude, context_id, weight=weight, group=group)
    if items is None:
        return evaluate(
            model,
            data,
            label=label,
            weight=weight,
            group=group,
            k=k,
            against=against,
            against_scores=scores,
            against_column=against_column,
            against_scale=against_scale,
            against_class=against_class,
            confidence=confidence,
            margin=margin,
            n_jobs=n_jobs,
        )["against"]
    BaselineOptions(against, scores, against_column, against_scale, against_class).reject_scores()
    test = DifferenceTest(confidence, margin)
    check_k(k)
    task = RetrievalTask([model, other], data, items, exclude, context_id=context_id, label=label)
    return test.summarize_differences(_contrast_lists(task, k))


def _contrast_lists(task: RetrievalTask, k: int) -> dict[str, Difference]:
    metrics, other_metrics = (
        task.evaluate_catalogue(catalogue, k).hits.compute_group_values(k)
        for catalogue in task.catalogues
    )
    differences = compute_group_differences(metrics, other_metrics, task.clusters)
    if not differences:
        raise DataError(
            f"{task.table.name} has too few contexts with different ids for a confidence interval. "
            f"Give {MIN_SAMPLE_SIZE} or more."
        )
    return {f"ndcg@{k}": differences[f"ndcg@{k}"]} | differences
