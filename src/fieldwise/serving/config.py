"""The server's configuration, which worker processes receive through the environment."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

TOKEN_ENV_VAR = "FIELDWISE_TOKEN"
METRICS_DIRECTORY_ENV_VAR = "PROMETHEUS_MULTIPROC_DIR"  # Aggregates the workers' metrics.
CONFIG_ENV_VAR = "FIELDWISE_SERVER"


@dataclass(frozen=True, slots=True)
class ServerConfig:
    items_path: str | None = None  # The catalogue of /recommend and /similar.
    item_id: str | None = None  # The catalogue's id column.
    token: str | None = field(default=None, repr=False)
    max_body_bytes: int = 4_000_000
    max_rows: int = 10_000  # Limits the rows or items of a request, and `k`.
    max_contexts: int = 1000  # Of a request. On 100,000 items, that many take about a second.
    poll_seconds: float = 0.5  # The interval between checks of the model and items files.
    max_queue_length: int = 64  # Of each queue of a worker. Bounds memory and waiting time.
    timeout_seconds: float = 10  # For a client that stalls. TCP recovers lost packets far sooner.
    n_workers: int = 1
    private_directory: str = ""  # `run_server` creates it.

    @property
    def snapshot_path(self) -> Path:
        return Path(self.private_directory, "model.fw")

    @property
    def stale_marker_path(self) -> Path:
        """A file that exists while the latest version of the model file is not published."""
        return Path(self.private_directory, "rejected")

    @property
    def stale_items_marker_path(self) -> Path:
        """Like `stale_marker_path`, for the items file."""
        return Path(self.private_directory, "rejected-items")

    @property
    def catalogue_status_path(self) -> Path:
        return Path(self.private_directory, "catalogue.json")

    def get_items_snapshot_path(self, catalogue_id: str) -> Path:
        return Path(self.private_directory, f"items-{catalogue_id}")

    def export_to_environment(self) -> None:
        os.environ[CONFIG_ENV_VAR] = json.dumps(asdict(self))

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[CONFIG_ENV_VAR]))
