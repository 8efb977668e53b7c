"""Any input as sources whose rows are blocks in Ray's object store."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import ray
import ray.data

from fieldwise.data.base.batch import Batch, BatchLoader, Source
from fieldwise.data.base.derived_sources import MappedSource
from fieldwise.data.readers.files import FileSource, open_source
from fieldwise.data.readers.frames import FrameSource, get_library_name, materialize_table
from fieldwise.data.readers.streams.late_columns import ColumnUnion, mark_open_schema
from fieldwise.data.readers.streams.source import StreamSource
from fieldwise.distributed.inputs.ray_types import convert_block
from fieldwise.distributed.inputs.stored_files import ReadRequest, store_files
from fieldwise.errors import FieldwiseError


class Block(NamedTuple):
    object_ref: Any  # Of an Arrow table, a pandas or Polars frame, or a list of dicts.
    n_rows: int


class BlockSlice(NamedTuple):
    """The rows of one block from `start` up to `stop`."""

    object_ref: Any
    block_offset: int  # The index of the block's first row in the whole data, for error messages.
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class BlockSource:
    slices: list[BlockSlice]
    name: str = "The data"

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        for object_ref, block_offset, start, stop in self.slices:
            frame = convert_block(ray.get(object_ref)[start:stop])
            yield from FrameSource(frame, first_row=block_offset + start).iter_batch_loaders()


def _select_rows(blocks: list[Block], first_row: int, stop_row: int) -> BlockSource:
    """Return the rows of the concatenated `blocks` from `first_row` up to `stop_row`."""
    slices = []
    block_offset = 0
    for block in blocks:
        start = max(first_row - block_offset, 0)
        stop = min(stop_row - block_offset, block.n_rows)
        if start < stop:
            slices.append(BlockSlice(block.object_ref, block_offset, start, stop))
        block_offset += block.n_rows
    return BlockSource(slices)


def _split_blocks(blocks: list[Block], n_shards: int) -> list[Source]:
    """Split the rows into contiguous ranges, whose lengths differ by at most one."""
    n_rows = sum(block.n_rows for block in blocks)
    return [
        _select_rows(blocks, n_rows * rank // n_shards, n_rows * (rank + 1) // n_shards)
        for rank in range(n_shards)
    ]


def _materialize_blocks(dataset: ray.data.Dataset) -> list[Block]:
    # A `DeveloperAPI`, which may change in a minor release of Ray. No `PublicAPI` returns the
    # references of blocks, which let a restarted worker read its rows again without a Ray Data job.
    bundles = dataset.materialize().iter_internal_ref_bundles()
    return [
        Block(object_ref, metadata.num_rows or 0)
        for bundle in bundles
        for object_ref, metadata in zip(bundle.block_refs, bundle.metadata, strict=True)
    ]


def _store_frame(frame: Any, n_blocks: int) -> list[Block]:
    """Copy a frame into the object store, as at most `n_blocks` blocks."""
    block_rows = max((len(frame) + n_blocks - 1) // n_blocks, 1)
    chunks = (frame[start : start + block_rows] for start in range(0, len(frame), block_rows))
    return [Block(ray.put(chunk), len(chunk)) for chunk in chunks]


def _count_rows(frame: Any) -> int:
    if isinstance(frame, Mapping):  # A block must allow slicing by row.
        raise FieldwiseError("Workers cannot read a dict of columns. Yield frames instead.")
    return len(frame)


def _fill_columns(union: ColumnUnion, batch: Batch) -> Batch:
    return union.fill_batch(mark_open_schema(batch))


def _store_stream(stream: StreamSource) -> tuple[list[Block], ColumnUnion]:
    blocks = []
    union = ColumnUnion()
    for frame in stream.iter_frames():
        blocks.append(Block(ray.put(frame), _count_rows(frame)))
        union.include_batch(mark_open_schema(FrameSource(frame).read_batch(0, 0)))
    return blocks, union


def shard_data(
    data: Any, n_shards: int, request: ReadRequest | None = None
) -> tuple[Source, list[Source]]:
    """Read `data` into the object store. Return it as one source and as `n_shards` shards."""
    union = None
    if isinstance(data, ray.data.Dataset):
        blocks = _materialize_blocks(data)
    elif get_library_name(data) in ("pandas", "polars"):
        blocks = _store_frame(materialize_table(data), n_shards)
    elif isinstance(source := open_source(data), FileSource):
        return store_files(source, n_shards, request or ReadRequest())
    elif isinstance(source, StreamSource):
        blocks, union = _store_stream(source)
    else:
        raise FieldwiseError(
            f"Workers cannot read data of type {type(data).__name__}. "
            "Pass paths, a pandas or Polars frame, a stream, or a Ray dataset."
        )
    sources = [*_split_blocks(blocks, 1), *_split_blocks(blocks, n_shards)]
    if union is not None:
        sources = [MappedSource(source, partial(_fill_columns, union)) for source in sources]
    return sources[0], sources[1:]
