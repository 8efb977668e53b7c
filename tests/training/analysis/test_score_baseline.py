import gzip
import json
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from random_models import get_shop_model, make_shop_table
from ranking_references import get_slate_ranker
from scipy.special import expit, logit
from sklearn.metrics import log_loss, mean_tweedie_deviance, roc_auc_score, root_mean_squared_error

from fieldwise import FieldwiseError, contrast, evaluate
from fieldwise.data.readers import frames
from fieldwise.errors import FieldwiseWarning

N_ROWS = 600
ROW_IDS = np.arange(N_ROWS)
pytestmark = pytest.mark.filterwarnings("error::fieldwise.errors.FieldwiseWarning")


@cache
def get_rows():
    """Return rows whose labels follow the shop model, and a noisy copy of its predictions."""
    rng = np.random.default_rng(0)
    rows = make_shop_table(N_ROWS, seed=1)
    logits = get_shop_model().decision_function(rows)
    rows = rows.with_columns(
        label=(rng.random(N_ROWS) < expit(logits)).astype(int),
        w=rng.uniform(0.2, 3, N_ROWS) * (ROW_IDS % 7 > 0),
        row_id=ROW_IDS,
    )
    return rows, expit(logits + rng.normal(size=N_ROWS))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_text(text):
    Path("scores").write_text(text)
    return "scores"


def write_lines(template, scores):
    cells = enumerate(scores.tolist())
    return write_text("".join(template.format(p=p, q=1 - p, i=i) + "\n" for i, p in cells))


def write_bytes(content):
    Path("scores").write_bytes(content)
    return Path("scores")


def write_parquet(**columns):
    pl.DataFrame(columns).write_parquet("scores")
    return "scores"


def write_csv(**columns):
    return write_text(pd.DataFrame(columns).to_csv(index=False))


def stack_classes(scores):
    return np.column_stack([1 - scores, scores])


def replace_values(scores, indices, value):
    scores = scores.copy()
    scores[indices] = value
    return scores


def replace_target(model, **changes):
    return replace(model, target=replace(model.target, **changes))


SCORE_FORMS = {
    "array": lambda p: p,
    "list": lambda p: p.tolist(),
    "column vector": lambda p: p[:, None],
    "predict_proba": stack_classes,
    "pandas": pd.Series,
    "polars": pl.Series,
    "arrow": lambda p: pa.chunked_array([p]),
    "lazy frame": lambda p: pl.LazyFrame({"p": p}),
    "stream": lambda p: ({"p": chunk} for chunk in np.array_split(p, 7)),
    "lines": lambda p: write_lines("{p}", p),
    "gzip": lambda p: write_bytes(gzip.compress("\r\n".join(map(str, p)).encode())),
    "npy": lambda p: np.save("scores.npy", p) or "scores.npy",
    "text tags": lambda p: write_lines("{p} row_{i}", p),
    "numeric tags": lambda p: write_lines("{p} {i}", p),
    "two classes": lambda p: write_lines("{q}\t{p}", p),
    "index without header": lambda p: write_lines("{i},{p}", p),
    "pandas header": lambda p: write_text(pd.Series(p).to_csv(index=False)),
    "pandas index": lambda p: write_text(pd.Series(p).to_csv()),
    "pandas classes": lambda p: write_text(pd.DataFrame(stack_classes(p)).to_csv(index=False)),
    "pandas index and classes": lambda p: write_text(pd.DataFrame(stack_classes(p)).to_csv()),
    "named classes": lambda p: write_csv(predict=p.round(), prob_1=p, prob_0=1 - p),
    "submission": lambda p: write_csv(row_id=ROW_IDS, label=p),
    "predicted label": lambda p: write_csv(label=p.round(), score=p, latency=p + 1),
    "copy of the data": lambda p: get_rows()[0].with_columns(lightgbm=p),
    "spark": lambda p: write_parquet(prediction=p.round(), probability=stack_classes(p)),
    "json lines": lambda p: write_lines('{{"row_id": {i}, "output": {{"ctr": {p}}}}}', p),
    "json array": lambda p: write_text(json.dumps(p.tolist())),
    "json pairs": lambda p: write_text(json.dumps(stack_classes(p).tolist(), indent=1)),
    "json object": lambda p: write_text(json.dumps({"model": "v2", "predictions": p.tolist()})),
}


