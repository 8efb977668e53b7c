"""Assign transforms to the fields of `DataSpec.fields`, and sort them by field."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fieldwise.data.base.batch import normalize_name
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.profiling.profile import Profile, check_field_count
from fieldwise.data.spec import list_field_members
from fieldwise.errors import FieldwiseError, quote_value

_DIGITS_PATTERN = re.compile(r"([0-9]{1,18})")  # Bounded, as `int` rejects very long strings.


def _compute_natural_sort_key(name: str) -> tuple[list[Any], str]:
    """Return a key that sorts C2 before C10."""
    tokens = _DIGITS_PATTERN.split(normalize_name(name))  # Those at odd indices are digits.
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def _resolve_members(profile: Profile, members: Any) -> list[str]:
    if profile.entry_counter:
        return list(map(str, list_field_members(members)))
    return [
        name for item in list_field_members(members) for name in profile.resolve_column_names(item)
    ]


def _map_inputs_to_fields(profile: Profile, input_names: set[str]) -> dict[str, str]:
    """Return the field of each input that `profile.spec.fields` lists."""
    field_by_input: dict[str, str] = {}
    for field, members in profile.spec.fields.items():
        for name in _resolve_members(profile, members):
            subject = f"Field {quote_value(field)} has {quote_value(name)}"
            if name in field_by_input:
                raise FieldwiseError(
                    f"{subject}, which is also in {quote_value(field_by_input[name])}. Remove it."
                )
            if name not in input_names:
                raise FieldwiseError(f"{subject}, which is not an input. Remove it.")
            field_by_input[name] = str(field)
    # An input that is not listed forms a field of its own name.
    conflicts = (input_names - set(field_by_input)) & set(field_by_input.values())
    if conflicts:
        raise FieldwiseError(
            f"Field {quote_value(min(conflicts))} has the name of a column that is not in it. "
            "Rename it."
        )
    return field_by_input


def assign_fields(
    profile: Profile, transforms: Sequence[ColumnTransform], input_names: Sequence[str]
) -> list[ColumnTransform]:
    """Return `transforms` with their fields, in an order that is independent of the column order.

    `input_names` are the columns of a table, or the fields of entries.
    """
    if profile.id_fields is None:  # Otherwise `spec.fields` lists ids, and is already applied.
        field_by_input = _map_inputs_to_fields(profile, set(input_names))
        transforms = [
            replace(transform, field=field_by_input.get(transform.column, transform.field))
            for transform in transforms
        ]
    n_fields = len({transform.field for transform in transforms})
    check_field_count(n_fields, profile.first_batch.origin)
    return sorted(
        transforms,
        key=lambda transform: (
            _compute_natural_sort_key(transform.field),
            _compute_natural_sort_key(transform.name),
        ),
    )
