from dataclasses import replace
from functools import reduce

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pair_log import CROSS_SPEC, PairLog, get_cross_tables

import fieldwise
from fieldwise import DataSpec, FFMClassifier, FieldwiseError, Settings, evaluate, fit
from fieldwise.data.encoding.cross_lookup import CrossHasher
from fieldwise.training.base.observer import Observer
from fieldwise.training.crosses import building
from fieldwise.training.crosses.updating import DECAY_EXPONENT
from fieldwise.training.driver import Interrupted
from fieldwise.training.preparation.memory import estimate_feature_bytes
from fieldwise.training.update import update

SETTINGS = Settings("sgd", n_factors=4, max_epochs=3, validation_fraction=0, effort=0.01, threads=1)
LOG = PairLog()
OLD_ROWS = LOG.sample(20_000)
NEW_ROWS = LOG.sample(10_000)


@pytest.fixture(scope="module")
def model():
    return fit(OLD_ROWS, CROSS_SPEC, SETTINGS)


def get_statistic(model, user, item):
    """Return the count and the label sum of one combination."""
    base = model.encoder.base
    rows = base.encode_records([{"user": user, "item": item, "site": "", "slot": ""}])
    key = CrossHasher.create(base, [model.encoder.crosses[0].members]).compute_keys(rows).item()
    return get_cross_tables(model)[0][key]


def rename_values(rows, *columns):
    return rows.with_columns(**{name: "new_" + pl.col(name) for name in columns})


class RaisingObserver(Observer):
    def __init__(self, exception_type):
        self.exception_type = exception_type

    def on_progress(self, task, done, total):
        if task == "Epoch 1" and done >= 0.5:
            raise self.exception_type


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_statistics_decay_and_gain_the_new_rows_while_the_vocabulary_grows(task):
    model = fit(OLD_ROWS, replace(CROSS_SPEC, task=task), SETTINGS)
    new_rows = pl.concat([NEW_ROWS, rename_values(NEW_ROWS, "user")])
    updated = update(model, new_rows)
    assert updated.encoder.base.n_features == model.encoder.base.n_features + 150

    weighted_rows = pl.concat(
        rows.with_columns(weight=pl.lit(weight))
        for rows, weight in [(OLD_ROWS, 0.5**DECAY_EXPONENT), (new_rows, 1.0)]
    )
    raw_labels = (pl.col("label") - model.target.shift) / model.target.scale
    expected = weighted_rows.group_by("user", "item", maintain_order=True).agg(
        count=pl.col("weight").sum(), sum=(pl.col("weight") * raw_labels).sum()
    )
    assert updated.encoder.statistics[4].keys.size == len(expected)
    for user, item, *totals in expected[::3000].rows():
        assert_allclose(get_statistic(updated, user, item), totals, atol=1e-5)


def test_the_decay_does_not_depend_on_the_number_of_updates(model):
    new_rows = rename_values(NEW_ROWS[:4000], "user")
    user, item = OLD_ROWS.row(0)[:2]
    expected = get_statistic(update(model, new_rows), user, item)
    updated = reduce(update, new_rows.iter_slices(400), model)
    assert_allclose(get_statistic(updated, user, item), expected, rtol=1e-5)
    assert expected[0] < get_statistic(model, user, item)[0]


def test_an_update_much_larger_than_the_first_fit_is_as_accurate_as_retraining(model):
    updated = update(fit(OLD_ROWS[:2000], CROSS_SPEC, SETTINGS), OLD_ROWS[2000:])
    assert evaluate(updated, NEW_ROWS)["logloss"] < 1.01 * evaluate(model, NEW_ROWS)["logloss"]


def test_statistics_keep_the_negative_rate_of_the_first_fit(model):
    rows = pl.DataFrame({"user": "new", "item": "i0", "site": "s0", "slot": "s0", "label": [0, 1]})
    updated = update(model, rows, settings=Settings(negative_rate=0.25))
    assert_allclose(get_statistic(updated, "new", "i0"), [4 + 1, 1])
    assert_allclose(get_statistic(update(updated, rows), "new", "i0"), [10, 2], rtol=1e-3)


def test_new_rows_do_not_see_their_own_labels(model):
    rng = np.random.default_rng(0)
    rows = rename_values(NEW_ROWS, "user").with_columns(label=rng.integers(2, size=len(NEW_ROWS)))
    updated = update(model, rows)
    assert updated.training["progressive"]["auc"] < 0.52
    assert evaluate(updated, rows)["auc"] > 0.6


def test_validation_rows_measure_the_returned_model(model):
    updated = update(model, NEW_ROWS[:8000], valid=NEW_ROWS[8000:])
    expected = evaluate(updated, NEW_ROWS[8000:])["logloss"]
    assert updated.training["history"][-1]["logloss"] == pytest.approx(expected)


def get_embedded_weights(model, site, slot):
    rows = model.encoder.encode_records([{"user": "", "item": "", "site": site, "slot": slot}])
    feature = rows.arrays.features[-1]
    return np.append(model.parameters.table[feature], model.parameters.linear[feature])


def test_an_embedded_cross_gains_frequent_combinations_and_keeps_absent_ones(model):
    rare_rows = NEW_ROWS[:4].with_columns(site=pl.lit("rare"))
    updated = update(model, pl.concat([rename_values(NEW_ROWS, "site"), rare_rows]))
    assert len(get_cross_tables(updated)[1]) == 2 * 36
    assert_array_equal(*(get_embedded_weights(each, "s1", "s2") for each in (model, updated)))
    fallback_weights = get_embedded_weights(updated, "unseen", "s2")
    assert (get_embedded_weights(updated, "new_s1", "s2") != fallback_weights).any()


