"""The cost of count losses, vectors and evaluation options, through each interface, on one thread.

python benchmarks/features.py [counts] [vectors] [evaluation]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from interfaces import time_call, time_command

import fieldwise
from fieldwise.datasets import make_clicks

ROW_COUNTS = 5000, 200_000
EVALUATION_ROW_COUNTS = 20_000, 1_000_000
N_RECORDS = 2000
N_USERS, N_ITEMS = 300, 3000
VECTOR_LENGTH = 384
N_TRAITS = 5
ONE_THREAD = "--threads", 1


def print_row(name: str, values: dict[str, float]) -> None:
    cells = (f"{key} {value:.3g}" for key, value in values.items())
    print(f"{name:40}", ", ".join(cells), flush=True)


def time_interfaces(directory: Path, name: str, table: pl.DataFrame, estimator, *flags) -> None:
    """Print seconds for whole jobs, and microseconds for each row that is scored."""
    data_path, model_path = directory / "rows.parquet", directory / "model.fw"
    table.write_parquet(data_path)
    estimator.set_params(n_jobs=1)
    fit_seconds = time_call(lambda: estimator.fit(table, "label"), repeats=1)
    model = estimator.model_
    pandas_table, records = table.to_pandas(), table[:N_RECORDS].to_dicts()
    train = "train", data_path, "-o", model_path, *flags, *ONE_THREAD
    predict = "predict", model_path, data_path, "-o", directory / "scores.txt", *ONE_THREAD
    values = {
        "fit s": fit_seconds,
        "train command s": time_command(*train, repeats=1),
        "predict command s": time_command(*predict),
        "Model, Polars us": time_call(lambda: model.predict(table, 1)) / len(table) * 1e6,
        "estimator, pandas us": time_call(lambda: estimator.predict(pandas_table))
        / len(table)
        * 1e6,
        "predict_one us": time_call(lambda: list(map(model.predict_one, records)))
        / N_RECORDS
        * 1e6,
    }
    print_row(f"{name}, {len(table):,} rows", values)


def benchmark_counts(directory: Path) -> None:
    rng = np.random.default_rng(0)
    for n_rows in ROW_COUNTS:
        table = make_clicks(n_rows, fields=8, largest=1000)
        years = rng.uniform(0.1, 2, n_rows)
        table = table.with_columns(label=rng.poisson(years * (0.3 + table["label"].to_numpy())))
        regressor = fieldwise.FFMRegressor()
        time_interfaces(directory, "squared", table, regressor, "--task=regression")
        for loss in "poisson", "tweedie":
            regressor = fieldwise.FFMRegressor(loss=loss, exposure="years")
            flags = f"--loss={loss}", "--exposure=years"
            time_interfaces(directory, loss, table.with_columns(years=years), regressor, *flags)


def make_vector_clicks(n_rows: int, n_text_columns: int) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((N_ITEMS, VECTOR_LENGTH), np.float32)
    traits = vectors @ rng.standard_normal((VECTOR_LENGTH, N_TRAITS)) / VECTOR_LENGTH**0.5
    tastes = rng.standard_normal((N_USERS, N_TRAITS))
    users, items = rng.integers(N_USERS, size=n_rows), rng.integers(N_ITEMS, size=n_rows)
    labels = rng.logistic(size=n_rows) < (tastes[users] * traits[items]).sum(axis=1)
    columns = {"user_id": users, "item_id": items, "vector": vectors[items], "label": labels}
    for index in range(n_text_columns):
        columns[f"c{index}"] = "v" + pl.Series(rng.integers(50, size=n_rows)).cast(pl.String)
    return pl.DataFrame(columns)


def benchmark_vectors(directory: Path) -> None:
    for n_rows in ROW_COUNTS:
        for n_text_columns in 0, 10:
            table = make_vector_clicks(n_rows, n_text_columns)
            name = f"{2 + n_text_columns} columns"
            time_interfaces(directory, name, table.drop("vector"), fieldwise.FFMClassifier())
            time_interfaces(directory, f"{name} and a vector", table, fieldwise.FFMClassifier())


def benchmark_evaluation(directory: Path) -> None:
    data_path, model_path, scores_path = (directory / name for name in ("x.csv", "m.fw", "s.txt"))
    training = make_clicks(50_000, fields=8, largest=1000)
    model, baseline = (
        fieldwise.fit(training, settings=fieldwise.Settings("sgd", family, effort=0.1))
        for family in ("ffm", "linear")
    )
    model.save(model_path)
    for n_rows in EVALUATION_ROW_COUNTS:
        table = make_clicks(n_rows, fields=8, largest=1000)
        table.write_csv(data_path)
        np.savetxt(scores_path, baseline.predict(table), "%.6f")
        scores = {"against_scores": scores_path}
        for options in {}, scores, {"by": "c0"}, {"by": "c0.seen"}, scores | {"by": "c0"}:
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
            arguments = options | {"n_jobs": 1}
            values = {
                "Python s": time_call(
                    lambda a=arguments: fieldwise.evaluate(model, data_path, **a)
                ),
                "command s": time_command("evaluate", model_path, data_path, *flags, *ONE_THREAD),
            }
            print_row(f"{n_rows:,} rows, {', '.join(options)} {options.get('by', '')}", values)


BENCHMARKS = {
    "counts": benchmark_counts,
    "vectors": benchmark_vectors,
    "evaluation": benchmark_evaluation,
}

if __name__ == "__main__":
    # Load the kernels, so that no first measurement includes that.
    fieldwise.fit(make_vector_clicks(ROW_COUNTS[0], n_text_columns=1))
    fieldwise.fit(make_clicks(ROW_COUNTS[0], fields=4))
    with tempfile.TemporaryDirectory() as directory_name:
        for benchmark_name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[benchmark_name](Path(directory_name))
