"""Encode the batches of a source as examples: rows with labels and sample weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.base.batch import Batch, Source, map_batches
from fieldwise.data.base.cells import NumberCells
from fieldwise.data.base.dates import parse_date_candidates
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.data.encoding.target import Target
from fieldwise.data.profiling.profile import Profile, drop_excluded_rows
from fieldwise.kernels.parsing.cells import TEXT

MAX_STABLE_WEIGHT = 4.0  # A row of this sample weight is still safe to learn in one step.
# Splitting adds about this many rows at most, or as many as the data has if that is more.
SPLIT_ROW_BUDGET = 200_000
MAX_ROW_COPIES = 256  # Bounds the memory that one row of extreme weight takes.

TimedExamples = tuple[Examples, Float64Array | None]  # With each row's time, if there is one.


def read_row_times(batch: Batch, column: str) -> Float64Array:
    """Read a column of dates or numbers that orders the rows in time."""
    cells = batch.read_scalars(column)
    is_numeric = isinstance(cells, NumberCells) or not (
        (cells.parse_numbers()[0] == TEXT).any() or parse_date_candidates(cells)
    )
    times = batch.read_numbers(column) if is_numeric else batch.read_times(column)
    batch.check_rows(np.isnan(times), column, "has no time. Give every row one")
    return times


@dataclass(frozen=True, eq=False)
class ExampleReader:
    encoder: Encoder
    target: Target
    transform_rows: Callable[[Rows], Rows]  # That of the model family.
    threads: int
    time_column: str | None = None

    def iter_examples(self, source: Source) -> Iterator[TimedExamples]:
        """Yield the examples of each batch, in order, without the rows of zero weight."""
        return filter(None, map_batches(self._encode_batch, source, self.threads))

    def _encode_batch(self, batch: Batch) -> TimedExamples | None:
        batch, weights = drop_excluded_rows(self.encoder.align_columns(batch), self.target)
        if not len(batch):
            return None
        labels = self.target.read_labels(batch)
        if (exposures := self.target.read_exposures(batch)) is not None:
            labels, weights = self.target.convert_to_rates(labels, weights, exposures)
        labels = self.target.compute_raw_labels(labels)
        sample_weights = None
        if weights is not None and (weights != 1).any():
            sample_weights = weights.astype(np.float32)
        rows = self.transform_rows(self.encoder.encode(batch))
        times = read_row_times(batch, self.time_column) if self.time_column else None
        groups = self.target.read_groups(batch)
        return Examples(rows, labels.astype(np.float32), sample_weights, groups), times


def choose_max_row_weight(profile: Profile) -> float:
    return max(MAX_STABLE_WEIGHT, profile.weight_sum / max(profile.n_rows, SPLIT_ROW_BUDGET))


def split_weighted_rows(examples: Examples, max_weight: float) -> Examples:
    """Replace each row heavier than `max_weight` by copies of equal weight, to bound SGD's step."""
    weights = examples.sample_weights
    if weights is None or weights.max(initial=0) <= max_weight:
        return examples
    copy_counts = np.minimum(np.ceil(weights / max_weight), MAX_ROW_COPIES).astype(np.int64)
    reweighted = replace(examples, sample_weights=(weights / copy_counts).astype(np.float32))
    return reweighted.take(np.repeat(np.arange(len(examples)), copy_counts))
