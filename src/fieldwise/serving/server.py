"""The main process: start the snapshot publisher and the workers, and clean up at exit."""

import ipaddress
import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fieldwise.errors import FieldwiseError, require_extra
from fieldwise.locations.paths import Location, parse_location
from fieldwise.progress import print_status, report_compilation
from fieldwise.serving.config import METRICS_DIRECTORY_ENV_VAR, TOKEN_ENV_VAR, ServerConfig
from fieldwise.serving.polling import poll_in_background
from fieldwise.serving.snapshot_publisher import RESTORE_INTERVAL_SECONDS, SnapshotPublisher
from fieldwise.streams import RemoteError

SHUTDOWN_TIMEOUT_SECONDS = 25  # Kubernetes sends SIGKILL 30 seconds after SIGTERM.


def _resolve_listen_address(host: str, port: int, *, allow_remote: bool) -> tuple[str, int]:
    """Return the IP address and the port to listen on.

    This binds them briefly, to report an unavailable address before the slow load of the model.
    """
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (allow_remote or ipaddress.ip_address(address[0]).is_loopback):
            raise FieldwiseError(
                f"On {host}, anyone who can reach this machine could use the model. "
                f"Set a bearer token in {TOKEN_ENV_VAR}, or pass --no-auth."
            )
        with socket.create_server(address, family=family) as listener:
            return str(address[0]), listener.getsockname()[1]
    except (OSError, UnicodeError) as error:
        raise FieldwiseError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None


def _format_url(ip_address: str, port: int) -> str:
    is_ipv6 = ":" in ip_address
    return f"http://[{ip_address}]:{port}" if is_ipv6 else f"http://{ip_address}:{port}"


def run_server(
    model_path: Location, config: ServerConfig, *, host: str, port: int, no_auth: bool
) -> None:
    """Serve until SIGTERM or SIGINT, then complete the requests in progress."""
    os.environ.pop(METRICS_DIRECTORY_ENV_VAR, None)  # prometheus_client reads it on import.
    with require_extra("serve", "Serving"):
        # Only the workers use the first three. Importing them here reports a missing one early.
        import fastapi  # noqa: F401
        import orjson  # noqa: F401
        import prometheus_client  # noqa: F401
        import uvicorn

        from fieldwise.serving.http.timeouts import TimeoutProtocol

    items_path = parse_location(config.items_path) if config.items_path else None
    with suppress(RemoteError):  # The publisher reports it, with the URL.
        if items_path and not items_path.is_file():
            raise FieldwiseError(f"There is no file at {items_path}. Pass one file to --items.")
    allow_remote = no_auth or bool(config.token)
    ip_address, port = _resolve_listen_address(host, port, allow_remote=allow_remote)
    # uvicorn re-raises the signal after its shutdown. The default handler would skip the cleanup.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(prefix="fieldwise-serve-") as private_directory:
        config = replace(config, private_directory=private_directory)
        with report_compilation():
            publisher = SnapshotPublisher(model_path, config)
        # Workers read only the snapshots, so they get no secret of a URL.
        replace(config, items_path=str(items_path) if items_path else None).export_to_environment()
        if config.n_workers > 1:
            os.environ[METRICS_DIRECTORY_ENV_VAR] = private_directory
        print_status(f"Serving {model_path} at {_format_url(ip_address, port)} (see /docs)")
        with (
            poll_in_background(publisher.publish_if_changed, config.poll_seconds),
            poll_in_background(publisher.restore_files, RESTORE_INTERVAL_SECONDS),
        ):
            uvicorn.run(
                "fieldwise.serving.app:build_app",
                factory=True,
                host=ip_address,
                port=port,
                workers=config.n_workers,
                http=partial(TimeoutProtocol, timeout_seconds=config.timeout_seconds),  # type: ignore[arg-type]
                ws="none",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
            )
