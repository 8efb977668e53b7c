from dataclasses import replace
from functools import reduce

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fieldwise
from fieldwise import DataSpec, FFMClassifier, FFMRegressor, FieldwiseError, Settings, evaluate, fit
from fieldwise.datasets import ClickLog
from fieldwise.training.preparation.memory import estimate_feature_bytes
from fieldwise.training.update import update

both_solvers = pytest.mark.parametrize("solver", ["sgd", "bayes"])


def make_ad_log(names, click_rates, rows_per_ad=500):
    rng = np.random.default_rng(0)
    clicks = rng.random(rows_per_ad * len(names)) < np.repeat(click_rates, rows_per_ad)
    table = pl.DataFrame({"ad": np.repeat(names, rows_per_ad), "price": rng.random(len(clicks))})
    return table, clicks


FIRST_X, FIRST_Y = make_ad_log([f"a{i}" for i in range(1, 51)], np.linspace(0.1, 0.5, 50), 100)
NEXT_X, NEXT_Y = make_ad_log(["a1", "a51", "a52"], [0.1, 1, 0])
NEXT_TABLE = NEXT_X.with_columns(label=NEXT_Y)


def get_ad_weights(model, ad):
    feature = model.encoder.encode_records([{"ad": ad, "price": 0.5}]).arrays.features[0]
    return np.append(model.parameters.table[feature], model.parameters.linear[feature])


@both_solvers
def test_new_values_are_learned_and_absent_ones_keep_their_weights(solver):
    estimator = FFMClassifier(solver=solver).fit(FIRST_X, FIRST_Y)
    before = estimator.model_
    after = estimator.partial_fit(NEXT_X, NEXT_Y).model_
    high, unseen, low = after.predict({"ad": ["a51", "a99", "a52"], "price": [0.5] * 3})
    assert high > unseen + 0.2 and low < unseen - 0.1
    assert_array_equal(get_ad_weights(after, "a7"), get_ad_weights(before, "a7"))
    assert after.encoder.transforms == before.encoder.transforms  # Including the bin edges.
    assert after.encoder.n_features == before.encoder.n_features + 2


@both_solvers
def test_a_saved_model_updates_like_the_original(solver, tmp_path, cli):
    model_path = tmp_path / "m.fw"
    estimator = FFMClassifier(solver=solver, random_state=5, max_epochs=3)
    estimator.partial_fit(FIRST_X, FIRST_Y).save(model_path)
    expected = estimator.partial_fit(NEXT_X, NEXT_Y).predict_proba(NEXT_X)
    loaded = FFMClassifier.load(model_path).partial_fit(NEXT_X, NEXT_Y)
    assert_array_equal(loaded.predict_proba(NEXT_X), expected)

    NEXT_TABLE.write_csv(tmp_path / "day.csv")
    output = cli(
        "train", tmp_path / "day.csv", "--resume", model_path, "-o", model_path, "--seed", 5
    )
    assert "progressive log loss" in output
    assert_allclose(fieldwise.load(model_path).predict(NEXT_X), expected[:, 1], atol=1e-6)


@pytest.mark.parametrize("family", ["ffm", "fm", "poly2", "linear"])
def test_daily_updates_follow_a_drift_and_do_not_overfit(family):
    log = ClickLog(fields=5, largest=300, lists=1)
    initial_model = model = fit(log.sample(4000), settings=Settings(family=family, max_epochs=3))
    for _ in range(8):
        log.next_day(drift=0.05)
        model = update(model, last_rows := log.sample(4000))
    test_rows = log.sample(20_000)
    test_loss = evaluate(model, test_rows)["logloss"]
    assert test_loss < 0.985 * evaluate(initial_model, test_rows)["logloss"]
    # Progressive validation scores rows before it trains on them.
    progressive_loss = model.training["progressive"]["logloss"]
    assert progressive_loss > evaluate(model, last_rows)["logloss"]
    assert progressive_loss == pytest.approx(test_loss, abs=0.02)


def test_small_updates_improve_poly2():
    log = ClickLog(fields=14, largest=2000)
    model = fit(log.sample(3000), settings=Settings("sgd", "poly2", max_epochs=2, effort=0.01))
    updated = reduce(update, log.sample(4000).iter_slices(1000), model)
    test_rows = log.sample(5000)
    assert evaluate(updated, test_rows)["logloss"] < evaluate(model, test_rows)["logloss"]


def test_updates_are_about_as_accurate_as_retraining():
    log = ClickLog(fields=16, largest=5000)
    settings = Settings("sgd", effort=0.01)
    days = []
    for _ in range(8):
        days.append(log.sample(25_000))
        log.next_day()
    updated = reduce(update, days[1:], fit(days[0], settings=settings))
    retrained = fit(pl.concat(days), settings=settings)
    test_rows = log.sample(100_000)
    retrained_loss = evaluate(retrained, test_rows)["logloss"]
    assert evaluate(updated, test_rows)["logloss"] < 1.003 * retrained_loss


