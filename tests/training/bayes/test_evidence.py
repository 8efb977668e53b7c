import numpy as np
import polars as pl
import pytest
from sampler_inputs import build_design, build_problem, make_factorial_table

from fieldwise.data.spec import DataSpec
from fieldwise.training.bayes.evidence import estimate_evidence
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings

PAIR = 2  # The component after the two linear ones.
N_VALUES = 4
ROWS_PER_PATTERN_PAIR = 2  # Each combination of values is repeated.
N_PATTERN_PAIRS = N_VALUES**2


def estimate_pair_evidence(interaction, main_effects, row_information):
    """Each chain's pair has `interaction`, and its own multiple of a main effect of field a."""
    table = make_factorial_table(a=N_VALUES, b=N_VALUES)
    design = build_design(build_problem(pl.concat([table] * ROWS_PER_PATTERN_PAIR)))
    pairs = design.get_pattern_pair_slice(PAIR)
    left_signs, right_signs = (-1) ** design.arrays.pattern_pairs[pairs].T
    contributions = np.zeros((2, design.pattern_pair_offsets[-1]), np.float32)
    contributions[:, pairs] = 5 + left_signs * (interaction * right_signs + np.c_[main_effects])
    information = np.full(design.n_rows, row_information, np.float32)
    return estimate_evidence(design, {PAIR: 4}, list(contributions), information)[PAIR]


def test_evidence_is_the_covariance_of_the_chains_times_the_information():
    expected = 0.5**2 * 3 * ROWS_PER_PATTERN_PAIR * N_PATTERN_PAIRS
    assert estimate_pair_evidence(0.5, [0, 0], row_information=3) == pytest.approx(expected)


def test_differences_between_chains_that_noise_can_explain_give_no_evidence():
    assert estimate_pair_evidence(0, [1, -1], row_information=0.5) < 0


def test_opposite_main_effects_do_not_cancel_a_strong_interaction():
    assert estimate_pair_evidence(0.5, [1, -1], row_information=100) > 100


@pytest.mark.parametrize("seed", [0, 13, 17])  # The covariance of their chains is negative.
def test_the_sampler_keeps_a_pair_that_is_confounded_with_linear_weights(seed):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(6, size=4000), rng.integers(6, size=4000)
    expected = a + (a + b) % 2
    table = pl.DataFrame(
        {
            "a": [f"a{value}" for value in a],
            "b": [f"b{value}" for value in b],
            "label": expected + rng.normal(0, 0.1, 4000),
        }
    )
    settings = Settings("bayes", max_epochs=3, seed=seed, threads=1)
    model = fit(table, DataSpec(task="regression"), settings)
    assert np.sqrt(np.mean((model.predict(table) - expected) ** 2)) < 0.05
