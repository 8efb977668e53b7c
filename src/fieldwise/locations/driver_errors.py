"""Convert the exceptions of fsspec's drivers, whose types and messages are arbitrary."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from errno import ENOENT

from fieldwise.errors import FieldwiseError, MissingExtraError
from fieldwise.locations.urls import redact_url, redact_urls_in_text
from fieldwise.streams import RemoteError

_MAX_CAUSE_LENGTH = 200  # Characters. Some drivers include a whole response.
_DISTRIBUTIONS_BY_MODULE = {"smbclient": "smbprotocol", "ibm_boto3": "ibm-cos-sdk"}


def _find_root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _find_root_cause(error.__cause__)


def _build_missing_driver_error(url: str, error: ImportError) -> MissingExtraError:
    module = (getattr(_find_root_cause(error), "name", None) or "fsspec[full]").partition(".")[0]
    distribution = _DISTRIBUTIONS_BY_MODULE.get(module, module)
    return MissingExtraError(
        f"{redact_url(url)} needs a driver that is not installed. Run: pip install {distribution}"
    )


def _convert_error(url: str, error: Exception) -> RemoteError:
    if isinstance(error, FileNotFoundError):
        # The HTTP driver raises this type for any failure, with the actual one as its cause.
        cause = error.__cause__
        if not (isinstance(cause, OSError) or getattr(cause, "status", 404) != 404):
            return RemoteError(ENOENT, os.strerror(ENOENT))
        assert isinstance(cause, Exception)
        error = cause
    if isinstance(status := getattr(error, "status", None), int):
        return RemoteError(None, f"the HTTP status is {status}")
    if redact_url(url) != url:  # The message may have any part of the URL, in any encoding.
        return RemoteError(None, f"the driver raised {type(error).__name__}")
    message = redact_urls_in_text(" ".join(str(error).split()))[:_MAX_CAUSE_LENGTH]
    return RemoteError(None, message.rstrip(".") or type(error).__name__)


@contextmanager
def convert_driver_errors(url: str) -> Iterator[None]:
    """Raise `MissingExtraError` or `RemoteError`, with no secret of `url`, if the block fails."""
    try:
        yield
    except (FieldwiseError, RemoteError, MemoryError):
        raise
    except ImportError as error:
        raise _build_missing_driver_error(url, error) from None
    except Exception as error:
        # fsspec leaves `error` in a reference cycle with its traceback, whose frames would keep
        # the variables of every caller, such as a solver's tables, until a garbage collection.
        raise _convert_error(url, error.with_traceback(None)) from None
