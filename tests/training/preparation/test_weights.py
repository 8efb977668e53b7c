"""Sample weights express importance, unless the rows show that they count events."""

import numpy as np
import polars as pl
import pytest
from additive_log import sample_clicks
from numpy.testing import assert_allclose

from fieldwise import DataSpec, Settings, evaluate, fit
from fieldwise.distributed.simulation import simulate
from fieldwise.errors import FieldwiseWarning
from fieldwise.training.preparation.loading import prepare_training_data
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.update import update

TABLE = sample_clicks(2000)
TABLE_WITH_WEIGHTS = TABLE.with_columns(weight=20 - 19 * pl.col("label"))
RNG = np.random.default_rng(0)
WEIGHTED = DataSpec(weight="weight")
EVENTS = sample_clicks(30_000).with_columns(day=pl.Series(RNG.integers(5, size=30_000)))


def load_examples(table, spec=WEIGHTED):
    settings = Settings("bayes", threads=1)
    data = prepare_training_data(TrainingRequest.open(table, spec, settings))
    return data.problem.examples.load_all(), data.target


def aggregate_events(*columns):
    return EVENTS.group_by(*columns, "label", maintain_order=True).len("weight")


@pytest.mark.parametrize("scale", [1e-6, 1, 7, 1e9])
def test_importance_is_normalized_by_class_to_the_effective_sample_size(scale):
    labels = TABLE["label"].to_numpy()
    weights = np.random.default_rng(1).integers(1, 6, len(TABLE)) * np.where(labels, 1, 20)
    examples, target = load_examples(TABLE.with_columns(weight=weights * float(scale)))
    negative_mean, positive_mean = (weights[labels == label].mean() for label in (0, 1))
    expected = weights / np.where(labels, positive_mean, negative_mean)
    assert_allclose(examples.sample_weights, expected * expected.sum() / (expected**2).sum(), 1e-6)
    assert target.shift == pytest.approx(np.log(positive_mean / negative_mean))


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.parametrize("columns", [["item_id", "slot", "price"], ["slot"]])
def test_a_constant_weight_is_no_weight(task, columns):
    table = TABLE.select(*columns, "label", weight=pl.lit(900))
    examples, _ = load_examples(table, DataSpec(weight="weight", task=task))
    assert examples.sample_weights is None


@pytest.mark.parametrize(
    "table",
    [
        aggregate_events("slot"),
        aggregate_events("item_id", "slot").sort("label"),
        aggregate_events("user_id", "item_id", "slot"),
        aggregate_events("item_id").with_row_index(),
        aggregate_events("item_id", "day").drop("day"),
    ],
)
def test_whole_weights_on_rows_grouped_by_label_count_events(table):
    examples, target = load_examples(table)
    assert examples.sample_weights.sum() == len(EVENTS)
    assert target.shift == 0


def test_a_weight_beside_impressions_expresses_importance():
    table = EVENTS.group_by("item_id").agg(pl.col("label").sum(), views=pl.len(), weight=50)
    examples, _ = load_examples(table, DataSpec(weight="weight", impressions="views"))
    assert examples.sample_weights.sum() == len(EVENTS)


@pytest.mark.parametrize("solver", ["bayes", "sgd", "workers"])
def test_weights_that_undo_downsampling_equal_the_negative_rate(solver):
    def train_model(spec, **options):
        if solver == "workers":
            return simulate(TABLE_WITH_WEIGHTS, spec, Settings(threads=1, **options), workers=2)
        return fit(TABLE_WITH_WEIGHTS, spec, Settings(solver, threads=1, max_epochs=3, **options))

    actual = train_model(WEIGHTED)
    expected = train_model(DataSpec(columns={"weight": "ignore"}), negative_rate=0.05)
    assert_allclose(actual.predict(TABLE), expected.predict(TABLE), rtol=1e-6)
    assert actual.training["metrics"] == pytest.approx(expected.training["metrics"])


def test_counts_are_as_good_as_their_events():
    test_rows = sample_clicks(20_000, seed=1)
    settings = Settings(threads=1, max_epochs=3, effort=0.5)
    counted = fit(aggregate_events("user_id", "slot"), WEIGHTED, settings)
    expanded = fit(EVENTS.select("user_id", "slot", "label"), settings=settings)
    assert evaluate(counted, test_rows)["logloss"] == pytest.approx(
        evaluate(expanded, test_rows)["logloss"], rel=2e-3
    )


def test_the_kind_of_the_weights_can_be_given():
    means = EVENTS.group_by("item_id").agg(pl.col("label").mean(), weight=pl.len())
    examples, _ = load_examples(
        means, DataSpec(task="regression", weight="weight", weight_kind="counts")
    )
    assert examples.sample_weights.sum() == len(EVENTS)
    table = aggregate_events("item_id")
    examples, _ = load_examples(table, DataSpec(weight="weight", weight_kind="importance"))
    assert examples.sample_weights.sum() <= len(table)


def test_updates_with_class_weights_equal_those_with_a_negative_rate():
    new_rows = sample_clicks(600, seed=2).with_columns(weight=20 - 19 * pl.col("label"))

    def train_model(spec, **options):
        model = fit(TABLE_WITH_WEIGHTS, spec, Settings("sgd", threads=1, **options))
        for rows in new_rows[:500], new_rows[500:].filter(label=0), new_rows[500:].filter(label=1):
            model = update(model, rows)
        return model.predict(TABLE)

    expected = train_model(DataSpec(columns={"weight": "ignore"}), negative_rate=0.05)
    assert_allclose(train_model(WEIGHTED), expected, rtol=1e-5)


def test_an_update_of_a_few_rows_keeps_counting_events():
    model = fit(aggregate_events("slot"), WEIGHTED, Settings("sgd", threads=1))
    updated = update(model, pl.DataFrame({"slot": [0], "label": [1], "weight": [900]}))
    assert updated.state["counts"].sum() == pytest.approx(model.state["counts"].sum() + 900)


def test_normalizing_does_not_change_the_positive_class():
    is_sale = pl.col("label") == 0  # Most rows, but little of the weight.
    table = TABLE.with_columns(
        label=pl.when(is_sale).then(pl.lit("sale")).otherwise(pl.lit("visit")),
        weight=pl.when(is_sale).then(1).otherwise(100),
    )
    with pytest.warns(FieldwiseWarning, match="sale"):
        examples, target = load_examples(table)
    assert target.classes == ("visit", "sale")
    assert examples.labels.mean() > 0.5
    assert target.shift == pytest.approx(-np.log(100))
