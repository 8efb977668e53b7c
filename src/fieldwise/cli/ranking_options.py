"""The options of the commands that rank a catalogue."""

import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from fieldwise.cli.options import LocationValue, create_option_group, create_path_option
from fieldwise.errors import FieldwiseWarning, quote_value
from fieldwise.terminal import decode_argument

if TYPE_CHECKING:
    import polars as pl

    from fieldwise.data.readers.files import FileSource
    from fieldwise.data.readers.text import ReadOptions

CONDITION_PATTERN = r"(?s)(?P<column>[^=]+?)\s*(?P<operator>[<>]=?|!=|==?)(?P<operand>.*)"

ItemsOption = Annotated[list[str], Option(help="The catalogue: a row for each item.")]
ItemIdOption = Annotated[
    str | None, Option(help="The catalogue's id column. Default: the model's, or else inferred.")
]
TableOutputOption = Annotated[
    LocationValue | None,
    create_path_option("--output", "-o", help="CSV, TSV or Parquet. Default: standard output."),
]
FilterOption = Annotated[
    list[str] | None,
    Option(
        "--filter",
        metavar="CONDITION",
        help="Keep the items that meet this, as in brand=a, 'brand!=a' or 'price<=20'. "
        "Repeat = on a column to allow several values.",
    ),
]
ExcludeColumnOption = Annotated[
    list[str] | None,
    Option("--exclude-column", help="A context column that holds item ids to exclude."),
]


def parse_filter(conditions: list[str] | None) -> dict[str, dict[str, Any]] | None:
    """Convert the values of --filter to the argument `filter` of `Model.recommend`."""
    item_filter: dict[str, dict[str, Any]] = {}
    for text in map(decode_argument, conditions or ()):
        match = re.fullmatch(CONDITION_PATTERN, text)
        if not match:
            raise BadParameter(
                f"got {quote_value(text)}; expected a column, one of = != < <= > >=, and a value. "
                "Quote < and > in a shell.",
                param_hint="--filter",
            )
        operands = item_filter.setdefault(match["column"], {})
        operator = match["operator"].replace("==", "=")
        if operator in ("=", "!="):
            operands.setdefault(operator, []).append(match["operand"])
        elif operands.setdefault(operator, match["operand"]) != match["operand"]:
            raise BadParameter(
                f"{quote_value(match['column'])} has two bounds with {operator}. Give one.",
                param_hint="--filter",
            )
    return item_filter or None


def open_optional_source(
    paths: list[str] | None, read_options: "ReadOptions"
) -> "FileSource | None":
    from fieldwise.data.readers.files import FileSource

    return FileSource(paths, read_options) if paths else None


def warn_if_empty(frames: Iterable["pl.DataFrame"]) -> Iterator["pl.DataFrame"]:
    """Yield `frames`, and then warn if none had a row."""
    row_count = 0
    for frame in frames:
        row_count += len(frame)
        yield frame
    if not row_count:
        message = "No item is left to list. Check the values in --filter, and the files' ids."
        warnings.warn(message, FieldwiseWarning, stacklevel=1)


@dataclass(frozen=True, slots=True)
class RankingOptions:
    k: Annotated[
        int, Option("-k", "--top", min=1, help="The number of items for each context.")
    ] = 10
    exclude: Annotated[
        list[str] | None, Option(help="A table of the context ids and item ids to exclude.")
    ] = None
    item_id: ItemIdOption = None
    context_id: Annotated[
        str | None,
        Option(help="The contexts' id column. Default: the model's, or the first that it uses."),
    ] = None

    def open_exclusions(self, read_options: "ReadOptions") -> "FileSource | None":
        """Return the source of the excluded pairs, or None without --exclude."""
        return open_optional_source(self.exclude, read_options)


add_ranking_options = create_option_group("ranking", RankingOptions)
