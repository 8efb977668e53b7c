"""Adjacent bins of a number share strength, and spikes survive, in every kind of SGD run."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from fieldwise import DataSpec, Settings, fit
from fieldwise.distributed import schedule, simulate
from fieldwise.training.base.observer import Observer
from fieldwise.training.sgd import smoothing
from fieldwise.training.update import update

SPEC = DataSpec(task="regression", columns={"x": "number", "z": "number"})
SETTINGS = Settings("sgd", n_factors=4, max_epochs=8, patience=8, effort=0.01, threads=1)
UPDATE_SETTINGS = Settings(threads=1)
N_VALUES = 100
SPIKE_VALUE = 40
SPIKE_HEIGHT = 3
ENTRY_POINTS = {"fit": fit, "simulate": partial(simulate, workers=2)}


def make_table(n_rows, seed, noise=1.0, spike_height=0):
    rng = np.random.default_rng(seed)
    x, z = rng.integers(N_VALUES, size=(2, n_rows))
    mean = np.sin(4 * x / N_VALUES) * (0.5 + z / N_VALUES) + spike_height * (x == SPIKE_VALUE)
    return pl.DataFrame({"x": x, "z": z, "label": mean + noise * rng.normal(size=n_rows)})


def compute_squared_error(model):
    table = make_table(2000, seed=1, noise=0)
    return np.mean((model.predict(table) - table["label"].to_numpy()) ** 2)


def measure_spike_height(model):
    table = pl.DataFrame({"x": [SPIKE_VALUE - 3, SPIKE_VALUE, SPIKE_VALUE + 3], "z": [50] * 3})
    return model.predict(table) @ [-0.5, 1, -0.5]


@pytest.mark.parametrize(
    ("entry_point", "family", "max_error_ratio"),
    [("fit", "ffm", 0.5), ("fit", "fm", 0.5), ("fit", "linear", 0.7), ("simulate", "ffm", 0.5)],
)
def test_smoothing_lowers_the_error(entry_point, family, max_error_ratio, monkeypatch):
    arguments = make_table(4000, seed=0), SPEC, replace(SETTINGS, family=family)
    train = partial(ENTRY_POINTS[entry_point], *arguments)
    smoothed_error = compute_squared_error(train())
    monkeypatch.setattr(smoothing, "MIN_CHAIN_BINS", np.inf)
    assert smoothed_error < max_error_ratio * compute_squared_error(train())


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_a_spike_survives_a_fit(entry_point):
    table = make_table(6000, seed=0, spike_height=SPIKE_HEIGHT)
    model = ENTRY_POINTS[entry_point](table, SPEC, replace(SETTINGS, l2=10.0))
    assert measure_spike_height(model) > 0.75 * SPIKE_HEIGHT
    assert len(model.state["outlier_bins"]) < N_VALUES // 10


@pytest.mark.parametrize("has_outlier_bins", [True, False])
def test_a_spike_survives_an_update_that_shifts_the_features(has_outlier_bins):
    table = make_table(6000, seed=0, spike_height=SPIKE_HEIGHT)
    model = fit(table.with_columns(category=pl.lit("old")), SPEC, SETTINGS)
    if not has_outlier_bins:  # As in a model of the sampler.
        del model.state["outlier_bins"]
    new_rows = make_table(6000, seed=2).filter(pl.col("x") != SPIKE_VALUE)
    categories = pl.Series(np.resize(["old", "new", "newer"], len(new_rows)))
    updated = update(model, new_rows.with_columns(category=categories), settings=UPDATE_SETTINGS)
    assert updated.encoder.n_features > model.encoder.n_features
    probe = pl.DataFrame({"x": [SPIKE_VALUE - 3, SPIKE_VALUE], "z": 50, "category": "old"})
    assert np.diff(updated.predict(probe))[0] > 0.5 * SPIKE_HEIGHT


def test_an_update_without_values_of_a_number_keeps_its_bins():
    model = fit(make_table(2000, seed=0), SPEC, SETTINGS)
    new_rows = make_table(1000, seed=2).with_columns(x=pl.lit(None, pl.Float64))
    updated = update(model, new_rows, settings=UPDATE_SETTINGS)
    bins = slice(1, model.encoder.feature_starts[1])
    assert updated.parameters.table[bins] == pytest.approx(model.parameters.table[bins], abs=1e-6)


def test_an_unseen_missing_number_gets_the_mean_prediction():
    table = make_table(4000, seed=0).with_columns(x=pl.min_horizontal("x", 60))
    model = fit(table, SPEC, SETTINGS)
    predictions = model.predict(table.with_columns(x=pl.lit(None, pl.Float64)))
    assert predictions.mean() == pytest.approx(table["label"].mean(), abs=0.05)


def test_a_table_without_numbers_has_no_smoothing_state():
    spec = replace(SPEC, columns={"x": "category", "z": "category"})
    assert "outlier_bins" not in fit(make_table(500, seed=0), spec, SETTINGS).state


class ExitingObserver(Observer):
    """Ends the run, as a kill would, late in the second epoch."""

    def on_progress(self, task, done, total):
        if task == "Epoch 2" and done >= 0.9:
            raise SystemExit


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_the_outlier_test_resumes_from_a_checkpoint(entry_point, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "MIN_CYCLE_ROWS", 1000)
    monkeypatch.setattr(schedule, "MIN_CYCLE_ROWS_PER_FEATURE", 0)
    prior = smoothing.DEFAULT_PRIOR._replace(outlier_z_score=1)  # Many bins are then near it.
    monkeypatch.setattr(smoothing, "DEFAULT_PRIOR", prior)
    train = partial(ENTRY_POINTS[entry_point], make_table(6000, seed=0), SPEC)
    settings = replace(SETTINGS, max_epochs=3)
    expected = train(settings)
    settings = replace(settings, checkpoint=tmp_path / "checkpoint", checkpoint_seconds=0)
    with pytest.raises(SystemExit):
        train(settings, observer=ExitingObserver())
    assert settings.checkpoint.exists()
    resumed = train(settings)
    assert resumed.training["history"][-1]["rmse"] == expected.training["history"][-1]["rmse"]
    assert_array_equal(resumed.state["outlier_bins"], expected.state["outlier_bins"])
    assert_array_equal(resumed.parameters.table, expected.parameters.table)
