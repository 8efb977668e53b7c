"""An update applies each option or refuses it, through every interface."""

import inspect
from dataclasses import fields, replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from fieldwise import DataSpec, FFMClassifier, FieldwiseError, Settings, fit
from fieldwise.cli.train import train_model
from fieldwise.estimators.parameters import FIRST_FIT_PARAMETERS
from fieldwise.training.preparation import planning
from fieldwise.training.preparation.update_options import APPLIED_OPTIONS, CHECKED_OPTIONS
from fieldwise.training.update import update

RNG = np.random.default_rng(0)
ROWS = pl.DataFrame(
    {
        "ad_id": RNG.integers(10, size=1000),
        "site": RNG.choice(["a", "b"], 1000),
        "slot": RNG.choice(["c", "d"], 1000),
        "price": RNG.random(1000),
        "time": np.arange(1000),
        "label": (RNG.random(1000) < 0.3).astype(int),
    }
)
X, Y = ROWS.drop("label"), ROWS["label"]
SPEC = DataSpec(fields={"page": ["site", "slot"]}, columns={"time": "ignore", "price": "number"})
SETTINGS = Settings("sgd", n_factors=4, max_epochs=1, effort=0.01, negative_rate=0.1, threads=1)


@pytest.fixture(scope="module")
def model():
    return fit(ROWS, SPEC, SETTINGS)


def test_every_option_has_a_decision():
    options = {field.name for options in (Settings, DataSpec) for field in fields(options)}
    assert options <= APPLIED_OPTIONS ^ CHECKED_OPTIONS.keys()

    aliases = {
        "factors", "epochs", "valid_fraction", "device", "checkpoint_every", "field", "column",
        "ignore", "cross", "no_crosses",
    }  # fmt: skip
    applied = {
        "data", "output", "valid", "resume", "negatives", "items", "quiet", "encoding",
        "separator", "header", "skip_lines", "decimal", "date_order", "where", "valid_where",
    }  # fmt: skip
    refused = {"workers", "ray_address"}
    assert inspect.signature(train_model).parameters.keys() - options == aliases | applied | refused

    always_passed = {
        "family", "learning_rate", "l2", "crosses", "min_count", "max_memory", "negative_rate",
        "patience", "pos_label", "weight_kind", "random_state", "n_jobs", "device", "verbose",
        "keep_copies", "class_weight", "callbacks",
    }  # fmt: skip
    assert FFMClassifier().get_params().keys() <= always_passed ^ set(FIRST_FIT_PARAMETERS)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("solver", "bayes", "every update uses sgd"),
        ("family", "fm", "the family 'ffm'"),
        ("n_factors", 8, "4 factors"),
        ("effort", 1.0, "neither the sampler nor the search"),
        ("task", "regression", "the task 'binary'"),
        ("threshold", 0.5, "the threshold None"),
        ("label", "site", "an input of the model"),
        ("weight", "price", "an input of the model"),
        ("time_column", "time", "only if `validation_fraction` is given"),
        ("columns", {"site": "ignore"}, "treats 'site' as category"),
        ("columns", {"price": "category"}, "treats 'price' as number"),
        ("columns", {"ad_id": "text"}, "with numbers as its values"),
        ("columns", {"time": "number"}, "does not use 'time'"),
        ("fields", {"page": ["site"]}, "'site, slot' in the field 'page'"),
        ("fields", {"ad": ["ad_id", "price"]}, "no column in the field 'ad'"),
    ],
)
def test_an_option_that_contradicts_the_model_is_refused(model, name, value, cause):
    is_setting = name in Settings.__dataclass_fields__
    options = (
        {"settings": Settings(**{name: value})}
        if is_setting
        else {"spec": DataSpec(**{name: value})}
    )
    with pytest.raises(FieldwiseError, match=f"`{name}` is .*{cause}.*Omit that option"):
        update(model, ROWS, **options)


def test_the_options_of_the_first_fit_remain_valid(model):
    updated = update(update(model, ROWS), ROWS.drop("time"), SPEC, SETTINGS)
    assert (updated.training["updates"], updated.training["validation_rows"]) == (2, 0)
    with pytest.raises(FieldwiseError, match="no column 'tmie'"):
        update(model, ROWS, DataSpec(columns={"tmie": "ignore"}))


