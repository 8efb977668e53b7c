"""The cost of each interface: start-up, loading, single rows, frames, threads and memory traffic.

python benchmarks/interfaces.py [start] [scoring] [fitting] [threads] [bandwidth]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import polars as pl
from contenders import FIELDWISE_COMMAND

import fieldwise
from fieldwise.data.readers.frames import FrameSource
from fieldwise.datasets import make_clicks
from fieldwise.kernels.base.jit import kernel
from fieldwise.kernels.base.simd import load8, prefetch, splat8, store

N_ROWS = 1_000_000  # The "1M" of the printed labels.
N_RECORDS = 20_000  # One call of `predict_one` is too short to time.
DEFAULT_REPEATS = 3  # The fewest whose median ignores an outlier.
TIMED_EPOCHS = 3  # Likewise.
SIMD_FLOATS = 8  # The width of `load8`.
CACHE_LINE_FLOATS = 16  # 64 bytes.
PREFETCH_DISTANCE = 16  # In entries: hides the latency of memory.
INCREMENT = 1e-9  # Forces a write, and barely changes the weights.

LOAD_SCRIPT = """
import sys, time
start = time.perf_counter()
import fieldwise
fieldwise.load(sys.argv[1]).predict_one({f"c{f}": 1 for f in range(39)})
print(time.perf_counter() - start)
"""


def print_result(label: str, value: float, unit: str = "s") -> None:
    print(f"{label:58}{value:8.3g} {unit}", flush=True)


def time_call(function: Callable[[], object], repeats: int = DEFAULT_REPEATS) -> float:
    """Return the median duration in seconds."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return median(durations)


def time_command(
    *arguments: object, repeats: int = DEFAULT_REPEATS, variables: dict[str, str] | None = None
) -> float:
    command = [*FIELDWISE_COMMAND, *map(str, arguments)]
    environment = os.environ | (variables or {})
    return time_call(
        lambda: subprocess.run(command, capture_output=True, check=True, env=environment), repeats
    )


def fit_classifier(table: pl.DataFrame, **parameters) -> fieldwise.FFMClassifier:
    return fieldwise.FFMClassifier(**parameters).fit(table.drop("label"), table["label"])


def time_epoch(table: pl.DataFrame, threads: int, **parameters) -> float:
    classifier = fit_classifier(
        table, n_jobs=threads, max_epochs=TIMED_EPOCHS, patience=TIMED_EPOCHS, **parameters
    )
    return median(record["seconds"] for record in classifier.history_)


def benchmark_startup(directory: Path, table: pl.DataFrame) -> None:
    print_result("--help", time_command("--help"))
    csv_path = directory / "small.csv"
    arguments = "train", csv_path, "-o", directory / "small.fw"
    for n_fields in 10, 39:
        make_clicks(1000, n_fields).write_csv(csv_path)
        print_result(f"train, 1,000 rows of {n_fields} fields", time_command(*arguments, repeats=7))
    empty_cache = {"NUMBA_CACHE_DIR": str(directory / "cache")}
    print_result("the same, compiling", time_command(*arguments, repeats=1, variables=empty_cache))


def benchmark_scoring(directory: Path, table: pl.DataFrame) -> None:
    classifier = fit_classifier(make_clicks(len(table) * 5 // 4), min_count=1, max_epochs=1)
    model = classifier.model_
    model_path = directory / "large.fw"
    classifier.save(model_path)

    load_command = [sys.executable, "-c", LOAD_SCRIPT, model_path]
    seconds = median(
        float(subprocess.run(load_command, capture_output=True, check=True).stdout)
        for _ in range(DEFAULT_REPEATS)
    )
    print_result(f"import, load {model_path.stat().st_size / 1e6:.0f} MB and score a row", seconds)

    records = table[:N_RECORDS].to_dicts()
    seconds = time_call(lambda: list(map(model.predict_one, records)))
    print_result("predict_one", seconds / len(records) * 1e6, "us")

    pandas_table = table.to_pandas()
    table.write_csv(directory / "rows.csv")
    table.write_parquet(directory / "rows.parquet")
    print_result("Model.predict, 1M rows of Polars", time_call(lambda: model.predict(table)))
    seconds = time_call(lambda: classifier.predict_proba(pandas_table))
    print_result("predict_proba, 1M rows of pandas", seconds)
    seconds = time_call(lambda: classifier.predict_proba(pandas_table[:100]), repeats=20)
    print_result("predict_proba, 100 rows of pandas", seconds * 1e3, "ms")
    for name in "rows.csv", "rows.parquet":
        seconds = time_command("predict", model_path, directory / name, repeats=1)
        print_result(f"predict command, 1M {name}", seconds)


def benchmark_fitting(directory: Path, table: pl.DataFrame) -> None:
    csv_path = directory / "rows.csv"
    table.write_csv(csv_path)
    for n_rows in 10_000, 100_000, len(table):
        start = time.perf_counter()
        solver = fit_classifier(table[:n_rows]).model_.training["solver"]
        print_result(f"fit, {n_rows:,} rows ({solver})", time.perf_counter() - start)
    seconds = time_command("train", csv_path, "-o", directory / "m.fw", repeats=1)
    print_result("train command, 1M rows of CSV", seconds)


def benchmark_threads(directory: Path, table: pl.DataFrame) -> None:
    busy_loop = [sys.executable, "-c", "while True: pass"]
    for n_busy in 0, 1, 2:
        busy_processes = [subprocess.Popen(busy_loop) for _ in range(n_busy)]
        try:
            speedup = median(
                time_epoch(table, threads=1) / time_epoch(table, threads=2)
                for _ in range(1 if n_busy else DEFAULT_REPEATS)
            )
            print_result(f"two threads against one, {n_busy} busy processes", speedup, "x")
        finally:
            for process in busy_processes:
                process.kill()


@kernel
def touch_table_rows(factor_table, features):
    """Read and write each entry's table row once: the minimum memory traffic of an epoch."""
    stride = factor_table.shape[1]
    for entry in range(len(features) - PREFETCH_DISTANCE):
        for offset in range(0, stride, CACHE_LINE_FLOATS):
            prefetch(factor_table, features[entry + PREFETCH_DISTANCE] * stride + offset)
            first = features[entry] * stride + offset
            second = first + SIMD_FLOATS
            store(factor_table, first, load8(factor_table, first) + splat8(INCREMENT))
            store(factor_table, second, load8(factor_table, second) + splat8(INCREMENT))


def benchmark_bandwidth(directory: Path, table: pl.DataFrame) -> None:
    model = fit_classifier(table, min_count=1, max_epochs=1).model_
    features = model.encoder.encode(FrameSource(table).read_batch(0, len(table))).arrays.features
    factor_table = model.parameters.table
    seconds = time_call(lambda: touch_table_rows(factor_table, features))
    gigabytes = len(features) * factor_table[0].nbytes / 1e9
    print_result("touching a row's factors once", gigabytes / seconds, "GB/s")
    epoch_seconds = time_epoch(table, threads=1, min_count=1, validation_fraction=0)
    print_result("an epoch's fraction of that rate", seconds / epoch_seconds * 100, "%")


BENCHMARKS = {
    "start": benchmark_startup,
    "scoring": benchmark_scoring,
    "fitting": benchmark_fitting,
    "threads": benchmark_threads,
    "bandwidth": benchmark_bandwidth,
}


def main() -> None:
    table = make_clicks(N_ROWS)
    with tempfile.TemporaryDirectory() as directory:
        for name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[name](Path(directory), table)


if __name__ == "__main__":
    main()
