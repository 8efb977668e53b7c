import copy
import io
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from model.ranking_data import CONTEXT, CONTEXTS, EVENTS, ITEMS, assert_top_k
from numpy.testing import assert_allclose
from random_models import (
    CONTEXT_COLUMNS,
    ITEM_COLUMNS,
    cross_join,
    fit_random_model,
    get_shop_model,
)

from fieldwise import FieldwiseError
from fieldwise.data.spec import DataSpec
from fieldwise.model.items import embeddings


@pytest.mark.parametrize("min_width", [1, 1000], ids=["deduplicated", "dense"])
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize(
    ("family", "task"),
    [("ffm", "binary"), ("ffm", "regression"), ("fm", "binary"), ("linear", "binary")],
)
def test_ranking_matches_scoring_every_pair(family, task, pooled, min_width, monkeypatch):
    monkeypatch.setattr(embeddings, "MIN_DEDUPLICATED_WIDTH", min_width)
    k = 7
    model = get_shop_model(family, task, pooled)
    catalogue = model.catalogue(ITEMS)
    pairs = cross_join(CONTEXTS, ITEMS)
    predictions = model.predict(pairs).reshape(len(CONTEXTS), -1)
    assert_top_k([catalogue.top(context, k) for context in CONTEXTS.to_dicts()], predictions, k)

    result = model.recommend(CONTEXTS, catalogue, k)
    expected_items = np.argsort(-predictions)[:, :k]
    expected_predictions = np.take_along_axis(predictions, expected_items, axis=1)
    assert result.columns == ["user", "rank", *ITEMS.columns, "score"]
    assert result["user"].to_list() == np.repeat(CONTEXTS["user"], k).tolist()
    assert result["rank"].to_list() == list(range(1, k + 1)) * len(CONTEXTS)
    assert result.select(ITEMS.columns).equals(ITEMS[expected_items.ravel()])
    assert_allclose(result["score"], expected_predictions.ravel(), atol=1e-5)

    context_vectors = catalogue.context_vectors(CONTEXTS)
    dot_products = context_vectors @ catalogue.item_vectors().T
    assert_allclose(dot_products.ravel(), model.decision_function(pairs), atol=1e-5)
    assert_allclose(catalogue.context_vectors(CONTEXT), context_vectors[:1], atol=1e-5)


def test_poly2_is_rejected():
    with pytest.raises(FieldwiseError, match="Poly2.*does not split.*ffm or fm"):
        get_shop_model("poly2").recommend(CONTEXT, ITEMS)


def test_r26_memory_does_not_grow_with_contexts_times_items():
    rng = np.random.default_rng(0)
    n_products = 10_000
    n_shoppers = 20_000
    k = 5
    products = pl.DataFrame(
        {
            "product": [f"p{index}" for index in range(n_products)],
            "colour": rng.choice(["red", "green", "blue"], n_products),
            "brand": [f"b{index}" for index in rng.integers(200, size=n_products)],
        }
    )
    shoppers = pl.DataFrame({"shopper": [f"s{index}" for index in range(n_shoppers)]})
    events = shoppers.hstack(products[np.arange(n_shoppers) % n_products])
    events = events.with_columns(label=rng.integers(2, size=n_shoppers))
    model = fit_random_model(events, DataSpec(min_count=1))

    tracemalloc.start()
    result = model.recommend(shoppers, products, k)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 200e6  # The scores of all pairs would take 800 MB.
    assert len(result) == k * n_shoppers
    for shopper in 0, 12_345, n_shoppers - 1:
        predictions = model.predict(cross_join(shoppers[shopper], products))
        expected_items = np.argsort(-predictions)[:k]
        shopper_result = result.slice(k * shopper, k)
        assert shopper_result["shopper"].to_list() == [f"s{shopper}"] * k
        assert shopper_result["product"].to_list() == [f"p{index}" for index in expected_items]
        assert_allclose(shopper_result["score"], predictions[expected_items], atol=1e-5)


