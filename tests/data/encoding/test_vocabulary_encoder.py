import re
import warnings

import numpy as np
import pytest
from data.encoded import build_encoder_and_target, read_batches
from data.single_column import build_column_encoder, make_labeled_table

from fieldwise.data.encoding.entry_encoder import EntryEncoder
from fieldwise.data.encoding.table_encoder import TableEncoder


@pytest.fixture
def encoder_state():
    """The state and tensors of three transforms: a category, a number and a category."""
    table = make_labeled_table(a=["p", "q", "p"], b=[0.5, 1.5, 2.5], c=["r", "s", "r"])
    encoder, _ = build_encoder_and_target(table)
    state, tensors = encoder.to_state()
    TableEncoder.from_state(state, tensors)
    return state, tensors


def test_mostly_unseen_values_are_reported_once():
    encoder = build_column_encoder(["Oslo", "Bern"] * 20)
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        for city in "Oslo", "OSLO", "BERN":
            (batch,) = read_batches({"x": [city] * 30})
            encoder.warn_about_drift(encoder.encode(batch), batch)
    (warning,) = caught_warnings
    assert str(warning.message).startswith("100% of the values in 'x' were not seen")


@pytest.mark.parametrize(
    ("index", "changes", "message"),
    [
        (0, {"column": 3}, "'column' is '3'; expected a string"),
        (0, {"field": None}, "'field' is 'None'; expected a string"),
        (0, {"loose": 1}, "'loose' is '1'; expected a boolean"),
        (0, {"day_first": "yes"}, "'day_first' is 'yes'; expected a boolean or null"),
        (0, {"kind": "entries"}, "column 'a' has the kind 'entries'; expected category or"),
        (0, {"kind": "index"}, "has the kind 'index'"),
        (0, {"kind": []}, "has the kind '[]'"),
        (1, {"edges": [np.nan]}, "column 'b' has a bin edge that is NaN"),
        (1, {"edges": [2, 1]}, "column 'b' has unsorted bin edges"),
        (1, {"edges": range(9)}, "features; expected 11 for 9 bin edges"),
        (
            1,
            {"summary": [2, 1, 0, 0]},
            "column 'b' has the summary '[2, 1, 0, 0]'; expected a finite",
        ),
        (2, {"field": "a"}, "field 'a' are in 2 separate ranges"),
    ],
)
def test_each_invalid_transform_has_its_own_message(encoder_state, index, changes, message):
    state, tensors = encoder_state
    state["terms"][index] |= changes
    with pytest.raises(ValueError, match=re.escape(message)):
        TableEncoder.from_state(state, tensors)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("keys", lambda keys: keys.astype(np.int32), "'keys' has dtype int32; expected int64"),
        ("counts", np.atleast_2d, "'counts' has 2 dimensions; expected 1"),
        ("starts", lambda starts: starts[:-1], "'starts' has length 3; expected 4"),
        ("starts", lambda starts: starts + 1, "'starts' begins with 1; expected 0"),
        ("starts", np.zeros_like, "'starts' has an empty or negative range"),
        ("keys", lambda keys: keys[:1], "'keys' has length 1"),
        ("counts", lambda counts: counts[:1], "'counts' has length 1"),
        ("text_lengths", lambda lengths: lengths[:1], "'text_lengths' has length 1"),
        ("scales", lambda _: np.ones(1, np.float32), "'scales' has length 1"),
        ("text", lambda text: text[:1], "'text' has length 1; expected 4"),
        ("counts", lambda counts: np.full_like(counts, np.inf), "'counts' has NaN or infinite"),
        ("keys", np.zeros_like, "two features have the salted key"),
    ],
)
def test_each_invalid_tensor_has_its_own_message(encoder_state, name, corrupt, message):
    state, tensors = encoder_state
    tensors[name] = corrupt(tensors[name])
    with pytest.raises(ValueError, match=re.escape(message)):
        TableEncoder.from_state(state, tensors)


def test_a_state_needs_transforms_that_suit_the_encoder(encoder_state):
    state, tensors = encoder_state
    with pytest.raises(ValueError, match="has 0 transforms; expected 1 to"):
        TableEncoder.from_state(state | {"terms": []}, tensors)
    with pytest.raises(ValueError, match="has the kind 'category'; expected entries"):
        EntryEncoder.from_state(state | {"id_ranges": None}, tensors)
