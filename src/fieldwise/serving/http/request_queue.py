"""A bounded queue of requests that run off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from fieldwise.serving.handlers import Handler, HandlerResult
from fieldwise.serving.request_body import RequestError


class RequestQueue:
    """Calls `run_handler` for one request at a time, in order, on a thread."""

    def __init__(
        self, run_handler: Callable[[Handler, bytes], HandlerResult], max_length: int
    ) -> None:
        self._run_handler = run_handler
        self._max_length = max_length
        self._length = 0  # Includes the running request.
        self._executor = ThreadPoolExecutor(1)

    async def run_request(self, handler: Handler, body: bytes) -> HandlerResult:
        if self._length >= self._max_length:
            raise RequestError(
                f"The server already has {self._max_length:,} requests of this kind in its queue. "
                "Retry later, or raise --workers or --max-queue.",
                HTTPStatus.SERVICE_UNAVAILABLE,
            )
        self._length += 1
        try:
            return await asyncio.wrap_future(
                self._executor.submit(self._run_handler, handler, body)
            )
        finally:
            self._length -= 1
