"""Create each column's transforms, from the role that the user gave it or from its values."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.data.base import time_formats
from fieldwise.data.base.dates import AMBIGUOUS_DATE_CAUSE, NOT_A_DATE_CAUSE
from fieldwise.data.base.names import has_id_name
from fieldwise.data.base.spreadsheet_ids import check_spreadsheet_ids
from fieldwise.data.encoding.drift.ranges import UNITS_PER_SECOND, UNIX_TIME_RANGE
from fieldwise.data.encoding.feature_lookup import warn_about_rounded_ids
from fieldwise.data.encoding.transforms import (
    ColumnTransform,
    NumberSummary,
    TransformKind,
)
from fieldwise.data.encoding.vectors.projection import Projection
from fieldwise.data.encoding.vocabulary_encoder import MAX_TRANSFORMS
from fieldwise.data.profiling import column_formats
from fieldwise.data.profiling.fields import assign_fields
from fieldwise.data.profiling.numeric_columns import (
    Histogram,
    are_integers,
    build_histogram,
    compute_bin_edges,
    is_quantity,
)
from fieldwise.data.profiling.profile import Profile
from fieldwise.data.profiling.row_numbers import is_row_number
from fieldwise.data.profiling.time_columns import create_time_transforms
from fieldwise.data.profiling.value_counters import ColumnValueCounter
from fieldwise.data.spec import list_field_members
from fieldwise.errors import DataError, FieldwiseError, FieldwiseWarning, quote_value
from fieldwise.kernels.parsing.cells import EMPTY, NULL_MARKER
from fieldwise.limits import MAX_VECTOR_LENGTH


def _format_role_option(column: str, role: str) -> str:
    return f"`columns={{{quote_value(column)}: {role!r}}}`"


@dataclass(frozen=True, slots=True, eq=False)
class _Column:
    """One column of a profile."""

    profile: Profile
    name: str

    @property
    def counter(self) -> ColumnValueCounter:
        return self.profile.column_counters[self.name]

    @property
    def text_role_remedy(self) -> str:
        return f"or pass {_format_role_option(self.name, 'text')}"

    def build_histogram(self) -> Histogram:
        _, numbers = self.counter.parse_numbers()
        return build_histogram(numbers, self.counter.estimate_counts())

    def summarize_values(self, histogram: Histogram) -> NumberSummary | None:
        return NumberSummary.from_histogram(*histogram, self.counter.estimate_counts().sum())

    def is_quantity(self, histogram: Histogram) -> bool:
        return is_quantity(histogram, self.profile.samples.get_sample(self.name))

    def format_message(self, cause: str, code: int | None = None) -> str:
        """Return a message about this column. `{}` in `cause` stands for the value with `code`."""
        if code is not None:
            cause = cause.replace("{}", quote_value(self.counter.get_text(code)), 1)
        return f"{self.profile.first_batch.origin}: column {quote_value(self.name)} {cause}."

    def warn(self, cause: str, code: int | None = None) -> None:
        warnings.warn(self.format_message(cause, code), FieldwiseWarning, stacklevel=2)

    def parse_seconds(self, time_format: str) -> Float64Array:
        """Return the seconds of each value. Raise `DataError` if one is not in `time_format`."""
        seconds = column_formats.parse_column_seconds(self.counter, time_format)
        is_present = ~np.isin(self.counter.parse_numbers()[0], (EMPTY, NULL_MARKER))
        if len(invalid_codes := np.flatnonzero(np.isnan(seconds) & is_present)):
            cause = f"{time_formats.get_invalid_time_cause(time_format)}, {self.text_role_remedy}"
            raise DataError(self.format_message(cause, invalid_codes[0]))
        return seconds

    def check_scalar(self) -> None:
        if self.counter.is_list:
            raise DataError(self.format_message("holds lists. Give it the role list or list-sum"))


# Categories.


def _can_use_numeric_keys(column: _Column) -> bool:
    return column_formats.is_numeric_column(column.counter) and not column.counter.is_time


def _warn_about_rounded_ids(column: _Column) -> None:
    if column_formats.has_rounded_ids(column.counter):
        warn_about_rounded_ids(column.name)


def _warn_about_stray_words(column: _Column, word_codes: Int64Array) -> None:
    """Warn if the column would be a quantity without its few words."""
    if not column_formats.has_stray_words(column.counter, word_codes):
        return
    if column.is_quantity(column.build_histogram()):
        cause = "holds {} among numbers, so it is read as text. Correct the cell"
        column.warn(f"{cause}, {column.text_role_remedy}", word_codes[0])


def _create_text_transforms(column: _Column) -> list[ColumnTransform]:
    column.check_scalar()
    return [ColumnTransform(column.name, "category", field=column.name)]


def _create_category_transforms(column: _Column) -> list[ColumnTransform]:
    column.check_scalar()
    if not len(column_formats.find_words(column.counter)):
        _warn_about_rounded_ids(column)
    numeric_keys = _can_use_numeric_keys(column)
    return [ColumnTransform(column.name, "category", field=column.name, numeric_keys=numeric_keys)]


# Numbers.


def _reject_words(column: _Column, word_codes: Int64Array) -> None:
    if len(word_codes):
        cause = f"holds {{}} among numbers. Write a plain number, {column.text_role_remedy}"
        raise DataError(column.format_message(cause, word_codes[0]))


def _create_binned_transform(column: _Column, histogram: Histogram) -> ColumnTransform:
    edges = compute_bin_edges(histogram.values, histogram.counts)
    summary = column.summarize_values(histogram)
    transform = ColumnTransform(column.name, "number", column.name, edges=edges, summary=summary)
    time_format = time_formats.DURATION if column.counter.is_duration else None
    return replace(transform, time_format=time_format)


def _create_seconds_transforms(column: _Column) -> list[ColumnTransform]:
    """Bin times of day or durations in text. Return an empty list for any other column."""
    time_format = column_formats.find_time_format(column.counter, time_formats.NUMBER_FORMATS)
    if time_format is None:
        return []
    histogram = build_histogram(column.parse_seconds(time_format), column.counter.estimate_counts())
    return [replace(_create_binned_transform(column, histogram), time_format=time_format)]


def _create_number_transforms(column: _Column) -> list[ColumnTransform]:
    column.check_scalar()
    if transforms := _create_seconds_transforms(column):
        return transforms
    _reject_words(column, column_formats.find_words(column.counter))
    return [_create_binned_transform(column, column.build_histogram())]


# Dates.


def _bin_dates(
    column: _Column, seconds: Float64Array, day_first: bool | None, time_format: str | None
) -> list[ColumnTransform]:
    histogram = build_histogram(seconds, column.counter.estimate_counts())
    summary = column.summarize_values(histogram)
    transforms = create_time_transforms(column.name, histogram, day_first, time_format)
    return [replace(transform, summary=summary) for transform in transforms]


def _create_date_transforms(column: _Column) -> list[ColumnTransform]:
    column.check_scalar()
    counter = column.counter
    if transforms := _create_seconds_transforms(column):
        return transforms
    time_format = None
    if not (counter.is_time or column_formats.parse_column_dates(counter)):
        time_format = time_formats.detect_number_format(counter.parse_numbers()[1])
        time_format = time_format or column_formats.find_time_format(counter, [time_formats.PERIOD])
    if time_format is None:
        return _create_calendar_transforms(column, has_date_role=True)
    return _bin_dates(column, column.parse_seconds(time_format), None, time_format)


def _holds_unix_event_times(column: _Column) -> bool:
    """Whether the column is the spec's `time_column`, and all of its numbers are Unix times."""
    profile = column.profile
    name = profile.spec.time_column
    if name is None or profile.resolve_column_name(name) != column.name:
        return False
    numbers = column.build_histogram().values
    if not (len(numbers) and _can_use_numeric_keys(column)):
        return False
    earliest, latest = UNIX_TIME_RANGE
    return any(
        earliest <= numbers[0] / unit <= numbers[-1] / unit <= latest for unit in UNITS_PER_SECOND
    )


