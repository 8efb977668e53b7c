"""Format the `segments` of an evaluation as a table that fits a terminal."""

from fieldwise.data.base.batch import make_unique_name
from fieldwise.progress import format_printable, format_table
from fieldwise.training.metrics import Record

MAX_COMPLETE_TABLE_ROWS = 32  # The days of a month, and the missing value.
MAX_TRUNCATED_TABLE_ROWS = 20  # With the overall metrics, about one screen.
MAX_NAME_LENGTH = 40  # Keeps one long value from widening every line.


def _format_name(name: str | None) -> str | None:
    is_too_long = name is not None and len(name) > MAX_NAME_LENGTH
    return f"{name:.{MAX_NAME_LENGTH}}..." if is_too_long else name


def _get_verdict(segment: Record) -> str:
    """Return the verdict on the first metric, if its interval is reliable."""
    result: Record = next(iter(segment["against"].values()), {})
    return result["verdict"] if result.get("enough_rows") else "too few rows"


def _build_comparison_cells(segment: Record) -> Record:
    """Return the verdict, the first metric with its interval, and any AUC and NDCG."""
    cells = {"rows": segment["rows"], "verdict": _get_verdict(segment)}
    for index, (metric, result) in enumerate(segment["against"].items()):
        if index == 0:
            cells[metric] = result["model"]
            cells |= {key: result[key] for key in ("other", "difference", "low", "high")}
        elif metric == "auc" or metric.startswith("ndcg@"):
            cells |= {metric: result["model"], f"other_{metric}": result["other"]}
    return cells


def _build_table_row(segment: Record) -> Record:
    metrics = dict(segment)
    name = metrics.pop("segment")
    if "against" in metrics:
        metrics = _build_comparison_cells(segment)
    row: Record = {}
    for key, text in name.items() if isinstance(name, dict) else [("segment", name)]:
        row[make_unique_name(format_printable(key), metrics | row)] = _format_name(text)
    return row | metrics


def _describe_omitted(segments: list[Record]) -> str:
    n_rows = sum(segment["rows"] for segment in segments)
    text = f"... and {len(segments):,} smaller segments with {n_rows:,} rows"
    if "against" in segments[0]:
        n_worse = sum(_get_verdict(segment) == "worse" for segment in segments)
        text += f", in {n_worse:,} of which the model is worse"
    return f"{text}. --json lists them all."


def format_segments(segments: list[Record]) -> str:
    """Of too many `segments`, show the largest, in their order, and count the others."""
    shown, omitted = segments, []
    if len(segments) > MAX_COMPLETE_TABLE_ROWS:
        order = sorted(range(len(segments)), key=lambda index: -segments[index]["rows"])
        shown = [segments[index] for index in sorted(order[:MAX_TRUNCATED_TABLE_ROWS])]
        omitted = [segments[index] for index in order[MAX_TRUNCATED_TABLE_ROWS:]]
    table = format_table(list(map(_build_table_row, shown)))
    return f"{table}\n{_describe_omitted(omitted)}" if omitted else table
