"""The sampler: a Bayesian FFM, whose posterior mean is saved as one ordinary FFM.

A feature's weight, and each of its vectors, is its own coefficient plus a weighted sum of the
coefficients of some `basis_functions`. Each coefficient has a zero-mean normal prior, with a scale
for its field pair, group and factor. The scales of a field pair have a heavy-tailed prior, so the
data determines all regularization. `kernels.solvers.gibbs_arrays` defines the terms.

Chains run in parallel. The first epochs are burn-in, and their evidence revises the `PairBudget`'s
allocation of factors to field pairs.
"""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from fieldwise.arrays import Float32Array, Float64Array, Tensors
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.target import Target
from fieldwise.kernels.base.layout import pad_factor_count
from fieldwise.kernels.solvers.gibbs_arrays import FACTOR_MULTIPLE
from fieldwise.model.parameters import Parameters
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.solver import ProgressCallback
from fieldwise.training.bayes.chain import MarkovChain
from fieldwise.training.bayes.design_matrix import build_design_matrix
from fieldwise.training.bayes.evidence import estimate_evidence
from fieldwise.training.bayes.pair_budget import PairBudget
from fieldwise.training.bayes.posterior import Posterior
from fieldwise.training.metrics import (
    Record,
    compute_epoch_metrics,
)
from fieldwise.training.settings import Settings

DEFAULT_EPOCHS = 8  # The burn-in, and six epochs to average.
BURN_IN_EPOCHS = 2  # Each one revises the allocation. The final mean excludes their draws.
BASE_SWEEPS_PER_EPOCH = 12  # For two chains at an effort of 1: about 200 sweeps in a fit.
MIN_SWEEPS_PER_EPOCH = 4  # The first epoch discards half of its sweeps, and a variance needs two.
MIN_ROWS_PER_COMPONENT = 4  # With fewer, trying every pair is not worth a full first epoch.
DRAWS_PER_EPOCH = 6  # Saved by each chain, approximately. Each one adds to the cost of the SVDs.
MIN_THINNING_INTERVAL = 2  # Consecutive draws are correlated.
DEFAULT_MAX_PADDED_FACTORS = 8  # In one draw. The mean of many draws has a far higher rank.
MAX_PADDED_FACTORS = 16  # If the user sets n_factors: the cost of a draw is quadratic in this.
MIN_VARIANCE_RATIO = 0.3  # Of posterior to leave-one-out variance, whose estimate is noisy.
MIN_ROW_INFORMATION = 1e-12  # Evidence needs positive weights, even if every gradient is 0.
PROGRESS_INTERVAL_SECONDS = 0.1  # The training loop expects several callbacks a second.

# The rows of an array of moments, which has a column for each training row. The gradient is that
# of the row's log likelihood by its score.
SCORE, SQUARED_SCORE, GRADIENT, GRADIENT_TIMES_SCORE = range(4)
N_MOMENTS = 4


@dataclass(frozen=True, eq=False)
class EpochSamples:
    """The output of one chain in one epoch."""

    draws: list[Float32Array]  # Thinned copies of `ChainState.vectors`.
    mean_bias: float  # Over those draws.
    moments: Float32Array  # (N_MOMENTS, n_rows): means over the sweeps.
    mean_contributions: Float32Array  # (n_pattern_pairs,): over the sweeps. Empty after burn-in.


@cache
def _find_thread_pools() -> ThreadpoolController:
    """Scanning the loaded libraries takes milliseconds, and NumPy's BLAS is always among them."""
    return ThreadpoolController()


