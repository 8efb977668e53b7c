"""Measure how much of an extreme regression label the other rows explain.

A label that they explain is signal, which a solver must fit. One that they do not is noise, which
a solver must not memorize. All labels here are standardized.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, Int64Array
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.store import ExampleStore

TAIL_START = 3.0  # In standard deviations of the labels.
MIN_TAIL_VARIANCE = 0.5  # Of a heavy tail. It is 0.03 for normal labels, 0.35 for exponential ones.
MIN_EXPLAINED_FRACTION = 0.1  # Of the tail. Chance explains up to about 0.05.
LIMIT_PER_ROOT_ROW = 0.3  # The more rows a feature has, the larger the label that they average out.
MAX_PAIR_WORK = 2e7  # Rows times field pairs: a fraction of a second.
MIN_SQUARE_SUM = 1e-3  # Of a feature's values in other rows. Prevents a division by zero.


class Winsorization(NamedTuple):
    """Clips labels at a magnitude of `limit`, and adds the `offset` that restores their mean."""

    limit: float
    offset: float

    def clip_labels(self, labels: Float32Array) -> Float32Array:
        """It calls only methods that a tensor on a GPU has too."""
        return labels.clip(-self.limit, self.limit) + np.float32(self.offset)


class FeatureEffects:
    """A least-squares fit of the labels of `windows` by each feature alone."""

    def __init__(self, windows: Iterable[Examples], n_features: int) -> None:
        self._sums = np.zeros((2, n_features))
        for window in windows:
            features = window.rows.to_sparse().arrays.features
            for sums, terms in zip(self._sums, self._compute_terms(window), strict=True):
                sums += np.bincount(features, terms, n_features)

    @staticmethod
    def _compute_terms(examples: Examples) -> Float64Array:
        """Return each entry's weighted value times its label, and its weighted squared value."""
        offsets, _, _, values = examples.rows.to_sparse().arrays
        row_lengths = np.diff(offsets)
        weights = np.repeat(examples.sample_weights_or_ones.astype(np.float64), row_lengths)
        return weights * values * np.stack([np.repeat(examples.labels, row_lengths), values])

    def compute_effects(self, examples: Examples) -> tuple[Int64Array, Float64Array]:
        """Return each entry's row, and its prediction of that row's label from the other rows."""
        offsets, _, features, values = examples.rows.to_sparse().arrays
        product_sums, square_sums = self._sums[:, features] - self._compute_terms(examples)
        entry_rows = np.repeat(np.arange(len(examples)), np.diff(offsets))
        return entry_rows, values * product_sums / np.maximum(square_sums, MIN_SQUARE_SUM)

    def compute_largest_effects(self, examples: Examples) -> Float64Array:
        """Return the largest magnitude among the effects of each row."""
        entry_rows, effects = self.compute_effects(examples)
        largest_effects = np.zeros(len(examples))
        np.maximum.at(largest_effects, entry_rows, np.abs(effects))
        return largest_effects


def estimate_effect_variance(examples: Examples, n_features: int) -> float:
    """Return an unbiased estimate of the variance of an effect, relative to that of a label."""
    weights = examples.sample_weights_or_ones
    labels = examples.labels - np.average(examples.labels, weights=weights)
    centered = replace(examples, labels=labels)
    entry_rows, effects = FeatureEffects([centered], n_features).compute_effects(centered)
    weighted_labels = (weights * labels)[entry_rows].astype(np.float64)
    square_sum = max(np.sum(weighted_labels * labels[entry_rows]), MIN_SQUARE_SUM)
    return float(np.sum(weighted_labels * effects) / square_sum)


def _iter_pair_effects(examples: Examples) -> Iterator[Float64Array]:
    """Yield for each field pair the mean label of the other rows that have a row's two features."""
    offsets, fields, features, _ = examples.rows.to_sparse().arrays
    field_features = np.zeros((fields.max(initial=0) + 1, len(examples)), np.int64)
    field_features[fields, np.repeat(np.arange(len(examples)), np.diff(offsets))] = features + 1
    n_pairs = int(MAX_PAIR_WORK / len(examples))
    for left, right in islice(combinations(field_features, 2), n_pairs):
        codes, _ = KeyCounter().add(left << 32 | right)
        label_sums = np.bincount(codes, examples.labels)[codes] - examples.labels
        yield np.abs(label_sums) / np.maximum(np.bincount(codes)[codes] - 1, 1)


def _explains_tail(effects: Float64Array, examples: Examples, tail_start: float) -> bool:
    magnitudes = np.abs(examples.labels)
    weights = examples.sample_weights_or_ones * (magnitudes > tail_start)
    explained_sum = weights @ np.minimum(effects, magnitudes)
    return bool(explained_sum > MIN_EXPLAINED_FRACTION * (weights @ magnitudes))


def _sum_squared_labels(examples: Examples) -> float:
    return float(np.sum(examples.sample_weights_or_ones * examples.labels**2, dtype=np.float64))


def choose_winsorization(examples: ExampleStore, n_features: int) -> Winsorization | None:
    """Return None unless the labels have a heavy tail that no feature or feature pair explains."""
    square_sum = sum(map(_sum_squared_labels, examples.iter_windows()))
    if not square_sum:
        return None
    # This is far below 1 if the largest labels are in the validation rows.
    deviation = math.sqrt(square_sum / examples.weight_sum)
    tail_start = TAIL_START * deviation
    tail = Examples.concat(
        [
            window.take(np.flatnonzero(np.abs(window.labels) > tail_start))
            for window in examples.iter_windows()
        ]
    )
    if _sum_squared_labels(tail) < MIN_TAIL_VARIANCE * square_sum:
        return None
    feature_effects = FeatureEffects(examples.iter_windows(), n_features)
    if _explains_tail(feature_effects.compute_largest_effects(tail), tail, tail_start):
        return None
    window = next(iter(examples.iter_windows()))
    if any(_explains_tail(effects, window, tail_start) for effects in _iter_pair_effects(window)):
        return None
    limit = max(tail_start, LIMIT_PER_ROOT_ROW * deviation * math.sqrt(len(examples) / n_features))
    excesses = tail.labels - np.clip(tail.labels, -limit, limit)
    excess_sum = np.sum(tail.sample_weights_or_ones * excesses, dtype=np.float64)
    return Winsorization(limit, offset=float(excess_sum / examples.weight_sum))