@pytest.mark.parametrize("form", SCORE_FORMS)
def test_every_form_of_the_scores_gives_the_reference_metrics(form, monkeypatch):
    monkeypatch.setattr(frames, "_MAX_BATCH_ROWS", 250)
    rows, scores = get_rows()
    results = contrast(get_shop_model(), SCORE_FORMS[form](scores), rows, weight="w")
    for name, compute_metric in ("logloss", log_loss), ("auc", roc_auc_score):
        expected = compute_metric(rows["label"], scores, sample_weight=rows["w"])
        assert results[name]["other"] == pytest.approx(expected)


@pytest.mark.parametrize("task", ["binary", "regression", "ranking"])
def test_the_scores_of_a_model_give_the_comparison_with_that_model(task):
    rows = get_rows()[0].with_columns(slate=ROW_IDS % 50)
    model, other = (
        get_slate_ranker(seed) if task == "ranking" else get_shop_model(task=task, seed=seed)
        for seed in (0, 1)
    )
    options = {"weight": "w", "group": "slate", "by": "age"}
    expected = evaluate(model, rows, against=other, **options)
    options |= {"against_class": 1} if task == "binary" else {}
    with warnings.catch_warnings(action="ignore"):  # The other model's weights are random.
        actual = evaluate(model, rows, against_scores=other.predict(rows), **options)
    for records in (actual, expected), *zip(actual["segments"], expected["segments"], strict=True):
        results, expected_results = (record["against"] for record in records)
        assert list(results) == list(expected_results) and "ndcg@10" in results
        for name, result in results.items():
            assert result == pytest.approx(expected_results[name])


