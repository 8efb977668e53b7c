"""Parse `where`, the conditions on partition keys. The text is matched, and never evaluated."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fieldwise.data.base.cells import LIST_TYPES, format_cell
from fieldwise.data.base.operators import EQUALS, NOT_EQUALS, OPERATORS
from fieldwise.data.base.unicode import normalize_unicode
from fieldwise.errors import FieldwiseError, quote_value
from fieldwise.terminal import decode_argument

Where = str | Sequence[str] | Mapping[str, Any]

_OPERATOR_ALIASES = {"==": EQUALS, "<>": NOT_EQUALS, "in": EQUALS, "not in": NOT_EQUALS}

_QUOTED = r"""'[^']*'|"[^"]*\""""
_KEY = rf"""{_QUOTED}|[^\s'"<>=!(),]+"""
_SYMBOL = r"[<>!=]=|<>|[<>=]"
_LIST_OPERATOR = r"(?:not\s+)?in"
_VALUE = rf"""{_QUOTED}|[^'"<>=!(),;&|]*?"""
# In "Trinidad and Tobago", no operator follows the word after "and".
_AND = rf"\s+and\s+(?=(?:{_KEY})(?:\s*(?:{_SYMBOL})|\s+{_LIST_OPERATOR}\s*\())"
_CONDITION_PATTERN = re.compile(
    rf"(?P<key>{_KEY})(?:\s*(?P<symbol>{_SYMBOL})\s*+(?P<value>{_VALUE})"
    rf"|\s+(?P<word>{_LIST_OPERATOR})\s*\((?P<values>(?:{_QUOTED}|[^'\"()])*+)\))(?:{_AND}|\Z)",
    re.IGNORECASE,
)
_LIST_ITEM_PATTERN = re.compile(rf"{_QUOTED}|[^,\s][^,]*")


class Condition(NamedTuple):
    key: str
    operator: str
    operands: tuple[str | None, ...]  # Only = and != take several. None is null.


def _strip_quotes(text: str) -> str:
    return text[1:-1] if text.startswith(("'", '"')) else text


def _parse_operand(text: str) -> str | None:
    return None if text.lower() == "null" else _strip_quotes(text) or None


def _parse_text(text: str) -> Iterator[Condition]:
    text = normalize_unicode(decode_argument(text)).strip()
    position = 0
    while not position or position < len(text):
        match = _CONDITION_PATTERN.match(text, position)
        if match is None:
            raise FieldwiseError(
                f"`where` is {quote_value(text)}; expected conditions such as day>=2024-01-25 or "
                "\"country in (no, fr)\", joined by 'and'. Quote a value that has punctuation, "
                "and quote < and > in a shell."
            )
        if match["symbol"]:
            operator, values = match["symbol"], [match["value"]]
        else:
            operator = " ".join(match["word"].lower().split())
            values = [value.strip() for value in _LIST_ITEM_PATTERN.findall(match["values"])]
        operator = _OPERATOR_ALIASES.get(operator, operator)
        yield Condition(_strip_quotes(match["key"]), operator, tuple(map(_parse_operand, values)))
        position = match.end()


def _convert_mapping(where: Mapping[str, Any]) -> Iterator[Condition]:
    """The form is that of the argument `filter` of `Model.recommend`."""
    for key, condition in where.items():
        operands = condition if isinstance(condition, Mapping) else {EQUALS: condition}
        for operator, operand in operands.items():
            if operator not in OPERATORS:
                raise FieldwiseError(
                    f"where: {quote_value(operator)} for {quote_value(key)} is not an operator. "
                    f"Use {', '.join(OPERATORS)}."
                )
            values = operand if isinstance(operand, (*LIST_TYPES, range)) else [operand]
            texts = (normalize_unicode(format_cell(value)) or None for value in values)
            yield Condition(str(key), operator, tuple(texts))


def parse_conditions(where: Where) -> list[Condition]:
    """Return conditions that must all hold. Each `=` on one key adds an allowed value."""
    if isinstance(where, Mapping):
        return list(_convert_mapping(where))
    texts = where if isinstance(where, (list, tuple)) else [where]
    if not all(isinstance(text, str) for text in texts):
        raise FieldwiseError(
            f"`where` has type {type(where).__name__}. Give text such as 'day>=2024-01-25', a list "
            "of such texts, or a dict from partition key to value."
        )
    conditions = [condition for text in texts for condition in _parse_text(str(text))]
    allowed_values: dict[str, tuple[str | None, ...]] = {}
    for key, operator, operands in conditions:
        if operator == EQUALS:
            allowed_values[key] = allowed_values.get(key, ()) + operands
    return [Condition(key, EQUALS, values) for key, values in allowed_values.items()] + [
        condition for condition in conditions if condition.operator != EQUALS
    ]
