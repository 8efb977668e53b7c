"""Replay a news log: in each hour, rank for some of its reads, and then learn from all of them."""

import time
from collections import Counter, defaultdict

import numpy as np
import polars as pl

from fieldwise import FFMRanker

FIRST_HOUR = 48  # The earlier hours are the first training rows.
CANDIDATE_HOURS = 24  # An article is a candidate for this long after its last read.
N_QUERIES = 400  # In each hour, among the reads that follow another.
TOP_K = 10
TRANSITION_HOURS = 3
POPULARITY_WEIGHT = 20  # The popularity of all articles together counts as this many transitions.


class CountingRecommender:
    """The last hour's reads, and optionally what lately followed the previous article."""

    def __init__(self, uses_transitions: bool) -> None:
        self.uses_transitions = uses_transitions
        self.reads = pl.DataFrame()

    def update_model(self, reads: pl.DataFrame) -> None:
        recent_hour = reads["hour"].max() - TRANSITION_HOURS
        self.reads = pl.concat([self.reads, reads]).filter(pl.col("hour") > recent_hour)

    def recommend(self, queries: pl.DataFrame, items: pl.DataFrame, past: pl.DataFrame):
        last_hour = self.reads.filter(hour=pl.col("hour").max())["article_id"]
        popularity = Counter(last_hour)
        successors = defaultdict(Counter)
        if self.uses_transitions:
            for previous, article in self.reads.select("previous_id", "article_id").iter_rows():
                successors[previous][article] += len(last_hour) / POPULARITY_WEIGHT
        histories = dict(past.group_by("user_id").agg("article_id").iter_rows())
        lists = []
        for request, user, previous in queries.select("request", "user_id", "previous_id").rows():
            scores = popularity + successors[previous]
            for article in previous, *histories.get(user, ()):
                del scores[article]
            top = enumerate(scores.most_common(TOP_K), 1)
            lists += [(request, rank, article) for rank, (article, _) in top]
        return pl.DataFrame(lists, ["request", "rank", "article_id"], orient="row")


class RankerRecommender:
    def __init__(self, context_columns: list[str]) -> None:
        self.columns = [*context_columns, "article_id"]
        self.ranker = FFMRanker(item_columns=["article_id"], context_id="user_id", n_jobs=1)
        self.durations: list[tuple[int, float]] = []  # The rows and the seconds of each call.

    def update_model(self, reads: pl.DataFrame) -> None:
        start = time.perf_counter()
        self.ranker.partial_fit(reads.select(self.columns))
        self.durations.append((len(reads), time.perf_counter() - start))

    def recommend(self, queries: pl.DataFrame, items: pl.DataFrame, past: pl.DataFrame):
        return self.ranker.recommend(
            queries.drop("article_id"),
            items,
            TOP_K,
            exclude=past,
            request_id="request",
            exclude_columns=["previous_id"],
        )


def replay_reads(log: pl.DataFrame, recommender, first_hour: int = FIRST_HOUR) -> float:
    """Return NDCG@10. A user's earlier articles, and the previous one, are never listed."""
    recommender.update_model(log.filter(pl.col("hour") < first_hour))
    gain = n_queries = 0
    for hour in range(first_hour, log["hour"].max() + 1):
        reads = log.filter(hour=hour)
        queries = reads.drop_nulls("previous_id")
        sample = np.random.RandomState(hour).permutation(len(queries))[:N_QUERIES]
        queries = queries[sample].with_row_index("request")
        past = log.filter(pl.col("hour") < hour)
        items = past.filter(pl.col("hour") >= hour - CANDIDATE_HOURS).select("article_id").unique()
        histories = past.join(queries, on="user_id", how="semi").select("user_id", "article_id")
        lists = recommender.recommend(queries, items.sort("article_id"), histories)
        ranks = lists.join(queries, on=["request", "article_id"], how="semi")["rank"].to_numpy()
        gain += (1 / np.log2(ranks + 1)).sum()
        n_queries += len(queries)
        recommender.update_model(reads)
    return gain / n_queries
