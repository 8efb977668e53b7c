"""Contexts and items for `get_shop_model`, and an assertion for top-k results."""

from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
from numpy.testing import assert_allclose
from random_models import CONTEXT_COLUMNS, ITEM_COLUMNS, fit_random_model, make_shop_table

from fieldwise.data.spec import DataSpec

N_UNSEEN_ITEMS = 3  # Shifting the ids by this much moves the highest out of the vocabulary.

EVENTS = make_shop_table(200, seed=1)
ITEMS = (
    EVENTS.select(ITEM_COLUMNS)
    .unique("sku", keep="first", maintain_order=True)
    .with_columns(sku=pl.col("sku") + N_UNSEEN_ITEMS, title=pl.lit("not an input"))
)
CONTEXTS = EVENTS.select(CONTEXT_COLUMNS).unique("user", keep="first", maintain_order=True).head(6)
CONTEXT = CONTEXTS.row(0, named=True)


@cache
def get_positives_model():
    """Return a model of positives, which has one field for each side."""
    spec = DataSpec(
        fields={"context": CONTEXT_COLUMNS, "item": ITEM_COLUMNS}, columns={"sku": "category"}
    )
    model = fit_random_model(make_shop_table(), spec)
    target = replace(
        model.target, task="ranking", item_columns=tuple(ITEM_COLUMNS), context_id="user"
    )
    return replace(model, target=target)


def assert_top_k(results, pair_predictions, k):
    """Compare each context's result of `Catalogue.top` with a (contexts, items) matrix."""
    assert np.ptp(pair_predictions, axis=1).min() > 1e-3
    for (item_rows, predictions), expected in zip(results, pair_predictions, strict=True):
        assert_allclose(predictions, np.sort(expected)[::-1][:k], atol=1e-5)
        assert_allclose(predictions, expected[item_rows], atol=1e-5)
        assert len(set(item_rows)) == len(item_rows)
