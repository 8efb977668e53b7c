"""The Triton kernel that scores a row and takes its step.

The step is that of `kernels.solvers.sgd`. Programs add their steps atomically and take no locks, so
a score misses the steps of the other rows *in flight*. For a frequent feature, so many stale steps
would overshoot. Its denominator therefore includes the curvature of the loss that those rows are
expected to have along its linear weight, or along its factors:

    step = -rate * gradient / (sqrt(accumulator) + rate * damping * curvature per row)

`damping` is proportional to the rows in flight. A rare feature takes nearly the CPU's step.
`pair_kernels` describes the rows and the blocks.
"""

# Triton parses the annotations of a kernel, and accepts only its own types.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from fieldwise.kernels.solvers import loss, workspace
from fieldwise.torch.gpu.pair_kernels import (
    LANES,
    compute_entry_derivatives,
    compute_linear_terms,
    compute_pair_terms,
    count_iterations,
    load_entry,
    load_entry_range,
    load_partners,
    load_updated_entries,
    locate_units,
)

# The values of `Loss.kernel_code`. A kernel can read a global only if it is a `constexpr`.
LOGISTIC_CODE = tl.constexpr(loss.LOGISTIC_LOSS)
SQUARED_CODE = tl.constexpr(loss.SQUARED_LOSS)
TWEEDIE_CODE = tl.constexpr(loss.TWEEDIE_LOSS)
MAX_LOG_MEAN = tl.constexpr(loss.MAX_LOG_MEAN)
MAX_TWEEDIE_GRADIENT = tl.constexpr(loss.MAX_TWEEDIE_GRADIENT)

# The columns of `linear`. One atomic operation adds to all of a feature's.
WEIGHT = tl.constexpr(workspace.WEIGHT)
ACCUMULATOR = tl.constexpr(workspace.ACCUMULATOR)
LINEAR_CURVATURE = tl.constexpr(2)  # Summed over the recent rows.
FACTOR_CURVATURE = tl.constexpr(3)
SUMMED_ROWS = FACTOR_CURVATURE  # The bias has no factors, and counts the rows in those sums.
LINEAR_STRIDE = LANES


@triton.jit
def _compute_loss_derivatives(labels, scores, loss_parameter, LOSS_CODE: tl.constexpr):
    """Return the gradients by the scores, and the Hessians if each label equals its prediction."""
    if LOSS_CODE == LOGISTIC_CODE:
        probabilities = tl.sigmoid(scores)
        gradients = probabilities - labels
        hessians = probabilities * (1 - probabilities)
    elif LOSS_CODE == TWEEDIE_CODE:
        log_means = tl.clamp(scores, -MAX_LOG_MEAN, MAX_LOG_MEAN)
        means = tl.exp(log_means)
        multipliers = tl.exp((1 - loss_parameter) * log_means)
        gradients = multipliers * (means - labels)
        gradients = tl.clamp(gradients, -MAX_TWEEDIE_GRADIENT, MAX_TWEEDIE_GRADIENT)
        hessians = multipliers * means
    else:
        tl.static_assert(LOSS_CODE == SQUARED_CODE, "LOSS_CODE has no Triton implementation")
        gradients = scores - labels
        hessians = tl.full(scores.shape, 1.0, tl.float32)
    return gradients, hessians


@triton.jit
def _load_sums(pointers, mask):
    """Load rows of `linear`. A masked row is all 1, so that its unused step size is finite."""
    return tl.load(pointers, mask, other=1.0, cache_modifier=".cg")


@triton.jit
def _get_column(sums, COLUMN: tl.constexpr):
    is_column = tl.arange(0, LANES)[None, None, :] == COLUMN
    return tl.sum(tl.where(is_column, sums, 0.0), 2, keep_dims=True)


@triton.jit
def _compute_step_sizes(sums, squared_gradient, curvature, rate, damping, COLUMN: tl.constexpr):
    """`sums` is some rows of `linear`. The next two arguments are this row's terms of them."""
    root = tl.sqrt(_get_column(sums, ACCUMULATOR) + squared_gradient)
    return rate / (root + rate * damping * (_get_column(sums, COLUMN) + curvature))


@triton.jit
def _compute_linear_increments(sums, gradient, linear_curvature, factor_curvature, rate, damping):
    """Return what one entry adds to its feature's row of `linear`."""
    squared_gradient = gradient * gradient
    step_size = _compute_step_sizes(
        sums, squared_gradient, linear_curvature, rate, damping, LINEAR_CURVATURE
    )
    column = tl.arange(0, LANES)[None, None, :]
    curvatures = tl.where(column == LINEAR_CURVATURE, linear_curvature, factor_curvature)
    increments = tl.where(column == ACCUMULATOR, squared_gradient, curvatures)
    return tl.where(column == WEIGHT, -step_size * gradient, increments)


