"""Prepare training data on a group of workers, and call the training driver with them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from numbers import Integral

from fieldwise.data.base.batch import Source
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.spec import DataSpec
from fieldwise.defaults import is_given
from fieldwise.distributed.coordinator import Coordinator
from fieldwise.distributed.loading import WorkerLoader, replace_training_rows
from fieldwise.distributed.worker import WorkerGroup
from fieldwise.errors import FieldwiseError
from fieldwise.model.model import Model
from fieldwise.training.base.checkpoint import compute_checksum
from fieldwise.training.crosses.building import build_cross_encoding
from fieldwise.training.crosses.counting import (
    count_cross_in_shards,
)
from fieldwise.training.crosses.folds import choose_folds
from fieldwise.training.crosses.structure import Structure, select_transforms
from fieldwise.training.driver import build_model, train_model
from fieldwise.training.preparation.loading import load_training_data
from fieldwise.training.preparation.pipeline import (
    TrainingData,
)
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.subsets import sample_training_rows
from fieldwise.training.preparation.unseen_values import detect_data_churn
from fieldwise.training.preparation.vocabulary_update import check_training_state
from fieldwise.training.saved_metrics import record_validation_metrics
from fieldwise.training.search.cost import choose_sample_size
from fieldwise.training.search.finishing import report_structure
from fieldwise.training.search.selection import create_initial_structure, search_with_sgd
from fieldwise.training.search.strategy import (
    can_change_structure,
    can_search,
    has_enough_validation_rows,
)
from fieldwise.training.search.trials import Candidate
from fieldwise.training.settings import Settings
from fieldwise.training.sgd.factory import SgdFactory, choose_epoch_limit
from fieldwise.training.sgd.hyperparameters import choose_hyperparameters
from fieldwise.training.update import UpdateRunner, update_from_shards

MAX_WORKERS = 1024  # The number of messages in a round is quadratic in it.
# The sample that the coordinator searches on. Its encoded rows take about 128 MB.
MAX_SEARCH_ROWS = 2_000_000
MAX_SEARCH_ENTRIES = 32_000_000
CHURN_SAMPLE_ROWS = 300_000  # Has the values that make up most rows, and is quick to transfer.


def check_distributable(
    n_workers: int, spec: DataSpec, settings: Settings, has_validation_data: bool
) -> None:
    """Refuse, before any data is read, a job that workers cannot run."""
    if not isinstance(n_workers, Integral) or not 1 <= n_workers <= MAX_WORKERS:
        raise FieldwiseError(
            f"`workers` is {n_workers!r}. Give a whole number from 1 to {MAX_WORKERS}."
        )
    if spec.item_columns:
        raise FieldwiseError("A log of positives is trained on one machine. Use fieldwise.fit.")
    if spec.group is not None:
        raise FieldwiseError("Slates are trained on one machine. Leave out `workers` or `group`.")
    if settings.solver == "bayes":
        raise FieldwiseError(
            "The sampler runs on one machine. Use `solver='sgd'`, or no `workers`."
        )
    if settings.backend is not None:
        raise FieldwiseError("Workers train on CPUs. Leave out `device` or `workers`.")
    if spec.time_column and not has_validation_data and settings.validation_fraction:
        raise FieldwiseError(
            "Workers cannot split off the latest rows by `time_column`. Give them with `valid`."
        )


def check_distributable_update(
    model: Model, n_workers: int, spec: DataSpec, settings: Settings, has_validation_data: bool
) -> None:
    """Like `check_distributable`, with the options that the update takes from `model`."""
    check_training_state(model)
    if model.target.item_columns or model.target.group is not None or "sampling" in model.training:
        raise FieldwiseError(
            "A model of slates or of a log of positives is updated on one machine. Omit `workers`."
        )
    spec = replace(spec, time_column=spec.time_column or model.training.get("time_column"))
    if not is_given(settings.validation_fraction):
        settings = replace(settings, validation_fraction=0)
    check_distributable(n_workers, spec, settings, has_validation_data)


def update_on_workers(
    model: Model, request: TrainingRequest, shards: Sequence[Source], workers: WorkerGroup
) -> Model:
    """Like `train_on_workers`, but continue from `model`."""
    loader = WorkerLoader(workers)
    coordinator = Coordinator(workers, len(shards), request.observer)
    runner = UpdateRunner(loader, loader, coordinator.build_update_solver)
    return update_from_shards(model, request, shards, runner)


def train_on_workers(
    request: TrainingRequest, shards: Sequence[Source], workers: WorkerGroup
) -> Model:
    """Start a worker for each of the `shards` of `request.source`."""
    settings = replace(request.settings, solver="sgd")
    request = replace(request, settings=settings)
    loader = WorkerLoader(workers)
    data = load_training_data(request, shards, loader, with_optional=can_change_structure(request))
    churn = detect_data_churn(
        gather_sample(data, workers, CHURN_SAMPLE_ROWS, settings.seed), request
    )
    data = replace(data, churn=churn)

    structure = create_initial_structure(data, request)
    hyperparameters = None
    if can_search(request) and has_enough_validation_rows(data):
        structure, hyperparameters = _search_on_sample(data, structure, request, workers)
        data = replace(data, plan=replace(data.plan, n_factors=hyperparameters.n_factors))
    final_data = _apply_structure(data, structure, request, workers)
    report_structure(final_data, data, request.observer)
    data = final_data

    coordinator = Coordinator(workers, len(shards), request.observer)
    build_solver = partial(coordinator.build_first_fit_solver, settings.seed)
    if hyperparameters is None:
        hyperparameters = choose_hyperparameters(data.problem, data.plan.n_factors, settings)
    factory = SgdFactory.from_settings(build_solver, hyperparameters, settings)
    # No refit: that is for jobs too small to need workers.
    max_epochs = choose_epoch_limit(settings, has_validation=data.validator is not None)
    model = train_model(data, factory, max_epochs, settings, request.observer)
    return record_validation_metrics(model, request)


def _search_on_sample(
    data: TrainingData, structure: Structure, request: TrainingRequest, workers: WorkerGroup
) -> Candidate:
    """Run a local search. After Ctrl-C, raise `Interrupted` with the model of its best trial."""
    settings = request.settings
    sample_size = min(
        choose_sample_size(data.problem, data.plan.n_factors, settings),
        MAX_SEARCH_ROWS,
        int(MAX_SEARCH_ENTRIES / max(data.problem.statistics.mean_row_length, 1)),
    )
    sample = gather_sample(data, workers, sample_size, settings.seed)
    trials = search_with_sgd(sample, structure, request, reports_pilot=False)
    if trials.best_run.state.is_interrupted:
        build_model(trials.best_run, settings)
    return trials.best


def gather_sample(data: TrainingData, workers: WorkerGroup, size: int, seed: int) -> TrainingData:
    """Return the coordinator's `data` with about `size` random training rows of the workers."""
    fraction = size / data.problem.statistics.n_rows
    shard_windows = workers.map_shards(partial(_sample_shard, fraction, seed))
    return replace_training_rows(data, chain.from_iterable(shard_windows))


def _apply_structure(
    data: TrainingData, structure: Structure, request: TrainingRequest, workers: WorkerGroup
) -> TrainingData:
    """The distributed counterpart of `apply_structure`."""
    loader = WorkerLoader(workers)
    if len(structure.transform_indices) < len(data.problem.encoder.transforms):
        select = partial(select_transforms, structure.transform_indices)
        data = loader.convert_shards(data, select)
    if not structure.crosses:
        return data
    folds = choose_folds(data, request.spec.time_column)
    count_cross = partial(count_cross_in_shards, partial(loader.map_problems, data), folds)
    encoding = build_cross_encoding(
        data, structure.renumber_crosses(), folds, request.settings.max_memory, count_cross
    )
    return loader.convert_shards(data, encoding.apply)


def _sample_shard(fraction: float, seed: int, shard: TrainingData) -> list[Examples]:
    # With one seed for all shards, interleaved shards would select runs of adjacent rows.
    shard_seed = seed + compute_checksum([shard.problem.feature_counts])
    size = math.ceil(fraction * len(shard.problem.examples))
    return list(sample_training_rows(shard, size, shard_seed).problem.examples.iter_windows())
