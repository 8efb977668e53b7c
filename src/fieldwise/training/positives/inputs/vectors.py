"""Learn the projections of a log's vector columns, by telling its pairs from random ones."""

from collections.abc import Sequence

import numpy as np

from fieldwise.data.base.batch import Source
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.encoding.vocabulary import ValueCounts
from fieldwise.data.profiling.profile import Profile
from fieldwise.losses import LOGISTIC
from fieldwise.model.pooling import filter_entries
from fieldwise.training.positives.inputs.log import (
    CONTEXT_FIELD,
    FIELD_NAMES,
    ITEM_FIELD,
    extract_ids,
    find_last_indices,
    get_feature_range,
)
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.vectors.learning import learn_projections, sample_vectors
from fieldwise.training.preparation.vectors.sampling import VectorSample

N_NEGATIVES = 2  # For each positive. More take time, and hardly change the components.


def _join_rows(left: Rows, right: Rows) -> Rows:
    """Return sparse rows with the entries of both arguments, which have the same length."""
    interleaved_order = np.arange(2 * len(left)).reshape(2, -1).T.ravel()
    arrays = Rows.concat([left, right]).take(interleaved_order).arrays
    return Rows(left.n_fields, arrays._replace(offsets=arrays.offsets[::2].copy()))


def learn_log_projections(
    request: TrainingRequest,
    source: Source,
    profile: Profile,
    transforms: Sequence[ColumnTransform],
    value_counts: Sequence[ValueCounts | None],
) -> list[ColumnTransform]:
    """Negatives are uniform over the items, so that a component can also predict popularity."""
    encoder, sample = sample_vectors(request, profile, transforms, value_counts, 0, [source])
    rows = sample.examples.rows
    n_positives = len(rows)
    ids = extract_ids(rows, get_feature_range(encoder, profile.target.item_columns[0]))
    # Each row of the fallback feature has another item.
    candidates = np.union1d(find_last_indices(ids), np.flatnonzero(ids == 0))
    negatives = np.random.default_rng(request.settings.seed).choice(
        candidates, N_NEGATIVES * n_positives
    )
    rows_by_field = {
        CONTEXT_FIELD: np.tile(np.arange(n_positives), 1 + N_NEGATIVES),
        ITEM_FIELD: np.append(np.arange(n_positives), negatives),
    }
    contexts, items = (
        filter_entries(rows, rows.arrays.fields == field).take(indices)
        for field, indices in rows_by_field.items()
    )
    labels = (np.arange(len(contexts)) < n_positives).astype(np.float32)
    weights = sample.examples.sample_weights_or_ones[rows_by_field[CONTEXT_FIELD]]
    fields = [FIELD_NAMES.index(item.field) for item in transforms if item.is_vector]
    vectors = [
        column._replace(codes=column.codes[rows_by_field[field]])
        for column, field in zip(sample.vectors, fields, strict=True)
    ]
    pairs = VectorSample(Examples(_join_rows(contexts, items), labels, weights), vectors)
    return learn_projections(encoder, pairs, LOGISTIC, request.settings.seed)
