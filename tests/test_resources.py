"""Training and scoring across memory limits, threads and processes."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from numpy.testing import assert_array_equal

from fieldwise import FFMClassifier, system
from fieldwise.data.encoding import store
from fieldwise.datasets import ClickLog, LibffmWriter, make_clicks
from fieldwise.training.base import snapshot

TABLE = make_clicks(6000, fields=16, largest=300)
X = TABLE.drop("label").to_numpy()
Y = TABLE["label"].to_numpy()
SHORT_FIT = {"solver": "sgd", "max_epochs": 2, "effort": 0.01}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it relies on Linux")
PRINT_PEAK_MEMORY = """
from fieldwise.cli.main import main
try:
    main()
finally:
    print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


def fit_and_predict(_=None):
    return FFMClassifier(**SHORT_FIT, n_jobs=2).fit(X, Y).predict_proba(X)


def test_spilling_rows_and_snapshots_to_disk_gives_the_same_model(monkeypatch):
    monkeypatch.setattr(store, "BLOCK_ENTRIES", 500)
    expected = fit_and_predict()
    monkeypatch.setattr(store, "MAX_IN_MEMORY_BYTES", 10_000)
    monkeypatch.setattr(snapshot, "MAX_IN_MEMORY_BYTES", 0)
    assert_array_equal(fit_and_predict(), expected)


@linux_only
def test_peak_memory_does_not_grow_with_the_rows(tmp_path):
    log = ClickLog(fields=20, largest=100)
    with (tmp_path / "rows.ffm").open("wb") as file:
        LibffmWriter(log).write(log.sample(100_000), file)

    def measure_peak_memory(copy_count):
        command = [sys.executable, "-c", PRINT_PEAK_MEMORY, "train", *["rows.ffm"] * copy_count]
        command += ["-o", "m.fw", "--epochs", "1", "--solver", "sgd", "--effort", "0.01"]
        command += ["--keep-copies"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
        return int(result.stdout.split()[-1])

    assert measure_peak_memory(32) < 1.25 * measure_peak_memory(8)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_and_threads_get_the_same_predictions():
    expected = fit_and_predict()
    with multiprocessing.get_context("fork").Pool(2) as process_pool:
        results = process_pool.map_async(fit_and_predict, range(2)).get(timeout=200)
    estimator = FFMClassifier(**SHORT_FIT).fit(X, Y)
    with ThreadPoolExecutor(4) as thread_pool:
        results += thread_pool.map(estimator.predict_proba, [X] * 8)
    for result in results:
        assert_array_equal(result, expected)


@linux_only
def test_many_fits_leak_no_memory_descriptors_or_threads(monkeypatch):
    monkeypatch.setattr(store, "MAX_IN_MEMORY_BYTES", 0)
    process = psutil.Process()

    def measure_after_fits(fit_count):
        for _ in range(fit_count):
            fit_and_predict()
        gc.collect()
        return process.memory_info().rss, process.num_fds(), threading.active_count()

    initial_memory, initial_descriptors, initial_threads = measure_after_fits(10)
    memory, descriptors, threads = measure_after_fits(50)
    assert memory < 1.1 * initial_memory
    assert descriptors <= initial_descriptors and threads <= initial_threads


@linux_only
def test_cgroup_limits_bound_the_threads_and_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system, "THREAD_LIMIT_VARIABLES", ())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert system.resolve_thread_count(None) == 64
    (tmp_path / "cpu.max").write_text("350000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert list(map(system.resolve_thread_count, [None, 8, -2])) == [3, 3, 2]
    assert system.get_available_memory() == 0


def test_a_second_process_compiles_nothing_and_imports_no_unused_library(tmp_path, cli, process):
    data_path = tmp_path / "rows.csv"
    TABLE.write_csv(data_path)
    model_paths = tmp_path / "first.fw", tmp_path / "second.fw"
    cli("train", data_path, "--epochs", 1, "-o", model_paths[0])
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    result = process("train", data_path, "--epochs", 1, "-o", model_paths[1], env=environment)
    assert "Compiling" not in result.stderr
    program = """
import sys, fieldwise
first, second = (fieldwise.load(path) for path in sys.argv[1:3])
assert (first.predict(sys.argv[3]) == second.predict(sys.argv[3])).all()
assert first.parameters.table.tobytes() == second.parameters.table.tobytes()
assert not {"sklearn", "torch", "polars", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, *model_paths, data_path], check=True)
    program = (
        "import sys, fieldwise.cli.main as m; m.build_app(); assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
