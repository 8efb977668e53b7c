"""Choose the solver and the size of the model from the size of the job."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, Literal

from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.encoding.vocabulary import ValueCounts
from fieldwise.data.profiling.build import find_min_count_for_budget
from fieldwise.data.profiling.profile import Profile
from fieldwise.errors import FieldwiseError
from fieldwise.model.family import get_family
from fieldwise.training.preparation.memory import (
    check_model_memory,
    count_optional_features,
    require_memory,
)
from fieldwise.training.settings import Settings
from fieldwise.training.sgd.hyperparameters import choose_factor_count

# At an effort of 1, the sampler is the default up to both sizes, as its time grows with each.
MAX_SAMPLER_WORK = 4e7  # Rows times components (a field's weights, or a pair of fields).
MAX_SAMPLER_ENTRIES = 7e6
# Each distinct pair of values takes time and about 24 bytes. They limit only the larger jobs.
MAX_SAMPLER_VALUE_PAIRS = 1e7
SMALL_JOB_ENTRIES = 3e6
MAX_SAMPLER_COUNT_ROWS = 50_000  # A count loss draws gamma variables for each row in each sweep.
MAX_SAMPLER_FIELDS = 100  # The number of components is quadratic in it.
# Rows with long lists, or with feature values other than 1, share few patterns.
LONG_ROW_ENTRIES_PER_FIELD = 2
UNSHARED_PATTERN_COST = 8
SAMPLER_BYTES_PER_WORK = 30  # For each row and component, at worst.

# A value with few rows gets no feature. The more rows there are, the less such a value matters.
ROWS_PER_MIN_COUNT = 100_000
MIN_COUNT_RANGE = 2, 10


@dataclass(frozen=True, slots=True)
class Plan:
    solver: Literal["sgd", "bayes"]
    n_factors: int  # For SGD. The sampler chooses its own.
    min_count: float
    n_hashed_pairs: int
    n_optional_transforms: int = 0  # The encoder's last ones, which the search may drop.
    sampler_row_limit: float = 0  # The rows that the sampler can afford; 0 if it must not run.
    # The entries of `Model.training` that an update compares its options with.
    recorded_options: dict[str, Any] = field(default_factory=dict)


def choose_min_count(n_rows: int) -> int:
    lowest, highest = MIN_COUNT_RANGE
    return max(lowest, min(highest, n_rows // ROWS_PER_MIN_COUNT))


def plan_training(
    profile: Profile,
    transforms: Sequence[ColumnTransform],
    value_counts: Sequence[ValueCounts | None],
    settings: Settings,
) -> Plan:
    family = get_family(settings.family)
    n_fields = family.count_fields(len({transform.field for transform in transforms}))
    n_factors = settings.n_factors if family.has_factors else 0
    if n_factors is None:
        n_factors = choose_factor_count(n_fields, profile.n_entries)
    n_hashed_pairs = family.count_hashed_pairs(profile.n_rows, profile.n_entries)

    # Hashed pairs, fallback features and bins exist whatever the minimum count is.
    n_required = n_hashed_pairs + sum(transform.n_fixed_features for transform in transforms)
    min_count: float = profile.spec.min_count or choose_min_count(profile.n_rows)
    if settings.max_memory is not None:
        max_values = count_optional_features(settings.max_memory, n_required, n_fields, n_factors)
        min_count = find_min_count_for_budget(value_counts, min_count, max_values)
    field_sizes: Counter[object] = Counter()
    for transform, values in zip(transforms, value_counts, strict=True):
        n_values = int((values.counts >= min_count).sum()) if values else 0
        field_sizes[transform.field] += transform.n_fixed_features + n_values
    check_model_memory(n_hashed_pairs + field_sizes.total(), n_fields, n_factors)
    has_vectors = any(transform.is_vector for transform in transforms)
    row_limit = _compute_sampler_row_limit(
        profile, value_counts, field_sizes.values(), settings, has_vectors
    )
    is_sampled = profile.n_rows <= row_limit and profile.target.loss.supports_sampler
    solver: Literal["sgd", "bayes"] = "bayes" if is_sampled else "sgd"
    is_default_count = not profile.spec.min_count and min_count == choose_min_count(profile.n_rows)
    recorded_options = {
        "effort": float(settings.effort),
        "time_column": profile.spec.time_column,
        "is_min_count_fixed": not is_default_count,
    }
    return Plan(
        solver,
        n_factors,
        min_count,
        n_hashed_pairs,
        sampler_row_limit=row_limit,
        recorded_options=recorded_options,
    )


def _compute_sampler_row_limit(
    profile: Profile,
    value_counts: Sequence[ValueCounts | None],
    field_sizes: Collection[int],
    settings: Settings,
    has_vectors: bool,
) -> float:
    """Return the number of rows that the sampler may train on, which is 0 if it must not run."""
    loss = profile.target.loss
    family = get_family(settings.family)
    n_fields = family.count_fields(len(field_sizes))
    row_length = profile.n_entries / profile.n_rows
    components_per_field = (n_fields + 3) / 2 if family.has_factors else 1
    row_work = max(n_fields, row_length) * components_per_field
    row_bytes = row_work * SAMPLER_BYTES_PER_WORK
    if settings.solver == "bayes":
        if not loss.supports_sampler:
            raise FieldwiseError(f"The sampler cannot train task {loss.name}. Use `solver='sgd'`.")
        require_memory(profile.n_rows * row_bytes, "Sampling this data", "Use `solver='sgd'`")
        return math.inf
    if settings.solver == "sgd" or settings.requires_sgd:
        return 0
    # On the coordinates of vectors, the sampler is many times slower and no more accurate.
    if n_fields > MAX_SAMPLER_FIELDS or has_vectors:
        return 0
    field_pairs = combinations(field_sizes if family.has_factors and n_fields > 1 else [], 2)
    row_value_pairs = sum(min(1, left * right / profile.n_rows) for left, right in field_pairs)
    row_cost = max(
        row_work / MAX_SAMPLER_WORK,
        row_length / MAX_SAMPLER_ENTRIES,
        min(row_value_pairs / MAX_SAMPLER_VALUE_PAIRS, row_length / SMALL_JOB_ENTRIES),
    )
    if row_length > LONG_ROW_ENTRIES_PER_FIELD * n_fields or _has_feature_values(value_counts):
        row_cost *= UNSHARED_PATTERN_COST
    if loss.power is not None:
        row_cost = max(row_cost, 1 / MAX_SAMPLER_COUNT_ROWS)
    row_limit = settings.effort / row_cost
    # The sampler's memory is proportional to the rows, so a smaller vocabulary cannot bound it.
    sampler_bytes = min(row_limit, profile.n_rows) * row_bytes
    if settings.max_memory is not None and sampler_bytes > settings.max_memory:
        return 0
    return row_limit


def _has_feature_values(value_counts: Sequence[ValueCounts | None]) -> bool:
    """Whether some entry has a value of magnitude other than 1."""
    return any(
        values and values.squared_sums is not None and (values.squared_sums != values.counts).any()
        for values in value_counts
    )
