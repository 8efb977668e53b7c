import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise import DataSpec, Settings, evaluate, fit
from fieldwise.data.profiling import time_columns
from fieldwise.data.profiling.roles import choose_transforms
from fieldwise.distributed.simulation import simulate
from fieldwise.training.preparation import pipeline
from fieldwise.training.update import update

FIRST_DAY = np.datetime64("2024-03-01", "s")
N_DAYS = 30
N_DEVICES = 4
REGRESSION = DataSpec(task="regression")
NOISE = np.random.default_rng(1).normal(size=(N_DAYS, N_DEVICES))
SHOCKS = NOISE - NOISE.mean(axis=0)
TREND = np.tile(np.linspace(-2, 2, N_DAYS)[:, None], N_DEVICES)


def make_rows(days, devices):
    dates = FIRST_DAY + np.asarray(days) * np.timedelta64(1, "D")
    return pl.DataFrame({"date": dates.astype("datetime64[ms]"), "device": devices})


def make_table(effects, row_count=3000, first_day=0):
    """The label is `effects[day, device]` plus noise."""
    rng = np.random.default_rng(0)
    days = np.sort(rng.integers(len(effects), size=row_count))
    devices = rng.integers(N_DEVICES, size=row_count)
    labels = effects[days, devices] + rng.normal(0, 0.3, row_count)
    return make_rows(first_day + days, devices).with_columns(label=labels)


def create_settings(**overrides):
    return Settings(**{"solver": "sgd", "threads": 1, "max_epochs": 8, **overrides})


def predict_devices(model, first_day):
    """Return each device's mean prediction over a week."""
    days = first_day + np.repeat(np.arange(7), N_DEVICES)
    rows = make_rows(days, np.tile(np.arange(N_DEVICES), 7))
    return model.predict(rows).reshape(7, N_DEVICES).mean(axis=0)


@pytest.mark.parametrize(
    ("solver", "family"),
    [("sgd", "ffm"), ("bayes", "ffm"), ("sgd", "fm"), ("sgd", "linear"), ("sgd", "poly2")],
)
def test_a_trend_keeps_its_level_and_shocks_are_averaged(solver, family):
    settings = create_settings(solver=solver, family=family)
    model = fit(make_table(TREND), REGRESSION, settings)
    assert_allclose(predict_devices(model, N_DAYS), 2, atol=0.4)
    assert_allclose(predict_devices(model, -7), -2, atol=0.4)
    model = fit(make_table(SHOCKS), REGRESSION, settings)
    assert_allclose(predict_devices(model, N_DAYS), 0, atol=0.4)
    assert np.abs(SHOCKS[-1]).max() > 0.9


def test_workers_extrapolate():
    model = simulate(make_table(TREND), REGRESSION, create_settings(), workers=2)
    assert_allclose(predict_devices(model, N_DAYS), 2, atol=0.4)


def test_a_pair_keeps_its_trend():
    signs = np.array([1, -1, 1, -1])
    model = fit(make_table(TREND * signs), REGRESSION, create_settings(solver="bayes"))
    assert_allclose(predict_devices(model, N_DAYS), 2 * signs, atol=0.4)


def test_the_level_is_separate_from_the_shocks_of_a_pair():
    pair_shocks = SHOCKS - SHOCKS.mean(axis=1, keepdims=True)
    model = fit(make_table(TREND + pair_shocks), REGRESSION, create_settings(solver="bayes"))
    assert_allclose(predict_devices(model, N_DAYS), 2, atol=0.4)


def test_later_validation_rows_are_scored_with_extrapolated_bins():
    later = make_table(np.full((5, N_DEVICES), 2), 300, first_day=N_DAYS)
    model = fit(make_table(TREND), REGRESSION, create_settings(), valid=later)
    best_rmse = model.training["history"][model.training["best_epoch"] - 1]["rmse"]
    assert best_rmse < 1  # The mean label gives 2.
    assert evaluate(model, later)["rmse"] == pytest.approx(best_rmse, rel=1e-5)


def test_a_time_split_extrapolates_several_bins_and_the_refit_trains_them():
    effects = np.concatenate([TREND[:-2], np.full((2, N_DEVICES), 3)])
    spec = DataSpec(task="regression", time_column="date")
    model = fit(make_table(effects), spec, create_settings(solver="bayes", validation_fraction=0.2))
    assert model.training["history"][-1]["rmse"] < 1.5  # The mean label gives over 2.
    assert_allclose(predict_devices(model, N_DAYS), 3, atol=0.4)


def test_several_periods_preserve_the_mean_prediction(monkeypatch):
    def choose_with_periods(profile):
        transforms = choose_transforms(profile)
        periods = time_columns.create_optional_time_transforms(profile, transforms)
        assert [period.field for period in periods] == ["date.6h", "date.2h", "date.30min"]
        return transforms + periods

    monkeypatch.setattr(time_columns, "MIN_MEAN_BIN_COUNT", 10)
    monkeypatch.setattr(pipeline, "choose_transforms", choose_with_periods)
    rng = np.random.default_rng(0)
    hours = rng.integers(24 * N_DAYS, size=10_000)
    logits = -2.5 + 1.5 * rng.normal(size=4 * N_DAYS)[hours // 6]
    labels = rng.random(len(hours)) < 1 / (1 + np.exp(-logits))
    times = (FIRST_DAY + hours * np.timedelta64(1, "h")).astype("datetime64[ms]")
    model = fit({"date": times, "label": labels}, settings=create_settings())
    predictions = model.predict({"date": times + np.timedelta64(35, "D")})
    assert predictions.mean() == pytest.approx(labels.mean(), rel=0.1)


@pytest.mark.parametrize("solver", ["sgd", "bayes"])
def test_an_update_trains_the_last_bin_from_the_totals_of_the_others(solver):
    model = fit(make_table(SHOCKS), REGRESSION, create_settings(solver=solver))
    last_bin = model.encoder.feature_starts[1] - 1
    for name in {"counts", "sums"} & set(model.state):
        assert model.state[name][last_bin] == pytest.approx(model.state[name][2:last_bin].sum())

    later = make_table(np.full((5, N_DEVICES), 2), first_day=N_DAYS)
    updated = update(model, later, settings=Settings(threads=1))
    assert updated.parameters.linear[last_bin] > model.parameters.linear[last_bin] + 0.05
    assert_array_equal(updated.parameters.table[:last_bin], model.parameters.table[:last_bin])


@pytest.mark.parametrize(
    "dates", [["2024-03-01"], ["2024-03-01", None], ["2024-03-01", "2024-03-09"]]
)
def test_a_column_with_few_dates_is_extrapolated(dates):
    table = {"date": dates * 20, "label": np.linspace(1, 2, 20 * len(dates))}
    model = fit(table, REGRESSION, create_settings())
    assert_allclose(model.predict({"date": ["2020-01-01", "2030-01-01"]}), 1.5, atol=0.2)
