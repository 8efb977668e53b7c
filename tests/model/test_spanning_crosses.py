"""Ranking with crosses, compared with `predict` on the joined rows."""

import json
import tracemalloc
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from model.ranking_data import assert_top_k
from numpy.testing import assert_allclose
from random_models import (
    CONTEXT_COLUMNS,
    ITEM_COLUMNS,
    POOLED_FIELDS,
    cross_join,
    fit_random_model,
    make_shop_table,
)

from fieldwise import FieldwiseError
from fieldwise.data.spec import DataSpec
from fieldwise.model import pooling, ranking
from fieldwise.model.family import get_family
from fieldwise.model.items import embeddings
from fieldwise.model.parameters import Parameters
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.loaded_model import LoadedModel
from fieldwise.serving.ranking_handlers import handle_recommend
from fieldwise.training.retrieval import evaluate_ranking

ONE_SIDED_CROSSES = ("user", "age"), ("sku", "colour")
SPANNING_CROSSES = (
    ("user", "sku"),
    ("age", "colour"),
    ("user", "sku", "colour"),
    ("when.weekday", "age", "price"),
)
ALL_CROSSES = SPANNING_CROSSES[:2] + ONE_SIDED_CROSSES + SPANNING_CROSSES[2:]

EVENTS = make_shop_table()
# The last item and the last context have unseen values.
ITEMS = EVENTS.select(ITEM_COLUMNS).unique("sku", keep="first", maintain_order=True)
ITEMS = ITEMS.vstack(ITEMS.head(1).with_columns(sku=pl.col("sku") + 1000, colour=pl.lit("pink")))
CONTEXTS = EVENTS.select(CONTEXT_COLUMNS).unique("user", keep="first", maintain_order=True).head(6)
CONTEXTS = CONTEXTS.vstack(CONTEXTS.head(1).with_columns(user=pl.lit("unseen")))


@cache
def get_crossed_model(crosses=ALL_CROSSES, family="ffm", task="binary", pooled=False):
    roles = {"sku": "category", "likes": "list-sum"}
    fields = POOLED_FIELDS if pooled else {}
    spec = DataSpec(task=task, fields=fields, columns=roles, crosses=crosses)
    return fit_random_model(EVENTS, spec, family)


def predict_pairs(model, contexts=CONTEXTS, items=ITEMS):
    return model.predict(cross_join(contexts, items)).reshape(len(contexts), len(items))


def assert_ranking_matches_predict(model, contexts=CONTEXTS, items=ITEMS):
    expected = predict_pairs(model, contexts, items)
    catalogue = model.catalogue(items)
    k = len(items)
    assert_top_k([catalogue.top(context, k) for context in contexts.to_dicts()], expected, k)
    scores = model.recommend(contexts, catalogue, k)["score"].to_numpy().reshape(expected.shape)
    assert_allclose(scores, -np.sort(-expected), atol=1e-5)


@pytest.mark.parametrize("step", [1, 4], ids=["all scored", "gathered"])
def test_candidates_have_the_scores_of_predict(step):
    model = get_crossed_model()
    rows = np.arange(1, len(ITEMS), step)
    result = model.recommend(CONTEXTS, ITEMS, k=len(ITEMS), candidates=ITEMS["sku"][rows])
    expected = -np.sort(-predict_pairs(model)[:, rows])
    assert_allclose(result["score"], expected.ravel(), atol=1e-5)


def test_the_pairs_have_both_kinds_of_cross_with_known_and_unknown_keys():
    encoder = get_crossed_model().encoder
    features = encoder.encode_records(cross_join(CONTEXTS, ITEMS).to_dicts()).arrays.features
    transform_indices = encoder.feature_transforms[features]
    is_known = features != encoder.feature_starts[transform_indices]
    kinds = set()
    for index in get_crossed_model().catalogue(ITEMS).context_encoder.spanning_crosses:
        assert 0 < is_known[transform_indices == index].mean() < 1
        kinds.add(encoder.transforms[index].kind)
    assert kinds == {"cross", "statistic"}


@pytest.mark.parametrize("min_width", [1, 1000], ids=["deduplicated", "dense"])
@pytest.mark.parametrize(
    "options",
    [{}, {"pooled": True}, {"task": "regression"}, {"family": "linear"}],
    ids=["default", "pooled", "regression", "linear"],
)
def test_ranking_matches_predict(options, min_width, monkeypatch):
    monkeypatch.setattr(embeddings, "MIN_DEDUPLICATED_WIDTH", min_width)
    assert_ranking_matches_predict(get_crossed_model(**options))


@pytest.mark.parametrize("family", ["ffm", "fm"])
def test_ranking_matches_predict_with_several_simd_vectors_of_factors(family):
    model = get_crossed_model()
    n_fields = get_family(family).count_fields(model.encoder.n_fields)
    parameters = Parameters.create_zeros(model.encoder.n_features, n_fields, n_factors=9)
    parameters.factors[:] = np.random.default_rng(0).normal(0, 0.15, parameters.factors.shape)
    assert_ranking_matches_predict(replace(model, parameters=parameters, family=family))


