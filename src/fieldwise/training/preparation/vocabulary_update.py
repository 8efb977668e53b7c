"""The first pass of an update: add new values to the vocabulary, and evict stale features."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import BoolArray, Int32Array, Int64Array
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.vocabulary import ValueCounts
from fieldwise.data.profiling.build import collect_value_counts
from fieldwise.data.profiling.profile import Profile, read_first_batch
from fieldwise.data.spec import DataSpec
from fieldwise.errors import FieldwiseError
from fieldwise.model.model import Model
from fieldwise.training.preparation.memory import (
    check_model_memory,
    count_optional_features,
    estimate_feature_bytes,
)
from fieldwise.training.preparation.pending_counts import PENDING_DTYPES, PendingCounts
from fieldwise.training.preparation.pipeline import ProfiledData
from fieldwise.training.preparation.planning import MIN_COUNT_RANGE, Plan, choose_min_count
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.sgd.warm_start import WarmStart


class FeatureMap(NamedTuple):
    """An updated encoder, and for each of its features, the relation to the previous model."""

    encoder: Encoder
    source_features: Int64Array  # In the previous model; for a new value, the fallback feature.
    is_new: BoolArray
    last_seen: Int32Array  # The index of the last update, including this one, that had it.

    def sort_by_priority(self, features: Int64Array) -> Int64Array:
        """Return `features` with the most recent first, and among those the most frequent."""
        counts = self.encoder.get_vocabulary().counts
        return features[np.lexsort((counts[features], self.last_seen[features]))[::-1]]

    def select_features(self, mask: BoolArray) -> "FeatureMap":
        encoder = self.encoder.select_features(mask)
        return FeatureMap(
            encoder, self.source_features[mask], self.is_new[mask], self.last_seen[mask]
        )


def update_vocabulary(
    model: Model, request: TrainingRequest, profile: Profile, reserved_bytes: int
) -> tuple[ProfiledData, WarmStart, PendingCounts]:
    """Return the new encoder, without crosses, its map to `model`, and the counts of the values
    that it lacks.

    `profile` is that of the new rows. The encoder's features leave `reserved_bytes` of
    `max_memory` unused.
    """
    old_encoder = model.encoder.base
    parameters = model.parameters
    max_memory = request.settings.max_memory

    fixed_min_count = request.spec.min_count or _get_fixed_min_count(model)
    min_count = fixed_min_count or choose_min_count(profile.n_rows)
    value_counts = collect_value_counts(profile, old_encoder.transforms)
    profile.release_value_counts()
    pending = PendingCounts.from_model(model, _get_update_index(model), max_memory)
    feature_map = extend_features(
        model, old_encoder, pending.promote_values(value_counts, min_count), min_count
    )
    hashed_pairs = np.arange(model.encoder.n_features, len(parameters.linear))
    if max_memory is not None:
        feature_map = _select_within_budget(feature_map, model, max_memory, reserved_bytes)
    encoder, source_features, is_new, _ = feature_map
    if len(hashed_pairs):
        encoder = encoder.with_pair_ids(_assign_pair_ids(old_encoder, feature_map))
    n_cross_features = model.encoder.n_features - old_encoder.n_features
    check_model_memory(
        encoder.n_features + n_cross_features, parameters.n_fields, parameters.n_factors
    )

    warm_start = create_warm_start(
        model, np.append(source_features, hashed_pairs), np.pad(is_new, (0, len(hashed_pairs)))
    )
    recorded_options = {"is_min_count_fixed": fixed_min_count is not None} | {
        key: value
        for key, value in model.training.items()
        if key in ("effort", "time_column", "options")
    }
    plan = Plan(
        "sgd", parameters.n_factors, min_count, len(hashed_pairs), recorded_options=recorded_options
    )
    pending = pending.record_values(value_counts, encoder)
    return ProfiledData(profile, encoder, plan), warm_start, pending


def _assign_pair_ids(old_encoder: Encoder, feature_map: FeatureMap) -> Int32Array:
    """Keep the id of each old feature, whose index may have changed. Give new ones unused ids."""
    old_ids = old_encoder.pair_ids
    if not len(old_ids):
        old_ids = np.arange(old_encoder.n_features, dtype=np.int32)
    pair_ids = old_ids[feature_map.source_features]
    is_new = feature_map.is_new
    unused_ids = np.setdiff1d(np.arange(len(pair_ids)), pair_ids[~is_new])
    pair_ids[is_new] = unused_ids[: np.count_nonzero(is_new)]
    return pair_ids


def create_warm_start(model: Model, source_features: Int64Array, is_new: BoolArray) -> WarmStart:
    previous_counts = np.where(is_new, 0, model.state["counts"][source_features])
    return WarmStart(
        model=model,
        source_features=source_features,
        is_new=is_new,
        previous_counts=previous_counts.astype(np.float32),
        last_seen=_get_last_seen(model)[source_features],
        update_index=_get_update_index(model),
        n_evicted=len(model.parameters.linear) - int((~is_new).sum()),
    )


def _get_update_index(model: Model) -> int:
    return int(model.training.get("updates", 0)) + 1


def _get_last_seen(model: Model) -> Int32Array:
    return model.state.get("last_seen", np.zeros(len(model.parameters.linear), np.int32))


def check_training_state(model: Model) -> None:
    state = model.state
    if not model.encoder.has_vocabulary or "counts" not in state:
        raise FieldwiseError(
            "This model has no training state, as it was exported or imported. "
            "Resume from a file that `train` or `save` wrote."
        )
    n_weights = len(model.parameters.linear)
    n_fields = model.parameters.n_fields
    expected_shapes = {
        "counts": (n_weights,),
        "last_seen": (n_weights,),
        "sums": (n_weights + 1,),
        "penalties": (n_fields, n_fields),
        "statistic_shift": (1,),
        **dict.fromkeys(PENDING_DTYPES, (np.size(state.get("pending_keys", ())),)),
    }

    def create_error(cause: str) -> FieldwiseError:
        return FieldwiseError(f"This model's training state is damaged: {cause}. Train it again.")

    for name, expected in expected_shapes.items():
        if name in state and state[name].shape != expected:
            raise create_error(f"state.{name} has shape {state[name].shape}; expected {expected}")
        if name in state and not np.isfinite(state[name]).all():
            raise create_error(f"state.{name} is not finite")
    if ("sums" in state) != ("penalties" in state):
        raise create_error("it has only one of state.sums and state.penalties")
    if len({name in state for name in PENDING_DTYPES}) > 1:
        raise create_error("it has only some of the tensors state.pending_*")


def create_update_profile(model: Model, request: TrainingRequest) -> Profile:
    """Return a profile without rows, which counts only the columns that have a vocabulary."""
    encoder = model.encoder.base
    spec = request.spec
    batch = encoder.align_columns(read_first_batch(request.source))
    encoder.encode(batch.take(np.arange(min(len(batch), 1))))  # Rejects the wrong form of input.
    target = model.target.adapt_to_batch(batch)
    target = replace(
        target,
        column=spec.label or target.column,
        weight=spec.weight or target.weight,
        impressions=spec.impressions or target.impressions,
        # A classifier's shift only undoes negative sampling, which `ProfiledData` applies again.
        shift=0.0 if target.loss.is_classification else target.shift,
    )
    roles: dict[str, str] = {}
    if not batch.entries:
        counted_kinds = {
            batch.find_column(transform.column): transform.kind
            for transform in encoder.transforms
            if transform.is_counted
        }
        roles = {name: counted_kinds.get(index, "ignore") for index, name in enumerate(batch.names)}
    profile_spec = DataSpec(columns=roles, time_column=spec.time_column)
    return Profile(batch, profile_spec, target, encoder.id_fields)


def _get_fixed_min_count(model: Model) -> float | None:
    """Return the model's minimum count if the user or `max_memory` set it, and otherwise None."""
    training = model.training
    stored: float = training.get("min_count", MIN_COUNT_RANGE[0])
    # A model without the key was given a count that is not the default for its rows. After an
    # update, those were the rows of that update, which are some of all its rows.
    default = choose_min_count(training.get("rows", 0) + training.get("validation_rows", 0))
    lowest_default = MIN_COUNT_RANGE[0] if "updates" in training else default
    is_fixed = training.get("is_min_count_fixed", not lowest_default <= stored <= default)
    return stored if is_fixed else None


