"""Give callbacks the epochs of a log of positives. Without callbacks, no epoch is validated."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from fieldwise.training.base.observer import Observer
from fieldwise.training.metrics import Record
from fieldwise.training.positives.inputs.log import Log
from fieldwise.training.positives.penalties import PenaltyScales
from fieldwise.training.positives.problem import LogProblem
from fieldwise.training.positives.solver import SoftmaxSolver
from fieldwise.training.positives.state import RankerState
from fieldwise.training.positives.validation import Validator


@dataclass(eq=False)
class EpochReporter:
    """Runs the epochs of a first fit.

    If `validation` is part of `problem`, the callbacks follow an earlier run on `reported_problem`,
    which lacks those rows, and determine how many epochs the run on `problem` has.
    """

    observer: Observer
    problem: LogProblem
    reported_problem: LogProblem
    validation: Log | None
    _history: list[Record] = field(default_factory=list)
    _start_time: float = field(default_factory=time.perf_counter)

    def run_epochs(self, solver: SoftmaxSolver, scales: PenaltyScales, n_factors: int) -> None:
        """Train `solver`, which `problem` created with `scales` and `n_factors`."""
        if not self.observer.has_callbacks:
            self._bind_arguments(solver)(self.problem.n_epochs)
        elif self.reported_problem is self.problem:
            self._run_with_callbacks(solver)
        else:
            self._run_with_callbacks(self.reported_problem.create_solver(scales, n_factors))
            self._bind_arguments(solver)(len(self._history))

    def _bind_arguments(self, solver: SoftmaxSolver) -> partial[None]:
        on_progress = partial(self.observer.on_progress, "Training", total=1)
        learning_rate = self.problem.learning_rate
        return partial(solver.run_epochs, learning_rate=learning_rate, on_progress=on_progress)

    def _run_with_callbacks(self, solver: SoftmaxSolver) -> None:
        validation = self.validation
        validator = self.reported_problem.create_validator(validation) if validation else None
        start_time = time.perf_counter()

        def report_epoch() -> bool:
            nonlocal start_time
            seconds = time.perf_counter() - start_time
            metrics = validator.compute_metrics(solver.embeddings) if validator else {}
            record = {"epoch": solver.n_completed_epochs, "seconds": seconds, **metrics}
            self._history.append(record)
            self.observer.on_epoch_end(record)
            start_time = time.perf_counter()
            return self.observer.is_stop_requested

        self._bind_arguments(solver)(self.problem.n_epochs, should_stop=report_epoch)

    def summarize_run(self, solver: SoftmaxSolver) -> Record:
        """Return entries of `Model.training`. Without callbacks, one record covers all epochs."""
        n_epochs = solver.n_completed_epochs
        whole_run = {"epoch": n_epochs, "seconds": time.perf_counter() - self._start_time}
        return {"best_epoch": n_epochs, "history": self._history or [whole_run]}


@contextmanager
def report_update(observer: Observer, state: RankerState, log: Log) -> Iterator[None]:
    """Report the block, which learns `log`, as one epoch with the NDCG that `log` had before it."""
    if not observer.has_callbacks:
        yield
        return
    validator = Validator.from_log(state.items, state.item_ids, log, state.popularity)
    metrics = validator.compute_metrics(state.embeddings)
    start_time = time.perf_counter()
    yield
    observer.on_epoch_end({"epoch": 1, "seconds": time.perf_counter() - start_time, **metrics})
