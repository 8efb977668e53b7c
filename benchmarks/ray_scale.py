"""Time, loss and network traffic by worker count, on a synthetic click log of 39 fields.

    python benchmarks/ray_scale.py --rows 5000000                 # two Ray nodes, a core each
    python benchmarks/ray_scale.py --rows 500000 --simulate 2 8 32

The baselines are one Ray worker, and local training on one thread, which has no Ray overhead.
"""

import argparse
import os
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from fieldwise import distributed
from fieldwise.datasets import ClickLog
from fieldwise.distributed.schedule import count_aggregated_features, count_cycles
from fieldwise.progress import format_table
from fieldwise.system import format_bytes
from fieldwise.training.base.observer import Observer
from fieldwise.training.fit import fit
from fieldwise.training.preparation.memory import estimate_feature_bytes
from fieldwise.training.settings import Settings

SETTINGS = Settings("sgd", n_factors=4, threads=1, effort=0.01)
N_FILES = 10  # Two workers get five whole files each.
VALIDATION_ROWS = 200_000  # As in the workload of speed.py.
WARMUP_ROWS = 20_000  # A short run that compiles the kernels.
LOSS_TOLERANCE = 1.002  # A loss within 0.2% of the baseline's counts as equal to it.
OBJECT_STORE_BYTES = 1 << 30  # For each node. Ray's default assumes one node on the machine.
FLOAT_BYTES = 4
DELTA_HEADER_BYTES = 16  # A feature's delta has these bytes, and one for each factor.

# The assumptions of the projection.
PROJECTED_ROWS = 4e9
PROJECTED_FEATURES = 10_000_000
PROJECTED_MACHINE_COUNTS = 8, 32, 128
NETWORK_BYTES_PER_SECOND = 10e9 / 8


class TimedRun(Observer):
    """Trains a model, and records the time and the validation loss at the end of each epoch."""

    def __init__(self, fit_function, data, validation, settings):
        self.epoch_end_times = []
        self.losses = []
        self.start_time = time.perf_counter()
        self.model = fit_function(data, settings=settings, valid=validation, observer=self)

    def on_settings_chosen(self, choices):
        self.training_start_time = time.perf_counter()

    def on_epoch_end(self, record):
        self.epoch_end_times.append(time.perf_counter())
        self.losses.append(record["logloss"])

    @property
    def best_loss(self):
        return min(self.losses)

    @property
    def epoch_seconds(self):
        times = [self.training_start_time, *self.epoch_end_times]
        return median(end - start for start, end in pairwise(times))

    def count_epochs_to_loss(self, target_loss):
        """Return None if no epoch reached `target_loss`."""
        epochs = (epoch for epoch, loss in enumerate(self.losses, 1) if loss <= target_loss)
        return next(epochs, None)

    def compute_seconds_to_loss(self, target_loss):
        """Return the seconds without and with the reading of the data."""
        end_time = self.epoch_end_times[self.count_epochs_to_loss(target_loss) - 1]
        return end_time - self.training_start_time, end_time - self.start_time


@contextmanager
def start_two_node_cluster():
    from ray.cluster_utils import Cluster

    from fieldwise.distributed.cluster import NO_ACCELERATORS, configure_private_nodes

    cores = sorted(os.sched_getaffinity(0))
    with configure_private_nodes():
        cluster = Cluster()
        try:
            for core in cores[0], cores[-1]:
                os.sched_setaffinity(0, {core})  # The node's processes inherit the affinity.
                cluster.add_node(
                    num_cpus=1, object_store_memory=OBJECT_STORE_BYTES, **NO_ACCELERATORS
                )
            os.sched_setaffinity(0, cores)
            with distributed.connect(cluster.address):
                yield
        finally:
            cluster.shutdown()


def summarize_run(n_workers, run, local_run):
    training = run.model.training
    return {
        "workers": n_workers,
        "best loss": run.best_loss,
        "against no workers": f"{run.best_loss / local_run.best_loss - 1:+.2%}",
        "best epoch": training["best_epoch"],
        "epochs to within 0.2%": run.count_epochs_to_loss(local_run.best_loss * LOSS_TOLERANCE),
        "sent by each": format_bytes(training.get("bytes_proposed", 0)),
        "aggregated": format_bytes(training.get("bytes_mixed", 0)),
    }


def print_summary(local_run, worker_runs):
    """`worker_runs` lists pairs of a worker count and a run."""
    print(local_run.model, "of", format_bytes(local_run.model.parameters.table.nbytes))
    runs = [(0, local_run), *worker_runs]
    print(format_table([summarize_run(n_workers, run, local_run) for n_workers, run in runs]))


def print_speedups(baseline_name, baseline, two_worker_run):
    print(f"\nAgainst {baseline_name}, at {baseline.epoch_seconds:.1f} s an epoch:")
    print(f"An epoch is {baseline.epoch_seconds / two_worker_run.epoch_seconds:.2f} times as fast.")
    common_loss = max(baseline.best_loss, two_worker_run.best_loss)
    for target_loss in baseline.best_loss * LOSS_TOLERANCE, common_loss:
        if two_worker_run.count_epochs_to_loss(target_loss) is None:
            print(f"Two workers did not reach {target_loss:.5f}.")
            continue
        baseline_training, baseline_total = baseline.compute_seconds_to_loss(target_loss)
        training, total = two_worker_run.compute_seconds_to_loss(target_loss)
        print(
            f"Loss {target_loss:.5f} is reached {baseline_training / training:.2f} times as fast, "
            f"or {baseline_total / total:.2f} with reading."
        )


