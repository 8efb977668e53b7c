import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fieldwise.data.base.key_counter import KeyCounter

KEYS = st.integers(-(2**63), 2**63 - 1) | st.integers(0, 9)  # The small range gives duplicates.


@given(st.lists(st.lists(KEYS, max_size=30)))
def test_codes_and_counts_match_a_dict(key_batches):
    counter = KeyCounter(capacity=2)  # Small, to force rehashing.
    expected_counts = {}
    for keys in key_batches:
        codes, _ = counter.add(np.array(keys, np.int64))
        for key in keys:
            expected_counts[key] = expected_counts.get(key, 0) + 1
        assert codes.tolist() == [list(expected_counts).index(key) for key in keys]
    assert counter.counts.tolist() == list(expected_counts.values())