def extend_features(
    model: Model, old_encoder: Encoder, value_counts: Sequence[ValueCounts | None], min_count: float
) -> FeatureMap:
    """Add the new values to `old_encoder`, which is the model's encoder or the base of that."""
    encoder = old_encoder.extend_vocabulary(value_counts, min_count)
    transform_indices = encoder.feature_transforms
    local_indices = np.arange(encoder.n_features) - encoder.feature_starts[transform_indices]
    is_new = local_indices >= np.diff(old_encoder.feature_starts)[transform_indices]
    old_starts = old_encoder.feature_starts[transform_indices]
    source_features = old_starts + np.where(is_new, 0, local_indices)

    old_counts = old_encoder.get_vocabulary().counts[source_features]
    is_in_update = is_new | (encoder.get_vocabulary().counts > old_counts)
    last_seen = _get_last_seen(model)[source_features]
    last_seen[is_in_update] = _get_update_index(model)
    return FeatureMap(encoder, source_features, is_new, last_seen)


def _select_within_budget(
    feature_map: FeatureMap, model: Model, max_memory: int, reserved_bytes: int
) -> FeatureMap:
    """Keep the fixed features and the hashed pairs, then the other features by priority."""
    encoder = feature_map.encoder
    is_fixed = np.array([not transform.is_counted for transform in encoder.transforms])
    mask = is_fixed[encoder.feature_transforms]
    mask[encoder.feature_starts[:-1]] = True
    parameters = model.parameters
    shape = parameters.n_fields, parameters.n_factors
    n_required = int(mask.sum()) + len(parameters.linear) - model.encoder.n_features
    n_reserved = math.ceil(reserved_bytes / estimate_feature_bytes(*shape))
    capacity = max(count_optional_features(max_memory, n_required, *shape) - n_reserved, 0)
    mask[feature_map.sort_by_priority(np.flatnonzero(~mask))[:capacity]] = True
    return feature_map.select_features(mask)
