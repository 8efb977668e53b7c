"""Forecast each item's share of the next rows, as a mixture of exponentially decayed counts.

Time is measured in rows. The mixture weights maximize the likelihood of rows that were not yet
counted, so they favor short half-lives on news, and the undecayed counts on a stable catalogue.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, FloatArray, Int32Array, Int64Array

# In rows. A mixture interpolates between them. The last is that of the undecayed counts.
HALF_LIVES = np.array([*(256 * 4**power for power in range(8)), np.inf])
MIN_MIXTURE_WEIGHT = 1e-3  # Lets the older counts order the items that have no recent row.
PRIOR_ROWS = 200  # The previous mixture counts as this many rows, so a tiny update keeps it.
EM_ITERATIONS = 100  # Similar components make the EM algorithm converge slowly.
N_FIRST_FORECASTS = 8  # A first fit checks this many forecasts, in the later half of the log,
FIRST_HORIZON_FRACTION = 1 / 64  # each on this fraction of its rows.
MIN_RELATIVE_SHARE = 1e-6  # Of the mean share. Keeps every logarithm finite.

_Forecast = tuple[FloatArray, Float64Array]  # Each component's shares of some items; their counts.


@dataclass(frozen=True, eq=False)
class Popularity:
    counts: Float32Array  # (half-lives, items)
    mixture: Float64Array  # (half-lives,), with a sum of 1.

    @classmethod
    def create_empty(cls, n_items: int) -> Self:
        mixture = np.isinf(HALF_LIVES).astype(np.float64)
        return cls(np.zeros((len(HALF_LIVES), n_items), np.float32), mixture)

    @property
    def total_weight(self) -> float:
        return float(self.counts[-1].sum(dtype=np.float64))

    @property
    def half_life(self) -> float:
        """The median of the mixture."""
        return float(HALF_LIVES[np.searchsorted(np.cumsum(self.mixture), 0.5)])

    def compute_shares(self) -> Float64Array:
        mixture = np.maximum(self.mixture, MIN_MIXTURE_WEIGHT)
        shares: Float64Array = mixture / mixture.sum() @ self._normalize_counts(slice(None))
        return np.maximum(shares, MIN_RELATIVE_SHARE / len(shares))

    def _normalize_counts(self, items: Int64Array | slice) -> FloatArray:
        totals = self.counts.sum(axis=1, keepdims=True, dtype=np.float64)
        return self.counts[:, items] / np.maximum(totals, np.finfo(np.float32).tiny)  # type: ignore[no-any-return]

    def add_rows(self, items: Int32Array, weights: Float32Array) -> Self:
        """Count rows that are in time order, and keep the mixture."""
        ages = np.arange(len(items), dtype=np.float64)[::-1]
        counts = self.counts * np.exp2(-len(items) / HALF_LIVES)[:, None].astype(np.float32)
        for component, half_life in zip(counts, HALF_LIVES, strict=True):
            component += np.bincount(items, weights * np.exp2(-ages / half_life), len(component))
        return replace(self, counts=counts)

    def learn_first_rows(self, items: Int32Array, weights: Float32Array) -> Self:
        """Count a whole log, and fit the mixture to forecasts within it."""
        horizon = max(int(FIRST_HORIZON_FRACTION * len(items)), 1)
        starts = np.linspace(len(items) // 2, len(items) - horizon, N_FIRST_FORECASTS).astype(int)
        return self._learn_rows(items, weights, np.unique(starts).tolist(), horizon)

    def learn_new_rows(self, items: Int32Array, weights: Float32Array) -> Self:
        """Count an update, and fit the mixture to forecasts of it and of its later half.

        Only the second forecast can show that items which were unknown have become popular.
        """
        return self._learn_rows(items, weights, [0, len(items) // 2], len(items))

    def _learn_rows(
        self, items: Int32Array, weights: Float32Array, starts: list[int], horizon: int
    ) -> Self:
        popularity = self
        forecasts = []
        for previous, start in zip([0, *starts], starts, strict=False):
            popularity = popularity.add_rows(items[previous:start], weights[previous:start])
            rows = slice(start, start + horizon)
            counts = np.bincount(items[rows], minlength=self.counts.shape[1]).astype(np.float64)
            known = np.flatnonzero((counts > 0) & (popularity.counts[-1] > 0))
            forecasts.append((popularity._normalize_counts(known), counts[known]))
        popularity = popularity.add_rows(items[starts[-1] :], weights[starts[-1] :])
        return replace(popularity, mixture=_fit_mixture(forecasts, self.mixture))


def _fit_mixture(forecasts: list[_Forecast], previous: Float64Array) -> Float64Array:
    """Return the most probable mixture weights, under a Dirichlet prior at `previous`."""
    shares = np.hstack([shares for shares, _ in forecasts])
    counts = np.concatenate([counts for _, counts in forecasts])
    mixture = np.full(len(previous), 1 / len(previous))
    for _ in range(EM_ITERATIONS):
        mixture = mixture * (shares @ (counts / (mixture @ shares))) + PRIOR_ROWS * previous
        mixture /= mixture.sum()
    return mixture
