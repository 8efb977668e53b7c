"""One Gibbs sweep over the components of a Bayesian FFM. `gibbs_arrays` defines the terms and k.

Given each row's precision and residual, every vector is conditionally Gaussian. For a component,
one pass sums the rows into pattern pairs, another sums those into a Gram block for each pattern,
and all draws use the Gram blocks.

Indices: c is a row of `state.descriptors`, f a field, p a pattern, d a factor and r a row.
"""

from typing import Any

import numpy as np

from fieldwise.arrays import Float32Array
from fieldwise.kernels.base.jit import helper, inline, kernel
from fieldwise.kernels.base.simd import get_pointer, load4, splat4, store
from fieldwise.kernels.solvers.gibbs_arrays import (
    COMPONENT,
    FIRST_PATTERN_PAIR,
    LEFT_FIELD,
    LEFT_SCALE_OFFSET,
    LEFT_VECTOR_OFFSET,
    LINEAR,
    N_PATTERN_PAIRS,
    PADDED_FACTORS,
    RIGHT_FIELD,
    ChainState,
    DesignArrays,
    SweepWorkspace,
)
from fieldwise.kernels.solvers.gibbs_gaussian import (
    add_observation,
    add_scaled,
    add_wide_observation,
    compute_dot,
    draw_vector,
    fill_zeros,
    update_information,
)
from fieldwise.kernels.solvers.gibbs_groups import (
    draw_coefficients,
    draw_scales_centered,
    draw_scales_noncentered,
    sum_coefficients,
)


@inline
def _locate_side(
    design: DesignArrays, state: ChainState, c: int, side: int
) -> tuple[int, int, int, Any]:
    """Return a side's field, the start and stop of its coefficients, and their vectors.

    The pointer to the vectors is offset, so that global coefficient indices address it.
    """
    f = state.descriptors[c, LEFT_FIELD + side]
    start = design.coefficient_offsets[design.group_offsets[f]]
    stop = design.coefficient_offsets[design.group_offsets[f + 1]]
    vector_offset = state.descriptors[c, LEFT_VECTOR_OFFSET + side]
    vectors = get_pointer(
        state.vectors, vector_offset - start * state.descriptors[c, PADDED_FACTORS]
    )
    return f, start, stop, vectors


@helper
def _compute_pattern_vectors(
    design: DesignArrays, state: ChainState, c: int, side: int, workspace: SweepWorkspace
) -> None:
    """Write the vectors of a side's patterns to `workspace.pattern_vectors[side]`."""
    f, start, stop, vectors = _locate_side(design, state, c, side)
    pattern_vectors = get_pointer(
        workspace.pattern_vectors, side * workspace.pattern_vectors.shape[1]
    )
    n_patterns = design.n_patterns[f]
    k = state.descriptors[c, PADDED_FACTORS]
    sum_coefficients(design, start, stop, vectors, pattern_vectors, n_patterns, k)


