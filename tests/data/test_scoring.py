"""End-to-end tests from input files to scores, through the command line and from Python."""

import csv
import io
import json
import sys
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss, root_mean_squared_error

import fieldwise
from fieldwise import FFMClassifier, FieldwiseError
from fieldwise.data.readers.text import TextFile
from fieldwise.errors import FieldwiseWarning

FAST_TRAINING_OPTIONS = "--epochs", 6, "--factors", 2, "--threads", 1, "--quiet"
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "user": RNG.integers(8, size=300),
        "session": 10**18 + 10**6 * RNG.integers(4, size=300),
        "city": RNG.choice(["a", "b", "é", "1.5", "007", None], 300),
        "price": np.where(RNG.random(300) < 0.1, np.nan, RNG.normal(0, 9, 300).round(2)),
        "created": [datetime(2024, 1, 1) + timedelta(hours=7 * i) for i in range(300)],
        "tags": [list(map(str, RNG.choice(["a", "b", "7"], i % 3))) for i in range(300)],
    }
)
LABELS = pd.Series((FRAME["user"] % 2) ^ (RNG.random(300) < 0.1), name="click")


@pytest.fixture(scope="module")
def classifier():
    estimator = FFMClassifier(max_epochs=6, n_factors=2, n_jobs=1, columns={"session": "category"})
    return estimator.fit(FRAME, LABELS)


@pytest.fixture
def working_directory(classifier, tmp_path, monkeypatch):
    """Change to a directory that holds model.fw and its training data, clicks.csv."""
    monkeypatch.chdir(tmp_path)
    classifier.save("model.fw")
    FRAME.assign(click=LABELS).to_csv("clicks.csv", index=False)
    return tmp_path


def parse_predictions(output):
    return np.array(output.split(), float)


def assert_same_predictions(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-6, equal_nan=False)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


def test_every_interface_gives_the_same_predictions(classifier, working_directory, cli):
    expected = classifier.predict_proba(FRAME)[:, 1]
    assert expected.std() > 0.1
    FRAME.iloc[:, ::-1].assign(request="r").to_csv("unlabeled.tsv", sep="\t", index=False)
    FRAME.to_parquet("rows.parquet")
    FRAME.to_json("rows.jsonl", orient="records", lines=True, date_format="iso")
    for path in "clicks.csv", "unlabeled.tsv", "rows.parquet", "rows.jsonl":
        assert_same_predictions(parse_predictions(cli("predict", "model.fw", path)), expected)

    model = fieldwise.load("model.fw")
    assert_same_predictions(model.predict(FRAME), expected)
    assert_same_predictions(list(map(model.predict_one, FRAME.to_dict("records"))), expected)
    assert_same_predictions(model.predict_one(FRAME.iloc[5]), expected[5])
    assert "no column 'click'" in cli("evaluate", "model.fw", "unlabeled.tsv", ok=False)


MISSING_CELLS = st.sampled_from([None, "", " ", "n/a", np.nan, pd.NA, pd.NaT])
NUMBER_CELLS = st.integers() | st.floats() | st.booleans() | st.floats(width=32).map(np.float32)
# With a combining accent, list delimiters, and the separators of the record kernel.
TEXT_CELLS = st.text("ab7e\u0301.|[],' 0\0\x1e\x1f", max_size=5) | st.text(max_size=3)
SCALAR_CELLS = MISSING_CELLS | NUMBER_CELLS | TEXT_CELLS | st.dates() | st.binary(max_size=2)
USER_SPELLINGS = st.integers(0, 9).flatmap(
    lambda user: st.sampled_from([user, float(user), f"+0{user}"])
)
SESSION_SPELLINGS = st.sampled_from([10**18, 1e18 + 1e6, "1.000000000002e18", 10**18 + 1])
ISO_DATETIMES = st.datetimes(datetime(2024, 1, 1)).map(datetime.isoformat)
RECORDS = st.fixed_dictionaries(
    {
        "user": SCALAR_CELLS | USER_SPELLINGS,
        "session": SCALAR_CELLS | SESSION_SPELLINGS,
        "city": SCALAR_CELLS | st.sampled_from([1.5, "007", 7, "e\u0301"]),
        "price": MISSING_CELLS | NUMBER_CELLS | st.floats(-30, 30).map(str),
        "created": MISSING_CELLS | st.datetimes() | ISO_DATETIMES,
        "tags": SCALAR_CELLS | st.lists(SCALAR_CELLS, max_size=3),
    }
)


@settings(max_examples=200)
@given(records=st.lists(RECORDS, min_size=1, max_size=3))
def test_a_record_has_the_same_prediction_alone_and_in_any_batch(classifier, records):
    model = classifier.model_
    expected = [model.predict_one(record) for record in records]
    assert_same_predictions(model.predict(records), expected)
    assert_same_predictions(model.predict_records(records), expected)


def predict_or_sentinel(predict, data):
    try:
        return predict(data)
    except FieldwiseError:
        return -1  # Not a probability.


@given(
    column=st.sampled_from(["user", "price", "created"]),
    cell=SCALAR_CELLS | st.lists(SCALAR_CELLS, max_size=2) | st.just({}),
)
def test_predict_one_and_predict_reject_the_same_cells(classifier, column, cell):
    model = classifier.model_
    record = {**FRAME.iloc[0], column: cell}
    assert_same_predictions(
        predict_or_sentinel(model.predict_one, record), predict_or_sentinel(model.predict, [record])
    )


