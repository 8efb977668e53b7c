import numpy as np
import pytest
from numpy.testing import assert_allclose

from fieldwise.training.bayes.low_rank import LowRankSum


@pytest.mark.parametrize("shape", [(50, 40), (5, 40), (50, 3)])
def test_the_sum_is_exact_if_its_rank_is_at_most_max_rank(shape):
    rng = np.random.default_rng(0)
    left_weights, right_weights = (rng.uniform(0.5, 1, size).astype(np.float32) for size in shape)
    low_rank_sum = LowRankSum(left_weights, right_weights, max_rank=8)
    expected = np.zeros(shape)
    for _ in range(3):
        left, right = (rng.standard_normal((size, 2), np.float32) for size in shape)
        low_rank_sum.add_product(left, right, decay=0.5)
        expected = 0.5 * expected + left @ right.T
    factorization = low_rank_sum.compute_factorization()
    assert_allclose(factorization.left @ factorization.right.T, expected, atol=2e-3)
