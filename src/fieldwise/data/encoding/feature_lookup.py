"""Map cells and numbers to the features of one transform."""

import warnings
from dataclasses import dataclass

import numpy as np

from fieldwise.arrays import BoolArray, Float64Array, Int32Array, Int64Array
from fieldwise.data.base.cells import MAX_EXACT_FLOAT, NumberCells, ScalarCells, find_rounded_ids
from fieldwise.data.base.key_counter import look_up_keys
from fieldwise.data.base.spreadsheet_ids import check_unseen_spreadsheet_ids
from fieldwise.errors import DataError, FieldwiseWarning, quote_value
from fieldwise.kernels.parsing.cells import FRACTION_KEY, MISSING_KEY
from fieldwise.kernels.parsing.records import bin_numbers

ROUNDED_ID_TOLERANCE = 2.0**-51  # Relative. A float that was printed may have lost further digits.
_MAX_EXACT_FLOAT16 = 2.0**11
_KEY_TAG_SHIFT = 32  # The upper 32 bits of a key tag it as a fraction.


def find_long_id_keys(keys: Int64Array) -> BoolArray:
    """Mark the numeric `keys` that are integers too large for a float64 to represent exactly."""
    is_fraction = keys >> _KEY_TAG_SHIFT == FRACTION_KEY >> _KEY_TAG_SHIFT
    return (np.abs(keys) > MAX_EXACT_FLOAT) & (keys != MISSING_KEY) & ~is_fraction


def warn_about_rounded_ids(column: str) -> None:
    """Training and scoring issue the same warning, so that it is shown once."""
    message = (
        f"Column {quote_value(column)} holds long ids as floats, which lose digits. "
        "Read it as text or as Int64."
    )
    warnings.warn(message, FieldwiseWarning, stacklevel=1)


def _may_have_rounded_ids(cells: ScalarCells) -> bool:
    """A cheap test: float16 is the first type to skip integers."""
    if not (isinstance(cells, NumberCells) and cells.is_float):
        return False
    return bool((np.abs(cells.values) >= _MAX_EXACT_FLOAT16).any())


@dataclass(frozen=True, slots=True, eq=False)
class FeatureLookup:
    """The part of an encoder's vocabulary that belongs to one transform."""

    column: str  # For error messages.
    fallback_feature: int  # The transform's first feature.
    keys: Int64Array  # Of the features after `fallback_feature`.
    hash_table: Int64Array  # Maps a key plus `salt` to its feature. All transforms share it.
    salt: int
    numeric_keys: bool
    has_long_ids: bool  # The keys are numeric, and `find_long_id_keys` marks one of them.
    edges: Float64Array

    def look_up_cells(self, cells: ScalarCells) -> Int32Array:
        """Return each cell's feature, which is the fallback feature for a rare or unseen value."""
        features = self._look_up_keys(cells.compute_keys(self.numeric_keys))
        if self.has_long_ids or _may_have_rounded_ids(cells):
            self._match_rounded_ids(cells, features)
        check_unseen_spreadsheet_ids(self.column, cells, features == self.fallback_feature)
        return features

    def look_up_missing_value(self) -> int:
        return self._look_up_keys(np.array([MISSING_KEY]))[0]

    def assign_bins(self, numbers: Float64Array, kernel_code: int) -> Int32Array:
        """Return the feature of each number's bin, or the fallback feature for NaN.

        With the `kernel_code` WEEKDAY, HOUR or MINUTE, times are first reduced to that component.
        """
        features = np.empty(len(numbers), np.int32)
        bin_numbers(kernel_code, numbers, self.edges, self.fallback_feature, features)
        return features

    def _look_up_keys(self, keys: Int64Array) -> Int32Array:
        return look_up_keys(self.hash_table, keys, self.salt, self.fallback_feature)

    def _match_rounded_ids(self, cells: ScalarCells, features: Int32Array) -> None:
        """Correct, in place, the `features` of ids that lost digits in a conversion to float.

        pandas converts an integer column to float as soon as it has one missing value.
        """
        rows = find_rounded_ids(cells)
        if not len(rows):
            return
        _, numbers = cells.take(rows).parse_numbers()
        # A negative key may also be an unsigned id. The concatenation converts both to float64.
        unsigned_ids = np.where(self.keys < 0, self.keys.view(np.uint64), 0)
        rounded_ids = np.concatenate([self.keys, unsigned_ids])
        if isinstance(cells, NumberCells):  # Round the ids as the cells were rounded.
            with np.errstate(over="ignore"):
                rounded_ids = rounded_ids.astype(cells.values.dtype).astype(np.float64)
        order = np.argsort(rounded_ids)
        sorted_ids = rounded_ids[order]

        is_unseen = features[rows] == self.fallback_feature
        tolerances = is_unseen * np.abs(numbers) * ROUNDED_ID_TOLERANCE
        first_matches = np.searchsorted(sorted_ids, numbers - tolerances)
        match_counts = np.searchsorted(sorted_ids, numbers + tolerances, "right") - first_matches
        if (match_counts > 1).any():
            raise DataError(
                f"Column {quote_value(self.column)} holds long ids as floats, such as "
                f"{numbers[match_counts > 1][0]}, which matches several training ids. "
                "Read the column as text or as Int64."
            )
        warn_about_rounded_ids(self.column)
        is_matched = is_unseen & (match_counts == 1)
        key_indices = order[first_matches[is_matched]] % max(len(self.keys), 1)
        features[rows[is_matched]] = self.fallback_feature + 1 + key_indices
