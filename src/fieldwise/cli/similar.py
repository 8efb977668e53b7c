"""The `similar` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fieldwise.cli.options import (
    ModelArgument,
    WhereOption,
    add_read_options,
    check_output_path,
    list_source_paths,
)
from fieldwise.cli.ranking_options import (
    FilterOption,
    ItemIdOption,
    ItemsOption,
    TableOutputOption,
    open_optional_source,
    parse_filter,
    warn_if_empty,
)
from fieldwise.terminal import decode_argument

if TYPE_CHECKING:
    from fieldwise.data.readers.text import ReadOptions


@add_read_options
def list_similar_items(
    model_file: ModelArgument,
    query_ids: Annotated[list[str], Argument(metavar="IDS", help="An item id for each list.")],
    items: ItemsOption,
    output: TableOutputOption = None,
    k: Annotated[int, Option("-k", "--top", min=1, help="The number of items for each id.")] = 10,
    item_id: ItemIdOption = None,
    candidates: Annotated[
        list[str] | None, Option(help="A table of item ids: list only these.")
    ] = None,
    exclude: Annotated[list[str] | None, Option(help="A table of item ids to exclude.")] = None,
    conditions: FilterOption = None,
    where: WhereOption = None,
    *,
    read_options: "ReadOptions",
) -> None:
    """List the items that the model treats most like each given item."""
    from fieldwise.cli.table_writer import write_table
    from fieldwise.data.readers.files import FileSource
    from fieldwise.model.model import load
    from fieldwise.progress import report_compilation

    item_filter = parse_filter(conditions)
    query_ids = list(map(decode_argument, query_ids))
    model = load(model_file)
    item_source = FileSource(items, read_options, where)
    candidate_source = open_optional_source(candidates, read_options)
    exclusions = open_optional_source(exclude, read_options)
    if output:
        input_paths = list_source_paths(item_source, candidate_source, exclusions)
        check_output_path(output, model_file, *input_paths)
    with report_compilation():
        catalogue = model.catalogue(item_source, item_id)
        frames = catalogue.iter_similar_frames(
            query_ids, k, exclusions, candidates=candidate_source, filter=item_filter
        )
        write_table(warn_if_empty(frames), output, permissions_source=model_file)
