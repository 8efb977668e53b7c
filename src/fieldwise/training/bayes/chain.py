"""One Markov chain of the sampler. `kernels.solvers.gibbs_arrays` defines the terms."""

from collections.abc import Callable, Sequence

import numpy as np

from fieldwise.arrays import Float32Array, Int64Array, compute_offsets
from fieldwise.data.encoding.rows import Examples
from fieldwise.kernels.solvers.gibbs import draw_components
from fieldwise.kernels.solvers.gibbs_arrays import (
    COMPONENT,
    LEFT_FIELD,
    LEFT_SCALE_OFFSET,
    LEFT_VECTOR_OFFSET,
    LINEAR,
    N_DESCRIPTOR_COLUMNS,
    N_PATTERN_PAIRS,
    PADDED_FACTORS,
    RIGHT_FIELD,
    ChainState,
    SweepWorkspace,
)
from fieldwise.losses import Loss
from fieldwise.training.bayes.design_matrix import DesignMatrix
from fieldwise.training.bayes.likelihoods import create_likelihood
from fieldwise.training.bayes.pair_budget import Allocation

# Priors.
BIAS_PRIOR_PRECISION = 0.1  # Weak: a standard deviation of about 3.
INITIAL_LINEAR_SCALE = 0.3  # Within the range of the prior that follows.
LINEAR_SCALE_VARIANCE = 0.5  # Scores are logits or standardized values, so of order 1.
PAIR_PRIOR_SCALE = 0.6  # The typical scale of factors if there is one field pair.
FULL_PRIOR_ROWS = 2000  # Fewer rows cannot identify a large variance, so their prior is smaller.
PAIR_PRIOR_DEGREES = 2.0  # Of the Student's t prior on a pair's scales: a heavy tail.

# Sampling.
RELAXATION = -0.5  # Overrelaxation reduces the autocorrelation of the draws.
FIXED_SCALE_SWEEPS = 3  # The factors start at zero, and need these sweeps to find a signal.
NEW_FACTOR_SCALE_RATIO = 0.7  # Added factors start with smaller scales than the existing ones.
NOISE_DRAWS_PER_ROW = 32  # Normal draws are generated once, and reused from random offsets.
MIN_NOISE_DRAWS = 1 << 14  # Limits that reuse on tiny data sets.
MAX_NOISE_DRAWS = 1 << 20  # 4 MiB for each chain.
MAX_WORK_PER_CALL = 1 << 21  # Rows times components, so that Ctrl-C is prompt.


