"""Make the rows of each group adjacent, with memory for the groups and one window of rows."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fieldwise.arrays import BoolArray, Float64Array, Int32Array, Int64Array, compute_offsets
from fieldwise.data.base.key_counter import KeyCounter, look_up_keys
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.store import WINDOW_BLOCKS, ExampleStore, SpillFile
from fieldwise.data.encoding.target import Target
from fieldwise.errors import DataError, quote_value

# The values whose maximum is kept for each group.
_MAXIMA = _LABEL, _NEGATED_LABEL, _TIME = range(3)


class SlateCollector:
    """Stores examples, and gives their groups consecutive *codes* in order of first occurrence."""

    def __init__(
        self,
        batches: Iterable[tuple[Examples, Float64Array | None]],
        create_store: Callable[[], ExampleStore],
    ) -> None:
        """`batches` has examples with groups, and each row's time if there is one."""
        self._counter = KeyCounter()
        self._store = create_store()
        self._maxima = np.empty((len(_MAXIMA), 0))
        for examples, times in batches:
            self._add_examples(examples, times)
        self._store.finish()
        self._maxima = self._maxima[:, : self._counter.size]

    def _add_examples(self, examples: Examples, times: Float64Array | None) -> None:
        assert examples.groups is not None
        self._store.append(examples)
        codes, _ = self._counter.add(examples.groups)
        if self._counter.size > self._maxima.shape[1]:
            padding = (0, 0), (0, self._counter.size)
            self._maxima = np.pad(self._maxima, padding, constant_values=-np.inf)
        labels = examples.labels.astype(np.float64)
        np.maximum.at(self._maxima[_LABEL], codes, labels)
        np.maximum.at(self._maxima[_NEGATED_LABEL], codes, -labels)
        if times is not None:
            np.maximum.at(self._maxima[_TIME], codes, times)

    @property
    def row_counts(self) -> Int64Array:
        """Indexed by code."""
        return self._counter.counts.astype(np.int64)

    @property
    def has_different_labels(self) -> BoolArray:
        """Indexed by code."""
        return self._maxima[_LABEL] > -self._maxima[_NEGATED_LABEL]

    def check_labels(self, source_name: str, target: Target) -> None:
        if not self.has_different_labels.any():
            raise DataError(
                f"{source_name}: no group of column {quote_value(target.group)} has two different "
                f"labels in column {quote_value(target.column)}, so there is nothing to rank. "
                "Give the rows that were shown together the same group, with their negatives."
            )

    def sort_by_time(self) -> Int64Array | None:
        """Return the codes in the order of each group's latest row, or None without times."""
        times = self._maxima[_TIME]
        return np.argsort(times, kind="stable") if (times > -np.inf).any() else None

    def look_up_codes(self, examples: Examples) -> Int32Array:
        assert examples.groups is not None
        return look_up_keys(self._counter.hash_table, examples.groups)

    def iter_windows(self) -> Iterator[Examples]:
        """Yield whole groups in order of their codes. The rows of a group keep their order."""
        for bucket in self._distribute_rows():
            window = bucket.load_all()
            yield window.take(np.argsort(self.look_up_codes(window), kind="stable"))

    def _distribute_rows(self) -> list[ExampleStore]:
        """Return a store for each range of codes that has about a window of rows."""
        store = self._store
        window_indices = compute_offsets(self.row_counts)[:-1] // (WINDOW_BLOCKS * store.block_rows)
        bucket_names, bucket_indices = np.unique(window_indices, return_inverse=True)
        if len(bucket_names) <= 1:
            return [store] if len(store) else []
        spill_file = SpillFile()
        entries_per_row = store.n_entries / len(store)
        buckets = [ExampleStore(store.n_fields, entries_per_row, spill_file) for _ in bucket_names]
        for window in store.iter_windows():
            row_buckets = bucket_indices[self.look_up_codes(window)]
            order = np.argsort(row_buckets, kind="stable")
            indices, starts = np.unique(row_buckets[order], return_index=True)
            for index, rows in zip(indices, np.split(order, starts[1:]), strict=True):
                buckets[index].append(window.take(rows))
        return [bucket.finish() for bucket in buckets]
