"""Test log loss on several data sets, compared with that of the peers.

    python benchmarks/accuracy.py DIRECTORY [--modes default sgd no-valid] [--myfm PYTHON]
    python benchmarks/accuracy.py --large DIRECTORY [--jobs NAME ...] [--peers PYTHON]

DIRECTORY contains NAME.parquet files with a 0/1 column `label`, and optionally the peers' results
in baselines.json. Each seed splits the rows 80/10/10 into training, validation and test rows.
With --myfm, one split is also timed against that interpreter's myfm, on one thread each.

With --large, the jobs of large_sets.py are timed on one thread, beside LightGBM if the
interpreter --peers has it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import scipy.sparse
from large_sets import JOBS, measure_job
from sklearn.metrics import log_loss, roc_auc_score

from fieldwise import FFMClassifier, FFMRegressor
from fieldwise.data.readers.frames import FrameSource
from fieldwise.datasets import load_movielens
from fieldwise.progress import format_table

MODE_PARAMETERS = {"default": {}, "sgd": {"solver": "sgd"}, "no-valid": {}}
SPLIT_FRACTIONS = 0.8, 0.9  # Where the training rows and the validation rows end.
MYFM_SCRIPT = """
import sys, time, myfm, numpy as np, scipy.sparse as sparse
train, test = (sparse.load_npz(f"{sys.argv[1]}/{name}.npz") for name in ("train", "test"))
task = np.load(f"{sys.argv[1]}/task.npz")
model_class = myfm.MyFMClassifier if task["is_binary"] else myfm.MyFMRegressor
model = model_class(rank=10, random_seed=0)
start = time.perf_counter()
field_sizes = task["field_sizes"].tolist()
model.fit(train, task["train_labels"], group_shapes=field_sizes, n_iter=200, n_kept_samples=180)
seconds = time.perf_counter() - start
print(seconds, np.sqrt(np.mean((model.predict(test) - task["test_labels"]) ** 2.0)))
"""


class MyfmResult(NamedTuple):
    seconds: float
    rmse: float


def split_rows(table: pl.DataFrame, seed: int) -> list[pl.DataFrame]:
    """Return the training, validation and test rows."""
    permutation = np.random.RandomState(seed).permutation(len(table))
    boundaries = [int(fraction * len(table)) for fraction in SPLIT_FRACTIONS]
    return [table[indices] for indices in np.split(permutation, boundaries)]


def fit_estimator(estimator, train: pl.DataFrame, validation: pl.DataFrame | None = None):
    options = {}
    if validation is not None:
        options = {"X_val": validation.drop("label"), "y_val": validation["label"]}
    return estimator.fit(train.drop("label"), train["label"], **options)


def encode_one_hot(encoder, table: pl.DataFrame) -> scipy.sparse.csr_matrix:
    rows = encoder.encode(FrameSource(table).read_batch(0, len(table))).to_sparse().arrays
    return scipy.sparse.csr_matrix(
        (rows.values.astype(float), rows.features, rows.offsets),
        shape=(len(table), encoder.n_features),
    )


def run_myfm(python: str, train: pl.DataFrame, test: pl.DataFrame, is_binary: bool) -> MyfmResult:
    """Run myfm on one-hot rows, with a separate prior for each column."""
    estimator_class = FFMClassifier if is_binary else FFMRegressor
    estimator = estimator_class(family="linear", min_count=1, max_epochs=1)
    encoder = fit_estimator(estimator, train).model_.encoder
    with tempfile.TemporaryDirectory() as directory:
        scipy.sparse.save_npz(f"{directory}/train.npz", encode_one_hot(encoder, train))
        scipy.sparse.save_npz(f"{directory}/test.npz", encode_one_hot(encoder, test))
        np.savez(
            f"{directory}/task.npz",
            field_sizes=np.diff(encoder.field_bounds),
            is_binary=is_binary,
            train_labels=train["label"].to_numpy(),
            test_labels=test["label"].to_numpy(),
        )
        process = subprocess.run(
            [python, "-c", MYFM_SCRIPT, directory], capture_output=True, text=True, check=True
        )
    return MyfmResult(*map(float, process.stdout.split()[-2:]))


def measure_accuracy(table: pl.DataFrame, modes: list[str], n_seeds: int) -> dict:
    """Return the mean test log loss of each mode, and the mean AUC of the default mode."""
    record = {}
    for mode in modes:
        metrics = []
        for seed in range(n_seeds):
            train, validation, test = split_rows(table, seed)
            classifier = FFMClassifier(**MODE_PARAMETERS[mode])
            fit_estimator(classifier, train, None if mode == "no-valid" else validation)
            predictions = classifier.predict_proba(test)[:, 1]
            labels = test["label"]
            metrics.append((log_loss(labels, predictions), roc_auc_score(labels, predictions)))
        mean_loss, mean_auc = np.mean(metrics, axis=0).round(4).tolist()
        record[mode] = mean_loss
        if mode == "default":
            record["AUC"] = mean_auc
    return record


def measure_fit_time(table: pl.DataFrame, myfm_python: str) -> dict:
    train, validation, test = split_rows(table, seed=0)
    myfm_seconds = run_myfm(myfm_python, train, test, is_binary=True).seconds
    start = time.perf_counter()
    fit_estimator(FFMClassifier(n_jobs=1), train, validation)
    seconds = time.perf_counter() - start
    return {
        "fieldwise seconds": round(seconds, 1),
        "myfm seconds": round(myfm_seconds, 1),
        "ratio": round(seconds / myfm_seconds, 2),
    }


def measure_rating_rmse(directory: Path, myfm_python: str | None, n_seeds: int) -> dict:
    table = load_movielens(directory).select("user_id", "item_id", label="rating")
    results = []
    for seed in range(n_seeds):
        train, validation, test = split_rows(table, seed)
        predictions = fit_estimator(FFMRegressor(), train, validation).predict(test)
        rmse = np.sqrt(np.mean((predictions - test["label"].to_numpy()) ** 2))
        myfm_rmse = np.nan
        if myfm_python:
            myfm_rmse = run_myfm(myfm_python, train, test, is_binary=False).rmse
        results.append((rmse, myfm_rmse))
    mean_rmse, mean_myfm_rmse = np.mean(results, axis=0).round(4).tolist()
    return {"fieldwise RMSE": mean_rmse, "myfm RMSE": mean_myfm_rmse}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--peers", metavar="PYTHON", default=sys.executable)
    parser.add_argument("--modes", nargs="*", choices=list(MODE_PARAMETERS), default=["default"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--myfm", metavar="PYTHON")
    parser.add_argument("--ratings", type=Path, help="MovieLens 100K, for the regressor's RMSE")
    args = parser.parse_args()

    if args.large:
        records = [
            measure_job(args.directory, name, args.peers, "no-valid" in args.modes)
            for name in args.jobs
        ]
        print(format_table(records))
        return
    baselines_path = args.directory / "baselines.json"
    baselines = json.loads(baselines_path.read_text()) if baselines_path.exists() else {}
    records = []
    for path in sorted(args.directory.glob("*.parquet")):
        table = pl.read_parquet(path)
        record = {"set": path.stem, **measure_accuracy(table, args.modes, args.seeds)}
        if args.modes:
            for peer, metrics in baselines.get(path.stem, {}).items():
                record[peer] = round(metrics["logloss"], 4)
        if args.myfm:
            record |= measure_fit_time(table, args.myfm)
        records.append(record)
    if records:
        print(format_table(records))
    if args.ratings:
        print(format_table([measure_rating_rmse(args.ratings, args.myfm, args.seeds)]))


if __name__ == "__main__":
    main()
