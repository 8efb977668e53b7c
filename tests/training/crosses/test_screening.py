import numpy as np
import pytest
from cross_tables import add_times, find_members, make_memory_table, make_triple_table, prepare_data
from numpy.testing import assert_allclose

from fieldwise.data.base.key_counter import build_hash_table
from fieldwise.kernels.solvers.screening import sum_by_key
from fieldwise.training.crosses.folds import choose_folds
from fieldwise.training.crosses.screening import CrossScreener, ScoredRows


def test_the_kernel_matches_a_sum_in_numpy():
    rng = np.random.default_rng(0)
    columns = rng.integers(6, size=(3, 500), dtype=np.int32)
    hashes = rng.integers(2**60, size=6)
    keys = hashes[columns[0]] + hashes[columns[2]]
    known_keys = np.unique(keys)[::2]
    folds = rng.integers(3, size=500, dtype=np.uint8)
    values = rng.standard_normal((500, 4), np.float32)
    totals = np.zeros((len(known_keys), 3, 4), np.float32)
    table = build_hash_table(known_keys)
    sum_by_key(columns, np.array([0, 2]), hashes, table, folds, values, totals)
    expected = [
        [values[(keys == key) & (folds == fold)].sum(axis=0) for fold in range(3)]
        for key in known_keys
    ]
    assert_allclose(totals, expected, atol=1e-5)


def screen_constant_model(data, time_folds=None, is_allowed=lambda members: True):
    training, validation = (
        ScoredRows(store.load_all(), np.full(len(store), data.problem.initial_score))
        for store in (data.problem.examples, data.validator.examples)
    )
    screener = CrossScreener(data.problem, training, validation, time_folds, lambda: None)
    selected = screener.select_crosses(range(len(data.problem.encoder.transforms)), 4, is_allowed)
    return [cross.members for cross in selected]


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_the_pair_with_an_effect_is_selected_first(task):
    table = make_memory_table()
    data = prepare_data(table[:10_000], table[10_000:], task=task)
    pair = find_members(data, "user_id", "item_id")
    assert screen_constant_model(data)[0] == pair
    assert pair not in screen_constant_model(data, is_allowed=lambda members: members != pair)


def test_a_selected_pair_is_extended_to_a_triple():
    table = make_triple_table()
    assert (0, 1, 2) in screen_constant_model(prepare_data(table[:16_000], table[16_000:]))


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_nothing_is_selected_for_random_labels(task):
    table = make_memory_table(effect_scale=0)
    assert screen_constant_model(prepare_data(table[:10_000], table[10_000:], task=task)) == []


def test_with_time_folds_a_pair_that_recurs_only_at_one_time_has_no_gain():
    table = add_times(make_memory_table().sort("user_id", "item_id"))
    is_validation = np.arange(len(table)) % 6 == 0
    data = prepare_data(table.filter(~is_validation), table.filter(is_validation))
    pair = find_members(data, "user_id", "item_id")
    assert pair in screen_constant_model(data)
    folds = choose_folds(prepare_data(table.filter(~is_validation)), None)
    assert pair not in screen_constant_model(data, folds)
