"""`Batch`, a run of raw rows, and `Source`, the protocol of everything that yields batches."""

import re
from collections import Counter
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np

from fieldwise.arrays import BoolArray, Float32Array, Float64Array, Int64Array, take_ragged
from fieldwise.data.base.cells import (
    Cells,
    CellTypeError,
    ListCells,
    ScalarCells,
    TextCells,
)
from fieldwise.data.base.dates import (
    AMBIGUOUS_DATE_CAUSE,
    DATE_ORDER_MISMATCH_CAUSE,
    NOT_A_DATE_CAUSE,
    find_invalid_dates,
    parse_date_candidates,
)
from fieldwise.data.base.unicode import normalize_unicode
from fieldwise.errors import DataError, quote_value
from fieldwise.kernels.parsing.cells import TEXT
from fieldwise.limits import MAX_COLUMNS, MAX_ROW_FEATURES
from fieldwise.system import map_in_order

ResultT = TypeVar("ResultT")

# The column of a batch of entries that has the weights which its lines give after their labels.
INLINE_WEIGHT_COLUMN = "weight"
_MAX_LISTED_NAMES = 12  # Keeps a message about a wide table short.
_MAX_LISTED_NAME_LENGTH = 30  # Keeps one long name from dominating that message.


def normalize_name(name: str) -> str:
    """Normalize the case, whitespace and Unicode form of a name: `User Id` becomes `user_id`."""
    return re.sub(r"\s+", "_", normalize_unicode(name).strip().casefold())


def make_unique_name(name: str, existing_names: Container[Any]) -> str:
    """Append underscores to the name of an added column until it is not in `existing_names`."""
    while name in existing_names:
        name += "_"
    return name


def format_names(names: Sequence[str]) -> str:
    """Return a truncated, comma-separated list of `names` for a message."""
    quoted = [quote_value(name, _MAX_LISTED_NAME_LENGTH) for name in names[:_MAX_LISTED_NAMES]]
    if len(names) > _MAX_LISTED_NAMES:
        quoted.append("...")
    return ", ".join(quoted) or "none"


def check_column_names(names: Sequence[str], origin: str, n_exempt_columns: int = 0) -> None:
    """Raise `DataError` if `names` has a duplicate or more than `MAX_COLUMNS` items.

    `n_exempt_columns` of them, such as labels that are passed separately, do not count.
    """
    n_columns = len(names) - n_exempt_columns
    if n_columns > MAX_COLUMNS:
        raise DataError(
            f"{origin} has {n_columns:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Pass one-hot data as a sparse matrix or as libsvm text."
        )
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(
                f"{origin} has {count} columns named {quote_value(name)}. Rename or drop one."
            )


@dataclass(frozen=True, slots=True, eq=False)
class Entries:
    """Sparse raw rows. Row i owns the entries from `offsets[i]` up to `offsets[i + 1]`."""

    offsets: Int64Array  # (n_rows + 1,)
    fields: Int64Array | None  # (n_entries,) keys. None for libsvm text and sparse matrices.
    features: Int64Array  # (n_entries,) keys.
    values: Float32Array  # (n_entries,)
    # Maps an entry index to the name of its field.
    get_field_name: Callable[[int], str] | None = None
    # Maps entry indices to the original text of their features. None if all features are numbers.
    get_feature_names: Callable[[Int64Array], TextCells] | None = None
    matrix_width: int | None = None  # The number of columns, if the input is a sparse matrix.

    def take(self, rows: Int64Array) -> "Entries":
        return self._select_entries(*take_ragged(self.offsets, rows))

    def drop_zeros(self) -> "Entries":
        if self.values.all():
            return self
        nonzero_indices = np.flatnonzero(self.values)
        return self._select_entries(np.searchsorted(nonzero_indices, self.offsets), nonzero_indices)

    def _select_entries(self, offsets: Int64Array, entry_indices: Int64Array) -> "Entries":
        """Return the entries at `entry_indices`, grouped into rows by `offsets`."""
        get_field_name = self.get_field_name
        get_feature_names = self.get_feature_names
        return Entries(
            offsets=offsets,
            fields=None if self.fields is None else self.fields[entry_indices],
            features=self.features[entry_indices],
            values=self.values[entry_indices],
            matrix_width=self.matrix_width,
            get_field_name=(
                (lambda index: get_field_name(entry_indices[index])) if get_field_name else None
            ),
            get_feature_names=(
                (lambda indices: get_feature_names(entry_indices[indices]))
                if get_feature_names
                else None
            ),
        )


