"""Read a request's JSON body within the size limits, validate it, and serialize a response."""

import json
from collections.abc import Set
from http import HTTPStatus
from typing import Any

import orjson
from starlette.types import Receive, Scope

from fieldwise import limits
from fieldwise.data.base.cells import format_cell
from fieldwise.data.readers.columns.nesting import add_nested_values
from fieldwise.errors import quote_value

JsonObject = dict[str, Any]

MAX_NESTING_DEPTH = limits.MAX_NESTING_DEPTH + 4  # Also the body, its rows, a row and a list.
MAX_LISTED_COLUMNS = 10  # Keeps the message short when a row lacks many columns.
CONTAINER_TYPES = frozenset((dict, list))

# orjson reads an integer outside 64 bits as a float. Such an integer has at least 20 digits, or a
# sign and 19. They follow a delimiter, unlike those of a fraction or at the start of a string.
# Searching a translated body for them is several times faster than a regex.
_BYTE_CLASSES = bytes.maketrans(b"-123456789:[ \t\r\n", b"0" * 10 + b"," * 6)
_LONG_INTEGER_PATTERN = b"," + b"0" * 20


class RequestError(Exception):
    """An invalid request. The response has this `status`, and `detail` as its message."""

    def __init__(self, detail: str, status: HTTPStatus = HTTPStatus.UNPROCESSABLE_ENTITY) -> None:
        super().__init__(detail)
        self.status = status


def get_header(scope: Scope, name: bytes) -> bytes:
    """Return the first header with this lowercase `name`, or b"" if there is none."""
    return next((value for key, value in scope["headers"] if key == name), b"")


async def read_body(scope: Scope, receive: Receive, max_bytes: int) -> bytes:
    """Return the body. Stop reading once its declared or received size exceeds `max_bytes`."""
    declared_bytes = int(get_header(scope, b"content-length") or 0)
    received_bytes = 0
    chunks = []
    while max(received_bytes, declared_bytes) <= max_bytes:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise RequestError(
                "The connection closed before the body ended.", HTTPStatus.BAD_REQUEST
            )
        chunks.append(message.get("body", b""))
        received_bytes += len(chunks[-1])
        if received_bytes <= max_bytes and not message.get("more_body"):
            return b"".join(chunks)
    raise RequestError(
        f"The body is over {max_bytes:,} bytes. Send fewer rows, or raise --max-body.",
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    )


def _check_nesting_depth(document: JsonObject) -> None:
    containers: list[Any] = [document]
    for _ in range(MAX_NESTING_DEPTH):
        containers = [
            child
            for parent in containers
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in CONTAINER_TYPES
        ]
    if containers:
        raise RequestError(
            f"The body is nested more than {MAX_NESTING_DEPTH} deep. Send flat rows."
        )


def parse_body(body: bytes, allowed_keys: Set[str], example: str) -> JsonObject:
    """Parse a JSON object that has only `allowed_keys`. Error messages end with `example`."""
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise RequestError(
            f"The body is not JSON, or is nested too deep: {error}. Send {example}."
        ) from None
    if type(document) is not dict:
        raise RequestError(f"The body is not a JSON object. Send {example}.")
    # The number of brackets bounds the depth, so a small request skips the traversal.
    if body.count(b"{") + body.count(b"[") > MAX_NESTING_DEPTH:
        _check_nesting_depth(document)
    if not document.keys() <= allowed_keys:
        unknown_key = quote_value(min(document.keys() - allowed_keys))
        raise RequestError(f"The body has the unknown key {unknown_key}. Send {example}.")
    if _LONG_INTEGER_PATTERN in body.translate(_BYTE_CLASSES):
        return json.loads(body)  # Slower, but exact.
    return document


def _convert_integers_to_fragments(value: Any) -> Any:
    if type(value) is dict:
        return {key: _convert_integers_to_fragments(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_convert_integers_to_fragments, value))
    return orjson.Fragment(str(value)) if type(value) is int else value


def _serialize_as_text(value: Any) -> str:
    return format_cell(value) if isinstance(value, bytes) else str(value)


def serialize_body(content: JsonObject) -> bytes:
    try:
        return orjson.dumps(content, default=_serialize_as_text)
    except orjson.JSONEncodeError:  # An item has an integer outside 64 bits.
        return orjson.dumps(_convert_integers_to_fragments(content), default=_serialize_as_text)


def get_rows(
    document: JsonObject, key: str, max_rows: int, limit_option: str = "--max-rows"
) -> list[JsonObject]:
    """Return `document[key]`, which must be a list of at most `max_rows` objects."""
    rows = document.get(key)
    if type(rows) is not list:
        raise RequestError(f"'{key}' must be a list of objects, each from column to value.")
    if len(rows) > max_rows:
        raise RequestError(
            f"'{key}' has {len(rows):,} rows, and the limit is {max_rows:,}. "
            f"Send fewer, or raise {limit_option}.",
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )
    for index, row in enumerate(rows):
        if type(row) is not dict:
            raise RequestError(
                f"{key}[{index}] is not an object. Send each row as {{column: value}}."
            )
    return rows


def flatten_rows(rows: list[JsonObject], dotted_columns: Set[str]) -> list[JsonObject]:
    """Give each row those of `dotted_columns`, as in `user.age`, that it has in nested objects."""
    return [add_nested_values(row, dotted_columns) for row in rows] if dotted_columns else rows


def check_required_columns(rows: list[JsonObject], columns: Set[str], location: str) -> None:
    """Require `columns` in every row. In `location`, `{}` is replaced by the row's index."""
    for index, row in enumerate(rows):
        if not row.keys() >= columns:
            missing_columns = sorted(columns - row.keys())
            names = ", ".join(map(quote_value, missing_columns[:MAX_LISTED_COLUMNS]))
            if len(missing_columns) > MAX_LISTED_COLUMNS:
                names += ", ..."
            raise RequestError(
                f"{location.format(index)} lacks {names}, which the model needs. "
                "Send null for a missing value."
            )


def check_cell_nesting(
    rows: list[JsonObject], columns: Set[str], list_columns: Set[str], location: str
) -> None:
    """Reject the first cell that is nested too deep to encode.

    `location` is as for `check_required_columns`. If `columns` is empty, the rows are sparse
    entries, where a cell may also be an object from feature to value. In `list_columns`, an
    object is a map.
    """
    for index, row in enumerate(rows):
        for column in (columns & row.keys()) or row:
            cell = row[column]
            if type(cell) is dict and column in list_columns:
                cell = list(cell.values())
            if type(cell) is list:
                is_too_deep = any(type(item) in CONTAINER_TYPES for item in cell)
            else:
                is_too_deep = type(cell) is dict and bool(columns)
            if is_too_deep:
                raise RequestError(
                    f"{location.format(index)}: {quote_value(column)} is nested too deep. "
                    "Send a string, a number, null, or a list of those."
                )