@helper
def _draw_side(
    design: DesignArrays,
    state: ChainState,
    c: int,
    side: int,
    workspace: SweepWorkspace,
    update_scales: bool,
) -> None:
    """Redraw one side of a component, given the other side's pattern vectors."""
    f, _, _, vectors = _locate_side(design, state, c, side)
    k = state.descriptors[c, PADDED_FACTORS]
    gram_size = k * (k + 1)
    pattern_grams = get_pointer(workspace.pattern_grams, 0)
    statistics = get_pointer(workspace.pair_statistics, 0)
    stride = workspace.pattern_vectors.shape[1]
    pattern_vectors = get_pointer(workspace.pattern_vectors, side * stride)
    partner_vectors = get_pointer(workspace.pattern_vectors, (1 - side) * stride)
    pattern_pairs = get_pointer(design.pattern_pairs, 2 * state.descriptors[c, FIRST_PATTERN_PAIR])
    fill_zeros(pattern_grams, design.n_patterns[f] * gram_size)
    for pair in range(state.descriptors[c, N_PATTERN_PAIRS]):
        gram = get_pointer(pattern_grams, pattern_pairs[2 * pair + side] * gram_size)
        partner = get_pointer(partner_vectors, pattern_pairs[2 * pair + 1 - side] * k)
        if k == 4:  # Literals let the compiler unroll the loops for the usual values of k.
            add_observation(gram, partner, statistics[2 * pair], statistics[2 * pair + 1], 4)
        elif k == 8:
            add_wide_observation(gram, partner, statistics[2 * pair], statistics[2 * pair + 1], 8)
        else:
            add_observation(gram, partner, statistics[2 * pair], statistics[2 * pair + 1], k)
    # The statistics exclude this component's contribution, so subtract it from the information.
    for p in range(design.n_patterns[f]):
        update_information(
            get_pointer(pattern_grams, p * gram_size),
            np.float32(1),
            get_pointer(pattern_vectors, p * k),
            k,
        )
    for group in range(design.group_offsets[f], design.group_offsets[f + 1]):
        scale_offset = (
            state.descriptors[c, LEFT_SCALE_OFFSET + side] + (group - design.group_offsets[f]) * k
        )
        draw_coefficients(
            design, group, vectors, get_pointer(state.scales, scale_offset), k, workspace
        )
        if update_scales:
            draw_scales_centered(design, group, vectors, state, scale_offset, k, workspace)
            draw_scales_noncentered(design, f, group, vectors, state, scale_offset, k, workspace)
    _compute_pattern_vectors(design, state, c, side, workspace)


@helper
def _draw_within_field(
    design: DesignArrays, state: ChainState, c: int, workspace: SweepWorkspace, update_scales: bool
) -> None:
    """Redraw the interactions within a field, whose pattern pairs are its patterns.

    Write each pattern's contribution to `workspace.pattern_vectors[1]`. Only the field's first
    group, the features' coefficients, is drawn. A repeated feature's pair with itself is quadratic
    in its vector, so the draw uses a first-order approximation.
    """
    f, start, _, vectors = _locate_side(design, state, c, 0)
    k = state.descriptors[c, PADDED_FACTORS]
    group = design.group_offsets[f]
    gram_size = k * (k + 1)
    scale_offset = state.descriptors[c, LEFT_SCALE_OFFSET]
    stop = design.coefficient_offsets[group + 1]
    statistics = get_pointer(workspace.pair_statistics, 0)
    pattern_vectors = get_pointer(workspace.pattern_vectors, 0)
    contributions = get_pointer(workspace.pattern_vectors, workspace.pattern_vectors.shape[1])
    gram = get_pointer(workspace.scratch, 0)
    prior_precisions = get_pointer(workspace.scratch, gram_size)
    delta = get_pointer(prior_precisions, k)
    regressor = get_pointer(prior_precisions, 2 * k)
    nonzero_offsets = design.nonzero_offsets

    fill_zeros(pattern_vectors, design.n_patterns[f] * k)
    fill_zeros(contributions, design.n_patterns[f])
    for coefficient in range(start, stop):
        for nonzero in range(nonzero_offsets[coefficient], nonzero_offsets[coefficient + 1]):
            p = design.nonzero_patterns[nonzero]
            weight = design.nonzero_weights[nonzero]
            vector = get_pointer(vectors, coefficient * k)
            contributions[p] += weight * compute_dot(get_pointer(pattern_vectors, p * k), vector, k)
            contributions[p] += design.self_pair_weights[nonzero] * compute_dot(vector, vector, k)
            add_scaled(get_pointer(pattern_vectors, p * k), weight, vector, k)

    for d in range(k):
        prior_precisions[d] = 1 / state.scales[scale_offset + d] ** 2
    for coefficient in range(start, stop):
        vector = get_pointer(vectors, coefficient * k)
        nonzeros = range(nonzero_offsets[coefficient], nonzero_offsets[coefficient + 1])
        fill_zeros(gram, gram_size)
        for nonzero in nonzeros:
            p = design.nonzero_patterns[nonzero]
            weight = design.nonzero_weights[nonzero]
            # The regressor is the gradient of the pattern's contribution by `vector`.
            self_scale = splat4(np.float32(2) * design.self_pair_weights[nonzero] - weight * weight)
            for d in range(0, k, 4):
                weighted = splat4(weight) * load4(pattern_vectors, p * k + d)
                store(regressor, d, weighted + self_scale * load4(vector, d))
            precision = statistics[2 * p]
            information = statistics[2 * p + 1] - statistics[2 * p] * contributions[p]
            add_observation(gram, regressor, precision, information, k)
        if len(nonzeros):
            draw_vector(gram, vector, prior_precisions, delta, k, workspace)
            vector_dot_delta = compute_dot(vector, delta, k)
            delta_dot_delta = compute_dot(delta, delta, k)
            for nonzero in nonzeros:
                p = design.nonzero_patterns[nonzero]
                weight = design.nonzero_weights[nonzero]
                add_scaled(get_pointer(pattern_vectors, p * k), weight, delta, k)
                contributions[p] += weight * (
                    compute_dot(get_pointer(pattern_vectors, p * k), delta, k)
                    - weight * vector_dot_delta
                )
                contributions[p] += design.self_pair_weights[nonzero] * (
                    vector_dot_delta + vector_dot_delta - delta_dot_delta
                )
    if update_scales:
        draw_scales_centered(design, group, vectors, state, scale_offset, k, workspace)


