"""Set the parameters of the time bins that lie before or after all training rows.

Such a bin's vector for each field is a weighted average of those of the trained bins. Its linear
weight then preserves the mean prediction of the nearest rows. `training.base.smoothing` selects the
weights, so a trend keeps its latest level, and transient effects are averaged out.
"""

from dataclasses import dataclass

import numpy as np

from fieldwise.arrays import Float64Array, Int64Array, Tensors, compute_offsets
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.model.parameters import Parameters
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.smoothing import (
    ExponentialSmoother,
    resample_series,
    select_interval_bounds,
)

MAX_CONTEXT_ROWS = 128  # Enough to estimate how much two bins' contributions differ.
ADDITIVE_STATE_KEYS = "counts", "sums"  # The arrays of `Model.state` that are sums over rows.
EARLIER, LATER = range(2)  # The index of each end of the training period.


class TimeExtrapolator:
    """For a first fit only: the bins that the rows of an update lack are not untrained."""

    def __init__(self, problem: Problem) -> None:
        bins_by_column: dict[str, list[_TimeBins]] = {}
        for index, transform in enumerate(problem.encoder.transforms):
            if transform.kind == "time" and (bins := _find_time_bins(problem, index)):
                bins_by_column.setdefault(transform.column, []).append(bins)
        self._transform_bins = [bins for group in bins_by_column.values() for bins in group]
        self._columns = [_ColumnExtrapolator(problem, bins) for bins in bins_by_column.values()]

    def affects_examples(self, examples: ExampleStore) -> bool:
        """Whether some row of `examples` has a bin that `extrapolate_bins` sets."""
        untrained = [features for bins in self._transform_bins for features in bins.untrained]
        return bool(untrained) and any(
            np.isin(window.rows.arrays.features, np.concatenate(untrained)).any()
            for window in examples.iter_windows()
        )

    def extrapolate_bins(self, parameters: Parameters) -> None:
        """Overwrite the untrained bins at both ends of every transform of kind "time"."""
        for column in self._columns:
            column.extrapolate_bins(parameters)

    def shift_rows_to_future(self, rows: Rows) -> Rows:
        """Return `rows`, which have no hashed pairs, with their times after the training period."""
        return _shift_rows(rows, self._transform_bins, LATER)

    def extrapolate_state(self, resumable_state: Tensors) -> Tensors:
        """Return a state in which each extrapolated bin has the totals of the trained bins.

        Otherwise an update would take the large steps of a new feature, and fit its rows' noise.
        """
        totals = {
            name: resumable_state[name].copy()
            for name in ADDITIVE_STATE_KEYS
            if name in resumable_state
        }
        for array in totals.values():
            for bins in self._transform_bins:
                array[np.concatenate(bins.untrained)] = array[bins.trained].sum()
        return resumable_state | totals


@dataclass(frozen=True, slots=True, eq=False)
class _TimeBins:
    """The features of one transform of kind "time"."""

    field: int  # In the parameters.
    trained: Int64Array
    bounds: Float64Array  # Of the trained bins, as positions.
    untrained: tuple[Int64Array, Int64Array]  # Those before the trained bins, and those after.


def _find_time_bins(problem: Problem, transform_index: int) -> _TimeBins | None:
    """Return None if no bin is trained."""
    fallback_feature, stop = problem.encoder.feature_starts[transform_index : transform_index + 2]
    features = np.arange(fallback_feature + 1, stop)
    # The outer bins have a few rows if the profile downsampled the times: too few to train them.
    trained = features[1:-1][problem.feature_counts[features[1:-1]] > 0]
    if not len(trained):
        return None
    cumulative_counts = np.cumsum(problem.feature_counts[trained], dtype=np.float64)
    return _TimeBins(
        field=int(problem.feature_fields[fallback_feature]),
        trained=trained,
        bounds=np.append(0, cumulative_counts / cumulative_counts[-1]),
        untrained=(features[features < trained[0]], features[features > trained[-1]]),
    )


