"""Encode sparse entries: libffm text, libsvm text and sparse matrices."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fieldwise.arrays import Int16Array, Int64Array, Tensors, compute_offsets
from fieldwise.data.base.batch import Batch, Entries, check_row_lengths, format_names
from fieldwise.data.base.cells import LIST_TYPES, compute_name_keys, format_cell
from fieldwise.data.encoding.drift.monitor import MIN_WARNING_ROWS
from fieldwise.data.encoding.encoder import RawRows
from fieldwise.data.encoding.id_fields import IdFields
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.vocabulary_encoder import VocabularyEncoder
from fieldwise.data.readers.frames import FrameSource, as_records
from fieldwise.errors import DataError, quote_value
from fieldwise.kernels.parsing.cells import MISSING_KEY
from fieldwise.kernels.parsing.entries import encode_entries
from fieldwise.limits import MAX_ROW_FEATURES, MAX_VALUE

MIN_ENTRIES_PER_ROW = 0.5  # With fewer on average, most rows must be empty, which gets a warning.
# Scaled values are clipped at four times the bound that scaling gives those of the training rows.
MAX_SCALED_VALUE = 32.0
FORMAT_1_MAX_SCALED_VALUE = 8.0  # For a model file without `max_value`.
_RECORDS_ORIGIN = "The input"  # The name of a list of records in error messages.


def _is_valid_value(value: Any) -> bool:
    number = value.item() if isinstance(value, np.generic) else value
    return isinstance(number, (int, float)) and abs(number) <= MAX_VALUE


def _list_feature_values(cell: Any) -> Iterable[tuple[Any, Any]]:
    """Return the (feature, value) pairs of a feature, a list of features or a mapping to values."""
    if isinstance(cell, Mapping):
        return cell.items()
    return [(feature, 1) for feature in (cell if isinstance(cell, LIST_TYPES) else [cell])]


def convert_records_to_entries(
    records: Sequence[Mapping[Any, Any]], *, has_fields: bool
) -> Entries:
    """Convert `{field: feature}`, `{field: [features]}` or `{field: {feature: value}}` records.

    If `has_fields` is False, a record is `{feature: value}`. A missing feature gives no entry.
    """
    offsets = [0]
    field_names = []
    feature_names = []
    values = []
    for record in as_records(records):
        for field, cell in record.items() if has_fields else [("", record)]:
            for feature, value in _list_feature_values(cell):
                if not _is_valid_value(value):
                    raise DataError(
                        f"Feature {quote_value(feature)} has the value {quote_value(value)}. "
                        f"Give a finite number of magnitude {MAX_VALUE:g} or less."
                    )
                if feature_name := format_cell(feature):
                    field_names.append(format_cell(field))
                    feature_names.append(feature_name)
                    values.append(value)
        offsets.append(len(feature_names))
    return Entries(
        offsets=np.array(offsets),
        fields=compute_name_keys(field_names) if has_fields else None,
        features=compute_name_keys(feature_names),
        values=np.array(values, np.float32),
    )


def convert_table_to_entries(batch: Batch, columns: Sequence[str]) -> Entries:
    """Convert a table with a column of features for each field to entries of value 1."""
    list_columns = [batch.read_column(name).as_lists() for name in columns]
    features = np.concatenate([compute_name_keys(lists.items) for lists in list_columns])
    fields = np.repeat(compute_name_keys(columns), [len(lists.items) for lists in list_columns])
    row_indices = np.arange(len(batch))
    entry_rows = np.concatenate(
        [np.repeat(row_indices, np.diff(lists.offsets)) for lists in list_columns]
    )
    order = np.argsort(entry_rows, kind="stable")
    order = order[features[order] != MISSING_KEY]
    return Entries(
        offsets=compute_offsets(np.bincount(entry_rows[order], minlength=len(batch))),
        fields=fields[order],
        features=features[order],
        values=np.ones(len(order), np.float32),
    )


@dataclass(frozen=True, eq=False)
class EntryEncoder(VocabularyEncoder):
    """Has a transform for each field of the training data. Entries in other fields are dropped."""

    kind = "entries"
    id_fields: IdFields | None = None  # Set if the training entries had no fields.
    max_value: float = MAX_SCALED_VALUE
    matrix_width: int | None = None  # Set if the training data was a sparse matrix.

    @property
    def required_columns(self) -> Sequence[str]:
        return ()

    @cached_property
    def _input_field_names(self) -> list[str]:
        """The fields as the input names them. Several may be pooled into one of `field_names`."""
        return [transform.column for transform in self.transforms]

    @cached_property
    def transform_keys(self) -> Int64Array:
        return compute_name_keys(self._input_field_names)

    @cached_property
    def _feature_fields(self) -> Int16Array:
        return self.transform_fields[self.feature_transforms]

    def _encode_entries(self, entries: Entries) -> Rows:
        if self.id_fields is not None:
            entries = self.id_fields.assign_fields(entries)
        capacity = len(entries.values)
        offsets = np.zeros(len(entries.offsets), np.int64)
        fields = np.empty(capacity, np.int16)
        features = np.empty(capacity, np.int32)
        values = np.empty(capacity, np.float32)
        n_entries = encode_entries(
            self.hash_table,
            self._feature_fields,
            np.require(self.vocabulary.scales, requirements="W"),
            self.max_value,
            entries.offsets,
            entries.fields,
            entries.features,
            entries.values,
            offsets,
            fields,
            features,
            values,
        )
        return Rows.from_sparse(
            self.n_fields, offsets, fields[:n_entries], features[:n_entries], values[:n_entries]
        )

    def _convert_records(self, records: Sequence[Mapping[Any, Any]], origin: str) -> Entries:
        entries = convert_records_to_entries(records, has_fields=self.id_fields is None)
        fields = entries.fields
        if fields is not None and len(fields) and not np.isin(fields, self.transform_keys).any():
            names = format_names(self._input_field_names)
            raise DataError(f"{origin} has none of the model's fields. Use the keys {names}.")
        return entries

    def _read_entries(self, batch: Batch) -> Entries:
        expects_fields = self.id_fields is None
        if batch.entries and (batch.entries.fields is not None) == expects_fields:
            return batch.entries
        if expects_fields and batch.records is not None:
            return self._convert_records(batch.records, batch.origin)
        if expects_fields and not batch.entries:
            return convert_table_to_entries(batch, self._input_field_names)
        expected_format = (
            "field:feature:value entries" if expects_fields else "libsvm text or a sparse matrix"
        )
        raise DataError(
            f"{batch.origin} is not in the format that the model was trained on. "
            f"Give {expected_format}."
        )

    def encode(self, batch: Batch) -> Rows:
        entries = self._read_entries(batch)
        if self.matrix_width and entries.matrix_width not in (None, self.matrix_width):
            self.warn_once(
                f"width {entries.matrix_width}",
                f"{batch.origin} has {entries.matrix_width:,} columns, but the model was trained "
                f"on {self.matrix_width:,}. Encode the rows with the encoder of the training rows.",
            )
        check_row_lengths(batch, entries.offsets)
        return self._encode_entries(entries).densify_if_possible()

    def encode_records(self, records: Sequence[Mapping[Any, Any]]) -> Rows:
        entries = self._convert_records(records, _RECORDS_ORIGIN)
        if len(entries.values) > MAX_ROW_FEATURES:
            # A batch with no columns supplies the row numbers of the error message.
            source = FrameSource(np.empty((len(records), 0)), name=_RECORDS_ORIGIN)
            check_row_lengths(source.read_batch(0, len(records)), entries.offsets)
        return self._encode_entries(entries)

    def warn_about_drift(self, rows: Rows, raw_rows: RawRows) -> None:
        super().warn_about_drift(rows, raw_rows)
        n_entries = len(rows.arrays.features)
        if len(rows) >= MIN_WARNING_ROWS and n_entries < MIN_ENTRIES_PER_ROW * len(rows):
            self.warn_once(
                "empty_rows",
                "Most rows have no entry in any of the model's fields. "
                "Check that the fields are numbered as they were in training.",
            )

    def to_state(self) -> tuple[dict[str, Any], Tensors]:
        state, tensors = super().to_state()
        state["id_ranges"] = None if self.id_fields is None else self.id_fields.ranges
        state["max_value"] = self.max_value
        if self.matrix_width:
            state["matrix_width"] = self.matrix_width
        return state, tensors

    @classmethod
    def list_transform_kinds(cls) -> list[str]:
        return ["entries"]

    @classmethod
    def from_state(cls, state: dict[str, Any], tensors: Tensors) -> Self:
        ranges = state["id_ranges"]
        id_fields = None if ranges is None else IdFields.from_state(ranges)
        max_value = float(state.get("max_value", FORMAT_1_MAX_SCALED_VALUE))
        if not 0 < max_value <= MAX_VALUE:
            raise ValueError(f"max_value is {max_value}; expected above 0, up to {MAX_VALUE:g}")
        width = operator.index(state.get("matrix_width", 0)) or None
        encoder = cls(*cls.read_state(state, tensors), id_fields, max_value, width)
        encoder.check_unique_keys()
        return encoder
