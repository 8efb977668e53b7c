"""Train a new model in this process."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from fieldwise.data.caching.source import release_on_error
from fieldwise.data.spec import DataSpec
from fieldwise.model.model import Model
from fieldwise.model.recorded_options import record_options
from fieldwise.training.base.observer import Callback, Observer, attach_callbacks
from fieldwise.training.driver import build_model
from fieldwise.training.positives.fit import fit_positives
from fieldwise.training.positives.options import check_no_catalogue
from fieldwise.training.positives.sampling import record_sampling
from fieldwise.training.preparation.loading import prepare_training_data
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.saved_metrics import record_validation_metrics
from fieldwise.training.search.selection import select_run
from fieldwise.training.search.strategy import can_change_structure
from fieldwise.training.settings import Settings

# These describe one input or one machine, and so say nothing about training the model again.
_UNRECORDED_OPTIONS = frozenset({
    "label", "weight", "impressions", "classes", "threads", "checkpoint", "checkpoint_seconds",
    "backend",
})  # fmt: skip


def fit(
    data: Any,
    spec: DataSpec | None = None,
    settings: Settings | None = None,
    valid: Any = None,
    observer: Observer | None = None,
    *,
    items: Any = None,
    callbacks: Sequence[Callback] | None = None,
) -> Model:
    """Train on a frame, on files or on a stream that has the label as one of its columns.

    Parameters
    ----------
    data : frame, path, URL, list of paths, or stream
        The training rows. With `spec.item_columns`, they are positives and need no label.
    spec : DataSpec, optional
        The label, and the roles and fields of the other columns. By default, they are inferred.
    settings : Settings, optional
        The solver and its hyperparameters. By default, they are chosen from the data.
    valid : frame, path, URL, list of paths, or stream, optional
        The validation rows, which are never learned from.
    observer : Observer, optional
        Receives the progress of training. By default, training is silent.
    items : frame or path, optional
        For a log of positives: a catalogue, which supplies the item columns that the rows lack.
    callbacks : list of callable, optional
        Each is called after an epoch, with a dict of `step`, `epoch`, `seconds` and the metrics.
        If one returns True, training stops. An exception propagates to the caller.

    Returns
    -------
    Model
        The model of the best epoch.

    Examples
    --------
    >>> import fieldwise
    >>> rows = {"site": ["news", "shop"] * 100, "label": [0, 1] * 100}
    >>> model = fieldwise.fit(rows, callbacks=[lambda metrics: metrics["epoch"] == 3])
    >>> len(model.training["history"])
    3
    >>> model.predict_one({"site": "shop"}) > 0.9
    True
    """
    observer = attach_callbacks(observer, callbacks)
    request = TrainingRequest.open(data, spec, settings, valid, observer)
    with release_on_error(request.source):
        model = _fit_model(request, items)
    model.training |= observer.summarize_steps()
    options = _collect_options(request.spec, request.settings)
    record_options(model, options, defaults=_collect_options(DataSpec(), Settings()))
    return model


def _collect_options(spec: DataSpec, settings: Settings) -> dict[str, Any]:
    return {
        field.name: getattr(options, field.name)
        for options in (spec, settings)
        for field in fields(options)
        if field.name not in _UNRECORDED_OPTIONS
    }


def _fit_model(request: TrainingRequest, items: Any) -> Model:
    if request.spec.item_columns:
        return fit_positives(request, items)
    check_no_catalogue(items)
    training_data = prepare_training_data(request, with_optional=can_change_structure(request))
    model = build_model(select_run(training_data, request), request.settings)
    record_sampling(model, request.source)
    return record_validation_metrics(model, request)
