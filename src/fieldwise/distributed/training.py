"""Train on a Ray cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fieldwise.data.base.batch import Source
from fieldwise.data.profiling.profile import Profile, read_first_batch
from fieldwise.data.spec import DataSpec
from fieldwise.distributed.cluster import choose_worker_threads, connect, unwrap_task_errors
from fieldwise.distributed.inputs.blocks import shard_data
from fieldwise.distributed.inputs.stored_files import ReadRequest
from fieldwise.distributed.pipeline import (
    check_distributable,
    check_distributable_update,
    train_on_workers,
    update_on_workers,
)
from fieldwise.distributed.ray_workers import RayWorkerGroup
from fieldwise.model.model import Model
from fieldwise.system import count_usable_cores
from fieldwise.training.base.observer import Observer
from fieldwise.training.preparation.request import TrainingRequest, list_unused_columns
from fieldwise.training.settings import Settings


@contextmanager
def _start_run(
    data: Any,
    spec: DataSpec,
    settings: Settings,
    valid: Any,
    observer: Observer | None,
    workers: int,
    address: str | None,
    read_request: ReadRequest,
) -> Iterator[tuple[TrainingRequest, Sequence[Source], RayWorkerGroup]]:
    """Connect to the cluster, and read the rows into its object store."""
    observer = observer or Observer()
    local_cpus = max(count_usable_cores(), workers * max(settings.threads or 1, 1))
    with connect(address, local_cpus), unwrap_task_errors():
        threads = choose_worker_threads(workers, settings.threads)
        validation_source = None
        if valid is not None:
            validation_request = ReadRequest(threads, keeps_records=True, includes_outer_keys=True)
            validation_source = shard_data(valid, 1, validation_request)[0]
            read_first_batch(validation_source)  # Fail before the pass over the training data.
        read_request = read_request._replace(
            threads=threads, on_rows=partial(observer.on_progress, "Storing", total=None)
        )
        source, shards = shard_data(data, workers, read_request)
        settings = replace(settings, threads=threads)
        request = TrainingRequest(source, validation_source, spec, settings, observer)
        worker_group = RayWorkerGroup(threads)
        try:
            yield request, shards, worker_group
        finally:
            worker_group.stop_workers()


def fit(
    data: Any,
    spec: DataSpec | None = None,
    settings: Settings | None = None,
    valid: Any = None,
    observer: Observer | None = None,
    *,
    workers: int,
    address: str | None = None,
) -> Model:
    """Train a new model on Ray workers.

    Parameters
    ----------
    data : path, list of paths, frame, stream or ray.data.Dataset
        The rows, with the label as a column. Every node must be able to read the paths.
    spec : DataSpec, optional
        The label and the roles of the columns.
    settings : Settings, optional
        The options of training. `settings.threads` is the CPU count of each worker.
    valid : same types as `data`, optional
        Validation rows.
    observer : Observer, optional
        Receives progress and each epoch's metrics.
    workers : int
        The number of workers.
    address : str, optional
        The cluster to join, as for `connect`.

    Examples
    --------
    >>> from fieldwise import Settings, distributed
    >>> from fieldwise.datasets import make_clicks
    >>> clicks = make_clicks(200, fields=2, largest=10)
    >>> model = distributed.fit(clicks, settings=Settings(max_epochs=1), workers=1)
    >>> model.training["workers"]
    1
    """
    spec = spec or DataSpec()
    settings = settings or Settings()
    check_distributable(workers, spec, settings, valid is not None)
    read_request = ReadRequest(
        unused_columns=list_unused_columns(spec), check_first_batch=partial(Profile, spec=spec)
    )
    with _start_run(data, spec, settings, valid, observer, workers, address, read_request) as run:
        return train_on_workers(*run)


def update(
    model: Model,
    data: Any,
    spec: DataSpec | None = None,
    settings: Settings | None = None,
    valid: Any = None,
    observer: Observer | None = None,
    *,
    workers: int,
    address: str | None = None,
) -> Model:
    """Return a new model that is also trained on `data`, as in a local update, on Ray workers.

    Parameters
    ----------
    model : Model
        The model to continue training, which is not modified. It may come from a local fit.
    data : path, list of paths, frame, stream or ray.data.Dataset
        The rows, with the label as a column. Every node must be able to read the paths.
    spec : DataSpec, optional
        The label and the roles of the columns.
    settings : Settings, optional
        The options of training. `settings.threads` is the CPU count of each worker.
    valid : same types as `data`, optional
        Validation rows.
    observer : Observer, optional
        Receives progress and each epoch's metrics.
    workers : int
        The number of workers.
    address : str, optional
        The cluster to join, as for `connect`.

    Examples
    --------
    >>> from fieldwise import Settings, distributed, fit
    >>> from fieldwise.datasets import make_clicks
    >>> clicks = make_clicks(200, fields=2, largest=10)
    >>> model = fit(clicks[:100], settings=Settings(solver="sgd"))
    >>> distributed.update(model, clicks[100:], workers=1).training["updates"]
    1
    """
    spec = spec or DataSpec()
    settings = settings or Settings()
    check_distributable_update(model, workers, spec, settings, valid is not None)
    read_request = ReadRequest(includes_outer_keys=True, check_first_batch=model.encoder.encode)
    with _start_run(data, spec, settings, valid, observer, workers, address, read_request) as run:
        return update_on_workers(model, *run)
