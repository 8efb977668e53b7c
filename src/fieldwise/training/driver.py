"""The training driver: from encoded data to a `Model`.

Every entry point calls `run_solver` and then `build_model`. What differs is in their arguments.
Only a log of positives, which has no labeled rows, takes another path: `training.positives`.
"""

import warnings
from dataclasses import dataclass
from functools import partial

from fieldwise.arrays import Float64Array
from fieldwise.data.encoding.rows import Examples
from fieldwise.errors import DivergedError, FieldwiseWarning
from fieldwise.model.explanation.mean_row import record_feature_means
from fieldwise.model.model import Model
from fieldwise.model.parameters import Parameters
from fieldwise.training.base.checkpoint import Checkpoint
from fieldwise.training.base.constant_check import MIN_HELD_OUT_ROWS, Fallback, choose_fallback
from fieldwise.training.base.loop import TrainingState, run_epochs
from fieldwise.training.base.observer import Observer
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.solver import ResumableSolver, SelfValidatingSolver, SolverFactory
from fieldwise.training.base.unseen import Extrapolator
from fieldwise.training.metrics import Record, select_epoch_metrics
from fieldwise.training.preparation.pipeline import TrainingData
from fieldwise.training.settings import Settings


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped training. `model` has the best parameters so far."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model


@dataclass(eq=False)
class Run:
    """The outcome of training. It holds no solver, so that the solver's tables are freed."""

    data: TrainingData
    problem: Problem  # That of the best parameters. After a refit, it has the validation rows too.
    factory: SolverFactory
    state: TrainingState
    choices: Record
    summary: Record
    refit_epochs: int
    # Without validation rows: the solver's estimate of held-out scores, if it has one.
    held_out_scores: tuple[Examples, Float64Array] | None = None
    is_reported: bool = True  # The user's observer received its epochs.
    fallback: Fallback | None = None

    def restore_validated_parameters(self) -> Parameters:
        """Return the best parameters, as validation rows are scored. Call it before a refit."""
        assert self.state.best is not None
        parameters = self.state.best.restore_parameters()
        if extrapolator := self.data.epoch_extrapolator:
            extrapolator.extrapolate_parameters(parameters)
        return parameters


def train_model(
    data: TrainingData,
    factory: SolverFactory,
    max_epochs: int,
    settings: Settings,
    observer: Observer,
) -> Model:
    """Run a solver once. After Ctrl-C, raise `Interrupted`."""
    run = run_solver(data, factory, max_epochs, settings, observer)
    check_against_constant(run)
    return build_model(run, settings)


def run_solver(
    data: TrainingData,
    factory: SolverFactory,
    max_epochs: int,
    settings: Settings,
    observer: Observer,
) -> Run:
    """Train, and retry after divergence for as long as `factory` can lower its learning rate."""
    while True:
        try:
            return _run_solver_once(data, factory, max_epochs, settings, observer)
        except DivergedError:
            if (retry_factory := factory.reduce_learning_rate()) is None:
                raise
            factory = retry_factory


def _run_solver_once(
    data: TrainingData,
    factory: SolverFactory,
    max_epochs: int,
    settings: Settings,
    observer: Observer,
) -> Run:
    solver = factory.create_solver(data.problem, max_epochs)
    observer.on_settings_chosen(solver.choices)
    train = partial(
        run_epochs,
        solver,
        data.validator,
        settings.patience,
        observer,
        extrapolator=data.epoch_extrapolator,
    )
    if settings.checkpoint and isinstance(solver, ResumableSolver):
        options = settings.describe_training(), data.target, data.problem.encoder.transforms
        checkpoint = Checkpoint(
            settings.checkpoint, settings.checkpoint_seconds, solver, data.validator, options
        )
        state = checkpoint.restore(observer)
        train(state, on_safe_point=partial(checkpoint.save_if_due, state))
    else:
        state = train()
    refit_epochs = state.best_epoch if solver.stops_early else max_epochs
    summary = solver.summarize_run()
    run = Run(data, data.problem, factory, state, solver.choices, summary, refit_epochs)
    if data.validator is None and state.history and isinstance(solver, SelfValidatingSolver):
        run.held_out_scores = solver.get_held_out_scores()
    return run


