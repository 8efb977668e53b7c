"""The input columns of a model, as scikit-learn counts them, and the importance of each."""

from collections.abc import Sequence

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.data.base.names import NESTING_SEPARATOR
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.model.explanation.variances import estimate_feature_variances
from fieldwise.model.model import Model

# In `Model.training`: the columns of X, if the model has others. X may have a group, or a struct.
COLUMNS_KEY = "input_columns"
MAX_IMPORTANCE_COLUMNS = 1 << 27  # A gigabyte. Only hashed feature ids exceed it.


def list_input_columns(model: Model) -> list[str] | None:
    """Return the columns of a table, or the fields of entries. None if columns are feature ids."""
    encoder = model.encoder
    if encoder.id_fields is not None:
        return None
    columns = list(
        encoder.training_columns
        or [transform.column for transform in encoder.transforms]
        or encoder.field_names
    )
    return list(model.training.get(COLUMNS_KEY, columns))


def _find_feature_ids(encoder: Encoder) -> tuple[Int64Array, Int64Array]:
    """Return the features that encode a column index of a sparse matrix, and those indices."""
    vocabulary = encoder.get_vocabulary()
    has_id = (vocabulary.texts.stops == vocabulary.texts.starts) & (vocabulary.keys >= 0)
    has_id[encoder.feature_starts[:-1]] = False
    return np.flatnonzero(has_id), vocabulary.keys[has_id]


def count_input_columns(model: Model) -> int:
    """For libsvm text, which has no width, count up to the largest id that has a feature."""
    if (columns := list_input_columns(model)) is not None:
        return len(columns)
    _, ids = _find_feature_ids(model.encoder)
    return getattr(model.encoder, "matrix_width", None) or int(ids.max(initial=0)) + 1


def _sum_by_column(encoder: Encoder, variances: Float64Array, names: Sequence[str]) -> Float64Array:
    """A cross counts in full for each of its columns, as it changes with each."""
    indices = {name: index for index, name in enumerate(names)}

    def find_column_index(name: str) -> int:
        while name not in indices and NESTING_SEPARATOR in name:
            name, _, _ = name.rpartition(NESTING_SEPARATOR)
        return indices.get(name, len(names))

    sums = np.zeros(len(names) + 1)  # The last is for the columns that `names` lacks.
    transform_variances = np.bincount(encoder.feature_transforms, variances)
    for transform, variance in zip(encoder.transforms, transform_variances, strict=True):
        sources = [encoder.transforms[index] for index in transform.members] or [transform]
        sums[list({find_column_index(source.column) for source in sources})] += variance
    return sums[:-1]


def compute_column_importances(model: Model) -> Float64Array:
    """Return a value for each input column. Raise AttributeError if the model does not allow it."""
    encoder = model.encoder
    n_columns = count_input_columns(model)
    if not encoder.transforms or n_columns > MAX_IMPORTANCE_COLUMNS:
        raise AttributeError(
            "This model has no feature_importances_, as its feature ids are hashed or imported. "
            "Call model_.importance(X) for those of its fields."
        )
    n_rows = model.training.get("rows", 0) + model.training.get("validation_rows", 0)
    variances = estimate_feature_variances(model.scorer, n_rows)
    if (names := list_input_columns(model)) is not None:
        variances = _sum_by_column(encoder, variances, names)
    else:
        features, ids = _find_feature_ids(encoder)
        is_column = ids < n_columns  # An update from text may have added larger ids.
        sums = np.bincount(ids[is_column], variances[features[is_column]], n_columns)
        variances = sums.astype(np.float64, copy=False)
    deviations = np.sqrt(variances)
    return deviations / (deviations.sum() or 1)
