"""Resolve the crosses that the user named."""

from collections.abc import Sequence
from typing import Any

from fieldwise.data.base.batch import normalize_name
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.profiling.profile import check_field_count
from fieldwise.errors import FieldwiseError, quote_value
from fieldwise.model.family import Family
from fieldwise.training.crosses.building import Cross


def resolve_named_crosses(
    named_crosses: Sequence[Sequence[Any]], encoder: Encoder, family: Family
) -> list[Cross]:
    """A member is the name or the index of a column, or a part of a date such as `day.hour`."""
    if named_crosses and not encoder.is_tabular:
        raise FieldwiseError("Crosses combine the columns of a table. Give a table, or no crosses.")
    if named_crosses and not family.keeps_fields:
        raise FieldwiseError(
            f"A cross is a field, which the family {family.name} lacks. Use ffm or linear."
        )
    crosses = []
    for names in named_crosses:
        members = sorted({_find_member(name, encoder) for name in names})
        if len(members) < len(names):
            raise FieldwiseError(
                f"The cross {quote_value(tuple(names))} repeats a column. Name each one once."
            )
        crosses.append(Cross(tuple(members)))
    crosses = list(dict.fromkeys(crosses))
    check_field_count(encoder.n_fields + len(crosses), "The data with its crosses")
    return crosses


def _find_member(member: Any, encoder: Encoder) -> int:
    names = [transform.name for transform in encoder.transforms]
    name = str(member)
    columns = encoder.training_columns
    if name not in names and not isinstance(member, str) and member in range(len(columns)):
        name = columns[member]
    if name not in names:
        name = {normalize_name(known): known for known in names}.get(normalize_name(name), name)
    if name not in names:
        raise FieldwiseError(
            f"A cross names {quote_value(member)}, which is not an input of the model. "
            f"Choose from {quote_value(', '.join(names), 200)}."
        )
    index = names.index(name)
    if not encoder.transforms[index].is_scalar:
        content = "lists" if encoder.transforms[index].is_list else "vectors"
        raise FieldwiseError(
            f"A cross names {quote_value(name)}, which holds {content}. "
            "Cross columns of single values."
        )
    return index
