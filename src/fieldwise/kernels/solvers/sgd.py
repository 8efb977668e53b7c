"""Stochastic gradient steps whose result does not depend on the number of threads.

Each thread owns a run of parts (see `layout`), so no factor is shared. Rows pass through a pipeline
in small batches. A thread gathers batch n + 1, scores batch n over its parts, and publishes those
partial scores. It then applies the updates of batch n - 1, whose partial scores have meanwhile
arrived from the other threads. Each stage processes a whole batch, so that short rows do not stall
on their own results. The pipeline drains at the end of each *segment* of batches.

A feature has one AdaGrad accumulator, of the squared gradients by its linear weight, which also
scales the steps of all its factors. Every thread makes the same updates to its own copy of the
linear weights and accumulators, which is cheaper than sharing them. This kernel applies no penalty:
`shrinkage` does that between calls.
"""

from fieldwise.kernels.base.jit import inline, kernel
from fieldwise.kernels.base.layout import BLOCK_FIELDS
from fieldwise.kernels.base.loops import scalar_range
from fieldwise.kernels.base.simd import (
    Pointer,
    get_address,
    get_pointer,
    load4,
    store,
    store_release,
)
from fieldwise.kernels.scoring.pooling import (
    RowArrays,
    TableView,
    add_pooled_gradient,
    clear_table_row,
    get_feature_address,
    is_pooled,
    pool_row,
)
from fieldwise.kernels.scoring.tiles import PREFETCH_TABLE_ROWS, score_tiles, update_tiles
from fieldwise.kernels.solvers.linear_term import score_linear, update_linear
from fieldwise.kernels.solvers.loss import compute_loss_gradients
from fieldwise.kernels.solvers.synchronization import (
    RING_SLOTS,
    SCORED_BATCHES,
    STOP_BATCH,
    ThreadSharedState,
    get_signal,
    prefetch_slot_for_read,
    prefetch_slot_for_write,
    wait_for_partial_scores,
)
from fieldwise.kernels.solvers.workspace import (
    PIPELINE_DEPTH,
    POOLED_BATCHES,
    StepInputs,
    ThreadWorkspace,
    gather_batch,
    get_step_sizes,
)

SEGMENT_BATCHES = 64  # Batches between the points where the pipeline drains and threads may exit.
MAX_LONG_WAITS = 12  # This many in one segment show that the threads do not run in parallel.


