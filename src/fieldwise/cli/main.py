"""The entry point: register the commands, and convert errors to one line and an exit status."""

import atexit
import gc
import os
import sys
import warnings
from typing import Annotated

import typer

from fieldwise.cli.compare import compare_models
from fieldwise.cli.compile import compile_ahead_of_time
from fieldwise.cli.demo import run_demo
from fieldwise.cli.evaluate import evaluate_model
from fieldwise.cli.export import export_model
from fieldwise.cli.flag_names import replace_parameters
from fieldwise.cli.import_model import import_model
from fieldwise.cli.info import describe_model
from fieldwise.cli.options import Command
from fieldwise.cli.predict import predict_rows
from fieldwise.cli.recommend import recommend_items
from fieldwise.cli.report import create_report
from fieldwise.cli.serve import serve_model
from fieldwise.cli.similar import list_similar_items
from fieldwise.cli.standard_output import guard_standard_output, separate_messages_from_output
from fieldwise.cli.train import train_model
from fieldwise.errors import PARAMETER_PATTERN, FieldwiseError, FieldwiseWarning
from fieldwise.terminal import escape_control_characters
from fieldwise.version import __version__

COMMANDS: dict[str, Command] = {  # In the order that --help lists them.
    "demo": run_demo,
    "train": train_model,
    "predict": predict_rows,
    "evaluate": evaluate_model,
    "info": describe_model,
    "compare": compare_models,
    "recommend": recommend_items,
    "similar": list_similar_items,
    "report": create_report,
    "serve": serve_model,
    "compile": compile_ahead_of_time,
    "export": export_model,
    "import": import_model,
}
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE, as a shell reports it.
GC_THRESHOLD = 20_000  # Allocations between collections. Importing Numba makes very many.


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Field-aware factorization machines, from a raw table to a served model."""


def build_app(command_name: str | None = None) -> typer.Typer:
    """Register only `command_name` if it exists, because Typer analyzes each command it has."""
    app = typer.Typer(
        callback=_declare_global_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for name, command in COMMANDS.items():
        if name == command_name or command_name not in COMMANDS:
            app.command(name)(separate_messages_from_output(command))
    return app


def _list_flags(app: typer.Typer) -> set[str]:
    commands = typer.main.get_command(app).commands.values()  # type: ignore[attr-defined]
    return {flag for command in commands for option in command.params for flag in option.opts}


def _format_message(prefix: str, message: object) -> str:
    text = f"{prefix}: {message}"
    if PARAMETER_PATTERN.search(text):
        command_flags = _list_flags(build_app(*sys.argv[1:2]))
        text = replace_parameters(text, command_flags, _list_flags(build_app()))
    return escape_control_characters(text)


def _configure_process() -> None:
    # Scanning Numba's objects for cycles, on import and at exit, takes a tenth of a short run.
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    warnings.simplefilter("always", FieldwiseWarning)
    shown_messages: set[str] = set()

    def format_warning(message: Warning | str, *_: object, **__: object) -> str:
        """Training may read the data again, and so repeat a warning."""
        text = "" if str(message) in shown_messages else _format_message("Warning", message) + "\n"
        shown_messages.add(str(message))
        return text

    warnings.formatwarning = format_warning
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")


def main() -> None:
    _configure_process()
    try:
        with guard_standard_output():
            build_app(*sys.argv[1:2])(prog_name="fieldwise")
    except BrokenPipeError:  # The consumer, such as `head`, has closed standard output.
        os._exit(EXIT_BROKEN_PIPE)
    except (FieldwiseError, OSError) as error:
        sys.exit(_format_message("Error", error))
    except MemoryError:
        sys.exit("Error: out of memory. Pass --max-memory, reduce --factors, or free memory.")