@pytest.mark.parametrize("item_columns", [["sku"], ["user", "when"], ["age", "price", "likes"]])
def test_any_columns_can_describe_the_items(item_columns):
    contexts = EVENTS.drop("label", *item_columns).head(5)
    items = EVENTS[item_columns].head(20).unique(maintain_order=True)
    assert_ranking_matches_predict(get_crossed_model(), contexts, items)


def test_a_table_without_lists_or_dates_is_ranked():
    events = EVENTS.select("user", "sku", "colour", "label")  # Encoded as dense rows.
    spec = DataSpec(columns={"sku": "category"}, crosses=[("user", "sku"), ("user", "colour")])
    model = fit_random_model(events, spec)
    assert_ranking_matches_predict(model, CONTEXTS[["user"]], ITEMS[["sku", "colour"]])


@pytest.mark.parametrize("max_chunk_floats", [1, 1000])
def test_exclusions_apply_in_every_chunk(max_chunk_floats, monkeypatch):
    monkeypatch.setattr(pooling, "MAX_CHUNK_FLOATS", max_chunk_floats)
    model = get_crossed_model()
    expected = predict_pairs(model)
    best_items, second_items = np.argsort(-expected)[:, :2].T
    exclude = CONTEXTS.select("user").with_columns(ITEMS["sku"][best_items])
    result = model.recommend(CONTEXTS, ITEMS, k=1, exclude=exclude)
    assert result["sku"].to_list() == ITEMS["sku"][second_items].to_list()
    assert_allclose(result["score"], np.sort(expected)[:, -2], atol=1e-5)


def test_empty_tables_give_empty_results():
    model = get_crossed_model()
    assert model.recommend(CONTEXTS.head(0), ITEMS).is_empty()
    assert model.recommend(CONTEXTS, ITEMS.head(0)).is_empty()


def test_evaluate_ranking_uses_the_corrected_scores():
    model = get_crossed_model()
    interactions = CONTEXTS.with_columns(ITEMS["sku"][predict_pairs(model).argmax(axis=1)])
    metrics = evaluate_ranking(model, interactions, ITEMS, k=1)
    assert (metrics["contexts"], metrics["recall@1"], metrics["ndcg@1"]) == (len(CONTEXTS), 1, 1)


@pytest.mark.parametrize("arguments", [(ONE_SIDED_CROSSES,), ()], ids=["one-sided", "spanning"])
def test_vectors_are_exact_with_crosses(arguments):
    model = get_crossed_model(*arguments)
    assert_ranking_matches_predict(model)
    catalogue = model.catalogue(ITEMS)
    dot_products = catalogue.context_vectors(CONTEXTS) @ catalogue.item_vectors().T
    expected = model.decision_function(cross_join(CONTEXTS, ITEMS))
    assert_allclose(dot_products.ravel(), expected, atol=1e-5)


def test_vectors_of_many_items_are_refused_with_a_spanning_cross(monkeypatch):
    monkeypatch.setattr(ranking, "MAX_CORRECTED_ITEMS", len(ITEMS) - 1)
    catalogue = get_crossed_model().catalogue(ITEMS)
    message = r"'mean\(sku\*user\)' combines context and item.*`crosses=None`"
    with pytest.raises(FieldwiseError, match=message):
        catalogue.item_vectors()
    with pytest.raises(FieldwiseError, match=message):
        catalogue.context_vectors(CONTEXTS)


def test_memory_does_not_grow_with_contexts_times_items():
    n_rows = 4000
    rng = np.random.default_rng(0)
    shoppers = pl.DataFrame({"shopper": [f"s{index}" for index in range(n_rows)]})
    products = pl.DataFrame({"product": [f"p{index}" for index in range(n_rows)]})
    events = shoppers.hstack(products).with_columns(label=rng.integers(2, size=n_rows))
    roles = dict.fromkeys(("shopper", "product"), "category")
    spec = DataSpec(min_count=1, columns=roles, crosses=[("shopper", "product")])
    model = fit_random_model(events, spec)
    assert_ranking_matches_predict(model, shoppers.head(2), products)

    tracemalloc.start()
    result = model.recommend(shoppers, products, k=1)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 64e6  # The keys and codes of all pairs would take 192 MB.
    last_scores = predict_pairs(model, shoppers.tail(1), products)
    assert result["score"][-1] == pytest.approx(last_scores.max(), abs=1e-5)


def test_the_command_and_the_request_handler_match_predict(cli, tmp_path):
    model = get_crossed_model()
    expected = -np.sort(-predict_pairs(model))[:, :3]
    model_path, contexts_path, items_path, output_path = (
        tmp_path / name for name in ("m.fw", "contexts.parquet", "items.parquet", "top.parquet")
    )
    model.save(model_path)
    CONTEXTS.write_parquet(contexts_path)
    ITEMS.write_parquet(items_path)
    cli("recommend", model_path, contexts_path, "--items", items_path, "-k", 3, "-o", output_path)
    assert_allclose(pl.read_parquet(output_path)["score"], expected.ravel(), atol=1e-5)

    config = ServerConfig()
    loaded_model = LoadedModel.from_model("id", model)
    loaded_model = replace(loaded_model, catalogue=model.catalogue(items_path))
    body = json.dumps({"context": CONTEXTS.row(0, named=True), "k": 3}, default=str).encode()
    assert_allclose(handle_recommend(loaded_model, body, config)["scores"], expected[0], atol=1e-5)
