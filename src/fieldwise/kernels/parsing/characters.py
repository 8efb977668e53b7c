"""Character codes, and the operations on UTF-8 bytes that the parsers share.

In every parser, `text` is an array of bytes, and a span of it runs from `start` up to `stop`.
"""

from fieldwise.arrays import UInt8Array
from fieldwise.kernels.base.jit import inline

NEWLINE = ord("\n")
CARRIAGE_RETURN = ord("\r")
SPACE = ord(" ")  # This code and all lower ones count as whitespace.
QUOTE = ord('"')
HASH = ord("#")
APOSTROPHE = ord("'")
OPEN_PARENTHESIS = ord("(")
CLOSE_PARENTHESIS = ord(")")
PLUS = ord("+")
COMMA = ord(",")
MINUS = ord("-")
POINT = ord(".")
SLASH = ord("/")
ZERO = ord("0")
ONE = ord("1")
NINE = ord("9")
COLON = ord(":")
OPEN_BRACKET = ord("[")
BACKSLASH = ord("\\")
CLOSE_BRACKET = ord("]")
OPEN_BRACE = ord("{")
PIPE = ord("|")
ASCII_LIMIT = 128  # Bytes from this value up belong to multi-byte characters.
LOWERCASE_BIT = 32  # The only bit in which the two cases of an ASCII letter differ.
MAX_WORD_BYTES = 8  # The longest word that packs into an int64.

_UPPERCASE_A = ord("A")
_UPPERCASE_Z = ord("Z")


def pack_word(word: str) -> int:
    """Pack a lowercase `word` into an integer, to compare with the result of `read_packed_word`."""
    return int.from_bytes(word.encode(), "big")


@inline
def read_packed_word(text: UInt8Array, start: int, stop: int) -> int:
    """Pack a span of up to `MAX_WORD_BYTES` bytes into an integer, in lowercase."""
    word = 0
    for i in range(start, stop):
        byte = text[i] + LOWERCASE_BIT if _UPPERCASE_A <= text[i] <= _UPPERCASE_Z else text[i]
        word = word << 8 | byte
    return word


@inline
def is_digit(byte: int) -> bool:
    return ZERO <= byte <= NINE


@inline
def is_letter(byte: int) -> bool:
    return ord("a") <= byte | LOWERCASE_BIT <= ord("z")


@inline
def trim_whitespace(text: UInt8Array, start: int, stop: int) -> tuple[int, int]:
    while start < stop and text[start] <= SPACE:
        start += 1
    while start < stop and text[stop - 1] <= SPACE:
        stop -= 1
    return start, stop
