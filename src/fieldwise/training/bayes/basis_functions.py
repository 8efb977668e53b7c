"""Basis functions, through which similar features share part of their weights and vectors.

Adjacent numbers are expected to be similar, and so are values of similar frequency.
"""

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, Int64Array
from fieldwise.kernels.parsing.cells import MISSING_KEY
from fieldwise.training.base.problem import Problem

MAX_TRANSFORMS = 16  # Of a field, that get basis functions: the basis is a dense matrix.
ORDINAL_INTERVAL_COUNTS = 2, 6, 18  # A group for each resolution, from coarse to fine.
# Of those groups, for a number. Their scales start equal, but a curve has little fine detail.
NUMBER_AMPLITUDES = 1.5, 0.75, 0.375
UNORDERED_BIN_KINDS = frozenset({"statistic"})  # Its bins form a grid, not a sequence.
MIN_FEATURES_PER_INTERVAL = 1.5  # A finer basis would duplicate the features' own coefficients.
MIN_ORDINAL_FEATURES = 5  # Fewer features have too few neighbors to smooth over.
MAX_ORDINAL_CATEGORIES = 300  # More numeric categories are likely ids, whose order is arbitrary.
MIN_FREQUENCY_FEATURES = 21  # Fewer features cannot show a trend with frequency.
LOG_COUNT_PER_INTERVAL = 1.5  # An interval of the frequency basis spans a count ratio of 4.5.
MAX_FREQUENCY_INTERVALS = 6  # Bounds the number of coefficients that frequency adds.


def build_field_bases(problem: Problem, f: int) -> list[Float32Array]:
    """Return a (n_field_features, n_basis_functions) matrix for each group of basis functions."""
    start, stop = problem.field_bounds[f : f + 2]
    feature_starts = problem.encoder.feature_starts
    transforms = np.flatnonzero((start <= feature_starts[:-1]) & (feature_starts[:-1] < stop))
    bases = []
    for t in transforms[:MAX_TRANSFORMS]:
        for transform_basis in _build_transform_bases(problem, t):
            basis = np.zeros((stop - start, transform_basis.shape[1]), np.float32)
            basis[feature_starts[t] - start : feature_starts[t + 1] - start] = transform_basis
            bases.append(basis)
    return bases


def _build_transform_bases(problem: Problem, transform_index: int) -> list[Float32Array]:
    encoder = problem.encoder
    transform = encoder.transforms[transform_index]
    if transform.kind in UNORDERED_BIN_KINDS or transform.is_vector:
        return []
    features = slice(*encoder.feature_starts[transform_index : transform_index + 2])
    counts = problem.feature_counts[features].astype(np.float64)
    n_features = len(counts)
    is_ordinal = transform.is_binned or (
        transform.numeric_keys and n_features <= MAX_ORDINAL_CATEGORIES
    )
    bases = []
    if is_ordinal and n_features >= MIN_ORDINAL_FEATURES:
        if transform.is_binned:
            bases += _build_ordinal_bases(np.arange(n_features), counts)
        else:
            bases += _build_ordinal_bases(encoder.get_vocabulary().keys[features], counts)
    if transform.kind == "number":
        bases = [
            np.float32(amplitude) * basis
            for amplitude, basis in zip(NUMBER_AMPLITUDES, bases, strict=False)
        ]
    if not transform.is_binned and n_features >= MIN_FREQUENCY_FEATURES:
        bases.append(_build_frequency_basis(counts))
    return bases


def _build_ordinal_bases(keys: Int64Array, counts: Float64Array) -> list[Float32Array]:
    """Position the features in the order of `keys`, spaced by the square roots of their `counts`.

    The fallback feature, at index 0, and the missing value have no position.
    """
    order = 1 + np.argsort(keys[1:], kind="stable")
    order = order[keys[order] != MISSING_KEY]
    widths = np.sqrt(counts[order] + 1)
    positions = np.full(len(keys), np.nan)
    positions[order] = np.cumsum(widths) - widths / 2 - widths[0] / 2
    positions /= np.nanmax(positions)
    return [
        _evaluate_hat_functions(positions, n_intervals)
        for n_intervals in ORDINAL_INTERVAL_COUNTS
        if MIN_FEATURES_PER_INTERVAL * n_intervals < len(keys)
    ]


def _build_frequency_basis(counts: Float64Array) -> Float32Array:
    """Position the features by the logarithms of their `counts`."""
    log_counts = np.log(np.maximum(counts, 1))
    log_counts[0] = 0  # Each value of the fallback feature is rare, whatever their total count.
    max_log_count = log_counts.max()
    n_intervals = np.ceil(max_log_count / LOG_COUNT_PER_INTERVAL)
    return _evaluate_hat_functions(
        log_counts / max(max_log_count, 1), int(np.clip(n_intervals, 1, MAX_FREQUENCY_INTERVALS))
    )


def _evaluate_hat_functions(positions: Float64Array, n_intervals: int) -> Float32Array:
    """Evaluate piecewise linear functions that sum to 1 on [0, 1]. All are 0 at a NaN position."""
    distances = np.abs(positions[:, None] * n_intervals - np.arange(n_intervals + 1))
    return np.nan_to_num(np.maximum(1 - distances, 0)).astype(np.float32)
