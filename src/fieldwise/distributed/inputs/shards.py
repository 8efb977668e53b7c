"""Split a source into shards, keeping the file names and line numbers for error messages."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from fieldwise.data.base.batch import Batch, BatchLoader, Source
from fieldwise.data.readers.files import FileSource

# The largest shard of whole files, relative to the mean shard. All workers wait for the slowest.
MAX_SHARD_IMBALANCE = 1.15


@dataclass(frozen=True, eq=False)
class _StridedShard:
    source: Source
    rank: int
    n_shards: int

    @property
    def name(self) -> str:
        return self.source.name


class BatchShard(_StridedShard):
    """Every `n_shards`-th batch, from batch `rank`. Other batches are scanned but not loaded."""

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        return islice(self.source.iter_batch_loaders(), self.rank, None, self.n_shards)


class RowShard(_StridedShard):
    """Every `n_shards`-th row of each batch, from row `rank`."""

    def _load_rows(self, load_batch: BatchLoader) -> Batch:
        batch = load_batch()
        return batch.take(np.arange(self.rank, len(batch), self.n_shards))

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        return (partial(self._load_rows, loader) for loader in self.source.iter_batch_loaders())


def split_files(source: FileSource, n_shards: int) -> list[Source]:
    """Give each shard consecutive whole files if that is balanced, or else a `BatchShard`."""
    # The extra byte keeps the total positive if all files are empty.
    file_sizes = np.array([file.path.stat().st_size + 1 for file in source.files])
    total_size = file_sizes.sum()
    # A file belongs to the shard whose byte range contains the file's midpoint.
    midpoints = np.cumsum(file_sizes) - file_sizes / 2
    file_ranks = (midpoints * n_shards / total_size).astype(np.intp)
    shard_sizes = np.bincount(file_ranks, weights=file_sizes)
    if shard_sizes.max() <= MAX_SHARD_IMBALANCE * total_size / n_shards:
        return [
            source.create_subset(np.flatnonzero(file_ranks == rank)) for rank in range(n_shards)
        ]
    all_files = source.create_subset(range(len(file_sizes)))
    return [BatchShard(all_files, rank, n_shards) for rank in range(n_shards)]
