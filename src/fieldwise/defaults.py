"""Distinguish an option that was omitted from one that was given with its default value.

A marked default equals the plain value, and remains marked through `dataclasses.replace`.
"""

from typing import Any, TypeVar

Value = TypeVar("Value", str, float)


class _DefaultText(str):
    __slots__ = ()


class _DefaultNumber(float):
    __slots__ = ()


def mark_default(value: Value) -> Value:
    """Return a value equal to `value`, for which `is_given` is False."""
    return _DefaultText(value) if isinstance(value, str) else _DefaultNumber(value)


def is_given(value: Any) -> bool:
    """Return False for None and for a result of `mark_default`."""
    return value is not None and not isinstance(value, (_DefaultText, _DefaultNumber))
