"""Store encoded examples in memory up to a size limit, and in a temporary file beyond it."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fieldwise.arrays import Int64Array, compute_offsets
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.kernels.scoring.pooling import RowArrays
from fieldwise.kernels.solvers.shuffle import interleave_blocks, shuffle_block, shuffle_sparse_block
from fieldwise.streams import create_anonymous_file, report_temporary_file_errors

MAX_IN_MEMORY_BYTES = 32 << 20  # Later blocks go to disk, where the page cache manages them.
BLOCK_ENTRIES = 1 << 16  # A block is small enough to be shuffled within the CPU cache.
MIN_BLOCK_ROWS = 16  # Bounds the number of blocks when rows are very long.
WINDOW_BLOCKS = 64  # Bounds the memory of a window, which is loaded at once.
# The dtypes of a block's offsets, fields, features, values, labels, sample weights and groups.
_BLOCK_DTYPES = np.int64, np.int16, np.int32, np.float32, np.float32, np.float32, np.int64
_EMPTY_GROUPS = np.empty(0, np.int64)


class SpillFile:
    """Arrays in an anonymous temporary file, which disappears even if the process is killed."""

    def __init__(self) -> None:
        self._file = create_anonymous_file(owner=self)

    def append(self, arrays: Sequence[NDArray[Any]]) -> int:
        """Write `arrays` at the end of the file, and return their byte offset."""
        with report_temporary_file_errors():
            start = self._file.seek(0, os.SEEK_END)
            for array in arrays:
                self._file.write(array.data)
            self._file.flush()
        return start

    def read(self, start: int, arrays: Sequence[NDArray[Any]]) -> None:
        """Fill `arrays` with the bytes from offset `start`."""
        self._file.seek(start)
        for array in arrays:
            self._file.readinto(array.data)


@dataclass(frozen=True, slots=True)
class _SpilledBlock:
    """The location of a block in the spill file."""

    start: int  # In bytes.
    array_lengths: list[int]  # In the order of `_BLOCK_DTYPES`.
    n_rows: int

    def __len__(self) -> int:
        return self.n_rows


_Block = Examples | _SpilledBlock


class ExampleStore:
    """Examples in blocks of `block_rows` rows, so that batch boundaries do not affect training.

    Call `finish` after the last `append`, and before reading. If each `append` has whole groups of
    adjacent rows, so has each window: a block extends to the end of its last group.
    """

    def __init__(
        self, n_fields: int, entries_per_row: float, spill_file: SpillFile | None = None
    ) -> None:
        """With `spill_file`, which stores may share, no block stays in memory."""
        self.n_fields = n_fields
        self.block_rows = max(MIN_BLOCK_ROWS, int(BLOCK_ENTRIES / max(entries_per_row, 1)))
        self.n_rows = 0
        self.n_entries = 0
        self.max_row_length = 0
        self.weight_sum = 0.0
        self.label_sum = 0.0  # Weighted by the sample weights.
        self._n_bytes = 0
        self._blocks: list[_Block] = []
        self._pending: list[Examples] = []  # The rows that are not in a block yet.
        self._is_dense_and_unweighted = True
        self._is_sparse = True  # Every block has sparse rows, and no groups.
        self._spill_file = spill_file

    def __len__(self) -> int:
        return self.n_rows

    # Writing.

    def append(self, examples: Examples) -> None:
        if not len(examples):
            return
        self.n_rows += len(examples)
        self.n_entries += len(examples.rows.arrays.features)
        self.max_row_length = max(self.max_row_length, examples.rows.max_row_length)
        self._pending.append(examples)
        if sum(map(len, self._pending)) >= self.block_rows:
            self._flush_pending(full_blocks_only=True)

    def finish(self) -> "ExampleStore":
        """Store the last, partial block. Return `self`."""
        self._flush_pending(full_blocks_only=False)
        return self

    def _flush_pending(self, *, full_blocks_only: bool) -> None:
        if not self._pending:
            return
        pending = Examples.concat(self._pending)
        bounds = self._find_full_block_bounds(pending)
        if not full_blocks_only and bounds[-1] < len(pending):
            bounds.append(len(pending))
        for start, stop in pairwise(bounds):
            block = pending.take(slice(start, stop))
            self._add_block(replace(block, rows=block.rows.densify_if_possible()))
        self._pending = [pending.take(slice(bounds[-1], None))] if bounds[-1] < len(pending) else []

    def _find_full_block_bounds(self, examples: Examples) -> list[int]:
        if examples.groups is None:
            return list(range(0, len(examples) + 1, self.block_rows))
        group_bounds = examples.find_group_bounds()
        bounds = [0]
        while (min_stop := bounds[-1] + self.block_rows) <= len(examples):
            bounds.append(int(group_bounds[np.searchsorted(group_bounds, min_stop)]))
        return bounds

    def _add_block(self, block: Examples) -> None:
        sample_weights = block.sample_weights_or_ones
        self.weight_sum += float(sample_weights.sum(dtype=np.float64))
        self.label_sum += float((sample_weights * block.labels).sum(dtype=np.float64))
        self._is_dense_and_unweighted &= block.rows.is_dense and block.sample_weights is None
        self._is_sparse &= not block.rows.is_dense and block.groups is None
        arrays: list[Any] = [*block.rows.arrays, block.labels, block.sample_weights_or_empty]
        arrays.append(_EMPTY_GROUPS if block.groups is None else block.groups)
        self._n_bytes += sum(array.nbytes for array in arrays)
        if self._spill_file is None and self._n_bytes <= MAX_IN_MEMORY_BYTES:
            self._blocks.append(block)
            return
        if self._spill_file is None:
            self._spill_file = SpillFile()
        start = self._spill_file.append(arrays)
        self._blocks.append(_SpilledBlock(start, list(map(len, arrays)), n_rows=len(block)))

    def concat(self, other: "ExampleStore") -> "ExampleStore":
        """Return a new store with these examples, followed by those of `other`."""
        combined = ExampleStore(self.n_fields, entries_per_row=BLOCK_ENTRIES / self.block_rows)
        for window in chain(self.iter_windows(), other.iter_windows()):
            combined.append(window)
        return combined.finish()

    def map_windows(self, convert: Callable[[Examples], Examples]) -> "ExampleStore":
        """Return a new store with the results of `convert`. This one must not be empty."""
        converted = None
        for window in self.iter_windows():
            examples = convert(window)
            if converted is None:
                entries_per_row = len(examples.rows.arrays.features) / max(len(examples), 1)
                converted = ExampleStore(examples.rows.n_fields, entries_per_row)
            converted.append(examples)
        assert converted is not None
        return converted.finish()

    # Reading.

    def _load_block(self, block: _Block) -> Examples:
        if isinstance(block, Examples):
            return block
        assert self._spill_file is not None
        arrays: list[Any] = [
            np.empty(length, dtype)
            for length, dtype in zip(block.array_lengths, _BLOCK_DTYPES, strict=True)
        ]
        self._spill_file.read(block.start, arrays)
        *row_arrays, labels, sample_weights, groups = arrays
        rows = Rows(self.n_fields, RowArrays(*row_arrays))
        return Examples(
            rows,
            labels,
            sample_weights if len(sample_weights) else None,
            groups if len(groups) else None,
        )

    def _load_blocks(self, block_indices: Iterable[int]) -> Examples:
        return Examples.concat([self._load_block(self._blocks[index]) for index in block_indices])

    def load_all(self) -> Examples:
        """Return all examples, in order."""
        return self._load_blocks(range(len(self._blocks)))

    def take(self, row_indices: Int64Array) -> Examples:
        """Return the examples at `row_indices`, which are in ascending order."""
        chunks = []
        start = 0
        for window in self.iter_windows():
            first, stop = np.searchsorted(row_indices, [start, start + len(window)])
            chunks.append(window.take(row_indices[first:stop] - start))
            start += len(window)
        return Examples.concat(chunks)

    def iter_windows(self) -> Iterator[Examples]:
        """Yield all examples in order, in windows of at most `WINDOW_BLOCKS` blocks."""
        return map(self._load_blocks, _split_into_windows(np.arange(len(self._blocks))))

    def iter_random_windows(self, rng: np.random.Generator) -> Iterator[Examples]:
        """Yield windows of randomly chosen blocks, whose rows stay in order."""
        return map(self._load_blocks, _split_into_windows(rng.permutation(len(self._blocks))))

    def iter_shuffled_windows(
        self, rng: np.random.Generator
    ) -> Iterator[tuple[Examples, Int64Array]]:
        """Yield windows of randomly chosen blocks, each with the order in which to visit its rows.

        The order takes a random row from each block in turn. So every contiguous range of it is a
        representative sample of the window, even if the input was sorted.
        """
        for block_indices in _split_into_windows(rng.permutation(len(self._blocks))):
            blocks = [self._blocks[index] for index in block_indices]
            block_sizes = np.array(list(map(len, blocks)))
            block_offsets = compute_offsets(block_sizes)
            permutation = rng.permutation(block_sizes.max())  # Of the rows within every block.
            if not (self._is_dense_and_unweighted or self._is_sparse):
                is_in_block = permutation[:, None] < block_sizes
                order = (permutation[:, None] + block_offsets[:-1])[is_in_block]
                yield self._load_blocks(block_indices), order
                continue
            # Shuffle each block while it is in the cache, so that the solver reads it sequentially.
            shuffle = self._shuffle_sparse_blocks if self._is_sparse else self._shuffle_dense_blocks
            window = shuffle(blocks, block_offsets, permutation)
            order = np.empty(len(window), np.int64)
            interleave_blocks(permutation, block_sizes, block_offsets, order)
            yield window, order

    def _shuffle_dense_blocks(
        self, blocks: list[_Block], block_offsets: Int64Array, permutation: Int64Array
    ) -> Examples:
        features = np.empty((block_offsets[-1], self.n_fields), np.int32)
        labels = np.empty(len(features), np.float32)
        for block, start in zip(map(self._load_block, blocks), block_offsets[:-1], strict=True):
            shuffle_block(
                permutation, block.rows.matrix, block.labels, features[start:], labels[start:]
            )
        return Examples(Rows.from_dense(features), labels)

    def _shuffle_sparse_blocks(
        self, blocks: list[_Block], block_offsets: Int64Array, permutation: Int64Array
    ) -> Examples:
        n_entries = sum(map(_count_entries, blocks))
        arrays = RowArrays(
            np.zeros(block_offsets[-1] + 1, np.int64),
            np.empty(n_entries, np.int16),
            np.empty(n_entries, np.int32),
            np.empty(n_entries, np.float32),
        )
        labels, sample_weights = [], []
        has_weights = False
        for block, start in zip(map(self._load_block, blocks), block_offsets[:-1], strict=True):
            row_order = permutation[permutation < len(block)]
            shuffle_sparse_block(row_order, block.rows.arrays, arrays, start)
            labels.append(block.labels[row_order])
            sample_weights.append(block.sample_weights_or_ones[row_order])
            has_weights |= block.sample_weights is not None
        weights = np.concatenate(sample_weights) if has_weights else None
        return Examples(Rows(self.n_fields, arrays), np.concatenate(labels), weights)


def _count_entries(block: _Block) -> int:
    if isinstance(block, Examples):
        return len(block.rows.arrays.features)
    return block.array_lengths[RowArrays._fields.index("features")]


def _split_into_windows(block_indices: Int64Array) -> list[Int64Array]:
    """Split `block_indices` evenly into the fewest groups of at most `WINDOW_BLOCKS`."""
    if not len(block_indices):
        return []
    return np.array_split(block_indices, math.ceil(len(block_indices) / WINDOW_BLOCKS))
