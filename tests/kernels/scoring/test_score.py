import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernels import formula
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise.data.encoding.rows import Rows
from fieldwise.kernels.scoring.score import score_rows

INVALID_ROWS = {
    "feature too large": Rows.from_dense(np.array([[0, 10]])),
    "negative feature": Rows.from_dense(np.array([[0, -1]])),
    "too many fields": Rows.from_dense(np.array([[0, 5, 6]])),
    "field too large": Rows.from_sparse(2, [0, 1], [2], [0], [1]),
    "offset past the entries": Rows.from_sparse(2, [0, 2], [0], [0], [1]),
    "decreasing offsets": Rows.from_sparse(2, [0, 3, 1], [0], [0], [1]),
}


@given(shape=formula.SHAPES, dense=st.booleans(), seed=formula.SEEDS)
def test_scores_match_the_formula(shape, dense, seed):
    n_fields, n_factors = shape
    rng = np.random.default_rng(seed)
    parameters = formula.make_random_parameters(rng, n_fields, n_factors)
    entry_lists, rows = formula.make_random_rows(rng, 6, n_fields, dense)
    v = parameters.factors.astype(np.float64)
    expected = [
        formula.compute_score(row, parameters.bias, parameters.linear, v) for row in entry_lists
    ]
    assert_allclose(parameters.score(rows), expected, atol=2e-5)
    assert len(score_rows.signatures) <= 2  # The second is for read-only weights.


def test_a_score_is_independent_of_the_thread_count_and_of_adjacent_rows():
    n_fields = 39
    rng = np.random.default_rng(0)
    parameters = formula.make_random_parameters(rng, n_fields, n_factors=4)
    first_features = formula.FEATURES_PER_FIELD * np.arange(n_fields)
    features = first_features + rng.integers(0, formula.FEATURES_PER_FIELD, (5003, n_fields))
    rows = Rows.from_dense(features)
    scores = parameters.score(rows, threads=3)
    assert_array_equal(scores, parameters.score(rows))
    assert scores[77] == parameters.score(rows.take(slice(77, 78)))[0]


@pytest.mark.parametrize("rows", INVALID_ROWS.values(), ids=INVALID_ROWS)
def test_out_of_bounds_rows_are_rejected_before_the_kernel_runs(rows):
    parameters = formula.make_random_parameters(np.random.default_rng(0), n_fields=2, n_factors=4)
    with pytest.raises(ValueError, match="do not fit"):
        parameters.score(rows)
