"""A Sphinx extension that appends the public names to api.md, and the options to commands.md."""

import inspect
import pkgutil
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import typer.main

import fieldwise
from fieldwise.cli.main import build_app

# Classes that users get from a public function or from the manual, but that no `__all__` has.
OTHER_CLASSES = [
    "fieldwise.model.ranking.Catalogue",
    "fieldwise.data.encoding.encoder.Encoder",
    "fieldwise.data.readers.files.FileSource",
    "fieldwise.data.negatives.WithNegatives",
]
# Classes of which only these members are public.
ONLY_MEMBERS = {
    "Encoder": {"describe", "n_fields", "required_columns"},
    "FileSource": set(),
    "WithNegatives": set(),
    "DataSpec": set(),
    "Settings": set(),
}
# Members that have no underscore only because other modules of fieldwise call them.
INTERNAL_MEMBERS = {
    *("compute_raw_scores", "decomposer", "score_batches", "scorer"),  # Of `Model`.
    *("build_context_index", "build_selection", "rank", "rank_similar"),  # Of `Catalogue`.
    *("iter_result_frames", "iter_similar_frames"),
    *("extra_repr", "prepare_batch", "reset_buffers", "score_batch"),  # Of the PyTorch modules.
}


def list_public_names() -> dict[str, list[str]]:
    """Return the qualified names in each section: a module's `__all__`, or `OTHER_CLASSES`."""
    packages = [module.name for module in pkgutil.iter_modules(fieldwise.__path__) if module.ispkg]
    modules = [fieldwise, *(import_module(f"fieldwise.{name}") for name in packages)]
    return {
        module.__name__: [f"{module.__name__}.{name}" for name in module.__all__]
        for module in modules
        if hasattr(module, "__all__")
    } | {"Other classes": OTHER_CLASSES}


def list_public_members(cls: type) -> list[str]:
    """Return the public methods and properties, except those that another library defines."""
    names = set()
    for name in dir(cls):
        member = getattr(cls, name, None)
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        is_public = name == "__call__" or not name.startswith("_")
        is_method = inspect.isfunction(function) or inspect.ismethod(function)
        if is_public and is_method and function.__module__.startswith("fieldwise"):
            names.add(name)
    return sorted(ONLY_MEMBERS.get(cls.__name__, names - INTERNAL_MEMBERS))


def _generate_api() -> Iterator[str]:
    for title, names in list_public_names().items():
        yield f"\n## {title}\n\n```{{eval-rst}}"
        for name in names:
            value = pkgutil.resolve_name(name)
            if not inspect.isclass(value):
                yield f".. autofunction:: {name}"
                continue
            yield f".. autoclass:: {name}\n"
            for member in list_public_members(value):
                directive = "automethod" if callable(getattr(value, member)) else "autoproperty"
                yield f"   .. {directive}:: {member}"
            yield ""
        yield "```"


def _generate_commands() -> Iterator[str]:
    commands = typer.main.get_command(build_app()).commands
    for name, command in commands.items():
        context = command.context_class(command, info_name=f"fieldwise {name}", terminal_width=80)
        yield f"\n## {name}\n\n```text\n{command.get_help(context)}\n```"


def _append_generated_text(_: Any, page_name: str, source: list[str]) -> None:
    if generate := {"api": _generate_api, "commands": _generate_commands}.get(page_name):
        source[0] += "\n".join(generate())


def setup(app: Any) -> None:
    app.connect("source-read", _append_generated_text)
