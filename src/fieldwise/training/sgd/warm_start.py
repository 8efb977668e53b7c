"""The SGD solver of an update, which starts from a trained model.

One epoch is the default. A model that sees each row once does not overfit more with every update,
unlike one that starts each update from converged weights (Juan, Lefortier and Chapelle, 2017).
"""

from dataclasses import dataclass, field, replace

import numpy as np

from fieldwise.arrays import BoolArray, Float32Array, Int32Array, Int64Array, Tensors
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.target import Target
from fieldwise.errors import DivergedError
from fieldwise.model.model import Model
from fieldwise.training.base.checkpoint import compute_checksum
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.unseen import UnseenUpdater
from fieldwise.training.metrics import (
    MetricAccumulator,
    Record,
    accumulate_metrics,
    select_epoch_metrics,
)
from fieldwise.training.settings import Settings
from fieldwise.training.sgd.factory import create_backend, describe_choices
from fieldwise.training.sgd.hyperparameters import Hyperparameters
from fieldwise.training.sgd.optimizer import Optimizer
from fieldwise.training.sgd.schedule import Schedule, create_schedule
from fieldwise.training.sgd.slate_executor import create_executor
from fieldwise.training.sgd.solver import SgdCallback, SgdSolver
from fieldwise.training.sgd.state import ACCUMULATOR, BIAS, WEIGHT, SgdState

MAX_ACCUMULATOR_DECAY = 0.05  # The fraction lost in one update: steps stay able to follow drift.
L2_MULTIPLIER = 0.5  # The stored penalty was chosen for several epochs, and an update has one.
LINEAR_RATE_MULTIPLIER = 2  # One pass needs larger steps,
FULL_RATE_FIELDS = 10  # but with more fields than this, the noise of a row's steps adds up.
HASHED_PAIRS_RATE_MULTIPLIER = 0.25  # Instead, for Poly2: a row moves a weight for each pair.
# Of the factors. A regression's gradient is unbounded, and a new value meets trained vectors.
REGRESSION_RATE_MULTIPLIER = 0.5
# An update has diverged if it raises the loss on its own rows by this fraction, plus this amount.
MAX_RELATIVE_LOSS_INCREASE = 0.1
MAX_LOSS_INCREASE = 0.05
AVERAGES_PER_EPOCH = 3  # The average covers about the last third of an epoch, to follow drift.
INITIAL_FACTOR_NOISE = 0.02  # For the pairs that the sampler left at zero: they have no gradient.


@dataclass(frozen=True, eq=False)
class WarmStart:
    """Maps a trained model onto a new vocabulary. The arrays are indexed by the new features."""

    model: Model
    source_features: Int64Array  # In `model`; for a new value, its transform's fallback feature.
    is_new: BoolArray
    previous_counts: Float32Array  # The sample weight that earlier training had.
    last_seen: Int32Array  # The index of the last update whose rows had the feature.
    update_index: int  # From 1.
    n_evicted: int
    bias_offset: float = 0.0  # Preserves the predictions when the target's shift changes.
    extra_state: Tensors = field(default_factory=dict)  # Entries of the new `Model.state`.


class UpdateTracker(SgdCallback):
    """Scores the first epoch's rows before their steps, and maintains the feature history.

    It leaves the average as it is: it imputes no feature that the new rows lack.
    """

    def __init__(
        self, start: WarmStart, problem: Problem, target: Target, optimizer: Optimizer
    ) -> None:
        self._start = start
        self._new_counts = problem.feature_counts
        self._target = target
        self._optimizer = optimizer
        self._state = optimizer.state
        self._rounds_per_epoch = optimizer.schedule.rounds_per_epoch
        self._progressive = MetricAccumulator(target.loss)
        self._unseen = UnseenUpdater(
            problem, start.is_new, self._state.average, start.model.training
        )
        self._problem = problem
        self._initial_loss = self._compute_sample_loss()

    def _compute_sample_loss(self) -> float:
        sample = self._problem.statistics.sample
        raw_scores = self._state.average.score_unchecked(sample.rows)
        return self._problem.compute_mean_loss(sample, raw_scores)

    def finalize_average(self) -> None:
        """Raise `DivergedError` for weights that are finite but wrong: nothing validates them."""
        max_loss = (1 + MAX_RELATIVE_LOSS_INCREASE) * self._initial_loss + MAX_LOSS_INCREASE
        if not self._compute_sample_loss() <= max_loss:
            raise DivergedError(
                "The update diverged: it raised the loss on its own rows. Lower the learning rate."
            )
        self._unseen.overwrite_features(self._state.average)

    def score_before_steps(self, window: Examples, row_order: Int64Array) -> None:
        if self._state.completed_rounds < self._rounds_per_epoch:
            examples = window.take(row_order)
            raw_scores = self._state.average.score_unchecked(examples.rows)
            accumulate_metrics(self._progressive, self._target, examples, raw_scores)

    def merge_progressive_metrics(self, accumulator: MetricAccumulator) -> None:
        """Add rows that another process has scored before their steps."""
        self._progressive.merge(accumulator)

    def _compute_progressive_metrics(self) -> Record:
        return select_epoch_metrics(self._progressive.compute_metrics())

    def estimate_metrics(self) -> Record:
        is_first_epoch = self._state.completed_rounds <= self._rounds_per_epoch
        return self._compute_progressive_metrics() if is_first_epoch else {}

    def get_resumable_state(self) -> Tensors:
        start = self._start
        last_seen = np.where(self._new_counts > 0, start.update_index, start.last_seen)
        return {
            "counts": start.previous_counts + self._new_counts,
            "last_seen": last_seen.astype(np.int32),
            **self._optimizer.export_outlier_bins(),
            **start.extra_state,
        }

    def summarize_run(self) -> Record:
        return {
            "updates": self._start.update_index,
            "progressive": self._compute_progressive_metrics(),
            "evicted": self._start.n_evicted,
            **self._unseen.summarize_churn(),
        }

    def compute_checksums(self) -> list[int]:
        model = self._start.model
        parameters = model.parameters
        bias = parameters.bias + self._start.bias_offset
        arrays = [np.array([bias]), parameters.linear, parameters.table]
        arrays += [model.state[name] for name in sorted(model.state)]
        return [compute_checksum([*arrays, self._start.source_features])]

    def export_state(self) -> Tensors:
        return self._progressive.to_tensors()

    def import_state(self, tensors: Tensors) -> None:
        self._progressive = MetricAccumulator.from_tensors(self._target.loss, tensors)


