"""One raw column, as `TextCells`, `NumberCells` or `ListCells`, whatever the input format.

`fieldwise.kernels.parsing.cells` defines the kinds of cell, and the key of a value with and
without `numeric_keys`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fieldwise.arrays import (
    BoolArray,
    Float64Array,
    Int8Array,
    Int64Array,
    RowIndex,
    UInt8Array,
    compute_offsets,
    take_ragged,
)
from fieldwise.data.base.list_text import DEFAULT_LIST_SEPARATOR, parse_printed_list
from fieldwise.data.base.unicode import is_decomposed, normalize_unicode
from fieldwise.data.base.values import format_bytes, format_map_entry
from fieldwise.errors import DataError
from fieldwise.kernels.parsing import cells as cell_kernels
from fieldwise.kernels.parsing.characters import POINT
from fieldwise.kernels.parsing.dates import parse_text_times
from fieldwise.kernels.parsing.delimited import gather_text
from fieldwise.kernels.parsing.lists import get_separator_code, split_lists
from fieldwise.limits import MAX_NESTING_DEPTH

# Conversion of Python values to text.

LIST_TYPES = (list, tuple, set, frozenset, np.ndarray)
MAX_EXACT_FLOAT = 2.0**53  # Above this, float64 cannot represent every integer.
_MISSING_VALUE_STRINGS = ("None", "nan", "NaN", "<NA>", "NaT")  # `str` of each null object.
_DATETIME_LENGTH = len("2024-01-31 23:59:59")  # Excludes fractional seconds and the time zone.


class CellTypeError(DataError, TypeError):
    """A Python value that cannot be a cell, such as a dict."""


def encode_utf8(text: str) -> UInt8Array:
    """Return UTF-8 bytes as a writable array, the type that the kernels are compiled for."""
    return np.frombuffer(bytearray(text, "utf-8", "replace"), np.uint8)


def _format_float(value: float | np.floating[Any]) -> str:
    if value != value:  # NaN.
        return ""
    if not value.is_integer():
        return str(value)
    # Exponent notation marks an id that may have lost its last digits as a float.
    return str(int(value)) if abs(float(value)) <= MAX_EXACT_FLOAT else f"{float(value):.19e}"


def _format_times(times: ArrayLike) -> list[str]:
    """Format as `2024-01-31 23:59:59`. Midnight is omitted, and NaT is the empty string."""
    texts = np.datetime_as_string(np.asarray(times).astype("M8[s]")).tolist()
    return [text.removesuffix("T00:00:00").removesuffix("NaT").replace("T", " ") for text in texts]


def format_cell(value: Any) -> str:
    """Convert a Python scalar to the text of a cell. Any null object gives the empty string."""
    if isinstance(value, str):
        return str.__str__(value)  # A subclass, such as an enum, may override `__str__`.
    if isinstance(value, (float, np.floating)):
        return _format_float(value)
    if isinstance(value, bytes):
        return format_bytes(value)
    if isinstance(value, (dict, complex, *LIST_TYPES)):
        # scikit-learn's estimator checks match "argument must be a string ... number".
        raise CellTypeError(
            f"A cell holds a {type(value).__name__}, but each argument must be a string or a "
            f"number, a flat list of them, or in every row, dicts up to {MAX_NESTING_DEPTH} deep. "
            "Flatten the column, or ignore it."
        )
    text = str(value)
    if text in _MISSING_VALUE_STRINGS:
        return ""
    if isinstance(value, datetime):
        utc_time = value.astimezone(UTC) if value.tzinfo else value
        return str(utc_time)[:_DATETIME_LENGTH].removesuffix(" 00:00:00")
    if isinstance(value, np.datetime64):
        return _format_times([value])[0]
    if isinstance(value, timedelta):
        return _format_float(value.total_seconds())
    if isinstance(value, np.timedelta64):
        return _format_float(float(value / np.timedelta64(1, "s")))
    return text


# Columns.


@dataclass(frozen=True, slots=True, eq=False)
class TextCells:
    """A column of text. Cell i is `text[starts[i]:stops[i]]`."""

    text: UInt8Array  # UTF-8. Other columns may use the same buffer.
    starts: Int64Array  # (n_cells,)
    stops: Int64Array  # (n_cells,)
    decimal_mark: int = POINT  # The byte value of "." or ",".
    day_first: bool | None = None  # The date order of 01/02/2024, if the user set it.
    may_be_decomposed: bool = False  # The text may not be in NFC.
    is_categorical: bool = False  # The column has a categorical dtype.

    @classmethod
    def from_offsets(cls, text: UInt8Array, offsets: Int64Array) -> Self:
        return cls(text, offsets[:-1], offsets[1:])

    @classmethod
    def from_strings(cls, strings: Sequence[str]) -> Self:
        joined = "\0".join([*strings, ""])  # One call then encodes all of the strings.
        text = encode_utf8(joined)
        stops = np.flatnonzero(text == 0)
        if len(stops) != len(strings):  # A string contains NUL.
            stops = np.cumsum([len(encode_utf8(string)) + 1 for string in strings]) - 1
        starts = np.concatenate([[0], stops + 1])[:-1]
        return cls(text, starts, stops, may_be_decomposed=is_decomposed(joined))

    @classmethod
    def create_empty(cls, n_cells: int) -> Self:
        """Return a column of `n_cells` empty strings."""
        return cls.from_offsets(np.empty(0, np.uint8), np.zeros(n_cells + 1, np.int64))

    @classmethod
    def concat(cls, columns: Sequence["TextCells"]) -> Self:
        columns = [column.compact() for column in columns] or [cls.create_empty(0)]
        lengths = np.concatenate([column.stops - column.starts for column in columns])
        text = np.concatenate([column.text for column in columns])
        return replace(
            cls.from_offsets(text, compute_offsets(lengths)),
            may_be_decomposed=any(column.may_be_decomposed for column in columns),
            is_categorical=any(column.is_categorical for column in columns),
        )

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, rows: RowIndex) -> Self:
        return replace(self, starts=self.starts[rows], stops=self.stops[rows])

    def compact(self) -> Self:
        """Return a copy whose buffer contains only these cells, contiguously."""
        offsets = compute_offsets(self.stops - self.starts)
        text = np.empty(offsets[-1], np.uint8)
        gather_text(self.text, *map(np.ascontiguousarray, (self.starts, self.stops)), text)
        return replace(self, text=text, starts=offsets[:-1], stops=offsets[1:])

    def _normalize_unicode(self) -> "TextCells":
        if self.may_be_decomposed and is_decomposed(self.compact().text.tobytes().decode()):
            return TextCells.from_strings(list(map(normalize_unicode, self.to_strings())))
        return self

    def compute_keys(self, numeric_keys: bool) -> Int64Array:
        cells = self._normalize_unicode()
        keys = np.empty(len(self), np.int64)
        cell_kernels.compute_text_keys(
            cells.text, cells.starts, cells.stops, self.decimal_mark, numeric_keys, keys
        )
        return keys

    def parse_numbers(self) -> tuple[Int8Array, Float64Array]:
        """Return the kind of each cell, and its numeric value or NaN."""
        cell_kinds = np.empty(len(self), np.int8)
        numbers = np.empty(len(self))
        cell_kernels.parse_text_numbers(
            self.text, self.starts, self.stops, self.decimal_mark, cell_kinds, numbers
        )
        return cell_kinds, numbers

    def parse_times(self, day_first: bool) -> Float64Array:
        """Return the Unix timestamp of each cell, or NaN if it is not a date."""
        timestamps = np.empty(len(self))
        parse_text_times(self.text, self.starts, self.stops, day_first, timestamps)
        return timestamps

    def to_strings(self) -> list[str]:
        cells = self.compact()
        text = cells.text.tobytes()
        spans = zip(cells.starts.tolist(), cells.stops.tolist(), strict=True)
        return [text[start:stop].decode(errors="replace") for start, stop in spans]

    def as_text(self) -> "TextCells":
        return self

    def as_lists(self, separator: str | None = DEFAULT_LIST_SEPARATOR) -> "ListCells":
        """Split cells such as `a|b` and `["a", "b"]`. See `ColumnTransform.separator`."""
        offsets = np.zeros(len(self) + 1, np.int64)
        is_irregular = np.empty(len(self), bool)
        code = get_separator_code(separator)
        split = partial(split_lists, self.text, self.starts, self.stops, code, offsets)
        no_output = np.empty(0, np.int64)  # The first pass only counts the items.
        starts, stops = np.empty((2, split(no_output, no_output, is_irregular)), np.int64)
        split(starts, stops, is_irregular)
        lists = ListCells(offsets, replace(self, starts=starts, stops=stops))
        if separator is None or not is_irregular.any():
            return lists
        rows = np.flatnonzero(is_irregular)
        return lists.replace_rows(rows, map(parse_printed_list, self.take(rows).to_strings()))


@dataclass(frozen=True, slots=True, eq=False)
class NumberCells:
    """A column of integers or floats, with the same methods as `TextCells`."""

    values: NDArray[Any]  # (n_cells,) A missing float is NaN.
    missing: BoolArray | None = None  # (n_cells,) The mask of missing integers.
    is_time: bool = False  # The values are Unix timestamps, in seconds.
    is_duration: bool = False  # The values are lengths of time, in seconds.
    is_categorical: bool = False  # The column has a categorical dtype.

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_float(self) -> bool:
        return self.values.dtype.kind == "f"

    def take(self, rows: RowIndex) -> Self:
        missing = None if self.missing is None else self.missing[rows]
        return replace(self, values=self.values[rows], missing=missing)

    def compact(self) -> Self:
        return self

    def compute_keys(self, numeric_keys: bool) -> Int64Array:
        if self.is_time and not numeric_keys:
            return self.as_text().compute_keys(numeric_keys)
        if not self.is_float:
            keys = self.values.astype(np.int64)
            if self.missing is not None:
                keys[self.missing] = cell_kernels.MISSING_KEY
            return keys
        keys = np.empty(len(self), np.int64)
        cell_kernels.compute_number_keys(self.values.astype(np.float64), keys)
        if not numeric_keys and len(hashed_rows := np.flatnonzero(self.differs_from_key())):
            keys[hashed_rows] = self.take(hashed_rows).as_text().compute_keys(numeric_keys)
        return keys

    def differs_from_key(self) -> BoolArray:
        """Mask the values that cannot be recovered from their keys: all but exact integers."""
        if self.is_time:
            return ~np.isnan(self.values)
        if not self.is_float:
            return self.values > np.iinfo(np.int64).max
        numbers = self.values.astype(np.float64)
        return (np.floor(numbers) < numbers) | (np.abs(numbers) > MAX_EXACT_FLOAT)

    def parse_numbers(self) -> tuple[Int8Array, Float64Array]:
        numbers = self.values.astype(np.float64)
        if self.missing is not None:
            numbers[self.missing] = np.nan
        cell_kinds = np.where(
            np.floor(numbers) < numbers, np.int8(cell_kernels.NUMBER), np.int8(cell_kernels.INTEGER)
        )
        cell_kinds[np.isnan(numbers)] = cell_kernels.EMPTY
        return cell_kinds, numbers

    def to_strings(self) -> list[str]:
        is_present = self.parse_numbers()[0] != cell_kernels.EMPTY
        if self.is_time:
            timestamps = np.where(is_present, self.values, 0).astype(np.int64)
            return np.where(is_present, _format_times(timestamps), "").tolist()
        if self.is_float:
            return list(map(_format_float, self.values))
        return np.where(is_present, self.values.astype(str), "").tolist()

    def as_text(self) -> TextCells:
        return TextCells.from_strings(self.to_strings())

    def as_lists(self, separator: str | None = None) -> "ListCells":
        return ListCells(np.arange(len(self) + 1), self)


@dataclass(frozen=True, slots=True, eq=False)
class ListCells:
    """A column of lists. Cell i owns the `items` from `offsets[i]` up to `offsets[i + 1]`."""

    offsets: Int64Array  # (n_cells + 1,)
    items: TextCells | NumberCells
    # In a column of both lists and text, the text that was split at bars. A list's is empty.
    texts: TextCells | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, rows: RowIndex) -> "ListCells":
        offsets, item_indices = take_ragged(self.offsets, rows)
        texts = None if self.texts is None else self.texts.take(rows)
        return ListCells(offsets, self.items.take(item_indices), texts)

    def replace_rows(self, rows: Int64Array, lists: Iterable[list[str] | None]) -> "ListCells":
        """Give each of `rows` the corresponding list, unless that is None."""
        new_lists = {
            row: items for row, items in zip(rows, lists, strict=True) if items is not None
        }
        new_items = TextCells.from_strings([item for items in new_lists.values() for item in items])
        lengths = np.append(np.diff(self.offsets), [*map(len, new_lists.values())]).astype(np.int64)
        order = np.arange(len(self))
        order[list(new_lists)] = len(self) + np.arange(len(new_lists))
        old_items = self.items.as_text()
        items = replace(
            TextCells.concat([old_items, new_items]), decimal_mark=old_items.decimal_mark
        )
        return ListCells(compute_offsets(lengths), items).take(order)

    def to_strings(self) -> list[str]:
        return ["|".join(items) for items in self.to_lists()]

    def to_lists(self) -> list[list[str]]:
        items = self.items.to_strings()
        return [items[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def as_lists(self, separator: str | None = DEFAULT_LIST_SEPARATOR) -> "ListCells":
        if self.texts is None or separator == DEFAULT_LIST_SEPARATOR:
            return self
        rows = np.flatnonzero(self.texts.stops > self.texts.starts)
        return self.replace_rows(rows, self.texts.take(rows).as_lists(separator).to_lists())


ScalarCells = TextCells | NumberCells
Cells = TextCells | NumberCells | ListCells


def compute_name_keys(names: Sequence[str] | ScalarCells) -> Int64Array:
    """Return the keys of libffm field or feature names: 007 equals 7, but 1e3 is not 1000."""
    cells = names if isinstance(names, ScalarCells) else TextCells.from_strings(names)
    return np.where(
        cells.parse_numbers()[0] == cell_kernels.ZERO_PADDED,
        cells.compute_keys(numeric_keys=True),
        cells.compute_keys(numeric_keys=False),
    )


def find_rounded_ids(cells: ScalarCells) -> Int64Array:
    """Return the indices of the finite floats that are too large for their type to be exact."""
    cell_kinds, numbers = cells.parse_numbers()
    is_float = cell_kinds == cell_kernels.NUMBER
    is_large = np.abs(numbers) > MAX_EXACT_FLOAT
    if isinstance(cells, NumberCells):
        is_float[:] = cells.is_float and not cells.is_time
        if cells.is_float and cells.values.itemsize < numbers.itemsize:
            is_large = np.abs(numbers) >= 2.0 ** (np.finfo(cells.values.dtype).nmant + 1)
    return np.flatnonzero(is_float & np.isfinite(numbers) & is_large)


def _format_map_entries(pairs: Iterable[Any]) -> list[str]:
    entries = ((format_cell(key), format_cell(value)) for key, value in pairs)
    return [format_map_entry(key, value) for key, value in entries if value]


def _is_map(cell: Any) -> bool:
    """Whether a list consists of (key, value) tuples, as a map does in pandas."""
    return all(type(item) is tuple and len(item) == 2 for item in cell)


def convert_objects_to_cells(values: Iterable[Any]) -> Cells:
    """Convert Python values to a column. If any is a list, the scalars are split into lists."""
    values = list(values)
    value_types = set(map(type, values))
    if value_types <= {str}:
        return TextCells.from_strings(values)
    if value_types == {np.float32}:  # As text, they would not show that they may be rounded.
        return NumberCells(np.array(values))
    if not any(issubclass(value_type, LIST_TYPES) for value_type in value_types):
        return TextCells.from_strings(list(map(format_cell, values)))
    scalars = [format_cell(value) for value in values if not isinstance(value, LIST_TYPES)]
    split_scalars = iter(TextCells.from_strings(scalars).as_lists().to_lists() if scalars else ())
    lists = [value if isinstance(value, LIST_TYPES) else next(split_scalars) for value in values]
    if (first_list := next(filter(len, lists), None)) is not None and _is_map(first_list):
        lists = [_format_map_entries(cell) if _is_map(cell) else cell for cell in lists]
    items = [item if type(item) is str else format_cell(item) for cell in lists for item in cell]
    texts = None
    if any(scalars):
        cells = ("" if isinstance(value, LIST_TYPES) else format_cell(value) for value in values)
        texts = TextCells.from_strings(list(cells))
    return ListCells(compute_offsets(list(map(len, lists))), TextCells.from_strings(items), texts)
