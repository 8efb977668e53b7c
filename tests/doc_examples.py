"""Run the examples of one page in the working directory, and check what the page states of them.

The `python` blocks run in order, then the `console` commands. Each check takes the variables of the
blocks, and the standard output of each command by its name.
"""

import doctest
import io
import os
import pkgutil
import re
import shlex
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
from numpy.testing import assert_allclose, assert_array_equal

import fieldwise

# MLflow sends nothing, and writes plain files: creating its default database takes seconds.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_TRACKING_URI="./mlruns", MLFLOW_ALLOW_FILE_STORE="true"
)
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def check_readme(page, outputs):
    first_row = page.test.row(0, named=True)
    expected = page.clf.predict_proba(page.test.drop("label"))[:, 1]
    assert_allclose(page.model.predict(page.test), expected)
    assert_allclose(page.model.predict_one(first_row), expected[0], atol=1e-6)
    trained_by_command = fieldwise.load("clicks.fw")
    assert_allclose(np.loadtxt("scores.txt"), trained_by_command.predict(page.test), atol=1e-6)
    assert float(re.search(r"^auc +(\S+)", outputs["evaluate"], re.M)[1]) > 0.65
    assert "<script" not in Path("report.html").read_text()


def check_data(page, outputs):
    model = page.clf.model_
    columns = {row["column"]: (row["field"], row["treatment"]) for row in model.encoder.describe()}
    assert columns == {
        "user_id": ("user_id", "category"),
        "age": ("person", "number"),
        "job": ("person", "category"),
        "price": ("price", "number"),
        "genres": ("genres", "list"),
    }
    same_values = page.row | {"user_id": 70412, "genres": ["jazz", "folk"], "job": "also unseen"}
    assert model.predict_one(page.row) == model.predict_one(same_values)
    assert list(page.streamed.feature_names_in_) == ["user_id", "age", "job", "price", "genres"]
    assert sorted(page.sparse.model_.encoder.field_names) == ["item", "user"]
    assert page.sparse.model_.predict_one({7: 1.0, 12: 1.0}) > 0.5  # User 7 exceeds item 2.


def check_training(page, outputs):
    model = page.clf.model_
    assert len(model.encoder.field_names) == 5 and "user" in model.encoder.field_names
    losses = [epoch["logloss"] for epoch in page.clf.history_]
    assert_allclose(fieldwise.evaluate(model, page.valid)["logloss"], min(losses), atol=1e-6)
    assert model.training["validation_rows"] == len(page.valid)
    # The command and the estimator share one path.
    assert_array_equal(fieldwise.load("clicks.fw").predict(page.test), model.predict(page.test))
    assert "grouped_auc" in outputs["evaluate"]
    families = [line.split()[0] for line in outputs["compare"].splitlines()[1:]]
    assert sorted(families) == ["ffm", "fm", "linear", "poly2"]
    pruned = [trial for trial in page.study.trials if trial.state.name == "PRUNED"]
    assert min(len(trial.intermediate_values) for trial in pruned) == 1
    logged = page.mlflow.MlflowClient().get_metric_history(page.run.info.run_id, "logloss")
    expected = [(epoch["epoch"], epoch["logloss"]) for epoch in page.logged.history_]
    assert [(metric.step, metric.value) for metric in logged] == expected
    with page.mlflow.start_run():
        page.log_epoch({"step": 1, "ndcg@10": 0.5})


def check_crosses(page, outputs):
    assert "destination_id*origin_id" in page.automatic.model_.encoder.field_names
    assert [cross.name for cross in page.named.model_.encoder.crosses] == ["origin_id*slot_id"]


def check_counts(page, outputs):
    assert_allclose(page.model.predict_one({"region_id": 4, "years": 2}), 2, rtol=0.1)
    expected = page.model.predict(page.policies)
    assert_allclose(fieldwise.load("claims.fw").predict(page.policies), expected, rtol=1e-4)


def check_updating(page, outputs):
    training = page.clf.model_.training
    assert len(training["history"]) == 1
    in_sample_loss = fieldwise.evaluate(page.clf.model_, page.tuesday)["logloss"]
    assert training["progressive"]["logloss"] > in_sample_loss
    updated = fieldwise.load("clicks.fw").training
    assert (updated["updates"], updated["max_memory"]) == (1, 2 * 10**9)
    assert not Path("clicks.fw.checkpoint").exists()


def check_explaining(page, outputs):
    row = {"user": 1, "device": 2, "ad": 3, "slot": 0}
    top_parts = page.model.explain(row, top=3)
    assert top_parts.columns == ["row", "kind", "part", "value", "contribution"]
    assert top_parts["kind"][-2:].to_list() == ["rest", "bias"] and len(top_parts) == 5
    assert top_parts["contribution"][:3].abs().is_sorted(descending=True)
    score = page.model.decision_function([row])[0]
    assert_allclose(top_parts["contribution"].sum(), score, atol=1e-5)
    all_parts = dict(page.model.explain(row).select("part", "value").iter_rows())
    assert len(all_parts) == 4 * 5 // 2 + 1 and all_parts["device × slot"] == "2 × 0"
    assert_allclose(page.model.importance(page.later)["share"].sum(), 1)
    segments = fieldwise.evaluate(page.model, page.later, by="device")["segments"]
    row_counts = [segment["rows"] for segment in segments]
    assert row_counts == sorted(row_counts, reverse=True) and sum(row_counts) == len(page.later)
    result = page.contrast(page.model, page.old, page.later)["logloss"]
    assert result["low"] < result["model"] - result["other"] < result["high"] < 0
    assert result["verdict"] == "better"
    assert_allclose(page.metrics["against"]["logloss"]["high"], result["high"])
    report = Path("report.html").read_text()
    assert "Clicks, week 12" in report and "<script" not in report