class MarkovChain:
    """Call `set_allocation` before the first sweep."""

    def __init__(
        self,
        design: DesignMatrix,
        examples: Examples,
        loss: Loss,
        bias: float,
        seed: Sequence[int],
    ) -> None:
        self.design = design
        self.likelihood = create_likelihood(loss, examples)
        self.bias = bias
        self.scores = np.full(len(examples), bias, np.float32)  # Under the current draw.
        self.sweep_count = 0
        self.state = ChainState(
            descriptors=np.empty((0, N_DESCRIPTOR_COLUMNS), np.int64),
            vectors=np.empty(0, np.float32),
            scales=np.empty(0, np.float32),
            scale_variances=np.empty(0, np.float32),
            contributions=np.zeros(design.pattern_pair_offsets[-1], np.float32),
        )
        self._rng = np.random.default_rng(seed)
        noise_size = np.clip(NOISE_DRAWS_PER_ROW * len(examples), MIN_NOISE_DRAWS, MAX_NOISE_DRAWS)
        self._noise = self._rng.standard_normal(noise_size, np.float32)
        self._pair_prior_scale = _compute_pair_prior_scale(design, examples)
        self._descriptor_indices: dict[int, int] = {}  # By component.

    @property
    def active_components(self) -> list[int]:
        return list(self._descriptor_indices)

    def get_padded_factors(self, component: int) -> int:
        return self._get_descriptor(component)[PADDED_FACTORS]

    def get_coefficients(
        self, component: int, side: int, draw: Float32Array | None = None
    ) -> Float32Array:
        """Return a view of a side's current vectors, of shape (n_coefficients, padded_factors).

        With `draw`, a copy of `state.vectors`, return the side's vectors in that copy.
        """
        descriptor = self._get_descriptor(component)
        field = self.design.fields[descriptor[LEFT_FIELD + side]]
        padded_factors = descriptor[PADDED_FACTORS]
        start = descriptor[LEFT_VECTOR_OFFSET + side]
        vectors = self.state.vectors if draw is None else draw
        side_vectors = vectors[start : start + field.n_coefficients * padded_factors]
        return side_vectors.reshape(-1, padded_factors)

    def get_scales(self, component: int, side: int) -> Float32Array:
        """Return a view of a side's current scales, of shape (n_groups, padded_factors)."""
        descriptor = self._get_descriptor(component)
        n_groups = len(self.design.fields[descriptor[LEFT_FIELD + side]].group_sizes)
        padded_factors = descriptor[PADDED_FACTORS]
        start = descriptor[LEFT_SCALE_OFFSET + side]
        side_scales = self.state.scales[start : start + n_groups * padded_factors]
        return side_scales.reshape(-1, padded_factors)

    def _get_descriptor(self, component: int) -> list[int]:
        return self.state.descriptors[self._descriptor_indices[component]].tolist()

    def set_allocation(self, allocation: Allocation) -> None:
        """Sample only the components in `allocation`. Their padded_factors must not decrease."""
        retained = []
        for component in self.active_components:
            if component not in allocation:
                self._remove_contribution(component)
                continue
            for side in range(len(self.design.get_side_fields(component))):
                coefficients = self.get_coefficients(component, side)
                retained.append((component, side, coefficients, self.get_scales(component, side)))
        self._allocate_state(allocation)
        for component, side, old_coefficients, old_scales in retained:
            old_factors = old_coefficients.shape[1]
            self.get_coefficients(component, side)[:, :old_factors] = old_coefficients
            scales = self.get_scales(component, side)
            scales[:, :old_factors] = old_scales
            if old_factors < allocation[component]:
                rms_scales = np.sqrt((old_scales**2).mean(axis=1, keepdims=True))
                scales[:, old_factors:] = NEW_FACTOR_SCALE_RATIO * rms_scales

    def _remove_contribution(self, component: int) -> None:
        contributions = self.state.contributions[self.design.get_pattern_pair_slice(component)]
        self.scores -= contributions[self.design.arrays.row_pattern_pairs[component]]
        contributions[:] = 0

    def _allocate_state(self, allocation: Allocation) -> None:
        """Create the descriptors, zero vectors, initial scales and workspace for `allocation`."""
        arrays = self.design.arrays
        components = sorted(allocation)
        fields = np.array(self.design.components)[components]
        padded_factors = np.array([allocation[component] for component in components])
        has_right_side = fields[:, 1] > fields[:, 0]
        # These arrays have shape (n_components, 2), with 0 for a side that does not exist.
        side_factors = np.column_stack([padded_factors, padded_factors * has_right_side])
        coefficient_counts = np.diff(arrays.coefficient_offsets[arrays.group_offsets])
        vector_sizes = coefficient_counts[fields] * side_factors
        scale_sizes = np.diff(arrays.group_offsets)[fields] * side_factors
        pattern_sizes = arrays.n_patterns[fields] * side_factors
        descriptors = np.column_stack(
            [
                fields,
                padded_factors,
                components,
                self.design.pattern_pair_offsets[components],
                np.diff(self.design.pattern_pair_offsets)[components],
                compute_offsets(vector_sizes.ravel())[:-1].reshape(-1, 2),
                compute_offsets(scale_sizes.ravel())[:-1].reshape(-1, 2),
            ]
        )
        self._descriptor_indices = {
            component: index for index, component in enumerate(descriptors[:, COMPONENT].tolist())
        }

        # For each scale: the index of its descriptor, and whether that is a field pair's.
        self._scale_descriptors = np.repeat(np.arange(len(components)), scale_sizes.sum(axis=1))
        self._is_pair_scale = descriptors[self._scale_descriptors, RIGHT_FIELD] != LINEAR
        scales = np.where(self._is_pair_scale, self._pair_prior_scale, INITIAL_LINEAR_SCALE)
        scales = scales.astype(np.float32)
        scale_variances = np.where(self._is_pair_scale, scales**2, LINEAR_SCALE_VARIANCE)
        self.state = ChainState(
            descriptors=np.ascontiguousarray(descriptors),
            vectors=np.zeros(vector_sizes.sum(), np.float32),
            scales=scales,
            scale_variances=scale_variances.astype(np.float32),
            contributions=self.state.contributions,
        )
        self._workspace = _create_workspace(descriptors, pattern_sizes.max(axis=1), self._noise)

    def run_sweep(self, check_cancelled: Callable[[], None]) -> None:
        """Redraw every variable once. `check_cancelled` is called often, and may raise to stop."""
        precisions, targets = self.likelihood.draw_observations(self._rng, self.scores)
        residuals = targets - self.scores
        self._draw_bias(precisions, residuals)

        update_scales = self.sweep_count >= FIXED_SCALE_SWEEPS
        n_components = len(self.state.descriptors)
        components_per_call = max(1, MAX_WORK_PER_CALL // len(targets))
        for start in range(0, n_components, components_per_call):
            check_cancelled()
            self._workspace.noise_cursor[0] = self._rng.integers(len(self._noise))
            draw_components(
                design=self.design.arrays,
                state=self.state,
                start=start,
                stop=min(start + components_per_call, n_components),
                precisions=precisions,
                residuals=residuals,
                workspace=self._workspace,
                update_scales=update_scales,
            )
        self.scores = targets - residuals
        self.sweep_count += 1
        if update_scales:
            self._draw_scale_variances()

    def _draw_bias(self, precisions: Float32Array, residuals: Float32Array) -> None:
        """Redraw `bias`, and update `residuals` in place."""
        precision = precisions.sum(dtype=np.float64) + BIAS_PRIOR_PRECISION
        information = (precisions * residuals).sum(dtype=np.float64)
        information -= BIAS_PRIOR_PRECISION * self.bias
        delta = float(information / precision + self._rng.normal() / np.sqrt(precision))
        self.bias += delta
        residuals -= np.float32(delta)

    def _draw_scale_variances(self) -> None:
        """Redraw the variance that a field pair's scales share, which is inverse gamma."""
        scale_counts = np.bincount(self._scale_descriptors)
        square_sums = np.bincount(self._scale_descriptors, self.state.scales**2)
        variances = 1 / self._rng.gamma(
            shape=(PAIR_PRIOR_DEGREES + scale_counts) / 2,
            scale=2 / (PAIR_PRIOR_DEGREES * self._pair_prior_scale**2 + square_sums),
        )
        is_pair = self._is_pair_scale
        self.state.scale_variances[is_pair] = variances[self._scale_descriptors[is_pair]]


def _compute_pair_prior_scale(design: DesignMatrix, examples: Examples) -> float:
    """Return a scale that gives all field pairs together the same variance, however many there are.

    A pair's variance is proportional to the fourth power of its scale.
    """
    n_pairs = max(len(design.components) - len(design.fields), 1)
    variance_fraction = min(1, float(examples.sample_weights_or_ones.sum()) / FULL_PRIOR_ROWS)
    return PAIR_PRIOR_SCALE * (variance_fraction / n_pairs) ** 0.25


def _create_workspace(
    descriptors: Int64Array, pattern_sizes: Int64Array, noise: Float32Array
) -> SweepWorkspace:
    """`pattern_sizes` is n_patterns * padded_factors of each component's larger side."""
    padded_factors = descriptors[:, PADDED_FACTORS]
    return SweepWorkspace(
        pair_statistics=np.empty(2 * descriptors[:, N_PATTERN_PAIRS].max(), np.float32),
        pattern_vectors=np.empty((3, pattern_sizes.max()), np.float32),
        pattern_grams=np.empty((pattern_sizes * (padded_factors + 1)).max(), np.float32),
        scratch=np.empty((padded_factors * (padded_factors + 4)).max(), np.float32),
        noise=noise,
        noise_cursor=np.zeros(1, np.int64),
        relaxation=RELAXATION,
    )
