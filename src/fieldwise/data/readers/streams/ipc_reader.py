"""Read Arrow IPC files (Feather) and saved IPC streams, one record batch at a time."""

from collections.abc import Iterator
from typing import Any

from fieldwise.data.base.batch import BatchLoader
from fieldwise.data.base.names import format_index_level_name
from fieldwise.data.readers.input_file import InputFile
from fieldwise.data.readers.streams.source import StreamSource
from fieldwise.errors import DataError

_FILE_MAGIC = b"ARROW1\0\0"
_STREAM_MAGIC = b"\xff\xff\xff\xff"  # The continuation marker that starts every message.
_PANDAS_INDEX_COLUMN = format_index_level_name(0)


def try_read_ipc(file: InputFile) -> Iterator[BatchLoader] | None:
    if not file.magic.startswith((_FILE_MAGIC, _STREAM_MAGIC)):
        return None
    source = StreamSource(_iter_record_batches(file), file.name, first_row=1, has_one_schema=True)
    return source.iter_batch_loaders()


def _iter_record_batches(file: InputFile) -> Iterator[Any]:
    import pyarrow as pa

    options = pa.ipc.IpcReadOptions(use_threads=False)
    with file.path.open("rb") as stream:
        try:
            if file.magic.startswith(_FILE_MAGIC):
                reader = pa.ipc.open_file(stream, options=options)
                record_batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                record_batches = reader = pa.ipc.open_stream(stream, options=options)
            names = reader.schema.names
            indices = [index for index, name in enumerate(names) if name != _PANDAS_INDEX_COLUMN]
            has_batches = False
            for record_batch in record_batches:
                record_batch.validate(full=True)  # Kernels trust its offsets and indices.
                has_batches = True
                yield record_batch.select(indices)
            if not has_batches:
                yield reader.schema.empty_table().select(indices)
        # A corrupt length can ask for any amount of memory.
        except (pa.ArrowException, OSError, ValueError, MemoryError) as error:
            if isinstance(error, OSError) and error.errno:  # pyarrow sets none for invalid content.
                raise
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            raise DataError(
                f"{file.name} is a corrupt or truncated Arrow file ({cause}). Write it again."
            ) from None
