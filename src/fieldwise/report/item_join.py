"""Complete held-out interactions with the item columns that only the catalogue has."""

from collections.abc import Iterator, Sequence

import numpy as np

from fieldwise.arrays import Int64Array
from fieldwise.data.base.batch import Batch
from fieldwise.data.base.cells import Cells
from fieldwise.errors import DataError, quote_value
from fieldwise.training.retrieval import RetrievalTask


def iter_joined_batches(task: RetrievalTask, columns: Sequence[str]) -> Iterator[Batch]:
    """Yield the rows of `task.table` with all of `columns`, in any order.

    If the table lacks some of them, the rows whose item is not in the catalogue are left out.
    """
    table, catalogue = task.table, task.item_ids.table
    added_names = [name for name in columns if table.first_batch.find_column(name) is None]
    if not added_names:
        yield from table.batches
        return
    item_ids = task.item_ids
    item_rows = item_ids.find_first_rows(table.compute_keys(item_ids.column, item_ids.numeric_keys))
    if (item_rows < 0).all():
        raise DataError(
            f"{catalogue.name} has none of the items of {table.name}. "
            f"Check column {quote_value(item_ids.column)} in both."
        )
    batch_item_rows = np.split(item_rows, np.cumsum([len(batch) for batch in table.batches])[:-1])
    start = 0
    for item_batch in catalogue.batches:
        item_columns = {name: item_batch.read_column(name) for name in added_names}
        for batch, rows in zip(table.batches, batch_item_rows, strict=True):
            matches = np.flatnonzero((start <= rows) & (rows < start + len(item_batch)))
            if len(matches):
                yield _append_columns(batch.take(matches), item_columns, rows[matches] - start)
        start += len(item_batch)


def _append_columns(batch: Batch, columns: dict[str, Cells], rows: Int64Array) -> Batch:
    """Return `batch` with these `rows` of each of `columns`."""
    return batch.append_columns(columns, lambda name: columns[name].take(rows))
