import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from model.ranking_data import CONTEXT, CONTEXTS, EVENTS, ITEMS
from random_models import get_shop_model

from fieldwise import FieldwiseError
from fieldwise.model import pooling

UNKNOWN_ID = 5


def test_r27_excluded_items_are_omitted_without_padding_the_result():
    model = get_shop_model()
    items = ITEMS.head(8)
    excluded_ids = items["sku"].to_list()[:5]
    unfiltered = model.recommend(CONTEXT, items, k=10)
    filtered = model.recommend(CONTEXT, items, k=10, exclude=excluded_ids)
    assert len(filtered) == 3
    assert filtered.equals(unfiltered.filter(~pl.col("sku").is_in(excluded_ids)))
    empty = model.recommend(CONTEXT, items, k=10, exclude=items["sku"])
    assert empty.is_empty()
    assert empty.schema == unfiltered.schema


@pytest.mark.parametrize(
    "convert_ids",
    [list, set, np.array, pd.Series, lambda ids: map(str, ids), lambda ids: {"sku": ids}],
    ids=["list", "set", "array", "series", "string iterator", "table"],
)
def test_exclude_accepts_any_container_of_ids(convert_ids):
    model = get_shop_model()
    excluded_ids = [*ITEMS["sku"][:30], UNKNOWN_ID]
    remaining_ids = ITEMS["sku"][30:].to_list()
    result = model.recommend(CONTEXT, ITEMS, k=100, exclude=convert_ids(excluded_ids))
    assert sorted(result["sku"]) == sorted(remaining_ids)
    result = model.recommend(CONTEXTS, ITEMS, k=100, exclude=convert_ids(excluded_ids))
    assert sorted(result["sku"]) == sorted(remaining_ids * len(CONTEXTS))


def test_a_scalar_excludes_the_item_with_that_value_of_item_id():
    items = ITEMS.with_columns(code="c" + pl.col("sku").cast(str))
    catalogue = get_shop_model().catalogue(items, item_id="code")
    result = catalogue.recommend(CONTEXT, k=100, exclude=items["code"][0])
    assert set(result["code"]) == set(items["code"][1:])


@pytest.mark.parametrize("renames", [{}, {"user": "a", "sku": "b"}], ids=["by name", "by position"])
def test_a_table_of_pairs_excludes_items_for_each_context(renames, monkeypatch):
    monkeypatch.setattr(pooling, "MAX_CHUNK_FLOATS", 500)  # Forces several chunks of contexts.
    model = get_shop_model()
    pairs = EVENTS.select("user", "sku")
    repeated_user = CONTEXTS.head(1).with_columns(age=pl.col("age") + 10)
    contexts = pl.concat([CONTEXTS, repeated_user])
    expected = [
        model.recommend(context, ITEMS, k=30, exclude=pairs.filter(user=context["user"])["sku"])
        for context in contexts.to_dicts()
    ]
    result = model.recommend(contexts, ITEMS, k=30, exclude=pairs.rename(renames))
    assert result["sku"].equals(pl.concat(expected)["sku"])


def test_one_context_loses_only_its_own_pairs():
    model = get_shop_model()
    pairs = EVENTS.select("user", "sku")
    own_ids = pairs.filter(user=CONTEXT["user"])["sku"]
    expected = model.recommend(CONTEXT, ITEMS, k=100, exclude=own_ids)
    assert 10 < len(expected) < len(ITEMS)
    assert model.recommend(CONTEXT, ITEMS, k=100, exclude=pairs).equals(expected)
    reversed_context = dict(reversed(CONTEXT.items()))
    assert model.recommend(reversed_context, ITEMS, k=100, exclude=pairs).equals(expected)
    actual = model.recommend(reversed_context, ITEMS, k=100, exclude=EVENTS, context_id="user")
    assert actual.equals(expected)
    with pytest.raises(FieldwiseError, match="exclude has no column 'user'.* `context_id`"):
        model.recommend(CONTEXT, ITEMS, exclude=pairs.rename({"user": "buyer"}))


@pytest.mark.parametrize("context", [CONTEXT, CONTEXTS], ids=["dict", "frame"])
def test_rows_of_the_catalogue_are_excluded_for_every_context(context):
    result = get_shop_model().recommend(context, ITEMS, k=100, exclude=ITEMS[2:])
    assert set(result["sku"]) == set(ITEMS["sku"][:2])


def test_memory_is_not_quadratic_in_repeated_ids():
    repeats = np.zeros(1000, int)
    excluded_id = ITEMS["sku"][0]
    offers = pl.concat([ITEMS, ITEMS[repeats].with_columns(price=np.arange(1000.0))])
    catalogue = get_shop_model().catalogue(offers)
    contexts = CONTEXTS[repeats[:20]]
    pairs = pl.DataFrame({"user": CONTEXT["user"], "sku": [excluded_id] * 1000})
    catalogue.recommend(contexts, exclude=pairs[:1])  # Loads the kernels.
    tracemalloc.start()
    results = [
        catalogue.recommend(contexts, k=100, exclude=pairs),
        catalogue.recommend(CONTEXT, k=100, exclude=pairs["sku"]),
    ]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4_000_000  # One int64 for each pair of repeats would take 8 MB.
    for result in results:
        assert set(result["sku"]) == set(ITEMS["sku"]) - {excluded_id}
