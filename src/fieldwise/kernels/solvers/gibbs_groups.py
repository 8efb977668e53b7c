"""Gibbs updates of one group: its coefficient vectors and its prior scales.

`gibbs_arrays` defines the terms and k. `vectors` is a pointer that global coefficient indices
address, and the group's k scales start at `state.scales[scale_offset]`.
"""

from typing import Any

import numpy as np

from fieldwise.kernels.base.jit import helper
from fieldwise.kernels.base.simd import get_pointer, load4, splat4, store
from fieldwise.kernels.solvers.gibbs_arrays import ChainState, DesignArrays, SweepWorkspace
from fieldwise.kernels.solvers.gibbs_gaussian import (
    add_scaled,
    draw_vector,
    fill_zeros,
    take_normals,
    update_information,
)

MIN_SCALE = np.float32(1e-4)  # Updates multiply a scale, so a scale of zero would remain zero.
PROPOSAL_WIDTH = 1.5  # Of a log scale. Divided by sqrt(n_vectors + 1), as the posterior narrows.


@helper
def sum_coefficients(
    design: DesignArrays,
    start: int,
    stop: int,
    vectors: Any,
    pattern_vectors: Any,
    n_patterns: int,
    k: int,
) -> None:
    """Set `pattern_vectors` to the weighted sums of the coefficients from `start` up to `stop`."""
    nonzero_offsets = get_pointer(design.nonzero_offsets, 0)
    patterns = get_pointer(design.nonzero_patterns, 0)
    weights = get_pointer(design.nonzero_weights, 0)
    fill_zeros(pattern_vectors, n_patterns * k)
    for coefficient in range(start, stop):
        for nonzero in range(nonzero_offsets[coefficient], nonzero_offsets[coefficient + 1]):
            pattern_vector = get_pointer(pattern_vectors, patterns[nonzero] * k)
            add_scaled(pattern_vector, weights[nonzero], get_pointer(vectors, coefficient * k), k)


@helper
def draw_coefficients(
    design: DesignArrays, group: int, vectors: Any, scales: Any, k: int, workspace: SweepWorkspace
) -> None:
    """Redraw a group's vectors given its `scales`, and update `workspace.pattern_grams`."""
    gram_size = k * (k + 1)
    pattern_grams = get_pointer(workspace.pattern_grams, 0)
    gram = get_pointer(workspace.scratch, 0)
    prior_precisions = get_pointer(workspace.scratch, gram_size)
    delta = get_pointer(workspace.scratch, gram_size + k)
    nonzero_offsets = get_pointer(design.nonzero_offsets, 0)
    patterns = get_pointer(design.nonzero_patterns, 0)
    weights = get_pointer(design.nonzero_weights, 0)
    coefficient_offsets = design.coefficient_offsets
    for d in range(k):
        prior_precisions[d] = 1 / scales[d] ** 2
    for coefficient in range(coefficient_offsets[group], coefficient_offsets[group + 1]):
        start = nonzero_offsets[coefficient]
        stop = nonzero_offsets[coefficient + 1]
        vector = get_pointer(vectors, coefficient * k)
        if stop == start + 1 and weights[start] == 1:  # Its Gram block is its only pattern's.
            pattern_gram = get_pointer(pattern_grams, patterns[start] * gram_size)
            draw_vector(pattern_gram, vector, prior_precisions, delta, k, workspace)
        elif stop > start:
            for d in range(0, gram_size, 4):
                summed = splat4(0.0)
                for nonzero in range(start, stop):
                    # The Gram matrix is quadratic in the weight, and the information is linear.
                    scale = weights[nonzero] * weights[nonzero] if d < k * k else weights[nonzero]
                    summed = summed + splat4(scale) * load4(
                        pattern_grams, patterns[nonzero] * gram_size + d
                    )
                store(gram, d, summed)
            draw_vector(gram, vector, prior_precisions, delta, k, workspace)
            for nonzero in range(start, stop):
                pattern_gram = get_pointer(pattern_grams, patterns[nonzero] * gram_size)
                update_information(pattern_gram, weights[nonzero], delta, k)


