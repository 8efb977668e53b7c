"""Open another tool's scores with the ordinary readers, and read them in step with other rows."""

import re
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import cache
from os import PathLike
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from fieldwise.data.base.batch import Batch, Source, map_batches
from fieldwise.data.base.cells import ListCells, TextCells
from fieldwise.data.readers.files import FileSource, expect_columns, is_in_memory, open_source
from fieldwise.data.readers.formats.json_arrays import iter_array_chunks
from fieldwise.data.readers.formula_guard import SCORE_COLUMN
from fieldwise.data.readers.frames import get_library_name, is_table
from fieldwise.data.readers.partitions.listing import DataFile
from fieldwise.data.readers.streams.source import StreamSource
from fieldwise.data.readers.text import MAGIC_SIZE, TextFile, open_decompressed
from fieldwise.errors import DataError
from fieldwise.kernels.parsing.cells import INTEGER
from fieldwise.locations.paths import PathOrUrl

N_CLASSES = 2  # A row has a score, or a probability for each class.
_IN_MEMORY_NAME = "`against_scores`"
_NUMBER_ARRAY_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*(\[\s*){1,2}([-\d\"]|null|NaN|Infinity)")
_TAGGED_SCORE_PATTERN = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)? +\S+")  # Of Vowpal Wabbit.


def _as_table(scores: Any, name: str) -> Any:
    """Convert a Series, or any array of one dimension, to a table. Pass other data on."""
    if get_library_name(scores) in ("pandas", "polars") and hasattr(type(scores), "dtype"):
        return {SCORE_COLUMN: scores}
    is_array = hasattr(type(scores), "__array__") or is_in_memory(scores)
    if is_table(scores) or hasattr(scores, "collect") or not is_array:
        return scores
    try:
        array = np.asanyarray(scores)
    except ValueError:  # Lists of different lengths, which are reported with their row.
        return {SCORE_COLUMN: scores}
    if array.ndim not in (1, 2):
        raise DataError(
            f"{name} is a {type(scores).__name__} with {array.ndim} dimensions. "
            "Give one score for each row, as an array, a Series, a frame or a path."
        )
    return {SCORE_COLUMN: array} if array.ndim == 1 else array


def _load_numpy_file(file: DataFile) -> Source:
    with open_decompressed(file.path, file.name) as stream:
        try:
            array = np.load(stream, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise DataError(
                f"Cannot read {file.name}: {error}. Save an array of numbers."
            ) from None
    return open_source(_as_table(array, file.name), file.name)


def _adapt_files(source: FileSource) -> Source:
    """Also accept one file with a bare array, in JSON or NumPy format, which is not a table."""
    file, *other_files = source.files
    with open_decompressed(file.path, file.name) as stream:
        head = stream.read(MAGIC_SIZE)
    if head.startswith(MAGIC_PREFIX) and not other_files:
        return _load_numpy_file(file)
    if _NUMBER_ARRAY_PATTERN.match(head) and not other_files:
        chunks = iter_array_chunks(TextFile(file.path, file.name, source.options))
        return StreamSource(({SCORE_COLUMN: chunk} for chunk in chunks), file.name, first_row=1)
    # JSON has no layout to correct, and its first batch costs a pass over the file.
    return source if head.startswith((b"{", b"[")) else _correct_text_layout(source)


def _has_numbered_header(batch: Batch) -> bool:
    """Whether the first row is the `0`, `,0` or `0,1` that pandas writes above unnamed floats."""
    columns = list(map(batch.read_column_at, range(len(batch.names))))
    if len(batch) < 2 or not all(isinstance(cells, TextCells) for cells in columns):
        return False
    names = [cells.take(slice(1)).to_strings()[0] for cells in columns]
    n_index_levels = names.count("")
    return (
        n_index_levels < len(names)
        and names[n_index_levels:] == list(map(str, range(len(names) - n_index_levels)))
        and not any(
            INTEGER in batch.read_scalars(name).parse_numbers()[0][1:]
            for name in batch.names[n_index_levels:]
        )
    )


def _correct_text_layout(source: FileSource) -> FileSource:
    """Set the options that detection cannot infer without knowing that the cells are scores."""
    batch = next(map_batches(lambda batch: batch, source, threads=1), None)
    if batch is None or batch.line_unit != "line" or source.options.header is not None:
        return source
    source = copy(source)
    if not batch.has_header and _has_numbered_header(batch):
        source.options = replace(source.options, header=True)
    elif len(batch.names) == 1 and len(batch):
        first_cells = [*batch.names, *batch.read_column_at(0).take(slice(1)).to_strings()]
        if any(map(_TAGGED_SCORE_PATTERN.fullmatch, first_cells)):
            source.options = replace(source.options, header=False, separator=" ")
    return source


def open_score_files(paths: PathOrUrl | list[str]) -> FileSource:
    """The options for reading the data do not apply, because another tool wrote these files."""
    try:
        return FileSource(paths)
    except DataError as error:
        raise DataError(f"{error} For a column of the data, use `against_column`.") from None


def open_scores(scores: Any, column: str | None) -> Source:
    """Convert an array, a Series, or any data that a model can score, to a source."""
    is_one_path = isinstance(scores, (str, PathLike))
    scores = open_score_files(scores) if is_one_path else _as_table(scores, _IN_MEMORY_NAME)
    source = open_source(scores, _IN_MEMORY_NAME)
    if not isinstance(source, FileSource):
        return source
    return _adapt_files(expect_columns(source, [SCORE_COLUMN if column is None else column]))


def _explode_single_row(batch: Batch) -> Batch:
    """Convert one row with a long list, as in `{"predictions": [...]}`, to a row for each item."""
    if len(batch) != 1:
        return batch
    lists = {
        name: cells.items
        for name in batch.names
        if isinstance(cells := batch.read_column(name), ListCells) and len(cells.items) > N_CLASSES
    }
    if len(lengths := set(map(len, lists.values()))) != 1:
        return batch
    columns = list(lists.values())
    item_numbers = np.arange(lengths.pop()) + 1
    return Batch(batch.origin, list(lists), columns.__getitem__, item_numbers, line_unit="item")


class RowCursor:
    """Reads any number of rows of a source at a time. It holds the first batch and one more."""

    def __init__(self, source: Source) -> None:
        self.name = source.name
        self._batches = self._iter_batches(source)
        self._batch = next(self._batches, None)
        if self._batch is None:
            raise DataError(f"{self.name} has no scores. Check the step that wrote it.")
        self.first_batch = self._batch
        self._n_used_rows = 0  # Of `_batch`.
        self._n_read_rows = 0

    @staticmethod
    def _iter_batches(source: Source) -> Iterator[Batch]:
        batches = filter(len, map_batches(lambda batch: batch, source, threads=1))
        for index, batch in enumerate(batches):
            # Each column is converted once, however many slices are taken of it.
            batch = replace(batch, read_column_at=cache(batch.read_column_at))
            yield batch if index else _explode_single_row(batch)

    def read_rows(self, n_rows: int) -> Iterator[tuple[slice, Batch]]:
        """Yield parts of the next `n_rows` rows, or of all that remain, each with its slice."""
        start = 0
        while start < n_rows and self._batch is not None:
            length = min(n_rows - start, len(self._batch) - self._n_used_rows)
            part = self._batch.take(self._n_used_rows + np.arange(length))
            yield slice(start, start + length), part
            start += length
            self._n_read_rows += length
            self._n_used_rows += length
            if self._n_used_rows == len(self._batch):
                self._batch, self._n_used_rows = next(self._batches, None), 0

    def count_rows(self) -> int:
        """Read to the end, and return the number of all rows."""
        n_unused_rows = 0 if self._batch is None else len(self._batch) - self._n_used_rows
        return self._n_read_rows + n_unused_rows + sum(map(len, self._batches))