class GibbsSampler:
    stops_early = False

    def __init__(self, problem: Problem, target: Target, settings: Settings, threads: int) -> None:
        self.max_epochs = settings.max_epochs or DEFAULT_EPOCHS
        self._target = target
        self._threads = threads
        self._examples = problem.examples.load_all()
        self._epoch_index = 0

        n_factors = settings.n_factors if problem.has_pairs else 0
        self._design = build_design_matrix(problem, self._examples.rows, with_pairs=n_factors != 0)

        # The number of chains, their length and the budget each grow as the square root of effort.
        sqrt_effort = math.sqrt(settings.effort)
        self._budget = PairBudget(
            self._design,
            n_entries=problem.examples.n_entries,
            max_padded_factors=_choose_max_padded_factors(n_factors),
            budget_multiplier=sqrt_effort,
        )
        self._allocation = self._budget.create_initial_allocation()
        n_chain_pairs = math.ceil(sqrt_effort)  # Evidence compares two equal sets of chains.
        base_sweeps = max(
            MIN_SWEEPS_PER_EPOCH,
            _round_to_even(BASE_SWEEPS_PER_EPOCH * settings.effort / n_chain_pairs),
        )
        self._sweeps_per_epoch = _round_to_even(
            base_sweeps * self._budget.compute_sweep_multiplier(self._allocation)
        )
        self._chains = [
            MarkovChain(
                self._design,
                self._examples,
                problem.loss,
                bias=problem.initial_score,
                seed=[settings.seed, chain_index],
            )
            for chain_index in range(2 * n_chain_pairs)
        ]

        self._posterior = Posterior(problem, n_factors)
        self._moments = np.zeros((N_MOMENTS, len(self._examples)), np.float32)
        self._parameters: Parameters | None = None
        self.choices: Record = {
            "solver": "bayes",
            "chains": len(self._chains),
            "sweeps_per_epoch": self._sweeps_per_epoch,
        }

    def run_epoch(self, on_progress: ProgressCallback, on_safe_point: Callable[[], None]) -> None:
        """The sampler writes no checkpoints, so it never calls `on_safe_point`."""
        chain_samples = self._run_chains(on_progress)
        # 1 until the first epoch after burn-in, so that each epoch replaces the previous means.
        averaging_weight = 1 / max(self._epoch_index + 1 - BURN_IN_EPOCHS, 1)
        epoch_moments = np.mean([samples.moments for samples in chain_samples], axis=0)
        self._moments += np.float32(averaging_weight) * (epoch_moments - self._moments)
        if self._is_burn_in:
            self._revise_allocation(chain_samples)
        chain = self._chains[0]  # All chains have the same layout and the same examples.
        # More threads would change the rounding.
        with _find_thread_pools().limit(limits=1, user_api="blas"):
            self._posterior.add_samples(
                chain,
                draws=[draw for samples in chain_samples for draw in samples.draws],
                mean_bias=float(np.mean([samples.mean_bias for samples in chain_samples])),
                averaging_weight=averaging_weight,
                kept_components=self._allocation,
            )
            scores, variance = self._estimate_leave_one_out_scores()
            scale, shift = chain.likelihood.fit_calibration(scores, variance)
            self._parameters = self._posterior.compress_to_parameters(
                self._design.components, scale, shift
            )
        self._leave_one_out_scores = scale * scores + shift
        self._epoch_index += 1
        self.choices["pairs"] = self._posterior.n_pairs

    def get_parameters(self) -> Parameters | None:
        return self._parameters

    def summarize_run(self) -> Record:
        return self.choices | self._chains[0].likelihood.summarize_fit()

    def get_resumable_state(self) -> Tensors:
        return {}

    def estimate_metrics(self) -> Record:
        """Return the metrics of the estimated leave-one-out scores."""
        return compute_epoch_metrics(self._target, [self.get_held_out_scores()])

    def get_held_out_scores(self) -> tuple[Examples, Float64Array]:
        return self._examples, self._leave_one_out_scores

    @property
    def _is_burn_in(self) -> bool:
        return self._epoch_index < BURN_IN_EPOCHS

    def _count_epoch_sweeps(self) -> int:
        has_few_rows = len(self._examples) < MIN_ROWS_PER_COMPONENT * len(self._design.components)
        if self._epoch_index == 0 and has_few_rows:
            return max(MIN_SWEEPS_PER_EPOCH, self._sweeps_per_epoch // 2)
        return self._sweeps_per_epoch

    def _run_chains(self, on_progress: ProgressCallback) -> list[EpochSamples]:
        """Run each chain for an epoch on a thread pool. An exception in this thread stops them."""
        n_sweeps = self._count_epoch_sweeps()
        initial_sweep_count = self._chains[0].sweep_count
        cancelled = threading.Event()

        def check_cancelled() -> None:
            if cancelled.is_set():
                raise KeyboardInterrupt

        with ThreadPoolExecutor(self._threads) as pool:
            try:
                futures = [
                    pool.submit(self._run_chain, chain, n_sweeps, check_cancelled)
                    for chain in self._chains
                ]
                while wait(futures, PROGRESS_INTERVAL_SECONDS).not_done:
                    sweep_count = float(np.mean([chain.sweep_count for chain in self._chains]))
                    on_progress((sweep_count - initial_sweep_count) / n_sweeps)
            finally:
                cancelled.set()
        return [future.result() for future in futures]

    def _run_chain(
        self, chain: MarkovChain, n_sweeps: int, check_cancelled: Callable[[], None]
    ) -> EpochSamples:
        if self._epoch_index <= BURN_IN_EPOCHS:  # The previous epoch may have revised it.
            chain.set_allocation(self._allocation)
        n_discarded = n_sweeps // 2 if self._epoch_index == 0 else 0
        for _ in range(n_discarded):
            chain.run_sweep(check_cancelled)

        n_averaged = n_sweeps - n_discarded
        thinning_interval = max(MIN_THINNING_INTERVAL, self._sweeps_per_epoch // DRAWS_PER_EPOCH)
        draws = []
        biases = []
        moment_sums = np.zeros_like(self._moments)
        contribution_sums = np.zeros(len(chain.state.contributions) * self._is_burn_in, np.float32)
        for remaining_sweeps in reversed(range(n_averaged)):
            chain.run_sweep(check_cancelled)
            gradients = chain.likelihood.compute_gradients(chain.scores)
            moment_sums[SCORE] += chain.scores
            moment_sums[SQUARED_SCORE] += chain.scores * chain.scores
            moment_sums[GRADIENT] += gradients
            moment_sums[GRADIENT_TIMES_SCORE] += gradients * chain.scores
            if self._is_burn_in:
                contribution_sums += chain.state.contributions
            if remaining_sweeps % thinning_interval == 0:
                draws.append(chain.state.vectors.copy())
                biases.append(chain.bias)
        contribution_sums /= np.float32(n_averaged)
        return EpochSamples(
            draws=draws,
            mean_bias=float(np.mean(biases)),
            moments=moment_sums / np.float32(n_averaged),
            mean_contributions=contribution_sums,
        )

    def _revise_allocation(self, chain_samples: list[EpochSamples]) -> None:
        evidence = self._estimate_evidence(chain_samples)
        remaining_revisions = BURN_IN_EPOCHS - self._epoch_index
        self._allocation = self._budget.revise_allocation(
            self._allocation, evidence, budget_multiplier=remaining_revisions
        )
        if remaining_revisions == 1:
            self._allocation = self._budget.drop_inefficient_pairs(self._allocation, evidence)

    def _estimate_evidence(self, chain_samples: list[EpochSamples]) -> Float64Array:
        sample_weights = self._examples.sample_weights_or_ones
        mean_information = np.average(self._moments[GRADIENT] ** 2, weights=sample_weights)
        return estimate_evidence(
            self._design,
            self._allocation,
            chain_contributions=[samples.mean_contributions for samples in chain_samples],
            row_information=sample_weights * max(mean_information, MIN_ROW_INFORMATION),
        )

    def _estimate_leave_one_out_scores(self) -> tuple[Float64Array, float]:
        """Return each row's mean score given the other rows, and the mean variance of those scores.

        This assumes that such a score is Gaussian, and applies Stein's lemma.
        """
        moments = self._moments.astype(np.float64)
        scores = moments[SCORE]
        gradients = moments[GRADIENT]
        posterior_variances = np.maximum(moments[SQUARED_SCORE] - scores**2, 0)
        variance_ratios = 1 + moments[GRADIENT_TIMES_SCORE] - gradients * scores
        variances = posterior_variances / np.maximum(variance_ratios, MIN_VARIANCE_RATIO)
        return scores - variances * gradients, float(variances.mean())


def _choose_max_padded_factors(n_factors: int | None) -> int:
    if n_factors is None:
        return DEFAULT_MAX_PADDED_FACTORS
    return min(max(pad_factor_count(n_factors), FACTOR_MULTIPLE), MAX_PADDED_FACTORS)


def _round_to_even(value: float) -> int:
    return 2 * round(value / 2)
