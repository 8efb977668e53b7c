"""Set the parameters of unseen values, in the transforms that have churn.

A solver trains a fallback feature on rare values, but under churn most of its future rows have new
values that will be frequent. `training.base.churn` finds the training rows that represent those.
The feature's vectors become the mean of theirs, weighted by rows. Its linear weight then preserves
their mean label, when they are scored as future rows: with unseen values, in the latest time bins.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import cast

import numpy as np

from fieldwise.arrays import BoolArray, Float32Array, Float64Array, Int32Array, Int64Array, Tensors
from fieldwise.data.encoding.crossed_encoder import CrossedEncoder
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.model.parameters import Parameters
from fieldwise.model.pooling import compute_entry_rows, filter_entries
from fieldwise.training.base.churn import Churn, NewValues
from fieldwise.training.base.extrapolation import (
    TimeExtrapolator,
    convert_to_scored_rows,
    remove_hashed_pairs,
)
from fieldwise.training.base.problem import Problem
from fieldwise.training.metrics import Record
from fieldwise.training.slates.novelty import estimate_novelty_offset

CHURN_KEY = "churn"  # In `Model.training`: the names of transforms. Part of the model format.
MAX_ROWS_PER_TRANSFORM = 2000  # Estimates a mean score to about 0.02, and is cheap in every epoch.
MIN_ROWS_PER_TRANSFORM = 10  # The mean of fewer is less accurate than the trained fallback feature.
MAX_UPDATE_RATE = 0.5  # Of the mean label of unseen values: one update has few new values.
HALF_RATE_ROWS = 500  # Fewer rows of new values have a noisy mean label, and get a lower rate.
CALIBRATION_STEPS = 6  # Of Newton's method, which starts close to its optimum.
MAX_CALIBRATION_STEP = 1  # In raw scores. Longer steps overshoot where a link saturates.
CALIBRATION_RIDGE = 1e-3  # Of the Hessian's diagonal: two transforms may be new in the same rows.


@dataclass(frozen=True, slots=True, eq=False)
class _ChurningTransform:
    name: str
    new_features: Int64Array  # The first is the fallback feature.
    untrained: Int64Array  # Values that only the validation rows have, which are unseen too.
    tied: Int64Array  # Rare values, which get the trained parameters of the fallback feature.
    fallback_fraction: float
    mean_label: float


class Extrapolator:
    """Completes the parameters of a first fit for later rows: time bins, then unseen values."""

    def __init__(self, problem: Problem, churn: Churn) -> None:
        self._time = TimeExtrapolator(problem)
        self._transforms = list(_iter_churning_transforms(problem, churn))
        self._estimated, row_indices = _select_sample_rows(problem, self._transforms)
        self._unseen = None
        if self._estimated:
            self._unseen = _UnseenEstimator(
                problem, self._estimated, row_indices, self._time.shift_rows_to_future
            )

    def affects_examples(self, examples: ExampleStore) -> bool:
        """Whether some row of `examples` may have a feature that `extrapolate_parameters` sets."""
        return bool(self._transforms) or self._time.affects_examples(examples)

    def extrapolate_parameters(self, parameters: Parameters) -> None:
        """Overwrite the untrained time bins and the features of unseen values. Call it once."""
        for transform in self._transforms:
            for array in parameters.linear, parameters.table:
                array[transform.tied] = array[transform.new_features[0]]
        self._time.extrapolate_bins(parameters)
        if self._unseen is not None:
            self._unseen.overwrite_features(parameters)

    @contextmanager
    def extrapolate_temporarily(self, parameters: Parameters) -> Iterator[None]:
        """On exit, restore the features of rare and unseen values, which the solver still uses."""
        groups = [(t.new_features[:1], t.untrained, t.tied) for t in self._transforms]
        features = np.concatenate([np.empty(0, np.int64), *chain.from_iterable(groups)])
        trained = parameters.take(features)
        try:
            self.extrapolate_parameters(parameters)
            yield
        finally:
            parameters.linear[features] = trained.linear
            parameters.table[features] = trained.table

    def extrapolate_state(self, resumable_state: Tensors) -> Tensors:
        return self._time.extrapolate_state(resumable_state)

    def summarize_churn(self) -> Record:
        """Return the entry of `Model.training` that `UnseenUpdater` reads, if any."""
        return _summarize_churn([transform.name for transform in self._estimated])


class UnseenUpdater:
    """Estimates unseen values again in an update, whose new features were unseen before it.

    The solver trains a fallback feature on rare values only. Restoring it would not suffice, as
    the bias and the other fields drift when new features can compensate for them.
    """

    def __init__(
        self, problem: Problem, is_new: BoolArray, initial: Parameters, training: Record
    ) -> None:
        """In `initial`, each feature that `is_new` has the parameters of its fallback feature."""
        self._names = list(training.get(CHURN_KEY, ()))
        self._unseen = None
        if not self._names:
            return
        sample = problem.statistics.sample
        predictions = problem.loss.link.apply_inverse(initial.score_unchecked(sample.rows))
        rows = sample.rows.to_sparse()
        encoder = problem.encoder
        churn = {}
        for index, transform in enumerate(encoder.transforms):
            if transform.name not in self._names:
                continue
            start, stop = encoder.feature_starts[index : index + 2]
            mask = np.append(True, is_new[start + 1 : stop])
            if len(indices := _find_rows(rows, start + np.flatnonzero(mask))):
                rate = MAX_UPDATE_RATE * len(indices) / (len(indices) + HALF_RATE_ROWS)
                labels = rate * sample.labels[indices] + (1 - rate) * predictions[indices]
                mean_label = np.average(labels, weights=sample.sample_weights_or_ones[indices])
                churn[transform] = NewValues(mask, 1.0, float(mean_label))
        transforms, row_indices = _select_sample_rows(
            problem, list(_iter_churning_transforms(problem, churn))
        )
        if transforms:
            self._unseen = _UnseenEstimator(problem, transforms, row_indices, lambda rows: rows)

    def overwrite_features(self, parameters: Parameters) -> None:
        if self._unseen is not None:
            self._unseen.overwrite_features(parameters)

    def summarize_churn(self) -> Record:
        return _summarize_churn(self._names)


def _summarize_churn(names: list[str]) -> Record:
    return {CHURN_KEY: names} if names else {}


def _find_rows(rows: Rows, features: Int64Array) -> Int64Array:
    """Return the indices of the sparse `rows` that have one of `features`."""
    return np.unique(compute_entry_rows(rows)[np.isin(rows.arrays.features, features)])


def _iter_churning_transforms(problem: Problem, churn: Churn) -> Iterator[_ChurningTransform]:
    encoder = problem.encoder
    for index, transform in enumerate(encoder.transforms if churn else ()):
        if new_values := churn.get(transform):
            start, stop = encoder.feature_starts[index : index + 2]
            new_features = start + np.flatnonzero(new_values.is_new)
            yield _ChurningTransform(
                transform.name,
                new_features,
                untrained=new_features[1:][problem.feature_counts[new_features[1:]] == 0],
                tied=np.arange(stop - new_values.n_tied_features, stop),
                fallback_fraction=new_values.fallback_fraction,
                mean_label=new_values.mean_label,
            )


def _select_sample_rows(
    problem: Problem, transforms: list[_ChurningTransform]
) -> tuple[list[_ChurningTransform], Int64Array]:
    """Return the transforms that have enough new values in the sample, and some of those rows."""
    selected: list[_ChurningTransform] = []
    row_indices = np.empty(0, np.int64)
    if not transforms:
        return selected, row_indices
    rows = problem.statistics.sample.rows.to_sparse()
    for transform in transforms:
        indices = _find_rows(rows, transform.new_features)
        if len(indices) >= MIN_ROWS_PER_TRANSFORM:
            selected.append(transform)
            step = len(indices) // MAX_ROWS_PER_TRANSFORM + 1
            row_indices = np.union1d(row_indices, indices[::step])
    return selected, row_indices


class _UnseenEstimator:
    """Estimates all transforms together, as a new item often has a new campaign and a new page."""

    def __init__(
        self,
        problem: Problem,
        transforms: list[_ChurningTransform],
        row_indices: Int64Array,
        shift_to_future: Callable[[Rows], Rows],
    ) -> None:
        self._problem = problem
        self._transforms = transforms
        # A later time moves a ranker's whole slate, which a new value must not compensate for.
        self._shift_to_future = (lambda rows: rows) if problem.loss.is_ranking else shift_to_future
        sample = problem.statistics.sample.take(row_indices)
        rows = remove_hashed_pairs(sample.rows, problem.encoder.n_features)
        _, _, features, values = rows.arrays
        entry_rows = compute_entry_rows(rows)
        self._entry_masks = [np.isin(features, t.new_features) for t in transforms]
        self._donors = []
        # The derivative of each row's score by each transform's linear weight of unseen values.
        self._slopes = np.zeros((len(transforms), len(rows)))
        self._row_weights = np.zeros_like(self._slopes)  # 0 where the transform has no new value.
        for index, (transform, mask) in enumerate(zip(transforms, self._entry_masks, strict=True)):
            new_rows = entry_rows[mask]
            weights = sample.sample_weights_or_ones[new_rows].astype(np.float64)
            weights[features[mask] == transform.new_features[0]] *= transform.fallback_fraction
            self._donors.append(_normalize_donors(features[mask], weights))
            np.add.at(self._slopes[index], new_rows, values[mask])
            np.add.at(self._row_weights[index], new_rows, weights)

        self._original_rows = sample.rows
        fallbacks = [t.new_features[0] for t in transforms]
        self._fallback_rows = self._replace_new_values(rows, fallbacks)
        untrained = [t.untrained[0] if len(t.untrained) else t.new_features[0] for t in transforms]
        self._untrained_rows = None
        if untrained != fallbacks:
            self._untrained_rows = self._replace_new_values(rows, untrained)

    def _replace_new_values(self, rows: Rows, substitutes: list[np.int64]) -> Rows:
        """Return future rows that have each transform's substitute, also in its crosses."""
        features = rows.arrays.features.copy()
        for mask, substitute in zip(self._entry_masks, substitutes, strict=True):
            features[mask] = substitute
        replaced = Rows(rows.n_fields, rows.arrays._replace(features=features))
        _update_crosses(self._problem.encoder, replaced, np.any(self._entry_masks, axis=0))
        return convert_to_scored_rows(self._problem, self._shift_to_future(replaced))

    def overwrite_features(self, parameters: Parameters) -> None:
        targets = self._compute_targets(parameters)
        for transform, (donors, weights) in zip(self._transforms, self._donors, strict=True):
            features = np.append(transform.new_features[0], transform.untrained)
            parameters.linear[features] = (weights * parameters.linear[donors]).sum()
            parameters.table[features] = np.einsum("i,ij->j", weights, parameters.table[donors])
        corrections = self._fit_corrections(parameters, self._fallback_rows, targets)
        for transform, correction in zip(self._transforms, corrections, strict=True):
            parameters.linear[transform.new_features[0]] += correction
            parameters.linear[transform.untrained] += correction
        if self._untrained_rows is not None:  # A cross may have keys for the fallback feature.
            corrections = self._fit_corrections(parameters, self._untrained_rows, targets)
            for transform, correction in zip(self._transforms, corrections, strict=True):
                parameters.linear[transform.untrained] += correction

    def _compute_targets(self, parameters: Parameters) -> Float64Array:
        """Return the predictions of the rows with their own values, shifted to the mean labels.

        The shift adds the trend, and undoes the shrinkage of values that have few rows.
        """
        loss = self._problem.loss
        scores = parameters.score_unchecked(self._original_rows)
        corrections = [
            loss.compute_bias_correction(scores, weights, transform.mean_label)
            for transform, weights in zip(self._transforms, self._row_weights, strict=True)
        ]
        if loss.is_ranking:
            corrections = self._estimate_novelty_offsets(parameters)
        fractions = self._row_weights / self._row_weights.sum(axis=0)
        return loss.link.apply_inverse(scores + np.einsum("t,tr->r", corrections, fractions))

    def _estimate_novelty_offsets(self, parameters: Parameters) -> list[float]:
        sample = self._problem.statistics.sample
        scores = parameters.score_unchecked(sample.rows)
        return [estimate_novelty_offset(sample, scores, mask) for mask in self._new_row_masks]

    @cached_property
    def _new_row_masks(self) -> list[BoolArray]:
        """For each transform, the rows of the whole sample that have a new value's own feature."""
        rows = self._problem.statistics.sample.rows.to_sparse()
        return [
            np.isin(np.arange(len(rows)), _find_rows(rows, transform.new_features[1:]))
            for transform in self._transforms
        ]

    def _fit_corrections(
        self, parameters: Parameters, rows: Rows, targets: Float64Array
    ) -> Float64Array:
        """Return the changes of the linear weights that minimize the loss of `rows`."""
        scores = parameters.score_unchecked(rows)
        slopes = self._slopes
        weights = self._row_weights.max(axis=0)
        corrections = np.zeros(len(slopes))
        for _ in range(CALIBRATION_STEPS):
            gradients, hessians = self._problem.loss.compute_derivatives(
                targets, scores + np.einsum("t,tr->r", corrections, slopes)
            )
            gradient = np.einsum("tr,r->t", slopes, weights * gradients)
            hessian = np.einsum("tr,ur->tu", slopes * (weights * hessians), slopes)
            hessian += np.diag(CALIBRATION_RIDGE * hessian.diagonal() + np.finfo(np.float32).tiny)
            steps = np.linalg.solve(hessian, gradient)
            corrections -= steps / max(1, np.abs(steps).max() / MAX_CALIBRATION_STEP)
        return corrections


