"""What the training driver requires of a solver."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from fieldwise.arrays import Float64Array, Tensors
from fieldwise.data.encoding.rows import Examples
from fieldwise.model.parameters import Parameters
from fieldwise.training.base.problem import Problem
from fieldwise.training.metrics import Record

ProgressCallback = Callable[[float], None]  # Takes the completed fraction of the epoch.


class Solver(Protocol):
    choices: Record  # Its settings, which are reported before the first epoch.
    max_epochs: int
    stops_early: bool

    def run_epoch(self, on_progress: ProgressCallback, on_safe_point: Callable[[], None]) -> None:
        """Train for the rest of the current epoch.

        Call `on_progress` several times a second, and `on_safe_point` wherever inside the epoch a
        checkpoint may be written.
        """

    def get_parameters(self) -> Parameters | None:
        """Return the parameters to predict with, if any. The next epoch may overwrite them."""

    def get_resumable_state(self) -> Tensors:
        """Return a copy of what an update needs in addition to those parameters."""

    def estimate_metrics(self) -> Record:
        """Return the metrics that the solver can estimate without validation rows."""

    def summarize_run(self) -> Record:
        """Return the entries of `Model.training` that come from the solver."""


@runtime_checkable
class ResumableSolver(Solver, Protocol):
    """A solver that supports checkpoints."""

    def compute_fingerprint(self, validation_checksums: list[int]) -> list[Any]:
        """Return JSON values that are equal only for runs that compute the same weights."""

    def export_state(self) -> AbstractContextManager[Tensors]:
        """Expose the complete state, without copying it, for the duration of the context."""

    def import_state(self, tensors: Tensors) -> None:
        """Copy in the result of `export_state`."""


@runtime_checkable
class SelfValidatingSolver(Protocol):
    """A solver that estimates each training row's score as if it had not learned from the row."""

    def get_held_out_scores(self) -> tuple[Examples, Float64Array]:
        """Return the training examples, and those raw scores after the last epoch."""


class SolverFactory(Protocol):
    """Creates solvers with fixed hyperparameters."""

    def create_solver(self, problem: Problem, max_epochs: int) -> Solver: ...

    def reduce_learning_rate(self) -> "SolverFactory | None":
        """Return the factory to retry with after divergence, or None if there is no retry."""
