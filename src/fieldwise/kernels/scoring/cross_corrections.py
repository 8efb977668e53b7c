"""Correct the scores of (context, item) pairs in which a cross has a known key.

The scores assume each cross's fallback feature z, which is an entry of the context. If a cross in
field h has the feature x instead, let d[g] = v[x, g] - v[z, g]. The score then changes by

    w[x] - w[z] + sum over the other entries i of both sides of  x_i * dot(d[field of i], v[i, h])

and, for each two crosses with known keys, by the dot product of their d for each other's field.
`model.spanning_crosses` defines *partial keys*. Both sides are sparse rows.
"""

import numpy as np

from fieldwise.arrays import (
    Float32Array,
    Float32Array2D,
    Int16Array,
    Int32Array,
    Int32Array2D,
    Int64Array,
)
from fieldwise.kernels.base.jit import inline, kernel
from fieldwise.kernels.base.layout import VECTOR_LANES
from fieldwise.kernels.base.loops import scalar_range
from fieldwise.kernels.base.simd import Vector, load4, prefetch, splat4, sum_lanes

PREFETCH_ITEMS = 8  # Items between a prefetch and its use, so that cache misses overlap.

_Entries = tuple[Int64Array, Int16Array, Int32Array, Float32Array]  # The arrays of sparse rows.


@inline
def _load_difference(table: Float32Array, feature: int, fallback: int, offset: int) -> Vector:
    """Return 4 floats of d, starting at `offset` within a table row."""
    stride = table.shape[1]
    return load4(table, feature * stride + offset) - load4(table, fallback * stride + offset)


@inline
def _sum_entry_terms(
    table: Float32Array,
    padded_factors: int,
    entries: _Entries,
    r: int,
    feature: int,
    fallback: int,
    cross_field: int,
) -> Vector:
    """Return 4 lanes that sum to the change in one cross's pairs with the entries of row `r`."""
    offsets, fields, features, values = entries
    total = splat4(np.float32(0))
    for k in scalar_range(0, padded_factors, VECTOR_LANES):
        for e in scalar_range(offsets[r], offsets[r + 1], 1):
            if features[e] != fallback:
                difference = _load_difference(
                    table, feature, fallback, fields[e] * padded_factors + k
                )
                vector = load4(
                    table, features[e] * table.shape[1] + cross_field * padded_factors + k
                )
                total = total + difference * vector * splat4(values[e])
    return total


@inline
def _prefetch_entries(table: Float32Array, entries: _Entries, r: int, offset: int) -> None:
    """Prefetch the float at `offset` within the table row of each entry of row `r`."""
    offsets, _, features, _ = entries
    for e in scalar_range(offsets[r], offsets[r + 1], 1):
        prefetch(table, features[e] * table.shape[1] + offset)


@kernel
def add_cross_corrections(
    contexts: _Entries,
    items: _Entries,
    linear: Float32Array,
    table: Float32Array2D,
    padded_factors: int,
    cross_fields: Int64Array,
    fallback_features: Int64Array,
    key_offsets: Int64Array,
    item_key_indices: Int32Array2D,
    codes: Int32Array2D,
    key_features: Int32Array2D,
    scores: Float32Array2D,
) -> None:
    """Add the correction of context c and item a to `scores[c, a]`.

    Cross s owns the items' distinct partial keys from `key_offsets[s]` up to `key_offsets[s + 1]`,
    and item a has the one with index `item_key_indices[a, s]`. With partial key p, context c has
    the feature `key_features[codes[c, p], 0]`, or the fallback if that code is negative.
    """
    n_items, n_crosses = item_key_indices.shape
    context_terms = np.empty(codes.shape[1], np.float32)  # Shared by the items of a partial key.
    known_crosses = np.empty(n_crosses, np.int64)  # Of the current pair.
    known_features = np.empty(n_crosses, np.int64)
    for c in range(len(scores)):
        for s in range(n_crosses):
            fallback = fallback_features[s]
            for p in range(key_offsets[s], key_offsets[s + 1]):
                if codes[c, p] >= 0:
                    feature = key_features[codes[c, p], 0]
                    terms = _sum_entry_terms(
                        table, padded_factors, contexts, c, feature, fallback, cross_fields[s]
                    )
                    context_terms[p] = linear[feature] - linear[fallback] + sum_lanes(terms)

        for a in range(n_items):
            n_known = 0
            for s in scalar_range(0, n_crosses, 1):
                p = item_key_indices[a, s]
                if codes[c, p] >= 0:
                    known_crosses[n_known] = s
                    known_features[n_known] = key_features[codes[c, p], 0]
                    scores[c, a] += context_terms[p]
                    n_known += 1
            if not n_known:
                continue
            later_item = min(a + PREFETCH_ITEMS, n_items - 1)
            terms = splat4(np.float32(0))
            for i in scalar_range(0, n_known, 1):
                s, feature = known_crosses[i], known_features[i]
                fallback, field = fallback_features[s], cross_fields[s]
                _prefetch_entries(table, items, later_item, field * padded_factors)
                terms = terms + _sum_entry_terms(
                    table, padded_factors, items, a, feature, fallback, field
                )
                for k in scalar_range(0, padded_factors, VECTOR_LANES):
                    for m in scalar_range(0, i, 1):
                        t = known_crosses[m]
                        difference = _load_difference(
                            table, feature, fallback, cross_fields[t] * padded_factors + k
                        )
                        terms = terms + difference * _load_difference(
                            table,
                            known_features[m],
                            fallback_features[t],
                            field * padded_factors + k,
                        )
            scores[c, a] += sum_lanes(terms)
