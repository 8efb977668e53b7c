"""The `evaluate` command."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import BadParameter, Exit, Option

from fieldwise.cli.baseline_options import BaselineFlags, add_baseline_options
from fieldwise.cli.options import (
    DataArgument,
    JsonOption,
    LabelOption,
    ModelArgument,
    ThreadsOption,
    WeightOption,
    WhereOption,
    add_read_options,
)
from fieldwise.cli.ranking_options import RankingOptions, add_ranking_options

if TYPE_CHECKING:
    from fieldwise.data.readers.text import ReadOptions

Requirement = Literal["better", "not-worse"]
EXIT_GATE_FAILED = 3  # Status 1 is a runtime error, and 2 a usage error.

GroupOption = Annotated[
    str | None,
    Option(help="Add ranking metrics within this column's groups. Default: a ranker's own."),
]
ItemsOption = Annotated[
    list[str] | None, Option(help="A catalogue: measure each context's top k items instead.")
]


def check_item_options(
    items: list[str] | None, ranking: RankingOptions, row_options: dict[str, object]
) -> None:
    """Raise a usage error unless --items is given as needed. `row_options`, by flag, exclude it."""
    for flag, value in row_options.items():
        if items and value:
            raise BadParameter(f"it cannot be combined with {flag}.", param_hint="--items")
    if not items and (ranking.exclude or ranking.item_id or ranking.context_id):
        raise BadParameter(
            "it is required by --exclude, --item-id and --context-id.", param_hint="--items"
        )


def _format_results(metrics: dict[str, Any]) -> str:
    """Format the overall metrics, then the tables of --items, --by and --against."""
    from fieldwise.cli.segment_table import format_segments
    from fieldwise.progress import format_key_values, format_printable, format_table

    overall = dict(metrics)
    overall.pop("baseline_warnings", None)  # They are on standard error.
    baseline_note = ""
    if description := overall.pop("baseline", None):
        baseline_note = f"Against {format_printable(description)}:\n"
    segments = overall.pop("segments", [])
    differences = [{"metric": name, **row} for name, row in overall.pop("against", {}).items()]
    list_metrics = []
    if baseline := dict(overall.pop("most_popular", None) or {}):
        overall["popularity"] = baseline.pop("source")
        list_metrics = [
            {"metric": name, "model": overall.pop(name), "most_popular": value}
            for name, value in baseline.items()
        ]
    tables = format_table(list_metrics), format_segments(segments)
    comparison = baseline_note + format_table(differences)
    return "\n\n".join(filter(None, [format_key_values(overall), *tables, comparison]))


def _find_gate_failure(results: dict[str, Any], requirement: Requirement) -> str | None:
    """Return the reason why `results`, from `contrast`, fail `requirement`, or None."""
    from fieldwise.training.analysis.paired_metrics import (
        MIN_RELIABLE_CLASS_EVENTS,
        MIN_RELIABLE_EVENTS,
    )
    from fieldwise.training.differences import MIN_RELIABLE_GROUPS

    metric, result = next(iter(results.items()))
    is_ndcg = metric.startswith("ndcg@")
    if not result["enough_rows"]:
        minimum = (
            f"{MIN_RELIABLE_GROUPS} groups or context ids where either model's {metric} is above 0"
            if is_ndcg
            else f"{MIN_RELIABLE_EVENTS} rows, {MIN_RELIABLE_CLASS_EVENTS} of any class, and with "
            f"--group {MIN_RELIABLE_GROUPS} groups"
        )
        return f"there are too few rows to tell. Give at least {minimum}"
    if requirement == "better":
        return None if result["verdict"] == "better" else f"its {metric} is {result['verdict']}"
    if result["not_worse"]:
        return None
    low, high = result["low"], result["high"]
    min_deterioration, max_deterioration = (-high, -low) if is_ndcg else (low, high)
    if min_deterioration > result["margin"]:
        return f"its {metric} is worse by more than the margin of {result['margin']:.3g}"
    return (
        f"its {metric} may be worse by {max_deterioration:.3g}, and the margin is "
        f"{result['margin']:.3g}. There are too few rows to tell: give more, or raise --margin"
    )


@add_read_options
@add_ranking_options
@add_baseline_options
def evaluate_model(
    model_file: ModelArgument,
    data: DataArgument,
    label: LabelOption = None,
    weight: WeightOption = None,
    group: GroupOption = None,
    by: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="Also report the metrics of each segment, as in device, device,country, "
            "time.hour, time.weekday, time.day, price.bins=5, age.edges=18/65 or user.seen.",
        ),
    ] = None,
    confidence: Annotated[float, Option(help="The level of a baseline's intervals.")] = 0.95,
    require: Annotated[
        Requirement | None,
        Option(help=f"The required verdict on the loss or NDCG; else, status {EXIT_GATE_FAILED}."),
    ] = None,
    margin: Annotated[
        float | None,
        Option(help="For not-worse: the tolerated relative deterioration. Default: 0.01."),
    ] = None,
    items: ItemsOption = None,
    as_json: JsonOption = False,
    threads: ThreadsOption = None,
    where: WhereOption = None,
    *,
    baseline: BaselineFlags,
    ranking: RankingOptions,
    read_options: "ReadOptions",
) -> None:
    """Compute a model's metrics on labeled rows."""
    from fieldwise.data.readers.files import FileSource, expose_outer_keys
    from fieldwise.model.model import load
    from fieldwise.progress import print_status, report_compilation
    from fieldwise.training.contrast import contrast
    from fieldwise.training.differences import DEFAULT_MARGIN
    from fieldwise.training.evaluation import evaluate
    from fieldwise.training.retrieval import evaluate_ranking

    for flag, value in ("--require", require), ("--margin", margin):
        if value is not None and not baseline.is_given:
            raise BadParameter(
                "it requires a baseline. Pass --against or --against-scores.", param_hint=flag
            )
    row_options = {"--weight": weight, "--group": group, "--by": by, **baseline.score_flags}
    check_item_options(items, ranking, row_options)

    model = load(model_file)
    data_options = replace(
        read_options,
        label=label or model.target.column,
        columns=tuple(model.encoder.training_columns),
    )
    source = expose_outer_keys(FileSource(data, data_options, where))
    baseline_arguments = baseline.open_arguments()
    margin = DEFAULT_MARGIN if margin is None else margin
    test_options: dict[str, Any] = {"confidence": confidence, "margin": margin}
    options: dict[str, Any] = {"label": label, "k": ranking.k}
    with report_compilation():
        if items:
            options["items"] = model.catalogue(FileSource(items, read_options), ranking.item_id)
            options["exclude"] = ranking.open_exclusions(read_options)
            options["context_id"] = ranking.context_id
            metrics = evaluate_ranking(model, source, **options)
            if other := baseline_arguments["against"]:
                metrics["against"] = contrast(model, other, source, **options, **test_options)
        else:
            options |= {"weight": weight, "group": group, "by": by, "n_jobs": threads}
            metrics = evaluate(model, source, **options, **test_options, **baseline_arguments)
    print(json.dumps(metrics) if as_json else _format_results(metrics))

    if require and (reason := _find_gate_failure(metrics["against"], require)):
        baseline_name = metrics.get("baseline", baseline.model_file)
        print_status(f"{model_file} fails the gate: compared with {baseline_name}, {reason}.")
        raise Exit(EXIT_GATE_FAILED)
