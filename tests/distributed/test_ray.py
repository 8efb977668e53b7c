"""Training and scoring on a private Ray cluster, which starts once for these tests."""

import ipaddress
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pytest
from data.encoded import encode_training_data, read_batches
from pair_log import CROSS_SPEC, PairLog, get_cross_tables

import fieldwise
from fieldwise import DataSpec, distributed
from fieldwise.datasets import ClickLog
from fieldwise.distributed.pipeline import train_on_workers
from fieldwise.distributed.simulation import LocalWorkerGroup
from fieldwise.errors import DataError, FieldwiseError
from fieldwise.training.base.observer import Observer
from fieldwise.training.driver import Interrupted
from fieldwise.training.fit import fit
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.settings import Settings

ray = pytest.importorskip("ray")

from distributed.ray_mocks import intercept_metadata_queries  # noqa: E402

from fieldwise.distributed.inputs.blocks import shard_data  # noqa: E402

SETTINGS = Settings("sgd", n_factors=4, max_epochs=4, threads=1, effort=0.01)
KILL_DELAY_SECONDS = 0.1  # From the end of epoch 1, so that epoch 2 has started.


class LocalCluster(NamedTuple):
    address: str
    unrelated_processes: set[psutil.Process]
    metadata_query_attempts: list

    def list_processes(self):
        return set(psutil.Process().children(recursive=True)) - self.unrelated_processes

    def list_workers(self):
        workers = []
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                if "ray::Worker" in " ".join(process.cmdline()):
                    workers.append(process)
        return workers


class ClickData(NamedTuple):
    directory: Path  # The rows of `train`, as four CSV files.
    train: pl.DataFrame
    validation: pl.DataFrame


class FirstEpochHook(Observer):
    def __init__(self, callback):
        self.callback = callback

    def on_epoch_end(self, record):
        if record["epoch"] == 1:
            self.callback()


@pytest.fixture(scope="module")
def cluster():
    unrelated_processes = set(psutil.Process().children(recursive=True))
    with intercept_metadata_queries() as attempts, distributed.connect(cpus=2):
        yield LocalCluster(ray.get_runtime_context().gcs_address, unrelated_processes, attempts)


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    click_log = ClickLog(10, largest=2000)
    directory = tmp_path_factory.mktemp("shards")
    train = click_log.sample(80_000)
    for index, chunk in enumerate(train.iter_slices(20_000)):
        chunk.write_csv(directory / f"{index}.csv")
    return ClickData(directory, train, click_log.sample(20_000))


def fit_on_two_workers(clicks, observer=None):
    return distributed.fit(
        clicks.directory, settings=SETTINGS, valid=clicks.validation, observer=observer, workers=2
    )


@pytest.fixture(scope="module")
def model(cluster, clicks):
    return fit_on_two_workers(clicks)


@pytest.fixture
def sigint_handler():
    """Make SIGINT raise KeyboardInterrupt, even if pytest runs as a background job.

    A shell without job control starts such a job with SIGINT ignored, and Python leaves it so.
    """
    is_ignored = signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    if is_ignored:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    if is_ignored:  # Not SIG_IGN, which the subprocesses of later tests would inherit.
        signal.signal(signal.SIGINT, lambda signal_number, frame: None)


def get_losses(model):
    return [record["logloss"] for record in model.training["history"]]


def test_two_workers_match_local_training(model, clicks):
    local_model = fit(clicks.directory, settings=SETTINGS, valid=clicks.validation)
    expected_keys = local_model.encoder.vocabulary.keys
    np.testing.assert_array_equal(model.encoder.vocabulary.keys, expected_keys)
    assert min(get_losses(model)) <= min(get_losses(local_model)) * 1.002
    assert 0 < model.training["bytes_proposed"] < model.parameters.table.nbytes / 2


def test_a_worker_killed_in_an_epoch_does_not_change_the_model(cluster, model, clicks):
    def schedule_kill():
        newest_worker = max(cluster.list_workers(), key=psutil.Process.create_time)
        threading.Timer(KILL_DELAY_SECONDS, newest_worker.kill).start()

    recovered_model = fit_on_two_workers(clicks, FirstEpochHook(schedule_kill))
    assert recovered_model.training["recoveries"] >= 1
    expected = model.predict(clicks.validation)
    np.testing.assert_array_equal(recovered_model.predict(clicks.validation), expected)


@pytest.mark.filterwarnings("ignore:.*30,000 of 60,000 rows are copies")
def test_a_killed_worker_rebuilds_its_crosses(cluster):
    rows = PairLog().sample(30_000)
    rows = pl.concat([rows, rows])  # Finding the copies replaces the workers' rows too.
    settings = replace(SETTINGS, max_epochs=2, validation_fraction=0)

    def kill_worker():
        max(cluster.list_workers(), key=psutil.Process.create_time).kill()

    arguments = rows, CROSS_SPEC, settings, None
    model = distributed.fit(*arguments, FirstEpochHook(kill_worker), workers=2)
    assert model.training["recoveries"] >= 1
    assert model.training["rows"] == 30_000
    assert [cross.kind for cross in model.encoder.crosses] == ["statistic", "cross"]
    assert get_cross_tables(model) == get_cross_tables(fit(*arguments))

    request = TrainingRequest.open(*arguments, None)
    shards = shard_data(rows, 2)[1]
    expected = train_on_workers(request, shards, LocalWorkerGroup())
    np.testing.assert_array_equal(model.parameters.table, expected.parameters.table)


