"""Python, the commands and the request handlers rank alike."""

import json
from dataclasses import replace

import polars as pl
import pytest
from model.ranking_data import CONTEXTS, EVENTS, ITEMS, get_positives_model
from numpy.testing import assert_allclose

from fieldwise.serving.config import ServerConfig
from fieldwise.serving.handlers import run_handler
from fieldwise.serving.http.openapi import add_scoring_paths
from fieldwise.serving.loaded_model import LoadedModel
from fieldwise.serving.ranking_handlers import (
    RECOMMEND_KEYS,
    SIMILAR_KEYS,
    handle_recommend,
    handle_similar,
)

CONFIG = ServerConfig(max_rows=5, max_contexts=12)
CATALOGUE = ITEMS.with_columns(sku="0" + pl.col("sku").cast(str), stock=pl.int_range(pl.len()) % 4)
IDS = CATALOGUE["sku"].to_list()
REQUESTS = pl.concat([CONTEXTS, CONTEXTS]).with_columns(
    request=pl.Series([f"{index:03}" for index in range(12)]), previous=pl.Series(IDS[:12])
)
CANDIDATE_LISTS = [IDS[index : 2 * index + 1] for index in range(12)]
HISTORY = EVENTS.select("user", "sku").head(80)
FILTER = {"colour": ["red", "blue", None], "stock": {">": 0}}
FILTER_FLAGS = [f"--filter={text}" for text in ("colour=red", "colour==blue", "colour=", "stock>0")]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    get_positives_model().save("m.fw")
    candidates = REQUESTS.select("request", sku=pl.Series(CANDIDATE_LISTS)).explode("sku")
    tables = {"items": CATALOGUE, "requests": REQUESTS, "history": HISTORY, "pairs": candidates}
    for name, table in tables.items():
        table.with_columns(pl.col(pl.List(str)).list.join("|")).write_csv(f"{name}.csv")


def call_handler(handler, expected_status=200, **request):
    model = get_positives_model()
    loaded_model = replace(
        LoadedModel.from_model("id", model), catalogue=model.catalogue("items.csv")
    )
    result = run_handler(handler, loaded_model, json.dumps(request, default=str).encode(), CONFIG)
    assert result.status == expected_status, result.body
    return json.loads(result.body)


def test_recommend_is_the_same_in_every_interface(cli):
    options = {
        "k": 3,
        "request_id": "request",
        "candidates": CANDIDATE_LISTS,
        "filter": FILTER,
        "exclude": HISTORY.to_dicts(),
        "exclude_columns": ["previous"],
    }
    expected = get_positives_model().recommend(REQUESTS, CATALOGUE, **options)
    assert 1 < expected["request"].n_unique() < len(REQUESTS)  # Some lists are empty.

    command = (
        "recommend m.fw requests.csv --items items.csv -k 3 --request-id request -o top.parquet "
        "--candidates pairs.csv --exclude history.csv --exclude-column previous"
    )
    cli(*command.split(), *FILTER_FLAGS)
    columns = "request", "user", "rank", "sku"
    assert pl.read_parquet("top.parquet")[columns].equals(expected[columns])

    results = call_handler(handle_recommend, contexts=REQUESTS.to_dicts(), **options)["results"]
    assert [result["request_id"] for result in results] == REQUESTS["request"].to_list()
    pairs = [(result["request_id"], item["sku"]) for result in results for item in result["items"]]
    assert pairs == expected["request", "sku"].rows()
    scores = [score for result in results for score in result["scores"]]
    assert_allclose(scores, expected["score"], atol=1e-5)

    options["candidates"] = CANDIDATE_LISTS[-1]
    response = call_handler(handle_recommend, context=REQUESTS.row(-1, named=True), **options)
    assert response["items"] == results[-1]["items"]


def test_similar_is_the_same_in_every_interface(cli):
    expected = get_positives_model().catalogue(CATALOGUE).find_similar(IDS[1], 3, filter=FILTER)
    cli("similar", "m.fw", *IDS[:2], "--items=items.csv", "-k3", "-otop.parquet", *FILTER_FLAGS)
    result = pl.read_parquet("top.parquet")
    assert result["similar_to", "rank"].rows() == [(id_, n) for id_ in IDS[:2] for n in (1, 2, 3)]
    assert result["sku"][3:].equals(expected["sku"])

    response = call_handler(handle_similar, item_id=IDS[1], k=3, filter=FILTER)
    assert [item["sku"] for item in response["items"]] == expected["sku"].to_list()
    assert_allclose(response["scores"], expected["score"], atol=1e-5)


def test_the_commands_reject_an_unknown_id_and_an_invalid_filter(cli):
    command = "similar", "m.fw", "5", "--items=items.csv"
    assert "items.csv has no item whose 'sku' is '5'" in cli(*command, ok=False)
    assert "expected a column, one of" in cli(*command, "--filter=stock", ok=False)
    assert "two bounds" in cli(*command, "--filter=stock>1", "--filter=stock>2", ok=False)


def test_the_numbers_of_contexts_and_of_results_are_limited():
    contexts = REQUESTS.to_dicts()
    assert call_handler(handle_recommend, contexts=[], k=5)["results"] == []
    response = call_handler(handle_recommend, 413, contexts=[*contexts, contexts[0]], k=1)
    assert "limit is 12. Send fewer, or raise --max-contexts" in response["detail"]
    response = call_handler(handle_recommend, 413, contexts=contexts, k=5)
    assert "limit of 50 items" in response["detail"]


@pytest.mark.parametrize(
    ("path", "keys"), {"/recommend": RECOMMEND_KEYS, "/similar": SIMILAR_KEYS}.items()
)
def test_openapi_describes_every_key_of_a_request(path, keys):
    operation = add_scoring_paths({"paths": {}}, None, CONFIG)["paths"][path]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    assert schema["properties"].keys() == keys
