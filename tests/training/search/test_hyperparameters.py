"""The search, on synthetic loss surfaces whose minimum is known."""

import math
from types import SimpleNamespace

import pytest

from fieldwise import Settings
from fieldwise.training.base.loop import TrainingState
from fieldwise.training.search.hyperparameters import search_factor_count, search_penalty_and_rates
from fieldwise.training.search.trials import Candidate, Trials
from fieldwise.training.sgd.hyperparameters import Hyperparameters

INITIAL = Hyperparameters(n_factors=4, learning_rate=0.8, l2=4.0, linear_rate=0.08)


class SurfaceTrials(Trials):
    """The loss rises with the log distance from each value in `optimum`."""

    def __init__(self, optimum, settings, max_affordable_factors=math.inf):
        self.request = SimpleNamespace(settings=settings)
        self.optimum = optimum
        self.max_affordable_factors = max_affordable_factors
        self.best = Candidate(None, INITIAL)
        self.best_run = self.run_candidate(self.best)

    def run_candidate(self, candidate):
        distances = (
            abs(math.log(getattr(candidate.hyperparameters, name) / value))
            for name, value in self.optimum.items()
        )
        return SimpleNamespace(state=TrainingState(best_loss=1 + sum(distances)))

    def estimate_trial_floats(self, candidate):
        return 0

    def can_afford(self, candidate):
        return candidate.hyperparameters.n_factors <= self.max_affordable_factors

    def try_candidate(self, candidate, min_gain):
        return self._keep_if_better(candidate, self.run_candidate(candidate), min_gain)


def search_for(optimum, settings):
    trials = SurfaceTrials(optimum, settings)
    search_penalty_and_rates(trials, is_small=True)
    return trials.best.hyperparameters


@pytest.mark.parametrize(
    "optimum",
    [
        {"l2": 25.0, "learning_rate": 0.2, "linear_rate": 0.16, "adaptation": 0.4},
        {"l2": 4.0, "learning_rate": 0.8, "linear_rate": 0.02, "adaptation": 0.08},
    ],
)
def test_the_search_reaches_the_minimum_in_either_direction(optimum):
    best = search_for(optimum, Settings())
    assert {name: getattr(best, name) for name in optimum} == pytest.approx(optimum)


def test_a_setting_that_the_user_gave_is_not_searched():
    best = search_for({"l2": 25.0, "learning_rate": 0.2}, Settings(l2=4.0))
    assert (best.l2, best.learning_rate) == (4.0, 0.2)


@pytest.mark.parametrize(
    ("optimum", "settings", "max_affordable_factors", "expected"),
    [
        (4, Settings(), math.inf, 4),
        (16, Settings(), math.inf, 16),
        (1000, Settings(), math.inf, 64),
        (1000, Settings(effort=4), math.inf, 256),
        (1000, Settings(), 40, 32),
        (1000, Settings(n_factors=4), math.inf, 4),
    ],
)
def test_factors_grow_while_the_loss_falls(optimum, settings, max_affordable_factors, expected):
    trials = SurfaceTrials({"n_factors": optimum}, settings, max_affordable_factors)
    search_factor_count(trials)
    assert trials.best.hyperparameters.n_factors == expected
