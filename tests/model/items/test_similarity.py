from itertools import product

import numpy as np
import polars as pl
import pytest
from model.ranking_data import ITEMS, get_positives_model
from numpy.testing import assert_allclose
from random_models import cross_join, fit_random_model, get_shop_model, make_shop_table

from fieldwise import FieldwiseError
from fieldwise.data.encoding.rows import Examples
from fieldwise.data.spec import DataSpec
from fieldwise.model.explanation.mean_row import record_feature_means
from fieldwise.model.items import embeddings

ITEM_ID = ITEMS["sku"][0]


@pytest.mark.parametrize(("family", "min_width"), [("ffm", 1), ("ffm", 1000), ("fm", 1000)])
def test_similarity_is_the_correlation_of_scores_over_contexts(family, min_width, monkeypatch):
    monkeypatch.setattr(embeddings, "MIN_DEDUPLICATED_WIDTH", min_width)
    # The columns are independent, and their values are not equally frequent.
    contexts = pl.DataFrame(list(product("aaabcd", "xyyz")), ["user", "site"], orient="row")
    items = make_shop_table(12).select("colour", "tags", sku=pl.int_range(pl.len()))
    pairs = cross_join(contexts, items)
    log = pairs.with_columns(label=pl.int_range(pl.len()) % 2)
    model = fit_random_model(log, DataSpec(columns={"sku": "category"}), family)
    # Training's frequencies leave out the validation rows.
    examples = Examples(model.encoder.encode_records(pairs.to_dicts()), np.zeros(len(pairs)))
    model.encoder = record_feature_means(model.encoder, examples)
    scores = model.decision_function(pairs).reshape(len(contexts), len(items))

    # A score without any item entry is the context's own term.
    catalogue = model.catalogue(items)
    context_terms = catalogue.context_vectors(contexts)[:, -1:]
    expected = np.corrcoef((scores - context_terms).T)[3]
    result = catalogue.find_similar(3, k=100)
    assert sorted(result["sku"]) == [sku for sku in range(12) if sku != 3]
    assert result["score"].is_sorted(descending=True)
    assert np.ptp(result["score"].to_numpy()) > 0.5
    assert_allclose(result["score"], expected[result["sku"]], atol=1e-4)


@pytest.mark.parametrize("get_model", [get_shop_model, get_positives_model])
def test_the_filter_candidates_and_exclusions_only_remove_items(get_model):
    catalogue = get_model().catalogue(pl.concat([ITEMS, ITEMS]))
    everything = catalogue.find_similar(ITEM_ID, k=100)
    assert sorted(everything["sku"]) == sorted(ITEMS["sku"][1:])
    result = catalogue.find_similar(
        str(ITEM_ID), 5, ITEMS["sku"][1:9], candidates=ITEMS[:30], filter={"price": {">": 0.5}}
    )
    expected = everything.filter(pl.col("price") > 0.5, pl.col("sku").is_in([*ITEMS["sku"][9:30]]))
    assert result["sku"].equals(expected["sku"].head(5))


@pytest.mark.parametrize(
    ("family", "item_id", "message"),
    [
        ("ffm", 5, "The catalogue has no item whose 'sku' is '5'"),
        ("ffm", [ITEM_ID], "Give one id"),
        ("linear", ITEM_ID, "has no factors"),
    ],
)
def test_an_unknown_id_or_a_linear_model_is_rejected(family, item_id, message):
    with pytest.raises(FieldwiseError, match=message):
        get_shop_model(family).catalogue(ITEMS).find_similar(item_id)
