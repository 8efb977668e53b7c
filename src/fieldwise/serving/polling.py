"""Detect file changes by polling, which also works on network and container mounts; and retry."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fieldwise.locations.paths import Location
from fieldwise.locations.remote_path import RemotePath

FileVersion = tuple[object, ...]
logger = logging.getLogger("uvicorn.error")  # uvicorn's main log, for all levels.

MAX_RETRY_SECONDS = 5  # Bounds the time that a model stays stale after the cause has ended,
MIN_RETRY_IDLE_RATIO = 4  # unless retries of a large file would take over a fifth of the time.


def read_file_version(path: Location) -> FileVersion:
    """Return metadata that changes with any write or rename, or () if there is no file."""
    try:
        if isinstance(path, RemotePath):
            return path.stat().version
        stat = os.stat(path)
    except OSError:
        return ()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class WatchedFile:
    """The versions of a file that a publisher has polled and has published."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.is_pending = False  # An unpublished version has been the same for two polls.
        self.is_stale = False  # The last such version could not be published.
        self._polled_version = read_file_version(path)
        self._published_version: FileVersion | None = None

    def poll_version(self) -> bool:
        """Return whether the file has changed since the previous poll."""
        previous_version, self._polled_version = self._polled_version, read_file_version(self.path)
        has_changed = self._polled_version != previous_version
        # A symbolic link may point to the published file again.
        is_published = self._polled_version == self._published_version
        self.is_pending = not (has_changed or is_published)
        self.is_stale &= not is_published
        return has_changed

    def has_changed_since_poll(self) -> bool:
        return read_file_version(self.path) != self._polled_version

    def mark_published(self) -> None:
        self._published_version = self._polled_version
        self.is_pending = self.is_stale = False


def describe_snapshots(model_id: str, catalogue_id: str) -> str:
    return f"model {model_id}" + (f" with catalogue {catalogue_id}" if catalogue_id else "")


@contextmanager
def poll_in_background(callback: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Call `callback` on a thread every `interval_seconds`, until the block exits."""
    stop_event = threading.Event()

    def poll_until_stopped() -> None:
        while not stop_event.wait(interval_seconds):
            try:
                callback()
            except Exception:  # One failure must not prevent later reloads.
                logger.exception("Could not reload the model or the items.")

    thread = threading.Thread(target=poll_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


class RetrySchedule:
    """Exponential backoff for a reload. Any failure may be temporary, so the retries never end."""

    def __init__(self, initial_delay_seconds: float) -> None:
        self._initial_delay_seconds = initial_delay_seconds
        self.reset_delay()

    def reset_delay(self) -> None:
        self._delay_seconds = self._initial_delay_seconds
        self._next_attempt_time = 0.0
        self._error_message = ""

    @property
    def is_failing(self) -> bool:
        return bool(self._error_message)

    def run_if_due(self, reload: Callable[[], None], describe_served: Callable[[], str]) -> None:
        """Call `reload`, unless it failed recently. Log each new cause of failure."""
        start_time = time.monotonic()
        if start_time < self._next_attempt_time:
            return
        try:
            reload()
        except Exception as error:  # After any failure, the previous model is still valid.
            stop_time = time.monotonic()
            idle_seconds = MIN_RETRY_IDLE_RATIO * (stop_time - start_time)
            self._next_attempt_time = stop_time + max(self._delay_seconds, idle_seconds)
            self._delay_seconds = min(2 * self._delay_seconds, MAX_RETRY_SECONDS)
            message = str(error) or repr(error)
            if message != self._error_message:
                logger.warning("Still serving %s. %s", describe_served(), message)
            self._error_message = message
        else:
            self.reset_delay()
