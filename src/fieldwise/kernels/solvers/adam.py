"""An in-place Adam step on selected rows of a table."""

import numpy as np

from fieldwise.arrays import Float32Array2D, Int64Array
from fieldwise.kernels.base.jit import kernel
from fieldwise.kernels.base.layout import CACHE_LINE_FLOATS
from fieldwise.kernels.base.simd import get_pointer, prefetch


@kernel
def apply_adam_step(
    weights: Float32Array2D,
    first_moments: Float32Array2D,
    second_moments: Float32Array2D,
    row_indices: Int64Array,
    gradients: Float32Array2D,
    hyperparameters: tuple[np.float32, np.float32, np.float32, np.float32, np.float32, np.float32],
) -> None:
    """Update row `row_indices[i]` of `weights` and of both moments with `gradients[i]`.

    Of the `hyperparameters`, `step_size` is the learning rate over 1 - beta1^step, and
    `bias_correction` is 1 / sqrt(1 - beta2^step).
    """
    step_size, bias_correction, beta1, beta2, eps, weight_decay = hyperparameters
    stride = weights.shape[1]
    one = np.float32(1)
    for i in range(len(row_indices)):
        offset = row_indices[i] * stride
        next_offset = row_indices[min(i + 1, len(row_indices) - 1)] * stride
        for k in range(next_offset, next_offset + stride, CACHE_LINE_FLOATS):
            prefetch(weights, k)
            prefetch(first_moments, k)
            prefetch(second_moments, k)
        weight_row = get_pointer(weights, offset)
        first_moment_row = get_pointer(first_moments, offset)
        second_moment_row = get_pointer(second_moments, offset)
        gradient_row = get_pointer(gradients, i * stride)
        for k in range(stride):
            gradient = gradient_row[k] + weight_decay * weight_row[k]
            first_moment = beta1 * first_moment_row[k] + (one - beta1) * gradient
            second_moment = beta2 * second_moment_row[k] + (one - beta2) * gradient * gradient
            weight_row[k] = weight_row[k] - step_size * first_moment / (
                np.sqrt(second_moment) * bias_correction + eps
            )
            first_moment_row[k] = first_moment
            second_moment_row[k] = second_moment