def build_update_solver(
    start: WarmStart,
    target: Target,
    settings: Settings,
    problem: Problem,
    hyperparameters: Hyperparameters,
    max_epochs: int,
) -> SgdSolver:
    """Build a solver that trains in this process from `start`."""
    seed = settings.seed + start.update_index
    total_counts = start.previous_counts + problem.feature_counts
    schedule = create_schedule(
        problem, hyperparameters.n_factors, compute_update_averaging_weight, total_counts
    )
    state = create_warm_state(start, problem, hyperparameters, schedule, seed)
    backend = create_backend(state, problem, settings)
    adjusted = adjust_hyperparameters(hyperparameters, problem)
    optimizer = Optimizer(problem.loss, adjusted, state, schedule, backend)
    tracker = UpdateTracker(start, problem, target, optimizer)
    return SgdSolver(
        optimizer,
        executor=create_executor(optimizer, problem, seed, tracker.score_before_steps),
        callback=tracker,
        choices=describe_choices(hyperparameters),  # Unadjusted, as the next update reads them.
        max_epochs=max_epochs,
    )


def compute_update_averaging_weight(term_number: int, terms_per_epoch: int) -> float:
    return min(1.0, AVERAGES_PER_EPOCH / terms_per_epoch)


def adjust_hyperparameters(hyperparameters: Hyperparameters, problem: Problem) -> Hyperparameters:
    """Convert the rates and the penalty of a first fit to those of an update."""
    rate_multiplier = LINEAR_RATE_MULTIPLIER * min(1, FULL_RATE_FIELDS / problem.n_fields) ** 0.5
    if problem.n_hashed_pairs:
        rate_multiplier = HASHED_PAIRS_RATE_MULTIPLIER
    factor_rate_multiplier = 1 if problem.loss.is_classification else REGRESSION_RATE_MULTIPLIER
    return replace(
        hyperparameters,
        learning_rate=factor_rate_multiplier * hyperparameters.learning_rate,
        linear_rate=rate_multiplier * hyperparameters.linear_rate,
        l2=L2_MULTIPLIER * hyperparameters.l2,
    )


def create_warm_state(
    start: WarmStart,
    problem: Problem,
    hyperparameters: Hyperparameters,
    schedule: Schedule,
    seed: int,
) -> SgdState:
    model = start.model
    current = model.parameters.take(start.source_features)
    average = model.parameters.take(start.source_features)
    current.bias = average.bias = model.parameters.bias + start.bias_offset
    linear = np.zeros((problem.n_weights + 1, 2), np.float32)
    linear[:BIAS, WEIGHT] = current.linear
    linear[BIAS, WEIGHT] = current.bias

    initial_accumulator = hyperparameters.initial_accumulator
    squared_gradient = problem.loss.estimate_squared_gradient(problem.statistics.mean_label)
    squared_gradient *= max(hyperparameters.dispersion or 1, 1)
    if "sums" in model.state:  # SGD trained the model.
        stored = model.state["sums"]
        accumulators = np.where(start.is_new, initial_accumulator, stored[start.source_features])
        accumulators = np.append(accumulators, stored[BIAS])
    else:  # The sampler did. Estimate the accumulators that one epoch would have left.
        previous_counts = np.append(start.previous_counts, model.training.get("rows", 0))
        accumulators = initial_accumulator + squared_gradient * previous_counts
        factors = current.factors
        noise = np.random.default_rng(seed).standard_normal(factors.shape, np.float32)
        np.copyto(factors, INITIAL_FACTOR_NOISE * noise, where=factors == 0)

    # An accumulator decays by no more than this update is expected to add to it.
    new_counts = np.append(problem.feature_counts, problem.statistics.weight_sum)
    decay = np.minimum(MAX_ACCUMULATOR_DECAY * accumulators, new_counts * squared_gradient)
    linear[:, ACCUMULATOR] = np.maximum(accumulators - decay, initial_accumulator)

    state = SgdState.from_parameters(current, average, linear, hyperparameters.l2, schedule)
    state.penalties[:] = model.state.get("penalties", hyperparameters.l2)
    # If the model's outliers are unknown, any bin may have a spike that smoothing would erase.
    source_bins = start.source_features[schedule.chains.features]
    outlier_bins = model.state.get("outlier_bins", source_bins)
    state.outlier_test.is_outlier[:] = np.isin(source_bins, outlier_bins)
    return state
