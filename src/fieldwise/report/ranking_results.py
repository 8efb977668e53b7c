"""The report's ranking metrics, for the model and for a baseline."""

from dataclasses import dataclass

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.losses import Loss
from fieldwise.training.analysis.scored_rows import ScoredRows
from fieldwise.training.group_metrics import MAX_RANK
from fieldwise.training.metrics import GroupedRows, Record, compute_means
from fieldwise.training.retrieval import EvaluatedLists, RetrievalTask

MAX_CUTOFFS = 10  # Points on the NDCG curve. Each is a pass over the rows.


@dataclass(frozen=True, slots=True, eq=False)
class MethodResults:
    metrics: Record
    ndcgs: list[float | None]  # At each of `RankingResults.cutoffs`.


@dataclass(frozen=True, slots=True, eq=False)
class RankingResults:
    cutoffs: Int64Array
    n_lists: int  # Contexts, or groups with a positive.
    model: MethodResults
    baseline: MethodResults | None  # The most popular items, or a random order of each group.
    popularity_source: str | None = None
    other: MethodResults | None = None  # The model or the scores that the report compares with.


def _choose_cutoffs(k: int) -> Int64Array:
    return np.unique(np.linspace(1, min(k, MAX_RANK), MAX_CUTOFFS).astype(np.int64))


def compute_group_results(rows: ScoredRows, loss: Loss, k: int) -> RankingResults:
    cutoffs = _choose_cutoffs(k)

    def evaluate_scores(scores: Float64Array) -> MethodResults:
        assert rows.groups is not None
        grouped_rows = GroupedRows.from_batch(rows.groups, rows.labels, scores, rows.sample_weights)
        ranked = grouped_rows.rank_groups()
        group_values = ranked.compute_group_values(
            k, grouped_rows.sample_weights, labels_are_rates=loss.is_classification
        )
        ndcg = group_values[f"ndcg@{k}"]
        cutoff_values = {
            str(cutoff): ndcg._replace(values=np.nan_to_num(ranked.compute_ndcgs(cutoff)))
            for cutoff in cutoffs
        }
        return MethodResults(compute_means(group_values), [*compute_means(cutoff_values).values()])

    # Equal scores give the expected metrics of a random order.
    baseline = evaluate_scores(np.zeros(len(rows)))
    other = None if rows.baseline_scores is None else evaluate_scores(rows.baseline_scores)
    assert rows.groups is not None
    n_groups = len(np.unique(rows.groups[(rows.labels > 0) & (rows.sample_weights_or_ones > 0)]))
    return RankingResults(cutoffs, n_groups, evaluate_scores(rows.scores), baseline, other=other)


def compute_list_results(task: RetrievalTask, k: int) -> RankingResults:
    cutoffs = _choose_cutoffs(k)

    def summarize_lists(lists: EvaluatedLists) -> MethodResults:
        return MethodResults(
            lists.compute_metrics(),
            [lists.hits.compute_group_values(cutoff)[f"ndcg@{cutoff}"].mean for cutoff in cutoffs],
        )

    model = summarize_lists(task.evaluate_catalogue(task.catalogues[0], k))
    if task.popularity is None:
        return RankingResults(cutoffs, len(task.contexts), model, baseline=None)
    baseline = summarize_lists(task.evaluate_popularity(task.popularity, k))
    return RankingResults(cutoffs, len(task.contexts), model, baseline, task.popularity.source)
