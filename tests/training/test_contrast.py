import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from random_models import CONTEXT_COLUMNS, ITEM_COLUMNS, cross_join, get_shop_model, make_shop_table
from ranking_references import get_positives_ranker, get_slate_ranker
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score, root_mean_squared_error

from fieldwise import FieldwiseError
from fieldwise.training.contrast import contrast

ROWS = make_shop_table(600, seed=1).with_columns(w=np.random.default_rng(0).uniform(0.2, 3, 600))
REFERENCE_METRICS = {"logloss": log_loss, "auc": roc_auc_score, "rmse": root_mean_squared_error}


def compute_bootstrap_metrics(name, labels, predictions, weights):
    """Return a metric for each row of `weights`. scikit-learn validates too slowly for this."""
    if name == "auc":
        signs = np.sign(np.subtract.outer(predictions[labels == 1], predictions[labels == 0]))
        positives, negatives = weights[:, labels == 1], weights[:, labels == 0]
        correct_pairs = (positives @ (signs + 1) / 2 * negatives).sum(axis=1)
        return correct_pairs / positives.sum(axis=1) / negatives.sum(axis=1)
    if name == "rmse":
        return np.sqrt(weights @ (labels - predictions) ** 2 / weights.sum(axis=1))
    return weights @ -np.log(np.where(labels, predictions, 1 - predictions)) / weights.sum(axis=1)


def get_model_pair(task="binary"):
    return get_shop_model(task=task), get_shop_model(task=task, seed=1)


def replace_target(model, **changes):
    return replace(model, target=replace(model.target, **changes))


def compute_margin(result):
    return (result["high"] - result["low"]) / 2


@pytest.mark.parametrize(
    ("task", "metric_names"), [("binary", ["logloss", "auc"]), ("regression", ["rmse"])]
)
def test_intervals_agree_with_a_paired_bootstrap(task, metric_names):
    models = get_model_pair(task)
    labels = ROWS["label"].to_numpy()
    weights = ROWS["w"].to_numpy()
    model_predictions = [model.predict(ROWS) for model in models]

    results = contrast(*models, ROWS, weight="w")
    assert list(results) == metric_names
    resampled_weights = weights * np.random.default_rng(0).poisson(size=(1000, len(ROWS)))
    for name, result in results.items():
        expected = [
            REFERENCE_METRICS[name](labels, predictions, sample_weight=weights)
            for predictions in model_predictions
        ]
        assert [result["model"], result["other"]] == pytest.approx(expected)
        assert result["difference"] == pytest.approx(np.subtract(*expected))
        bootstrap_metrics = [
            compute_bootstrap_metrics(name, labels, predictions, resampled_weights)
            for predictions in model_predictions
        ]
        expected_margin = 1.96 * np.std(np.subtract(*bootstrap_metrics))
        assert compute_margin(result) == pytest.approx(expected_margin, rel=0.08)


def test_duplicated_rows_narrow_the_interval_only_without_group():
    models = get_model_pair()
    duplicated_rows = pl.concat([ROWS.with_row_index()] * 4)
    original = contrast(*models, ROWS)
    grouped = contrast(*models, duplicated_rows, group="index")
    for name, ungrouped in contrast(*models, duplicated_rows).items():
        assert grouped[name] == pytest.approx(original[name])
        expected_margin = compute_margin(original[name]) / 2
        assert compute_margin(ungrouped) == pytest.approx(expected_margin, rel=0.01)


def test_impression_counts_are_equivalent_to_a_row_for_each_impression():
    models = get_model_pair()
    impression_models = [replace_target(model, impressions="views") for model in models]
    aggregated_rows = ROWS.with_columns(pl.col("label") + 1, views=3)
    added_rows = [ROWS.with_columns(label=pl.lit(label, pl.Int64)) for label in (0, 1)]
    expected = contrast(*models, pl.concat([ROWS, *added_rows]))
    for name, result in contrast(*impression_models, aggregated_rows).items():
        assert result == pytest.approx(expected[name])


@pytest.mark.parametrize(
    ("target_changes", "rows", "options", "message"),
    [
        ({"task": "regression"}, ROWS, {}, "different tasks: 'binary' and 'regression'"),
        ({"classes": (1, 0)}, ROWS, {}, "read the labels of The data differently"),
        ({}, ROWS, {"confidence": 95}, "`confidence` is 95"),
        ({}, ROWS, {"exclude": [1]}, "require `items`"),
        ({}, ROWS, {"items": ROWS, "group": "age"}, "cannot be combined"),
        ({"task": "ranking"}, ROWS, {}, "evaluate_ranking.*`group`"),
        ({"task": "ranking"}, ROWS.with_columns(label=0), {"group": "age"}, "too few groups"),
        ({}, ROWS.head(1), {}, "too few rows"),
        ({}, ROWS.filter(age=20), {"group": "age"}, "too few groups"),
        ({}, ROWS.with_columns(w=0), {"group": "age", "weight": "w"}, "sample weight of 0"),
    ],
)
def test_invalid_input_raises_an_error_with_the_cause(target_changes, rows, options, message):
    model = get_shop_model()
    with pytest.raises(FieldwiseError, match=message):
        contrast(model, replace_target(model, **target_changes), rows, **options)


