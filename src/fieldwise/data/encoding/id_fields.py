"""Assign fields by feature id to entries that have none: libsvm text and sparse matrices."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fieldwise.arrays import Int64Array
from fieldwise.data.base.batch import Entries
from fieldwise.data.base.cells import compute_name_keys
from fieldwise.data.spec import list_field_members
from fieldwise.errors import FieldwiseError, quote_value

DEFAULT_FIELD = "rest"  # The field of the ids that are in no range.
_ID_RANGE_PATTERN = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")  # 18 digits always fit an int64.
_EMPTY_RANGE = 2**63 - 1, -(2**63)  # Sorts last, and contains no id.

IdRange = tuple[int, int, str]  # First id, last id (inclusive) and field name.


class _RangeTable(NamedTuple):
    """The ranges as columns. The last range is empty, and has `DEFAULT_FIELD`."""

    first_ids: Int64Array
    last_ids: Int64Array
    field_keys: Int64Array
    field_names: list[str]


def _parse_ranges(field_name: str, members: Any) -> Iterator[IdRange]:
    if isinstance(members, range) and members.step == 1:
        members = [f"{members.start}-{members.stop - 1}"] if members else []
    for member in list_field_members(members):
        match = _ID_RANGE_PATTERN.fullmatch(str(member).strip())
        if not match:
            raise FieldwiseError(
                f"Field {quote_value(field_name)} has {quote_value(member)}, but this data has "
                "feature ids and no columns. Give ids, or ranges such as 0-99."
            )
        first_id = int(match[1])
        last_id = int(match[2] or match[1])
        if first_id > last_id:
            raise FieldwiseError(
                f"Field {quote_value(field_name)} has the descending range {quote_value(member)}. "
                f"Give ids in ascending order, as in {last_id}-{first_id}."
            )
        yield first_id, last_id, str(field_name)


@dataclass(frozen=True)
class IdFields:
    ranges: tuple[IdRange, ...] = ()  # Sorted and disjoint.

    @classmethod
    def from_mapping(cls, fields: Mapping[str, Any]) -> "IdFields":
        """Parse `DataSpec.fields`. Adjacent or overlapping ranges of one field are merged."""
        parsed_ranges = [
            id_range
            for name, members in fields.items()
            for id_range in _parse_ranges(name, members)
        ]
        ranges: list[IdRange] = []
        for first_id, last_id, name in sorted(parsed_ranges):
            if ranges:
                previous_first_id, previous_last_id, previous_name = ranges[-1]
                if name == previous_name and first_id <= previous_last_id + 1:
                    ranges[-1] = previous_first_id, max(previous_last_id, last_id), name
                    continue
                if first_id <= previous_last_id:
                    raise FieldwiseError(
                        f"Id {first_id} is in both {quote_value(previous_name)} and "
                        f"{quote_value(name)}. Give it one field."
                    )
            ranges.append((first_id, last_id, name))
        return cls(tuple(ranges))

    @classmethod
    def from_state(cls, ranges: Iterable[Any]) -> "IdFields":
        """Read the `ranges` of a model file. Raise OverflowError if an id exceeds an int64."""
        return cls(
            tuple(
                (int(np.int64(first_id)), int(np.int64(last_id)), str(name))
                for first_id, last_id, name in ranges
            )
        )

    @cached_property
    def _table(self) -> _RangeTable:
        first_ids, last_ids, names = zip(*self.ranges, (*_EMPTY_RANGE, DEFAULT_FIELD), strict=True)
        return _RangeTable(
            np.array(first_ids), np.array(last_ids), compute_name_keys(names), list(names)
        )

    def assign_fields(self, entries: Entries) -> Entries:
        first_ids, last_ids, field_keys, field_names = self._table
        # The index -1 selects `DEFAULT_FIELD`.
        range_indices = np.searchsorted(first_ids, entries.features, "right") - 1
        range_indices[entries.features > last_ids[range_indices]] = -1
        return replace(
            entries,
            fields=field_keys[range_indices],
            get_field_name=lambda entry: field_names[range_indices[entry]],
        )
