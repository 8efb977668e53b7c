"""Run many workers in one process, to measure how their number affects the loss."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fieldwise.data.base.batch import Source
from fieldwise.data.spec import DataSpec
from fieldwise.distributed.aggregation import WeightDeltas
from fieldwise.distributed.inputs.shards import RowShard
from fieldwise.distributed.pipeline import (
    check_distributable,
    check_distributable_update,
    train_on_workers,
    update_on_workers,
)
from fieldwise.distributed.worker import (
    CycleResult,
    ShardEncoder,
    ShardLoader,
    T,
    Worker,
    WorkerState,
    transpose_deltas,
)
from fieldwise.model.model import Model
from fieldwise.training.base.observer import Observer
from fieldwise.training.crosses.encoded_shards import ShardConverter
from fieldwise.training.preparation.pipeline import TrainingData
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.settings import Settings
from fieldwise.training.update import open_update_source


class LocalWorkerGroup:
    """Implements `WorkerGroup` by calling the workers one after another."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._loaders: list[ShardLoader] = []
        self._last_deltas: Sequence[WeightDeltas] = ()

    def map_sources(
        self, function: Callable[[Source], T], sources: Sequence[Source]
    ) -> Iterator[T]:
        return map(function, sources)

    def start_workers(self, shard_encoders: list[ShardEncoder]) -> None:
        self._loaders = [ShardLoader(encode_shard) for encode_shard in shard_encoders]
        self._workers = [Worker(threads=1) for _ in shard_encoders]

    def add_converter(self, convert: ShardConverter) -> None:
        self._loaders = [loader.add_converter(convert) for loader in self._loaders]

    def map_shards(self, function: Callable[[TrainingData], T]) -> Iterator[T]:
        for worker, loader in zip(self._workers, self._loaders, strict=True):
            yield from worker.call_on_shard(loader, function)

    def restore_state(self, state: WorkerState) -> None:
        self._last_deltas = ()
        for worker, loader in zip(self._workers, self._loaders, strict=True):
            worker.restore_state(loader, state)

    def run_cycle(self, round_numbers: range) -> CycleResult:
        round_deltas: list[Sequence[WeightDeltas]] = []
        sent_bytes = 0
        for number in round_numbers:
            sent = [worker.compute_deltas(number, *self._last_deltas) for worker in self._workers]
            results = [
                worker.aggregate_deltas(number, *deltas)
                for worker, deltas in zip(self._workers, transpose_deltas(sent), strict=True)
            ]
            self._last_deltas, byte_counts = zip(*results, strict=True)
            round_deltas.append(self._last_deltas)
            sent_bytes += sum(byte_counts)
        metrics = [worker.pop_progressive_metrics(round_numbers[-1]) for worker in self._workers]
        return CycleResult(round_deltas, sent_bytes, metrics)


def simulate(
    data: Any,
    spec: DataSpec | None = None,
    settings: Settings | None = None,
    valid: Any = None,
    observer: Observer | None = None,
    *,
    workers: int,
    model: Model | None = None,
) -> Model:
    """Like `distributed.fit`, without Ray. Each worker needs memory for a copy of the weights.

    Parameters
    ----------
    data : path, list of paths, frame or stream
        The rows, with the label as a column.
    spec : DataSpec, optional
        The label and the roles of the columns.
    settings : Settings, optional
        The options of training.
    valid : same types as `data`, optional
        Validation rows.
    observer : Observer, optional
        Receives progress and each epoch's metrics.
    workers : int
        The number of workers.
    model : Model, optional
        A model to continue training, as in `distributed.update`.

    Examples
    --------
    >>> from fieldwise import Settings, distributed
    >>> from fieldwise.datasets import make_clicks
    >>> clicks = make_clicks(2000, fields=4, largest=20)
    >>> model = distributed.simulate(clicks, settings=Settings(max_epochs=1), workers=2)
    >>> model.training["workers"]
    2
    """
    options = workers, spec or DataSpec(), settings or Settings(), valid is not None
    if model is None:
        check_distributable(*options)
    else:
        check_distributable_update(model, *options)
        data = open_update_source(model, data)
    request = TrainingRequest.open(data, spec, settings, valid, observer)
    shards = [RowShard(request.source, rank, workers) for rank in range(workers)]
    if model is None:
        return train_on_workers(request, shards, LocalWorkerGroup())
    return update_on_workers(model, request, shards, LocalWorkerGroup())
