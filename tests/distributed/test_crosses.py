"""Crosses and the search for them, with all workers in this process."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from pair_log import CROSS_SPEC, PairLog, get_cross_tables

from fieldwise import DataSpec, Settings, evaluate, fit
from fieldwise.distributed import pipeline, simulate
from fieldwise.distributed.simulation import LocalWorkerGroup
from fieldwise.distributed.worker import Worker
from fieldwise.training.base.observer import Observer
from fieldwise.training.crosses import counting
from fieldwise.training.crosses.counting import FoldCells, merge_fold_cells
from fieldwise.training.driver import Interrupted
from fieldwise.training.search.trials import PROGRESS_TASK

SETTINGS = Settings("sgd", n_factors=4, max_epochs=3, threads=1, effort=0.01)
SEARCH_SETTINGS = replace(SETTINGS, effort=1)
LOG = PairLog()
ROWS = LOG.sample(30_000)
VALIDATION_ROWS = LOG.sample(5000)
DATED_ROWS = ROWS.with_columns(
    time=pl.lit(datetime(2024, 1, 1)) + pl.duration(minutes=5 * pl.int_range(len(ROWS)))
)


def test_tables_and_encoded_rows_equal_those_of_a_local_fit():
    arguments = ROWS, CROSS_SPEC, SETTINGS, VALIDATION_ROWS
    model = simulate(*arguments, workers=3)
    expected = fit(*arguments)
    assert get_cross_tables(model) == get_cross_tables(expected)
    n_compared = model.encoder.feature_starts[-2]  # Equally frequent keys differ in order.
    assert_array_equal(model.state["counts"][:n_compared], expected.state["counts"][:n_compared])
    loss = evaluate(model, VALIDATION_ROWS)["logloss"]
    assert loss == pytest.approx(min(epoch["logloss"] for epoch in model.training["history"]))
    assert loss < 1.01 * evaluate(expected, VALIDATION_ROWS)["logloss"]


def test_validation_rows_are_not_counted():
    model = simulate(ROWS, CROSS_SPEC, SETTINGS, workers=2)
    assert model.encoder.statistics[4].counts.sum() == model.training["rows"] < len(ROWS)


def test_a_worker_may_have_no_rows():
    model = simulate(
        ROWS[:5].with_columns(label=pl.Series([0, 1, 0, 1, 0])), CROSS_SPEC, SETTINGS, workers=6
    )
    assert model.training["rows"] == 5


def test_a_restarted_worker_rebuilds_the_same_rows(monkeypatch):
    """The workers drop the optional transforms of the date, and then append the crosses."""
    settings = replace(SEARCH_SETTINGS, validation_fraction=0)
    expected = simulate(DATED_ROWS, CROSS_SPEC, settings, workers=2)
    converter_counts = []

    def restart_before(method):
        def restart_and_call(workers, argument):
            converter_counts.append(len(workers._loaders[1].converters))
            if method.__name__ == "map_shards" or (
                argument.start and converter_counts.count(2) < 4
            ):
                workers._workers[1] = Worker(threads=1)
            return method(workers, argument)

        return restart_and_call

    for name in "map_shards", "run_cycle":
        monkeypatch.setattr(LocalWorkerGroup, name, restart_before(getattr(LocalWorkerGroup, name)))
    recovered = simulate(DATED_ROWS, CROSS_SPEC, settings, workers=2)
    assert (converter_counts[-1], recovered.training["recoveries"]) == (2, 1)
    assert_array_equal(recovered.parameters.table, expected.parameters.table)


def test_a_merge_stops_admitting_keys_and_keeps_counting_the_admitted_ones(monkeypatch):
    monkeypatch.setattr(counting, "MERGE_CHUNK_CELLS", 2)
    ones = np.ones(6, np.float32)
    cells = FoldCells(np.arange(1, 7), np.full(6, 3, np.uint8), ones, ones / 2)
    keys, counts, sums = merge_fold_cells([cells, cells], max_keys=4)
    assert keys.tolist() == [1, 2, 3, 4]
    assert (
        counts[:, 3].tolist() == counts.sum(axis=1).tolist() == (2 * sums[:, 3]).tolist() == [2] * 4
    )


def test_the_search_uses_a_bounded_sample_and_its_crosses_count_all_rows(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_SEARCH_ROWS", 20_000)
    samples = []
    search_with_sgd = pipeline.search_with_sgd

    def record_sample(data, *args, **kwargs):
        samples.append(data)
        return search_with_sgd(data, *args, **kwargs)

    monkeypatch.setattr(pipeline, "search_with_sgd", record_sample)
    model = simulate(ROWS, None, SEARCH_SETTINGS, VALIDATION_ROWS, workers=2)
    assert len(samples[0].problem.examples) == pytest.approx(20_000, rel=0.02)
    assert model.encoder.crosses[0].field == "mean(item*user)"
    assert model.encoder.statistics[4].counts.sum() == len(ROWS)
    plain_model = simulate(ROWS, DataSpec(crosses=None), SETTINGS, VALIDATION_ROWS, workers=2)
    loss, plain_loss = (evaluate(m, VALIDATION_ROWS)["logloss"] for m in (model, plain_model))
    assert loss < 0.95 * plain_loss


def test_ctrl_c_in_the_search_keeps_the_best_trial():
    class InterruptingObserver(Observer):
        def on_progress(self, task, done, total):
            if task == PROGRESS_TASK:
                raise KeyboardInterrupt

    with pytest.raises(Interrupted) as exception_info:
        simulate(ROWS, None, SEARCH_SETTINGS, VALIDATION_ROWS, InterruptingObserver(), workers=2)
    assert evaluate(exception_info.value.model, VALIDATION_ROWS)["auc"] > 0.52
