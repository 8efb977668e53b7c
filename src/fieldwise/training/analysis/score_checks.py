"""Detect scores that are valid numbers, but that would make a baseline look worse than it is."""

from dataclasses import dataclass, field, replace

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.encoding.target import Target
from fieldwise.errors import DataError, quote_value
from fieldwise.training.analysis.paired_metrics import Events
from fieldwise.training.analysis.scored_rows import ScoredRows
from fieldwise.training.differences import DifferenceTest

SIGNIFICANT_Z_SCORE = 3  # Chance exceeds it in about one case in 700.
# The logit of 1 - 2^-52, at which scikit-learn's `log_loss` clips a probability.
CLIPPED_SCORE = 52 * np.log(2)
ROUNDING_SCORE_STEP = np.log(2)  # A prediction that was rounded to 0 is below half of any other.


def _compute_z_score(labels: Float64Array, values: Float64Array, weights: Float64Array) -> float:
    """Return the correlation in standard errors, or NaN if `labels` or `values` are constant."""
    if not (np.ptp(labels) and np.ptp(values)):
        return np.nan
    weights = weights / weights.sum()
    labels, values = labels - weights @ labels, values - weights @ values
    variances = (weights @ labels**2) * (weights @ values**2)
    with np.errstate(all="ignore"):
        return float(weights @ (labels * values) / np.sqrt(variances * (weights @ weights)))


def _center_in_groups(rows: ScoredRows, values: Float64Array) -> Float64Array:
    assert rows.groups is not None
    _, indices, sizes = np.unique(rows.groups, return_inverse=True, return_counts=True)
    return values - (np.bincount(indices, values) / sizes)[indices]


@dataclass(frozen=True, eq=False)
class ScoreChecker:
    """`rows` have positive weights, and the baseline's scores for the positive class."""

    target: Target
    rows: ScoredRows
    description: str
    has_common_loss: bool
    warnings: list[str] = field(default_factory=list)  # The checks append to it.

    def _compute_association(self, scores: Float64Array) -> float:
        labels = self.rows.labels
        if not self.has_common_loss:
            labels, scores = (_center_in_groups(self.rows, values) for values in (labels, scores))
        elif self.target.loss.is_classification:
            scores = self.target.loss.link.apply_inverse(scores)
        return _compute_z_score(labels, scores, self.rows.sample_weights_or_ones)

    def _beats_constant(self, scores: Float64Array) -> bool:
        loss, labels, weights = self.target.loss, self.rows.labels, self.rows.sample_weights_or_ones
        constant = loss.compute_initial_score(float(weights @ labels), float(weights.sum()))
        losses = loss.compute_losses(labels, scores) - loss.compute_losses(labels, constant)
        return bool(weights @ losses <= 0)

    def check_scores(
        self, scores: Float64Array, *, is_class_stated: bool, is_scale_stated: bool
    ) -> None:
        """Raise `DataError` or warn if `scores` seem to be reversed, misaligned or misscaled."""
        loss = self.target.loss
        if self.has_common_loss and not is_scale_stated:
            self._reject_rates(scores)
        z_score = self._compute_association(scores)
        if z_score < -SIGNIFICANT_Z_SCORE:
            self._report_reversal(is_class_stated)
        elif z_score < SIGNIFICANT_Z_SCORE:
            if self._compute_association(self.rows.scores) > z_score + SIGNIFICANT_Z_SCORE:
                self.warnings.append(
                    f"{self.description}: the scores are barely related to the labels. "
                    "Check that they are those of the evaluated rows, in the same order."
                )
        elif z_score > 0 and self.has_common_loss and not self._beats_constant(scores):
            predictions = loss.link.apply_inverse(scores)
            if loss.is_classification and not is_scale_stated and self._beats_constant(predictions):
                raise DataError(
                    f"{self.description}: the scores fit the labels as logits, but not as "
                    "probabilities. Pass `against_scale='raw'` if they are logits, or else "
                    "`against_scale='prediction'`."
                )
            self.warnings.append(
                f"{self.description}: the scores follow the labels, but their "
                f"{loss.epoch_metrics[loss.primary_metric]} is worse than a constant's. Check "
                "their units and `against_scale`, and that they correct for any downsampling."
            )

    def _reject_rates(self, scores: Float64Array) -> None:
        """Raise `DataError` if the exposures, which `scores` should include, improve them."""
        rows, compute_losses = self.rows, self.target.loss.compute_losses
        if rows.log_exposures is None:
            return
        gains = compute_losses(rows.labels, scores)
        gains -= compute_losses(rows.labels, scores + rows.log_exposures)
        gains *= rows.sample_weights_or_ones
        if gains.sum() > SIGNIFICANT_Z_SCORE * np.linalg.norm(gains):
            raise DataError(
                f"{self.description}: the scores fit the labels better when multiplied by column "
                f"{quote_value(self.target.exposure)}. Pass `against_scale='rate'` if they are "
                "for one unit of exposure, or else `against_scale='prediction'`."
            )

    def _report_reversal(self, is_class_stated: bool) -> None:
        cause = f"{self.description}: the scores are higher where the labels are lower"
        if self.target.loss.is_classification and not is_class_stated:
            negative, positive = map(quote_value, self.target.classes)
            raise DataError(
                f"{cause}, so they may be for the negative class. Pass `against_class={negative}` "
                f"if they are, or else `against_class={positive}`."
            )
        self.warnings.append(f"{cause}. Check that a higher score means a higher label.")

    def check_clipping(
        self, scores: Float64Array, rounded_scores: Float64Array, test: DifferenceTest
    ) -> None:
        """Raise `DataError` if the verdict depends on how infinite losses were made finite."""
        loss, rows = self.target.loss, self.rows
        is_contradicted = loss.compute_losses(rows.labels, scores) > loss.compute_losses(
            rows.labels, rounded_scores
        )
        if not is_contradicted.any():
            return
        outcomes = set()
        for variant in scores, np.where(is_contradicted, rounded_scores, scores):
            differences = Events.from_rows(loss, replace(rows, baseline_scores=variant))
            for result in test.summarize_differences(differences.compare_losses()).values():
                outcomes.add((result["verdict"], result["not_worse"]))
        bounds = "0 or 1" if loss.is_classification else "0"
        cause = (
            f"{self.description}: a score of exactly {bounds} contradicts the label in "
            f"{np.count_nonzero(is_contradicted):,} of the rows, which is an infinite loss"
        )
        if len(outcomes) > 1:
            raise DataError(
                f"{cause}, and the verdict depends on where it is clipped. Write the scores with "
                "more digits, or clip them as their consumer does."
            )
        self.warnings.append(f"{cause}. Those scores were clipped by {np.exp(-CLIPPED_SCORE):.2g}.")


def clip_infinite_scores(scores: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Replace the scores of predictions at a bound, such as a probability of 0, keeping the order.

    Return them as scikit-learn clips them, and as moderate as they can have been before rounding.
    """
    finite_scores = scores[np.isfinite(scores)]
    low = finite_scores.min(initial=0) - ROUNDING_SCORE_STEP
    high = finite_scores.max(initial=0) + ROUNDING_SCORE_STEP
    clipped_scores = np.clip(scores, min(low, -CLIPPED_SCORE), max(high, CLIPPED_SCORE))
    return clipped_scores, np.clip(scores, low, high)
