"""Decide which rows of a request are originals, and warn about the others."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fieldwise.arrays import Int64Array
from fieldwise.data.base.batch import Source, format_names
from fieldwise.data.base.derived_sources import MappedSource
from fieldwise.errors import FieldwiseWarning
from fieldwise.training.preparation.copies.partial import propose_event_columns
from fieldwise.training.preparation.copies.rules import (
    CopyRule,
    KeyedRows,
    choose_copy_rule,
    choose_multiplicity_rule,
    choose_partial_rule,
    has_recurring_rows,
)
from fieldwise.training.preparation.copies.sources import (
    RowKeyReader,
    RowSurvey,
    WithoutCopies,
    compute_logit_shift,
    list_identifying_columns,
)
from fieldwise.training.preparation.pipeline import TrainingData
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.preparation.row_keys import RowSample
from fieldwise.training.preparation.validation_split import has_event_counts

# If more of the user's validation rows have the events of training rows, so will future rows.
MAX_SHARED_EVENT_FRACTION = 0.1

ShardMapper = Callable[[Callable[[Source], Any], Sequence[Source]], Iterable[Any]]


class Originals(NamedTuple):
    """The rows that are not copies."""

    shards: Sequence[Source]
    validation_source: Source | None
    logit_shift: float
    n_copies: int


def find_exact_originals(
    encoded_sample: RowSample,
    data: TrainingData,
    request: TrainingRequest,
    shards: Sequence[Source],
    map_shards: ShardMapper,
) -> Originals | None:
    """Return None if there are no copies. A validation row can be a copy of a training row."""
    if not has_recurring_rows(encoded_sample):
        return None
    columns = list_identifying_columns(data.problem.encoder)
    if _is_aggregated(data):
        target = data.target
        columns += filter(None, (target.weight, target.impressions, target.exposure))
    finder = _CopyFinder(data, request, shards, map_shards, columns)
    if _is_aggregated(data):  # Aggregates of other days often have the same cells and label.
        rule = choose_multiplicity_rule(finder.survey.sample)
    else:
        rule = choose_copy_rule(finder.survey.sample, finder.read_sample, finder.has_classes)
    return finder.apply_rule(rule, qualifier="") if rule else None


def find_partial_originals(
    data: TrainingData, request: TrainingRequest, shards: Sequence[Source], map_shards: ShardMapper
) -> Originals | None:
    """Like `find_exact_originals`, for copies that differ in some columns."""
    columns = list_identifying_columns(data.problem.encoder)
    if _is_aggregated(data) or not (event_columns := propose_event_columns(data.problem, columns)):
        return None
    finder = _CopyFinder(data, request, shards, map_shards, event_columns)
    if finder.shared_fraction > MAX_SHARED_EVENT_FRACTION:
        return None
    rule = choose_partial_rule(
        finder.read_sample(), finder.survey.sample.modulus, finder.has_classes
    )
    names = format_names([name for name in columns if name not in event_columns])
    return finder.apply_rule(rule, qualifier=f" in all columns but {names}") if rule else None


def _is_aggregated(data: TrainingData) -> bool:
    statistics = data.problem.statistics
    return bool(data.target.exposure) or has_event_counts(statistics.weight_sum, statistics.n_rows)


class _CopyFinder:
    """Surveys `columns` in the shards and in any validation source, which comes last."""

    def __init__(
        self,
        data: TrainingData,
        request: TrainingRequest,
        shards: Sequence[Source],
        map_shards: ShardMapper,
        columns: Sequence[str],
    ) -> None:
        self.has_classes = data.target.loss.is_classification and not _is_aggregated(data)
        self._request = request
        self._sources = list(shards)
        if request.validation_source is not None:
            self._sources.append(request.validation_source)
        align_columns = data.problem.encoder.align_columns
        aligned = [MappedSource(source, align_columns) for source in self._sources]
        self._map_sources = lambda function: map_shards(function, aligned)
        self._reader = RowKeyReader(data.target, columns, request.threads)

        surveys = iter(self._map_sources(self._reader.survey_source))
        self.survey: RowSurvey = reduce(RowSurvey.merge, (next(surveys) for _ in shards))
        self.shared_fraction = 0.0  # Of the validation rows, those with a training row's key.
        for validation_survey in surveys:
            training_keys = self.survey.sample.keys
            self.survey = self.survey.merge(validation_survey)
            keys = validation_survey.sample.keys
            keys = keys[keys & (self.survey.sample.modulus - 1) == 0]
            self.shared_fraction = np.isin(keys, training_keys).sum() / max(len(keys), 1)

    def read_sample(self) -> KeyedRows:
        chunks = self._map_sources(partial(self._reader.sample_keyed_rows, self.survey))
        return KeyedRows(*map(np.concatenate, zip(*chain.from_iterable(chunks), strict=True)))

    def apply_rule(self, rule: CopyRule, qualifier: str) -> Originals:
        """`qualifier` goes into the warning, after the rows that were copied."""
        iter_rows = partial(self._reader.iter_keyed_rows, self.survey)
        originals = [
            WithoutCopies.from_rule(source, batches, rule)
            for source, batches in zip(self._sources, self._map_sources(iter_rows), strict=True)
        ]
        n_copies = sum(int(source.row_counts[1].sum()) for source in originals)
        validation = originals.pop() if self._request.validation_source is not None else None
        row_counts = np.sum([shard.row_counts for shard in originals], axis=0)
        _warn_about_copies(self._request.source, row_counts, f"earlier rows{qualifier}")
        if validation is not None:
            description = f"training rows or earlier rows{qualifier}"
            _warn_about_copies(validation, validation.row_counts, description)
            if not validation.row_counts[0].any():
                validation = None
        logit_shift = compute_logit_shift(row_counts) if self.has_classes else 0
        return Originals(originals, validation, logit_shift, n_copies)


def _warn_about_copies(source: Source, row_counts: Int64Array, originals: str) -> None:
    if n_copies := row_counts[1].sum():
        warnings.warn(
            f"{source.name}: {n_copies:,} of {row_counts.sum():,} rows are copies of {originals}, "
            "and are left out. Check the step that wrote them, or pass `keep_copies=True`.",
            FieldwiseWarning,
            stacklevel=2,
        )
