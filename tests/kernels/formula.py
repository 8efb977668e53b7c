"""Reference implementations of the raw score and its gradient, and random inputs for the kernels.

A row is a list of entries (field, feature, value). `w` is the linear weights, and `v` the factors,
with shape (n_features, n_fields, n_factors).
"""

from itertools import combinations

import numpy as np
from hypothesis import strategies as st

from fieldwise.data.encoding.rows import Rows
from fieldwise.model.parameters import Parameters

FEATURES_PER_FIELD = 5
# (n_fields, n_factors), on both sides of each SIMD width. 4 factors have their own code path.
SHAPES = st.tuples(st.integers(1, 13), st.sampled_from([0, 1, 3, 4, 4, 4, 5, 8, 10, 16, 17]))
SEEDS = st.integers(0, 2**32)


def compute_score(row, bias, w, v):
    pairs = combinations(row, 2)
    pair_term = sum(v[i, g] @ v[j, f] * x_i * x_j for (f, i, x_i), (g, j, x_j) in pairs)
    return bias + sum(w[i] * x for _, i, x in row) + pair_term


def compute_gradient(row, v):
    """Return the gradient of `compute_score` by `v`."""
    gradient = np.zeros_like(v)
    for (f, i, x_i), (g, j, x_j) in combinations(row, 2):
        gradient[i, g] += v[j, f] * x_i * x_j
        gradient[j, f] += v[i, g] * x_i * x_j
    return gradient


def make_random_parameters(rng, n_fields, n_factors):
    parameters = Parameters.create_zeros(n_fields * FEATURES_PER_FIELD, n_fields, n_factors)
    parameters.bias = 0.25
    parameters.linear[:] = rng.uniform(-0.5, 0.5, len(parameters.linear))
    parameters.factors[:] = rng.uniform(-0.3, 0.3, parameters.factors.shape)
    return parameters


def make_random_rows(rng, n_rows, n_fields, dense):
    """Return the same rows as lists of entries and as `Rows`.

    A sparse row has its entries in random order, and may be empty.
    """
    entry_lists = [_make_random_row(rng, n_fields, dense) for _ in range(n_rows)]
    entries = np.array([entry for row in entry_lists for entry in row])
    fields, features, values = entries.reshape(-1, 3).T
    if dense:
        return entry_lists, Rows.from_dense(features.reshape(n_rows, n_fields))
    offsets = np.cumsum([0, *map(len, entry_lists)])
    return entry_lists, Rows.from_sparse(n_fields, offsets, fields, features, values)


def _make_random_row(rng, n_fields, dense):
    row = []
    for f in range(n_fields):
        features = f * FEATURES_PER_FIELD + rng.permutation(FEATURES_PER_FIELD)
        n_entries = 1 if dense else rng.choice([0, 1, 1, 3])
        for feature in features[:n_entries]:
            row.append((f, feature, 1.0 if dense else rng.choice([1.0, 0.5, -1.5])))
    return row if dense else [row[i] for i in rng.permutation(len(row))]
