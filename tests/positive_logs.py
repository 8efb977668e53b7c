"""Synthetic logs of positives."""

import numpy as np
import polars as pl

N_STYLES = 4


def make_purchases(n_users=120, n_items=80, n_purchases=10, seed=0):
    """User u buys distinct items i with i % 4 == u % 4. `style` and `region` reveal the two."""
    rng = np.random.default_rng(seed)
    users = np.repeat(np.arange(n_users), n_purchases)
    ranks = np.concatenate(
        [rng.permutation(n_items // N_STYLES)[:n_purchases] for _ in range(n_users)]
    )
    frame = pl.DataFrame({"user": users, "item": ranks * N_STYLES + users % N_STYLES})
    return frame.with_columns(
        style=pl.format("s{}", pl.col("item") % N_STYLES),
        region=pl.format("r{}", pl.col("user") % N_STYLES),
    ).sample(fraction=1, shuffle=True, seed=seed)


def make_reads(n_rows=20_000, rows_per_item=100, seed=0):
    """Item i appears at row i * `rows_per_item`, and then fades. Rows are in time order."""
    rng = np.random.default_rng(seed)
    times = np.arange(n_rows)
    ages = rng.geometric(0.2, n_rows) - 1
    items = np.maximum(times // rows_per_item - ages, 0)
    return pl.DataFrame({"time": times, "user": rng.integers(300, size=n_rows), "item": items})


def compute_style_precision(ranker, users, items, k=5):
    """Return the fraction of the recommended items that are of the user's style."""
    lists = ranker.recommend(users, items, k)
    return (lists["user"] % N_STYLES == lists["item"] % N_STYLES).mean()


def list_top_items(ranker, items, k=5):
    """Return the top ids for an unknown user."""
    return ranker.recommend({"user": -1}, pl.DataFrame({"item": items}), k)["item"].to_list()
