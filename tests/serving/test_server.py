"""The server's start-up, authentication and shutdown."""

import asyncio
import json
import signal
import socket
from dataclasses import asdict
from itertools import product
from unittest.mock import Mock

import httpx
import pytest
from sample_models import fit_entry_model, get_table_model
from serving.server_process import TIMEOUT_SECONDS, start_server

from fieldwise.serving.app import build_app
from fieldwise.serving.config import CONFIG_ENV_VAR, ServerConfig
from fieldwise.serving.snapshot import write_snapshot

TOKEN = "sesame"
PATHS = (
    "/predict",
    "/recommend",
    "/similar",
    "/health",
    "/metrics",
    "/docs",
    "/openapi.json",
    "/redoc",
)
INVALID_AUTH_HEADERS = [
    {},
    {"authorization": f"Bearer {TOKEN[:-1]}"},
    {"authorization": f"Basic {TOKEN}"},
]


def post_during_shutdown(server, body):
    """Send SIGTERM between the headers and the body of a request. Return the JSON response."""
    headers = (
        f"POST /predict HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
        f"Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    address = "127.0.0.1", server.client.base_url.port
    with socket.create_connection(address, TIMEOUT_SECONDS) as connection:
        connection.sendall(headers.encode())
        assert b"100 Continue" in connection.recv(100)
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("Waiting for connections")
        connection.sendall(body)
        _, _, response_body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    return json.loads(response_body)


def test_scoring_requires_the_token_and_sigterm_lets_a_request_complete(tmp_path):
    model = fit_entry_model(tmp_path)
    row = {"0": 3, "1": {"4": 0.5}}
    body = json.dumps({"rows": [row]}).encode()
    with start_server(model, tmp_path, f"--token={TOKEN}") as server:
        for headers in INVALID_AUTH_HEADERS:
            detail = server.post_invalid_request("/predict", 401, content=body, headers=headers)
            assert "token" in detail
        assert server.client.get("/metrics").status_code == 401
        assert server.get_health()["status"] == "ok"

        server.client.headers["authorization"] = f"Bearer {TOKEN}"
        assert "no items" in server.post_invalid_request("/recommend", json={"context": row})
        assert "nested" in server.post_invalid_request("/predict", json={"rows": [{"0": [[3]]}]})

        response = post_during_shutdown(server, body)
        server.process.wait(TIMEOUT_SECONDS)
    assert response["scores"] == pytest.approx([model.predict_one(row)])


def test_no_response_names_a_column_without_the_token(tmp_path, monkeypatch):
    config = ServerConfig(token=TOKEN, private_directory=str(tmp_path))
    write_snapshot(config.snapshot_path, "id", get_table_model())
    monkeypatch.setenv(CONFIG_ENV_VAR, json.dumps(asdict(config)))
    transport = httpx.ASGITransport(build_app())

    def request_text(method, path, headers):
        client = httpx.AsyncClient(transport=transport, base_url="http://localhost")
        return asyncio.run(client.request(method, path, json={"rows": [{}]}, headers=headers)).text

    for method, path, headers in product(["GET", "POST"], PATHS, INVALID_AUTH_HEADERS):
        assert "genres" not in request_text(method, path, headers)
    assert "/predict" in request_text("GET", "/openapi.json", {})
    valid_headers = {"authorization": f"Bearer {TOKEN}"}
    assert "genres" in request_text("GET", "/openapi.json", valid_headers)
    assert "genres" in request_text("POST", "/predict", valid_headers)


@pytest.fixture
def invalid_model_path(tmp_path, monkeypatch):
    """A file that stops `serve` before it listens, so that it can run in the test's process."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.delenv("FIELDWISE_TOKEN", raising=False)
    path = tmp_path / "m.fw"
    path.write_text("not a model")
    return path


def test_a_non_loopback_host_requires_a_token(cli, invalid_model_path, monkeypatch):
    create_server = Mock()
    monkeypatch.setattr(socket, "create_server", create_server)
    message = cli("serve", invalid_model_path, "--host=0.0.0.0", "--port=0", ok=False)
    assert "FIELDWISE_TOKEN, or pass --no-auth" in message
    create_server.assert_not_called()


def test_an_invalid_or_missing_model_file_is_reported(cli, invalid_model_path, tmp_path):
    message = cli("serve", invalid_model_path, "--port=0", ok=False)
    assert f"{invalid_model_path} is not a fieldwise model" in message
    assert "no such file" in cli("serve", tmp_path / "missing.fw", "--port=0", ok=False)


def test_a_port_in_use_is_reported(cli, invalid_model_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        assert "Cannot listen" in cli("serve", invalid_model_path, "--port", port, ok=False)