class _ColumnExtrapolator:
    """Extrapolates the transforms of one column together, as a later row is later in all."""

    def __init__(self, problem: Problem, transform_bins: list[_TimeBins]) -> None:
        self._problem = problem
        self._transform_bins = sorted(transform_bins, key=lambda bins: len(bins.trained))
        # An origin of the backtest inside a bin would predict that bin from itself.
        self._bounds = select_interval_bounds(self._transform_bins[0].bounds)
        self._smoothers = [
            ExponentialSmoother(self._bounds, is_backward=end == EARLIER)
            for end in (EARLIER, LATER)
        ]

        # The sample rows whose time is in a trained bin, and their intervals.
        sample = problem.statistics.sample
        rows = remove_hashed_pairs(sample.rows, problem.encoder.n_features)
        finest = self._transform_bins[-1]
        entries = np.flatnonzero(np.isin(rows.arrays.features, finest.trained))
        bin_indices = np.searchsorted(finest.trained, rows.arrays.features[entries])
        positions = (finest.bounds[bin_indices] + finest.bounds[bin_indices + 1]) / 2
        row_indices = np.searchsorted(rows.arrays.offsets, entries, "right") - 1
        self._sample = sample.take(row_indices)
        self._intervals = np.searchsorted(self._bounds[1:-1], positions)
        rows = rows.take(row_indices)
        self._shifted_rows = [
            convert_to_scored_rows(problem, _shift_rows(rows, transform_bins, end))
            for end in (EARLIER, LATER)
        ]
        self._contexts = rows.take(np.arange(0, len(rows), len(rows) // MAX_CONTEXT_ROWS + 1))

    def extrapolate_bins(self, parameters: Parameters) -> None:
        if not len(self._sample):
            return
        if parameters.n_factors:
            self._extrapolate_factors(parameters)
        scores = parameters.score_unchecked(self._sample.rows)
        for end in EARLIER, LATER:
            self._extrapolate_linear_weights(parameters, scores, end)

    def _extrapolate_factors(self, parameters: Parameters) -> None:
        """Select a window for each field, as one pair may drift while another has only noise."""
        factors = parameters.factors
        interval_vectors = [  # Each is (n_intervals, n_fields, n_factors).
            resample_series(
                factors[bins.trained].reshape(len(bins.trained), -1), bins.bounds, self._bounds
            ).reshape(-1, *factors.shape[1:])
            for bins in self._transform_bins
        ]
        all_interval_vectors = np.concatenate(interval_vectors, axis=2)
        context_vectors = np.concatenate(
            [self._pool_contexts(parameters, bins.field) for bins in self._transform_bins], axis=2
        )
        for field in range(parameters.n_fields):
            contributions = np.einsum(
                "ik,ck->ic", all_interval_vectors[:, field], context_vectors[:, field]
            )
            for end, smoother in enumerate(self._smoothers):
                weights = smoother.select_weights(contributions)
                for bins, vectors in zip(self._transform_bins, interval_vectors, strict=True):
                    forecast = np.einsum("i,ik->k", weights, vectors[:, field])
                    factors[bins.untrained[end], field] = forecast

    def _pool_contexts(self, parameters: Parameters, time_field: int) -> Float64Array:
        """Return each context's vectors for `time_field`: (n_contexts, n_fields, n_factors).

        They omit the column's own bins and are centered, as the linear weights set the mean.
        """
        offsets, fields, features, values = self._contexts.arrays
        trained = np.concatenate([bins.trained for bins in self._transform_bins])
        values = np.where(np.isin(features, trained), 0, values)
        row_indices = np.repeat(np.arange(len(self._contexts)), np.diff(offsets))
        pooled = np.zeros((len(self._contexts), parameters.n_fields, parameters.n_factors))
        entry_vectors = values[:, None] * parameters.factors[features, time_field]
        np.add.at(pooled, (row_indices, fields), entry_vectors)
        return pooled - pooled.mean(axis=0)

    def _extrapolate_linear_weights(
        self, parameters: Parameters, scores: Float64Array, end: int
    ) -> None:
        """Match the mean prediction of the shifted rows to that of the sample's `scores`.

        A plain average would miss the pair terms between the column's transforms, and the
        curvature of the link: the prediction at the mean score is not the mean prediction.
        """
        for bins in self._transform_bins:
            parameters.linear[bins.untrained[end]] = 0
        shifted_scores = parameters.score_unchecked(self._shifted_rows[end])

        sample_weights = self._sample.sample_weights_or_ones
        n_intervals = len(self._bounds) - 1
        weight_sums = np.bincount(self._intervals, sample_weights, n_intervals)
        effects = sample_weights * (scores - shifted_scores)
        effect_sums = np.bincount(self._intervals, effects, n_intervals)
        sampled = np.flatnonzero(weight_sums)
        mean_effects = effect_sums[sampled] / weight_sums[sampled]
        levels = np.interp(np.arange(n_intervals), sampled, mean_effects)
        window = self._smoothers[end].select_weights(levels[:, None])
        row_weights = sample_weights * window[self._intervals] / weight_sums[self._intervals]

        loss = self._problem.loss
        level = float(np.average(levels, weights=window))
        mean_prediction = float(np.average(loss.link.apply_inverse(scores), weights=row_weights))
        level += loss.compute_bias_correction(shifted_scores + level, row_weights, mean_prediction)
        for bins in self._transform_bins:
            parameters.linear[bins.untrained[end]] = level / len(self._transform_bins)


def _shift_rows(rows: Rows, transform_bins: list[_TimeBins], end: int) -> Rows:
    """Return `rows` with their times moved beyond one end of the training period."""
    features = rows.arrays.features.copy()
    for bins in transform_bins:
        features[np.isin(features, bins.trained)] = bins.untrained[end][0]
    return Rows(rows.n_fields, rows.arrays._replace(features=features))


def convert_to_scored_rows(problem: Problem, rows: Rows) -> Rows:
    """Invert `remove_hashed_pairs`."""
    rows = problem.family.transform_rows(rows, problem.encoder.n_features, problem.n_weights)
    return rows.densify_if_possible()


def remove_hashed_pairs(rows: Rows, n_features: int) -> Rows:
    """Return sparse rows that have only the encoder's `n_features` features."""
    offsets, fields, features, values = rows.to_sparse().arrays
    mask = features < n_features
    offsets = compute_offsets(mask)[offsets]
    return Rows.from_sparse(rows.n_fields, offsets, fields[mask], features[mask], values[mask])
