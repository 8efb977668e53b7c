"""Replicas of the SGD state. All apply the same aggregated deltas, and so stay equal."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, Int32Array, Int64Array, Tensors
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.data.encoding.target import Target
from fieldwise.distributed.aggregation import WeightDeltas, aggregate_deltas
from fieldwise.distributed.schedule import create_distributed_schedule
from fieldwise.kernels.base.layout import get_factor_view
from fieldwise.kernels.solvers.deltas import apply_factor_deltas, compute_factor_deltas
from fieldwise.training.base.problem import Problem
from fieldwise.training.metrics import MetricAccumulator, accumulate_metrics
from fieldwise.training.sgd.cpu_backend import CpuBackend
from fieldwise.training.sgd.executor import RoundSlice, iter_round_slices
from fieldwise.training.sgd.hyperparameters import Hyperparameters
from fieldwise.training.sgd.optimizer import Optimizer
from fieldwise.training.sgd.schedule import Schedule
from fieldwise.training.sgd.state import ACCUMULATOR, BIAS, WEIGHT, SgdState, create_random_state

BIAS_CORRECTION_ROWS = 4096  # Scored at the start of each round, so they must be few.
# Bounds on the sample that pair strengths are measured on, which is also done in each round.
MAX_PROBE_ROWS = 128
MAX_PROBE_FLOATS = 1 << 20


class UpdateConfig(NamedTuple):
    total_counts: Float32Array  # Of each feature, in the new rows and in earlier training.
    target: Target  # For the progressive metrics.


@dataclass(frozen=True, eq=False)
class ReplicaConfig:
    """Determines a replica's schedule, and its initial state unless it is that of an update."""

    problem: Problem  # Has the statistics of all shards, and no rows.
    hyperparameters: Hyperparameters
    seed: int
    n_workers: int
    update: UpdateConfig | None = None

    def create_schedule(self) -> Schedule:
        n_factors = self.hyperparameters.n_factors
        total_counts = self.update.total_counts if self.update else None
        return create_distributed_schedule(self.problem, n_factors, self.n_workers, total_counts)


class Replica:
    """An optimizer on the CPU that can apply deltas, in whatever layout its table has."""

    def __init__(
        self, config: ReplicaConfig, schedule: Schedule, threads: int, state: SgdState | None = None
    ) -> None:
        problem = config.problem
        hyperparameters = config.hyperparameters
        self.config = config
        self.state = state or create_random_state(problem, hyperparameters, schedule, config.seed)
        self._backend = CpuBackend(self.state.get_shared_weights(problem.field_bounds), threads)
        self.optimizer = Optimizer(
            problem.loss, hyperparameters, self.state, schedule, self._backend
        )
        self._feature_fields = np.array(problem.feature_fields)  # Writable, as the kernels expect.

    def get_table_arguments(self) -> tuple[Any, ...]:
        """Return the first arguments of the kernels in `kernels.solvers.deltas`."""
        return (
            self.state.current.table,
            np.stack(self._backend.partitions),
            self._backend.padded_factors,
            self._feature_fields,
        )

    def finish_round(
        self, deltas: Iterable[WeightDeltas], base_linear: Float32Array, base_table: Float32Array
    ) -> None:
        """Set the features in `deltas` to their base values plus the deltas. Shrink and average."""
        for features, linear, factor_scales, factor_codes in deltas:
            self.state.linear[features] = base_linear.take(features, axis=0) + linear
            # Ray's arrays are read-only, for which the kernel would be compiled again.
            arrays = [np.require(x, None, "W") for x in (features, factor_scales, factor_codes)]
            apply_factor_deltas(*self.get_table_arguments(), base_table, *arrays)
        self.optimizer.finish_round()


class _StrengthProbe(NamedTuple):
    """The features of a few sampled rows."""

    features: Int32Array  # Sorted, and so grouped by field.
    mean_squared_values: Float32Array
    field_starts: Int64Array


