"""The first fit on a log of positives: encode it, select the penalties, and train on all rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from fieldwise.errors import quote_value
from fieldwise.model.model import Model
from fieldwise.training.base.solver import ProgressCallback
from fieldwise.training.driver import Interrupted
from fieldwise.training.metrics import Record
from fieldwise.training.positives.inputs.columns import open_items
from fieldwise.training.positives.inputs.loading import (
    encode_items,
    encode_validation_log,
    load_first_log,
)
from fieldwise.training.positives.inputs.log import FIELD_NAMES, Log
from fieldwise.training.positives.options import check_options
from fieldwise.training.positives.penalties import PenaltyScales
from fieldwise.training.positives.problem import LogProblem
from fieldwise.training.positives.reporting import EpochReporter
from fieldwise.training.positives.search import PenaltySearch
from fieldwise.training.positives.solver import estimate_epoch_scores
from fieldwise.training.preparation.request import TrainingRequest

MIN_TRIAL_EPOCHS = 18  # Trials run half the epochs, but with fewer they favor too weak a penalty.
MAX_TRIAL_FACTORS = 64  # More factors take longer, and prefer the same penalty.
MAX_SEARCH_SCORES = 3e7  # In an epoch. A larger log is searched on a part of its rows,
MIN_SEARCH_FRACTION = 0.2  # but on no smaller a part than this.
MIN_VALIDATION_ROWS = 500  # On fewer, the default penalties are better than a noisy choice.
MAX_DRIFT_VALIDATION_ROWS = 8192  # Later rows of a drifting log would be mostly of unknown items.


def _split_for_search(
    problem: LogProblem, validation: Log | None, *, by_time: bool
) -> tuple[LogProblem, Log]:
    """Return the training rows and the validation rows of the trials."""
    log, settings = problem.log, problem.settings
    rng = np.random.default_rng(settings.seed)
    fraction = max(MAX_SEARCH_SCORES / estimate_epoch_scores(problem.periods), MIN_SEARCH_FRACTION)
    has_drift = len(problem.periods) > 1
    if has_drift:
        log = log.take(slice(max(int((1 - fraction) * len(log)), 0), None))
    elif fraction < 1:
        n_ids = len(problem.counts[problem.context_range])
        is_selected = rng.random(n_ids) < fraction
        is_selected[log.positive_context_ids[0]] = True  # The part is never empty.
        log = log.take(is_selected[log.positive_context_ids])
        validation = validation and validation.take(is_selected[validation.positive_context_ids])
    if validation is None:
        n_rows = int(settings.validation_fraction * len(log))
        if has_drift:
            n_rows = min(n_rows, MAX_DRIFT_VALIDATION_ROWS)
        is_validation = np.arange(len(log)) >= len(log) - n_rows
        if not has_drift and not by_time:
            rng.shuffle(is_validation)
        log, validation = log.take(~is_validation), log.take(is_validation)
    return replace(problem, log=log), validation


def _search_penalties(
    problem: LogProblem, validation: Log | None, n_factors: int, request: TrainingRequest
) -> tuple[PenaltyScales, Record]:
    """Return the penalties, and the entries of `Model.training` that describe the search."""
    settings = problem.settings
    if settings.l2 is not None:
        return PenaltyScales().scale_to(settings.l2), {}
    by_time = request.spec.time_column is not None
    trial_problem, trial_validation = _split_for_search(problem, validation, by_time=by_time)
    if len(trial_validation) < MIN_VALIDATION_ROWS:
        return PenaltyScales(), {}
    validator = trial_problem.create_validator(trial_validation)
    n_epochs = min(trial_problem.n_epochs, max(trial_problem.n_epochs // 2, MIN_TRIAL_EPOCHS))

    def run_trial(scales: PenaltyScales, on_progress: ProgressCallback) -> Record:
        solver = trial_problem.create_solver(scales, min(n_factors, MAX_TRIAL_FACTORS))
        solver.run_epochs(n_epochs, problem.learning_rate, on_progress)
        return validator.compute_metrics(solver.embeddings)

    search = PenaltySearch(run_trial, len(trial_validation), request.threads, request.observer)
    scales = search.select_scales(
        has_side_columns=len(problem.encoder.transforms) > len(FIELD_NAMES)
    )
    return scales, {
        "validation_rows": len(trial_validation),
        "refitted": validation is None,
        "trials": len(search.history),
        "metrics": search.best_metrics,
    }


def _create_reporter(
    problem: LogProblem, validation: Log | None, request: TrainingRequest
) -> EpochReporter:
    """Without `validation`, callbacks get the metrics of a run on the rows of the trials."""
    if validation is None and request.observer.has_callbacks:
        by_time = request.spec.time_column is not None
        trial_problem, trial_validation = _split_for_search(problem, None, by_time=by_time)
        if len(trial_validation):
            return EpochReporter(request.observer, problem, trial_problem, trial_validation)
    return EpochReporter(request.observer, problem, problem, validation)


def _describe_columns(problem: LogProblem, time_column: str | None) -> str:
    order = "are in time order" if problem.is_ordered else "have no known time order"
    if time_column:
        order = f"are ordered by {quote_value(time_column)}"
    return f"The context's id is {quote_value(problem.target.context_id)}, and the rows {order}."


def fit_positives(request: TrainingRequest, items: Any = None) -> Model:
    """`items` is a catalogue with the items' current columns. After Ctrl-C, raise `Interrupted`."""
    settings, observer = request.settings, request.observer
    check_options(request.spec, settings)
    catalogue = open_items(items)
    loaded = load_first_log(request, catalogue)
    encoder, target, n_factors = loaded.encoder, loaded.target, loaded.n_factors
    problem = LogProblem(encoder, target, loaded.log, loaded.is_ordered, settings)
    validation = encode_validation_log(request, encoder, target, catalogue)
    current_items = None if catalogue is None else encode_items(encoder, catalogue)
    choices = {"solver": "softmax", "n_factors": n_factors, "learning_rate": problem.learning_rate}
    observer.on_message(_describe_columns(problem, loaded.time_column))
    observer.on_settings_chosen(choices)

    is_interrupted = False
    with threadpool_limits(1, "blas"):
        scales, search_record = _search_penalties(problem, validation, n_factors, request)
        training: Record = {
            **choices,
            **scales._asdict(),
            "mean_weight": loaded.mean_weight,
            "row_weight": problem.row_weight,
            "min_count": loaded.min_count,
            "is_min_count_fixed": True,
            "effort": float(settings.effort),
            "time_column": loaded.time_column,
            "seed": settings.seed,
            "max_memory": settings.max_memory,
            "rows": len(problem.log),
            "validation_rows": 0,
            "metrics": {},
            **search_record,
        }
        reporter = _create_reporter(problem, validation, request)
        solver = problem.create_solver(scales, n_factors)
        try:
            reporter.run_epochs(solver, scales, n_factors)
        except KeyboardInterrupt:
            is_interrupted = True
            training["metrics"] = {}
        training |= reporter.summarize_run(solver)
        if validation is not None and not is_interrupted:
            metrics = problem.create_validator(validation).compute_metrics(solver.embeddings)
            training |= {"validation_rows": len(validation), "metrics": metrics}

    state = problem.create_state(solver.embeddings)
    if current_items is not None:
        state = state.replace_items(current_items)
    problem.prepare_cold_start(state)
    model = state.build_model(training)
    if is_interrupted:
        raise Interrupted(model)
    return model
