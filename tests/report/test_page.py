import base64
import html
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from crossed_models import get_crossed_model
from random_models import ITEM_COLUMNS, fit_random_model, get_shop_model, make_shop_table
from ranking_references import get_positives_ranker, get_slate_ranker
from sample_models import make_edge_case_rows

from fieldwise import FieldwiseError, Model, contrast, evaluate, evaluate_ranking
from fieldwise.data.encoding.imported_encoder import ImportedEncoder
from fieldwise.data.encoding.target import Target
from fieldwise.data.readers.files import FileSource
from fieldwise.datasets import make_clicks
from fieldwise.model.parameters import Parameters
from fieldwise.training.retrieval import RetrievalTask

pytest.importorskip("matplotlib")
from fieldwise.report import charts, report_data, write_report
from fieldwise.report.identifiers import is_id_like
from fieldwise.report.item_join import iter_joined_batches

ROWS = make_shop_table(300, seed=1)
SCRIPT_TEXT = "<script>document.title='ran'</script>"
MARKUP_TEXT = '"><img src=x>'
MATH_TEXT = "$\\x$ 色\x07"  # Matplotlib's math syntax, a glyph it lacks, and a control character.

BROWSER_NAMES = "chromium", "chromium-browser", "google-chrome"
BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
)
# The report's Content-Security-Policy forbids scripts, so this page inspects it in an iframe.
INSPECTOR_HTML = """<pre id="result"></pre><script>
function inspectFrame(frame) {
  const page = frame.contentDocument;
  const selectAll = selector => [...page.querySelectorAll(selector)];
  result.textContent = JSON.stringify({
    title: page.title,
    script_count: selectAll("script").length,
    images_rendered: selectAll("img").map(image => image.naturalWidth > 0),
    frequent_values: selectAll("code").map(cell => cell.textContent),
    text: page.body.innerText,
    overflow_pixels: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    request_count: frame.contentWindow.performance.getEntriesByType("resource").length,
  });
}
</script><iframe src="report.html" width="375" onload="inspectFrame(this)"></iframe>"""


class RenderedReport(NamedTuple):
    directory: Path
    page: str
    metrics: dict


def render_page(model, data, output_directory, **options):
    path = output_directory / "report.html"
    write_report(model, data, path, **options)
    return path.read_text("utf-8")


def extract_chart_texts(page):
    """Return the text nodes of each chart, in page order."""
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', html.unescape(page))
    return [list(ElementTree.fromstring(base64.b64decode(image)).itertext()) for image in images]


def inspect_in_browser(browser, report_directory):
    """Return the properties that `INSPECTOR_HTML` reads from the rendered report."""
    inspector_path = report_directory / "inspector.html"
    inspector_path.write_text(INSPECTOR_HTML)
    command = [browser, *BROWSER_FLAGS.split(), f"--user-data-dir={report_directory / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    result = subprocess.run(
        [*command, inspector_path.as_uri()], capture_output=True, timeout=120, check=True
    )
    return json.loads(html.unescape(re.search(r'"result">(.*?)</pre>', result.stdout.decode())[1]))


@pytest.fixture(scope="module")
def markup_report(tmp_path_factory):
    """A report whose title, column names and values contain markup."""
    rng = np.random.default_rng(0)
    values = [SCRIPT_TEXT, MARKUP_TEXT, "plain"]
    columns = {name: rng.choice(values, 300) for name in ("<script>", MATH_TEXT)}
    rows = pl.DataFrame({**columns, "label": rng.integers(2, size=300)})
    model = fit_random_model(rows)
    directory = tmp_path_factory.mktemp("report")
    page = render_page(model, rows, directory, title=SCRIPT_TEXT)
    return RenderedReport(directory, page, evaluate(model, rows))


def test_markup_is_escaped_in_the_page_and_its_charts(markup_report):
    page = markup_report.page
    assert "<script" not in page
    assert "<img src=x" not in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    *_, heatmap_texts, bar_texts = extract_chart_texts(page)
    assert {"<script>", "$\\\\x$ 色\\x07"} <= set(heatmap_texts) & set(bar_texts)


def test_a_browser_renders_the_page_and_runs_no_script(markup_report):
    browser = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
    if browser is None:
        pytest.skip("there is no Chromium on the PATH")
    properties = inspect_in_browser(browser, markup_report.directory)
    assert properties["title"] == SCRIPT_TEXT
    assert properties["images_rendered"] == [True] * 5
    assert properties["script_count"] == 0
    assert properties["request_count"] == 0
    assert properties["overflow_pixels"] == 0
    assert set(properties["frequent_values"]) == {SCRIPT_TEXT, MARKUP_TEXT, "plain"}
    for metric in "logloss", "auc":
        assert f"{markup_report.metrics[metric]:.4f}" in properties["text"]


