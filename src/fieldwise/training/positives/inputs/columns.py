"""Decide what each column of a log is: the item's, the context's, an id, or the time."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fieldwise.data.base.batch import Batch, Source, format_names, map_batches
from fieldwise.data.base.cells import Cells, NumberCells, TextCells
from fieldwise.data.base.derived_sources import MappedSource
from fieldwise.data.base.key_counter import build_hash_table, look_up_keys
from fieldwise.data.base.names import has_id_name
from fieldwise.data.encoding.target import DEFAULT_LABEL_COLUMN, Target
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.negatives import check_labels_are_positive, concat_cells
from fieldwise.data.profiling import column_formats
from fieldwise.data.profiling.profile import Profile, read_first_batch
from fieldwise.data.profiling.roles import choose_transforms
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.data.spec import DataSpec
from fieldwise.errors import DataError, quote_value
from fieldwise.kernels.parsing.cells import MISSING_KEY
from fieldwise.training.positives.inputs.log import FIELD_NAMES, find_last_indices
from fieldwise.training.preparation.examples import read_row_times

_USER_NAME_PATTERN = re.compile(
    r"(user|customer|visitor|member|account|client|session|^u)s?[\W_]?(id|key|name)?$", re.I
)


class _ItemColumns:
    """Looks up the columns of a catalogue by item id. An unknown id has missing cells."""

    def __init__(self, items: InMemoryTable, item_columns: tuple[str, ...]) -> None:
        keys = items.compute_keys(item_columns[0], numeric_keys=False)
        rows = find_last_indices(keys)
        self._hash_table = build_hash_table(keys[rows])
        self._rows = np.append(rows, len(keys))
        self._cells = {
            name: concat_cells(
                [*(batch.read_column(name) for batch in items.batches), TextCells.create_empty(1)]
            )
            for name in item_columns[1:]
        }

    def read_column(self, name: str, ids: Cells) -> Cells:
        indices = look_up_keys(self._hash_table, ids.compute_keys(numeric_keys=False))  # type: ignore[union-attr]
        return self._cells[name].take(self._rows[indices])  # type: ignore[no-any-return]


def _complete_batch(target: Target, catalogue: _ItemColumns | None, batch: Batch) -> Batch:
    if batch.entries or not batch.has_header:
        raise DataError(f"{batch.origin} does not name its columns. Give a table with a header.")
    check_labels_are_positive(batch, target.column)
    item_id, *side_columns = target.item_columns
    for name in filter(None, [target.context_id, *([] if catalogue else side_columns)]):
        batch.get_column_index(name)  # Raises an error that lists only the real columns.
    ids = batch.read_scalars(item_id)
    is_missing = ids.compute_keys(numeric_keys=False) == MISSING_KEY
    batch.check_rows(is_missing, item_id, "has no item id. Give the row one, or drop it")
    candidates = [*(side_columns if catalogue else []), target.column]
    names = [*batch.names, *(name for name in candidates if batch.find_column(name) is None)]
    label_index = replace(batch, names=names).get_column_index(target.column)

    def read_column_at(index: int) -> Cells:
        if index == label_index:
            return NumberCells(np.ones(len(batch), np.int8))
        if catalogue is None or index < len(batch.names):
            return batch.read_column_at(index)
        return catalogue.read_column(names[index], ids)

    return replace(batch, names=names, read_column_at=read_column_at, frame=None, records=None)


def complete_source(source: Source, target: Target, items: InMemoryTable | None) -> Source:
    """Validate a log. Add a label of 1, and from `items`, the item columns that it lacks."""
    catalogue = None if items is None else _ItemColumns(items, target.item_columns)
    return MappedSource(source, partial(_complete_batch, target, catalogue))


def open_items(items: Any) -> InMemoryTable | None:
    return None if items is None else InMemoryTable(items, "The catalogue")


def create_target(spec: DataSpec) -> Target:
    """Return a target with the column names as the user gave them."""
    return Target(
        spec.task,
        spec.label or DEFAULT_LABEL_COLUMN,
        weight=spec.weight,
        item_columns=tuple(spec.item_columns or ()),
        context_id=spec.context_id,
    )


def create_profile(source: Source, spec: DataSpec, target: Target) -> Profile:
    """Return a profile without rows, whose target has the data's column names."""
    profile = Profile(read_first_batch(source), spec, target)
    resolve_name = profile.resolve_column_name
    item_columns = tuple(dict.fromkeys(map(resolve_name, target.item_columns)))
    context_id = resolve_name(target.context_id) if target.context_id else None
    profile.target = replace(target, item_columns=item_columns, context_id=context_id)
    origin = profile.first_batch.origin
    if context_id in item_columns:
        raise DataError(
            f"{origin}: column {quote_value(context_id)} is both the context's id and an item "
            "column. Remove it from one."
        )
    for name in filter(None, (*item_columns, context_id)):
        if name not in profile.column_counters:
            raise DataError(
                f"{origin}: column {quote_value(name)} is an item column or the context's id, but "
                "it is ignored, or is the label or the weight. Remove it from one."
            )
    return profile