def test_a_segment_has_the_comparison_of_its_rows():
    rows, scores = get_rows()
    rows = rows.with_columns(live=scores, part=np.minimum(ROW_IDS, 300) // 300 + (ROW_IDS == 599))
    options = {"against_column": "live", "weight": "w"}
    *segments, single_row = evaluate(get_shop_model(), rows, by="part", **options)["segments"]
    assert (single_row["rows"], single_row["against"]) == (1, {})
    for segment in segments:
        segment_rows = rows.filter(part=int(segment["segment"]))
        for name, result in contrast(get_shop_model(), None, segment_rows, **options).items():
            assert segment["against"][name] == pytest.approx(result)


def test_options_convert_logits_ranks_and_the_negative_class():
    rows, scores = get_rows()
    model = get_shop_model()
    expected = contrast(model, scores, rows, group="user")
    for values, options in [
        (logit(scores), {"against_scale": "raw"}),
        (1 - scores, {"against_class": "0"}),
        (stack_classes(1 - scores), {"against_class": 0}),
        (-logit(scores), {"against_scale": "raw", "against_class": False}),
        ({"a": 1 - scores, "b": scores / 2, "c": scores}, {"against_column": "c"}),
        (scores * 1000 - 7, {"against_scale": "rank"}),
    ]:
        results = contrast(model, values, rows, group="user", **options)
        assert ("logloss" in results) == (options.get("against_scale") != "rank")
        for name, result in results.items():
            assert result["low"] == pytest.approx(expected[name]["low"])


def test_unnamed_class_columns_are_in_sorted_order():
    rows, scores = get_rows()
    expected = log_loss(rows["label"], scores)
    rows = rows.with_columns(label=np.where(rows["label"], "click", "skip"))
    model = replace_target(get_shop_model(), classes=("skip", "click"))
    for values in stack_classes(1 - scores), {"p_skip": 1 - scores, "p_click": scores}:
        assert contrast(model, values, rows)["logloss"]["other"] == pytest.approx(expected)


def test_a_regressor_takes_integer_predictions_beside_an_index():
    rows, scores = get_rows()
    rows, scores = rows.with_columns(label=scores * 100), (scores * 100).round()
    model = get_shop_model(task="regression")
    result = contrast(model, write_lines("{i},{p:.0f}", scores), rows)["rmse"]
    assert result["other"] == pytest.approx(root_mean_squared_error(rows["label"], scores))


@pytest.mark.parametrize("power", [1.0, 1.5])
def test_a_count_model_takes_predictions_or_rates(power):
    rows, rates = get_rows()
    exposures = ROW_IDS % 9
    rows = rows.with_columns(
        days=exposures, label=np.random.default_rng(0).poisson(rates * exposures)
    )
    model = replace_target(get_shop_model(task="regression"), power=power, exposure="days")
    is_used = exposures > 0
    labels, predictions = rows["label"].filter(is_used), (rates * exposures)[is_used]
    expected = mean_tweedie_deviance(labels, predictions, power=power)
    for scores, scale in (rates * exposures, None), (rates, "rate"):
        result = contrast(model, scores, rows, against_scale=scale)["deviance"]
        assert result["other"] == pytest.approx(expected)
    with pytest.raises(FieldwiseError, match="better when multiplied by column 'days'"):
        contrast(model, rates, rows)
    assert contrast(model, model, rows)["deviance"]["verdict"] == "unclear"


def test_a_row_of_zero_weight_needs_a_line_but_no_valid_score():
    rows, scores = get_rows()
    expected = contrast(get_shop_model(), scores, rows, weight="w")
    scores = replace_values(replace_values(scores, 7, np.nan), 14, -1)
    assert contrast(get_shop_model(), scores, rows, weight="w") == expected
    with pytest.raises(FieldwiseError, match="514 scores, but the data has 600 rows"):
        contrast(get_shop_model(), scores[ROW_IDS % 7 > 0], rows, weight="w")


@pytest.mark.parametrize(
    ("convert", "options", "message"),
    [
        (lambda p: write_lines("{p}", p[1:]), {}, "scores has 599 scores, but the data has 600"),
        (lambda p: write_text(pd.Series(p[1:]).to_csv(index=False)), {}, "599.*'0' is a header"),
        (lambda p: np.tile(p, 2), {}, "1,200 scores"),
        (lambda p: [], {}, "has no scores"),
        (lambda p: 0.5, {}, "float with 0 dimensions"),
        (lambda p: "live", {}, "live.*`against_column`"),
        (logit, {}, "which is not a probability.*against_scale='raw'"),
        (lambda p: write_lines("{p}", replace_values(p, 4, np.nan)), {}, "line 5: .* no score"),
        (lambda p: replace_values(p, 4, np.inf), {"against_scale": "raw"}, "row 4: .*'inf'"),
        (lambda p: {"score": p * np.nan, "price": p}, {}, "row 0: column 'score' has no score"),
        (lambda p: {"row_id": ROW_IDS}, {}, "cannot tell which column"),
        (np.round, {}, "predicted classes"),
        (lambda p: 1 - p, {}, "negative class. Pass `against_class='0'`"),
        (lambda p: {"a": p, "b": p / 2}, {}, "cannot tell which column .* 'a', 'b'"),
        (lambda p: write_text("\n".join(f"0,{x * 1e6:06.0f}" for x in p)), {}, "decimal commas"),
        (lambda p: {"row_id": ROW_IDS + 1, "p": p}, {}, "row 0: column 'row_id' holds '1'"),
        (lambda p: get_rows()[0][["label"]].reverse().with_columns(p=p), {}, "in their order"),
        (lambda p: p, {"against_class": 2}, "the classes are '0' and '1'"),
        (lambda p: p, {"against_scale": "logit"}, "Use one of prediction, raw, rate, rank"),
        (lambda p: p, {"against_scale": "rate"}, "for a model with an `exposure`"),
        (lambda p: p, {"against_scale": "rank"}, "Give `group`"),
        (lambda p: p, {"items": [{"sku": 1}]}, "`items` ranks a whole catalogue"),
    ],
)
def test_scores_that_would_give_a_wrong_gate_raise_an_error(convert, options, message):
    rows, scores = get_rows()
    with pytest.raises(FieldwiseError, match=message):
        contrast(get_shop_model(), convert(scores), rows, **options)


def test_a_series_with_the_index_in_another_order_raises_an_error():
    rows, scores = get_rows()
    frame = rows.to_pandas()
    with pytest.raises(FieldwiseError, match="index of the data in another order"):
        contrast(get_shop_model(), pd.Series(scores).sort_values(), frame)
    result = contrast(get_shop_model(), pd.Series(scores[::-1]), frame[::-1])["logloss"]
    assert result["other"] == pytest.approx(log_loss(rows["label"], scores))


def test_logits_between_0_and_1_are_not_taken_for_probabilities():
    rng = np.random.default_rng(0)
    rows = pl.concat([get_rows()[0]] * 10)
    logits = rng.random(len(rows))
    rows = rows.with_columns(label=rng.random(len(rows)) < expit(logits))
    with pytest.raises(FieldwiseError, match="fit the labels as logits"):
        contrast(get_shop_model(), logits, rows)
    with pytest.warns(FieldwiseWarning, match="worse than a constant's"):
        contrast(get_shop_model(), logits, rows, against_scale="prediction")


def test_shuffled_scores_give_a_warning_that_the_result_also_has():
    rows, scores = get_rows()
    with pytest.warns(FieldwiseWarning, match="barely related to the labels") as caught:
        metrics = evaluate(get_shop_model(), rows, against_scores=np.roll(scores, 1))
    assert metrics["baseline_warnings"] == [str(caught[0].message)]


def test_probabilities_of_0_and_1_are_clipped_unless_that_decides_the_verdict():
    rows, scores = get_rows()
    labels = rows["label"].to_numpy()
    model = get_shop_model()
    for n_contradicted in 0, 60:
        values = replace_values(scores, slice(100), labels[:100] ^ (ROW_IDS[:100] < n_contradicted))
        with warnings.catch_warnings(record=True, action="always") as caught:
            results = contrast(model, values, rows)
        messages = " ".join(str(item.message) for item in caught)
        assert ("in 60 of the rows" in messages) if n_contradicted else not messages
        assert results["logloss"]["other"] == pytest.approx(log_loss(labels, values))
        assert results["auc"]["other"] == pytest.approx(roc_auc_score(labels, values))

    # The baseline is better, unless ten of its probabilities were 0 even before rounding.
    scores = replace_values(model.predict(rows).round(2), np.flatnonzero(labels)[:10], 0)
    with pytest.raises(FieldwiseError, match="the verdict depends on where it is clipped"):
        contrast(get_shop_model(seed=1), scores, rows)


def test_the_command_gates_on_a_file_or_a_column(cli):
    rows, scores = get_rows()
    rows.with_columns(live=scores).write_parquet("rows")
    get_shop_model().save("model.fw")
    command = "evaluate", "model.fw", "rows"
    gate = "--require", "better"

    output = cli(*command, "--against-scores", write_lines("{p}", scores), *gate, "--json")
    result = json.loads(output)["against"]["logloss"]
    assert result["other"] == pytest.approx(log_loss(rows["label"], scores))
    output = cli(*command, "--against-column", "live", *gate, "--by", "age")
    assert "Against column 'live' of the data:" in output and f"{result['low']:.5g}" in output

    for arguments in ["-o", "own"], ["-o", "own", "--keep", "row_id,price"]:
        cli("predict", "model.fw", "rows", *arguments)
        message = cli(*command, "--against-scores", "own", *gate, ok=False)
        assert "compared with own" in message and "its logloss is unclear" in message
        cli(*command, "--against-scores", "own", "--require", "not-worse")
    for arguments in ["--against", "model.fw"], ["--items", "rows"]:
        message = cli(*command, "--against-scores", "own", *arguments, ok=False)
        assert "cannot be combined with --against-scores" in message
