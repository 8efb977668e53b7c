"""The text that an explanation shows for each field of a row."""

from collections import Counter

import numpy as np

from fieldwise.arrays import BoolArray, compute_offsets
from fieldwise.data.base.batch import Batch
from fieldwise.data.encoding.encoder import MISSING_NAME, Encoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.model.partial_encoder import LIST_SEPARATOR
from fieldwise.model.pooling import compute_entry_rows

MEMBER_SEPARATOR = "*"  # Between the values of a cross's members, as between their names.
VECTOR_NAME = "(vector)"  # Stands for its elements, which would fill the output.
UNSEEN_MARK = "(unseen)"  # Follows a value that has no feature of its own.


def format_field_values(encoder: Encoder, batch: Batch | None, rows: Rows) -> list[str]:
    """Return the display text of each field in each row, as (rows, fields), flattened.

    A table shows its cells as they were written, and a cross shows those of its members. Sparse
    entries show their feature names.
    """
    n_fields = rows.n_fields
    rows = rows.to_sparse()
    features = rows.arrays.features
    is_fallback = np.isin(features, encoder.feature_starts) & encoder.has_vocabulary
    texts_by_group: list[list[str]] = [[] for _ in range(len(rows) * n_fields)]
    if batch is not None and batch.entries is None and encoder.required_columns:
        transform_counts = Counter(transform.field for transform in encoder.transforms)
        fallback_transforms = encoder.feature_transforms[features[is_fallback]]
        for index, transform in enumerate(encoder.transforms):
            cells = _format_cells(encoder, transform, batch)
            # The fallback feature of a number, a date or a vector stands only for a missing value.
            if (transform.is_cross or transform.is_counted) and index in fallback_transforms:
                is_unseen = is_fallback[encoder.feature_transforms[features] == index]
                _mark_unseen_cells(cells, is_unseen, transform, batch)
            field = int(encoder.transform_fields[index])
            prefix = f"{transform.column}=" if transform_counts[transform.field] > 1 else ""
            for texts, cell in zip(texts_by_group[field::n_fields], cells, strict=True):
                texts.append(prefix + cell)
    else:
        groups = compute_entry_rows(rows) * n_fields + rows.arrays.fields
        names = encoder.get_feature_names(features)
        for group, name, is_unseen_entry in zip(groups, names, is_fallback, strict=True):
            texts_by_group[group].append(UNSEEN_MARK if is_unseen_entry else name)
    return [", ".join(dict.fromkeys(texts)) or MISSING_NAME for texts in texts_by_group]


def _format_cells(encoder: Encoder, transform: ColumnTransform, batch: Batch) -> list[str]:
    """Return the display text of the input of `transform` in each row."""
    if transform.is_vector:
        codes = transform.read_vectors(batch).codes.tolist()
        return [VECTOR_NAME if code >= 0 else MISSING_NAME for code in codes]
    if not transform.is_cross:
        return [cell or MISSING_NAME for cell in batch.read_column(transform.column).to_strings()]
    member_cells = [
        _format_cells(encoder, encoder.transforms[index], batch) for index in transform.members
    ]
    return [MEMBER_SEPARATOR.join(cells) for cells in zip(*member_cells, strict=True)]


def _mark_unseen_cells(
    cells: list[str], is_unseen: BoolArray, transform: ColumnTransform, batch: Batch
) -> None:
    """Modify `cells` in place. `is_unseen` has an element for each entry of `transform`."""
    if transform.is_list:
        lists = transform.split_cells(batch.read_column(transform.column)).to_lists()
        row_items = [[item or MISSING_NAME for item in items or [""]] for items in lists]
    else:
        row_items = [[cell] for cell in cells]
    offsets = compute_offsets(list(map(len, row_items)))
    for row in np.flatnonzero(np.logical_or.reduceat(is_unseen, offsets[:-1])).tolist():
        items = zip(row_items[row], is_unseen[offsets[row] : offsets[row + 1]], strict=True)
        cells[row] = LIST_SEPARATOR.join(
            f"{item} {UNSEEN_MARK}" if is_marked else item for item, is_marked in items
        )