@triton.jit(do_not_specialize=["start", "stop", "bias_index"])
def take_steps(
    table, linear, features, values, offsets, labels, sample_weights, score_offsets, row_order,
    start, stop, bias_index, loss_parameter, linear_rate, factor_rate,
    linear_damping, factor_damping,
    N_FIELDS: tl.constexpr, N_FACTORS: tl.constexpr, PADDED_FACTORS: tl.constexpr,
    STRIDE: tl.constexpr, LOSS_CODE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_UNITS: tl.constexpr, BLOCK_FIELDS: tl.constexpr,
):  # fmt: skip
    """Take a step for each row of `row_order[start:stop]`. Programs take blocks of rows in turn.

    `sample_weights` is None if all are 1, and `score_offsets` if all are 0.
    """
    column = tl.arange(0, LANES)[None, None, :]
    bias_pointers = linear + bias_index.to(tl.int64) * LINEAR_STRIDE + column
    rows_in_flight = tl.num_programs(0) * BLOCK_ROWS
    for first_index in range(start + tl.program_id(0) * BLOCK_ROWS, stop, rows_in_flight):
        index = first_index + tl.arange(0, BLOCK_ROWS)[:, None, None]
        row_mask = index < stop
        row = tl.load(row_order + index, row_mask, other=0).to(tl.int64)
        label = tl.load(labels + row, row_mask, other=0.0)
        if sample_weights is None:
            sample_weight = row_mask.to(tl.float32)
        else:
            sample_weight = tl.load(sample_weights + row, row_mask, other=0.0)
        if offsets is None:
            row_length = N_FIELDS
        else:
            row_length = tl.load(offsets + (row + 1) * N_FIELDS, row_mask, other=0)
            row_length -= tl.load(offsets + row * N_FIELDS, row_mask, other=0)

        bias_sums = _load_sums(bias_pointers, column < LANES)
        score = _get_column(bias_sums, WEIGHT) + compute_linear_terms(
            linear, features, values, offsets, row, row_mask, N_FIELDS, BLOCK_FIELDS, LINEAR_STRIDE
        )
        squared_norm = 0.0
        if N_FACTORS > 0:
            pair_term, squared_norm, partners = compute_pair_terms(
                table, features, values, offsets, row, row_mask,
                N_FIELDS, N_FACTORS, PADDED_FACTORS, STRIDE, BLOCK_ROWS, BLOCK_UNITS,
            )  # fmt: skip
            score += pair_term
        if score_offsets is not None:
            score += tl.load(score_offsets + row, row_mask, other=0.0)
        gradient, hessian = _compute_loss_derivatives(label, score, loss_parameter, LOSS_CODE)
        gradient *= sample_weight
        # All of a row's entries, and the bias, move its score together.
        linear_curvature = sample_weight * hessian * (row_length + 1)
        factor_curvature = sample_weight * hessian * row_length * squared_norm / N_FIELDS
        summed_rows = _get_column(bias_sums, SUMMED_ROWS) + 1

        if N_FACTORS > 0:
            for first_unit in range(0, N_FIELDS * STRIDE // LANES, BLOCK_UNITS):
                f, g, factor, mask = locate_units(
                    offsets, row_mask, first_unit, N_FIELDS, PADDED_FACTORS, STRIDE, BLOCK_UNITS
                )
                if N_FIELDS * STRIDE // LANES > BLOCK_UNITS:
                    partners = load_partners(
                        table, features, values, offsets, row, f, g, factor, mask,
                        N_FIELDS, PADDED_FACTORS, STRIDE,
                    )  # fmt: skip
                columns = g * PADDED_FACTORS + factor
                first_entry, entry_count = load_updated_entries(
                    offsets, row * N_FIELDS + f, f, g, mask
                )
                for j in range(count_iterations(offsets, entry_count)):
                    has_entry = entry_count > j
                    feature, value = load_entry(features, values, first_entry + j, has_entry)
                    sums = _load_sums(linear + feature * LINEAR_STRIDE + column, has_entry)
                    step_size = _compute_step_sizes(
                        sums, gradient * gradient * value * value, factor_curvature * value * value,
                        factor_rate, factor_damping / summed_rows, FACTOR_CURVATURE,
                    )  # fmt: skip
                    step = (-step_size * gradient) * compute_entry_derivatives(
                        table, offsets, feature, value, partners, columns, has_entry & (f == g),
                        STRIDE,
                    )  # fmt: skip
                    pointers = table + feature * STRIDE + columns
                    tl.atomic_add(pointers, step, has_entry, sem="relaxed")

        field = tl.arange(0, BLOCK_FIELDS)[None, :, None]
        field_start, field_length = load_entry_range(
            offsets, row * N_FIELDS + field, row_mask & (field < N_FIELDS)
        )
        damping = linear_damping / summed_rows
        for j in range(count_iterations(offsets, field_length)):
            linear_feature, x = load_entry(features, values, field_start + j, field_length > j)
            linear_pointers = linear + linear_feature * LINEAR_STRIDE + column
            increments = _compute_linear_increments(
                _load_sums(linear_pointers, field_length > j), gradient * x,
                linear_curvature * x * x, factor_curvature * x * x, linear_rate, damping,
            )  # fmt: skip
            tl.atomic_add(linear_pointers, increments, field_length > j, sem="relaxed")
        bias_increments = _compute_linear_increments(
            bias_sums, gradient, linear_curvature, row_mask.to(tl.float32), linear_rate, damping
        )
        tl.atomic_add(bias_pointers, tl.sum(bias_increments, 0, keep_dims=True), sem="relaxed")
