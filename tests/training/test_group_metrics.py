from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from ranking_references import compute_list_metrics
from sklearn.metrics import ndcg_score

from fieldwise.training.group_metrics import (
    RankedGroups,
    TopKHits,
    compute_gains,
    compute_group_ndcgs,
    compute_top_k_metrics,
)

ITEM_LISTS = st.lists(st.integers(-3, 6), max_size=8)


@pytest.mark.parametrize("k", [1, 3, 100])
def test_ndcgs_match_scikit_learn_with_ties_and_graded_labels(k):
    rng = np.random.default_rng(0)
    keys = np.sort(rng.integers(-(2**63), 2**63, 12))
    groups = rng.choice(keys, 100)
    labels = rng.integers(0, 4, 100) * (groups != keys[3])
    scores = rng.integers(0, 4, 100).astype(np.float32)
    expected = [
        ndcg_score([2.0 ** labels[groups == key] - 1], [scores[groups == key]], k=k) for key in keys
    ]
    expected[3] = np.nan
    assert_allclose(compute_group_ndcgs(groups, labels, scores, k), expected)


def test_ndcgs_of_no_rows_and_of_no_positives():
    assert compute_group_ndcgs([], [], [], 10).shape == (0,)
    assert np.isnan(compute_group_ndcgs([1, 1, 2], [0, -1, 0], [1, 2, 3], 10)).all()


def test_gains_are_finite_and_increase_with_the_label():
    assert compute_gains([-1, 0, 1, 3]).tolist() == [0, 0, 1, 7]
    gains = compute_gains([0, 0.5, 29, 30, 31, 5000, np.finfo(np.float32).max])
    assert np.isfinite(gains).all()
    assert (np.diff(gains) > 0).all()


@pytest.mark.parametrize("k", [2, 10**30])
def test_ties_give_the_mean_over_all_their_orders(k):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(20), rng.integers(1, 6, 20)))
    labels = rng.choice([0, 0, 1, 2], len(groups))
    scores = rng.integers(2, size=len(groups)) * 0.5
    metrics = RankedGroups(groups, labels, scores).compute_group_values(k)
    for group in range(20):
        rows = np.flatnonzero(groups == group)
        assert metrics["mrr"].weights[group] == labels[rows].any()
        if not labels[rows].any():
            continue
        orders = [list(order) for order in permutations(rows)]
        references = [
            compute_list_metrics(labels[order], labels[rows], k)
            for order in orders
            if (np.diff(scores[order]) <= 0).all()
        ]
        for name in f"ndcg@{k}", "mrr", f"map@{k}":
            expected = np.mean([reference[name] for reference in references])
            assert metrics[name].values[group] == pytest.approx(expected)


@given(contexts=st.lists(st.tuples(ITEM_LISTS, ITEM_LISTS), max_size=5), k=st.integers(1, 9))
def test_top_k_metrics_match_their_definitions(contexts, k):
    contexts = [*contexts, ([4, 2], [2])]  # Never empty.
    recommendations, interactions, references = [], [], []
    for context, (items, relevant_items) in enumerate(contexts):
        recommendations += [(context, rank, item) for rank, item in enumerate(items, 1)]
        interactions += [(context, item) for item in relevant_items]
        if relevant_items:  # A repeated item is a hit only once.
            labels = [item in set(relevant_items) - set(items[:i]) for i, item in enumerate(items)]
            references.append(compute_list_metrics(labels, [1] * len(set(relevant_items)), k))
    arguments = tuple(np.array(recommendations).T), tuple(np.array(interactions).T)
    expected = {"contexts": len(references)}
    for name, metric in TopKHits(*arguments).compute_group_values(k).items():
        assert_allclose(metric.values, [reference[name] for reference in references])
        if name.startswith(("recall", "ndcg")):
            expected[name] = metric.values.mean()
    assert compute_top_k_metrics(*arguments, k) == pytest.approx(expected)
