"""The conditional Gaussian distribution of one vector of k floats, where 4 divides k.

Given observations y_i ~ N(dot(x_i, v), 1 / precision_i), the likelihood of v is summarized by a
*Gram block* of k * (k + 1) floats: the Gram matrix, followed by the information vector.

    gram        = sum of precision_i * outer(x_i, x_i)
    information = sum of precision_i * (y_i - dot(x_i, v)) * x_i

Vectors and Gram blocks are passed as pointers.
"""

from typing import Any

import numpy as np

from fieldwise.kernels.base.jit import inline
from fieldwise.kernels.base.simd import get_pointer, load4, load8, splat4, splat8, store, sum_lanes
from fieldwise.kernels.solvers.gibbs_arrays import SweepWorkspace


@inline
def fill_zeros(target: Any, size: int) -> None:
    for d in range(size):
        target[d] = 0


@inline
def add_scaled(target: Any, scale: Any, source: Any, size: int) -> None:
    for d in range(0, size, 4):
        store(target, d, load4(target, d) + splat4(scale) * load4(source, d))


@inline
def compute_dot(left: Any, right: Any, k: int) -> Any:
    products = load4(left, 0) * load4(right, 0)
    for d in range(4, k, 4):
        products = products + load4(left, d) * load4(right, d)
    return sum_lanes(products)


@inline
def add_observation(gram: Any, regressor: Any, precision: Any, information: Any, k: int) -> None:
    """Add an observation with x = `regressor`. `information` is `precision` times its residual."""
    for d in range(0, k, 4):
        chunk = load4(regressor, d)
        weighted = chunk * splat4(precision)
        for j in range(0, k, 4):
            for i in range(4):
                index = (j + i) * k + d
                store(gram, index, load4(gram, index) + splat4(regressor[j + i]) * weighted)
        store(gram, k * k + d, load4(gram, k * k + d) + splat4(information) * chunk)


@inline
def add_wide_observation(
    gram: Any, regressor: Any, precision: Any, information: Any, k: int
) -> None:
    """Like `add_observation`, with half the instructions. 8 must divide k."""
    for d in range(0, k, 8):
        chunk = load8(regressor, d)
        weighted = chunk * splat8(precision)
        for j in range(k):
            store(gram, j * k + d, load8(gram, j * k + d) + splat8(regressor[j]) * weighted)
        store(gram, k * k + d, load8(gram, k * k + d) + splat8(information) * chunk)


@inline
def update_information(gram: Any, scale: Any, delta: Any, k: int) -> None:
    """Update the information vector after v has changed by `scale * delta`."""
    for d in range(0, k, 4):
        product = splat4(0.0)
        for j in range(0, k, 4):
            index = j * k + d
            row_0 = splat4(delta[j]) * load4(gram, index)
            rows_0_1 = row_0 + splat4(delta[j + 1]) * load4(gram, index + k)
            row_2 = splat4(delta[j + 2]) * load4(gram, index + 2 * k)
            rows_2_3 = row_2 + splat4(delta[j + 3]) * load4(gram, index + 3 * k)
            product = product + (rows_0_1 + rows_2_3)
        store(gram, k * k + d, load4(gram, k * k + d) - splat4(scale) * product)


@inline
def take_normals(workspace: SweepWorkspace, count: int) -> Any:
    """Return a pointer to the next `count` standard normal draws."""
    if workspace.noise_cursor[0] + count > len(workspace.noise):
        workspace.noise_cursor[0] = 0
    workspace.noise_cursor[0] += count
    return get_pointer(workspace.noise, workspace.noise_cursor[0] - count)


@inline
def draw_vector(
    gram: Any, vector: Any, prior_precisions: Any, delta: Any, k: int, workspace: SweepWorkspace
) -> None:
    """Redraw `vector` one factor at a time, with overrelaxation, under zero-mean priors.

    Write its change to `delta`, and update the information vector of `gram`.
    """
    information = get_pointer(gram, k * k)
    noise = take_normals(workspace, k)
    mean_scale = np.float32(1 - workspace.relaxation)
    noise_scale = np.float32(np.sqrt(1 - workspace.relaxation**2))
    for d in range(k):
        variance = np.float32(1) / (gram[d * k + d] + prior_precisions[d])
        # The summands that do not depend on the preceding factor's draw.
        independent_step = (
            noise_scale * np.sqrt(variance) * noise[d]
            - mean_scale * variance * prior_precisions[d] * vector[d]
        )
        delta[d] = mean_scale * variance * information[d] + independent_step
        add_scaled(information, -delta[d], get_pointer(gram, d * k), k)
    add_scaled(vector, np.float32(1), delta, k)
