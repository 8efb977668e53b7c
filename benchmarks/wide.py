"""Epoch times compared with the peers', varying one parameter at a time from 39 fields and k = 4.

    python benchmarks/wide.py --libffm DIRECTORY [--peers PYTHON] [--rows N] [--chart FILE]

fieldwise runs twice: with its defaults, and with no rare value folded, which trains as many factors
as the peers do. For the sampler, one chain's sweep over the rows counts as an epoch.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from contenders import (
    add_common_arguments,
    has_module,
    run_fieldwise_epochs,
    run_libffm,
    run_xlearn,
    write_workload,
)

from fieldwise import FFMClassifier
from fieldwise.datasets import make_clicks
from fieldwise.progress import format_table

BASE_FIELDS = 39  # As in the workload of speed.py.
BASE_FACTORS = 4  # Likewise.
CASES = {
    "base": {},
    "2 fields": {"n_fields": 2},
    "10 fields": {"n_fields": 10},
    "100 fields": {"n_fields": 100},
    "k = 10": {"n_factors": 10},
    "k = 32": {"n_factors": 32},
    "multi-valued": {"n_list_fields": 10},
    "estimator": {"solver": "sgd"},
    "sampler, 10k rows": {"solver": "bayes", "n_rows": 10_000},
    "10k rows": {"n_rows": 10_000},
    "10M rows": {"n_rows": 10_000_000},
}
RUN_COST = 1e9  # In field pairs of 4 factors: makes a run long enough for the peers' coarse timers.
ROW_OVERHEAD_FIELDS = 6  # Represents the fixed cost of a row in that estimate.
MAX_EPOCHS = 50  # Bounds the run time of the smallest cases.
MIN_FIELDWISE_EPOCHS = 2  # So that the first epoch is not the only one measured.
MAX_MODERN_FM_ROWS = 10_000  # modern-fm is too slow for the larger cases.
BAR_HEIGHT = 0.4  # Two bars and a gap fit in each case's unit of height.
BAR_COLORS = {"ratio": "#2a6fb0", "ratio, not folded": "#a9c6e3"}

# The difference between 4 epochs and 1 excludes the setup time.
MODERN_FM_SCRIPT = """
import sys, time, numpy as np, scipy.sparse as sparse
from modern_fm import FFMClassifier
lines = [line.split() for line in open("train.ffm")]
entries = np.array([token.split(":") for line in lines for token in line[1:]], float)
features = entries[:, 1].astype(int)
offsets = np.cumsum([0] + [len(line) - 1 for line in lines])
X = sparse.csr_matrix((entries[:, 2], features, offsets))
feature_fields = np.zeros(features.max() + 1, int)
feature_fields[features] = entries[:, 0]
def time_fit(epochs):
    start = time.perf_counter()
    model = FFMClassifier(n_factors=int(sys.argv[1]), max_iter=epochs, n_jobs=int(sys.argv[2]))
    model.fit(X, [int(line[0]) for line in lines], field_ids=feature_fields)
    return time.perf_counter() - start
print((time_fit(4) - time_fit(1)) / 3)
"""


def choose_epoch_count(n_rows: int, n_fields: int, n_factors: int) -> int:
    epoch_cost = n_rows * (n_fields + ROW_OVERHEAD_FIELDS) ** 2 * n_factors / BASE_FACTORS
    return min(max(round(RUN_COST / epoch_cost), 1), MAX_EPOCHS)


def time_estimator_epoch(
    args: argparse.Namespace, n_rows: int, solver: str, min_count: int | None
) -> float:
    """Time an epoch of `FFMClassifier` on a pandas frame, with no validation rows."""
    table = make_clicks(n_rows, seed=args.seed).to_pandas()
    classifier = FFMClassifier(
        solver=solver,
        n_factors=BASE_FACTORS,
        n_jobs=args.threads,
        min_count=min_count,
        validation_fraction=0,
    )
    training = classifier.fit(table.drop(columns="label"), table["label"]).model_.training
    passes_per_epoch = training.get("sweeps_per_epoch", 1) * training.get("chains", 1)
    return median(record["seconds"] for record in training["history"]) / passes_per_epoch


def time_peer_epochs(
    args: argparse.Namespace, directory: Path, n_rows: int, n_factors: int, epochs: int
) -> dict[str, float]:
    seconds = {}
    if args.libffm:
        run = run_libffm(args.libffm, directory, args.threads, n_factors, epochs)
        seconds["libffm"] = run.median_epoch_seconds
    if has_module(args.peers, "xlearn"):
        run = run_xlearn(args.peers, directory, args.threads, n_factors, epochs)
        seconds["xLearn"] = run.median_epoch_seconds
    if n_rows <= MAX_MODERN_FM_ROWS and has_module(args.peers, "modern_fm"):
        command = [args.peers, "-c", MODERN_FM_SCRIPT, str(n_factors), str(args.threads)]
        process = subprocess.run(command, cwd=directory, capture_output=True, check=True)
        seconds["modern-fm"] = float(process.stdout)
    return seconds


def run_case(
    args: argparse.Namespace,
    parent: Path,
    n_rows: int,
    n_fields: int = BASE_FIELDS,
    n_factors: int = BASE_FACTORS,
    n_list_fields: int = 0,
    solver: str | None = None,
) -> dict:
    """With a `solver`, time the estimator. Otherwise, time the `train` command."""
    directory = write_workload(parent, n_rows, n_fields, n_list_fields, args.seed)
    epochs = choose_epoch_count(n_rows, n_fields, n_factors)

    def time_fieldwise_epoch(min_count: int | None) -> float:
        if solver:
            return time_estimator_epoch(args, n_rows, solver, min_count)
        n_epochs = max(epochs, MIN_FIELDWISE_EPOCHS)
        run = run_fieldwise_epochs(directory, args.threads, n_factors, n_epochs, min_count)
        return run.median_epoch_seconds

    default_seconds = time_fieldwise_epoch(min_count=None)
    unfolded_seconds = time_fieldwise_epoch(min_count=1)
    peer_seconds = time_peer_epochs(args, directory, n_rows, n_factors, epochs)
    all_seconds = {"fieldwise": default_seconds, "not folded": unfolded_seconds, **peer_seconds}
    record = {name: float(f"{seconds:.3g}") for name, seconds in all_seconds.items()}
    for name, seconds in ("ratio", default_seconds), ("ratio, not folded", unfolded_seconds):
        record[name] = round(min(peer_seconds.values()) / seconds, 1) if peer_seconds else None
    return record


def draw_chart(records: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.45 * len(records) + 1), layout="constrained")
    axes = figure.subplots()
    case_positions = np.arange(len(records))
    for index, (name, color) in enumerate(BAR_COLORS.items()):
        positions = case_positions + BAR_HEIGHT * (index - 0.5)
        bars = axes.barh(positions, [record[name] for record in records], BAR_HEIGHT, color=color)
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    axes.set_yticks(case_positions, [record["case"] for record in records])
    figure.legend(
        ["Defaults", "No value folded"], loc="outside upper right", ncols=2, frameon=False
    )
    axes.axvline(1, color="0.3", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("Epoch speed, as a multiple of the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_common_arguments(parser)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    records = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        parent = args.cache_directory or Path(temporary_directory)
        for name in args.cases:
            parameters = {"n_rows": args.rows} | CASES[name]
            record = {"case": name} | run_case(args, parent, **parameters)
            print(record, flush=True)
            records.append(record)
    print("\n" + format_table(records))
    if args.chart:
        draw_chart(records, args.chart)


if __name__ == "__main__":
    main()
