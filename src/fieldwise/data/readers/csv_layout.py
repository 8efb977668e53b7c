"""Detect the layout of a CSV file from its head: separator, quoting, title rows and header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import dropwhile
from typing import NamedTuple

from fieldwise.data.base.batch import check_column_names, normalize_name
from fieldwise.data.base.names import format_index_level_name
from fieldwise.data.readers.formula_guard import is_output_header, remove_name_guard
from fieldwise.data.readers.frames import make_default_names
from fieldwise.data.readers.text import ReadOptions
from fieldwise.errors import DataError
from fieldwise.kernels.parsing.delimited import INFERRED_QUOTING, NO_QUOTING, STRICT_QUOTING

_SEPARATORS = "\t", ";", ",", "|"  # The first wins a tie: a comma may also be a decimal mark.
_RARE_SEPARATORS = "::", "\x01"  # Those of MovieLens and of Hive.
_MIN_RARE_SEPARATOR_WIDTH = 3  # Two cells may be one value, such as std::map.
# These occur in ordinary text, so a writer must quote cells. With others, many writers do not.
_STRICTLY_QUOTED_SEPARATORS = ",", ";", " "
_SEPARATOR_PLACEHOLDER = "\ud800"  # For the `csv` module. Decoded text has no lone surrogate.
_MAX_SAMPLE_LINES = 2000  # Bounds the cost of parsing the head once for each separator.
_MAX_RECORDS_PER_MODAL_RECORD = 3  # A width that under 1/3 of the records have is a coincidence.
_MIN_NUMBERED_HEADER_WIDTH = 3  # A row of just `0,1` is likely to be data.

_NUMBER_PATTERN = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?")
_QUOTED_CELL_PATTERN = re.compile(r'"(?:[^"]|"")*+"')
_NUMERIC_COLUMN_WORDS = ("na", "nan", "null", "none", "inf")  # Above numbers, these are data.


@dataclass(frozen=True, slots=True)
class CsvLayout:
    separator: str
    n_skipped_lines: int  # The lines above the first data row, including the header.
    names: list[str]  # An empty name marks a column that is not data.
    has_header: bool
    quoting: int  # A mode of `split_records`.
    has_formula_guards: bool  # The file is an output of fieldwise.


class _Record(NamedTuple):
    """A CSV record, which spans several lines if a quoted cell contains a newline."""

    first_line: int
    last_line: int
    cells: list[str]


class _ModalWidth(NamedTuple):
    """The most frequent number of cells in a record, and how many records have it."""

    frequency: int
    width: int


class _ParsedHead(NamedTuple):
    separator: str
    quoting: int
    records: list[_Record]


_SINGLE_COLUMN = _ModalWidth(frequency=0, width=1)


def detect_layout(head: str, file_name: str, options: ReadOptions) -> CsvLayout:
    """Return the layout of a file that starts with `head`. `options` override the detection."""
    separator, quoting, records = _detect_separator(head, options)
    if not records:
        raise DataError(f"{file_name} has no rows that can be read. Check the step that wrote it.")
    width = _find_modal_width(records).width
    records = _skip_title_rows(records, width, options)
    first_record = records[0]
    if len(first_record.cells) != width and width > 1:
        raise DataError(
            f"{file_name}, line {first_record.first_line}: this row has "
            f"{len(first_record.cells)} cells, but the rows below have {width}. Correct the line, "
            "or pass `scan_files(skip_lines=...)` if the table starts on a later line."
        )
    names = make_default_names(len(first_record.cells))
    # Rejects too wide a table before header detection. An unnamed first column may be an index.
    check_column_names(names, file_name, n_exempt_columns=int(not first_record.cells[0]))
    has_header = _starts_with_header(records, options) if options.header is None else options.header
    first_lines = head.split("\n", first_record.last_line)
    header_text = "\n".join(first_lines[first_record.first_line - 1 : first_record.last_line])
    has_formula_guards = has_header and is_output_header(header_text)
    if has_header:
        # An unnamed first column is a pandas index, and keeps its empty name.
        names = [
            cell or (names[index] if index else "") for index, cell in enumerate(first_record.cells)
        ]
        for level in range(1, _count_index_levels(first_record.cells)):
            names[level] = format_index_level_name(level)
        if has_formula_guards:
            names = [remove_name_guard(name, header_text) for name in names]
    check_column_names(names, file_name, n_exempt_columns=int(not names[0]))
    return CsvLayout(
        separator=separator,
        n_skipped_lines=first_record.last_line if has_header else first_record.first_line - 1,
        names=names,
        has_header=has_header,
        quoting=quoting,
        has_formula_guards=has_formula_guards,
    )


@contextmanager
def _allow_long_cells(length: int) -> Iterator[None]:
    """Raise the `csv` module's global limit on the length of a cell to at least `length`."""
    previous_limit = csv.field_size_limit(max(csv.field_size_limit(), length))
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _parse_records(
    head: str, separator: str, n_skipped_lines: int, *, has_quoting: bool = True
) -> list[_Record]:
    """Parse the start of `head` leniently, and return its non-empty records."""
    lines = io.StringIO(head).readlines()[n_skipped_lines : n_skipped_lines + _MAX_SAMPLE_LINES]
    delimiter = separator if len(separator) == 1 else _SEPARATOR_PLACEHOLDER
    reader = csv.reader(
        (line.replace(separator, delimiter) for line in lines),
        delimiter=delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
    )
    records = []
    first_line = n_skipped_lines + 1
    # The strict parser reports the cause and the line of any error later.
    with _allow_long_cells(len(head)), suppress(csv.Error):
        for raw_cells in reader:
            cells = [cell.replace(delimiter, separator).strip() for cell in raw_cells]
            last_line = n_skipped_lines + reader.line_num
            if any(cells):
                records.append(_Record(first_line, last_line, cells))
            first_line = last_line + 1
    return records


