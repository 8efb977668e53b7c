"""The epoch loop of every solver: train, validate, keep the best parameters, stop early."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

from fieldwise.errors import DivergedError
from fieldwise.training.base.observer import Observer
from fieldwise.training.base.snapshot import Snapshot
from fieldwise.training.base.solver import Solver
from fieldwise.training.base.unseen import Extrapolator
from fieldwise.training.base.validator import Validator
from fieldwise.training.metrics import Record

MIN_RELATIVE_IMPROVEMENT = 2e-4  # A smaller fall in validation loss is not worth another epoch.
LARGE_VALIDATION_ROWS = 50_000  # From this many, one epoch without improvement is not noise.
# With that many, an epoch is the last if it gains less than this fraction of the previous gain,
MAX_FINAL_GAIN_RATIO = 0.25
MAX_FINAL_GAIN = 5e-3  # and less than this fraction of the loss.
RANKING_PATIENCE = 4  # NDCG is a step function of the scores, and fluctuates while they improve.


@dataclass(eq=False)
class TrainingState:
    """The progress of one training run."""

    history: list[Record] = field(default_factory=list)
    best: Snapshot | None = None
    best_epoch: int = 0
    best_loss: float = math.inf  # For a ranker, 1 - NDCG.
    stale_epochs: int = 0  # Consecutive epochs without an improvement.
    is_interrupted: bool = False
    is_stopped: bool = False  # By a callback. Neither a search nor a refit may follow.

    def is_improvement(self, loss: float) -> bool:
        return loss < self.best_loss * (1 - MIN_RELATIVE_IMPROVEMENT)


def run_epochs(
    solver: Solver,
    validator: Validator | None,
    patience: int | None,
    observer: Observer,
    state: TrainingState | None = None,
    on_safe_point: Callable[[], None] = lambda: None,
    extrapolator: Extrapolator | None = None,
) -> TrainingState:
    """Train until `patience` epochs bring no improvement, `solver.max_epochs`, or Ctrl-C.

    `observer` may request an earlier stop. `state` is that of a run to resume. `on_safe_point` may
    write a checkpoint. `extrapolator` completes the parameters of each epoch while they are
    validated.
    """
    state = state or TrainingState()
    if patience is None and validator is not None and validator.target.loss.is_ranking:
        patience = RANKING_PATIENCE
    is_precise = (
        patience is None
        and validator is not None
        and (len(validator.examples) >= LARGE_VALIDATION_ROWS)
    )
    patience = patience or (1 if is_precise else 2)
    try:
        while len(state.history) < solver.max_epochs and not state.is_stopped:
            has_converged = is_precise and _is_at_minimum(state, validator)
            if solver.stops_early and (state.stale_epochs >= patience or has_converged):
                break
            _run_epoch(solver, validator, observer, state, on_safe_point, extrapolator)
    except KeyboardInterrupt:
        state.is_interrupted = True
        if state.best is None:
            parameters = solver.get_parameters()
            if parameters and parameters.is_finite():
                state.best = Snapshot(parameters, solver.get_resumable_state())
    return state


def _is_at_minimum(state: TrainingState, validator: Validator | None) -> bool:
    """Whether the gains fall so quickly that the next epoch would only overfit."""
    if validator is None or len(state.history) < 3:
        return False
    metric = validator.target.loss.primary_metric
    first, second, last = (record[metric] for record in state.history[-3:])
    return bool(second - last < min(MAX_FINAL_GAIN_RATIO * (first - second), MAX_FINAL_GAIN * last))


def _run_epoch(
    solver: Solver,
    validator: Validator | None,
    observer: Observer,
    state: TrainingState,
    on_safe_point: Callable[[], None],
    extrapolator: Extrapolator | None,
) -> None:
    epoch = len(state.history) + 1
    task = f"Epoch {epoch}"
    start = time.perf_counter()
    solver.run_epoch(lambda fraction: observer.on_progress(task, fraction, 1), on_safe_point)
    seconds = time.perf_counter() - start

    parameters = solver.get_parameters()
    assert parameters is not None
    if validator:
        with extrapolator.extrapolate_temporarily(parameters) if extrapolator else nullcontext():
            metrics = validator.compute_metrics(parameters)
        metric = metrics[validator.target.loss.primary_metric]
        if metric is None:
            raise DivergedError("The validation loss is not finite. Lower the learning rate.")
        loss = 1 - metric if validator.target.loss.is_ranking else metric
        state.stale_epochs = 0 if state.is_improvement(loss) else state.stale_epochs + 1
    else:
        metrics = solver.estimate_metrics()
        loss = math.inf
    # The NDCG of a few groups often ties while the model still improves.
    is_ranking_tie = validator and validator.target.loss.is_ranking and loss == state.best_loss
    if validator is None or loss < state.best_loss or is_ranking_tie:
        state.best = Snapshot(parameters, solver.get_resumable_state())
        state.best_epoch = epoch
        state.best_loss = loss
    state.history.append({"epoch": epoch, "seconds": seconds, **metrics})
    observer.on_epoch_end(state.history[-1])
    state.is_stopped = observer.is_stop_requested
    on_safe_point()
