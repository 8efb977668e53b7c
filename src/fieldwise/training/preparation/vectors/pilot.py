"""A small model that finds the directions of a vector column on which the labels depend.

A row's score is dot(t, q). The *traits* t of its vector x are a 1, followed by the *components*
A x + e. The residual e belongs to the distinct vector, and keeps what a linear map cannot explain
out of A. The *partner* q sums a vector for each of the row's other features, and a linear map of
each other vector column. Both sides are fitted in turn, with priors estimated from the data.
"""

from collections.abc import Sequence

import numpy as np

from fieldwise.arrays import (
    BoolArray,
    Float32Array,
    FloatArray,
    Int16Array,
    Int64Array,
)
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.kernels.projection import LANES, step_features
from fieldwise.losses import Loss
from fieldwise.model.pooling import compute_entry_rows, filter_entries
from fieldwise.training.preparation.vectors.design import (
    MapStep,
    VectorDesign,
    compute_dots,
    compute_map_step,
    compute_vector_weights,
    sum_by_feature,
    transpose_entries,
)

MAX_RANK = 15  # With the constant, traits fill a cache line. Each is an entry in every row.
MIN_SEARCH_ITERATIONS = 4  # From a random start, the held-out loss may stall for that long.
MAX_ITERATIONS = 16  # Of each stage. Only features with few rows converge that slowly.
MIN_RELATIVE_GAIN = 0.03  # Of an iteration, to the gain of all, for the search to continue.
MIN_SPAN_CHANGE = 1e-3  # The fraction of variance by which components must move to continue.
WARM_UP_ITERATIONS = 2  # With `INITIAL_VARIANCE`, as random components would be pruned.
HELD_OUT_FRACTION = 0.1  # Of the rows. They test the components, and measure the noise.
MIN_Z_SCORE = 2.5  # Rarely reached by any of the components that fit only noise.
MIN_EXPLAINED_FRACTION = 0.02  # Of a component's variance. With less, A x fits only noise in e.
INITIAL_VARIANCE = 0.05  # Of the elements of a feature's vector. Traits have a variance of 1.
MIN_VARIANCE = 1e-4  # Lets a pruned element grow again.
MIN_COMPONENT_VARIANCE = 1e-8  # Relative. A smaller one is rounding error.
VARIANCE_STEPS = 3  # Of a fixed-point iteration that converges quickly.
MAX_SCORE_STEP = 4  # Bounds a row's Newton step where its link saturates.
FIXED_PRECISION = 1e20  # Keeps an element at 0.


