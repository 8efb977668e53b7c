"""Save a training run periodically, so that it can resume after the process is killed."""

import hashlib
import json
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fieldwise.arrays import Tensors, add_prefix, strip_prefix
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.errors import FieldwiseError
from fieldwise.locations.paths import PathOrUrl, parse_location
from fieldwise.model.file import FORMAT_VERSION, PARSE_ERRORS
from fieldwise.model.parameters import Parameters
from fieldwise.model.tensors import read_tensors, write_tensors
from fieldwise.training.base.loop import TrainingState
from fieldwise.training.base.observer import Observer
from fieldwise.training.base.snapshot import Snapshot
from fieldwise.training.base.solver import ResumableSolver
from fieldwise.training.base.validator import Validator


def compute_checksum(arrays: Iterable[NDArray[Any]]) -> int:
    """Return the CRC-32 of contiguous arrays, in order."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.data, checksum)
    return checksum


def compute_examples_checksum(examples: ExampleStore) -> int:
    return compute_checksum(
        array
        for window in examples.iter_windows()
        for array in (
            *window.rows.arrays,
            window.labels,
            window.sample_weights_or_ones,
            window.groups,
        )
        if array is not None
    )


@contextmanager
def create_private_file() -> Iterator[Path]:
    """Yield a `permissions_source` for a by-product of training, which only its owner may read."""
    with tempfile.NamedTemporaryFile() as file:
        yield Path(file.name)


class Checkpoint:
    """The checkpoint file of one solver. Only a run with the same fingerprint resumes from it."""

    def __init__(
        self,
        path: PathOrUrl,
        interval_seconds: float,
        solver: ResumableSolver,
        validator: Validator | None,
        options: object,
    ) -> None:
        """`options` is what else determines the result: JSON data, or objects with a `repr`."""
        self._options = options
        self._path = parse_location(path)
        self._interval_seconds = interval_seconds
        self._solver = solver
        self._validator = validator
        self._next_save_time = time.monotonic() + interval_seconds

    @cached_property
    def _fingerprint(self) -> str:
        """Computed on first use, because it reads all rows and most runs end before a save."""
        checksums = [compute_examples_checksum(self._validator.examples)] if self._validator else []
        values = [self._options, *self._solver.compute_fingerprint(checksums)]
        return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()

    def save_if_due(self, state: TrainingState) -> None:
        if time.monotonic() >= self._next_save_time:
            self._save(state)
            self._next_save_time = time.monotonic() + self._interval_seconds

    def _save(self, state: TrainingState) -> None:
        description = {
            "format": FORMAT_VERSION,
            "checkpoint": self._fingerprint,
            "history": state.history,
            "best_epoch": state.best_epoch,
            "stale_epochs": state.stale_epochs,
        }
        best_tensors: Tensors = {}
        best_table = {"best.factors": state.best.get_table()} if state.best else {}
        if state.best:
            description |= {"best_loss": state.best_loss, "best_bias": state.best.bias}
            best_tensors = {
                "linear": state.best.linear,
                **add_prefix("state", state.best.resumable_state),
            }
        with self._solver.export_state() as solver_tensors:
            tensors = add_prefix("solver", solver_tensors) | add_prefix("best", best_tensors)
            with create_private_file() as private_path:
                write_tensors(self._path, description, tensors, private_path, best_table)

    def restore(self, observer: Observer) -> TrainingState:
        """Load the file into the solver if it exists and matches. Return the state to resume."""
        if not self._path.exists():
            return TrainingState()
        try:
            description, tensors = read_tensors(self._path, FORMAT_VERSION, memory_map=True)
            if description["checkpoint"] != self._fingerprint:
                observer.on_message(
                    f"{self._path} is from other data or settings, so training starts afresh."
                )
                return TrainingState()
            self._solver.import_state(strip_prefix("solver", tensors))
            state = TrainingState(
                history=description["history"],
                best_epoch=description["best_epoch"],
                stale_epochs=description["stale_epochs"],
            )
            if best_tensors := strip_prefix("best", tensors):
                state.best = self._restore_best(description["best_bias"], best_tensors)
                state.best_loss = description["best_loss"]
        except PARSE_ERRORS:
            raise FieldwiseError(
                f"{self._path} is not a complete checkpoint. Delete it, or choose another path."
            ) from None
        observer.on_message(f"Resuming from {self._path}, in epoch {len(state.history) + 1}.")
        return state

    def _restore_best(self, bias: float, tensors: Tensors) -> Snapshot:
        current = self._solver.get_parameters()
        assert current is not None  # A best epoch implies that the solver has trained.
        parameters = Parameters(
            bias, tensors["linear"], tensors["factors"], current.n_fields, current.n_factors
        )
        mapped_state = strip_prefix("state", tensors)
        return Snapshot(parameters, {name: array.copy() for name, array in mapped_state.items()})
