"""Write the benchmark workload, and run fieldwise and each peer on it in a subprocess."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from fieldwise.datasets import ClickLog, LibffmWriter

FIELDWISE_COMMAND = [sys.executable, "-m", "fieldwise"]
FIELDWISE_MODEL = "fieldwise.model"
LIBFFM_MODEL = "libffm.model"
VALIDATION_DIVISOR = 5  # One validation row for this many training rows.
MAX_VALIDATION_ROWS = 200_000  # Bounds the time of validation in large workloads.
WRITE_CHUNK_ROWS = 250_000  # Bounds the memory that generating a workload takes.
MAX_PEER_EPOCHS = 50  # The limit of a peer that stops early.
NO_SEARCH_EFFORT = 0.01  # Too low for a hyperparameter search.
ERROR_TAIL_CHARACTERS = 1000  # Of a failed command's output: its end has the cause.
ANSI_COLOR = re.compile(r"\x1b\[[0-9;]*m")

XLEARN_SCRIPT = """
import sys, xlearn
train_path, validation_path, n_factors, threads, epochs = sys.argv[1:]
model = xlearn.create_ffm()
model.setTrain(train_path)
if validation_path:
    model.setValidate(validation_path)
settings = {"task": "binary", "k": int(n_factors), "nthread": int(threads), "epoch": int(epochs)}
model.fit(settings, "xlearn.model" if validation_path else "none")
"""
# A child inherits its parent's peak memory, so a small process launches the measured one.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys
exit_status = subprocess.call(sys.argv[1:])
print("\\npeak", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(exit_status)
"""


@dataclass(frozen=True)
class Measurement:
    seconds: float  # The wall time of the whole command.
    peak_megabytes: float  # Resident memory.
    stdout: str = ""
    epoch_seconds: tuple[float, ...] = ()  # The training time of each epoch.
    validation_losses: tuple[float, ...] = ()  # After each epoch.

    @property
    def median_epoch_seconds(self) -> float:
        return median(self.epoch_seconds)


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--libffm", type=Path, help="the directory of ffm-train and ffm-predict")
    parser.add_argument(
        "--peers", default=sys.executable, help="a Python interpreter that has xlearn installed"
    )
    parser.add_argument(
        "--folder", dest="cache_directory", type=Path, help="cache the workloads in this directory"
    )
    parser.add_argument("--seed", type=int, default=0)


