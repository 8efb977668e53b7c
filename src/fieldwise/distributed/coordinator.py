"""The coordinator's SGD solver. It holds no rows, and applies the workers' aggregated deltas."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fieldwise.data.encoding.target import Target
from fieldwise.distributed.aggregation import WeightDeltas
from fieldwise.distributed.replica import Replica, ReplicaConfig, UpdateConfig
from fieldwise.distributed.schedule import get_cycle_rounds
from fieldwise.distributed.worker import StaleWorkerError, WorkerGroup, WorkerState
from fieldwise.errors import FieldwiseError
from fieldwise.system import count_usable_cores
from fieldwise.training.base.checkpoint import compute_checksum
from fieldwise.training.base.observer import Observer
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.solver import ProgressCallback
from fieldwise.training.metrics import MetricAccumulator, Record
from fieldwise.training.settings import Settings
from fieldwise.training.sgd.factory import describe_choices
from fieldwise.training.sgd.finalization import AverageFinalizer
from fieldwise.training.sgd.hyperparameters import Hyperparameters
from fieldwise.training.sgd.solver import SgdCallback, SgdSolver
from fieldwise.training.sgd.warm_start import (
    UpdateTracker,
    WarmStart,
    adjust_hyperparameters,
    create_warm_state,
)

MAX_CYCLE_ATTEMPTS = 4  # Repeated failures of one cycle indicate a cause that will persist.


class DistributedExecutor:
    """Implements `RoundExecutor` with a group of workers."""

    def __init__(
        self,
        replica: Replica,
        workers: WorkerGroup,
        observer: Observer,
        on_metrics: Callable[[MetricAccumulator], None],
    ) -> None:
        """`on_metrics` gets each worker's progressive metrics of each completed cycle."""
        self.seed = replica.config.seed
        self._replica = replica
        self._workers = workers
        self._observer = observer
        self._on_metrics = on_metrics
        self._cycle_rounds = get_cycle_rounds(replica.optimizer.schedule)
        self._worker_rounds: int | None = None  # Their completed rounds; None if unknown.
        self._n_rounds_run = 0
        self._sent_bytes = 0
        self._aggregated_bytes = 0
        self._n_recoveries = 0
        with suppress(StaleWorkerError):  # The first cycle tries again.
            self._synchronize_workers()

    def run_rounds(self, on_progress: ProgressCallback, on_safe_point: Callable[[], None]) -> None:
        optimizer = self._replica.optimizer
        state = optimizer.state
        rounds_per_epoch = optimizer.schedule.rounds_per_epoch
        for first_round in range(optimizer.round_in_epoch, rounds_per_epoch, self._cycle_rounds):
            for deltas in self._run_cycle():
                self._replica.finish_round(deltas, state.linear, state.current.table)
            if optimizer.round_in_epoch:
                on_safe_point()  # All replicas are equal only between cycles.
            on_progress((first_round + self._cycle_rounds) / rounds_per_epoch)

    def compute_data_checksum(self) -> int:
        """The rows are on the workers, so their statistics identify them."""
        statistics = self._replica.config.problem.statistics
        label_sum = np.array([statistics.label_sum])
        return compute_checksum([statistics.feature_counts, statistics.sample.labels, label_sum])

    def summarize_run(self) -> Record:
        n_rounds = max(self._n_rounds_run, 1)
        return {
            "bytes_proposed": self._sent_bytes // (n_rounds * self._replica.config.n_workers),
            "bytes_mixed": self._aggregated_bytes // n_rounds,
            "recoveries": self._n_recoveries,
        }

    def _synchronize_workers(self) -> None:
        state = self._replica.state
        with self._replica.optimizer.backend.host_layout():
            is_random = not (state.completed_rounds or self._replica.config.update)
            tensors = {} if is_random else state.to_tensors(with_average=False)
            self._workers.restore_state(WorkerState(self._replica.config, tensors))
        self._worker_rounds = state.completed_rounds

    def _run_cycle(self) -> list[Sequence[WeightDeltas]]:
        """Return each round's aggregated deltas. Repeat the cycle if a worker is lost."""
        start = self._replica.state.completed_rounds
        stop = start + self._cycle_rounds
        for _ in range(MAX_CYCLE_ATTEMPTS):
            try:
                if self._worker_rounds != start:
                    self._synchronize_workers()
                round_deltas, sent_bytes, metrics = self._workers.run_cycle(range(start, stop))
            except StaleWorkerError:
                self._worker_rounds = None
                self._n_recoveries += 1
                self._observer.on_message(
                    "A worker was lost. Training continues when Ray has restarted it."
                )
                continue
            self._worker_rounds = stop
            self._n_rounds_run += self._cycle_rounds
            self._sent_bytes += sent_bytes
            self._aggregated_bytes += sum(x.nbytes for deltas in round_deltas for x in deltas)
            for accumulator in metrics:
                self._on_metrics(accumulator)
            return round_deltas
        raise FieldwiseError(
            f"Workers were lost {MAX_CYCLE_ATTEMPTS} times in a row. Check the nodes' free memory."
        )


@dataclass(frozen=True, eq=False)
class Coordinator:
    """Builds solvers that use every core: the workers are idle while the coordinator computes."""

    workers: WorkerGroup
    n_workers: int
    observer: Observer

    def build_first_fit_solver(
        self, seed: int, problem: Problem, hyperparameters: Hyperparameters, max_epochs: int
    ) -> SgdSolver:
        config = ReplicaConfig(problem, hyperparameters, seed, self.n_workers)
        replica = Replica(config, config.create_schedule(), count_usable_cores())
        finalizer = AverageFinalizer(problem, replica.optimizer)
        return self._build_solver(replica, finalizer, hyperparameters, max_epochs)

    def build_update_solver(
        self,
        start: WarmStart,
        target: Target,
        settings: Settings,
        problem: Problem,
        hyperparameters: Hyperparameters,
        max_epochs: int,
    ) -> SgdSolver:
        """The counterpart of `warm_start.build_update_solver`."""
        seed = settings.seed + start.update_index
        update = UpdateConfig(start.previous_counts + problem.feature_counts, target)
        adjusted = adjust_hyperparameters(hyperparameters, problem)
        config = ReplicaConfig(problem, adjusted, seed, self.n_workers, update)
        schedule = config.create_schedule()
        state = create_warm_state(start, problem, hyperparameters, schedule, seed)
        replica = Replica(config, schedule, count_usable_cores(), state)
        tracker = UpdateTracker(start, problem, target, replica.optimizer)
        return self._build_solver(
            replica, tracker, hyperparameters, max_epochs, tracker.merge_progressive_metrics
        )

    def _build_solver(
        self,
        replica: Replica,
        callback: SgdCallback,
        hyperparameters: Hyperparameters,
        max_epochs: int,
        on_metrics: Callable[[MetricAccumulator], None] = lambda _: None,
    ) -> SgdSolver:
        rounds_per_epoch = replica.optimizer.schedule.rounds_per_epoch
        choices = describe_choices(hyperparameters)
        choices |= {"workers": self.n_workers, "rounds_per_epoch": rounds_per_epoch}
        executor = DistributedExecutor(replica, self.workers, self.observer, on_metrics)
        return SgdSolver(replica.optimizer, executor, callback, choices, max_epochs)
