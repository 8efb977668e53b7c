"""Build the input arrays of an exported graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fieldwise.arrays import Int64Array, Tensors
from fieldwise.data.base.batch import Batch
from fieldwise.interop.onnx_adapter import InputValues
from fieldwise.interop.onnx_encoders import create_onnx_adapter
from fieldwise.model.model import Model, strip_for_serving


def onnx_inputs(model: Model, data: Any, *, keys: bool = False) -> Tensors:
    """Return the inputs of the model's exported graph, by name.

    Parameters
    ----------
    model : Model
        The model that was exported.
    data : frame or path
        The rows to score.
    keys : bool, default False
        As it was given to `export_onnx`.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> import onnxruntime
    >>> from fieldwise.interop import export_onnx, onnx_inputs
    >>> export_onnx(model, "clicks.onnx")
    >>> session = onnxruntime.InferenceSession("clicks.onnx")
    >>> len(session.run(["score"], onnx_inputs(model, clicks))[0])
    200
    """
    if keys:
        model = strip_for_serving(model)
    adapter = create_onnx_adapter(model.encoder)

    def read_inputs(batch: Batch) -> dict[str, InputValues]:
        inputs = adapter.read_inputs(batch)
        if (exposures := model.target.read_exposures(batch)) is not None:
            inputs[str(model.target.exposure)] = InputValues(exposures)
        return inputs

    batch_inputs = [
        read_inputs(model.encoder.align_columns(load_batch()))
        for load_batch in model.encoder.open_source(data).iter_batch_loaders()
    ]
    if not batch_inputs:
        return {}
    return {
        name: _concatenate_batches([inputs[name] for inputs in batch_inputs])
        for name in batch_inputs[0]
    }


def _concatenate_batches(batches: Sequence[InputValues]) -> NDArray[Any]:
    values = np.concatenate([batch.values for batch in batches])
    row_lengths = [batch.row_lengths for batch in batches if batch.row_lengths is not None]
    if not row_lengths:
        return values
    return _pad_rows(values, np.concatenate(row_lengths), batches[0].padding)


def _pad_rows(values: NDArray[Any], row_lengths: Int64Array, padding: str | int) -> NDArray[Any]:
    """Convert a ragged array to a matrix."""
    width = int(row_lengths.max(initial=1))
    matrix = np.full((len(row_lengths), width), padding, values.dtype)
    matrix[np.arange(width) < row_lengths[:, None]] = values
    return matrix
