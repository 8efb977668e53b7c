"""Run the rounds of an epoch on slates.

An epoch is divided into *chunks* of whole slates. The kernel scores a chunk with the current
weights, which gives each row its offset in `slates.objective`, and then takes the chunk's steps.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from fieldwise.arrays import Int64Array
from fieldwise.data.encoding.rows import Examples
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.solver import ProgressCallback
from fieldwise.training.sgd.executor import LocalExecutor, StepHook
from fieldwise.training.sgd.optimizer import Optimizer
from fieldwise.training.slates.objective import GroupSoftmax
from fieldwise.training.slates.sampling import shuffle_slates

CHUNKS_PER_ROUND = 4  # The offsets of a longer chunk go stale. Shorter ones gain nothing more.


@dataclass(frozen=True, eq=False)
class SlateExecutor(LocalExecutor):
    """Each window of `examples` has whole groups."""

    def run_rounds(self, on_progress: ProgressCallback, on_safe_point: Callable[[], None]) -> None:
        optimizer = self.optimizer
        n_rounds = optimizer.schedule.rounds_per_epoch
        epoch_index, first_round = divmod(optimizer.state.completed_rounds, n_rounds)
        with optimizer.backend.epoch_context():
            for start, window, row_order, sizes in self._iter_chunks(epoch_index):
                round_index = start * n_rounds // len(self.examples)
                if round_index < first_round:
                    continue
                while optimizer.round_in_epoch < round_index:
                    optimizer.finish_round()
                    on_safe_point()
                if self.before_steps:
                    self.before_steps(window, row_order)
                # The parts of a large group are separate slates.
                slate_indices = np.repeat(np.arange(len(sizes)), sizes)
                self._run_chunk(replace(window.take(row_order), groups=slate_indices))
                on_progress((start + len(row_order)) / len(self.examples))
            for _ in range(optimizer.round_in_epoch, n_rounds):
                optimizer.finish_round()

    def _iter_chunks(
        self, epoch_index: int
    ) -> Iterator[tuple[int, Examples, Int64Array, Int64Array]]:
        """Yield each chunk's start in the epoch, its window, its rows and its slates' sizes."""
        n_chunks = CHUNKS_PER_ROUND * self.optimizer.schedule.rounds_per_epoch
        rng = np.random.default_rng([self.seed, epoch_index + 1])
        window_start = 0
        for window in self.examples.iter_random_windows(rng):
            offsets, rows = shuffle_slates(window, rng)
            chunk_indices = (window_start + offsets[:-1]) * n_chunks // len(self.examples)
            _, first_slates = np.unique(chunk_indices, return_index=True)
            for first, stop in pairwise([*first_slates, len(chunk_indices)]):
                bounds = offsets[first : stop + 1]
                start = window_start + int(bounds[0])
                yield start, window, rows[bounds[0] : bounds[-1]], np.diff(bounds)
            window_start += len(window)

    def _run_chunk(self, chunk: Examples) -> None:
        raw_scores = self.optimizer.compute_current_scores(chunk)
        examples, score_offsets = GroupSoftmax(chunk, raw_scores).to_logistic_rows()
        row_order = np.flatnonzero(examples.sample_weights_or_ones)
        self.optimizer.run_steps(examples, row_order, lambda _: None, score_offsets)


def create_executor(
    optimizer: Optimizer, problem: Problem, seed: int, before_steps: StepHook | None = None
) -> LocalExecutor:
    executor_type = SlateExecutor if problem.loss.is_ranking else LocalExecutor
    return executor_type(optimizer, problem.examples, seed, before_steps)
