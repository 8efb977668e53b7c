import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from kernels import formula
from kernels.sgd_harness import INITIAL_ACCUMULATOR, make_backend, make_step_inputs, run_epoch
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise.losses import LOGISTIC, LOSSES
from fieldwise.training.sgd import cpu_backend

BIAS_ENTRY = (0, -1, 1)  # The bias is the last linear weight, and has the value 1 in every row.


def compute_score_gradient(loss, inputs, r, score):
    gradient, _ = loss.compute_derivatives(inputs.labels[r], np.float64(score))
    return inputs.sample_weights[r] * gradient


def run_reference_epoch(parameters, rows, inputs, batch_size):
    """Score the pair term one batch before its update, and the linear term just before it."""
    w = np.append(parameters.linear, parameters.bias).astype(np.float64)
    v = parameters.factors.astype(np.float64)
    accumulators = np.full(len(w), INITIAL_ACCUMULATOR)
    batches = np.split(inputs.order, range(batch_size, len(rows), batch_size))

    pair_terms = {r: formula.compute_score(rows[r], 0, 0 * w, v) for r in batches[0]}
    for batch, next_batch in zip(batches, [*batches[1:], []]):
        pair_terms |= {r: formula.compute_score(rows[r], 0, 0 * w, v) for r in next_batch}
        scores = [pair_terms[r] + formula.compute_score(rows[r], w[-1], w, 0 * v) for r in batch]
        for r, score in zip(batch, scores):
            score_gradient = compute_score_gradient(LOGISTIC, inputs, r, score)
            for _, i, x in [*rows[r], BIAS_ENTRY]:
                accumulators[i] += (score_gradient * x) ** 2
                w[i] -= inputs.linear_rate * score_gradient * x / np.sqrt(accumulators[i])
            factor_gradient = score_gradient * formula.compute_gradient(rows[r], v)
            v -= inputs.factor_rate * factor_gradient / np.sqrt(accumulators[:-1, None, None])
    return v, np.column_stack([w, accumulators])


@given(
    shape=formula.SHAPES,
    dense=st.booleans(),
    loss=st.sampled_from(list(LOSSES.values())),
    seed=formula.SEEDS,
)
def test_one_step_is_an_adagrad_step_along_the_gradient(shape, dense, loss, seed):
    n_fields, n_factors = shape
    rng = np.random.default_rng(seed)
    parameters = formula.make_random_parameters(rng, n_fields, n_factors)
    [row], rows = formula.make_random_rows(rng, 1, n_fields, dense)
    inputs = make_step_inputs(rng, 1, loss)

    w = np.append(parameters.linear, parameters.bias)
    v = parameters.factors.astype(np.float64)
    score = formula.compute_score(row, parameters.bias, parameters.linear, v)
    score_gradient = compute_score_gradient(loss, inputs, 0, score)
    linear_gradient = np.zeros(len(w))
    for _, i, x in [*row, BIAS_ENTRY]:
        linear_gradient[i] = score_gradient * x
    factor_gradient = score_gradient * formula.compute_gradient(row, v)
    accumulators = INITIAL_ACCUMULATOR + linear_gradient**2
    expected_w = w - inputs.linear_rate * linear_gradient / np.sqrt(accumulators)
    expected_v = v - inputs.factor_rate * factor_gradient / np.sqrt(accumulators[:-1, None, None])

    factors, linear = run_epoch(*make_backend(parameters), rows, inputs)
    assert_allclose(linear[:, 1], accumulators, rtol=1e-4)
    assert_allclose(linear[:, 0], expected_w, atol=1e-5)
    assert_allclose(factors, expected_v, atol=1e-5)


@given(
    shape=formula.SHAPES,
    batch_size=st.sampled_from([1, 3, 5, 32]),
    n_rows=st.integers(2, 40),
    seed=formula.SEEDS,
)
def test_pipelined_steps_match_the_reference(shape, batch_size, n_rows, seed):
    n_fields, n_factors = shape
    rng = np.random.default_rng(seed)
    parameters = formula.make_random_parameters(rng, n_fields, n_factors)
    entry_lists, rows = formula.make_random_rows(rng, n_rows, n_fields, dense=True)
    inputs = make_step_inputs(rng, n_rows)
    backend, weights = make_backend(parameters)
    backend.batch_size = batch_size

    factors, linear = run_epoch(backend, weights, rows, inputs)
    expected_factors, expected_linear = run_reference_epoch(
        parameters, entry_lists, inputs, batch_size
    )
    assert_allclose(factors, expected_factors, atol=1e-4, rtol=1e-4)
    assert_allclose(linear, expected_linear, atol=1e-4, rtol=1e-4)


@given(
    n_fields=st.sampled_from([9, 14, 23]),
    n_factors=st.sampled_from([3, 4, 10]),
    dense=st.booleans(),
    threads=st.integers(2, 5),
)
def test_weights_are_identical_for_any_thread_count(n_fields, n_factors, dense, threads):
    rng = np.random.default_rng(n_fields)
    parameters = formula.make_random_parameters(rng, n_fields, n_factors)
    _, rows = formula.make_random_rows(rng, 70, n_fields, dense)
    inputs = make_step_inputs(rng, 70)
    serial_backend, serial_weights = make_backend(parameters)
    expected_factors, expected_linear = run_epoch(serial_backend, serial_weights, rows, inputs)
    assert serial_backend.peak_threads == 1
    assert not np.array_equal(expected_factors, parameters.factors)

    backend, weights = make_backend(parameters, threads)
    assert backend.peak_threads == 0
    factors, linear = run_epoch(backend, weights, rows, inputs)
    assert backend.peak_threads == backend.max_threads > 1
    assert_array_equal(factors, expected_factors)
    assert_array_equal(linear, expected_linear)


def test_weights_are_identical_if_contention_reduces_the_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    parameters = formula.make_random_parameters(rng, n_fields=24, n_factors=4)
    _, rows = formula.make_random_rows(rng, n_rows=50, n_fields=24, dense=True)
    inputs = make_step_inputs(rng, 50)._replace(order=rng.integers(0, 50, 20_000))
    expected_factors, _ = run_epoch(*make_backend(parameters), rows, inputs)

    monkeypatch.setattr(cpu_backend, "migrate_to_core", lambda thread_index: None)
    monkeypatch.setattr(cpu_backend, "MAX_SPINS", 0)  # Every wait now counts as a long wait.
    backend, weights = make_backend(parameters, threads=4)
    with backend.epoch_context():
        backend.run_steps(rows, inputs, lambda n_rows: None)
    assert len(backend.partitions) < backend.peak_threads
    with backend.host_layout():
        assert_array_equal(weights.current.factors, expected_factors)
