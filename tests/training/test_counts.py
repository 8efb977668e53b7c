"""The Poisson and Tweedie losses, with an exposure, from training to every way of scoring."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import mean_tweedie_deviance

from fieldwise import (
    DataError,
    DataSpec,
    FieldwiseError,
    Model,
    Settings,
    evaluate,
    fit,
)
from fieldwise.distributed import simulate
from fieldwise.errors import FieldwiseWarning, ModelFileError
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.handlers import handle_predict, run_handler
from fieldwise.serving.loaded_model import LoadedModel
from fieldwise.training.update import update

SGD = Settings("sgd", n_factors=4, effort=0.01, max_epochs=8, threads=1)
SAMPLER = Settings("bayes", effort=0.3, threads=1)
POISSON = DataSpec(loss="poisson", exposure="years")
TWEEDIE = DataSpec(loss="tweedie", power=1.3, exposure="years")
EFFECTS = np.random.default_rng(0).normal(0, 0.6, (2, 12))


def make_policies(row_count, seed=1, rate=0.5, claim_size=None):
    """Return rows with Poisson labels, or with sums of gamma claims, and their true means."""
    rng = np.random.default_rng(seed)
    regions, cars = rng.integers(12, size=(2, row_count))
    years = rng.lognormal(0, 0.8, row_count)
    interactions = EFFECTS[1, regions] * EFFECTS[0, cars]
    means = years * rate * np.exp(EFFECTS[0, regions] + EFFECTS[1, cars] + interactions)
    labels = rng.poisson(means).astype(float)
    if claim_size:
        labels, means = rng.gamma(labels, claim_size), means * claim_size
    columns = {"region": [f"r{x}" for x in regions], "years": years, "car": [f"c{x}" for x in cars]}
    return pl.DataFrame(columns | {"label": labels}), means


ROWS, _ = make_policies(4000)
TEST_ROWS, TEST_MEANS = make_policies(1000, seed=2)


def compute_excess_fraction(model, rows, means):
    """Return the deviance from the true means, relative to that of a constant rate."""
    constant = rows["years"].to_numpy() * means.sum() / rows["years"].sum()
    model_deviance, constant_deviance = (
        mean_tweedie_deviance(means, predictions, power=model.target.power)
        for predictions in (model.predict(rows), constant)
    )
    return model_deviance / constant_deviance


def set_cell(rows, column, index, value):
    return rows.with_columns(rows[column].clone().scatter(index, value))


@pytest.fixture(scope="module")
def model():
    return fit(ROWS, TWEEDIE, SGD, valid=TEST_ROWS)


@pytest.mark.parametrize("settings", [SGD, SAMPLER], ids=["sgd", "bayes"])
@pytest.mark.parametrize(
    ("spec", "options", "max_excess"),
    [
        (POISSON, {"rate": 0.05}, 0.4),
        (POISSON, {"rate": 1e4}, 0.02),
        (TWEEDIE, {"claim_size": 1e5}, 0.15),
    ],
)
def test_a_fit_recovers_the_rates(settings, spec, options, max_excess):
    rows, _ = make_policies(4000, **options)
    test_rows, means = make_policies(1000, seed=2, **options)
    fitted = fit(rows, replace(spec, crosses=None), settings)
    assert fitted.encoder.field_names == ["car", "region"]
    assert compute_excess_fraction(fitted, test_rows, means) < max_excess
    assert fitted.predict(rows).sum() == pytest.approx(rows["label"].sum(), rel=0.05)


def test_the_units_of_label_and_exposure_do_not_matter(model):
    def convert_units(rows):
        return rows.with_columns(pl.col("label") * 1e-7, pl.col("years") * 31_557_600)

    converted = fit(convert_units(ROWS), TWEEDIE, SGD, valid=convert_units(TEST_ROWS))
    predictions = converted.predict(convert_units(TEST_ROWS))
    assert_allclose(predictions * 1e7, model.predict(TEST_ROWS), rtol=1e-4)


def test_no_exposure_equals_an_exposure_of_one():
    rows = ROWS.with_columns(years=1)
    without = fit(rows.drop("years"), replace(POISSON, exposure=None), SGD)
    assert_allclose(without.predict(rows), fit(rows, POISSON, SGD).predict(rows), rtol=1e-5)


def test_rows_without_exposure_are_ignored_and_predicted_as_zero(model):
    empty = ROWS[:50].with_columns(years=0.0, label=0.0)
    fitted = fit(pl.concat([ROWS, empty]), TWEEDIE, SGD, valid=pl.concat([TEST_ROWS, empty]))
    assert_allclose(fitted.predict(TEST_ROWS), model.predict(TEST_ROWS))
    assert not fitted.predict(empty).any()
    metrics = evaluate(model, pl.concat([empty, TEST_ROWS]))
    assert metrics["deviance"] == pytest.approx(evaluate(model, TEST_ROWS)["deviance"])


def test_a_claim_at_a_tiny_exposure_does_not_disturb_the_fit():
    rows = set_cell(set_cell(ROWS, "years", 7, 1e-12), "label", 7, 1.0)
    assert compute_excess_fraction(fit(rows, POISSON, SGD), TEST_ROWS, TEST_MEANS) < 0.1


def test_a_huge_label_is_an_outlier_unless_its_exposure_is_huge_too():
    rows = set_cell(ROWS, "label", 7, 1e7)
    with pytest.warns(FieldwiseWarning, match=r"holds 1e\+07.*left out: 1"):
        assert compute_excess_fraction(fit(rows, POISSON, SGD), TEST_ROWS, TEST_MEANS) < 0.1
    assert fit(set_cell(rows, "years", 7, 1e7), POISSON, SGD).target.max_label is None


def test_metrics_match_scikit_learn(model):
    rows = TEST_ROWS.with_columns(weight=np.arange(len(TEST_ROWS)) % 3)
    labels, predictions = rows["label"].to_numpy(), model.predict(rows)
    deviance = mean_tweedie_deviance(labels, predictions, power=1.3)
    metrics = evaluate(model, rows)
    assert metrics["deviance"] == pytest.approx(deviance)
    assert metrics["calibration"] == pytest.approx(predictions.sum() / labels.sum())
    assert model.training["metrics"] == {"deviance": pytest.approx(deviance, rel=1e-5)}
    weighted = mean_tweedie_deviance(labels, predictions, sample_weight=rows["weight"], power=1.3)
    assert evaluate(model, rows, weight="weight")["deviance"] == pytest.approx(weighted)


def test_every_way_of_scoring_applies_the_exposure(model):
    rows = TEST_ROWS[:5].drop("label")
    expected = np.exp(model.decision_function(rows)) * rows["years"].to_numpy()
    records = rows.to_dicts()
    assert_allclose(model.predict(rows), expected)
    assert_allclose(model.predict(rows.to_numpy()), expected)
    assert_allclose(Model.from_bytes(model.to_bytes()).predict(rows), expected)
    assert_allclose(model.predict_records(records), expected)
    assert model.predict_one(records[0]) == pytest.approx(expected[0])
    text_record = records[0] | {"years": str(records[0]["years"])}
    assert model.predict_one(text_record) == pytest.approx(expected[0])
    log_rate = model.explain(records[0])["contribution"].sum()
    assert np.exp(log_rate) * records[0]["years"] == pytest.approx(expected[0], rel=1e-5)


@pytest.mark.parametrize("row_count", [1, 2])
def test_the_server_applies_and_checks_the_exposure(model, row_count):
    def post_rows(rows):
        body = json.dumps({"rows": rows}).encode()
        result = run_handler(
            handle_predict, LoadedModel.from_model("id", model), body, ServerConfig()
        )
        return result.status, json.loads(result.body)

    rows = TEST_ROWS[:row_count]
    assert post_rows(rows.to_dicts())[1]["scores"] == pytest.approx(model.predict(rows))
    for invalid in rows.drop("years"), rows.with_columns(years=-1), rows.with_columns(years=None):
        status, response = post_rows(invalid.to_dicts())
        assert status == 422
        assert "'years'" in response["detail"]


def test_onnx_applies_the_exposure(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from fieldwise.interop import export_onnx, onnx_inputs

    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (predictions,) = session.run(None, onnx_inputs(model, TEST_ROWS))
    assert_allclose(predictions, model.predict(TEST_ROWS), rtol=1e-5)


def test_a_torch_module_predicts_rates_and_converts_back(model):
    pytest.importorskip("torch")
    from fieldwise.torch import from_model, to_model

    module, encoder = from_model(model)
    expected = model.predict(TEST_ROWS)
    rates = module(*encoder(TEST_ROWS)).detach().numpy()
    assert_allclose(rates * TEST_ROWS["years"].to_numpy(), expected, rtol=1e-5)
    assert_allclose(to_model(module, encoder).predict(TEST_ROWS), expected, rtol=1e-5)


def test_the_commands_train_predict_and_describe(cli, model, tmp_path):
    data, path = tmp_path / "rows.csv", tmp_path / "model.fw"
    ROWS[:500].write_csv(data)
    options = "--loss", "tweedie", "--power", 1.2, "--exposure", "years", "--solver", "sgd"
    assert "validation deviance" in cli("train", data, "-o", path, "--threads", 1, *options)
    description = json.loads(cli("info", path, "--json"))
    expected = {"task": "regression", "loss": "tweedie", "power": 1.2, "exposure": "years"}
    assert expected.items() <= description.items()
    model.save(path)
    predictions = np.array(cli("predict", path, data).split(), float)
    assert_allclose(predictions, model.predict(ROWS[:500]), rtol=1e-4)


def test_workers_recover_the_rates():
    fitted = simulate(ROWS, POISSON, SGD, workers=2)
    assert fitted.target == fit(ROWS, POISSON, SGD).target
    assert compute_excess_fraction(fitted, TEST_ROWS, TEST_MEANS) < 0.1


def test_an_update_follows_a_changed_rate(model):
    rows, _ = make_policies(4000, seed=3, rate=1.5)
    updated = update(model, rows, settings=Settings(threads=1))
    assert updated.predict(TEST_ROWS).sum() == pytest.approx(3 * TEST_MEANS.sum(), rel=0.15)
    assert updated.training["dispersion"] == model.training["dispersion"]


def test_an_update_reports_the_deviance_of_its_rows_and_accepts_only_zeros(model):
    rows = TEST_ROWS.filter(pl.col("years") < 4)  # SGD would split the others.
    updated = update(model, rows, TWEEDIE, Settings(threads=1))
    deviance = evaluate(model, rows)["deviance"]
    assert updated.training["progressive"]["deviance"] == pytest.approx(deviance, rel=0.01)
    lowered = update(model, TEST_ROWS[:50].with_columns(label=0), settings=Settings(threads=1))
    assert 0.5 < lowered.predict(ROWS).sum() / model.predict(ROWS).sum() < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "poisson"}, "the model has the loss 'tweedie'"),
        ({"power": 1.8}, "the model has the power 1.3"),
        ({"exposure": "days"}, "the model has 'years'"),
    ],
)
def test_an_update_refuses_another_loss(model, options, message):
    with pytest.raises(FieldwiseError, match=message):
        update(model, ROWS, DataSpec(**options))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"label": -1.0}, "column 'label' holds '-1.*from 0 to"),
        ({"years": -0.5}, "column 'years' holds '-0.5', but an exposure"),
        ({"years": None}, "column 'years' holds '', but an exposure"),
        ({"years": 0.0, "label": 2.0}, "column 'label' holds '2.*but 'years' is 0"),
    ],
)
def test_an_invalid_cell_is_refused_with_its_row(model, cells, message):
    rows = ROWS
    for column, value in cells.items():
        rows = set_cell(rows, column, 7, value)
    with pytest.raises(DataError, match=f"row 7: {message}"):
        fit(rows, POISSON, SGD)
    with pytest.raises(DataError, match=f"row 7: {message}"):
        evaluate(model, rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "gamma"}, "Use one of squared, poisson, tweedie"),
        ({"loss": "tweedie", "power": 2}, "at least 1 and below 2"),
        ({"loss": "poisson", "power": 1.2}, "Pass `loss='tweedie'`"),
        ({"loss": "poisson", "task": "binary"}, "is for regression"),
        ({"loss": "poisson", "group": "car"}, "is for regression"),
        ({"loss": "poisson", "impressions": "years"}, "as `exposure` instead"),
        ({"task": "regression", "exposure": "years"}, "needs a count loss"),
        ({"loss": "poisson", "exposure": "years", "weight": "years"}, "both the exposure and"),
        ({"loss": "poisson", "exposure": "years", "columns": {"years": "number"}}, "not an input"),
    ],
)
def test_conflicting_options_are_refused(options, message):
    with pytest.raises(FieldwiseError, match=message):
        fit(ROWS, DataSpec(**options), SGD)


def test_a_first_fit_needs_a_positive_label():
    with pytest.raises(DataError, match="'label' is 0 in every row"):
        fit(ROWS.with_columns(label=0), POISSON, SGD)


@pytest.mark.parametrize(
    "change", [{"power": 2.5}, {"power": None}, {"task": "binary"}, {"exposure_scale": 0}]
)
def test_a_damaged_target_is_refused(model, change):
    data = replace(model, target=replace(model.target, **change)).to_bytes()
    with pytest.raises(ModelFileError, match=r"is damaged: target\."):
        Model.from_bytes(data)


def test_two_categories_that_identify_an_entity_are_proposed_as_one_field():
    rng = np.random.default_rng(2)
    origins, destinations, days = np.indices((12, 12, 100)).reshape(3, -1)
    levels, trends = rng.normal(0, 0.5, (2, 12, 12))[:, origins, destinations]
    labels = rng.poisson(5 * np.exp(levels + trends * rng.normal(size=100)[days]))
    columns = {"origin_id": origins, "destination_id": destinations, "day_id": days}
    rows = pl.DataFrame(columns | {"label": labels}).sample(fraction=1, shuffle=True, seed=0)
    settings = Settings("sgd", n_factors=2, max_epochs=4, learning_rate=0.5, l2=2, threads=1)
    fitted = fit(rows, DataSpec(loss="poisson"), settings)
    assert "destination_id*origin_id" in fitted.encoder.field_names