@helper
def draw_scales_centered(
    design: DesignArrays,
    group: int,
    vectors: Any,
    state: ChainState,
    scale_offset: int,
    k: int,
    workspace: SweepWorkspace,
) -> None:
    """Redraw a group's scales given its vectors, by a Metropolis step on their logarithms."""
    square_sums = get_pointer(workspace.scratch, 0)
    n_vectors = 0  # Coefficients with no nonzeros are never drawn, and do not count.
    fill_zeros(square_sums, k)
    coefficient_offsets = design.coefficient_offsets
    for coefficient in range(coefficient_offsets[group], coefficient_offsets[group + 1]):
        n_vectors += design.nonzero_offsets[coefficient + 1] > design.nonzero_offsets[coefficient]
        for d in range(0, k, 4):
            chunk = load4(vectors, coefficient * k + d)
            store(square_sums, d, load4(square_sums, d) + chunk * chunk)
    for d in range(k):
        noise = take_normals(workspace, 3)
        current = state.scales[scale_offset + d]
        step = noise[0] * PROPOSAL_WIDTH / np.sqrt(n_vectors + 1)
        proposal = current * np.exp(step)
        log_ratio = (1 - n_vectors) * step - square_sums[d] * (1 / proposal**2 - 1 / current**2) / 2
        log_ratio -= (proposal**2 - current**2) / (2 * state.scale_variances[scale_offset + d])
        # Half the sum of two squared normal draws is an exponential draw, like -log(uniform).
        if proposal > MIN_SCALE and -log_ratio < (noise[1] ** 2 + noise[2] ** 2) / 2:
            state.scales[scale_offset + d] = proposal


@helper
def draw_scales_noncentered(
    design: DesignArrays,
    f: int,
    group: int,
    vectors: Any,
    state: ChainState,
    scale_offset: int,
    k: int,
    workspace: SweepWorkspace,
) -> None:
    """Draw a multiplier for each factor, and apply it to both the group's scales and its vectors.

    The centered draw alone barely moves a scale that has few observations. Interweaving the two
    draws mixes well for any number of observations (Yu and Meng, 2011).
    """
    gram_size = k * (k + 1)
    pattern_grams = get_pointer(workspace.pattern_grams, 0)
    n_patterns = design.n_patterns[f]
    gram = get_pointer(workspace.scratch, 0)
    prior_precisions = get_pointer(workspace.scratch, gram_size)
    delta = get_pointer(prior_precisions, k)
    multipliers = get_pointer(prior_precisions, 2 * k)
    start = design.coefficient_offsets[group]
    stop = design.coefficient_offsets[group + 1]
    summands = get_pointer(workspace.pattern_vectors, 2 * workspace.pattern_vectors.shape[1])

    # The multipliers' Gram block, from the group's summand of each pattern's vector.
    sum_coefficients(design, start, stop, vectors, summands, n_patterns, k)
    fill_zeros(gram, gram_size)
    for p in range(n_patterns):
        pattern_gram = get_pointer(pattern_grams, p * gram_size)
        summand = get_pointer(summands, p * k)
        for d in range(0, k, 4):
            for j in range(k + 1):
                outer = load4(summand, d) * splat4(summand[j] if j < k else np.float32(1))
                index = j * k + d
                store(gram, index, load4(gram, index) + outer * load4(pattern_gram, index))

    for d in range(k):
        prior_precisions[d] = (
            state.scales[scale_offset + d] ** 2 / state.scale_variances[scale_offset + d]
        )
        multipliers[d] = 1
    draw_vector(gram, multipliers, prior_precisions, delta, k, workspace)
    for d in range(k):
        if abs(multipliers[d]) * state.scales[scale_offset + d] < MIN_SCALE:
            multipliers[d] = 1
            delta[d] = 0
        state.scales[scale_offset + d] *= abs(multipliers[d])
    for coefficient in range(start, stop):
        for d in range(0, k, 4):
            index = coefficient * k + d
            store(vectors, index, load4(vectors, index) * load4(multipliers, d))

    pattern_delta = prior_precisions  # Reuses the buffer.
    for p in range(n_patterns):
        for d in range(0, k, 4):
            store(pattern_delta, d, load4(summands, p * k + d) * load4(delta, d))
        update_information(
            get_pointer(pattern_grams, p * gram_size), np.float32(1), pattern_delta, k
        )
