"""Convert an item of `by`, such as `device`, `price.bins=5` or `time.hour`, to a segment key."""

import re
from functools import partial

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.base import time_formats
from fieldwise.data.base.batch import Batch, normalize_name
from fieldwise.data.base.cells import MAX_EXACT_FLOAT, ListCells, ScalarCells
from fieldwise.data.base.dates import find_present_cells, parse_date_candidates
from fieldwise.data.base.names import has_id_name
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.profiling.column_samples import ColumnSample
from fieldwise.data.profiling.numeric_columns import are_integers, build_histogram, is_quantity
from fieldwise.data.profiling.time_columns import SECONDS_PER_DAY
from fieldwise.errors import DataError, FieldwiseError, quote_value
from fieldwise.training.analysis.segment_bins import (
    DEFAULT_BIN_COUNT,
    HOUR,
    TIME_PARTS,
    choose_period,
)
from fieldwise.training.analysis.segment_keys import (
    MAX_SEGMENTS,
    BinnedKey,
    ReadNumbers,
    RowClasses,
    SeenKey,
    SegmentKey,
    TooManyValuesError,
    ValueKey,
    classify_numbers,
    classify_times,
)

MAX_UNBINNED_VALUES = 31  # The hours of a day and the days of a month keep a segment each.
_SUFFIX_PATTERN = re.compile(r"(?P<column>.+)\.(?P<suffix>[a-z_]+)(=(?P<argument>.*))?", re.DOTALL)
_COUNTED_KINDS = "category", "cross", "entries"  # Like a list, they have a feature for each value.
_SEEN_SUFFIXES = "seen", "unseen"
_SUFFIXES = "values", "bins", "edges", *_SEEN_SUFFIXES, *TIME_PARTS


def _find_transform_index(encoder: Encoder, name: str) -> int | None:
    """Return the index of the first transform of a column, or of a cross, if the model has one."""
    names = [transform.column for transform in encoder.transforms]
    if name not in names:
        names, name = list(map(normalize_name, names)), normalize_name(name)
    return names.index(name) if name in names else None


def _detect_time_format(cells: ScalarCells) -> str | None:
    """Return None for calendar dates, and for cells that are not times."""
    number_format = time_formats.detect_number_format(cells.parse_numbers()[1])
    present_cells = cells.take(np.flatnonzero(find_present_cells(cells)))
    if parse_date_candidates(cells):
        return None
    if number_format or not np.isnan(present_cells.parse_numbers()[1]).all():
        return number_format
    for name in time_formats.CLOCK, time_formats.PERIOD:
        if not np.isnan(time_formats.parse_seconds(present_cells, name)).any():
            return name
    return None


def _resolve_time_transform(
    column: str, transform: ColumnTransform | None, batch: Batch
) -> ColumnTransform:
    """Return a transform that reads `column` as times: the model's, if it has one."""
    if transform and transform.is_binned and (transform.kind != "number" or transform.time_format):
        return transform
    time_format = _detect_time_format(batch.read_scalars(column))
    return ColumnTransform(column, "time", column, time_format=time_format)


def _get_number_reader(column: str, transform: ColumnTransform | None) -> ReadNumbers:
    if transform and transform.kind == "number":
        return transform.read_numbers
    return lambda batch: batch.read_numbers(column)


def _classify_by_period(seconds: Float64Array) -> RowClasses:
    period = choose_period(seconds[np.abs(seconds) < MAX_EXACT_FLOAT], MAX_UNBINNED_VALUES)
    return classify_times(seconds, period)


class _AutomaticKey:
    """Bins a quantity or a time of day that has many values, and otherwise keeps the values.

    It collects both until the rows decide.
    """

    def __init__(self, column: str, transform: ColumnTransform | None, batch: Batch) -> None:
        self._values: ValueKey | None = ValueKey(column, transform)
        self._overflow_error: TooManyValuesError | None = None
        self._is_number_input = transform is not None and transform.kind == "number"
        cells = batch.read_scalars(column)
        self._is_time = not self._is_number_input and (
            transform is not None
            or (bool(parse_date_candidates(cells)) and find_present_cells(cells).any())
        )
        self._bins: BinnedKey | None
        if self._is_time:
            read_times = _resolve_time_transform(column, transform, batch).read_numbers
            self._bins = BinnedKey(read_times, _classify_by_period)
        elif transform and transform.time_format == time_formats.CLOCK:
            self._bins = BinnedKey(transform.read_numbers, partial(classify_times, part=HOUR))
        else:
            classify = partial(classify_numbers, bins=DEFAULT_BIN_COUNT)
            self._bins = BinnedKey(_get_number_reader(column, transform), classify)

    def _needs_bins(self, numbers: Float64Array, *, is_complete: bool) -> bool:
        """Unless `is_complete`, return True only if no later row can change the result."""
        histogram = build_histogram(numbers, np.ones(len(numbers)))
        values = histogram.values
        if len(values) <= MAX_UNBINNED_VALUES:
            return False
        if self._is_time:  # Dates are already days.
            return bool((values % SECONDS_PER_DAY).any()) or len(values) > MAX_SEGMENTS
        if self._is_number_input or not are_integers(values):
            return True
        return is_complete and is_quantity(histogram, ColumnSample(np.empty(0), np.empty(0)))

    def add_batch(self, batch: Batch) -> None:
        if self._bins:
            try:
                self._bins.add_batch(batch)
            except DataError:
                if self._values is None:
                    raise
                self._bins = None  # The column has other text, so its values are categories.
        if self._values is None:
            return
        if self._bins and self._needs_bins(self._bins.batches[-1], is_complete=False):
            self._values = None
            return
        try:
            self._values.add_batch(batch)
        except TooManyValuesError as error:
            if self._bins is None:
                raise
            self._values, self._overflow_error = None, error

    def classify_rows(self) -> RowClasses:
        if self._bins and self._needs_bins(np.concatenate(self._bins.batches), is_complete=True):
            return self._bins.classify_rows()
        if self._overflow_error:
            raise self._overflow_error
        assert self._values is not None
        return self._values.classify_rows()


