"""The input of a solver: encoded rows, their statistics, and the form of the model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, Int16Array, Int64Array
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.losses import Loss
from fieldwise.model.family import Family
from fieldwise.training.base.statistics import DatasetStatistics
from fieldwise.training.slates.objective import GroupSoftmax


@dataclass(frozen=True, eq=False)
class Problem:
    # The rows that this process holds, with labels standardized if the loss requires it.
    examples: ExampleStore
    statistics: DatasetStatistics  # Of all training rows, including those of other processes.
    encoder: Encoder
    loss: Loss
    family: Family
    n_hashed_pairs: int

    @classmethod
    def from_examples(
        cls,
        examples: ExampleStore,
        encoder: Encoder,
        loss: Loss,
        family: Family,
        n_hashed_pairs: int = 0,
    ) -> Self:
        n_weights = encoder.n_features + n_hashed_pairs
        n_fields = family.count_fields(encoder.n_fields)
        statistics = DatasetStatistics.compute(examples, n_weights, n_fields)
        return cls(examples, statistics, encoder, loss, family, n_hashed_pairs)

    @property
    def n_fields(self) -> int:
        return self.family.count_fields(self.encoder.n_fields)

    @property
    def n_weights(self) -> int:
        return self.encoder.n_features + self.n_hashed_pairs

    @property
    def has_pairs(self) -> bool:
        """Whether factors can affect any training row's score."""
        return self.family.has_factors and self.statistics.max_row_length > 1

    @property
    def field_bounds(self) -> Int64Array:
        return self.encoder.field_bounds if self.n_fields > 1 else np.array([0, self.n_weights])

    @cached_property
    def feature_fields(self) -> Int16Array:
        return np.repeat(np.arange(self.n_fields, dtype=np.int16), np.diff(self.field_bounds))

    @property
    def feature_counts(self) -> Float32Array:
        return self.statistics.feature_counts

    @property
    def initial_score(self) -> float:
        """The best constant raw score."""
        statistics = self.statistics
        return self.loss.compute_initial_score(statistics.label_sum, statistics.weight_sum)

    def compute_mean_loss(self, examples: Examples, raw_scores: Float64Array) -> float:
        """Return the loss per unit of sample weight."""
        if examples.groups is not None:
            weight_sum = float(examples.sample_weights_or_ones.sum(dtype=np.float64))
            return GroupSoftmax(examples, raw_scores).sum_losses() / weight_sum
        losses = self.loss.compute_losses(examples.labels, raw_scores)
        return float(np.average(losses, weights=examples.sample_weights))
