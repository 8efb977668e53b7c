"""The exchange of partial scores between the threads of the SGD kernel.

Partial scores go through a ring buffer with a slot for each batch in flight. Each thread also has
a *signal* for each slot, through which it announces that the slot's partial scores are ready.
"""

from typing import NamedTuple

from fieldwise.arrays import Float32Array3D, Int64Array, Int64Array2D
from fieldwise.kernels.base.jit import inline
from fieldwise.kernels.base.layout import CACHE_LINE_FLOATS
from fieldwise.kernels.base.loops import scalar_range
from fieldwise.kernels.base.simd import (
    Pointer,
    get_pointer,
    load_acquire,
    prefetch,
    prefetch_for_write,
    yield_thread,
)

RING_SLOTS = 4  # Batches in flight: a thread is at most two batches ahead of another.
SIGNAL_STRIDE = 16  # Elements of a signal. Two cache lines apart, signals avoid false sharing.

# The elements of a signal.
SCORED_BATCHES = 0  # The number of batches that the thread has scored.
STOP_BATCH = 1  # The number of batches after which the thread asks all threads to return.


class ThreadSharedState(NamedTuple):
    """The assignment of tiles to threads, and the buffers through which threads communicate."""

    tiles: Int64Array2D  # (n_tiles, 2)
    part_bounds: Int64Array  # (n_parts + 1,): the bounds of each part's tiles.
    thread_part_bounds: Int64Array  # (n_threads + 1,): the bounds of each thread's parts.
    batch_size: int
    max_spins: int  # Polls of other threads' signals before a waiting thread yields its core.
    partial_scores: Float32Array3D  # (RING_SLOTS, n_parts, batch_size padded to whole vectors)
    signals: Int64Array  # (n_threads * RING_SLOTS * SIGNAL_STRIDE,)


@inline
def get_signal(shared: ThreadSharedState, thread_index: int, batch_index: int) -> Pointer:
    signal_index = RING_SLOTS * thread_index + batch_index % RING_SLOTS
    return get_pointer(shared.signals, SIGNAL_STRIDE * signal_index)


@inline
def prefetch_slot_for_write(shared: ThreadSharedState, thread_index: int, batch_index: int) -> None:
    """Request ownership of the cache lines that this thread will write for a batch."""
    part_stride = shared.partial_scores.shape[2]
    slot_start = batch_index % RING_SLOTS * shared.partial_scores.shape[1]  # In parts.
    start = shared.thread_part_bounds[thread_index] * part_stride
    stop = shared.thread_part_bounds[thread_index + 1] * part_stride
    for offset in scalar_range(start, stop, CACHE_LINE_FLOATS):
        prefetch_for_write(shared.partial_scores, slot_start * part_stride + offset)
    prefetch_for_write(get_signal(shared, thread_index, batch_index), 0)


@inline
def prefetch_slot_for_read(shared: ThreadSharedState, batch_index: int) -> None:
    """Prefetch the signals and partial scores of all threads for a batch."""
    slot_size = shared.partial_scores.shape[1] * shared.partial_scores.shape[2]
    for thread_index in scalar_range(0, len(shared.thread_part_bounds) - 1, 1):
        prefetch(get_signal(shared, thread_index, batch_index), 0)
    for offset in scalar_range(0, slot_size, CACHE_LINE_FLOATS):
        prefetch(shared.partial_scores, batch_index % RING_SLOTS * slot_size + offset)


@inline
def wait_for_partial_scores(shared: ThreadSharedState, batch_index: int) -> int:
    """Spin until every thread has scored a batch. Return 1 if that exceeded `max_spins`, or 0."""
    n_spins = 0
    for thread_index in scalar_range(0, len(shared.thread_part_bounds) - 1, 1):
        while (
            load_acquire(get_signal(shared, thread_index, batch_index), SCORED_BATCHES)
            <= batch_index
        ):
            n_spins += 1
            if n_spins > shared.max_spins:
                yield_thread()
    return int(n_spins > shared.max_spins)
