"""The kernels of `GpuBackend`: on a GPU if there is one, and otherwise under the interpreter."""

from copy import deepcopy
from itertools import permutations

import numpy as np
import pytest
import torch
from kernels.sgd_harness import make_smoothing_inputs
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise.arrays import compute_offsets
from fieldwise.data.encoding.rows import Rows
from fieldwise.errors import DeviceMemoryError
from fieldwise.kernels.solvers.workspace import EMPTY_FLOATS, StepInputs
from fieldwise.losses import LOGISTIC, SQUARED, TweedieLoss
from fieldwise.model.parameters import Parameters
from fieldwise.training.base.backend import SharedWeights, ShrinkageInputs
from fieldwise.training.sgd.cpu_backend import CpuBackend

pytest.importorskip("triton")
from fieldwise.torch.gpu import backend as gpu_backend
from fieldwise.torch.gpu.backend import (
    CURVATURE_ROWS,
    DAMPING,
    GpuBackend,
    compute_curvature_divisor,
)
from fieldwise.torch.gpu.rows import DeviceRows

N_FIELDS = 3
FIELD_SIZE = 24
N_FEATURES = N_FIELDS * FIELD_SIZE


def make_shared_weights(n_factors):
    rng = np.random.default_rng(0)
    current = Parameters.create_zeros(N_FEATURES, N_FIELDS, n_factors)
    average = Parameters.create_zeros(N_FEATURES, N_FIELDS, n_factors)
    for parameters in current, average:
        parameters.factors[:] = rng.normal(
            0, 0.5 / max(n_factors, 1) ** 0.25, current.factors.shape
        )
    average.linear[:] = rng.normal(0, 0.3, N_FEATURES)
    linear = np.column_stack([rng.normal(0, 0.3, N_FEATURES + 1), np.full(N_FEATURES + 1, 9)])
    field_bounds = np.arange(N_FIELDS + 1) * FIELD_SIZE
    return SharedWeights(current, average, linear.astype(np.float32), field_bounds)


