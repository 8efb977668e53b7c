"""A bounded sample of training rows, which stores each distinct vector once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, Int64Array
from fieldwise.data.base.batch import Batch, BatchLoader, Source, map_batches
from fieldwise.data.base.float_lists import hash_vectors
from fieldwise.data.base.key_counter import KeyCounter, look_up_keys
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.encoding.vectors.reading import Vectors
from fieldwise.data.profiling.profile import Profile, drop_excluded_rows
from fieldwise.limits import MAX_VALUE
from fieldwise.training.preparation.examples import ExampleReader, TimedExamples
from fieldwise.training.preparation.validation_split import split_batches

MAX_SAMPLE_ROWS = 400_000  # A projection has a few thousand weights, which these determine well.
MAX_SAMPLE_ENTRIES = 4_000_000  # Bounds the time for a table of many columns.
MAX_SAMPLE_FLOATS = 1 << 26  # In the distinct vectors of all columns: 256 MiB.
SAMPLE_STREAM = 2**34  # Separates this random stream from those of the split and the epochs.


class VectorSample(NamedTuple):
    examples: Examples  # Sparse rows, in which each vector column has its fallback feature.
    vectors: list[Vectors]  # For each vector column. The matrices are float32.

    @classmethod
    def concat(cls, samples: Sequence["VectorSample"]) -> "VectorSample":
        if len(samples) == 1:
            return samples[0]
        merged_vectors = []
        for parts in zip(*(sample.vectors for sample in samples), strict=True):
            capacity = sum(len(part.matrix) for part in parts)
            collector = _VectorCollector(capacity, parts[0].matrix.shape[1])
            codes = [collector.add_vectors(part, capacity) for part in parts]
            merged_vectors.append(Vectors(collector.matrix, np.concatenate(codes)))
        return cls(Examples.concat([sample.examples for sample in samples]), merged_vectors)


_REJECTED = -2  # The code of a vector that exceeds the limit.


class _VectorCollector:
    def __init__(self, capacity: int, length: int) -> None:
        self._counter = KeyCounter()
        self._buffer = np.empty((capacity, length), np.float32)  # Unused pages are not committed.

    @property
    def matrix(self) -> Float32Array:
        return self._buffer[: self._counter.size]

    def add_vectors(self, vectors: Vectors, max_size: int) -> Int64Array:
        """Store new vectors, in the order of the rows, up to `max_size`. Return the rows' codes."""
        matrix, codes = vectors
        used_indices = codes[codes >= 0]
        keys = hash_vectors(matrix)
        is_new = look_up_keys(self._counter.hash_table, keys) < 0
        new_indices = used_indices[is_new[used_indices]]
        new_indices = new_indices[KeyCounter().add(keys[new_indices])[1]]
        start = self._counter.size
        new_indices = new_indices[: max_size - start]
        self._counter.add(keys[new_indices])
        matrix.take(new_indices, axis=0, out=self.matrix[start:], mode="clip")
        stored_codes = look_up_keys(self._counter.hash_table, keys, default=_REJECTED)
        return np.append(stored_codes.astype(np.int64), -1)[codes]


@dataclass(frozen=True, slots=True)
class SeededSource:
    """A shard, with the seed of its validation split."""

    source: Source
    seed: int

    @property
    def name(self) -> str:
        return self.source.name

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        return self.source.iter_batch_loaders()


