"""Regression on labels with a heavy tail or an outlier."""

import numpy as np
import polars as pl
import pytest

from fieldwise import DataSpec, FFMRegressor
from fieldwise.data.profiling.profile import profile_data
from fieldwise.data.readers.files import open_source
from fieldwise.errors import FieldwiseWarning

N_ROWS = 6000
RNG = np.random.default_rng(0)
USERS, ITEMS = RNG.integers(150, size=(2, 2 * N_ROWS))
TABLE = pl.DataFrame({"user_id": USERS, "item_id": ITEMS, "slot_id": (USERS + ITEMS) % 3})
EFFECTS = RNG.normal(size=150)
SOLVERS = "bayes", "sgd"


def fit_regressor(labels, solver):
    regressor = FFMRegressor(solver=solver, crosses=None, n_jobs=1)
    return regressor.fit(TABLE[:N_ROWS], labels[:N_ROWS])


def compute_relative_error(regressor, means):
    """Return the squared error in the true means of new rows, relative to the best constant's."""
    errors = regressor.predict(TABLE[N_ROWS:]) - means[N_ROWS:]
    return np.mean(errors**2) / np.var(means[N_ROWS:])


@pytest.mark.parametrize("solver", SOLVERS)
def test_revenue_is_predicted_better_than_by_a_constant(solver):
    rng = np.random.default_rng(1)
    rates = 1 / (1 + np.exp(2 - EFFECTS[ITEMS]))
    labels = (rng.random(len(TABLE)) < rates) * rng.lognormal(-(1.4**2) / 2, 1.4, len(TABLE))
    regressor = fit_regressor(labels, solver)
    assert compute_relative_error(regressor, rates) < 1
    assert regressor.predict(TABLE).mean() == pytest.approx(labels[:N_ROWS].mean(), rel=0.05)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_tail_that_a_feature_explains_is_fitted(solver):
    means = np.exp(2 * EFFECTS[ITEMS])
    labels = means * np.random.default_rng(1).normal(1, 0.1, len(TABLE))
    assert compute_relative_error(fit_regressor(labels, solver), means) < 0.02


def test_sgd_fits_a_tail_that_only_a_pair_explains():
    left, right = np.random.default_rng(1).integers(25, size=(2, 8000))
    table, labels = pl.DataFrame({"a_id": left, "b_id": right}), 100.0 * (left == right)
    regressor = FFMRegressor(crosses=None, n_factors=32, l2=1, learning_rate=0.4, n_jobs=1)
    assert regressor.fit(table, labels).score(table, labels) > 0.9


@pytest.mark.parametrize("solver", SOLVERS)
def test_an_outlier_is_left_out_of_a_fit_and_of_an_update(solver):
    means = 3 + EFFECTS[ITEMS]
    labels = np.random.default_rng(1).normal(means, 0.5)
    labels[7] = 1e9
    with pytest.warns(FieldwiseWarning, match=r"holds 1e\+09"):
        regressor = fit_regressor(labels, solver)
    assert compute_relative_error(regressor, means) < 0.05
    with pytest.warns(FieldwiseWarning, match=r"holds 1e\+09"):
        regressor.partial_fit(TABLE[:10], labels[:10])
    assert compute_relative_error(regressor, means) < 0.05


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize(
    ("extremes", "are_outliers"),
    [([-1e25], True), ([1e9, 1e9, -1e6], True), ([50], False), ([500] * 10, False)],
)
def test_only_isolated_labels_are_outliers(extremes, are_outliers):
    ratings = [1.0, 5.0] * 500
    labels = np.array(ratings + extremes)
    source = open_source({"x": ["a"] * len(labels), "label": labels})
    profile = profile_data(source, DataSpec(task="regression"), threads=1)
    expected = ratings if are_outliers else labels
    assert profile.n_rows == profile.weight_sum == len(expected)
    assert profile.target.scale == pytest.approx(np.std(expected))