def test_a_node_lost_in_an_epoch_does_not_change_the_model(tmp_path):
    script = Path(__file__).with_name("lose_a_node.py")
    command = [sys.executable, script, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert "Unhandled error" not in result.stderr


@pytest.mark.usefixtures("sigint_handler")
@pytest.mark.parametrize(
    ("owner", "function_name", "call_number"),
    [(ray.actor.ActorMethod, "options", 6), (ray, "get", 1)],
    ids=["submitting tasks", "awaiting results"],
)
def test_ctrl_c_in_an_epoch_keeps_the_best_model_and_frees_the_workers(
    model, clicks, monkeypatch, owner, function_name, call_number
):
    """SIGINT arrives in a given call of epoch 2, while the workers have tasks queued.

    A timer could deliver it in a finalizer, where Python discards the KeyboardInterrupt.
    """
    function = getattr(owner, function_name)
    call_numbers = itertools.count(1)

    def interrupt_and_call(*args, **kwargs):
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and next(call_numbers) == call_number:
            signal.raise_signal(signal.SIGINT)
        return function(*args, **kwargs)

    observer = FirstEpochHook(lambda: monkeypatch.setattr(owner, function_name, interrupt_and_call))
    with pytest.raises(Interrupted) as exception_info:
        fit_on_two_workers(clicks, observer)
    interrupted_model = exception_info.value.model
    assert get_losses(interrupted_model) == get_losses(model)[:1]
    loss = fieldwise.evaluate(interrupted_model, clicks.validation)["logloss"]
    assert loss == pytest.approx(get_losses(model)[0])
    task_needing_all_cpus = ray.remote(num_cpus=2)(lambda: "scheduled")
    assert ray.get(task_needing_all_cpus.remote(), timeout=30) == "scheduled"


def test_a_ray_dataset_gives_the_same_model_as_its_files(model, clicks):
    dataset = ray.data.from_arrow([chunk.to_arrow() for chunk in clicks.train.iter_slices(30_000)])
    validation = clicks.validation
    dataset_model = distributed.fit(
        dataset, settings=SETTINGS, valid=validation.to_pandas(), workers=2
    )
    np.testing.assert_array_equal(dataset_model.predict(validation), model.predict(validation))


@pytest.mark.parametrize("container", ["frame", "dataset"])
def test_shards_of_blocks_are_contiguous_and_keep_their_row_numbers(cluster, container):
    """The dataset case covers Ray's developer API for block references."""
    data = pl.DataFrame({"row_number": range(10)})
    if container == "dataset":
        data = ray.data.from_arrow([chunk.to_arrow() for chunk in data.iter_slices(4)])

    def read_row_numbers(source):
        row_numbers = []
        for load_batch in source.iter_batch_loaders():
            batch = load_batch()
            np.testing.assert_array_equal(batch.read_numbers("row_number"), batch.line_numbers)
            row_numbers += batch.line_numbers.tolist()
        return row_numbers

    source, shards = shard_data(data, 3)
    assert read_row_numbers(source) == list(range(10))
    assert [read_row_numbers(shard) for shard in shards] == [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9]]


def test_files_are_read_once_and_share_their_late_keys(cluster, tmp_path):
    records = [{"label": 1, "site": "a"}, {"label": 0, "late": "b"}]
    for index, record in enumerate(records):
        (tmp_path / f"{index}.json").write_text(json.dumps(record))
    _, shards = shard_data(tmp_path, 2)
    shutil.rmtree(tmp_path)
    cells = [batch.read_column("late").to_strings() for x in shards for batch in read_batches(x)]
    assert cells == [[""], ["b"]]
    _, shards = shard_data(iter([pl.DataFrame(record) for record in records]), 2)
    assert [read_batches(x)[0].read_column("site").to_strings() for x in shards] == [["a"], [""]]


def test_tensor_columns_are_trained_on_and_scored_as_lists(cluster):
    tags = [np.arange(index % 4) for index in range(200)]
    frame = pd.DataFrame({"label": [len(x) % 2 for x in tags], "tags": tags})
    dataset = ray.data.from_pandas(frame)
    assert encode_training_data(shard_data(dataset, 1)[0]) == encode_training_data(frame)
    model = fit(frame, DataSpec(keep_copies=True), SETTINGS)
    scored = distributed.predict(model, dataset).to_pandas()
    np.testing.assert_array_equal(scored["score"], model.predict(frame))