@dataclass(frozen=True, eq=False)
class ShardSampler:
    """Picklable if `profile` is. Each projection of `encoder` has rank 0."""

    profile: Profile
    encoder: Encoder
    validation_fraction: float
    n_shards: int
    threads: int

    def sample_shard(self, shard: Source) -> VectorSample:
        """`shard` is a `SeededSource`. Make one pass for the labels, and one for the vectors."""
        assert isinstance(shard, SeededSource)
        rng = np.random.default_rng([shard.seed, SAMPLE_STREAM])
        return self._read_rows(shard, self._select_training_rows(shard, rng), rng)

    def _iter_indexed_examples(self, shard: Source) -> Iterator[TimedExamples]:
        """Yield examples whose only feature is the index of their row."""
        profile = self.profile
        index = next(i for i, item in enumerate(self.encoder.transforms) if item.is_vector)
        time_column = profile.spec.time_column if self.validation_fraction else None
        encoder = self.encoder.select_transforms([index])
        reader = ExampleReader(
            encoder, profile.target, lambda rows: rows, self.threads, time_column
        )
        start = 0
        for examples, times in reader.iter_examples(shard):
            indices = np.arange(start, start + len(examples), dtype=np.int32)
            yield replace(examples, rows=Rows.from_dense(indices[:, None])), times
            start += len(examples)

    def _select_training_rows(self, shard: SeededSource, rng: np.random.Generator) -> Examples:
        """Return random rows of the training split, in order, with their indices as features."""
        profile = self.profile
        fraction = min(MAX_SAMPLE_ROWS / profile.n_rows, MAX_SAMPLE_ENTRIES / profile.n_entries)
        splits = split_batches(
            self._iter_indexed_examples(shard),
            profile,
            shard,
            self.validation_fraction,
            shard.seed,
            self.threads,
            partial(ExampleStore, n_fields=1, entries_per_row=1),
        )
        chunks = [Examples(Rows.from_dense(np.empty((0, 1), np.int32)), np.empty(0, np.float32))]
        for examples, _ in splits:
            selected_rows = np.flatnonzero(rng.random(len(examples)) < fraction)
            chunks.append(_center_group_labels(examples).take(selected_rows))
        examples = Examples.concat(chunks)
        return examples.take(np.argsort(examples.rows.arrays.features))

    def _read_rows(
        self, shard: Source, selected: Examples, rng: np.random.Generator
    ) -> VectorSample:
        encoder = self.encoder
        transforms = [transform for transform in encoder.transforms if transform.is_vector]
        lengths = [transform.get_projection().length for transform in transforms]
        capacity = min(MAX_SAMPLE_FLOATS // (sum(lengths) * self.n_shards) + 1, len(selected))
        collectors = [_VectorCollector(capacity, length) for length in lengths]
        row_indices = selected.rows.arrays.features
        no_rows = Rows.from_dense(np.empty((0, encoder.n_fields), np.int32))
        chunks = [replace(selected.take(slice(0)), rows=no_rows)]
        code_chunks = [np.empty((len(transforms), 0), np.int64)]
        for batch, batch_start in self._iter_batches(shard):
            start, stop = np.searchsorted(row_indices, [batch_start, batch_start + len(batch)])
            if start == stop:
                continue
            # In random order, so that the limit on vectors does not favor the first rows.
            examples = selected.take(start + rng.permutation(stop - start))
            sampled_batch = batch.take(examples.rows.arrays.features - np.int64(batch_start))
            max_size = -(-capacity * int(stop) // len(selected))
            codes = np.array(
                [
                    collector.add_vectors(_read_finite_vectors(sampled_batch, transform), max_size)
                    for collector, transform in zip(collectors, transforms, strict=True)
                ]
            )
            kept_rows = np.flatnonzero((codes != _REJECTED).all(axis=0))
            chunks.append(replace(examples, rows=encoder.encode(sampled_batch)).take(kept_rows))
            code_chunks.append(codes[:, kept_rows])
        examples = Examples.concat(chunks)
        matrices = [collector.matrix for collector in collectors]
        vectors = list(map(Vectors, matrices, np.hstack(code_chunks)))
        return VectorSample(replace(examples, rows=examples.rows.to_sparse()), vectors)

    def _iter_batches(self, shard: Source) -> Iterable[tuple[Batch, int]]:
        """Yield the rows that `ExampleReader` encodes, with the index of each batch's first."""

        def filter_batch(batch: Batch) -> Batch:
            return drop_excluded_rows(self.encoder.align_columns(batch), self.profile.target)[0]

        start = 0
        for batch in map_batches(filter_batch, shard, self.threads):
            yield batch, start
            start += len(batch)


def _read_finite_vectors(batch: Batch, transform: ColumnTransform) -> Vectors:
    matrix, codes = transform.read_vectors(batch)
    if matrix.size and not -MAX_VALUE <= float(matrix.min()) <= float(matrix.max()) <= MAX_VALUE:
        Vectors(matrix, codes).check_finite(
            np.abs(matrix) <= np.float64(MAX_VALUE), batch, transform.column
        )
    with np.errstate(over="ignore"):  # In a vector that no row has.
        return Vectors(matrix.astype(np.float32, copy=False), codes)


def _center_group_labels(examples: Examples) -> Examples:
    """Only the differences between the labels of a slate are evidence."""
    if examples.groups is None or not len(examples):
        return examples
    bounds = examples.find_group_bounds()
    sizes = np.diff(bounds)
    means = np.add.reduceat(examples.labels, bounds[:-1]) / sizes
    labels = examples.labels - np.repeat(means, sizes).astype(np.float32)
    return replace(examples, labels=labels, groups=None)
