"""Everything that SGD changes as it trains, and its random initialization."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fieldwise.arrays import Float32Array, Int64Array, Tensors
from fieldwise.model.parameters import Parameters
from fieldwise.training.base.backend import SharedWeights
from fieldwise.training.base.problem import Problem
from fieldwise.training.sgd.hyperparameters import Hyperparameters
from fieldwise.training.sgd.schedule import Schedule
from fieldwise.training.sgd.smoothing import OutlierTest

# The columns of `SgdState.linear`.
WEIGHT = 0
ACCUMULATOR = 1
BIAS = -1  # Its last row.

MAX_INITIAL_SPREAD = 0.04  # Half the width of the uniform distribution of an initial factor.
# On long rows, these bound the initial pair term: its random part, and its constant part.
SPREAD_BUDGET = 2
OFFSET_BUDGET = 0.7
RANDOM_BLOCK_FLOATS = 1 << 20  # Drawing every factor would take longer than an epoch.


@dataclass(eq=False)
class SgdState:
    linear: Float32Array  # (n_weights + 1, 2): each weight with its AdaGrad accumulator.
    current: Parameters  # Only its factor table is used, in the backend's layout.
    average: Parameters  # The running average, which the model predicts with.
    penalties: Float32Array  # (n_fields, n_fields): the L2 penalty of each field pair.
    # (n_buckets, n_fields, n_fields): each bucket's part of the mean squared norm of one field's
    # vectors for another field, as of the bucket's last shrinkage.
    squared_norms: Float32Array
    outlier_test: OutlierTest
    completed_rounds: int = 0  # Over all epochs.

    @classmethod
    def from_parameters(
        cls,
        current: Parameters,
        average: Parameters,
        linear: Float32Array,
        l2: float,
        schedule: Schedule,
    ) -> Self:
        pair_shape = current.n_fields, current.n_fields
        return cls(
            linear=linear,
            current=current,
            average=average,
            penalties=np.full(pair_shape, l2, np.float32),
            squared_norms=np.zeros((len(schedule.buckets), *pair_shape), np.float32),
            outlier_test=OutlierTest.from_accumulators(
                linear[schedule.chains.features, ACCUMULATOR]
            ),
        )

    def get_shared_weights(self, field_bounds: Int64Array) -> SharedWeights:
        return SharedWeights(self.current, self.average, self.linear, field_bounds)

    def _get_arrays(self, with_average: bool) -> Tensors:
        """The keys are those of a checkpoint file."""
        arrays: Tensors = {
            "linear": self.linear,
            "penalties": self.penalties,
            "energies": self.squared_norms,
            "factors": self.current.table,
        }
        if len(self.outlier_test.is_outlier):
            arrays |= self.outlier_test.get_arrays()
        if with_average:
            arrays |= {"mean_linear": self.average.linear, "mean_factors": self.average.table}
        return arrays

    def to_tensors(self, with_average: bool = True) -> Tensors:
        """Return the state without copying it. The tables must be in the host layout."""
        scalars = np.array([self.completed_rounds, self.average.bias], np.float64)
        return {"numbers": scalars, **self._get_arrays(with_average)}

    def load_tensors(self, tensors: Tensors, with_average: bool = True) -> None:
        """Copy in the result of `to_tensors`. The tables must be in the host layout."""
        for name, array in self._get_arrays(with_average).items():
            array[:] = tensors[name]
        completed_rounds, average_bias = tensors["numbers"]
        self.completed_rounds = int(completed_rounds)
        self.average.bias = float(average_bias)


def create_random_state(
    problem: Problem, hyperparameters: Hyperparameters, schedule: Schedule, seed: int
) -> SgdState:
    """Return the state before a first fit: the best constant, and small random factors."""
    shape = problem.n_weights, problem.n_fields, hyperparameters.n_factors
    current = Parameters.create_zeros(*shape)
    average = Parameters.create_zeros(*shape)
    _randomize_factors(current.factors, problem.statistics.mean_row_length, seed)
    average.table.fill(0)  # Commits its pages, so that a lack of memory shows before training.
    # A feature's vector for its own field is used only if that field is pooled.
    unpooled = np.flatnonzero(~problem.statistics.is_pooled_field[problem.feature_fields])
    current.factors[unpooled, problem.feature_fields[unpooled]] = 0

    linear = np.zeros((problem.n_weights + 1, 2), np.float32)
    linear[:, ACCUMULATOR] = hyperparameters.initial_accumulator
    linear[BIAS, WEIGHT] = problem.initial_score
    return SgdState.from_parameters(current, average, linear, hyperparameters.l2, schedule)


def _randomize_factors(factors: Float32Array, mean_row_length: float, seed: int) -> None:
    """Fill `factors` with slices, at random offsets, of one block of uniform draws."""
    n_features, n_fields, n_factors = factors.shape
    n_products = max(mean_row_length, 2) ** 2 / 2 * max(n_factors, 1)
    spread = min(MAX_INITIAL_SPREAD, SPREAD_BUDGET / n_products**0.25)
    # A common offset gives every pair a gradient from the first step.
    offset = min(spread, OFFSET_BUDGET / n_products**0.5)
    rng = np.random.default_rng([seed])
    chunk_size = min(n_features, RANDOM_BLOCK_FLOATS // max(n_fields * n_factors, 1) + 1)
    draws = rng.random((2 * chunk_size, n_fields, n_factors), np.float32)
    block = (2 * draws - 1) * spread + offset
    for start in range(0, n_features, chunk_size):
        chunk = factors[start : start + chunk_size]
        chunk[:] = block[rng.integers(chunk_size) :][: len(chunk)]
