"""Sample negative rows for a log that holds only positives, such as purchases or plays.

A negative has the context columns of one logged row and the item columns of another. Its item is
drawn uniformly from the items that the log never pairs with that context.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fieldwise.arrays import BoolArray, Int8Array, Int64Array, compute_offsets
from fieldwise.data.base.batch import Batch, BatchLoader
from fieldwise.data.base.cells import Cells, ListCells, NumberCells, TextCells
from fieldwise.data.base.dates import parse_date_candidates
from fieldwise.data.base.float_lists import concat_float_lists
from fieldwise.data.caching.source import open_cached_source
from fieldwise.data.encoding.target import DEFAULT_LABEL_COLUMN, Target
from fieldwise.data.profiling.profile import read_first_batch
from fieldwise.data.readers.frames import get_library_name
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.errors import DataError, FieldwiseError, quote_value

DEFAULT_NEGATIVES = 32  # For each positive. Fewer train faster, but rank worse.
MAX_NEGATIVES = 1000  # For each positive. The training data grows by this factor.
BATCH_ROWS = 1 << 17  # Bounds the memory of a batch, negatives included.
MAX_DRAW_ATTEMPTS = 16  # For each negative. A context with nearly every item gets fewer negatives.
_RANDOM_STREAM = 2**34  # Separates these draws from others that derive from the same seed.


class SampledRows(NamedTuple):
    """For each output row: the logged rows that supply its columns, and its label."""

    context_rows: Int64Array
    item_rows: Int64Array
    labels: Int8Array


class _NegativeSampler:
    """Draws negatives by rejection, given the context key and the item key of each logged row."""

    def __init__(self, context_keys: Int64Array, item_keys: Int64Array) -> None:
        distinct_contexts, self._row_contexts = np.unique(context_keys, return_inverse=True)
        distinct_items, self._row_items = np.unique(item_keys, return_inverse=True)
        self.n_rows = len(item_keys)
        self._n_contexts = len(distinct_contexts)
        self._n_items = len(distinct_items)
        # A ragged array with the logged rows of each item.
        self._item_offsets = compute_offsets(np.bincount(self._row_items))
        self._rows_by_item = np.argsort(self._row_items, kind="stable")
        self._logged_pairs = np.unique(self._encode_pairs(self._row_contexts, self._row_items))

    @property
    def has_unlogged_pair(self) -> bool:
        return len(self._logged_pairs) < self._n_contexts * self._n_items

    def _encode_pairs(self, contexts: Int64Array, items: Int64Array) -> Int64Array:
        return contexts * self._n_items + items

    def _find_logged_pairs(self, contexts: Int64Array, items: Int64Array) -> BoolArray:
        pairs = self._encode_pairs(contexts, items)
        indices = np.searchsorted(self._logged_pairs, pairs)
        return self._logged_pairs.take(indices, mode="clip") == pairs

    def sample_rows(self, start: int, stop: int, n_negatives: int, seed: int) -> SampledRows:
        """Follow each logged row from `start` up to `stop` with at most `n_negatives` negatives."""
        rng = np.random.default_rng([seed, start, _RANDOM_STREAM])
        context_rows = np.repeat(np.arange(start, stop), n_negatives + 1)
        is_positive = np.arange(len(context_rows)) % (n_negatives + 1) == 0
        items = self._row_items[context_rows]
        pending = np.flatnonzero(~is_positive)  # The negatives that have no valid item yet.
        for _ in range(MAX_DRAW_ATTEMPTS):
            items[pending] = rng.integers(self._n_items, size=len(pending))
            contexts = self._row_contexts[context_rows[pending]]
            pending = pending[self._find_logged_pairs(contexts, items[pending])]
        # Take the item columns from a random row of the item. If it were always the same row, a
        # column that varies, such as a price, would leak the label.
        draws = rng.integers(self._item_offsets[items], self._item_offsets[items + 1])
        item_rows = self._rows_by_item[draws]
        item_rows[is_positive] = context_rows[is_positive]
        accepted = np.delete(np.arange(len(context_rows)), pending)
        labels = is_positive[accepted].astype(np.int8)
        return SampledRows(context_rows[accepted], item_rows[accepted], labels)


def concat_cells(chunks: Sequence[Any]) -> Any:
    """Concatenate one column's cells from several batches, whose cell types may differ."""
    if (float_lists := concat_float_lists(chunks)) is not None:
        return float_lists
    if any(isinstance(chunk, ListCells) for chunk in chunks):
        list_chunks = [chunk.as_lists() for chunk in chunks]
        lengths = np.concatenate([np.diff(chunk.offsets) for chunk in list_chunks])
        items = concat_cells([chunk.items for chunk in list_chunks])
        return ListCells(compute_offsets(lengths), items)
    if all(
        isinstance(chunk, NumberCells) and chunk.values.dtype == chunks[0].values.dtype
        for chunk in chunks
    ):
        values = np.concatenate([chunk.values for chunk in chunks])
        missing_masks = [
            np.zeros(len(chunk), bool) if chunk.missing is None else chunk.missing
            for chunk in chunks
        ]
        return replace(chunks[0], values=values, missing=np.concatenate(missing_masks))
    text_chunks = [chunk.as_text() for chunk in chunks]
    return replace(
        TextCells.concat(text_chunks),
        decimal_mark=text_chunks[0].decimal_mark,
        day_first=text_chunks[0].day_first,
    )


