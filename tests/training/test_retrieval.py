import json
from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from random_models import ITEM_COLUMNS, cross_join, get_shop_model, make_shop_table
from ranking_references import compute_list_metrics, get_positives_ranker

from fieldwise import FieldwiseError, contrast, evaluate_ranking
from fieldwise.model import pooling
from fieldwise.model.model import strip_for_serving

TABLE = make_shop_table(120, seed=1)
# The first three items occur in the test rows, but not in the catalogue.
ITEMS = TABLE.select(ITEM_COLUMNS).unique("sku", keep="first", maintain_order=True)[3:]
# Each user has two contexts, which differ in age.
TEST_ROWS = TABLE.with_columns(
    pl.col("likes", "when").first().over("user"), pl.col("age").clip(20, 30)
)
EXCLUDED_PAIRS = make_shop_table(60, seed=2).select("user", "sku")
CONTEXT_ROWS = TEST_ROWS.filter(label=1).partition_by("user", "age")


def compute_context_metrics(compute_scores):
    """Return each context's metrics at k = 12, and the coverage, by scoring every candidate."""
    references = []
    recommended_items = set()
    for rows in CONTEXT_ROWS:
        excluded_pairs = EXCLUDED_PAIRS.filter(user=rows["user"][0])
        candidates = ITEMS.join(excluded_pairs, "sku", "anti").sort("sku")
        scores = compute_scores(cross_join(rows.drop(ITEM_COLUMNS).head(1), candidates))
        items = candidates["sku"][np.argsort(-np.array(scores), kind="stable")[:12]]
        labels = [item in rows["sku"] for item in items]
        references.append(compute_list_metrics(labels, [1] * rows["sku"].n_unique(), k=12))
        recommended_items.update(items)
    return pl.DataFrame(references).drop("mrr"), len(recommended_items) / len(ITEMS)


def compute_mean_metrics(compute_scores):
    context_metrics, coverage = compute_context_metrics(compute_scores)
    return context_metrics.mean().row(0, named=True) | {"coverage@12": coverage}


def compute_popularity_metrics(counted_rows):
    counts = Counter(counted_rows["sku"])
    return compute_mean_metrics(lambda rows: [counts[item] for item in rows["sku"]])


@pytest.fixture(scope="module")
def expected_metrics():
    metrics = compute_mean_metrics(get_shop_model().predict)
    baseline = {"source": "excluded pairs", **compute_popularity_metrics(EXCLUDED_PAIRS)}
    return {"contexts": len(CONTEXT_ROWS), **metrics, "most_popular": baseline}


def assert_metrics_equal(metrics, expected):
    assert metrics["most_popular"] == pytest.approx(expected["most_popular"])
    assert metrics | {"most_popular": 0} == pytest.approx(expected | {"most_popular": 0})


def test_each_distinct_context_is_evaluated_with_one_list(expected_metrics, monkeypatch):
    monkeypatch.setattr(pooling, "MAX_CHUNK_FLOATS", 5 * len(ITEMS))
    metrics = evaluate_ranking(get_shop_model(), TEST_ROWS, ITEMS, 12, EXCLUDED_PAIRS)
    assert_metrics_equal(metrics, expected_metrics)


def test_all_rows_count_if_there_is_no_label_column(expected_metrics):
    positives = TEST_ROWS.filter(label=1).drop("label", *ITEM_COLUMNS[1:]).to_pandas()
    metrics = evaluate_ranking(get_shop_model(), positives, ITEMS, 12, EXCLUDED_PAIRS)
    assert_metrics_equal(metrics, expected_metrics)


def test_the_evaluate_command_reports_ranking_metrics(cli, tmp_path, monkeypatch, expected_metrics):
    monkeypatch.chdir(tmp_path)
    get_shop_model().save("model.fw")
    for name, frame in ("rows", TEST_ROWS), ("items", ITEMS), ("excluded", EXCLUDED_PAIRS):
        frame.write_parquet(name)
    command = "evaluate model.fw rows --items items --exclude excluded -k 12"
    assert_metrics_equal(json.loads(cli(*command.split(), "--json")), expected_metrics)
    lines = cli(*command.split(), "--against", "model.fw").splitlines()
    values = expected_metrics["map@12"], expected_metrics["most_popular"]["map@12"]
    assert ["map@12", *(f"{value:.5g}" for value in values)] in map(str.split, lines)
    assert lines[-1].split()[:1] == ["hit_rate@12"] and "unclear" in lines[-1]
    assert "--items" in cli("evaluate", "model.fw", "rows", "--exclude", "excluded", ok=False)


