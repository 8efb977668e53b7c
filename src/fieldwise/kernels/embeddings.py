"""The sparse parts of a step of `training.positives.solver`. BLAS does the dense parts.

`rows` are sparse, and `table` has a vector for each feature. A `slots` array maps a few indices to
consecutive integers, and holds -1 for all others.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, Float32Array2D, Int32Array, Int64Array
from fieldwise.kernels.base.jit import kernel
from fieldwise.kernels.scoring.pooling import RowArrays


class Positives(NamedTuple):
    """Context c has the positives from `offsets[c]` up to `offsets[c + 1]`, each item once."""

    offsets: Int64Array
    items: Int32Array
    weights: Float32Array


@kernel
def sum_vectors(rows: RowArrays, indices: Int64Array, table: Float32Array2D) -> Float32Array:
    """Return the sum of value * vector over the entries of each row in `indices`."""
    sums = np.zeros((len(indices), table.shape[1]), np.float32)
    for r in range(len(indices)):
        row_sum = sums[r]
        for e in range(rows.offsets[indices[r]], rows.offsets[indices[r] + 1]):
            vector = table[rows.features[e]]
            value = rows.values[e]
            for j in range(len(vector)):
                row_sum[j] += value * vector[j]
    return sums


@kernel
def collect_candidates(
    positives: Positives,
    contexts: Int64Array,
    draws: Int64Array,
    slots: Int32Array,
    candidates: Int64Array,
) -> int:
    """Write the distinct items of `draws` and of `contexts` to `candidates`, and their indices
    there to `slots`. Return their number.
    """
    count = 0
    for item in draws:
        if slots[item] < 0:
            slots[item] = count
            candidates[count] = item
            count += 1
    for context in contexts:
        for p in range(positives.offsets[context], positives.offsets[context + 1]):
            item = positives.items[p]
            if slots[item] < 0:
                slots[item] = count
                candidates[count] = item
                count += 1
    return count


@kernel
def convert_to_logit_gradients(
    exponentials: Float32Array2D,
    candidate_weights: Float32Array,
    inclusions: Float32Array,
    positives: Positives,
    contexts: Int64Array,
    slots: Int32Array,
) -> None:
    """Replace exp(logit) of each context and candidate by the gradient of the softmax loss.

    A term of the partition function is exp(logit) * candidate weight. For the context's own
    positives, which are always candidates, `inclusions` cancels the weight's sampling correction.
    """
    for r in range(len(contexts)):
        terms = exponentials[r]
        start, stop = positives.offsets[contexts[r]], positives.offsets[contexts[r] + 1]
        weight_sum = np.float32(0)
        for p in range(start, stop):
            slot = slots[positives.items[p]]
            terms[slot] *= inclusions[slot]
            weight_sum += positives.weights[p]
        partition = np.float32(0)
        for j in range(len(terms)):
            partition += terms[j] * candidate_weights[j]
        scale = weight_sum / partition
        for j in range(len(terms)):
            terms[j] *= candidate_weights[j] * scale
        for p in range(start, stop):
            terms[slots[positives.items[p]]] -= positives.weights[p]


@kernel
def step_vectors(
    rows: RowArrays,
    indices: Int64Array,
    gradients: Float32Array2D,
    row_weights: Float32Array,
    penalties: Float32Array,
    learning_rate: float,
    table: Float32Array2D,
    accumulators: Float32Array,
    slots: Int32Array,
) -> None:
    """Take one AdaGrad step on each feature of the rows in `indices`.

    `gradients` are by the rows' sums of vectors. A row adds row weight * |value| * penalty *
    vector to the gradient of each of its features, except in the last element, which is a bias.
    """
    n_entries = 0
    for row in indices:
        n_entries += rows.offsets[row + 1] - rows.offsets[row]
    width = table.shape[1]
    features = np.empty(n_entries, np.int32)
    sums = np.empty((n_entries, width), np.float32)
    count = 0
    for r in range(len(indices)):
        row_gradient = gradients[r]
        for e in range(rows.offsets[indices[r]], rows.offsets[indices[r] + 1]):
            feature = rows.features[e]
            if slots[feature] < 0:
                slots[feature] = count
                features[count] = feature
                for j in range(width):
                    sums[count, j] = 0
                count += 1
            gradient = sums[slots[feature]]
            vector = table[feature]
            value = rows.values[e]
            penalty = row_weights[r] * abs(value) * penalties[feature]
            for j in range(width - 1):
                gradient[j] += value * row_gradient[j] + penalty * vector[j]
            gradient[width - 1] += value * row_gradient[width - 1]
    for slot in range(count):
        feature = features[slot]
        slots[feature] = -1
        gradient = sums[slot]
        squared_norm = np.float32(0)
        for j in range(width):
            squared_norm += gradient[j] * gradient[j]
        accumulators[feature] += squared_norm
        step = np.float32(learning_rate / np.sqrt(accumulators[feature]))
        vector = table[feature]
        for j in range(width):
            vector[j] -= step * gradient[j]
