"""The `score` of an estimator whose arguments may be columns of a file or of a stream."""

from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.data.base.batch import Source
from fieldwise.data.caching.source import open_scored_source
from fieldwise.data.profiling.profile import read_first_batch
from fieldwise.errors import DataError
from fieldwise.estimators.arguments import TargetColumns
from fieldwise.model.model import Model
from fieldwise.training.evaluation import evaluate, iter_labeled_scores


def replace_weight_columns(model: Model, impressions: str | None = None) -> Model:
    """Only a call's arguments determine whether its rows have weights or impressions."""
    return replace(model, target=replace(model.target, weight=None, impressions=impressions))


def read_labels_and_scores(
    model: Model, source: Source, columns: TargetColumns, n_jobs: int | None
) -> list[Any]:
    """Return the labels, the scores and the sample weights (or None), from one pass."""
    model = replace_weight_columns(model)
    batches = iter_labeled_scores(model, source, columns.label, columns.weight, n_jobs)
    chunk_lists = zip(*(arrays for _, *arrays in batches), strict=True)
    return [None if chunks[0] is None else np.concatenate(chunks) for chunks in chunk_lists]


def score_classifier(
    model: Model, source: Source, columns: TargetColumns, n_jobs: int | None
) -> float:
    """Return the accuracy, or with impressions D² of the log loss.

    Accuracy would not tell models of click rates apart, as nearly every rate is below a half.
    """
    impressions = columns.impressions
    if impressions is None and model.target.impressions:
        source = open_scored_source(model.encoder.open_source(source))
        impressions = _find_impressions_column(model, source, str(columns.label))
    if impressions is None:
        labels, scores, weights = read_labels_and_scores(model, source, columns, n_jobs)
        return float(np.average(labels == (scores > 0), weights=weights))
    model = replace_weight_columns(model, impressions)
    metrics = evaluate(model, source, label=columns.label, weight=columns.weight, n_jobs=n_jobs)
    entropy = metrics["normalized_entropy"]
    return np.nan if entropy is None else float(1 - entropy)


def _find_impressions_column(model: Model, source: Source, label: str) -> str | None:
    """Return the model's column if `source` has it, or None if each row is one impression."""
    align_columns = model.encoder.align_columns
    column = str(model.target.impressions)
    if align_columns(read_first_batch(source)).find_column(column) is not None:
        return column
    batches = (align_columns(load_batch()) for load_batch in source.iter_batch_loaders())
    if any(len(batch) and (batch.read_numbers(label) > 1).any() for batch in batches):
        raise DataError(
            "`y` counts clicks, but `score` has no `impressions`. Pass them. For cross-validation, "
            "pass `impressions` to `fit` as the name of a column of `X`, or call "
            "sklearn.set_config(enable_metadata_routing=True)."
        )
    return None
