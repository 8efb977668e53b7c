import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from fieldwise import DataSpec, Settings, evaluate, fit
from fieldwise.distributed.simulation import simulate
from fieldwise.training.base.observer import Observer
from fieldwise.training.driver import train_model
from fieldwise.training.hybrid import HybridFactory
from fieldwise.training.preparation import unseen_values
from fieldwise.training.preparation.pipeline import plan_model, profile_source
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.update import update

FIRST_DAY = np.datetime64("2024-03-01", "ms")
DAY_COUNT = 6
ROWS_PER_DAY = 500
POPULAR_FRACTION = 0.75
POPULAR_LABEL, RARE_LABEL = 2.0, -2.0
UNSEEN_LABEL = POPULAR_FRACTION * POPULAR_LABEL + (1 - POPULAR_FRACTION) * RARE_LABEL
REGRESSION = DataSpec(task="regression")

pytestmark = pytest.mark.filterwarnings("ignore:.*were not seen in training")


def make_log(first_day=0, day_count=DAY_COUNT, daily_trend=0.0):
    """Each day has 5 new popular items, which prefer device 1, and many new rare ones."""
    rng = np.random.default_rng(first_day)
    days = np.repeat(first_day + np.arange(day_count), ROWS_PER_DAY)
    is_popular = rng.random(len(days)) < POPULAR_FRACTION
    items = np.where(is_popular, rng.integers(5, size=len(days)), rng.integers(5, 500, len(days)))
    devices = rng.integers(2, size=len(days))
    labels = np.where(is_popular, POPULAR_LABEL + 2 * devices - 1, RARE_LABEL)
    return pl.DataFrame(
        {
            "date": FIRST_DAY + days * np.timedelta64(1, "D"),
            "day": days,
            "item_id": [f"item_{day}_{item}" for day, item in zip(days, items, strict=True)],
            "device": devices,
            "label": labels + daily_trend * days + rng.normal(0, 0.3, len(days)),
        }
    )


LOG = make_log()
DATED_LOG = LOG.drop("day")
ORDERED_LOG = LOG.drop("day", "date")
NEXT_DAY = make_log(DAY_COUNT, 1)
SINGLETONS = LOG.filter(pl.col("item_id").is_unique())


def shuffle_rows(table):
    return table.sample(fraction=1, shuffle=True, seed=0)


def create_settings(**overrides):
    return Settings(**{"solver": "sgd", "threads": 1, "max_epochs": 4, "effort": 0.2, **overrides})


def encode_table(table, spec=REGRESSION, valid=None, settings=None):
    request = TrainingRequest.open(table, spec, settings or create_settings(), valid)
    return unseen_values.encode_with_churn(request, plan_model(request, profile_source(request)))


def list_churning_columns(table, valid=None):
    return [transform.column for transform in encode_table(table, valid=valid).churn]


def assert_predicts_unseen_label(model, rows=NEXT_DAY):
    assert model.predict(rows).mean() == pytest.approx(UNSEEN_LABEL, abs=0.25)


@pytest.mark.parametrize("solver", ["sgd", "bayes"])
def test_unseen_values_get_the_mean_of_new_values_and_rare_values_keep_theirs(solver):
    model = fit(shuffle_rows(DATED_LOG), REGRESSION, create_settings(solver=solver))
    assert_predicts_unseen_label(model)
    predictions = NEXT_DAY.with_columns(score=model.predict(NEXT_DAY))
    device_means = predictions.group_by("device").agg(pl.col("score").mean()).sort("device")
    assert np.diff(device_means["score"])[0] == pytest.approx(2 * POPULAR_FRACTION, abs=0.5)
    assert model.predict(SINGLETONS).mean() == pytest.approx(RARE_LABEL, abs=0.3)


@pytest.mark.parametrize("family", ["ffm", "fm", "linear", "poly2"])
def test_the_row_order_tells_time(family):
    assert_predicts_unseen_label(fit(ORDERED_LOG, REGRESSION, create_settings(family=family)))


@pytest.mark.parametrize("time_column", ["date", "day"])
def test_a_time_column_tells_time(time_column):
    table = shuffle_rows(LOG.select(time_column, *ORDERED_LOG.columns))
    spec = DataSpec(task="regression", time_column=time_column)
    assert_predicts_unseen_label(fit(table, spec, create_settings()))


def test_a_classifier_predicts_the_rate_of_new_values():
    table = ORDERED_LOG.with_columns(label=(pl.col("label") > 2).cast(pl.Int8))
    predictions = fit(table, settings=create_settings()).predict(NEXT_DAY)
    assert predictions.mean() == pytest.approx(POPULAR_FRACTION / 2, abs=0.04)


def test_the_hybrid_solver_and_workers_predict_unseen_values():
    settings = create_settings(max_epochs=3)
    data = unseen_values.tie_rare_features(encode_table(DATED_LOG, settings=settings))
    factory = HybridFactory(data.target, settings, n_sampler_rows=1000)
    assert_predicts_unseen_label(train_model(data, factory, 3, settings, Observer()))
    assert_predicts_unseen_label(simulate(DATED_LOG, REGRESSION, settings, workers=2))


