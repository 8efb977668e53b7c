"""Select the highest scores in each row of a matrix."""

from numbers import Integral

import numpy as np

from fieldwise.arrays import FloatArray, Int64Array
from fieldwise.errors import FieldwiseError

DEFAULT_K = 10  # The conventional cutoff: one page of results.
GROUPS_PER_RESULT = 8  # With many more groups than k, few of the top k scores share a group.
MIN_GROUPS = 256  # Keeps the inner loop of the maximum long enough to vectorize.


def check_k(k: object) -> None:
    if isinstance(k, bool) or not isinstance(k, Integral) or int(k) < 1:
        raise FieldwiseError(f"`k` is {k!r}. Give an integer of 1 or more.")


def select_top_k(scores: FloatArray, k: int) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Return the rows, ranks (from 1) and columns of each row's `k` highest finite scores.

    The results are sorted by row and rank. Among equal scores, the lower column ranks first.
    """
    candidates = np.flatnonzero(scores >= _compute_thresholds(scores, k)[:, None])
    rows, columns = np.divmod(candidates, max(scores.shape[1], 1))
    columns = columns[np.lexsort((-scores[rows, columns], rows))]
    ranks = np.arange(1, len(rows) + 1) - np.searchsorted(rows, rows)
    is_selected = ranks <= k
    return rows[is_selected], ranks[is_selected], columns[is_selected]


def _compute_thresholds(scores: FloatArray, k: int) -> FloatArray:
    """Return a finite lower bound on each row's kth highest finite score.

    The kth highest maximum of disjoint groups of columns is such a bound. Computing it is several
    times faster than partitioning the whole row, and few scores exceed it.
    """
    n_rows, n_columns = scores.shape
    thresholds = np.full(n_rows, np.finfo(np.float32).min)
    if n_columns <= k:
        return thresholds
    n_groups = max(GROUPS_PER_RESULT * k, MIN_GROUPS)
    group_size = n_columns // n_groups
    group_maxima = scores
    if group_size > 1:
        grouped = scores[:, : group_size * n_groups].reshape(n_rows, group_size, n_groups)
        group_maxima = grouped.max(axis=1)
    return np.maximum(thresholds, np.partition(group_maxima, -k)[:, -k])
