"""Store tensors and a JSON description in one safetensors container, with checksums.

The description holds a checksum of each tensor, and one more tensor holds the description's CRC.
"""

import json
import math
import mmap
import os
import reprlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fieldwise.arrays import Tensors, UInt8Array
from fieldwise.errors import ModelFileError
from fieldwise.kernels.base.layout import allocate_aligned_zeros
from fieldwise.locations.paths import PathOrUrl, parse_location
from fieldwise.streams import describe_failure
from fieldwise.system import atomic_write

METADATA_KEY = "fieldwise"  # The only key: safetensors writes several keys in random order.
CRC_TENSOR_NAME = "description_crc"
HEADER_LENGTH_BYTES = 8  # The container starts with the header's length, a little-endian uint64.
MIN_HEADER_BYTES = len("{}")
MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.
MAX_DIMENSIONS = 32  # Within NumPy's limit; bounds the cost of multiplying a corrupt shape.
CHECKSUM_WORD_BYTES = 8  # A checksum adds uint64 words.
_DTYPES = {
    "F64": "f8",
    "F32": "f4",
    "F16": "f2",
    "I64": "i8",
    "I32": "i4",
    "I16": "i2",
    "I8": "i1",
    "U64": "u8",
    "U32": "u4",
    "U16": "u2",
    "U8": "u1",
    "BOOL": "?",
}


class ChunkedTensor(NamedTuple):
    """A float32 tensor that is written without being in memory all at once."""

    shape: tuple[int, ...]
    iter_chunks: Callable[[], Iterator[NDArray[Any]]]  # Each has a whole number of checksum words.


def _sum_words(array: NDArray[Any]) -> int:
    """Sum the bytes as uint64 words, the last padded with zeros. This runs at memory bandwidth."""
    data = array.reshape(-1).view(np.uint8)
    tail_start = len(data) // CHECKSUM_WORD_BYTES * CHECKSUM_WORD_BYTES
    word_sum = int(data[:tail_start].view("<u8").sum())
    tail_word = int.from_bytes(data[tail_start:].tobytes(), "little")
    return word_sum + tail_word


def _compute_checksum(tensor: NDArray[Any] | ChunkedTensor) -> str:
    chunks = tensor.iter_chunks() if isinstance(tensor, ChunkedTensor) else [tensor]
    return f"{sum(map(_sum_words, chunks)) % 2**64:016x}"


def _compute_checksums(tensors: Mapping[str, NDArray[Any] | ChunkedTensor]) -> dict[str, str]:
    return {name: _compute_checksum(array) for name, array in tensors.items()}


def _convert_numpy_scalar(value: object) -> object:
    """The `default` hook of `json.dumps`. Parameter grids often supply NumPy integers."""
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(
        f"A model file stores JSON data, and cannot store {reprlib.repr(value)} of type "
        f"{type(value).__name__}. Convert it to a string, a number, a list or a dict."
    )


def _parse_json_constant(constant: str) -> float | None:
    """Replace NaN, which marks an undefined metric but is not valid JSON, with null."""
    return None if constant == "NaN" else float(constant)


def _add_checksums(
    description: Mapping[str, Any], tensors: Tensors, chunked_tensors: Mapping[str, ChunkedTensor]
) -> tuple[Tensors, dict[str, str]]:
    """Return the tensors and the metadata to pass to safetensors.

    A chunked tensor is replaced by zeros, whose pages take no memory as long as they are only read.
    """
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    normalized = json.loads(
        json.dumps(description, default=_convert_numpy_scalar),
        parse_constant=_parse_json_constant,
    )
    checksums = _compute_checksums({**tensors, **chunked_tensors})
    text = json.dumps({**normalized, "checksums": checksums}, sort_keys=True)
    tensors |= {name: np.zeros(item.shape, np.float32) for name, item in chunked_tensors.items()}
    tensors[CRC_TENSOR_NAME] = np.array([zlib.crc32(text.encode())], np.uint32)
    return tensors, {METADATA_KEY: text}