class Pilot:
    """Matrices have a column for the constant, one for each component, and then zeros."""

    def __init__(
        self,
        examples: Examples,
        feature_transforms: Int16Array,
        design: VectorDesign,
        other_designs: Sequence[VectorDesign],
        loss: Loss,
        rng: np.random.Generator,
    ) -> None:
        """Every row of `examples` has a vector in `design`."""
        self._loss = loss
        self._labels = examples.labels
        self._sample_weights = examples.sample_weights_or_ones
        self._is_held_out = rng.random(len(examples)) < HELD_OUT_FRACTION
        self._design = design
        self._other_designs = other_designs
        self._dispersion = 1.0
        label_sum = float(self._sample_weights @ self._labels)
        self._bias = loss.compute_initial_score(label_sum, float(self._sample_weights.sum()))

        rows = _drop_vector_ids(examples.rows, design.codes)
        features, indices = np.unique(rows.arrays.features, return_inverse=True)
        self._columns = transpose_entries(
            compute_entry_rows(rows), indices, rows.arrays.values, len(features)
        )
        _, self._transform_starts, self._transform_indices = np.unique(
            feature_transforms[features], return_index=True, return_inverse=True
        )

        self.rank = MAX_RANK
        width = self.rank + 1
        regression = design.regression
        # Half of the components start as the leading principal axes, and the others at random.
        axis_weights = rng.standard_normal((regression.n_axes, width), np.float32)
        axis_weights[:, : width // 2] = np.eye(regression.n_axes, width // 2, k=1)
        self.coefficients = regression.whitening @ axis_weights  # A
        self._explained = regression.matrix @ self.coefficients  # A x
        self._residuals = np.zeros_like(self._explained)  # e, with the constant.
        self._residuals[:, 0] = 1
        self._table = np.zeros((len(features), width), np.float32)
        self._partners = np.zeros((len(examples), width), np.float32)
        self._other_outputs = [
            np.zeros((len(other.row_counts), width), np.float32) for other in other_designs
        ]

    def fit_components(self) -> Float32Array:
        """Return (length, rank) coefficients, with the strongest component first."""
        self._search_components()
        is_kept = self._find_significant_components()
        self._map_components(np.eye(self.rank)[:, is_kept], np.eye(self.rank)[:, is_kept])
        for _ in range(MAX_ITERATIONS if self.rank else 0):
            self._normalize_components()
            previous = self._explained.copy()
            self._run_iteration(None, is_warm=True)
            if _measure_span_change(previous, self._explained) < MIN_SPAN_CHANGE:
                break
        self._normalize_components()
        return self.coefficients[:, 1 : 1 + self.rank]

    def _search_components(self) -> None:
        """Fit all components, without the held-out rows, while the loss of those falls."""
        losses = [self._compute_held_out_loss()]
        for iteration in range(1, MAX_ITERATIONS + 1):
            self._normalize_components()
            self._run_iteration(~self._is_held_out, is_warm=iteration > WARM_UP_ITERATIONS)
            losses.append(self._compute_held_out_loss())
            min_gain = MIN_RELATIVE_GAIN * abs(losses[0] - losses[-1])
            if iteration >= MIN_SEARCH_ITERATIONS and losses[-2] - losses[-1] <= min_gain:
                break
        self._normalize_components()

    # Scores.

    def _get_traits(self) -> Float32Array:
        return (self._explained + self._residuals).take(self._design.codes, axis=0)

    def _score_rows(self, rows: Int64Array) -> Float32Array:
        codes = self._design.codes[rows]
        traits = self._explained[codes] + self._residuals[codes]
        return self._bias + compute_dots(traits, self._partners[rows])

    def _compute_held_out_loss(self) -> float:
        rows = np.flatnonzero(self._is_held_out)
        losses = self._loss.compute_objective(self._labels[rows], self._score_rows(rows))
        return float(self._sample_weights[rows] @ losses)

    def _compute_derivatives(
        self, traits: Float32Array, is_training: BoolArray | None
    ) -> tuple[Float32Array, Float32Array]:
        """Return those of the negative log likelihood. Held-out rows estimate its dispersion."""
        scores = self._bias + compute_dots(traits, self._partners)
        gradients, hessians = self._loss.compute_derivatives(self._labels, scores)
        weights = self._sample_weights
        if is_training is not None:
            held_out_weights = weights * ~is_training
            squares = np.square(held_out_weights * gradients).sum()
            if squares > 0 and (information := held_out_weights @ hessians) > 0:
                self._dispersion = float(squares / information)
            weights = weights * is_training
        weights = weights / self._dispersion
        hessians = np.maximum(hessians, np.abs(gradients) / MAX_SCORE_STEP)
        return (weights * gradients).astype(np.float32), (weights * hessians).astype(np.float32)

    # Steps.

    def _run_iteration(self, is_training: BoolArray | None, *, is_warm: bool) -> None:
        traits = self._get_traits()
        gradients, hessians = self._compute_derivatives(traits, is_training)
        variances = np.full_like(self._table, INITIAL_VARIANCE)
        if is_warm:
            variances = self._estimate_feature_variances(hessians)
        _step_features(
            self._columns,
            np.reciprocal(variances),
            traits,
            hessians,
            gradients,
            self._table,
            self._partners,
        )
        for design, outputs in zip(self._other_designs, self._other_outputs, strict=True):
            gradients, hessians = self._compute_derivatives(traits, is_training)
            step = compute_map_step(design, outputs, outputs, traits, gradients, hessians, None)
            outputs += step.length * step.changes
            self._partners += design.expand_rows(step.length * step.changes)
        self._update_traits(*self._compute_derivatives(traits, is_training), is_training)

    def _estimate_feature_variances(self, hessians: Float32Array) -> Float32Array:
        """Return the prior variance of each element in each transform, by MacKay's update."""
        arrays = self._columns.arrays
        squared_columns = Rows(1, arrays._replace(values=arrays.values**2))
        information = sum_by_feature(squared_columns, hessians)
        squares = np.add.reduceat(self._table**2, self._transform_starts)
        variances = np.full_like(self._table, INITIAL_VARIANCE)
        for _ in range(VARIANCE_STEPS):
            ratios = information * variances
            degrees = np.add.reduceat(ratios / (1 + ratios), self._transform_starts)
            estimates = squares / np.maximum(degrees, MIN_VARIANCE)
            # The geometric mean, as the update alone oscillates for features with few rows.
            variances[:] = np.sqrt(variances * estimates[self._transform_indices]) + MIN_VARIANCE
        return variances

    def _update_traits(
        self, gradients: Float32Array, hessians: Float32Array, is_training: BoolArray | None
    ) -> None:
        design = self._design
        has_repeats = design.row_counts.max() > 1
        is_component = np.isin(np.arange(self._table.shape[1]), 1 + np.arange(self.rank))
        vector_traits = self._explained + self._residuals
        step = compute_map_step(
            design,
            vector_traits,
            self._explained,
            self._partners,
            gradients,
            hessians,
            is_component,
        )
        self.coefficients += step.length * (step.coefficients - self.coefficients)
        self._explained += step.length * step.changes
        if not has_repeats:
            return
        variances = _estimate_residual_variances(step, self._explained, design.row_counts)
        ratios = step.information * variances
        # Where rows determine the traits, the residuals compensate for the step.
        self._residuals -= ratios / (1 + ratios) * (step.length * step.changes)
        precisions = np.where(is_component, 1 / variances, np.float32(FIXED_PRECISION))
        traits = self._get_traits()
        gradients, hessians = self._compute_derivatives(traits, is_training)
        self._residuals[:, 0] = 0
        precisions = np.tile(precisions, (len(vector_traits), 1))
        _step_features(
            design.columns, precisions, self._partners, hessians, gradients, self._residuals, traits
        )
        self._residuals[:, 0] = 1

    # Components.

    def _map_components(self, trait_map: FloatArray, partner_map: FloatArray) -> None:
        """Multiply the components of each side by a (rank, new rank) matrix."""
        old_rank, self.rank = trait_map.shape
        shape = self._table.shape[1], (self.rank // LANES + 1) * LANES
        padded_maps = np.zeros((2, *shape), np.float32)
        padded_maps[:, 0, 0] = 1
        padded_maps[:, 1 : 1 + old_rank, 1 : 1 + self.rank] = trait_map, partner_map
        self.coefficients, self._explained, self._residuals = (
            matrix @ padded_maps[0]
            for matrix in (self.coefficients, self._explained, self._residuals)
        )
        self._table, self._partners, *self._other_outputs = (
            matrix @ padded_maps[1]
            for matrix in (self._table, self._partners, *self._other_outputs)
        )

    def _normalize_components(self) -> None:
        """Whiten the traits, and order them by uncorrelated partners. No score changes."""
        components = slice(1, 1 + self.rank)
        weights = self._design.regression.weights
        traits = (self._explained + self._residuals) * np.sqrt(weights / len(weights))[:, None]
        variances, axes = np.linalg.eigh((traits.T @ traits)[components, components].astype(float))
        is_kept = variances > MIN_COMPONENT_VARIANCE * variances.max(initial=0)
        deviations, axes = np.sqrt(variances[is_kept]), axes[:, is_kept]
        partner_map = axes * deviations
        partner_squares = (self._partners.T @ self._partners)[components, components]
        rotation = np.linalg.eigh(partner_map.T @ partner_squares @ partner_map)[1][:, ::-1]
        self._map_components(axes / deviations @ rotation, partner_map @ rotation)

    def _find_significant_components(self) -> BoolArray:
        """Apply a score test, on the held-out rows, to the part A x of each component."""
        rows = np.flatnonzero(self._is_held_out)
        scores = self._score_rows(rows)
        terms = self._partners[rows] * self._explained[self._design.codes[rows]]
        weights = self._design.regression.weights
        is_significant = (weights @ self._explained**2 / len(weights)) > MIN_EXPLAINED_FRACTION
        for index, term in enumerate(terms.T):
            gradients, _ = self._loss.compute_derivatives(self._labels[rows], scores - term)
            gains = -self._sample_weights[rows] * gradients * term
            is_significant[index] &= gains.sum() > MIN_Z_SCORE * np.linalg.norm(gains)
        return is_significant[1 : 1 + self.rank]


def _measure_span_change(previous: Float32Array, current: Float32Array) -> float:
    """Return the fraction of the squares of `current` outside the column span of `previous`."""
    products = (previous.T @ current).astype(np.float64)
    solution = np.linalg.lstsq(previous.T @ previous, products, MIN_COMPONENT_VARIANCE)[0]
    return 1 - float((solution * products).sum() / np.square(current).sum(dtype=np.float64))


def _drop_vector_ids(rows: Rows, codes: Int64Array) -> Rows:
    """Remove the features that occur with one vector only, as they would replace its traits."""
    features = rows.arrays.features
    entry_codes = codes[compute_entry_rows(rows)]
    last_codes = np.zeros(features.max(initial=0) + 1, np.int64)
    last_codes[features] = entry_codes
    has_several = np.zeros(len(last_codes), bool)
    has_several[features[last_codes[features] != entry_codes]] = True
    return filter_entries(rows, has_several[features])


def _step_features(columns: Rows, *arrays: Float32Array) -> None:
    """`arrays` are the last arguments of the kernel, as contiguous matrices."""
    step_features(columns.arrays, arrays[0].shape[1], *(array.reshape(-1) for array in arrays))


def _estimate_residual_variances(
    step: MapStep, explained: Float32Array, row_counts: Int64Array
) -> Float32Array:
    """Return the variance of each component of e, from the vectors that have several rows."""
    rows = np.flatnonzero(row_counts > 1)
    weights = compute_vector_weights(row_counts[rows]) ** 2
    excess_squares = (step.targets[rows] - explained[rows]) ** 2 - 1 / step.information[rows]
    return np.clip(weights @ excess_squares / weights.sum(), MIN_VARIANCE, 1).astype(np.float32)  # type: ignore[no-any-return]
