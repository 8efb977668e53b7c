"""Parse the elements of a JSON array one at a time, so that memory does not grow with its size."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from fieldwise.data.readers.text import TextFile, is_too_long
from fieldwise.errors import DataError
from fieldwise.limits import MAX_LINE_BYTES

JSON_REMEDY = "Write one object on each line, or one array of objects."
OVERSIZED_VALUE_CAUSE = "a value is too long or too deeply nested"

_WHITESPACE_PATTERN = re.compile(r"[ \t\n]*")
_MAX_TRUNCATED_TOKEN_LENGTH = len("-Infinity")  # An error this near the end may be a truncation.


def raise_json_error(file_name: str, line_number: int, cause: str) -> NoReturn:
    raise DataError(f"{file_name}, line {line_number}: not JSON ({cause}). {JSON_REMEDY}") from None


class _ArrayParser:
    def __init__(self, file: TextFile) -> None:
        self._file_name = file.name
        self._blocks = file.iter_blocks()
        self._decode = json.JSONDecoder().raw_decode
        self._text = ""
        self._position = 0
        self._first_line = 1  # Of `_text`.
        self.n_blocks = 0

    def _read_block(self) -> bool:
        """Replace the consumed text with the next block. Return False at the end of the file."""
        block = next(self._blocks, None)
        if block is None:
            return False
        self._first_line += self._text.count("\n", 0, self._position)
        self._text = self._text[self._position :] + block
        self._position = 0
        self.n_blocks += 1
        return True

    def _raise_error(self, cause: str, position: int) -> NoReturn:
        line_number = self._first_line + self._text.count("\n", 0, position)
        raise_json_error(self._file_name, line_number, cause)

    def peek_character(self) -> str:
        """Skip whitespace. Return the next character, or an empty string at the end of the file."""
        while True:
            whitespace = _WHITESPACE_PATTERN.match(self._text, self._position)
            assert whitespace is not None
            self._position = whitespace.end()
            if self._position < len(self._text) or not self._read_block():
                return self._text[self._position : self._position + 1]

    def read_character(self, expected_characters: str) -> str:
        character = self.peek_character()
        if not character or character not in expected_characters:
            expected = " or ".join(map(repr, expected_characters))
            self._raise_error(f"Expecting {expected}", self._position)
        self._position += 1
        return character

    def _check_length(self, stop: int) -> None:
        if is_too_long(self._text[self._position : stop]):
            cause = f"an element of over {MAX_LINE_BYTES >> 20} MiB, which is the limit"
            self._raise_error(cause, self._position)

    def read_value(self) -> Any:
        self.peek_character()
        while True:
            try:
                value, stop = self._decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_near_end = len(self._text) - error.pos <= _MAX_TRUNCATED_TOKEN_LENGTH
                if is_near_end or error.msg.startswith("Unterminated"):
                    self._check_length(len(self._text))
                    if self._read_block():
                        continue
                self._raise_error(error.msg, error.pos)
            except (ValueError, RecursionError):
                self._raise_error(OVERSIZED_VALUE_CAUSE, self._position)
            self._check_length(stop)
            self._position = stop
            return value


def iter_array_chunks(file: TextFile) -> Iterator[list[Any]]:
    """Yield the elements of a block of text at a time. Consecutive arrays are concatenated."""
    parser = _ArrayParser(file)
    elements = []
    n_yielded_blocks = 1
    while parser.peek_character():
        parser.read_character("[")
        delimiter = parser.read_character("]") if parser.peek_character() == "]" else ","
        while delimiter == ",":
            elements.append(parser.read_value())
            delimiter = parser.read_character(",]")
            if parser.n_blocks > n_yielded_blocks:
                yield elements
                elements = []
                n_yielded_blocks = parser.n_blocks
    if elements:
        yield elements
