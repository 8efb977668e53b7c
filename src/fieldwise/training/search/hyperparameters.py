"""Coordinate descent on the hyperparameters that the user left unspecified."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fieldwise.limits import MAX_FACTORS
from fieldwise.losses import TweedieLoss
from fieldwise.training.metrics import Record
from fieldwise.training.search.trials import Candidate, Trials
from fieldwise.training.settings import Settings
from fieldwise.training.sgd.hyperparameters import Hyperparameters, round_value

MAX_STEPS_PER_DIRECTION = 3  # Bounds the number of trials.
LONG_TRIAL_FLOATS = 3e10  # About six seconds. Longer trials are spent on the likeliest axis only.
MIN_GAIN_TO_CONTINUE = 0.01  # In a large job. After a smaller gain, the next step overshoots.

# Multipliers of one step. Each is large enough to change the loss by more than its noise.
ADAPTATION_MULTIPLIERS = (0.2,)
L2_MULTIPLIERS = 0.4, 2.5
RATE_MULTIPLIERS = 2.0, 0.5
FACTOR_MULTIPLIERS = 4, 2  # The second, if the first is too expensive.

# A strong signal needs fast steps and a small, uniform penalty, which no single step reaches.
STRONG_SIGNAL_RATE_MULTIPLIER = 2
STRONG_SIGNAL_L2_DIVISOR = 6
STRONG_SIGNAL_ADAPTATION_DIVISOR = 5

MIN_DISPERSION_RATIO = 2  # To the assumed dispersion. A smaller change is not worth a trial.

EARLY_BEST_EPOCH = 5  # A run that is best this soon more likely needs a higher penalty.

MAX_SEARCHED_FACTORS = 64  # At an effort of 1. More give little, and make the model large.
MIN_FACTOR_GAIN = 2e-3  # Of the loss. A smaller gain does not justify a larger model.
L2_GROWTH_EXPONENT = 0.25  # More factors fit more noise, so the penalty grows with them.


class SearchAxis(NamedTuple):
    name: str  # A field of `Hyperparameters`.
    multipliers: tuple[float, ...]  # One for each direction, in the order to try them.


def list_search_axes(n_factors: int, settings: Settings) -> list[SearchAxis]:
    """Return the axes of a small job, which can afford every direction."""
    axes = [
        SearchAxis("adaptation", ADAPTATION_MULTIPLIERS),
        SearchAxis("l2", L2_MULTIPLIERS),
        SearchAxis("learning_rate", RATE_MULTIPLIERS),
        SearchAxis("linear_rate", RATE_MULTIPLIERS),
    ]
    return _filter_axes(axes, n_factors, settings)


def _list_large_job_axes(n_factors: int, settings: Settings, best_epoch: int) -> list[SearchAxis]:
    """Return only the likely steps, the likeliest first, as the budget may end at any trial."""
    lower_l2, higher_l2 = L2_MULTIPLIERS
    axes = [
        SearchAxis("l2", (higher_l2, lower_l2) if best_epoch <= EARLY_BEST_EPOCH else (lower_l2,)),
        SearchAxis("learning_rate", (max(RATE_MULTIPLIERS),)),
        SearchAxis("adaptation", ADAPTATION_MULTIPLIERS),
    ]
    return _filter_axes(axes, n_factors, settings)


def _filter_axes(axes: list[SearchAxis], n_factors: int, settings: Settings) -> list[SearchAxis]:
    """Drop the axes that the user has fixed, and those that have no effect without factors."""
    is_free = {
        "adaptation": n_factors and settings.l2 is None,
        "l2": n_factors and settings.l2 is None,
        "learning_rate": n_factors and settings.learning_rate is None,
        "linear_rate": settings.learning_rate is None,
    }
    return [axis for axis in axes if is_free[axis.name]]


def search_penalty_and_rates(trials: Trials, is_small: bool) -> None:
    """Step along each axis while the validation loss improves."""
    settings = trials.request.settings
    _try_measured_dispersion(trials)
    initial = trials.best.hyperparameters
    if initial.has_weak_signal:  # A few extreme validation labels would select the values.
        return
    if is_small and initial.n_factors and settings.l2 is None and settings.learning_rate is None:
        trials.try_hyperparameters(_adjust_for_strong_signal(initial), min_gain=0)
    if is_small:
        axes = list_search_axes(initial.n_factors, settings)
    else:
        axes = _list_large_job_axes(initial.n_factors, settings, trials.best_run.state.best_epoch)
    if trials.estimate_trial_floats(trials.best) > LONG_TRIAL_FLOATS * settings.effort:
        axes = axes[:1]
    for axis in axes:
        _search_axis(trials, axis, min_gain_to_continue=0 if is_small else MIN_GAIN_TO_CONTINUE)


def _try_measured_dispersion(trials: Trials) -> None:
    """For a count loss, replace the initial estimate by that of the validation residuals."""
    run, hyperparameters = trials.best_run, trials.best.hyperparameters
    if hyperparameters.dispersion is None:
        return
    loss, validator = run.problem.loss, run.data.validator
    assert isinstance(loss, TweedieLoss)
    assert validator is not None
    windows = validator.iter_scored_windows(run.restore_validated_parameters())
    columns = [(rows.labels, scores, rows.sample_weights_or_ones) for rows, scores in windows]
    dispersion = loss.estimate_dispersion(*map(np.concatenate, zip(*columns, strict=True)))
    ratio = dispersion / hyperparameters.dispersion
    if max(ratio, 1 / ratio) >= MIN_DISPERSION_RATIO:
        settings = trials.request.settings
        trials.try_hyperparameters(
            hyperparameters.apply_dispersion(round_value(dispersion), settings)
        )


def _adjust_for_strong_signal(hyperparameters: Hyperparameters) -> Hyperparameters:
    learning_rate = STRONG_SIGNAL_RATE_MULTIPLIER * hyperparameters.learning_rate
    return replace(
        hyperparameters,
        learning_rate=min(learning_rate, hyperparameters.max_learning_rate),
        l2=round_value(hyperparameters.l2 / STRONG_SIGNAL_L2_DIVISOR),
        adaptation=hyperparameters.adaptation / STRONG_SIGNAL_ADAPTATION_DIVISOR,
    )


def _search_axis(trials: Trials, axis: SearchAxis, min_gain_to_continue: float) -> None:
    """Follow the first direction of `axis` that improves the loss."""
    start = trials.best
    for multiplier in axis.multipliers:
        for _ in range(MAX_STEPS_PER_DIRECTION):
            hyperparameters = trials.best.hyperparameters
            change: Record = {
                axis.name: round_value(getattr(hyperparameters, axis.name) * multiplier)
            }
            if change.get("learning_rate", 0) > hyperparameters.max_learning_rate:
                break
            previous_loss = trials.best_run.state.best_loss
            trials.try_hyperparameters(replace(hyperparameters, **change))
            if trials.best_run.state.best_loss >= previous_loss * (1 - min_gain_to_continue):
                break
        if trials.best != start:
            return


def add_factors(trials: Trials, candidate: Candidate, scales_l2: bool = True) -> Candidate | None:
    """Return `candidate` with as many more factors as one step allows and the budget affords."""
    settings = trials.request.settings
    hyperparameters = candidate.hyperparameters
    if settings.n_factors is not None or not hyperparameters.n_factors:
        return None
    max_factors = min(MAX_SEARCHED_FACTORS * settings.effort, MAX_FACTORS)
    for multiplier in FACTOR_MULTIPLIERS:
        larger = replace(hyperparameters, n_factors=hyperparameters.n_factors * multiplier)
        if scales_l2 and settings.l2 is None:
            larger = replace(larger, l2=round_value(larger.l2 * multiplier**L2_GROWTH_EXPONENT))
        larger_candidate = candidate._replace(hyperparameters=larger)
        if larger.n_factors <= max_factors and trials.can_afford(larger_candidate):
            return larger_candidate
    return None


def search_factor_count(trials: Trials) -> None:
    """Add factors while the validation loss improves."""
    while candidate := add_factors(trials, trials.best):
        if not trials.try_candidate(candidate, MIN_FACTOR_GAIN):
            return