def check_against_constant(run: Run) -> None:
    """Set `run.fallback` if the best epoch loses to a constant. Call it before a refit.

    An update is exempt: a few new rows are no reason to discard what the model has learned. So is
    a ranker, as shrinking its scores would not change their order.
    """
    state = run.state
    validator = run.data.validator
    is_exempt = run.data.is_update or run.problem.loss.is_ranking
    if state.best is None or state.is_interrupted or is_exempt:
        return
    choose = partial(
        choose_fallback,
        run.data.target,
        run.problem.initial_score,
        state.history[state.best_epoch - 1],
    )
    if validator is not None and len(validator.examples) >= MIN_HELD_OUT_ROWS:
        restore = run.restore_validated_parameters
        run.fallback = choose(
            validator.examples.iter_windows,
            lambda: [scores for _, scores in validator.iter_scored_windows(restore())],
        )
    elif run.held_out_scores and len(run.held_out_scores[0]) >= MIN_HELD_OUT_ROWS:
        examples, scores = run.held_out_scores
        run.fallback = choose(lambda: [examples], lambda: [scores])


def refit_run(run: Run, all_rows: TrainingData) -> None:
    """Replace the best parameters of `run` with those of a run on `all_rows`, without validation.

    If that run diverges or is interrupted, the validated parameters remain.
    """
    run.summary["refitted"] = False
    solver = run.factory.create_solver(all_rows.problem, run.refit_epochs)
    try:
        state = run_epochs(solver, validator=None, patience=None, observer=Observer())
    except DivergedError:
        return
    run.state.is_interrupted = state.is_interrupted
    if not state.is_interrupted:
        run.summary["refitted"] = True
        run.state.best = state.best
        run.state.best_epoch = run.refit_epochs
        run.problem = all_rows.problem


def _get_saved_metrics(run: Run) -> Record:
    if run.fallback is not None:
        return run.fallback.metrics
    best_epoch = run.state.best_epoch
    return select_epoch_metrics(run.state.history[best_epoch - 1]) if best_epoch else {}


def build_model(run: Run, settings: Settings) -> Model:
    """Return the model of the best epoch, or raise `Interrupted` with it."""
    data = run.data
    state = run.state
    if state.best is None:
        raise KeyboardInterrupt
    parameters = state.best.restore_parameters()
    if not parameters.is_finite():
        raise DivergedError("Training diverged. Check for extreme labels or sample weights.")
    problem = run.problem
    training = {
        **run.summary,
        "n_factors": parameters.n_factors,
        "min_count": data.plan.min_count,
        **data.plan.recorded_options,
        "negative_rate": float(settings.negative_rate),
        "seed": settings.seed,
        "max_memory": settings.max_memory,
        "rows": data.n_previous_rows + data.problem.statistics.n_rows,
        "validation_rows": len(data.validator.examples) if data.validator else 0,
        "best_epoch": state.best_epoch,
        "history": state.history,
        "metrics": _get_saved_metrics(run),
        "copies": data.n_copies,
    }
    resumable_state = {"counts": problem.feature_counts, **state.best.resumable_state}
    if not data.is_update:
        extrapolator = Extrapolator(problem, data.churn)
        extrapolator.extrapolate_parameters(parameters)
        resumable_state = extrapolator.extrapolate_state(resumable_state)
        training |= extrapolator.summarize_churn()
    if run.fallback is not None:
        run.fallback.shrink_parameters(parameters)
        training["shrinkage"] = run.fallback.scale
        warnings.warn(run.fallback.reason, FieldwiseWarning, stacklevel=2)
    new_fraction = 1 - data.n_previous_rows / training["rows"]
    encoder = record_feature_means(problem.encoder, problem.statistics.sample, new_fraction)
    model = Model(encoder, parameters, data.target, problem.family.name, training, resumable_state)
    if state.is_interrupted:
        raise Interrupted(model)
    return model