def project_epoch(n_machines, parameters, seconds_per_row, seconds_per_byte):
    """Assume the worst case for traffic: each worker has a delta for each feature that is due."""
    stride = parameters.table.shape[1]
    delta_bytes = stride + DELTA_HEADER_BYTES
    shard_rows = PROJECTED_ROWS / n_machines
    cycle_rounds, n_cycles = count_cycles(int(shard_rows), PROJECTED_FEATURES)
    n_rounds = cycle_rounds * n_cycles
    features_per_period = count_aggregated_features(
        PROJECTED_ROWS * parameters.n_fields / n_rounds, stride
    )
    # Round r aggregates the features whose period divides r. Periods are powers of two, so the
    # longest is r & -r. The last round of a cycle aggregates all features.
    due_counts = [
        min(features_per_period * (r & -r), PROJECTED_FEATURES) for r in range(1, cycle_rounds)
    ]
    round_bytes = (sum(due_counts) + PROJECTED_FEATURES) / cycle_rounds * delta_bytes
    received_bytes = 2 * round_bytes * (1 - 1 / n_machines)
    exchange_seconds = n_rounds * (
        2 * round_bytes * seconds_per_byte + received_bytes / NETWORK_BYTES_PER_SECOND
    )
    model_bytes = PROJECTED_FEATURES * (
        estimate_feature_bytes(parameters.n_fields, parameters.n_factors)
        + FLOAT_BYTES * delta_bytes
    )
    row_bytes = FLOAT_BYTES * (parameters.n_fields + 1)  # An int32 for each field, and the label.
    return {
        "machines": n_machines,
        "rounds": int(n_rounds),
        "received a round": format_bytes(received_bytes),
        "minutes learning": round(shard_rows * seconds_per_row / 60, 1),
        "minutes exchanging": round(exchange_seconds / 60, 1),
        "memory": format_bytes(model_bytes + cycle_rounds * round_bytes),
        "disk": format_bytes(shard_rows * row_bytes),
    }


def print_projection(local_run, two_worker_run, n_rows):
    model = two_worker_run.model
    epoch_overhead = max(two_worker_run.epoch_seconds - local_run.epoch_seconds / 2, 0)
    round_overhead = epoch_overhead / model.training["rounds_per_epoch"]
    round_bytes = model.training["bytes_proposed"] + model.training["bytes_mixed"]
    records = [
        project_epoch(
            n_machines,
            model.parameters,
            seconds_per_row=local_run.epoch_seconds / n_rows,
            seconds_per_byte=round_overhead / round_bytes,
        )
        for n_machines in PROJECTED_MACHINE_COUNTS
    ]
    print(
        f"\nProjection: an epoch of {PROJECTED_ROWS:,.0f} rows with {PROJECTED_FEATURES:,} "
        "features,\nfor each machine, with one core and a 10 Gbit/s link"
    )
    print(format_table(records))


def benchmark_simulation(directory, validation, worker_counts):
    local_run = TimedRun(fit, directory, validation, SETTINGS)
    worker_runs = []
    for n_workers in worker_counts:
        simulate = partial(distributed.simulate, workers=n_workers)
        worker_runs.append((n_workers, TimedRun(simulate, directory, validation, SETTINGS)))
    print_summary(local_run, worker_runs)


def benchmark_cluster(directory, validation, n_rows, max_epochs):
    settings = replace(SETTINGS, max_epochs=max_epochs, patience=1)
    fit_on_one_worker = partial(distributed.fit, workers=1)
    fit_on_two_workers = partial(distributed.fit, workers=2)
    with start_two_node_cluster():
        fit_on_two_workers(validation[:WARMUP_ROWS], settings=replace(settings, max_epochs=1))
        two_worker_run = TimedRun(fit_on_two_workers, directory, validation, settings)
        one_worker_run = TimedRun(fit_on_one_worker, directory, validation, settings)
    local_run = TimedRun(fit, directory, validation, settings)
    print_summary(local_run, [(1, one_worker_run), (2, two_worker_run)])
    print_speedups("one worker", one_worker_run, two_worker_run)
    print_speedups("one thread", local_run, two_worker_run)
    print_projection(local_run, two_worker_run, n_rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--epochs", type=int, default=3, help="the epoch limit of a timed run")
    parser.add_argument("--simulate", type=int, nargs="+", metavar="WORKERS")
    args = parser.parse_args()
    click_log = ClickLog()
    with tempfile.TemporaryDirectory() as directory:
        for index in range(N_FILES):
            path = Path(directory, f"{index}.parquet")
            click_log.sample(args.rows // N_FILES).write_parquet(path)
        validation = click_log.sample(VALIDATION_ROWS)
        if args.simulate:
            benchmark_simulation(directory, validation, args.simulate)
        else:
            benchmark_cluster(directory, validation, args.rows, args.epochs)


if __name__ == "__main__":
    main()
