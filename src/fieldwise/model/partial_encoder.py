"""Split a model's input between contexts and items, and encode either side on its own."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from fieldwise.arrays import BoolArray, Int64Array
from fieldwise.data.base.batch import Batch, format_names, normalize_name
from fieldwise.data.base.cells import NumberCells
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.readers.columns.derived_columns import add_derived_columns
from fieldwise.data.readers.frames import FrameSource
from fieldwise.data.readers.in_memory_table import ROW_NUMBER_COLUMN, InMemoryTable, drop_columns
from fieldwise.errors import DataError, quote_value
from fieldwise.model.pooling import filter_entries

LIST_SEPARATOR = "|"  # Separates the items of a list in a text cell.


class PartialEncoder:
    """Encodes one side as sparse rows, for input in which a row may have any subset of fields."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.fields: Int64Array = np.arange(encoder.n_fields)  # In which this side has entries.
        self.columns: Sequence[str] = encoder.field_names  # That this side reads.
        # The transform indices of the crosses to which this side gives their fallback features.
        self.spanning_crosses: Sequence[int] = ()

    def encode(self, table: InMemoryTable) -> Rows:
        if table.has_entries:
            return Rows.concat([self.encoder.encode(batch).to_sparse() for batch in table.batches])
        records = table.take_records(np.arange(len(table)))
        if table.records is None:
            records = list(map(_parse_cells, records))
        rows = self.encoder.encode_records(list(map(self.encoder.drop_foreign_keys, records)))
        rows = rows.to_sparse()
        if records and not len(rows.arrays.features):
            raise DataError(
                f"{table.name} has none of the model's fields. "
                f"Name its columns after them, as in {quote_value(self.columns[0])}."
            )
        return rows

    def encode_record(self, record: Mapping[Any, Any]) -> Rows:
        return self.encoder.encode_records([record]).to_sparse()

    def remove_other_side(self, rows: Rows) -> Rows:
        """Return sparse rows without the entries that are known to belong to the other side."""
        return rows.to_sparse()

    def list_category_columns(self) -> Sequence[str]:
        """Return the columns of this side that may be ids: those of single categories."""
        other_columns = {
            transform.column
            for transform in self.encoder.base.transforms
            if transform.is_binned or not transform.is_scalar
        }
        return [column for column in self.columns if column not in other_columns]

    def find_id_column(self, table: InMemoryTable) -> str:
        """Return the first column of `table` that this side reads, or else its first column."""
        if table.has_entries:
            return ROW_NUMBER_COLUMN
        batch = table.first_batch
        indices = (batch.find_column(name) for name in self.columns)
        if not batch.names:
            raise DataError(f"{table.name} has no columns. Give at least its id.")
        return batch.names[min((index for index in indices if index is not None), default=0)]

    def has_numeric_keys(self, column: str) -> bool:
        """Return whether the model reads 7, +7 and 7e0 in `column` as the same value."""
        return any(
            transform.numeric_keys and transform.column == column
            for transform in self.encoder.transforms
        )


def _parse_cells(record: Mapping[Any, Any]) -> dict[Any, Any]:
    """Split each text cell of a frame or file into a list of features, and drop missing cells."""
    return {
        column: cell.split(LIST_SEPARATOR) if isinstance(cell, str) else cell
        for column, cell in record.items()
        if cell is not None
    }


