"""The ASGI application of one worker."""

import asyncio
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import ASGIApp

from fieldwise.errors import FieldwiseError
from fieldwise.serving.batch_process import BatchProcess
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.handlers import (
    Handler,
    HandlerResult,
    handle_predict,
    run_handler,
)
from fieldwise.serving.http.auth_middleware import AuthMiddleware, is_authorized
from fieldwise.serving.http.openapi import add_scoring_paths
from fieldwise.serving.http.request_queue import RequestQueue
from fieldwise.serving.http.scoring_route import ScoringRoute
from fieldwise.serving.metrics import ServerMetrics
from fieldwise.serving.polling import logger, poll_in_background
from fieldwise.serving.ranking_handlers import handle_recommend, handle_similar
from fieldwise.serving.snapshot_reader import SnapshotReader
from fieldwise.version import __version__

MIN_THREADED_BYTES = 16_384  # For a smaller body, a thread costs more than the prediction.
MIN_BATCH_PROCESS_BYTES = 131_072  # A larger body would hold the GIL for over a millisecond.
GIL_SWITCH_SECONDS = 0.0005  # A request acquires the GIL several times. The default is 5 ms.
METRICS_INTERVAL_SECONDS = 0.2  # Bounds the age of the other workers' counts in a scrape.


class _Worker:
    """The parts of a worker that have a lifetime."""

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self._is_orphaned = False
        if config.n_workers > 1:  # A single worker is the main process.
            threading.Thread(target=self._terminate_after_parent, daemon=True).start()
        # Only the batch process needs the catalogue.
        self.snapshot_reader = SnapshotReader(config, loads_catalogue=False)
        self.metrics = ServerMetrics(self.snapshot_reader)
        self.batch_process = BatchProcess(self.snapshot_reader)

    def _terminate_after_parent(self) -> None:
        parent_process = multiprocessing.parent_process()
        assert parent_process is not None
        parent_process.join()
        self._is_orphaned = True
        logger.warning("The main process has ended, so this worker stops.")
        os.kill(os.getpid(), signal.SIGTERM)

    def run_handler(self, handler: Handler, body: bytes) -> HandlerResult:
        return run_handler(handler, self.snapshot_reader.loaded_model, body, self.config)

    def update_metrics(self) -> None:
        with suppress(OSError, FieldwiseError):  # The next call retries.
            self.metrics.restore_missing_files()
        self.metrics.drift_recorder.flush_records()

    async def _update_metrics_periodically(self) -> None:
        while True:
            await asyncio.sleep(METRICS_INTERVAL_SECONDS)
            self.update_metrics()

    @asynccontextmanager
    async def run_background_tasks(self, _: FastAPI) -> AsyncIterator[None]:
        sys.setswitchinterval(GIL_SWITCH_SECONDS)
        if self.config.items_path:
            self.batch_process.start_process()
        metrics_task = asyncio.create_task(self._update_metrics_periodically())
        reader = self.snapshot_reader
        with poll_in_background(reader.reload_if_changed, reader.poll_seconds):
            yield
        metrics_task.cancel()
        self.batch_process.stop_process()
        if self._is_orphaned:
            shutil.rmtree(self.config.private_directory, ignore_errors=True)


def _build_fastapi_app(worker: _Worker) -> FastAPI:
    """Return the application for /health, /metrics, /docs and /openapi.json."""
    snapshot_reader = worker.snapshot_reader
    docs_page = files("fieldwise.serving.http").joinpath("docs.html").read_bytes()
    # FastAPI's own docs pages load scripts from a CDN, and its OpenAPI route ignores the token.
    app = FastAPI(
        title="fieldwise",
        version=__version__,
        lifespan=worker.run_background_tasks,
        openapi_url=None,
    )

    # A route's `name` determines its OpenAPI operation id, which generated clients depend on.
    @app.get("/health", name="health")
    async def get_health() -> dict[str, Any]:
        """The ids of the model and of any catalogue. `stale`: the latest file was not loaded."""
        health = {
            "status": "ok",
            "model": snapshot_reader.loaded_model.model_id,
            "stale": snapshot_reader.is_stale,
        }
        if status := snapshot_reader.catalogue_status:
            health["catalogue"] = {
                "id": status.catalogue_id,
                "items": status.item_count,
                "stale": snapshot_reader.is_catalogue_stale,
            }
        return health

    @app.get("/metrics", name="scrape", response_class=Response, summary="Prometheus metrics")
    async def get_metrics() -> Response:
        worker.update_metrics()
        text = await asyncio.to_thread(worker.metrics.render_text)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def get_docs_page(_: Request) -> Response:
        return HTMLResponse(docs_page)

    async def get_openapi_document(request: Request) -> Response:
        has_access = is_authorized(request.scope, worker.config.token)
        loaded_model = snapshot_reader.loaded_model if has_access else None
        document = add_scoring_paths(app.openapi(), loaded_model, worker.config)
        return JSONResponse(document, headers={"cache-control": "no-store"})

    app.add_route("/docs", get_docs_page, include_in_schema=False)
    app.add_route("/openapi.json", get_openapi_document, include_in_schema=False)
    return app


def build_app() -> ASGIApp:
    """Return a worker's application."""
    config = ServerConfig.from_environment()
    worker = _Worker(config)
    create_queue = partial(RequestQueue, max_length=config.max_queue_length)
    create_route = partial(
        ScoringRoute, config=config, snapshot_reader=worker.snapshot_reader, metrics=worker.metrics
    )
    predict_queues = [
        (MIN_BATCH_PROCESS_BYTES, create_queue(worker.batch_process.run_handler)),
        (MIN_THREADED_BYTES, create_queue(worker.run_handler)),
    ]
    # The cost of a ranking depends on the size of the catalogue, not of the body.
    ranking_queues = [(0, create_queue(worker.batch_process.run_handler))]
    return AuthMiddleware(
        app=_build_fastapi_app(worker),
        scoring_routes={
            "/predict": create_route(handle_predict, predict_queues),
            "/recommend": create_route(handle_recommend, ranking_queues),
            "/similar": create_route(handle_similar, ranking_queues),
        },
        token=config.token,
    )
