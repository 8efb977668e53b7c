"""The two operations of SGD: AdaGrad steps on rows, and shrinkage with averaging after a round.

The penalty is a Gaussian prior whose precision adapts to each field pair. For the bins of numbers,
`smoothing` describes it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fieldwise.arrays import Float32Array, Int64Array, Tensors
from fieldwise.data.encoding.rows import Examples
from fieldwise.errors import DivergedError
from fieldwise.kernels.solvers.shrinkage import MAX_LINEAR_WEIGHT
from fieldwise.kernels.solvers.workspace import EMPTY_FLOATS, StepInputs
from fieldwise.losses import Loss
from fieldwise.training.base.backend import Backend, ShrinkageInputs
from fieldwise.training.sgd.hyperparameters import Hyperparameters
from fieldwise.training.sgd.schedule import FeatureBucket, Schedule
from fieldwise.training.sgd.smoothing import create_factor_inputs, smooth_linear_weights
from fieldwise.training.sgd.state import ACCUMULATOR, BIAS, WEIGHT, SgdState

MIN_RELATIVE_STRENGTH = 0.1  # Keeps the penalty finite for a pair whose factors are zero.
MAX_SQUARED_NORM = 1e6  # Far above that of any trained model, so it indicates divergence.


@dataclass(frozen=True, eq=False)
class Optimizer:
    loss: Loss
    hyperparameters: Hyperparameters
    state: SgdState
    schedule: Schedule
    backend: Backend  # Constructed on the arrays of `state`.

    @property
    def round_in_epoch(self) -> int:
        """The index, within its epoch, of the next round."""
        return self.state.completed_rounds % self.schedule.rounds_per_epoch

    def run_steps(
        self,
        window: Examples,
        row_order: Int64Array,
        on_rows: Callable[[int], None],
        score_offsets: Float32Array = EMPTY_FLOATS,
    ) -> None:
        """Take a step on each row of `window` in `row_order`."""
        inputs = self._create_step_inputs(window, row_order)._replace(score_offsets=score_offsets)
        self.backend.run_steps(window.rows, inputs, on_rows)

    def compute_current_scores(self, window: Examples) -> Float32Array:
        """Return the raw scores that the next step would see."""
        raw_scores = np.empty(len(window), np.float32)
        inputs = self._create_step_inputs(window, np.arange(len(window)))
        self.backend.run_steps(window.rows, inputs._replace(raw_scores=raw_scores), lambda _: None)
        return raw_scores

    def _create_step_inputs(self, window: Examples, row_order: Int64Array) -> StepInputs:
        winsorization = self.hyperparameters.winsorization
        return StepInputs(
            row_order,
            winsorization.clip_labels(window.labels) if winsorization else window.labels,
            window.sample_weights_or_empty,
            self.loss.kernel_code,
            self.hyperparameters.linear_rate,
            self.hyperparameters.learning_rate,
            loss_parameter=self.loss.kernel_parameter,
        )

    def finish_round(self) -> None:
        """Smooth the bins, shrink and average the buckets that are due, and adapt the penalties."""
        state = self.state
        state.completed_rounds += 1
        if len(self.schedule.chains.features):
            self._smooth_bins()
        bias_row = state.linear[BIAS]
        if not np.isfinite(bias_row).all():
            raise self._create_divergence_error()
        bias = float(bias_row[WEIGHT])
        averaging_weight = self._compute_averaging_weight(period=1)
        state.average.bias = bias + (1 - averaging_weight) * (state.average.bias - bias)
        for bucket, squared_norms in zip(self.schedule.buckets, state.squared_norms, strict=True):
            if len(bucket.features) and state.completed_rounds % bucket.period == 0:
                squared_norms[:] = self._shrink_and_average(bucket)
        state.penalties[:] = _adapt_penalties(state.squared_norms.sum(axis=0), self.hyperparameters)

    def export_outlier_bins(self) -> Tensors:
        """Return the entry of `Model.state` that lets an update keep the steps and spikes."""
        bins = self.schedule.chains.features
        return {"outlier_bins": bins[self.state.outlier_test.is_outlier]} if len(bins) else {}

    def _compute_averaging_weight(self, period: int) -> float:
        return self.schedule.compute_averaging_weight(
            self.state.completed_rounds // period, self.schedule.rounds_per_epoch // period
        )

    def _smooth_bins(self) -> None:
        """Apply one round's penalty to the bins of numbers. After an epoch, mark the outliers."""
        state = self.state
        hyperparameters = self.hyperparameters
        chains = self.schedule.chains
        test = state.outlier_test
        linear_rows = state.linear[chains.features]
        weights: Float32Array = linear_rows[:, WEIGHT].copy()
        accumulators: Float32Array = linear_rows[:, ACCUMULATOR]
        if not (np.isfinite(accumulators).all() and np.abs(weights).max() < MAX_LINEAR_WEIGHT):
            raise self._create_divergence_error()
        step_sizes = np.reciprocal(np.sqrt(accumulators))
        epoch_fraction = self.schedule.compute_epoch_fraction(state.completed_rounds, period=1)
        rates = step_sizes * chains.prior_fractions * np.float32(epoch_fraction)
        linear_rate = np.float32(hyperparameters.linear_rate)
        has_factors = hyperparameters.n_factors > 0
        smoothed = smooth_linear_weights(
            chains,
            test.is_outlier,
            rates * linear_rate,
            hyperparameters.linear_l2,
            weights,
            has_factors=has_factors,
        )
        state.linear[chains.features, WEIGHT] = smoothed
        if has_factors:
            factor_rates = rates * np.float32(hyperparameters.learning_rate)
            self.backend.smooth_factors(
                create_factor_inputs(chains, test.is_outlier, factor_rates, state.penalties)
            )
        test.gradient_sums[:] += (smoothed - weights) / (step_sizes * linear_rate)
        if not self.round_in_epoch:
            test.finish_epoch(accumulators, chains.prior.outlier_z_score)

    def _shrink_and_average(self, bucket: FeatureBucket) -> Float32Array:
        """Apply one period's penalty to `bucket`. Return its squared norms by field pair."""
        state = self.state
        hyperparameters = self.hyperparameters
        inputs = ShrinkageInputs(
            bucket.features,
            bucket.fields,
            bucket.prior_fractions,
            bucket.row_fractions,
            self.schedule.compute_epoch_fraction(state.completed_rounds, bucket.period),
            hyperparameters.linear_rate * hyperparameters.linear_l2,
            hyperparameters.learning_rate,
            state.penalties,
            self._compute_averaging_weight(bucket.period),
        )
        squared_norms, is_linear_bounded = self.backend.shrink_and_average(inputs)
        if not (is_linear_bounded and squared_norms.max() < MAX_SQUARED_NORM):
            raise self._create_divergence_error()
        return squared_norms

    def _create_divergence_error(self) -> DivergedError:
        return DivergedError(
            f"Training diverged at learning rate {self.hyperparameters.learning_rate:g}. "
            "Give a lower one."
        )


def _adapt_penalties(squared_norms: Float32Array, hyperparameters: Hyperparameters) -> Float32Array:
    """Penalize a pair less the larger its factors are, as the sampler's heavy-tailed prior does."""
    strengths = np.sqrt(squared_norms) * np.sqrt(squared_norms.T)
    mean_strength = strengths.sum(dtype=np.float64) / max(np.count_nonzero(strengths), 1) or 1
    relative_strengths = strengths / mean_strength + MIN_RELATIVE_STRENGTH
    penalties = hyperparameters.l2 * relative_strengths**-hyperparameters.adaptation
    return penalties.astype(np.float32)
