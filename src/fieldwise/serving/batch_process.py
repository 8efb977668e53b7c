"""A worker's child process, which runs the expensive requests at a lower priority.

A thread would not isolate them: parsing, encoding and serializing a large body hold the GIL for
tens of milliseconds at a time, during which the event loop cannot run.

The child exits when its connection closes, so it never outlives the worker. `multiprocessing`
would instead signal and join it at exit, and start a resource tracker.
"""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from multiprocessing.connection import Connection, Pipe

from threadpoolctl import threadpool_limits

from fieldwise.serving.config import ServerConfig
from fieldwise.serving.handlers import Handler, HandlerResult, run_handler
from fieldwise.serving.polling import logger, poll_in_background
from fieldwise.serving.request_body import RequestError
from fieldwise.serving.snapshot_reader import SnapshotReader

NICENESS = 5  # The worker runs first on a shared core, but this process keeps a quarter of it.


class BatchProcess:
    """Starts the child on demand, and again if it has ended. Threads may share an instance."""

    def __init__(self, snapshot_reader: SnapshotReader) -> None:
        self._snapshot_reader = snapshot_reader
        self._executor = ThreadPoolExecutor(1)  # Unlike a lock, it serves its callers in order.
        self._process: subprocess.Popen[bytes] | None = None

    def start_process(self) -> None:
        """Return once the child has loaded the model and the catalogue."""
        self._connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(descriptor)],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C reaches only the worker, which completes its requests.
            )
        self._connection.recv()

    def stop_process(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()

    def run_handler(self, handler: Handler, body: bytes) -> HandlerResult:
        return self._executor.submit(self._exchange_messages, handler, body).result()

    def _exchange_messages(self, handler: Handler, body: bytes) -> HandlerResult:
        try:
            if self._process is None or self._process.poll() is not None:
                self.start_process()
            self._connection.send((handler, self._snapshot_reader.snapshot_ids))
            self._connection.send_bytes(body)
            return self._connection.recv()
        except (EOFError, OSError) as error:
            self.stop_process()
            logger.error("The batch process failed: %r. The next request restarts it.", error)
            raise RequestError(
                "The process that handles large requests failed. Retry.",
                HTTPStatus.SERVICE_UNAVAILABLE,
            ) from None


def _serve_worker(connection: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to all processes.
    config = ServerConfig.from_environment()
    reader = SnapshotReader(config)
    os.nice(NICENESS)
    with (
        threadpool_limits(1),  # BLAS would otherwise occupy every core.
        poll_in_background(reader.reload_if_changed, reader.poll_seconds),
        suppress(EOFError, OSError),  # The worker has ended.
    ):
        connection.send("ready")
        while True:
            handler, worker_snapshot_ids = connection.recv()
            body = connection.recv_bytes()
            if worker_snapshot_ids != reader.snapshot_ids:
                reader.reload_if_changed()  # No response is older than the worker's /health.
            connection.send(run_handler(handler, reader.loaded_model, body, config))


if __name__ == "__main__":
    _serve_worker(Connection(int(sys.argv[1])))