def test_unseen_values_are_counted_and_get_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(report_data, "IMPORTANCE_SAMPLE_ROWS", 100)
    users = pl.when(pl.int_range(pl.len()) < 120).then(pl.lit("new")).otherwise("user")
    rows = ROWS.with_columns(user=users)
    model = get_shop_model()

    transforms = report_data.compute_report_data(model, rows, n_jobs=1).transforms
    summaries = {summary.name: summary for summary in transforms}
    assert summaries["user"].n_features == 12
    assert summaries["user"].unseen_fraction == 0.4
    assert [name for name, summary in summaries.items() if summary.has_drifted] == ["user"]
    assert set(summaries["colour"].frequent_values) == {"red", "green", "blue", "(missing)"}

    page = render_page(model, rows, tmp_path)
    assert "<b>user</b> has changed: 40%" in page
    assert "a sample of 100 rows" in page
    assert not re.search(r"<code>u\d|10000000000000", page)
    assert page == render_page(model, rows, tmp_path)


def test_ids_and_rare_values_are_hidden_by_default():
    def list_values(model, rows, **options):
        transforms = report_data.compute_report_data(model, rows, n_jobs=1, **options).transforms
        return {summary.name: summary.frequent_values for summary in transforms}

    rows = ROWS.with_columns(colour=pl.Series(["blue"] + ["red"] * 299))
    values = list_values(get_shop_model(), rows)
    assert (values["user"], values["sku"], values["colour"]) == ([], [], ["red"])
    values = list_values(get_shop_model(), rows, show_ids=True)
    assert (len(values["user"]), len(values["sku"]), values["colour"]) == (4, 4, ["red", "blue"])


def test_a_cross_of_an_id_is_hidden():
    encoder = get_crossed_model().encoder
    is_hidden = {
        transform.name: is_id_like(encoder, index)
        for index, transform in enumerate(encoder.transforms)
    }
    assert is_hidden["mean(user*city)"] and not is_hidden["city*member"]


def test_a_regressor_gets_residuals_instead_of_the_roc_curve(tmp_path):
    model = get_shop_model(task="regression")
    page = render_page(model, ROWS, tmp_path, weight="price")
    assert f"{evaluate(model, ROWS, weight='price')['rmse']:.5g}" in page
    assert "Observed minus predicted" in extract_chart_texts(page)[2]
    assert "ROC" not in page


def test_an_undefined_chart_gets_a_placeholder(tmp_path):
    model = replace(get_shop_model("linear"), training={})
    page = render_page(model, ROWS.filter(label=1).head(1), tmp_path)
    assert all(text in page for text in ("no validation figures", "only one class", "No pair of"))


def test_an_imported_model_of_zeros_is_no_better_than_a_constant(tmp_path):
    model = Model(ImportedEncoder("libffm", 9, 2, True), Parameters.create_zeros(9, 2, 2), Target())
    data_path = tmp_path / "rows"
    data_path.write_text("1 0:1:1 1:2:1\n0 0:3:1\n")
    assert "no better than a constant" in render_page(model, data_path, tmp_path)


def test_the_command_limits_the_heatmap_to_the_most_important_fields(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clicks = make_clicks(300, fields=30, largest=8)
    clicks.write_csv("clicks.csv")
    model = fit_random_model(clicks)
    model.parameters.factors[:, 29] *= 5
    model.save("m.fw")
    os.chmod("m.fw", 0o600)
    cli("report", "m.fw", "clicks.csv")
    assert os.stat("report.html").st_mode == os.stat("m.fw").st_mode
    page = (tmp_path / "report.html").read_text("utf-8")
    heatmap_fields = set(extract_chart_texts(page)[3]) & set(clicks.columns)
    assert "m.fw on clicks.csv" in page
    assert len(heatmap_fields) == 24
    assert "c29" in heatmap_fields

    assert "no column 'y'" in cli("report", "m.fw", "clicks.csv", "--label", "y", ok=False)
    assert "also an input" in cli("report", "m.fw", "clicks.csv", "-o", "m.fw", ok=False)
    assert (tmp_path / "report.html").read_text("utf-8") == page


def test_sample_weights_that_are_all_zero_are_rejected(tmp_path):
    with pytest.raises(FieldwiseError, match="weight of zero"):
        render_page(get_shop_model(), ROWS.with_columns(w=0), tmp_path, weight="w")


def test_a_missing_dependency_names_the_extra(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("fieldwise.report")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(FieldwiseError, match="needs jinja2, which the 'report' extra"):
        __import__("fieldwise.report")


def test_crosses_are_listed_with_their_frequent_combinations(tmp_path):
    model = get_crossed_model()
    rows = make_edge_case_rows()
    write_report(model, rows, tmp_path / "report.html", show_ids=True)
    table_rows = dict(
        re.findall(r"<tr>\s*<td>(.*?)</td>(.*?)</tr>", (tmp_path / "report.html").read_text(), re.S)
    )
    assert "28 bins" in table_rows["mean(user*city)"]
    assert "missing" not in table_rows["mean(user*city)"]
    assert re.search(r"<code>bin \d\*bin \d</code>", table_rows["when.weekday*when.month"])

    assert " combinations" in table_rows["city*member"]
    combinations = re.findall("<code>(.*?)</code>", table_rows["city*member"])
    counts = Counter(f"{row['city'] or '(missing)'}*{row['member']}" for row in rows)
    assert len(combinations) == report_data.MAX_FREQUENT_VALUES
    assert all(counts[combination] >= 3 for combination in combinations), combinations


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mean(item*user)", "mean(item*user)"),
        ("destination_airport", "destination_air…"),
        ("destination_airport*origin", "destinat…*origin"),
        ("destination*origin × carrier", "des…*ori… × car…"),
        ("first*second*third*fourth", "fir…*sec…*thi…*…"),
    ],
)
def test_a_long_chart_label_keeps_a_prefix_of_each_column(name, expected):
    assert charts._truncate_label(name, max_length=16) == expected


