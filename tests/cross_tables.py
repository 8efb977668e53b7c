"""Synthetic tables whose labels depend on combinations of columns."""

import numpy as np
import polars as pl

from fieldwise import DataSpec, Settings
from fieldwise.training.preparation.loading import prepare_training_data
from fieldwise.training.preparation.request import TrainingRequest

START_TIME = np.datetime64("2024-03-01T00:00:00", "ms")


def draw_labels(scores, rng):
    return (rng.random(len(scores)) < 1 / (1 + np.exp(-scores))).astype(int)


def make_memory_table(n_rows=12_000, seed=0, effect_scale=3.0):
    """Each pair of a user and an item recurs about four times, and has its own random effect."""
    rng = np.random.default_rng(seed)
    n_pairs = n_rows // 4
    pairs = rng.integers(n_pairs, size=n_rows)
    users, items = rng.integers(90, size=(2, n_pairs))[:, pairs]
    scores = rng.normal(0, effect_scale, n_pairs)[pairs]
    return pl.DataFrame(
        {
            "user_id": users,
            "item_id": items,
            "device_id": rng.integers(5, size=n_rows),
            "page_id": rng.integers(40, size=n_rows),
            "label": draw_labels(scores, rng),
        }
    )


def make_triple_table(n_rows=20_000, seed=0):
    """Each combination of three columns has a random effect, which no pair can represent."""
    rng = np.random.default_rng(seed)
    a, b, c = (rng.integers(size, size=n_rows) for size in (5, 6, 12))
    scores = rng.normal(0, 2, (5, 6, 12))[a, b, c]
    return pl.DataFrame({"a_id": a, "b_id": b, "c_id": c, "label": draw_labels(scores, rng)})


def add_times(table, n_days=30, seed=0):
    """Add a column of ascending times."""
    seconds = np.sort(np.random.default_rng(seed).integers(n_days * 86_400, size=len(table)))
    return table.with_columns(time=pl.Series(START_TIME + seconds * 1000))


def prepare_data(table, valid=None, **spec_options):
    settings = Settings("sgd", validation_fraction=0, threads=1)
    request = TrainingRequest.open(table, DataSpec(**spec_options), settings, valid)
    return prepare_training_data(request, with_optional=True)


def find_members(data, *names):
    known = [transform.name for transform in data.problem.encoder.transforms]
    return tuple(sorted(map(known.index, names)))
