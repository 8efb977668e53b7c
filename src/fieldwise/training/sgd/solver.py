"""The SGD solver: an optimizer, an executor that runs its rounds, and a callback.

A first fit, an update, a GPU run and a Ray run differ only in the objects that they pass in.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.arrays import Tensors, add_prefix, strip_prefix
from fieldwise.model.parameters import Parameters
from fieldwise.training.base.solver import ProgressCallback
from fieldwise.training.metrics import Record
from fieldwise.training.sgd.executor import RoundExecutor
from fieldwise.training.sgd.optimizer import Optimizer
from fieldwise.training.sgd.state import ACCUMULATOR


class SgdCallback:
    """What a kind of run adds to the solver. The defaults add nothing."""

    def finalize_average(self) -> None:
        """Adjust the averaged parameters at the end of an epoch, before they are validated."""

    def estimate_metrics(self) -> Record:
        return {}

    def get_resumable_state(self) -> Tensors:
        return {}

    def summarize_run(self) -> Record:
        return {}

    def compute_checksums(self) -> list[int]:
        """Identify any input of the run other than its rows, for a checkpoint."""
        return []

    def export_state(self) -> Tensors:
        return {}

    def import_state(self, tensors: Tensors) -> None:
        pass


@dataclass(eq=False)
class SgdSolver:
    """Implements `ResumableSolver`."""

    optimizer: Optimizer
    executor: RoundExecutor
    callback: SgdCallback
    choices: Record
    max_epochs: int
    stops_early: bool = True

    def run_epoch(self, on_progress: ProgressCallback, on_safe_point: Callable[[], None]) -> None:
        self.executor.run_rounds(on_progress, on_safe_point)
        self.callback.finalize_average()

    def get_parameters(self) -> Parameters | None:
        state = self.optimizer.state
        return state.average if state.completed_rounds else None

    def get_resumable_state(self) -> Tensors:
        """The keys are part of the model format."""
        state = self.optimizer.state
        return {
            "sums": state.linear[:, ACCUMULATOR].copy(),
            "penalties": state.penalties.copy(),
            **self.callback.get_resumable_state(),
        }

    def estimate_metrics(self) -> Record:
        return self.callback.estimate_metrics()

    def summarize_run(self) -> Record:
        return self.choices | self.executor.summarize_run() | self.callback.summarize_run()

    def compute_fingerprint(self, validation_checksums: list[int]) -> list[Any]:
        checksums = [
            self.executor.compute_data_checksum(),
            *validation_checksums,
            *self.callback.compute_checksums(),
        ]
        n_weights = len(self.optimizer.state.average.linear)
        return [self.choices, self.executor.seed, n_weights, checksums]

    @contextmanager
    def export_state(self) -> Iterator[Tensors]:
        backend = self.optimizer.backend
        tensors = add_prefix("callback", self.callback.export_state())
        tensors |= add_prefix("backend", backend.export_state())
        with backend.host_layout():
            state_tensors = self.optimizer.state.to_tensors()
            yield {name: np.asarray(array) for name, array in state_tensors.items()} | tensors

    def import_state(self, tensors: Tensors) -> None:
        with self.optimizer.backend.host_layout():
            self.optimizer.state.load_tensors(tensors)
        self.optimizer.backend.import_state(strip_prefix("backend", tensors))
        self.callback.import_state(strip_prefix("callback", tensors))