def test_the_popularity_for_a_model_of_positives_is_its_training_counts(expected_metrics):
    model = strip_for_serving(get_positives_ranker())
    training_rows = make_shop_table()
    # An id without a feature has no count.
    known_rows = training_rows.filter(pl.col("sku").is_in(model.encoder.get_vocabulary().keys))
    baseline = {"source": "training positives", **compute_popularity_metrics(known_rows)}
    metrics = evaluate_ranking(model, TEST_ROWS, ITEMS.reverse(), 12, EXCLUDED_PAIRS)
    assert_metrics_equal(metrics, expected_metrics | {"most_popular": baseline})


def test_the_popularity_for_a_classifier_prefers_the_positives_of_exclude():
    def evaluate_baseline(exclude, items=ITEMS):
        return evaluate_ranking(get_shop_model(), TEST_ROWS, items, 12, exclude)["most_popular"]

    labeled_pairs = EXCLUDED_PAIRS.with_columns(label=np.arange(60) % 2)
    expected = compute_popularity_metrics(labeled_pairs.filter(label=1))
    assert evaluate_baseline(labeled_pairs) == pytest.approx(
        {"source": "excluded pairs"} | expected
    )
    unnamed_pairs = EXCLUDED_PAIRS.rename({"user": "a", "sku": "b"})
    expected_baseline = evaluate_baseline(EXCLUDED_PAIRS)
    assert evaluate_baseline(unnamed_pairs) == expected_baseline
    assert evaluate_baseline(EXCLUDED_PAIRS.with_columns(label=None)) == expected_baseline
    for excluded_items in ITEMS["sku"][:2], ITEMS[:2]:
        assert evaluate_baseline(excluded_items)["source"] == "training rows"
    assert evaluate_baseline(None, pl.concat([ITEMS] * 2)) == evaluate_baseline(None)
    assert evaluate_baseline(None, ITEMS.with_columns(pl.col("sku") + 1000)) is None


def test_the_interval_of_lists_takes_context_ids_to_be_independent():
    ranker, classifier = get_positives_ranker(seed=1), get_shop_model()
    differences = (
        compute_context_metrics(ranker.predict)[0] - compute_context_metrics(classifier.predict)[0]
    )
    users = pl.Series([rows["user"][0] for rows in CONTEXT_ROWS])
    options = {"items": ITEMS, "exclude": EXCLUDED_PAIRS, "k": 12}
    unnamed_ranker = replace(ranker, target=replace(ranker.target, context_id=None))
    for model, clusters in (ranker, users), (unnamed_ranker, np.arange(len(users))):
        results = contrast(model, classifier, TEST_ROWS, **options)
        assert next(iter(results)) == "ndcg@12" and set(results) == set(differences.columns)
        residuals = differences.with_columns(pl.all() - pl.all().mean(), cluster=clusters)
        cluster_sums = residuals.group_by("cluster").sum()
        for name, result in results.items():
            error = cluster_sums[name].std() * len(cluster_sums) ** 0.5 / len(users)
            assert result["difference"] == pytest.approx(differences[name].mean())
            assert result["high"] - result["low"] == pytest.approx(2 * 1.959964 * error)


@pytest.mark.parametrize(
    ("rows", "items", "message"),
    [
        (TEST_ROWS.filter(label=0), ITEMS, "no positive row"),
        (TEST_ROWS.drop("sku"), ITEMS, "no column 'sku'"),
        (TEST_ROWS, ITEMS.head(0), "catalogue has no rows"),
        (TEST_ROWS, TEST_ROWS, "no context column that the items lack"),
    ],
)
def test_invalid_input_raises_an_error_with_the_cause(rows, items, message):
    with pytest.raises(FieldwiseError, match=message):
        evaluate_ranking(get_shop_model(), rows, items)