def check_labels_are_positive(batch: Batch, label: str) -> None:
    """Raise `DataError` if `batch` has the column `label`, and it holds a negative."""
    if len(batch) and batch.find_column(label) is not None:
        labels = Target(column=label).read_labels(batch)
        cause = "holds {}, but item columns are for a log of positives. Keep only those"
        batch.check_rows(labels != 1, label, cause)


def _is_date_column(batch: Batch, name: str) -> bool:
    cells = batch.read_column(name)
    return not isinstance(cells, ListCells) and bool(parse_date_candidates(cells))


class WithNegatives:
    """A source that follows each logged row, labeled 1, with `negatives` rows labeled 0.

    The item columns and the context ids stay in memory; the rest is streamed.

    Parameters
    ----------
    data : frame or path
        A log of positives.
    item_columns : sequence of str
        The item's id, followed by its other columns.
    negatives : int, default 32
        The number of negative rows for each positive.
    context_id : str, optional
        Identifies a context, whose own items are never its negatives. By default, the first
        other column that is no date.
    label : str, optional
        The name of the label column that is added.
    seed : int, default 0
        Determines the negatives.

    Examples
    --------
    >>> import fieldwise
    >>> from fieldwise.data.negatives import WithNegatives
    >>> log = [{"user": index % 8, "item": index % 4} for index in range(40)]
    >>> fieldwise.fit(WithNegatives(log, ["item"], negatives=2)).training["rows"]
    120
    """

    def __init__(
        self,
        data: Any,
        item_columns: Sequence[str],
        negatives: int = DEFAULT_NEGATIVES,
        *,
        context_id: str | None = None,
        label: str | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(negatives, (int, np.integer)) or not 1 <= negatives <= MAX_NEGATIVES:
            raise FieldwiseError(
                f"`negatives` is {negatives!r}. Give a whole number from 1 to {MAX_NEGATIVES}."
            )
        if not isinstance(seed, (int, np.integer)) or seed < 0:
            raise FieldwiseError(f"`seed` is {seed!r}. Give a whole number of 0 or more.")
        self.source = open_cached_source(data)
        self.name = self.source.name
        self.negatives = int(negatives)
        self.seed = int(seed)
        self.label = label or DEFAULT_LABEL_COLUMN

        first_batch = read_first_batch(self.source)
        if first_batch.entries or not first_batch.has_header:
            raise DataError(
                f"{self.name} does not name its columns. "
                "To sample negatives, give a table with a header."
            )

        def resolve_column_name(name: str) -> str:
            return first_batch.names[first_batch.get_column_index(name)]

        item_names = [item_columns] if isinstance(item_columns, str) else map(str, item_columns)
        self.item_columns = list(dict.fromkeys(map(resolve_column_name, item_names)))
        label_index = first_batch.find_column(self.label)
        self.input_columns = [
            name for index, name in enumerate(first_batch.names) if index != label_index
        ]
        context_columns = [name for name in self.input_columns if name not in self.item_columns]
        if context_id:
            self.context_id = resolve_column_name(context_id)
        else:
            is_date = partial(_is_date_column, first_batch)
            self.context_id = min(context_columns, key=is_date, default="")
        if not self.item_columns or self.context_id not in context_columns:
            raise DataError(
                f"{self.name} needs both item columns and a context column to sample negatives. "
                "Name the item's id, and the columns that describe it, as the item columns."
            )
        self._sampler, self._item_cells = self._index_log()

    def _index_log(self) -> tuple[_NegativeSampler, dict[str, Cells]]:
        """Read the whole log. Return its sampler, and the cells of each item column."""
        item_id = self.item_columns[0]
        key_chunks = {name: [np.empty(0, np.int64)] for name in (self.context_id, item_id)}
        cell_chunks: dict[str, list[Cells]] = {name: [] for name in self.item_columns}
        for load_batch in self.source.iter_batch_loaders():
            batch = load_batch()
            check_labels_are_positive(batch, self.label)
            for name, keys in key_chunks.items():
                keys.append(batch.read_scalars(name).compute_keys(numeric_keys=False))
            for name, chunks in cell_chunks.items():
                cells = batch.read_column(name)
                chunks.append(cells.compact() if isinstance(cells, TextCells) else cells)

        sampler = _NegativeSampler(
            context_keys=np.concatenate(key_chunks[self.context_id]),
            item_keys=np.concatenate(key_chunks[item_id]),
        )
        if not sampler.n_rows:
            raise DataError(f"{self.name} has no rows. Check the step that wrote it.")
        if not sampler.has_unlogged_pair:
            raise DataError(
                f"{self.name} pairs every {quote_value(self.context_id)} with every "
                f"{quote_value(item_id)}, so no negative can be sampled. Check the item columns."
            )
        return sampler, {name: concat_cells(chunks) for name, chunks in cell_chunks.items()}

    def describe_sampling(self) -> dict[str, Any]:
        """Return the arguments that sample another log in the same way."""
        return {
            "item_columns": self.item_columns,
            "negatives": self.negatives,
            "context_id": self.context_id,
        }

    def sample_rows(self, start: int, stop: int) -> SampledRows:
        """Return the output rows for the logged rows from `start` up to `stop`."""
        return self._sampler.sample_rows(start, stop, self.negatives, self.seed)

    def _build_batch(self, log_batch: Batch, first_row: int, start: int, stop: int) -> Batch:
        """Add negatives to rows `start:stop` of `log_batch`, which is at `first_row` in the log."""
        context_rows, item_rows, labels = self.sample_rows(first_row + start, first_row + stop)
        context_batch = log_batch.take(context_rows - first_row)

        def read_column_at(index: int) -> Cells:
            if index == len(self.input_columns):
                return NumberCells(labels)
            name = self.input_columns[index]
            if name in self._item_cells:
                return self._item_cells[name].take(item_rows)
            return context_batch.read_column(name)

        names = [*self.input_columns, self.label]
        return replace(context_batch, names=names, read_column_at=read_column_at)

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        positives_per_batch = BATCH_ROWS // (self.negatives + 1)
        first_row = 0
        for load_batch in self.source.iter_batch_loaders():
            log_batch = load_batch()
            for start in range(0, len(log_batch), positives_per_batch):
                stop = min(start + positives_per_batch, len(log_batch))
                yield partial(self._build_batch, log_batch, first_row, start, stop)
            first_row += len(log_batch)


def sample_negatives(
    frame: Any,
    item_columns: Sequence[str],
    negatives: int = DEFAULT_NEGATIVES,
    *,
    context_id: str | None = None,
    seed: int = 0,
) -> tuple[Any, Int8Array]:
    """Return X and y for an estimator, with sampled negative rows after each positive.

    X is a pandas frame if `frame` is one, and otherwise a Polars frame.

    Parameters
    ----------
    frame : frame
        A log of positives.
    item_columns : sequence of str
        The item's id, followed by its other columns.
    negatives : int, default 32
        The number of negative rows for each positive.
    context_id : str, optional
        Identifies a context, whose own items are never its negatives. By default, the first
        other column that is no date.
    seed : int, default 0
        Determines the negatives.

    Examples
    --------
    >>> import fieldwise, polars as pl
    >>> log = pl.DataFrame({"user": ["ann", "bob"], "item": ["hat", "cap"]})
    >>> X, y = fieldwise.sample_negatives(log, ["item"], negatives=1)
    >>> X["item"].to_list(), y.tolist()
    (['hat', 'cap', 'cap', 'hat'], [1, 0, 1, 0])
    """
    source = WithNegatives(frame, item_columns, negatives, context_id=context_id, seed=seed)
    log = InMemoryTable(frame, source.name)
    context_rows, item_rows, labels = source.sample_rows(0, len(log))
    columns = [
        log.take_column(name, item_rows if name in source.item_columns else context_rows)
        for name in source.input_columns
    ]
    if get_library_name(frame) == "pandas":
        import pandas as pd

        return pd.concat([column.reset_index(drop=True) for column in columns], axis=1), labels
    import polars as pl

    return pl.DataFrame(columns), labels
