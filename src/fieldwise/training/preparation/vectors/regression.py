"""Ridge regression on a fixed set of vectors, with the prior that the targets make most likely."""

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, FloatArray
from fieldwise.data.base.float_lists import iter_row_chunks

COVARIANCE_CHUNK_ROWS = 4096  # Bounds the memory of a weighted copy, and float32 rounding error.
MIN_RELATIVE_VARIANCE = 1e-6  # Of the first principal axis. A smaller variance is rounding error.
MIN_RELATIVE_DEVIATION = 1e-6  # Of an element's mean. Likewise.
MAX_DEVIATION_RATIO = 4  # To the median. An element beyond it has another unit, and is rescaled.
# The prior variance of an axis's effect is proportional to a power of the axis's variance: 1 is
# ordinary ridge regression, 0 is that on whitened vectors, and 2 favors the leading axes.
PRIOR_EXPONENTS = np.array([0.0, 1.0, 2.0])
MEAN_SIGNAL_RATIOS = np.geomspace(1e-3, 1e5, 33)  # Of that variance to the noise variance.


class VectorRegression:
    """`matrix` is centered and rescaled in place: it becomes (vectors - `mean`) * `scales`."""

    def __init__(self, matrix: Float32Array, weights: FloatArray) -> None:
        self.matrix = matrix
        self.weights = weights = (weights / weights.mean()).astype(np.float32)
        chunks = list(iter_row_chunks(matrix))
        sums = sum(weights[rows].astype(np.float64) @ matrix[rows] for rows in chunks)
        self.mean = np.asarray(sums / weights.sum(dtype=np.float64), np.float32)
        matrix -= self.mean
        squares = sum(np.square(matrix[rows], dtype=np.float64).sum(axis=0) for rows in chunks)
        self.scales = _compute_scales(np.sqrt(squares / len(matrix)), self.mean)
        matrix *= self.scales

        variances, axes = _compute_principal_axes(matrix, np.sqrt(weights)[:, None])
        is_kept = variances > MIN_RELATIVE_VARIANCE * variances[0]
        self._singular_values = np.sqrt(variances[is_kept])
        # Column k maps a vector to its k-th principal component, with a sum of squares of 1.
        self.whitening = (axes[:, is_kept] / self._singular_values).astype(np.float32)

    @property
    def n_axes(self) -> int:
        return len(self._singular_values)

    def fit_coefficients(self, targets: Float32Array) -> Float32Array:
        """Return (length, n_targets) coefficients. Each column of `targets` gets its own prior."""
        n_vectors = len(targets)
        targets = targets - self.weights @ targets / np.float32(n_vectors)
        weighted_targets = self.weights[:, None] * targets
        effects = ((weighted_targets.T @ self.matrix) @ self.whitening).T.astype(np.float64)
        total_squares = np.einsum("ij,ij->j", weighted_targets, targets, dtype=np.float64)
        residual_squares = np.maximum(total_squares - (effects**2).sum(axis=0), 0)

        shapes = self._singular_values ** (2 * PRIOR_EXPONENTS[:, None])
        shapes /= shapes.mean(axis=1, keepdims=True)
        ratios = np.multiply.outer(MEAN_SIGNAL_RATIOS, shapes).reshape(-1, self.n_axes)
        # Twice the negative log marginal likelihood, at the best noise variance.
        noise_squares = residual_squares + (1 / (1 + ratios)) @ effects**2
        deviances = (n_vectors - 1) * np.log(np.maximum(noise_squares, np.finfo(float).tiny))
        deviances += np.log1p(ratios).sum(axis=1, keepdims=True)
        best_ratios = ratios[deviances.argmin(axis=0)].T
        return self.whitening @ (effects * best_ratios / (1 + best_ratios)).astype(np.float32)


def _compute_scales(deviations: Float64Array, mean: Float32Array) -> Float32Array:
    """Return 0 for a constant element. The others get deviations of about 1."""
    varies = deviations > np.maximum(MIN_RELATIVE_DEVIATION * np.abs(mean), np.finfo("f4").tiny)
    scales = np.zeros(len(mean), np.float32)
    if varies.any():
        ratios = deviations[varies] / np.median(deviations[varies])
        ratios = np.clip(ratios, 1 / MAX_DEVIATION_RATIO, MAX_DEVIATION_RATIO)
        scales[varies] = ratios / deviations[varies]
    return scales


def _compute_principal_axes(
    matrix: Float32Array, row_scales: Float32Array
) -> tuple[Float64Array, Float64Array]:
    """Return the squared singular values in descending order, and the axes as columns."""
    n_vectors, length = matrix.shape
    if n_vectors < length:  # The Gram matrix of the rows is the smaller one.
        scaled = (matrix * row_scales).astype(np.float64)
        variances, left_axes = np.linalg.eigh(scaled @ scaled.T)
        axes = scaled.T @ left_axes / np.sqrt(np.maximum(variances, np.finfo(float).tiny))
    else:
        covariance = np.zeros((length, length))
        for start in range(0, n_vectors, COVARIANCE_CHUNK_ROWS):
            rows = slice(start, start + COVARIANCE_CHUNK_ROWS)
            chunk = matrix[rows] * row_scales[rows]
            covariance += chunk.T @ chunk
        variances, axes = np.linalg.eigh(covariance)
    return variances[::-1], axes[:, ::-1]
