"""Sample and shuffle examples without separating the rows of a group."""

import numpy as np

from fieldwise.arrays import BoolArray, Int64Array, compute_offsets, take_ragged
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.store import ExampleStore

# A larger group is sampled by row, and trained on in random parts: its softmax is then a sampled
# one, and its rows do not dominate a run of steps.
MAX_SLATE_ROWS = 256
# Likewise for rows above a group's lowest label. Their number bounds the gradient of a row.
MAX_SLATE_POSITIVES = 16


def draw_row_mask(window: Examples, fraction: float, rng: np.random.Generator) -> BoolArray:
    """Mark a random `fraction` of the rows, in whole groups if there are groups."""
    draws = rng.random(len(window))
    if window.groups is not None:
        bounds = window.find_group_bounds()
        sizes = np.diff(bounds)
        is_whole = np.repeat(sizes <= MAX_SLATE_ROWS, sizes)
        draws = np.where(is_whole, np.repeat(draws[bounds[:-1]], sizes), draws)
    return draws < fraction


def draw_slate_rows(store: ExampleStore, size: int, rng: np.random.Generator) -> Int64Array:
    """Return the indices of about `size` rows, in ascending order."""
    masks = [draw_row_mask(window, size / len(store), rng) for window in store.iter_windows()]
    return np.flatnonzero(np.concatenate(masks))


def shuffle_slates(window: Examples, rng: np.random.Generator) -> tuple[Int64Array, Int64Array]:
    """Return a ragged array of row indices, as offsets and items, with a random slate in each row.

    A slate is a group in random order, or a part of one that has too many rows or positives.
    """
    bounds = window.find_group_bounds()
    starts, sizes = bounds[:-1], np.diff(bounds)
    is_positive = window.labels > np.repeat(np.minimum.reduceat(window.labels, starts), sizes)
    positive_counts = np.add.reduceat(is_positive, starts, dtype=np.int64)
    rows = np.argsort(np.repeat(np.arange(len(sizes)), sizes) + rng.random(len(window)) / 2)
    part_counts = np.maximum(
        -(-sizes // MAX_SLATE_ROWS), -(-positive_counts // MAX_SLATE_POSITIVES)
    )
    groups = np.repeat(np.arange(len(sizes)), part_counts)
    part_indices = np.arange(len(groups)) - compute_offsets(part_counts)[groups]
    part_sizes = (sizes[groups] + part_indices) // part_counts[groups]
    offsets, indices = take_ragged(compute_offsets(part_sizes), rng.permutation(len(groups)))
    return offsets, rows[indices]
