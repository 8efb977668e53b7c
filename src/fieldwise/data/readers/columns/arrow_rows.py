"""`ArrowRows`, the `Batch.frame` of Arrow and Parquet data. Importing it imports no library."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fieldwise.data.readers.columns.arrow_columns import ArrowColumn


@dataclass(frozen=True, slots=True, eq=False)
class ArrowRows:
    """The rows from `start` up to `stop` of Arrow columns, which may not be loaded yet."""

    columns: Sequence["ArrowColumn"]
    start: int
    stop: int
