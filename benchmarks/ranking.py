"""The speed of top-k, and the quality of `FFMRanker` beside ALS, LightGBM and counting.

    pip install implicit lightgbm
    python benchmarks/ranking.py DATA_DIRECTORY [--jobs JOB ...]

DATA_DIRECTORY has `ml-100k/`, and `ml1m`, `news_slates` and `reads` as Parquet files in `large/`.
Everything runs on one thread.
"""

import argparse
import itertools
import resource
import time
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
from large_sets import LIGHTGBM_MAX_ROUNDS, LIGHTGBM_STOPPING_ROUNDS, PARTS, SMALL_TREES
from ranking_replay import CountingRecommender, RankerRecommender, replay_reads
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from fieldwise import DataSpec, FFMRanker, Settings, evaluate_ranking, fit
from fieldwise.datasets import load_movielens, make_clicks
from fieldwise.progress import format_table
from fieldwise.training.group_metrics import compute_group_ndcgs, compute_top_k_metrics

TOP_K = 10  # The length of each ranking.
NDCG = f"ndcg@{TOP_K}"
N_SINGLE_CONTEXTS = 30  # Timed one at a time, for a median.
N_BATCH_CONTEXTS = 200  # Timed in one call, which amortizes its overhead.
BATCH_REPEATS = 3  # The fastest is reported.
SPLIT_FRACTIONS = 0.8, 0.9  # Where the training pairs and the validation pairs end.
SMALL_ALS_GRID = {"factors": (32, 64, 128), "regularization": (10, 20, 40), "alpha": (1, 2, 4)}
LARGE_ALS_GRID = {"factors": (64, 128), "regularization": (30, 60, 120), "alpha": (2, 5)}
WARM_UP_ROWS = 8000  # Enough for a fit to load its kernels.
MEMORY_COPIES = 10  # Of MovieLens 1M, each with users and films of its own.
PAIR = ["user_id", "item_id"]


