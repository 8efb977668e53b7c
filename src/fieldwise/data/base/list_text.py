"""Parse a list as Python, NumPy, JSON or PostgreSQL prints it. A kernel splits the usual forms."""

import re

from fieldwise.errors import DataError, quote_value

DEFAULT_LIST_SEPARATOR = "|"
# Those that training can infer. An earlier one is less likely to occur inside an item.
LIST_SEPARATORS = DEFAULT_LIST_SEPARATOR, "^", ";", ",", " "

_NUMBER_REGEX = r"[-+]?(?:[\d.]++(?:e[-+]?\d++)?|nan|inf)|True|False|None"
_CONTAINER_PATTERN = re.compile(
    r"(?s)\[(.*)\]"
    r"|array\(\[(.*)\][^\[\]]*\)"
    r"|\{([^{}]*)\}"
    r"|set\(()\)"
    # Other text in parentheses, such as "(no genres listed)", is one item.
    rf"""|\((|(?:['"]|np\.\w++\(|(?:{_NUMBER_REGEX}),).*)\)"""
)
_ITEM_PATTERN = re.compile(
    r"""(?s)(?:np\.\w++\()?(?P<quoted>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')\)?"""
    r"|np\.\w++\((?P<scalar>[^()]*+)\)"
    r"""|(?P<null>None|null|NULL|nan|NaN)(?=\s*+(?:[,'"]|$))"""
    r"|(?P<bare>[^\s,][^,]*+)"
)
_NUMBERS_PATTERN = re.compile(rf"(?:(?:{_NUMBER_REGEX})(?:\s++|$))++")
_ELLIPSIS_PATTERN = re.compile(r"""[\d.'"],?\s++\.\.\.,?\s++[-\d'"]""")
_ESCAPE_PATTERN = re.compile(r"(?s)\\(x[0-9a-f]{2}|u[0-9a-fA-F]{4}|U000[0-9a-f]{5}|.)")
_CONTROL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}


def _replace_escape(match: re.Match[str]) -> str:
    code = match[1]
    if len(code) > 1:
        return chr(int(code[1:], 16))
    return code if code in "\\/'\"" else _CONTROL_CHARACTERS.get(code, match[0])


def _decode_escapes(text: str) -> str:
    """The round trip through UTF-16 joins the surrogate pairs of JSON."""
    if "\\" not in text:
        return text
    code_units = _ESCAPE_PATTERN.sub(_replace_escape, text).encode("utf-16-le", "surrogatepass")
    return code_units.decode("utf-16-le", "replace")


def parse_printed_list(cell: str) -> list[str] | None:
    """Return the items, with an empty string for a null, or None if `cell` is other text."""
    container = _CONTAINER_PATTERN.fullmatch(cell.strip())
    if container is None:
        return None
    body = container[container.lastindex or 0]
    items = []
    for match in _ITEM_PATTERN.finditer(body):
        if match["quoted"]:
            items.append(_decode_escapes(match["quoted"][1:-1]))
        elif bare := match["bare"]:
            if "..." in bare.split() and _ELLIPSIS_PATTERN.search(body):
                raise DataError(
                    f"{quote_value(cell)} is an array that NumPy printed with '...' instead of "
                    "most items. Convert the arrays with tolist() before saving, or write Parquet."
                )
            items += bare.split() if _NUMBERS_PATTERN.fullmatch(bare) else [bare]
        else:
            items.append(match["scalar"] or "")
    return items
