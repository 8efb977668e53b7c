"""Count the features of encoded rows."""

import numpy as np

from fieldwise.arrays import BoolArray, Float32Array, Float64Array
from fieldwise.kernels.base.jit import kernel
from fieldwise.kernels.scoring.pooling import RowArrays, get_entry_bounds


@kernel
def count_features(
    rows: RowArrays,
    sample_weights: Float32Array,
    feature_counts: Float64Array,
    is_pooled_field: BoolArray,
) -> None:
    """Add each row's sample weight, or 1 if `sample_weights` is empty, to its features' counts.

    Also set `is_pooled_field[f]` if a row has more than one entry in field f.
    """
    n_fields = len(is_pooled_field)
    is_sparse = len(rows.offsets) > 0
    last_row_with_field = np.empty(n_fields, np.int64)
    for f in range(n_fields):
        last_row_with_field[f] = -1
    n_rows = len(rows.offsets) - 1 if is_sparse else len(rows.features) // n_fields
    for r in range(n_rows):
        entry_start, entry_stop = get_entry_bounds(rows, r, n_fields)
        for e in range(entry_start, entry_stop):
            feature_counts[rows.features[e]] += sample_weights[r] if len(sample_weights) else 1
            if is_sparse:
                is_pooled_field[rows.fields[e]] |= last_row_with_field[rows.fields[e]] == r
                last_row_with_field[rows.fields[e]] = r
