"""The receivers of training events: an observer, and the user's callbacks."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.target import Target
from fieldwise.errors import FieldwiseError, quote_value
from fieldwise.training.metrics import Record

Callback = Callable[[Record], object]  # Returns True to stop training.

# The steps of a later run follow a multiple of this, which exceeds every default epoch limit. So
# a step is the same epoch of the same run in any two fits, however long their earlier runs were.
RUN_STEP_STRIDE = 100


class Observer:
    """Ignores every event. Subclasses override the events that they report."""

    has_callbacks = False  # If True, the metrics of each epoch are needed as it ends.
    is_stop_requested = False  # Read after `on_epoch_end`. If True, no other epoch may follow.
    last_step = 0  # Of the latest call of the callbacks.

    @property
    def without_callbacks(self) -> "Observer":
        return self

    def on_progress(self, task: str, done: float, total: float | None) -> None:
        """`done` units of `task` are complete, out of `total` if that is known."""

    def on_encoder_built(self, encoder: Encoder, target: Target) -> None:
        pass

    def on_settings_chosen(self, choices: Record) -> None:
        pass

    def on_message(self, text: str) -> None:
        pass

    def on_epoch_end(self, record: Record) -> None:
        """`record` has the epoch's number, its duration in seconds and its metrics."""

    def on_run_selected(self, best_record: Record) -> None:
        """A search has replaced the reported run by one whose best epoch has `best_record`."""

    def summarize_steps(self) -> Record:
        """Return the entries of `Model.training` from which an update continues the steps."""
        return {"last_step": self.last_step} if self.last_step else {}


def _round_up_to_stride(step: int) -> int:
    return math.ceil(step / RUN_STEP_STRIDE) * RUN_STEP_STRIDE


class _CallbackObserver(Observer):
    """Forwards every event to `observer`, and each epoch to `callbacks` too."""

    has_callbacks = True

    def __init__(self, observer: Observer, callbacks: Sequence[Callback], last_step: int) -> None:
        self._observer = observer
        self._callbacks = callbacks
        self._step_offset = self.last_step = last_step

    @property
    def without_callbacks(self) -> Observer:
        return self._observer

    def on_progress(self, task: str, done: float, total: float | None) -> None:
        self._observer.on_progress(task, done, total)

    def on_encoder_built(self, encoder: Encoder, target: Target) -> None:
        self._observer.on_encoder_built(encoder, target)

    def on_settings_chosen(self, choices: Record) -> None:
        self._observer.on_settings_chosen(choices)

    def on_message(self, text: str) -> None:
        self._observer.on_message(text)

    def on_epoch_end(self, record: Record) -> None:
        self._observer.on_epoch_end(record)
        if self._step_offset + record["epoch"] <= self.last_step:  # A retry after divergence.
            self._step_offset = _round_up_to_stride(self.last_step)
        self._run_callbacks(self._step_offset + record["epoch"], record)

    def on_run_selected(self, best_record: Record) -> None:
        self._run_callbacks(_round_up_to_stride(self.last_step) + 1, best_record)

    def _run_callbacks(self, step: int, record: Record) -> None:
        self.last_step = step
        values = {name: math.nan if value is None else value for name, value in record.items()}
        for callback in self._callbacks:
            result = callback({"step": step, **values})
            # Not any truthy result: a logging call may return a handle or a character count.
            self.is_stop_requested |= result is True or result is np.True_


def attach_callbacks(
    observer: Observer | None,
    callbacks: Sequence[Callback] | None,
    previous_training: Record | None = None,
) -> Observer:
    """Return an observer that also calls `callbacks`. An update passes its model's `training`."""
    observer = observer or Observer()
    if callbacks is None:
        return observer
    if not isinstance(callbacks, (list, tuple)) or not all(map(callable, callbacks)):
        raise FieldwiseError(
            f"`callbacks` is {quote_value(callbacks)}. Pass a list of functions, each of which "
            "takes a dict of one epoch's metrics."
        )
    last_step = 0 if previous_training is None else _find_step_before_update(previous_training)
    return _CallbackObserver(observer, callbacks, last_step) if callbacks else observer


def _find_step_before_update(training: Record) -> int:
    """Consecutive updates count as one run, which follows the runs of the first fit."""
    n_updates = int(training.get("updates", 0))
    last_step = int(training.get("last_step", RUN_STEP_STRIDE + n_updates))
    return last_step if n_updates else _round_up_to_stride(last_step)
