"""Read a log of positives, its validation rows and its catalogue."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.target import Target
from fieldwise.data.profiling.build import (
    build_encoder,
    collect_value_counts,
    find_min_count_for_budget,
)
from fieldwise.data.profiling.profile import read_first_batch
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.errors import DataError, quote_value
from fieldwise.model.partial_encoder import PartialTableEncoder
from fieldwise.training.positives.inputs.columns import (
    assign_columns,
    complete_source,
    create_profile,
    create_target,
)
from fieldwise.training.positives.inputs.log import FIELD_NAMES, ITEM_FIELD, Log, encode_log
from fieldwise.training.positives.inputs.order import sort_log
from fieldwise.training.positives.inputs.vectors import learn_log_projections
from fieldwise.training.preparation.memory import check_model_memory, count_optional_features
from fieldwise.training.preparation.request import TrainingRequest

# The number of factors for at least this many rows for each value. The penalty limits the rank,
# so more factors cost only time and memory.
FACTORS_BY_ROWS_PER_VALUE = {16: 128, 3: 64, 0: 32}


class FirstLog(NamedTuple):
    encoder: Encoder
    target: Target
    log: Log
    is_ordered: bool
    time_column: str | None
    n_factors: int
    min_count: float
    mean_weight: float  # The weights of `log` are divided by it.


def load_first_log(request: TrainingRequest, catalogue: InMemoryTable | None) -> FirstLog:
    settings = request.settings
    target = create_target(request.spec)
    source = complete_source(request.source, target, catalogue)
    profile = create_profile(source, request.spec, target)
    profile.add_source(source, request.threads, request.report_rows_read)
    profile.finish(source.name)
    transforms, time_column = assign_columns(profile, source, request.threads)
    target = profile.target

    value_counts = collect_value_counts(profile, transforms)
    if any(transform.is_vector for transform in transforms):
        transforms = learn_log_projections(request, source, profile, transforms, value_counts)
    rows_per_value = profile.n_rows / sum(len(values.keys) for values in value_counts if values)
    n_factors = settings.n_factors
    if n_factors is None:
        n_factors = next(
            k for rows, k in FACTORS_BY_ROWS_PER_VALUE.items() if rows_per_value >= rows
        )
    min_count: float = request.spec.min_count or 1
    if settings.max_memory is not None:
        n_fixed = sum(transform.n_fixed_features for transform in transforms)
        n_values = count_optional_features(
            settings.max_memory, n_fixed, len(FIELD_NAMES), n_factors
        )
        min_count = find_min_count_for_budget(value_counts, min_count, n_values)
    encoder = build_encoder(profile, transforms, value_counts, min_count)
    del profile, value_counts
    check_model_memory(encoder.n_features, len(FIELD_NAMES), n_factors)
    request.observer.on_encoder_built(encoder, target)

    log, times = encode_log(source, encoder, target, time_column, request.threads)
    if len(np.unique(log.positive_item_ids)) < 2:
        remedy = (
            "Check the item's id" if min_count == 1 else "Lower `min_count`, or raise `max_memory`"
        )
        raise DataError(
            f"{source.name}: column {quote_value(target.item_columns[0])} has fewer than two items "
            f"to learn from, so there is nothing to rank. {remedy}."
        )
    log, is_ordered = sort_log(log, times, settings.seed)
    mean_weight = float(log.weights.mean(dtype=float))
    log = replace(log, weights=log.weights / np.float32(mean_weight))
    return FirstLog(
        encoder, target, log, is_ordered, time_column, n_factors, min_count, mean_weight
    )


def encode_validation_log(
    request: TrainingRequest, encoder: Encoder, target: Target, catalogue: InMemoryTable | None
) -> Log | None:
    if request.validation_source is None:
        return None
    source = complete_source(request.validation_source, target, catalogue)
    target = target.adapt_to_batch(read_first_batch(source))
    log, _ = encode_log(source, encoder, target, None, request.threads)
    if not len(log):
        raise DataError(
            f"{source.name} has no row with an item of the training rows. Give such validation "
            "rows, or none at all."
        )
    return log


def encode_items(encoder: Encoder, catalogue: InMemoryTable) -> Rows:
    is_item = encoder.transform_fields == ITEM_FIELD
    return PartialTableEncoder(encoder, is_item, is_split_known=True).encode(catalogue)
