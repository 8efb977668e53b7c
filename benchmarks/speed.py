"""Compare fieldwise, libffm and xLearn on one synthetic click log.

    python benchmarks/speed.py --libffm DIRECTORY [--peers PYTHON] [--rows N] [--threads 1 2]

A peer that is not installed is skipped. Compare the ratios within a run, not seconds between runs.
"""

import argparse
import math
import tempfile
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from contenders import (
    FIELDWISE_COMMAND,
    FIELDWISE_MODEL,
    LIBFFM_MODEL,
    Measurement,
    add_common_arguments,
    has_module,
    measure_command,
    run_fieldwise,
    run_fieldwise_epochs,
    run_libffm,
    run_xlearn,
    write_workload,
)

from fieldwise.progress import format_table

PEER_EPOCHS = 2  # For a peer's run that measures only the time of an epoch.
UNFOLDED_EPOCHS = 3  # For the run with `min_count=1`, in which no rare value is folded.


def build_record(name: str, value: float, ratio: float | None, peers: dict[str, float]) -> dict:
    return {"measure": name, "fieldwise": float(f"{value:.5g}"), "ratio": ratio, **peers}


def compare_seconds(name: str, seconds: float, peers: dict[str, float]) -> dict:
    """Return a record whose ratio is the speedup over the fastest peer."""
    best = min(peers.values(), default=None)
    return build_record(name, seconds, best and round(best / seconds, 2), peers)


def compare_values(name: str, value: float, peers: dict[str, float]) -> dict:
    """Return a record whose ratio is `value` as a fraction of the lowest value of a peer."""
    best = min(peers.values(), default=None)
    return build_record(name, value, best and round(value / best, 3), peers)


def compute_seconds_to_loss(run: Measurement, target_loss: float) -> float:
    epochs = zip(accumulate(run.epoch_seconds), run.validation_losses, strict=True)
    return next((seconds for seconds, loss in epochs if loss <= target_loss), math.inf)


def get_file_megabytes(path: Path) -> float:
    return path.stat().st_size / 1e6


def compare_training(
    suffix: str,
    default_run: Measurement,
    unfolded_run: Measurement,
    peer_epoch_seconds: dict[str, float],
    peer_runs: dict[str, Measurement],
) -> Iterator[dict]:
    """`peer_runs` has only the peers that trained until early stopping."""
    seconds = {peer: run.seconds for peer, run in peer_runs.items()}
    megabytes = {peer: run.peak_megabytes for peer, run in peer_runs.items()}
    losses = {peer: min(run.validation_losses) for peer, run in peer_runs.items()}
    for name, run in ("epoch (s)", default_run), ("epoch, not folded (s)", unfolded_run):
        yield compare_seconds(name + suffix, run.median_epoch_seconds, peer_epoch_seconds)
    yield compare_seconds(f"train command (s){suffix}", default_run.seconds, seconds)
    yield compare_values(f"peak memory (MB){suffix}", default_run.peak_megabytes, megabytes)
    for name, run in ("best loss", default_run), ("best loss, not folded", unfolded_run):
        yield compare_values(name + suffix, min(run.validation_losses), losses)
    if libffm_run := peer_runs.get("libffm"):
        best_epoch = libffm_run.validation_losses.index(losses["libffm"]) + 1
        yield compare_seconds(
            f"to libffm's best loss (s){suffix}",
            compute_seconds_to_loss(default_run, losses["libffm"]),
            {"libffm": libffm_run.median_epoch_seconds * best_epoch},
        )


def run_benchmarks(args: argparse.Namespace, directory: Path) -> Iterator[dict]:
    n_factors = args.factors
    max_threads = max(args.threads)
    has_xlearn = has_module(args.peers, "xlearn")
    # Compile the kernels and fill the page cache.
    run_fieldwise_epochs(directory, max_threads, n_factors, epochs=1)

    for threads in args.threads:
        peer_epoch_seconds = {}
        peer_runs = {}
        if args.libffm:
            epochs = PEER_EPOCHS if args.brief and threads != max_threads else None
            libffm_run = run_libffm(args.libffm, directory, threads, n_factors, epochs)
            peer_epoch_seconds["libffm"] = libffm_run.median_epoch_seconds
            if epochs is None:
                peer_runs["libffm"] = libffm_run

        default_run = run_fieldwise(directory, threads, "--factors", n_factors)
        default_megabytes = get_file_megabytes(directory / FIELDWISE_MODEL)
        predict_arguments = [FIELDWISE_MODEL, "train.ffm", "-o", "out", "--threads", threads]
        predict_run = measure_command(
            [*FIELDWISE_COMMAND, "predict", *predict_arguments], directory
        )
        unfolded_run = run_fieldwise_epochs(
            directory, threads, n_factors, UNFOLDED_EPOCHS, min_count=1
        )
        unfolded_megabytes = get_file_megabytes(directory / FIELDWISE_MODEL)

        if has_xlearn:
            xlearn_run = run_xlearn(args.peers, directory, threads, n_factors, PEER_EPOCHS)
            peer_epoch_seconds["xLearn"] = xlearn_run.median_epoch_seconds
            if threads == max_threads and not args.brief:
                peer_runs["xLearn"] = run_xlearn(args.peers, directory, threads, n_factors)

        suffix = f", {threads} threads" if threads > 1 else f", {threads} thread"
        yield from compare_training(
            suffix, default_run, unfolded_run, peer_epoch_seconds, peer_runs
        )

    if args.libffm:  # These compare the runs with the last thread count.
        command = [args.libffm.resolve() / "ffm-predict", "train.ffm", LIBFFM_MODEL, "out"]
        seconds = {"libffm": measure_command(command, directory).seconds}
        megabytes = {"libffm": get_file_megabytes(directory / LIBFFM_MODEL)}
        yield compare_seconds(f"predict command (s){suffix}", predict_run.seconds, seconds)
        yield compare_values("model file (MB)", default_megabytes, megabytes)
        yield compare_values("model file, not folded (MB)", unfolded_megabytes, megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_common_arguments(parser)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--fields", type=int, default=39)
    parser.add_argument("--factors", type=int, default=4)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument(
        "--brief", action="store_true", help="of the peers, run only libffm to early stopping, once"
    )
    args = parser.parse_args()
    records = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        parent = args.cache_directory or Path(temporary_directory)
        directory = write_workload(parent, args.rows, args.fields, n_list_fields=0, seed=args.seed)
        for record in run_benchmarks(args, directory):
            _header, line = format_table([record]).splitlines()
            print(line, flush=True)
            records.append(record)
    print("\n" + format_table(records))


if __name__ == "__main__":
    main()
