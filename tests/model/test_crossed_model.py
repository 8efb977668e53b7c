"""Loading, explaining and evaluating a model with crosses."""

import copy
import json
import pickle

import numpy as np
import polars as pl
import pytest
from crossed_models import CROSS_MEMBERS, get_crossed_model
from numpy.testing import assert_allclose, assert_array_equal
from sample_models import get_table_model, make_edge_case_rows

import fieldwise
from fieldwise.kernels.parsing.crosses import append_cross_entries, compute_cross_keys
from fieldwise.training.contrast import contrast

ROWS = make_edge_case_rows()


@pytest.fixture
def crossed_path(tmp_path):
    path = tmp_path / "crossed.fw"
    get_crossed_model().save(path)
    return path


def compute_log_loss(model):
    labels = np.array([row["label"] for row in ROWS])
    predictions = model.predict(ROWS)
    return -np.log(np.where(labels, predictions, 1 - predictions)).mean()


def test_the_sample_rows_have_known_and_unseen_combinations():
    encoder = get_crossed_model(pooled=False).encoder
    features = encoder.encode_records(ROWS).arrays.features.reshape(len(ROWS), -1)
    is_unseen = (features == encoder.feature_starts[:-1])[:, -len(CROSS_MEMBERS) :]
    assert (is_unseen.mean(axis=0) > 0.1).all()
    assert (is_unseen.mean(axis=0) < 0.5).all()


@pytest.mark.parametrize("mmap", [False, True])
def test_loading_preserves_predictions_and_bytes_and_compiles_nothing(crossed_path, mmap):
    expected = get_crossed_model().predict(ROWS)
    crossed_path.chmod(0o444)
    model = fieldwise.load(crossed_path, mmap=mmap)
    assert_array_equal(model.predict(ROWS), expected)
    assert_allclose([model.predict_one(row) for row in ROWS], expected, atol=1e-6)
    assert model.to_bytes() == crossed_path.read_bytes()
    assert len(compute_cross_keys.signatures) == len(append_cross_entries.signatures) == 1


def test_pickles_and_copies_have_the_same_predictions():
    model = get_crossed_model()
    copies = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model), copy.copy(model)]
    copies[-1].encoder = pickle.loads(pickle.dumps(model.encoder))
    for copied in copies:
        assert_array_equal(copied.predict(ROWS), model.predict(ROWS))


@pytest.mark.parametrize("pooled", [True, False])
def test_contributions_sum_to_the_score(pooled):
    model = get_crossed_model(pooled)
    sums = model.explain(ROWS).group_by("row", maintain_order=True).agg(pl.sum("contribution"))
    assert_allclose(sums["contribution"], model.decision_function(ROWS), atol=1e-5)


def test_a_cross_is_a_named_part_that_shows_the_cells_of_its_members():
    row = ROWS[0] | {"user": None, "city": "Oslo", "price": 7.5, "when": "2024-01-10 09:00"}
    values = dict(get_crossed_model().explain(row).select("part", "value").iter_rows())
    assert values["mean(user*city)"] == "(missing)*Oslo (unseen)"
    assert values["when.shift"] == "2024-01-10 09:00"
    assert values["city × price*when.shift"] == "Oslo × 7.5*2024-01-10 09:00 (unseen)"


def test_importance_ranks_every_cross():
    importance = get_crossed_model().importance(ROWS).filter(kind="field")
    assert set(importance.filter(pl.col("importance") > 0)["part"]) >= set(CROSS_MEMBERS)


def test_evaluate_and_contrast_use_the_crosses():
    model = get_crossed_model()
    other = get_table_model()
    metrics = fieldwise.evaluate(model, ROWS, by="member")
    assert metrics["logloss"] == pytest.approx(compute_log_loss(model))
    expected = compute_log_loss(model) - compute_log_loss(other)
    assert contrast(model, other, ROWS)["logloss"]["difference"] == pytest.approx(expected)


def test_info_lists_the_crosses_separately_from_the_columns(cli, crossed_path):
    description = json.loads(cli("info", crossed_path, "--json"))
    assert {record["column"] for record in description["columns"]} == ROWS[0].keys() - {"label"}
    crosses = description["crosses"]
    assert {record["cross"]: tuple(record["members"]) for record in crosses} == CROSS_MEMBERS
    feature_counts = [record["features"] for record in description["columns"] + crosses]
    assert sum(feature_counts) == description["n_features"]
    lines = [line.split() for line in cli("info", crossed_path).splitlines()]
    assert ["mean(user*city)", "statistic", "29"] in lines


def test_the_cli_scores_and_evaluates_a_file(cli, crossed_path, tmp_path):
    rows_path = tmp_path / "rows.jsonl"
    rows_path.write_text("\n".join(map(json.dumps, ROWS)))
    model = get_crossed_model()
    predictions = list(map(float, cli("predict", crossed_path, rows_path).split()))
    assert_allclose(predictions, model.predict(ROWS), atol=1e-5)
    metrics = json.loads(cli("evaluate", crossed_path, rows_path, "--json"))
    assert metrics["logloss"] == pytest.approx(compute_log_loss(model))
