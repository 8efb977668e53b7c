"""Input that may have lost digits or columns never scores without a message."""

import numpy as np
import pytest
from data.encoded import build_encoder_and_target, encode_data
from data.single_column import build_column_encoder, encode_as_records
from scipy import sparse

from fieldwise.data.readers.frames import FrameSource
from fieldwise.errors import DataError, FieldwiseWarning

ROUNDED_IDS_MESSAGE = "'x' holds long ids as floats"


def test_float32_ids_are_matched_with_a_warning_unless_they_collide():
    ids = 2**25 + np.array([1, 101, 200, 201])
    encoder = build_column_encoder(ids, "category")
    expected = encode_data(encoder, {"x": ids[:2]})
    floats = ids.astype(np.float32)
    with pytest.warns(FieldwiseWarning, match=ROUNDED_IDS_MESSAGE):
        assert encode_data(encoder, {"x": floats[:2]}) == expected
    with pytest.warns(FieldwiseWarning, match=ROUNDED_IDS_MESSAGE):
        assert encode_as_records(encoder, floats[:2]) == expected
    with pytest.raises(DataError, match="matches several training ids"):
        encode_data(encoder, {"x": floats})
    with pytest.warns(FieldwiseWarning, match=ROUNDED_IDS_MESSAGE):
        build_column_encoder(floats, "category")


@pytest.mark.parametrize(("convert", "width"), [(sparse.csr_array, 3), (np.asarray, 5)])
def test_a_matrix_of_another_width_gets_a_warning(convert, width, recwarn):
    source = FrameSource(convert(np.eye(4)), {"label": np.arange(4) % 2})
    encoder, _ = build_encoder_and_target(source)
    encoder = type(encoder).from_state(*encoder.to_state())
    encode_data(encoder, convert(np.eye(4)))
    assert not recwarn
    with pytest.warns(FieldwiseWarning, match=f"has {width} columns, but the model .* on 4"):
        encode_data(encoder, convert(np.eye(width)))
