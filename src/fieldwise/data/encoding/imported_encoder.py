"""Encode rows by the rules of the external tool that an imported model was trained with.

libffm, xLearn and torchfm number features globally, and take an entry's field from the row.
With r = 1 / (sum of x^2 over the whole row), or 1 without normalization, their scores are

    libffm, xLearn FFM:  bias + sqrt(r) * linear terms + r * pairs
    xLearn FM:           bias + sqrt(r) * linear terms + r^2 * pairs

The first is the standard formula on the values x * sqrt(r). For the second, each id has two
features: one has its linear weight and the value x * sqrt(r), the other its factors and x * r.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from fieldwise.arrays import Int32Array, Int64Array, Tensors, compute_offsets
from fieldwise.data.base.batch import Batch, Entries, check_row_lengths
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.entry_encoder import (
    convert_records_to_entries,
    convert_table_to_entries,
)
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.errors import DataError, FieldwiseError, quote_value
from fieldwise.limits import MAX_FEATURES, MAX_FIELDS, MAX_ROW_FEATURES

ToolName = Literal["libffm", "xlearn", "torchfm"]
TOOL_NAMES: tuple[ToolName, ...] = "libffm", "xlearn", "torchfm"
MAX_ENTRY_VALUE = 1e15  # The product of two such values still fits a float32.


@dataclass(frozen=True, eq=False)
class ImportedEncoder(Encoder):
    kind = "peer"
    has_vocabulary = False
    tool: ToolName
    n_ids: int
    n_known_fields: int  # 0 for an FM or a linear model, which ignore fields.
    normalise: bool
    field_dims: tuple[int, ...] = ()  # For torchfm: the number of ids in each field, if known.
    columns: tuple[str, ...] = ()  # For torchfm: the column name of each field, if known.

    # Validation.

    def __post_init__(self) -> None:
        self._check_scalars()
        if self.field_dims:
            self._check_field_dims()
        if self.columns:
            self._check_columns()

    def _check_scalars(self) -> None:
        if self.tool not in TOOL_NAMES:
            raise ValueError(
                f"the external tool is {quote_value(self.tool)}; expected {' or '.join(TOOL_NAMES)}"
            )
        if type(self.normalise) is not bool:
            raise ValueError(f"normalise is {quote_value(self.normalise)}; expected a boolean")
        for name, count in ("n_ids", self.n_ids), ("n_known_fields", self.n_known_fields):
            if type(count) is not int:
                raise ValueError(f"{name} is {quote_value(count)}; expected an integer")
        if not 1 <= self.n_features <= MAX_FEATURES:
            raise ValueError(
                f"n_ids is {self.n_ids}, which gives {self.n_features} features; "
                f"expected 1 to {MAX_FEATURES}"
            )
        if not 0 <= self.n_known_fields < MAX_FIELDS:
            raise ValueError(
                f"n_known_fields is {self.n_known_fields}; expected 0 to {MAX_FIELDS - 1}"
            )

    def _check_field_dims(self) -> None:
        for size in self.field_dims:
            if type(size) is not int or size < 1:
                raise ValueError(
                    f"field_dims contains {quote_value(size)}; expected positive integers"
                )
        if len(self.field_dims) != self.n_known_fields:
            raise ValueError(
                f"field_dims has length {len(self.field_dims)}; "
                f"expected n_known_fields, which is {self.n_known_fields}"
            )
        if sum(self.field_dims) != self.n_ids:
            raise ValueError(
                f"field_dims sums to {sum(self.field_dims)}; expected n_ids, which is {self.n_ids}"
            )

    def _check_columns(self) -> None:
        seen_names = set()
        for name in self.columns:
            if not isinstance(name, str):
                raise ValueError(f"columns contains {quote_value(name)}; expected strings")
            if name in seen_names:
                raise ValueError(f"columns repeats {quote_value(name)}; expected distinct names")
            seen_names.add(name)
        if len(self.columns) != len(self.field_dims):
            raise ValueError(
                f"columns has length {len(self.columns)}; "
                f"expected that of field_dims, which is {len(self.field_dims)}"
            )

    # Structure.

    @property
    def has_overflow_field(self) -> bool:
        """Whether entries of unknown fields go to one extra field, for which all factors are zero.

        xLearn keeps the linear term of such an entry.
        """
        return self.tool == "xlearn" and self.n_known_fields > 0

    @property
    def has_separate_factor_features(self) -> bool:
        """Whether id j has its factors in a second feature, j + n_ids."""
        return self.normalise and not self.n_known_fields

    @cached_property
    def table_columns(self) -> Sequence[str]:
        """The columns of a table of indices. Empty if the model takes only entries."""
        return self.columns or [f"f{index}" for index in range(len(self.field_dims))]

    @cached_property
    def field_names(self) -> Sequence[str]:
        names = self.table_columns or [str(index) for index in range(self.n_known_fields)]
        return [*names, "other"] if self.has_overflow_field else names or ["all"]

    @property
    def n_features(self) -> int:
        return 2 * self.n_ids if self.has_separate_factor_features else self.n_ids

    @cached_property
    def transforms(self) -> Sequence[ColumnTransform]:  # type: ignore[override]
        return [ColumnTransform(name, "index", field=name) for name in self.table_columns]

    @cached_property
    def feature_starts(self) -> Int64Array:
        return compute_offsets(self.field_dims)

    def get_feature_names(self, features: Int32Array | Int64Array) -> list[str]:
        return list(map(str, (features % self.n_ids).tolist()))

    # Encoding.

    def align_columns(self, batch: Batch) -> Batch:
        """Match columns by position, as torchfm does, unless they can be matched by name."""
        if (
            batch.entries
            or (batch.has_header and self.columns)
            or any(batch.find_column(name) is not None for name in self.table_columns)
        ):
            return batch
        names = list(self.table_columns)
        label_index = batch.find_column("label")
        if not batch.has_header and len(batch.names) == len(names) + 1:
            label_index = 0
        if label_index is not None:
            names.insert(label_index, "label")
        if len(names) != len(batch.names):
            return batch
        return replace(batch, names=names, has_header=True)

    def _convert_table(self, batch: Batch) -> Entries:
        if self.field_dims:
            return self._convert_index_table(self.align_columns(batch))
        # A column that is named after a field number holds global ids.
        field_columns = [name for name in batch.names if name.isdecimal()]
        if field_columns and self.n_known_fields:
            return convert_table_to_entries(batch, field_columns)
        alternative = ", or import it again with `field_dims`" if self.tool == "torchfm" else ""
        raise DataError(
            f"{batch.origin} is a table, but this {self.tool} model takes global feature ids. "
            f"Give lines such as '1 0:17:1 1:42:1'{alternative}."
        )

    def _convert_index_table(self, batch: Batch) -> Entries:
        """Convert a table whose indices start from 0 in each field to entries with global ids."""
        indices = np.column_stack([batch.read_numbers(name) for name in self.table_columns])
        for name, size, column in zip(self.table_columns, self.field_dims, indices.T, strict=True):
            is_invalid = (column < 0) | (column >= size) | (np.floor(column) < column)
            batch.check_rows(is_invalid, name, f"holds {{}}. Give an index from 0 to {size - 1}")
        is_present = ~np.isnan(indices)
        _, fields = np.nonzero(is_present)
        return Entries(
            offsets=compute_offsets(is_present.sum(axis=1)),
            fields=fields,
            features=indices[is_present].astype(np.int64) + self.feature_starts[fields],
            values=np.ones(len(fields), np.float32),
        )

    def _encode_entries(self, entries: Entries) -> Rows:
        ids = entries.features
        values = entries.values.astype(np.float64)
        n_rows = len(entries.offsets) - 1
        entry_rows = np.repeat(np.arange(n_rows), np.diff(entries.offsets))
        fields = np.zeros_like(ids)
        if self.n_known_fields and entries.fields is not None:
            is_known_field = (entries.fields >= 0) & (entries.fields < self.n_known_fields)
            fields = np.where(is_known_field, entries.fields, self.n_known_fields)

        # The norm includes the entries that are dropped below.
        if self.normalise:
            norms = np.sqrt(np.bincount(entry_rows, values**2, n_rows))
        else:
            norms = np.ones(n_rows)
        mask = (ids >= 0) & (ids < self.n_ids) & (fields < self.n_fields) & (values != 0)
        entry_rows = entry_rows[mask]
        fields = fields[mask]
        ids = ids[mask]
        values = values[mask] / norms[entry_rows]
        offsets = compute_offsets(np.bincount(entry_rows, minlength=n_rows))

        if self.has_separate_factor_features:
            offsets = 2 * offsets
            fields = np.repeat(fields, 2)
            ids = np.column_stack([ids, ids + self.n_ids]).ravel()
            values = np.column_stack([values, values / norms[entry_rows]]).ravel()
        overflowing_entries = np.flatnonzero(np.abs(values) > MAX_ENTRY_VALUE)
        if len(overflowing_entries):
            raise DataError(
                f"Feature {ids[overflowing_entries[0]] % self.n_ids} has a value so far from 1 "
                "that the score would overflow. Scale it as it was scaled in training."
            )
        return Rows.from_sparse(self.n_fields, offsets, fields, ids, values)  # type: ignore[arg-type]

    def encode(self, batch: Batch) -> Rows:
        entries = batch.entries or self._convert_table(batch)
        if entries.fields is None and self.tool != "xlearn":  # xLearn puts them in field 0.
            raise DataError(
                f"{batch.origin} has entries without fields, which a {self.tool} model cannot "
                "score. Write them as field:feature:value."
            )
        check_row_lengths(batch, entries.offsets)
        return self._encode_entries(entries).densify_if_possible()

    def encode_records(self, records: Sequence[Mapping[Any, Any]]) -> Rows:
        if self.field_dims:
            return super().encode_records(records)
        entries = convert_records_to_entries(records, has_fields=self.n_known_fields > 0)
        if np.diff(entries.offsets).max(initial=0) > MAX_ROW_FEATURES:
            raise DataError(f"A row has over {MAX_ROW_FEATURES:,} features. Give fewer.")
        for key in {key for record in records for key in record}:
            if not str(key).isdecimal():
                example = "{0: 17, 1: {42: 0.5}}" if self.n_known_fields else "{17: 1, 42: 0.5}"
                raise DataError(
                    f"The input has the key {quote_value(key)}, but this {self.tool} model takes "
                    f"only numbers as keys. Write a row as {example}."
                )
        return self._encode_entries(entries)

    def drop_foreign_keys(self, record: Mapping[Any, Any]) -> Mapping[Any, Any]:
        return {key: value for key, value in record.items() if str(key).isdecimal()}

    def check_separable(self) -> None:
        if self.normalise:
            raise FieldwiseError(
                f"This {self.tool} model divides each row by its length, so its score does not "
                "split into a context's part and an item's. Use predict, or train a model with "
                "fieldwise."
            )

    # Serialization.

    def to_state(self) -> tuple[dict[str, Any], Tensors]:
        state = {
            "peer": self.tool,
            "n_ids": self.n_ids,
            "n_known_fields": self.n_known_fields,
            "normalise": self.normalise,
            "field_dims": self.field_dims,
            "columns": self.columns,
        }
        return state, {}

    @classmethod
    def from_state(cls, state: dict[str, Any], tensors: Tensors) -> Self:
        return cls(
            tool=state["peer"],
            n_ids=state["n_ids"],
            n_known_fields=state["n_known_fields"],
            normalise=state["normalise"],
            field_dims=tuple(state["field_dims"]),
            columns=tuple(state["columns"]),
        )
