"""Prepare training data for churn, under which rare and unseen values need different parameters.

The fallback feature of a model with churn serves unseen values, so each rare value gets a feature.
Those features are *tied*: a solver gets rows with the fallback feature in place of them, and
`training.base.unseen` copies its trained parameters to them.
"""

import warnings
from dataclasses import replace

import numpy as np

from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.profiling.rare_values import MAX_RARE_VALUES, RareValues
from fieldwise.errors import FieldwiseWarning
from fieldwise.training.base.churn import Churn, detect_churn
from fieldwise.training.preparation.pipeline import ProfiledData, TrainingData, encode_training_data
from fieldwise.training.preparation.request import TrainingRequest

MAX_TIED_RATIO = 1  # To the other features, so that the model at most doubles in size,
MIN_TIED_LIMIT = 5000  # unless it is small anyway.


def encode_with_churn(request: TrainingRequest, profiled: ProfiledData) -> TrainingData:
    """Like `encode_training_data`. If rare values get features, it encodes the rows again."""
    data = encode_training_data(request, profiled)
    churn = detect_data_churn(data, request)
    tied_values = _select_tied_values(request, profiled, churn)
    if not tied_values:
        return replace(data, churn=churn)
    del data

    encoder = profiled.encoder
    value_counts = [tied_values.get(transform) for transform in encoder.transforms]
    extended = encoder.extend_vocabulary(value_counts, min_count=0)
    vocabulary = extended.get_vocabulary()
    churn = dict(churn)
    for index, transform in enumerate(encoder.transforms):
        if values := tied_values.get(transform):
            start, stop = extended.feature_starts[index : index + 2]
            vocabulary.counts[start] = 0  # The tied features have its counts.
            if len(vocabulary.scales):
                vocabulary.scales[stop - len(values.keys) : stop] = vocabulary.scales[start]
            churn[transform] = replace(churn[transform], n_tied_features=len(values.keys))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FieldwiseWarning)  # The first pass has issued them.
        data = encode_training_data(request, profiled._replace(encoder=extended))
    return replace(data, churn=churn)


def tie_rare_features(data: TrainingData) -> TrainingData:
    """Replace the tied features of the training rows. Call it after crosses are added.

    A cross then has the keys of rare values, and none that would give their labels to unseen ones.
    """
    if not any(new_values.n_tied_features for new_values in data.churn.values()):
        return data
    encoder = data.problem.encoder
    feature_map = np.arange(encoder.n_features, dtype=np.int32)
    for index, transform in enumerate(encoder.transforms):
        if new_values := data.churn.get(transform):
            start, stop = encoder.feature_starts[index : index + 2]
            feature_map[stop - new_values.n_tied_features : stop] = start

    def convert_rows(window: Examples) -> Rows:
        rows = window.rows
        return Rows(rows.n_fields, rows.arrays._replace(features=feature_map[rows.arrays.features]))

    return data.map_rows(encoder, convert_rows, lambda window: window.rows)


def detect_data_churn(data: TrainingData, request: TrainingRequest) -> Churn:
    given_rows = (
        data.validator.examples if data.validator and not data.is_validation_split else None
    )
    return detect_churn(data.problem, request.spec.time_column, given_rows)


def _select_tied_values(
    request: TrainingRequest, profiled: ProfiledData, churn: Churn
) -> RareValues:
    """Select none if the user limited the vocabulary, or if pairs have hashed weights."""
    if request.spec.min_count or request.settings.max_memory or profiled.plan.n_hashed_pairs:
        return {}
    limit = min(MAX_RARE_VALUES, max(MIN_TIED_LIMIT, MAX_TIED_RATIO * profiled.encoder.n_features))
    candidates = [item for item in (profiled.rare_values or {}).items() if item[0] in churn]
    selected = {}
    for transform, values in sorted(candidates, key=lambda item: len(item[1].keys)):
        if (limit := limit - len(values.keys)) >= 0:
            selected[transform] = values
    return selected
