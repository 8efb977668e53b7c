import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise.arrays import compute_offsets
from fieldwise.data.encoding.rows import Rows
from fieldwise.kernels.embeddings import (
    Positives,
    collect_candidates,
    convert_to_logit_gradients,
    step_vectors,
    sum_vectors,
)

N_FEATURES = 7
N_ITEMS = 9


@settings(deadline=None, max_examples=20)
@given(seed=st.integers(0, 2**32 - 1), width=st.integers(1, 19))
def test_sums_and_steps_match_dense_formulas(seed, width):
    rng = np.random.default_rng(seed)
    offsets = compute_offsets(rng.integers(4, size=6))
    features = rng.integers(N_FEATURES, size=offsets[-1])
    values = rng.uniform(0.2, 1, offsets[-1])
    rows = Rows.from_sparse(1, offsets, np.zeros(len(features)), features, values)
    design = np.zeros((6, N_FEATURES))
    np.add.at(design, (np.repeat(np.arange(6), np.diff(offsets)), features), values)
    indices = rng.permutation(6)[:4]
    design = design[indices]
    table = rng.standard_normal((N_FEATURES, width), np.float32)
    assert_allclose(sum_vectors(rows.arrays, indices, table), design @ table, atol=1e-5)

    gradients = rng.standard_normal((4, width), np.float32)
    row_weights = rng.random(4, np.float32)
    penalties, accumulators = rng.random((2, N_FEATURES), np.float32) + np.float32(0.1)
    penalty_gradients = (penalties * (row_weights @ design))[:, None] * table
    penalty_gradients[:, -1] = 0
    total_gradients = design.T @ gradients + penalty_gradients
    expected_accumulators = accumulators + (total_gradients**2).sum(axis=1)
    expected = table - 0.3 * total_gradients / np.sqrt(expected_accumulators)[:, None]
    slots = np.full(N_FEATURES, -1, np.int32)
    step_vectors(
        rows.arrays, indices, gradients, row_weights, penalties, 0.3, table, accumulators, slots
    )
    assert_allclose(table, expected, atol=1e-5)
    assert_allclose(accumulators, expected_accumulators, rtol=1e-5)
    assert (slots == -1).all()


@settings(deadline=None, max_examples=20)
@given(seed=st.integers(0, 2**32 - 1))
def test_logit_gradients_match_finite_differences(seed):
    rng = np.random.default_rng(seed)
    weights = rng.uniform(0.5, 2, (5, N_ITEMS)) * (rng.random((5, N_ITEMS)) < 0.25)
    weights[np.arange(5), rng.integers(N_ITEMS, size=5)] = 1
    positives = Positives(
        compute_offsets(np.count_nonzero(weights, axis=1)),
        np.nonzero(weights)[1].astype(np.int32),
        weights[weights > 0].astype(np.float32),
    )
    contexts, draws = np.array([3, 0]), rng.integers(N_ITEMS, size=3)
    slots, candidates = np.full(N_ITEMS, -1, np.int32), np.empty(N_ITEMS, np.int64)
    candidates = candidates[: collect_candidates(positives, contexts, draws, slots, candidates)]
    assert sorted(candidates) == sorted({*draws, *np.nonzero(weights[contexts])[1]})
    assert_array_equal(slots[candidates], np.arange(len(candidates)))

    weights = weights[contexts][:, candidates]
    candidate_weights, inclusions = rng.uniform(0.1, 1, (2, len(candidates))).astype(np.float32)
    logits = rng.standard_normal(weights.shape)

    def compute_loss(logits):
        terms = np.exp(logits) * candidate_weights * np.where(weights > 0, inclusions, 1)
        return (weights * (np.log(terms.sum(axis=1, keepdims=True)) - logits)).sum()

    steps = 1e-6 * np.eye(logits.size).reshape(-1, *logits.shape)
    expected = [(compute_loss(logits + step) - compute_loss(logits)) / 1e-6 for step in steps]
    gradients = np.exp(logits).astype(np.float32)
    convert_to_logit_gradients(gradients, candidate_weights, inclusions, positives, contexts, slots)
    assert_allclose(gradients.ravel(), expected, atol=1e-4)
