"""Continue training a model on new rows, which may have new values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fieldwise.data.base.batch import Source
from fieldwise.data.base.derived_sources import MappedSource
from fieldwise.data.caching.source import open_cached_source, release_on_error
from fieldwise.data.readers.files import expose_outer_keys, open_source, skip_empty_files
from fieldwise.data.spec import DataSpec
from fieldwise.model.model import Model
from fieldwise.training.base.observer import Observer
from fieldwise.training.crosses.encoded_shards import EncodedShards, LocalShard
from fieldwise.training.crosses.updating import (
    check_requested_crosses,
    compute_reserved_bytes,
    update_crosses,
)
from fieldwise.training.driver import Interrupted, train_model
from fieldwise.training.positives.options import check_no_catalogue
from fieldwise.training.positives.sampling import record_sampling, repeat_sampling
from fieldwise.training.positives.update import update_positives
from fieldwise.training.preparation.copies.sources import list_identifying_columns
from fieldwise.training.preparation.loading import Loader, LocalLoader, load_without_copies
from fieldwise.training.preparation.pending_counts import PendingCounts
from fieldwise.training.preparation.pipeline import TrainingData
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.row_keys import RowSample
from fieldwise.training.preparation.update_options import check_update_options, inherit_options
from fieldwise.training.preparation.vocabulary_update import (
    check_training_state,
    create_update_profile,
    update_vocabulary,
)
from fieldwise.training.preparation.weights import Weighting, choose_weighting
from fieldwise.training.saved_metrics import record_validation_metrics
from fieldwise.training.settings import Settings
from fieldwise.training.sgd.factory import SgdFactory
from fieldwise.training.sgd.hyperparameters import choose_hyperparameters
from fieldwise.training.sgd.solver import SgdSolver
from fieldwise.training.sgd.warm_start import WarmStart, build_update_solver


class UpdateRunner(NamedTuple):
    """The steps of an update that depend on where its rows are. The defaults are local."""

    loader: Loader = LocalLoader()
    encoded_shards: EncodedShards = LocalShard()
    build_solver: Callable[..., SgdSolver] = build_update_solver


class _UpdateLoader:
    """Encodes the new rows, and keeps the other results of its last pass over them."""

    warm_start: WarmStart
    pending: PendingCounts

    def __init__(self, model: Model, loader: Loader) -> None:
        self._model = model
        self._loader = loader

    def load_rows(
        self, request: TrainingRequest, shards: Sequence[Source], logit_shift: float
    ) -> tuple[TrainingData, RowSample]:
        model = self._model
        profile = create_update_profile(model, request)
        weighting = Weighting()
        if profile.target.weight:
            columns = list_identifying_columns(model.encoder.base)
            map_shards = partial(self._loader.map_shards, shards=shards)
            weighting = choose_weighting(
                profile.target, columns, request, map_shards, model.training
            )
        if weighting.normalizer:
            shards = [MappedSource(shard, weighting.normalizer) for shard in shards]
        aligned_source = MappedSource(request.source, model.encoder.align_columns)
        self._loader.add_shards(profile, replace(request, source=aligned_source), shards)
        profile.finish(request.source.name)
        reserved_bytes = compute_reserved_bytes(model, request.settings.max_memory)
        profiled, self.warm_start, self.pending = update_vocabulary(
            model, request, profile, reserved_bytes
        )
        return self._loader.encode_shards(
            request, shards, weighting.record_weighting(profiled, logit_shift)
        )


def update(
    model: Model,
    data: Any,
    spec: DataSpec | None = None,
    settings: Settings | None = None,
    valid: Any = None,
    observer: Observer | None = None,
    *,
    items: Any = None,
) -> Model:
    """Return a new model that is also trained on `data`. It keeps its fields and bins.

    For a model of positives, `items` may be the current catalogue.
    """
    check_training_state(model)
    request = TrainingRequest.open(open_update_source(model, data), spec, settings, valid, observer)
    with release_on_error(request.source):
        return _update_model(model, request, items)


def open_update_source(model: Model, data: Any) -> Source:
    source = expose_outer_keys(open_source(data))
    if model.target.item_columns:  # An hour may have no positives.
        source = skip_empty_files(source)
    # Keep every column: the model, and not only the spec, determines which are used.
    return open_cached_source(source)


def _update_model(model: Model, given_request: TrainingRequest, items: Any) -> Model:
    if model.target.item_columns:
        return update_positives(model, given_request, items)
    check_no_catalogue(items)
    request = repeat_sampling(model, given_request)
    return update_from_shards(model, request, [request.source], UpdateRunner())


def update_from_shards(
    model: Model, given_request: TrainingRequest, shards: Sequence[Source], runner: UpdateRunner
) -> Model:
    """Update a model of labeled rows with the `shards` of `given_request.source`."""
    request = inherit_options(model, given_request)
    check_update_options(model, given_request, create_update_profile(model, request))
    check_requested_crosses(model, request.spec)

    settings = request.settings
    loader = _UpdateLoader(model, runner.loader)
    shards = [MappedSource(shard, model.encoder.align_columns) for shard in shards]
    training_data = load_without_copies(request, shards, runner.loader, loader.load_rows)
    training_data = replace(training_data, n_previous_rows=model.training.get("rows", 0))
    warm_start, pending = loader.warm_start, loader.pending
    shift = training_data.target.shift
    training_data, warm_start, pending = update_crosses(
        training_data, warm_start, pending, runner.encoded_shards, settings.max_memory
    )
    warm_start = replace(
        warm_start,
        bias_offset=model.target.shift - shift,
        extra_state=warm_start.extra_state | pending.to_tensors(),
    )

    n_factors = model.parameters.n_factors
    defaults = choose_hyperparameters(training_data.problem, n_factors, settings)
    hyperparameters = replace(
        defaults.restore_from_record(model.training, settings), n_factors=n_factors
    )
    build_solver = partial(runner.build_solver, warm_start, training_data.target, settings)
    factory = SgdFactory.from_settings(build_solver, hyperparameters, settings)
    max_epochs = settings.max_epochs or 1
    try:
        updated = train_model(training_data, factory, max_epochs, settings, request.observer)
    except Interrupted as interruption:
        interruption.model.source_path = model.source_path
        raise
    updated.source_path = model.source_path  # Limits the permissions of its file.
    record_sampling(updated, request.source, previous=model)
    return record_validation_metrics(updated, request)
