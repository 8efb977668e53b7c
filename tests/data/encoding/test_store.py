from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fieldwise.data.encoding import store
from fieldwise.data.encoding.rows import Examples, Rows

BLOCK_ROWS = 20
WINDOW_BLOCKS = 5


def read_shuffled_epoch(n_rows, n_fields, *, is_weighted):
    """Return examples whose labels are their row indices, in the order of one epoch."""
    rows = Rows.from_dense(np.arange(n_rows * n_fields).reshape(n_rows, n_fields))
    labels = np.arange(n_rows, dtype=np.float32)
    sample_weights = np.ones(n_rows, np.float32) if is_weighted else None
    with patch.multiple(
        store,
        BLOCK_ENTRIES=BLOCK_ROWS * n_fields,
        WINDOW_BLOCKS=WINDOW_BLOCKS,
        MAX_IN_MEMORY_BYTES=1000,
    ):
        example_store = store.ExampleStore(n_fields, entries_per_row=n_fields)
        example_store.append(Examples(rows, labels, sample_weights))
        windows = example_store.finish().iter_shuffled_windows(np.random.default_rng(0))
        return Examples.concat([window.take(order) for window, order in windows])


@given(n_rows=st.integers(1, 300), n_fields=st.integers(1, 13))
def test_an_epoch_has_every_row_once_with_its_features(n_rows, n_fields):
    unweighted = read_shuffled_epoch(n_rows, n_fields, is_weighted=False)
    assert_array_equal(np.sort(unweighted.labels), np.arange(n_rows))
    expected_features = n_fields * unweighted.labels[:, None] + np.arange(n_fields)
    assert_array_equal(unweighted.rows.matrix, expected_features)
    weighted = read_shuffled_epoch(n_rows, n_fields, is_weighted=True)
    assert_array_equal(weighted.labels, unweighted.labels)


def test_consecutive_rows_of_an_epoch_come_from_every_block_of_the_window():
    row_indices = read_shuffled_epoch(BLOCK_ROWS * WINDOW_BLOCKS, 2, is_weighted=False).labels
    block_indices = row_indices.reshape(BLOCK_ROWS, WINDOW_BLOCKS) // BLOCK_ROWS
    assert_array_equal(np.sort(block_indices), np.tile(np.arange(WINDOW_BLOCKS), (BLOCK_ROWS, 1)))
    rows_of_one_block = row_indices[::WINDOW_BLOCKS]
    assert (np.diff(rows_of_one_block) < 0).sum() > 4
