"""Run SGD trials within a budget of work, and keep the best."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fieldwise.errors import DeviceMemoryError, DivergedError
from fieldwise.limits import MAX_FIELDS
from fieldwise.training.base.loop import MIN_RELATIVE_IMPROVEMENT
from fieldwise.training.base.observer import Observer
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.solver import SolverFactory
from fieldwise.training.crosses.building import KEY_BYTES
from fieldwise.training.crosses.structure import Structure, apply_structure
from fieldwise.training.driver import Run, run_solver
from fieldwise.training.preparation.memory import estimate_feature_bytes
from fieldwise.training.preparation.pipeline import TrainingData
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.search.cost import (
    compute_budget,
    estimate_epoch_floats,
    estimate_row_floats,
    is_small_job,
)
from fieldwise.training.settings import Settings
from fieldwise.training.sgd.factory import SgdFactory, build_first_fit_solver, choose_epoch_limit
from fieldwise.training.sgd.hyperparameters import Hyperparameters, choose_hyperparameters

MAX_EXTRA_BYTES = 700 << 20  # A trial may need this much more memory than the best one so far.
MAX_ESTIMATED_EPOCHS = 8  # A long run has a tight penalty, which the next trial need not have.
SMALL_JOB_ACCUMULATOR = 2.0  # Most features of a small job are rare, and need large first steps.
# The best of many trials has a validation loss that is too low, by a fraction of about this number
# over the square root of the validation rows. A solver that runs once gets that as a tolerance.
# NDCG differs by as much between equally good rankers, so their trials must gain more than that.
SELECTION_BIAS = 0.3
PROGRESS_TASK = "Choosing settings"


class Candidate(NamedTuple):
    structure: Structure
    hyperparameters: Hyperparameters


def derive_data(
    data: TrainingData, structure: Structure, request: TrainingRequest, n_factors: int | None = None
) -> TrainingData:
    """Apply `structure` to `data`, with the memory that `n_factors` leave to crosses."""
    if n_factors is not None:
        data = replace(data, plan=replace(data.plan, n_factors=n_factors))
    return apply_structure(data, structure, request.spec.time_column, request.settings.max_memory)


def _create_sgd_factory(hyperparameters: Hyperparameters, settings: Settings) -> SgdFactory:
    build_solver = partial(build_first_fit_solver, settings)
    return SgdFactory.from_settings(build_solver, hyperparameters, settings)


def _run_silently(
    data: TrainingData, factory: SolverFactory, max_epochs: int, settings: Settings
) -> Run:
    run = run_solver(data, factory, max_epochs, replace(settings, checkpoint=None), Observer())
    run.is_reported = False
    return run


def run_sgd(
    data: TrainingData,
    hyperparameters: Hyperparameters,
    settings: Settings,
    observer: Observer | None,
) -> Run:
    """Without `observer`, the run is silent and writes no checkpoint."""
    factory = _create_sgd_factory(hyperparameters, settings)
    max_epochs = choose_epoch_limit(settings, has_validation=data.validator is not None)
    if observer is None:
        return _run_silently(data, factory, max_epochs, settings)
    return run_solver(data, factory, max_epochs, settings, observer)


def run_pilot(
    data: TrainingData, structure: Structure, request: TrainingRequest, *, reports_pilot: bool
) -> "Trials":
    """With `reports_pilot`, report a pilot that is too long to repeat, or that callbacks follow."""
    settings = request.settings
    pilot_data = derive_data(data, structure, request)
    hyperparameters = choose_hyperparameters(pilot_data.problem, data.plan.n_factors, settings)
    is_small = is_small_job(pilot_data.problem, hyperparameters.n_factors, settings)
    if is_small:
        accumulator = SMALL_JOB_ACCUMULATOR * (hyperparameters.dispersion or 1)
        hyperparameters = replace(hyperparameters, initial_accumulator=accumulator)
    is_reported = reports_pilot and (request.observer.has_callbacks or not is_small)
    observer = request.observer if is_reported else None
    return Trials(
        data, request, structure, run_sgd(pilot_data, hyperparameters, settings, observer)
    )


class Trials:
    """Starts from the *pilot*, a finished run of the initial candidate."""

    def __init__(
        self, data: TrainingData, request: TrainingRequest, structure: Structure, pilot: Run
    ) -> None:
        """`data` has every optional transform, and no crosses."""
        assert isinstance(pilot.factory, SgdFactory)
        self.data = data
        self.request = request
        self.best = Candidate(structure, pilot.factory.hyperparameters)
        self.best_run = pilot
        self._count = 1
        budget = compute_budget(data.problem, request.settings)
        self.remaining_floats = budget - estimate_run_floats(pilot)

    def estimate_trial_floats(self, candidate: Candidate) -> float:
        problem = self.best_run.problem
        n_added_fields = candidate.structure.n_transforms - self.best.structure.n_transforms
        statistics = problem.statistics
        row_floats = estimate_row_floats(
            statistics.mean_row_length + n_added_fields,
            problem.n_fields + n_added_fields,
            candidate.hyperparameters.n_factors,
        )
        n_epochs = min(len(self.best_run.state.history), MAX_ESTIMATED_EPOCHS)
        return statistics.n_rows * row_floats * n_epochs

    def can_afford(self, candidate: Candidate) -> bool:
        return self.estimate_trial_floats(candidate) <= self.remaining_floats

    def try_candidate(
        self, candidate: Candidate, min_gain: float = MIN_RELATIVE_IMPROVEMENT
    ) -> bool:
        """Return whether `candidate` became the best, by lowering the loss by `min_gain` of it.

        A candidate that exceeds the budget or the memory is not run. Ctrl-C propagates.
        """
        if not self.can_afford(candidate):
            return False
        settings = self.request.settings
        n_factors = candidate.hyperparameters.n_factors
        data = self._derive_data(candidate.structure, n_factors)
        if data.problem.n_fields > MAX_FIELDS or not self._fits_in_memory(data.problem, n_factors):
            return False
        factory = replace(
            _create_sgd_factory(candidate.hyperparameters, settings), remaining_retries=0
        )
        affordable_epochs = math.ceil(
            self.remaining_floats / estimate_epoch_floats(data.problem, n_factors)
        )
        max_epochs = min(choose_epoch_limit(settings, has_validation=True), affordable_epochs)
        run = self._run_trial(data, factory, max_epochs)
        if run is None:
            return False
        self.remaining_floats -= estimate_run_floats(run)
        if data.problem.loss.is_ranking:
            min_gain = max(min_gain, self._estimate_selection_bias())
        return self._keep_if_better(candidate, run, min_gain)

    def try_solver(self, structure: Structure, factory: SolverFactory, max_epochs: int) -> bool:
        """Like `try_candidate`, for another solver and outside the budget. It must come last."""
        run = self._run_trial(self._derive_data(structure, None), factory, max_epochs)
        candidate = self.best._replace(structure=structure)
        tolerance = self._estimate_selection_bias()
        return run is not None and self._keep_if_better(candidate, run, min_gain=-tolerance)

    def _estimate_selection_bias(self) -> float:
        assert self.data.validator is not None
        return SELECTION_BIAS / math.sqrt(len(self.data.validator.examples))

    @contextmanager
    def catch_interrupt(self) -> Iterator[None]:
        """After Ctrl-C, mark the best run so far as interrupted."""
        try:
            yield
        except KeyboardInterrupt:
            self.best_run.state.is_interrupted = True

    def _derive_data(self, structure: Structure, n_factors: int | None) -> TrainingData:
        if structure == self.best.structure:
            return self.best_run.data
        return derive_data(self.data, structure, self.request, n_factors)

    def _run_trial(self, data: TrainingData, factory: SolverFactory, max_epochs: int) -> Run | None:
        """Return None if the trial diverges, or does not fit on the GPU."""
        self.report_progress()
        self._count += 1
        try:
            run = _run_silently(data, factory, max_epochs, self.request.settings)
        except (DivergedError, DeviceMemoryError):
            return None
        if run.state.is_interrupted:
            raise KeyboardInterrupt
        return run

    def _keep_if_better(self, candidate: Candidate, run: Run, min_gain: float) -> bool:
        is_better = run.state.best_loss < self.best_run.state.best_loss * (1 - min_gain)
        if is_better:
            self.best = candidate
            self.best_run = run
        return is_better

    def try_hyperparameters(
        self, hyperparameters: Hyperparameters, min_gain: float = MIN_RELATIVE_IMPROVEMENT
    ) -> bool:
        return self.try_candidate(self.best._replace(hyperparameters=hyperparameters), min_gain)

    def report_progress(self) -> None:
        self.request.observer.on_progress(PROGRESS_TASK, self._count, None)

    def _fits_in_memory(self, problem: Problem, n_factors: int) -> bool:
        best_bytes = _estimate_bytes(self.best_run.problem, self.best.hyperparameters.n_factors)
        limit = best_bytes + MAX_EXTRA_BYTES
        if (max_memory := self.request.settings.max_memory) is not None:
            limit = min(limit, max(max_memory, best_bytes))
        return _estimate_bytes(problem, n_factors) <= limit


def estimate_run_floats(run: Run) -> float:
    return estimate_epoch_floats(run.problem, run.choices["n_factors"]) * len(run.state.history)


def _estimate_bytes(problem: Problem, n_factors: int) -> int:
    table_bytes = problem.n_weights * estimate_feature_bytes(problem.n_fields, n_factors)
    return table_bytes + KEY_BYTES * problem.encoder.n_cross_keys
