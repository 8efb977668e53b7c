"""Select the entries of sparse rows, and pool their factor vectors by field.

The pooled vector of field f for partner field g is

    p[f, g] = sum over the entries i in field f of  x_i * v[i, g]

The pairwise terms between a set of entries in field f and a set in field g sum to
`dot(p[f, g], p[g, f])`. This also holds for f = g if the sets are disjoint. Ranking and explaining
both use this identity.
"""

import numpy as np

from fieldwise.arrays import BoolArray, Float32Array, Int64Array, compute_offsets
from fieldwise.data.encoding.rows import Rows

MAX_CHUNK_FLOATS = 1 << 22  # Bounds the scores and the pooled vectors that are in memory at once.


def compute_chunk_size(floats_per_row: int) -> int:
    """Return the number of rows that fit in `MAX_CHUNK_FLOATS`, which is at least 1."""
    return max(1, MAX_CHUNK_FLOATS // max(floats_per_row, 1))


def compute_entry_rows(rows: Rows) -> Int64Array:
    """Return the row index of each entry of sparse rows."""
    return np.repeat(np.arange(len(rows)), np.diff(rows.arrays.offsets))


def filter_entries(rows: Rows, mask: BoolArray) -> Rows:
    """Return sparse rows with only the entries for which `mask` is True."""
    offsets, fields, features, values = rows.arrays
    return Rows.from_sparse(
        rows.n_fields, compute_offsets(mask)[offsets], fields[mask], features[mask], values[mask]
    )


def pool_vectors(
    rows: Rows, factors: Float32Array, source_fields: Int64Array, partner_fields: Int64Array
) -> Float32Array:
    """Return p of sparse rows, with shape (rows, source fields, partner fields, factors).

    `source_fields` must be sorted, and must contain the field of every entry.
    """
    _, fields, features, values = rows.arrays
    n_sources = len(source_fields)
    # A group is the entries of one field in one row.
    groups = compute_entry_rows(rows) * n_sources + np.searchsorted(source_fields, fields)
    order = np.argsort(groups, kind="stable")
    groups = groups[order]
    vectors = factors[features[order, None], partner_fields] * values[order, None, None]
    group_starts = np.flatnonzero(np.diff(groups, prepend=-1))
    if len(group_starts) < len(groups):
        vectors = np.add.reduceat(vectors, group_starts)
    pooled = np.zeros((len(rows) * n_sources, *vectors.shape[1:]), np.float32)
    pooled[groups[group_starts]] = vectors
    return pooled.reshape(len(rows), n_sources, *vectors.shape[1:])
