"""Select the files whose partition meets conditions, from their paths alone."""

import operator
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from fieldwise.data.base.batch import format_names, normalize_name
from fieldwise.data.base.operators import COMPARISONS, EQUALS, NOT_EQUALS
from fieldwise.data.readers.partitions.conditions import Condition, Where, parse_conditions
from fieldwise.data.readers.partitions.keys import Partition
from fieldwise.data.readers.partitions.listing import DataFile
from fieldwise.errors import DataError, quote_value

_DATE_KEY = "date"  # Unless it is a key itself, it stands for the next three.
_DATE_PART_KEYS = "year", "month", "day"
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")
_TIME_PATTERN = re.compile(r"\d{4}-\d\d-\d\d([T ].+)?|(19|20)\d{6}")
_UNPADDED_DIGIT_PATTERN = re.compile(r"(?<=-)\d\b")  # As in 2024-1-5.
_RELATIVE_PATTERN = re.compile(r"(?i)(?P<origin>today|latest)(?:\s*-\s*(?P<offset>\d{1,5}))?")
_MAX_DATE_LENGTH = len("2024-01-31")


def _parse_number(text: str) -> Decimal | None:
    return Decimal(text) if _NUMBER_PATTERN.fullmatch(text) else None


def _parse_time(text: str) -> datetime | None:
    """Parse an ISO date or time. One with no zone is in UTC."""
    text = _UNPADDED_DIGIT_PATTERN.sub(r"0\g<0>", text)
    with suppress(ValueError):
        if _TIME_PATTERN.fullmatch(text):
            value = datetime.fromisoformat(text)
            return value if value.tzinfo else value.replace(tzinfo=UTC)
    return None


def _parse_text(text: str) -> str:
    return text.lower() if text.lower() in ("true", "false") else text


class _KeyValues:
    """The distinct values of one key, as times if all are, else as numbers, else as text."""

    def __init__(self, key: str, texts: Collection[str]) -> None:
        self._key = key
        self._parse: Callable[[str], Any] = next(
            parse
            for parse in (_parse_time, _parse_number, _parse_text)
            if all(parse(text) is not None for text in texts)
        )
        self._values: dict[str, Any] = {text: self._parse(text) for text in texts}

    def describe_range(self) -> str:
        if not self._values:
            return f"{quote_value(self._key)} is null"
        texts = sorted(self._values, key=self._values.__getitem__)
        first, last = quote_value(texts[0]), quote_value(texts[-1])
        return f"{quote_value(self._key)} is from {first} to {last}"

    def _build_error(self, operand: str | None) -> DataError:
        return DataError(
            f"`where` cannot compare the partitions with {quote_value(operand or 'null')}: "
            f"{self.describe_range()}. Give one value of the same kind as all of them."
        )

    def _resolve_operand(self, operand: str) -> tuple[Any, bool]:
        """Return the value of `operand`, and whether it is a whole day."""
        relative = _RELATIVE_PATTERN.fullmatch(operand)
        if relative is None or operand in self._values:
            if (value := self._parse(operand)) is None:
                raise self._build_error(operand)
            return value, self._parse is _parse_time and len(operand) <= _MAX_DATE_LENGTH
        offset, is_latest = int(relative["offset"] or 0), relative["origin"].lower() == "latest"
        origin: Any = max(self._values.values()) if is_latest else datetime.now(UTC)
        if self._parse is _parse_time:
            return _truncate_to_day(origin) - timedelta(days=offset), True
        if not is_latest or (offset and self._parse is _parse_text):
            raise self._build_error(operand)
        return origin - offset if offset else origin, False

    def _select_by_operand(self, compare: Callable[[Any, Any], bool], operand: str) -> set[str]:
        bound, is_day = self._resolve_operand(operand)
        return {
            text
            for text, value in self._values.items()
            if compare(_truncate_to_day(value) if is_day else value, bound)
        }

    def select_texts(self, symbol: str, operands: Sequence[str | None]) -> set[str | None]:
        """Return the values that meet a condition. Null meets no comparison."""
        if symbol in (EQUALS, NOT_EQUALS):
            selected: set[str | None] = {None} if None in operands else set()
            for operand in filter(None, operands if self._values else ()):
                selected |= self._select_by_operand(operator.eq, operand)
            return selected if symbol == EQUALS else {None, *self._values} - selected
        bound = operands[0] if len(operands) == 1 else None
        if bound is None or self._has_mixed_kinds(bound):
            raise self._build_error(bound)
        return {*self._select_by_operand(COMPARISONS[symbol], bound)} if self._values else set()

    def _has_mixed_kinds(self, bound: str) -> bool:
        """As text, 10 would be below 9, and a stray `day=backup` above every date."""
        return self._parse is _parse_text and any(
            parse(bound) is not None for parse in (_parse_time, _parse_number)
        )


def _truncate_to_day(value: datetime) -> datetime:
    return datetime.combine(value.date(), time(), UTC)


def _add_date_key(partition: Partition) -> Partition:
    values = {normalize_name(key): value for key, value in partition.items()}
    if _DATE_KEY in values or not values.keys() >= set(_DATE_PART_KEYS):
        return partition
    parts = [values[key] for key in _DATE_PART_KEYS]
    return partition | {_DATE_KEY: "-".join(map(str, parts)) if all(parts) else None}


def _resolve_key(condition: Condition, keys: Sequence[str], origin: str) -> str:
    matches = [key for key in keys if normalize_name(key) == normalize_name(condition.key)]
    if not matches:
        raise DataError(
            f"`where` names {quote_value(condition.key)}, which is not a partition key of "
            f"{origin}; its keys are {format_names(keys)}. It selects key=value directories, so "
            "filter by any other column beforehand."
        )
    return condition.key if condition.key in matches else matches[0]


def select_files(files: Sequence[DataFile], where: Where, origin: str) -> list[DataFile]:
    """Return the files that meet `where`, or raise `DataError` if none does."""
    partitions = [_add_date_key(file.partition) for file in files]
    keys = list({key: None for partition in partitions for key in partition})
    indices: Sequence[int] = range(len(files))
    ranges = []
    for condition in parse_conditions(where):
        key = _resolve_key(condition, keys, origin)
        texts = [partition.get(key) for partition in partitions]
        values = _KeyValues(key, set(filter(None, texts)))
        selected = values.select_texts(condition.operator, condition.operands)
        indices = [index for index in indices if texts[index] in selected]
        ranges.append(values.describe_range())
    if not indices:
        raise DataError(
            f"No partition of {origin} meets `where`: {', and '.join(dict.fromkeys(ranges))}. "
            "Change the conditions."
        )
    return [files[index] for index in indices]