def time_call(function, *args, **kwargs):
    """Return the duration in seconds, and the result."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def benchmark_speed(n_items: int) -> None:
    """Rank with 10 context fields and 5 item fields, one of which is a unique item id."""
    clicks = make_clicks(2 * n_items, 14, largest=10_000)
    clicks = clicks.with_columns(item=pl.int_range(pl.len()) % n_items)
    spec = DataSpec(columns=dict.fromkeys(clicks.columns[1:], "category"), min_count=1)
    model = fit(clicks, spec, Settings("sgd", n_factors=4, max_epochs=1, threads=1))
    items = clicks.select("item", "c10", "c11", "c12", "c13").head(n_items)
    contexts = clicks.drop("label", *items.columns).head(N_BATCH_CONTEXTS)
    catalogue_seconds, catalogue = time_call(model.catalogue, items)

    predict_durations = []
    recommend_durations = []
    max_difference = 0.0
    has_same_items = True
    for context in contexts.head(N_SINGLE_CONTEXTS).iter_slices(1):
        pairs = context.join(items, how="cross", maintain_order="right")
        seconds, scores = time_call(model.predict, pairs, n_jobs=1)
        predict_durations.append(seconds)
        seconds, ranking = time_call(model.recommend, context.row(0, named=True), catalogue, TOP_K)
        recommend_durations.append(seconds)
        expected_items = np.argsort(-scores, kind="stable")[:TOP_K]
        differences = np.abs(ranking["score"].to_numpy() - scores[expected_items])
        max_difference = max(max_difference, differences.max())
        has_same_items &= ranking["item"].to_list() == expected_items.tolist()
    predict_seconds = median(predict_durations)
    batch_seconds = min(
        time_call(model.recommend, contexts, catalogue, TOP_K)[0] for _ in range(BATCH_REPEATS)
    )

    print(f"Top {TOP_K} of {n_items:,} items, median of {N_SINGLE_CONTEXTS} contexts")
    for label, seconds in (
        ("predict, on rows already expanded", predict_seconds),
        ("recommend, one context", median(recommend_durations)),
        (f"recommend, each of {len(contexts)} contexts", batch_seconds / len(contexts)),
    ):
        print(f"  {label:36}{seconds * 1e3:8.2f} ms {predict_seconds / seconds:6.1f}x")
    catalogue_cost = catalogue_seconds / predict_seconds
    print(f"  preparing the catalogue takes as long as {catalogue_cost:.1f} calls of predict")
    print(f"  same items: {has_same_items}; largest difference in score: {max_difference:.1e}")


def search_als(parts: list[pl.DataFrame], grid: dict, seed: int) -> float:
    """Return the test NDCG of the setting that is best on the validation pairs."""
    from implicit.als import AlternatingLeastSquares

    training, validation, test = (part.select(PAIR).to_numpy().T for part in parts)
    shape = tuple(np.hstack([training, validation, test]).max(axis=1) + 1)
    users = np.arange(shape[0])

    def build_matrix(pairs):
        return csr_matrix((np.ones(pairs.shape[1], np.float32), tuple(pairs)), shape)

    def compute_ndcg(als, relevant, excluded):
        items, _ = als.recommend(users, build_matrix(excluded), TOP_K)
        lists = np.repeat(users, TOP_K), np.tile(np.arange(1, TOP_K + 1), len(users)), items.ravel()
        return compute_top_k_metrics(lists, tuple(relevant), TOP_K)[NDCG]

    def fit_als(values):
        options = dict(zip(grid, values, strict=True))
        als = AlternatingLeastSquares(**options, random_state=seed, num_threads=1, use_gpu=False)
        als.fit(build_matrix(training), show_progress=False)
        return als

    models = map(fit_als, itertools.product(*grid.values()))
    best = max(models, key=lambda als: compute_ndcg(als, validation, training))
    return compute_ndcg(best, test, np.hstack([training, validation]))


def measure_positives(parts: list[pl.DataFrame], item_columns: list[str], seed: int) -> dict:
    """Fit on the training pairs alone. Candidates are their items, less the user's known ones."""
    training, validation, test = parts
    ranker = FFMRanker(item_columns=item_columns, random_state=seed, n_jobs=1)
    ranker.fit(training[:WARM_UP_ROWS])
    seconds, _ = time_call(ranker.fit, training)
    excluded = pl.concat([training, validation]).select(PAIR)
    ndcg = evaluate_ranking(ranker.model_, test, training, TOP_K, excluded)[NDCG]
    return {"NDCG@10": ndcg, "seconds": seconds}


def compare_with_als(parts: list[pl.DataFrame], grid: dict, seed: int) -> dict:
    record = measure_positives([part.select(PAIR) for part in parts], ["item_id"], seed)
    seconds, ndcg = time_call(search_als, parts, grid, seed)
    return record | {"peer": "tuned ALS", "peer NDCG@10": ndcg, "peer seconds": seconds}


def read_ml1m(directory: Path) -> list[pl.DataFrame]:
    table = pl.read_parquet(directory / "large/ml1m.parquet").rename({"movie_id": "item_id"})
    return [table.filter(label=1, part=part).drop("label", "part") for part in PARTS]


def benchmark_ml1m(directory: Path, seed: int) -> list[dict]:
    parts = read_ml1m(directory)
    side_record = measure_positives(parts, ["item_id", "year", "genres"], seed)
    return [
        {"job": "ml1m, ids", **compare_with_als(parts, LARGE_ALS_GRID, seed)},
        {"job": "ml1m, side columns", **side_record},
    ]


def benchmark_ml100k(directory: Path, seed: int) -> list[dict]:
    pairs = load_movielens(directory / "ml-100k").filter(label=1)
    permutation = np.random.RandomState(seed).permutation(len(pairs))
    boundaries = [int(fraction * len(pairs)) for fraction in SPLIT_FRACTIONS]
    parts = [pairs[rows] for rows in np.split(permutation, boundaries)]
    return [{"job": "MovieLens 100K", **compare_with_als(parts, SMALL_ALS_GRID, seed)}]


