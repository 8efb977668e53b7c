"""The `compare` command."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fieldwise.cli.options import (
    DataArgument,
    JsonOption,
    ThreadsOption,
    ValidWhereOption,
    WhereOption,
    add_read_options,
    add_spec_options,
    open_validation_files,
)

if TYPE_CHECKING:
    from fieldwise.data.readers.text import ReadOptions
    from fieldwise.data.spec import DataSpec


@add_read_options
@add_spec_options
def compare_models(
    data: DataArgument,
    valid: Annotated[
        list[str] | None, Option(help="Rows to compare on. Default: a held-out fifth of DATA.")
    ] = None,
    valid_where: ValidWhereOption = None,
    seed: Annotated[int, Option(help="The same seed gives the same table.")] = 0,
    as_json: JsonOption = False,
    threads: ThreadsOption = None,
    where: WhereOption = None,
    *,
    spec: "DataSpec",
    read_options: "ReadOptions",
) -> None:
    """Train linear, Poly2, FM and FFM models, and compare their metrics."""
    from fieldwise.data.readers.files import FileSource
    from fieldwise.progress import format_table, open_observer
    from fieldwise.training.comparison import compare_families
    from fieldwise.training.settings import Settings

    read_options = replace(read_options, label=spec.label)
    training_source = FileSource(data, read_options, where)
    test_source = open_validation_files(valid, read_options, valid_where)
    with open_observer(verbose=None) as observer:
        settings = Settings(seed=seed, threads=threads)
        results = compare_families(training_source, test_source, spec, settings, observer=observer)
    print(json.dumps(results) if as_json else format_table(results))