def _create_calendar_transforms(column: _Column, *, has_date_role: bool) -> list[ColumnTransform]:
    """Return an empty list if the column is other text and `has_date_role` is False."""
    candidates = column_formats.parse_column_dates(column.counter)
    if not candidates:
        code = column_formats.find_invalid_date(column.counter, has_date_role=has_date_role)
        if code is None:
            return []
        raise DataError(
            column.format_message(f"{NOT_A_DATE_CAUSE}, {column.text_role_remedy}", code)
        )
    if len(candidates) > 1:
        ambiguous_code = int(np.nanargmax(np.abs(candidates[True] - candidates[False])))
        raise DataError(column.format_message(AMBIGUOUS_DATE_CAUSE, ambiguous_code))

    ((day_first, seconds),) = candidates.items()
    return _bin_dates(column, seconds, day_first, None)


# Lists and vectors.


def _create_list_transforms(column: _Column, kind: TransformKind) -> list[ColumnTransform]:
    separator = column_formats.infer_list_separator(column.counter)
    transform = ColumnTransform(column.name, kind, field=column.name, separator=separator)
    item_counter = column.counter.count_items(transform.split_cells)
    column.profile.column_counters[column.name] = item_counter  # Avoids splitting again later.
    numeric_keys = column_formats.is_numeric_column(item_counter)
    return [replace(transform, numeric_keys=numeric_keys)]


def _create_vector_transforms(column: _Column) -> list[ColumnTransform]:
    """The projection has rank 0 until `training.preparation.vectors` learns it."""
    if column.counter.vector_format is None:
        raise DataError(column.format_message("holds no vector. Give some rows one, or ignore it"))
    length, separator = column.counter.vector_format
    if length > MAX_VECTOR_LENGTH:
        cause = f"holds vectors of length {length:,}, and the limit is {MAX_VECTOR_LENGTH:,}"
        raise DataError(column.format_message(f"{cause}. Reduce their dimensions, or ignore it"))
    transform = ColumnTransform(column.name, "vector", field=column.name, separator=separator)
    return [replace(transform, projection=Projection.create_empty(length))]


# Dispatch by role, and inference of a role.

