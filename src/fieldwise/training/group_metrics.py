"""Ranking metrics of each group: the scored rows of a slate, or the top-k list of a context.

    DCG@k = sum over ranks r <= k of  gain(label at r) / log2(r + 1)
    AP@k  = sum over positives at ranks r <= k of  (positives up to r) / r / min(k, positives)

NDCG@k is the DCG@k of the order by score, divided by that of the order by label. The reciprocal
rank is that of the first positive. A label above 0 is positive. Where scores tie, a metric is its
expected value over the orders of the tied rows (McSherry and Najork, ECIR 2008).
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fieldwise.arrays import BoolArray, Float64Array, FloatArray, Int64Array

MAX_RANK = 2**31  # Above every rank, so a larger k is equivalent.
MAX_EXPONENTIAL_LABEL = 30  # LightGBM's largest label. The gain is linear above it, so is finite.


class GroupValues(NamedTuple):
    """One metric of each group. Where it is undefined, the value and the weight are 0."""

    values: Float64Array
    weights: Float64Array

    @property
    def mean(self) -> float:
        """NaN if no group has a value."""
        return float(
            np.average(self.values, weights=self.weights) if self.weights.any() else np.nan
        )


def compute_gains(labels: ArrayLike) -> Float64Array:
    """Return 2^label - 1, and 0 for a negative label. Gains increase strictly with labels."""
    labels = np.maximum(np.asarray(labels, np.float64), 0)
    exponents = np.minimum(labels, MAX_EXPONENTIAL_LABEL)
    return np.exp2(exponents) * (1 + labels - exponents) - 1


def compute_discounts(ranks: Int64Array, k: int) -> Float64Array:
    """Return the DCG@k discount of each rank. Ranks start at 1."""
    return (ranks <= k) / np.log2(ranks + 1)


def _mark_run_starts(values: NDArray[np.generic]) -> BoolArray:
    """Mark the first element of each run of equal values."""
    is_start = np.ones(len(values), np.bool_)
    is_start[1:] = values[1:] != values[:-1]
    return is_start


def _sort_within_groups(group_indices: Int64Array, values: ArrayLike) -> Int64Array:
    """Return the order by increasing group index, and then by decreasing value."""
    order = np.argsort(values)[::-1]
    # Sorting one integer key is several times faster than `np.lexsort`.
    keys = np.sort(group_indices[order] << 32 | np.arange(len(order)))
    return order[keys & 0xFFFFFFFF]


def _compute_ranks(sorted_group_indices: Int64Array) -> Int64Array:
    """Return each row's rank within its group, from 1."""
    row_counts = np.bincount(sorted_group_indices)
    group_starts = np.cumsum(row_counts) - row_counts
    return np.arange(1, len(sorted_group_indices) + 1) - group_starts[sorted_group_indices]


class _TiedRows(NamedTuple):
    """The rows whose tie has a positive. Each array has an element for each such row."""

    group_indices: Int64Array
    ranks: Int64Array
    offsets: Int64Array  # The number of preceding rows in the tie.
    tie_sizes: Int64Array
    tie_positives: Int64Array
    preceding_positives: Int64Array  # In the group's ties of higher scores.


