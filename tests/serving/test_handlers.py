"""Integers outside 64 bits, which orjson neither reads nor writes exactly."""

import json

import pytest

from fieldwise.data.spec import DataSpec
from fieldwise.serving import request_body
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.handlers import handle_predict, run_handler
from fieldwise.serving.loaded_model import LoadedModel
from fieldwise.serving.ranking_handlers import handle_recommend
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings

ITEM_IDS = [2**64, 2**64 + 1, -(2**63) - 1, 10**30 + 7, 2**64 - 1]


@pytest.fixture(scope="module")
def model():
    columns = {
        "item_id": list(map(str, ITEM_IDS)) * 20,
        "site": ["a", "b"] * 50,
        "label": [1, 0, 1, 0, 1] * 20,
    }
    settings = Settings(solver="sgd", max_epochs=1, threads=1)
    return fit(columns, DataSpec(columns={"item_id": "category"}), settings)


def call_handler(handler, model, request):
    config = ServerConfig()
    loaded_model = LoadedModel.from_model("id", model)
    result = run_handler(handler, loaded_model, json.dumps(request).encode(), config)
    assert result.status == 200, result.body
    return json.loads(result.body)


@pytest.mark.parametrize("item_id", ITEM_IDS)
def test_a_long_integer_scores_as_its_text(model, item_id):
    expected = model.predict_one({"item_id": str(item_id), "site": "a"})
    assert expected != pytest.approx(model.predict_one({"item_id": "unseen", "site": "a"}))
    for row_count in 1, 2:
        request = {"rows": [{"item_id": item_id, "site": "a"}] * row_count}
        scores = call_handler(handle_predict, model, request)["scores"]
        assert scores == pytest.approx([expected] * row_count)


def test_long_integers_are_ranked_excluded_and_returned_exactly(model):
    items = [{"item_id": item_id} for item_id in ITEM_IDS]
    request = {"context": {"site": "a"}, "items": items, "exclude": ITEM_IDS[:1]}
    response = call_handler(handle_recommend, model, request)
    assert {item["item_id"] for item in response["items"]} == set(ITEM_IDS[1:])
    expected = [model.predict_one(item | {"site": "a"}) for item in response["items"]]
    assert response["scores"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("template", ["{}", "[{}]", "[0,{}]", " {}", "\t{}", "\r{}", "\n{}"])
def test_a_long_integer_is_exact_after_any_delimiter(template):
    for item_id in ITEM_IDS:
        body = f'{{"id":{template.format(item_id)}}}'
        assert request_body.parse_body(body.encode(), {"id"}, "") == json.loads(body)


def test_long_fractions_and_quoted_ids_are_parsed_once(monkeypatch):
    document = {"rows": [{"vector": [-0.00012345678901234567], "id": str(2**64)}]}
    body = json.dumps(document).encode()
    monkeypatch.delattr(request_body, "json")
    assert request_body.parse_body(body, {"rows"}, "") == document
