"""Format tables and metrics as text, and print training progress to standard error."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.target import Target
from fieldwise.errors import quote_value
from fieldwise.kernels.base.jit import notify_on_first_compile
from fieldwise.losses import EPOCH_METRICS
from fieldwise.terminal import escape_control_characters
from fieldwise.training.base.observer import Observer
from fieldwise.training.metrics import Record

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

METRIC_DISPLAY_NAMES = dict(EPOCH_METRICS)
MAX_LISTED_TRANSFORMS = 60  # About one screen. `fieldwise info` lists all of them.


def format_printable(value: object) -> str:
    """Format `value` for display, escaping control characters that a terminal would interpret."""
    if isinstance(value, float):
        return f"{value:.5g}"
    if value is None:
        return "-"
    text = f"{value:,}" if type(value) is int else str(value)
    return text if text.isprintable() else repr(text)[1:-1]


def format_table(rows: list[Record]) -> str:
    """Format `rows` as aligned columns, headed by their keys. Numbers are right-aligned."""
    columns = []
    for key in dict.fromkeys(key for row in rows for key in row):
        cells = [key, *(format_printable(row.get(key)) for row in rows)]
        width = max(map(len, cells))
        has_text = any(isinstance(row.get(key), str) for row in rows)
        justify = str.ljust if has_text else str.rjust
        columns.append([justify(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def format_key_values(record: Record) -> str:
    """Format `record` with one line for each key, and the values aligned."""
    key_width = max(map(len, record))
    return "\n".join(
        f"{format_printable(key):{key_width}}  {format_printable(value)}"
        for key, value in record.items()
    )


def format_metrics(record: Record) -> str:
    """Format the epoch metrics that `record` has, on one line."""
    return "  ".join(
        f"{display_name} {record[metric]:.5f}"
        for metric, display_name in METRIC_DISPLAY_NAMES.items()
        if record.get(metric) is not None
    )


def print_status(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def print_positive_label(target: Target) -> None:
    """Print the label whose probability the model predicts, if there is one."""
    if target.threshold is not None:
        print_status(f"The positive label is above {target.threshold:g}.")
    elif target.loss.is_classification and not target.impressions:
        print_status(f"The positive label is {quote_value(target.classes[1])}.")


def report_compilation() -> AbstractContextManager[None]:
    """Return a context that prints a notice when the first kernel starts to compile."""
    return notify_on_first_compile(
        lambda: print_status("Compiling for this CPU. This takes some seconds, once.")
    )


class ConsoleObserver(Observer):
    """Prints the transforms, the settings and each epoch, and updates `progress_bar` if given."""

    def __init__(self, progress_bar: "Progress | None" = None) -> None:
        self._progress_bar = progress_bar
        self._task_id: TaskID | None = None
        self._task_name = ""

    def on_progress(self, task: str, done: float, total: float | None) -> None:
        if self._progress_bar is None:
            return
        if self._task_id is None or task != self._task_name:
            if self._task_id is not None:
                self._progress_bar.remove_task(self._task_id)
            self._task_id = self._progress_bar.add_task(task, total=total)
            self._task_name = task
        self._progress_bar.update(self._task_id, completed=done)

    def on_encoder_built(self, encoder: Encoder, target: Target) -> None:
        descriptions = encoder.describe()
        print_status(format_table(descriptions[:MAX_LISTED_TRANSFORMS]))
        n_omitted = len(descriptions) - MAX_LISTED_TRANSFORMS
        if n_omitted > 0:
            print_status(f"... and {n_omitted:,} more; `fieldwise info` lists them all.")
        print_positive_label(target)

    def on_settings_chosen(self, choices: Record) -> None:
        settings = ", ".join(f"{name} {format_printable(value)}" for name, value in choices.items())
        print_status(f"Training with {settings}.")

    def on_message(self, text: str) -> None:
        print_status(text)

    def on_epoch_end(self, record: Record) -> None:
        line = f"Epoch {record['epoch']:>2}  {record['seconds']:6.2f} s  {format_metrics(record)}"
        print_status(line.rstrip())


def _create_progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    return Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)


@contextmanager
def open_observer(verbose: bool | None = True) -> Iterator[Observer]:
    """Yield a `ConsoleObserver` if `verbose`, and otherwise a silent observer.

    With `verbose=None`, it prints only if standard error is a terminal.
    """
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    if not (is_terminal if verbose is None else verbose):
        yield Observer()
        return
    with ExitStack() as stack:
        stack.enter_context(report_compilation())
        progress_bar = stack.enter_context(_create_progress_bar()) if is_terminal else None
        yield ConsoleObserver(progress_bar)
