"""`ScoreBaseline`: another tool's score for each evaluated row."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.arrays import BoolArray, Float64Array
from fieldwise.data.base.batch import Batch
from fieldwise.data.encoding.target import Target
from fieldwise.errors import DataError, FieldwiseError, FieldwiseWarning, quote_value
from fieldwise.limits import MAX_VALUE
from fieldwise.training.analysis.baselines import BaselineOptions
from fieldwise.training.analysis.row_order import ColumnMatcher, check_index_order, create_matchers
from fieldwise.training.analysis.score_checks import ScoreChecker, clip_infinite_scores
from fieldwise.training.analysis.score_columns import (
    ScoreColumn,
    find_class_index,
    select_score_column,
)
from fieldwise.training.analysis.score_files import RowCursor, open_scores
from fieldwise.training.analysis.scored_rows import ScoredRows
from fieldwise.training.differences import DifferenceTest
from fieldwise.training.metrics import Record

_MISSING_SCORE_CAUSE = "has no score ({}). Give the row a score, or a sample weight of 0"
_LARGE_SCORE_CAUSE = f"holds {{}}, but a score has a magnitude of {MAX_VALUE:g} or less. Correct it"
_SCALE_REMEDY = (
    "Pass `against_scale='raw'` for {raw_scores}, or `against_scale='rank'` with `group` for "
    "scores that only order the rows"
)
_NOT_A_PROBABILITY_CAUSE = "holds {}, which is not a probability. " + _SCALE_REMEDY.format(
    raw_scores="logits"
)
_NOT_A_PREDICTION_CAUSE = "holds {}, which the model's loss cannot score. " + _SCALE_REMEDY.format(
    raw_scores="logarithms"
)


def _resolve_class_index(target: Target, scored_class: Any) -> int | None:
    if scored_class is None:
        return None
    if not target.loss.is_classification:
        raise FieldwiseError("`against_class` is only for a classifier. Remove it.")
    class_index = find_class_index(target, scored_class)
    if class_index is None:
        raise FieldwiseError(
            f"`against_class` is {quote_value(scored_class)}, but the classes are "
            f"{' and '.join(map(quote_value, target.classes))}. Give one of them."
        )
    return class_index


class ScoreBaseline:
    """Row i of the scores belongs to row i of the data, whatever its sample weight."""

    def __init__(
        self, target: Target, options: BaselineOptions, data: Any, group: str | None
    ) -> None:
        self.has_common_loss = options.scale != "rank" and not target.loss.is_ranking
        if not (self.has_common_loss or group):
            raise FieldwiseError("`against_scale='rank'` gives only ranking metrics. Give `group`.")
        if options.scale == "rate" and not target.exposure:
            raise FieldwiseError(
                "`against_scale='rate'` is for a model with an `exposure`. Remove it."
            )
        check_index_order(options.scores, data)
        self._description = ""
        self._warnings: list[str] = []
        self._target = target
        self._options = options
        self._has_predictions = self.has_common_loss and options.scale != "raw"
        self._class_index = _resolve_class_index(target, options.scored_class)
        self._cursor = None  # If the scores are a column of the data.
        if options.scores is not None:
            self._cursor = RowCursor(open_scores(options.scores, options.column))
        self._column: ScoreColumn | None = None
        self._matchers: list[ColumnMatcher] = []
        self._skipped_row_note = ""

    def _select_column(self, data_batch: Batch) -> ScoreColumn:
        batch = self._cursor.first_batch if self._cursor else data_batch
        column, self._class_index = select_score_column(
            batch, data_batch, self._target, self._options.column, self._class_index
        )
        self._description = f"column {quote_value(column.name)} of the data"
        if self._cursor:
            self._matchers = create_matchers(batch, data_batch, column.name)
            suffix = f", column {quote_value(column.name)}" if len(batch.names) > 1 else ""
            self._description = self._cursor.name + suffix
        return column

    def read_scores(self, batch: Batch, rows: ScoredRows) -> Float64Array:
        self._column = column = self._column or self._select_column(batch)
        is_used = rows.sample_weights_or_ones > 0
        if self._cursor is None:
            return self._convert_values(batch, column, is_used)
        if batch.first_empty_row_line and not self._skipped_row_note:
            self._skipped_row_note = (
                f" {batch.origin}, line {batch.first_empty_row_line} has only empty cells, and is "
                "not a row."
            )
        scores = np.zeros(len(batch))  # If the scores end early, `finalize_scores` reports it.
        for span, part in self._cursor.read_rows(len(batch)):
            scores[span] = self._convert_values(part, column, is_used[span])
            for matcher in self._matchers:
                matcher.add_rows(part, batch.take(np.arange(span.start, span.stop)))
        return scores

    def _convert_values(
        self, batch: Batch, column: ScoreColumn, is_used: BoolArray
    ) -> Float64Array:
        """Return scores for the positive class. That of a prediction at a bound is infinite."""
        loss = self._target.loss
        scores = column.read_values(batch)
        batch.check_rows(np.isnan(scores) & is_used, column.name, _MISSING_SCORE_CAUSE)
        batch.check_rows((np.abs(scores) > MAX_VALUE) & is_used, column.name, _LARGE_SCORE_CAUSE)
        if self._has_predictions:
            with np.errstate(divide="ignore", invalid="ignore"):
                scores = loss.link.apply(scores)
            cause = _NOT_A_PROBABILITY_CAUSE if loss.is_classification else _NOT_A_PREDICTION_CAUSE
            batch.check_rows(np.isnan(scores) & is_used, column.name, cause)
        return np.where(is_used, -scores if self._class_index == 0 else scores, 0)

    def _check_row_count(self, cursor: RowCursor, n_rows: int) -> None:
        n_scores = cursor.count_rows()
        if n_scores == n_rows:
            return
        note = self._skipped_row_note
        batch = cursor.first_batch
        if n_scores == n_rows - 1 and batch.has_header and batch.line_unit == "line":
            note += f" The line that starts with {quote_value(batch.names[0])} is a header."
        raise DataError(
            f"{cursor.name} has {n_scores:,} scores, but the data has {n_rows:,} rows.{note} Give "
            "one score for each row, in order, even for a row with a sample weight of 0."
        )

    def finalize_scores(self, rows: ScoredRows, test: DifferenceTest) -> Float64Array:
        if self._cursor:
            self._check_row_count(self._cursor, len(rows))
        for matcher in self._matchers:
            matcher.check_order()
        assert rows.baseline_scores is not None
        is_used = rows.sample_weights_or_ones > 0
        scores = rounded_scores = rows.baseline_scores
        is_infinite = np.isinf(scores)
        if is_infinite.any():
            if self._target.loss.is_classification and is_infinite[is_used].all():
                raise DataError(
                    f"{self._description}: every score is 0 or 1, so these are predicted classes. "
                    "Give probabilities, such as those of predict_proba."
                )
            scores, rounded_scores = clip_infinite_scores(scores)
        if self._options.scale == "rate" and rows.log_exposures is not None:
            scores, rounded_scores = (x + rows.log_exposures for x in (scores, rounded_scores))
        used_rows = replace(rows, baseline_scores=scores).drop_zero_weights()
        checker = ScoreChecker(self._target, used_rows, self._description, self.has_common_loss)
        checker.check_scores(
            rounded_scores[is_used],
            is_class_stated=self._class_index is not None,
            is_scale_stated=self._options.scale is not None,
        )
        if is_infinite.any():
            checker.check_clipping(scores[is_used], rounded_scores[is_used], test)
        self._warnings = checker.warnings
        for message in self._warnings:
            warnings.warn(message, FieldwiseWarning, stacklevel=2)
        return scores

    def describe_scores(self) -> Record:
        warning_record = {"baseline_warnings": self._warnings} if self._warnings else {}
        return {"baseline": self._description, **warning_record}
