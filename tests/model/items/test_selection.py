"""Candidates and exclusions, against sorting the predictions of the allowed pairs."""

import tracemalloc

import numpy as np
import polars as pl
import pytest
from model.ranking_data import CONTEXT, CONTEXTS, EVENTS, ITEMS
from numpy.testing import assert_allclose
from random_models import cross_join, get_shop_model

from fieldwise.model.items import embeddings, selection

K = 4
IDS = ITEMS["sku"].to_list()
UNKNOWN_ID = 5
# Each user has two requests.
REQUESTS = pl.concat([CONTEXTS, CONTEXTS.with_columns(age=40)], how="vertical_relaxed")
REQUESTS = REQUESTS.with_columns(request=pl.Series([f"{index:03}" for index in range(12)]))
CANDIDATE_LISTS = [
    [*np.random.default_rng(length).choice(IDS, length).tolist(), UNKNOWN_ID]
    for length in range(len(REQUESTS))
]
CANDIDATE_PAIRS = REQUESTS.select("request", "user", sku=pl.Series(CANDIDATE_LISTS)).explode("sku")


def assert_matches_reference(result, is_allowed, requests=REQUESTS):
    pairs = cross_join(requests, ITEMS)
    pairs = pairs.with_columns(score=get_shop_model().predict(pairs))
    expected = (
        pairs.filter(pl.Series(list(map(is_allowed, pairs.to_dicts()))))
        .sort("request", "score", descending=[False, True])
        .filter(pl.int_range(pl.len()).over("request") < K)
    )
    assert len(expected) > len(requests)
    assert result["request", "user", "sku"].equals(expected["request", "user", "sku"])
    assert_allclose(result["score"], expected["score"], atol=1e-5)


@pytest.mark.parametrize("min_width", [1, 1000], ids=["deduplicated", "dense"])
@pytest.mark.parametrize("step", [1, 3, 13], ids=["all scored", "gathered", "few"])
def test_shared_candidates_are_filtered_and_excluded(step, min_width, monkeypatch):
    monkeypatch.setattr(embeddings, "MIN_DEDUPLICATED_WIDTH", min_width)
    ids = IDS[::-step]
    options = {"candidates": [*ids, *ids, UNKNOWN_ID], "filter": {"price": {">": 0.3}}}
    result = get_shop_model().recommend(
        REQUESTS, ITEMS, K, [ids[0], IDS[1]], request_id="request", **options
    )
    allowed_ids = set(ids[1:]) - {IDS[1]}
    assert_matches_reference(result, lambda row: row["sku"] in allowed_ids and row["price"] > 0.3)


@pytest.mark.parametrize("candidates", [CANDIDATE_LISTS, CANDIDATE_PAIRS], ids=["lists", "table"])
def test_candidates_belong_to_a_request_and_exclusions_to_its_user(candidates, monkeypatch):
    monkeypatch.setattr(selection, "PAIRED_CHUNK_CONTEXTS", 5)
    history = EVENTS.select("user", "sku")
    result = get_shop_model().recommend(
        REQUESTS, ITEMS, K, history, request_id="request", candidates=candidates
    )
    assert result.columns[:3] == ["request", "user", "rank"]
    excluded_pairs = set(history.rows())
    assert_matches_reference(
        result,
        lambda row: (
            row["sku"] in CANDIDATE_LISTS[int(row["request"])]
            and (row["user"], row["sku"]) not in excluded_pairs
        ),
    )


def test_one_context_gets_the_candidates_of_its_request():
    context = REQUESTS.row(7, named=True)
    options = {"request_id": "request", "candidates": CANDIDATE_PAIRS}
    result = get_shop_model().recommend(context, ITEMS, k=100, **options)
    assert set(result["sku"]) == set(CANDIDATE_LISTS[7]) - {UNKNOWN_ID}


@pytest.mark.parametrize("as_text", [False, True])
def test_context_columns_name_items_to_exclude(as_text):
    model = get_shop_model()
    top_ids = model.recommend(REQUESTS, ITEMS, k=3)["sku"].reshape((-1, 3)).to_list()
    requests = REQUESTS.with_columns(
        previous=pl.Series([None] + [ids[0] for ids in top_ids[1:]]),
        basket=pl.Series([ids[1:] for ids in top_ids]),
    )
    contexts = requests
    if as_text:
        contexts = requests.with_columns(pl.col("basket").cast(pl.List(str)).list.join("|"))
    options = {"request_id": "request", "exclude_columns": ["previous", "basket"]}
    result = model.recommend(contexts, ITEMS, K, **options)
    assert_matches_reference(
        result, lambda row: row["sku"] not in [row["previous"], *row["basket"]], requests
    )
    single_result = model.recommend(contexts.row(1, named=True), ITEMS, K, **options)
    assert single_result["sku"].equals(result.filter(request="001")["sku"])


def test_no_candidates_give_an_empty_result():
    model = get_shop_model()
    assert model.recommend(CONTEXT, ITEMS, candidates=[]).shape == (0, ITEMS.width + 1)
    assert model.recommend(CONTEXTS, ITEMS, candidates=[[]] * len(CONTEXTS)).is_empty()


def test_pairs_apply_to_every_row_of_an_attribute_that_serves_as_the_id():
    items = ITEMS.select("colour", "price")
    options = {"candidates": [["red", "blue"]], "exclude": [["blue"]]}
    result = get_shop_model().recommend(CONTEXT | {"sku": 1, "tags": []}, items, 100, **options)
    assert sorted(result["price"]) == sorted(items.filter(colour="red")["price"])


def test_a_short_candidate_list_allocates_nothing_for_the_other_items():
    item_count = 20_000
    items = ITEMS[np.arange(item_count) % len(ITEMS)].with_columns(sku=pl.int_range(pl.len()))
    with pytest.warns(match="not seen"):
        catalogue = get_shop_model(seed=3).catalogue(items.drop("title"))
    options = {"candidates": range(20), "filter": {"tags": "a", "price": {">": 0}}}
    catalogue.top(CONTEXT, **options)  # Builds the indices.
    tracemalloc.start()
    rows, _ = catalogue.top(CONTEXT, **options)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(rows)
    assert peak_bytes < 2 * item_count  # Half the size of one score for each item.