def check_recommending(page, outputs):
    context = {"user": 1, "device": 2, "slot": 0}
    pairs = page.ads.with_columns(**{name: pl.lit(value) for name, value in context.items()})
    scored = page.ads.with_columns(score=page.model.predict(pairs))
    expected = scored.filter(~pl.col("ad").is_in([5, 8]))["score"].top_k(3).sort(descending=True)
    recommended = page.model.recommend(context, page.ads, k=3, exclude=[5, 8])
    assert_allclose(recommended["score"], expected, atol=1e-6)
    assert_allclose(page.scores, scored["score"].top_k(3).sort(descending=True), atol=1e-6)

    lists = page.model.recommend(page.visits, page.catalogue, k=5, exclude=page.clicked)
    assert lists.columns[:2] == ["user", "rank"] and lists["rank"].min() == 1
    assert lists.join(page.clicked, on=["user", "ad"]).is_empty()
    all_pairs = page.visits.join(page.ads, how="cross", maintain_order="left_right")
    products = (page.queries @ page.item_vectors.T).ravel()
    assert_allclose(products, page.model.decision_function(all_pairs), atol=1e-5)

    assert page.offers["request"].unique().sort().to_list() == ["001", "002"]
    assert set(page.offers["ad"]) <= {2, 4, 5, 7}


def check_ranking(page, outputs):
    assert len(page.best) == 3
    assert page.best.join(page.past.filter(user=1), on="ad").is_empty()
    after = page.evaluate_ranking(page.ranker.model_, page.later, page.clicks)
    assert after["ndcg@10"] > page.before["ndcg@10"]
    assert page.scores[page.shown["label"] == 1].mean() > page.scores.mean()
    assert page.y.sum() == len(page.past)
    assert page.X.filter(page.y == 0).join(page.past, on=["user", "ad"]).is_empty()


def check_scale(page, outputs):
    trained_on_ray = fieldwise.load("clicks.fw")
    assert (trained_on_ray.training["workers"], page.model.training["workers"]) == (2, 8)
    mean_prediction = trained_on_ray.predict(page.clicks).mean()
    printed_mean = re.search(r"^0\.\d+$", outputs["python"], re.M)[0]
    assert_allclose(float(printed_mean), mean_prediction)
    assert page.model.training["bytes_proposed"] > 0


def check_pytorch(page, outputs):
    probabilities = page.probabilities.detach().numpy()
    assert probabilities.shape == (len(page.x),)
    assert probabilities[page.y == 1].mean() > probabilities[page.y == 0].mean()
    assert page.lazy.ffm.table.grad.is_sparse
    expected = page.fitted.model_.predict(page.frame)
    assert_allclose(page.tuned(*page.inputs).detach().numpy(), expected, atol=1e-5)
    assert_allclose(fieldwise.load("tuned.fw").predict(page.frame), expected, atol=1e-5)
    first_row = {f"f{field}": value for field, value in enumerate(page.x[0].tolist())}
    assert_allclose(page.plain.predict_one(first_row), probabilities[0], atol=1e-5)


def check_importing(page, outputs):
    user, item = 2, 3 + 0  # Global ids.
    linear = page.state["linear.fc.weight"][:, 0]
    user_vector = page.state["ffm.embeddings.1.weight"][user]
    item_vector = page.state["ffm.embeddings.0.weight"][item]
    expected = (linear[user] + linear[item] + user_vector @ item_vector).sigmoid().item()
    prediction = fieldwise.load("imported.fw").predict_one({"user": 2, "item": 0})
    assert_allclose(prediction, expected, atol=2e-6)


def check_serving(page, outputs):
    expected = page.model.predict(page.clicks)
    assert_allclose(page.scores, expected, atol=1e-5)
    exported = fieldwise.load("small.fw")
    assert not exported.state
    assert_allclose(exported.predict(page.clicks), expected, atol=0.01)


def check_format(page, outputs):
    description = page.description
    documented_keys = "format family n_factors bias target encoder training checksums"
    assert set(description) == set(documented_keys.split())
    assert (description["format"], description["encoder"]["kind"]) == (2, "table")
    assert {"column", "kind", "field", "loose", "edges"} <= set(description["encoder"]["terms"][0])
    n_features = fieldwise.load("clicks.fw").encoder.n_features
    padded_factors = -(-description["n_factors"] // 4) * 4
    stride = -(-3 * padded_factors // 16) * 16
    assert outputs["python"].rstrip().endswith(f"({n_features}, {stride})")


def extract_blocks(text, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S))


def run_page(path, run_command):
    """A page that has Python examples must have a function `check_<page>` in this module.

    `run_command` runs `fieldwise` with its arguments, and returns the standard output.
    """
    check_results = globals()[f"check_{path.stem.lower()}"]
    text = path.read_text()
    variables = {"__name__": "__main__"}
    with redirect_stdout(io.StringIO()) as python_output:
        exec(compile(extract_blocks(text, "python"), path.name, "exec"), variables)
    outputs = {"python": python_output.getvalue()}
    for line in re.findall(r"^\$ (.*)", extract_blocks(text, "console"), re.M):
        program, *arguments = shlex.split(line)
        assert program == "fieldwise"
        outputs[arguments[0]] = run_command(*arguments)
    check_results(SimpleNamespace(**variables), outputs)


def run_docstring_examples(name):
    """Run the examples of the object with this qualified name, which must import all they use."""
    docstring = pkgutil.resolve_name(name).__doc__ or ""
    test = doctest.DocTestParser().get_doctest(docstring, {}, name, None, None)
    report = io.StringIO()
    results = doctest.DocTestRunner(verbose=False).run(test, out=report.write)
    assert not results.failed, report.getvalue()
