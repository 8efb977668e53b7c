"""What a default fit selects, on tables whose structure is known."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from cross_tables import add_times, draw_labels, make_memory_table, make_triple_table
from numpy.testing import assert_array_equal

from fieldwise import DataSpec, Settings, evaluate, fit
from fieldwise.data.negatives import WithNegatives
from fieldwise.datasets import make_clicks
from fieldwise.training.crosses.building import KEY_BYTES
from fieldwise.training.crosses.screening import CrossScreener
from fieldwise.training.driver import Interrupted
from fieldwise.training.preparation.memory import estimate_feature_bytes
from fieldwise.training.search import cost
from fieldwise.training.sgd.factory import SgdFactory

MEMORY_TABLE = make_memory_table(14_000)
TRAIN, TEST = MEMORY_TABLE[:12_000], MEMORY_TABLE[12_000:]
NO_CROSSES = DataSpec(crosses=None)
STRUCTURE_ONLY = Settings("sgd", n_factors=4, learning_rate=0.8, l2=4)


def list_crosses(model):
    return [cross.name for cross in model.encoder.crosses]


@pytest.fixture
def solver_problems(monkeypatch):
    """The problem of every SGD solver that is created."""
    problems = []
    create_solver = SgdFactory.create_solver

    def record_problem(factory, problem, max_epochs):
        problems.append(problem)
        return create_solver(factory, problem, max_epochs)

    monkeypatch.setattr(SgdFactory, "create_solver", record_problem)
    return problems


@pytest.mark.parametrize(("task", "metric"), [("binary", "logloss"), ("regression", "rmse")])
def test_a_rare_pair_gets_a_statistic_that_counts_all_rows(task, metric):
    model = fit(TRAIN, DataSpec(task=task))
    baseline = fit(TRAIN, DataSpec(task=task, crosses=None))
    assert "mean(item_id*user_id)" in list_crosses(model)
    assert not list_crosses(baseline)
    assert evaluate(model, TEST)[metric] < 0.98 * evaluate(baseline, TEST)[metric]
    assert {table.counts.sum() for table in model.encoder.statistics.values()} == {len(TRAIN)}


def test_an_effect_of_three_columns_gets_an_embedded_cross():
    table = make_triple_table()
    model = fit(table[:17_000])
    assert list_crosses(model)[0] == "a_id*b_id"
    baseline_loss = evaluate(fit(table[:17_000], NO_CROSSES), table[17_000:])["logloss"]
    assert evaluate(model, table[17_000:])["logloss"] < 0.85 * baseline_loss


def test_a_named_statistic_of_noise_does_not_harm_the_model():
    table = make_memory_table(14_000, effect_scale=0)
    model = fit(table[:12_000], DataSpec(crosses=[("user_id", "item_id")]))
    assert list_crosses(model) == ["mean(item_id*user_id)"]
    assert evaluate(model, table[12_000:])["logloss"] < 1.005 * np.log(2)


def test_data_that_pairs_explain_gets_no_cross():
    assert not list_crosses(fit(make_clicks(10_000, fields=5, largest=200)))


def test_validation_rows_of_one_class_select_no_cross():
    assert not list_crosses(fit(TRAIN.with_columns(label=pl.int_range(pl.len()) < 3)))


def test_no_statistic_is_selected_if_the_rows_have_an_order_that_folds_cannot_follow():
    spec = DataSpec(time_column="time", columns={"time": "ignore"})
    assert not fit(add_times(TRAIN), spec, STRUCTURE_ONLY).encoder.n_cross_keys


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_random_split_selects_no_statistic_that_identifies_an_impression(is_shuffled):
    """Each impression has four rows and one click, which the other three rows would reveal."""
    rng = np.random.default_rng(0)
    n_impressions = 4000
    users, pages = np.repeat(rng.integers(150, size=(2, n_impressions)), 4, axis=1)
    labels = np.tile(np.arange(4), n_impressions) == np.repeat(
        rng.integers(4, size=n_impressions), 4
    )
    items = rng.integers(500, size=len(labels))
    table = pl.DataFrame({"user_id": users, "page_id": pages, "item_id": items, "label": labels})
    if is_shuffled:
        table = table.sample(fraction=1, shuffle=True, seed=0)
    assert not list_crosses(fit(table, settings=STRUCTURE_ONLY))
    # Validation rows that the user gives define the task.
    is_given = np.arange(len(table)) % 7 == 0
    assert list_crosses(fit(table.filter(~is_given), None, STRUCTURE_ONLY, table.filter(is_given)))


def test_duplicated_rows_do_not_make_a_statistic_trusted():
    table = make_memory_table(8000, effect_scale=0)
    spec = DataSpec(crosses=[("user_id", "item_id", "page_id")])
    model = fit(pl.concat([table[:6000]] * 2), spec, replace(STRUCTURE_ONLY, n_factors=0))
    assert np.abs(model.parameters.linear[model.encoder.feature_starts[-2] :]).max() < 0.5


def test_the_selection_is_the_same_on_any_number_of_threads():
    first, second = (fit(TRAIN, settings=replace(STRUCTURE_ONLY, threads=n)) for n in (1, 2))
    assert list_crosses(first)
    assert_array_equal(first.parameters.table, second.parameters.table)


def test_a_low_effort_or_sampled_negatives_select_no_cross():
    assert list_crosses(fit(TRAIN, settings=STRUCTURE_ONLY))
    assert not list_crosses(fit(TRAIN, settings=replace(STRUCTURE_ONLY, effort=0.9)))
    source = WithNegatives(TRAIN.drop("label"), item_columns=["item_id"], negatives=1)
    assert not list_crosses(fit(source, settings=STRUCTURE_ONLY))


@pytest.mark.parametrize("crosses", ["auto", [("user_id", "item_id")]])
def test_max_memory_bounds_the_crosses(crosses):
    max_memory = 400_000
    model = fit(
        TRAIN, DataSpec(crosses=crosses), Settings("sgd", n_factors=4, max_memory=max_memory)
    )
    encoder = model.encoder
    table_bytes = encoder.n_features * estimate_feature_bytes(encoder.n_fields, 4)
    assert table_bytes + KEY_BYTES * encoder.n_cross_keys <= max_memory
    assert crosses == "auto" or encoder.n_cross_keys > 0


def test_a_large_job_searches_on_a_sample_and_trains_on_all_rows(monkeypatch, solver_problems):
    monkeypatch.setattr(cost, "SAMPLE_ROWS", 6000)
    monkeypatch.setattr(cost, "MIN_SAMPLING_RATIO", 1.5)
    model = fit(TRAIN, settings=STRUCTURE_ONLY, valid=TEST)
    *trial_rows, final_rows = (problem.statistics.n_rows for problem in solver_problems)
    assert max(trial_rows) < 6500 and final_rows == len(TRAIN)
    assert list_crosses(model)


def test_an_expensive_job_with_no_evidence_trains_once(monkeypatch, solver_problems):
    for name in "SMALL_JOB_FLOATS", "CHEAP_FLOATS_PER_ROW", "CHEAP_EPOCH_FLOATS":
        monkeypatch.setattr(cost, name, 1)
    table = make_clicks(12_000, fields=8, largest=2000)
    fit(table[:10_000], settings=Settings("sgd"), valid=table[10_000:])
    assert len(solver_problems) == 1


def test_ctrl_c_in_the_screening_keeps_the_pilot(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(CrossScreener, "select_crosses", interrupt)
    with pytest.raises(Interrupted) as caught:
        fit(TRAIN)
    assert caught.value.model.training["best_epoch"] >= 1


def make_timetable(n_rows=70_000):
    """Each quarter of an hour has an effect, and so has each day."""
    rng = np.random.default_rng(0)
    table = add_times(pl.DataFrame({"stop_id": rng.integers(5, size=n_rows)}))
    seconds = table["time"].dt.epoch("s").to_numpy()
    scores = rng.normal(0, 1.5, 96)[seconds % 86_400 // 900]
    scores += rng.normal(0, 1, 120)[(seconds - seconds[0]) // 21_600 % 120]
    return table.with_columns(label=draw_labels(scores, rng))


def test_finer_times_of_day_are_added_and_periods_are_not_for_later_validation_rows():
    table = make_timetable()
    model = fit(table[:60_000], settings=STRUCTURE_ONLY, valid=table[60_000:])
    assert "time.15min" in model.encoder.field_names
    assert not {"time.6h", "time.2h"} & set(model.encoder.field_names)
    row = table.row(-1, named=True)
    assert model.predict_one(row) == pytest.approx(model.predict(table[-1:])[0])
