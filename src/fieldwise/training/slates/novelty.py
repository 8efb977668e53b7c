"""Extrapolate the advantage of new values over the older ones in their slates.

A ranker's scores are relative. If new items keep beating older ones, as news does, then scores rise
with an item's date, and an unseen item belongs above the mean of the latest ones.
"""

import numpy as np

from fieldwise.arrays import BoolArray, Float64Array
from fieldwise.data.encoding.rows import Examples

PRIOR_VARIANCE_SUM = 10.0  # Shrinks the advantage that only some tens of slates show.


def estimate_novelty_offset(
    examples: Examples, raw_scores: Float64Array, is_new: BoolArray
) -> float:
    """Return the score of a row with a future value, less that of the rows that `is_new` marks.

    The marked rows lead the others of their groups by an *advantage*. They will be among those
    others, so the offset is the advantage times their fraction of the groups that have any.
    """
    if not is_new.any():
        return 0.0
    bounds = examples.find_group_bounds()
    sizes = np.diff(bounds)
    fractions = np.repeat(np.add.reduceat(is_new, bounds[:-1], dtype=np.float64) / sizes, sizes)
    deviations = is_new - fractions
    advantage = (deviations * raw_scores).sum() / ((deviations**2).sum() + PRIOR_VARIANCE_SUM)
    return float(advantage * fractions[fractions > 0].mean())