def _normalize_donors(
    features: Int32Array, weights: Float64Array
) -> tuple[Int32Array, Float32Array]:
    """Return the distinct `features`, and the fraction of `weights` that each has."""
    donors, indices = np.unique(features, return_inverse=True)
    return donors, (np.bincount(indices, weights) / weights.sum()).astype(np.float32)


def _update_crosses(encoder: Encoder, rows: Rows, is_replaced: BoolArray) -> None:
    """Look up again, in place, each cross that has a replaced entry of sparse `rows` as a member.

    The other crosses keep the features of their row's fold.
    """
    if not encoder.crosses:
        return
    features = rows.arrays.features
    is_base = features < encoder.base.n_features
    base_rows = Rows(encoder.base.n_fields, filter_entries(rows, is_base).arrays)
    updated = cast(CrossedEncoder, encoder).cross_lookup.append_crosses(base_rows).arrays.features
    entry_rows = compute_entry_rows(rows)
    entry_transforms = encoder.feature_transforms[features]
    for index, cross in enumerate(encoder.crosses, len(encoder.base.transforms)):
        changed_rows = entry_rows[is_replaced & np.isin(entry_transforms, cross.members)]
        entries = np.flatnonzero(entry_transforms == index)[changed_rows]
        features[entries] = updated[entries]
