"""The interface that gives an encoder an ONNX form.

`onnx_inputs` works without the `onnx` package, so adapters import `GraphBuilder` only as a type.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numpy.typing import NDArray

from fieldwise.arrays import Int64Array
from fieldwise.data.base.batch import Batch

if TYPE_CHECKING:
    from fieldwise.interop.onnx_graph import GraphBuilder


class EncodedRows(NamedTuple):
    """The names of tensors of shape (rows, entries). An entry with the value 0 is padding."""

    fields: str  # int64
    features: str  # int64
    values: str  # float32
    is_dense: bool = False  # Entry f is the only feature of field f.


class InputValues(NamedTuple):
    """One batch's values for one input of the graph."""

    values: NDArray[Any]  # Flat, or with a row for each vector.
    row_lengths: Int64Array | None = None  # None if each row has exactly one value.
    padding: str | int = 0  # Fills the rows that are shorter than the longest.


class OnnxAdapter(Protocol):
    """Defines a graph's inputs twice, in agreement: as ONNX nodes, and as arrays to feed them."""

    def add_encoding(self, graph: "GraphBuilder") -> EncodedRows:
        """Add the graph's inputs, and the nodes that do what `Encoder.encode` does."""

    def read_inputs(self, batch: Batch) -> dict[str, InputValues]:
        """Return the values of each input of the graph, by its name."""