@dataclass(frozen=True, eq=False)
class Batch:
    """Raw rows of a table or of sparse entries. A column is converted to cells when it is read."""

    origin: str  # The input's name in messages: a file name, or a phrase such as "The data".
    names: Sequence[str]  # The column names.
    read_column_at: Callable[[int], Cells]  # Takes a column index.
    line_numbers: Int64Array  # (n_rows,) The location of each row in the input, for messages.
    line_unit: str = "row"  # What `line_numbers` counts: "row" or "line".
    has_header: bool = True  # False if the input has no column names, and `names` are defaults.
    entries: Entries | None = None
    frame: Any = None  # The same rows as a Polars frame, if the input is one.
    records: Sequence[Mapping[Any, Any]] | None = None  # The same rows, if the input is dicts.
    first_empty_row_line: int | None = None  # The first skipped line that had only separators.
    has_open_schema: bool = False  # Other batches of the source may have other columns.

    def __len__(self) -> int:
        return len(self.line_numbers)

    def take(self, rows: Int64Array) -> "Batch":
        return replace(
            self,
            read_column_at=lambda index: self.read_column_at(index).take(rows),
            line_numbers=self.line_numbers[rows],
            entries=None if self.entries is None else self.entries.take(rows),
            frame=None,
            records=None,
        )

    def append_columns(self, names: Iterable[str], read_column: Callable[[str], Cells]) -> "Batch":
        """Add columns that `read_column` reads by name. `frame` and `records` do not get them."""
        all_names = [*self.names, *names]

        def read_column_at(index: int) -> Cells:
            if index < len(self.names):
                return self.read_column_at(index)
            return read_column(all_names[index])

        return replace(self, names=all_names, read_column_at=read_column_at)

    # Column lookup.

    @cached_property
    def _column_indices(self) -> dict[str, int]:
        """The column index for each exact name, and for each normalized name that is unique."""
        normalized_names = list(map(normalize_name, self.names))
        counts = Counter(normalized_names)
        indices = {name: index for index, name in enumerate(normalized_names) if counts[name] == 1}
        return indices | {name: index for index, name in enumerate(self.names)}

    def find_column(self, name: str) -> int | None:
        """Return the index of the column `name`, matched exactly or else by `normalize_name`."""
        index = self._column_indices.get(name)
        return self._column_indices.get(normalize_name(name)) if index is None else index

    def get_column_index(self, name: str) -> int:
        """Like `find_column`, but raise `DataError` if no column matches."""
        index = self.find_column(name)
        if index is None:
            raise DataError(
                f"{self.origin} has no column {quote_value(name)}; it has "
                f"{format_names(self.names)}. Add the column, or correct the name."
            )
        return index

    # Column conversion.

    def read_column(self, name: str) -> Cells:
        try:
            return self.read_column_at(self.get_column_index(name))
        except CellTypeError as error:
            raise CellTypeError(f"{self.origin}, column {quote_value(name)}: {error}") from None

    def read_scalars(self, name: str) -> ScalarCells:
        """Like `read_column`, but raise `DataError` for a column of lists."""
        cells = self.read_column(name)
        if not isinstance(cells, ListCells):
            return cells
        if len(self):
            row = int(np.argmax(np.diff(cells.offsets) > 1))
            self.raise_row_error(
                row, name, "holds a list, where single values are expected. Give one value"
            )
        return cells.items

    def read_numbers(self, name: str) -> Float64Array:
        """Parse a column as numbers, with NaN for missing cells."""
        cell_kinds, numbers = self.read_scalars(name).parse_numbers()
        self.check_rows(
            (cell_kinds == TEXT) & np.isnan(numbers),
            name,
            "holds {}, which is not a number. Correct the cell, or leave it empty",
        )
        return numbers

    def read_times(self, name: str, day_first: bool | None = None) -> Float64Array:
        """Parse a column of dates as Unix timestamps, with NaN for missing cells.

        `day_first` is the date order of the training rows, if known. The user's order, which is
        `TextCells.day_first`, overrides it.
        """
        cells = self.read_scalars(name)
        candidates = parse_date_candidates(cells)
        if not candidates:
            self.check_rows(find_invalid_dates(cells), name, NOT_A_DATE_CAUSE)
        if None in candidates:
            return candidates[None]
        assert isinstance(cells, TextCells)
        if cells.day_first is not None or (day_first is None and len(candidates) == 1):
            return next(iter(candidates.values()))
        if day_first is None:
            self.check_rows(
                np.abs(candidates[True] - candidates[False]) > 0, name, AMBIGUOUS_DATE_CAUSE
            )
        elif day_first not in candidates:
            # Accepting the other order here would misread other batches that are valid in both.
            is_invalid = find_invalid_dates(replace(cells, day_first=day_first))
            self.check_rows(is_invalid, name, DATE_ORDER_MISMATCH_CAUSE)
        return candidates[bool(day_first)]

    # Error reporting.

    def check_rows(self, is_invalid: BoolArray, name: str, cause: str) -> None:
        """Raise `DataError` for the first row in the mask `is_invalid`, if there is one.

        `{}` in `cause` is replaced by that row's cell in the column `name`.
        """
        invalid_rows = np.flatnonzero(is_invalid)
        if len(invalid_rows):
            cell = self.read_column(name).take(invalid_rows[:1]).to_strings()[0]
            self.raise_row_error(invalid_rows[0], name, cause.replace("{}", quote_value(cell), 1))

    def raise_row_error(self, row: int, name: str, cause: str) -> NoReturn:
        raise DataError(f"{self.format_location(row)}: column {quote_value(name)} {cause}.")

    def format_location(self, row: int) -> str:
        return f"{self.origin}, {self.line_unit} {self.line_numbers[row]}"


