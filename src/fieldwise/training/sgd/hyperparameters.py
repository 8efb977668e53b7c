"""The hyperparameters of stochastic gradient descent, and their defaults."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fieldwise.data.profiling.label_tails import (
    Winsorization,
    choose_winsorization,
    estimate_effect_variance,
)
from fieldwise.losses import TweedieLoss
from fieldwise.training.base.problem import Problem
from fieldwise.training.metrics import Record
from fieldwise.training.settings import Settings
from fieldwise.training.sgd.smoothing import list_chain_transforms

# Factors read in one epoch, up to which a job can afford more factors, a search and a refit.
SMALL_JOB_FLOATS = 3e8
AFFORDABLE_FACTOR_COUNTS = 16, 8  # More factors help a little, and cost in proportion.
LARGE_JOB_FACTORS = 4  # The narrowest that the kernels store.
NARROW_TABLE_FIELDS = 4  # With so few fields, twice the factors still make a short table row.

DEFAULT_LEARNING_RATE = 0.8  # Of the factors.
DEFAULT_LINEAR_RATE = 0.07  # Much lower, because all of a row's weights move its score together.
INITIAL_ACCUMULATOR = 8.0  # Bounds the size of a feature's first AdaGrad steps.
FULL_RATE_WEIGHT = 4000  # With less total sample weight, the rate falls with its square root,
MIN_RATE_WEIGHT_FRACTION = 0.1  # down to the rate of this fraction of it.
# A ranker's stiffer bins need longer steps: a table of numbers adds this multiple of the rate.
RANKING_BIN_RATE_GAIN = 1.0
L2_PER_FIELD = 0.7  # The more pairs share the variance of a score, the smaller their factors are.
MAX_ENTRIES_PER_FIELD = 8  # Long lists count toward the penalty only up to this mean length,
MAX_EXTRA_ENTRIES = 32  # plus this many entries.

LINEAR_L2 = 5.0  # The prior precision of a linear weight: a standard deviation of about 0.45.
# For labels with an unexplained heavy tail, that precision is estimated instead,
MAX_LINEAR_L2 = 1000.0  # up to this value, beyond which the estimate is noise.
WEAK_SIGNAL_LINEAR_L2 = 50.0  # From this value, a feature explains under 2% of the variance,
WEAK_SIGNAL_RATE_DIVISOR = 4  # and steps at the default rates mostly follow noise.
WEAK_SIGNAL_LINEAR_RATE_DIVISOR = 2
WEAK_SIGNAL_L2_MULTIPLIER = 4  # Early stopping is unreliable there, so the prior must suffice.

# A count loss's gradient grows exponentially with an overshoot, which long steps of factors cause.
COUNT_RATE_MULTIPLIER = 0.625
MAX_COUNT_LEARNING_RATE = 0.6  # For a search. Twice this gives rare features wild predictions.
COUNT_LINEAR_RATE_MULTIPLIER = 2  # Main effects span a wider range of logarithms than of logits.
# The steps of a row's entries add up, so in longer rows the rates fall with the square root.
COUNT_FULL_RATE_ENTRIES = 16
COUNT_FULL_LINEAR_RATE_ENTRIES = 6
# The penalty of factors follows this power of the dispersion: noisy labels show weaker effects.
DISPERSION_L2_EXPONENT = 0.75

RETRY_RATE_DIVISOR = 4  # Divergence nearly always comes from the factors,
RETRY_LINEAR_RATE_DIVISOR = 2  # so the linear rate is lowered less.


@dataclass(frozen=True, slots=True)
class Hyperparameters:
    n_factors: int
    learning_rate: float  # Of the factors.
    l2: float  # The prior precision of a factor, in a field pair of mean strength.
    linear_rate: float
    adaptation: float = 0.4  # The exponent by which a pair's penalty falls with its strength.
    initial_accumulator: float = INITIAL_ACCUMULATOR
    winsorization: Winsorization | None = None  # Of the labels that the steps fit.
    linear_l2: float = LINEAR_L2
    dispersion: float | None = None  # Of a count loss. The penalties and accumulators include it.

    @property
    def has_weak_signal(self) -> bool:
        return self.linear_l2 / (self.dispersion or 1) >= WEAK_SIGNAL_LINEAR_L2

    @property
    def max_learning_rate(self) -> float:
        return MAX_COUNT_LEARNING_RATE if self.dispersion else math.inf

    def apply_dispersion(self, dispersion: float, settings: Settings) -> Self:
        """Rescale for a count loss whose log likelihood is the objective over `dispersion`."""
        ratio = dispersion / (self.dispersion or 1)
        l2 = self.l2 * ratio**DISPERSION_L2_EXPONENT
        return replace(
            self,
            dispersion=dispersion,
            l2=round_value(l2) if settings.l2 is None else self.l2,
            linear_l2=LINEAR_L2 * dispersion,
            initial_accumulator=round_value(self.initial_accumulator * ratio),
        )

    def to_record(self) -> Record:
        """Return the entries of `Model.training`. The keys are part of the model format."""
        record = {key: getattr(self, name) for name, key in _RECORD_KEYS.items()}
        return record | ({"dispersion": self.dispersion} if self.dispersion else {})

    def restore_from_record(self, training: Record, settings: Settings) -> Self:
        """Take the values in a model's `training`, except those that `settings` specifies."""
        names = ["adaptation", "initial_accumulator"]
        if settings.l2 is None:
            names += ["l2"]
        if settings.learning_rate is None:
            names += ["learning_rate", "linear_rate"]
        stored: Record = {name: training.get(_RECORD_KEYS[name]) for name in names}
        changes: Record = {name: x for name, x in stored.items() if isinstance(x, float)}
        dispersion = training.get("dispersion")
        restored = self
        if self.dispersion and isinstance(dispersion, float) and dispersion > 0:
            restored = self.apply_dispersion(dispersion, settings)
        # An update's rows are too few to show which large labels the model explains.
        linear_l2 = LINEAR_L2 * (restored.dispersion or 1)
        return replace(restored, winsorization=None, linear_l2=linear_l2, **changes)

    def reduce_learning_rate(self) -> Self:
        return replace(
            self,
            learning_rate=self.learning_rate / RETRY_RATE_DIVISOR,
            linear_rate=self.linear_rate / RETRY_LINEAR_RATE_DIVISOR,
        )


