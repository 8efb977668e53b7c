"""Estimate, without training, how much a cross would lower a model's validation loss.

For each validation row, a candidate sums some values over the training rows with the same key.
Those sums give two corrections of the row's score: a Newton step on the model's training residuals,
and an offset for each bin of the target statistic. The *gain* is the fall in validation loss that
the corrections give, to second order, less what fitting them to noise would give.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, Int32Array, Int64Array, UInt8Array
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.encoding.cross_lookup import compute_feature_hashes
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.encoding.target_statistics import compute_statistic_bins
from fieldwise.kernels.solvers.screening import N_SUMMED_VALUES, sum_by_key
from fieldwise.losses import LOGISTIC
from fieldwise.training.base.problem import Problem
from fieldwise.training.crosses.building import create_statistic_transform
from fieldwise.training.crosses.folds import N_FOLDS, TimeFolds
from fieldwise.training.slates.objective import GroupSoftmax

Members = tuple[int, ...]

MAX_SEARCHED_MEMBERS = 4  # Longer crosses rarely recur, and multiply the candidates.
RESIDUAL_PRIOR_HESSIAN = 2.0  # Shrinks the step of a key with few rows.
BIN_PRIOR_HESSIAN = 5.0  # Shrinks the offset of a bin with few validation rows.
NOISE_GAIN_PER_PARAMETER = 1.0  # Twice the expected gain of fitting a parameter to noise.
MIN_GAIN_OVER_NOISE = 5.0  # About three standard errors, as hundreds of candidates compete.
MIN_RELATIVE_GAIN = 1e-3  # Of the validation loss. A smaller gain is not worth a field.
MAX_ADJACENT_FRACTION = 0.5  # Of the rows that repeat a key. It is near 0 in shuffled data.
MAX_ANTICORRELATION_Z = 4.0  # An effect of a key can only correlate its labels positively.
RESCORED_CANDIDATES = 24  # After a selection, only the best candidates so far can still win.

# The values that are summed for each key.
WEIGHT, LABEL, GRADIENT, HESSIAN = range(N_SUMMED_VALUES)


class ScoredRows(NamedTuple):
    examples: Examples
    raw_scores: Float64Array  # Of the model that a cross would be added to.


class SelectedCross(NamedTuple):
    members: Members
    relative_gain: float  # As a fraction of the validation loss.


@dataclass(eq=False)
class _Candidate:
    """The arrays have an element for each validation row."""

    steps: Float32Array
    bins: UInt8Array
    gain: float = 0.0


class CrossScreener:
    """Selects crosses greedily, from initial candidates and the extensions of those chosen."""

    def __init__(
        self,
        problem: Problem,
        training: ScoredRows,
        validation: ScoredRows,
        time_folds: TimeFolds | None,
        on_candidate: Callable[[], None],
    ) -> None:
        """With `time_folds`, a validation row sees only the training rows of earlier folds."""
        encoder = problem.encoder
        self._loss = problem.loss
        self._on_candidate = on_candidate
        self._key_counts: dict[Members, int] = {}
        self._statistic = create_statistic_transform(problem, name="", members=())
        self._feature_hashes = compute_feature_hashes(encoder)
        self._training_columns = extract_columns(encoder, training.examples.rows)
        self._validation_columns = extract_columns(encoder, validation.examples.rows)
        self._training_values = self._compute_summed_values(training)
        self._n_folds = 1 if time_folds is None else N_FOLDS
        self._training_folds = np.zeros(len(training.examples), np.uint8)
        self._visible_folds = np.ones(len(validation.examples), np.uint8)
        if time_folds is not None:
            self._training_folds = time_folds.assign_training_rows(training.examples)
            self._visible_folds = time_folds.assign_validation_rows(validation.examples.rows)

        self._validation = validation.examples
        self._set_validation_scores(validation.raw_scores)
        self._initial_gradients = self._gradients
        self._total_loss = self._sum_objective(validation)

    def _sum_objective(self, rows: ScoredRows) -> float:
        examples, raw_scores = rows
        if examples.groups is not None:
            return GroupSoftmax(examples, raw_scores).sum_losses()
        losses = self._loss.compute_objective(examples.labels, raw_scores)
        return float((examples.sample_weights_or_ones * losses).sum())

    def _compute_summed_values(self, rows: ScoredRows) -> Float32Array:
        examples, raw_scores = rows
        values = np.empty((len(examples), N_SUMMED_VALUES), np.float32)
        values[:, WEIGHT] = examples.sample_weights_or_ones
        values[:, LABEL] = examples.labels * values[:, WEIGHT]
        loss = self._loss
        if examples.groups is not None:
            examples, score_offsets = GroupSoftmax(examples, raw_scores).to_logistic_rows()
            loss, raw_scores = LOGISTIC, raw_scores + score_offsets
        values[:, GRADIENT], values[:, HESSIAN] = loss.compute_derivatives(
            examples.labels, raw_scores
        )
        values[:, GRADIENT:] *= examples.sample_weights_or_ones[:, None]
        return values

    def _set_validation_scores(self, raw_scores: Float64Array) -> None:
        self._scores = raw_scores
        values = self._compute_summed_values(ScoredRows(self._validation, raw_scores))
        self._gradients = values[:, GRADIENT].astype(np.float64)
        self._hessians = values[:, HESSIAN].astype(np.float64)
        # Half the gain of fitting one parameter to noise. It is 1 if the model is calibrated and
        # the sample weights are 1, and the residual variance for a regression.
        self._dispersion = float((self._gradients**2).sum() / max(self._hessians.sum(), 1e-12))

    def count_keys(self, members: Members) -> int:
        """Return the number of distinct combinations of `members` in the training rows."""
        if members not in self._key_counts:
            counter = KeyCounter()
            counter.add(self._compute_keys(self._training_columns, members))
            self._key_counts[members] = counter.size
        return self._key_counts[members]

    def identifies_groups(self, members: Members) -> bool:
        """Whether rows with one key seem to be one event, such as the items of one impression.

        A random split separates such rows, so their statistic validates well. But a new event
        has no rows in training. Such rows are adjacent in the data, or compete for one label.
        """
        keys = self._compute_keys(self._training_columns, members)
        n_repeats = len(keys) - self.count_keys(members)
        if np.count_nonzero(keys[1:] == keys[:-1]) > MAX_ADJACENT_FRACTION * n_repeats:
            return True
        products = self._initial_gradients * self._evaluate_candidate(members).steps
        return bool(products.sum() > MAX_ANTICORRELATION_Z * np.sqrt((products**2).sum()))

    def _compute_keys(self, columns: Int32Array, members: Members) -> Int64Array:
        return reduce(np.add, (self._feature_hashes.take(columns[index]) for index in members))

    def select_crosses(
        self,
        initial_candidates: Sequence[Members],
        transform_indices: Sequence[int],
        max_crosses: int,
        is_allowed: Callable[[Members], bool],
    ) -> list[SelectedCross]:
        """Return the best crosses that satisfy `is_allowed`. `transform_indices` extend them."""
        candidates: dict[Members, _Candidate] = {}
        selected: list[SelectedCross] = []
        seen: set[Members] = set()
        new_members: list[Members] = list(initial_candidates)
        while len(selected) < max_crosses:
            by_gain = sorted(candidates.values(), key=lambda candidate: -candidate.gain)
            for candidate in by_gain[:RESCORED_CANDIDATES]:
                candidate.gain = self._fit_correction(candidate)[0]
            for members in new_members:
                if members not in seen:
                    seen.add(members)
                    candidates[members] = self._evaluate_candidate(members)
            best = self._pop_best(candidates, is_allowed)
            if best is None:
                break
            selected.append(best)
            new_members = [
                tuple(sorted({*best.members, index}))
                for index in transform_indices
                if len(best.members) < MAX_SEARCHED_MEMBERS
            ]
        return selected

    def _pop_best(
        self, candidates: dict[Members, _Candidate], is_allowed: Callable[[Members], bool]
    ) -> SelectedCross | None:
        """Remove the best candidate and apply its correction, if its gain is large enough."""
        min_gain = max(MIN_RELATIVE_GAIN * self._total_loss, MIN_GAIN_OVER_NOISE * self._dispersion)
        while candidates:
            members = max(candidates, key=lambda members: candidates[members].gain)
            candidate = candidates[members]
            if candidate.gain <= min_gain:
                break
            gain, correction = self._fit_correction(candidate)
            if gain < candidate.gain:  # It was stale.
                candidate.gain = gain
                continue
            del candidates[members]
            if is_allowed(members):
                self._set_validation_scores(self._scores + correction)
                return SelectedCross(members, gain / self._total_loss)
        return None

    def _evaluate_candidate(self, members: Members) -> _Candidate:
        self._on_candidate()
        keys = self._compute_keys(self._validation_columns, members)
        counter = KeyCounter(capacity=2 * len(keys))  # A low load factor makes misses fast.
        codes, _ = counter.add(keys)
        totals = np.zeros((counter.size, self._n_folds, N_SUMMED_VALUES), np.float32)
        sum_by_key(
            self._training_columns,
            np.array(members, np.int64),
            self._feature_hashes,
            counter.hash_table,
            self._training_folds,
            self._training_values,
            totals,
        )
        if self._n_folds > 1:
            totals = np.cumsum(totals, axis=1)
        last_folds = self._visible_folds.astype(np.intp) - 1
        sums = totals.reshape(-1, N_SUMMED_VALUES).take(codes * self._n_folds + last_folds, axis=0)
        sums[last_folds < 0] = 0
        bins = compute_statistic_bins(self._statistic, sums[:, WEIGHT], sums[:, LABEL])
        steps = -sums[:, GRADIENT] / (sums[:, HESSIAN] + RESIDUAL_PRIOR_HESSIAN)
        candidate = _Candidate(steps, bins.astype(np.uint8))
        candidate.gain = self._fit_correction(candidate)[0]
        return candidate

    def _fit_correction(self, candidate: _Candidate) -> tuple[float, Float64Array]:
        """Return the gain of `candidate`, and its correction of each validation score."""
        steps = candidate.steps
        slope = -(self._gradients * steps).sum()
        curvature = (self._hessians * steps * steps).sum() + BIN_PRIOR_HESSIAN
        multiplier = max(slope, 0) / curvature
        correction = multiplier * steps
        bins = candidate.bins.astype(np.intp)
        bin_gradients = np.bincount(bins, self._gradients + self._hessians * correction)
        bin_hessians = np.bincount(bins, self._hessians)
        offsets = -bin_gradients / (bin_hessians + BIN_PRIOR_HESSIAN)
        n_parameters = (bin_hessians / (bin_hessians + BIN_PRIOR_HESSIAN)).sum()
        noise_gain = NOISE_GAIN_PER_PARAMETER * self._dispersion * n_parameters
        bin_gain = -(offsets * bin_gradients).sum() / 2 - noise_gain
        gain = float(multiplier * slope / 2)
        if bin_gain <= 0:
            return gain, correction
        return gain + float(bin_gain), correction + offsets[bins]


def extract_columns(encoder: Encoder, rows: Rows) -> Int32Array:
    """Return each transform's feature in each row, (n_transforms, n_rows). Lists get any item."""
    if rows.is_dense:
        return np.ascontiguousarray(rows.matrix.T)
    offsets, _, features, _ = rows.arrays
    columns = np.zeros((len(encoder.transforms), len(rows)), np.int32)
    entry_rows = np.repeat(np.arange(len(rows), dtype=np.int32), np.diff(offsets))
    columns[encoder.feature_transforms[features], entry_rows] = features
    return columns