class RankedGroups:
    """Up to 2^31 rows, sorted by group and then by decreasing score.

    Each metric has a value for each distinct group, in increasing order of the keys. It is NaN for
    a group with no positive.
    """

    def __init__(self, groups: ArrayLike, labels: ArrayLike, scores: ArrayLike) -> None:
        keys, group_indices = np.unique(groups, return_inverse=True)
        self._n_groups = len(keys)
        self._order = order = _sort_within_groups(group_indices, scores)
        self._group_indices = group_indices[order]
        self._labels = np.asarray(labels)[order]
        self._ranks = _compute_ranks(self._group_indices)
        # A tie is a run of one or more rows with equal group and score.
        is_tie_start = (self._ranks == 1) | _mark_run_starts(np.asarray(scores)[order])
        self._tie_starts = np.flatnonzero(is_tie_start)
        self._tie_sizes = np.diff(self._tie_starts, append=len(order))

    def _sum_ties(self, row_values: NDArray[Any]) -> NDArray[Any]:
        return np.add.reduceat(row_values, self._tie_starts)

    def _sum_groups(self, group_indices: Int64Array, values: ArrayLike | None) -> Float64Array:
        return np.bincount(group_indices, values, self._n_groups).astype(np.float64, copy=False)

    def _sum_preceding_ties(self, tie_values: NDArray[Any]) -> NDArray[Any]:
        """Return for each tie the sum over its group's ties of higher scores."""
        prefix_sums = np.cumsum(tie_values) - tie_values
        first_ties = np.flatnonzero(self._ranks[self._tie_starts] == 1)
        return prefix_sums - prefix_sums[first_ties][self._group_indices[self._tie_starts]]

    @cached_property
    def _positive_counts(self) -> Float64Array:
        return self._sum_groups(self._group_indices, self._labels > 0)

    @cached_property
    def _tied_rows(self) -> _TiedRows:
        tie_positives = self._sum_ties((self._labels > 0).astype(np.int64))
        rows = np.flatnonzero(np.repeat(tie_positives > 0, self._tie_sizes))
        ties = np.searchsorted(self._tie_starts, rows, "right") - 1
        return _TiedRows(
            group_indices=self._group_indices[rows],
            ranks=self._ranks[rows],
            offsets=rows - self._tie_starts[ties],
            tie_sizes=self._tie_sizes[ties],
            tie_positives=tie_positives[ties],
            preceding_positives=self._sum_preceding_ties(tie_positives)[ties],
        )

    def compute_ndcgs(self, k: int) -> Float64Array:
        positives = np.flatnonzero(self._labels > 0)
        group_indices = self._group_indices[positives]
        gains = compute_gains(self._labels[positives])
        tie_discounts = self._sum_ties(compute_discounts(self._ranks, k)) / self._tie_sizes
        discounts = np.repeat(tie_discounts, self._tie_sizes)[positives]
        ideal_gains = gains[_sort_within_groups(group_indices, gains)]
        ideal_discounts = compute_discounts(_compute_ranks(group_indices), k)
        return _compute_ratios(
            self._sum_groups(group_indices, gains * discounts),
            self._sum_groups(group_indices, ideal_gains * ideal_discounts),
        )

    def compute_reciprocal_ranks(self) -> Float64Array:
        rows = self._tied_rows
        can_be_first = rows.offsets <= rows.tie_sizes - rows.tie_positives
        mask = can_be_first & (rows.preceding_positives == 0)
        group_indices, ranks, offsets, sizes, positives, _ = (column[mask] for column in rows)
        log_factorials = np.log(np.arange(sizes.max(initial=0) + 1).clip(min=1)).cumsum()

        def compute_log_binomials(totals: Int64Array, chosen: Int64Array) -> Float64Array:
            return log_factorials[totals] - log_factorials[chosen] - log_factorials[totals - chosen]

        # A row is the first positive if the tie's other positives are among the rows after it.
        probabilities = np.exp(
            compute_log_binomials(sizes - offsets - 1, positives - 1)
            - compute_log_binomials(sizes, positives)
        )
        reciprocal_ranks = self._sum_groups(group_indices, probabilities / ranks)
        return np.where(self._positive_counts > 0, reciprocal_ranks, np.nan)

    def compute_average_precisions(self, k: int) -> Float64Array:
        group_indices, ranks, offsets, sizes, positives, preceding_positives = self._tied_rows
        # The expected number of positives up to a row, given that the row is positive.
        hit_counts = preceding_positives + 1 + offsets * (positives - 1) / np.maximum(sizes - 1, 1)
        precisions = (ranks <= k) * (positives / sizes) * hit_counts / ranks
        max_hit_counts = np.minimum(self._positive_counts, min(k, MAX_RANK))
        return _compute_ratios(self._sum_groups(group_indices, precisions), max_hit_counts)

    def _compute_aucs(self, positive_rates: NDArray[Any], weights: Float64Array) -> Float64Array:
        """The arguments are in sorted order. A group's AUC is NaN unless it has both classes."""
        positives = self._sum_ties(weights * positive_rates)
        negatives = self._sum_ties(weights * (1 - positive_rates))
        tie_groups = self._group_indices[self._tie_starts]
        # Fractions of a group's total keep the prefix sums precise for any scale of the weights.
        positives, negatives = (
            np.nan_to_num(_compute_ratios(values, self._sum_groups(tie_groups, values)[tie_groups]))
            for values in (positives, negatives)
        )
        correct_pairs = negatives * (self._sum_preceding_ties(positives) + positives / 2)
        all_pairs = self._sum_groups(tie_groups, positives) * self._sum_groups(
            tie_groups, negatives
        )
        return _compute_ratios(self._sum_groups(tie_groups, correct_pairs), all_pairs)

    def compute_group_values(
        self, k: int, sample_weights: FloatArray | None = None, *, labels_are_rates: bool = False
    ) -> dict[str, GroupValues]:
        """Return every metric by name. A group's weight is the mean sample weight of its rows.

        With `labels_are_rates`, the AUC splits a row into a positive and a negative by its label.
        """
        weights = np.ones(len(self._order))
        if sample_weights is not None:
            weights[:] = sample_weights[self._order]
        weight_sums = self._sum_groups(self._group_indices, weights)
        mean_weights = weight_sums / self._sum_groups(self._group_indices, None)
        aucs = self._compute_aucs(self._labels if labels_are_rates else self._labels > 0, weights)
        metrics = {
            f"ndcg@{k}": (self.compute_ndcgs(k), mean_weights),
            "mrr": (self.compute_reciprocal_ranks(), mean_weights),
            f"map@{k}": (self.compute_average_precisions(k), mean_weights),
            "mean_group_auc": (aucs, mean_weights),
            "grouped_auc": (aucs, weight_sums),
        }
        return {
            name: GroupValues(np.nan_to_num(values), group_weights * ~np.isnan(values))
            for name, (values, group_weights) in metrics.items()
        }


