"""Give a batch the columns that a model expects, where it has their values in another form."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fieldwise.data.base.batch import Batch, format_names
from fieldwise.data.base.cells import (
    Cells,
    CellTypeError,
    ListCells,
    TextCells,
    convert_objects_to_cells,
)
from fieldwise.data.base.names import format_index_level_name, is_nested_in
from fieldwise.data.base.values import convert_to_raw_uuid
from fieldwise.errors import quote_value
from fieldwise.kernels.parsing.cells import EMPTY


def _is_null_column(batch: Batch, name: str) -> bool:
    cells = batch.read_column(name)
    return not isinstance(cells, ListCells) and bool(np.all(cells.parse_numbers()[0] == EMPTY))


def _read_as_map(batch: Batch, name: str, field_names: Sequence[str]) -> Cells:
    keys = [field_name[len(name) + 1 :] for field_name in field_names]
    columns = [batch.read_scalars(field_name).to_strings() for field_name in field_names]
    rows = zip(*columns, strict=True)
    return convert_objects_to_cells([list(zip(keys, row, strict=True)) for row in rows])


def _find_column_reader(batch: Batch, name: str, is_list: bool) -> Callable[[], Cells] | None:
    is_present = batch.find_column(name) is not None
    if is_present and not is_list:
        return None
    field_names = [other for other in batch.names if is_nested_in(other, name)]
    # The model was trained on a map, and the batch has dicts. Other batches may have only nulls.
    if field_names and is_list and (not is_present or _is_null_column(batch, name)):
        return partial(_read_as_map, batch, name, field_names)
    if is_present:
        return None
    if field_names:
        raise CellTypeError(
            f"{batch.origin}, column {quote_value(name)}: A cell holds a dict, with the fields "
            f"{format_names(field_names)}. Give a string or a number."
        )
    if any(is_nested_in(name, other) and _is_null_column(batch, other) for other in batch.names):
        return partial(TextCells.create_empty, len(batch))
    # Format 1 took the further levels of an unnamed index in CSV as the columns x1, x2 and so on.
    if name.startswith("x") and name[1:].isdecimal():
        level_name = format_index_level_name(int(name[1:]))
        return partial(batch.read_column, level_name) if level_name in batch.names else None
    return None


def add_derived_columns(batch: Batch, names: Iterable[str], list_names: Container[str]) -> Batch:
    """Add those of `names` that `batch` lacks and implies. Those in `list_names` are lists."""
    plain_names = {name for name in batch.names if name not in list_names}
    readers = {
        name: reader
        for name in names
        if name not in plain_names
        and (reader := _find_column_reader(batch, name, is_list=name in list_names))
    }
    if not readers:
        return batch
    return batch.append_columns(readers, lambda name: readers[name]())


def _convert_to_raw_uuids(cells: Cells) -> Cells:
    if isinstance(cells, ListCells) and isinstance(cells.items, TextCells):
        return replace(cells, items=_convert_to_raw_uuids(cells.items))  # type: ignore[arg-type]
    if isinstance(cells, TextCells):
        return TextCells.from_strings(list(map(convert_to_raw_uuid, cells.to_strings())))
    return cells


def use_raw_uuids(batch: Batch, names: Iterable[str]) -> Batch:
    """Apply `convert_to_raw_uuid` to the columns `names`, unless the rows are lines of text."""
    if batch.line_unit == "line":
        return batch
    indices = set(map(batch.find_column, names))

    def read_column_at(index: int) -> Cells:
        cells = batch.read_column_at(index)
        return _convert_to_raw_uuids(cells) if index in indices else cells

    return replace(batch, read_column_at=read_column_at)
