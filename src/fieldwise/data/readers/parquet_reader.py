"""Detect Parquet files. `parquet_columns` reads them."""

from collections.abc import Iterator

from fieldwise.data.base.batch import BatchLoader
from fieldwise.data.readers.formats.signatures import is_parquet
from fieldwise.data.readers.input_file import InputFile


def try_read_parquet(file: InputFile) -> Iterator[BatchLoader] | None:
    return _iter_batch_loaders(file) if is_parquet(file.magic) else None


def _iter_batch_loaders(file: InputFile) -> Iterator[BatchLoader]:
    from fieldwise.data.readers.parquet_columns import iter_parquet_loaders

    return iter_parquet_loaders(file.path.open("rb"), file.name)
