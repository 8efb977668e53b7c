"""Run the SGD, shrinkage and smoothing kernels through `CpuBackend`."""

import numpy as np
from kernels import formula

from fieldwise.arrays import compute_offsets
from fieldwise.kernels.solvers.shrinkage import SmoothingInputs
from fieldwise.kernels.solvers.workspace import StepInputs
from fieldwise.losses import LOGISTIC
from fieldwise.training.base.backend import SharedWeights
from fieldwise.training.sgd.cpu_backend import CpuBackend

INITIAL_ACCUMULATOR = 2.0


def make_backend(parameters, threads=1):
    """Return a backend partitioned for `threads`, and its weights, copied from `parameters`."""
    n_features = len(parameters.linear)
    linear = np.full((n_features + 1, 2), INITIAL_ACCUMULATOR, np.float32)
    linear[:, 0] = *parameters.linear, parameters.bias
    weights = SharedWeights(
        current=parameters.take(np.arange(n_features)),
        average=parameters.take(np.arange(n_features)),
        linear=linear,
        field_bounds=np.arange(parameters.n_fields + 1) * formula.FEATURES_PER_FIELD,
    )
    backend = CpuBackend(weights, threads)
    backend.repartition_table(backend.max_threads)
    return backend, weights


def make_step_inputs(rng, n_rows, loss=LOGISTIC):
    return StepInputs(
        labels=rng.integers(0, 2, n_rows).astype(np.float32),
        sample_weights=rng.uniform(0.5, 2, n_rows).astype(np.float32),
        order=rng.permutation(n_rows),
        loss_code=loss.kernel_code,
        linear_rate=0.1,
        factor_rate=0.05,
    )


def run_epoch(backend, weights, rows, inputs):
    """Take the steps of `inputs`. Return copies of the resulting factors and `linear` array."""
    with backend.epoch_context():
        backend.run_steps(rows, inputs, lambda n_rows: None)
    with backend.host_layout():
        return weights.current.factors.copy(), weights.linear.copy()


def make_smoothing_inputs(rng, n_fields, field_size):
    """Return a chain of random length in each field. Some rates and variances are 0."""
    lengths = rng.integers(1, field_size, n_fields)
    bounds = compute_offsets(lengths)
    features = [f * field_size + 1 + np.arange(length) for f, length in enumerate(lengths)]
    rates, widths, couplings, variances = rng.uniform(0.1, 2, (4, bounds[-1])).astype(np.float32)
    couplings[bounds[1:] - 1] = 0
    rates[rng.random(len(rates)) < 0.1] = 0
    variances[rng.random(len(variances)) < 0.5] = 0
    return SmoothingInputs(
        chain_bounds=bounds,
        chain_fields=np.arange(n_fields, dtype=np.int16),
        features=np.concatenate(features),
        rates=rates,
        widths=widths,
        couplings=couplings,
        deviation_variances=variances,
        penalties=rng.random((n_fields, n_fields), np.float32),
    )
