"""The routes of a server with one worker."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sample_models import get_table_model, make_edge_case_rows
from serving.server_process import compute_model_id, start_server, wait_until

import fieldwise

ROWS = make_edge_case_rows()
ITEMS = [
    {"city": city, "stars": stars, "price": 3.5 * i + 0.25, "title": f"Item {i}"}
    for i, (city, stars) in enumerate([("Oslo", 2.5), ("Zürich", 0.1), ("NA", 2.5), ("Rome", 0.1)])
]
CONTEXT = {column: cell for column, cell in ROWS[0].items() if column not in ITEMS[0]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    items_path = directory / "items.csv"
    pl.DataFrame(ITEMS).write_csv(items_path)
    options = "--items", items_path, "--max-body=200kB", "--max-rows=200", "--max-queue=2"
    with start_server(get_table_model(), directory, *options) as server:
        yield server


def test_http_python_and_the_cli_give_the_same_predictions(server, cli, tmp_path):
    model = fieldwise.load(server.model_path)
    expected = model.predict(ROWS)
    rows_path = tmp_path / "rows.jsonl"
    rows_path.write_text("\n".join(map(json.dumps, ROWS)))

    def predict_over_http(rows):
        response = server.client.post("/predict", json={"rows": rows}).json()
        assert response["model"] == compute_model_id(server.model_path)
        return response["scores"]

    assert predict_over_http([]) == []
    for predictions in (
        predict_over_http(ROWS),
        predict_over_http(ROWS * 4)[-len(ROWS) :],  # Large enough to run on a thread.
        predict_over_http([row | {"title": "x" * 3500} for row in ROWS]),  # In the batch process.
        [predict_over_http([row])[0] for row in ROWS],
        [model.predict_one(row) for row in ROWS],
        np.array(cli("predict", server.model_path, rows_path).split(), float),
    ):
        assert_allclose(predictions, expected, atol=1e-6, rtol=0)


def test_predict_one_opens_no_file(tmp_path):
    get_table_model().save(tmp_path / "m.fw")
    model = fieldwise.load(tmp_path / "m.fw")
    expected = model.predict_one(ROWS[0])
    open_calls = []
    is_recording = True

    def record_open_call(event, arguments):
        if is_recording and event == "open":
            open_calls.append(arguments)

    sys.addaudithook(record_open_call)
    predictions = {model.predict_one(ROWS[0]) for _ in range(10_000)}
    is_recording = False  # An audit hook cannot be removed.
    assert predictions == {expected}
    assert not open_calls


@pytest.mark.parametrize("request_items", [None, ITEMS[1:]])
def test_recommend_ranks_items_by_their_predictions(server, request_items):
    request = {"context": CONTEXT, "k": 2, "exclude": ["NA"], "items": request_items}
    response = server.client.post("/recommend", json=request).json()
    candidates = [item for item in request_items or ITEMS if item["city"] != "NA"]
    predictions = get_table_model().predict([CONTEXT | item for item in candidates])
    top_indices = np.argsort(-predictions)[:2]
    assert response["items"] == [candidates[index] for index in top_indices]
    assert_allclose(response["scores"], predictions[top_indices], atol=1e-5)


def test_a_blocked_queue_rejects_its_excess_and_delays_no_prediction(server):
    (batch_process,) = server.list_descendants()
    with ThreadPoolExecutor(3) as pool:
        batch_process.suspend()
        try:
            futures = [
                pool.submit(server.client.post, "/recommend", json={"context": CONTEXT})
                for _ in range(3)
            ]
            rejection = next(as_completed(futures)).result()
            for rows in ROWS[:1], ROWS * 4:
                assert server.client.post("/predict", json={"rows": rows}).status_code == 200
        finally:
            batch_process.resume()
    assert sorted(future.result().status_code for future in futures) == [200, 200, 503]
    assert "--max-queue" in rejection.json()["detail"]
    assert rejection.headers["retry-after"] == "1"


def test_the_batch_process_restarts_and_follows_reloads(server):
    (batch_process,) = server.list_descendants()
    batch_process.kill()
    wait_until(lambda: batch_process.status() == "zombie")
    for seed in 1, 0:  # The second is the original model.
        replace(get_table_model(), training={"seed": seed}).save(server.model_path)
        model_id = compute_model_id(server.model_path)
        wait_until(lambda expected=model_id: server.get_health()["model"] == expected)
        response = server.client.post("/recommend", json={"context": CONTEXT})
        assert (response.status_code, response.json()["model"]) == (200, model_id)


def test_a_response_is_from_the_catalogue_that_health_reports(server):
    items_path = server.model_path.with_name("items.csv")
    for items in ITEMS[:3], ITEMS:
        pl.DataFrame(items).write_csv(items_path)
        expected = {"id": compute_model_id(items_path), "items": len(items), "stale": False}
        wait_until(lambda expected=expected: server.get_health()["catalogue"] == expected)
        response = server.client.post("/similar", json={"item_id": "Oslo"}).json()
        assert response["catalogue"] == expected["id"]
        assert sorted(response["items"], key=ITEMS.index) == items[1:]


def make_nested_list(depth):
    return "x" if depth == 0 else [make_nested_list(depth - 1)]


@pytest.mark.parametrize(
    ("path", "body", "expected_pattern"),
    [
        ("/predict", [], "not a JSON object"),
        ("/predict", {"row": []}, "key 'row'"),
        ("/predict", {"rows": "m.fw"}, "must be a list"),
        ("/predict", {"rows": [ROWS[0], 7]}, r"rows\[1\] is not an object"),
        ("/predict", {"rows": [ROWS[0], CONTEXT]}, r"rows\[1\] lacks 'city', 'price'.*null"),
        ("/predict", {"rows": [ROWS[0] | {"price": "dear"}]}, "'price' holds 'dear'"),
        ("/predict", {"rows": [ROWS[0] | {"when": "soon"}]}, "'when' holds 'soon'"),
        ("/predict", {"rows": [ROWS[0] | {"city": ["Oslo"]}]}, "'city' holds a list"),
        ("/predict", {"rows": [ROWS[0] | {"city": {"a": 1}}]}, "'city' is nested"),
        ("/predict", {"rows": [ROWS[0] | {"genres": make_nested_list(2)}]}, "'genres' is nested"),
        ("/predict", {"rows": [ROWS[0] | {"unused": make_nested_list(10)}]}, "more than 12 deep"),
        ("/recommend", {"context": {}}, "context lacks 'genres'"),
        ("/recommend", {"context": ROWS[0]}, "both the context and the items"),
        ("/recommend", {"context": CONTEXT, "k": 0}, "'k' must be from 1 to 200, not 0"),
        ("/recommend", {"context": CONTEXT, "k": 1.5}, "'k' must be an integer"),
        ("/recommend", {"context": CONTEXT, "exclude": "Oslo"}, "'exclude' must be"),
        ("/recommend", {"context": CONTEXT, "exclude": [["Oslo"]]}, "'exclude' .* has a list"),
        ("/recommend", {"context": CONTEXT, "items": ["items.csv"]}, "not an object"),
        ("/recommend", {"context": CONTEXT, "items": [ITEMS[0], {}]}, r"items\[1\] lacks"),
        ("/recommend", {"contexts": [CONTEXT, {}]}, r"contexts\[1\] lacks 'genres'"),
        ("/recommend", {"context": CONTEXT, "contexts": []}, "both 'context' and 'contexts'"),
        ("/recommend", {"context": CONTEXT, "candidates": "items.csv"}, "'candidates' must be"),
        ("/recommend", {"contexts": [CONTEXT], "candidates": [[1], 2]}, "'candidates' must be"),
        ("/recommend", {"context": CONTEXT, "request_id": "n"}, "context lacks 'n'"),
        ("/recommend", {"context": CONTEXT, "exclude_columns": [1]}, "'exclude_columns' must"),
        ("/recommend", {"context": CONTEXT, "filter": {"n": 1}}, "^items.csv has no column 'n'"),
        ("/similar", {}, "'item_id' must be the id of one item"),
        ("/similar", {"item_id": "Lima"}, "no item whose 'city' is 'Lima'"),
    ],
)
def test_an_invalid_request_gets_a_422_with_its_cause(server, path, body, expected_pattern):
    assert re.search(expected_pattern, server.post_invalid_request(path, json=body))


def test_limits_on_bytes_rows_and_nesting_are_enforced(server):
    def post_to_predict(expected_status, **request):
        return server.post_invalid_request("/predict", expected_status, **request)

    assert "not JSON" in post_to_predict(422, content=b'{"rows": [')
    assert "too deep" in post_to_predict(422, content=b"[" * 5000 + b"]" * 5000)
    assert "201 rows" in post_to_predict(413, json={"rows": [{}] * 201})
    assert "200,000 bytes" in post_to_predict(413, content=b" " * 200_001)
    chunked_body = iter([b" " * 110_000] * 2)  # It has no Content-Length.
    assert "200,000 bytes" in post_to_predict(413, content=chunked_body)


def test_a_scoring_route_accepts_only_post(server):
    assert server.client.get("/predict").status_code == 405


def test_metrics_count_scores_and_errors(server):
    score_metric = 'scores_total{path="/predict"}'
    error_metric = 'request_seconds_count{path="/predict",status="422"}'
    initial_score_count = server.read_metric(score_metric)
    initial_error_count = server.read_metric(error_metric)
    server.client.post("/predict", json={"rows": ROWS[:3]})
    server.post_invalid_request("/predict", json={})
    assert server.read_metric(score_metric) == initial_score_count + 3
    assert server.read_metric(error_metric) == initial_error_count + 1


def test_metrics_count_the_values_of_each_column(server):
    def read_counts():
        return np.array([server.read_metric(name) for name in expected_increments])

    expected_increments = {
        'values_total{column="price"}': 203 + len(ITEMS),
        'values_total{column="member"}': 203 + 1,
        'out_of_range_values_total{column="price"}': 201 + 1,  # And the cheapest item.
        'missing_values_total{column="price"}': 2,
        'missing_values_total{column="member"}': 1,
        'unseen_values_total{column="city"}': 201 + 1,  # And the item of Rome.
    }
    initial_counts = read_counts()
    drifted_row = ROWS[0] | {"price": -1, "city": "Lima"}
    for rows in [drifted_row], [drifted_row] * 200, [ROWS[0] | {"price": None}] * 2:
        server.client.post("/predict", json={"rows": rows})
    server.client.post("/recommend", json={"context": CONTEXT | {"member": None}, "items": ITEMS})
    counts = read_counts()
    assert (counts - initial_counts).tolist() == list(expected_increments.values())
    ratio = server.read_metric('drift_ratio{column="price",kind="out_of_range"}')
    assert ratio == pytest.approx(counts[2] / counts[0])


def test_drift_in_small_requests_is_logged(server):
    for _ in range(200):
        server.client.post("/predict", json={"rows": [ROWS[0] | {"when": None}] * 10})
    assert server.read_log().count("of the values in 'when' are missing") == 1


def test_health_and_metrics_report_the_model_id(server):
    model_id = compute_model_id(server.model_path)
    catalogue_id = compute_model_id(server.model_path.with_name("items.csv"))
    assert server.get_health() == {
        "status": "ok",
        "model": model_id,
        "stale": False,
        "catalogue": {"id": catalogue_id, "items": len(ITEMS), "stale": False},
    }
    assert server.read_metric(f'catalogue_info{{id="{catalogue_id}"}}') == 1
    assert server.read_metric(f'model_info{{id="{model_id}"}}') == 1


def test_openapi_lists_the_routes_and_the_required_columns(server):
    paths = server.client.get("/openapi.json").json()["paths"]
    schema = paths["/predict"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert set(schema["properties"]["rows"]["items"]["required"]) == set(ROWS[0]) - {"label"}
    assert set(paths) == {"/predict", "/recommend", "/similar", "/health", "/metrics"}


def test_the_docs_page_refers_to_no_other_host(server):
    page = server.client.get("/docs").text
    assert "openapi.json" in page
    assert not re.search(r"""https?:|["'(=]//""", page)
