"""Find the columns that are aliases of an earlier one, as an item's title is of its id.

They do not make a row less likely to recur by chance.
"""

from collections.abc import Sequence
from itertools import combinations, islice

import numpy as np

from fieldwise.arrays import Int64Array

MAX_SAMPLE_ROWS = 4096  # Bounds the cost of comparing two columns.
MAX_COLUMN_PAIRS = 1000  # Bounds the number of comparisons in a wide table.
MIN_DISTINCT_VALUES = 10  # Columns with fewer may agree by chance.
MIN_ROWS_PER_VALUE = 4  # Counting distinct rows. Any two columns of unique values would agree.
MAX_PAIR_RATIO = 1.2  # Of distinct pairs to distinct values. Some titles are shared or edited.


def find_alias_columns(cell_keys: Sequence[Int64Array]) -> frozenset[int]:
    """Return indices into `cell_keys`, which has an array for each column."""
    row_keys = np.sum([keys[:MAX_SAMPLE_ROWS] for keys in cell_keys], axis=0)
    _, rows = np.unique(row_keys, return_index=True)
    value_counts = {
        index: count
        for index, keys in enumerate(cell_keys)
        if (count := len(np.unique(keys[rows]))) >= MIN_DISTINCT_VALUES
        and count * MIN_ROWS_PER_VALUE <= len(rows)
    }
    return frozenset(
        later
        for earlier, later in islice(combinations(value_counts, 2), MAX_COLUMN_PAIRS)
        if len(np.unique(cell_keys[earlier][rows] + cell_keys[later][rows]))
        <= MAX_PAIR_RATIO * min(value_counts[earlier], value_counts[later])
    )