def test_a_dataset_is_scored_in_batches(model, clicks):
    table = clicks.validation.with_row_index()
    dataset = distributed.predict(model, ray.data.from_arrow(table.to_arrow()), batch_size=3000)
    scored_table = pl.from_pandas(dataset.to_pandas()).sort("index")
    np.testing.assert_array_equal(scored_table["score"], model.predict(table))
    with pytest.raises(FieldwiseError, match="Pass a Ray dataset"):
        distributed.predict(model, table)


def test_the_train_command_writes_a_resumable_model(cluster, cli, clicks, tmp_path):
    """The file is one batch, so the second worker has no rows."""
    model_path = tmp_path / "m.fw"
    options = "--workers", 2, "--ray-address", cluster.address, "--epochs", 2
    output = cli("train", clicks.directory / "0.csv", "-o", model_path, *options)
    assert "validation log loss" in output
    training = fieldwise.load(model_path).training
    assert training["workers"] == 2
    assert training["rows"] + training["validation_rows"] == 20_000
    resume_options = "--resume", model_path, "-o", model_path, "--workers", 2
    assert "progressive log loss" in cli("train", clicks.directory / "[12].csv", *resume_options)
    updated = fieldwise.load(model_path).training
    assert (updated["workers"], updated["updates"]) == (2, 1)
    assert updated["rows"] == training["rows"] + 40_000


@pytest.mark.parametrize(
    ("second_file_rows", "validation_rows"),
    [("1,x\n0,y,z\n", "1,x\n"), ("1,x\n2,y\n", "1,x\n"), ("1,x\n0,y\n", "1,x\n,y\n")],
    ids=["extra cell", "third class", "missing validation label"],
)
def test_an_invalid_row_gives_the_same_error_as_in_local_training(
    cluster, cli, tmp_path, second_file_rows, validation_rows
):
    files = {"a.csv": "1,x\n0,y\n", "b.csv": second_file_rows, "valid": validation_rows}
    for name, rows in files.items():
        (tmp_path / name).write_text("label,site\n" + rows)
    command = "train", tmp_path / "*.csv", "--valid", tmp_path / "valid", "-o", tmp_path / "m.fw"
    message = cli(*command, "--workers", 2, ok=False)
    assert ", line 3" in message
    assert message == cli(*command, ok=False)


def test_more_workers_than_cpus_are_rejected(cluster, clicks):
    with pytest.raises(FieldwiseError, match="2 CPUs, too few for 3 workers"):
        distributed.fit(clicks.directory, workers=3)


def test_an_empty_frame_is_rejected(cluster, clicks):
    with pytest.raises(DataError, match="no rows"):
        distributed.fit(clicks.train[:0], workers=2)


def test_a_second_cluster_is_rejected_while_connected(cluster):
    with pytest.raises(FieldwiseError, match="call ray.shutdown"), distributed.connect("local"):
        pass


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--workers 0", "whole number from 1"),
        ("--workers 2 --solver bayes", "sampler runs on one machine"),
        ("--workers 2 --time-column c0", "with --valid"),
        ("--workers 2 --item-columns c0", "Leave out --workers"),
        ("--ray-address local", "--workers too"),
    ],
)
def test_options_unsupported_by_workers_are_rejected(
    cluster, cli, clicks, tmp_path, options, expected_message
):
    message = cli("train", clicks.directory, "-o", tmp_path / "m.fw", *options.split(), ok=False)
    assert expected_message in message


def test_the_cluster_listens_only_on_loopback(cluster, model):
    addresses = []
    for process in cluster.list_processes():
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections()
            addresses += [socket.laddr.ip for socket in sockets if socket.status == "LISTEN"]
    assert len(addresses) >= 3
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)


def test_the_cluster_has_no_dashboard_and_queries_no_metadata(cluster, model):
    assert cluster.metadata_query_attempts == []
    for process in cluster.list_processes():
        with suppress(psutil.NoSuchProcess):
            assert not any(argument.endswith("dashboard.py") for argument in process.cmdline())


def test_the_cluster_accepts_a_client_with_its_token(cluster):
    code = (
        "from fieldwise.distributed import connect\n"
        f"with connect({cluster.address!r}): print('joined')"
    )
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert "joined" in result.stdout, result.stderr


def test_the_cluster_rejects_a_client_without_its_token(cluster, process, clicks, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"}
    command = "train", clicks.directory, "-o", tmp_path / "m.fw"
    options = "--workers", 2, "--ray-address", cluster.address
    wrong_token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64}
    no_token = {"RAY_AUTH_MODE": "disabled"}

    def run_client(credentials):
        return process(*command, *options, ok=False, env=environment | credentials)

    with ThreadPoolExecutor() as pool:  # Each mostly waits between Ray's attempts to connect.
        for result in pool.map(run_client, [wrong_token, no_token]):
            assert "Cannot join the Ray cluster" in result.stderr
            assert "token" in result.stderr


def test_the_error_names_the_extra_if_ray_is_missing():
    code = "import sys; sys.modules['ray'] = None; from fieldwise.distributed import simulate, fit"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "the 'ray' extra" in result.stderr