def test_unseen_values_share_a_prediction_and_do_not_modify_the_model(
    classifier, working_directory
):
    record = dict(FRAME.iloc[0])
    records = [record | {"city": "Newtown"}, record | {"city": "Oldport"}]
    first_prediction, second_prediction = classifier.model_.predict(records)
    assert 0 < first_prediction == second_prediction < 1
    classifier.save("after.fw")
    expected_bytes = (working_directory / "model.fw").read_bytes()
    assert (working_directory / "after.fw").read_bytes() == expected_bytes


@pytest.mark.parametrize(
    ("options", "metric_name", "compute_metric"),
    [((), "logloss", log_loss), (("--task", "regression"), "rmse", root_mean_squared_error)],
)
def test_printed_predictions_give_the_metric_that_evaluate_reports(
    options, metric_name, compute_metric, working_directory, cli
):
    cli("train", "clicks.csv", "-o", "new.fw", "--label", "click", *options, *FAST_TRAINING_OPTIONS)
    metrics = json.loads(cli("evaluate", "new.fw", "clicks.csv", "--json"))
    predictions = parse_predictions(cli("predict", "new.fw", "clicks.csv"))
    assert compute_metric(LABELS, predictions) == pytest.approx(metrics[metric_name], abs=1e-6)


def test_predictions_are_in_row_order_with_unmodified_ids(
    classifier, working_directory, cli, monkeypatch
):
    monkeypatch.setattr(TextFile.iter_chunks, "__defaults__", (1 << 16,))
    frame = FRAME.sample(10_007, replace=True, random_state=0).reset_index(drop=True)
    frame.loc[::5, ["user", "city"]] = 99, "Newtown"
    ids = ["1.50", "e\u0301", "NA", 'a,"b"', *map("{:07}".format, range(10_003))]
    frame.assign(id=ids).to_csv("many.csv", index=False)
    cli("predict", "model.fw", "many.csv", "--keep", "id", "--threads", 2, "-o", "output.csv")
    output = pd.read_csv("output.csv", dtype={"id": str}, keep_default_na=False)
    assert output["id"].tolist() == ids
    assert_same_predictions(output["score"], classifier.predict_proba(frame)[:, 1])


def test_a_kept_formula_is_escaped_in_csv_and_unmodified_in_parquet(working_directory, cli):
    notes = ["=1+1", "@SUM(A1)", "-2+3", "-2.5", "plain"]
    FRAME[:5].assign(note=notes).to_csv("notes.csv", index=False)
    rows = csv.DictReader(io.StringIO(cli("predict", "model.fw", "notes.csv", "--keep", "note")))
    assert [row["note"] for row in rows] == ["'=1+1", "'@SUM(A1)", "'-2+3", "-2.5", "plain"]
    cli("predict", "model.fw", "notes.csv", "--keep", "note,user", "-o", "output.parquet")
    assert pl.read_parquet("output.parquet")["note"].to_list() == notes


def test_a_row_of_empty_cells_is_skipped_with_a_warning(working_directory, cli):
    with open("clicks.csv", "a") as file:
        file.write(",,,,,,\n")
    with pytest.warns(FieldwiseWarning, match="line 302: a row of empty cells gets no score"):
        assert len(parse_predictions(cli("predict", "model.fw", "clicks.csv"))) == 300


def test_hashed_ids_from_standard_input_give_a_small_model(working_directory, cli, monkeypatch):
    ids = [7, 7 + 2**32, 3_000_000_011, 1_099_511_627_791, *(10**17 + i for i in range(36))]
    text = "".join(f"{i % 2} 0:{ids[i % len(ids)]}:1\n" for i in range(200))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    cli("train", "-", "-o", "new.fw", *FAST_TRAINING_OPTIONS)
    assert (working_directory / "new.fw").stat().st_size < 100_000
    model = fieldwise.load("new.fw")
    assert model.encoder.n_features == len(ids) + 1
    assert model.predict_one({0: 7}) < model.predict_one({0: 7 + 2**32})


@pytest.mark.parametrize(
    ("text", "output_path", "expected_message"),
    [
        ("clicked,ad\n1,a\n0,b\n", "model.fw", "no column 'label'; it has 'clicked', 'ad'. Name"),
        ("label,ad\n1,a\n1,b\n", "model.fw", "has only one class. Give both"),
        ("label,ad\n1,a\nNaN,b\n0,c\n", "model.fw", "line 3: column 'label' has no label ('NaN')"),
        ("", "model.fw", "bad.csv is empty. Check"),
        ("label,ad\n1,a\n0,b\n", "absent/model.fw", "Cannot write absent/model.fw"),
        ("label,ad\n1,a\n0,b\n", "bad.csv", "bad.csv is also an input"),
    ],
)
def test_invalid_input_gives_a_one_line_error_and_modifies_no_file(
    text, output_path, expected_message, working_directory, cli
):
    (working_directory / "bad.csv").write_text(text)
    expected_files = read_files(working_directory)
    message = cli("train", "bad.csv", "-o", output_path, ok=False)
    assert expected_message in message
    assert "\n" not in message
    assert read_files(working_directory) == expected_files


def test_options_set_fields_and_roles(working_directory, cli):
    options = "--column", "user=number", "--ignore", "created,session", "--field", "who=user,city"
    cli("train", "clicks.csv", "-o", "new.fw", "--label", "Click", *options, *FAST_TRAINING_OPTIONS)
    transforms = fieldwise.load("new.fw").encoder.transforms
    assert [(transform.column, transform.field, transform.kind) for transform in transforms] == [
        ("price", "price", "number"),
        ("tags", "tags", "list"),
        ("city", "who", "category"),
        ("user", "who", "number"),
    ]