def _create_strength_probe(problem: Problem, stride: int) -> _StrengthProbe:
    sample = problem.statistics.sample
    sample_floats = len(sample.rows.arrays.features) * stride
    step = 1 + max(len(sample) // MAX_PROBE_ROWS, sample_floats // MAX_PROBE_FLOATS)
    rows = sample.take(np.arange(0, len(sample), step)).rows.to_sparse()
    features, feature_indices = np.unique(rows.arrays.features, return_inverse=True)
    squared_sums = np.bincount(feature_indices, np.square(rows.arrays.values))
    mean_squared_values = (squared_sums / max(len(rows), 1)).astype(np.float32)
    field_starts = np.unique(problem.feature_fields[features], return_index=True)[1]
    return _StrengthProbe(features, mean_squared_values, field_starts)


class WorkerReplica:
    """A replica that trains on one shard.

    Only the coordinator averages. Here the averaging weight is 1, so `state.average` is the *base*:
    each feature's weights as of its last aggregation, from which deltas are measured.
    """

    def __init__(
        self, config: ReplicaConfig, tensors: Tensors, examples: ExampleStore, threads: int
    ) -> None:
        """`tensors` is the coordinator's state. It is empty at the start of a first fit."""
        schedule = replace(config.create_schedule(), compute_averaging_weight=lambda *_: 1.0)
        self._config = config
        self._examples = examples
        self._replica = Replica(config, schedule, threads)
        self._optimizer = self._replica.optimizer
        self._state = state = self._replica.state
        with self._optimizer.backend.host_layout():
            if tensors:
                state.load_tensors(tensors, with_average=False)
            state.average.table[:] = state.current.table
        state.average.bias = float(state.linear[BIAS, WEIGHT])
        state.average.linear[:] = state.linear[:BIAS, WEIGHT]
        self._base = state.average
        self._base_linear = state.linear.copy()  # Unlike `_base`, it has the accumulators.
        self._probe = _create_strength_probe(config.problem, self._base.table.shape[1])
        self._slices: Iterator[RoundSlice] | None = None
        self._next_slice: RoundSlice | None = None
        self._progressive = MetricAccumulator(config.problem.loss)

    @property
    def completed_rounds(self) -> int:
        return self._state.completed_rounds

    def compute_deltas(self) -> list[WeightDeltas]:
        """Train for a round. Return the deltas that are due, split by the worker to aggregate."""
        self._run_round_steps()
        n_workers = self._config.n_workers
        features = self._list_due_features(self.completed_rounds + 1)
        linear = self._state.linear.take(features, axis=0)
        linear -= self._base_linear.take(features, axis=0)
        has_changed = (linear[:, WEIGHT] != 0) | (linear[:, ACCUMULATOR] != 0)
        aggregator_ranks = np.where(has_changed, features % n_workers, -1)
        stride = self._base.table.shape[1]
        deltas_by_rank = []
        for rank in range(n_workers):
            indices = np.flatnonzero(aggregator_ranks == rank)
            deltas = WeightDeltas.create_zeros(features[indices].astype(np.int32), stride)
            deltas.linear[:] = linear.take(indices, axis=0)
            compute_factor_deltas(
                *self._replica.get_table_arguments(),
                self._base.table,
                deltas.features,
                deltas.factor_scales,
                deltas.factor_codes,
            )
            deltas_by_rank.append(deltas)
        return deltas_by_rank

    def aggregate_deltas(self, worker_deltas: tuple[WeightDeltas, ...]) -> WeightDeltas:
        hyperparameters = self._config.hyperparameters
        # A step on a vector moves the score in proportion to the squared norm of its partner.
        factor_rate = hyperparameters.learning_rate * self._measure_max_squared_norm()
        accumulators = self._base_linear[:, ACCUMULATOR]
        return aggregate_deltas(
            worker_deltas, accumulators, hyperparameters.linear_rate, factor_rate
        )

    def finish_round(self, deltas: Iterable[WeightDeltas]) -> None:
        self._replica.finish_round(deltas, self._base_linear, self._base.table)
        features = self._list_due_features(self.completed_rounds)
        self._base_linear[features] = self._state.linear.take(features, axis=0)

    def pop_progressive_metrics(self) -> MetricAccumulator:
        """Return the rows that an update has scored before their steps since the last call."""
        accumulator = self._progressive
        self._progressive = MetricAccumulator(accumulator.loss)
        return accumulator

    def _score_before_steps(self, window: Examples, row_order: Int64Array) -> None:
        update = self._config.update
        if update and self.completed_rounds < self._optimizer.schedule.rounds_per_epoch:
            examples = window.take(row_order)
            raw_scores = self._base.score_unchecked(examples.rows, self._optimizer.backend.threads)
            accumulate_metrics(self._progressive, update.target, examples, raw_scores)

    def _list_due_features(self, completed_rounds: int) -> Int64Array:
        """Return the features that are aggregated after `completed_rounds`, and the bias."""
        buckets = self._optimizer.schedule.buckets
        due = [bucket.features for bucket in buckets if completed_rounds % bucket.period == 0]
        return np.concatenate([*due, [len(self._state.linear) - 1]])

    def _run_round_steps(self) -> None:
        n_workers = self._config.n_workers
        linear = self._state.linear
        bias_correction = 0.0
        with self._optimizer.backend.epoch_context():
            for index, (_, window, row_order) in enumerate(self._iter_current_round()):
                self._score_before_steps(window, row_order)
                if index == 0 and n_workers > 1:
                    bias_correction = self._compute_bias_correction(window, row_order)
                    linear[BIAS, WEIGHT] += bias_correction
                self._optimizer.run_steps(window, row_order, on_rows=lambda _: None)
        # Every worker makes about the same correction, so each contributes 1 / n_workers of it.
        linear[BIAS, WEIGHT] -= bias_correction * (1 - 1 / n_workers)

    def _iter_current_round(self) -> Iterator[RoundSlice]:
        round_index = self._optimizer.round_in_epoch
        if self._slices is None or round_index == 0:
            self._slices = iter_round_slices(self._examples, self._optimizer, self._config.seed)
            self._next_slice = next(self._slices, None)
        while self._next_slice and self._next_slice.round_index == round_index:
            yield self._next_slice
            self._next_slice = next(self._slices, None)

    def _compute_bias_correction(self, window: Examples, row_order: Int64Array) -> float:
        """Return the change of bias that matches the mean prediction to these rows' mean label.

        Without it, every worker would correct the mean through all features, whose deltas add up.
        """
        sample_weights = window.sample_weights_or_ones[row_order]
        label_sum = float((sample_weights * window.labels[row_order]).sum())
        mean_label = label_sum / float(sample_weights.sum())
        sample = window.take(row_order[:BIAS_CORRECTION_ROWS])
        scores = self._base.score_unchecked(sample.rows)
        loss = self._optimizer.loss
        return loss.compute_bias_correction(scores, sample.sample_weights, mean_label)

    def _measure_max_squared_norm(self) -> float:
        """Return the largest mean squared norm of one field's vectors for another field."""
        features, mean_squared_values, field_starts = self._probe
        if not len(features):
            return 0.0
        base = self._base
        squares = np.square(base.table[features]) * mean_squared_values[:, None]
        field_squares = np.add.reduceat(squares, field_starts)
        squared_norms = get_factor_view(field_squares, base.n_fields, base.n_factors).sum(axis=2)
        return float(squared_norms.max())
