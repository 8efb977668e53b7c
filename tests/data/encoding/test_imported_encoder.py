import re

import pytest

from fieldwise.data.encoding.imported_encoder import ImportedEncoder

ENCODER = ImportedEncoder(
    "torchfm", 9, n_known_fields=2, normalise=False, field_dims=(4, 5), columns=("user", "item")
)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peer": "vw"}, "the external tool is 'vw'; expected libffm or"),
        ({"normalise": 0}, "normalise is '0'; expected a boolean"),
        ({"n_ids": 9.0}, "n_ids is '9.0'; expected an integer"),
        ({"n_known_fields": True}, "n_known_fields is 'True'; expected an integer"),
        ({"n_ids": 0}, "n_ids is 0, which gives 0 features"),
        ({"n_known_fields": -1}, "n_known_fields is -1; expected 0 to"),
        ({"field_dims": [9, 0]}, "field_dims contains '0'; expected positive integers"),
        ({"field_dims": [9]}, "field_dims has length 1; expected n_known_fields, which is 2"),
        ({"field_dims": [4, 4]}, "field_dims sums to 8; expected n_ids, which is 9"),
        ({"columns": ["user", 1]}, "columns contains '1'; expected strings"),
        ({"columns": ["user", "user"]}, "columns repeats 'user'"),
        ({"columns": ["user"]}, "columns has length 1; expected that of field_dims, which is 2"),
    ],
)
def test_each_invalid_state_has_its_own_message(changes, message):
    state, tensors = ENCODER.to_state()
    with pytest.raises(ValueError, match=re.escape(message)):
        ImportedEncoder.from_state(state | changes, tensors)
