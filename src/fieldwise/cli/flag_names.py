"""Replace the Python parameters in a message with the flags of the command."""

import ast
import re
import shlex
from collections.abc import Collection
from typing import Any

from fieldwise.errors import PARAMETER_PATTERN

# Any other parameter has the flag of its own name.
_FLAGS_BY_PARAMETER = {
    "checkpoint_seconds": "--checkpoint-every",
    "columns": "--column",
    "crosses": "--cross",
    "fields": "--field",
    "k": "-k",
    "max_epochs": "--epochs",
    "n_factors": "--factors",
    "n_jobs": "--threads",
    "sample_negatives": "--negatives",
    "validation_fraction": "--valid-fraction",
}


def _format_flag(flag: str, value_text: str | None) -> str:
    try:
        value: Any = ast.literal_eval(value_text or "...")
    except (SyntaxError, ValueError):
        value = value_text
    if value is ... or value is True:
        return flag
    if value is None and flag == _FLAGS_BY_PARAMETER["crosses"]:
        return "--no-crosses"
    if isinstance(value, dict):
        arguments = [f"{key}={item}" for key, item in value.items()]
    elif isinstance(value, list):
        arguments = [",".join(map(str, members)) for members in value]
    else:
        arguments = [str(value)]
    return " ".join(f"{flag} {shlex.quote(argument)}" for argument in arguments)


def replace_parameters(
    message: str, command_flags: Collection[str], all_flags: Collection[str]
) -> str:
    """A remedy may name a flag of another command, and a name without any flag is unchanged."""

    def replace_match(match: re.Match[str]) -> str:
        flag = "--" + match["name"].replace("_", "-")
        if flag not in command_flags:
            flag = _FLAGS_BY_PARAMETER.get(match["name"], flag)
        return _format_flag(flag, match["value"]) if flag in all_flags else match[0]

    return PARAMETER_PATTERN.sub(replace_match, message)
