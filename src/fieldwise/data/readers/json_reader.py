"""Read JSON lines, or a JSON array, of objects. A key that a row lacks is a missing value.

A file is parsed once. If the caller awaits keys that its first chunk lacks, the chunks that are
read ahead wait in a temporary file.
"""

import json
import marshal
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import IO, Any, NamedTuple

import numpy as np

from fieldwise.data.base.batch import Batch, BatchLoader, make_batch_loader
from fieldwise.data.readers.formats.json_arrays import (
    JSON_REMEDY,
    OVERSIZED_VALUE_CAUSE,
    iter_array_chunks,
    raise_json_error,
)
from fieldwise.data.readers.frames import FrameSource
from fieldwise.data.readers.input_file import InputFile
from fieldwise.data.readers.streams.late_columns import ColumnUnion, mark_open_schema
from fieldwise.data.readers.text import TextFile
from fieldwise.errors import DataError
from fieldwise.streams import create_anonymous_file, report_temporary_file_errors

# A leading comment or code fence is invalid JSON. It matches so that the error is about JSON.
_JSON_START_PATTERN = re.compile(r"""\s*(?:(?://|#|```).*\n\s*)?(?P<array>\[\s*)?\{\s*["}]""")


class _Chunk(NamedTuple):
    records: list[Any]
    line_numbers: Sequence[int]
    line_unit: str


class _ChunkQueue:
    """Chunks in an anonymous file, which the first `append` creates."""

    def __init__(self, file_name: str) -> None:
        self._file_name = file_name
        self._file: IO[bytes] | None = None
        self._sizes: list[int] = []

    def append(self, chunk: _Chunk) -> None:
        try:
            payload = marshal.dumps((chunk.records, list(chunk.line_numbers), chunk.line_unit))
        except ValueError:
            raise DataError(f"{self._file_name}: {OVERSIZED_VALUE_CAUSE}. Flatten it.") from None
        self._file = self._file or create_anonymous_file(owner=self)
        with report_temporary_file_errors():
            self._sizes.append(self._file.write(payload))
            self._file.flush()

    def __iter__(self) -> Iterator[_Chunk]:
        if self._file is not None:
            self._file.seek(0)
            for size in self._sizes:
                yield _Chunk(*marshal.loads(self._file.read(size)))


def try_read_json(file: InputFile) -> Iterator[BatchLoader] | None:
    if file.options.separator is not None:  # An explicit separator selects CSV.
        return None
    match = _JSON_START_PATTERN.match(file.text.prefix)
    if match is None:
        return None
    iter_chunks = _iter_line_chunks if match["array"] is None else _iter_array_chunks
    return _iter_batch_loaders(iter_chunks(file.text), file)


def _iter_batch_loaders(chunks: Iterator[_Chunk], file: InputFile) -> Iterator[BatchLoader]:
    union = ColumnUnion()

    def build_batch(chunk: _Chunk) -> Batch:
        batch = _build_batch(chunk, file.name)
        union.add_batch(batch)
        return batch

    first_batch = build_batch(next(chunks))
    queue = _ChunkQueue(file.name)
    while file.awaited_columns is None or union.list_unseen_columns(file.awaited_columns):
        if (chunk := next(chunks, None)) is None:
            break
        build_batch(chunk)
        queue.append(chunk)
    for batch in chain([first_batch], map(build_batch, chain(queue, chunks))):
        yield make_batch_loader(mark_open_schema(batch, union.list_missing_columns(batch)))


def _iter_array_chunks(file: TextFile) -> Iterator[_Chunk]:
    first_row = 1
    for records in iter_array_chunks(file):
        yield _Chunk(records, range(first_row, first_row + len(records)), line_unit="row")
        first_row += len(records)


def _iter_line_chunks(file: TextFile) -> Iterator[_Chunk]:
    first_line = 1
    for text in file.iter_chunks():
        lines = {
            line_number: line
            for line_number, line in enumerate(text.split("\n"), first_line)
            if line.strip()
        }
        if lines:
            yield _Chunk(_parse_lines(lines, file.name), list(lines), line_unit="line")
        first_line += text.count("\n")


def _parse_lines(lines: dict[int, str], file_name: str) -> list[Any]:
    """One call for all lines is twice as fast. They are parsed singly only to locate an error."""
    try:
        records = json.loads("[" + "\n,".join(lines.values()) + "]")
    except (ValueError, RecursionError):
        records = []
    if len(records) == len(lines):
        return records
    return [_parse_line(line, file_name, line_number) for line_number, line in lines.items()]


def _parse_line(line: str, file_name: str, line_number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise_json_error(file_name, line_number, error.msg)
    except (ValueError, RecursionError):
        raise_json_error(file_name, line_number, OVERSIZED_VALUE_CAUSE)


def _build_batch(chunk: _Chunk, file_name: str) -> Batch:
    records, line_numbers, line_unit = chunk
    for record, line_number in zip(records, line_numbers, strict=True):
        if not isinstance(record, dict):
            raise DataError(
                f"{file_name}, {line_unit} {line_number}: not a JSON object. {JSON_REMEDY}"
            )
    batch = FrameSource(records, name=file_name).read_batch(0, len(records))
    return replace(batch, line_numbers=np.array(line_numbers), line_unit=line_unit)
