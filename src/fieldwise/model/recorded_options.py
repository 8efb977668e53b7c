"""Store the options that the user gave in `Model.training`, as JSON that preserves their types.

A tuple, a range, or a dict that JSON cannot hold becomes an object with one key, its type's tag.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fieldwise.data.base.cells import format_cell
from fieldwise.errors import ModelFileError
from fieldwise.model.file import PARSE_ERRORS
from fieldwise.model.model import Model

OPTIONS_KEY = "options"
_DECODERS: Mapping[str, Callable[[list[Any]], Any]] = {
    "<dict>": dict,
    "<range>": lambda bounds: range(*bounds),
    "<tuple>": tuple,
}


def _encode_value(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, range):
        return {"<range>": [value.start, value.stop, value.step]}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key not in _DECODERS for key in value):
            return {key: _encode_value(item) for key, item in value.items()}
        return {"<dict>": [_encode_value(list(pair)) for pair in value.items()]}
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        items = list(map(_encode_value, value))
        return {"<tuple>": items} if isinstance(value, tuple) else items
    return format_cell(value)  # A label such as a date, which matches its text.


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decode_value, value))
    if not isinstance(value, dict):
        return value
    for tag in value.keys() & _DECODERS.keys():
        return _DECODERS[tag](_decode_value(value[tag]))
    return {key: _decode_value(item) for key, item in value.items()}


def record_options(model: Model, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Store those of `options` that differ from their `defaults`, in place of any earlier ones."""
    encoded = {name: _encode_value(value) for name, value in options.items()}
    model.training[OPTIONS_KEY] = {
        name: value for name, value in encoded.items() if value != _encode_value(defaults[name])
    }


def read_options(model: Model) -> dict[str, Any] | None:
    """Return what `record_options` stored, or None if it was not called for `model`."""
    if OPTIONS_KEY not in model.training:
        return None
    try:
        return {name: _decode_value(x) for name, x in model.training[OPTIONS_KEY].items()}
    except PARSE_ERRORS:
        raise ModelFileError(
            f"The model is damaged: training.{OPTIONS_KEY} is malformed. Copy its file again, or "
            "train it again."
        ) from None
