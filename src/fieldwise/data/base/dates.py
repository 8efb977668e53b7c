"""Parse a column as dates, whose order of day and month may be ambiguous."""

import numpy as np

from fieldwise.arrays import BoolArray, Float64Array
from fieldwise.data.base.cells import NumberCells, ScalarCells, TextCells
from fieldwise.kernels.parsing.cells import EMPTY, NULL_MARKER

# Unix timestamps by date order. The key is `day_first`, or None if the order has no effect.
DateCandidates = dict[bool | None, Float64Array]

# Causes for `Batch.check_rows`.
_DATE_ORDER_REMEDY = "Pass `scan_files(date_order='dmy')` or mdy, or write dates as 2024-01-31"
AMBIGUOUS_DATE_CAUSE = "holds {}, which may have the day or the month first. " + _DATE_ORDER_REMEDY
DATE_ORDER_MISMATCH_CAUSE = (
    "holds {}, whose day and month order differs from the training data. " + _DATE_ORDER_REMEDY
)
NOT_A_DATE_CAUSE = "holds {}, which is not a date like the others. Write dates as 2024-01-31"


def find_present_cells(cells: ScalarCells) -> BoolArray:
    cell_kinds, _ = cells.parse_numbers()
    return (cell_kinds != EMPTY) & (cell_kinds != NULL_MARKER)


def _parse_in_each_order(cells: TextCells) -> DateCandidates:
    """Parse `cells` in the date order that the user set, or else in both."""
    orders = (True, False) if cells.day_first is None else (cells.day_first,)
    return {day_first: cells.parse_times(day_first) for day_first in orders}


def find_invalid_dates(cells: ScalarCells) -> BoolArray:
    """Mask the cells that are neither missing nor dates, in the date order that gives fewest."""
    is_present = find_present_cells(cells)
    if isinstance(cells, NumberCells):
        return is_present & (not cells.is_time)
    masks = (np.isnan(times) & is_present for times in _parse_in_each_order(cells).values())
    return min(masks, key=np.sum)


def parse_date_candidates(cells: ScalarCells) -> DateCandidates:
    """Parse `cells` in each date order in which all are valid or missing. There may be none."""
    is_present = find_present_cells(cells)
    if isinstance(cells, NumberCells):
        return {None: cells.parse_numbers()[1]} if cells.is_time or not is_present.any() else {}
    candidates = {
        day_first: times
        for day_first, times in _parse_in_each_order(cells).items()
        if not np.isnan(times[is_present]).any()
    }
    if len(candidates) == 2 and np.array_equal(candidates[True], candidates[False], equal_nan=True):
        return {None: candidates[True]}
    return candidates
