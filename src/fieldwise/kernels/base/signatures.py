"""The Numba signature of a kernel, derived from its annotations."""

from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import numpy as np
from numba import from_dtype, types


def derive_signature(function: Callable[..., Any]) -> tuple[Any, ...]:
    """Return the argument types that callers must pass. Arrays are C-contiguous and writable.

    An array has one dimension, unless its alias gives another number, as `Float32Array2D` does.
    """
    annotations = get_type_hints(function, include_extras=True)
    annotations.pop("return", None)
    return tuple(map(_convert_annotation, annotations.values()))


def _convert_annotation(annotation: Any) -> Any:
    n_dimensions = 1
    if get_origin(annotation) is Annotated:
        annotation, n_dimensions = get_args(annotation)
    if get_origin(annotation) is tuple:
        return types.BaseTuple.from_types(list(map(_convert_annotation, get_args(annotation))))
    if get_args(annotation):  # `NDArray[scalar]`, or `ndarray[shape, dtype[scalar]]`.
        scalar_type = get_args(annotation)[-1]
        [scalar_type] = get_args(scalar_type) or [scalar_type]
        return types.Array(from_dtype(np.dtype(scalar_type)), n_dimensions, "C")
    if issubclass(annotation, tuple):  # A `NamedTuple`.
        return types.BaseTuple.from_types(derive_signature(annotation), annotation)
    return from_dtype(np.dtype(annotation))
