"""Changes to a table that carry no information change the loss no more than the seed does."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from additive_log import sample_clicks
from hypothesis import given, settings
from hypothesis import strategies as st

from fieldwise import DataSpec, Settings, evaluate, fit

TABLE = sample_clicks(2500).with_columns(weight=np.random.default_rng(0).integers(1, 4, 2500))
TEST = sample_clicks(10_000, seed=1)
N_SEEDS = 5


def compute_loss(table, solver, seed):
    model = fit(table, DataSpec(weight="weight"), Settings(solver, seed=seed, threads=1))
    return evaluate(model, TEST)["logloss"]


@cache
def compute_seed_losses(solver):
    return np.array([compute_loss(TABLE, solver, seed) for seed in range(N_SEEDS)])


@pytest.mark.filterwarnings("ignore:.*rows are copies")
@pytest.mark.parametrize("solver", ["auto", "sgd"])
@settings(max_examples=5, deadline=None, derandomize=True)
@given(
    weight_scale=st.sampled_from([1e-4, 0.3, 1, 2, 1000]),
    copy_count=st.integers(1, 3),
    row_seed=st.integers(0, 100),
    columns=st.permutations(TABLE.columns),
)
def test_scaling_copying_and_reordering_act_like_a_seed(
    solver, weight_scale, copy_count, row_seed, columns
):
    table = pl.concat([TABLE] * copy_count).with_columns(pl.col("weight") * weight_scale)
    table = table[np.random.default_rng(row_seed).permutation(len(table))].select(columns)
    seed_losses = compute_seed_losses(solver)
    # Five seeds understate the range of all seeds.
    assert abs(compute_loss(table, solver, 0) - seed_losses.mean()) <= 2 * np.ptp(seed_losses)
    assert np.ptp(seed_losses) < 0.02 * seed_losses.mean()
