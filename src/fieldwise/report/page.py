"""Render the report's data and charts into one HTML page."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from fieldwise.data.caching.source import open_scored_source
from fieldwise.locations.paths import PathOrUrl
from fieldwise.model.model import Model
from fieldwise.model.top_k import DEFAULT_K, check_k
from fieldwise.progress import METRIC_DISPLAY_NAMES, format_printable
from fieldwise.report import charts
from fieldwise.report.report_data import (
    ReportData,
    compute_report_data,
    compute_retrieval_report_data,
)
from fieldwise.system import atomic_write, check_writable
from fieldwise.training.analysis.baselines import BaselineOptions, ScoreScale
from fieldwise.training.contrast import contrast
from fieldwise.training.evaluation import resolve_group
from fieldwise.training.retrieval import RetrievalTask, check_item_arguments
from fieldwise.version import __version__

_RANKING_METRIC_NAMES = {
    "ndcg": "NDCG",
    "mrr": "MRR",
    "map": "MAP",
    "mean_group_auc": "Mean AUC of a group",
    "grouped_auc": "Group AUC, weighted by rows",
    "recall": "Recall",
    "hit_rate": "Hit rate",
    "coverage": "Coverage",
}


def _format_metric_name(key: str) -> str:
    """Return the display name of a key such as `hit_rate@10`."""
    metric, separator, cutoff = key.partition("@")
    name = {**METRIC_DISPLAY_NAMES, **_RANKING_METRIC_NAMES}[metric]
    return name[0].upper() + name[1:] + separator + cutoff


def _format_number(value: float | None, format_spec: str) -> str:
    return "\N{EN DASH}" if value is None else format(value, format_spec)


def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader("fieldwise.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_number=_format_number, printable=format_printable, metric_name=_format_metric_name
    )
    return environment.get_template("page.html")


def _draw_charts(
    model: Model, report_data: ReportData, baseline_name: str
) -> dict[str, str | None]:
    """Return the data URI of each chart that applies, or None if it has nothing to show."""
    history = model.training.get("history", [])
    images = {
        "learning_curves": charts.draw_learning_curves(history, model.training.get("best_epoch")),
        "pair_heatmap": charts.draw_pair_heatmap(report_data.importance, model.encoder.field_names),
        "importance_bars": charts.draw_importance_bars(report_data.importance),
    }
    if report_data.ranking:
        images["ndcg_curves"] = charts.draw_ndcg_curves(report_data.ranking, baseline_name)
    if predictions := report_data.sorted_predictions:
        is_classification = model.target.loss.is_classification
        images["calibration"] = charts.draw_calibration_curve(
            predictions, report_data.other_predictions, as_percent=is_classification
        )
        if is_classification:
            images["roc_curve"] = charts.draw_roc_curve(predictions, report_data.other_predictions)
        else:
            images["residuals"] = charts.draw_residual_histogram(predictions)
    return images


def write_report(
    model: Model,
    data: Any,
    path: PathOrUrl,
    *,
    title: str = "Model report",
    label: str | None = None,
    weight: str | None = None,
    group: str | None = None,
    k: int = DEFAULT_K,
    items: Any = None,
    exclude: Any = None,
    context_id: str | None = None,
    against: Model | None = None,
    against_scores: Any = None,
    against_column: str | None = None,
    against_scale: ScoreScale | None = None,
    against_class: Any = None,
    n_jobs: int | None = None,
    show_ids: bool = False,
) -> None:
    """Write one self-contained HTML page on a model's performance and on what it has learned.

    Parameters
    ----------
    model : Model
        The model to report on.
    data : frame, path or stream
        Labeled rows or, with `items`, held-out interactions.
    path : path or URL
        The file to write.
    title : str
        The heading of the page.
    label : str, optional
        The label column. By default, that of training.
    weight : str, optional
        The column of sample weights.
    group : str, optional
        Adds the ranking metrics of `evaluate` within the groups of this column.
    k : int
        The cutoff of the ranking metrics.
    items : frame, path or Catalogue, optional
        A catalogue. The page then has the metrics of `evaluate_ranking`.
    exclude : frame or path, optional
        With `items`: the pairs of a context and an item that are not recommended.
    context_id : str, optional
        With `items`: the column that identifies a context.
    against : Model, optional
        A baseline. Adds the result of `contrast`, and the baseline's curves.
    against_scores : array, Series, frame or path, optional
        Another tool's score for each row of `data`, in order, as the baseline.
    against_column : str, optional
        The column of those scores: in `against_scores` if that is given, and else in `data`.
    against_scale : {"prediction", "raw", "rate", "rank"}, optional
        The scale of those scores, as in `evaluate`.
    against_class : optional
        The class whose probabilities those scores are. By default, the model's positive class.
    n_jobs : int, optional
        The number of threads. By default, the cores that the process may use.
    show_ids : bool
        Whether to show the values of id-like columns, and the rare values of any column.

    Examples
    --------
    >>> import fieldwise
    >>> from fieldwise.report import write_report
    >>> rows = fieldwise.datasets.make_clicks(2000, fields=3, largest=20)
    >>> write_report(fieldwise.fit(rows[:1000]), rows[1000:], "report.html")
    """
    check_writable(path)
    check_k(k)
    check_item_arguments(items, exclude, context_id, weight=weight, group=group)
    other = BaselineOptions(against, against_scores, against_column, against_scale, against_class)
    options: dict[str, Any] = {"label": label}
    if items is None:
        group = resolve_group(group, model, against or model)
        options |= {"weight": weight, "group": group, "n_jobs": n_jobs}
        report_data = compute_report_data(model, data, other, k=k, show_ids=show_ids, **options)
        differences = report_data.metrics.get("against", {})
    else:
        other.reject_scores()
        source = open_scored_source(data)
        options |= {"items": model.catalogue(items), "exclude": exclude, "context_id": context_id}
        task = RetrievalTask([model], source, **options)
        report_data = compute_retrieval_report_data(model, task, k, show_ids=show_ids)
        differences = contrast(model, against, source, k=k, **options) if against else {}
    baseline_name = "Random order" if items is None else "Most popular"
    importance_table = report_data.importance.to_frame()
    scalar_settings = {
        name: value
        for name, value in model.training.items()
        if isinstance(value, (str, int, float))
    }
    html = _load_template().render(
        title=title,
        version=__version__,
        family_title=model.scorer.family.title,
        label=label or model.target.column,
        loss=model.target.loss,
        constant_name="rate" if model.target.exposure else "guess",
        n_fields=model.encoder.n_fields,
        n_features=model.encoder.n_features,
        n_factors=model.parameters.n_factors,
        settings=scalar_settings,
        metrics=report_data.metrics,
        has_predictions=report_data.sorted_predictions is not None,
        ranking=report_data.ranking,
        group=group,
        k=k,
        baseline_name=baseline_name,
        differences=differences,
        improvement=report_data.relative_improvement,
        transforms=report_data.transforms,
        n_importance_rows=report_data.importance.n_rows,
        top_part=importance_table.row(0, named=True),
        pair_variance_fraction=report_data.importance.variance_fractions[
            model.encoder.n_fields :
        ].sum(),
        max_heatmap_fields=charts.MAX_HEATMAP_FIELDS,
        charts=_draw_charts(model, report_data, baseline_name),
    )
    with atomic_write(path, permissions_source=model.source_path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="replace")
