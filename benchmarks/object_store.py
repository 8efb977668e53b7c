"""Train on partitioned Parquet from a local directory and from an S3 server, and print the ratios.

Usage: python benchmarks/object_store.py [--millions 10] [TRAIN OPTIONS]

The server is moto's, on loopback in this process, so it shares the cores with the training process.
The target at ten million rows is at most 1.3 times the local time, in the same memory.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

import fieldwise
from fieldwise.datasets import ClickLog

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from s3_server import BUCKET, run_s3_server

PARTITION_COUNT = 200
FIRST_DAY = date(2024, 1, 1)
# `ru_maxrss` would include the memory of this process, which a child inherits until `exec`.
TRAINING_SCRIPT = """
import atexit, pathlib, re
from fieldwise.cli.main import main
status_path = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status_path.read_text())[1]))
main()
"""


def write_partitions(directory: Path, row_count: int) -> None:
    click_log = ClickLog()
    for index in range(PARTITION_COUNT):
        path = directory / f"day={FIRST_DAY + timedelta(days=index)}" / "part-0.parquet"
        path.parent.mkdir(parents=True)
        click_log.sample(row_count // PARTITION_COUNT).write_parquet(path)


def measure_training(data: str, output: str, options: list[str]) -> tuple[float, float]:
    """Return the wall time in seconds and the peak resident memory in MB."""
    command = [sys.executable, "-c", TRAINING_SCRIPT, "train", data, "-o", output, "-q", *options]
    start_time = time.perf_counter()
    result = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    return time.perf_counter() - start_time, int(result.stdout.split()[-1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--millions", type=float, default=10, help="The number of rows.")
    arguments, options = parser.parse_known_args()
    row_count = round(arguments.millions * 1e6)
    with tempfile.TemporaryDirectory() as directory, run_s3_server() as (client, requests):
        local_path, url = f"{directory}/log", f"s3://{BUCKET}/log"
        write_partitions(Path(local_path), row_count)
        client.put(local_path, url, recursive=True, batch_size=1)
        # Compile the kernels, so that neither measurement includes that.
        measure_training(f"{local_path}/day=2024-01-0*", os.devnull, [*options, "--solver", "sgd"])

        local_seconds, local_mb = measure_training(local_path, f"{local_path}.fw", options)
        requests.clear()
        remote_seconds, remote_mb = measure_training(url, f"{url}.fw", options)
        request_count = len(requests)
        print(f"{row_count:,} rows in {PARTITION_COUNT} partitions, {client.du(url) / 1e6:.0f} MB")
        print(f"local  {local_seconds:7.1f} s  {local_mb:6.0f} MB")
        print(f"S3     {remote_seconds:7.1f} s  {remote_mb:6.0f} MB  {request_count} requests")
        print(f"ratio  {remote_seconds / local_seconds:7.2f}    {remote_mb / local_mb:6.2f}")

        first_partition = f"{local_path}/day={FIRST_DAY}"
        scores = [
            fieldwise.load(f"{path}.fw").predict(first_partition) for path in (local_path, url)
        ]
        assert (scores[0] == scores[1]).all(), "The two models differ."


if __name__ == "__main__":
    main()
