"""Which rows are items, which columns are ids, and how ids are returned."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from model.ranking_data import CONTEXT, CONTEXTS, EVENTS, ITEMS, get_positives_model
from numpy.testing import assert_allclose
from random_models import ITEM_COLUMNS, cross_join, get_shop_model

from fieldwise import FieldwiseError
from fieldwise.data.readers import frames

FULL_CONTEXT = EVENTS.row(0, named=True)


def build_context(item_columns):
    return {name: cell for name, cell in FULL_CONTEXT.items() if name not in item_columns}


@pytest.mark.parametrize("convert", [pl.DataFrame, pl.DataFrame.to_pandas, pl.DataFrame.to_dicts])
def test_the_last_row_of_an_id_counts(convert, monkeypatch):
    monkeypatch.setattr(frames, "_MAX_BATCH_ROWS", 16)
    model = get_shop_model()
    updates = ITEMS[:20].with_columns(pl.col("price") + 1, title=pl.lit("updated"))
    catalogue = model.catalogue(convert(pl.concat([ITEMS, ITEMS.reverse(), updates])))
    expected = model.recommend(CONTEXT, pl.concat([ITEMS[20:], updates]), k=100)
    result = catalogue.recommend(CONTEXT, k=100)
    assert len(catalogue) == len(ITEMS)
    for name in "sku", "price", "title":
        assert list(result[name]) == list(expected[name])
    assert len(catalogue.top(CONTEXT, 100, filter={"title": {"!=": "updated"}})[0]) == 18

    # Row indices and vectors refer to the input.
    rows, _ = catalogue.top(CONTEXT, k=100)
    assert catalogue.records(rows) == expected.drop("score").to_dicts()
    scores = catalogue.item_vectors()[rows] @ catalogue.context_vectors(CONTEXT)[0]
    assert_allclose(1 / (1 + np.exp(-scores)), expected["score"], atol=1e-5)


@pytest.mark.parametrize(
    ("items", "expected_id", "expected_count"),
    [
        (ITEMS.select("colour", "sku"), "sku", len(ITEMS)),
        (ITEMS.select("price", "colour", articleId="sku"), "articleId", len(ITEMS)),
        (EVENTS.select("price", "sku"), "sku", EVENTS["sku"].n_unique()),
        (CONTEXTS.select("user").vstack(EVENTS.select("user")), "user", 12),
        (
            pl.DataFrame({"colour": ["red", "red", "blue", "red"], "price": [1, 2, 3, 1]}),
            "colour",
            3,
        ),
        (pl.DataFrame({"sku": [None, None, None, 1], "price": [1, 2, 1, 1]}), "sku", 3),
    ],
    ids=["second", "unused", "repeated", "many values", "none", "missing"],
)
def test_an_attribute_is_not_mistaken_for_the_id(items, expected_id, expected_count):
    catalogue = get_shop_model().catalogue(items)
    assert (catalogue.item_id, len(catalogue)) == (expected_id, expected_count)


def test_ids_that_the_model_confuses_remain_two_items():
    items = [{"sku": "007"}, {"sku": "7"}]
    model = get_shop_model()
    assert model.recommend(build_context(["sku"]), items, exclude=[7])["sku"].to_list() == ["007"]
    assert model.recommend(build_context(["sku"]), items[:1], exclude=[7]).is_empty()


def test_rows_of_the_log_serve_as_the_items_and_contexts_of_a_model_of_positives():
    model = get_positives_model()
    log = EVENTS.drop("label").select(pl.exclude("user", "sku"), "sku", "user")
    items = log.unique("sku", keep="last", maintain_order=True).select(ITEM_COLUMNS)
    contexts = log.head(5)
    pairs = cross_join(contexts.drop(ITEM_COLUMNS).with_row_index(), items)
    expected = (
        pairs.with_columns(score=model.predict(pairs))
        .join(log, on=["user", "sku"], how="anti")
        .sort("index", "score", descending=[False, True])
    )
    result = model.recommend(contexts, log, k=100, exclude=log)
    assert result.columns == ["user", "rank", "colour", "price", "tags", "sku", "score"]
    assert result["user", "sku"].equals(expected["user", "sku"])
    assert_allclose(result["score"], expected["score"], atol=1e-5)
    single_result = model.recommend(log.row(0, named=True), log, k=100, exclude=log)
    assert single_result["sku"].equals(expected.filter(index=0)["sku"])


def test_a_model_of_positives_needs_all_its_item_columns():
    with pytest.raises(FieldwiseError, match="lacks 'price'. The model was trained with the item"):
        get_positives_model().catalogue(ITEMS.drop("price"))


@pytest.mark.parametrize(
    "ids", [["007", "08"], ["7", "8"], [7, 2**63 + 1], [-1, 2**64 + 1], ["1.10", "1.1"]], ids=str
)
def test_ids_of_json_files_keep_their_values_and_types(ids, tmp_path):
    paths = tmp_path / "contexts.jsonl", tmp_path / "items.jsonl"
    context = build_context(["colour"])
    for path, name, record in zip(paths, ("request", "id"), (context, {"colour": "red"})):
        lines = (json.dumps({name: value} | record | {"a": {}}, default=str) for value in ids)
        path.write_text("\n".join(lines))
    result = get_shop_model().recommend(*paths, request_id="request")
    assert result["request", "id"].rows() == [(request, item) for request in ids for item in ids]


@pytest.mark.parametrize("ids", [[1, 10**40], [1.5, 2**60 + 1], [7, "007"]], ids=str)
def test_ids_without_a_common_type_are_exact_in_records_and_text_in_frames(ids):
    catalogue = get_shop_model().catalogue([{"id": value, "price": 1} for value in ids])
    assert [record["id"] for record in catalogue.records([0, 1])] == ids
    assert catalogue.recommend(build_context(["price"]))["id"].to_list() == list(map(str, ids))


def test_context_ids_keep_their_digits_and_type_between_frame_libraries():
    model = get_shop_model()
    contexts = CONTEXTS.head(2).with_columns(request=pl.Series([2**60 + 1, None]))
    result = model.recommend(contexts, ITEMS.to_pandas(), k=1, request_id="request")
    assert result["request"].tolist() == [2**60 + 1, None]
    contexts = contexts.to_pandas().assign(request=pd.Series([1, 2], dtype="uint16"))
    assert model.recommend(contexts, ITEMS, k=1, request_id="request")["request"].dtype == pl.UInt16
