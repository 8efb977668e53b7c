"""Maintain validated snapshots of the model and the items, in the server's private directory."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fieldwise.data.base.batch import format_names
from fieldwise.errors import DataError, FieldwiseError, ModelFileError
from fieldwise.locations.paths import Location, copy_file, parse_location
from fieldwise.model.model import load
from fieldwise.model.ranking import Catalogue
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.loaded_model import LoadedModel
from fieldwise.serving.polling import RetrySchedule, WatchedFile, describe_snapshots
from fieldwise.serving.private_directory import PinnedFile, ensure_private_directory
from fieldwise.serving.snapshot import CatalogueStatus, check_complete, map_snapshot, write_snapshot
from fieldwise.streams import describe_failure

FILE_ID_DIGITS = 16  # Hexadecimal digits of the file's SHA-256, as docs/serving.md specifies.
RESTORE_INTERVAL_SECONDS = 0.25  # Shorter than the start of a process, which needs the snapshot.


def _compute_file_id(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:FILE_ID_DIGITS]


class SnapshotPublisher:
    """Publishes only a model and a catalogue that work together."""

    def __init__(self, model_path: Location, config: ServerConfig) -> None:
        """Publish the first snapshots, or raise `FieldwiseError`."""
        self._config = config
        self._model_file = WatchedFile(model_path)
        self._files_by_marker = {config.stale_marker_path: self._model_file}
        self._items_file = (
            WatchedFile(parse_location(config.items_path)) if config.items_path else None
        )
        if self._items_file:
            self._files_by_marker[config.stale_items_marker_path] = self._items_file
        self._model_id = ""
        self._catalogue_id = ""
        self._previous_catalogue_id = ""  # Its file remains, since a process may be reading it.
        self._item_columns: Sequence[str] = ()
        self._lock = threading.Lock()
        self._publish_schedule = RetrySchedule(config.poll_seconds)
        self._restore_schedule = RetrySchedule(RESTORE_INTERVAL_SECONDS)
        self._pinned_files: dict[Path, PinnedFile] = {}
        self._publish_files(list(self._files_by_marker.values()))

    def _describe_snapshots(self) -> str:
        return describe_snapshots(self._model_id, self._catalogue_id)

    def _pin_file(self, path: Path) -> None:
        previous_file = self._pinned_files.get(path)
        self._pinned_files[path] = PinnedFile(path)
        if previous_file:
            previous_file.close()

    @contextmanager
    def _report_os_errors(self, file: WatchedFile) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_model = file is self._model_file
            failure = describe_failure(error, "Check the path, and the free space in TMPDIR")
            raise (ModelFileError if is_model else DataError)(
                f"Cannot copy the {'model' if is_model else 'items'} {file.path}: {failure}"
            ) from None

    def _copy_file(self, file: WatchedFile, cleanup: ExitStack) -> tuple[str, Path]:
        """Return an id and a private copy, which no other process can modify."""
        suffix = "fw" if file is self._model_file else "items"
        copy_path = Path(self._config.private_directory, f"incoming.{suffix}")
        cleanup.callback(copy_path.unlink, missing_ok=True)
        with self._report_os_errors(file):
            if not file.path.is_file():
                raise OSError("there is no such file")
            self._restore_files()
            copy_file(file.path, copy_path)
            if self._model_id and file.has_changed_since_poll():
                raise OSError("it changed while it was copied")
            return _compute_file_id(copy_path), copy_path

    def _load_model(self, model_id: str, copy_path: Path) -> LoadedModel:
        try:
            return LoadedModel.from_model(model_id, load(copy_path, mmap=True))
        except ModelFileError as error:
            message = str(error).replace(str(copy_path), str(self._model_file.path))
            raise ModelFileError(message) from None

    def _remove_unpublished_items(self, catalogue_id: str) -> None:
        if catalogue_id not in (self._catalogue_id, self._previous_catalogue_id):
            self._config.get_items_snapshot_path(catalogue_id).unlink(missing_ok=True)

    def _check_replacement(self, catalogue: Catalogue, catalogue_id: str, model_id: str) -> None:
        """Raise `DataError` if a valid catalogue is likely to be a damaged replacement."""
        if not self._catalogue_id or catalogue_id == self._catalogue_id:
            return
        get_path = self._config.get_items_snapshot_path
        check_complete(catalogue, get_path(catalogue_id), get_path(self._catalogue_id))
        lost_columns = [name for name in self._item_columns if name not in catalogue.item_columns]
        if lost_columns and model_id == self._model_id:  # Requests would have to send them.
            raise DataError(
                f"{catalogue.items.name} lacks {format_names(lost_columns)}, which the served "
                "catalogue has. Add the columns, or restart the server to move them to the context."
            )

    def _publish_catalogue(self, catalogue: Catalogue, catalogue_id: str) -> None:
        config = self._config
        CatalogueStatus(catalogue_id, len(catalogue)).write_file(config.catalogue_status_path)
        self._pin_file(config.catalogue_status_path)
        self._item_columns = catalogue.item_columns
        if catalogue_id == self._catalogue_id:
            return
        self._pin_file(config.get_items_snapshot_path(catalogue_id))
        obsolete_id = self._previous_catalogue_id
        self._previous_catalogue_id, self._catalogue_id = self._catalogue_id, catalogue_id
        if self._previous_catalogue_id:
            previous_path = config.get_items_snapshot_path(self._previous_catalogue_id)
            self._pinned_files.pop(previous_path).close()
        self._remove_unpublished_items(obsolete_id)

    def _publish_files(self, files: Sequence[WatchedFile]) -> None:
        """Publish `files`, with the published version of any other file, or raise an error."""
        config = self._config
        model_id, catalogue_id = self._model_id, self._catalogue_id
        with ExitStack() as cleanup:
            loaded_model = None
            if self._model_file in files:
                model_id, copy_path = self._copy_file(self._model_file, cleanup)
                if model_id != self._model_id:
                    loaded_model = self._load_model(model_id, copy_path)
            if self._items_file and self._items_file in files:
                catalogue_id, copy_path = self._copy_file(self._items_file, cleanup)
                cleanup.callback(self._remove_unpublished_items, catalogue_id)
                if catalogue_id != self._catalogue_id:
                    copy_path.replace(config.get_items_snapshot_path(catalogue_id))

            catalogue = None
            if self._items_file and (loaded_model or catalogue_id != self._catalogue_id):
                scoring_model = loaded_model or LoadedModel.from_model(
                    *map_snapshot(config.snapshot_path)
                )
                catalogue = scoring_model.load_catalogue(config, catalogue_id)
                self._check_replacement(catalogue, catalogue_id, model_id)
            if loaded_model:
                with self._report_os_errors(self._model_file):
                    write_snapshot(config.snapshot_path, model_id, loaded_model.model)
                    self._pin_file(config.snapshot_path)
                self._model_id = model_id
            if catalogue is not None:
                self._publish_catalogue(catalogue, catalogue_id)
        for file in files:
            file.mark_published()

    def _publish_pending_files(self) -> None:
        """Two new files may need each other, but a damaged one must not delay the other."""
        files = [file for file in self._files_by_marker.values() if file.is_pending]
        try:
            self._publish_files(files)
        except Exception:
            if len(files) == 1:
                raise
            messages = []
            for file in files:
                try:
                    self._publish_files([file])
                except Exception as error:
                    messages.append(str(error) or repr(error))
            if messages:
                raise FieldwiseError(" ".join(dict.fromkeys(messages))) from None

    def publish_if_changed(self) -> None:
        """Publish a new version of either file, once two consecutive calls have seen it."""
        with self._lock:
            files = self._files_by_marker.values()
            for file in files:
                if file.poll_version():
                    self._publish_schedule.reset_delay()
            if any(file.is_pending for file in files):
                describe = self._describe_snapshots
                self._publish_schedule.run_if_due(self._publish_pending_files, describe)
                for file in files:
                    file.is_stale |= file.is_pending
                self._restore_schedule.run_if_due(self._restore_files, describe)

    def _restore_files(self) -> None:
        ensure_private_directory(Path(self._config.private_directory))
        for marker_path, watched_file in self._files_by_marker.items():
            if watched_file.is_stale:
                marker_path.touch()
            else:
                marker_path.unlink(missing_ok=True)
        # The status file is last, so that a reader finds the file that it names.
        status_path = self._config.catalogue_status_path
        for path in sorted(self._pinned_files, key=lambda path: path == status_path):
            self._pinned_files[path].restore_if_missing()

    def restore_files(self) -> None:
        """Write again whatever has been removed from the private directory."""
        with self._lock:
            self._restore_schedule.run_if_due(self._restore_files, self._describe_snapshots)
