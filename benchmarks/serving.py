"""The server's throughput, model swaps under load and shared memory; and the accuracy of exports.

    python benchmarks/serving.py [rate] [swaps] [memory] [export]

`rate` needs wrk. This script starts every server that it measures, on loopback.
"""

import argparse
import hashlib
import http.client
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import onnxruntime
import psutil
from fastapi import FastAPI, Response

import fieldwise
from fieldwise.data.spec import DataSpec
from fieldwise.datasets import make_clicks
from fieldwise.interop import export_onnx, onnx_inputs, save_for_serving
from fieldwise.model.quantization import quantize_parameters
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings

HOST = "127.0.0.1"
N_FIELDS = 39  # As in the workload of speed.py.
ONE_EPOCH = Settings(solver="sgd", n_factors=4, max_epochs=1, threads=1)
N_RECORDS = 1000  # The distinct rows that requests contain.
REQUEST_TIMEOUT_SECONDS = 60  # Only a hung server takes this long.
WAIT_TIMEOUT_SECONDS = 120  # Allows a starting server to compile its kernels.
POLL_SECONDS = 0.02  # Short, so that many requests follow each swap.

N_CONNECTIONS = 16  # Concurrent requests keep one worker busy.
N_ROUNDS = 5  # Each round measures every server, so that noise affects them equally.
ROUND_SECONDS = 2  # For each server.

N_SWAPS = 20
CORRUPT_VERSION = 11  # Written with corrupt content, midway through the swaps.
N_SWAP_REQUESTS = 50_000  # Across all swaps and clients.
N_CLIENTS = 4  # More than the server's two workers.
SCORE_TOLERANCE = 1e-6  # Allows float32 rounding, but not the score of another version.
MODEL_ID_LENGTH = 16  # The server identifies a model by this prefix of its SHA-256 digest.

CONSTANT_BODY = b'{"scores":[0.5]}'
WRK_SCRIPT = """
local requests = {}
local index = 0
init = function(args)
  for line in io.lines(args[1]) do
    table.insert(requests, wrk.format("POST", nil, {["Content-Type"] = "application/json"}, line))
  end
end
request = function()
  index = index % #requests + 1
  return requests[index]
end
done = function(summary, latency)
  local errors = summary.errors
  print("RESULT", summary.requests / summary.duration * 1e6, latency:percentile(99) / 1000,
        errors.status + errors.read + errors.write + errors.timeout)
end
"""

empty_fastapi_app = FastAPI()


@empty_fastapi_app.post("/predict")
async def predict_constant():
    return Response(CONSTANT_BODY, media_type="application/json")


async def empty_asgi_app(scope, receive, send):
    """Respond with no framework, which is the upper bound of uvicorn's throughput."""
    if scope["type"] == "http":
        await Response(CONSTANT_BODY, media_type="application/json")(scope, receive, send)


class Server(NamedTuple):
    port: int
    process: psutil.Process


class LoadResult(NamedTuple):
    requests_per_second: float
    p99_milliseconds: float


def train_click_model(n_rows, max_cardinality):
    """Return a model with no training state, and records to score with it."""
    table = make_clicks(n_rows, fields=N_FIELDS, largest=max_cardinality)
    model = replace(fit(table, settings=ONE_EPOCH), state={})
    return model, table.drop("label")[:N_RECORDS].to_dicts()


def open_connection(port):
    return closing(http.client.HTTPConnection(HOST, port, timeout=REQUEST_TIMEOUT_SECONDS))


def send_request(connection, method, path, body=None):
    """Return the response's status and its parsed JSON body."""
    connection.request(method, path, body)
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def wait_until(condition, description):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(POLL_SECONDS)
    sys.exit(f"Timed out after {WAIT_TIMEOUT_SECONDS} s waiting for {description}.")


@contextmanager
def start_server(directory, *module_arguments, workers=1):
    with socket.create_server((HOST, 0)) as unused_socket:
        port = unused_socket.getsockname()[1]
    log_path = directory / f"{port}.log"
    command = [sys.executable, "-m", *module_arguments, f"--port={port}", f"--workers={workers}"]
    with log_path.open("w") as log_file:
        process = subprocess.Popen(command, stderr=log_file)

    def is_ready():
        log = log_path.read_text()
        return log.count("startup complete") == workers and "running on" in log

    try:
        wait_until(is_ready, f"the server on port {port} to start")
        yield Server(port, psutil.Process(process.pid))
    finally:
        process.terminate()
        process.wait()


