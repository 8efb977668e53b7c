import re
import warnings
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from data.encoded import build_encoder_and_target, read_batches
from data.single_column import build_column_encoder, make_labeled_table
from sample_models import get_table_model, make_table_rows

import fieldwise
from fieldwise.errors import FieldwiseWarning

PRICES = np.random.default_rng(0).lognormal(3, 0.5, 1000).round(2)
UNIX_TIMES = 1.7e9 + 300.0 * np.arange(1000)
MOSTLY_MISSING = np.where(np.arange(1000) % 5, np.nan, PRICES)
MOSTLY_ZERO = np.nan_to_num(MOSTLY_MISSING)
CITIES = ["Oslo", "Bern", None, "Oslo", "Rome"] * 200


def make_dates(first_date):
    return [str(first_date + timedelta(hours=index)) for index in range(1000)]


DATES = make_dates(datetime(2024, 1, 1))


def collect_warnings(encoder, values):
    (batch,) = read_batches({"x": values})
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        for _ in range(2):  # The second call must not repeat a warning.
            encoder.warn_about_drift(encoder.encode(batch), batch)
    return [str(warning.message) for warning in caught_warnings]


@pytest.mark.parametrize(
    ("role", "training_values", "values", "expected_cause"),
    [
        ("number", PRICES, PRICES * 100, "outside the training range"),
        ("number", PRICES, PRICES / 100, "outside the training range"),
        ("number", PRICES, -PRICES, "outside the training range"),
        ("number", [*PRICES, 1e9], PRICES * 100, "outside the training range"),
        ("number", MOSTLY_MISSING, MOSTLY_MISSING * 100, "outside the training range"),
        ("number", MOSTLY_ZERO, MOSTLY_ZERO * 100, "outside the training range"),
        ("number", UNIX_TIMES, UNIX_TIMES * 1000, "outside the training range"),
        ("number", PRICES, MOSTLY_MISSING, "missing"),
        ("number", MOSTLY_MISSING, PRICES * np.nan, "missing"),
        ("date", DATES, [None] * 30, "missing"),
        ("date", DATES, make_dates(datetime(1970, 1, 1)), "far outside the training period"),
        ("date", DATES, make_dates(datetime(2124, 1, 1)), "far outside the training period"),
        ("category", CITIES, [None] * 30, "missing"),
        ("category", ["Oslo", "Bern"] * 20, [None] * 30, "missing"),
    ],
)
def test_drift_gets_one_warning(role, training_values, values, expected_cause):
    (message,) = collect_warnings(build_column_encoder(training_values, role), values)
    assert re.match(rf"\d+% of the values in 'x' are {expected_cause}", message)


@pytest.mark.parametrize(
    ("role", "training_values", "values"),
    [
        ("number", PRICES, np.sort(PRICES)),
        ("number", PRICES, np.full(30, PRICES.min(), np.float32)),
        ("number", PRICES, PRICES[:10] * 100),
        ("number", PRICES, PRICES * np.tile([100, 1, 1, 1, 1], 200)),
        ("number", MOSTLY_MISSING, MOSTLY_MISSING),
        ("number", MOSTLY_ZERO, MOSTLY_ZERO),
        ("number", UNIX_TIMES, UNIX_TIMES + 1e7),
        ("number", UNIX_TIMES * 1000, UNIX_TIMES * 1000 + 1e10),
        ("date", DATES, make_dates(datetime(2026, 1, 1))),
        ("date", DATES, make_dates(datetime(2023, 11, 25))),
        ("category", [None, None, None, "Oslo"] * 50, [None, None, None, "Oslo"] * 50),
    ],
)
def test_expected_values_get_no_warning(role, training_values, values):
    assert collect_warnings(build_column_encoder(training_values, role), values) == []


def test_a_model_without_summaries_uses_its_bin_edges():
    def build_old_encoder(values):
        encoder = build_column_encoder(values, "number")
        return replace(encoder, transforms=[replace(encoder.transforms[0], summary=None)])

    for values in PRICES, MOSTLY_MISSING, MOSTLY_ZERO:
        assert collect_warnings(build_old_encoder(values), values) == []
    for values in PRICES * 100, PRICES * np.nan:
        assert len(collect_warnings(build_old_encoder(PRICES), values)) == 1


def test_counts_are_exact_for_records_and_batches():
    table = make_labeled_table(
        city=["Oslo", "Bern"] * 10, size=np.linspace(0.5, 10, 20), tags=[["a"], ["b"], [], []] * 5
    )
    encoder, _ = build_encoder_and_target(table)
    records = [
        {"city": "Oslo", "size": 0.5, "tags": ["a", "z", "y"]},
        {"city": None, "size": 10, "tags": []},
        {"city": "Rome", "size": 10.1, "tags": ["b"]},
        {"city": "Lima", "size": 0.4, "tags": ["x"]},
        {"city": "Bern", "size": None, "tags": ["a"]},
    ]
    monitor = encoder.drift_monitor
    for raw_rows in records, read_batches(records)[0]:
        counts = monitor.count_values(encoder.encode_records(records), raw_rows)
        assert dict(zip(monitor.columns, np.transpose(counts).tolist())) == {
            "city": [5, 1, 2, 0],
            "size": [5, 1, 0, 2],
            "tags": [7, 1, 3, 0],
        }


@pytest.mark.parametrize(
    "score_rows",
    [
        lambda model, rows: model.predict(rows),
        lambda model, rows: model.predict_records(rows),
        lambda model, rows: model.explain(rows),
        lambda model, rows: fieldwise.evaluate(model, rows),
        lambda model, rows: model.catalogue(pl.DataFrame({"price": [r["price"] for r in rows]})),
    ],
    ids=["predict", "predict_records", "explain", "evaluate", "catalogue"],
)
def test_each_scoring_interface_of_a_loaded_model_warns(score_rows):
    model = fieldwise.Model.from_bytes(get_table_model().to_bytes())
    rows = [row | {"price": -5.0 - index} for index, row in enumerate(make_table_rows(30))]
    with pytest.warns(FieldwiseWarning, match="100% of the values in 'price' are outside"):
        score_rows(model, rows)
