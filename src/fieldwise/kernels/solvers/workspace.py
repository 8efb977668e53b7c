"""The inputs and per-thread buffers of the SGD kernel, and the stage that fills the buffers."""

from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, Float32Array2D, Float32Array3D, Int64Array, Int64Array2D
from fieldwise.kernels.base.jit import inline
from fieldwise.kernels.base.layout import CACHE_LINE_FLOATS
from fieldwise.kernels.base.loops import scalar_range
from fieldwise.kernels.base.simd import Pointer, get_pointer, prefetch
from fieldwise.kernels.scoring.pooling import (
    RowArrays,
    TableView,
    get_feature_address,
    locate_features,
)

PIPELINE_DEPTH = 3  # Batches in progress on a thread: one gathered, one scored, one being applied.
POOLED_BATCHES = 2  # Batches that need their pooled table rows: one scored, one being applied.

# The columns of `linear`. They are interleaved, so an update touches one cache line.
WEIGHT = 0
ACCUMULATOR = 1  # The AdaGrad sum of squared gradients.
LINEAR_COLUMNS = 2

EMPTY_FLOATS = np.empty(0, np.float32)


class StepInputs(NamedTuple):
    """Inputs of the SGD kernel: row order, labels, sample weights, loss code and learning rates."""

    order: Int64Array  # The indices of the rows to take a step for.
    labels: Float32Array
    sample_weights: Float32Array  # Empty if all are 1.
    loss_code: int  # `Loss.kernel_code`.
    linear_rate: float
    factor_rate: float
    score_offsets: Float32Array = EMPTY_FLOATS  # Added to the scores. Empty if all are 0.
    # Unless it is empty, the kernel takes no steps, and writes the score of each row here.
    raw_scores: Float32Array = EMPTY_FLOATS
    loss_parameter: float = 0.0  # `Loss.kernel_parameter`.


class ThreadWorkspace(NamedTuple):
    """The private buffers of one thread.

    A *slot* holds one row of a batch in progress, so `n_slots = PIPELINE_DEPTH * batch_size`.
    Arrays that are loaded as vectors have padding after the shapes given here.
    """

    linear: Float32Array2D  # (n_features + 1, LINEAR_COLUMNS). The last row is the bias.
    entry_bounds: Int64Array2D  # (n_slots, 2): the start and stop of each row's entries.
    labels: Float32Array  # (n_slots,)
    sample_weights: Float32Array  # (n_slots,)
    score_offsets: Float32Array  # (n_slots,)
    gradients: Float32Array  # (batch_size,): linear scores, then loss gradients by the score.
    # (n_slots + 1, padded_fields). The last row holds the target addresses of a sparse update.
    row_addresses: Int64Array2D
    # (POOLED_BATCHES * batch_size + 2, n_fields, stride): the pooled table rows of each row, then
    # zeros, then the gradients by the pooled table rows of one row.
    scratch: Float32Array3D
    # (2, batch_size, max_entries): for dense rows, whose padding must stay 0, and for sparse rows.
    step_sizes: Float32Array3D
    field_values: Float32Array  # (padded_fields,): intra-field scores, or step sizes by field.


@inline
def get_step_sizes(rows: RowArrays, workspace: ThreadWorkspace, b: int) -> Pointer:
    """Return, for each entry of a batch's row `b`, its factors' step along the score's gradient."""
    is_sparse = len(rows.offsets) > 0
    buffer_row = b + workspace.step_sizes.shape[1] * is_sparse
    return get_pointer(workspace.step_sizes, buffer_row * workspace.step_sizes.shape[2])


