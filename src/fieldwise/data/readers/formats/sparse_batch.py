"""The batch that the readers of sparse text return."""

import numpy as np

from fieldwise.arrays import Int64Array
from fieldwise.data.base.batch import INLINE_WEIGHT_COLUMN, Batch, Entries
from fieldwise.data.base.cells import TextCells


def _fill_missing_weights(weights: TextCells) -> TextCells:
    """Replace the empty cells by 1."""
    is_missing = weights.stops == weights.starts
    weights_and_one = TextCells.concat([weights, TextCells.from_strings(["1"])])
    return weights_and_one.take(np.where(is_missing, len(weights), np.arange(len(weights))))


def build_sparse_batch(
    file_name: str,
    line_numbers: Int64Array,
    entries: Entries,
    labels: TextCells,
    weights: TextCells | None,
    query_ids: TextCells | None = None,
) -> Batch:
    """Each column has a cell for each row, which is empty if the row omits it."""
    columns = {}
    if (labels.stops > labels.starts).any() or not len(labels):
        columns["label"] = labels
    if query_ids is not None and query_ids.stops.any():
        columns["qid"] = query_ids
    if weights is not None:
        columns[INLINE_WEIGHT_COLUMN] = _fill_missing_weights(weights)
    return Batch(
        origin=file_name,
        names=list(columns),
        read_column_at=list(columns.values()).__getitem__,
        line_numbers=line_numbers,
        line_unit="line",
        entries=entries,
    )
