"""Decide from a sample whether rows are copies, as after a join or an export that ran twice.

A copy is no new evidence, and it would validate its original. A *repeat* is another event with the
same cells, and must be kept. Three patterns identify copies:

- Every combination of cells and label occurs a multiple of some number of times.
- Adjacent rows with equal cells have equal labels, and distant ones do not.
- Rows with equal cells are far more frequent than their values' frequencies predict, and their
  labels agree far more often than independent labels would.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import BoolArray, Float32Array, Int64Array
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.training.preparation.row_keys import (
    RowSample,
    combine_with_labels,
    compute_label_disagreement,
)

MIN_COPY_FRACTION = 0.01  # Fewer copies hardly change a model.
MIN_DISTINCT_ROWS = 50  # For the last pattern, times their mean count. Fewer are repeats.
MAX_CHANCE_ROWS = 0.5  # A row that chance predicts more often says little about copies.
REPEATS_PER_CHANCE_ROW = 0.5  # A chance count includes the row itself, and either label.
MIN_EXCESS_RATIO = 3  # Of the rows with equal cells, to the number that chance predicts.
# Of the labels of rows with equal cells, relative to that of random rows.
MAX_DISAGREEMENT_RATIO = 0.3
MAX_SAMPLE_DISAGREEMENT_RATIO = 0.7  # Higher, as a sample includes the rows that recur by chance.
MAX_RUN_DISAGREEMENT_RATIO = 0.05  # Lower, as consecutive events are correlated anyway.
MAX_MEAN_RUN_LENGTH = 20  # Longer runs of equal rows come from sorting.
MIN_RECURRING_RUNS = 0.1  # With fewer, the pattern of frequencies finds the copies.
# Rows that differ in some columns need stronger evidence. A label that an id determines is no copy.
MIN_PARTIAL_FRACTION = 0.15
MAX_PARTIAL_MULTIPLICITY = 8
MAX_PARTIAL_DISAGREEMENT_RATIO = 0.15
MIN_EXPECTED_DISAGREEMENTS = 10  # Fewer could be absent by chance.
# Positives that recur among sampled negatives look like copies, but their counts are uneven.
MIN_CLASS_RATE_RATIO = 0.4  # Between the classes' fractions of recurring rows.
MAX_OVERSAMPLED_SINGLETONS = 0.5  # Among the distinct rows of a class that was oversampled.
MAX_OVERSAMPLED_DISPERSION = 1.3  # Variance over mean of its extra rows: 1 if they are random.


class KeyedRows(NamedTuple):
    keys: Int64Array
    labels: Float32Array
    chance_counts: Float32Array  # How often a row's cells would occur if columns were independent.


# Takes consecutive batches of a table, and returns the mask of each one's copies.
CopyRule = Callable[[KeyedRows], BoolArray]


def has_recurring_rows(sample: RowSample) -> bool:
    """Whether enough rows recur, with their labels, that some could be copies."""
    n_distinct = len(_count_distinct_rows(sample))
    n_recurring = len(sample) - n_distinct
    is_varied = n_distinct >= MIN_DISTINCT_ROWS
    return is_varied and n_recurring >= max(MIN_COPY_FRACTION * len(sample), 1)


def choose_copy_rule(
    sample: RowSample, read_chance_counts: Callable[[], KeyedRows], has_classes: bool
) -> CopyRule | None:
    """Return None if `sample` shows no copies. `read_chance_counts` reads the sample again."""
    if not has_recurring_rows(sample):
        return None
    # If no two rows differ only in their labels, they may be repeats with a deterministic label.
    has_label_noise = len(np.unique(sample.keys)) < len(_count_distinct_rows(sample))
    if has_label_noise and (rule := choose_multiplicity_rule(sample)):
        return rule
    if _has_adjacent_copies(sample.keys, sample.labels):
        return _mark_adjacent_copies
    if not _have_equal_labels(sample.keys, sample.labels, MAX_SAMPLE_DISAGREEMENT_RATIO):
        return None
    copy_rate = _estimate_copy_rate(read_chance_counts(), sample.modulus, has_classes)
    return partial(_mark_excess_rows, copy_rate, KeyCounter()) if copy_rate else None


def choose_multiplicity_rule(sample: RowSample) -> CopyRule | None:
    """Return None unless some number divides the count of every distinct row."""
    counts = _count_distinct_rows(sample)
    multiplicity = int(np.gcd.reduce(counts))
    if multiplicity == 1 or len(counts) < MIN_DISTINCT_ROWS:
        return None
    return partial(_mark_multiples, multiplicity, KeyCounter())


def choose_partial_rule(rows: KeyedRows, modulus: int, has_classes: bool) -> CopyRule | None:
    """Like `choose_copy_rule`, for a sample whose keys omit columns in which copies differ."""
    if not has_single_events(rows.keys, rows.labels):
        return None
    copy_rate = _estimate_copy_rate(rows, modulus, has_classes)
    is_frequent = copy_rate >= MIN_PARTIAL_FRACTION
    return partial(_mark_excess_rows, copy_rate, KeyCounter()) if is_frequent else None


# The patterns.


def has_single_events(keys: Int64Array, labels: Float32Array) -> bool:
    """Whether the rows of each key are few, and nearly always have one label."""
    is_small = len(keys) <= MAX_PARTIAL_MULTIPLICITY * len(np.unique(keys))
    return is_small and _have_equal_labels(keys, labels, MAX_PARTIAL_DISAGREEMENT_RATIO)


def _count_distinct_rows(sample: RowSample) -> Int64Array:
    return np.unique(combine_with_labels(sample.keys, sample.labels), return_counts=True)[1]


def _is_rare_disagreement(
    left: Float32Array, right: Float32Array, all_labels: Float32Array, max_ratio: float
) -> bool:
    expected = len(left) * compute_label_disagreement(all_labels)
    observed = int(np.count_nonzero(left != right))
    return expected >= MIN_EXPECTED_DISAGREEMENTS and observed <= max_ratio * expected


def _has_adjacent_copies(keys: Int64Array, labels: Float32Array) -> bool:
    """Whether each run of equal cells is one event.

    Then a run has one label, although other runs with its cells have the same or another. A table
    that is sorted, or expanded from counts, has one run for each cells and label.
    """
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    ends = np.append(starts[1:], len(keys)) - 1
    is_long = ends > starts
    n_distinct = len(np.unique(combine_with_labels(keys[starts], labels[starts])))
    return (
        1 + MIN_COPY_FRACTION <= len(keys) / len(starts) <= MAX_MEAN_RUN_LENGTH
        and n_distinct <= (1 - MIN_RECURRING_RUNS) * len(starts)
        and _is_rare_disagreement(
            labels[starts[is_long]], labels[ends[is_long]], labels, MAX_RUN_DISAGREEMENT_RATIO
        )
        and not _have_equal_labels(keys[starts], labels[starts], MAX_DISAGREEMENT_RATIO)
    )


def _have_equal_labels(keys: Int64Array, labels: Float32Array, max_ratio: float) -> bool:
    """Whether the first and last row of each recurring key seldom differ in their labels."""
    order = np.argsort(keys, kind="stable")
    _, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    first_labels = labels[order[starts[counts > 1]]]
    last_labels = labels[order[(starts + counts - 1)[counts > 1]]]
    return _is_rare_disagreement(first_labels, last_labels, labels, max_ratio)


def _is_one_class_repeating(labels: Float32Array, counts: Int64Array) -> bool:
    """`labels` and `counts` are those of distinct rows."""
    extra_counts = [counts[labels == label] - 1 for label in np.unique(labels)]
    rates = np.array([np.mean(class_counts > 0) for class_counts in extra_counts])
    frequent_counts = extra_counts[rates.argmax()]
    is_oversampled = (
        1 - rates.max() <= MAX_OVERSAMPLED_SINGLETONS
        and frequent_counts.var() <= MAX_OVERSAMPLED_DISPERSION * frequent_counts.mean()
    )
    return bool(rates.min() < MIN_CLASS_RATE_RATIO * rates.max() and not is_oversampled)


def _estimate_copy_rate(rows: KeyedRows, modulus: int, has_classes: bool) -> float:
    """Return the copies for each original, among the rows that are unlikely to recur by chance."""
    keys, labels, chance_counts = rows
    _, first_rows, counts = np.unique(
        combine_with_labels(keys, labels), return_index=True, return_counts=True
    )
    is_unlikely = chance_counts < MAX_CHANCE_ROWS
    originals = first_rows[is_unlikely[first_rows]]
    n_unlikely = int(np.count_nonzero(is_unlikely))
    n_recurring = n_unlikely - len(originals)
    has_copies = (
        n_recurring >= MIN_COPY_FRACTION * len(keys)
        and n_recurring >= MIN_EXCESS_RATIO * chance_counts[originals].sum() / 2
        and len(originals) ** 2 * modulus >= MIN_DISTINCT_ROWS * n_unlikely
        and _have_equal_labels(keys[is_unlikely], labels[is_unlikely], MAX_DISAGREEMENT_RATIO)
        and not (has_classes and _is_one_class_repeating(labels[first_rows], counts))
    )
    return n_recurring / len(originals) if has_copies else 0


# The rules. The first of some equal rows is never a copy.


def _count_earlier_rows(counter: KeyCounter, rows: KeyedRows) -> Int64Array:
    """Return how often each row's cells and label occurred before it, and add it to `counter`."""
    codes, _ = counter.add(combine_with_labels(rows.keys, rows.labels))
    order = np.argsort(codes, kind="stable")
    sorted_codes = codes[order]
    n_remaining = np.empty(len(codes), np.int64)  # In this batch, including the row itself.
    n_remaining[order] = np.searchsorted(sorted_codes, sorted_codes, "right") - np.arange(
        len(codes)
    )
    return counter.counts[codes].astype(np.int64) - n_remaining


def _mark_multiples(multiplicity: int, counter: KeyCounter, rows: KeyedRows) -> BoolArray:
    counts = _count_earlier_rows(counter, rows)
    return np.not_equal(counts % multiplicity, 0)


def _mark_adjacent_copies(rows: KeyedRows) -> BoolArray:
    keys = combine_with_labels(rows.keys, rows.labels)
    return np.append(False, keys[1:] == keys[:-1])


def _mark_excess_rows(copy_rate: float, counter: KeyCounter, rows: KeyedRows) -> BoolArray:
    """The more likely a row is by chance, the more of its occurrences are events of their own."""
    counts = _count_earlier_rows(counter, rows)
    repeat_rates = REPEATS_PER_CHANCE_ROW * rows.chance_counts / (1 + copy_rate)
    repeat_fractions = repeat_rates / (repeat_rates + copy_rate) / (1 + copy_rate)
    offsets = (rows.keys >> 48 & 0xFFFF) / 0x10000  # Uniform, so that the rounding is unbiased.
    n_repeats = np.floor(counts * repeat_fractions + offsets)
    return (counts > 0) & (n_repeats == np.floor((counts - 1) * repeat_fractions + offsets))