@inline
def _score_pairs(
    rows: RowArrays,
    batch_order: Pointer,
    view: TableView,
    shared: ThreadSharedState,
    thread_index: int,
    workspace: ThreadWorkspace,
    batch_index: int,
    n_batch_rows: int,
) -> None:
    """Write the partial scores of this thread's parts for the rows `batch_order` of a batch."""
    n_fields = view.n_fields
    batch_size = shared.batch_size
    padded_fields = workspace.row_addresses.shape[1]
    tiles = get_pointer(shared.tiles, 0)
    part_bounds = get_pointer(shared.part_bounds, 0)
    intra_field_scores = get_pointer(workspace.field_values, 0)
    scratch_stride = workspace.scratch.shape[1] * workspace.scratch.shape[2]
    part_stride = shared.partial_scores.shape[2]
    ring_offset = batch_index % RING_SLOTS * shared.partial_scores.shape[1] * part_stride
    partial_scores = get_pointer(shared.partial_scores, ring_offset)
    part_start = shared.thread_part_bounds[thread_index]
    part_stop = shared.thread_part_bounds[thread_index + 1]
    prefetch_distance = min(1 + PREFETCH_TABLE_ROWS // padded_fields, batch_size)
    n_slots = PIPELINE_DEPTH * batch_size
    for b in scalar_range(0, n_batch_rows, 1):
        slot = batch_index % PIPELINE_DEPTH * batch_size + b
        later_slot = slot + prefetch_distance
        prefetch_slot = later_slot if later_slot < n_slots else later_slot - n_slots
        row_addresses = get_pointer(workspace.row_addresses, slot * padded_fields)
        prefetch_addresses = get_pointer(workspace.row_addresses, prefetch_slot * padded_fields)
        if len(rows.offsets):
            pooled_offset = (batch_index % POOLED_BATCHES * batch_size + b) * scratch_stride
            zeros_offset = POOLED_BATCHES * batch_size * scratch_stride
            pool_row(
                rows,
                batch_order[b],
                view,
                row_addresses,
                pooled_rows=get_pointer(workspace.scratch, pooled_offset),
                zeros_address=get_address(workspace.scratch, zeros_offset),
                intra_field_scores=intra_field_scores,
            )
        for part in scalar_range(part_start, part_stop, 1):
            tile_start = part_bounds[part]
            tile_stop = part_bounds[part + 1]
            score = score_tiles(
                row_addresses,
                prefetch_addresses,
                tiles,
                tile_start,
                tile_stop,
                n_fields,
                view.padded_factors,
            )
            if len(rows.offsets):  # A diagonal tile includes the intra-field scores of its block.
                for t in scalar_range(tile_start, tile_stop, 1):
                    if tiles[2 * t] == tiles[2 * t + 1]:
                        field_stop = min(tiles[2 * t] + BLOCK_FIELDS, n_fields)
                        for f in scalar_range(tiles[2 * t], field_stop, 1):
                            score += intra_field_scores[f]
            partial_scores[part * part_stride + b] = score


@inline
def _finish_scores(
    inputs: StepInputs,
    shared: ThreadSharedState,
    workspace: ThreadWorkspace,
    batch_index: int,
    n_batch_rows: int,
) -> None:
    """Replace the linear scores in `workspace.gradients` with the weighted loss gradients.

    With `inputs.raw_scores`, replace them with the whole scores instead.
    """
    first_slot = batch_index % PIPELINE_DEPTH * shared.batch_size
    n_parts = shared.partial_scores.shape[1]
    part_stride = shared.partial_scores.shape[2]
    for b in scalar_range(0, n_batch_rows, 4):
        scores = load4(workspace.gradients, b) + load4(workspace.score_offsets, first_slot + b)
        for part in scalar_range(0, n_parts, 1):
            part_offset = (batch_index % RING_SLOTS * n_parts + part) * part_stride
            scores = scores + load4(shared.partial_scores, part_offset + b)
        if len(inputs.raw_scores):
            store(workspace.gradients, b, scores)
            continue
        labels = load4(workspace.labels, first_slot + b)
        gradients = compute_loss_gradients(inputs.loss_code, inputs.loss_parameter, scores, labels)
        store(workspace.gradients, b, load4(workspace.sample_weights, first_slot + b) * gradients)


@inline
def _update_factors(
    rows: RowArrays,
    view: TableView,
    shared: ThreadSharedState,
    thread_index: int,
    workspace: ThreadWorkspace,
    batch_index: int,
    n_batch_rows: int,
) -> None:
    """Apply the `workspace.step_sizes` of a batch to this thread's partition."""
    n_fields = view.n_fields
    batch_size = shared.batch_size
    stride = view.table.shape[1]
    padded_fields = workspace.row_addresses.shape[1]
    scratch_stride = n_fields * stride
    tiles = get_pointer(shared.tiles, 0)
    tile_start = shared.part_bounds[shared.thread_part_bounds[thread_index]]
    tile_stop = shared.part_bounds[shared.thread_part_bounds[thread_index + 1]]
    first_slot = batch_index % PIPELINE_DEPTH * batch_size
    field_step_sizes = get_pointer(workspace.field_values, 0)
    if not len(rows.offsets):
        for b in scalar_range(0, n_batch_rows, 1):
            row_addresses = get_pointer(workspace.row_addresses, (first_slot + b) * padded_fields)
            update_tiles(
                row_addresses,
                row_addresses,
                get_step_sizes(rows, workspace, b),
                tiles,
                tile_start,
                tile_stop,
                n_fields,
                view.padded_factors,
            )
        return

    gradients_offset = (POOLED_BATCHES * batch_size + 1) * scratch_stride
    pooled_gradients = get_pointer(workspace.scratch, gradients_offset)
    target_addresses = get_pointer(
        workspace.row_addresses, PIPELINE_DEPTH * batch_size * padded_fields
    )
    for b in scalar_range(0, n_batch_rows, 1):
        row_addresses = get_pointer(workspace.row_addresses, (first_slot + b) * padded_fields)
        pooled_offset = (batch_index % POOLED_BATCHES * batch_size + b) * scratch_stride
        pooled_rows = get_pointer(workspace.scratch, pooled_offset)
        entry_start = workspace.entry_bounds[first_slot + b, 0]
        entry_stop = workspace.entry_bounds[first_slot + b, 1]
        entry_step_sizes = get_pointer(get_step_sizes(rows, workspace, b), -entry_start)
        for f in scalar_range(0, n_fields, 1):
            target_addresses[f] = row_addresses[f]
            field_step_sizes[f] = 0
        # A pooled field first collects its gradient, which is then distributed to its features.
        for e in scalar_range(entry_start, entry_stop, 1):
            f = rows.fields[e]
            if is_pooled(view, row_addresses, pooled_rows, f):
                target_addresses[f] = get_address(pooled_gradients, f * stride)
                field_step_sizes[f] = 1
            else:
                field_step_sizes[f] = entry_step_sizes[e]
        update_tiles(
            row_addresses,
            target_addresses,
            field_step_sizes,
            tiles,
            tile_start,
            tile_stop,
            n_fields,
            view.padded_factors,
        )
        for e in scalar_range(entry_start, entry_stop, 1):
            f = rows.fields[e]
            if is_pooled(view, row_addresses, pooled_rows, f):
                feature_address = get_feature_address(view, f, rows.features[e])
                add_pooled_gradient(
                    view,
                    f,
                    rows.values[e],
                    feature_address,
                    pooled_address=row_addresses[f],
                    gradient_address=target_addresses[f],
                    target_address=feature_address,
                    step_size=entry_step_sizes[e],
                )
        for f in scalar_range(0, n_fields, 1):
            if is_pooled(view, row_addresses, pooled_rows, f):
                clear_table_row(view, f, target_addresses[f])


@kernel
def run_sgd_steps(
    rows: RowArrays,
    inputs: StepInputs,
    view: TableView,
    shared: ThreadSharedState,
    thread_index: int,
    workspace: ThreadWorkspace,
) -> int:
    """Run one thread's part of the steps for `inputs.order`. Return the number of rows processed.

    If a thread has `MAX_LONG_WAITS` long waits in a segment, all threads return the same count at
    the end of that segment. The caller should then continue with fewer threads.
    """
    n_rows = len(inputs.order)
    batch_size = shared.batch_size
    n_batches = -(-n_rows // batch_size)
    n_long_waits = 0
    # Batches that have passed each stage. A literal 0 would make Numba compile each stage twice.
    n_gathered = n_scored = n_applied = min(n_rows, 0)
    while n_applied < n_batches:
        segment_stop = min((n_applied // SEGMENT_BATCHES + 1) * SEGMENT_BATCHES, n_batches)
        if n_scored < segment_stop:
            prefetch_slot_for_write(shared, thread_index, n_scored)
            while n_gathered < min(n_scored + PIPELINE_DEPTH - 1, n_batches):
                gather_batch(rows, inputs, view, workspace, batch_size, n_gathered)
                n_gathered += 1
            batch_order = get_pointer(inputs.order, n_scored * batch_size)
            n_batch_rows = min(batch_size, n_rows - n_scored * batch_size)
            if view.padded_factors:
                _score_pairs(
                    rows, batch_order, view, shared, thread_index, workspace, n_scored, n_batch_rows
                )
            n_scored += 1
            if n_scored == segment_stop and n_long_waits >= MAX_LONG_WAITS:
                get_signal(shared, thread_index, segment_stop - 1)[STOP_BATCH] = segment_stop
            store_release(get_signal(shared, thread_index, n_scored - 1), SCORED_BATCHES, n_scored)
            if n_scored == n_applied + 1:  # The pipeline is still filling.
                continue
        n_batch_rows = min(batch_size, n_rows - n_applied * batch_size)
        prefetch_slot_for_read(shared, n_applied)
        first_slot = n_applied % PIPELINE_DEPTH * batch_size
        score_linear(rows, workspace, first_slot, n_batch_rows)
        n_long_waits += wait_for_partial_scores(shared, n_applied)
        _finish_scores(inputs, shared, workspace, n_applied, n_batch_rows)
        if not len(inputs.raw_scores):
            update_linear(rows, inputs, workspace, first_slot, n_batch_rows)
            if view.padded_factors:
                _update_factors(
                    rows, view, shared, thread_index, workspace, n_applied, n_batch_rows
                )
        elif thread_index == 0:
            batch_order = get_pointer(inputs.order, n_applied * batch_size)
            for b in scalar_range(0, n_batch_rows, 1):
                get_pointer(inputs.raw_scores, 0)[batch_order[b]] = workspace.gradients[b]
        n_applied += 1
        if n_applied == segment_stop:
            n_long_waits = 0
            for other_thread in scalar_range(0, len(shared.thread_part_bounds) - 1, 1):
                if get_signal(shared, other_thread, segment_stop - 1)[STOP_BATCH] == segment_stop:
                    return min(segment_stop * batch_size, n_rows)
    return n_rows
