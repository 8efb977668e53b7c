"""Read CSV strictly, as columns of text. Profiling infers the column types later."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Int64Array, UInt8Array
from fieldwise.data.base.batch import Batch, BatchLoader, make_batch_loader
from fieldwise.data.base.cells import TextCells, encode_utf8
from fieldwise.data.base.unicode import is_decomposed
from fieldwise.data.readers.csv_layout import CsvLayout, detect_layout
from fieldwise.data.readers.formats.decimal_marks import (
    AMBIGUOUS_NUMBER_CAUSE,
    CellSpans,
    DecimalMarkDetector,
)
from fieldwise.data.readers.formula_guard import skip_cell_guards
from fieldwise.data.readers.input_file import InputFile
from fieldwise.errors import DataError, quote_value
from fieldwise.kernels.parsing.characters import CARRIAGE_RETURN, NEWLINE
from fieldwise.kernels.parsing.delimited import WRONG_CELL_COUNT, split_records
from fieldwise.limits import MAX_LINE_BYTES

_TOTALS_ROW_LABELS = ("total", "totals", "grand total", "sum")
_MIN_ROWS_WITH_TOTALS = 3  # A totals row sums at least two other rows.


class _ParsedChunk(NamedTuple):
    """The complete records of a chunk, and how much of the chunk they consumed."""

    spans: CellSpans
    line_numbers: Int64Array
    first_empty_row_line: int | None
    n_bytes: int
    n_lines: int


def read_csv(file: InputFile) -> Iterator[BatchLoader]:
    """Yield a loader for each chunk. Parsing is sequential: a quoted cell may span chunks."""
    layout = detect_layout(file.text.head, file.name, file.options)
    detector = DecimalMarkDetector(
        layout.separator,
        file.options.decimal,
        reread=lambda: (parsed.spans for parsed, _ in _iter_parsed_chunks(file, layout)),
    )
    last_batch = None
    for parsed, may_be_decomposed in _iter_parsed_chunks(file, layout):
        ambiguous_rows = detector.add_chunk(parsed.spans)
        create_cells = partial(
            TextCells, decimal_mark=detector.mark, may_be_decomposed=may_be_decomposed
        )
        batch = _build_batch(parsed, file.name, layout, create_cells, ambiguous_rows)
        yield make_batch_loader(batch)
        if len(batch):
            last_batch = _build_batch(parsed, file.name, layout, create_cells, {})
    if last_batch is not None and len(last_batch.names) > 1:
        _reject_totals_row(last_batch)


def _iter_parsed_chunks(file: InputFile, layout: CsvLayout) -> Iterator[tuple[_ParsedChunk, bool]]:
    """Yield each chunk, and whether its text may not be in NFC."""
    line_number = 1  # Of the first line that is not yet consumed.
    remainder = np.empty(0, np.uint8)  # An incomplete record from the previous chunk.
    may_be_decomposed = has_carriage_returns = False
    # The empty chunk marks the end, at which a record that waits for the next line is complete.
    for chunk in chain(file.text.iter_chunks(keep_line_ends=True), [""]):
        if not (chunk or len(remainder)):
            return
        raw_text = encode_utf8(chunk)
        may_be_decomposed = is_decomposed(chunk) or (may_be_decomposed and len(remainder) > 0)
        has_carriage_returns = has_carriage_returns or "\r" in chunk
        if len(remainder):
            raw_text = np.concatenate([remainder, raw_text])
        # A copy: the kernel unescapes cells in place, even in a record that it leaves unconsumed.
        text = _convert_line_ends(raw_text) if has_carriage_returns else raw_text.copy()
        if line_number <= layout.n_skipped_lines:
            n_lines_to_skip = layout.n_skipped_lines + 1 - line_number
            skipped_newlines = np.flatnonzero(text == NEWLINE)[:n_lines_to_skip]
            text, raw_text = text[skipped_newlines[-1] + 1 :], raw_text[skipped_newlines[-1] + 1 :]
            line_number += len(skipped_newlines)
        parsed = _parse_chunk(raw_text, text, file.name, layout, line_number, is_last=not chunk)
        yield parsed, may_be_decomposed
        line_number += parsed.n_lines
        remainder = raw_text[parsed.n_bytes :]
        if len(remainder) > MAX_LINE_BYTES:
            raise _build_long_record_error(file.name, line_number)
    if len(remainder):
        raise DataError(
            f"{file.name}, line {line_number}: a quote is never closed. Close or remove it."
        )


def _convert_line_ends(raw_text: UInt8Array) -> UInt8Array:
    """Return a copy in which each CR that no LF follows is an LF."""
    text = raw_text.copy()
    positions = np.flatnonzero(text == CARRIAGE_RETURN)
    text[positions[text.take(positions + 1, mode="clip") != NEWLINE]] = NEWLINE
    return text


def _build_long_record_error(file_name: str, line_number: int) -> DataError:
    return DataError(
        f"{file_name}, line {line_number}: a quote is never closed, or the row is over "
        f"{MAX_LINE_BYTES >> 20} MiB, which is the limit. Close the quote, or shorten the row."
    )


def _find_long_record(
    raw_text: UInt8Array, spans: CellSpans, line_offsets: Int64Array
) -> int | None:
    """Return the line offset of a record whose lines together exceed `MAX_LINE_BYTES`, if any."""
    if len(raw_text) <= MAX_LINE_BYTES:
        return None
    text, starts, stops = spans
    newlines = np.flatnonzero(_convert_line_ends(raw_text) == NEWLINE)
    is_crlf = (raw_text[newlines] == NEWLINE) & (raw_text[newlines - 1] == CARRIAGE_RETURN)
    record_starts = np.concatenate([[0], newlines + 1])[line_offsets]
    # The distance to the next record is an upper bound, because it includes skipped lines.
    for row in np.flatnonzero(np.diff(record_starts, append=len(raw_text)) > MAX_LINE_BYTES):
        last_line = line_offsets[row] + sum(
            np.count_nonzero(_convert_line_ends(text[start:stop]) == NEWLINE)
            for start, stop in zip(starts[:, row], stops[:, row], strict=True)
        )
        if newlines[last_line] - is_crlf[last_line] - record_starts[row] > MAX_LINE_BYTES:
            return int(line_offsets[row])
    return None


def _parse_chunk(
    raw_text: UInt8Array,
    text: UInt8Array,
    file_name: str,
    layout: CsvLayout,
    first_line: int,
    is_last: bool,
) -> _ParsedChunk:
    n_columns = len(layout.names)
    max_rows = min(int(np.count_nonzero(text == NEWLINE)), len(text) // n_columns) + 1
    capacity = max_rows | 1  # An odd stride maps the columns to different cache sets.
    starts, stops = np.empty((2, n_columns, capacity), np.int64)
    line_offsets = np.empty(capacity, np.int64)
    separator = encode_utf8(layout.separator)
    n_rows, n_bytes, n_lines, empty_row_offset, error_code, n_cells = split_records(
        raw_text, text, separator, layout.quoting, is_last, starts, stops, line_offsets
    )
    if error_code:
        cause = _format_record_error(error_code, n_cells, layout)
        raise DataError(f"{file_name}, line {first_line + n_lines}: {cause}")
    spans = text, starts[:, :n_rows], stops[:, :n_rows]
    line_offsets = line_offsets[:n_rows]
    long_record_offset = _find_long_record(raw_text, spans, line_offsets)
    if long_record_offset is not None:
        raise _build_long_record_error(file_name, first_line + long_record_offset)
    first_empty_row_line = first_line + empty_row_offset if empty_row_offset >= 0 else None
    return _ParsedChunk(spans, line_offsets + first_line, first_empty_row_line, n_bytes, n_lines)


def _build_batch(
    parsed: _ParsedChunk,
    file_name: str,
    layout: CsvLayout,
    create_cells: Callable[[UInt8Array, Int64Array, Int64Array], TextCells],
    ambiguous_rows: dict[int, int],
) -> Batch:
    """A column in `ambiguous_rows` raises `DataError` only if it is read."""
    text, starts, stops = parsed.spans
    data_columns = [index for index, name in enumerate(layout.names) if name]

    def read_column_at(index: int) -> TextCells:
        column = data_columns[index]
        cell_starts = starts[column]
        if layout.has_formula_guards:
            cell_starts = skip_cell_guards(text, cell_starts, stops[column])
        cells = create_cells(text, cell_starts, stops[column])
        if (row := ambiguous_rows.get(column)) is not None:
            cell = quote_value(cells.take(slice(row, row + 1)).to_strings()[0].strip())
            line_number = parsed.line_numbers[row]
            raise DataError(f"{file_name}, line {line_number}: {cell} {AMBIGUOUS_NUMBER_CAUSE}.")
        return cells

    return Batch(
        origin=file_name,
        names=[layout.names[column] for column in data_columns],
        read_column_at=read_column_at,
        line_numbers=parsed.line_numbers,
        line_unit="line",
        has_header=layout.has_header,
        first_empty_row_line=parsed.first_empty_row_line,
    )


def _format_record_error(error_code: int, n_cells: int, layout: CsvLayout) -> str:
    """Return the cause and the remedy for an error that the kernel found after `n_cells` cells."""
    if error_code == WRONG_CELL_COUNT:
        return (
            f"{n_cells} {'cell' if n_cells == 1 else 'cells'}, where the table has "
            f"{len(layout.names)} columns. Give the row one cell for each column, and quote any "
            f"cell that contains {layout.separator!r}."
        )
    return (
        f"cell {n_cells} has text after its closing quote. "
        'Escape a quote inside a quoted cell by doubling it, as "".'
    )


def _reject_totals_row(batch: Batch) -> None:
    """Raise `DataError` if the last row is a spreadsheet's totals row."""
    first_column = batch.read_column_at(0)
    assert isinstance(first_column, TextCells)
    last_cell = first_column.take(slice(-1, None)).to_strings()[0]
    is_totals_label = last_cell.strip(" :").casefold() in _TOTALS_ROW_LABELS
    if not is_totals_label or len(batch) < _MIN_ROWS_WITH_TOTALS:
        return
    keys = first_column.compute_keys(numeric_keys=False)
    if keys[-1] not in keys[:-1]:  # A value that also occurs earlier is data.
        raise DataError(
            f"{batch.format_location(-1)}: the last row starts with {quote_value(last_cell)}, so "
            "it appears to be a totals row. Delete it, or move it up if it is data."
        )
