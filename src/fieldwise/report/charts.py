"""The report's charts. Matplotlib draws each as an SVG image."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fieldwise.arrays import Float64Array
from fieldwise.model.explanation.field_values import MEMBER_SEPARATOR
from fieldwise.model.explanation.frames import PAIR_SEPARATOR, ImportanceAccumulator
from fieldwise.progress import METRIC_DISPLAY_NAMES, format_printable
from fieldwise.report.ranking_results import RankingResults
from fieldwise.report.sorted_predictions import SortedPredictions

ChartParameters = ParamSpec("ChartParameters")

BLUE = "#2457c5"
AMBER = "#d9822b"
GRAY = "#a3acba"
TEXT_COLOR = "#3d4757"
MODEL_NAME, OTHER_NAME = "Model", "Other"  # In legends, as in the table of differences.
HEATMAP_COLORS = ["#f1f5fd", "#9db9f1", BLUE, "#122c68"]

SMALL_FIGURE_INCHES = 3.7, 3.2  # Three fit across the page.
LARGE_FIGURE_INCHES = 5.6, 4.9  # Two fit across the page.
NORMAL_QUANTILE_95 = 1.96  # The half-width of a 95% interval, in standard errors.
RESIDUAL_BINS = 40  # Resolves the shape of the distribution in a small figure.

MAX_HEATMAP_FIELDS = 24  # The tick labels of more fields would overlap.
MAX_HEATMAP_LABEL_LENGTH = 16  # Longer tick labels would shrink the heatmap.
MAX_ANNOTATED_ROWS = 10  # With more rows, numbers do not fit in the cells: a color bar is drawn.
MAX_LARGE_FONT_ROWS = 14  # With more rows, the tick labels need a smaller font.
DARK_CELL_FRACTION = 0.45  # Of the maximum. Above it, a cell is dark and its text is white.
COLOR_BAR_BOUNDS = 0.88, 0.55, 0.03, 0.43  # Left, bottom, width, height: in the empty triangle.

MAX_BARS = 14  # As many as fit in a large figure.
MIN_BAR_SLOTS = 6  # Keeps the bars thin when there are few.
BAR_HEIGHT = 0.68  # As a fraction of a slot, which leaves a gap between bars.
MAX_BAR_LABEL_LENGTH = 34  # Fits the names of two fields.
MIN_COLUMN_LABEL_LENGTH = 4  # With its ellipsis. A shorter prefix would not identify a column.
BAR_SERIES = ("pair", BLUE, "A pair of fields"), ("field", AMBER, "A field alone")

MATPLOTLIB_STYLE: Any = {
    "svg.fonttype": "none",  # The browser renders the text, so it supports any writing system.
    "svg.hashsalt": "fieldwise",  # The same input gives the same bytes.
    "text.parse_math": False,  # A column may be named $x$.
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.labelcolor": TEXT_COLOR,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#edf0f4",
    "text.color": TEXT_COLOR,
    "xtick.color": GRAY,
    "ytick.color": GRAY,
    "xtick.labelcolor": TEXT_COLOR,
    "ytick.labelcolor": TEXT_COLOR,
    "legend.frameon": False,
}


def _render_as_data_uri(
    draw_figure: Callable[ChartParameters, Figure | None],
) -> Callable[ChartParameters, str | None]:
    """Decorate `draw_figure` to use the report's style, and to return an SVG data URI.

    An SVG in an <img> element cannot run scripts, whatever column names it contains.
    """

    @wraps(draw_figure)
    def render_chart(*args: ChartParameters.args, **kwargs: ChartParameters.kwargs) -> str | None:
        with style.context(["default", MATPLOTLIB_STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = draw_figure(*args, **kwargs)
            if figure is None:
                return None
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    return render_chart


def _create_figure(size_inches: tuple[float, float]) -> tuple[Figure, Axes]:
    figure = Figure(size_inches)
    return figure, figure.subplots()


def _add_legend(figure: Figure) -> None:
    figure.legend(loc="outside upper right", ncols=3, handlelength=1.2, columnspacing=1)


def _truncate_text(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    return text[: max_length - 1] + "\N{HORIZONTAL ELLIPSIS}"


def _truncate_label(name: str, max_length: int) -> str:
    """Truncate each column name in a cross or a pair, so that all of them are visible."""
    fields = [
        field.split(MEMBER_SEPARATOR) for field in format_printable(name).split(PAIR_SEPARATOR)
    ]
    for column_length in range(max_length, MIN_COLUMN_LABEL_LENGTH - 1, -1):
        label = PAIR_SEPARATOR.join(
            MEMBER_SEPARATOR.join(_truncate_text(column, column_length) for column in columns)
            for columns in fields
        )
        if len(label) <= max_length:
            break
    return _truncate_text(label, max_length)


def _choose_number_format(maximum: float) -> str:
    """Return a fixed-point format that shows at least two significant digits of `maximum`."""
    exponent = int(np.floor(np.log10(maximum or 1)))
    return f"{{:,.{max(0, 1 - exponent)}f}}"


@_render_as_data_uri
def draw_learning_curves(history: list[dict[str, Any]], best_epoch: int | None) -> Figure | None:
    """Plot each metric in `history` against the epoch, and highlight `best_epoch`."""
    curves = {}
    for metric, display_name in METRIC_DISPLAY_NAMES.items():
        records = [record for record in history if record.get(metric) is not None]
        if records:
            curves[display_name] = {record["epoch"]: record[metric] for record in records}
    if not curves:
        return None
    figure = Figure(SMALL_FIGURE_INCHES)
    subplots = figure.subplots(len(curves), sharex=True, squeeze=False)[:, 0]
    for axes, (display_name, values_by_epoch) in zip(subplots, curves.items(), strict=True):
        axes.plot(list(values_by_epoch), list(values_by_epoch.values()), ".-", color=BLUE)
        if best_epoch in values_by_epoch:
            axes.plot(best_epoch, values_by_epoch[best_epoch], "o", color=AMBER, markersize=8)
        axes.set_ylabel(display_name[0].upper() + display_name[1:])
        axes.margins(y=0.15)
        axes.yaxis.set_major_locator(MaxNLocator(nbins=4))
    subplots[-1].set_xlabel("Epoch")
    subplots[-1].xaxis.set_major_locator(MaxNLocator(nbins=8, integer=True, min_n_ticks=1))
    return figure


@_render_as_data_uri
def draw_calibration_curve(
    predictions: SortedPredictions, other: SortedPredictions | None = None, *, as_percent: bool
) -> Figure:
    figure, axes = _create_figure(SMALL_FIGURE_INCHES)
    means = []
    for series, name, color in (predictions, MODEL_NAME, BLUE), (other, OTHER_NAME, AMBER):
        if series:
            mean_predictions, mean_labels, standard_errors = series.compute_calibration_curve()
            means += [*mean_predictions, *mean_labels]
            axes.errorbar(
                mean_predictions,
                mean_labels,
                yerr=NORMAL_QUANTILE_95 * standard_errors,
                fmt="o",
                color=color,
                markersize=4.5,
                elinewidth=1,
                label=name,
            )
    diagonal = min(means), max(means)
    axes.plot(diagonal, diagonal, "--", color=GRAY, linewidth=1, zorder=1)
    if other:
        _add_legend(figure)
    axes.set(xlabel="Predicted", ylabel="Observed")
    if as_percent:
        axes.xaxis.set_major_formatter(PercentFormatter(xmax=1))
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    axes.locator_params(nbins=5)
    return figure


@_render_as_data_uri
def draw_roc_curve(
    predictions: SortedPredictions, other: SortedPredictions | None = None
) -> Figure | None:
    curve = predictions.compute_roc_curve()
    if curve is None:
        return None
    false_rates, true_rates = curve
    figure, axes = _create_figure(SMALL_FIGURE_INCHES)
    axes.plot([0, 1], [0, 1], "--", color=GRAY, linewidth=1)
    axes.fill_between(false_rates, true_rates, false_rates, color=BLUE, alpha=0.09, linewidth=0)
    axes.plot(false_rates, true_rates, color=BLUE, linewidth=2, clip_on=False, label=MODEL_NAME)
    if other and (other_curve := other.compute_roc_curve()):
        axes.plot(*other_curve, color=AMBER, linewidth=1.4, clip_on=False, label=OTHER_NAME)
        _add_legend(figure)
    axes.set(xlabel="False positive rate", ylabel="True positive rate", xlim=(0, 1), ylim=(0, 1))
    return figure


@_render_as_data_uri
def draw_residual_histogram(predictions: SortedPredictions) -> Figure:
    residuals = predictions.labels - predictions.predictions
    weight_fractions = predictions.sample_weights / predictions.sample_weights.sum()
    figure, axes = _create_figure(SMALL_FIGURE_INCHES)
    axes.hist(residuals, bins=RESIDUAL_BINS, weights=weight_fractions, color=BLUE)
    axes.set(xlabel="Observed minus predicted", ylabel="Rows")
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    return figure


@_render_as_data_uri
def draw_ndcg_curves(ranking: RankingResults, baseline_name: str) -> Figure | None:
    """Plot the NDCG of the model and of the baseline against the cutoff."""
    if not ranking.n_lists:
        return None
    figure, axes = _create_figure(SMALL_FIGURE_INCHES)
    for results, name, color in (
        (ranking.model, MODEL_NAME, BLUE),
        (ranking.other, OTHER_NAME, AMBER),
        (ranking.baseline, baseline_name, GRAY),
    ):
        if results:
            axes.plot(ranking.cutoffs, np.array(results.ndcgs), ".-", color=color, label=name)
    axes.set(xlabel="Cutoff k", ylabel="NDCG@k")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.xaxis.set_major_locator(MaxNLocator(nbins=8, integer=True, min_n_ticks=1))
    _add_legend(figure)
    return figure


def _build_pair_matrix(importance: ImportanceAccumulator, n_fields: int) -> Float64Array:
    """Return the symmetric matrix of the importances of field pairs. Its diagonal is zero."""
    matrix = np.zeros((n_fields, n_fields))
    left_fields, right_fields = (
        importance.decomposer.left_fields,
        importance.decomposer.right_fields,
    )
    matrix[left_fields, right_fields] = importance.standard_deviations
    matrix[right_fields, left_fields] = importance.standard_deviations
    np.fill_diagonal(matrix, 0)
    return matrix


def _annotate_cells(axes: Axes, matrix: Float64Array) -> None:
    """Write the values of the lower triangle of `matrix` at the centers of their cells."""
    maximum = matrix.max()
    number_format = _choose_number_format(maximum)
    for row, column in zip(*np.tril_indices(len(matrix)), strict=True):
        value = matrix[row, column]
        color = "white" if value > DARK_CELL_FRACTION * maximum else TEXT_COLOR
        text = number_format.format(value)
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=color, size=9)


@_render_as_data_uri
def draw_pair_heatmap(
    importance: ImportanceAccumulator, field_names: Sequence[str]
) -> Figure | None:
    """Draw the lower triangle of pair importances, for the fields with the most important pairs."""
    matrix = _build_pair_matrix(importance, len(field_names))
    if not matrix.any():
        return None
    fields = np.sort(np.argsort(-matrix.max(axis=1), kind="stable")[:MAX_HEATMAP_FIELDS])
    labels = [_truncate_label(field_names[f], MAX_HEATMAP_LABEL_LENGTH) for f in fields]
    # The first row and the last column have no element below the diagonal.
    matrix = matrix[np.ix_(fields, fields)][1:, :-1]
    n_rows = len(matrix)
    is_annotated = n_rows <= MAX_ANNOTATED_ROWS

    figure, axes = _create_figure(LARGE_FIGURE_INCHES)
    colormap = LinearSegmentedColormap.from_list("pairs", HEATMAP_COLORS)
    lower_triangle = np.ma.masked_where(np.triu(np.ones(matrix.shape, bool), 1), matrix)
    mesh = axes.pcolormesh(lower_triangle, cmap=colormap, vmin=0, edgecolors="white", linewidth=1.2)
    if is_annotated:
        _annotate_cells(axes, matrix)
    cell_centers = np.arange(n_rows) + 0.5
    font_size = 10 if n_rows <= MAX_LARGE_FONT_ROWS else 8
    axes.set_xticks(
        cell_centers, labels[:-1], rotation=40, ha="right", rotation_mode="anchor", size=font_size
    )
    axes.set_yticks(cell_centers, labels[1:], size=font_size)
    axes.invert_yaxis()
    axes.grid(visible=False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    if not is_annotated:
        figure.colorbar(mesh, cax=axes.inset_axes(COLOR_BAR_BOUNDS))
    return figure


@_render_as_data_uri
def draw_importance_bars(importance: ImportanceAccumulator) -> Figure:
    """Draw a bar for each of the most important fields and pairs, with the largest on top."""
    table = importance.to_frame().head(MAX_BARS)
    importances = table["importance"]
    number_format = _choose_number_format(importances[0])
    figure, axes = _create_figure(LARGE_FIGURE_INCHES)
    for kind, color, legend_label in BAR_SERIES:
        indices = np.flatnonzero((table["kind"] == kind).to_numpy())
        if len(indices):
            bars = axes.barh(
                indices, importances[indices], height=BAR_HEIGHT, color=color, label=legend_label
            )
            axes.bar_label(bars, fmt=number_format, padding=4, size=9)
    labels = [_truncate_label(name, MAX_BAR_LABEL_LENGTH) for name in table["part"]]
    axes.set_yticks(range(len(table)), labels)
    n_slots = max(len(table), MIN_BAR_SLOTS)
    axes.set(ylim=(n_slots - 0.4, -0.6), xlabel="Standard deviation of the contribution")
    axes.margins(x=0.1)
    axes.grid(visible=False, axis="y")
    axes.tick_params(axis="y", length=0)
    figure.legend(loc="outside upper right", ncols=2, handlelength=1)
    return figure
