"""Join a Ray cluster, or start a private local one that only this process can use."""

import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from fieldwise.errors import FieldwiseError, quote_value
from fieldwise.system import count_usable_cores

TOKEN_BYTES = 32  # 256 random bits, which cannot be guessed.
# Node options that skip accelerator detection, which queries a cloud metadata service for TPUs.
NO_ACCELERATORS: Mapping[str, Any] = {"num_gpus": 0, "resources": {"TPU": 0}}


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables`. On exit, restore the whole environment, as Ray also writes to it."""
    original = dict(os.environ)
    try:
        os.environ.update(variables)
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def configure_private_nodes() -> Iterator[None]:
    """Make the nodes started in this context listen on loopback and require a new token.

    Nodes that are also given `NO_ACCELERATORS` contact no external service.
    """
    # Imported here, so that joining a cluster does not depend on Ray's private names.
    from fieldwise.distributed.ray_internals import (
        disable_dashboard_process,
        force_loopback_address,
        reload_authentication_settings,
    )

    variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(TOKEN_BYTES),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback for child processes, on Linux too.
    }
    try:
        with (
            _override_environment(variables),
            force_loopback_address(),
            disable_dashboard_process(),
        ):
            reload_authentication_settings()
            yield
    finally:
        reload_authentication_settings()  # From the restored environment.


def _start_local_cluster(cpus: int | None) -> None:
    ray.init(
        "local",
        num_cpus=cpus or count_usable_cores(),
        include_dashboard=False,
        logging_level=logging.ERROR,
        log_to_driver=False,
        **NO_ACCELERATORS,
    )


def _join_cluster(address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise FieldwiseError(
            f"Cannot join the Ray cluster at {quote_value(address)}: {cause}. Check the address, "
            "and that RAY_AUTH_MODE and RAY_AUTH_TOKEN have the same values as on the cluster."
        ) from None


def _check_connected_address(address: str | None) -> None:
    connected_address = ray.get_runtime_context().gcs_address
    if address not in (None, "auto", connected_address):
        raise FieldwiseError(
            f"address is {quote_value(address)}, but this process is connected to the Ray cluster "
            f"at {quote_value(connected_address)}. Omit the address, or call ray.shutdown() first."
        )


@contextmanager
def connect(address: str | None = None, cpus: int | None = None) -> Iterator[None]:
    """Return a context in which this process is connected to a Ray cluster.

    If the process is already connected, that connection is used and left open.

    Parameters
    ----------
    address : str, optional
        The cluster to join, or "auto". By default, a private local cluster is started.
    cpus : int, optional
        The CPUs of a local cluster. By default, the cores that the process may use.

    Examples
    --------
    >>> import ray
    >>> from fieldwise import distributed
    >>> with distributed.connect(cpus=2):
    ...     print(ray.is_initialized())
    True
    """
    if ray.is_initialized():
        _check_connected_address(address)
        yield
        return
    with ExitStack() as stack:
        if address in (None, "local"):
            stack.enter_context(configure_private_nodes())
            stack.callback(ray.shutdown)
            _start_local_cluster(cpus)
        else:
            stack.callback(ray.shutdown)
            _join_cluster(str(address))
        yield


def choose_worker_threads(n_workers: int, requested_threads: int | None) -> int:
    """Return the CPU count of each worker: `requested_threads`, or else the largest that fits.

    A worker's CPUs must be on one node. Raise `FieldwiseError` if `n_workers` do not fit.
    """
    node_cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    if requested_threads and requested_threads > 0:
        candidates = [requested_threads]
    else:
        candidates = list(range(max(node_cpus), 0, -1))
    for threads in candidates:
        if sum(cpus // threads for cpus in node_cpus) >= n_workers:
            return threads
    raise FieldwiseError(
        f"The Ray cluster has {sum(node_cpus)} CPUs, too few for {n_workers} workers of "
        f"{max(requested_threads or 1, 1)} each. Add nodes, or lower `workers` or `threads`."
    )


@contextmanager
def unwrap_task_errors() -> Iterator[None]:
    """Re-raise a task's `FieldwiseError`, `OSError` or `MemoryError` without Ray's traceback."""
    try:
        # One failure fails every task that is queued after it, and Ray would log each of them.
        with _override_environment({"RAY_IGNORE_UNHANDLED_ERRORS": "1"}):
            yield
    except ray.exceptions.RayTaskError as error:
        cause: BaseException = error
        while isinstance(cause, ray.exceptions.RayTaskError):
            cause = cause.cause
        if isinstance(cause, (FieldwiseError, OSError, MemoryError)):
            raise cause from None
        raise