def _compute_ratios(numerators: Float64Array, denominators: Float64Array) -> Float64Array:
    """Return NaN for 0 / 0, without a warning."""
    with np.errstate(invalid="ignore"):
        return numerators / denominators


def compute_group_ndcgs(
    groups: ArrayLike, labels: ArrayLike, scores: ArrayLike, k: int
) -> Float64Array:
    """Return each group's NDCG@k in the order of `np.unique(groups)`, or NaN if it has no positive.

    `groups` has an integer key for each row, in any row order.
    """
    return RankedGroups(groups, labels, scores).compute_ndcgs(k)


class TopKHits:
    """The ranks at which top-k lists have the items of held-out interactions.

    `recommendations` is (contexts, ranks, items), and `interactions` is (contexts, items).
    Contexts are numbered from 0 and ranks from 1. Items are any integers.
    """

    def __init__(
        self,
        recommendations: tuple[Int64Array, Int64Array, Int64Array],
        interactions: tuple[Int64Array, Int64Array],
    ) -> None:
        contexts, ranks, items = recommendations
        relevant_contexts, relevant_items = interactions

        # Number the items from 0, so that one integer identifies a (context, item) pair.
        distinct_items, item_codes = np.unique(
            np.concatenate([items, relevant_items]), return_inverse=True
        )
        n_items = len(distinct_items)
        relevant_pairs = np.unique(relevant_contexts * n_items + item_codes[len(items) :])
        recommended_pairs, first_indices = np.unique(
            contexts * n_items + item_codes[: len(items)], return_index=True
        )
        hits = first_indices[np.isin(recommended_pairs, relevant_pairs)]
        hits = hits[np.lexsort((ranks[hits], contexts[hits]))]
        evaluated_contexts, self._relevant_counts = np.unique(
            relevant_pairs // n_items, return_counts=True
        )
        self._context_indices = np.searchsorted(evaluated_contexts, contexts[hits])
        self._ranks = ranks[hits]

    def compute_group_values(self, k: int) -> dict[str, GroupValues]:
        """Return every metric by name, with a value for each context that has an interaction."""
        n_contexts = len(self._relevant_counts)

        def sum_hits(values: ArrayLike) -> Float64Array:
            values = np.where(self._ranks <= k, values, 0)
            return np.bincount(self._context_indices, values, n_contexts).astype(np.float64)

        hit_counts = sum_hits(1.0)
        hit_numbers = _compute_ranks(self._context_indices)  # From 1 within a context.
        max_hit_counts = np.minimum(self._relevant_counts, min(k, MAX_RANK))
        ideal_dcgs = compute_discounts(np.arange(1, max_hit_counts.max() + 1), k).cumsum()
        metrics = {
            "recall": hit_counts / self._relevant_counts,
            "ndcg": sum_hits(compute_discounts(self._ranks, k)) / ideal_dcgs[max_hit_counts - 1],
            "mrr": sum_hits((hit_numbers == 1) / self._ranks),
            "map": sum_hits(hit_numbers / self._ranks) / max_hit_counts,
            "hit_rate": np.minimum(hit_counts, 1),
        }
        weights = np.ones(n_contexts)
        return {f"{name}@{k}": GroupValues(values, weights) for name, values in metrics.items()}


def compute_top_k_metrics(
    recommendations: tuple[Int64Array, Int64Array, Int64Array],
    interactions: tuple[Int64Array, Int64Array],
    k: int,
) -> dict[str, Any]:
    """Return the mean recall@k and NDCG@k over the contexts that have an interaction.

    The arguments are those of `TopKHits`.
    """
    metrics = TopKHits(recommendations, interactions).compute_group_values(k)
    means = {name: metrics[name].mean for name in (f"recall@{k}", f"ndcg@{k}")}
    return {"contexts": len(metrics[f"ndcg@{k}"].values), **means}