@kernel
def draw_components(
    design: DesignArrays,
    state: ChainState,
    start: int,
    stop: int,
    precisions: Float32Array,
    residuals: Float32Array,
    workspace: SweepWorkspace,
    update_scales: bool,
) -> None:
    """Redraw the components in `state.descriptors[start:stop]`, and update `residuals`."""
    statistics = get_pointer(workspace.pair_statistics, 0)
    left_vectors = get_pointer(workspace.pattern_vectors, 0)
    right_vectors = get_pointer(workspace.pattern_vectors, workspace.pattern_vectors.shape[1])
    left_side: Any = np.int64(0)  # A literal would compile each helper once more.
    for c in range(start, stop):
        k = state.descriptors[c, PADDED_FACTORS]
        n_pairs = state.descriptors[c, N_PATTERN_PAIRS]
        row_pairs = get_pointer(
            design.row_pattern_pairs, state.descriptors[c, COMPONENT] * len(residuals)
        )
        contributions = get_pointer(state.contributions, state.descriptors[c, FIRST_PATTERN_PAIR])
        pattern_pairs = get_pointer(
            design.pattern_pairs, 2 * state.descriptors[c, FIRST_PATTERN_PAIR]
        )

        # Sum the rows into pattern pairs, with the residuals of a score without this component.
        fill_zeros(statistics, 2 * n_pairs)
        for r in range(len(residuals)):
            index = 2 * np.int64(row_pairs[r])
            precision = precisions[r]
            precision_sum = statistics[index] + precision
            information_sum = statistics[index + 1] + precision * residuals[r]
            statistics[index] = precision_sum
            statistics[index + 1] = information_sum
        for pair in range(n_pairs):
            statistics[2 * pair + 1] += statistics[2 * pair] * contributions[pair]

        is_within_field = state.descriptors[c, RIGHT_FIELD] == state.descriptors[c, LEFT_FIELD]
        is_linear = state.descriptors[c, RIGHT_FIELD] == LINEAR
        if is_within_field:
            _draw_within_field(design, state, c, workspace, update_scales)
        else:
            # A linear component has one side, whose partner is the constant vector (1, 0, ...).
            fill_zeros(right_vectors, k)
            right_vectors[0] = 1
            for side in range(left_side, 2 - is_linear):
                _compute_pattern_vectors(design, state, c, side, workspace)
            for side in range(left_side, 2 - is_linear):
                _draw_side(design, state, c, side, workspace, update_scales)

        score_deltas = statistics  # Reuses the buffer.
        for pair in range(n_pairs):
            left = get_pointer(left_vectors, pattern_pairs[2 * pair] * k)
            right = get_pointer(right_vectors, pattern_pairs[2 * pair + 1] * k)
            contribution = right_vectors[pair] if is_within_field else compute_dot(left, right, k)
            score_deltas[pair] = contribution - contributions[pair]
            contributions[pair] = contribution
        for r in range(len(residuals)):
            residuals[r] -= score_deltas[row_pairs[r]]