def fit_lambdarank(training: pl.DataFrame, validation: pl.DataFrame):
    import lightgbm

    datasets = [
        lightgbm.Dataset(
            part.drop("impression_id", "label").to_pandas(),
            part["label"].to_numpy(),
            group=part["impression_id"].rle().struct["len"].to_numpy(),
            categorical_feature=["device_type"],
        )
        for part in (training, validation)
    ]
    options = {"objective": "lambdarank", "eval_at": [TOP_K], "num_threads": 1, "verbose": -1}
    return lightgbm.train(
        options | SMALL_TREES,
        datasets[0],
        LIGHTGBM_MAX_ROUNDS,
        valid_sets=datasets[1:],
        callbacks=[lightgbm.early_stopping(LIGHTGBM_STOPPING_ROUNDS, verbose=False)],
    )


def benchmark_slates(directory: Path, seed: int) -> list[dict]:
    table = pl.read_parquet(directory / "large/news_slates.parquet")
    table = table.sort("impression_id", maintain_order=True)
    training, validation, test = (table.filter(part=part).drop("part") for part in PARTS)

    def compute_ndcg(scores):
        return float(
            np.nanmean(compute_group_ndcgs(test["impression_id"], test["label"], scores, TOP_K))
        )

    X, y = training.drop("label"), training["label"]
    ranker = FFMRanker(group="impression_id", random_state=seed, n_jobs=1)
    ranker.fit(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS])
    seconds, _ = time_call(
        ranker.fit, X, y, X_val=validation.drop("label"), y_val=validation["label"]
    )
    peer_seconds, booster = time_call(fit_lambdarank, training, validation)
    peer_scores = booster.predict(test.drop("impression_id", "label").to_pandas())
    record = {
        "job": "news slates",
        "NDCG@10": compute_ndcg(ranker.predict(test)),
        "seconds": seconds,
    }
    peer = {"peer NDCG@10": compute_ndcg(peer_scores), "peer seconds": peer_seconds}
    return [record | {"peer": "lambdarank"} | peer]


def benchmark_replay(directory: Path, seed: int) -> list[dict]:
    log = pl.read_parquet(directory / "large/reads.parquet")
    records = []
    for job, columns, peer in (
        ("replay, ids", ["user_id"], "popularity"),
        ("replay, all columns", log.drop("hour", "article_id").columns, "transitions"),
    ):
        recommender = RankerRecommender(columns)
        recommender.ranker.set_params(random_state=seed)
        ndcg = replay_reads(log, recommender)
        (_, seconds), *updates = recommender.durations
        print("{}: the largest update has {:,} rows, and takes {:.2f} s".format(job, *max(updates)))
        peer_ndcg = replay_reads(log, CountingRecommender(peer == "transitions"))
        record = {"job": job, "NDCG@10": ndcg, "seconds": seconds}
        records.append(record | {"peer": peer, "peer NDCG@10": peer_ndcg})
    return records


def benchmark_memory(directory: Path, seed: int) -> list[dict]:
    """The peak is that of the process, so run this job alone."""
    pairs = read_ml1m(directory)[0].select(PAIR)
    log = pl.concat(pairs * MEMORY_COPIES + copy for copy in range(MEMORY_COPIES))
    ranker = FFMRanker(item_columns=["item_id"], random_state=seed, n_jobs=1)
    seconds, _ = time_call(ranker.fit, log)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000
    sizes = {
        "rows": len(log),
        "users": log["user_id"].n_unique(),
        "items": log["item_id"].n_unique(),
    }
    return [{"job": "10 copies of ml1m", **sizes, "seconds": seconds, "peak MB": peak}]


JOBS = {
    "ml1m": benchmark_ml1m,
    "ml100k": benchmark_ml100k,
    "slates": benchmark_slates,
    "replay": benchmark_replay,
    "memory": benchmark_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", nargs="?", type=Path, help="omit it to time only top-k")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS][:-1])
    parser.add_argument("--items", type=int, default=100_000, help="0 skips the speed benchmark")
    parser.add_argument("--seed", type=int, default=0, help="of the models, and of the 100K split")
    args = parser.parse_args()
    with threadpool_limits(1):
        if args.items:
            benchmark_speed(args.items)
        if args.directory:
            records = [JOBS[job](args.directory, args.seed) for job in args.jobs]
            print(format_table([*itertools.chain(*records)]))


if __name__ == "__main__":
    main()
