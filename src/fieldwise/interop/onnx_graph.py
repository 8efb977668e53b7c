"""A small builder of ONNX graphs. Its methods take and return the names of tensors."""

from collections.abc import Collection, Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fieldwise.errors import require_extra
from fieldwise.version import __version__

with require_extra("onnx", "Exporting to ONNX"):
    from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

# These versions are old, since services upgrade their runtimes slowly.
OPSET_VERSION = 17
ML_OPSET_VERSION = 2
IR_VERSION = 8
ML_DOMAIN = "ai.onnx.ml"


def _get_element_type(dtype: DTypeLike) -> int:
    """Return the ONNX element type of a NumPy dtype, or of `str`."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype is str else dtype))


class GraphBuilder:
    """Accumulates nodes. It names their outputs _0, _1, ..., skipping `reserved_names`."""

    def __init__(self, reserved_names: Collection[str]) -> None:
        self._names = (name for index in count() if (name := f"_{index}") not in reserved_names)
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[ValueInfoProto] = []

    def add_input(
        self, name: str, dtype: DTypeLike, shape: Sequence[str | int], description: str
    ) -> str:
        element_type = _get_element_type(dtype)
        self._inputs.append(helper.make_tensor_value_info(name, element_type, shape, description))
        return name

    def add_constant(self, value: Any) -> str:
        name = next(self._names)
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add_node(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        """Apply an ONNX operator. An operand that is not a tensor's name becomes a constant."""
        input_names = [
            operand if isinstance(operand, str) else self.add_constant(operand)
            for operand in operands
        ]
        output_name = next(self._names)
        self._nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def cast(self, tensor: str, dtype: DTypeLike) -> str:
        return self.add_node("Cast", tensor, to=_get_element_type(dtype))

    def reduce_sum(self, tensor: str, axes: Sequence[int], keepdims: bool = False) -> str:
        return self.add_node("ReduceSum", tensor, axes, keepdims=int(keepdims))

    def expand_dims(self, tensor: str, axes: Sequence[int]) -> str:
        return self.add_node("Unsqueeze", tensor, axes)

    def broadcast_like(self, tensor: str, value: Any) -> str:
        """Broadcast `value` to the shape of `tensor`."""
        return self.add_node("Expand", value, self.add_node("Shape", tensor))

    def is_in_range(self, tensor: str, start: Any, stop: Any) -> str:
        """Return the mask `start <= tensor < stop`."""
        is_at_least_start = self.add_node("GreaterOrEqual", tensor, start)
        is_below_stop = self.add_node("Less", tensor, stop)
        return self.add_node("And", is_at_least_start, is_below_stop)

    def count_edges_below(self, matrix: str, edges: Any) -> str:
        """Return, for each element of `matrix`, the number of `edges` that are less than it."""
        if not len(edges):
            return self.broadcast_like(matrix, 0)
        is_below = self.add_node("Less", edges, self.expand_dims(matrix, axes=[2]))
        return self.reduce_sum(self.cast(is_below, np.int64), axes=[2])

    def look_up_keys(self, keys: str, mapping: dict[Any, int], default: int) -> str:
        """Map a tensor of strings or integers to integers, like `mapping.get(key, default)`."""
        if not mapping:
            return self.broadcast_like(keys, default)
        key_attribute = "keys_strings" if isinstance(next(iter(mapping)), str) else "keys_int64s"
        attributes = {key_attribute: list(mapping), "values_int64s": list(mapping.values())}
        return self.add_node(
            "LabelEncoder", keys, domain=ML_DOMAIN, default_int64=default, **attributes
        )

    def build_model(self, result: str, output_name: str, description: str) -> ModelProto:
        """Return the model whose only output is `result`, a float64 for each row."""
        self._nodes.append(helper.make_node("Identity", [result], [output_name]))
        # Drop the nodes and constants that the output does not depend on: runtimes warn about them.
        used_names = {output_name}
        used_nodes = []
        for node in reversed(self._nodes):
            if node.output[0] in used_names:
                used_names.update(node.input)
                used_nodes.append(node)
        output = helper.make_tensor_value_info(
            output_name, TensorProto.DOUBLE, ["rows"], description
        )
        graph = helper.make_graph(
            nodes=used_nodes[::-1],
            name="fieldwise",
            inputs=self._inputs,
            outputs=[output],
            initializer=[tensor for tensor in self._constants if tensor.name in used_names],
        )
        return helper.make_model(
            graph,
            opset_imports=[
                helper.make_opsetid("", OPSET_VERSION),
                helper.make_opsetid(ML_DOMAIN, ML_OPSET_VERSION),
            ],
            ir_version=IR_VERSION,
            producer_name="fieldwise",
            producer_version=__version__,
        )
