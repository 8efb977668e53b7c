"""Select the run of a first fit: its structure, its solver and its hyperparameters."""

from dataclasses import replace

from fieldwise.training.crosses.named import resolve_named_crosses
from fieldwise.training.crosses.structure import Structure, create_minimal_structure
from fieldwise.training.driver import Run, run_solver
from fieldwise.training.preparation.pipeline import TrainingData
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.subsets import sample_training_rows, split_validation_rows
from fieldwise.training.search.cost import choose_sample_size
from fieldwise.training.search.finishing import finish_run, report_structure
from fieldwise.training.search.strategy import (
    Search,
    can_search,
    has_choices,
    has_enough_validation_rows,
    has_structure_choices,
)
from fieldwise.training.search.trials import Trials, derive_data, run_pilot, run_sgd
from fieldwise.training.sgd.hyperparameters import Hyperparameters, choose_hyperparameters


def select_run(data: TrainingData, request: TrainingRequest) -> Run:
    """`data` has every optional transform."""
    structure = create_initial_structure(data, request)
    select = _select_sgd_run if data.plan.solver == "sgd" else _select_sampler_run
    return select(data, structure, request)


def create_initial_structure(data: TrainingData, request: TrainingRequest) -> Structure:
    problem = data.problem
    crosses = resolve_named_crosses(request.spec.named_crosses, problem.encoder, problem.family)
    return create_minimal_structure(data, crosses)


def search_with_sgd(
    data: TrainingData, structure: Structure, request: TrainingRequest, *, reports_pilot: bool
) -> Trials:
    trials = run_pilot(data, structure, request, reports_pilot=reports_pilot)
    if trials.best_run.state.is_stopped:
        return trials
    with trials.catch_interrupt():
        search = Search(trials)
        search.search_structure()
        search.search_hyperparameters()
        search.try_sampler()
    return trials


def _select_sgd_run(data: TrainingData, structure: Structure, request: TrainingRequest) -> Run:
    settings = request.settings
    if not has_choices(data, request):
        return _run_final_sgd(data, structure, None, request)
    sample_size = choose_sample_size(data.problem, data.plan.n_factors, settings)
    if not can_search(request) or sample_size == data.problem.statistics.n_rows:
        trials = search_with_sgd(data, structure, request, reports_pilot=True)
        return finish_run(trials.best_run, data, trials.best.structure, request)

    sample = sample_training_rows(data, sample_size, settings.seed)
    sample = replace(sample, plan=replace(data.plan, sampler_row_limit=0))  # Only SGD scales up.
    trials = search_with_sgd(sample, structure, request, reports_pilot=False)
    if trials.best_run.state.is_interrupted:
        return trials.best_run
    best = trials.best
    del trials, sample  # The best trial's parameters are as large as the model.
    return _run_final_sgd(data, best.structure, best.hyperparameters, request)


def _run_final_sgd(
    data: TrainingData,
    structure: Structure,
    hyperparameters: Hyperparameters | None,
    request: TrainingRequest,
) -> Run:
    """Without `hyperparameters`, use the defaults."""
    n_factors = hyperparameters.n_factors if hyperparameters else data.plan.n_factors
    final_data = derive_data(data, structure, request, n_factors)
    report_structure(final_data, data, request.observer)
    if hyperparameters is None:
        hyperparameters = choose_hyperparameters(final_data.problem, n_factors, request.settings)
    run = run_sgd(final_data, hyperparameters, request.settings, request.observer)
    return finish_run(run, data, structure, request)


def _select_sampler_run(data: TrainingData, structure: Structure, request: TrainingRequest) -> Run:
    """Search for a structure with SGD, which is faster. If it finds one, SGD competes too."""
    # Imported here, so that an SGD run does not pay for the sampler's modules.
    from fieldwise.training.bayes.factory import SamplerFactory

    settings = request.settings
    factory = SamplerFactory(data.target, settings)
    if search_data := _prepare_search_data(data, structure, request):
        trials = run_pilot(search_data, structure, request, reports_pilot=False)
        sgd_competes = False
        with trials.catch_interrupt():
            search = Search(trials)
            search.search_structure()
            structure = search.get_sampler_structure()
            sgd_competes = settings.solver == "auto" and (
                search.has_changed_structure or bool(structure.crosses)
            )
            if sgd_competes:
                search.search_hyperparameters()
                search.try_sampler()
        if sgd_competes or trials.best_run.state.is_interrupted:
            return finish_run(trials.best_run, search_data, trials.best.structure, request)
        del trials, search, search_data

    final_data = derive_data(data, structure, request)
    report_structure(final_data, data, request.observer)
    run = run_solver(final_data, factory, factory.epoch_limit, settings, request.observer)
    return finish_run(run, data, structure, request)


def _prepare_search_data(
    data: TrainingData, structure: Structure, request: TrainingRequest
) -> TrainingData | None:
    """Return `data` with validation rows, or None if there is nothing to select or to select by."""
    has_named_crosses = bool(structure.crosses) and request.settings.solver == "auto"
    if not (has_structure_choices(data, request) or (has_named_crosses and can_search(request))):
        return None
    if data.validator is None:
        data = split_validation_rows(data, request.settings, request.threads)
    return data if has_enough_validation_rows(data) else None
