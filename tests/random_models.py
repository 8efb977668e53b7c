"""Models with fitted encoders and random weights, so that every term affects the score."""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl

from fieldwise.data.spec import DataSpec
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings

CONTEXT_COLUMNS = ["user", "age", "likes", "when"]
ITEM_COLUMNS = ["sku", "colour", "price", "tags"]
# The field "taste" has both context columns and item columns.
POOLED_FIELDS = {"taste": ["likes", "colour", "tags"], "who": ["user", "age"]}
FIRST_SKU = 10**17  # Above 2^53, so a conversion to float would corrupt the ids.
SECONDS_PER_DAY = 86_400


def make_shop_table(n_rows=400, seed=0):
    """Return a table of ids, text with nulls, numbers, timestamps and variable-length lists."""
    rng = np.random.default_rng(seed)

    def make_list_column():
        lengths = rng.integers(4, size=n_rows)
        lists = [rng.choice(list("abcdef"), length).tolist() for length in lengths]
        return pl.Series(lists, dtype=pl.List(pl.String))

    def make_timestamp_column():
        seconds = rng.integers(60 * SECONDS_PER_DAY, size=n_rows)
        return (seconds * 1000).astype("datetime64[ms]")

    return pl.DataFrame(
        {
            "user": [f"u{user}" for user in rng.integers(12, size=n_rows)],
            "age": rng.choice([20, 30, 40], n_rows),
            "likes": make_list_column(),
            "when": make_timestamp_column(),
            "sku": FIRST_SKU + rng.integers(40, size=n_rows),
            "colour": rng.choice(np.array(["red", "green", "blue", None]), n_rows).tolist(),
            "price": rng.lognormal(size=n_rows).round(2),
            "tags": make_list_column(),
            "label": rng.integers(2, size=n_rows),
        }
    )


def fit_random_model(data, spec=None, family="ffm", seed=0):
    """Fit a model to `data`, and then replace its weights with random ones."""
    settings = Settings(solver="sgd", family=family, n_factors=3, max_epochs=2, threads=1)
    with warnings.catch_warnings(action="ignore"):
        model = fit(data, spec, settings)
    rng = np.random.default_rng(seed)
    parameters = model.parameters
    parameters.bias = -0.4
    parameters.linear[:] = rng.normal(0, 0.3, parameters.linear.shape)
    parameters.factors[:] = rng.normal(0, 0.3, parameters.factors.shape)
    return replace(model, state={})


@cache
def get_shop_model(family="ffm", task="binary", pooled=False, seed=0):
    """Return a cached model of `make_shop_table`. Callers must not modify it."""
    roles = {"sku": "category", "likes": "list-sum"}
    spec = DataSpec(task=task, fields=POOLED_FIELDS if pooled else {}, columns=roles)
    return fit_random_model(make_shop_table(), spec, family, seed)


def cross_join(contexts, items):
    """Return a row for each (context, item) pair, ordered by context and then by item."""
    return contexts.join(items, how="cross", maintain_order="left_right")
