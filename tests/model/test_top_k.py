import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fieldwise.model.top_k import select_top_k


@given(
    n_items=st.integers(0, 1500),
    k=st.integers(1, 40),
    n_distinct_scores=st.sampled_from([2, 10**6]),
    excluded_fraction=st.floats(0, 1),
)
def test_selection_matches_a_stable_sort(n_items, k, n_distinct_scores, excluded_fraction):
    rng = np.random.default_rng(n_items)
    scores = rng.integers(n_distinct_scores, size=(3, n_items)).astype(np.float32)
    scores[rng.random(scores.shape) < excluded_fraction] = -np.inf
    expected = [
        (row, rank, item)
        for row, row_scores in enumerate(scores)
        for rank, item in enumerate(np.argsort(-row_scores, kind="stable")[:k], start=1)
        if row_scores[item] > -np.inf
    ]
    assert list(zip(*select_top_k(scores, k))) == expected