def test_an_update_that_diverges_restarts_at_a_lower_rate():
    log = ClickLog(fields=5, largest=200, lists=1)
    model = fit(log.sample(5000), DataSpec(task="regression"), Settings("sgd", "fm", max_epochs=1))
    model.training["learning_rate"] = 20.0
    updated = update(model, new_rows := log.sample(5000))
    assert updated.training["learning_rate"] < 20
    assert evaluate(updated, new_rows)["rmse"] < new_rows["label"].std()


def test_the_least_recently_seen_features_are_evicted_to_fit_max_memory():
    estimator = FFMClassifier(solver="sgd", n_factors=4, columns={"price": "ignore"})
    estimator.partial_fit(*make_ad_log(["oldest", "frequent"], [0.8, 0.2]))
    estimator.partial_fit(*make_ad_log(["recent", "frequent"], [0.8, 0.2]))
    estimator.set_params(max_memory=6 * estimate_feature_bytes(1, 0))
    model = estimator.partial_fit(*make_ad_log(["new1", "new2", "new3"], [0.8, 0.2, 0.5])).model_
    oldest, recent, unseen = model.predict({"ad": ["oldest", "recent", "unseen"]})
    assert (model.encoder.n_features, model.training["evicted"]) == (6, 1)
    assert oldest == unseen != recent


def test_the_first_rows_may_lack_a_class():
    estimator = FFMClassifier().partial_fit(NEXT_X, ["no"] * 1500, classes=["yes", "no"])
    estimator.partial_fit(NEXT_X, np.where(NEXT_Y, "yes", "no"))
    assert estimator.classes_.tolist() == ["no", "yes"]
    low, high = estimator.predict_proba({"ad": ["a52", "a51"], "price": [0.5, 0.5]})[:, 1]
    assert low < high


def test_the_classes_of_a_spec_must_be_those_of_the_model():
    model = FFMClassifier(max_epochs=1).fit(FIRST_X, FIRST_Y).model_
    assert update(model, NEXT_TABLE, DataSpec(classes=(1, 0))).training["updates"] == 1
    with pytest.raises(FieldwiseError, match=r"`classes` is \('a', 'b'\), but the model has"):
        update(model, NEXT_TABLE, DataSpec(classes=("a", "b")))


def test_label_scaling_and_the_negative_rate_are_inherited():
    regressor = FFMRegressor().fit(FIRST_X, 100 + 10 * FIRST_Y)
    regressor.partial_fit(NEXT_X, 100 + 10 * NEXT_Y)
    predictions = regressor.predict({"ad": ["a51", "a52"], "price": [0.5, 0.5]})
    assert_allclose(predictions, [110, 100], atol=1.5)
    model = FFMClassifier(negative_rate=0.1).fit(FIRST_X, FIRST_Y).model_
    assert update(model, NEXT_TABLE).target.shift == pytest.approx(np.log(0.1))


def test_a_model_of_libffm_text_updates(tmp_path):
    (tmp_path / "first").write_text("1 0:1:1 1:1:1\n0 0:2:1 1:1:1\n" * 100)
    (tmp_path / "next").write_text("1 0:3:1 1:1:1\n0 0:4:1 1:1:1 7:1:1\n" * 300)
    predictions = update(fit(tmp_path / "first"), tmp_path / "next").predict(tmp_path / "next")
    assert predictions[0] > 0.7 > 0.3 > predictions[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sums": np.ones(3, np.float32)}, r"state.sums has shape \(3,\); expected"),
        ({"penalties": np.full((2, 2), np.nan, np.float32)}, "state.penalties is not finite"),
    ],
)
def test_a_damaged_training_state_is_rejected(change, message):
    model = FFMClassifier(solver="sgd", max_epochs=1, effort=0.01).fit(FIRST_X, FIRST_Y).model_
    with pytest.raises(FieldwiseError, match=message):
        update(replace(model, state=model.state | change), NEXT_TABLE)


def test_an_unusable_starting_model_is_rejected_by_name(tmp_path, cli):
    data_path = tmp_path / "day.csv"
    data_path.write_text("ad,price,label\na,1,1\nb,2,0\n")
    model_path = tmp_path / "complete.fw"
    FFMClassifier(max_epochs=1).fit(FIRST_X, FIRST_Y).save(model_path)
    truncated_path = tmp_path / "truncated.fw"
    truncated_path.write_bytes(model_path.read_bytes()[:-9])
    exported_path = tmp_path / "exported.fw"
    cli("export", model_path, "--bits", 8, "-o", exported_path)

    def run_update(start_path):
        return cli("train", data_path, "--resume", start_path, "-o", tmp_path / "out.fw", ok=False)

    for start_path in truncated_path, data_path, tmp_path / "missing.fw":
        assert start_path.name in run_update(start_path)
    assert "no training state" in run_update(exported_path)
    assert not (tmp_path / "out.fw").exists()
    with pytest.raises(FieldwiseError, match="no column 'price'"):
        FFMClassifier.load(model_path).partial_fit({"ad": ["a"]}, [1])
