"""Passes over encoded training rows, which may be in this process or on workers."""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from fieldwise.training.base.problem import Problem
from fieldwise.training.preparation.pipeline import TrainingData

T = TypeVar("T")
ShardConverter = Callable[[TrainingData], TrainingData]  # Changes the encoder and the rows.


class EncodedShards(Protocol):
    """`data` has the statistics of all shards. Functions are picklable and deterministic."""

    def map_problems(self, data: TrainingData, function: Callable[[Problem], T]) -> Iterable[T]:
        """Yield the result for each shard that has rows."""

    def convert_shards(self, data: TrainingData, convert: ShardConverter) -> TrainingData:
        """Convert every shard. Return `data`, also converted."""


class LocalShard:
    """Implements `EncodedShards` for `data` that has the rows itself."""

    def map_problems(self, data: TrainingData, function: Callable[[Problem], T]) -> Iterable[T]:
        return [function(data.problem)]

    def convert_shards(self, data: TrainingData, convert: ShardConverter) -> TrainingData:
        return convert(data)
