"""Estimate each component's *evidence*: the log likelihood that it explains."""

from collections.abc import Sequence

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array
from fieldwise.training.bayes.design_matrix import DesignMatrix
from fieldwise.training.bayes.pair_budget import Allocation

NOISE_PER_PARAMETER = 2  # Twice the expected sum of squares from fitting noise with a parameter.


def estimate_evidence(
    design: DesignMatrix,
    allocation: Allocation,
    chain_contributions: Sequence[Float32Array],
    row_information: Float32Array,
) -> Float64Array:
    """Return the evidence of each component, which is 0 for those not in `allocation`.

    `chain_contributions` has each chain's mean of `ChainState.contributions`, and
    `row_information` the Fisher information of each row. The result is the larger of two estimates.

    - The covariance of the contributions in the even and the odd chains, which share their signal
      but not their noise. It fails for components that can replace each other, such as a pair and
      its fields' linear weights: if chains divide a signal differently, it can be far below 0.
    - The sum of squares within the chains, less what fitting noise can produce. It does not depend
      on agreement between chains, but is too low for a weak signal with many parameters.
    """
    evidence = np.zeros(len(design.components))
    for component, padded_factors in allocation.items():
        pairs = design.get_pattern_pair_slice(component)
        weights = np.bincount(design.arrays.row_pattern_pairs[component], row_information)
        contributions = np.stack([means[pairs] for means in chain_contributions])
        even, odd = (
            means - np.average(means, weights=weights)
            for means in (contributions[::2].mean(axis=0), contributions[1::2].mean(axis=0))
        )
        n_patterns = design.arrays.n_patterns[design.get_side_fields(component)].sum()
        n_parameters = min(len(weights), n_patterns * padded_factors)
        square_sum = (weights * (even**2 + odd**2)).sum() / 2
        evidence[component] = max(
            (weights * even * odd).sum(), square_sum - NOISE_PER_PARAMETER * n_parameters
        )
    return evidence
