"""The text of values that CSV has no notation for: bytes, and the entries of maps."""

import re
from typing import Any

UUID_BYTES = 16

_UUID_PATTERN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ESCAPED_BYTE_PATTERN = re.compile(rb"\\x([89a-f][0-9a-f])")
_BOOLEAN_DIGITS = {"True": "1", "False": "0"}  # A column of booleans is read as integers.
_NULL_TYPE_NAMES = ("NoneType", "NAType", "NaTType")  # Names, so that pandas is not imported.


def is_null(value: Any) -> bool:
    return type(value).__name__ in _NULL_TYPE_NAMES or (isinstance(value, float) and value != value)


def _is_uuid(value: bytes) -> bool:
    # An invalid byte becomes a surrogate, which is not printable.
    return len(value) == UUID_BYTES and not value.decode(errors="surrogateescape").isprintable()


def format_uuid(value: bytes) -> str:
    digits = value.hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def format_bytes(value: bytes) -> str:
    """Decode UTF-8. 16 bytes that are not text are a UUID, which Polars reads as plain bytes."""
    return format_uuid(value) if _is_uuid(value) else value.decode(errors="backslashreplace")


def is_raw_uuid(text: str) -> bool:
    """Whether `text` may be a result of `convert_to_raw_uuid`."""
    value = _ESCAPED_BYTE_PATTERN.sub(lambda match: bytes([int(match[1], 16)]), text.encode())
    return _is_uuid(value)


def convert_to_raw_uuid(text: str) -> str:
    """Return a UUID as its decoded bytes, as format 1 has it. Return other text unchanged."""
    if not _UUID_PATTERN.fullmatch(text):
        return text
    return bytes.fromhex(text.replace("-", "")).decode(errors="backslashreplace")


def format_map_entry(key: str, value: str) -> str:
    """Return the list item that stands for an entry of a map."""
    return f"{key}={_BOOLEAN_DIGITS.get(value, value)}"