def run_wrk(directory, port, n_connections):
    command = ["wrk", "-t1", f"-c{n_connections}", f"-d{ROUND_SECONDS}s"]
    command += ["-s", directory / "post.lua", f"http://{HOST}:{port}/predict"]
    command += ["--", directory / "bodies"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    throughput, p99, n_errors = map(float, re.search(r"RESULT(.*)", output)[1].split())
    if n_errors:
        sys.exit(f"{n_errors:.0f} requests failed:\n{output}")
    return LoadResult(throughput, p99)


def benchmark_throughput(directory):
    if not shutil.which("wrk"):
        sys.exit("The rate benchmark needs wrk. Install it, or run only the other benchmarks.")
    model, records = train_click_model(n_rows=100_000, max_cardinality=300_000)
    model.save(directory / "rate.fw")
    (directory / "post.lua").write_text(WRK_SCRIPT)
    bodies = (json.dumps({"rows": [record]}) + "\n" for record in records)
    (directory / "bodies").write_text("".join(bodies))
    uvicorn = ["uvicorn", "--no-access-log", "--no-proxy-headers", "--no-server-header"]
    uvicorn.append(f"--app-dir={Path(__file__).parent}")
    commands = {
        "fieldwise serve": ["fieldwise", "serve", directory / "rate.fw"],
        "empty FastAPI handler": [*uvicorn, "serving:empty_fastapi_app"],
        "empty bare ASGI app": [*uvicorn, "serving:empty_asgi_app"],
    }
    with ExitStack() as stack:
        ports = {
            name: stack.enter_context(start_server(directory, *command)).port
            for name, command in commands.items()
        }
        rounds = [
            {name: run_wrk(directory, port, N_CONNECTIONS) for name, port in ports.items()}
            for _ in range(N_ROUNDS)
        ]
        one_client = {name: run_wrk(directory, port, 1) for name, port in ports.items()}

    print(
        f"Single rows of {N_FIELDS} fields, one worker, {N_CONNECTIONS} connections; "
        f"medians of {N_ROUNDS} alternating rounds"
    )
    print(f"{'':24}{'requests/s':>11}{'p99 ms':>8}{'p99, 1 client':>15}{'fieldwise / this':>18}")
    for name in commands:
        throughput, p99 = np.median([results[name] for results in rounds], axis=0)
        ratio = median(
            results["fieldwise serve"].requests_per_second / results[name].requests_per_second
            for results in rounds
        )
        one_client_p99 = one_client[name].p99_milliseconds
        print(f"{name:24}{throughput:11,.0f}{p99:8.2f}{one_client_p99:15.2f}{ratio:18.0%}")


def build_model_versions(model, records, temporary_path):
    """Return each version's file content, and each valid version's scores, by model id."""
    contents = {}
    expected_scores = {}
    for version in range(N_SWAPS + 1):
        # Versions differ in every kind of parameter, so a mixture of two gives another score.
        model.parameters.bias += 0.01
        model.parameters.linear *= 1.05
        model.parameters.table *= 1.05
        model.save(temporary_path)
        content = temporary_path.read_bytes()
        model_id = hashlib.sha256(content).hexdigest()[:MODEL_ID_LENGTH]
        if version == CORRUPT_VERSION:
            contents[model_id] = content[:-4] + b"XXXX"
        else:
            contents[model_id] = content
            expected_scores[model_id] = model.predict(records)
    return contents, expected_scores


def count_responses(port, bodies, expected_scores):
    """Send one client's requests. Count correct responses by model id, and others as "failed"."""
    counts = Counter()
    n_requests = N_SWAP_REQUESTS // N_SWAPS // N_CLIENTS
    with open_connection(port) as connection:
        for index in np.random.default_rng().integers(len(bodies), size=n_requests):
            status, response = send_request(connection, "POST", "/predict", bodies[index])
            expected = expected_scores.get(response.get("model")) if status == 200 else None
            is_correct = (
                expected is not None
                and abs(response["scores"][0] - expected[index]) < SCORE_TOLERANCE
            )
            counts[response["model"] if is_correct else "failed"] += 1
    return counts


def wait_for_swap(port, model_id, is_valid):
    """Wait until the server has loaded a valid model, or has rejected a corrupt one."""

    def has_detected_swap():
        with open_connection(port) as connection:
            _, health = send_request(connection, "GET", "/health")
        return health["model"] == model_id if is_valid else health["stale"]

    wait_until(has_detected_swap, f"the server to detect model {model_id}")


def benchmark_swaps(directory):
    model, records = train_click_model(n_rows=5000, max_cardinality=1000)
    model_path = directory / "served.fw"
    temporary_path = directory / "temporary.fw"
    contents, expected_scores = build_model_versions(model, records, temporary_path)
    bodies = [json.dumps({"rows": [record]}).encode() for record in records]
    first_id, *later_ids = contents
    model_path.write_bytes(contents[first_id])

    counts = Counter()
    arguments = "fieldwise", "serve", model_path, f"--poll={POLL_SECONDS}"
    with (
        start_server(directory, *arguments, workers=2) as server,
        ThreadPoolExecutor(N_CLIENTS) as pool,
    ):
        for swap_index, model_id in enumerate(later_ids):
            futures = [
                pool.submit(count_responses, server.port, bodies, expected_scores)
                for _ in range(N_CLIENTS)
            ]
            if swap_index % 2:  # Alternate between writing in place and renaming.
                model_path.write_bytes(contents[model_id])
            else:
                temporary_path.write_bytes(contents[model_id])
                temporary_path.replace(model_path)
            wait_for_swap(server.port, model_id, is_valid=model_id in expected_scores)
            for future in futures:
                counts += future.result()

    n_requests = counts.total()
    n_failed = counts.pop("failed", 0)
    print(
        f"{n_requests:,} requests to 2 workers across {N_SWAPS} swaps, one corrupt: {n_failed} "
        f"failed or mixed; responses came from {len(counts)} of {len(expected_scores)} valid models"
    )
    if n_failed:
        sys.exit(1)


def measure_server_memory(directory, n_rows, workers):
    """Return the size of a model's file, and its server's proportional set size, in MB."""
    ids = np.arange(n_rows)  # Every cell is a distinct feature, which takes about 660 bytes.
    columns = {f"c{f}": ids for f in range(N_FIELDS)}
    spec = DataSpec(columns=dict.fromkeys(columns, "category"), min_count=1)
    model_path = directory / "memory.fw"
    replace(fit(columns | {"label": ids % 2}, spec, ONE_EPOCH), state={}).save(model_path)
    with start_server(directory, "fieldwise", "serve", model_path, workers=workers) as server:
        processes = [server.process, *server.process.children(recursive=True)]
        memory_bytes = sum(process.memory_full_info().pss for process in processes)
    return model_path.stat().st_size / 1e6, memory_bytes / 1e6


def benchmark_memory(directory):
    workers = 4
    small_file, small_memory = measure_server_memory(directory, n_rows=100, workers=workers)
    large_file, large_memory = measure_server_memory(directory, n_rows=15_500, workers=workers)
    print(
        f"{workers} workers: a model of {large_file:.0f} MB adds {large_memory - small_memory:.0f} "
        f"MB of proportional memory to the {small_memory:.0f} MB used with one of "
        f"{small_file:.0f} MB"
    )


def benchmark_export(directory):
    table = make_clicks(120_000, fields=N_FIELDS, lists=2)
    train = table[:100_000]
    test = table[100_000:]
    model = fit(train, settings=Settings(solver="sgd", n_factors=4, threads=1))
    path = directory / "export"
    results = {}
    for bits in 32, 16, 8:
        save_for_serving(model, path, bits)
        tensors = quantize_parameters(model.parameters, bits)
        weight_bytes = sum(array.nbytes for array in tensors.values())
        loss = fieldwise.evaluate(fieldwise.load(path), test, n_jobs=1)["logloss"]
        results[bits] = np.array([weight_bytes, path.stat().st_size, loss])
    for bits in 16, 8:
        weight_ratio, file_ratio, loss_ratio = results[32] / results[bits]
        print(
            f"{bits} bits: weights {weight_ratio:.2f}x smaller, file {file_ratio:.2f}x, "
            f"log loss {1 / loss_ratio - 1:+.4%}"
        )

    export_onnx(model, path)
    sample = test[:2000]
    (scores,) = onnxruntime.InferenceSession(path).run(None, onnx_inputs(model, sample))
    max_difference = np.abs(scores - model.predict(sample)).max()
    print(f"ONNX Runtime differs from predict by {max_difference:.1e}")


BENCHMARKS = {
    "rate": benchmark_throughput,
    "swaps": benchmark_swaps,
    "memory": benchmark_memory,
    "export": benchmark_export,
}


def main():
    choices = ", ".join(BENCHMARKS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help=f"Any of {choices}. Default: all.")
    names = parser.parse_args().benchmarks or list(BENCHMARKS)
    for name in names:
        if name not in BENCHMARKS:
            parser.error(f"unknown benchmark {name!r}; expected one of {choices}")
    with tempfile.TemporaryDirectory() as directory:
        for name in names:
            BENCHMARKS[name](Path(directory))


if __name__ == "__main__":
    main()
