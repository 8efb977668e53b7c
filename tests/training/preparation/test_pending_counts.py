"""Values that are too rare in each update get a feature from their count over several."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise import DataSpec, FieldwiseError, Model, Settings, fit
from fieldwise.training.preparation import pending_counts
from fieldwise.training.preparation.memory import estimate_feature_bytes
from fieldwise.training.update import update

SETTINGS = Settings("sgd", n_factors=4, max_epochs=2, effort=0.01, threads=1)


def make_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    ads, sites = rng.integers(8, size=(2, row_count))
    labels = rng.random(row_count) < np.where((ads + sites) % 2, 0.4, 0.1)
    return pl.DataFrame({"ad": ads, "site": sites, "label": labels.astype(int)}).with_columns(
        ad=pl.format("a{}", "ad"), site=pl.format("s{}", "site")
    )


def make_clicks(ads, site="s0"):
    return pl.DataFrame({"ad": ads, "site": [site] * len(ads), "label": [1] * len(ads)})


def list_values(model):
    return model.encoder.base.get_feature_names(np.arange(model.encoder.base.n_features))


@pytest.fixture(scope="module")
def model():
    return fit(make_rows(2000, 0), settings=SETTINGS)


@pytest.mark.parametrize("family", ["ffm", "poly2"])
def test_a_value_that_occurs_once_in_each_update_is_learned(family):
    model = fit(make_rows(2000, 0), settings=replace(SETTINGS, family=family))
    queries = {"ad": ["rare", "unseen"], "site": ["s0", "s0"]}
    initial = model.predict(queries)[1]
    for seed in range(1, 31):
        model = update(model, pl.concat([make_rows(100, seed), make_clicks(["rare"])]))
    learned, unseen = model.predict(queries)
    assert learned > unseen + 0.05
    assert unseen == pytest.approx(initial, abs=0.07)


def test_counts_are_saved_by_key_until_they_reach_the_minimum_count(model):
    for count in range(1, 5):
        model = update(model, make_clicks(["secret-value", "a0"]), DataSpec(min_count=4))
        data = model.to_bytes()
        assert (b"secret-value" in data) == (count == 4)
        model = Model.from_bytes(data)
        assert model.state["pending_counts"].tolist() == ([count] if count < 4 else [])
    assert model.encoder.vocabulary.counts[list_values(model).index("secret-value")] == 4


def test_equal_values_of_two_columns_are_counted_separately(model):
    model = update(update(model, make_clicks(["new"])), make_clicks(["a0"], site="new"))
    assert "new" not in list_values(model)


def test_unique_ids_neither_exceed_the_capacity_nor_evict_recurring_values(model, monkeypatch):
    monkeypatch.setattr(pending_counts, "MIN_CAPACITY", 100)
    for day in range(20):
        rows = make_clicks([f"id{day}-{index}" for index in range(200)] + ["daily"])
        if day % 9 == 0:
            rows = pl.concat([rows, make_clicks(["a0"], site="occasional")])
        model = update(model, rows, DataSpec(min_count=3))
        assert len(model.state["pending_keys"]) == 100
    assert {"daily", "occasional"} <= set(list_values(model))


def test_a_sparse_feature_is_scaled_by_its_root_mean_square(tmp_path):
    (tmp_path / "first").write_text("1 0:1:1 1:1:1\n0 0:2:1 1:1:1\n" * 50)
    (tmp_path / "next").write_text("1 0:3:8 1:1:1\n")
    model = fit(tmp_path / "first", settings=SETTINGS)
    vocabulary = update(update(model, tmp_path / "next"), tmp_path / "next").encoder.vocabulary
    assert vocabulary.scales[vocabulary.keys == 3].tolist() == [1 / 8]


def test_a_combination_of_an_embedded_cross_accumulates_its_count():
    rows = make_rows(4000, 0).filter((pl.col("ad") != "a0") | (pl.col("site") != "s0"))
    model = fit(rows, DataSpec(crosses=[("ad", "site")]), SETTINGS)
    n_features = model.encoder.n_features
    for count in range(1, 6):
        model = update(model, make_clicks(["a0"]))
        assert model.encoder.n_features == n_features + (count == 5)


def test_poly2_keeps_its_pair_weights_when_features_are_added_and_evicted():
    model = fit(make_rows(2000, 0), settings=replace(SETTINGS, family="poly2"))
    rows = make_rows(200, 1)
    expected = model.predict(rows)
    frozen = Settings(learning_rate=1e-12)
    grown = update(model, make_clicks(["x", "y", "z"] * 2), settings=frozen)
    assert grown.encoder.n_features == model.encoder.n_features + 3
    assert_allclose(Model.from_bytes(grown.to_bytes()).predict(rows), expected, atol=1e-6)

    max_memory = (len(model.parameters.linear) + 1) * estimate_feature_bytes(1, 0)
    new_rows = pl.concat([rows, make_clicks(["w", "w"])])
    evicted = update(grown, new_rows, settings=replace(frozen, max_memory=max_memory))
    assert set(list_values(evicted)) - set(list_values(model)) == {"w"}
    assert_allclose(evicted.predict(rows), expected, atol=1e-6)
    assert_array_equal(np.sort(evicted.encoder.pair_ids), np.arange(evicted.encoder.n_features))


def test_pending_tensors_of_unequal_length_are_rejected(model):
    model = update(model, make_clicks(["new"]))
    model.state["pending_counts"] = np.ones(2, np.float32)
    with pytest.raises(FieldwiseError, match=r"state.pending_counts has shape \(2,\)"):
        update(model, make_clicks(["new"]))
