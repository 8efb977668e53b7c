"""The CPU backend: runs the SGD kernels on threads, and partitions the factor table among them."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fieldwise.arrays import Float32Array, Int64Array, Tensors
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.kernels.base import layout
from fieldwise.kernels.scoring.pooling import TableView
from fieldwise.kernels.solvers.sgd import SEGMENT_BATCHES, run_sgd_steps
from fieldwise.kernels.solvers.shrinkage import (
    SmoothingInputs,
    shrink_and_average_factors,
    shrink_and_average_linear,
    smooth_chains,
)
from fieldwise.kernels.solvers.synchronization import RING_SLOTS, SIGNAL_STRIDE, ThreadSharedState
from fieldwise.kernels.solvers.workspace import (
    PIPELINE_DEPTH,
    POOLED_BATCHES,
    StepInputs,
    ThreadWorkspace,
)
from fieldwise.model.parameters import MAX_FLOATS_PER_CALL
from fieldwise.training.base.backend import SharedWeights, ShrinkageInputs, ShrinkageResult

Result = TypeVar("Result")

BATCH_FLOATS = 24_000  # Read by one batch: enough to hide an exchange, few enough for the L2 cache.
MAX_BATCH_SIZE = 32  # Bounds the staleness of scores, which are computed one batch early.
MIN_PARALLEL_STEP_FLOATS = MAX_FLOATS_PER_CALL // 16  # Less work does not repay a repartition.
MIN_PARALLEL_SHRINK_FLOATS = MAX_FLOATS_PER_CALL // 128  # Less work does not repay waking threads.
MAX_SPINS = 20_000  # Several microseconds of polling, which is longer than a batch takes.
MIN_CPU_UTILIZATION = 0.75  # A thread with less CPU time per wall time is sharing its core.
MIN_MEASURED_SECONDS = 0.01  # The CPU utilization of a shorter call is too noisy to act on.
MAX_CONTENDED_CALLS = 3  # Consecutive calls that halve the thread count. One may be transient.
INITIAL_BACKOFF_SECONDS = 1.0  # Before more threads are tried again. It doubles each time.
ABORT_SIGNAL = 2**62  # Exceeds any batch count, so no thread waits for a signal with this value.
PAGE_BYTES = 4096  # Hardware prefetchers do not cross a page boundary.


class _ThreadResult(NamedTuple):
    n_rows: int
    cpu_seconds: float


class CpuBackend:
    """The `Backend` for the CPU.

    The result does not depend on the number of threads. The backend therefore reduces that number
    when other processes occupy its cores, where threads that wait for each other would be slower
    than one thread.
    """

    def __init__(self, weights: SharedWeights, threads: int) -> None:
        current = weights.current
        self.threads = threads
        self.padded_factors = layout.pad_factor_count(current.n_factors)
        self.weights = weights
        self._n_fields = current.n_fields
        self._stride = current.table.shape[1]
        self._tiles = layout.list_tiles(current.n_fields)
        self._part_bounds = layout.split_tiles(self._tiles)
        self._n_parts = len(self._part_bounds) - 1
        # An entry reads its table row, and the cache line of its linear weight.
        self._floats_per_entry = self._stride + layout.CACHE_LINE_FLOATS
        self._floats_per_dense_row = current.n_fields * self._floats_per_entry
        self.batch_size = int(
            np.clip(BATCH_FLOATS // self._floats_per_dense_row, 1, MAX_BATCH_SIZE)
        )
        self.max_threads = min(threads, self._n_parts) if self.padded_factors else 1
        self.partitions = self._compute_partitions(n_threads=1)  # One for each active thread.
        self.peak_threads = 0  # The most threads that have run steps concurrently so far.
        self._workspaces: list[ThreadWorkspace] = []
        self._pool: ThreadPoolExecutor | None = None
        self._n_contended_calls = 0
        self._backoff_seconds = INITIAL_BACKOFF_SECONDS
        self._backoff_deadline = 0.0

    @contextmanager
    def epoch_context(self) -> Iterator[None]:
        """Keep a thread pool for one epoch. Its threads would not survive a later fork."""
        with ThreadPoolExecutor(self.max_threads) as self._pool:
            yield

    @contextmanager
    def host_layout(self) -> Iterator[None]:
        self.repartition_table(n_threads=1)
        yield

    def export_state(self) -> Tensors:
        return {}

    def import_state(self, tensors: Tensors) -> None:
        pass

    def iter_shuffled_windows(
        self, store: ExampleStore, rng: np.random.Generator
    ) -> Iterator[tuple[Examples, Int64Array]]:
        return store.iter_shuffled_windows(rng)

    def run_steps(self, rows: Rows, inputs: StepInputs, on_rows: Callable[[int], None]) -> None:
        """Take a step for each row of `inputs.order`, in kernel calls short enough for Ctrl-C."""
        n_rows = len(inputs.order)
        max_row_length = rows.max_row_length
        floats_per_row = len(rows.arrays.features) / len(rows) * self._floats_per_entry
        is_parallel = n_rows * floats_per_row > MIN_PARALLEL_STEP_FLOATS
        # A call has whole segments, so that the result does not depend on where calls end.
        segment_rows = SEGMENT_BATCHES * self.batch_size
        max_call_rows = MAX_FLOATS_PER_CALL / max(floats_per_row, self._floats_per_dense_row)
        call_rows_per_thread = max(1, int(max_call_rows / segment_rows)) * segment_rows
        for workspace in self._workspaces[1:]:
            workspace.linear[:] = self.weights.linear

        start = 0
        while start < n_rows:
            if is_parallel and time.monotonic() >= self._backoff_deadline:
                self.repartition_table(self.max_threads)
            n_threads = len(self.partitions)
            if not self._workspaces or self._workspaces[0].step_sizes.shape[2] < max_row_length:
                self._workspaces = [
                    self._create_workspace(thread_index, max_row_length)
                    for thread_index in range(n_threads)
                ]
            order = inputs.order[start : start + call_rows_per_thread * n_threads]
            n_processed = self._call_sgd_kernel(rows, inputs._replace(order=order))
            self.peak_threads = max(self.peak_threads, n_threads)
            start += n_processed
            on_rows(n_processed)

    def shrink_and_average(self, inputs: ShrinkageInputs) -> ShrinkageResult:
        step_sizes = np.empty_like(inputs.prior_fractions)
        is_linear_bounded = shrink_and_average_linear(
            inputs.features,
            inputs.prior_fractions * np.float32(inputs.epoch_fraction),
            inputs.linear_penalty,
            inputs.averaging_weight,
            self.weights.linear,
            self.weights.average.linear,
            step_sizes,
        )
        squared_norms = np.zeros_like(inputs.penalties)
        if self.padded_factors:
            rates = step_sizes * np.float32(inputs.factor_rate)
            squared_norms = self._shrink_factors(inputs, rates)
        return ShrinkageResult(squared_norms, is_linear_bounded)

    def _shrink_factors(self, inputs: ShrinkageInputs, rates: Float32Array) -> Float32Array:
        """Shrink and average the factors. Return their weighted squared norms by field pair.

        Here threads divide the work by field, not by partition: the average is in the host layout,
        where the slices of different partitions are adjacent.
        """
        n_fields = self._n_fields
        partitions = np.stack(self.partitions)
        weighted_squares = np.zeros((n_fields, n_fields * self.padded_factors), np.float32)

        def shrink_range(start: int, stop: int) -> None:
            shrink_and_average_factors(
                table=self.weights.current.table,
                partitions=partitions,
                padded_factors=self.padded_factors,
                features=inputs.features[start:stop],
                fields=inputs.fields[start:stop],
                rates=rates[start:stop],
                row_fractions=inputs.row_fractions[start:stop],
                penalties=inputs.penalties,
                averaging_weight=inputs.averaging_weight,
                average_table=self.weights.average.table,
                weighted_squares=weighted_squares,
            )

        fields = inputs.fields
        if len(fields) * self._stride < MIN_PARALLEL_SHRINK_FLOATS:
            shrink_range(0, len(fields))
        else:
            field_bounds = np.searchsorted(fields, np.arange(n_fields + 1, dtype=fields.dtype))
            even_bounds = np.linspace(0, len(fields), len(partitions) + 1)
            bounds = field_bounds[np.abs(field_bounds[:, None] - even_bounds).argmin(axis=0)]
            self._run_on_threads(lambda i: shrink_range(bounds[i], bounds[i + 1]))
        return weighted_squares.reshape(n_fields, n_fields, -1).sum(axis=2)

    def smooth_factors(self, inputs: SmoothingInputs) -> None:
        table = self.weights.current.table
        smooth_chains(table, np.stack(self.partitions), self.padded_factors, inputs)

    def repartition_table(self, n_threads: int) -> None:
        """Rearrange the factor table in place for `n_threads`. One thread has the host layout."""
        if n_threads == len(self.partitions):
            return
        new_partitions = self._compute_partitions(n_threads)
        max_field_size = np.diff(self.weights.field_bounds).max()
        buffer = np.empty((max_field_size, self._stride), np.float32)
        for f in range(self._n_fields):
            for columns, storage in self._iter_field_slices(self.partitions, f):
                buffer[: len(storage), columns] = storage
            for columns, storage in self._iter_field_slices(new_partitions, f):
                storage[:] = buffer[: len(storage), columns]
        self.partitions = new_partitions
        self._workspaces = []

    def _assign_parts(self, n_threads: int) -> Int64Array:
        """Return the bounds of each thread's parts."""
        return np.arange(n_threads + 1) * self._n_parts // n_threads

    def _compute_partitions(self, n_threads: int) -> list[Int64Array]:
        tile_bounds = self._part_bounds[self._assign_parts(n_threads)]
        n_factors = self.weights.current.n_factors
        return [
            layout.compute_partition(tiles, self._n_fields, n_factors, self.weights.field_bounds)
            for tiles in np.split(self._tiles, tile_bounds[1:-1])
        ]

    def _iter_field_slices(
        self, partitions: list[Int64Array], f: int
    ) -> Iterator[tuple[slice, Float32Array]]:
        """Yield each partition's columns of the table rows of field `f`, and a view of them."""
        first_feature, feature_stop = self.weights.field_bounds[f : f + 2]
        n_features = feature_stop - first_feature
        flat_table = self.weights.current.table.reshape(-1)
        for partition in partitions:
            if partition[f, layout.PARTNER_STOP]:
                width = partition[f, layout.ROW_STRIDE]
                first_column = partition[f, layout.PARTNER_START] * self.padded_factors
                start = partition[f, layout.BASE_OFFSET] + first_feature * width + first_column
                storage = flat_table[start : start + n_features * width].reshape(n_features, width)
                yield slice(first_column, first_column + width), storage

    def _create_workspace(self, thread_index: int, max_row_length: int) -> ThreadWorkspace:
        batch_size = self.batch_size
        n_slots = PIPELINE_DEPTH * batch_size
        padded_fields = layout.round_up(self._n_fields, layout.BLOCK_FIELDS)
        max_entries = max(max_row_length, padded_fields)
        scratch = layout.allocate_aligned_zeros(
            POOLED_BATCHES * batch_size + 2, self._n_fields, self._stride
        )
        zeros_address = scratch[-2].ctypes.data
        linear = self.weights.linear
        return ThreadWorkspace(
            linear=linear.copy() if thread_index else linear,
            entry_bounds=_allocate_isolated((n_slots, 2), 0, np.int64),
            labels=_allocate_isolated((n_slots + layout.VECTOR_LANES,), 1, np.float32),
            sample_weights=_allocate_isolated((n_slots + layout.VECTOR_LANES,), 1, np.float32),
            score_offsets=_allocate_isolated((n_slots + layout.VECTOR_LANES,), 0, np.float32),
            gradients=_allocate_isolated((batch_size + layout.VECTOR_LANES,), 1, np.float32),
            row_addresses=_allocate_isolated((n_slots + 1, padded_fields), zeros_address, np.intp),
            scratch=scratch,
            step_sizes=_allocate_isolated((2, batch_size, max_entries), 0, np.float32),
            field_values=_allocate_isolated((padded_fields,), 0, np.float32),
        )

    def _create_shared_state(self, n_threads: int) -> ThreadSharedState:
        padded_batch_size = layout.round_up(self.batch_size, layout.VECTOR_LANES)
        return ThreadSharedState(
            tiles=self._tiles,
            part_bounds=self._part_bounds,
            thread_part_bounds=self._assign_parts(n_threads),
            batch_size=self.batch_size,
            max_spins=MAX_SPINS * max(1, self._floats_per_dense_row // BATCH_FLOATS),
            partial_scores=layout.allocate_aligned_zeros(
                RING_SLOTS, self._n_parts, padded_batch_size
            ),
            signals=np.zeros(SIGNAL_STRIDE * RING_SLOTS * n_threads, np.int64),
        )

    def _call_sgd_kernel(self, rows: Rows, inputs: StepInputs) -> int:
        """Call the kernel once on every thread. Return the number of rows processed."""
        n_threads = len(self.partitions)
        shared = self._create_shared_state(n_threads)
        table = self.weights.current.table

        def run_thread(thread_index: int, inputs: StepInputs = inputs) -> _ThreadResult:
            view = TableView(
                table, self._n_fields, self.padded_factors, self.partitions[thread_index]
            )
            workspace = self._workspaces[thread_index]
            cpu_start = time.thread_time()
            workspace.sample_weights.fill(1)  # The kernel writes none for unweighted rows.
            workspace.score_offsets.fill(0)
            n_rows = run_sgd_steps(rows.arrays, inputs, view, shared, thread_index, workspace)
            return _ThreadResult(int(n_rows), time.thread_time() - cpu_start)

        if n_threads == 1:
            return run_thread(0).n_rows
        run_thread(0, inputs._replace(order=inputs.order[:0]))  # Compile before any thread spins.
        wall_start = time.perf_counter()
        results = self._run_on_threads(run_thread, abort=lambda: shared.signals.fill(ABORT_SIGNAL))
        wall_seconds = time.perf_counter() - wall_start
        n_processed = results[0].n_rows
        is_starved = (
            wall_seconds > MIN_MEASURED_SECONDS
            and min(result.cpu_seconds for result in results) < MIN_CPU_UTILIZATION * wall_seconds
        )
        self._adapt_thread_count(is_contended=is_starved or n_processed < len(inputs.order))
        return n_processed

    def _adapt_thread_count(self, *, is_contended: bool) -> None:
        """Halve the thread count after consecutive contended calls, with exponential backoff."""
        self._n_contended_calls = self._n_contended_calls + 1 if is_contended else 0
        if self._n_contended_calls >= MAX_CONTENDED_CALLS:
            self.repartition_table(len(self.partitions) // 2)
            self._n_contended_calls = 0
            self._backoff_deadline = time.monotonic() + self._backoff_seconds
            self._backoff_seconds *= 2

    def _run_on_threads(
        self, task: Callable[[int], Result], abort: Callable[[], None] = lambda: None
    ) -> list[Result]:
        """Run `task(thread_index)` concurrently for every partition.

        After an exception, `abort` must release any task that is waiting for another.
        """
        thread_indices = range(len(self.partitions))
        if len(thread_indices) == 1 or self._pool is None:
            return [task(thread_index) for thread_index in thread_indices]

        def migrate_and_run(thread_index: int) -> Result:
            migrate_to_core(thread_index)
            return task(thread_index)

        try:
            futures = [self._pool.submit(migrate_and_run, index) for index in thread_indices]
            return [future.result() for future in futures]
        except BaseException:
            abort()
            raise


def migrate_to_core(thread_index: int) -> None:
    """Move the calling thread to a core chosen by `thread_index`, without pinning it there.

    The scheduler tends to leave new threads on one core for longer than a kernel call lasts.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, {cores[(os.getpid() + thread_index) % len(cores)]})
            os.sched_setaffinity(0, cores)


def _allocate_isolated(shape: tuple[int, ...], fill_value: int, dtype: DTypeLike) -> NDArray[Any]:
    """Allocate an array that shares no page with other data, so no other core prefetches it."""
    margin = PAGE_BYTES // np.dtype(dtype).itemsize
    array = np.empty(math.prod(shape) + 2 * margin, dtype)[margin:-margin].reshape(shape)
    array[:] = fill_value
    return array
