"""Parse `key=value` directories, as Hive defined them and Spark, Arrow and DuckDB write them."""

from collections.abc import Iterable
from urllib.parse import unquote_to_bytes

from fieldwise.data.base.unicode import normalize_unicode

Partition = dict[str, str | None]  # The value of each key. None is null.

_NULL_VALUES = "__HIVE_DEFAULT_PARTITION__", "NULL", ""  # Before version 2, DuckDB wrote NULL.


def is_partition_name(name: str) -> bool:
    return name.find("=") > 0


def _decode_escapes(text: str) -> str:
    """Decode percent escapes, and the UTF-8 that an ASCII locale has escaped in a file name."""
    encoded = unquote_to_bytes(text.encode(errors="surrogateescape"))
    return normalize_unicode(encoded.decode(errors="backslashreplace"))


def parse_partition(directory_names: Iterable[str]) -> Partition:
    pairs = (name.split("=", 1) for name in directory_names if is_partition_name(name))
    return {
        _decode_escapes(key): None if value in _NULL_VALUES else _decode_escapes(value)
        for key, value in pairs
    }
