"""Convert weights to and from 16 or 8 bits, for files that are used only for scoring.

A feature's *peak* is the largest magnitude of its factors. With 8 bits, a factor is stored as an
integer code from -127 to 127, and equals code * peak / 127. Peaks and linear weights are float16.
"""

from collections.abc import Iterator
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from fieldwise.arrays import Tensors
from fieldwise.errors import FieldwiseError
from fieldwise.model.parameters import Parameters

Bits = Literal[32, 16, 8]
MAX_INT8_CODE = 127  # -128 is unused, so that the range is symmetric.
CHUNK_FLOATS = 1 << 20  # Bounds the temporary arrays.


def _iter_feature_chunks(parameters: Parameters) -> Iterator[slice]:
    n_features, stride = parameters.table.shape
    chunk_size = CHUNK_FLOATS // max(stride, 1) + 1
    return (slice(start, start + chunk_size) for start in range(0, n_features, chunk_size))


def quantize_parameters(parameters: Parameters, bits: Bits) -> Tensors:
    """Return the tensors `linear`, `factors` and, for 8 bits, `peaks`.

    `factors` has no padding: its shape is (n_features, n_fields, n_factors).
    """
    if bits not in get_args(Bits):
        raise FieldwiseError(f"`bits` is {bits!r}. Give 32, 16 or 8.")
    factors = parameters.factors
    if bits == 32:
        return {"linear": parameters.linear, "factors": factors}

    peaks = np.concatenate(
        [
            np.abs(parameters.table[chunk]).max(axis=1, initial=0)
            for chunk in _iter_feature_chunks(parameters)
        ]
    )
    max_magnitude = max(peaks.max(), np.abs(parameters.linear).max())
    if max_magnitude > np.finfo(np.float16).max:
        raise FieldwiseError(
            f"A weight of magnitude {max_magnitude:g} is too large for {bits} bits. Use 32 bits."
        )
    linear = parameters.linear.astype(np.float16)
    if bits == 16:
        return {"linear": linear, "factors": factors.astype(np.float16)}

    peaks = peaks.astype(np.float16)
    step_sizes = np.where(peaks > 0, peaks, 1).astype(np.float32) / MAX_INT8_CODE
    codes = np.empty(factors.shape, np.int8)
    for chunk in _iter_feature_chunks(parameters):
        rounded = np.rint(factors[chunk] / step_sizes[chunk, None, None])
        codes[chunk] = rounded.clip(-MAX_INT8_CODE, MAX_INT8_CODE)
    return {"linear": linear, "factors": codes, "peaks": peaks}


def dequantize_parameters(tensors: Tensors, n_fields: int, n_factors: int) -> Parameters:
    """Convert 16-bit or 8-bit tensors to float32 parameters with a bias of 0."""
    linear = tensors["linear"]
    factors = tensors["factors"]
    n_features = len(linear)
    if factors.dtype not in (np.float16, np.int8):
        raise ValueError(f"factors has dtype {factors.dtype}; expected float32, float16 or int8")
    expected_shape = n_features, n_fields, n_factors
    if factors.shape != expected_shape:
        raise ValueError(f"factors has shape {factors.shape}; expected {expected_shape}")
    _check_float16_vector("linear", linear, n_features)

    parameters = Parameters.create_zeros(n_features, n_fields, n_factors)
    parameters.linear[:] = linear
    parameters.factors[:] = factors
    if factors.dtype == np.int8:
        peaks = tensors["peaks"]
        _check_float16_vector("peaks", peaks, n_features)
        with np.errstate(invalid="ignore"):  # The caller rejects non-finite weights.
            parameters.table *= (peaks.astype(np.float32) / MAX_INT8_CODE)[:, None]
    return parameters


def _check_float16_vector(name: str, array: NDArray[Any], length: int) -> None:
    if array.dtype != np.float16:
        raise ValueError(f"{name} has dtype {array.dtype}; expected float16")
    if array.shape != (length,):
        raise ValueError(f"{name} has shape {array.shape}; expected {(length,)}")