def write_workload(parent: Path, n_rows: int, n_fields: int, n_list_fields: int, seed: int) -> Path:
    """Return a directory with train.ffm and valid.ffm, which are written unless they are cached."""
    directory = parent / f"clicks-{n_rows}-{n_fields}-{n_list_fields}-{seed}"
    completion_marker = directory / "done"
    if completion_marker.exists():
        return directory
    directory.mkdir(parents=True, exist_ok=True)
    click_log = ClickLog(n_fields, seed, lists=n_list_fields)
    writer = LibffmWriter(click_log)
    n_validation_rows = min(n_rows // VALIDATION_DIVISOR, MAX_VALIDATION_ROWS)
    for name, row_count in ("train.ffm", n_rows), ("valid.ffm", n_validation_rows):
        with (directory / name).open("wb") as file:
            for start in range(0, row_count, WRITE_CHUNK_ROWS):
                writer.write(click_log.sample(min(WRITE_CHUNK_ROWS, row_count - start)), file)
    completion_marker.touch()
    return directory


def measure_command(command: list, directory: Path) -> Measurement:
    for cache_path in directory.glob("*.bin"):  # The peers' caches of parsed text.
        cache_path.unlink()
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-S", "-c", LAUNCHER_SCRIPT, *map(str, command)],
        cwd=directory,
        env={"USER": "benchmark", **os.environ},
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - start
    if process.returncode:
        tails = (stream[-ERROR_TAIL_CHARACTERS:] for stream in (process.stdout, process.stderr))
        sys.exit(f"{command[0]} exited with status {process.returncode}:\n{''.join(tails)}")
    stdout = ANSI_COLOR.sub("", process.stdout)
    peak_kilobytes = int(stdout.split()[-1])
    return Measurement(seconds, peak_kilobytes / 1024, stdout)


def run_fieldwise(directory: Path, threads: int, *options: object) -> Measurement:
    command = [*FIELDWISE_COMMAND, "train", "train.ffm", "--valid", "valid.ffm"]
    command += ["-o", FIELDWISE_MODEL, "--threads", threads, *options]
    measurement = measure_command(command, directory)
    info_command = [*FIELDWISE_COMMAND, "info", FIELDWISE_MODEL, "--json"]
    info = subprocess.run(info_command, cwd=directory, capture_output=True, check=True)
    history = json.loads(info.stdout)["history"]
    return replace(
        measurement,
        epoch_seconds=tuple(record["seconds"] for record in history),
        validation_losses=tuple(record["logloss"] for record in history),
    )


def run_fieldwise_epochs(
    directory: Path, threads: int, n_factors: int, epochs: int, min_count: int | None = None
) -> Measurement:
    """Run a fixed number of SGD epochs, with no hyperparameter search."""
    options = ["--solver", "sgd", "--factors", n_factors, "--effort", NO_SEARCH_EFFORT]
    options += ["--epochs", epochs, "--patience", epochs]
    if min_count is not None:
        options += ["--min-count", min_count]
    return run_fieldwise(directory, threads, *options)


def run_libffm(
    libffm_directory: Path, directory: Path, threads: int, n_factors: int, epochs: int | None = None
) -> Measurement:
    """Without `epochs`, libffm validates and stops early."""
    command = [libffm_directory.resolve() / "ffm-train", "-s", threads, "-k", n_factors]
    if epochs:
        command += ["-t", epochs, "train.ffm", os.devnull]
    else:
        command += ["-p", "valid.ffm", "--auto-stop", "-t", MAX_PEER_EPOCHS]
        command += ["train.ffm", LIBFFM_MODEL]
    measurement = measure_command(command, directory)
    # The columns are the epoch, the training loss, the validation loss if any, and the total time.
    lines = measurement.stdout.splitlines()
    epoch_lines = [line.split() for line in lines if re.match(r" *\d+ +0\.", line)]
    n_columns = 3 if epochs else 4
    total_seconds = [float(line[-1]) for line in epoch_lines if len(line) == n_columns]
    # The total is rounded to 0.1 s, so only the mean time of short epochs is known.
    mean_seconds = total_seconds[-1] / len(total_seconds)
    return replace(
        measurement,
        epoch_seconds=(mean_seconds,) * len(total_seconds),
        validation_losses=() if epochs else tuple(float(line[2]) for line in epoch_lines),
    )


def run_xlearn(
    python: str, directory: Path, threads: int, n_factors: int, epochs: int | None = None
) -> Measurement:
    """Without `epochs`, xLearn validates and stops early, and epoch times include validation."""
    validation_path = "" if epochs else "valid.ffm"
    arguments = ["train.ffm", validation_path, n_factors, threads, epochs or MAX_PEER_EPOCHS]
    measurement = measure_command([python, "-c", XLEARN_SCRIPT, *arguments], directory)
    epoch_lines = [line.split() for line in re.findall(r"\[ *\d+% *\] +(\d.*)", measurement.stdout)]
    mean_seconds = sum(float(line[-1]) for line in epoch_lines) / len(epoch_lines)
    return replace(
        measurement,
        epoch_seconds=(mean_seconds,) * len(epoch_lines),
        validation_losses=() if epochs else tuple(float(line[2]) for line in epoch_lines),
    )


def has_module(python: str, name: str) -> bool:
    return subprocess.run([python, "-c", f"import {name}"], capture_output=True).returncode == 0
