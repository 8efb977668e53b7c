"""The `recommend` command."""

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
    ExcludeColumnOption,
    FilterOption,
    ItemsOption,
    RankingOptions,
    TableOutputOption,
    add_ranking_options,
    open_optional_source,
    parse_filter,
    warn_if_empty,
)

if TYPE_CHECKING:
    from fieldwise.data.readers.text import ReadOptions


@add_read_options
@add_ranking_options
def recommend_items(
    model_file: ModelArgument,
    contexts: Annotated[
        list[str], Argument(metavar="CONTEXTS", help="A row for each list; - is standard input.")
    ],
    items: ItemsOption,
    output: TableOutputOption = None,
    candidates: Annotated[
        list[str] | None,
        Option(help="Rank only these: a table of item ids, alone or with request or context ids."),
    ] = None,
    conditions: FilterOption = None,
    exclude_columns: ExcludeColumnOption = None,
    request_id: Annotated[
        str | None, Option(help="A column that tells the requests of one context id apart.")
    ] = None,
    where: WhereOption = None,
    *,
    ranking: RankingOptions,
    read_options: "ReadOptions",
) -> None:
    """List the top-k items for each context."""
    from fieldwise.cli.table_writer import write_table
    from fieldwise.data.readers.files import FileSource, expose_outer_keys
    from fieldwise.model.model import load
    from fieldwise.progress import report_compilation

    item_filter = parse_filter(conditions)
    model = load(model_file)
    context_source = expose_outer_keys(FileSource(contexts, read_options, where))
    with report_compilation():
        exclusions = ranking.open_exclusions(read_options)
        candidate_source = open_optional_source(candidates, read_options)
        item_source = FileSource(items, read_options)
        catalogue = model.catalogue(item_source, ranking.item_id)
        if output:
            input_paths = list_source_paths(
                context_source, item_source, exclusions, candidate_source
            )
            check_output_path(output, model_file, *input_paths)
        frames = catalogue.iter_result_frames(
            context_source,
            k=ranking.k,
            exclude=exclusions,
            context_id=ranking.context_id,
            request_id=request_id,
            candidates=candidate_source,
            filter=item_filter,
            exclude_columns=exclude_columns,
        )
        write_table(warn_if_empty(frames), output, permissions_source=model_file)