def write_tensors(
    path: PathOrUrl,
    description: Mapping[str, Any],
    tensors: Tensors,
    permissions_source: PathOrUrl | None = None,
    chunked_tensors: Mapping[str, ChunkedTensor] | None = None,
) -> None:
    """Write the container to `path`, as `atomic_write` does."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    tensors, metadata = _add_checksums(description, tensors, chunked_tensors or {})
    with atomic_write(path, permissions_source=permissions_source) as temporary_path:
        try:
            save_file(tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from None
        for name, tensor in (chunked_tensors or {}).items():
            _overwrite_tensor(temporary_path, name, tensor)


def _overwrite_tensor(path: Path, name: str, tensor: ChunkedTensor) -> None:
    with path.open("r+b") as file:
        header, _ = _read_header(file, path.stat().st_size, str(path))
        file.seek(header[name]["data_offsets"][0], os.SEEK_CUR)
        file.writelines(chunk.data for chunk in tensor.iter_chunks())


def write_tensors_to_bytes(description: Mapping[str, Any], tensors: Tensors) -> bytes:
    """Return the bytes that `write_tensors` writes."""
    from safetensors.numpy import save

    return save(*_add_checksums(description, tensors, {}))


def read_tensors(
    path: PathOrUrl, max_version: int, memory_map: bool = False
) -> tuple[dict[str, Any], Tensors]:
    """Return the description and the tensors of a file. Only a local one is memory-mapped."""
    path = parse_location(path)
    try:
        # The file is opened only once, so that a concurrent rename cannot mix two files.
        with path.open("rb") as stream:
            memory_map &= isinstance(path, Path)
            return read_tensors_from_stream(stream, str(path), max_version, memory_map)
    except OSError as error:
        raise ModelFileError(
            f"Cannot read the model {path}: {describe_failure(error, 'Check the path')}"
        ) from None


def read_tensors_from_stream(
    stream: IO[bytes], origin: str, max_version: int, memory_map: bool = False
) -> tuple[dict[str, Any], Tensors]:
    """Return the description and the tensors of the container that fills a seekable stream.

    With `memory_map`, the stream must be a file, and the tensors are copy-on-write views of it.

    Another format, or a `format` above `max_version`, raises a `ModelFileError` that names
    `origin`. Corruption raises a built-in error, which the caller describes in its own terms.
    """
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    header, description_text = _read_header(stream, size, origin)
    description = json.loads(description_text)
    if description["format"] > max_version:
        raise ModelFileError(
            f"{origin} has model format {description['format']}, and this fieldwise reads up "
            f"to {max_version}. Upgrade fieldwise."
        )
    tensors = _read_arrays(stream, size, header, memory_map)
    if tensors.pop(CRC_TENSOR_NAME).tolist() != [zlib.crc32(description_text.encode())]:
        raise ValueError("a checksum does not match the description")
    _verify_checksums(description.pop("checksums"), tensors)
    return description, tensors


def _read_header(stream: IO[bytes], size: int, origin: str) -> tuple[dict[str, Any], str]:
    """Return the header's entry for each tensor, and the JSON text of the description."""
    wrong_format_error = ModelFileError(
        f"{origin} is not a fieldwise model. Give a file that `fieldwise train` wrote, or convert "
        "another tool's model with `fieldwise import`."
    )
    header_length = int.from_bytes(stream.read(HEADER_LENGTH_BYTES), "little")
    if stream.read(1) != b"{" or not MIN_HEADER_BYTES <= header_length <= MAX_HEADER_BYTES:
        raise wrong_format_error
    header_stop = HEADER_LENGTH_BYTES + header_length
    if header_stop > size:
        raise ValueError(f"it is truncated at byte {size}; its header ends at byte {header_stop}")
    header = json.loads(b"{" + stream.read(header_length - 1))
    description_text = (header.pop("__metadata__", None) or {}).get(METADATA_KEY)
    if description_text is None:
        raise wrong_format_error
    return header, description_text


def _read_arrays(stream: IO[bytes], size: int, header: dict[str, Any], memory_map: bool) -> Tensors:
    """Read the tensors, which must fill the stream from its current position to its end."""
    data_start = stream.tell()
    mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY) if memory_map else None
    tensors = {}
    start = data_start
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        subject = f"tensor {reprlib.repr(name)}"
        dtype, shape = _parse_dtype_and_shape(entry, subject)
        n_bytes = math.prod(shape) * dtype.itemsize
        stop = start + n_bytes
        expected_offsets = [start - data_start, stop - data_start]
        if entry["data_offsets"] != expected_offsets:
            raise ValueError(
                f"{subject} has data_offsets {reprlib.repr(entry['data_offsets'])}; "
                f"expected {reprlib.repr(expected_offsets)}"
            )
        if stop > size:
            raise ValueError(f"it is truncated at byte {size}, before the end of {subject}")
        if mapping is not None and n_bytes:
            data = np.frombuffer(mapping, np.uint8, count=n_bytes, offset=start)
        else:
            data = _read_aligned_bytes(stream, start, n_bytes)
        tensors[name] = data.view(dtype).reshape(shape)
        start = stop
    if start != size:
        raise ValueError(f"it has {size} bytes, but its last tensor ends at byte {start}")
    return tensors


def _parse_dtype_and_shape(entry: dict[str, Any], subject: str) -> tuple[np.dtype[Any], list[int]]:
    if entry["dtype"] not in _DTYPES:
        raise ValueError(
            f"{subject} has dtype {reprlib.repr(entry['dtype'])}; "
            f"expected one of {', '.join(_DTYPES)}"
        )
    shape = entry["shape"]
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(
            f"{subject} has {len(shape)} dimensions; expected at most {MAX_DIMENSIONS}"
        )
    if not all(type(extent) is int and extent >= 0 for extent in shape):
        raise ValueError(
            f"{subject} has shape {reprlib.repr(shape)}; expected non-negative integers"
        )
    return np.dtype(_DTYPES[entry["dtype"]]), shape


def _read_aligned_bytes(stream: IO[bytes], start: int, n_bytes: int) -> UInt8Array:
    """Read into memory that starts on a cache line, as a factor table does in training."""
    n_floats = -(-n_bytes // np.dtype(np.float32).itemsize)
    data = allocate_aligned_zeros(n_floats).view(np.uint8)[:n_bytes]
    stream.seek(start)
    if stream.readinto(data.data) != n_bytes:  # type: ignore[attr-defined]
        raise ValueError("it was truncated while it was being read")
    return data


def _verify_checksums(stored_checksums: dict[str, str], tensors: Tensors) -> None:
    mismatches = [
        name for name in tensors if stored_checksums.get(name) != _compute_checksum(tensors[name])
    ]
    if mismatches:
        raise ValueError(f"a checksum does not match tensor {reprlib.repr(mismatches[0])}")
    if missing_names := stored_checksums.keys() - tensors.keys():
        raise ValueError(f"tensor {reprlib.repr(min(missing_names))} has a checksum but is missing")