def _choose_context_id(profile: Profile) -> str:
    """Prefer a name such as `user`, then one such as `shop_id`, then more distinct values."""
    time_column = profile.spec.time_column and profile.resolve_column_name(profile.spec.time_column)
    ranking = []
    for name, counter in profile.column_counters.items():
        is_date = counter.is_time or (
            column_formats.has_text(counter) and column_formats.parse_column_dates(counter)
        )
        is_category = profile.roles.get(name, "category") in ("category", "text")
        if name in (*profile.target.item_columns, time_column) or counter.is_list:
            continue
        if is_category and not is_date and not column_formats.is_empty_column(counter):
            n_values = len(counter.estimate_counts())
            is_user = bool(_USER_NAME_PATTERN.search(name.strip()))
            ranking.append((n_values < profile.n_rows, is_user, has_id_name(name), n_values, name))
    if not ranking:
        raise DataError(
            f"{profile.first_batch.origin} has no column that identifies a context, such as a "
            f"user, among {format_names(profile.input_columns)}. Add one, or name fewer item "
            "columns."
        )
    return max(ranking)[-1]


def _varies_within_contexts(source: Source, column: str, context_id: str, threads: int) -> bool:
    """Whether a date is that of an event, as opposed to a user's date of birth."""

    def read_keys(batch: Batch) -> Any:
        return [batch.read_scalars(name).compute_keys(False) for name in (context_id, column)]

    contexts, dates = np.hstack(list(map_batches(read_keys, source, threads)))
    _, first_rows, indices = np.unique(contexts, return_index=True, return_inverse=True)
    return bool((dates != dates[first_rows][indices]).any())


def _has_time_in_every_row(source: Source, column: str, threads: int) -> bool:
    try:
        for _ in map_batches(partial(read_row_times, column=column), source, threads):
            pass
    except DataError:
        return False
    return True


def assign_columns(
    profile: Profile, source: Source, threads: int
) -> tuple[list[ColumnTransform], str | None]:
    """Set the context id of `profile.target`. Return the transforms, and the time column.

    The time column orders the rows. It is a feature only if the user gave it a role.
    """
    target = profile.target
    context_id = target.context_id or _choose_context_id(profile)
    target = profile.target = replace(target, context_id=context_id)
    names_with_roles = set(profile.roles)
    for name in context_id, target.item_columns[0]:
        if profile.roles.setdefault(name, "category") not in ("category", "text"):
            raise DataError(
                f"Column {quote_value(name)} is an id, so its role cannot be "
                f"{profile.roles[name]}. Give it the role category or text."
            )
    transforms = choose_transforms(profile)

    time_column = profile.spec.time_column and profile.resolve_column_name(profile.spec.time_column)
    date_columns = {transform.column for transform in transforms if transform.kind == "time"}
    for name in sorted(date_columns.difference(target.item_columns)):
        if time_column is None and _varies_within_contexts(source, name, context_id, threads):
            time_column = name if _has_time_in_every_row(source, name, threads) else None
    kept_columns = {*names_with_roles, *target.item_columns, context_id}
    transforms = [
        replace(transform, field=FIELD_NAMES[transform.column in target.item_columns])
        for transform in transforms
        if transform.column != time_column or time_column in kept_columns
    ]
    return sorted(transforms, key=lambda transform: transform.field), time_column
