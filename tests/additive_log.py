"""A click log with known additive effects, whose columns range from few values to nearly unique."""

import numpy as np
import polars as pl

_EFFECTS = np.random.default_rng(3).normal(0, 0.8, (3, 300))
COLUMN_SIZES = {"user_id": 300, "item_id": 60, "slot": 4}


def sample_clicks(n_rows, seed=0, intercept=-1.5):
    rng = np.random.default_rng(seed)
    columns = {name: rng.integers(size, size=n_rows) for name, size in COLUMN_SIZES.items()}
    price = rng.uniform(1, 200, n_rows).round(2)
    logits = intercept + 0.5 - price / 200
    for effects, values in zip(_EFFECTS, columns.values()):
        logits += effects[values]
    labels = rng.random(n_rows) < 1 / (1 + np.exp(-logits))
    return pl.DataFrame({**columns, "price": price, "label": labels.astype(int)})
