"""Estimate the memory that training needs, and refuse a job that cannot fit."""

from dataclasses import replace

from fieldwise.errors import FieldwiseError
from fieldwise.kernels.base.layout import compute_row_stride
from fieldwise.system import format_bytes, get_available_memory
from fieldwise.training.settings import Settings

FLOAT_BYTES = 4
TABLE_COPIES = 2  # SGD holds the current factors and their average.
FEATURE_OVERHEAD_BYTES = 64  # Linear weights, accumulator, counts and vocabulary.
CROSS_MEMORY_FRACTION = 0.4  # Of `max_memory`, for the keys and features of named crosses.
MIN_CHECKED_BYTES = 64 << 20  # Smaller jobs skip the check, and its import of psutil.


def estimate_feature_bytes(n_fields: int, n_factors: int) -> int:
    """Return the memory of one feature during training."""
    row_bytes = FLOAT_BYTES * compute_row_stride(n_fields, n_factors)
    return TABLE_COPIES * row_bytes + FEATURE_OVERHEAD_BYTES


def count_optional_features(max_memory: int, n_required: int, n_fields: int, n_factors: int) -> int:
    """Return how many features fit into `max_memory` in addition to `n_required` features."""
    feature_bytes = estimate_feature_bytes(n_fields, n_factors)
    required_bytes = n_required * feature_bytes
    if max_memory < required_bytes:
        raise FieldwiseError(
            f"No model of the data fits `max_memory`. Give at least {format_bytes(required_bytes)}."
        )
    return max_memory // feature_bytes - n_required


def reserve_cross_memory(settings: Settings, n_fields: int, n_crosses: int) -> Settings:
    """Return `settings` with the part of `max_memory` that the columns' features may use."""
    if settings.max_memory is None or not n_crosses:
        return settings
    fraction = (1 - CROSS_MEMORY_FRACTION) * n_fields / (n_fields + n_crosses)
    return replace(settings, max_memory=max(int(settings.max_memory * fraction), 1))


def require_memory(n_bytes: float, operation: str, remedy: str) -> None:
    if n_bytes > MIN_CHECKED_BYTES and n_bytes > (available_bytes := get_available_memory()):
        raise FieldwiseError(
            f"{operation} needs {format_bytes(n_bytes)}, and {format_bytes(available_bytes)} is "
            f"available. {remedy}."
        )


def check_model_memory(n_features: int, n_fields: int, n_factors: int) -> None:
    scratch_bytes = FLOAT_BYTES * n_fields * compute_row_stride(n_fields, n_factors)
    require_memory(
        n_features * estimate_feature_bytes(n_fields, n_factors) + scratch_bytes,
        f"Training a model of {n_features:,} features, {n_fields} fields and {n_factors} factors",
        "Pass `max_memory`, a lower `n_factors` or a higher `min_count`, or pool columns with "
        "`fields`",
    )
