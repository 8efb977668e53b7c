"""A running sum of matrix products, truncated to a maximum rank."""

from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array

MIN_RELATIVE_EIGENVALUE = 1e-6  # Smaller eigenvalues of a float32 Gram matrix are rounding error.
MIN_EIGENVALUE = 1e-30  # Prevents a division by zero for a zero matrix.


class Factorization(NamedTuple):
    """The matrix `left @ right.T`, with columns in decreasing order of singular value."""

    left: Float32Array
    right: Float32Array
    singular_values: Float64Array  # Of the weighted matrix. Each side has their square roots.


class LowRankSum:
    """A matrix stored as `left @ right.T`, where the columns of `left` are orthonormal.

    Its rows are scaled by `left_weights` and its columns by `right_weights`, so that truncation
    has the least error where the weights are largest: for frequent features.
    """

    def __init__(
        self, left_weights: Float32Array, right_weights: Float32Array, max_rank: int
    ) -> None:
        self.max_rank = max_rank
        self._left_weights = left_weights[:, None]
        self._right_weights = right_weights[:, None]
        self._left = np.zeros((len(left_weights), 0), np.float32)
        self._right = np.zeros((len(right_weights), 0), np.float32)

    def add_product(self, left: Float32Array, right: Float32Array, decay: float) -> None:
        """Multiply the sum by `decay`, and add `left @ right.T`."""
        left = np.hstack([self._left, left * self._left_weights])
        right = np.hstack([self._right * np.float32(decay), right * self._right_weights])
        if len(left) <= self.max_rank:
            self._left = np.eye(len(left), dtype=np.float32)
            self._right = right @ left.T
            return
        # One step of subspace iteration is enough, as it starts from the previous sum's subspace.
        if len(right) > self.max_rank:
            subspace = right[:, : self.max_rank]
        else:
            subspace = np.eye(len(right), dtype=np.float32)
        basis = left @ ((right.T @ subspace) @ _compute_whitening_matrix(subspace))
        self._left = basis @ _compute_whitening_matrix(basis)
        self._right = right @ (left.T @ self._left)

    def compute_factorization(self, is_symmetric: bool = False) -> Factorization:
        """If `is_symmetric`, the matrix must be positive semidefinite, and `right` is `left`."""
        gram = (self._right.T @ self._right).astype(np.float64)
        eigenvalues, eigenvectors = np.linalg.eigh(gram)  # In increasing order.
        singular_values = np.sqrt(np.maximum(eigenvalues[::-1], MIN_EIGENVALUE))
        rotation = eigenvectors[:, ::-1]
        left = self._left @ (rotation * np.sqrt(singular_values)).astype(np.float32)
        left /= self._left_weights
        if is_symmetric:
            # For a singular value near 0, `right` is rounding error divided by its root. That is
            # harmless in a product with `left`, but not in a product with itself.
            return Factorization(left, left, singular_values)
        right = self._right @ (rotation / np.sqrt(singular_values)).astype(np.float32)
        return Factorization(left, right / self._right_weights, singular_values)


def _compute_whitening_matrix(matrix: Float32Array) -> Float32Array:
    """Return W such that `matrix @ W` is an orthonormal basis of the columns of `matrix`."""
    eigenvalues, eigenvectors = np.linalg.eigh((matrix.T @ matrix).astype(np.float64))
    threshold = max(eigenvalues.max(initial=0) * MIN_RELATIVE_EIGENVALUE, MIN_EIGENVALUE)
    is_nonzero = eigenvalues > threshold
    return (eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])).astype(np.float32)
