"""Find the rows of some sources that are copies, and leave them out."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from fieldwise.arrays import BoolArray, Float32Array, Float64Array, Int64Array, UInt8Array
from fieldwise.data.base.batch import Batch, BatchLoader, Source, map_batches
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.data.encoding.target import Target
from fieldwise.errors import DataError
from fieldwise.training.preparation.copies.aliases import find_alias_columns
from fieldwise.training.preparation.copies.rules import CopyRule, KeyedRows
from fieldwise.training.preparation.row_keys import (
    RowSample,
    compute_encoded_row_keys,
    iter_cell_keys,
)

MIN_LOGIT_SHIFT = 0.2  # A smaller change in the ratio of the classes is sampling noise.
BUCKET_BITS = 16  # Values are counted in buckets, which bounds the memory for each column.
MAX_BUCKETS = 1 << 23  # For all columns.


def list_identifying_columns(encoder: Encoder) -> list[str]:
    """Return the columns that the model distinguishes rows by, so not a column of unique ids."""
    if not encoder.is_tabular:
        return []
    transforms = zip(encoder.transforms, np.diff(encoder.feature_starts), strict=True)
    return list(dict.fromkeys(transform.column for transform, size in transforms if size > 1))


def sample_encoded_rows(*stores: ExampleStore) -> RowSample:
    sample = RowSample.create_empty()
    for store in stores:
        for window in store.iter_windows():
            sample = sample.merge(RowSample(compute_encoded_row_keys(window.rows), window.labels))
    return sample


class RowSurvey(NamedTuple):
    sample: RowSample
    bucket_counts: Float64Array  # (n_columns, n_buckets)
    alias_columns: frozenset[int]  # In the first batch.

    def merge(self, other: "RowSurvey") -> "RowSurvey":
        bucket_counts = self.bucket_counts + other.bucket_counts
        return RowSurvey(self.sample.merge(other.sample), bucket_counts, self.alias_columns)


@dataclass(frozen=True, eq=False)
class RowKeyReader:
    """Makes the passes over a source that finding copies needs."""

    target: Target
    columns: Sequence[str]
    threads: int

    def _read_batch(self, batch: Batch) -> tuple[BoolArray, list[Int64Array], Float32Array]:
        """Return the mask of rows whose weight is not 0, and their cell keys and labels."""
        weights = (
            self.target.adapt_to_batch(batch).read_sample_weights(batch) if len(batch) else None
        )
        is_used = np.ones(len(batch), bool) if weights is None else weights > 0
        if not is_used.any():
            return is_used, [], np.empty(0, np.float32)
        if not is_used.all():
            batch = batch.take(np.flatnonzero(is_used))
        labels = self.target.read_labels(batch).astype(np.float32)
        return is_used, list(iter_cell_keys(batch, self.columns)), labels

    def survey_source(self, source: Source) -> RowSurvey:
        n_columns = len(self.columns)
        n_buckets = min(1 << BUCKET_BITS, MAX_BUCKETS >> n_columns.bit_length())
        bucket_counts = np.zeros((n_columns, n_buckets))
        sample = RowSample.create_empty()
        alias_columns = None
        for _, cell_keys, labels in map_batches(self._read_batch, source, self.threads):
            for counts, keys in zip(bucket_counts, cell_keys, strict=False):
                counts += np.bincount(keys & (n_buckets - 1), minlength=n_buckets)
            if cell_keys:
                sample = sample.merge(RowSample(np.sum(cell_keys, axis=0), labels))
                if alias_columns is None:
                    alias_columns = find_alias_columns(cell_keys)
        return RowSurvey(sample, bucket_counts, alias_columns or frozenset())

    def iter_keyed_rows(
        self, survey: RowSurvey, source: Source
    ) -> Iterator[tuple[BoolArray, KeyedRows]]:
        """Yield each batch's mask of rows whose weight is not 0, and those rows."""
        bucket_counts = survey.bucket_counts
        n_rows = bucket_counts[:1].sum()  # 0 for sparse entries, whose chance is taken to be 0.

        def read_batch(batch: Batch) -> tuple[BoolArray, KeyedRows]:
            is_used, cell_keys, labels = self._read_batch(batch)
            chance_counts = np.full(len(labels), n_rows)
            for column, (counts, keys) in enumerate(zip(bucket_counts, cell_keys, strict=False)):
                if column not in survey.alias_columns:
                    chance_counts *= counts[keys & (len(counts) - 1)] / n_rows
            row_keys = sum(cell_keys, np.zeros(len(labels), np.int64))
            return is_used, KeyedRows(row_keys, labels, chance_counts.astype(np.float32))

        return map_batches(read_batch, source, self.threads)

    def sample_keyed_rows(self, survey: RowSurvey, source: Source) -> list[KeyedRows]:
        """Return the rows of `source` that are in `survey.sample`."""
        chunks = []
        for _, rows in self.iter_keyed_rows(survey, source):
            mask = rows.keys & (survey.sample.modulus - 1) == 0
            chunks.append(KeyedRows(rows.keys[mask], rows.labels[mask], rows.chance_counts[mask]))
        return chunks


@dataclass(frozen=True, slots=True, eq=False)
class WithoutCopies:
    """The rows of `source` that are not copies."""

    source: Source
    batch_sizes: Sequence[int]
    copy_masks: Sequence[UInt8Array]  # For each batch, with one bit for each row.
    # (2, 2): the counts of originals and of copies, each with a label of 0 and with another.
    row_counts: Int64Array

    @classmethod
    def from_rule(
        cls, source: Source, batches: Iterable[tuple[BoolArray, KeyedRows]], rule: CopyRule
    ) -> Self:
        """`batches` is the result of `iter_keyed_rows`."""
        batch_sizes = []
        copy_masks = []
        row_counts = np.zeros(4, np.int64)
        for is_used, rows in batches:
            is_copy = np.zeros(len(is_used), bool)
            if is_used.any():
                is_copy[is_used] = rule(rows)
            batch_sizes.append(len(is_copy))
            copy_masks.append(np.packbits(is_copy))
            row_counts += np.bincount(2 * is_copy[is_used] + (rows.labels != 0), minlength=4)
        return cls(source, batch_sizes, copy_masks, row_counts.reshape(2, 2))

    @property
    def name(self) -> str:
        return self.source.name

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        for index, load_batch in enumerate(self.source.iter_batch_loaders()):
            yield partial(self._load_originals, load_batch, index)

    def _load_originals(self, load_batch: BatchLoader, index: int) -> Batch:
        batch = load_batch()
        if index >= len(self.batch_sizes) or len(batch) != self.batch_sizes[index]:
            raise DataError(f"{self.name} changed during training. Train on a copy of it.")
        is_copy = np.unpackbits(self.copy_masks[index], count=len(batch))
        return batch.take(np.flatnonzero(is_copy == 0))


def compute_logit_shift(row_counts: Int64Array) -> float:
    """Return what restores the ratio of the classes, if one of them was copied more often."""
    if not row_counts[0].all():
        return 0
    negative_ratio, positive_ratio = row_counts.sum(axis=0) / row_counts[0]
    shift = math.log(positive_ratio / negative_ratio)
    return shift if abs(shift) >= MIN_LOGIT_SHIFT else 0