@inline
def gather_batch(
    rows: RowArrays,
    inputs: StepInputs,
    view: TableView,
    workspace: ThreadWorkspace,
    batch_size: int,
    batch_index: int,
) -> None:
    """Fill the slots of a batch, and prefetch the inputs of the next two batches."""
    n_rows = len(inputs.order)
    n_fields = view.n_fields
    padded_fields = workspace.row_addresses.shape[1]
    order = get_pointer(inputs.order, 0)
    features = get_pointer(rows.features, 0)
    labels = get_pointer(inputs.labels, 0)
    sample_weights = get_pointer(inputs.sample_weights, 0)
    batch_start = batch_index * batch_size
    first_slot = batch_index % PIPELINE_DEPTH * batch_size
    n_batch_rows = min(batch_size, n_rows - batch_index * batch_size)
    entry_bounds = get_pointer(workspace.entry_bounds, 2 * first_slot)
    linear = get_pointer(workspace.linear, 0)
    batch_labels = get_pointer(workspace.labels, first_slot)
    batch_weights = get_pointer(workspace.sample_weights, first_slot)
    next_start = batch_start + batch_size
    next_stop = min(batch_start + 2 * batch_size, n_rows)

    # Prefetching past the end of an empty array would be safe, but it walks the page tables.
    if len(inputs.sample_weights):
        for i in scalar_range(next_start, next_stop, 1):
            prefetch(sample_weights, order[i])
        for b in scalar_range(0, n_batch_rows, 1):
            batch_weights[b] = sample_weights[order[batch_start + b]]
    if len(inputs.score_offsets):
        batch_offsets = get_pointer(workspace.score_offsets, first_slot)
        for b in scalar_range(0, n_batch_rows, 1):
            batch_offsets[b] = get_pointer(inputs.score_offsets, 0)[order[batch_start + b]]

    if len(rows.offsets):
        # Offsets are prefetched one batch earlier than the entries that they locate.
        offsets_stop = min(batch_start + 3 * batch_size, n_rows)
        for i in scalar_range(batch_start + 2 * batch_size, offsets_stop, 1):
            prefetch(rows.offsets, order[i])
        for i in scalar_range(next_start, next_stop, 1):
            prefetch(labels, order[i])
            prefetch_start = rows.offsets[order[i]]
            prefetch_stop = rows.offsets[order[i] + 1] + CACHE_LINE_FLOATS - 1
            for e in scalar_range(prefetch_start, prefetch_stop, CACHE_LINE_FLOATS):
                prefetch(features, e)
                prefetch(rows.values, e)
                prefetch(rows.fields, e)
        for b in scalar_range(0, n_batch_rows, 1):
            r = order[batch_start + b]
            batch_labels[b] = labels[r]
            entry_bounds[2 * b], entry_bounds[2 * b + 1] = rows.offsets[r], rows.offsets[r + 1]
            row_addresses = get_pointer(workspace.row_addresses, (first_slot + b) * padded_fields)
            locate_features(rows, r, view, row_addresses)
            for e in scalar_range(entry_bounds[2 * b], entry_bounds[2 * b + 1], 1):
                prefetch(linear, LINEAR_COLUMNS * np.int64(features[e]))
        return

    for i in scalar_range(next_start, next_stop, 1):
        prefetch(labels, order[i])
        prefetch_start = order[i] * n_fields
        prefetch_stop = (order[i] + 1) * n_fields + CACHE_LINE_FLOATS - 1
        for e in scalar_range(prefetch_start, prefetch_stop, CACHE_LINE_FLOATS):
            prefetch(features, e)
    for b in scalar_range(0, n_batch_rows, 1):
        r = order[batch_start + b]
        row_addresses = get_pointer(workspace.row_addresses, (first_slot + b) * padded_fields)
        batch_labels[b] = labels[r]
        entry_bounds[2 * b], entry_bounds[2 * b + 1] = r * n_fields, (r + 1) * n_fields
        row_features = get_pointer(features, r * n_fields)
        for f in scalar_range(0, n_fields, 1):
            row_addresses[f] = get_feature_address(view, f, row_features[f])
            prefetch(linear, LINEAR_COLUMNS * np.int64(row_features[f]))
