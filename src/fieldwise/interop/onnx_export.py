"""Write a model, with its encoder, as one ONNX file."""

import numpy as np

from fieldwise.arrays import Tensors
from fieldwise.data.base.batch import make_unique_name
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.errors import FieldwiseError
from fieldwise.interop.onnx_encoders import create_onnx_adapter
from fieldwise.locations.paths import PathOrUrl, parse_location
from fieldwise.model.model import Model, strip_for_serving
from fieldwise.model.quantization import Bits, quantize_parameters
from fieldwise.system import atomic_write, format_bytes

MAX_FILE_BYTES = 2**31 - 1  # The size limit of a protocol buffer.
BYTES_PER_KEY = 40  # A high estimate of a key's size in the graph, excluding text and weights.


def export_onnx(model: Model, path: PathOrUrl, bits: Bits = 32, *, keys: bool = False) -> None:
    """Write a graph from raw columns to `score`. docs/serving.md describes its inputs.

    No standard operator hashes a string, so the graph holds the text of each category. With `keys`,
    or for a scoring-only model, it holds keys instead, and takes them as its inputs.

    Parameters
    ----------
    model : Model
        The model to export.
    path : str or path
        The output file or URL, which is replaced atomically.
    bits : {32, 16, 8}, default 32
        The precision of the stored weights.
    keys : bool, default False
        Whether the graph takes 64-bit keys instead of the text of categories.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> from fieldwise.interop import export_onnx
    >>> export_onnx(model, "clicks.onnx")
    """
    # These need the optional `onnx` package.
    from fieldwise.interop.onnx_graph import GraphBuilder
    from fieldwise.interop.onnx_scores import add_predictions

    if keys:
        model = strip_for_serving(model)
    weights = quantize_parameters(model.parameters, bits)
    file_size = _estimate_file_size(weights, model.encoder)
    if file_size > MAX_FILE_BYTES:
        raise FieldwiseError(
            f"{parse_location(path)} would have about {format_bytes(file_size)}, and an ONNX file "
            "is limited to 2 GB. Export with fewer `bits`, or train with a higher `min_count`."
        )
    columns = {transform.column for transform in model.encoder.base.transforms}
    if exposure := model.target.exposure:
        columns.add(exposure)
    if "" in columns:
        raise FieldwiseError("A column has no name, which ONNX needs. Name it, and train again.")
    output_name = make_unique_name("score", columns)
    if model.target.loss.is_classification:
        description = f"The probability of {model.target.classes[1]}."
    else:
        description = "The predicted value."

    graph = GraphBuilder(reserved_names=columns)
    rows = create_onnx_adapter(model.encoder).add_encoding(graph)
    predictions = add_predictions(graph, model.scorer, weights, rows)
    if exposure:
        exposures = graph.add_input(exposure, np.float64, ["rows"], "Multiplies the prediction.")
        predictions = graph.add_node("Mul", predictions, exposures)
    with atomic_write(path, permissions_source=model.source_path) as temporary_path:
        onnx_model = graph.build_model(predictions, output_name, description)
        temporary_path.write_bytes(onnx_model.SerializeToString())


def _estimate_file_size(weights: Tensors, encoder: Encoder) -> int:
    _, encoder_tensors = encoder.to_state()
    weight_bytes = sum(array.nbytes for array in weights.values())
    text_bytes = len(encoder_tensors.get("text", ()))
    # The vocabulary has a key for each feature, and a statistic has one for each combination.
    key_count = sum(len(array) for name, array in encoder_tensors.items() if name.endswith("keys"))
    return weight_bytes + text_bytes + BYTES_PER_KEY * key_count