def test_a_slate_ranker_gets_ranking_metrics_instead_of_calibration(tmp_path, monkeypatch):
    for chart in "draw_pair_heatmap", "draw_importance_bars":  # They are slow to draw.
        monkeypatch.setattr(charts, chart, lambda *_: None)
    model, other = get_slate_ranker(), get_shop_model(seed=1)
    rows = ROWS.with_columns(pl.col("user").alias(SCRIPT_TEXT))
    options = {"group": SCRIPT_TEXT, "k": 3}
    page = render_page(model, rows, tmp_path, against=other, **options)
    for name, result in contrast(model, other, rows, **options).items():
        assert f"{evaluate(model, rows, **options)[name]:.4f}" in page
        assert f"{result['low']:+.4f} to {result['high']:+.4f}" in page
    constant_model = replace(model, target=replace(model.target, scale=0))
    assert f"random order: {evaluate(constant_model, rows, **options)['ndcg@3']:.4f}" in page
    assert {"NDCG@k", "Random order"} <= set(extract_chart_texts(page)[-1])
    assert not re.search("Calibration|RMSE|Log loss|constant guess|<script", page)


def test_the_command_reports_lists_beside_the_most_popular_items(cli, tmp_path, monkeypatch):
    for chart in "draw_pair_heatmap", "draw_importance_bars", "draw_ndcg_curves":
        monkeypatch.setattr(charts, chart, lambda *_: None)
    monkeypatch.chdir(tmp_path)
    model = get_positives_ranker()
    model.save("model.fw")
    items = ROWS.select(ITEM_COLUMNS).unique("sku", keep="first", maintain_order=True)[2:]
    rows = ROWS.drop("label", *ITEM_COLUMNS[1:])
    excluded = make_shop_table(60, seed=2).select("user", "sku")
    frames = {"rows": rows, "items_0": items[:9], "items_1": items[9:], "excluded": excluded}
    for name, frame in frames.items():
        frame.write_parquet(name)
    command = "report model.fw rows --items items_0 --items items_1 --exclude excluded -k 5"
    cli(*command.split())
    page = Path("report.html").read_text("utf-8")

    metrics = evaluate_ranking(model, rows, items, 5, excluded)
    for name in metrics["most_popular"].keys() - {"source"}:
        values = metrics[name], metrics["most_popular"][name]
        assert '{:.4f}</td><td class="number">{:.4f}'.format(*values) in page
    assert ("no better than a list" in page) == (
        metrics["ndcg@5"] <= metrics["most_popular"]["ndcg@5"]
    )
    joined_rows = rows.join(items, "sku")
    task = RetrievalTask([model], rows, FileSource(["items_0", "items_1"]))
    batches = iter_joined_batches(task, model.encoder.required_columns)
    scores = np.concatenate([model.compute_raw_scores(batch) for batch in batches])
    assert np.sort(scores) == pytest.approx(np.sort(model.decision_function(joined_rows)))
    assert "Calibration" not in page
    assert "also an input" in cli(*command.split(), "-o", "excluded", ok=False)


def test_scores_of_another_tool_get_the_comparison_and_their_own_curves(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = get_shop_model()
    noise = np.random.default_rng(0).normal(size=len(ROWS))
    scores = 1 / (1 + np.exp(1 - 2 * ROWS["label"].to_numpy() - noise))
    scores[ROWS["label"].arg_max()] = 0
    pl.DataFrame({"user": ROWS["user"], MARKUP_TEXT: scores}).write_csv("live.csv")
    ROWS.write_parquet("rows")
    model.save("model.fw")
    arguments = "report", "model.fw", "rows", "--against-scores", "live.csv", "--group", "user"
    with pytest.warns(UserWarning, match="contradicts the label in 1 of"):
        cli(*arguments)
    with pytest.warns(UserWarning, match="contradicts the label in 1 of"):
        expected = contrast(model, scores, ROWS, group="user")

    page = Path("report.html").read_text()
    assert all(f"{result['difference']:+.4f}" in page for result in expected.values())
    assert "worse than the other model" in page and "contradicts the label in 1 of" in page
    assert MARKUP_TEXT not in page and MARKUP_TEXT in html.unescape(page)
    images = map(base64.b64decode, re.findall(r'base64,([^"]+)"', page))
    assert sum(b">Other<" in image for image in images) == 3  # Calibration, ROC and NDCG.
    assert "also an input" in cli(*arguments, "-o", "live.csv", ok=False)
