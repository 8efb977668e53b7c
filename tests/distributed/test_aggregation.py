import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise.distributed.aggregation import WeightDeltas, aggregate_deltas


def make_unit_deltas(features, accumulator_increment):
    """Deltas of 1 for every weight and factor of `features`."""
    deltas = WeightDeltas.create_zeros(np.array(features, np.int32), stride=16)
    deltas.linear[:] = 1, accumulator_increment
    deltas.factor_scales[:] = 0.01
    deltas.factor_codes[:] = 100
    return deltas


@pytest.mark.parametrize(("increment", "expected_if_shared"), [(1e-4, 2), (1e7, 1)])
def test_small_deltas_are_summed_and_converged_ones_are_averaged(increment, expected_if_shared):
    worker_deltas = [make_unit_deltas([0, 3], increment), make_unit_deltas([0, 2, 3], increment)]
    accumulators = np.full(4, 8, np.float32)
    result = aggregate_deltas(worker_deltas, accumulators, linear_rate=0.1, factor_rate=1)
    expected = [expected_if_shared, 1, expected_if_shared]
    assert_array_equal(result.features, [0, 2, 3])
    assert_allclose(result.linear[:, 0], expected, rtol=1e-3)
    assert_allclose(result.linear[:, 1], np.array([2, 1, 2]) * increment, rtol=1e-3)
    assert_allclose(result.factor_scales * result.factor_codes.T, [expected] * 16, rtol=1e-3)
