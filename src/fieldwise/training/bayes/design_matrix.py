"""Convert training rows to patterns, coefficients and pattern pairs.

`kernels.solvers.gibbs_arrays` defines these terms.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, Int32Array, Int64Array, compute_offsets, take_ragged
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.encoding.rows import Rows
from fieldwise.kernels.solvers.gibbs_arrays import LINEAR, DesignArrays
from fieldwise.training.base.problem import Problem
from fieldwise.training.bayes.basis_functions import build_field_bases

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / golden ratio.
HASH_SHIFT = np.uint64(31)  # Mixes high bits into low bits, which a multiplication cannot do.
HASH_ROUNDS = 2  # Entry hashes are summed, so each must be far from linear in its entry.


class Patterns(NamedTuple):
    """The distinct patterns of a field, as a ragged array of entries."""

    offsets: Int64Array  # (n_patterns + 1,)
    features: Int64Array
    values: Float32Array


class Nonzeros(NamedTuple):
    """The sparse (n_coefficients, n_patterns) matrix of a field, sorted by coefficient."""

    coefficients: Int64Array
    patterns: Int64Array
    weights: Float32Array
    self_pair_weights: Float32Array


@dataclass(frozen=True, eq=False)
class FieldDesign:
    """A field has a coefficient for each feature, followed by one for each basis function."""

    basis_functions: Float32Array  # (n_features, n_basis_functions)
    group_sizes: list[int]  # The first group has the features' coefficients.
    row_patterns: Int32Array  # (n_rows,)
    n_patterns: int
    nonzeros: Nonzeros
    is_pooled: bool  # Some row has several entries in this field.

    @property
    def n_coefficients(self) -> int:
        return sum(self.group_sizes)

    def compute_feature_vectors(self, coefficients: Float32Array) -> Float32Array:
        """Add to each feature's coefficient the weighted coefficients of its basis functions."""
        n_features = len(self.basis_functions)
        return coefficients[:n_features] + self.basis_functions @ coefficients[n_features:]


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    fields: list[FieldDesign]
    components: list[tuple[int, int]]  # Each (f, LINEAR), then (f, g) for f <= g.
    pattern_pair_offsets: Int64Array  # (n_components + 1,)
    arrays: DesignArrays

    @property
    def n_rows(self) -> int:
        return self.arrays.row_pattern_pairs.shape[1]

    def get_side_fields(self, component: int) -> list[int]:
        """Return the one or two fields that have vectors in `component`."""
        f, g = self.components[component]
        return [f, g] if g > f else [f]

    def get_pattern_pair_slice(self, component: int) -> slice:
        return slice(*self.pattern_pair_offsets[component : component + 2])


def build_design_matrix(problem: Problem, rows: Rows, with_pairs: bool) -> DesignMatrix:
    fields = [_build_field_design(problem, rows, f) for f in range(problem.n_fields)]
    components = [(f, LINEAR) for f in range(len(fields))]
    if with_pairs:
        # Only a pooled field interacts with itself.
        components += [(f, g) for g, field in enumerate(fields) for f in range(g + field.is_pooled)]

    row_pattern_pairs = np.empty((len(components), len(rows)), np.uint32)
    # Concatenation would need twice the memory. The unused rows of this array are never committed.
    pattern_pairs = np.empty((row_pattern_pairs.size, 2), np.int32)
    pattern_pair_offsets = np.zeros(len(components) + 1, np.int64)
    for component, (f, g) in enumerate(components):
        right = None if g in (f, LINEAR) else fields[g]
        row_pattern_pairs[component], component_pairs = _find_pattern_pairs(fields[f], right)
        start = pattern_pair_offsets[component]
        pattern_pairs[start : start + len(component_pairs)] = component_pairs
        pattern_pair_offsets[component + 1] = start + len(component_pairs)

    nonzeros = [field.nonzeros for field in fields]
    nonzero_counts = [
        np.bincount(field.nonzeros.coefficients, minlength=field.n_coefficients) for field in fields
    ]
    group_sizes = [size for field in fields for size in field.group_sizes]
    arrays = DesignArrays(
        n_patterns=np.array([field.n_patterns for field in fields]),
        group_offsets=compute_offsets([len(field.group_sizes) for field in fields]),
        coefficient_offsets=compute_offsets(group_sizes),
        nonzero_offsets=compute_offsets(np.concatenate(nonzero_counts)),
        nonzero_patterns=np.concatenate([matrix.patterns for matrix in nonzeros]).astype(np.int32),
        nonzero_weights=np.concatenate([matrix.weights for matrix in nonzeros]),
        self_pair_weights=np.concatenate([matrix.self_pair_weights for matrix in nonzeros]),
        row_pattern_pairs=row_pattern_pairs,
        pattern_pairs=pattern_pairs[: pattern_pair_offsets[-1]],
    )
    return DesignMatrix(fields, components, pattern_pair_offsets, arrays)


