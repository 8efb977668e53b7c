"""Sort a log by time. Without a time column, tell whether its rows are already in time order."""

import numpy as np

from fieldwise.arrays import Float64Array, Int32Array, Int64Array
from fieldwise.training.positives.inputs.log import Log

MIN_SPANNING_IDS = 2  # In a log that is sorted by an id, at most one id spans a row.
EDGE_FRACTION = 0.1  # Few ids span the rows at either end of any log.
_RANDOM_STREAM = 2**35  # A validation split with the same draws would undo the shuffle.


def sort_log(
    log: Log, times: Float64Array | None, seed: int, *, is_update: bool = False
) -> tuple[Log, bool]:
    """Return the log in time order, and whether that order is known.

    Rows whose order is unknown are shuffled, so that no part of the file counts as more recent.
    """
    order = np.arange(len(log))
    is_sequential = _is_interleaved(log.positive_item_ids) and _is_interleaved(
        log.positive_context_ids
    )
    if times is not None:
        is_sequential = is_sequential and bool((np.diff(times) >= 0).all())
    elif not is_update:  # An update is too short to hold the lifetimes of its items.
        is_sequential = is_sequential and _has_early_peaks(log.positive_item_ids)
    if not is_sequential:
        order = np.random.default_rng([seed, _RANDOM_STREAM]).permutation(len(log))
    if times is not None:
        order = order[np.argsort(times[order], kind="stable")]
    return log.take(order), is_sequential or times is not None


def _find_spans(ids: Int32Array) -> tuple[Int64Array, Int64Array]:
    """Return the first and the last row of each id up to the largest. Those of no row are equal."""
    rows = np.arange(len(ids))
    last_rows = np.zeros(ids.max(initial=0) + 1, np.int64)
    np.maximum.at(last_rows, ids, rows)
    first_rows = last_rows.copy()
    np.minimum.at(first_rows, ids, rows)
    return first_rows, last_rows


def _is_interleaved(ids: Int32Array) -> bool:
    """Whether several ids span every row. False if rows are sorted by id, or by a group of ids."""
    first_rows, last_rows = _find_spans(ids)
    n_rows = len(ids)
    changes = np.bincount(first_rows, minlength=n_rows) - np.bincount(last_rows, minlength=n_rows)
    margin = int(EDGE_FRACTION * n_rows)
    return bool((np.cumsum(changes)[margin : n_rows - margin] >= MIN_SPANNING_IDS).all())


def _has_early_peaks(ids: Int32Array) -> bool:
    """Whether most rows are in the first half of their item's span, as is so if time runs forward.

    Interest in an item rises quickly, and fades slowly.
    """
    first_rows, last_rows = _find_spans(ids)
    offsets = 2 * np.arange(len(ids)) - (first_rows + last_rows)[ids]
    return bool(np.sign(offsets).sum() < 0)
