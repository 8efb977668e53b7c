"""`fieldwise train` under SIGINT, SIGKILL and a full disk, and on a terminal."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from numpy.testing import assert_array_equal

import fieldwise
from fieldwise.datasets import make_clicks
from fieldwise.model.file import FORMAT_VERSION
from fieldwise.model.tensors import read_tensors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux")

FIELDWISE_COMMAND = [sys.executable, "-m", "fieldwise"]
MIN_KILLS = 20  # So that the kills land in different phases of a run.
MIN_DISTINCT_CHECKPOINTS = 4  # Shows that the killed runs made progress.
MAX_RUNS = 400  # Ends the test if they do not.
FULL_DISK_BYTES = 100_000  # Less than the size of a model or a checkpoint.

# This script trains reference.fw without interruption, which also loads the kernels. Then, for
# each line of its input, it forks a run that trains m.fw and is killed after that many CPU seconds.
FORK_SERVER_SCRIPT = """
import os, signal, sys
from fieldwise.cli.main import main

def run_command(*options):
    sys.argv = ["fieldwise", *arguments, *options]
    try:
        main()
    except SystemExit as system_exit:
        return int(bool(system_exit.code))

arguments = sys.argv[1:]
run_command("-o", "reference.fw")
for line in sys.stdin:
    child_pid = os.fork()
    if child_pid == 0:
        signal.setitimer(signal.ITIMER_VIRTUAL, float(line))
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)  # Terminates at once, like SIGKILL.
        os._exit(run_command("-o", "m.fw", "--checkpoint-every", "0.01"))
    print("status", os.waitpid(child_pid, 0)[1], flush=True)
"""


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    make_clicks(20_000, fields=12, largest=3000).write_csv(path)
    return path


def build_train_arguments(data_path, n_epochs):
    """Return the arguments of an SGD run of exactly `n_epochs` epochs."""
    options = f"--solver sgd --effort 0.01 --epochs {n_epochs} --patience {n_epochs} --threads 1"
    return ["train", str(data_path), *options.split()]


def run_with_cpu_limit(fork_server, cpu_seconds):
    """Return the wait status of one run of the fork server."""
    print(cpu_seconds, file=fork_server.stdin, flush=True)
    status_line = next(line for line in fork_server.stdout if line.startswith("status"))
    return int(status_line.split()[1])


def get_log_losses(model):
    return [record["logloss"] for record in model.training["history"]]


def test_killed_runs_leave_valid_files_and_resume_to_the_same_model(data_path, tmp_path):
    model_path = tmp_path / "m.fw"
    checkpoint_path = tmp_path / "m.fw.checkpoint"
    arguments = [*build_train_arguments(data_path, 60), "-q"]
    rng = random.Random(0)
    kill_count = 0
    checkpoint_epochs = set()
    with subprocess.Popen(
        [sys.executable, "-c", FORK_SERVER_SCRIPT, *arguments],
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as fork_server:
        for _ in range(MAX_RUNS):
            kill_count += run_with_cpu_limit(fork_server, rng.uniform(0.02, 0.3)) != 0
            if model_path.exists():
                fieldwise.load(model_path)
            if checkpoint_path.exists():
                metadata = read_tensors(checkpoint_path, FORMAT_VERSION)[0]
                checkpoint_epochs.add(len(metadata["history"]))
            if kill_count >= MIN_KILLS and len(checkpoint_epochs) >= MIN_DISTINCT_CHECKPOINTS:
                break
        assert run_with_cpu_limit(fork_server, 1000) == 0
    assert kill_count >= MIN_KILLS
    assert len(checkpoint_epochs) >= MIN_DISTINCT_CHECKPOINTS

    resumed = fieldwise.load(model_path)
    reference = fieldwise.load(tmp_path / "reference.fw")
    assert_array_equal(resumed.parameters.table, reference.parameters.table)
    assert_array_equal(resumed.parameters.linear, reference.parameters.linear)
    assert get_log_losses(resumed) == get_log_losses(reference)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.fw", "reference.fw"]


def interrupt_training(data_path, model_path, signal_number, *options):
    """Start a long run, and signal it after its second epoch. Return its status and output."""
    arguments = [*build_train_arguments(data_path, 10**6), "-o", model_path, *options]
    with subprocess.Popen(
        [*FIELDWISE_COMMAND, *arguments], stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as trainer:
        next(line for line in trainer.stderr if line.startswith("Epoch  2"))
        trainer.send_signal(signal_number)
        stdout, stderr = trainer.communicate(timeout=60)
    assert "Traceback" not in stderr
    return trainer.returncode, stdout


def test_sigint_saves_the_best_model_so_far(data_path, tmp_path):
    model_path = tmp_path / "m.fw"
    exit_status, stdout = interrupt_training(data_path, model_path, signal.SIGINT)
    assert exit_status == 130
    assert stdout.startswith("Interrupted. ")
    assert fieldwise.evaluate(fieldwise.load(model_path), data_path)["auc"] > 0.6


def simulate_full_disk():
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (FULL_DISK_BYTES, FULL_DISK_BYTES))


def test_a_full_disk_preserves_the_last_checkpoint_and_model(data_path, tmp_path, cli, process):
    model_path = tmp_path / "m.fw"
    checkpoint_path = tmp_path / "m.fw.checkpoint"

    def run_training(n_epochs, *options, **run_options):
        arguments = build_train_arguments(data_path, n_epochs)
        return process(*arguments, "-o", model_path, *options, **run_options)

    cli(*build_train_arguments(data_path, 1), "-o", model_path)
    interrupt_training(data_path, model_path, signal.SIGKILL, "--checkpoint-every", "0")
    expected_model = model_path.read_bytes()
    expected_checkpoint = checkpoint_path.read_bytes()

    for checkpoint_seconds, failing_path in (0, checkpoint_path), (1000, model_path):
        result = run_training(
            5, "--checkpoint-every", checkpoint_seconds, ok=False, preexec_fn=simulate_full_disk
        )
        assert "starts afresh" in result.stderr  # The checkpoint has another --epochs.
        assert f"{failing_path.name}: " in result.stderr.splitlines()[-1]
        assert model_path.read_bytes() == expected_model
        assert checkpoint_path.read_bytes() == expected_checkpoint


def test_a_terminal_shows_a_progress_bar_and_each_epoch(data_path, tmp_path):
    import pty

    controller_fd, terminal_fd = pty.openpty()
    command = [*FIELDWISE_COMMAND, *build_train_arguments(data_path, 30), "-o", tmp_path / "m.fw"]
    output = b""
    deadline = time.monotonic() + 200
    with subprocess.Popen(
        command, stderr=terminal_fd, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(terminal_fd)
        with suppress(OSError):  # Linux raises EIO once the terminal side is closed.
            while time.monotonic() < deadline:
                output += os.read(controller_fd, 1 << 16)
    os.close(controller_fd)
    assert all(text in output for text in (b"%", b"log loss", b"AUC"))