_RECORD_KEYS = {
    "n_factors": "n_factors",
    "learning_rate": "learning_rate",
    "l2": "l2",
    "linear_rate": "linear_rate",
    "adaptation": "adaptation",
    "initial_accumulator": "first_sum",
}


def round_value(value: float) -> float:
    """Round to three significant digits, which print well."""
    return float(f"{value:.3g}")


def choose_factor_count(n_fields: int, n_entries: int) -> int:
    for n_factors in AFFORDABLE_FACTOR_COUNTS:
        if n_entries * n_fields * n_factors <= SMALL_JOB_FLOATS:
            return n_factors
    return 2 * LARGE_JOB_FACTORS if n_fields <= NARROW_TABLE_FIELDS else LARGE_JOB_FACTORS


def choose_hyperparameters(problem: Problem, n_factors: int, settings: Settings) -> Hyperparameters:
    """Return the values in `settings`, and defaults for those that it leaves as None."""
    statistics = problem.statistics
    n_factors = n_factors if problem.has_pairs else 0
    l2 = settings.l2
    if l2 is None:
        max_row_length = MAX_ENTRIES_PER_FIELD * problem.n_fields + MAX_EXTRA_ENTRIES
        row_length = min(statistics.mean_row_length, max_row_length)
        l2 = round(L2_PER_FIELD * max(problem.n_fields, row_length / 2), 1)
    learning_rate = settings.learning_rate
    if learning_rate is None:
        weight_fraction = max(statistics.weight_sum / FULL_RATE_WEIGHT, MIN_RATE_WEIGHT_FRACTION)
        learning_rate = DEFAULT_LEARNING_RATE * min(1, weight_fraction**0.5)
    linear_rate = learning_rate * DEFAULT_LINEAR_RATE / DEFAULT_LEARNING_RATE
    if problem.loss.is_ranking and settings.learning_rate is None:
        encoder = problem.encoder
        smoothed_fraction = len(list_chain_transforms(encoder)) / max(len(encoder.transforms), 1)
        learning_rate = round(learning_rate * (1 + RANKING_BIN_RATE_GAIN * smoothed_fraction), 3)
    if not n_factors:  # No factors move the score, so the weights can take longer steps.
        linear_rate *= 2
    defaults = Hyperparameters(n_factors, learning_rate, l2, linear_rate)
    if problem.loss.standardizes_labels:
        return _adjust_for_heavy_tail(defaults, problem, settings)
    if not isinstance(problem.loss, TweedieLoss):
        return defaults
    if settings.learning_rate is None:
        defaults = _adjust_rates_for_counts(defaults, statistics.mean_row_length)
    return defaults.apply_dispersion(_estimate_initial_dispersion(problem, problem.loss), settings)


