"""Retain the evaluated rows, and compute their comparison with a baseline and their segments."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fieldwise.data.base.batch import Batch
from fieldwise.data.caching.source import open_scored_source
from fieldwise.data.encoding.target import read_weight_column
from fieldwise.errors import DataError
from fieldwise.model.model import Model
from fieldwise.training.analysis.baselines import (
    Baseline,
    BaselineOptions,
    ModelBaseline,
    ScoreRows,
)
from fieldwise.training.analysis.paired_metrics import compare_rows
from fieldwise.training.analysis.score_baseline import ScoreBaseline
from fieldwise.training.analysis.scored_rows import ScoredRows
from fieldwise.training.analysis.segments import Segment, SegmentColumns, Segmenter
from fieldwise.training.differences import MIN_SAMPLE_SIZE, DifferenceTest
from fieldwise.training.metrics import MetricAccumulator, Record


def open_baseline(
    model: Model,
    data: Any,
    options: BaselineOptions,
    score_rows: ScoreRows,
    *,
    label: str | None,
    group: str | None,
    n_jobs: int | None,
) -> tuple[Baseline | None, Any]:
    """Return the baseline of `options`, and what `model` must read in place of `data`."""
    if options.model is None:
        has_scores = options.has_scores
        return ScoreBaseline(model.target, options, data, group) if has_scores else None, data
    source = open_scored_source(data)
    baseline = ModelBaseline(
        model, options.model, source, score_rows, label=label, group=group, n_jobs=n_jobs
    )
    return baseline, source


class RowCollector:
    """Without a baseline and without `by`, it has no results, and needs no rows."""

    def __init__(
        self,
        model: Model,
        k: int,
        test: DifferenceTest,
        baseline: Baseline | None,
        by: SegmentColumns = None,
        *,
        retains_rows: bool = False,
    ) -> None:
        self._target = model.target
        self._k = k
        self._test = test
        self._baseline = baseline
        is_empty = by is None or (isinstance(by, (str, list, tuple)) and not any(by))
        self._segmenter = None if is_empty else Segmenter(by, model.encoder)
        self._retains_rows = bool(retains_rows or self._segmenter or baseline)
        self._batches: list[ScoredRows] = []
        self._source_name = ""

    def add_batch(self, batch: Batch, rows: ScoredRows) -> None:
        if not self._retains_rows:
            return
        self._source_name = batch.origin
        if (exposures := self._target.read_exposures(batch)) is not None:
            rows = replace(rows, log_exposures=np.log(np.where(exposures > 0, exposures, 1)))
        if self._segmenter:
            self._segmenter.add_batch(batch)
        if self._baseline:
            column = self._target.impressions
            rows = replace(
                rows,
                impressions=read_weight_column(batch, column) if column else None,
                baseline_scores=self._baseline.read_scores(batch, rows),
            )
        self._batches.append(rows)

    @cached_property
    def rows(self) -> ScoredRows:
        """All rows, with validated baseline scores. No batch may be added later."""
        rows = ScoredRows.concat(self._batches)
        self._batches.clear()
        if self._baseline is None:
            return rows
        if not rows.sample_weights_or_ones.any():
            raise DataError(
                f"Every row of {self._source_name} has a sample weight of 0. "
                "Check the weight column."
            )
        return replace(rows, baseline_scores=self._baseline.finalize_scores(rows, self._test))

    def _compare_rows(self, baseline: Baseline, rows: ScoredRows) -> dict[str, Record]:
        differences = compare_rows(
            self._target.loss, rows, self._k, has_common_loss=baseline.has_common_loss
        )
        return self._test.summarize_differences(differences)

    def _compare_all_rows(self, baseline: Baseline) -> dict[str, Record]:
        if results := self._compare_rows(baseline, self.rows):
            return results
        unit = "rows of positive weight" if self.rows.groups is None else "groups"
        unit += "" if baseline.has_common_loss else " with a positive label"
        raise DataError(
            f"{self._source_name} has too few {unit} for a confidence interval. "
            f"Give {MIN_SAMPLE_SIZE} or more."
        )

    def _evaluate_segment(self, segment: Segment) -> Record:
        rows = self.rows.take(segment.rows)
        accumulator = MetricAccumulator(self._target.loss, self._k)
        accumulator.add(rows.labels, rows.scores, rows.sample_weights, rows.groups)
        record = {"segment": segment.name, **accumulator.compute_metrics()}
        if self._baseline:
            record["against"] = self._compare_rows(self._baseline, rows)
        return record

    def compute_results(self) -> Record:
        """Return the keys that a baseline and `by` add to the result of `evaluate`."""
        results: Record = {}
        if self._baseline:
            results["against"] = self._compare_all_rows(self._baseline)
            results |= self._baseline.describe_scores()
        if self._segmenter:
            segments = self._segmenter.split_rows(len(self.rows))
            results["segments"] = list(map(self._evaluate_segment, segments))
        return results