def test_a_default_value_that_is_given_is_checked(tmp_path, cli):
    model = fit(ROWS, DataSpec(task="regression"), Settings("sgd", "fm", max_epochs=1, effort=0.01))
    model.save(tmp_path / "m.fw")
    ROWS.write_csv(tmp_path / "rows.csv")
    command = "train", tmp_path / "rows.csv", "--resume", tmp_path / "m.fw", "-o", tmp_path / "u.fw"
    for flag, value in ("--task", "binary"), ("--family", "ffm"), ("--effort", 1):
        assert f"{flag[2:]} is " in cli(*command, flag, value, ok=False)
    assert "binary labels only" in cli(*command, "--negative-rate", 0.5, ok=False)
    assert "progressive" in cli(*command)
    assert "validation" in cli(*command, "--valid-fraction", 0.1)


def test_a_validation_fraction_splits_off_the_latest_rows(model):
    spec = DataSpec(time_column="time")
    updated = update(model, ROWS, spec, Settings(validation_fraction=0.1))
    assert updated.training["validation_rows"] == 100
    assert updated.training["rows"] == model.training["rows"] + 900
    expected = update(model, ROWS[:900])
    assert_allclose(updated.predict(ROWS), expected.predict(ROWS))


@pytest.mark.parametrize("is_recorded", [True, False])
def test_the_negative_rate_is_inherited_unless_it_is_given(model, is_recorded):
    if is_recorded:  # The shift may have other terms.
        model = replace(model, target=replace(model.target, shift=-1.0))
    else:
        training = {key: value for key, value in model.training.items() if key != "negative_rate"}
        model = replace(model, training=training)
    frozen = Settings(learning_rate=1e-12)
    for settings, expected in (frozen, 0.1), (replace(frozen, negative_rate=1.0), 1):
        updated = update(model, ROWS, settings=settings)
        assert updated.training["negative_rate"] == pytest.approx(expected)
        assert updated.target.shift == pytest.approx(np.log(expected))
        assert_allclose(updated.predict(ROWS), model.predict(ROWS), atol=1e-6)


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize(("given", "expected"), [(None, 2), (7, 7)])
def test_only_a_given_minimum_count_carries_over(given, expected, is_recorded, monkeypatch):
    monkeypatch.setattr(planning, "ROWS_PER_MIN_COUNT", 100)
    model = fit(ROWS, DataSpec(min_count=given), SETTINGS)
    assert model.training["min_count"] == (given or 10)
    if not is_recorded:
        del model.training["is_min_count_fixed"]
    assert update(update(model, ROWS[:50]), ROWS[:50]).training["min_count"] == expected


def test_a_given_minimum_count_that_equals_the_default_carries_over(monkeypatch):
    monkeypatch.setattr(planning, "ROWS_PER_MIN_COUNT", 100)
    model = fit(ROWS, DataSpec(min_count=10), SETTINGS)
    assert update(model, ROWS[:50]).training["min_count"] == 10


def test_partial_fit_applies_or_refuses_changed_parameters(model, tmp_path):
    model.save(tmp_path / "m.fw")
    estimator = FFMClassifier.load(tmp_path / "m.fw")
    assert estimator.partial_fit(X, Y).model_.training["negative_rate"] == 0.1
    for rate in 1.0, 0.1:
        estimator.set_params(negative_rate=rate).partial_fit(X, Y)
        assert estimator.model_.training["negative_rate"] == rate
    changes = {"family": "fm", "solver": "bayes", "max_epochs": 3, "columns": {1: "ignore"}}
    for name, value in changes.items():
        with pytest.raises(FieldwiseError, match=name):
            FFMClassifier.load(tmp_path / "m.fw").set_params(**{name: value}).partial_fit(X, Y)


def test_partial_fit_ignores_the_unchanged_parameters_of_the_first_fit():
    estimator = FFMClassifier(solver="bayes", max_epochs=2, effort=0.01, validation_fraction=0.2)
    training = estimator.partial_fit(X, Y).partial_fit(X, Y).model_.training
    assert (len(training["history"]), training["validation_rows"]) == (1, 0)
