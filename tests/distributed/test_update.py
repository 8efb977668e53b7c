"""Updates with all workers in this process, against local updates."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from pair_log import CROSS_SPEC, PairLog, get_cross_tables

from fieldwise import DataSpec, FieldwiseError, Settings, evaluate, fit
from fieldwise.distributed import simulate
from fieldwise.distributed.simulation import LocalWorkerGroup
from fieldwise.distributed.worker import StaleWorkerError
from fieldwise.training.update import update

SETTINGS = Settings(threads=1)
FIT_SETTINGS = Settings("sgd", n_factors=4, max_epochs=3, threads=1, effort=0.01)
LOG = PairLog()
OLD_ROWS = LOG.sample(20_000).filter(pl.col("user") < "u8")
LOG.apply_drift(0.5)
NEW_ROWS = LOG.sample(30_000)
TEST_ROWS = LOG.sample(5000)


@pytest.fixture(scope="module")
def model():
    return fit(OLD_ROWS, CROSS_SPEC, FIT_SETTINGS)


def get_value_counts(model):
    """Equally frequent new values may differ in order."""
    encoder = model.encoder.base
    features = zip(encoder.feature_transforms, encoder.vocabulary.keys, strict=True)
    return dict(zip(features, model.state["counts"], strict=False))


@pytest.mark.parametrize(
    ("row_count", "negative_rate"),
    [(8000, 1), (30_000, 1), (8000, 0.5)],
    ids=["previous statistics", "out-of-fold statistics", "reweighted statistics"],
)
def test_workers_update_like_one_process(model, row_count, negative_rate):
    rows, settings = NEW_ROWS[:row_count], replace(SETTINGS, negative_rate=negative_rate)
    rows = rows.filter((pl.col("label") == 1) | (pl.int_range(row_count) * negative_rate % 1 == 0))
    expected = update(model, rows, settings=settings)
    updated = simulate(rows, settings=settings, workers=3, model=model)
    assert updated.encoder.n_features > model.encoder.n_features
    assert get_value_counts(updated) == get_value_counts(expected)
    assert get_cross_tables(updated) == get_cross_tables(expected)
    assert updated.state.keys() == expected.state.keys()
    assert updated.target == expected.target
    for key in "rows", "updates", "validation_rows", "learning_rate", "l2", "negative_rate":
        assert updated.training[key] == expected.training[key]
    assert updated.training["progressive"] == pytest.approx(
        expected.training["progressive"], rel=0.03
    )
    loss, expected_loss = (evaluate(m, TEST_ROWS)["logloss"] for m in (updated, expected))
    assert loss == pytest.approx(expected_loss, rel=0.01)
    assert loss < 0.97 * evaluate(model, TEST_ROWS)["logloss"]


@pytest.mark.parametrize("family", ["ffm", "poly2"])
def test_a_weighted_regression_is_updated_from_a_file(family, tmp_path):
    weights = np.random.default_rng(0).uniform(1, 9, 8000)
    rows = NEW_ROWS[:8000].with_columns(
        label=10 * pl.col("label") + 5 * (pl.col("site") < "s3"), weight=weights
    )
    model = fit(
        rows[:4000],
        DataSpec(task="regression", weight="weight"),
        replace(FIT_SETTINGS, family=family),
    )
    rows[4000:].write_csv(tmp_path / "rows.csv")
    expected = update(model, tmp_path / "rows.csv", settings=SETTINGS)
    updated = simulate(tmp_path / "rows.csv", settings=SETTINGS, workers=2, model=model)
    assert updated.training["weight_kind"] == expected.training["weight_kind"] == "importance"
    change = np.abs(expected.predict(rows) - model.predict(rows)).mean()
    assert np.abs(expected.predict(rows) - updated.predict(rows)).mean() < change / 2


def test_a_repeated_cycle_gives_the_same_model_and_counts_its_rows_once(model, monkeypatch):
    expected = simulate(NEW_ROWS[:4000], settings=SETTINGS, workers=2, model=model)
    run_cycle = LocalWorkerGroup.run_cycle

    def fail_once(workers, round_numbers):
        monkeypatch.undo()
        run_cycle(workers, round_numbers)
        raise StaleWorkerError

    monkeypatch.setattr(LocalWorkerGroup, "run_cycle", fail_once)
    recovered = simulate(NEW_ROWS[:4000], settings=SETTINGS, workers=2, model=model)
    assert recovered.training["recoveries"] == 1
    assert recovered.training["progressive"] == expected.training["progressive"]
    assert_array_equal(recovered.parameters.table, expected.parameters.table)


def test_options_that_conflict_with_the_model_or_with_workers_are_rejected(model):
    with pytest.raises(FieldwiseError, match="the model has 4 factors"):
        simulate(NEW_ROWS, settings=Settings(n_factors=8), workers=2, model=model)
    slate_model = replace(model, target=replace(model.target, group="user"))
    with pytest.raises(FieldwiseError, match="updated on one machine"):
        simulate(NEW_ROWS, workers=2, model=slate_model)
