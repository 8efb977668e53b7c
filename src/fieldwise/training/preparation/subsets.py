"""Move rows of encoded data between training and validation, or sample them."""

from dataclasses import replace

import numpy as np

from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.training.base.problem import Problem
from fieldwise.training.base.validator import create_validator
from fieldwise.training.preparation.pipeline import TrainingData
from fieldwise.training.preparation.validation_split import (
    SPLIT_STREAM,
    has_event_counts,
    split_events,
)
from fieldwise.training.settings import Settings
from fieldwise.training.slates.sampling import draw_row_mask


def _filter_rows(store: ExampleStore, fraction: float, seed: int, keep: bool) -> ExampleStore:
    """Draw about `fraction` of the rows. Return them if `keep`, and otherwise the other rows."""
    rng = np.random.default_rng([seed, SPLIT_STREAM, 1])

    def filter_window(window: Examples) -> Examples:
        return window.take(np.flatnonzero(draw_row_mask(window, fraction, rng) == keep))

    return store.map_windows(filter_window)


def _filter_events(store: ExampleStore, fraction: float, seed: int, keep: bool) -> ExampleStore:
    """Like `_filter_rows`, for the events that the sample weights count."""
    rng = np.random.default_rng([seed, SPLIT_STREAM, 1])
    return store.map_windows(lambda window: split_events(window, fraction, rng)[keep])


def _with_training_rows(data: TrainingData, examples: ExampleStore) -> TrainingData:
    problem = data.problem
    problem = Problem.from_examples(
        examples, problem.encoder, problem.loss, problem.family, problem.n_hashed_pairs
    )
    return replace(data, problem=problem)


def sample_training_rows(data: TrainingData, size: int, seed: int) -> TrainingData:
    """Keep about `size` random training rows."""
    examples = data.problem.examples
    return _with_training_rows(data, _filter_rows(examples, size / len(examples), seed, keep=True))


def split_validation_rows(data: TrainingData, settings: Settings, threads: int) -> TrainingData:
    """Split random validation rows off `data`, which has none."""
    examples = data.problem.examples
    has_events = data.problem.loss.is_classification and has_event_counts(
        examples.weight_sum, len(examples)
    )
    split = _filter_events if has_events else _filter_rows
    training, validation = (
        split(examples, settings.validation_fraction, settings.seed, keep) for keep in (False, True)
    )
    validator = create_validator(validation, data.target, threads)
    data = _with_training_rows(data, training)
    return replace(data, validator=validator, is_validation_split=validator is not None)


def merge_validation_rows(data: TrainingData) -> TrainingData:
    assert data.validator is not None
    data = _with_training_rows(data, data.problem.examples.concat(data.validator.examples))
    return replace(data, validator=None, is_validation_split=False)
