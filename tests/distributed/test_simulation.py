"""Distributed training and its effect on the loss, with all workers in this process."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from fieldwise import DataSpec, FieldwiseError, Settings, fit
from fieldwise.datasets import ClickLog
from fieldwise.distributed import schedule, simulate, simulation
from fieldwise.distributed.simulation import LocalWorkerGroup
from fieldwise.distributed.worker import StaleWorkerError, Worker

NO_SEARCH = Settings("sgd", n_factors=4, threads=1, effort=0.01)
MAX_EPOCHS = 3  # For workers to reach the best loss of a local fit, which has no such limit.


@pytest.fixture(autouse=True)
def aggregate_few_features_each_round(monkeypatch):
    """As in a large table, most features are then aggregated only every few rounds."""
    monkeypatch.setattr(schedule, "MIN_ROUND_FLOATS", 1 << 14)


@pytest.fixture(scope="module")
def train_and_valid():
    log = ClickLog(12, largest=3000)
    return log.sample(150_000), log.sample(30_000)


@pytest.fixture(scope="module")
def local_model(train_and_valid):
    train, valid = train_and_valid
    return fit(train, settings=NO_SEARCH, valid=valid)


def get_best_loss(model):
    metric = model.target.loss.primary_metric
    return min(epoch[metric] for epoch in model.training["history"])


def test_one_worker_trains_like_a_local_fit(train_and_valid, local_model):
    train, valid = train_and_valid
    model = simulate(train, settings=NO_SEARCH, valid=valid, workers=1)
    assert get_best_loss(model) == pytest.approx(get_best_loss(local_model), rel=1e-3)
    assert np.abs(model.predict(valid) - local_model.predict(valid)).mean() < 0.01


@pytest.mark.parametrize(("workers", "tolerance"), [(2, 0.002), (8, 0.005), (32, 0.005)])
def test_many_workers_reach_about_the_local_loss(train_and_valid, local_model, workers, tolerance):
    train, valid = train_and_valid
    settings = replace(NO_SEARCH, max_epochs=MAX_EPOCHS)
    model = simulate(train, settings=settings, valid=valid, workers=workers)
    assert get_best_loss(model) <= get_best_loss(local_model) * (1 + tolerance)
    assert model.training["rows"] == len(train)
    assert_array_equal(model.state["counts"], local_model.state["counts"])


def test_many_workers_with_few_rows_each_stay_stable():
    log = ClickLog(8, largest=100)
    settings = replace(NO_SEARCH, max_epochs=12, patience=12)
    arguments = log.sample(16_000), None, settings, log.sample(5000)
    local_loss = fit(*arguments).training["history"][-1]["logloss"]
    assert simulate(*arguments, workers=16).training["history"][-1]["logloss"] < 1.01 * local_loss


@pytest.mark.parametrize("family", ["fm", "poly2", "linear"])
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_other_families_with_list_columns_reach_about_the_local_loss(family, task):
    log = ClickLog(5, largest=200, lists=1)
    settings = replace(NO_SEARCH, family=family)
    train, valid, spec = log.sample(100_000), log.sample(25_000), DataSpec(task=task)
    model = simulate(train, spec, replace(settings, max_epochs=MAX_EPOCHS), valid, workers=3)
    assert get_best_loss(model) <= get_best_loss(fit(train, spec, settings, valid)) * 1.005


def test_the_classes_of_a_spec_allow_rows_of_one_class():
    rows = ClickLog(4, largest=50).sample(2000).with_columns(label=pl.lit("no"))
    model = simulate(rows, DataSpec(classes=("yes", "no")), NO_SEARCH, workers=2)
    assert model.target.classes == ("no", "yes")
    assert model.predict(rows).max() < 0.1


def test_the_threads_of_a_worker_do_not_change_the_model(monkeypatch):
    rows = ClickLog(24, largest=500).sample(60_000)
    settings = replace(NO_SEARCH, max_epochs=2)
    expected = simulate(rows, settings=settings, workers=2)
    monkeypatch.setattr(simulation, "Worker", lambda threads: Worker(threads=2))
    model = simulate(rows, settings=settings, workers=2)
    assert_array_equal(model.parameters.table, expected.parameters.table)


def test_repeating_a_cycle_after_a_lost_worker_gives_the_same_bits(monkeypatch):
    rows = ClickLog(20).sample(200_000)
    settings = replace(NO_SEARCH, max_epochs=2, validation_fraction=0)
    expected = simulate(rows, settings=settings, workers=2)
    results = []
    run_cycle = LocalWorkerGroup.run_cycle

    def fail_second_cycle(workers, round_numbers):
        results.append(run_cycle(workers, round_numbers))
        if len(results) == 2:
            raise StaleWorkerError
        return results[-1]

    monkeypatch.setattr(LocalWorkerGroup, "run_cycle", fail_second_cycle)
    recovered = simulate(rows, settings=settings, workers=2)
    assert recovered.training["recoveries"] == 1
    assert_array_equal(recovered.parameters.table, expected.parameters.table)


def test_a_cycle_that_always_fails_ends_the_run(train_and_valid, monkeypatch):
    def fail_cycle(*_):
        raise StaleWorkerError

    monkeypatch.setattr(LocalWorkerGroup, "run_cycle", fail_cycle)
    with pytest.raises(FieldwiseError, match="lost 4 times"):
        simulate(train_and_valid[0][:2000], workers=2)
