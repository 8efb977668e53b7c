"""Target statistics: the count and the label sum of each combination of values, and their bins."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fieldwise.arrays import Float32Array, FloatArray, Int32Array, Int64Array, Tensors
from fieldwise.data.encoding.transforms import STATISTIC_COUNT_EDGES, ColumnTransform

PRIOR_COUNT = 1  # The prior counts as this many rows. Part of the model format.
_TENSOR_DTYPES = {"keys": "int64", "counts": "float32", "sums": "float32"}


@dataclass(frozen=True, slots=True, eq=False)
class TargetStatistic:
    """Parallel arrays, with an element for each distinct key of one cross."""

    keys: Int64Array
    counts: Float32Array  # Sums of sample weights.
    sums: Float32Array  # Weighted sums of raw labels.

    def to_tensors(self) -> Tensors:
        return {name: getattr(self, name) for name in _TENSOR_DTYPES}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        """Invert `to_tensors`. Raise ValueError if the tensors are inconsistent."""
        expected_shape = (tensors["keys"].size,)
        for name, dtype in _TENSOR_DTYPES.items():
            array = tensors[name]
            if array.dtype != dtype or array.shape != expected_shape:
                raise ValueError(
                    f"a statistic's {name} are {array.dtype} of shape {array.shape}; "
                    f"expected {dtype} of shape {expected_shape}"
                )
        statistic = cls(**{name: tensors[name] for name in _TENSOR_DTYPES})
        if not (np.isfinite(statistic.counts).all() and np.isfinite(statistic.sums).all()):
            raise ValueError("a statistic has NaN or infinite values; expected finite values")
        return statistic


def compute_statistic_bins(
    transform: ColumnTransform, counts: FloatArray, sums: FloatArray
) -> Int32Array:
    """Return each bin's index among the transform's features. It is 0 for a count of about 0."""
    counts = np.maximum(counts, 0, dtype=np.float64)
    means = (sums.astype(np.float64) + PRIOR_COUNT * transform.prior) / (counts + PRIOR_COUNT)
    count_levels = np.searchsorted(STATISTIC_COUNT_EDGES, counts)
    mean_levels = np.searchsorted(transform.edges, means)
    bins = 1 + (count_levels - 1) * (len(transform.edges) + 1) + mean_levels
    return np.where(count_levels > 0, bins, 0).astype(np.int32)
