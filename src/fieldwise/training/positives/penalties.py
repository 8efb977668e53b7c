"""The L2 penalty of each feature, for each unit of weight of its rows.

A penalty that is proportional to frequency shrinks every singular value of the normalized
context-item matrix by the same amount. With F contexts, G items and N rows, sampling noise alone
gives singular values up to (sqrt(F) + sqrt(G)) / sqrt(N). Penalties are in that unit, so their best
scale varies little between logs.
"""

from typing import NamedTuple, Self

import numpy as np

from fieldwise.arrays import Float32Array, FloatArray
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.target import Target
from fieldwise.training.metrics import Record
from fieldwise.training.positives.inputs.log import ITEM_FIELD

# A feature is penalized as if it had these many more rows, as a fraction of its column's mean.
EXTRA_CONTEXT_ROWS = 0.1
EXTRA_ITEM_ROWS = 0.4


class PenaltyScales(NamedTuple):
    """The field names are keys of `Model.training`."""

    l2: float = 0.46  # Of the two ids.
    side_l2: float = 0.24  # Of the other columns, per square root of the rows of an id.

    @classmethod
    def from_record(cls, training: Record) -> Self:
        return cls._make(float(training[name]) for name in cls._fields)

    def scale_to(self, l2: float) -> Self:
        """Multiply both scales by the same factor."""
        return self._replace(l2=l2, side_l2=self.side_l2 * l2 / self.l2 if self.l2 else l2)


def compute_penalties(
    encoder: Encoder, target: Target, counts: FloatArray, row_weight: float, scales: PenaltyScales
) -> Float32Array:
    """`counts` are those of the features. `row_weight` converts them to independent rows."""
    starts = encoder.feature_starts[:-1]
    columns = [transform.column for transform in encoder.transforms]
    ids = [columns.index(str(target.context_id)), columns.index(target.item_columns[0])]
    is_item = encoder.transform_fields == ITEM_FIELD
    sizes = np.maximum(np.add.reduceat(counts > 0, starts, dtype=np.int64), 1)
    totals = np.add.reduceat(counts, starts, dtype=np.float64)
    n_rows = totals[ids[ITEM_FIELD]] / row_weight

    roots = np.sqrt(sizes)
    own_roots, other_roots = np.where(is_item, roots[ids[::-1]][:, None], roots[ids][:, None])
    # The product with the other side's id penalty is the square of the pair's noise level.
    noise_levels = (roots + other_roots) ** 2 / roots[ids].sum() / np.sqrt(n_rows)
    # The more rows an id has, the less its other columns can add.
    transform_scales = scales.side_l2 * np.sqrt(n_rows) / own_roots
    transform_scales[ids] = scales.l2
    extra_counts = np.where(is_item, EXTRA_ITEM_ROWS, EXTRA_CONTEXT_ROWS) * totals / sizes
    indices = encoder.feature_transforms
    count_ratios = 1 + extra_counts[indices] / np.maximum(counts, 1)
    penalties: Float32Array = (transform_scales * noise_levels)[indices] * count_ratios
    return penalties.astype(np.float32)
