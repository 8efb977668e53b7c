"""Convert dense vectors to entries. `data.encoding.vectors.projection` defines the terms."""

import numpy as np

from fieldwise.arrays import Float32Array, Int16Array, Int32Array, Int64Array
from fieldwise.kernels.base.jit import kernel

# Bounds a coordinate, so that one extreme vector cannot make SGD diverge. Part of the model format.
MAX_COORDINATE = 8.0


@kernel
def project_vectors(
    elements: Float32Array, mean: Float32Array, weights: Float32Array, coordinates: Float32Array
) -> bool:
    """Write the coordinates of each vector. All arrays are flat, in row-major order.

    A coordinate that is not finite becomes NaN. Return whether there is none. Unlike with BLAS, the
    rounding does not depend on a vector's index, so equal vectors have equal coordinates.
    """
    length = len(mean)
    rank = len(weights) // length
    centered = np.empty(length, np.float32)
    is_finite = True
    for i in range(len(elements) // length):
        vector = elements[i * length :]
        for j in range(length):
            centered[j] = vector[j] - mean[j]
        for k in range(0, rank, 2):  # Two sums share each load of `centered`.
            next_k = min(k + 1, rank - 1)
            first_weights, second_weights = weights[k * length :], weights[next_k * length :]
            first_sum = second_sum = np.float32(0)
            for j in range(length):
                first_sum += first_weights[j] * centered[j]
                second_sum += second_weights[j] * centered[j]
            coordinates[i * rank + k] = first_sum
            coordinates[i * rank + next_k] = second_sum
    for i in range(len(coordinates)):
        if np.isfinite(coordinates[i]):
            coordinates[i] = min(max(coordinates[i], -MAX_COORDINATE), MAX_COORDINATE)
        else:
            coordinates[i] = np.nan
            is_finite = False
    return is_finite


@kernel
def insert_coordinates(
    offsets: Int64Array,
    fields: Int16Array,
    features: Int32Array,
    values: Float32Array,
    fallback_feature: int,
    rank: int,
    codes: Int64Array,
    coordinates: Float32Array,
    new_fields: Int16Array,
    new_features: Int32Array,
    new_values: Float32Array,
) -> int:
    """Copy sparse rows to the last three arrays, update `offsets`, and return the entry count.

    In row r, the entry of `fallback_feature` is replaced by the `rank` coordinates of the vector
    `codes[r]`, unless that is negative.
    """
    n_entries = 0
    start = 0
    for r in range(len(codes)):
        for e in range(start, offsets[r + 1]):
            if features[e] == fallback_feature and codes[r] >= 0:
                for k in range(rank):
                    new_fields[n_entries + k] = fields[e]
                    new_features[n_entries + k] = fallback_feature + 1 + k
                    new_values[n_entries + k] = coordinates[codes[r] * rank + k]
                n_entries += rank
            else:
                new_fields[n_entries] = fields[e]
                new_features[n_entries] = features[e]
                new_values[n_entries] = values[e]
                n_entries += 1
        start = offsets[r + 1]
        offsets[r + 1] = n_entries
    return n_entries
