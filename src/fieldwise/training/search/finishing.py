"""Report the run that a search selected, and refit it with the validation rows."""

from dataclasses import replace

from fieldwise.errors import quote_value
from fieldwise.training.base.observer import Observer
from fieldwise.training.crosses.structure import Structure
from fieldwise.training.driver import Run, check_against_constant, refit_run, run_solver
from fieldwise.training.preparation.pipeline import TrainingData
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.subsets import merge_validation_rows
from fieldwise.training.search.cost import is_small_job
from fieldwise.training.search.trials import derive_data, estimate_run_floats
from fieldwise.training.sgd.factory import SgdFactory, choose_epoch_limit

MAX_NAME_LENGTH = 200  # In a message. A cross's name joins those of several columns.
MAX_REFIT_FLOATS = 2e10  # A few seconds. A longer run has enough rows to spare its validation rows.


def report_structure(final_data: TrainingData, data: TrainingData, observer: Observer) -> None:
    """Report how the fields of `final_data` differ from the required fields of `data`."""
    n_required = len(data.problem.encoder.transforms) - data.plan.n_optional_transforms
    initial = [transform.field for transform in data.problem.encoder.transforms[:n_required]]
    final = final_data.problem.encoder.field_names
    for verb, fields, other_fields in ("Added", final, initial), ("Dropped", initial, final):
        if changed := [field for field in fields if field not in other_fields]:
            names = ", ".join(quote_value(field, MAX_NAME_LENGTH) for field in changed)
            observer.on_message(f"{verb} the fields {names}.")


def finish_run(run: Run, data: TrainingData, structure: Structure, request: TrainingRequest) -> Run:
    """`run` was trained on `data` with `structure` applied."""
    if not run.is_reported and not run.state.is_interrupted:
        report = _report_as_one_step if request.observer.last_step else _report_run
        run = report(run, data, request)
    check_against_constant(run)
    has_ended = run.state.is_interrupted or run.state.is_stopped
    if data.is_validation_split and not has_ended and _can_refit(run, request):
        try:
            all_rows = merge_validation_rows(data)
            refit_run(run, derive_data(all_rows, structure, request, run.choices.get("n_factors")))
        except KeyboardInterrupt:
            run.state.is_interrupted = True
    return run


def _is_small_sgd_run(run: Run, request: TrainingRequest) -> bool:
    return isinstance(run.factory, SgdFactory) and is_small_job(
        run.problem, run.factory.hyperparameters.n_factors, request.settings
    )


def _report_as_one_step(run: Run, data: TrainingData, request: TrainingRequest) -> Run:
    """Callbacks that followed the pilot would take the first epochs of `run` for a regression."""
    observer = request.observer
    run = _report_run(run, data, replace(request, observer=observer.without_callbacks))
    if not run.state.is_interrupted:
        observer.on_run_selected(run.state.history[run.state.best_epoch - 1])
        run.state.is_stopped = observer.is_stop_requested
    return run


def _report_run(run: Run, data: TrainingData, request: TrainingRequest) -> Run:
    """Replay a silent trial's epochs. A short one is repeated instead, to write checkpoints."""
    observer = request.observer
    report_structure(run.data, data, observer)
    if _is_small_sgd_run(run, request):
        max_epochs = choose_epoch_limit(request.settings, has_validation=True)
        return run_solver(run.data, run.factory, max_epochs, request.settings, observer)
    observer.on_settings_chosen(run.choices)
    for record in run.state.history:
        observer.on_epoch_end(record)
        if observer.is_stop_requested:
            return _truncate_run(run, record["epoch"], request)
    return run


def _truncate_run(run: Run, n_epochs: int, request: TrainingRequest) -> Run:
    """Return what `run` was after `n_epochs`. If its best epoch was a later one, repeat those."""
    if run.state.best_epoch > n_epochs:
        settings = replace(request.settings, checkpoint=None)
        run = run_solver(run.data, run.factory, n_epochs, settings, Observer())
    del run.state.history[n_epochs:]
    run.state.is_stopped = True
    return run


def _can_refit(run: Run, request: TrainingRequest) -> bool:
    settings = request.settings
    if not isinstance(run.factory, SgdFactory):
        # The split may hold the latest rows, or all rows of the values that identify a group.
        return run.data.plan.solver == "bayes" or run.problem.loss.is_ranking
    is_cheap = (
        settings.effort >= 1 and estimate_run_floats(run) <= MAX_REFIT_FLOATS * settings.effort
    )
    return is_cheap or _is_small_sgd_run(run, request)
