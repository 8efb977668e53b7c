"""Files, glob patterns, directories and standard input as a source of batches.

To add a file format, write a module with a `FormatReader` and list it in `_FORMAT_READERS`.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fieldwise.data.base.batch import Batch, BatchLoader, Source
from fieldwise.data.base.cells import Cells, TextCells
from fieldwise.data.readers.csv_reader import read_csv
from fieldwise.data.readers.formats.archive_reader import is_container, read_archive
from fieldwise.data.readers.formats.signatures import reject_unsupported_format
from fieldwise.data.readers.formats.vowpal_reader import try_read_vowpal
from fieldwise.data.readers.frames import FrameSource
from fieldwise.data.readers.input_file import FormatReader, InputFile
from fieldwise.data.readers.json_reader import try_read_json
from fieldwise.data.readers.libffm_reader import try_read_libffm
from fieldwise.data.readers.parquet_reader import try_read_parquet
from fieldwise.data.readers.partitions.columns import (
    ConstantColumn,
    PartitionColumns,
    load_with_columns,
)
from fieldwise.data.readers.partitions.conditions import Where
from fieldwise.data.readers.partitions.listing import (
    STDIN_PATH,
    DataFile,
    format_pattern,
    list_data_files,
)
from fieldwise.data.readers.partitions.prefetching import PREFETCH_BYTES, map_files
from fieldwise.data.readers.partitions.schemas import merge_columns
from fieldwise.data.readers.partitions.selection import select_files
from fieldwise.data.readers.streams.ipc_reader import try_read_ipc
from fieldwise.data.readers.streams.source import StreamSource, is_frame_stream
from fieldwise.data.readers.text import ReadOptions
from fieldwise.errors import DataError, EmptyFileError
from fieldwise.locations.paths import PathOrUrl
from fieldwise.locations.remote_file import RemoteFile
from fieldwise.locations.remote_path import RemotePath
from fieldwise.streams import copy_to_temporary_file, describe_failure

SourceT = TypeVar("SourceT", bound=Source)

# In order of detection. Binary formats come first, because decoding them as text raises an error.
# A file that none of these accepts is read as CSV.
_FORMAT_READERS: tuple[FormatReader, ...] = (
    try_read_parquet,
    try_read_ipc,
    try_read_json,
    try_read_vowpal,
    try_read_libffm,
)


def _read_file(file: InputFile) -> Iterator[BatchLoader]:
    reject_unsupported_format(file.magic, file.name)
    if is_container(file):
        return read_archive(file, _read_file)
    for try_read in _FORMAT_READERS:
        if (batch_loaders := try_read(file)) is not None:
            return batch_loaders
    return read_csv(file)


def _load_with_date_order(load_batch: BatchLoader, day_first: bool) -> Batch:
    """Load a batch whose text columns have `day_first` set."""
    batch = load_batch()

    def read_column_at(index: int) -> Cells:
        cells = batch.read_column_at(index)
        return replace(cells, day_first=day_first) if isinstance(cells, TextCells) else cells

    return replace(batch, read_column_at=read_column_at)


def _fetch_file(file: DataFile) -> Path | RemoteFile:
    with _report_read_errors(file.name):
        return (
            file.path.fetch_file(PREFETCH_BYTES) if isinstance(file.path, RemotePath) else file.path
        )


@contextmanager
def _report_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        failure = describe_failure(error, "Check the file")
        raise DataError(f"Cannot read {name}: {failure}") from None


class FileSource:
    """Local or remote files, whose formats are detected from their content.

    `scan_files` creates it, and it can be passed wherever a path can.

    Parameters
    ----------
    paths : str, path or a sequence of them
        Files, directories, globs or URLs. `-` is standard input.
    options : object, optional
        The `read_options` of `scan_files`.
    where : str, list of str or dict, optional
        Selects partitions, as in `scan_files`.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> clicks.write_parquet("clicks.parquet")
    >>> model.predict(fieldwise.scan_files("*.parquet")).shape
    (200,)
    """

    def __init__(
        self,
        paths: PathOrUrl | Sequence[PathOrUrl],
        options: ReadOptions | None = None,
        where: Where | None = None,
    ) -> None:
        patterns = [paths] if isinstance(paths, (str, os.PathLike, RemotePath)) else list(paths)
        self.name = ", ".join(map(format_pattern, patterns))
        self.options = options or ReadOptions()
        files = list_data_files(patterns)
        self._partition_columns = PartitionColumns(files)
        self._includes_outer_keys = False
        if where is not None:
            files = select_files(files, where, self.name)
        self._may_skip_empty_parts = len(files) > 1
        self._skips_empty_files = False
        self.awaited_columns: Sequence[str] | None = None  # As in `InputFile`.
        self.files = list(map(self._ensure_regular_file, files))
        # Filled on first use. A copy of this source shares the list.
        self._merged_columns: list[dict[str, ConstantColumn]] = []

    def _ensure_regular_file(self, file: DataFile) -> DataFile:
        """Return `file`, or a temporary copy if it is a stream, which can be read only once."""
        is_stdin = file.name == format_pattern(STDIN_PATH) and str(file.path) == STDIN_PATH
        if not is_stdin and (isinstance(file.path, RemotePath) or file.path.is_file()):
            return file
        with nullcontext(sys.stdin.buffer) if is_stdin else file.path.open("rb") as stream:
            # The copy lasts as long as any copy of this source.
            return replace(file, path=copy_to_temporary_file(stream, self._partition_columns))

    def _get_merged_columns(self) -> dict[str, ConstantColumn]:
        if not self._merged_columns:
            parts = [file for file in self.files if file.is_part]
            is_partitioned = bool(self._partition_columns.keys)
            self._merged_columns.append(
                merge_columns(parts, self._read_first_batch, is_partitioned)
            )
        return self._merged_columns[0]

    def _read_first_batch(self, file: DataFile) -> Batch | None:
        load_batch = next(self._read_data_file(file, _fetch_file(file)), None)
        return None if load_batch is None else load_batch()

    def create_subset(self, file_indices: Iterable[int]) -> "FileSource":
        """Return some of the files with the columns of all, for any working directory."""
        self._get_merged_columns()
        files = (self.files[index] for index in file_indices)
        subset = copy(self)
        subset.files = [replace(file, path=file.path.absolute()) for file in files]
        return subset

    def _read_data_file(self, file: DataFile, content: Path | RemoteFile) -> Iterator[BatchLoader]:
        with _report_read_errors(file.name):
            try:
                yield from _read_file(
                    InputFile(content, file.name, self.options, self.awaited_columns)
                )
            except EmptyFileError:
                if not (self._skips_empty_files or (file.is_part and self._may_skip_empty_parts)):
                    raise
            except DataError:
                if isinstance(content, RemoteFile) and content.error:
                    raise content.error from None
                raise

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        date_order = self.options.date_order
        merged_columns = self._get_merged_columns()
        for file, content in zip(self.files, map_files(_fetch_file, self.files), strict=True):
            partition_columns = self._partition_columns.get_columns(file, self._includes_outer_keys)
            other_columns = merged_columns if file.is_part else {}
            for load_batch in self._read_data_file(file, content):
                loader = load_batch
                if partition_columns or other_columns:
                    loader = partial(load_with_columns, loader, partition_columns, other_columns)
                if date_order:
                    loader = partial(_load_with_date_order, loader, day_first=date_order == "dmy")
                yield loader


def scan_files(
    paths: PathOrUrl | Sequence[PathOrUrl], where: Where | None = None, **read_options: Any
) -> FileSource:
    """Return files as data that can be passed wherever a path can.

    Parameters
    ----------
    paths : str, path or a sequence of them
        Files, directories, globs or URLs.
    where : str, list of str or dict, optional
        Selects `key=value` directories, and no other is opened. It is text as for `--where`, such
        as `"day>latest-7"`, or a dict such as `{"country": ["no", "fr"], "hour": {">=": 6}}`.
    **read_options
        `encoding`, `separator`, `header`, `skip_lines`, `decimal` and `date_order`, for text
        files. They mean what the command's options do.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> clicks.write_csv("clicks.txt", separator=";")
    >>> model.predict(fieldwise.scan_files("clicks.txt", separator=";")).shape
    (200,)
    """
    return FileSource(paths, ReadOptions(**read_options), where)


def skip_empty_files(source: Source) -> Source:
    """Return a source in which a file without content has no rows, instead of being an error."""
    if isinstance(source, FileSource):
        source = copy(source)
        source._skips_empty_files = True
    return source


def expose_outer_keys(source: SourceT) -> SourceT:
    """Make a column of every `key=value` directory, for data whose extra columns are ignored.

    A model of `clicks/` can then score `clicks/day=7/`.
    """
    if not isinstance(source, FileSource):
        return source
    source = copy(source)
    source._includes_outer_keys = True
    return source


def expect_columns(source: SourceT, columns: Sequence[str]) -> SourceT:
    """Take a first row of these names for a header, even if some are numbers, as in `city,2024`."""
    if not isinstance(source, FileSource):
        return source
    source = copy(source)
    source.options = replace(source.options, columns=tuple(columns))
    return source


def limit_read_ahead(source: SourceT) -> SourceT:
    """Declare that the caller needs no column of later JSON rows, except by `await_columns`.

    Otherwise, a JSON file is parsed to its end before its first batch, so that this has all keys.
    """
    if not isinstance(source, FileSource) or source.awaited_columns is not None:
        return source
    source = copy(source)
    source.awaited_columns = ()
    return source


def await_columns(source: SourceT, columns: Sequence[str]) -> SourceT:
    """Give every batch these columns, even if they first appear late in JSON or in a stream."""
    if not isinstance(source, (FileSource, StreamSource)) or source.awaited_columns is None:
        return source
    awaited_columns = tuple(dict.fromkeys([*source.awaited_columns, *columns]))
    source = copy(source)
    source.awaited_columns = awaited_columns
    return source


def is_in_memory(data: Any) -> bool:
    """Return whether `open_source` would convert `data` to a `FrameSource`."""
    return not (_is_source(data) or _is_path_input(data) or is_frame_stream(data))


def _is_source(data: Any) -> bool:
    return callable(getattr(type(data), "iter_batch_loaders", None))


def _is_path_input(data: Any) -> bool:
    first_item = data[0] if isinstance(data, list) and data else data
    return isinstance(first_item, (str, os.PathLike))


def open_source(data: Any, name: str = "The data", options: ReadOptions | None = None) -> Source:
    """Convert paths, or any input of `StreamSource` or `FrameSource`, to a `Source`.

    `options` apply to files, and messages call any other data `name`. A `Source` is unchanged.
    """
    if _is_source(data):
        return data
    if _is_path_input(data):
        return FileSource(data, options)
    return StreamSource(data, name) if is_frame_stream(data) else FrameSource(data, name=name)
