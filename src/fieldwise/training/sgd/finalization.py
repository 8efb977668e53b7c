"""Prepare the averaged parameters of a first fit for prediction."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, Int64Array, Tensors
from fieldwise.data.encoding.rows import Examples
from fieldwise.losses import Loss
from fieldwise.training.base.problem import Problem
from fieldwise.training.sgd.optimizer import Optimizer
from fieldwise.training.sgd.smoothing import list_chain_transforms
from fieldwise.training.sgd.solver import SgdCallback

MAX_DONOR_FEATURES = 200  # The rarest features resemble an untrained one most.


class _Imputation(NamedTuple):
    """Features of one transform that no training row has, and the features that replace them."""

    untrained: Int64Array
    donors: Int64Array
    donor_weights: Float32Array  # Their sum is 1.


class AverageFinalizer(SgdCallback):
    """Imputes untrained features, and sets the bias to match the mean label."""

    def __init__(self, problem: Problem, optimizer: Optimizer) -> None:
        self._problem = problem
        self._optimizer = optimizer

    @cached_property
    def _imputations(self) -> list[_Imputation]:
        encoder = self._problem.encoder
        counts = self._problem.feature_counts[: encoder.n_features]
        chain_transforms = set(list_chain_transforms(encoder))
        imputations = []
        for transform_index in np.unique(encoder.feature_transforms[counts == 0]):
            start, stop = encoder.feature_starts[transform_index : transform_index + 2]
            trained = start + np.flatnonzero(counts[start:stop])
            untrained = start + np.flatnonzero(counts[start:stop] == 0)
            if not len(trained):
                continue
            if transform_index in chain_transforms:
                # Smoothing interpolates the bins. A missing number gets the mean over the rows.
                donor_weights = counts[trained] / counts[trained].sum()
                imputations.append(
                    _Imputation(untrained[untrained == start], trained, donor_weights)
                )
            else:
                donors = trained[np.argsort(counts[trained], kind="stable")[:MAX_DONOR_FEATURES]]
                inverse_counts = 1 / counts[donors]
                donor_weights = inverse_counts / inverse_counts.sum()
                imputations.append(_Imputation(untrained, donors, donor_weights))
        return imputations

    def get_resumable_state(self) -> Tensors:
        return self._optimizer.export_outlier_bins()

    def finalize_average(self) -> None:
        average = self._optimizer.state.average
        for untrained, donors, donor_weights in self._imputations:
            average.linear[untrained] = (donor_weights * average.linear[donors]).sum()
            average.table[untrained] = np.einsum("i,ij->j", donor_weights, average.table[donors])
        statistics = self._problem.statistics
        scores = average.score_unchecked(statistics.sample.rows, self._optimizer.backend.threads)
        loss = self._problem.loss
        mean_label = statistics.mean_label
        if loss.power is not None:
            mean_label = _estimate_sample_rate(loss, statistics.sample, scores, mean_label)
        average.bias += loss.compute_bias_correction(
            scores, statistics.sample.sample_weights, mean_label
        )


def _estimate_sample_rate(
    loss: Loss, sample: Examples, raw_scores: Float64Array, mean_label: float
) -> float:
    """Return the mean prediction that `sample` should have, if that of all rows is `mean_label`.

    Rates span orders of magnitude, so the two differ by several percent. The sample's labels are a
    control variate: they count as far as the predictions follow them.
    """
    weights = sample.sample_weights_or_ones.astype(np.float64)
    predictions = loss.link.apply_inverse(raw_scores - raw_scores.max())
    predictions /= np.average(predictions, weights=weights)
    sample_mean = float(np.average(sample.labels, weights=weights))
    if not sample_mean:
        return mean_label
    label_terms = weights * (sample.labels / sample_mean - 1)
    covariance = np.sum(weights * (predictions - 1) * label_terms)
    slope = np.clip(covariance / (np.sum(label_terms**2) or 1), 0, 1)
    return float(mean_label + slope * (sample_mean - mean_label))
