"""Clicks on items whose traits are a noisy linear function of their vectors."""

from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl

import fieldwise
from fieldwise.training.settings import Settings

LENGTH = 48
N_TRAITS = 2
N_USERS = 40
FAST_OPTIONS = {"solver": "sgd", "n_factors": 4, "l2": 3.0, "learning_rate": 0.4, "max_epochs": 6}
SETTINGS = Settings(threads=1, **FAST_OPTIONS)


class Clicks(NamedTuple):
    training: pl.DataFrame
    unseen: pl.DataFrame  # Rows of other items.
    unseen_logits: np.ndarray


def draw_vectors(kind, count, rng):
    """Return vectors and their traits."""
    vectors = rng.standard_normal((count, LENGTH))
    traits = vectors @ np.linalg.qr(rng.standard_normal((LENGTH, N_TRAITS)))[0]
    if kind == "low rank":
        traits = rng.standard_normal((count, N_TRAITS))
        vectors += traits @ rng.standard_normal((N_TRAITS, LENGTH))
    elif kind == "unit norm":
        vectors = (vectors + 2) / np.linalg.norm(vectors + 2, axis=1, keepdims=True)
    elif kind == "unscaled":
        vectors = (vectors + 500) * np.geomspace(1e-2, 1e3, LENGTH)
    return vectors.astype(np.float32), traits + 0.1 * rng.standard_normal(traits.shape)


@cache
def make_vector_clicks(kind="isotropic", n_items=600, n_rows=15_000):
    """With as many items as rows, each row has its own vector."""
    rng = np.random.default_rng(0)
    vectors, traits = draw_vectors(kind, n_items + 1000, rng)
    tastes = 1.4 * rng.standard_normal((N_USERS, N_TRAITS))

    def make_rows(items):
        users = rng.integers(N_USERS, size=len(items))
        logits = (tastes[users] * traits[items]).sum(axis=1)
        labels = (rng.logistic(size=len(items)) < logits).astype(int)
        columns = {"user_id": users, "item_id": items, "vector": vectors[items], "label": labels}
        return pl.DataFrame(columns), logits

    training, _ = make_rows(rng.permutation(n_rows) % n_items)
    return Clicks(training, *make_rows(n_items + np.arange(3000) % 1000))


def fit_model(data, valid=None, settings=SETTINGS, **spec):
    spec = fieldwise.DataSpec(**{"crosses": None} | spec)
    return fieldwise.fit(data, spec, settings, valid)


@cache
def get_vector_model():
    return fit_model(make_vector_clicks().training)


def make_records(count=12):
    """Return dicts of unseen items. The second has no vector."""
    records = make_vector_clicks().unseen.drop("label").head(count).to_dicts()
    records[1]["vector"] = None
    return records


def get_projection(model, column="vector"):
    return next(item.projection for item in model.encoder.transforms if item.column == column)
