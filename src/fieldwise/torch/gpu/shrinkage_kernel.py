"""The Triton kernel for the pass between rounds, which `kernels.solvers.shrinkage` describes."""

# Triton parses the annotations of a kernel, and accepts only its own types.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from fieldwise.kernels.solvers import shrinkage
from fieldwise.torch.gpu.step_kernel import ACCUMULATOR, LINEAR_STRIDE, WEIGHT

MAX_LINEAR_WEIGHT = tl.constexpr(shrinkage.MAX_LINEAR_WEIGHT)


@triton.jit(do_not_specialize=["feature_count"])
def shrink_and_average(
    table, average_table, linear, average_linear,
    features, fields, prior_fractions, row_fractions, penalties, sums,
    feature_count, epoch_fraction, linear_penalty, factor_rate, averaging_weight,
    N_FIELDS: tl.constexpr, PADDED_FACTORS: tl.constexpr, STRIDE: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Shrink and average a block of `features`. `ShrinkageInputs` describes the arguments.

    `sums` receives the weighted squares of the factors, as (N_FIELDS, STRIDE), followed by the
    number of linear weights that have diverged.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)[:, None]
    is_feature = index < feature_count
    feature = tl.load(features + index, is_feature, other=0)
    accumulator = tl.load(linear + feature * LINEAR_STRIDE + ACCUMULATOR, is_feature, other=1.0)
    prior_fraction = tl.load(prior_fractions + index, is_feature, other=0.0)
    rate = epoch_fraction * prior_fraction / tl.sqrt(accumulator)

    weight = tl.load(linear + feature * LINEAR_STRIDE + WEIGHT, is_feature, other=0.0)
    weight /= 1 + rate * linear_penalty
    average_weight = tl.load(average_linear + feature, is_feature, other=0.0)
    average_weight = weight + (1 - averaging_weight) * (average_weight - weight)
    tl.debug_barrier()  # Several warps may load a weight, and one overwrites it.
    tl.store(linear + feature * LINEAR_STRIDE + WEIGHT, weight, is_feature)
    tl.store(average_linear + feature, average_weight, is_feature)
    diverged_count = tl.sum(tl.where(tl.abs(weight) < MAX_LINEAR_WEIGHT, 0.0, 1.0))
    tl.atomic_add(sums + N_FIELDS * STRIDE, diverged_count, diverged_count > 0, sem="relaxed")

    if PADDED_FACTORS > 0:
        f = tl.load(fields + tl.minimum(index, feature_count - 1)).to(tl.int32)
        first_field = tl.min(f)
        is_one_field = tl.max(f) == first_field
        row_fraction = tl.load(row_fractions + index, is_feature, other=0.0)
        for first_column in range(0, STRIDE, BLOCK_COLUMNS):
            columns = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
            g = columns // PADDED_FACTORS
            mask = is_feature & (columns < N_FIELDS * PADDED_FACTORS)
            penalty = tl.load(penalties + f * N_FIELDS + g, mask, other=0.0)
            offsets = feature * STRIDE + columns
            factors = tl.load(table + offsets, mask, other=0.0) / (1 + factor_rate * rate * penalty)
            average = tl.load(average_table + offsets, mask, other=0.0)
            tl.debug_barrier()
            tl.store(table + offsets, factors, mask)
            average = factors + (1 - averaging_weight) * (average - factors)
            tl.store(average_table + offsets, average, mask)
            squares = row_fraction * factors * factors
            if is_one_field:  # Features are sorted by field, so most blocks need few atomics.
                pointers = sums + first_field * STRIDE + columns
                column_sums = tl.sum(squares, 0, keep_dims=True)
                tl.atomic_add(pointers, column_sums, columns < STRIDE, sem="relaxed")
            else:
                tl.atomic_add(sums + f * STRIDE + columns, squares, mask, sem="relaxed")