def _adjust_rates_for_counts(defaults: Hyperparameters, row_length: float) -> Hyperparameters:
    factor_multiplier, linear_multiplier = (
        multiplier * math.sqrt(max_length / max(row_length, max_length))
        for multiplier, max_length in (
            (COUNT_RATE_MULTIPLIER, COUNT_FULL_RATE_ENTRIES),
            (COUNT_LINEAR_RATE_MULTIPLIER, COUNT_FULL_LINEAR_RATE_ENTRIES),
        )
    )
    return replace(
        defaults,
        learning_rate=round_value(factor_multiplier * defaults.learning_rate),
        linear_rate=round_value(linear_multiplier * defaults.linear_rate),
    )


def _estimate_initial_dispersion(problem: Problem, loss: TweedieLoss) -> float:
    """Return the lower of two upper bounds that need no model.

    The dispersion around a constant includes the signal. And a higher dispersion than the second
    bound would make more labels 0, as their number of events is Poisson.
    """
    sample = problem.statistics.sample
    weights = sample.sample_weights_or_ones
    marginal = loss.estimate_dispersion(sample.labels, np.zeros(len(sample)), weights)
    positive_fraction = float(np.average(sample.labels > 0, weights=weights))
    return round_value(1 / max(1 / marginal, (2 - loss.power) * positive_fraction))


def _adjust_for_heavy_tail(
    defaults: Hyperparameters, problem: Problem, settings: Settings
) -> Hyperparameters:
    """Clip the labels if their tail is noise, and regularize for the signal that remains."""
    winsorization = choose_winsorization(problem.examples, problem.n_weights)
    if winsorization is None:
        return defaults
    window = next(iter(problem.examples.iter_windows()))
    window = replace(window, labels=winsorization.clip_labels(window.labels))
    effect_variance = estimate_effect_variance(window, problem.n_weights)
    linear_l2 = max(LINEAR_L2, 1 / max(effect_variance, 1 / MAX_LINEAR_L2))
    adjusted = replace(defaults, winsorization=winsorization, linear_l2=linear_l2)
    if adjusted.has_weak_signal and settings.l2 is None:
        adjusted = replace(adjusted, l2=WEAK_SIGNAL_L2_MULTIPLIER * defaults.l2)
    if not adjusted.has_weak_signal or settings.learning_rate is not None:
        return adjusted
    return replace(
        adjusted,
        learning_rate=defaults.learning_rate / WEAK_SIGNAL_RATE_DIVISOR,
        linear_rate=defaults.linear_rate / WEAK_SIGNAL_LINEAR_RATE_DIVISOR,
    )
