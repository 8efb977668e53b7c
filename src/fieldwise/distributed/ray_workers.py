"""Workers as Ray actors. Deltas pass from one to another through the object store."""

import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import ray
from ray import exceptions

from fieldwise.data.base.batch import Source
from fieldwise.distributed.cluster import choose_worker_threads
from fieldwise.distributed.worker import (
    CycleResult,
    ShardEncoder,
    ShardLoader,
    StaleWorkerError,
    T,
    Worker,
    WorkerState,
    transpose_deltas,
)
from fieldwise.errors import FieldwiseError, FieldwiseWarning
from fieldwise.training.crosses.encoded_shards import ShardConverter
from fieldwise.training.preparation.pipeline import TrainingData

MAX_RESTARTS = 10  # Of each actor: enough for preemptions, and finite for a repeating crash.
NODE_REPLACEMENT_TIMEOUT_SECONDS = 600  # An autoscaler takes minutes to start a node.


@contextmanager
def _translate_worker_failures(is_retried: bool) -> Iterator[None]:
    """Raise `StaleWorkerError` if Ray restarts the worker, and `FieldwiseError` if it is dead.

    Only a call that `is_retried` can tell the two apart. Any other fails in the same way for both.
    """
    try:
        yield
    except exceptions.RayError as error:
        cause: BaseException = error
        while isinstance(cause, exceptions.RayTaskError):
            cause = cause.cause
        if is_retried and isinstance(cause, exceptions.ActorDiedError):
            raise FieldwiseError(
                f"A worker died after {MAX_RESTARTS} restarts. Check that each node has this "
                "version of fieldwise, and memory for the model."
            ) from None
        if isinstance(cause, (StaleWorkerError, exceptions.RayError)):
            raise StaleWorkerError from None
        raise


def _call_stored_function(function_ref: Any, *arguments: Any) -> Any:
    # Kernels do not take the store's read-only arrays.
    return deepcopy(ray.get(function_ref))(*arguments)


def _store_function(function: Callable[..., T]) -> Callable[..., T]:
    """Put `function` in the object store. Return a small proxy that fetches it when called."""
    return partial(_call_stored_function, ray.put(function))


def _run_task(function: Callable[[Source], Any], source: Source) -> bytes:
    """Return the pickled result and warning messages, whose arrays are then writable.

    An iterator becomes a list. A `FieldwiseError` is returned as the result, as Ray adds a
    traceback to one that is raised.
    """
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", FieldwiseWarning)
        try:
            result = function(deepcopy(source))  # As in `_call_stored_function`.
            if isinstance(result, Iterator):
                result = list(result)
        except FieldwiseError as error:
            result = error
    messages = {
        str(warning.message) for warning in caught_warnings if warning.category is FieldwiseWarning
    }
    return pickle.dumps((result, messages))


class RayWorkerGroup:
    """Implements `WorkerGroup`, with `threads` CPUs for each actor."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._actors: list[Any] = []
        self._loaders: list[ShardLoader] = []
        self._cycle_refs: list[Any] = []  # One for each call of the last cycle.
        self._last_delta_refs: list[Any] = []  # Each worker's aggregate of the last round.

    def map_sources(
        self, function: Callable[[Source], T], sources: Sequence[Source]
    ) -> Iterator[T]:
        # Running actors are idle meanwhile, but may have reserved every CPU.
        n_cpus = 0 if self._actors else self._threads
        task = ray.remote(_run_task).options(num_cpus=n_cpus, scheduling_strategy="SPREAD")
        function = _store_function(function)
        refs = [task.remote(function, source) for source in sources]
        issued_messages: set[str] = set()
        while refs:
            result, messages = pickle.loads(ray.get(refs.pop(0)))
            if isinstance(result, FieldwiseError):
                raise result
            for message in sorted(messages - issued_messages):
                warnings.warn(message, FieldwiseWarning, stacklevel=2)
            issued_messages |= messages
            yield result

    def start_workers(self, shard_encoders: list[ShardEncoder]) -> None:
        generation = self._loaders[0].generation + 1 if self._loaders else 0
        self._loaders = [
            ShardLoader(_store_function(encode), generation) for encode in shard_encoders
        ]
        if self._actors:  # A new process would take seconds to load its modules and kernels.
            return
        actor_class = ray.remote(Worker).options(
            num_cpus=self._threads,
            max_restarts=MAX_RESTARTS,
            max_task_retries=-1,
            scheduling_strategy="SPREAD",
        )
        self._actors = [actor_class.remote(self._threads) for _ in shard_encoders]

    def stop_workers(self) -> None:
        for ref in self._cycle_refs:  # Otherwise Ray logs that it will retry them.
            ray.cancel(ref)
        for actor in self._actors:
            ray.kill(actor)
        self._actors = []
        self._cycle_refs = []
        self._last_delta_refs = []

    def add_converter(self, convert: ShardConverter) -> None:
        convert = _store_function(convert)
        self._loaders = [loader.add_converter(convert) for loader in self._loaders]

    def map_shards(self, function: Callable[[TrainingData], T]) -> Iterator[T]:
        function = _store_function(function)
        refs = [
            actor.call_on_shard.remote(loader, function)
            for actor, loader in zip(self._actors, self._loaders, strict=True)
        ]
        with _translate_worker_failures(is_retried=True):
            while refs:
                yield from deepcopy(ray.get(refs.pop(0)))

    def restore_state(self, state: WorkerState) -> None:
        self._last_delta_refs = []
        state_ref = ray.put(state)
        refs = [
            actor.restore_state.remote(loader, state_ref)
            for actor, loader in zip(self._actors, self._loaders, strict=True)
        ]
        while ray.wait(refs, num_returns=len(refs), timeout=NODE_REPLACEMENT_TIMEOUT_SECONDS)[1]:
            choose_worker_threads(len(refs), self._threads)  # Raises if a node was not replaced.
        with _translate_worker_failures(is_retried=True):
            ray.get(refs)

    def run_cycle(self, round_numbers: range) -> CycleResult:
        """Submit all rounds at once. Ray starts each call when its arguments are ready.

        No call may be retried: Ray would rebuild a lost node's results with calls that are queued
        behind the calls that wait for those results, which deadlocks.
        """
        n_workers = len(self._actors)
        round_refs = []
        byte_count_refs = []
        self._cycle_refs = []
        for number in round_numbers:
            sent_refs = [
                actor.compute_deltas.options(num_returns=n_workers, max_task_retries=0).remote(
                    number, *self._last_delta_refs
                )
                for actor in self._actors
            ]
            refs_by_aggregator = transpose_deltas(sent_refs)
            result_refs = [
                actor.aggregate_deltas.options(num_returns=2, max_task_retries=0).remote(
                    number, *refs
                )
                for actor, refs in zip(self._actors, refs_by_aggregator, strict=True)
            ]
            self._last_delta_refs = [delta_ref for delta_ref, _ in result_refs]
            round_refs.append(self._last_delta_refs)
            byte_count_refs += [byte_count_ref for _, byte_count_ref in result_refs]
            self._cycle_refs += [*refs_by_aggregator[0], *self._last_delta_refs]
        metric_refs = [
            actor.pop_progressive_metrics.options(max_task_retries=0).remote(round_numbers[-1])
            for actor in self._actors
        ]
        self._cycle_refs += metric_refs
        with _translate_worker_failures(is_retried=False):
            round_deltas = [ray.get(refs) for refs in round_refs]
            return CycleResult(
                list(round_deltas), sum(ray.get(byte_count_refs)), deepcopy(ray.get(metric_refs))
            )
