"""Turn the fields of structs and nested dicts into columns with dotted names, such as `user.age`.

A column that cannot be flattened stays as it is, so it causes an error only if it is read.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fieldwise.data.base.names import NESTING_SEPARATOR
from fieldwise.data.base.values import is_null
from fieldwise.limits import MAX_COLUMNS, MAX_NESTED_KEYS, MAX_NESTING_DEPTH

ABSENT: Any = object()  # The result of `find_nested_value` for a name that a record lacks.
_EMPTY_RECORD: Mapping[Any, Any] = {}


class RecordColumn:
    """A lazy view of one column of a list of dicts, so that unused columns are never read."""

    def __init__(self, records: Sequence[Mapping[Any, Any]], name: Any) -> None:
        self._records = records
        self._name = name

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Any]:
        return (record.get(self._name) for record in self._records)

    def __getitem__(self, rows: slice) -> list[Any]:
        return [record.get(self._name) for record in self._records[rows]]


class _MapColumn:
    """A view of dicts as lists of (key, value), the form in which pandas reads a Parquet map."""

    def __init__(self, records: Sequence[Mapping[Any, Any]]) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, rows: slice) -> list[Any]:
        return [list(record.items()) for record in self._records[rows]]


def _read_records(column: Any) -> list[Mapping[Any, Any]] | None:
    """Return the cells of a column of dicts, with an empty dict for a null, or else None."""
    if not isinstance(column, (list, tuple, RecordColumn)):
        dtype = getattr(column, "dtype", None)
        if not (isinstance(dtype, np.dtype) and dtype.hasobject):
            return None
    if not isinstance(next((cell for cell in column if not is_null(cell)), None), Mapping):
        return None
    records = [_EMPTY_RECORD if is_null(cell) else cell for cell in column]
    has_only_dicts = all(issubclass(cell_type, Mapping) for cell_type in set(map(type, records)))
    return records if has_only_dicts else None


def _flatten_column(name: str, column: Any, depth: int) -> Iterator[tuple[str, Any]]:
    children: list[tuple[Any, Any]] = []
    if depth < MAX_NESTING_DEPTH:
        if "list_children" in vars(type(column)):  # An `ArrowColumn`.
            children = [(child.field.name, child) for child in column.list_children()]
        elif (records := _read_records(column)) is not None:
            keys = {key: None for record in records for key in record}
            if 0 < len(keys) <= MAX_NESTED_KEYS:
                children = [(key, RecordColumn(records, key)) for key in keys]
            else:
                column = _MapColumn(records) if keys else [None] * len(records)
    if not children:
        yield name, column
    for key, child in children:
        yield from _flatten_column(f"{name}{NESTING_SEPARATOR}{key}", child, depth + 1)


def flatten_columns(names: Sequence[str], columns: Sequence[Any]) -> tuple[list[str], list[Any]]:
    """Replace each column of structs or dicts with its fields, within `MAX_COLUMNS` columns.

    As in `find_nested_value`, a column that has a dotted name hides the field of that name.
    """
    flat_columns = []
    top_level_names = set(names)
    n_spare_columns = max(MAX_COLUMNS - len(names), 0)
    for name, column in zip(names, columns, strict=True):
        fields = []
        for field in _flatten_column(name, column, depth=0):
            if field[0] == name or field[0] not in top_level_names:
                fields.append(field)
            if len(fields) > n_spare_columns + 1:
                fields = [(name, column)]
                break
        n_spare_columns -= len(fields) - 1
        flat_columns += fields
    return [name for name, _ in flat_columns], [column for _, column in flat_columns]


def find_nested_value(record: Mapping[Any, Any], name: str, depth: int = 0) -> Any:
    """Return the value of a column, or `ABSENT`. The fields of a null or empty dict are None."""
    if name in record:
        return record[name]
    end = -1
    while depth < MAX_NESTING_DEPTH and (end := name.find(NESTING_SEPARATOR, end + 1)) >= 0:
        parent = record.get(name[:end], ABSENT)
        if isinstance(parent, Mapping):
            value = find_nested_value(parent, name[end + 1 :], depth + 1) if parent else None
            if value is not ABSENT:
                return value
        elif is_null(parent):
            return None
    return ABSENT


def add_nested_values(record: Mapping[Any, Any], names: Collection[str]) -> dict[Any, Any]:
    """Return a copy of `record` that also has those of the dotted `names` that are nested in it."""
    flat_record = dict(record)
    for name in names:
        if (value := find_nested_value(record, name)) is not ABSENT:
            flat_record[name] = value
    return flat_record
