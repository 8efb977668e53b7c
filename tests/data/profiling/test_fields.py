import pytest
from data.encoded import build_encoder_and_target, encode_data
from data.single_column import make_labeled_table

from fieldwise import FieldwiseError

TABLE = make_labeled_table(age=[1, 2], job=[1, 2], item=[1, 2])


def test_pooled_columns_share_a_field_but_no_features():
    encoder, _ = build_encoder_and_target(TABLE, fields={"user": ["age", 1]})
    assert list(encoder.field_names) == ["item", "user"]
    assert encode_data(encoder, TABLE)[0] == [(0, 1, 1), (1, 4, 1), (1, 7, 1)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"a": ["age"], "b": ["age"]}, "'age', which is also in 'a'"),
        ({"a": ["label"]}, "'label', which is not an input"),
        ({"job": ["age"]}, "has the name of a column"),
    ],
)
def test_invalid_fields_are_rejected(fields, message):
    with pytest.raises(FieldwiseError, match=message):
        build_encoder_and_target(TABLE, fields=fields)