def test_the_result_is_a_pandas_frame_only_for_pandas_items(tmp_path):
    model = get_shop_model()
    pandas_items = ITEMS.to_pandas().set_index(np.arange(len(ITEMS))[::-1])
    parquet_path = tmp_path / "items.parquet"
    ITEMS.write_parquet(parquet_path)
    csv_path = tmp_path / "items.csv"
    ITEMS.with_columns(pl.col("tags").list.join("|")).write_csv(csv_path)
    expected = model.recommend(CONTEXTS, ITEMS, k=3).select("user", "rank", "sku", "price")
    for items in pandas_items, ITEMS.to_dicts(), ITEMS.lazy(), parquet_path, csv_path:
        for contexts in CONTEXTS, CONTEXTS.to_pandas(), CONTEXTS.to_dicts():
            result = model.recommend(contexts, items, k=3)
            assert type(result) is (pd.DataFrame if items is pandas_items else pl.DataFrame)
            for name in expected.columns:
                assert list(result[name]) == list(expected[name])
        records = model.catalogue(items).records(np.array([2, 0]))
        assert [record["sku"] for record in records] == ITEMS["sku"][[2, 0]].to_list()


def test_list_cells_of_any_type_are_returned_as_lists():
    model = get_shop_model()
    cells = [np.array(["a"]), ("b", "c"), "d", None]
    items = [item | {"tags": cell} for item, cell in zip(ITEMS.sort("sku").to_dicts(), cells)]
    result = model.recommend(CONTEXT, items).sort("sku")
    assert result["tags"].to_list() == [["a"], ["b", "c"], ["d"], None]
    assert model.catalogue(ITEMS.to_pandas()).records(range(20)) == ITEMS[:20].to_dicts()


def test_cells_of_a_file_are_returned_verbatim(tmp_path):
    items_path = tmp_path / "items.csv"
    items_path.write_text("code,colour,score\n007,red,1.50\n8,blue,2\n")
    context = EVENTS.select(CONTEXT_COLUMNS + ITEM_COLUMNS).drop("colour").row(0, named=True)
    result = get_shop_model().recommend(context | {"likes": [], "tags": []}, items_path)
    # The items have a column `score`, so the predictions are in `score_`.
    assert result.sort("code").drop("score_").rows() == [("007", "red", "1.50"), ("8", "blue", "2")]


def test_empty_contexts_or_items_give_an_empty_result():
    model = get_shop_model()
    assert model.recommend(CONTEXTS.head(0), ITEMS).shape == (0, ITEMS.width + 3)
    assert model.recommend(CONTEXTS, ITEMS.head(0)).shape == (0, ITEMS.width + 3)
    assert model.recommend(CONTEXT, ITEMS.head(0)).shape == (0, ITEMS.width + 1)


def test_a_catalogue_is_reused_only_by_the_model_that_built_it():
    model = replace(get_shop_model())
    catalogue = model.catalogue(ITEMS)
    assert model.catalogue(catalogue) is catalogue
    assert model.catalogue(catalogue, item_id="colour").item_id == "colour"
    assert replace(model).catalogue(catalogue) is not catalogue
    assert copy.copy(model).catalogue(catalogue) is not catalogue
    model.training = {}
    assert model.catalogue(catalogue) is catalogue


def test_a_catalogue_of_another_model_is_rebuilt():
    old_model = get_shop_model()
    new_model = get_shop_model(seed=1)
    expected = new_model.recommend(CONTEXT, ITEMS)
    assert not old_model.recommend(CONTEXT, ITEMS).equals(expected)
    assert new_model.recommend(CONTEXT, old_model.catalogue(ITEMS)).equals(expected)


