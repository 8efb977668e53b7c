"""The interface between the SGD solver and the hardware that runs its steps."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from fieldwise.arrays import Float32Array, Int16Array, Int64Array, Tensors
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.kernels.solvers.shrinkage import SmoothingInputs
from fieldwise.kernels.solvers.workspace import StepInputs
from fieldwise.model.parameters import Parameters


class SharedWeights(NamedTuple):
    """The arrays that a solver and its backend share.

    On a GPU they are proxies, which support only indexing, `copy` and conversion to an array.
    """

    current: Parameters  # Only its table is used. The solver accesses it only in `host_layout`.
    average: Parameters  # Its table is the running average of the current table.
    linear: Float32Array  # (n_features + 1, 2): weight and accumulator. The last row is the bias.
    field_bounds: Int64Array  # (n_fields + 1,): the bounds of each field's features.


class ShrinkageInputs(NamedTuple):
    """The inputs of `Backend.shrink_and_average`. See `kernels.solvers.shrinkage`."""

    features: Int64Array  # In ascending order. The next three arrays have an element for each.
    fields: Int16Array
    prior_fractions: Float32Array  # The fraction of the feature's prior that one epoch applies.
    row_fractions: Float32Array  # The weighted fraction of the rows that have the feature.
    epoch_fraction: float  # The fraction of an epoch whose penalty is due.
    linear_penalty: float  # Times the learning rate of the linear weights.
    factor_rate: float
    penalties: Float32Array  # (n_fields, n_fields): by field and partner field.
    averaging_weight: float  # The weight of the current weights in the new average.


class ShrinkageResult(NamedTuple):
    # (n_fields, n_fields): of the shrunk vectors, weighted by `row_fractions`.
    squared_norms: Float32Array
    is_linear_bounded: bool  # False if a linear weight has diverged.


class Backend(Protocol):
    threads: int  # The number of threads that the solver may use for its own work.
    weights: SharedWeights  # The solver must use these instead of the ones that it passed in.

    def epoch_context(self) -> AbstractContextManager[None]:
        """Return the context to run an epoch in."""

    def iter_shuffled_windows(
        self, store: ExampleStore, rng: np.random.Generator, /
    ) -> Iterator[tuple[Examples, Int64Array]]:
        """Like `store.iter_shuffled_windows`. Only `run_steps` may read the arrays."""

    def run_steps(self, rows: Rows, inputs: StepInputs, on_rows: Callable[[int], None], /) -> None:
        """Take a step for each row of `inputs.order`.

        `on_rows` receives the number of rows processed since its previous call. The solver may read
        and write `linear` between calls of this method.
        """

    def shrink_and_average(self, inputs: ShrinkageInputs, /) -> ShrinkageResult:
        """Shrink and average the linear weights and the factors of `inputs.features`."""

    def smooth_factors(self, inputs: SmoothingInputs, /) -> None:
        """Smooth the current factors of `inputs.features`. See `kernels.solvers.shrinkage`."""

    def host_layout(self) -> AbstractContextManager[None]:
        """Return a context in which the solver may read and write both tables as NumPy arrays."""

    def export_state(self) -> Tensors:
        """Return what a checkpoint needs in addition to `weights`."""

    def import_state(self, tensors: Tensors, /) -> None: ...


BackendFactory = Callable[[SharedWeights], Backend]
