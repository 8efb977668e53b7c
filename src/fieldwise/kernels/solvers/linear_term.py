"""The stages of the SGD kernel that score and update the bias and the linear weights.

Every thread runs them for every row, on its own copy of `linear`.
"""

import numpy as np

from fieldwise.kernels.base.jit import inline
from fieldwise.kernels.base.loops import scalar_range
from fieldwise.kernels.base.simd import get_pointer
from fieldwise.kernels.scoring.pooling import RowArrays
from fieldwise.kernels.solvers.workspace import (
    ACCUMULATOR,
    LINEAR_COLUMNS,
    WEIGHT,
    StepInputs,
    ThreadWorkspace,
    get_step_sizes,
)


@inline
def score_linear(
    rows: RowArrays, workspace: ThreadWorkspace, first_slot: int, n_batch_rows: int
) -> None:
    """Write the bias plus the linear term of each row of a batch to `workspace.gradients`."""
    linear = get_pointer(workspace.linear, 0)
    features = get_pointer(rows.features, 0)
    entry_bounds = get_pointer(workspace.entry_bounds, 2 * first_slot)
    values = get_pointer(rows.values, 0)
    scores = get_pointer(workspace.gradients, 0)
    bias = workspace.linear[-1, WEIGHT]
    for b in scalar_range(0, n_batch_rows, 1):
        score = bias
        for e in scalar_range(entry_bounds[2 * b], entry_bounds[2 * b + 1], 1):
            weight = linear[LINEAR_COLUMNS * np.int64(features[e])]
            score += weight * values[e] if len(rows.offsets) else weight
        scores[b] = score


@inline
def update_linear(
    rows: RowArrays,
    inputs: StepInputs,
    workspace: ThreadWorkspace,
    first_slot: int,
    n_batch_rows: int,
) -> None:
    """Take the AdaGrad steps of a batch for the bias and the linear weights.

    Reads `workspace.gradients`, and writes `workspace.step_sizes` for the update of the factors.
    """
    linear = get_pointer(workspace.linear, 0)
    features = get_pointer(rows.features, 0)
    entry_bounds = get_pointer(workspace.entry_bounds, 2 * first_slot)
    values = get_pointer(rows.values, 0)
    is_sparse = len(rows.offsets) > 0
    bias = workspace.linear[-1, WEIGHT]
    bias_accumulator = workspace.linear[-1, ACCUMULATOR]
    linear_rate = np.float32(inputs.linear_rate)
    factor_rate = np.float32(inputs.factor_rate)
    for b in scalar_range(0, n_batch_rows, 1):
        score_gradient = get_pointer(workspace.gradients, 0)[b]
        entry_start = entry_bounds[2 * b]
        bias_accumulator += score_gradient * score_gradient
        bias -= linear_rate * score_gradient / np.sqrt(bias_accumulator)
        step_sizes = get_pointer(
            get_step_sizes(rows, workspace, b), -entry_start
        )  # Indexed by entry.
        for e in scalar_range(entry_start, entry_bounds[2 * b + 1], 1):
            linear_row = get_pointer(linear, LINEAR_COLUMNS * np.int64(features[e]))
            weight_gradient = score_gradient * values[e] if is_sparse else score_gradient
            weight = linear_row[WEIGHT]
            accumulator = linear_row[ACCUMULATOR] + weight_gradient * weight_gradient
            step_scale = np.float32(-1) / np.sqrt(accumulator)
            linear_row[WEIGHT] = weight + linear_rate * weight_gradient * step_scale
            linear_row[ACCUMULATOR] = accumulator
            step_sizes[e] = factor_rate * score_gradient * step_scale
    workspace.linear[-1, WEIGHT] = bias
    workspace.linear[-1, ACCUMULATOR] = bias_accumulator
