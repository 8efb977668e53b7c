"""Find the columns in which copies agree, if they differ in others.

A join adds columns that vary among the copies of an event, and an export may add its own time. This
module only proposes the other columns, from a sample of the encoded rows. `rules` then decides.
"""

from collections.abc import Iterator

import numpy as np

from fieldwise.arrays import BoolArray, Int64Array
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.encoding.cross_lookup import mix_keys
from fieldwise.data.encoding.rows import Examples
from fieldwise.model.pooling import compute_entry_rows
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.time_order import extract_bins
from fieldwise.training.preparation.copies.rules import MIN_PARTIAL_FRACTION, has_single_events

MIN_ROWS = 200  # Fewer show no pattern.
MIN_COLUMNS = 3  # Rows that agree in one column only have a value in common.
MAX_SAMPLE_CELLS = 400_000  # Bounds the time, for each anchor column.
MAX_SAMPLE_ROWS = 20_000
N_ANCHORS = 2  # Copies may differ in one of them.
MIN_ADJACENT_AGREEMENT = 0.9  # Below 1, as some neighbors share the anchor's value by chance.


def propose_event_columns(problem: Problem, columns: list[str]) -> list[str] | None:
    """Return some of `columns`, if many rows agree in those and in their labels."""
    encoder = problem.encoder
    n_rows = len(problem.examples)
    if n_rows < MIN_ROWS or len(columns) < MIN_COLUMNS or not problem.family.keeps_fields:
        return None
    column_indices = {name: index for index, name in enumerate(columns)}
    # Other columns get the index after the last.
    transform_columns = np.array(
        [column_indices.get(transform.column, len(columns)) for transform in encoder.transforms]
    )

    def compute_cell_keys(examples: Examples) -> Int64Array:
        rows = examples.rows.to_sparse()
        features = rows.arrays.features
        keys = np.zeros((len(columns) + 1) * len(rows), np.int64)
        cells = transform_columns[encoder.feature_transforms[features]] * len(rows)
        np.add.at(keys, cells + compute_entry_rows(rows), mix_keys(features.astype(np.int64) + 1))
        return keys.reshape(-1, len(rows))[:-1]

    sample_size = max(min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // len(columns)), MIN_ROWS)
    first_rows = next(problem.examples.iter_windows()).take(slice(0, sample_size))
    first_keys = compute_cell_keys(first_rows)
    for anchor in _choose_anchors(problem, transform_columns < len(columns)):
        sample = _sample_by_anchor(problem, anchor, sample_size)
        if len(sample) < MIN_ROWS:
            continue
        cell_keys = compute_cell_keys(sample)
        for mask, keys in _iter_subsets(cell_keys, first_keys, transform_columns[anchor]):
            counter = KeyCounter(len(keys) + 1)
            counter.add(keys)
            is_recurring = counter.size <= (1 - MIN_PARTIAL_FRACTION) * len(keys)
            if is_recurring and has_single_events(keys, sample.labels):
                return [name for name, is_kept in zip(columns, mask, strict=True) if is_kept]
    return None


def _choose_anchors(problem: Problem, is_eligible: BoolArray) -> list[int]:
    """Return the scalar transforms of different columns whose features are least often equal."""
    encoder = problem.encoder
    fractions = problem.feature_counts[: encoder.n_features] / problem.statistics.weight_sum
    collision_rates = np.bincount(encoder.feature_transforms, fractions**2)
    anchors: dict[str, int] = {}
    for index in np.argsort(collision_rates, kind="stable").tolist():
        if is_eligible[index] and encoder.transforms[index].is_scalar:
            anchors.setdefault(encoder.transforms[index].column, index)
    return list(anchors.values())[:N_ANCHORS]


def _sample_by_anchor(problem: Problem, anchor: int, size: int) -> Examples:
    """Return about `size` rows: all those of some features of the transform `anchor`."""
    start, stop = problem.encoder.feature_starts[anchor : anchor + 2].tolist()
    counts = problem.feature_counts[start:stop] * (
        len(problem.examples) / problem.statistics.weight_sum
    )
    order = np.random.default_rng(0).permutation(np.flatnonzero(counts <= size))
    is_sampled = np.zeros(stop - start, bool)
    is_sampled[order[np.cumsum(counts[order]) <= size + 1]] = True
    return Examples.concat(
        [
            window.take(np.flatnonzero(is_sampled[extract_bins(window.rows, start, stop - start)]))
            for window in problem.examples.iter_windows()
        ]
    )


def _iter_subsets(
    cell_keys: Int64Array, first_keys: Int64Array, anchor_column: int
) -> Iterator[tuple[BoolArray, Int64Array]]:
    """Yield masks of columns, each with the sum of its `cell_keys`, of shape (columns, rows).

    They are the columns that adjacent rows of `first_keys` share, and then all but one.
    """
    is_equal = first_keys[:, 1:] == first_keys[:, :-1]
    if is_equal[anchor_column].mean() >= MIN_PARTIAL_FRACTION:
        mask = is_equal[:, is_equal[anchor_column]].mean(axis=1) >= MIN_ADJACENT_AGREEMENT
        if 1 < np.count_nonzero(mask) < len(mask):
            yield mask, cell_keys[mask].sum(axis=0)
    row_keys = cell_keys.sum(axis=0)
    for index, keys in enumerate(cell_keys):
        if index != anchor_column:
            yield np.arange(len(cell_keys)) != index, row_keys - keys
