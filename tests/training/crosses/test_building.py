"""Counting crosses and encoding them, against plain references."""

from bisect import bisect_left

import numpy as np
import polars as pl
import pytest
from cross_tables import add_times, find_members, make_memory_table, prepare_data
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fieldwise.data.encoding.transforms import STATISTIC_COUNT_EDGES
from fieldwise.data.readers.frames import FrameSource
from fieldwise.training.crosses import building
from fieldwise.training.crosses.building import Cross, add_crosses
from fieldwise.training.crosses.counting import FoldCounter
from fieldwise.training.crosses.folds import N_FOLDS, HashedFolds, TimeFolds, choose_folds

TABLE = make_memory_table(2000)
WITH_LISTS = TABLE.with_columns(tags=pl.Series([["a", "b"][: i % 3] for i in range(len(TABLE))]))


def cross_table(table, kind="statistic", names=("user_id", "item_id"), valid=None, **options):
    data = prepare_data(table, valid, min_count=1, **options)
    folds = choose_folds(data, None)
    crossed = add_crosses(data, [Cross(find_members(data, *names), kind)], folds, None)
    return crossed, folds.assign_training_rows(data.problem.examples.load_all())


def get_cross_bins(rows, encoder):
    features = rows.arrays.features - encoder.feature_starts[-2]
    return features[features >= 0]


def get_training_bins(data):
    return get_cross_bins(data.problem.examples.load_all().rows, data.problem.encoder)


def compute_reference_bin(transform, labels, weights):
    level = bisect_left(STATISTIC_COUNT_EDGES, weights.sum())
    mean = ((weights * labels).sum() + transform.prior) / (weights.sum() + 1)
    n_mean_bins = len(transform.edges) + 1
    return level and 1 + (level - 1) * n_mean_bins + bisect_left(transform.edges, mean)


@pytest.mark.parametrize("variant", ["dense", "lists", "pooled", "weighted", "dated"])
def test_statistics_match_a_count_over_the_visible_rows(variant):
    table = {"lists": WITH_LISTS, "dated": add_times(TABLE)}.get(variant, TABLE)
    options = {"fields": {"who": ["user_id", "page_id"]}} if variant == "pooled" else {}
    if variant == "weighted":
        table = table.with_columns(weight=1.0 + np.arange(len(table)) % 3)
        options = {"weight": "weight"}
    data, folds = cross_table(table, **options)
    weights = data.problem.examples.load_all().sample_weights_or_ones  # Normalized.
    assert (weights != 1).any() == (variant == "weighted")
    encoder = data.problem.encoder
    pairs = (table["user_id"] * 1000 + table["item_id"]).to_numpy()
    labels = table["label"].to_numpy()

    def compute_bin(is_visible):
        return compute_reference_bin(encoder.crosses[0], labels[is_visible], weights[is_visible])

    is_visible_fold = np.less if variant == "dated" else np.not_equal
    expected = [
        compute_bin((pairs == pair) & is_visible_fold(folds, fold))
        for pair, fold in zip(pairs, folds)
    ]
    assert len(set(expected)) > 10
    assert_array_equal(get_training_bins(data), expected)

    expected = [compute_bin(pairs == pair) for pair in pairs]
    rows = encoder.encode(FrameSource(table).read_batch(0, len(table)))
    assert_array_equal(get_cross_bins(rows, encoder), expected)
    rows = encoder.encode_records(table[:50].to_dicts())
    assert_array_equal(get_cross_bins(rows, encoder), expected[:50])


def test_a_training_row_sees_neither_its_own_label_nor_that_of_its_copies():
    # Swapping two labels keeps the prior. So few copies are not left out.
    rows = [TABLE["label"].arg_min(), TABLE["label"].arg_max()]
    table = pl.concat([TABLE, TABLE[rows]])
    rows += [len(TABLE), len(TABLE) + 1]
    original = get_training_bins(cross_table(table)[0])
    labels = table["label"].to_numpy().copy()
    labels[rows] = 1 - labels[rows]
    changed = get_training_bins(cross_table(table.with_columns(label=labels))[0])
    assert_array_equal(changed[rows], original[rows])
    assert (changed != original).any()


def test_an_embedded_cross_has_a_feature_for_each_frequent_combination():
    data, _ = cross_table(TABLE, "cross", ("device_id", "page_id"))
    _, codes, counts = np.unique(
        TABLE["device_id"] * 100 + TABLE["page_id"], return_inverse=True, return_counts=True
    )
    bins = get_training_bins(data)
    is_frequent = counts[codes] >= building.MIN_EMBEDDED_COUNT
    assert_array_equal(bins > 0, is_frequent)
    n_frequent = len(set(codes[is_frequent]))
    assert len(set(zip(bins[is_frequent], codes[is_frequent]))) == n_frequent == bins.max()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("user_id", "item_id"), "mean(item_id*user_id)"),
        (("device_id", "parity_id"), "device_id*parity_id"),
        (("user_id", "parity_id"), "parity_id*user_id"),  # Rare, but the user determines it.
    ],
)
def test_the_counts_determine_the_kind(names, expected):
    data, _ = cross_table(TABLE.with_columns(parity_id=pl.col("user_id") % 2), None, names)
    assert data.problem.encoder.field_names[-1] == expected


def test_only_the_most_frequent_keys_are_kept_within_the_limit(monkeypatch):
    counts = cross_table(TABLE)[0].problem.encoder.statistics[4].counts
    monkeypatch.setattr(building, "MAX_KEYS_PER_CROSS", 40)
    limited = cross_table(TABLE)[0].problem.encoder.statistics[4].counts
    assert_array_equal(limited, np.sort(counts)[::-1][:40])


@given(
    rows=st.lists(st.tuples(st.integers(-9, 9), st.integers(0, N_FOLDS - 1)), max_size=60),
    max_keys=st.integers(0, 25),
)
def test_a_counter_has_exact_totals_for_the_keys_that_it_admits(rows, max_keys):
    counter = FoldCounter(max_keys)
    for key, fold in rows:
        counter.add(np.array([key]), np.array([fold]), np.float32([1]), np.float32([key]))
    keys, counts, sums = counter.get_counts()
    assert keys.tolist() == list(dict.fromkeys(key for key, _ in rows))[:max_keys]
    expected = [[rows.count((key, fold)) for fold in range(N_FOLDS)] for key in keys]
    assert counts.tolist() == expected
    assert_array_equal(sums, counts * keys[:, None])


def test_rows_are_ordered_by_time_unless_validation_rows_lie_inside_the_period():
    table = add_times(TABLE)
    assert type(choose_folds(prepare_data(table), None)) is TimeFolds
    assert type(choose_folds(prepare_data(table[:1700], table[1700:]), None)) is TimeFolds
    assert type(choose_folds(prepare_data(table[::2], table[1::2]), None)) is HashedFolds


def test_a_numeric_time_column_orders_the_rows_too():
    data = prepare_data(TABLE.with_columns(tick=np.arange(len(TABLE)) / 7))
    folds = choose_folds(data, "tick").assign_training_rows(data.problem.examples.load_all())
    assert (np.diff(folds.astype(int)) >= 0).all()
    assert set(folds) == set(range(N_FOLDS))
