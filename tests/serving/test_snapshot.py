"""Model reloads and memory sharing, in a server with two workers."""

import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
from crossed_models import get_crossed_model
from numpy.testing import assert_allclose
from sample_models import get_table_model, make_edge_case_rows
from serving.server_process import compute_model_id, start_server, wait_until

import fieldwise
from fieldwise.interop import save_for_serving
from fieldwise.serving.snapshot import map_snapshot, write_snapshot

ROWS = make_edge_case_rows()[:2]
N_WORKERS = 2
REPLACEMENT_METHODS = "rename", "overwrite", "corrupt", "8 bits"
CONCURRENT_REQUESTS = 120  # Sent while each replacement happens.
SCORE_METRIC = 'scores_total{path="/predict"}'
PAGE_BYTES = 4096  # A mapping is rounded up to whole pages.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    with start_server(get_table_model(), directory, n_workers=N_WORKERS) as server:
        yield server


def test_reloads_drop_no_request_and_mix_no_models(server):
    model = get_table_model()
    new_path = server.model_path.with_name("next.fw")
    expected_by_id = {compute_model_id(server.model_path): model.predict(ROWS)}

    def request_model_id():
        """Check one response against the model that it names, and return that model's id."""
        headers = {"connection": "close"}  # New connections reach both workers.
        response = server.client.post("/predict", json={"rows": ROWS}, headers=headers).json()
        assert_allclose(response["scores"], expected_by_id[response["model"]], atol=1e-6)
        return response["model"]

    with ThreadPoolExecutor(2) as pool:
        for index, method in enumerate(REPLACEMENT_METHODS):
            is_corrupt = method == "corrupt"
            new_model = replace(model, parameters=replace(model.parameters, bias=index + 0.5))
            save_for_serving(new_model, new_path, bits=8 if method == "8 bits" else 32)
            old_id = request_model_id()
            new_id = compute_model_id(new_path)
            content = new_path.read_bytes()
            if is_corrupt:
                content = content[:-4] + b"oops"
            else:
                expected_by_id[new_id] = fieldwise.load(new_path).predict(ROWS)

            futures = [pool.submit(request_model_id) for _ in range(CONCURRENT_REQUESTS)]
            if method == "rename":
                new_path.replace(server.model_path)
            else:
                server.model_path.write_bytes(content)
            if is_corrupt:
                server.wait_for_log(f"Still serving model {old_id}. .*m.fw is damaged: a checksum")
            else:
                server.wait_for_log(f"Serving model {new_id}", count=N_WORKERS)

            assert {future.result() for future in futures} <= {old_id, new_id}
            wait_until(lambda expected=is_corrupt: server.get_health()["stale"] == expected)
            assert request_model_id() == (old_id if is_corrupt else new_id)

    request_count = len(REPLACEMENT_METHODS) * (CONCURRENT_REQUESTS + 2)  # One before, one after.
    assert server.read_metric(SCORE_METRIC) == len(ROWS) * request_count


@pytest.mark.skipif(sys.platform != "linux", reason="reads the workers' memory maps")
def test_workers_share_one_copy_of_the_weights(server):
    main_process = psutil.Process(server.process.pid)
    mappings = [
        mapping
        for process in (main_process, *main_process.children())
        for mapping in process.memory_maps()
        if mapping.path.endswith("/model.fw")
    ]
    assert len(mappings) == N_WORKERS
    (snapshot_path,) = {mapping.path for mapping in mappings}
    assert all(mapping.rss and not mapping.anonymous for mapping in mappings)
    assert sum(mapping.pss for mapping in mappings) <= os.path.getsize(snapshot_path) + PAGE_BYTES


def test_metrics_continue_after_the_temporary_directory_is_cleaned(server):
    def post_rows(expected_count):
        """Send 10 requests to both workers, and wait until the metrics have `expected_count`."""
        for _ in range(10):
            server.client.post("/predict", json={"rows": ROWS}, headers={"connection": "close"})
        for name in SCORE_METRIC, 'values_total{column="price"}':
            wait_until(lambda name=name: server.read_metric(name) == expected_count)

    initial_count = server.read_metric(SCORE_METRIC)
    post_rows(initial_count + 10 * len(ROWS))
    (private_directory,) = (server.model_path.parent / "tmp").iterdir()
    file_names = set(os.listdir(private_directory))
    shutil.rmtree(private_directory.rename(server.model_path.with_name("removed")))
    wait_until(lambda: {path.name for path in private_directory.glob("*")} == file_names)
    post_rows(initial_count + 20 * len(ROWS))


def test_a_reload_switches_to_a_model_with_crosses(server):
    model = get_crossed_model()
    rows = make_edge_case_rows()
    model.save(server.model_path)
    server.wait_for_log(f"Serving model {compute_model_id(server.model_path)}", count=N_WORKERS)
    response = server.client.post("/predict", json={"rows": rows}).json()
    assert_allclose(response["scores"], model.predict(rows), atol=1e-6)

    operation = server.client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    row_schema = schema["properties"]["rows"]["items"]
    assert set(row_schema["required"]) == rows[0].keys() - {"label"}
    assert row_schema["properties"]["when"]["type"] == ["string", "null"]


def test_the_lookup_tables_of_crosses_are_mapped_and_not_rebuilt(tmp_path):
    write_snapshot(tmp_path / "snapshot.fw", "id", get_crossed_model())
    _, model = map_snapshot(tmp_path / "snapshot.fw")
    assert_allclose(model.predict_records(ROWS), get_crossed_model().predict(ROWS), atol=1e-6)
    lookup = model.encoder.cross_lookup
    assert np.shares_memory(lookup.hash_table, model.state["cross_hash_table"])
    assert np.shares_memory(lookup.key_features, model.state["key_features"])
    assert np.shares_memory(model.encoder.base.hash_table, model.state["hash_table"])
    assert "hash_table" not in vars(model.encoder)


def test_workers_end_and_clean_up_when_the_main_process_is_killed(server):
    """This test ends the module's server, so it is the last."""

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    descendants = server.list_descendants()
    assert len(descendants) >= N_WORKERS
    server.expected_exit_code = -signal.SIGKILL
    server.process.kill()
    wait_until(lambda: all(map(has_ended, descendants)))