def test_a_catalogue_is_rebuilt_after_the_target_is_assigned():
    model = replace(get_shop_model(task="regression"))
    catalogue = model.catalogue(ITEMS)
    original_scores = model.recommend(CONTEXT, catalogue)["score"]
    model.target = replace(model.target, shift=model.target.shift + 10)
    assert_allclose(model.recommend(CONTEXT, catalogue)["score"], original_scores + 10)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"k": 0}, "`k` is 0. Give an integer"),
        ({"k": 2.5}, "`k` is 2.5"),
        ({"context": {"user": "u1"}}, "The context has no column 'age'; it has 'user'"),
        ({"context": CONTEXT | {"colour": "red"}}, "'colour' is in both the context and the items"),
        ({"context": CONTEXT | {"when": "soon"}}, "'when' holds 'soon'"),
        ({"context": np.zeros((2, 4))}, "does not name its columns"),
        ({"items": ITEMS.select("title")}, "The catalogue has none of the model's columns"),
        ({"items": []}, "The catalogue has no rows"),
        ({"items": "missing.csv"}, "no file at missing.csv"),
        ({"items": ITEMS.with_columns(price=pl.lit("free"))}, "row 0: column 'price' holds 'free'"),
        ({"exclude": [("u1", 7)]}, "Give values of 'sku', or a frame"),
        ({"context": CONTEXTS, "exclude": EVENTS.drop("user")}, "exclude has no column 'user'"),
        ({"context": CONTEXTS, "candidates": [[1], [2]]}, "2 lists, and there are 6 contexts"),
        ({"candidates": [[[1]]]}, "candidates contains a non-scalar value"),
        ({"context": CONTEXTS, "request_id": "request"}, "contexts has no column 'request'"),
        ({"exclude_columns": ["previous"]}, "The context has no column 'previous'"),
        ({"filter": "price < 5"}, "filter has type str. Give a mapping"),
        ({"filter": {"stock": 1}}, "The catalogue has no column 'stock'; it has 'sku'"),
        ({"filter": {"price": {"max": 1}}}, "'max' for 'price' is not an operator. Use =, !="),
        ({"filter": {"price": {"<": "low"}}}, "'<' for 'price' has the bound 'low'"),
        ({"filter": {"price": {"<": [1, 2]}}}, "Give one number"),
        ({"filter": {"colour": [["red"]]}}, "'colour' has a nested value"),
        ({"filter": {"title": {"<": 1}}}, "row 0: column 'title' holds .* not a number"),
        ({"filter": dict.fromkeys(range(65))}, "65 columns, and the limit is 64"),
    ],
)
def test_invalid_input_is_rejected_with_the_cause(overrides, message):
    arguments = {"context": CONTEXT, "items": ITEMS} | overrides
    with pytest.raises(FieldwiseError, match=message):
        get_shop_model().recommend(**arguments)


def test_ranking_dicts_imports_no_frame_library(tmp_path):
    model_path = tmp_path / "m.fw"
    get_shop_model().save(model_path)
    context = CONTEXT | {"when": "1970-01-05"}
    program = f"""
import sys, fieldwise
catalogue = fieldwise.load(sys.argv[1]).catalogue({ITEMS.head(3).to_dicts()})
item_rows, _ = catalogue.top({context}, k=2, exclude=[1], filter=dict(title="not an input"))
assert len(catalogue.records(item_rows)) == 2
assert not {{"polars", "pandas", "sklearn"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, model_path], check=True)


def test_the_recommend_command_matches_the_method(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = get_shop_model()
    model.save("m.fw")
    items = ITEMS.with_columns(title=pl.lit("=1+1"))
    items.write_parquet("items.parquet")
    CONTEXTS.write_parquet("users.parquet")
    EVENTS.select("user", "sku").write_csv("excluded.csv")
    command = "recommend m.fw users.parquet --items items.parquet -k 4 --exclude excluded.csv"
    arguments = command.split()
    expected = model.recommend(CONTEXTS, items, k=4, exclude=EVENTS)

    printed = pl.read_csv(io.StringIO(cli(*arguments)))
    assert printed.select("user", "rank", "sku").equals(expected.select("user", "rank", "sku"))
    assert set(printed["title"]) == {"'=1+1"}  # CSV output escapes spreadsheet formulas.
    cli(*arguments, "-o", "result.parquet")
    assert pl.read_parquet("result.parquet").equals(expected)
    assert "also an input" in cli(*arguments, "-o", "excluded.csv", ok=False)
    assert "no column 'unknown'" in cli(*arguments, "--context-id", "unknown", ok=False)