def check_row_lengths(batch: Batch, offsets: Int64Array) -> None:
    """Raise `DataError` if `offsets` gives a row of `batch` over `MAX_ROW_FEATURES` features."""
    oversized_rows = np.flatnonzero(np.diff(offsets) > MAX_ROW_FEATURES)
    if len(oversized_rows):
        raise DataError(
            f"{batch.format_location(oversized_rows[0])}: over {MAX_ROW_FEATURES:,} features in "
            "one row, which is the limit. Check that each row is on a separate line, or shorten "
            "the lists."
        )


# Sources.

# Returns one batch. It does the parsing that need not be sequential, and may run on any thread.
BatchLoader = Callable[[], Batch]


class Source(Protocol):
    """Rows in batches. A caller that makes several passes opens it with `open_cached_source`."""

    @property
    def name(self) -> str: ...

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        """Yield a loader for each batch, in row order."""
        ...


def make_batch_loader(batch: Batch) -> BatchLoader:
    """Return a loader for a batch that is already parsed. Each call returns a shallow copy."""
    return partial(replace, batch)


def close_iterator(loaders: Iterator[BatchLoader]) -> None:
    """Release the file or the connection of an unfinished pass."""
    if isinstance(loaders, Generator):
        loaders.close()


def map_batches(
    function: Callable[[Batch], ResultT], source: Source, threads: int
) -> Iterator[ResultT]:
    """Load each batch and apply `function` to it on `threads` threads. Yield results in order."""
    loaders = source.iter_batch_loaders()
    try:
        yield from map_in_order(lambda load_batch: function(load_batch()), loaders, threads)
    finally:
        close_iterator(loaders)
