"""Close stalled connections. uvicorn times out only those that are idle after a response."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

CHECKS_PER_TIMEOUT = 10  # A connection is closed up to a tenth of the timeout early.
MIN_BYTES_PER_SECOND = 10_000  # Far below any real link, but a trickle of bytes does not reach it.


class TimeoutProtocol(HttpToolsProtocol):
    """Gives the client `timeout_seconds` to start a request, to send it, and to read the response.

    The bytes of a body restore that allowance at the rate `MIN_BYTES_PER_SECOND`. It does not
    decrease while the client waits for the server.
    """

    def __init__(self, *, timeout_seconds: float, **options: Any) -> None:
        super().__init__(**options)
        self._timeout_seconds = timeout_seconds
        self._remaining_seconds = timeout_seconds
        # Requests received minus responses sent. It is negative after a response to a partial body.
        self._n_pending_requests = 0
        self._n_unsent_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._schedule_timeout_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timeout_check.cancel()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self._remaining_seconds = self._timeout_seconds
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._extend_timeout(len(body))
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._n_pending_requests += 1
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._n_pending_requests -= 1
        self._remaining_seconds = self._timeout_seconds
        super().on_response_complete()

    def _extend_timeout(self, n_bytes: int) -> None:
        extended_seconds = self._remaining_seconds + n_bytes / MIN_BYTES_PER_SECOND
        self._remaining_seconds = min(extended_seconds, self._timeout_seconds)

    def _schedule_timeout_check(self) -> None:
        interval_seconds = self._timeout_seconds / CHECKS_PER_TIMEOUT
        self._timeout_check = self.loop.call_later(
            interval_seconds, self._check_timeout, interval_seconds
        )

    def _check_timeout(self, elapsed_seconds: float) -> None:
        n_unsent_bytes = self.transport.get_write_buffer_size()
        self._extend_timeout(max(self._n_unsent_bytes - n_unsent_bytes, 0))
        self._n_unsent_bytes = n_unsent_bytes
        if self._n_pending_requests <= 0 or n_unsent_bytes:
            self._remaining_seconds -= elapsed_seconds
        if self._remaining_seconds > 0:
            self._schedule_timeout_check()
        else:
            self.transport.abort()  # `close` would wait for the client to read the unsent bytes.
