"""Encoding of sparse input: libffm text, libsvm text, sparse matrices and equivalent dicts."""

import warnings

import numpy as np
import pytest
from data.encoded import (
    build_encoder_and_target,
    convert_rows_to_lists,
    encode_data,
    encode_training_data,
    read_batches,
    write_file,
)
from data.sample_files import LIBFFM_TEXT, LIBSVM_TEXT
from scipy import sparse

from fieldwise import DataError, FieldwiseError
from fieldwise.data.profiling import value_counters
from fieldwise.errors import FieldwiseWarning


def test_feature_ids_may_restart_in_each_field(tmp_path):
    def encode_with_id_offset(id_offset):
        text = "".join(f"{i % 2} 0:{i % 3}:1 1:{i % 4 + id_offset}:1\n" for i in range(12))
        return encode_training_data(write_file(tmp_path, text))

    treatments, rows, labels = encode_with_id_offset(100)
    assert encode_with_id_offset(0) == (treatments, rows, labels)
    assert len({feature for row in rows for _, feature, _ in row}) == 7


def test_downsampling_keeps_frequent_features_and_their_names(tmp_path, monkeypatch):
    monkeypatch.setattr(value_counters, "MAX_ENTRIES", 100)
    text = "".join(f"{i % 2} 0:rare{i}:1 0:top:3\n" for i in range(400))
    encoder, _ = build_encoder_and_target(write_file(tmp_path, text))
    vocabulary = encoder.vocabulary
    assert len(vocabulary) <= 100
    assert vocabulary.texts.to_strings()[1] == "top"
    assert vocabulary.counts[1] == 400
    assert vocabulary.scales[1] == pytest.approx(1 / 3)


def test_field_or_feature_may_repeat_in_a_row(tmp_path):
    _, rows, _ = encode_training_data(write_file(tmp_path, "1 0:4:1 0:5:1 1:4:1\n0 0:4:1 0:4:1\n"))
    assert rows == [[(0, 1, 1), (0, 2, 1), (1, 4, 1)], [(0, 1, 1), (0, 1, 1)]]


def test_unseen_ids_get_the_fallback_feature_and_unknown_fields_are_dropped(tmp_path):
    encoder, _ = build_encoder_and_target(write_file(tmp_path, "1 0:2:1\n0 0:9:1\n"))
    assert encode_data(encoder, write_file(tmp_path, "0:5:1\n0:77:1 4:2:1\n")) == [[(0, 0, 1)]] * 2
    (batch,) = read_batches(write_file(tmp_path, "1:2:1\n" * 20))
    rows = encoder.encode(batch)
    with pytest.warns(FieldwiseWarning, match="no entry in any of the model's fields"):
        encoder.warn_about_drift(rows, batch)
    with warnings.catch_warnings(action="error"):  # The warning is issued only once.
        encoder.warn_about_drift(rows, batch)


def test_large_values_are_scaled_and_clipped(tmp_path):
    encoder, _ = build_encoder_and_target(write_file(tmp_path, "1 0:1:4000\n0 0:1:-4000\n"))
    rows = encode_data(encoder, write_file(tmp_path, "0:1:2000\n0:1:1e9\n"))
    assert [value for row in rows for _, _, value in row] == pytest.approx([0.5, 32])


def test_a_value_in_the_training_range_is_not_clipped(tmp_path):
    text = "1 0:1:2\n0 0:1:-3\n" * 2000 + "1 0:1:-5000\n"
    encoder, _ = build_encoder_and_target(write_file(tmp_path, text))
    rows = encode_data(encoder, write_file(tmp_path, "0:1:-5000\n0:1:2500\n0:1:10000\n"))
    assert [value for row in rows for _, _, value in row] == pytest.approx([-8, 4, 16])


def test_a_model_file_without_max_value_clips_at_8(tmp_path):
    encoder, _ = build_encoder_and_target(write_file(tmp_path, "1 0:1:1\n0 0:1:1\n"))
    state, tensors = encoder.to_state()
    del state["max_value"]
    rows = encode_data(encoder.from_state(state, tensors), write_file(tmp_path, "0:1:20\n"))
    assert [value for row in rows for _, _, value in row] == [8]


def test_records_and_tables_give_the_same_rows_as_libffm_text(tmp_path):
    encoder, _ = build_encoder_and_target(write_file(tmp_path, LIBFFM_TEXT))
    expected = encode_data(encoder, write_file(tmp_path, "0:1:1 1:3:1 1:4:1 2:9:0.5\n0:2:1\n1\n"))
    records = [{0: 1, "1": [3, "004"], 2: {9: 0.5}}, {0: 2.0}, {0: None}]
    assert encode_data(encoder, records) == expected
    for record, expected_row in zip(records, expected, strict=True):
        assert convert_rows_to_lists(encoder.encode_records([record])) == [expected_row]
    assert encode_data(encoder, {"0": ["002"], "1": [None], "2": [None]}) == expected[1:2]
    with pytest.raises(DataError, match="none of the model's fields"):
        encoder.encode_records([{"user": 1}])


def test_id_ranges_assign_fields_to_libsvm_text_and_sparse_matrices(tmp_path):
    fields = {"user": ["0-1", 2], "item": range(3, 8)}
    encoder, _ = build_encoder_and_target(write_file(tmp_path, LIBSVM_TEXT), fields=fields)
    assert encoder.id_fields.ranges == ((0, 2, "user"), (3, 7, "item"))
    assert list(encoder.field_names) == ["item", "rest", "user"]
    expected = encode_data(encoder, write_file(tmp_path, "2:1 3:1 9:0.5\n"))
    assert [field for field, _, _ in expected[0]] == [0, 1, 2]
    noncanonical_matrix = sparse.csr_array(([0.25, 1, 0, 1, 0.25], [9, 3, 4, 2, 9], [0, 5]))
    assert encode_data(encoder, noncanonical_matrix) == expected
    with pytest.raises(DataError, match="holds nan in row 0, column 1"):
        encode_data(encoder, sparse.csr_array([[0, np.nan]]))
    with pytest.raises(DataError, match="Give libsvm text or a sparse matrix"):
        encode_data(encoder, write_file(tmp_path, LIBFFM_TEXT))


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"a": "0-5", "b": [5]}, "Id 5 is in both 'a' and 'b'"), ({"a": ["age"]}, "Give ids")],
)
def test_invalid_id_ranges_are_rejected(fields, message, tmp_path):
    with pytest.raises(FieldwiseError, match=message):
        build_encoder_and_target(write_file(tmp_path, LIBSVM_TEXT), fields=fields)