def _find_modal_width(records: list[_Record]) -> _ModalWidth:
    """Return the most frequent width above 1, or `_SINGLE_COLUMN` if it is too rare."""
    frequencies = Counter(len(record.cells) for record in records if len(record.cells) > 1)
    mode = max(
        (_ModalWidth(frequency, width) for width, frequency in frequencies.items()),
        default=_SINGLE_COLUMN,
    )
    is_frequent = _MAX_RECORDS_PER_MODAL_RECORD * mode.frequency >= len(records)
    return mode if is_frequent else _SINGLE_COLUMN


def _is_number(cell: str) -> bool:
    return _NUMBER_PATTERN.fullmatch(cell) is not None


def _list_rectangular_rows(records: list[_Record]) -> list[list[str]]:
    """Return the rows below any title if they have an equal width above 1, and otherwise none."""
    width = _find_modal_width(records).width
    rows = list(dropwhile(lambda row: len(row) != width, (record.cells for record in records)))
    return rows if width > 1 and all(len(row) == width for row in rows) else []


def _parse_head(head: str, separator: str, n_skipped_lines: int) -> _ParsedHead:
    """Parse `head` with the quoting mode that it gives evidence of."""
    records = _parse_records(head, separator, n_skipped_lines)
    if separator in _STRICTLY_QUOTED_SEPARATORS or separator not in head:
        return _ParsedHead(separator, STRICT_QUOTING, records)
    if '"' not in head:
        return _ParsedHead(separator, INFERRED_QUOTING, records)
    unquoted_records = _parse_records(head, separator, n_skipped_lines, has_quoting=False)
    rows = _list_rectangular_rows(unquoted_records)
    if not rows:
        # The last record may be truncated inside a quoted cell.
        needs_quoting = _list_rectangular_rows(records) or _list_rectangular_rows(records[:-1])
        has_one_column = _find_modal_width(records) == _SINGLE_COLUMN
        quoting = STRICT_QUOTING if needs_quoting or has_one_column else INFERRED_QUOTING
        return _ParsedHead(separator, quoting, records)
    opened_cells = [cell for row in rows for cell in row if cell.startswith('"')]
    n_closed_cells = sum(bool(_QUOTED_CELL_PATTERN.fullmatch(cell)) for cell in opened_cells)
    if n_closed_cells >= len(rows):  # The writer quotes all text.
        return _ParsedHead(separator, STRICT_QUOTING, records)
    if n_closed_cells < len(opened_cells):
        return _ParsedHead(separator, NO_QUOTING, unquoted_records)
    return _ParsedHead(separator, INFERRED_QUOTING, records)


