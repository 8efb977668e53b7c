import warnings
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from positive_logs import compute_style_precision, list_top_items, make_purchases, make_reads

from fieldwise import DataSpec, FFMRanker, FieldwiseError, Model, Settings, fit, load
from fieldwise.data.negatives import WithNegatives
from fieldwise.training.positives.popularity import HALF_LIVES, Popularity
from fieldwise.training.update import update

PURCHASES = make_purchases().drop("region")
IDS = PURCHASES.drop("style")
USERS = PURCHASES.select("user").unique(maintain_order=True)
ITEMS = PURCHASES.select("item", "style").unique(maintain_order=True)


@pytest.fixture(scope="module")
def model():
    return fit(PURCHASES, DataSpec(item_columns=["item", "style"]))


def test_decayed_counts_do_not_depend_on_how_rows_are_batched():
    rng = np.random.default_rng(0)
    items, weights = rng.integers(5, size=900, dtype=np.int32), rng.random(900, np.float32)
    decays = 0.5 ** (np.arange(900)[::-1] / HALF_LIVES[:, None])
    expected = (decays * weights) @ np.eye(5)[items]
    popularity = Popularity.create_empty(5).learn_first_rows(items[:500], weights[:500])
    popularity = popularity.learn_new_rows(items[500:], weights[500:])
    assert_allclose(popularity.counts, expected, rtol=1e-5)


def test_a_new_item_rises_at_once_and_then_decays():
    rng = np.random.default_rng(0)

    def make_hour(trending_item):
        items = np.where(rng.random(600) < 0.2, trending_item, rng.integers(80, size=600))
        return pl.DataFrame({"user": rng.integers(120, size=600), "item": items})

    ranker = FFMRanker(item_columns=["item"], l2=0.5).fit(make_purchases(3000).select(IDS.columns))
    candidates = [*range(80), 500, 501]
    assert list_top_items(ranker.partial_fit(make_hour(500)), candidates, 1) == [500]
    for _ in range(6):
        ranker.partial_fit(make_hour(501))
    top_items = list_top_items(ranker, candidates, 40)
    assert top_items[0] == 501
    assert 500 not in top_items


def test_updates_follow_a_drifting_log_without_warnings():
    reads = make_reads().with_columns(pl.col("user") + pl.col("time") // 1000 * 300).drop("time")
    ranker = FFMRanker(item_columns=["item"], l2=1).fit(reads[:10_000])
    for hour in reads[10_000:19_000].iter_slices(1000):
        ranker.partial_fit(hour)
    assert min(list_top_items(ranker, range(190))) > 178
    with warnings.catch_warnings(action="error"):
        ranker.recommend(reads[19_000:].select("user"), reads[:19_000])


def test_an_update_learns_new_users_and_keeps_the_others(model):
    scores = model.predict(PURCHASES)
    updated = update(model, PURCHASES.filter(user=5).with_columns(user=1001))
    assert compute_style_precision(updated, pl.DataFrame({"user": [1001]}), ITEMS) == 1
    assert np.corrcoef(updated.predict(PURCHASES), scores)[0, 1] > 0.9
    assert compute_style_precision(updated, USERS, ITEMS) > 0.98
    assert_array_equal(model.predict(PURCHASES), scores)
    assert (updated.target, updated.training["updates"]) == (model.target, 1)


def test_a_saved_model_updates_like_the_original(model):
    loaded = Model.from_bytes(update(model, PURCHASES[:50]).to_bytes())
    expected = update(update(model, PURCHASES[:50]), PURCHASES[50:90])
    assert_allclose(
        update(loaded, PURCHASES[50:90]).predict(PURCHASES), expected.predict(PURCHASES), atol=1e-5
    )


def test_an_empty_update_changes_nothing(model):
    assert update(model, PURCHASES[:0]).to_bytes() == model.to_bytes()
    weightless = update(model, PURCHASES.with_columns(w=0), DataSpec(weight="w"))
    assert weightless.to_bytes() == model.to_bytes()


@pytest.mark.filterwarnings("ignore:.*are missing")
def test_items_that_the_catalogue_lacks_are_not_negatives(model):
    available = ITEMS.filter(pl.col("item") < 40)
    rows = IDS.filter(pl.col("item") < 40)[:30]
    old_vectors, new_vectors = (
        version.catalogue(ITEMS.sort("item").with_columns(style=None)).item_vectors()[:, :-2]
        for version in (model, update(model, rows, items=available))
    )
    assert_array_equal(new_vectors[40:], old_vectors[40:])
    assert (new_vectors[:40] != old_vectors[:40]).any(axis=1).all()


@pytest.mark.filterwarnings("ignore:.*not seen in training")
def test_an_update_within_a_memory_budget_evicts_old_items(model):
    rows = PURCHASES[:40].with_columns(pl.col("item") + 400)
    updated = update(model, rows, settings=Settings(max_memory=60_000))
    assert updated.encoder.n_features < model.encoder.n_features
    assert np.isfinite(update(updated, PURCHASES[:40]).predict(PURCHASES)).all()


@pytest.mark.parametrize("name", ["item_features", "item_offsets", "popularity", "biases"])
def test_damaged_state_is_refused(model, name):
    tensor = model.state[name]
    damaged = tensor + 10**6 if tensor.dtype.kind == "i" else tensor[..., 1:]
    with pytest.raises(FieldwiseError, match="training state is damaged"):
        update(replace(model, state=model.state | {name: damaged}), PURCHASES)


@pytest.mark.filterwarnings("ignore:On held-out rows")
def test_a_classifier_keeps_sampling_its_negatives():
    model = fit(WithNegatives(IDS, ["item"], 2), settings=Settings("sgd", max_epochs=1, l2=1e-3))
    updated = update(update(model, IDS[:100]), IDS[:100].with_columns(label=1))
    assert updated.training["rows"] == model.training["rows"] + 600
    labeled = update(model, IDS[:100].with_columns(label=pl.col("item") % 2))
    assert labeled.training["rows"] == model.training["rows"] + 100


def test_the_command_trains_and_resumes_with_the_same_columns(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    IDS.rename({"user": "a"}).with_columns(b=pl.col("item") * 7 % 3).write_csv("log.csv")
    IDS[:0].write_csv("empty.csv")
    ITEMS.write_csv("items.csv")
    train = "train", "log.csv", "-o", "m.fw", "--item-columns", "Item,Style", "--items", "items.csv"
    cli(*train, "--context-id", "b")
    expected = load("m.fw").target
    assert (expected.item_columns, expected.context_id) == (("item", "Style"), "b")
    cli("report", "m.fw", "log.csv", "--items", "items.csv", "-o", "report.html")
    assert "NDCG" in (tmp_path / "report.html").read_text()
    cli(*train, "--resume", "m.fw")
    (tmp_path / "no_header.csv").touch()
    for name in "empty.csv", "no_header.csv":
        cli("train", name, "-o", "m.fw", "--resume", "m.fw")
    assert (load("m.fw").target, load("m.fw").training["updates"]) == (expected, 1)
    assert "--context-id is 'a'" in cli(*train, "--resume", "m.fw", "--context-id", "a", ok=False)
    assert "--negatives" in cli(*train, "--resume", "m.fw", "--negatives", 3, ok=False)
    assert "--item-columns" in cli(*train[:4], "--context-id", "a", ok=False)
    cli(*train[:5], "item", "--family", "fm", "--epochs", 1, "--l2", 1e-3)
    assert load("m.fw").training["sampling"]["negatives"] == 32
