"""`ScoredRows`: what a comparison and the segments retain of each evaluated row."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fieldwise.arrays import Float64Array, Int64Array


@dataclass(frozen=True, slots=True, eq=False)
class ScoredRows:
    """Each array has shape (n_rows,). Scores precede the inverse link."""

    labels: Float64Array
    scores: Float64Array
    sample_weights: Float64Array | None = None  # They include `impressions` as a factor.
    groups: Int64Array | None = None
    impressions: Float64Array | None = None
    baseline_scores: Float64Array | None = None
    log_exposures: Float64Array | None = None  # Scores include them. 0 for an exposure of 0.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def sample_weights_or_ones(self) -> Float64Array:
        return _fill_with_ones(self.sample_weights, len(self))

    @property
    def impressions_or_ones(self) -> Float64Array:
        return _fill_with_ones(self.impressions, len(self))

    def _list_columns(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]

    def take(self, indices: NDArray[Any]) -> Self:
        """`indices` may also be a mask."""
        columns: list[Any] = [
            None if column is None else column[indices] for column in self._list_columns()
        ]
        return type(self)(*columns)

    def drop_zero_weights(self) -> Self:
        weights = self.sample_weights
        return self if weights is None or weights.all() else self.take(weights > 0)

    @classmethod
    def concat(cls, batches: list[Self]) -> Self:
        """Only the sample weights may be None in some of `batches` and not in others."""
        lengths = list(map(len, batches))
        columns: list[Any] = [
            None
            if all(chunk is None for chunk in chunks)
            else np.concatenate(list(map(_fill_with_ones, chunks, lengths)))
            for chunks in zip(*(batch._list_columns() for batch in batches), strict=True)
        ]
        return cls(*columns)


def _fill_with_ones(values: NDArray[Any] | None, n_rows: int) -> NDArray[Any]:
    return np.broadcast_to(1.0, n_rows) if values is None else values
