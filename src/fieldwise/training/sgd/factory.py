"""Create SGD solvers for the training driver."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from fieldwise.system import resolve_thread_count
from fieldwise.training.base.backend import Backend
from fieldwise.training.base.problem import Problem
from fieldwise.training.metrics import Record
from fieldwise.training.settings import Settings
from fieldwise.training.sgd.cpu_backend import CpuBackend
from fieldwise.training.sgd.finalization import AverageFinalizer
from fieldwise.training.sgd.hyperparameters import Hyperparameters
from fieldwise.training.sgd.optimizer import Optimizer
from fieldwise.training.sgd.schedule import create_schedule
from fieldwise.training.sgd.slate_executor import create_executor
from fieldwise.training.sgd.solver import SgdSolver
from fieldwise.training.sgd.state import SgdState, create_random_state

MAX_RETRIES = 4  # Together they lower the learning rate by a factor of 256.
MAX_EPOCHS_WITH_VALIDATION = 50  # Early stopping normally ends training well before this.
MAX_EPOCHS_WITHOUT_VALIDATION = 5  # Few, because nothing detects overfitting.

# Takes the problem, the hyperparameters and the epoch limit.
SolverBuilder = Callable[[Problem, Hyperparameters, int], SgdSolver]


@dataclass(frozen=True, eq=False)
class SgdFactory:
    """Implements `SolverFactory`."""

    build_solver: SolverBuilder
    hyperparameters: Hyperparameters
    remaining_retries: int

    @classmethod
    def from_settings(
        cls, build_solver: SolverBuilder, hyperparameters: Hyperparameters, settings: Settings
    ) -> Self:
        """A learning rate that the user gave is never lowered."""
        retries = MAX_RETRIES if settings.learning_rate is None else 0
        return cls(build_solver, hyperparameters, retries)

    def create_solver(self, problem: Problem, max_epochs: int) -> SgdSolver:
        return self.build_solver(problem, self.hyperparameters, max_epochs)

    def reduce_learning_rate(self) -> Self | None:
        if not self.remaining_retries:
            return None
        return replace(
            self,
            hyperparameters=self.hyperparameters.reduce_learning_rate(),
            remaining_retries=self.remaining_retries - 1,
        )


def choose_epoch_limit(settings: Settings, has_validation: bool) -> int:
    default = MAX_EPOCHS_WITH_VALIDATION if has_validation else MAX_EPOCHS_WITHOUT_VALIDATION
    return settings.max_epochs or default


def describe_choices(hyperparameters: Hyperparameters) -> Record:
    return {"solver": "sgd", **hyperparameters.to_record()}


def create_backend(state: SgdState, problem: Problem, settings: Settings) -> Backend:
    """Return the backend that `settings` names, or else the CPU's. It takes over `state`."""
    weights = state.get_shared_weights(problem.field_bounds)
    if not settings.backend:
        return CpuBackend(weights, resolve_thread_count(settings.threads))
    backend = settings.backend(weights)
    state.current, state.average, state.linear, _ = backend.weights
    return backend


def build_first_fit_solver(
    settings: Settings, problem: Problem, hyperparameters: Hyperparameters, max_epochs: int
) -> SgdSolver:
    """Build a solver that trains in this process from a random state."""
    schedule = create_schedule(problem, hyperparameters.n_factors)
    state = create_random_state(problem, hyperparameters, schedule, settings.seed)
    backend = create_backend(state, problem, settings)
    optimizer = Optimizer(problem.loss, hyperparameters, state, schedule, backend)
    return SgdSolver(
        optimizer,
        executor=create_executor(optimizer, problem, settings.seed),
        callback=AverageFinalizer(problem, optimizer),
        choices=describe_choices(hyperparameters),
        max_epochs=max_epochs,
    )
