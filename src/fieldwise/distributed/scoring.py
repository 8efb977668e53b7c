"""Score a Ray dataset in batches."""

from typing import Any

import pyarrow as pa
import ray
import ray.data

from fieldwise.distributed.inputs.ray_types import convert_block
from fieldwise.errors import DataError, FieldwiseError, quote_value
from fieldwise.model.model import Model

DEFAULT_BATCH_SIZE = 65_536  # Rows. Large enough to amortize the overhead of each call.


# The model that this process last scored with, by the id of its object reference.
_models_by_id: dict[str, Model] = {}


def _load_model(model_ref: Any) -> Model:
    if model_ref.hex() not in _models_by_id:
        _models_by_id.clear()
        _models_by_id[model_ref.hex()] = ray.get(model_ref)
    return _models_by_id[model_ref.hex()]


def _append_predictions(batch: pa.Table, model_ref: Any, column: str) -> pa.Table:
    if column in batch.column_names:
        raise DataError(
            f"The dataset already has a column {quote_value(column)}. "
            "Pass another name as `column`."
        )
    predictions = _load_model(model_ref).predict(convert_block(batch), n_jobs=1)
    return batch.append_column(column, pa.array(predictions))


def predict(
    model: Model,
    dataset: ray.data.Dataset,
    column: str = "score",
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> ray.data.Dataset:
    """Return a lazy dataset: `dataset` with the results of `model.predict` appended as `column`.

    Parameters
    ----------
    model : Model
        The model. Each process that scores holds one copy.
    dataset : ray.data.Dataset
        The rows, with the model's columns.
    column : str
        The name of the new column.
    batch_size : int
        The number of rows that are scored in one call.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> import ray.data
    >>> from fieldwise import distributed
    >>> with distributed.connect():
    ...     scored = distributed.predict(model, ray.data.from_arrow(clicks.to_arrow()))
    ...     print(list(scored.take(1)[0]))
    ['label', 'c0', 'c1', 'score']
    """
    if not isinstance(dataset, ray.data.Dataset):
        raise FieldwiseError(
            f"dataset has type {type(dataset).__name__}. Pass a Ray dataset, or use model.predict."
        )
    # Tasks, because Ray may fail to restart an actor whose arguments are in the object store.
    return dataset.map_batches(
        _append_predictions,  # type: ignore[arg-type]  # Its annotation omits `fn_args`.
        fn_args=(ray.put(model), column),
        batch_size=batch_size,
        batch_format="pyarrow",
    )
