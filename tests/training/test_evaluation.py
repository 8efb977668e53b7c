import json

import numpy as np
import polars as pl
import pytest
from random_models import get_shop_model, make_shop_table
from ranking_references import compute_list_metrics, get_positives_ranker, get_slate_ranker

from fieldwise import FieldwiseError, evaluate

ROWS = make_shop_table(600, seed=1).with_columns(w=np.random.default_rng(0).uniform(0.2, 3, 600))


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_segment_has_the_metrics_of_its_rows(task, tmp_path):
    model = get_shop_model(task=task)
    for index, chunk in enumerate(ROWS.iter_slices(250)):
        chunk.write_parquet(tmp_path / f"{index}.parquet")
    metrics = evaluate(model, tmp_path, by="colour", weight="w", group="age")
    segments = metrics.pop("segments")
    assert metrics == pytest.approx(evaluate(model, ROWS, weight="w", group="age"))
    expected_row_counts = sorted(ROWS["colour"].unique_counts(), reverse=True)
    assert [segment["rows"] for segment in segments] == expected_row_counts
    for segment in segments:
        segment_rows = ROWS.filter(pl.col("colour").eq_missing(segment.pop("segment")))
        assert segment == pytest.approx(evaluate(model, segment_rows, weight="w", group="age"))


def test_a_row_is_in_the_segment_of_each_item_of_its_list():
    segments = evaluate(get_shop_model(), ROWS, by="tags")["segments"]
    expected = {tag: ROWS["tags"].list.contains(tag).sum() for tag in "abcdef"}
    assert {segment["segment"]: segment["rows"] for segment in segments} == expected


def test_a_segment_with_one_class_has_no_auc():
    segments = evaluate(get_shop_model(), ROWS, by="label")["segments"]
    assert [segment["auc"] for segment in segments] == [None, None]


@pytest.mark.parametrize("task", ["binary", "regression", "ranking"])
def test_ranking_metrics_are_weighted_means_over_the_groups_with_a_positive(task):
    model = get_slate_ranker() if task == "ranking" else get_shop_model(task=task)
    rng = np.random.default_rng(0)
    rows = ROWS.with_columns(
        pl.col("w") * (rng.random(600) < 0.9),
        slate=rng.integers(100, size=600),
        label=rng.choice([0, 0, 0, 0, 1, 1 if task == "binary" else 3], 600),
    )
    scored_rows = rows.with_columns(score=model.predict(rows)).sort("score", descending=True)
    slates = scored_rows.filter(pl.col("w") > 0).partition_by("slate")
    slates = [slate for slate in slates if slate["label"].sum()]
    references = [compute_list_metrics(*[slate["label"].to_list()] * 2, k=3) for slate in slates]

    metrics = evaluate(model, rows, group="slate", weight="w", k=3)
    assert metrics["groups"] == len(slates) < 90
    for name in "ndcg@3", "mrr", "map@3":
        values = [reference[name] for reference in references]
        expected = np.average(values, weights=[slate["w"].mean() for slate in slates])
        assert metrics[name] == pytest.approx(expected)


def test_a_ranker_has_only_ranking_metrics_within_its_own_groups(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.with_columns(slate="user").write_parquet("rows")
    get_slate_ranker().save("model.fw")
    metrics = json.loads(cli("evaluate", "model.fw", "rows", "-k", 5, "--by", "age", "--json"))
    segment = metrics.pop("segments")[0]
    names = ["rows", "groups", "ndcg@5", "mrr", "map@5", "mean_group_auc", "grouped_auc"]
    assert list(metrics) == list(segment)[1:] == names
    expected = evaluate(get_shop_model(), ROWS, group="user", k=5)
    assert metrics == pytest.approx({name: expected[name] for name in names})


@pytest.mark.parametrize("changes", [{"label": 0}, {"w": 0}])
def test_ranking_metrics_are_undefined_without_positives(changes):
    metrics = evaluate(get_slate_ranker(), ROWS.with_columns(**changes), group="user", weight="w")
    assert list(metrics.values()) == [600, 0, *[None] * 5]


@pytest.mark.parametrize(
    ("get_model", "options", "message"),
    [
        (get_slate_ranker, {}, "no column 'slate'"),
        (get_positives_ranker, {}, "evaluate_ranking.*`group`"),
        (get_shop_model, {"group": "user", "k": 0}, "`k` is 0"),
    ],
)
def test_invalid_ranking_input_raises_an_error_with_the_cause(get_model, options, message):
    with pytest.raises(FieldwiseError, match=message):
        evaluate(get_model(), ROWS, **options)
