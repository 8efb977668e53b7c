"""Convert a model to and from the description and tensors that docs/format.md specifies."""

import io
import reprlib
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np

from fieldwise.arrays import Tensors, add_prefix, strip_prefix
from fieldwise.data.encoding.crossed_encoder import CrossedEncoder
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.entry_encoder import EntryEncoder
from fieldwise.data.encoding.imported_encoder import ImportedEncoder
from fieldwise.data.encoding.table_encoder import TableEncoder
from fieldwise.data.encoding.target import Target
from fieldwise.errors import MissingExtraError, ModelFileError
from fieldwise.limits import MAX_FACTORS, MAX_FIELDS
from fieldwise.links import MAX_LOG_PREDICTION
from fieldwise.locations.paths import PathOrUrl, is_path, parse_location
from fieldwise.losses import MAX_POWER, MIN_POWER, SQUARED, TASKS
from fieldwise.model.family import FAMILIES, get_family
from fieldwise.model.parameters import Parameters
from fieldwise.model.quantization import Bits, dequantize_parameters, quantize_parameters
from fieldwise.model.scorer import Scorer
from fieldwise.model.tensors import (
    read_tensors,
    read_tensors_from_stream,
    write_tensors,
    write_tensors_to_bytes,
)
from fieldwise.streams import describe_failure, report_write_errors

FORMAT_VERSION = 2  # Format 2 only adds to format 1, so the same code reads both.
MAX_BUFFERED_BYTES = 1 << 24  # More of a file object is buffered on disk, to bound memory.
ENCODER_CLASSES: dict[str, type[Encoder]] = {
    encoder_class.kind: encoder_class
    for encoder_class in (TableEncoder, CrossedEncoder, EntryEncoder, ImportedEncoder)
}
# The built-in errors that a corrupt header, description or tensor can cause.
PARSE_ERRORS = (
    ValueError,
    KeyError,
    TypeError,
    IndexError,
    AttributeError,
    OverflowError,
    RecursionError,
)


class ModelContents(NamedTuple):
    """Everything that a model file stores."""

    scorer: Scorer
    training: dict[str, Any]
    state: Tensors


def serialize_model(
    scorer: Scorer, training: dict[str, Any], state: Tensors, bits: Bits = 32
) -> tuple[dict[str, Any], Tensors]:
    """Return the description and the tensors of a model file."""
    encoder_state, encoder_tensors = scorer.encoder.to_state()
    parameters = scorer.parameters
    description = {
        "format": FORMAT_VERSION,
        "family": scorer.family.name,
        "n_factors": parameters.n_factors,
        "bias": parameters.bias,
        "target": asdict(scorer.target),  # The field names of `Target` are part of the format.
        "encoder": {"kind": scorer.encoder.kind, **encoder_state},
        "training": training,
    }
    tensors: Tensors
    if bits == 32:
        tensors = {"linear": parameters.linear, "factors": parameters.table}
    else:
        tensors = quantize_parameters(parameters, bits)
    tensors |= add_prefix("encoder", encoder_tensors) | add_prefix("state", state)
    return description, tensors


def write_model(
    scorer: Scorer,
    training: dict[str, Any],
    state: Tensors,
    path: PathOrUrl | IO[bytes],
    bits: Bits = 32,
    permissions_source: PathOrUrl | None = None,
) -> None:
    if is_path(path):
        _check_finite_weights(scorer, consequence=f"{parse_location(path)} was not written")
        write_tensors(path, *serialize_model(scorer, training, state, bits), permissions_source)
        return
    file = _check_binary_file(path, "write")
    content = write_model_to_bytes(scorer, training, state, bits)
    with report_write_errors("the file object"):
        shutil.copyfileobj(io.BytesIO(content), file)


def write_model_to_bytes(
    scorer: Scorer, training: dict[str, Any], state: Tensors, bits: Bits = 32
) -> bytes:
    _check_finite_weights(scorer, consequence="the model cannot be serialized")
    return write_tensors_to_bytes(*serialize_model(scorer, training, state, bits))


def _check_binary_file(file: Any, method: str) -> IO[bytes]:
    """Return `file`, or raise `TypeError` unless `method`, "read" or "write", takes bytes."""
    if isinstance(file, io.TextIOBase):
        raise TypeError(f"The file object is in text mode. Open it with '{method[0]}b'.")
    if not hasattr(file, method):
        raise TypeError(
            f"path has type {type(file).__name__}; expected a path, a URL or a binary file object."
        )
    return file


def _check_finite_weights(scorer: Scorer, consequence: str) -> None:
    """Fail when writing, because reading would reject the result."""
    if not scorer.parameters.is_finite():
        raise ModelFileError(f"The weights are not finite, so {consequence}. Train again.")


def read_model(path: PathOrUrl, memory_map: bool = False) -> ModelContents:
    """Read and validate a model file, or raise `ModelFileError`."""
    with _translate_parse_errors(str(parse_location(path))):
        return _deserialize_model(*read_tensors(path, FORMAT_VERSION, memory_map))


def read_model_from_bytes(data: bytes) -> ModelContents:
    """Like `read_model`, for a file's bytes. The arrays are writable copies."""
    memoryview(data)  # Raises TypeError for a path or None, instead of reporting corruption.
    return _read_model_from_stream(io.BytesIO(data), "The byte string")


def read_model_from_file(file: Any) -> ModelContents:
    """Like `read_model`, for the rest of a file object, which need not be seekable."""
    _check_binary_file(file, "read")
    with SpooledTemporaryFile(MAX_BUFFERED_BYTES) as buffer:
        try:
            shutil.copyfileobj(file, buffer)
        except OSError as error:
            failure = describe_failure(error, "Open it with 'rb'")
            raise ModelFileError(f"Cannot read the file object: {failure}") from None
        if not buffer.tell():
            raise ModelFileError("The file object is at its end. Call seek(0), or pass a path.")
        return _read_model_from_stream(buffer, "The file object")


