"""The solver for a job that is somewhat too large for the sampler.

The sampler trains on as many random rows as it can afford. SGD then continues from its model on
the remaining rows, as an update does. So the loss changes gradually at the sampler's size limit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fieldwise.arrays import Tensors
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.data.encoding.target import Target
from fieldwise.errors import DivergedError
from fieldwise.model.model import Model
from fieldwise.model.parameters import Parameters
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.solver import ProgressCallback, Solver
from fieldwise.training.bayes.factory import SamplerFactory
from fieldwise.training.bayes.sampler import DEFAULT_EPOCHS
from fieldwise.training.metrics import Record
from fieldwise.training.settings import Settings
from fieldwise.training.sgd.factory import SgdFactory
from fieldwise.training.sgd.hyperparameters import Hyperparameters, choose_hyperparameters
from fieldwise.training.sgd.solver import SgdSolver
from fieldwise.training.sgd.warm_start import WarmStart, build_update_solver

MAX_EPOCHS = 8  # The sampler's run, then SGD, which normally stops early after two or three.
LEARNING_RATE_MULTIPLIER = 0.5  # Of the factors' default rate: they start near their optimum.
SUBSAMPLE_STREAM = 2**32 + 1  # Separates this random stream from those of the epochs and the split.


@dataclass(frozen=True, eq=False)
class HybridFactory:
    """Implements `SolverFactory`."""

    target: Target
    settings: Settings
    n_sampler_rows: int

    @property
    def epoch_limit(self) -> int:
        return self.settings.max_epochs or MAX_EPOCHS

    def create_solver(self, problem: Problem, max_epochs: int) -> "HybridSolver":
        return HybridSolver(problem, self.target, self.settings, self.n_sampler_rows, max_epochs)

    def reduce_learning_rate(self) -> None:
        """The solver lowers its own learning rate, so that the sampler runs only once."""


class HybridSolver:
    """Implements `Solver`. The first epoch is the sampler's whole run, and later ones are SGD's."""

    stops_early = True

    def __init__(
        self,
        problem: Problem,
        target: Target,
        settings: Settings,
        n_sampler_rows: int,
        max_epochs: int,
    ) -> None:
        self._target = target
        self._settings = settings
        self._problem = problem
        self._subsample, self._remainder = _split_problem(problem, n_sampler_rows, settings.seed)
        self.max_epochs = max_epochs if len(self._remainder.examples) else 1
        self.choices: Record = {"solver": "hybrid", "sampler_rows": len(self._subsample.examples)}
        self._sampler_parameters: Parameters | None = None
        self._sampler_metrics: Record = {}
        self._sgd_factory: SgdFactory | None = None
        self._sgd_solver: SgdSolver | None = None

    def run_epoch(self, on_progress: ProgressCallback, on_safe_point: Callable[[], None]) -> None:
        """The solver writes no checkpoints, so it never calls `on_safe_point`."""
        if self._sgd_factory is None:
            self._run_sampler(on_progress)
            self._sgd_factory = self._create_sgd_factory()
        else:
            self._run_sgd_epoch(on_progress)

    def _run_sgd_epoch(self, on_progress: ProgressCallback) -> None:
        assert self._sgd_factory is not None
        while True:
            if self._sgd_solver is None:
                self._sgd_solver = self._sgd_factory.create_solver(self._remainder, self.max_epochs)
            try:
                return self._sgd_solver.run_epoch(on_progress, lambda: None)
            except DivergedError:
                if (retry_factory := self._sgd_factory.reduce_learning_rate()) is None:
                    raise
                self._sgd_factory, self._sgd_solver = retry_factory, None

    def _run_sampler(self, on_progress: ProgressCallback) -> None:
        n_epochs = min(self._settings.max_epochs or DEFAULT_EPOCHS, DEFAULT_EPOCHS)
        factory = SamplerFactory(self._target, self._settings)
        sampler: Solver = factory.create_solver(self._subsample, n_epochs)

        def report_progress(epoch_index: int, fraction: float) -> None:
            on_progress((epoch_index + fraction) / n_epochs)

        for epoch_index in range(n_epochs):
            sampler.run_epoch(partial(report_progress, epoch_index), lambda: None)
            self._sampler_parameters = sampler.get_parameters()
        self._sampler_metrics = sampler.estimate_metrics()

    def _create_sgd_factory(self) -> SgdFactory:
        problem = self._problem
        parameters = self._sampler_parameters
        assert parameters is not None
        training = {"rows": self._subsample.statistics.n_rows}
        start = WarmStart(
            model=Model(problem.encoder, parameters, self._target, problem.family.name, training),
            source_features=np.arange(problem.n_weights),
            is_new=np.zeros(problem.n_weights, bool),
            previous_counts=self._subsample.feature_counts,
            last_seen=np.zeros(problem.n_weights, np.int32),
            update_index=0,
            n_evicted=0,
        )
        defaults = choose_hyperparameters(problem, parameters.n_factors, self._settings)
        build_solver = partial(_build_sgd_solver, start, self._target, self._settings)
        return SgdFactory.from_settings(build_solver, defaults, self._settings)

    def get_parameters(self) -> Parameters | None:
        sgd_parameters = self._sgd_solver.get_parameters() if self._sgd_solver else None
        return sgd_parameters or self._sampler_parameters

    def get_resumable_state(self) -> Tensors:
        state = self._sgd_solver.get_resumable_state() if self._sgd_solver else {}
        return {name: state[name] for name in ("sums", "penalties") if name in state}

    def estimate_metrics(self) -> Record:
        return self._sgd_solver.estimate_metrics() if self._sgd_solver else self._sampler_metrics

    def summarize_run(self) -> Record:
        """The hyperparameters are without `LEARNING_RATE_MULTIPLIER`, as an update reads them."""
        factory = self._sgd_factory
        return self.choices | (factory.hyperparameters.to_record() if factory else {})


def _build_sgd_solver(
    start: WarmStart,
    target: Target,
    settings: Settings,
    problem: Problem,
    hyperparameters: Hyperparameters,
    max_epochs: int,
) -> SgdSolver:
    learning_rate = LEARNING_RATE_MULTIPLIER * hyperparameters.learning_rate
    adjusted = replace(hyperparameters, learning_rate=learning_rate)
    return build_update_solver(start, target, settings, problem, adjusted, max_epochs)


def _split_problem(problem: Problem, n_subsample_rows: int, seed: int) -> tuple[Problem, Problem]:
    """Return a uniform sample of at most `n_subsample_rows` rows, and the remaining rows."""
    n_rows = len(problem.examples)
    is_sampled = np.zeros(n_rows, bool)
    is_sampled[:n_subsample_rows] = True
    np.random.default_rng([seed, SUBSAMPLE_STREAM]).shuffle(is_sampled)
    stores = [ExampleStore(problem.n_fields, problem.statistics.mean_row_length) for _ in range(2)]
    start = 0
    for window in problem.examples.iter_windows():
        mask = is_sampled[start : start + len(window)]
        stores[0].append(window.take(np.flatnonzero(mask)))
        stores[1].append(window.take(np.flatnonzero(~mask)))
        start += len(window)
    subsample, remainder = (
        Problem.from_examples(store.finish(), problem.encoder, problem.loss, problem.family)
        for store in stores
    )
    return subsample, remainder
