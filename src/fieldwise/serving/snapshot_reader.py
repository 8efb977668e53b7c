"""Keep a process's model and catalogue up to date with the snapshots."""

import threading
from dataclasses import replace

from fieldwise.serving.config import ServerConfig
from fieldwise.serving.loaded_model import LoadedModel
from fieldwise.serving.polling import (
    FileVersion,
    RetrySchedule,
    describe_snapshots,
    logger,
    read_file_version,
)
from fieldwise.serving.private_directory import ensure_private_directory
from fieldwise.serving.snapshot import CatalogueStatus, map_snapshot

POLLS_PER_INTERVAL = 5  # Readers poll faster than the publisher, to switch close together.


class SnapshotReader:
    # Replaced atomically. The previous model stays mapped until its last request ends.
    loaded_model: LoadedModel
    catalogue_status: CatalogueStatus | None = None  # None without --items.

    def __init__(self, config: ServerConfig, *, loads_catalogue: bool = True) -> None:
        self.poll_seconds = config.poll_seconds / POLLS_PER_INTERVAL
        self._config = config
        self._loads_catalogue = loads_catalogue
        self._lock = threading.Lock()
        self._retry_schedule = RetrySchedule(self.poll_seconds)
        self._versions: list[FileVersion] = []
        self._load_snapshots()

    @property
    def snapshot_ids(self) -> tuple[str, str]:
        """The ids of the model and of the catalogue, which is "" if there is none."""
        status = self.catalogue_status
        return self.loaded_model.model_id, status.catalogue_id if status else ""

    def _describe_snapshots(self) -> str:
        return describe_snapshots(*self.snapshot_ids)

    def _read_versions(self) -> list[FileVersion]:
        """Return the version of the model's snapshot, and of the catalogue's if there is one."""
        versions = [read_file_version(self._config.snapshot_path)]
        if self._config.items_path:
            versions.append(read_file_version(self._config.catalogue_status_path))
        return versions

    def _load_snapshots(self) -> None:
        config = self._config
        versions = self._read_versions()
        ensure_private_directory(config.snapshot_path.parent)
        if versions[:1] == self._versions[:1]:
            loaded_model = self.loaded_model
        else:
            loaded_model = LoadedModel.from_model(*map_snapshot(config.snapshot_path))
        status = None
        if config.items_path:
            status = CatalogueStatus.read_file(config.catalogue_status_path)
        if status and self._loads_catalogue and status.catalogue_id != loaded_model.catalogue_id:
            catalogue = loaded_model.load_catalogue(config, status.catalogue_id)
            loaded_model = replace(
                loaded_model, catalogue=catalogue, catalogue_id=status.catalogue_id
            )
        self.loaded_model, self.catalogue_status, self._versions = loaded_model, status, versions
        logger.info("Serving %s.", self._describe_snapshots())

    def reload_if_changed(self) -> None:
        with self._lock:
            versions = self._read_versions()
            # The publisher restores a snapshot that is missing.
            if all(versions) and versions != self._versions:
                self._retry_schedule.run_if_due(self._load_snapshots, self._describe_snapshots)

    @property
    def is_stale(self) -> bool:
        """Whether the publisher or this reader failed to load the latest model file."""
        return self._retry_schedule.is_failing or self._config.stale_marker_path.exists()

    @property
    def is_catalogue_stale(self) -> bool:
        """Like `is_stale`, for the items file."""
        return self._retry_schedule.is_failing or self._config.stale_items_marker_path.exists()