def _read_model_from_stream(stream: IO[bytes], origin: str) -> ModelContents:
    with _translate_parse_errors(origin):
        return _deserialize_model(*read_tensors_from_stream(stream, origin, FORMAT_VERSION))


@contextmanager
def _translate_parse_errors(origin: str) -> Iterator[None]:
    """Convert `PARSE_ERRORS` to a `ModelFileError` that names `origin`."""
    try:
        yield
    except (ModelFileError, MissingExtraError):
        raise
    except PARSE_ERRORS as error:
        if type(error) is ValueError:  # The checks raise exactly this type, with a clause as text.
            cause = str(error)
        elif type(error) is KeyError and error.args:
            cause = f"the key or tensor {reprlib.repr(error.args[0])} is missing"
        else:
            cause = f"its header or description is malformed ({type(error).__name__})"
        raise ModelFileError(
            f"{origin} is damaged: {cause}. Copy it again, or train it again."
        ) from None


def _deserialize_model(description: dict[str, Any], tensors: Tensors) -> ModelContents:
    encoder = _deserialize_encoder(description["encoder"], strip_prefix("encoder", tensors))
    _check_choice("family", description["family"], FAMILIES)
    family = get_family(description["family"])
    n_fields = family.count_fields(encoder.n_fields)
    parameters = _deserialize_parameters(description, tensors, n_fields)
    target = _deserialize_target(description["target"])
    return ModelContents(
        scorer=Scorer(encoder, parameters, target, family),
        training=dict(description["training"]),
        state=strip_prefix("state", tensors),
    )


def _deserialize_encoder(state: dict[str, Any], tensors: Tensors) -> Encoder:
    _check_choice("encoder.kind", state["kind"], ENCODER_CLASSES)
    encoder = ENCODER_CLASSES[state["kind"]].from_state(state, tensors)
    if encoder.n_fields > MAX_FIELDS:
        raise ValueError(f"encoder has {encoder.n_fields} fields; expected at most {MAX_FIELDS}")
    return encoder


def _deserialize_parameters(
    description: dict[str, Any], tensors: Tensors, n_fields: int
) -> Parameters:
    bias = float(description["bias"])
    _check_finite_number("bias", bias)
    n_factors = description["n_factors"]
    if type(n_factors) is not int or not 0 <= n_factors <= MAX_FACTORS:
        raise _make_value_error("n_factors", n_factors, f"an integer from 0 to {MAX_FACTORS}")
    if tensors["factors"].dtype == np.float32:
        parameters = Parameters(bias, tensors["linear"], tensors["factors"], n_fields, n_factors)
    else:
        parameters = replace(dequantize_parameters(tensors, n_fields, n_factors), bias=bias)
    if not parameters.is_finite():
        raise ValueError("linear or factors contains NaN or infinity; expected finite weights")
    return parameters


def _deserialize_target(state: dict[str, Any]) -> Target:
    classes = tuple(state["classes"])
    if len(classes) != 2:
        raise _make_value_error("target.classes", state["classes"], "two labels")
    for index, label in enumerate(classes):
        if not isinstance(label, (str, int, float)):
            raise _make_value_error(f"target.classes[{index}]", label, "a string or a number")
    item_columns = tuple(state.get("item_columns", ()))
    target = Target(**{**state, "classes": classes, "item_columns": item_columns})
    _check_choice("target.task", target.task, TASKS)
    _check_finite_number("target.shift", target.shift)
    _check_finite_number("target.scale", target.scale)
    _check_finite_number("target.threshold", target.threshold or 0)
    _check_column_name("target.column", target.column)
    _check_column_name("target.weight", target.weight or "")
    _check_column_name("target.impressions", target.impressions or "")
    _check_column_name("target.group", target.group or "")
    _check_column_name("target.context_id", target.context_id or "")
    for index, name in enumerate(item_columns):
        _check_column_name(f"target.item_columns[{index}]", name)
    _check_count_loss(target)
    return target


def _check_count_loss(target: Target) -> None:
    power, scale = target.power, target.exposure_scale
    if power is None:
        if target.exposure is not None:
            raise _make_value_error("target.exposure", target.exposure, "null without a power")
        return
    _check_choice("target.task", target.task, [SQUARED.name])
    if not (type(power) in (int, float) and MIN_POWER <= power < MAX_POWER):
        raise _make_value_error("target.power", power, "a number of at least 1 and below 2")
    if abs(target.shift) > MAX_LOG_PREDICTION:
        raise _make_value_error("target.shift", target.shift, "the logarithm of a mean rate")
    if target.exposure is not None:
        _check_column_name("target.exposure", target.exposure)
    _check_finite_number("target.exposure_scale", scale)
    if scale <= 0:
        raise _make_value_error("target.exposure_scale", scale, "a positive number")


def _check_choice(key: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise _make_value_error(key, value, " or ".join(map(repr, choices)))


def _check_finite_number(key: str, value: object) -> None:
    # Unlike `math.isfinite`, the comparison accepts integers of any magnitude.
    if not (isinstance(value, (int, float)) and abs(value) <= sys.float_info.max):
        raise _make_value_error(key, value, "a finite number")


def _check_column_name(key: str, value: object) -> None:
    if not isinstance(value, str):
        raise _make_value_error(key, value, "a column name")


def _make_value_error(key: str, value: object, expected: str) -> ValueError:
    """Describe an invalid value of the description. `reprlib` truncates a long one."""
    return ValueError(f"{key} is {reprlib.repr(value)}; expected {expected}")
