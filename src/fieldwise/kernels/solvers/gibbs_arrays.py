"""The arrays of the Gibbs kernel, and their terminology. `training.bayes.sampler` states the model.

- A *component* is one summand of the score: a field's linear weights, the interactions between two
  fields, or the interactions within one field. It has a *side* for each distinct field.
- A *pattern* is the multiset of entries that a row has in one field.
- A *pattern pair* is a combination of a left and a right pattern that occurs in some row. A
  component depends on a row only through its pattern pair. With one side, the right pattern is 0.
- A *coefficient* belongs to a feature or to a basis function, and has a vector in each component of
  its field. A pattern's vector is a weighted sum of coefficient vectors.
- A *nonzero* is the weight of one coefficient in one pattern: an element of the design matrix.
- A *group* is a range of coefficients that have the same prior scale for each factor.

The symbol k is the length of a component's vectors: its `padded_factors`.
"""

from typing import NamedTuple

from fieldwise.arrays import (
    Float32Array,
    Float32Array2D,
    Int32Array,
    Int32Array2D,
    Int64Array,
    Int64Array2D,
    UInt32Array2D,
)

FACTOR_MULTIPLE = 4  # k is a multiple of this: the kernel loads four floats at a time.

# The columns of `ChainState.descriptors`. Add the side, 0 or 1, to a LEFT column to select a side.
LEFT_FIELD = 0
RIGHT_FIELD = 1  # LINEAR for linear weights. Equal to the left field for pairs within a field.
PADDED_FACTORS = 2
COMPONENT = 3  # The index into `DesignArrays.row_pattern_pairs`.
FIRST_PATTERN_PAIR = 4
N_PATTERN_PAIRS = 5
LEFT_VECTOR_OFFSET = 6  # Into `ChainState.vectors`. Column 7 is the right side's.
LEFT_SCALE_OFFSET = 8  # Into `ChainState.scales`. Column 9 is the right side's.
N_DESCRIPTOR_COLUMNS = 10

LINEAR = -1  # The right field of a linear component, whose weights are factor 0 of its vectors.


class DesignArrays(NamedTuple):
    """The training rows. Fields own groups, which own coefficients, which own nonzeros."""

    n_patterns: Int64Array  # (n_fields,)
    group_offsets: Int64Array  # (n_fields + 1,)
    coefficient_offsets: Int64Array  # (n_groups + 1,)
    nonzero_offsets: Int64Array  # (n_coefficients + 1,)
    nonzero_patterns: Int32Array  # (n_nonzeros,)
    nonzero_weights: Float32Array  # (n_nonzeros,)
    # (n_nonzeros,): the weight of a feature's pairs with itself, if it repeats in the pattern.
    self_pair_weights: Float32Array
    row_pattern_pairs: UInt32Array2D  # (n_components, n_rows), numbered within a component.
    pattern_pairs: Int32Array2D  # (n_pattern_pairs, 2): the left and the right pattern.


class ChainState(NamedTuple):
    """The current draw of one Markov chain."""

    descriptors: Int64Array2D  # (n_active_components, N_DESCRIPTOR_COLUMNS)
    vectors: Float32Array  # Flat: (n_coefficients, k) for each side of each active component.
    scales: Float32Array  # Flat: (n_groups, k) for each side. The vectors' prior deviations.
    scale_variances: Float32Array  # The prior variance of each scale.
    contributions: Float32Array  # (n_pattern_pairs,): what each adds to the scores of its rows.


class SweepWorkspace(NamedTuple):
    """Scratch arrays, sized for the largest component. `gibbs_gaussian` defines a Gram block."""

    pair_statistics: Float32Array  # The precision and the information of each pattern pair.
    # (3, n_patterns * k): the left side's vectors, the right side's, and one group's summand.
    pattern_vectors: Float32Array2D
    pattern_grams: Float32Array  # A Gram block for each pattern.
    scratch: Float32Array  # One Gram block, then three vectors.
    noise: Float32Array  # A circular buffer of standard normal draws.
    noise_cursor: Int64Array  # (1,): the index of the next draw in `noise`.
    relaxation: float  # Below 0, a draw tends to the opposite side of its mean (Adler, 1981).
