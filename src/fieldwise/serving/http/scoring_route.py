"""The ASGI endpoint that reads a request, selects where its handler runs, and sends the result."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus

from starlette.types import Receive, Scope, Send

from fieldwise.serving.config import ServerConfig
from fieldwise.serving.handlers import Handler, HandlerResult, describe_error, run_handler
from fieldwise.serving.http.request_queue import RequestQueue
from fieldwise.serving.metrics import ServerMetrics
from fieldwise.serving.request_body import read_body
from fieldwise.serving.snapshot_reader import SnapshotReader

CONTENT_TYPE_HEADER = b"content-type", b"application/json"
EXTRA_HEADERS = {HTTPStatus.SERVICE_UNAVAILABLE.value: [(b"retry-after", b"1")]}  # By status.


async def send_json(
    send: Send, status: int, body: bytes, *extra_headers: tuple[bytes, bytes]
) -> None:
    headers = [CONTENT_TYPE_HEADER, (b"content-length", b"%d" % len(body)), *extra_headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


@dataclass(frozen=True, slots=True, eq=False)
class ScoringRoute:
    """A plain ASGI route: FastAPI's routing and parameter parsing take longer than a prediction."""

    handler: Handler
    # Each queue with the minimum size of its bodies, in descending order. A smaller body than
    # the last minimum is handled on the event loop.
    queues: Sequence[tuple[int, RequestQueue]]
    config: ServerConfig
    snapshot_reader: SnapshotReader
    metrics: ServerMetrics

    async def _handle_body(self, body: bytes) -> HandlerResult:
        for min_bytes, queue in self.queues:
            if len(body) >= min_bytes:
                return await queue.run_request(self.handler, body)
        loaded_model = self.snapshot_reader.loaded_model
        buffer_records = self.metrics.drift_recorder.buffer_records
        return run_handler(self.handler, loaded_model, body, self.config, buffer_records)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        try:
            body = await read_body(scope, receive, self.config.max_body_bytes)
            result = await self._handle_body(body)
        except Exception as error:
            result = describe_error(error, self.snapshot_reader.loaded_model.model_id)
        self.metrics.record_request(scope["path"], result, time.perf_counter() - start_time)
        await send_json(send, result.status, result.body, *EXTRA_HEADERS.get(result.status, ()))
