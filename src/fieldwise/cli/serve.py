"""The `serve` command."""

from typing import Annotated

from typer import BadParameter, Option

from fieldwise.cli.options import ModelArgument, parse_size
from fieldwise.cli.ranking_options import ItemIdOption
from fieldwise.serving.config import TOKEN_ENV_VAR, ServerConfig

DEFAULT_CONFIG = ServerConfig()
DEFAULT_MAX_BODY = f"{DEFAULT_CONFIG.max_body_bytes / 1e6:g}MB"


def serve_model(
    model_file: ModelArgument,
    host: Annotated[
        str, Option(help="A non-loopback address requires a token or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    workers: Annotated[int, Option(min=1, help="Worker processes, which share the weights.")] = 1,
    items: Annotated[
        str | None, Option(metavar="PATH", help="A file of items for /recommend and /similar.")
    ] = None,
    item_id: ItemIdOption = None,
    token: Annotated[
        str | None, Option(envvar=TOKEN_ENV_VAR, help="Require this bearer token.")
    ] = None,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Allow a non-loopback address without a token.")
    ] = False,
    max_body: Annotated[str, Option(help="The maximum size of a request body.")] = DEFAULT_MAX_BODY,
    max_rows: Annotated[
        int, Option(min=1, help="The maximum number of rows in a request.")
    ] = DEFAULT_CONFIG.max_rows,
    max_contexts: Annotated[
        int, Option(min=1, help="The maximum number of contexts in a request.")
    ] = DEFAULT_CONFIG.max_contexts,
    max_queue: Annotated[
        int, Option(min=1, help="The length of a worker's queues, past which the status is 503.")
    ] = DEFAULT_CONFIG.max_queue_length,
    timeout: Annotated[
        float, Option(min=0.1, max=3600, help="Seconds after which a stalled connection is closed.")
    ] = DEFAULT_CONFIG.timeout_seconds,
    poll: Annotated[
        float, Option(min=0.01, max=3600, help="Seconds between checks of the model and items.")
    ] = DEFAULT_CONFIG.poll_seconds,
) -> None:
    """Serve a model over HTTP, and reload it or the items when a file is replaced."""
    from fieldwise.serving.server import run_server

    if token is not None:
        token = token.strip()
        if not token:
            raise BadParameter("the token is empty.", param_hint="--token")
    config = ServerConfig(
        items_path=items,
        item_id=item_id,
        token=token,
        max_body_bytes=parse_size(max_body),
        max_rows=max_rows,
        max_contexts=max_contexts,
        poll_seconds=poll,
        max_queue_length=max_queue,
        timeout_seconds=timeout,
        n_workers=workers,
    )
    run_server(model_file, config, host=host, port=port, no_auth=no_auth)
