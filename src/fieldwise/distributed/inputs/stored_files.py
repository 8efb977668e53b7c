"""Read files once, on Ray tasks, into packed batches in the object store.

Ray spills those to disk when memory is short, and repeats a task if its node is lost.
"""

import pickle
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray

from fieldwise.data.base.batch import Batch, BatchLoader, Source, map_batches
from fieldwise.data.caching.batches import pack_batch
from fieldwise.data.readers.files import FileSource, expose_outer_keys, limit_read_ahead
from fieldwise.data.readers.streams.late_columns import ColumnUnion
from fieldwise.distributed.inputs.shards import split_files
from fieldwise.errors import FieldwiseError


class ReadRequest(NamedTuple):
    threads: int = 1  # Of each task.
    unused_columns: Collection[str] = ()  # As for `CachedSource`.
    keeps_records: bool = False  # As for `CachedSource`.
    includes_outer_keys: bool = False  # See `expose_outer_keys`.
    # Gets the first batch that has rows, unless it may lack columns. An invalid option then fails
    # before the rest is read.
    check_first_batch: Callable[[Batch], object] = len
    on_rows: Callable[[int], None] = lambda row_count: None


def _serialize_batch(batch: Batch, unused_columns: Collection[str], keeps_records: bool) -> bytes:
    """The arrays of a pickle are writable, which kernels need, unlike those in the store."""
    field_names: dict[int, str] = {}
    packed = pack_batch(batch, field_names, unused_columns, keeps_records)
    return pickle.dumps((packed, field_names), pickle.HIGHEST_PROTOCOL)


def _deserialize_batch(payload: bytes) -> Batch:
    packed, field_names = pickle.loads(payload)
    return packed.unpack(field_names)


def _read_shard(
    shard: Source, threads: int, unused_columns: Collection[str], keeps_records: bool
) -> Iterator[Any]:
    """Yield, for each batch, its row count and a copy without rows, and then the batch itself.

    A `FieldwiseError` takes the place of the former, as Ray adds a traceback to one that is raised.
    """

    def serialize_batch(batch: Batch) -> tuple[Any, bytes]:
        header = _serialize_batch(batch.take(np.arange(0)), batch.names, keeps_records=False)
        return (len(batch), header), _serialize_batch(batch, unused_columns, keeps_records)

    try:
        for summary, payload in map_batches(serialize_batch, shard, threads):
            yield summary
            yield payload
    except FieldwiseError as error:
        yield [error]


@dataclass(frozen=True, eq=False)
class StoredSource:
    name: str
    batch_refs: list[Any]
    union: ColumnUnion  # Of all shards.

    def iter_batch_loaders(self) -> Iterator[BatchLoader]:
        return (partial(self._load_batch, batch_ref) for batch_ref in self.batch_refs)

    def _load_batch(self, batch_ref: Any) -> Batch:
        return self.union.fill_batch(_deserialize_batch(ray.get(batch_ref)))


def store_files(
    source: FileSource, n_shards: int, request: ReadRequest
) -> tuple[Source, list[Source]]:
    """Return the rows of all shards, and those of each."""
    source = limit_read_ahead(expose_outer_keys(source) if request.includes_outer_keys else source)
    # A task that Ray repeats must be able to start while the workers have reserved every CPU.
    task: Any = ray.remote(_read_shard).options(num_cpus=0, scheduling_strategy="SPREAD")
    options = request.threads, request.unused_columns, request.keeps_records
    generators = [task.remote(shard, *options) for shard in split_files(source, n_shards)]
    union = ColumnUnion()
    shards = [StoredSource(source.name, [], union) for _ in generators]
    row_count = 0
    try:
        for shard, generator in zip(shards, generators, strict=True):
            for summary in map(ray.get, generator):
                if isinstance(summary[0], FieldwiseError):
                    raise summary[0]
                batch_size, header = summary
                shard.batch_refs.append(next(generator))
                union.include_batch(_deserialize_batch(header))
                if batch_size and not row_count:
                    first_batch = _deserialize_batch(ray.get(shard.batch_refs[-1]))
                    if not first_batch.has_open_schema:
                        request.check_first_batch(first_batch)
                row_count += batch_size
                request.on_rows(row_count)
    except BaseException:
        for generator in generators:
            ray.cancel(generator)
        raise
    batch_refs = [batch_ref for shard in shards for batch_ref in shard.batch_refs]
    return StoredSource(source.name, batch_refs, union), list(shards)
