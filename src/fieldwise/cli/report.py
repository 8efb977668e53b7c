"""The `report` command."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fieldwise.cli.baseline_options import BaselineFlags, add_baseline_options
from fieldwise.cli.evaluate import GroupOption, ItemsOption, check_item_options
from fieldwise.cli.options import (
    DataArgument,
    LabelOption,
    LocationValue,
    ModelArgument,
    ThreadsOption,
    WeightOption,
    WhereOption,
    add_read_options,
    check_output_path,
    create_path_option,
    list_source_paths,
)
from fieldwise.cli.ranking_options import RankingOptions, add_ranking_options, open_optional_source
from fieldwise.locations.paths import parse_location

if TYPE_CHECKING:
    from fieldwise.data.readers.files import FileSource
    from fieldwise.data.readers.text import ReadOptions

DEFAULT_OUTPUT = Path("report.html")


def _format_default_title(model_file: LocationValue, source: "FileSource") -> str:
    first_name, *other_names = (parse_location(file.name).name for file in source.files)
    title = f"{model_file.name} on {first_name}"
    return f"{title} and {len(other_names):,} more" if other_names else title


@add_read_options
@add_ranking_options
@add_baseline_options
def create_report(
    model_file: ModelArgument,
    data: DataArgument,
    output: Annotated[
        LocationValue, create_path_option("--output", "-o", help="The HTML file.")
    ] = DEFAULT_OUTPUT,
    title: Annotated[
        str | None, Option(help="Default: the names of the model and the data.")
    ] = None,
    show_ids: Annotated[
        bool, Option("--show-ids", help="Also show the commonest values of id-like columns.")
    ] = False,
    label: LabelOption = None,
    weight: WeightOption = None,
    group: GroupOption = None,
    items: ItemsOption = None,
    threads: ThreadsOption = None,
    where: WhereOption = None,
    *,
    baseline: BaselineFlags,
    ranking: RankingOptions,
    read_options: "ReadOptions",
) -> None:
    """Write an HTML report on a model's performance on held-out rows."""
    from fieldwise.data.readers.files import FileSource
    from fieldwise.model.model import load
    from fieldwise.progress import report_compilation
    from fieldwise.report import write_report

    check_item_options(
        items, ranking, {"--weight": weight, "--group": group, **baseline.score_flags}
    )
    model = load(model_file)
    data_options = replace(read_options, label=label or model.target.column)
    source = FileSource(data, data_options, where)
    item_source = open_optional_source(items, read_options)
    exclusions = ranking.open_exclusions(read_options)
    baseline_arguments = baseline.open_arguments()
    score_source = baseline_arguments["against_scores"]
    input_paths = list_source_paths(source, item_source, exclusions, score_source)
    check_output_path(output, model_file, baseline.model_file or model_file, *input_paths)
    title = title or _format_default_title(model_file, source)
    with report_compilation():
        write_report(
            model,
            source,
            output,
            title=title,
            label=label,
            weight=weight,
            group=group,
            k=ranking.k,
            items=model.catalogue(item_source, ranking.item_id) if item_source else None,
            exclude=exclusions,
            context_id=ranking.context_id,
            n_jobs=threads,
            show_ids=show_ids,
            **baseline_arguments,
        )
    print(f"Wrote {output}")
