"""`Model.explain` and `Model.importance`, which also cover `model.explanation`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from random_models import fit_random_model, get_shop_model, make_shop_table

from fieldwise import FieldwiseError
from fieldwise.model import pooling
from fieldwise.model.explanation import frames
from fieldwise.model.family import FAMILIES
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings

ROWS = make_shop_table(30, seed=1)


def sum_contributions(explanation):
    """Return the sum of the contributions of each input row."""
    sums = explanation.group_by("row", maintain_order=True).agg(pl.sum("contribution"))
    return sums["contribution"]


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.parametrize("family", FAMILIES)
def test_contributions_sum_to_the_score(family, task, monkeypatch):
    monkeypatch.setattr(pooling, "MAX_CHUNK_FLOATS", 3000)  # Forces several chunks.
    model = get_shop_model(family, task, pooled=True)
    sums = sum_contributions(model.explain(ROWS))
    assert_allclose(sums, model.decision_function(ROWS), atol=1e-5)


@pytest.mark.parametrize("top", [None, 3])
def test_an_explanation_does_not_depend_on_the_other_rows(top, monkeypatch):
    monkeypatch.setattr(frames, "MAX_BLOCK_CELLS", 100)  # Forces several blocks.
    model = get_shop_model(pooled=True)
    actual = model.explain(ROWS, top).filter(row=25)
    expected = model.explain(ROWS.row(25, named=True), top)
    assert actual["kind", "part", "value"].equals(expected["kind", "part", "value"])
    assert_allclose(actual["contribution"], expected["contribution"], atol=1e-9)


def test_an_oversized_result_is_rejected_unless_top_limits_it(monkeypatch):
    monkeypatch.setattr(frames, "MAX_UNRESTRICTED_PARTS", 5)
    monkeypatch.setattr(frames, "MAX_RESTRICTED_LINES", 100)
    model = get_shop_model()
    with pytest.raises(FieldwiseError, match="limit of 100 lines. Keep fewer parts with top"):
        model.explain(ROWS)
    assert len(model.explain(ROWS, top=5)) == 7 * len(ROWS)
    monkeypatch.setattr(frames, "get_available_memory", lambda: 50 * frames.BYTES_PER_LINE)
    with pytest.raises(FieldwiseError, match="over 10 rows"):
        model.explain(ROWS, top=5)


@given(top=st.integers(1, 60))
def test_top_keeps_the_largest_parts_and_preserves_the_sum(top):
    model = get_shop_model()
    row = ROWS.row(3, named=True)
    complete = model.explain(row)
    truncated = model.explain(row, top=top)
    n_parts = len(complete) - 1  # Without the bias.
    n_selected = min(top, n_parts)
    assert truncated.head(n_selected).equals(complete.head(n_selected))
    assert complete["contribution"][:n_parts].abs().is_sorted(descending=True)
    expected_kinds = ["rest", "bias"] if top < n_parts else ["bias"]
    assert truncated["kind"][n_selected:].to_list() == expected_kinds
    assert_allclose(sum_contributions(truncated), model.decision_function([row]), atol=1e-5)


def test_r28_a_synthetic_interaction_is_reported_with_its_raw_values():
    rng = np.random.default_rng(0)
    n_rows = 4000
    clicks = pl.DataFrame(
        {
            "device": rng.choice(["phone", "desktop"], n_rows),
            "layout": rng.choice(["narrow", "wide"], n_rows),
            "weekday": rng.choice(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"], n_rows),
        }
    )
    is_match = ((clicks["device"] == "phone") == (clicks["layout"] == "narrow")).to_numpy()
    clicks = clicks.with_columns(label=rng.random(n_rows) < np.where(is_match, 0.8, 0.1))
    model = fit(clicks, settings=Settings(threads=1))
    row = {"device": "phone", "layout": "narrow", "weekday": "Tue"}
    explanation = model.explain(row)
    largest_part = explanation.select("kind", "part", "value").row(0)
    assert largest_part == ("pair", "device × layout", "phone × narrow")
    assert explanation["contribution"][0] > 1
    assert_allclose(
        sum_contributions(explanation), model.decision_function([row]), atol=1e-5, rtol=0
    )
    assert model.importance(clicks)["part"][0] == "device × layout"


def test_values_are_displayed_as_in_the_input_and_marked_if_unseen():
    overrides = {"sku": "new", "colour": None, "likes": ["a", "z", "b"], "tags": []}
    row = ROWS.row(0, named=True) | overrides
    values = dict(get_shop_model(pooled=True).explain(row).select("part", "value").rows())
    assert values["taste"] == "colour=(missing), likes=a|z (unseen)|b, tags=(missing)"
    assert values["price × sku"] == f"{row['price']} × new (unseen)"


def test_sparse_entries_are_displayed_as_feature_names(tmp_path):
    path = tmp_path / "train.ffm"
    path.write_text("".join(f"{i % 2} 0:{i % 3}:1 1:ad{i % 4}:0.5 1:9:2\n" for i in range(60)))
    model = fit_random_model(path)
    sums = sum_contributions(model.explain(path))
    assert_allclose(sums, model.decision_function(path), atol=1e-5)

    row = {0: 2, 1: {"ad3": 0.5, "unknown": 1}}
    explanation = model.explain(row)
    assert explanation.filter(kind="pair")["value"].item() == "2 × ad3, (unseen)"
    probability = model.target.loss.link.apply_inverse(sum_contributions(explanation).item())
    assert probability == pytest.approx(model.predict_one(row), abs=1e-5)


def test_importance_is_the_standard_deviation_of_each_contribution():
    model = get_shop_model()
    expected = (
        model.explain(ROWS)
        .group_by("part")
        .agg(expected_std=pl.col("contribution").std(ddof=0), expected_mean=pl.mean("contribution"))
    )
    joined = model.importance(ROWS).join(expected, on="part", how="left", maintain_order="left")
    assert_allclose(joined["importance"], joined["expected_std"], atol=1e-6)
    assert_allclose(joined["mean"], joined["expected_mean"], atol=1e-6)
    assert joined["importance"].is_sorted(descending=True)
    assert joined["share"].sum() == pytest.approx(1)


def test_pandas_input_gives_pandas_output():
    model = get_shop_model()
    explanation = model.explain(ROWS.to_pandas(), top=2)
    assert isinstance(explanation, pd.DataFrame)
    assert list(explanation["part"]) == list(model.explain(ROWS, top=2)["part"])
    assert isinstance(model.importance(ROWS.to_pandas()), pd.DataFrame)


def test_empty_input_gives_an_empty_explanation():
    assert get_shop_model().explain(ROWS.head(0)).shape == (0, 5)


def test_invalid_input_is_rejected_with_the_cause():
    model = get_shop_model()
    with pytest.raises(FieldwiseError, match="top is 0"):
        model.explain(ROWS, top=0)
    with pytest.raises(FieldwiseError, match="no column 'age'"):
        model.explain(ROWS.drop("age"))
    with pytest.raises(FieldwiseError, match="no rows"):
        model.importance(ROWS.head(0))