# For each of `data.spec.ROLES` except "ignore", whose columns a profile omits.
_TRANSFORM_FACTORIES: Mapping[str, Callable[[_Column], list[ColumnTransform]]] = {
    "category": _create_category_transforms,
    "text": _create_text_transforms,
    "number": _create_number_transforms,
    "date": _create_date_transforms,
    "list": partial(_create_list_transforms, kind="list"),
    "list-sum": partial(_create_list_transforms, kind="list-sum"),
    "vector": _create_vector_transforms,
}


def _infer_number_or_category(column: _Column) -> ColumnTransform:
    word_codes = column_formats.find_words(column.counter)
    if len(word_codes) and column_formats.has_malformed_numbers(column.counter, word_codes):
        _reject_words(column, word_codes)
    numeric_keys = _can_use_numeric_keys(column)
    if numeric_keys:
        histogram = column.build_histogram()
        is_id = has_id_name(column.name) and are_integers(histogram.values)
        if not is_id and column.is_quantity(histogram):
            return _create_binned_transform(column, histogram)
    if len(word_codes):
        _warn_about_stray_words(column, word_codes)
    else:
        _warn_about_rounded_ids(column)
    return ColumnTransform(column.name, "category", field=column.name, numeric_keys=numeric_keys)


def _infer_transforms(column: _Column) -> list[ColumnTransform]:
    counter = column.counter
    if counter.vector_format:
        return _create_vector_transforms(column)
    if column_formats.is_empty_column(counter):
        return []
    if counter.is_categorical:
        return _create_category_transforms(column)
    if counter.is_list or column_formats.has_text_lists(counter):
        return _create_list_transforms(column, "list")
    if _holds_unix_event_times(column):
        return _create_date_transforms(column)
    may_be_dates = column_formats.has_text(counter) or counter.is_time
    if may_be_dates and (transforms := _create_calendar_transforms(column, has_date_role=False)):
        return transforms
    if counter.is_duration:
        return _create_number_transforms(column)
    may_be_seconds = may_be_dates and column_formats.has_conclusive_times(counter)
    if may_be_seconds and (transforms := _create_seconds_transforms(column)):
        return transforms
    return [_infer_number_or_category(column)]


def _create_column_transforms(profile: Profile, name: str) -> list[ColumnTransform]:
    role = profile.roles.get(name)
    create_transforms = _infer_transforms if role is None else _TRANSFORM_FACTORIES[role]
    transforms = create_transforms(_Column(profile, name))
    if transforms and not (role and transforms[0].is_binned):
        check_spreadsheet_ids(name, profile.column_counters[name].chunks, transforms[0].is_binned)
    return transforms


def _find_row_number_columns(profile: Profile) -> list[str]:
    """Return the columns that number the rows, except those that the spec refers to."""
    spec = profile.spec
    groups = [*map(list_field_members, spec.fields.values()), *spec.named_crosses]
    references = [column for group in groups for column in group]
    references += [spec.time_column] if spec.time_column else []
    requested_names = set(profile.roles)
    for reference in references:
        with suppress(DataError):  # A cross may name a field. Later checks reject unknown names.
            requested_names.update(profile.resolve_column_names(reference))
    return [
        name
        for name in profile.column_counters
        if name not in requested_names
        and is_row_number(profile, name, has_id_name=has_id_name(name))
    ]


def _create_table_transforms(profile: Profile) -> list[ColumnTransform]:
    row_number_columns = _find_row_number_columns(profile)
    if len(row_number_columns) == len(profile.column_counters):  # There is no other input.
        row_number_columns = []
    transforms = []
    for name in profile.column_counters:
        if name in row_number_columns:
            remedy = f"To train on it, pass {_format_role_option(name, 'number')}"
            _Column(profile, name).warn(f"is a running row number, so it is left out. {remedy}")
        else:
            transforms += _create_column_transforms(profile, name)
    return transforms


def _create_entry_transforms(profile: Profile, field_names: list[str]) -> list[ColumnTransform]:
    roles = {str(name): role for name, role in profile.spec.columns.items()}
    for name, role in roles.items():
        if role != "ignore" or name not in field_names:
            raise FieldwiseError(
                f"This data has no column {quote_value(name)}. Only its fields can be ignored."
            )
    return [
        ColumnTransform(name, "entries", field=name) for name in field_names if name not in roles
    ]


def choose_transforms(profile: Profile) -> list[ColumnTransform]:
    """Return the transforms of all inputs, sorted by field."""
    if profile.entry_counter:
        input_names = list(profile.entry_counter.field_names.values())
        transforms = _create_entry_transforms(profile, input_names)
    else:
        input_names = list(profile.column_counters)
        transforms = _create_table_transforms(profile)
    origin = profile.first_batch.origin
    if not transforms:
        raise DataError(f"{origin} has no column to learn from. Add one beside the label.")
    if len(transforms) > MAX_TRANSFORMS:
        raise DataError(
            f"{origin} needs {len(transforms):,} transforms, up to three for each column of dates, "
            f"and the limit is {MAX_TRANSFORMS:,}. Ignore some columns."
        )
    return assign_fields(profile, transforms, input_names)
