"""A *segment key* assigns rows to classes by one column. Each item of `by` becomes one."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from fieldwise.arrays import BoolArray, Float64Array, Int32Array, Int64Array, compute_offsets
from fieldwise.data.base.batch import Batch
from fieldwise.data.base.cells import MAX_EXACT_FLOAT, ListCells
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.profiling.numeric_columns import build_histogram
from fieldwise.errors import DataError, quote_value
from fieldwise.kernels.parsing.cells import MISSING_KEY
from fieldwise.training.analysis.segment_bins import TimePart, choose_quantile_edges, format_bins

MAX_SEGMENTS = 10_000  # Each segment has its own metrics, and its own record in the output.

_UNSEEN, _MISSING = 1, 2  # The codes of a `SeenKey`, after that of a seen value.

ReadNumbers = Callable[[Batch], Float64Array]


class RowClasses(NamedTuple):
    """The classes of all rows under one key."""

    codes: Int32Array  # Indices into `names`.
    names: list[str | None]  # None is the missing value.
    is_ordered: bool  # The order of `names` has a meaning.
    offsets: Int64Array | None = None  # For lists: row i has the codes from offset i up to i + 1.


class SegmentKey(Protocol):
    def add_batch(self, batch: Batch) -> None: ...

    def classify_rows(self) -> RowClasses:
        """Return the classes of the rows of all batches."""


class TooManyValuesError(DataError):
    """A column has more than `MAX_SEGMENTS` values."""


class ValueKey:
    """A class for each value. In a list column, a row belongs to the class of each of its items."""

    def __init__(self, column: str, transform: ColumnTransform | None) -> None:
        self._column = column
        self._transform = transform
        self._counter = KeyCounter()
        self._names: list[str | None] = []
        self._code_batches: list[Int32Array] = []
        self._length_batches: list[Int64Array] = []
        self._has_lists = False

    def add_batch(self, batch: Batch) -> None:
        cells = batch.read_column(self._column)
        if self._transform and self._transform.is_list:
            cells = self._transform.split_cells(cells)
        items = cells.items if isinstance(cells, ListCells) else cells
        codes, first_indices = self._counter.add(items.compute_keys(numeric_keys=False))
        if self._counter.size > MAX_SEGMENTS:
            raise TooManyValuesError(
                f"{batch.origin}: column {quote_value(self._column)} has over {MAX_SEGMENTS:,} "
                f"values. Segment by a coarser column, or by {quote_value(self._column + '.seen')}."
            )
        self._names += [name or None for name in items.take(first_indices).to_strings()]
        lengths = np.broadcast_to(np.int64(1), len(batch))
        if isinstance(cells, ListCells):  # An item that a list repeats counts once.
            self._has_lists = True
            item_rows = np.repeat(np.arange(len(batch)), np.diff(cells.offsets))
            item_rows, item_codes = np.divmod(
                np.unique(item_rows * MAX_SEGMENTS + codes), MAX_SEGMENTS
            )
            codes = item_codes.astype(np.int32)
            lengths = np.bincount(item_rows, minlength=len(batch))
        self._code_batches.append(codes)
        self._length_batches.append(lengths)

    def classify_rows(self) -> RowClasses:
        offsets = compute_offsets(np.concatenate(self._length_batches)) if self._has_lists else None
        return RowClasses(np.concatenate(self._code_batches), self._names, False, offsets)


def _classify_present_rows(
    is_present: BoolArray, codes: Int64Array, names: list[str]
) -> RowClasses:
    """`codes` are those of the rows in `is_present`. The other rows get the last class."""
    all_codes = np.full(len(is_present), len(names), np.int32)
    all_codes[is_present] = codes
    return RowClasses(all_codes, [*names, None], is_ordered=True)


def classify_numbers(numbers: Float64Array, bins: int | list[float]) -> RowClasses:
    """`bins` is a number of quantile bins, or the edges."""
    if isinstance(bins, int):
        bins = choose_quantile_edges(build_histogram(numbers, np.ones(len(numbers))), bins)
    is_present = ~np.isnan(numbers)
    codes = np.searchsorted(bins, numbers[is_present], "right")
    return _classify_present_rows(is_present, codes, format_bins(bins))


def classify_times(seconds: Float64Array, part: TimePart) -> RowClasses:
    is_present = np.abs(seconds) < MAX_EXACT_FLOAT  # A larger number is a sentinel.
    indices = part.compute_indices(np.floor(seconds[is_present]).astype(np.int64))
    distinct_indices = np.unique(indices)
    names = list(map(part.format_index, distinct_indices.tolist()))
    return _classify_present_rows(is_present, np.searchsorted(distinct_indices, indices), names)


class BinnedKey:
    """Retains the numbers or the times of a column, because its bins may depend on all of them."""

    def __init__(
        self, read_numbers: ReadNumbers, classify: Callable[[Float64Array], RowClasses]
    ) -> None:
        self._read_numbers = read_numbers
        self._classify = classify
        self.batches: list[Float64Array] = []

    def add_batch(self, batch: Batch) -> None:
        self.batches.append(self._read_numbers(batch))

    def classify_rows(self) -> RowClasses:
        return self._classify(np.concatenate(self.batches))


class SeenKey:
    """Whether a value has a feature of its own. A list is unseen if any of its items is."""

    def __init__(self, encoder: Encoder, transform_index: int) -> None:
        self._transform = encoder.transforms[transform_index]
        self._reads_column = encoder.is_tabular and not self._transform.is_cross
        if self._reads_column:  # Encodes no other column.
            encoder, transform_index = encoder.base.select_transforms([transform_index]), 0
        self._encoder = encoder
        self._fallback_feature = encoder.feature_starts[transform_index]
        self._code_batches: list[Int32Array] = []

    def _find_missing_cells(self, batch: Batch) -> BoolArray:
        transform = self._transform
        cells = batch.read_column(transform.column)
        if transform.is_list:
            return np.diff(transform.split_cells(cells).offsets) == 0
        assert not isinstance(cells, ListCells)
        return cells.compute_keys(transform.numeric_keys) == MISSING_KEY

    def add_batch(self, batch: Batch) -> None:
        offsets, _, features, _ = self._encoder.encode(batch).to_sparse().arrays
        unseen_entries = np.flatnonzero(features == self._fallback_feature)
        codes = np.zeros(len(batch), np.int32)
        codes[np.searchsorted(offsets, unseen_entries, "right") - 1] = _UNSEEN
        if self._reads_column:
            codes[self._find_missing_cells(batch)] = _MISSING
        self._code_batches.append(codes)

    def classify_rows(self) -> RowClasses:
        return RowClasses(np.concatenate(self._code_batches), ["seen", "unseen", None], True)
