"""Sources that wrap another source, to select its rows or to transform its batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from fieldwise.data.base.batch import Batch, BatchLoader, Source

_SUBSET_STREAM = 2**33  # Makes the draws independent of other generators with the same seed.


@dataclass(frozen=True, slots=True)
class RandomSubset:
    """The rows of `source` whose uniform draw is in [`low`, `high`).

    The draws depend only on `seed`, so disjoint intervals give disjoint subsets.
    """

    source: Source
    low: float
    high: float
    seed: int

    @property
    def name(self) -> str:
        return self.source.name

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        rng = np.random.default_rng([self.seed, _SUBSET_STREAM])
        for load_batch in self.source.iter_batch_loaders():
            batch = load_batch()  # The number of draws depends on its length.
            draws = rng.random(len(batch))
            yield partial(batch.take, np.flatnonzero((self.low <= draws) & (draws < self.high)))


@dataclass(frozen=True, slots=True)
class MappedSource:
    """The batches of `source`, with `function` applied to each as it is loaded."""

    source: Source
    function: Callable[[Batch], Batch]

    @property
    def name(self) -> str:
        return self.source.name

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        for load_batch in self.source.iter_batch_loaders():
            yield partial(self._load_and_transform, load_batch)

    def _load_and_transform(self, load_batch: BatchLoader) -> Batch:
        return self.function(load_batch())
