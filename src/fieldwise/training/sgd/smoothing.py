"""The prior of the bins of numbers: a random walk along the bins, in place of independent values.

A step or a spike would be flattened by that prior alone. So after each epoch, a score test marks
the bins whose labels contradict the curve as *outliers*, which may then deviate from it.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fieldwise.arrays import (
    BoolArray,
    Float32Array,
    Int16Array,
    Int64Array,
    Tensors,
    compute_offsets,
)
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.kernels.base.layout import VECTOR_LANES
from fieldwise.kernels.solvers.shrinkage import SmoothingInputs, smooth_gathered_rows
from fieldwise.training.base.problem import Problem

MIN_CHAIN_BINS = 3  # Two bins have no interior to interpolate.
LINEAR_ONLY_STIFFNESS = 0.5  # Replaces `linear_stiffness` in a model without factors.
MIN_GRADIENT_VARIANCE = 0.5  # Keeps a few rows with small gradients from being significant.


class BinPrior(NamedTuple):
    """A *stiffness* is the precision of a change over the whole chain, relative to the penalty."""

    factor_level: float  # The precision of a factor's level, relative to the penalty.
    factor_stiffness: float
    linear_stiffness: float
    outlier_z_score: float


DEFAULT_PRIOR = BinPrior(
    factor_level=1.0,
    factor_stiffness=0.2,  # Factors change sign along a chain, so by more than their level.
    linear_stiffness=5.0,  # High, as the factors also fit a number's main effect.
    outlier_z_score=3.0,  # Exceeded by chance in about one bin of 400.
)
# A ranker learns only from the differences within groups, so a bin has less evidence of its own.
# It also trains for more epochs, each of which can mark false outliers.
RANKING_PRIOR = BinPrior(
    factor_level=0.5, factor_stiffness=0.5, linear_stiffness=15.0, outlier_z_score=4.5
)


class BinChains(NamedTuple):
    """The bins of each number, as `kernels.solvers.shrinkage` describes them."""

    bounds: Int64Array
    fields: Int16Array
    features: Int64Array  # In ascending order. The next arrays have an element for each.
    widths: Float32Array  # Their sum is 1 in each chain.
    inverse_distances: Float32Array  # To the next bin's center. 0 for the last bin of a chain.
    prior_fractions: Float32Array  # The fraction of the chain's prior that one epoch applies.
    prior: BinPrior


def list_chain_transforms(encoder: Encoder) -> list[int]:
    """Return the indices of the transforms whose bins are smoothed."""
    return [
        index
        for index, transform in enumerate(encoder.transforms)
        if transform.kind == "number" and len(transform.edges) + 1 >= MIN_CHAIN_BINS
    ]


def create_bin_chains(problem: Problem, total_counts: Float32Array | None = None) -> BinChains:
    """`total_counts` adds the rows of earlier training, among which the prior is divided."""
    counts = problem.feature_counts
    total_counts = counts if total_counts is None else total_counts
    transforms = np.array(list_chain_transforms(problem.encoder), np.int64)
    starts = problem.encoder.feature_starts[transforms] + 1  # A missing number has no neighbors.
    lengths = problem.encoder.feature_starts[transforms + 1] - starts
    bounds = compute_offsets(lengths)
    chain_indices = np.repeat(np.arange(len(transforms)), lengths)
    features = np.arange(bounds[-1]) + (starts - bounds[:-1])[chain_indices]

    def sum_by_chain(values: Float32Array) -> Float32Array:
        return np.bincount(chain_indices, values)[chain_indices].astype(np.float32)

    # Between equal widths and quantiles: neither a sparse tail nor one frequent value dominates.
    widths = np.sqrt(total_counts[features] + 1)
    widths /= sum_by_chain(widths)
    inverse_distances = 2 / (widths + np.roll(widths, -1))
    inverse_distances[bounds[1:] - 1] = 0
    chain_totals = np.maximum(sum_by_chain(total_counts[features]), np.finfo(np.float32).tiny)
    prior_fractions = (sum_by_chain(counts[features]) / chain_totals).astype(np.float32)
    fields = problem.feature_fields[starts]
    prior = RANKING_PRIOR if problem.loss.is_ranking else DEFAULT_PRIOR
    return BinChains(bounds, fields, features, widths, inverse_distances, prior_fractions, prior)


@dataclass(frozen=True, eq=False)
class OutlierTest:
    """The state of the score test. The arrays are parallel to `BinChains.features`."""

    is_outlier: BoolArray  # Never cleared: once an outlier is fitted, its gradient is zero.
    # The part of this epoch's gradient that smoothing has undone, which the curve cannot fit.
    gradient_sums: Float32Array
    initial_accumulators: Float32Array  # At the start of this epoch.

    @classmethod
    def from_accumulators(cls, accumulators: Float32Array) -> Self:
        n_bins = len(accumulators)
        return cls(np.zeros(n_bins, bool), np.zeros(n_bins, np.float32), accumulators.copy())

    def get_arrays(self) -> Tensors:
        """Return views of the arrays. The keys are those of a checkpoint file."""
        return {
            "is_outlier": self.is_outlier.view(np.uint8),
            "bin_gradient_sums": self.gradient_sums,
            "bin_accumulators": self.initial_accumulators,
        }

    def finish_epoch(self, accumulators: Float32Array, z_score: float) -> None:
        """Mark outliers. An accumulator's growth estimates the variance of the gradient sum."""
        variances = accumulators - self.initial_accumulators + MIN_GRADIENT_VARIANCE
        self.is_outlier[np.abs(self.gradient_sums) > z_score * np.sqrt(variances)] = True
        self.gradient_sums.fill(0)
        self.initial_accumulators[:] = accumulators


def create_factor_inputs(
    chains: BinChains, is_outlier: BoolArray, rates: Float32Array, penalties: Float32Array
) -> SmoothingInputs:
    """The deviation of an outlier has the same prior as a feature that is not a bin."""
    return SmoothingInputs(
        chain_bounds=chains.bounds,
        chain_fields=chains.fields,
        features=chains.features,
        rates=rates,
        widths=chains.widths * np.float32(chains.prior.factor_level),
        couplings=chains.inverse_distances * np.float32(chains.prior.factor_stiffness),
        deviation_variances=is_outlier.astype(np.float32),
        penalties=penalties,
    )


def smooth_linear_weights(
    chains: BinChains,
    is_outlier: BoolArray,
    rates: Float32Array,
    penalty: float,
    weights: Float32Array,
    *,
    has_factors: bool,
) -> Float32Array:
    """Return the smoothed `weights` of the bins. They are treated as the factors of one field."""
    stiffness = chains.prior.linear_stiffness if has_factors else LINEAR_ONLY_STIFFNESS
    inputs = create_factor_inputs(chains, is_outlier, rates, np.full((1, 1), penalty, np.float32))
    inputs = inputs._replace(
        chain_fields=np.zeros_like(chains.fields),
        widths=chains.widths,
        couplings=chains.inverse_distances * np.float32(stiffness),
    )
    table_rows = np.zeros((len(weights), VECTOR_LANES), np.float32)
    table_rows[:, 0] = weights
    smooth_gathered_rows(table_rows, VECTOR_LANES, inputs)
    return table_rows[:, 0]