def test_columns_that_are_new_together_share_the_correction():
    def add_columns(table):
        item_id = pl.col("item_id")
        return table.with_columns(page_id=item_id, tags=pl.concat_list(item_id, pl.lit("news")))

    model = fit(add_columns(ORDERED_LOG), REGRESSION, create_settings())
    assert_predicts_unseen_label(model, add_columns(NEXT_DAY))


def test_a_cross_keeps_the_means_of_unseen_and_rare_values():
    spec = DataSpec(task="regression", crosses=[("item_id", "device")])
    model = fit(ORDERED_LOG, spec, create_settings())
    assert_predicts_unseen_label(model)
    assert model.predict(SINGLETONS).mean() == pytest.approx(RARE_LABEL, abs=0.3)


def test_unseen_values_follow_the_trend():
    model = fit(make_log(daily_trend=1).drop("day"), REGRESSION, create_settings())
    last_day_label = UNSEEN_LABEL + DAY_COUNT - 1
    assert model.predict(NEXT_DAY).mean() == pytest.approx(last_day_label, abs=0.3)


def test_validation_scores_the_saved_model():
    valid = pl.concat([NEXT_DAY, SINGLETONS.head(50)]).drop("day")
    valid = valid.with_columns(pl.col("label") + 0.01)  # So that no row copies a training row.
    settings = create_settings(n_factors=4, l2=1.0, learning_rate=0.2, patience=4)
    model = fit(DATED_LOG, REGRESSION, settings, valid=valid)
    best_epoch = model.training["best_epoch"]
    assert best_epoch > 1
    best_record = model.training["history"][best_epoch - 1]
    assert best_record["rmse"] == pytest.approx(evaluate(model, valid)["rmse"], rel=1e-5)


def test_an_update_keeps_the_mean_of_unseen_values():
    model = fit(ORDERED_LOG, REGRESSION, create_settings())
    updated = update(model, NEXT_DAY.select(ORDERED_LOG.columns), settings=Settings(threads=1))
    updated = update(updated, make_log(DAY_COUNT + 1, 1).select(ORDERED_LOG.columns))
    assert_predicts_unseen_label(updated, make_log(DAY_COUNT + 2, 1))


@pytest.mark.parametrize(
    "table",
    [
        shuffle_rows(ORDERED_LOG),
        shuffle_rows(ORDERED_LOG).with_columns(LOG["date"]),
        shuffle_rows(ORDERED_LOG).sort("label"),
        ORDERED_LOG.sort("item_id"),
    ],
    ids=["shuffled", "unrelated_date", "sorted_by_label", "sorted_by_value"],
)
def test_an_order_that_is_not_time_shows_no_churn(table):
    assert list_churning_columns(table) == []


def test_validation_rows_show_whether_future_rows_are_later():
    is_valid = np.random.default_rng(0).random(len(DATED_LOG)) < 0.2
    assert list_churning_columns(DATED_LOG.filter(~is_valid), DATED_LOG.filter(is_valid)) == []
    assert list_churning_columns(DATED_LOG, NEXT_DAY.drop("day")) == ["item_id"]
    later_rows = NEXT_DAY.select(ORDERED_LOG.columns)
    assert list_churning_columns(ORDERED_LOG.sort("item_id"), later_rows) == ["item_id"]


def test_the_mean_label_of_new_values_is_weighted():
    table = ORDERED_LOG.with_columns(weight=pl.when(pl.col("label") < -1).then(1.5).otherwise(0.5))
    spec = DataSpec(task="regression", weight="weight")
    data = encode_table(table, spec, settings=create_settings(validation_fraction=0))
    (new_values,) = data.churn.values()
    later_half = table.tail(len(table) // 2)
    expected = np.average(later_half["label"], weights=later_half["weight"])
    mean_label = new_values.mean_label * data.target.scale + data.target.shift
    assert mean_label == pytest.approx(expected, abs=1e-4)


def test_entries_of_libffm_text_have_churn(tmp_path):
    paths = tmp_path / "train.ffm", tmp_path / "next.ffm"
    for path, table in zip(paths, (LOG, NEXT_DAY), strict=True):
        rows = table.select("label", "item_id", "device").iter_rows()
        lines = [
            f"{label} 0:{item[5:].replace('_', '000')}:1 1:{device}:1"
            for label, item, device in rows
        ]
        path.write_text("\n".join(lines))
    assert_predicts_unseen_label(fit(paths[0], REGRESSION, create_settings()), paths[1])


def test_an_explicit_min_count_gives_rare_values_no_features():
    data = encode_table(ORDERED_LOG, DataSpec(task="regression", min_count=2))
    assert len(data.churn) == 1
    vocabulary = data.problem.encoder.get_vocabulary()
    assert_array_equal(vocabulary.counts == 1, False)


def test_a_regression_update_that_diverges_is_retried():
    model = fit(ORDERED_LOG, REGRESSION, create_settings())
    rows = ORDERED_LOG.tail(500).with_columns(pl.col("label") + 4)
    model.training["learning_rate"] *= 2  # The weights then stay finite, with an RMSE above 5.
    updated = update(model, rows)
    assert updated.training["learning_rate"] < model.training["learning_rate"]
    assert evaluate(updated, rows)["rmse"] < 1.2