def _find_pattern_pairs(
    left: FieldDesign, right: FieldDesign | None
) -> tuple[Int32Array, Int32Array]:
    """Return the index of each row's pattern pair, and the (n_pattern_pairs, 2) distinct pairs."""
    if right is None:
        pattern_pairs = np.zeros((left.n_patterns, 2), np.int32)
        pattern_pairs[:, 0] = np.arange(left.n_patterns)
        return left.row_patterns, pattern_pairs
    max_pairs = min(len(left.row_patterns), left.n_patterns * right.n_patterns)
    keys = left.row_patterns.astype(np.int64) << 32 | right.row_patterns
    row_pattern_pairs, first_rows = KeyCounter(max_pairs + 1).add(keys)
    return row_pattern_pairs, np.column_stack(
        [left.row_patterns[first_rows], right.row_patterns[first_rows]]
    )


def _build_field_design(problem: Problem, rows: Rows, f: int) -> FieldDesign:
    start, stop = problem.field_bounds[f : f + 2]
    n_features = int(stop - start)
    bases = build_field_bases(problem, f)
    basis_functions = np.hstack([np.zeros((n_features, 0), np.float32), *bases])
    row_patterns, patterns = _find_patterns(rows, f)
    patterns = patterns._replace(features=patterns.features - start)
    return FieldDesign(
        basis_functions=basis_functions,
        group_sizes=[n_features, *(basis.shape[1] for basis in bases)],
        row_patterns=row_patterns,
        n_patterns=len(patterns.offsets) - 1,
        nonzeros=_build_nonzeros(patterns, basis_functions),
        is_pooled=bool((np.diff(patterns.offsets) > 1).any()),
    )


def _find_patterns(rows: Rows, f: int) -> tuple[Int32Array, Patterns]:
    """Return the index of each row's pattern in field `f`, and the distinct patterns."""
    if rows.is_dense:
        features = rows.matrix[:, f].astype(np.int64)
        row_patterns, first_rows = KeyCounter().add(features)
        n_patterns = len(first_rows)
        return row_patterns, Patterns(
            np.arange(n_patterns + 1), features[first_rows], np.ones(n_patterns, np.float32)
        )
    entries = np.flatnonzero(rows.arrays.fields == f)
    row_offsets = np.searchsorted(entries, rows.arrays.offsets)
    features = rows.arrays.features[entries].astype(np.int64)
    values = rows.arrays.values[entries]
    row_patterns, first_rows = KeyCounter().add(_hash_rows(row_offsets, features, values))
    pattern_offsets, pattern_entries = take_ragged(row_offsets, first_rows)
    return row_patterns, Patterns(
        pattern_offsets, features[pattern_entries], values[pattern_entries]
    )


def _hash_rows(offsets: Int64Array, features: Int64Array, values: Float32Array) -> Int64Array:
    """Return a key for each row that does not depend on the order of its entries."""
    # Without the 1, an entry of feature 0 and value 0 would hash to 0, like an empty row.
    hashes = (features << 32 | values.view(np.uint32)).view(np.uint64) + np.uint64(1)
    for _ in range(HASH_ROUNDS):
        hashes = (hashes ^ hashes >> HASH_SHIFT) * HASH_MULTIPLIER
    prefix_sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes)])
    return np.diff(prefix_sums[offsets]).view(np.int64)


def _build_nonzeros(patterns: Patterns, basis_functions: Float32Array) -> Nonzeros:
    """Expand each entry into its feature's coefficient and those of its basis functions.

    `patterns.features` are numbered from 0 within the field.
    """
    offsets, features, values = patterns
    n_features = len(basis_functions)
    entry_patterns = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))

    basis_rows, basis_columns = np.nonzero(basis_functions)
    basis_offsets = np.searchsorted(basis_rows, np.arange(n_features + 1))
    expanded_offsets, basis_indices = take_ragged(basis_offsets, features)
    expanded_entries = np.repeat(np.arange(len(features)), np.diff(expanded_offsets))
    basis_values = basis_functions[basis_rows[basis_indices], basis_columns[basis_indices]]

    coefficients = np.concatenate([features, n_features + basis_columns[basis_indices]])
    pattern_indices = np.concatenate([entry_patterns, entry_patterns[expanded_entries]])
    weights = np.concatenate([values, values[expanded_entries] * basis_values])

    # Merge the weights of a coefficient that occurs several times in a pattern.
    keys, key_indices = np.unique(coefficients << 32 | pattern_indices, return_inverse=True)
    weight_sums = np.bincount(key_indices, weights).astype(np.float32)
    square_sums = np.bincount(key_indices, weights**2).astype(np.float32)
    return Nonzeros(
        coefficients=keys >> 32,
        patterns=keys & 0xFFFFFFFF,
        weights=weight_sums,
        self_pair_weights=(weight_sums**2 - square_sums) / 2,
    )
