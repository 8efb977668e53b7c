"""Update a model of positives with newer rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from fieldwise.arrays import BoolArray
from fieldwise.data.base.batch import Source
from fieldwise.data.encoding.drift.monitor import MIN_WARNING_ROWS
from fieldwise.data.encoding.target import Target
from fieldwise.data.profiling.profile import drop_excluded_rows
from fieldwise.errors import FieldwiseError
from fieldwise.model.model import Model
from fieldwise.training.metrics import Record
from fieldwise.training.positives.inputs.columns import complete_source, open_items
from fieldwise.training.positives.inputs.loading import encode_items, encode_validation_log
from fieldwise.training.positives.inputs.log import Log, encode_log, extract_ids, get_feature_range
from fieldwise.training.positives.inputs.order import sort_log
from fieldwise.training.positives.options import check_options
from fieldwise.training.positives.penalties import PenaltyScales, compute_penalties
from fieldwise.training.positives.periods import (
    Period,
    build_period,
    choose_period_rows,
    split_into_periods,
)
from fieldwise.training.positives.popularity import Popularity
from fieldwise.training.positives.reporting import report_update
from fieldwise.training.positives.solver import SoftmaxSolver
from fieldwise.training.positives.state import RankerState, check_ranker_state
from fieldwise.training.positives.validation import Validator
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.update_options import check_update_options, inherit_options
from fieldwise.training.preparation.vocabulary_update import (
    create_update_profile,
    update_vocabulary,
)

N_EPOCHS = 4  # More gain nothing.
NEW_ITEM_NORM = 0.05  # Too small to change a score, but a model whose vectors are 0 cannot learn.
# As in a running mean, a new row moves a feature that has n earlier rows by about 1 / n. Each of
# them adds this to the root of its accumulator, for each epoch. With less, updates overwrite.
ACCUMULATOR_ROOT_PER_ROW = 0.3
RECENT_PERIODS = 0.1  # Under drift, only the rows of this many periods count.


def _has_rows(source: Source, target: Target) -> bool:
    batches = (load_batch() for load_batch in source.iter_batch_loaders())
    return any(
        len(batch) and len(drop_excluded_rows(batch, target.adapt_to_batch(batch))[0])
        for batch in batches
    )


def _build_periods(
    log: Log, state: RankerState, old_popularity: Popularity, is_available: BoolArray
) -> tuple[Log, list[Period]]:
    """Rows that fill less than a period also compete with the items that were popular before.

    `state` has counted the rows. `is_available` marks the ids that may be such negatives.
    """
    period_rows = choose_period_rows(state.popularity)
    if len(log) >= period_rows:
        return log, split_into_periods(log, period_rows)
    old_weight = min(period_rows - len(log), old_popularity.total_weight)
    counts = old_weight * old_popularity.compute_shares() * is_available
    counts += np.bincount(log.positive_item_ids, log.weights, len(counts))
    ids = state.item_ids
    item_rows = np.flatnonzero(counts[ids])
    ids = ids[item_rows]
    period = build_period(log, np.searchsorted(ids, log.positive_item_ids), item_rows, counts[ids])
    return replace(log, items=state.items), [period]


def update_positives(model: Model, given_request: TrainingRequest, items: Any = None) -> Model:
    """`items` is the current catalogue. Known items that it lacks are not drawn as negatives."""
    check_ranker_state(model)
    check_options(given_request.spec, given_request.settings)
    spec = given_request.spec
    target = replace(
        model.target,
        column=spec.label or model.target.column,
        weight=spec.weight or model.target.weight,
    )
    if not _has_rows(given_request.source, target):
        return replace(model)
    catalogue = open_items(items)
    source = complete_source(given_request.source, target, catalogue)
    request = inherit_options(model, replace(given_request, source=source))
    settings = request.settings
    if settings.validation_fraction:
        raise FieldwiseError(
            "An update from positives learns from all its rows. Omit `validation_fraction`."
        )
    profile = create_update_profile(model, request)
    check_update_options(
        model, replace(given_request, spec=replace(spec, time_column=None)), profile
    )
    profile.add_source(request.source, request.threads, request.report_rows_read)
    profile.finish(request.source.name)
    profiled, warm_start, pending = update_vocabulary(model, request, profile, reserved_bytes=0)
    encoder = profiled.encoder
    state = RankerState.from_model(model, encoder, warm_start.source_features, warm_start.is_new)

    time_column = spec.time_column or model.training["time_column"]
    if not spec.time_column and profile.first_batch.find_column(time_column or "") is None:
        time_column = None  # The rows are newer than the model in any case.
    log, times = encode_log(source, encoder, profile.target, time_column, request.threads)
    update_index = warm_start.update_index
    log, _ = sort_log(log, times, settings.seed + update_index, is_update=True)
    if profile.target.weight:
        log = replace(log, weights=log.weights / np.float32(model.training["mean_weight"]))
    state = state.replace_items(log.select_latest_items())
    is_available = np.ones(state.popularity.counts.shape[1], bool)
    if catalogue is not None:
        current_items = encode_items(encoder, catalogue)
        state = state.replace_items(current_items)
        is_available[:] = False
        is_available[extract_ids(current_items, state.item_range)] = True

    training: Record = model.training | {
        "learning_rate": settings.learning_rate or model.training["learning_rate"],
        "min_count": profiled.plan.min_count,
        "max_memory": settings.max_memory,
        "rows": model.training["rows"] + len(log),
        "updates": update_index,
        "validation_rows": 0,
        "refitted": False,
        "best_epoch": settings.max_epochs or N_EPOCHS,
        "history": [],
        "metrics": {},
    }
    if settings.l2 is not None:
        training |= PenaltyScales.from_record(training).scale_to(settings.l2)._asdict()
    with threadpool_limits(1, "blas"):
        if len(log):
            rng = np.random.default_rng([settings.seed, update_index])
            with report_update(request.observer, state, log):
                state = _learn_log(state, log, is_available, training, rng)
        if validation := encode_validation_log(request, encoder, target, catalogue):
            validator = Validator.from_log(
                state.items, state.item_ids, validation, state.popularity
            )
            training["metrics"] = validator.compute_metrics(state.embeddings)
            training["validation_rows"] = len(validation)
    if len(log) >= MIN_WARNING_ROWS:
        context_range = get_feature_range(encoder, target.context_id)
        state = state.expect_unseen_contexts(
            warm_start.is_new[context_range][log.positive_context_ids].mean()
        )
    last_seen = warm_start.last_seen.copy()
    last_seen[state.counts > warm_start.previous_counts] = update_index
    updated = state.build_model(training, last_seen=last_seen, **pending.to_tensors())
    updated.source_path = model.source_path  # Limits the permissions of its file.
    return updated


def _learn_log(
    state: RankerState,
    log: Log,
    is_available: BoolArray,
    training: Record,
    rng: np.random.Generator,
) -> RankerState:
    """Modifies the embeddings of `state`. `training` has the hyperparameters."""
    old_counts, old_popularity = state.counts, state.popularity
    state = replace(
        state,
        counts=(old_counts + log.count_features(len(old_counts))).astype(np.float32),
        popularity=old_popularity.learn_new_rows(log.positive_item_ids, log.weights),
    )
    embeddings = state.embeddings
    new_ids = np.unique(
        log.positive_item_ids[old_counts[state.item_range][log.positive_item_ids] == 0]
    )
    embeddings.randomize_vectors(state.item_range.start + new_ids, NEW_ITEM_NORM, rng)
    recent_rows = RECENT_PERIODS * choose_period_rows(state.popularity)
    recent_fraction = min(recent_rows / max(old_popularity.total_weight, 1), 1)
    n_epochs = training["best_epoch"]
    embeddings.accumulators[:] += (
        ACCUMULATOR_ROOT_PER_ROW * n_epochs * recent_fraction * old_counts
    ) ** 2

    log, periods = _build_periods(log, state, old_popularity, is_available)
    penalties = compute_penalties(
        state.encoder,
        state.target,
        state.counts,
        training["row_weight"],
        PenaltyScales.from_record(training),
    )
    solver = SoftmaxSolver(log.contexts, log.items, periods, embeddings, penalties, rng)
    solver.run_epochs(n_epochs, training["learning_rate"], accumulator_decay=1)
    return state
