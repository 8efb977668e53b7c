"""The latency of single-row /predict requests beside 40 concurrent heavy requests, on one worker.

    python benchmarks/serving_isolation.py [--seconds 10] [--items 1000000]

This script starts the server that it measures, on loopback. It exits with status 1 if a p99 is
over the target, or if a request fails.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
from serving import open_connection, start_server, train_click_model

N_HEAVY_CLIENTS = 40
TARGET_P99_MILLISECONDS = 20
N_ITEM_COLUMNS = 8  # Of the model's 39. The others are the context.
MAX_ROWS = 10_000  # The server's default limit.
N_LARGE_BATCH_ROWS = 5000  # Close to the default limit of 4 MB.
N_MEDIUM_BATCH_ROWS = 150  # Close to the largest body that runs on a thread of the worker.
PROBE_INTERVAL_SECONDS = 0.005  # Without a pause, fast responses would dominate the percentiles.


def post_body(connection, path, body):
    connection.request("POST", path, body)
    response = connection.getresponse()
    response.read()
    return response.status


def send_heavy_requests(port, path, body, stop_event):
    """Keep `N_HEAVY_CLIENTS` requests in progress. Return the count of each status."""

    def run_client(_):
        statuses = Counter()
        with open_connection(port) as connection:
            while not stop_event.is_set():
                statuses[post_body(connection, path, body)] += 1
        return statuses

    with ThreadPoolExecutor(N_HEAVY_CLIENTS) as pool:
        return sum(pool.map(run_client, range(N_HEAVY_CLIENTS)), Counter())


def measure_latencies(port, records, seconds):
    """Return the milliseconds of single-row requests."""
    bodies = [json.dumps({"rows": [record]}).encode() for record in records]
    latencies = []
    deadline = time.monotonic() + seconds
    with open_connection(port) as connection:
        while time.monotonic() < deadline:
            start_time = time.perf_counter()
            status = post_body(connection, "/predict", bodies[len(latencies) % len(bodies)])
            latencies.append(1000 * (time.perf_counter() - start_time))
            if status != 200:
                sys.exit(f"/predict returned the status {status}; expected 200.")
            time.sleep(PROBE_INTERVAL_SECONDS)
    return np.array(latencies)


def build_workloads(context, items, records):
    """Return the path and the body of each heavy request, by description."""
    request_items = items[:MAX_ROWS].to_dicts()
    large_batch = (records * N_LARGE_BATCH_ROWS)[:N_LARGE_BATCH_ROWS]
    requests = {
        f"/recommend, {len(items):,} items": ("/recommend", {"context": context}),
        f"/recommend, k={MAX_ROWS:,}": ("/recommend", {"context": context, "k": MAX_ROWS}),
        f"/recommend, {len(request_items):,} items in the body": (
            "/recommend",
            {"context": context, "items": request_items},
        ),
        f"/predict, {N_LARGE_BATCH_ROWS:,} rows": ("/predict", {"rows": large_batch}),
        f"/predict, {N_MEDIUM_BATCH_ROWS} rows": (
            "/predict",
            {"rows": records[:N_MEDIUM_BATCH_ROWS]},
        ),
    }
    return {name: (path, json.dumps(body).encode()) for name, (path, body) in requests.items()}


def report_latencies(name, latencies, statuses):
    """Print a row of the table, and return whether it meets the target."""
    median, p99, maximum = np.percentile(latencies, [50, 99, 100])
    print(f"{name:40}{median:8.2f}{p99:8.2f}{maximum:8.2f}  {dict(statuses)}", flush=True)
    return p99 < TARGET_P99_MILLISECONDS and statuses.keys() <= {200}


def run_benchmark(directory, seconds, n_items):
    model, records = train_click_model(n_rows=20_000, max_cardinality=10_000)
    model.save(directory / "model.fw")
    table = pl.DataFrame(records)
    items = table[:, :N_ITEM_COLUMNS].sample(n_items, with_replacement=True, seed=0)
    items.write_parquet(directory / "items.parquet")
    context = table[:, N_ITEM_COLUMNS:].row(0, named=True)
    arguments = "serve", directory / "model.fw", "--items", directory / "items.parquet"
    process_context = multiprocessing.get_context("spawn")
    with (
        start_server(directory, "fieldwise", *arguments) as server,
        process_context.Manager() as manager,
        # The heavy clients have their own process, so they share no GIL with the measurement.
        ProcessPoolExecutor(1, process_context) as pool,
    ):
        pool.submit(open_connection, server.port).result()  # Waits for that process's imports.
        print(f"{'Beside':40}{'p50 ms':>8}{'p99 ms':>8}{'max ms':>8}  Heavy responses by status")
        results = [
            report_latencies("Nothing", measure_latencies(server.port, records, seconds), {})
        ]
        for name, (path, body) in build_workloads(context, items, records).items():
            stop_event = manager.Event()
            future = pool.submit(send_heavy_requests, server.port, path, body, stop_event)
            try:
                latencies = measure_latencies(server.port, records, seconds)
            finally:
                stop_event.set()
            results.append(report_latencies(name, latencies, future.result()))
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="For each workload.")
    parser.add_argument("--items", type=int, default=1_000_000, help="The catalogue's size.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(not run_benchmark(Path(directory), arguments.seconds, arguments.items))


if __name__ == "__main__":
    main()