def _create_column_key(column: str, transform: ColumnTransform | None, batch: Batch) -> SegmentKey:
    has_lists = isinstance(batch.read_column(column), ListCells)
    may_be_binned = transform.is_binned if transform else not (has_lists or has_id_name(column))
    return _AutomaticKey(column, transform, batch) if may_be_binned else ValueKey(column, transform)


def _parse_bins(text: str, suffix: str, argument: str | None) -> int | list[float]:
    """Return the number of quantile bins, or the edges."""
    try:
        if suffix == "bins":
            n_bins = DEFAULT_BIN_COUNT if argument is None else int(argument)
            if 1 < n_bins < MAX_SEGMENTS:
                return n_bins
        else:
            edges = list(map(float, (argument or "").split("/")))
            if np.isfinite(edges).all() and (np.diff(edges) > 0).all():
                return edges
    except ValueError:
        pass
    raise FieldwiseError(
        f"`by` has {quote_value(text)}. Give from 2 to {MAX_SEGMENTS - 1:,} bins, as in "
        "'price.bins=5', or increasing edges, as in 'age.edges=18/30/65'."
    )


def _create_seen_key(encoder: Encoder, name: str) -> SeenKey:
    index = _find_transform_index(encoder, name)
    if not encoder.has_vocabulary:
        cause = "an imported model does not record the values of its training rows"
    elif index is None:
        cause = "the model does not read that column"
    elif not (
        encoder.transforms[index].is_list or encoder.transforms[index].kind in _COUNTED_KINDS
    ):
        cause = "the model does not read that column as categories"
    else:
        return SeenKey(encoder, index)
    raise FieldwiseError(
        f"`by` cannot split {quote_value(name)} into seen and unseen values: {cause}. "
        "Segment by its values or its bins."
    )


def create_segment_key(text: str, encoder: Encoder, batch: Batch) -> SegmentKey:
    """`batch` is the first of the rows. A column with the name `text` precedes any suffix."""
    match = _SUFFIX_PATTERN.fullmatch(text) if batch.find_column(text) is None else None
    if match and match["suffix"] in _SEEN_SUFFIXES and match["argument"] is None:
        return _create_seen_key(encoder, match["column"])
    if match and batch.find_column(match["column"]) is None and match["suffix"] not in _SUFFIXES:
        match = None
    column = batch.names[batch.get_column_index(match["column"] if match else text)]
    index = _find_transform_index(encoder, column) if encoder.is_tabular else None
    transform = None if index is None else encoder.transforms[index]
    if not match:
        return _create_column_key(column, transform, batch)
    suffix, argument = match["suffix"], match["argument"]
    if suffix in ("bins", "edges"):
        classify = partial(classify_numbers, bins=_parse_bins(text, suffix, argument))
        return BinnedKey(_get_number_reader(column, transform), classify)
    if suffix not in _SUFFIXES or argument is not None:
        raise FieldwiseError(
            f"`by` has {quote_value(text)}, whose suffix is unknown. "
            f"Use one of {', '.join(_SUFFIXES)}."
        )
    if suffix == "values":
        return ValueKey(column, transform)
    transform = _resolve_time_transform(column, transform, batch)
    if transform.time_format in time_formats.NUMBER_FORMATS and TIME_PARTS[suffix] is not HOUR:
        raise DataError(
            f"{batch.origin}: column {quote_value(column)} has times without dates, so it has no "
            f"{suffix}. Use {quote_value(column + '.hour')}."
        )
    return BinnedKey(transform.read_numbers, partial(classify_times, part=TIME_PARTS[suffix]))
