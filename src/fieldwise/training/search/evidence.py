"""Compare a run's training loss with its validation loss, to predict which trials can succeed."""

from typing import NamedTuple

import numpy as np

from fieldwise.training.base.statistics import MAX_SAMPLE_ROWS
from fieldwise.training.driver import Run
from fieldwise.training.slates.sampling import draw_slate_rows

MAX_UNDERFIT_GAP = 0.1  # As a fraction of what the model gains over a constant.
MIN_OVERFIT_GAP = 0.1  # As a fraction of the validation loss.
MAX_OVERFIT_ROWS_PER_FEATURE = 200  # With more, a gap comes from drift, which priors cannot reduce.


class _MeanLosses(NamedTuple):
    constant: float
    model: float


def _compute_losses(run: Run) -> tuple[_MeanLosses, _MeanLosses]:
    """Return the losses on a sample of the training rows, and on one of the validation rows."""
    problem = run.problem
    assert run.data.validator is not None
    parameters = run.restore_validated_parameters()
    store = run.data.validator.examples
    n_rows = min(len(store), MAX_SAMPLE_ROWS)
    row_indices = np.arange(n_rows) * len(store) // n_rows
    if problem.loss.is_ranking:
        row_indices = draw_slate_rows(store, n_rows, np.random.default_rng(0))

    training, validation = (
        _MeanLosses(
            problem.compute_mean_loss(examples, np.full(len(examples), problem.initial_score)),
            problem.compute_mean_loss(examples, parameters.score_unchecked(examples.rows)),
        )
        for examples in (problem.statistics.sample, store.take(row_indices))
    )
    return training, validation


def is_underfitted(run: Run) -> bool:
    """Whether nearly all that the model gains in training carries over, so that it may grow."""
    training_gain, validation_gain = (
        losses.constant - losses.model for losses in _compute_losses(run)
    )
    return training_gain - validation_gain < MAX_UNDERFIT_GAP * validation_gain


def is_overfitted(run: Run) -> bool:
    """Whether features have few rows, and the model fits those far better than validation rows."""
    if run.problem.statistics.n_rows > MAX_OVERFIT_ROWS_PER_FEATURE * run.problem.n_weights:
        return False
    training, validation = _compute_losses(run)
    return training.model < (1 - MIN_OVERFIT_GAP) * validation.model
