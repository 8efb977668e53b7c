"""Encode the columns of a table.

`encode` processes a batch column by column. For a few records, that overhead would dominate, so
`encode_records` joins all cells into one string, which the record kernel encodes in one call.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from operator import itemgetter
from typing import Any, Self

import numpy as np

from fieldwise.arrays import (
    BoolArray,
    Float64Array,
    Int32Array,
    Int64Array,
    Tensors,
    compute_offsets,
)
from fieldwise.data.base.batch import Batch, check_row_lengths
from fieldwise.data.base.cells import (
    LIST_TYPES,
    TextCells,
    encode_utf8,
    format_cell,
    normalize_unicode,
)
from fieldwise.data.base.names import NESTING_SEPARATOR
from fieldwise.data.base.time_formats import KERNEL_CODES
from fieldwise.data.base.values import is_raw_uuid
from fieldwise.data.encoding.feature_lookup import FeatureLookup, find_long_id_keys
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.transforms import ColumnFeatures, ColumnTransform, list_table_kinds
from fieldwise.data.encoding.vectors.projection import Projection
from fieldwise.data.encoding.vocabulary_encoder import VocabularyEncoder
from fieldwise.data.readers.columns.derived_columns import add_derived_columns, use_raw_uuids
from fieldwise.data.readers.columns.nesting import add_nested_values
from fieldwise.data.readers.frames import make_default_names
from fieldwise.errors import DataError, FieldwiseWarning
from fieldwise.kernels.parsing import records as record_kernel
from fieldwise.kernels.parsing.dates import CALENDAR_DATE
from fieldwise.kernels.parsing.lists import get_separator_code
from fieldwise.kernels.scoring.pooling import RowArrays

COLUMN_PADDING = 16  # In features. Columns that are a multiple of 4 kB apart alias in the cache.
MAX_WEIGHT_COLUMNS = 2  # A training file may have one of sample weights and one of impressions.
RAW_UUID_PROBE_VALUES = 8  # Of each vocabulary. They show how its values are written.

_MAX_EXACT_FLOAT32 = 2.0**24
_CELL_TERMINATOR = chr(record_kernel.CELL_TERMINATOR)
_ITEM_PREFIX = chr(record_kernel.ITEM_PREFIX)
_CELL_TEMPLATE = "%s" + _CELL_TERMINATOR
_VERBATIM_TYPES = frozenset((str, int))  # For these, "%s" gives the same text as `format_cell`.


def _format_record_cell(cell: Any) -> str:
    """Format a cell for the record kernel. An empty list becomes one empty item."""
    if isinstance(cell, LIST_TYPES):
        return "".join([_ITEM_PREFIX + format_cell(item) for item in cell]) or _ITEM_PREFIX
    if type(cell) is np.float32 and abs(cell) >= _MAX_EXACT_FLOAT32:
        raise TypeError("It may be a rounded id, which only `encode` detects.")
    return format_cell(cell)


def _list_first_texts(texts: TextCells, max_count: int) -> list[str]:
    """Return those of the first texts that are not empty. It needs no kernel to be loaded."""
    spans = map(slice, texts.starts[:max_count], texts.stops[:max_count])
    return list(
        filter(None, (texts.text[span].tobytes().decode(errors="replace") for span in spans))
    )


@dataclass(frozen=True, eq=False)
class TableEncoder(VocabularyEncoder):
    kind = "table"
    is_tabular = True
    training_columns: Sequence[str] = ()
    label_position: tuple[str, int] | None = None

    # Column names.

    def align_columns(self, batch: Batch) -> Batch:
        if batch.entries:
            return batch
        batch = add_derived_columns(self._name_columns(batch), self._columns, self._list_columns)
        return use_raw_uuids(batch, self._raw_uuid_columns) if self._raw_uuid_columns else batch

    @cached_property
    def _columns(self) -> Sequence[str]:
        return self.required_columns

    @cached_property
    def _list_columns(self) -> set[str]:
        return {transform.column for transform in self.transforms if transform.is_list}

    @cached_property
    def _raw_uuid_columns(self) -> list[str]:
        """The columns whose vocabulary has UUIDs as decoded bytes, as format 1 may."""
        columns = []
        for transform, (start, stop) in zip(
            self.transforms, pairwise(self.feature_starts.tolist()), strict=True
        ):
            if transform.is_counted and not transform.numeric_keys:
                probe = self.vocabulary.texts.take(slice(start, stop))
                texts = _list_first_texts(probe, RAW_UUID_PROBE_VALUES)
                if 2 * sum(map(is_raw_uuid, texts)) > len(texts):
                    columns.append(transform.column)
        return columns

    def _name_columns(self, batch: Batch) -> Batch:
        if batch.has_header and self._has_array_indices_as_names(batch):
            return replace(batch, names=self.training_columns)
        if batch.has_header:
            return batch
        # A column with any other name was added by the caller, and keeps that name.
        default_names = make_default_names(len(batch.names))
        n_unnamed = sum(
            name == default_name
            for name, default_name in zip(batch.names, default_names, strict=True)
        )
        added_names = batch.names[n_unnamed:]
        names = [name for name in self.training_columns if name not in added_names]
        if self.label_position and n_unnamed > len(names):
            label_name, label_index = self.label_position
            names.insert(label_index, label_name)
            if batch.line_unit == "row":  # An array. A file is expected to have the label.
                self._warn_about_extra_columns(batch, label_index)
            # In the layout of a training file with no header, the default names are correct.
            if set(names) <= set(default_names) and n_unnamed <= len(names) + MAX_WEIGHT_COLUMNS:
                return replace(batch, has_header=True)
        if n_unnamed != len(names):
            raise DataError(
                f"{batch.origin} has {n_unnamed} columns and no header, but the model was trained "
                f"on {len(self.training_columns)}. Give those columns in order, or add their names."
            )
        return replace(batch, names=[*names, *added_names], has_header=True)

    def _warn_about_extra_columns(self, batch: Batch, label_index: int) -> None:
        message = (
            f"{batch.origin} has {len(batch.names)} columns, but the model was trained on "
            f"{len(self.training_columns)}, so the one at index {label_index} is taken as the "
            "label. Give only the training columns, in order."
        )
        warnings.warn(message, FieldwiseWarning, stacklevel=2)

    def _has_array_indices_as_names(self, batch: Batch) -> bool:
        """Whether the model was trained on an array, whose columns pandas has named 0, 1, ..."""
        return (
            list(self.training_columns)
            == [f"x{name}" for name in batch.names]
            == make_default_names(len(batch.names))
        )

    def with_label_column(self, name: str) -> Self:
        return replace(self, label_position=(name, len(self.training_columns)))

    # Batches.

    @cached_property
    def _has_long_ids(self) -> BoolArray:
        """Marks the transforms with numeric keys that a float64 cannot represent exactly."""
        fallback_features = self.feature_starts[:-1]
        is_long_id = find_long_id_keys(self.vocabulary.keys)
        is_long_id[fallback_features] = False
        has_numeric_keys = np.array([transform.numeric_keys for transform in self.transforms])
        return has_numeric_keys & np.logical_or.reduceat(is_long_id, fallback_features)

    @cached_property
    def _lookups(self) -> list[FeatureLookup]:
        starts = self.feature_starts.tolist()
        return [
            FeatureLookup(
                column=transform.column,
                fallback_feature=starts[index],
                keys=self.vocabulary.keys[starts[index] + 1 : starts[index + 1]],
                hash_table=self.hash_table,
                salt=int(self.salts[index]),
                numeric_keys=transform.numeric_keys,
                has_long_ids=bool(self._has_long_ids[index]),
                edges=np.array(transform.edges, np.float64),
            )
            for index, transform in enumerate(self.transforms)
        ]

    @cached_property
    def _scalar_indices(self) -> list[int]:
        """The indices of the transforms that first produce exactly one entry for each row."""
        return [index for index, transform in enumerate(self.transforms) if not transform.is_list]

    @cached_property
    def _vector_columns(self) -> list[tuple[int, ColumnTransform, Projection, int]]:
        """The index, transform, projection and fallback feature of each vector with coordinates."""
        return [
            (index, transform, transform.projection, int(self.feature_starts[index]))
            for index, transform in enumerate(self.transforms)
            if transform.projection is not None and transform.projection.rank
        ]

    def _encode_column(self, transform_index: int, batch: Batch) -> ColumnFeatures:
        return self.transforms[transform_index].encode_column(batch, self._lookups[transform_index])

    def encode(self, batch: Batch) -> Rows:
        if batch.entries:
            raise DataError(
                f"{batch.origin} has sparse entries, but the model was trained on a table. "
                "Give a table."
            )
        batch = self.align_columns(batch)
        n_rows = len(batch)
        n_scalars = len(self._scalar_indices)
        scalar_columns = np.empty((n_scalars, n_rows + COLUMN_PADDING), np.int32)[:, :n_rows]
        for column_index, transform_index in enumerate(self._scalar_indices):
            scalar_columns[column_index] = self._encode_column(transform_index, batch).features
        if n_scalars == len(self.transforms) == self.n_fields:
            rows = Rows.from_dense(scalar_columns.T)
        else:
            rows = self._build_sparse_rows(batch, scalar_columns.T)
        for _, transform, projection, fallback_feature in self._vector_columns:
            coordinates = projection.project_vectors(
                transform.read_vectors(batch), batch, transform.column
            )
            arrays = projection.insert_entries(
                rows.to_sparse().arrays, fallback_feature, coordinates
            )
            rows = Rows(self.n_fields, arrays)
        return rows

    def _build_sparse_rows(self, batch: Batch, scalar_features: Int32Array) -> Rows:
        """Follow each row of `scalar_features` with the entries of that row's lists."""
        n_rows, n_scalars = scalar_features.shape
        row_lengths = np.full(n_rows, n_scalars)
        list_columns = []
        for index, transform in enumerate(self.transforms):
            if transform.is_list:
                item_features, lengths, item_values = self._encode_column(index, batch)
                assert lengths is not None
                row_lengths += lengths
                list_columns.append((index, item_features, lengths, item_values))
        offsets = compute_offsets(row_lengths)
        check_row_lengths(batch, offsets)

        fields = np.empty(offsets[-1], np.int16)
        features = np.empty(offsets[-1], np.int32)
        values = np.ones(offsets[-1], np.float32)
        entry_indices = offsets[:-1, None] + np.arange(n_scalars)
        fields[entry_indices] = self.transform_fields[self._scalar_indices]
        features[entry_indices] = scalar_features

        next_entries = offsets[:-1] + n_scalars  # The first unwritten entry of each row.
        for index, item_features, lengths, item_values in list_columns:
            shifts = next_entries - compute_offsets(lengths)[:-1]
            entry_indices = np.arange(len(item_features)) + np.repeat(shifts, lengths)
            fields[entry_indices] = self.transform_fields[index]
            features[entry_indices] = item_features
            if item_values is not None:
                values[entry_indices] = item_values
            next_entries += lengths
        return Rows.from_sparse(self.n_fields, offsets, fields, features, values)

    # Records.

    @cached_property
    def _edges(self) -> Float64Array:
        """The bin edges of all transforms, concatenated."""
        edges = [edge for transform in self.transforms for edge in transform.edges]
        return np.array(edges, np.float64)

    @cached_property
    def _descriptors(self) -> Int64Array | None:
        """A row for each transform, with the columns that `kernels.parsing.records` names.

        None if the record kernel does not implement the kind of every transform.
        """
        kernel_codes = [transform.definition.kernel_code for transform in self.transforms]
        # In the other formats, the kernel reads numbers and dates, and rejects other text.
        notations = [KERNEL_CODES.get(item.time_format, CALENDAR_DATE) for item in self.transforms]
        if None in kernel_codes or self._raw_uuid_columns:
            return None
        has_numeric_keys = np.array([transform.numeric_keys for transform in self.transforms])
        # 0 for text keys, 1 for numeric keys, and 2 for numeric keys with long ids.
        key_modes = has_numeric_keys.astype(np.int64) + self._has_long_ids
        edge_offsets = compute_offsets([len(transform.edges) for transform in self.transforms])
        columns = (
            np.array(kernel_codes),
            self.transform_fields,
            self.feature_starts[:-1],
            self.salts,
            key_modes,
            edge_offsets[:-1],
            edge_offsets[1:],
            np.array(notations),
            np.array([get_separator_code(transform.separator) for transform in self.transforms]),
        )
        return np.column_stack(columns).astype(np.int64)

    @cached_property
    def _get_cells(self) -> Callable[[Mapping[Any, Any]], Sequence[Any]]:
        """A function that returns a record's cell for each transform."""
        getter = itemgetter(*(transform.column for transform in self.transforms))
        get_cells = getter if len(self.transforms) > 1 else lambda record: (getter(record),)
        dotted_columns = [column for column in self._columns if NESTING_SEPARATOR in column]
        if not dotted_columns:
            return get_cells

        def get_nested_cells(record: Mapping[Any, Any]) -> Sequence[Any]:
            try:
                return get_cells(record)
            except KeyError:
                return get_cells(add_nested_values(record, dotted_columns))

        return get_nested_cells

    def _encode_with_kernel(self, records: Sequence[Mapping[Any, Any]]) -> Rows | None:
        """Return None if the records need `encode`, which also reports any error.

        They do if a key differs from the training column's name, or if the kernel rejects a cell.
        """
        descriptors = self._descriptors
        if descriptors is None:
            return None
        try:
            if len(records) == 1:
                cells = self._get_cells(records[0])
            else:
                cells = [*chain(*map(self._get_cells, records))]
            vector_cells = []
            for index, *_ in self._vector_columns:
                cells = list(cells)
                vector_cells.append(cells[index :: len(descriptors)])
                cells[index :: len(descriptors)] = [""] * len(records)
            formatted_cells = cells
            if not _VERBATIM_TYPES.issuperset(map(type, cells)):
                formatted_cells = [
                    cell if type(cell) in _VERBATIM_TYPES else _format_record_cell(cell)
                    for cell in cells
                ]
        except (LookupError, TypeError):
            return None
        text = _CELL_TEMPLATE * len(cells) % tuple(formatted_cells)
        n_items = text.count(_ITEM_PREFIX)
        if n_items and n_items != sum(
            len(cell) or 1 for cell in cells if isinstance(cell, LIST_TYPES)
        ):
            return None  # The text of a cell contains `_ITEM_PREFIX`.

        capacity = len(cells) + n_items
        offsets = np.zeros(len(records) + 1, np.int64)
        fields = np.empty(capacity, np.int16)
        features = np.empty(capacity, np.int32)
        values = np.empty(capacity, np.float32)
        n_entries = record_kernel.encode_records(
            encode_utf8(normalize_unicode(text)),
            descriptors,
            self.hash_table,
            self._edges,
            offsets,
            fields,
            features,
            values,
        )
        if n_entries < 0:
            return None
        if n_entries < capacity:
            fields = fields[:n_entries]
            features = features[:n_entries]
            values = values[:n_entries]
        arrays = RowArrays(offsets, fields, features, values)
        for _, _, projection, fallback_feature in self._vector_columns:
            if (coordinates := projection.project_cells(vector_cells.pop(0))) is None:
                return None
            arrays = projection.insert_entries(arrays, fallback_feature, coordinates)
        return Rows(self.n_fields, arrays)

    def encode_records(self, records: Sequence[Mapping[Any, Any]]) -> Rows:
        rows = self._encode_with_kernel(records)
        return super().encode_records(records) if rows is None else rows

    # Serialization.

    def to_state(self) -> tuple[dict[str, Any], Tensors]:
        state, tensors = super().to_state()
        state["inputs"] = list(self.training_columns)
        state["label"] = self.label_position
        return state, tensors

    @classmethod
    def list_transform_kinds(cls) -> list[str]:
        return list_table_kinds(with_crosses=False)

    @classmethod
    def from_state(cls, state: dict[str, Any], tensors: Tensors) -> Self:
        transforms, vocabulary = cls.read_state(state, tensors)
        label = state["label"]
        encoder = cls(
            transforms,
            vocabulary,
            training_columns=list(map(str, state["inputs"])),
            label_position=label and (str(label[0]), int(label[1])),
        )
        encoder.check_unique_keys()
        return encoder
