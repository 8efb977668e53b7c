"""The standard output of a command: escaped text, and a plain error if it cannot be written."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from functools import wraps
from typing import Any, TextIO

from fieldwise.cli.options import Command
from fieldwise.errors import FieldwiseError
from fieldwise.streams import is_standard_output, report_write_errors
from fieldwise.terminal import escape_control_characters


class _EscapingStream:
    """A proxy of a text stream. Tables bypass it through `buffer`, so that pipes get exact data."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with report_write_errors(None):
            self._stream.write(escape_control_characters(text))
        return len(text)

    def flush(self) -> None:
        with report_write_errors(None):
            self._stream.flush()


@contextmanager
def guard_standard_output() -> Iterator[None]:
    """Escape all text that the block prints to standard output, and flush it at the end."""
    if sys.stdout is None:  # The descriptor is closed.
        yield
        return
    stream = _EscapingStream(sys.stdout)
    try:
        with redirect_stdout(stream):
            yield
    finally:
        try:
            stream.flush()
        except FieldwiseError:
            with suppress(OSError):  # Python would flush an open stream at exit, and fail again.
                stream.close()
            raise


def separate_messages_from_output(command: Command) -> Command:
    """Make `command` print to standard error if its --output is standard output."""

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        output_path = arguments.get("output")
        is_shared = output_path is not None and is_standard_output(output_path)
        with redirect_stdout(_EscapingStream(sys.stderr)) if is_shared else nullcontext():
            command(**arguments)

    return run_command
