"""Read the files of an archive as the parts of one table, like those of a directory."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, cast

from fieldwise.data.base.batch import Batch, BatchLoader, format_names, normalize_name
from fieldwise.data.readers.compression import find_decompressor
from fieldwise.data.readers.formats.signatures import is_columnar, is_tar, is_zip
from fieldwise.data.readers.input_file import InputFile
from fieldwise.data.readers.partitions.columns import PartitionColumns, load_with_columns
from fieldwise.data.readers.partitions.keys import parse_partition
from fieldwise.data.readers.partitions.listing import DataFile, compute_sort_key
from fieldwise.data.readers.partitions.schemas import merge_columns
from fieldwise.data.readers.text import MAGIC_SIZE, open_decompressed
from fieldwise.errors import DataError, EmptyFileError

if TYPE_CHECKING:
    from fieldwise.data.readers.formats.extraction import ArchiveMember

FileReader = Callable[[InputFile], Iterator[BatchLoader]]

# What differs between the names of the parts of one table: partition values, numbers and UUIDs.
_PART_ID_PATTERN = re.compile(r"=[^/]*(?=/)|[0-9a-f]{8}-[-0-9a-f]{27}|\d+")
_SPLIT_PATTERN = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")


def is_container(file: InputFile) -> bool:
    """Whether `file` needs extraction. Compressed text does not: it is read as a stream."""
    if is_zip(file.magic) or is_tar(file.magic):
        return True
    if find_decompressor(file.magic) is None:
        return False
    with open_decompressed(file.path, file.name) as stream:
        magic = stream.read(MAGIC_SIZE)
    return is_zip(magic) or is_tar(magic) or is_columnar(magic) or bool(find_decompressor(magic))


def _describe_member(member: "ArchiveMember", archive_name: str) -> DataFile:
    name = f"{archive_name}/{member.name}" if member.name else archive_name
    partition = parse_partition(PurePosixPath(member.name).parts[:-1])
    return DataFile(cast(Any, member), name, partition, tuple(partition), is_part=True)


def read_archive(file: InputFile, read_file: FileReader) -> Iterator[BatchLoader]:
    from fieldwise.data.readers.formats.extraction import extract_members

    with file.path.open("rb") as stream:
        members = extract_members(stream, file.name)
    if not members:
        raise DataError(f"{file.name} is an archive with no data file. Check its contents.")
    parts = sorted((_describe_member(m, file.name) for m in members), key=compute_sort_key)

    def read_part(part: DataFile) -> Iterator[BatchLoader]:
        with suppress(*[EmptyFileError] * (len(parts) > 1)):
            member = cast(Any, part.path)
            yield from read_file(InputFile(member, part.name, file.options, file.awaited_columns))

    def read_first_batch(part: DataFile) -> Batch | None:
        load_batch = next(read_part(part), None)
        return None if load_batch is None else load_batch()

    partition_columns = PartitionColumns(parts)
    if not all(part.partition for part in parts):
        _check_single_table(file, parts, read_first_batch)
    other_columns = merge_columns(parts, read_first_batch, bool(partition_columns.keys))
    for part in parts:
        columns = partition_columns.get_columns(part, includes_outer=False)
        for load_batch in read_part(part):
            yield partial(load_with_columns, load_batch, columns, other_columns)


def _check_single_table(
    file: InputFile, parts: Sequence[DataFile], read_first_batch: Callable[[DataFile], Batch | None]
) -> None:
    """Parts with unlike names must have the same columns, and not be training and test rows."""
    examples = {_PART_ID_PATTERN.sub("", part.path.as_posix()): part for part in reversed(parts)}
    if len(examples) == 1:
        return
    splits = {tuple(_SPLIT_PATTERN.findall(name.lower())) for name in examples}
    if len(splits) == 1:
        batches = (read_first_batch(part) for part in examples.values())
        with suppress(DataError):  # A member that is no table is another reason to select one.
            name_sets = {frozenset(map(normalize_name, b.names)) for b in batches if b is not None}
            if len(name_sets) <= 1:
                return
    names = sorted(part.path.as_posix() for part in examples.values())
    url = f"{'zip' if is_zip(file.magic) else 'tar'}://{names[-1]}::{file.name}"
    raise DataError(
        f"{file.name} holds different tables: {format_names(names)}. Extract the one to read, or "
        f"select it with a path such as {url}."
    )