def test_not_worse_needs_enough_rows_and_an_interval_within_the_margin():
    true_model, wrong_model = get_model_pair()
    labels = np.random.default_rng(0).random(len(ROWS)) < true_model.predict(ROWS)
    table = ROWS.with_columns(label=labels)

    result = contrast(wrong_model, true_model, table)["logloss"]
    assert result["margin"] == pytest.approx(0.01 * result["other"])
    assert not result["not_worse"]
    for multiple, expected in (0.99, False), (1.01, True):
        margin = multiple * result["high"] / result["other"]
        result = contrast(wrong_model, true_model, table, margin=margin)["logloss"]
        assert result["not_worse"] is expected

    assert contrast(true_model, true_model, table)["logloss"]["not_worse"]
    for rows, group in (table[:99], None), (table.filter("label"), None), (table, "age"):
        result = contrast(true_model, true_model, rows, group=group)["logloss"]
        assert (result["enough_rows"], result["not_worse"]) == (False, False)
    with pytest.raises(FieldwiseError, match="`margin` is -1"):
        contrast(true_model, true_model, table, margin=-1)


def test_the_exit_status_of_require_follows_the_verdict(cli, process, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    true_model, wrong_model = get_model_pair()
    labels = np.random.default_rng(0).random(len(ROWS)) < true_model.predict(ROWS)
    ROWS.with_columns(label=labels).write_parquet("rows")
    true_model.save("true.fw")
    wrong_model.save("wrong.fw")

    def build_arguments(model, other, requirement):
        return "evaluate", model, "rows", "--against", other, "--require", requirement

    output = cli(*build_arguments("true.fw", "wrong.fw", "better"), "--json", "--by", "age")
    metrics = json.loads(output)
    assert [result["verdict"] for result in metrics["against"].values()] == ["better", "better"]
    assert metrics["against"]["logloss"]["model"] == pytest.approx(metrics["logloss"])
    assert {segment["segment"] for segment in metrics["segments"]} == {"20", "30", "40"}

    output = cli(*build_arguments("true.fw", "true.fw", "not-worse"), "--by", "colour")
    assert "unclear" in output
    assert "\ngreen " in output
    message = cli(*build_arguments("true.fw", "true.fw", "better"), ok=False)
    assert "its logloss is unclear" in message
    assert "--against" in cli("evaluate", "true.fw", "rows", "--require", "better", ok=False)

    completed = process(*build_arguments("wrong.fw", "true.fw", "not-worse"), ok=False)
    assert completed.returncode == 3
    assert "worse by more than the margin" in completed.stderr
    cli(*build_arguments("wrong.fw", "true.fw", "not-worse"), "--margin", "100")

    ROWS.with_columns(label=labels)[:30].write_parquet("rows")
    assert "too few rows" in cli(*build_arguments("true.fw", "true.fw", "not-worse"), ok=False)


def test_the_interval_of_ndcg_is_a_paired_interval_over_groups():
    rows = ROWS.with_columns(slate=np.arange(600) % 30)
    ranker, classifier = get_slate_ranker(seed=1), get_shop_model()
    labels, *scores = (
        np.reshape(values, (-1, 30)).T
        for values in (rows["label"], ranker.predict(rows), classifier.predict(rows))
    )
    ndcgs = [[ndcg_score(labels[[i]], each[[i]], k=5) for i in range(30)] for each in scores]
    differences = np.subtract(*ndcgs)

    results = contrast(ranker, classifier, rows, k=5)
    assert list(results) == ["ndcg@5", "mrr", "map@5", "mean_group_auc", "grouped_auc"]
    result = results["ndcg@5"]
    assert [result["model"], result["other"]] == pytest.approx(np.mean(ndcgs, axis=1))
    assert compute_margin(result) == pytest.approx(1.959964 * differences.std(ddof=1) / 30**0.5)
    swapped = contrast(classifier, ranker, rows, k=5)["ndcg@5"]
    assert swapped["low"] == pytest.approx(-result["high"])

    results = contrast(get_shop_model(seed=1), classifier, rows, group="slate", k=5)
    assert list(results)[:3] == ["logloss", "auc", "ndcg@5"]
    assert results["ndcg@5"]["low"] == pytest.approx(result["low"])


@pytest.mark.parametrize("with_items", [False, True], ids=["slates", "positives"])
def test_require_gates_a_ranker_on_a_higher_ndcg(with_items, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    get_ranker = get_positives_ranker if with_items else get_slate_ranker
    true_model = replace_target(get_ranker(), context_id="slate" if with_items else None)
    true_model.save("true.fw")
    replace(get_ranker(seed=1), target=true_model.target).save("wrong.fw")
    items = ROWS.select(ITEM_COLUMNS).unique("sku", keep="first", maintain_order=True)
    items.write_parquet("items")
    rows = cross_join(ROWS.select(CONTEXT_COLUMNS)[:40].with_row_index("slate"), items)
    ranks = pl.col("score").rank(descending=True).over("slate")
    rows = rows.with_columns(score=true_model.predict(rows)).with_columns(label=ranks <= 3)
    rows.write_parquet("rows")

    def run_gate(model, other, *requirement, ok):
        options = ["--items", "items"] if with_items else []
        return cli("evaluate", model, "rows", "--against", other, *options, *requirement, ok=ok)

    run_gate("true.fw", "wrong.fw", "--require", "better", ok=True)
    run_gate("true.fw", "wrong.fw", "--require", "not-worse", ok=True)
    message = run_gate("wrong.fw", "true.fw", "--require", "better", ok=False)
    assert "its ndcg@10 is worse" in message
    message = run_gate("wrong.fw", "true.fw", "--require", "not-worse", ok=False)
    assert "worse by more than the margin of 0.01" in message
    run_gate("wrong.fw", "true.fw", "--require", "not-worse", "--margin", 1, ok=True)
    rows.filter(pl.col("slate") < 19).write_parquet("rows")
    assert "at least 20 groups" in run_gate("true.fw", "wrong.fw", "--require", "better", ok=False)
