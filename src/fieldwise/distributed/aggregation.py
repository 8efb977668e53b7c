"""Combine the weight deltas that several workers computed from the same starting weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, FloatArray, Int8Array, Int32Array
from fieldwise.kernels.solvers.deltas import sum_factor_deltas
from fieldwise.training.sgd.state import ACCUMULATOR, WEIGHT

# How fast a feature converges as the root of its accumulator grows, at a learning rate of 1. Both
# are empirical: with 39 fields, values of 3 and 0.5 are each unstable on many workers.
LINEAR_CONVERGENCE_RATE = 50.0  # Far above a lone feature's 2, as a row's features move together.
FACTOR_CONVERGENCE_RATE = 1.5
UNDAMPED_WORKERS = 1.5  # The sum of so few workers' factor deltas does not overshoot.
EPSILON = 1e-9  # Prevents 0 / 0 for a feature whose accumulator or rate is zero.


class WeightDeltas(NamedTuple):
    """The change of some features in one round. The bias is the feature after the last."""

    features: Int32Array
    linear: Float32Array  # (n, 2): as `SgdState.linear`.
    factor_scales: Float32Array
    factor_codes: Int8Array  # (n, stride): multiples of the feature's scale.

    @classmethod
    def create_zeros(cls, features: Int32Array, stride: int) -> "WeightDeltas":
        n_features = len(features)
        return cls(
            features,
            np.zeros((n_features, 2), np.float32),
            np.zeros(n_features, np.float32),
            np.zeros((n_features, stride), np.int8),
        )

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)


@np.errstate(invalid="ignore")  # `Optimizer.finish_round` reports a worker that diverged.
def aggregate_deltas(
    worker_deltas: Sequence[WeightDeltas],
    accumulators: Float32Array,
    linear_rate: float,
    factor_rate: float,
) -> WeightDeltas:
    """Estimate the deltas that one worker would have computed from all the workers' rows.

    A rare feature is far from its optimum after any one worker's rows, so its deltas add up. A
    frequent one converges on every worker, so its deltas must be averaged. Both follow from
    assuming that a feature covers `1 - exp(-rate * growth of sqrt(accumulator))` of the distance
    to its optimum. The sum of the deltas is scaled to the distance that the total growth covers.

    `accumulators` are from before the round. The rates are those at which a step moves the score.
    """
    stacked = WeightDeltas(*map(np.concatenate, zip(*worker_deltas, strict=True)))
    order = np.argsort(stacked.features, kind="stable")
    starts = np.flatnonzero(np.diff(stacked.features[order], prepend=-1))
    bounds = np.append(starts, len(order))
    features = stacked.features[order[starts]]
    result = WeightDeltas.create_zeros(features, stacked.factor_codes.shape[1])
    result_indices = np.empty(len(order), np.intp)
    result_indices[order] = np.repeat(np.arange(len(features)), np.diff(bounds))

    def sum_by_feature(values: FloatArray) -> Float64Array:
        return np.bincount(result_indices, values, len(features)).astype(np.float64)

    initial = accumulators[features].astype(np.float64)
    initial_roots = np.sqrt(initial)
    increments = stacked.linear[:, ACCUMULATOR] + EPSILON
    total_increments = sum_by_feature(increments)
    # sqrt(a + b) - sqrt(a), in a form that has no cancellation.
    worker_growth = increments / (
        np.sqrt(initial[result_indices] + increments) + initial_roots[result_indices]
    )
    total_growth = total_increments / (np.sqrt(initial + total_increments) + initial_roots)

    def compute_multipliers(rate: float) -> Float64Array:
        return np.expm1(-rate * total_growth) / sum_by_feature(np.expm1(-rate * worker_growth))

    linear_multipliers = compute_multipliers(LINEAR_CONVERGENCE_RATE * linear_rate)
    result.linear[:, WEIGHT] = sum_by_feature(stacked.linear[:, WEIGHT]) * linear_multipliers
    result.linear[:, ACCUMULATOR] = total_increments
    sum_factor_deltas(
        order,
        bounds,
        stacked.factor_scales,
        stacked.factor_codes,
        result.factor_scales,
        result.factor_codes,
    )
    damping = max(1 - UNDAMPED_WORKERS / len(worker_deltas), 0)
    factor_convergence = FACTOR_CONVERGENCE_RATE * damping * factor_rate + EPSILON
    result.factor_scales[:] *= compute_multipliers(factor_convergence)
    return result
