"""Ranking metrics written as their definitions, and rankers with random weights."""

from dataclasses import replace
from math import log2

import numpy as np
from random_models import ITEM_COLUMNS, get_shop_model


def compute_list_metrics(ranked_labels, all_labels, k):
    """Return the metrics of one list. `all_labels` includes the items that are not in the list."""

    def compute_dcg(labels):
        return sum((2**label - 1) / log2(rank + 1) for rank, label in enumerate(labels[:k], 1))

    n_positives = np.count_nonzero(all_labels)
    ranks = [rank for rank, label in enumerate(ranked_labels, 1) if label > 0]
    top_ranks = [rank for rank in ranks if rank <= k]
    precisions = [hit_count / rank for hit_count, rank in enumerate(top_ranks, 1)]
    return {
        f"ndcg@{k}": compute_dcg(ranked_labels) / compute_dcg(sorted(all_labels, reverse=True)),
        "mrr": 1 / ranks[0] if ranks else 0,
        f"mrr@{k}": 1 / top_ranks[0] if top_ranks else 0,
        f"map@{k}": sum(precisions) / min(k, n_positives),
        f"recall@{k}": len(top_ranks) / n_positives,
        f"hit_rate@{k}": min(len(top_ranks), 1),
    }


def get_slate_ranker(seed=0):
    """Return a model of slates whose group column is `slate`."""
    model = get_shop_model(seed=seed)
    return replace(model, target=replace(model.target, task="ranking", group="slate"))


def get_positives_ranker(seed=0):
    model = get_shop_model(seed=seed)
    changes = {"task": "ranking", "item_columns": tuple(ITEM_COLUMNS), "context_id": "user"}
    return replace(model, target=replace(model.target, **changes))
