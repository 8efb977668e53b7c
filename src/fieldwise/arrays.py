"""Array type aliases, and operations on ragged arrays.

A ragged array is a flat array of items with an `offsets` array: row i owns the items from
`offsets[i]` up to `offsets[i + 1]`.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]
UInt8Array = NDArray[np.uint8]
Int8Array = NDArray[np.int8]
Int16Array = NDArray[np.int16]
Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]
Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
# The parameters of kernels state their number of dimensions, if it is not 1.
Int8Array2D = Annotated[Int8Array, 2]
Int32Array2D = Annotated[Int32Array, 2]
UInt32Array2D = Annotated[NDArray[np.uint32], 2]
Int64Array2D = Annotated[Int64Array, 2]
Int64Array3D = Annotated[Int64Array, 3]
Float32Array2D = Annotated[Float32Array, 2]
Float32Array3D = Annotated[Float32Array, 3]
FloatArray = NDArray[np.floating[Any]]  # Either precision.
RowIndex = Int64Array | Int32Array | slice
Tensors = dict[str, NDArray[Any]]  # Named arrays, as a model file stores them.


def compute_offsets(lengths: NDArray[Any] | Sequence[int]) -> Int64Array:
    """Return the offsets of a ragged array whose rows have these `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def take_ragged(offsets: Int64Array, rows: RowIndex) -> tuple[Int64Array, Int64Array]:
    """Select `rows` of a ragged array. Return their new offsets and the indices of their items."""
    starts = offsets[:-1][rows]
    lengths = offsets[1:][rows] - starts
    new_offsets = compute_offsets(lengths)
    item_indices = np.arange(new_offsets[-1]) + np.repeat(starts - new_offsets[:-1], lengths)
    return new_offsets, item_indices


def add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Rename each tensor from `name` to `prefix.name`."""
    return {f"{prefix}.{name}": array for name, array in tensors.items()}


def strip_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Select the tensors named `prefix.name`, and rename them to `name`."""
    return {
        name.removeprefix(f"{prefix}."): array
        for name, array in tensors.items()
        if name.startswith(f"{prefix}.")
    }
