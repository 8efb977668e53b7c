"""Split validation rows off the training data: at random, by event, by group, or by time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import starmap

import numpy as np

from fieldwise.arrays import Float64Array, FloatArray
from fieldwise.data.base.batch import Batch, Source, map_batches
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.encoding.store import ExampleStore
from fieldwise.data.profiling.profile import Profile, drop_excluded_rows
from fieldwise.training.preparation.examples import TimedExamples, read_row_times
from fieldwise.training.slates.collector import SlateCollector

MAX_VALIDATION_ROWS = 200_000  # More would measure no better, and are better used for training.
MIN_VALIDATION_ROWS = 5  # A smaller split measures nothing, so none is made.
MIN_VALIDATION_GROUPS = 3  # Likewise, for slates.
MIN_EVENT_WEIGHT = 1e-3  # A smaller remainder of a row's weight is rounding error.
SPLIT_STREAM = 2**32  # Separates this random stream from those of the epochs.


def has_event_counts(weight_sum: float, n_rows: int) -> bool:
    """Weights that express importance are normalized to a mean of at most 1."""
    return weight_sum > (1 + MIN_EVENT_WEIGHT) * n_rows


class ValidationSplitter:
    """Takes the batches of `source` in order. A `fraction` of 0 gives no validation rows."""

    def __init__(
        self, profile: Profile, source: Source, fraction: float, seed: int, threads: int
    ) -> None:
        # Rows that count many events are split event by event. A split by row could put an
        # item's clicks into validation and leave its views in training.
        self._splits_events = profile.target.impressions is not None or (
            profile.target.loss.is_classification
            and has_event_counts(profile.weight_sum, profile.n_rows)
        )
        n_units = profile.weight_sum if self._splits_events else profile.n_rows
        self._fraction = 0.0
        if fraction * n_units >= MIN_VALIDATION_ROWS:
            self._fraction = min(fraction, MAX_VALIDATION_ROWS / profile.n_rows)
        self._rng = np.random.default_rng([seed, SPLIT_STREAM])
        self._next_row_index = 0
        self._cutoff = np.inf, 0
        if (time_column := profile.spec.time_column) and self._fraction:
            n_latest = max(1, round(self._fraction * profile.n_rows))
            self._cutoff = _find_time_cutoff(source, time_column, profile, n_latest, threads)

    def split_examples(
        self, examples: Examples, times: Float64Array | None
    ) -> tuple[Examples, Examples]:
        """Return the training examples and the validation examples of the next batch."""
        if not self._fraction:
            return examples, examples.take(slice(0))
        if times is not None:
            cutoff_time, cutoff_row_index = self._cutoff
            row_indices = self._next_row_index + np.arange(len(times))
            self._next_row_index += len(times)
            is_later_tie = (times == cutoff_time) & (row_indices >= cutoff_row_index)
            is_validation = (times > cutoff_time) | is_later_tie
        elif self._splits_events:
            return split_events(examples, self._fraction, self._rng)
        else:
            is_validation = self._rng.random(len(examples)) < self._fraction
        training = examples.take(np.flatnonzero(~is_validation))
        return training, examples.take(np.flatnonzero(is_validation))


def split_batches(
    batches: Iterable[TimedExamples],
    profile: Profile,
    source: Source,
    fraction: float,
    seed: int,
    threads: int,
    create_store: Callable[[], ExampleStore],
) -> Iterator[tuple[Examples, Examples]]:
    """Yield training and validation examples. The split does not depend on their features."""
    if profile.target.group is None:
        splitter = ValidationSplitter(profile, source, fraction, seed, threads)
        return starmap(splitter.split_examples, batches)
    slates = SlateCollector(batches, create_store)
    if not profile.has_fixed_target:  # An update may have few rows.
        slates.check_labels(source.name, profile.target)
    return split_slates(slates, fraction, seed)


def split_slates(
    slates: SlateCollector, fraction: float, seed: int
) -> Iterator[tuple[Examples, Examples]]:
    """Yield training and validation examples. The latter are the latest groups, or random ones.

    The fraction counts the groups that have different labels, as only those are evidence.
    """
    row_counts = slates.row_counts
    order = slates.sort_by_time()
    if order is None:
        order = np.random.default_rng([seed, SPLIT_STREAM]).permutation(len(row_counts))
    last_first = order[::-1]
    informative_indices = np.flatnonzero(slates.has_different_labels[last_first])
    fraction = min(fraction, MAX_VALIDATION_ROWS / max(row_counts.sum(), 1))
    n_groups = min(round(fraction * len(informative_indices)), len(informative_indices) - 1)
    is_validation = np.zeros(len(row_counts), bool)
    if n_groups >= MIN_VALIDATION_GROUPS:
        is_validation[last_first[: informative_indices[n_groups - 1] + 1]] = True
    for window in slates.iter_windows():
        mask = is_validation[slates.look_up_codes(window)]
        yield window.take(np.flatnonzero(~mask)), window.take(np.flatnonzero(mask))


def split_events(
    examples: Examples, fraction: float, rng: np.random.Generator
) -> tuple[Examples, Examples]:
    """Return the examples without a random `fraction` of their events, and with only those."""
    class_fractions = np.column_stack([examples.labels, 1 - examples.labels])
    event_counts = examples.sample_weights_or_ones[:, None] * class_fractions
    draws = rng.binomial(np.round(event_counts).astype(np.int64), fraction)
    validation_counts = np.minimum(draws, event_counts)
    training = _apply_event_counts(examples, event_counts - validation_counts)
    return training, _apply_event_counts(examples, validation_counts)


def _apply_event_counts(examples: Examples, event_counts: FloatArray) -> Examples:
    """Set labels and weights from each row's positive and negative counts. Drop empty rows."""
    row_indices = np.flatnonzero(event_counts.sum(axis=1) > MIN_EVENT_WEIGHT)
    weights = event_counts[row_indices].sum(axis=1)
    labels = event_counts[row_indices, 0] / weights
    return replace(
        examples.take(row_indices),
        labels=labels.astype(np.float32),
        sample_weights=weights.astype(np.float32),
    )


def _find_time_cutoff(
    source: Source, time_column: str, profile: Profile, n_latest: int, threads: int
) -> tuple[float, int]:
    """Return the time and the row index of the earliest of the `n_latest` latest rows."""

    def read_times(batch: Batch) -> Float64Array:
        return read_row_times(drop_excluded_rows(batch, profile.target)[0], time_column)

    # Complex numbers sort by their real part first, so the row index breaks a tie in time.
    latest = np.empty(0, np.complex128)
    row_count = 0
    for times in map_batches(read_times, source, threads):
        row_indices = np.arange(row_count, row_count + len(times))
        row_count += len(times)
        latest = np.concatenate([latest, times + 1j * row_indices])
        if len(latest) > n_latest:
            latest = np.partition(latest, -n_latest)[-n_latest:]
    earliest = latest.min()
    return earliest.real, int(earliest.imag)