def make_rows(rng, n_rows, is_dense):
    """Rows share features, but only at the same index of a field, so that steps are simultaneous.

    Sparse rows have empty and pooled fields, in any order.
    """
    if is_dense:
        ids = rng.integers(2, size=(n_rows, N_FIELDS))
        return Rows.from_dense(ids + np.arange(N_FIELDS) * FIELD_SIZE)
    row_features = [
        [
            f * FIELD_SIZE + 2 * index + rng.integers(2)
            for f in rng.permutation(N_FIELDS)
            for index in range(rng.integers(4) if row else 0)
        ]
        for row in range(n_rows)
    ]
    features = np.concatenate(row_features).astype(int)
    offsets = compute_offsets(list(map(len, row_features)))
    values = rng.normal(size=len(features))
    return Rows.from_sparse(N_FIELDS, offsets, features // FIELD_SIZE, features, values)


def compute_reference_step(factors, sums, rows, inputs, loss):
    """Return the changes that one block of rows makes, by the formula in `step_kernel`.

    `sums` has the four columns of the kernel's `linear`. The indices a and b are entries of row r.
    """
    offsets, fields, features, values = rows.to_sparse().arrays
    factor_changes, sum_changes = np.zeros_like(factors), np.zeros_like(sums)
    damping = DAMPING * len(inputs.order) / (sums[-1, 3] + 1)
    factor_damping = damping / compute_curvature_divisor(*factors.shape[1:])
    for r in inputs.order:
        entries = range(offsets[r], offsets[r + 1])
        partners = {a: np.zeros(factors.shape[1:]) for a in entries}
        for a, b in permutations(entries, 2):
            partners[a][fields[b]] += values[b] * factors[features[b], fields[a]]
        score = sums[-1, 0] + (inputs.score_offsets[r] if len(inputs.score_offsets) else 0)
        pooled = np.zeros((N_FIELDS, *factors.shape[1:]))
        for a in entries:
            pair_term = (factors[features[a]] * partners[a]).sum() / 2
            score += values[a] * (sums[features[a], 0] + pair_term)
            pooled[fields[a]] += values[a] * factors[features[a]]
        if rows.is_dense:
            pooled[range(N_FIELDS), range(N_FIELDS)] = 0
        sample_weight = inputs.sample_weights[r] if len(inputs.sample_weights) else 1
        gradient = sample_weight * loss.compute_derivatives(inputs.labels[r], score)[0]
        hessian = sample_weight * loss.compute_derivatives(loss.link.apply_inverse(score), score)[1]
        row_curvatures = hessian * (len(entries) + 1), hessian * len(entries) * (pooled**2).sum()
        for a in *entries, None:
            feature, value = (-1, 1) if a is None else (features[a], values[a])
            increments = (
                value**2 * np.array([0, gradient**2, *row_curvatures]) / [1, 1, 1, N_FIELDS]
            )
            _, accumulator, linear_curvature, factor_curvature = sums[feature] + increments
            root = np.sqrt(accumulator)
            increments[0] = (
                -gradient * value / (root / inputs.linear_rate + damping * linear_curvature)
            )
            if a is None:
                increments[3] = 1
            else:
                denominator = root / inputs.factor_rate + factor_damping * factor_curvature
                factor_changes[feature] -= gradient * value * partners[a] / denominator
            sum_changes[feature] += increments
    decay = len(inputs.order) / (CURVATURE_ROWS + len(inputs.order))
    sum_changes[:, 2:] -= decay * (sums + sum_changes)[:, 2:]
    return factor_changes, sum_changes


def read_state(backend):
    sums = np.column_stack([backend.weights.linear, backend.export_state()["curvatures"]])
    return np.asarray(backend.weights.current.factors, np.float64), sums.astype(np.float64)


@pytest.mark.parametrize(
    ("is_dense", "n_factors", "loss", "block_rows"),
    [
        (True, 4, LOGISTIC, 6),
        (False, 21, SQUARED, 6),
        (False, 0, SQUARED, 6),
        (False, 4, TweedieLoss(1.5), 6),
        (True, 1000, LOGISTIC, 1),  # Several blocks of units.
    ],
)
def test_steps_match_the_formula(triton_device, is_dense, n_factors, loss, block_rows):
    rng = np.random.default_rng(1)
    rows = make_rows(rng, 2 * block_rows, is_dense)
    labels, sample_weights, score_offsets = rng.random((3, len(rows)), np.float32)
    backend = GpuBackend(make_shared_weights(n_factors), torch.device(triton_device))
    # A later block of units sees the steps of an earlier one, which is a second-order difference.
    factor_rate, tolerance = (0.5, 1e-5) if block_rows > 1 else (0.01, 1e-2)
    for order in np.split(rng.permutation(len(rows)), 2):
        inputs = StepInputs(order, labels, EMPTY_FLOATS, loss.kernel_code, 0.2, factor_rate)
        inputs = inputs._replace(loss_parameter=loss.kernel_parameter)
        if not is_dense:
            inputs = inputs._replace(sample_weights=sample_weights, score_offsets=score_offsets)
        initial_state = read_state(backend)
        expected_changes = compute_reference_step(*initial_state, rows, inputs, loss)
        reported_row_counts = []
        backend.run_steps(rows, inputs, reported_row_counts.append)
        for initial, final, expected in zip(initial_state, read_state(backend), expected_changes):
            atol = tolerance * np.abs(expected).max(initial=0)
            assert_allclose(final - initial, expected, rtol=0, atol=atol)
        assert reported_row_counts == [len(order)]


def test_identical_rows_in_flight_do_not_overshoot(triton_device):
    n_rows, label, features = 32, 5, [0, FIELD_SIZE, 2 * FIELD_SIZE]
    backend = GpuBackend(make_shared_weights(0), torch.device(triton_device))
    labels = np.full(n_rows, label, np.float32)
    inputs = StepInputs(np.arange(n_rows), labels, EMPTY_FLOATS, SQUARED.kernel_code, 100.0, 100.0)

    def compute_absolute_error():
        return abs(backend.weights.linear[[*features, -1], 0].sum() - label)

    initial_error = compute_absolute_error()
    backend.run_steps(Rows.from_dense(np.tile(features, (n_rows, 1))), inputs, lambda _: None)
    assert compute_absolute_error() < initial_error


def test_scores_of_joined_dense_and_sparse_rows_match_the_cpu(triton_device):
    rng = np.random.default_rng(4)
    device = torch.device(triton_device)
    weights = make_shared_weights(5)
    chunks = [make_rows(rng, 5, is_dense) for is_dense in (False, True, False)]
    average = GpuBackend(weights, device).weights.average
    rows = DeviceRows.concat([DeviceRows.upload(chunk, device) for chunk in chunks])
    actual = rows.compute_scores(average.table.tensor, average.layout, average.linear.tensor)
    assert_allclose(actual.cpu(), weights.average.score(Rows.concat(chunks)), atol=1e-5)


@pytest.mark.parametrize("n_factors", [0, 13])
def test_shrinkage_matches_the_cpu(triton_device, monkeypatch, n_factors):
    monkeypatch.setattr(gpu_backend, "SHRINKAGE_BLOCK_SIZE", 16)  # One block is within a field.
    rng = np.random.default_rng(2)
    features = np.delete(np.arange(N_FEATURES), np.s_[::4])
    inputs = ShrinkageInputs(
        features,
        np.int16(features // FIELD_SIZE),
        *rng.random((2, len(features)), np.float32),
        epoch_fraction=0.5,
        linear_penalty=0.7,
        factor_rate=2.0,
        penalties=rng.random((N_FIELDS, N_FIELDS), np.float32),
        averaging_weight=0.3,
    )
    weights = make_shared_weights(n_factors)
    backends = GpuBackend(weights, torch.device(triton_device)), CpuBackend(deepcopy(weights), 1)
    results = []
    for backend in backends:
        current, average, linear, _ = backend.weights
        current.factors[3] = 1
        squared_norms, is_linear_bounded = backend.shrink_and_average(inputs)
        assert is_linear_bounded
        arrays = squared_norms, current.table, average.table, average.linear, linear
        results.append([np.array(array) for array in arrays])
        linear[features[-1], 0] = np.nan
        assert not backend.shrink_and_average(inputs).is_linear_bounded
    for actual, expected in zip(*results):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_smoothing_matches_the_cpu(triton_device):
    inputs = make_smoothing_inputs(np.random.default_rng(3), N_FIELDS, FIELD_SIZE)
    weights = make_shared_weights(5)
    backend = GpuBackend(weights, torch.device(triton_device))
    backend.smooth_factors(inputs)
    CpuBackend(weights, 1).smooth_factors(inputs)
    assert_array_equal(backend.weights.current.table, weights.current.table)


def test_a_model_that_cannot_fit_is_refused_before_allocation(triton_device, monkeypatch):
    monkeypatch.setattr(gpu_backend, "get_free_bytes", lambda _: gpu_backend.RESERVED_BYTES)
    monkeypatch.delattr(gpu_backend, "upload_array")
    with pytest.raises(DeviceMemoryError, match="needs 0.5 GB.* a lower `n_factors`"):
        GpuBackend(make_shared_weights(4), torch.device(triton_device))
