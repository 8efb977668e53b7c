"""Run the rounds of an epoch. `distributed` has the executor whose rows are on Ray workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from fieldwise.arrays import Int64Array
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.training.base.checkpoint import compute_examples_checksum
from fieldwise.training.base.solver import ProgressCallback
from fieldwise.training.metrics import Record
from fieldwise.training.sgd.optimizer import Optimizer

StepHook = Callable[[Examples, Int64Array], None]  # Takes a window, and the rows of the next steps.


class RoundExecutor(Protocol):
    @property
    def seed(self) -> int:
        """Determines the order of the rows in every epoch."""

    def run_rounds(self, on_progress: ProgressCallback, on_safe_point: Callable[[], None]) -> None:
        """Advance the executor's optimizer to the end of the epoch. See `Solver.run_epoch`."""

    def compute_data_checksum(self) -> int:
        """Identify the training rows, for a checkpoint."""

    def summarize_run(self) -> Record:
        """Return the executor's entries of `Model.training`."""


class RoundSlice(NamedTuple):
    """The rows of one window that belong to one round."""

    round_index: int  # Within the epoch.
    window: Examples
    row_order: Int64Array


def iter_round_slices(
    examples: ExampleStore, optimizer: Optimizer, seed: int, *, on_host: bool = False
) -> Iterator[RoundSlice]:
    """Yield the shuffled rows of the optimizer's current epoch, from its next round on.

    They are in the memory of the optimizer's backend, unless `on_host` is true.
    """
    schedule = optimizer.schedule
    epoch_index, first_round = divmod(optimizer.state.completed_rounds, schedule.rounds_per_epoch)
    round_ends = schedule.compute_round_ends(epoch_index, len(examples))
    rng = np.random.default_rng([seed, epoch_index + 1])
    window_start = 0
    shuffle = (
        ExampleStore.iter_shuffled_windows if on_host else optimizer.backend.iter_shuffled_windows
    )
    for window, window_order in shuffle(examples, rng):
        bounds = [0, *np.clip(round_ends - window_start, 0, len(window)).tolist(), len(window)]
        for round_index, (start, stop) in enumerate(pairwise(bounds)):
            if start < stop and round_index >= first_round:
                yield RoundSlice(round_index, window, window_order[start:stop])
        window_start += len(window)


@dataclass(frozen=True, eq=False)
class LocalExecutor:
    """Takes the steps in this process, on the optimizer's backend."""

    optimizer: Optimizer
    examples: ExampleStore
    seed: int
    before_steps: StepHook | None = None

    def run_rounds(self, on_progress: ProgressCallback, on_safe_point: Callable[[], None]) -> None:
        optimizer = self.optimizer
        n_rows = len(self.examples)
        completed_rows = optimizer.round_in_epoch * n_rows // optimizer.schedule.rounds_per_epoch

        def report_rows(row_count: int) -> None:
            nonlocal completed_rows
            completed_rows += row_count
            on_progress(completed_rows / n_rows)

        slices = iter_round_slices(
            self.examples, optimizer, self.seed, on_host=bool(self.before_steps)
        )
        with optimizer.backend.epoch_context():
            for _, round_slices in groupby(slices, lambda item: item.round_index):
                for _, window, row_order in round_slices:
                    if self.before_steps:
                        self.before_steps(window, row_order)
                    optimizer.run_steps(window, row_order, report_rows)
                optimizer.finish_round()
                # The end of an epoch is safe only once it is recorded.
                if optimizer.round_in_epoch:
                    on_safe_point()

    def compute_data_checksum(self) -> int:
        return compute_examples_checksum(self.examples)

    def summarize_run(self) -> Record:
        return {}
