"""The exceptions and the warning that fieldwise raises, and helpers for their messages.

A message names an option by its Python parameter, in backticks: `n_factors`, `solver='sgd'`, or
`scan_files(encoding=...)` for a parameter of another function. The command shows its flag instead.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fieldwise.terminal import escape_control_characters

MAX_QUOTED_LENGTH = 60  # Characters. Keeps a message that quotes a cell readable.
PARAMETER_PATTERN = re.compile(
    r"`(?P<function>\w+\()?(?P<name>\w+)(=(?P<value>[^`]+))?(?(function)\))`"
)
_ELLIPSIS = "..."


class _EscapedMessage(Exception):
    """An exception whose message is safe to print, whichever file or column names it contains."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class FieldwiseError(_EscapedMessage, ValueError):
    """An error that the user can correct. The message has its location, cause and remedy.

    Examples
    --------
    >>> import fieldwise
    >>> try:
    ...     fieldwise.Settings(n_factors=-1)
    ... except fieldwise.FieldwiseError as error:
    ...     print("n_factors" in str(error))
    True
    """


class DataError(FieldwiseError):
    """Input that cannot be read, or that is incompatible with the model.

    Examples
    --------
    >>> import fieldwise
    >>> try:
    ...     fieldwise.fit("absent.csv")
    ... except fieldwise.DataError as error:
    ...     print("absent.csv" in str(error))
    True
    """


class EmptyFileError(DataError):
    """A file with no content, which a data set of several parts skips."""


class ModelFileError(FieldwiseError):
    """A model file that is missing, corrupt, in another format or of a newer format version.

    Examples
    --------
    >>> import fieldwise
    >>> try:
    ...     fieldwise.load(b"not a model")
    ... except fieldwise.ModelFileError:
    ...     print("refused")
    refused
    """


class DivergedError(FieldwiseError):
    """Training produced weights that are not finite."""


class DeviceMemoryError(FieldwiseError):
    """A model does not fit in the memory of a GPU."""


class MissingExtraError(FieldwiseError, ImportError):
    """An optional dependency is not installed."""


class FieldwiseWarning(_EscapedMessage, UserWarning):
    """A condition whose result is well defined, but may be unintended."""


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Convert a failed import in the block to a `MissingExtraError` that names `extra`.

    `purpose` is the subject of the message, such as "Serving".
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs {error.name}, which the '{extra}' extra installs. "
            f'In the fieldwise source directory, run: pip install ".[{extra}]"'
        ) from None


@contextmanager
def rename_parameters(new_names: Mapping[str, str]) -> Iterator[None]:
    """Rename the parameters in an error of the block, for an interface that has other names."""

    def rename_match(match: re.Match[str]) -> str:
        text = match[0].strip("`")
        return f"`{new_names.get(text, text)}`"

    try:
        yield
    except FieldwiseError as error:
        error.args = (PARAMETER_PATTERN.sub(rename_match, str(error)),)
        raise


def quote_value(value: object, limit: int = MAX_QUOTED_LENGTH) -> str:
    """Format a user's value for a message: truncated to `limit` characters, quoted and escaped."""
    text = str(value)
    if len(text) > limit:
        text = text[: limit - len(_ELLIPSIS)] + _ELLIPSIS
    return repr(text)