def _detect_separator(head: str, options: ReadOptions) -> _ParsedHead:
    """Parse `head` with the separator that gives the most records of equal width."""
    n_skipped_lines = options.skip_lines or 0
    if options.separator:
        return _parse_head(head, options.separator, n_skipped_lines)
    candidates = [_parse_head(head, separator, n_skipped_lines) for separator in _SEPARATORS]
    for separator in _RARE_SEPARATORS:
        if separator in head:
            candidate = _parse_head(head, separator, n_skipped_lines)
            width = _find_modal_width(candidate.records).width
            if width >= _MIN_RARE_SEPARATOR_WIDTH:
                candidates.insert(0, candidate)  # It wins a tie with the bar of a list column.
            elif width > 1 and len(candidate.records[0].cells) == width:
                candidates.append(candidate)
    best = max(candidates, key=lambda candidate: _find_modal_width(candidate.records).frequency)
    if _find_modal_width(best.records) == _SINGLE_COLUMN:
        # A space is a separator only between numbers: words with spaces are one cell.
        space_separated = _parse_head(head, " ", n_skipped_lines)
        rows = [[cell for cell in record.cells if cell] for record in space_separated.records[1:]]
        if rows and all(len(row) > 1 and all(map(_is_number, row)) for row in rows):
            return space_separated
    return best


def _starts_with_header(records: list[_Record], options: ReadOptions) -> bool:
    first_row = records[0].cells
    if _has_expected_names(first_row, options):
        return True
    other_rows = [
        record.cells
        for record in records[1:]
        if len(record.cells) == len(first_row) and record.cells != first_row
    ]
    columns = [[row[index] for row in other_rows if row[index]] for index in range(len(first_row))]
    if not any(map(_is_number, first_row)):
        # A row of words is a header unless most of them recur in their columns.
        n_recurring = sum(cell in column for cell, column in zip(first_row, columns, strict=True))
        return 2 * n_recurring <= len(first_row)
    return any(map(_is_name_above_numbers, first_row, columns)) or _is_numbered_header(first_row)


def _has_expected_names(cells: list[str], options: ReadOptions) -> bool:
    """Return whether `cells` include the label's name, or are mostly in `options.columns`."""
    names = set(map(normalize_name, cells))
    known_names = names & set(map(normalize_name, options.columns))
    return normalize_name(options.label or "label") in names or 2 * len(known_names) > len(names)


def _is_name_above_numbers(cell: str, column: list[str]) -> bool:
    is_name = cell[:1].isalpha() and cell.lower() not in _NUMERIC_COLUMN_WORDS
    return is_name and len(column) > 1 and all(map(_is_number, column))


def _is_numbered_header(cells: list[str]) -> bool:
    """Return whether `cells` are 0, 1, 2, ..., which pandas writes for unnamed columns."""
    nonempty_cells = [cell for cell in cells if cell]
    return (
        len(cells) >= _MIN_NUMBERED_HEADER_WIDTH
        and len(nonempty_cells) > 1
        and nonempty_cells == list(map(str, range(len(nonempty_cells))))
    )


def _count_index_levels(header: list[str]) -> int:
    """Count the leading cells with no name. pandas writes one for each level of its index."""
    return next((index for index, cell in enumerate(header) if cell), 0)


def _skip_title_rows(records: list[_Record], width: int, options: ReadOptions) -> list[_Record]:
    """Drop the leading rows that are at least half empty, if a header follows them.

    With no header below them, they may be data.
    """
    if options.skip_lines is not None or options.header is False or width == 1:
        return records
    for index, (_, _, cells) in enumerate(records):
        has_pandas_index = len(cells) == width and 0 < _count_index_levels(cells) == cells.count("")
        if sum(map(bool, cells)) > width // 2 or has_pandas_index:
            has_title = index > 0 and _starts_with_header(records[index:], options)
            return records[index:] if has_title else records
    return records