def test_the_key_limits_keep_frequent_statistics_and_recent_features(model, monkeypatch):
    monkeypatch.setattr(building, "MAX_KEYS_PER_CROSS", 1000)
    monkeypatch.setattr(building, "MAX_EMBEDDED_FEATURES", 40)
    updated = update(model, rename_values(NEW_ROWS[:2000], "site"))
    statistic, embedded = get_cross_tables(updated)
    assert len(statistic) == 1000
    assert min(count for count, _ in statistic.values()) > 2.5
    assert len(embedded) == 40
    assert len(embedded.keys() & get_cross_tables(model)[1].keys()) == 4
    assert updated.training["evicted"] == 32


@pytest.mark.parametrize("max_memory", [45_000, 150_000, 600_000])
def test_max_memory_bounds_features_and_keys(model, max_memory):
    new_rows = pl.concat([NEW_ROWS, rename_values(NEW_ROWS, "user", "site")])
    encoder = update(model, new_rows, settings=Settings(max_memory=max_memory)).encoder
    feature_bytes = encoder.n_features * estimate_feature_bytes(encoder.n_fields, 4)
    assert 0.4 < (feature_bytes + encoder.n_cross_keys * building.KEY_BYTES) / max_memory <= 1


def test_keys_stay_valid_after_an_eviction(model):
    user, item = OLD_ROWS.group_by("user", "item").len().sort("len", "user", "item").row(-1)[:2]
    new_user_rows = NEW_ROWS.with_columns(user=pl.format("n{}", pl.int_range(pl.len()) % 2000))
    old_user_rows = NEW_ROWS.filter(pl.col("user") == user, pl.col("item") != item)
    new_rows = pl.concat([new_user_rows, old_user_rows])
    updated = update(model, new_rows, settings=Settings(max_memory=400_000))
    assert updated.training["evicted"] >= 149  # The other users.
    retention = (len(OLD_ROWS) / (len(OLD_ROWS) + len(new_rows))) ** DECAY_EXPONENT
    expected = retention * np.array(get_statistic(model, user, item))
    assert_allclose(get_statistic(updated, user, item), expected, rtol=1e-5)


def test_an_interrupted_update_has_the_new_counts_and_resumes_from_its_checkpoint(model, tmp_path):
    expected = update(model, NEW_ROWS)
    settings = Settings(checkpoint=tmp_path / "checkpoint", checkpoint_seconds=0)
    with pytest.raises(Interrupted) as exception_info:
        update(model, NEW_ROWS, settings=settings, observer=RaisingObserver(KeyboardInterrupt))
    exception_info.value.model.save(tmp_path / "model.fw")
    assert get_cross_tables(fieldwise.load(tmp_path / "model.fw")) == get_cross_tables(expected)

    messages = []
    observer = Observer()
    observer.on_message = messages.append
    resumed = update(model, NEW_ROWS, settings=settings, observer=observer)
    assert messages[0].startswith("Resuming")
    assert_array_equal(resumed.predict(NEW_ROWS), expected.predict(NEW_ROWS))


@pytest.mark.parametrize(
    "crosses", [None, [("user", "item")], [("user", "site"), ("site", "slot")]]
)
def test_other_crosses_are_refused(model, crosses):
    with pytest.raises(FieldwiseError, match=r"mean\(item\*user\), site\*slot.*train a new model"):
        update(model, NEW_ROWS, DataSpec(crosses=crosses))


def test_partial_fit_and_resume_accept_the_same_crosses_in_any_order(tmp_path, cli):
    path = tmp_path / "model.fw"
    estimator = FFMClassifier(solver="sgd", effort=0.01, max_epochs=1, crosses=CROSS_SPEC.crosses)
    estimator.partial_fit(OLD_ROWS.drop("label"), OLD_ROWS["label"]).save(path)
    expected = estimator.partial_fit(NEW_ROWS.drop("label"), NEW_ROWS["label"]).model_
    NEW_ROWS.write_csv(tmp_path / "day.csv")
    crosses = "--cross", "slot,site", "--cross", "item,user"
    cli("train", tmp_path / "day.csv", "--resume", path, "-o", path, *crosses)
    assert get_cross_tables(fieldwise.load(path)) == get_cross_tables(expected)


def test_daily_updates_stay_close_to_retraining():
    log = PairLog(300, 200)
    days = []
    for n_rows in [60_000] + [15_000] * 6:
        days.append(log.sample(n_rows))
        log.apply_drift(0.01)
    initial = fit(days[0], CROSS_SPEC, SETTINGS)
    models = initial, reduce(update, days[1:], initial), fit(pl.concat(days), CROSS_SPEC, SETTINGS)
    test_rows = log.sample(40_000)
    initial_loss, updated_loss, retrained_loss = (evaluate(m, test_rows)["logloss"] for m in models)
    assert updated_loss < 1.01 * retrained_loss < 0.97 * initial_loss


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_rows_that_were_already_counted_do_not_see_their_own_labels(task):
    first = fit(OLD_ROWS, replace(CROSS_SPEC, task=task), SETTINGS)
    updated = reduce(update, [OLD_ROWS[:10_000], OLD_ROWS[10_000:]] * 2, first)
    assert get_cross_tables(updated)[0] == get_cross_tables(first)[0]
    metric = first.target.loss.primary_metric
    assert evaluate(updated, NEW_ROWS)[metric] < 1.05 * evaluate(first, NEW_ROWS)[metric]
