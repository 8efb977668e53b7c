"""A worker holds one shard of the encoded rows. `WorkerGroup` is how the coordinator calls them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

from fieldwise.arrays import Tensors
from fieldwise.data.base.batch import Source
from fieldwise.distributed.aggregation import WeightDeltas
from fieldwise.distributed.replica import ReplicaConfig, WorkerReplica
from fieldwise.training.crosses.encoded_shards import ShardConverter
from fieldwise.training.metrics import MetricAccumulator
from fieldwise.training.preparation.pipeline import TrainingData

ShardEncoder = Callable[[], TrainingData]  # Reads and encodes one worker's shard.
T = TypeVar("T")


class StaleWorkerError(Exception):
    """A worker lacks the state for the requested round, as it does after a restart."""


class ShardLoader(NamedTuple):
    """Determines a worker's rows. Every call has it, so a restarted worker can rebuild them."""

    encode: ShardEncoder
    generation: int = 0  # Increases when `encode` replaces an earlier one.
    converters: tuple[ShardConverter, ...] = ()

    def add_converter(self, convert: ShardConverter) -> "ShardLoader":
        return self._replace(converters=(*self.converters, convert))


class WorkerState(NamedTuple):
    """What synchronizes a worker with the coordinator."""

    config: ReplicaConfig
    tensors: Tensors  # Empty at the start of a first fit, because the seed determines the state.


class CycleResult(NamedTuple):
    round_deltas: list[Sequence[WeightDeltas]]  # For each round, each worker's aggregate.
    sent_bytes: int  # Of all deltas before aggregation.
    progressive_metrics: list[MetricAccumulator]  # Of each worker. Only an update has rows in them.


class WorkerGroup(Protocol):
    def map_sources(
        self, function: Callable[[Source], T], sources: Sequence[Source]
    ) -> Iterable[T]:
        """Yield the result of a picklable function for each source. Needs no started worker."""

    def start_workers(self, shard_encoders: list[ShardEncoder]) -> None:
        """Start a worker for each shard, or replace the rows of those that are running."""

    def add_converter(self, convert: ShardConverter) -> None:
        """Have every worker apply a picklable, deterministic function before its next call."""

    def map_shards(self, function: Callable[[TrainingData], T]) -> Iterable[T]:
        """Yield the result of a picklable function for each shard that has rows, in rank order."""

    def restore_state(self, state: WorkerState) -> None: ...

    def run_cycle(self, round_numbers: range) -> CycleResult:
        """Run these rounds, numbered from the start of training. May raise `StaleWorkerError`."""


class Worker:
    """After a restart, any call loads the shard again, and `restore_state` rebuilds the replica."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._data: TrainingData | None = None
        self._generation = 0
        self._n_applied_converters = 0
        self._replica: WorkerReplica | None = None

    def _load_shard(self, loader: ShardLoader) -> TrainingData:
        """A converted shard has no validation rows: the coordinator converts its own copy."""
        if loader.generation != self._generation:
            self._data = self._replica = None
            self._generation = loader.generation
            self._n_applied_converters = 0
        data = self._data or loader.encode()
        if len(data.problem.examples):
            for convert in loader.converters[self._n_applied_converters :]:
                data = convert(replace(data, validator=None))
        self._data = data
        self._n_applied_converters = len(loader.converters)
        return data

    def call_on_shard(self, loader: ShardLoader, function: Callable[[TrainingData], T]) -> list[T]:
        """Return a list with the result of `function`, or an empty list if the shard is empty."""
        data = self._load_shard(loader)
        return [function(data)] if len(data.problem.examples) else []

    def restore_state(self, loader: ShardLoader, state: WorkerState) -> None:
        self._replica = None  # Free its tables before allocating new ones.
        examples = self._load_shard(loader).problem.examples
        self._replica = WorkerReplica(state.config, state.tensors, examples, self._threads)

    def compute_deltas(self, round_number: int, *previous_deltas: WeightDeltas) -> Any:
        """Finish the previous round with its aggregated deltas, and train for this one.

        Return a list of deltas, one for each worker to aggregate. With one worker, return its
        element, because Ray does not unpack a single return value.
        """
        if previous_deltas:
            self._get_replica(round_number - 1).finish_round(previous_deltas)
        deltas = self._get_replica(round_number).compute_deltas()
        return deltas if len(deltas) > 1 else deltas[0]

    def aggregate_deltas(
        self, round_number: int, *worker_deltas: WeightDeltas
    ) -> tuple[WeightDeltas, int]:
        """Return the aggregate for this worker's features, and the bytes of `worker_deltas`."""
        aggregated = self._get_replica(round_number).aggregate_deltas(worker_deltas)
        return aggregated, sum(deltas.nbytes for deltas in worker_deltas)

    def pop_progressive_metrics(self, round_number: int) -> MetricAccumulator:
        """`round_number` is that of the last call to `compute_deltas`."""
        return self._get_replica(round_number).pop_progressive_metrics()

    def _get_replica(self, round_number: int) -> WorkerReplica:
        if self._replica is None or self._replica.completed_rounds != round_number:
            raise StaleWorkerError
        return self._replica


def transpose_deltas(deltas_by_sender: list[Any]) -> list[Sequence[Any]]:
    """Regroup every worker's result of `compute_deltas` by the worker that aggregates it."""
    if len(deltas_by_sender) == 1:
        return [deltas_by_sender]
    return list(zip(*deltas_by_sender, strict=True))
