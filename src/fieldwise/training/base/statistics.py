"""Statistics of encoded training rows. Those of several shards can be merged."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fieldwise.arrays import BoolArray, Float32Array
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.kernels.solvers.feature_counts import count_features
from fieldwise.training.slates.sampling import draw_row_mask

MAX_SAMPLE_ROWS = 20_000  # Enough to correct the bias, and cheap to score after every epoch.
MIN_SAMPLE_ROWS = 5000  # Unless there are fewer rows. A smaller sample gives a noisy bias.
SAMPLE_FRACTION = 1 / 8  # Between those bounds, which keeps scoring it a small part of an epoch.


@dataclass(frozen=True, eq=False)
class DatasetStatistics:
    n_rows: int
    n_entries: int
    max_row_length: int
    weight_sum: float
    label_sum: float  # Weighted by the sample weights.
    feature_counts: Float32Array  # The sum of the sample weights of each feature's rows.
    is_pooled_field: BoolArray  # Whether some row has several features in the field.
    sample_chunks: tuple[Examples, ...]

    @classmethod
    def compute(cls, examples: ExampleStore, n_weights: int, n_fields: int) -> Self:
        """Make one pass over `examples`, which may be empty."""
        feature_counts = np.zeros(n_weights)
        is_pooled_field = np.zeros(n_fields, bool)
        n_rows = max(len(examples), 1)
        fraction = min(MAX_SAMPLE_ROWS / n_rows, max(SAMPLE_FRACTION, MIN_SAMPLE_ROWS / n_rows))
        rng = np.random.default_rng(0)
        sample_chunks = []
        for window in examples.iter_windows():
            sample_weights = window.sample_weights_or_empty
            count_features(window.rows.arrays, sample_weights, feature_counts, is_pooled_field)
            sample_chunks.append(window.take(np.flatnonzero(draw_row_mask(window, fraction, rng))))
        return cls(
            n_rows=len(examples),
            n_entries=examples.n_entries,
            max_row_length=examples.max_row_length,
            weight_sum=examples.weight_sum,
            label_sum=examples.label_sum,
            feature_counts=feature_counts.astype(np.float32),
            is_pooled_field=is_pooled_field,
            sample_chunks=(Examples.concat(sample_chunks),) if sample_chunks else (),
        )

    @property
    def mean_label(self) -> float:
        return self.label_sum / self.weight_sum

    @property
    def mean_row_length(self) -> float:
        return self.n_entries / self.n_rows

    @cached_property
    def sample(self) -> Examples:
        """A uniform random sample of the rows."""
        chunks = self.sample_chunks
        return chunks[0] if len(chunks) == 1 else Examples.concat(chunks)

    def limit_sample(self, n_total_rows: int) -> Self:
        """Thin a shard's sample, so that the merged sample of `n_total_rows` stays bounded."""
        if not self.n_rows:
            return self
        sample = self.sample
        size = int(np.ceil(min(len(sample), MAX_SAMPLE_ROWS * (self.n_rows / n_total_rows))))
        return replace(self, sample_chunks=(sample.take(np.arange(size) * len(sample) // size),))

    def merge(self, other: "DatasetStatistics") -> "DatasetStatistics":
        return DatasetStatistics(
            n_rows=self.n_rows + other.n_rows,
            n_entries=self.n_entries + other.n_entries,
            max_row_length=max(self.max_row_length, other.max_row_length),
            weight_sum=self.weight_sum + other.weight_sum,
            label_sum=self.label_sum + other.label_sum,
            feature_counts=self.feature_counts + other.feature_counts,
            is_pooled_field=self.is_pooled_field | other.is_pooled_field,
            sample_chunks=self.sample_chunks + other.sample_chunks,
        )