class PartialTableEncoder(PartialEncoder):
    """Encodes a subset of the columns of an encoder that requires all of them.

    The other side's columns are filled with missing values, and their entries are then removed.
    """

    def __init__(
        self,
        encoder: Encoder,
        transform_mask: BoolArray,
        is_split_known: bool,
        spanning_crosses: Sequence[int] = (),
    ) -> None:
        """`transform_mask` selects this side's transforms, which include `spanning_crosses`.

        If `is_split_known`, input may have the other side's columns too, and they are ignored.
        """
        super().__init__(encoder)
        self._is_split_known = is_split_known
        self._transform_mask = transform_mask
        self.spanning_crosses = spanning_crosses
        transforms = compress(encoder.base.transforms, transform_mask)
        self.columns = list(dict.fromkeys(transform.column for transform in transforms))
        self.fields = np.unique(encoder.transform_fields[transform_mask]).astype(np.int64)
        self._list_columns = {item.column for item in encoder.transforms if item.is_list}
        self._missing_cells = dict.fromkeys(
            column for column in encoder.required_columns if column not in self.columns
        )

    def encode(self, table: InMemoryTable) -> Rows:
        chunks = list(map(self._encode_batch, table.batches))
        self.encoder.warn_about_drift(chunks[0], table.first_batch)
        return Rows.concat(chunks)

    def encode_record(self, record: Mapping[Any, Any]) -> Rows:
        has_all_columns = all(column in record for column in self.columns)
        if has_all_columns and (
            self._is_split_known or self._missing_cells.keys().isdisjoint(record)
        ):
            rows = self.encoder.encode_records([{**record, **self._missing_cells}])
            return self.remove_other_side(rows)
        # The slower path matches other spellings of the column names, and reports errors.
        return self._encode_batch(FrameSource([record], name="The context").read_batch(0, 1))

    def _encode_batch(self, batch: Batch) -> Rows:
        batch = add_derived_columns(batch, self.columns, self._list_columns)
        if self._is_split_known:
            batch = drop_columns(batch, self._missing_cells)
        for column in self._missing_cells:
            if batch.find_column(column) is not None:
                raise DataError(
                    f"Column {quote_value(column)} is in both the context and the items. "
                    "Drop it from one."
                )
        for column in self.columns:
            batch.get_column_index(column)  # Raises an error that lists only the real columns.

        padded_batch = batch.append_columns(
            self._missing_cells, lambda _: NumberCells(np.full(len(batch), np.nan))
        )
        return self.remove_other_side(self.encoder.encode(padded_batch))

    def remove_other_side(self, rows: Rows) -> Rows:
        rows = rows.to_sparse()
        if not self.encoder.is_tabular:  # Other encoders produce no entry for a missing value.
            return rows
        entry_transforms = self.encoder.feature_transforms[rows.arrays.features]
        for index in self.spanning_crosses:  # Their keys were computed with missing values.
            rows.arrays.features[entry_transforms == index] = self.encoder.feature_starts[index]
        return filter_entries(rows, self._transform_mask[entry_transforms])


def _find_item_columns(columns: Sequence[str], items: InMemoryTable) -> set[str]:
    """Return those of the model's `columns` that `items` has."""
    item_columns = {name for name in columns if items.first_batch.find_column(name) is not None}
    if not item_columns:
        raise DataError(
            f"{items.name} has none of the model's columns. "
            f"Give those of {format_names(columns)} that describe an item."
        )
    return item_columns


def _require_item_columns(
    columns: Sequence[str], items: InMemoryTable, trained_columns: Sequence[str]
) -> set[str]:
    """Return those of the model's `columns` that are in `trained_columns`, which `items` needs."""
    normalized_names = set(map(normalize_name, trained_columns))
    item_columns = [name for name in columns if normalize_name(name) in normalized_names]
    if absent := [name for name in item_columns if items.first_batch.find_column(name) is None]:
        raise DataError(
            f"{items.name} lacks {format_names(absent)}. The model was trained with the item "
            f"columns {format_names(item_columns)}: give all of them, with empty cells if unknown."
        )
    return set(item_columns)


def split_encoder(
    encoder: Encoder, items: InMemoryTable, trained_columns: Sequence[str] = ()
) -> tuple[PartialEncoder, PartialEncoder]:
    """Return the context encoder and the item encoder.

    The item columns are `trained_columns` if there are any, and otherwise those that `items` has.
    A cross belongs to the items if all its members do, and otherwise to the context.
    """
    encoder.check_separable()
    columns = encoder.required_columns
    if not columns:
        return PartialEncoder(encoder), PartialEncoder(encoder)
    is_split_known = bool(trained_columns)
    if is_split_known:
        item_columns = _require_item_columns(columns, items, trained_columns)
    else:
        item_columns = _find_item_columns(columns, items)
    item_mask = np.array([transform.column in item_columns for transform in encoder.transforms])
    spanning_crosses = []
    for index, cross in enumerate(encoder.crosses, len(encoder.base.transforms)):
        member_mask = item_mask[list(cross.members)]
        item_mask[index] = member_mask.all()
        if member_mask.any() and not member_mask.all():
            spanning_crosses.append(index)
    context_encoder = PartialTableEncoder(encoder, ~item_mask, is_split_known, spanning_crosses)
    return context_encoder, PartialTableEncoder(encoder, item_mask, is_split_known)
