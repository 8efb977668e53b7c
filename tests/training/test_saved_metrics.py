"""The reported epoch and metrics are those of the saved model, which never loses to a constant."""

import numpy as np
import polars as pl
import pytest
from additive_log import sample_clicks
from cross_tables import add_times

from fieldwise import DataSpec, Settings, evaluate, fit
from fieldwise.errors import FieldwiseWarning

TABLE = sample_clicks(2000)
VALID = sample_clicks(400, seed=1)
both_solvers = pytest.mark.parametrize("solver", ["bayes", "sgd"])


def assert_metrics_match(metrics, model, rows):
    expected = evaluate(model, rows)
    assert metrics
    assert {name: expected[name] for name in metrics} == pytest.approx(metrics, rel=1e-5)


@both_solvers
@pytest.mark.parametrize("validation_intercept", [-1.5, -1.5 + np.log(0.2)])
def test_metrics_with_a_negative_rate_are_those_of_evaluate(solver, validation_intercept):
    valid = sample_clicks(400, seed=1, intercept=validation_intercept)
    model = fit(TABLE, settings=Settings(solver, negative_rate=0.2, max_epochs=3), valid=valid)
    assert_metrics_match(model.training["metrics"], model, valid)
    best_record = model.training["history"][model.training["best_epoch"] - 1]
    is_epoch_exact = best_record["logloss"] == pytest.approx(model.training["metrics"]["logloss"])
    assert is_epoch_exact == (validation_intercept < -1.5)


def test_metrics_with_weights_and_dated_statistics_are_those_of_evaluate():
    table, valid = (
        add_times(rows, n_days).with_columns(weight=1.5 + pl.col("slot") + pl.col("label"))
        for rows, n_days in ((TABLE, 30), (VALID, 10))
    )
    spec = DataSpec(weight="weight", crosses=[("user_id", "item_id")])
    model = fit(table, spec, Settings("sgd"), valid)
    assert_metrics_match(model.training["metrics"], model, valid)


def test_a_refitted_sampler_reports_its_last_epoch():
    model = fit(add_times(TABLE), DataSpec(time_column="time"), Settings("bayes", max_epochs=6))
    assert model.training["refitted"]
    assert model.training["best_epoch"] == 6


@both_solvers
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_model_that_loses_on_validation_rows_becomes_a_constant(solver, task):
    table = sample_clicks(2000, intercept=0.3)
    flipped = sample_clicks(400, seed=1, intercept=0.3).with_columns(label=1 - pl.col("label"))
    with pytest.warns(FieldwiseWarning, match="almost a constant"):
        model = fit(table, DataSpec(task=task), Settings(solver, max_epochs=3), flipped)
    np.testing.assert_allclose(model.predict(flipped), table["label"].mean(), atol=2e-3)
    assert_metrics_match(model.training["metrics"], model, flipped)


def test_an_overconfident_model_is_shrunk_until_it_beats_a_constant():
    def sample_with_label_noise(seed):
        is_flipped = pl.Series(np.random.default_rng(seed).random(3000) < 0.35)
        rows = sample_clicks(3000, seed, intercept=0.3)
        return rows.with_columns(label=pl.col("label") ^ is_flipped.cast(int))

    valid = sample_with_label_noise(seed=1)
    with pytest.warns(FieldwiseWarning, match=r"shrunk to \d+% of its effects"):
        model = fit(sample_clicks(2000, intercept=0.3), settings=Settings("bayes"), valid=valid)
    assert_metrics_match(model.training["metrics"], model, valid)
    assert evaluate(model, sample_with_label_noise(seed=2))["auc"] > 0.54
    assert model.training["metrics"]["logloss"] < np.log(2)


def test_the_sampler_is_checked_on_its_leave_one_out_estimate():
    noise = TABLE.with_columns(label=np.random.default_rng(0).normal(size=len(TABLE)))
    with pytest.warns(FieldwiseWarning, match="a constant has"):
        model = fit(noise, DataSpec(task="regression"), Settings(max_epochs=3))
    assert model.training["validation_rows"] == 0
    assert model.training["shrinkage"] < 1
