"""Fit fieldwise and LightGBM on large tables, each in a new process and on one thread.

A table is a Parquet file with a column `part` of train, valid or test. `accuracy.py --large` calls
this script, as `large_sets.py TOOL DIRECTORY JOB`, and reads the JSON that it prints.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from sklearn.metrics import log_loss, mean_tweedie_deviance

PARTS = "train", "valid", "test"
TIME_SPLIT_FRACTIONS = 0.8, 0.9  # Where the training rows and the validation rows end.
LIGHTGBM_MAX_ROUNDS = 600
LIGHTGBM_STOPPING_ROUNDS = 30
LARGE_TREES = {"learning_rate": 0.1, "num_leaves": 127}
SMALL_TREES = {
    "learning_rate": 0.05,
    "num_leaves": 31,
    "min_data_in_leaf": 100,
}
WARM_UP_ROWS = 8000  # Enough for a fit to load the kernels of the search.


class CountLoss(NamedTuple):
    name: str  # The same in both tools.
    power: float
    label: str
    exposure: str
    other_label: str  # A column to drop.


class Job(NamedTuple):
    table_name: str
    categories: str | None  # LightGBM's categorical columns besides text, or None for all columns.
    tree_parameters: dict
    splits_by_time: bool = False  # Ignore `part`, and split the rows in file order.
    count_loss: CountLoss | None = None  # By default, the loss is the log loss of `label`.


JOBS = {
    "frappe_x1": Job("frappe_x1", None, LARGE_TREES),
    "ml1m": Job("ml1m", "user_id movie_id occupation", LARGE_TREES),
    "flights": Job("flights", "day_index", LARGE_TREES),
    "flights_later": Job("flights", "", LARGE_TREES, splits_by_time=True),
    "news_slates": Job("news_slates", "device_type", SMALL_TREES),
    "late": Job(
        "route_days",
        "day_index",
        LARGE_TREES,
        count_loss=CountLoss("poisson", 1.0, "late", "flights", "minutes"),
    ),
    "minutes": Job(
        "route_days",
        "day_index",
        LARGE_TREES,
        count_loss=CountLoss("tweedie", 1.5, "minutes", "flights", "late"),
    ),
}


def read_table(directory: Path, job: Job) -> pl.DataFrame:
    table = pl.read_parquet(directory / f"{job.table_name}.parquet")
    if job.splits_by_time:
        part_indices = np.digitize(np.arange(len(table)) / len(table), TIME_SPLIT_FRACTIONS)
        table = table.with_columns(part=pl.Series(PARTS)[part_indices])
    if job.count_loss:
        table = table.drop(job.count_loss.other_label).rename({job.count_loss.label: "label"})
    return table.drop("impression_id", strict=False)


def compute_loss(job: Job, labels: np.ndarray, predictions: np.ndarray) -> float:
    if job.count_loss:
        return mean_tweedie_deviance(labels, predictions, power=job.count_loss.power)
    return log_loss(labels, predictions)


def split_table(table: pl.DataFrame) -> list[tuple[pl.DataFrame, np.ndarray]]:
    parts = [table.filter(part=part) for part in PARTS]
    return [(part.drop("part", "label"), part["label"].to_numpy()) for part in parts]


def create_estimator(job: Job, **parameters):
    from fieldwise import FFMClassifier, FFMRegressor

    if not (loss := job.count_loss):
        return FFMClassifier(n_jobs=1, **parameters)
    return FFMRegressor(
        loss=loss.name, power=loss.power, exposure=loss.exposure, n_jobs=1, **parameters
    )


def run_fieldwise(table: pl.DataFrame, job: Job, uses_validation_rows: bool) -> dict:
    (X, y), (X_val, y_val), (X_test, y_test) = split_table(table)
    create_estimator(job, max_epochs=1).fit(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS])
    options = {"X_val": X_val, "y_val": y_val} if uses_validation_rows else {}
    start = time.perf_counter()
    model = create_estimator(job).fit(X, y, **options).model_
    seconds = time.perf_counter() - start
    return {
        "loss": compute_loss(job, y_test, model.predict(X_test)),
        "seconds": seconds,
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000,
        "model MB": len(model.to_bytes()) / 1e6,
        "solver": model.training["solver"],
        "k": model.parameters.n_factors,
        "fields": model.encoder.n_fields,
        "crosses": len(model.encoder.crosses),
    }


def build_tree_features(table: pl.DataFrame, job: Job) -> tuple[pl.DataFrame, list[str]]:
    """Return numeric columns, and the names of those that are categories."""
    schema = table.drop("part", "label").schema
    categories = list(schema) if job.categories is None else job.categories.split()
    for name, dtype in schema.items():
        column = pl.col(name)
        if dtype == pl.String:
            categories.append(name)
        elif dtype == pl.List:
            items = sorted(table[name].explode().drop_nulls().unique())
            table = table.with_columns(column.list.contains(x).alias(x) for x in items).drop(name)
        elif dtype.is_temporal():
            seconds = column.dt.epoch("s")
            table = table.with_columns(weekday=column.dt.weekday(), minute=seconds // 60 % 1440)
            if job.splits_by_time:  # The test rows' days do not occur in training.
                table = table.drop(name)
            else:
                table = table.with_columns(seconds, day_index=seconds // 86_400)
    return table.with_columns(pl.col(categories).rank("dense")), categories


def run_lightgbm(table: pl.DataFrame, job: Job) -> dict:
    import lightgbm

    table, categories = build_tree_features(table, job)
    *parts, (X_test, y_test) = split_table(table)
    loss = job.count_loss

    def compute_offsets(X: pl.DataFrame) -> np.ndarray | None:
        return np.log(X[loss.exposure].to_numpy()) if loss else None

    start = time.perf_counter()
    training, validation = (
        lightgbm.Dataset(
            X.to_pandas(), y, init_score=compute_offsets(X), categorical_feature=categories
        )
        for X, y in parts
    )
    objective = (
        {"objective": loss.name, "tweedie_variance_power": loss.power}
        if loss
        else {"objective": "binary"}
    )
    booster = lightgbm.train(
        {**objective, "num_threads": 1, "verbose": -1, **job.tree_parameters},
        training,
        LIGHTGBM_MAX_ROUNDS,
        valid_sets=[validation],
        callbacks=[lightgbm.early_stopping(LIGHTGBM_STOPPING_ROUNDS, verbose=False)],
    )
    seconds = time.perf_counter() - start
    predictions = booster.predict(X_test.to_pandas())
    if loss:
        predictions *= X_test[loss.exposure].to_numpy()
    return {"loss": compute_loss(job, y_test, predictions), "seconds": seconds}


def measure_job(directory: Path, name: str, peer_python: str, with_no_validation: bool) -> dict:
    from contenders import has_module

    def run_tool(python: str, tool: str) -> dict:
        command = [python, __file__, tool, str(directory), name]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    record = {"job": name, **run_tool(sys.executable, "fieldwise")}
    if with_no_validation:
        record["no-valid loss"] = run_tool(sys.executable, "no-valid")["loss"]
    if has_module(peer_python, "lightgbm"):
        peer = run_tool(peer_python, "lightgbm")
        record |= {f"LightGBM {key}": value for key, value in peer.items()}
        record["time ratio"] = record["seconds"] / peer["seconds"]
    print(record, file=sys.stderr, flush=True)
    return record


def main() -> None:
    tool, directory, name = sys.argv[1:]
    table = read_table(Path(directory), JOBS[name])
    if tool == "lightgbm":
        print(json.dumps(run_lightgbm(table, JOBS[name])))
    else:
        print(
            json.dumps(run_fieldwise(table, JOBS[name], uses_validation_rows=tool == "fieldwise"))
        )


if __name__ == "__main__":
    main()
