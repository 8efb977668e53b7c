"""`TimeoutProtocol`, on one end of a socket pair."""

import asyncio
import socket
from contextlib import suppress

import pytest
import uvicorn
from serving.server_process import TIMEOUT_SECONDS
from uvicorn.server import ServerState

from fieldwise.serving.http.timeouts import MIN_BYTES_PER_SECOND, TimeoutProtocol

STALL_TIMEOUT_SECONDS = 0.05
BODY_HEADERS = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
LARGE_RESPONSE_BYTES = 2_000_000  # More than the socket buffers hold.


async def send_response(scope, receive, send):
    """Respond after the whole body, except on /early."""
    while scope["path"] != "/early" and (await receive()).get("more_body"):
        pass
    if scope["path"] == "/slow":
        await asyncio.sleep(3 * STALL_TIMEOUT_SECONDS)
    await send({"type": "http.response.start", "status": 200})
    body = bytes(LARGE_RESPONSE_BYTES if scope["path"] == "/large" else 0)
    await send({"type": "http.response.body", "body": body})


def exchange_bytes(request, chunk=b""):
    """Send `request`, then repeat `chunk` until the server disconnects. Return the response."""

    async def run_server(server_socket, client_socket):
        config = uvicorn.Config(
            send_response, log_config=None, ws="none", timeout_keep_alive=2 * TIMEOUT_SECONDS
        )
        state = ServerState()
        protocol = TimeoutProtocol(
            timeout_seconds=STALL_TIMEOUT_SECONDS, config=config, server_state=state, app_state={}
        )
        await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, server_socket)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while state.connections:
                with suppress(ConnectionError):
                    client_socket.sendall(chunk)
                await asyncio.sleep(STALL_TIMEOUT_SECONDS / 10)

    server_socket, client_socket = socket.socketpair()
    with server_socket, client_socket:
        client_socket.sendall(request)
        asyncio.run(run_server(server_socket, client_socket))
        try:
            return client_socket.recv(2 * LARGE_RESPONSE_BYTES, socket.MSG_WAITALL)
        except ConnectionResetError:
            return b""


@pytest.mark.parametrize(
    ("request_bytes", "chunk"),
    [
        (b"", b""),
        (b"POST / HTTP/1.1\r\nHost: a\r\n", b""),
        (b"POST / HTTP/1.1\r\nHost: a\r\n", b"Name: value\r\n"),
        (BODY_HEADERS % 100 + b"{", b""),
        (BODY_HEADERS % 10**9, b" "),
        (BODY_HEADERS.replace(b" / ", b" /early ") % 10**9, b" "),
        (b"GET / HTTP/1.1\r\nHost: a\r\n\r\nGET / HT", b""),
    ],
    ids=["silent", "headers", "slow headers", "body", "slow body", "unread body", "second request"],
)
def test_a_stalled_request_is_disconnected(request_bytes, chunk):
    response = exchange_bytes(request_bytes, chunk)
    assert response.count(b"200 OK") <= (b"early" in request_bytes or b"GET" in request_bytes)


def test_a_client_that_does_not_read_is_disconnected():
    assert 0 < len(exchange_bytes(b"GET /large HTTP/1.1\r\nHost: a\r\n\r\n")) < LARGE_RESPONSE_BYTES


def test_a_slow_handler_does_not_time_out():
    assert b"200 OK" in exchange_bytes(b"GET /slow HTTP/1.1\r\nHost: a\r\n\r\n")


def test_a_body_that_progresses_does_not_time_out():
    chunk = bytes(int(MIN_BYTES_PER_SECOND * STALL_TIMEOUT_SECONDS))
    headers = BODY_HEADERS.replace(b"Host", b"Connection: close\r\nHost") % (30 * len(chunk))
    assert b"200 OK" in exchange_bytes(headers, chunk)
