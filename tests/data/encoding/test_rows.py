import re

import numpy as np
import pytest

from fieldwise.data.encoding.rows import Rows

VALID_ARRAYS = {"offsets": [0, 1, 2], "fields": [0, 1], "features": [0, 4], "values": [1, 1]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"n_fields": 3}, "they have 3 fields"),
        ({"features": [0, 5]}, "their features range from 0 to 5"),
        ({"features": [-1, 4]}, "their features range from -1 to 4"),
        ({"fields": [0, 2]}, "their fields range from 0 to 2"),
        ({"fields": [-1, 1]}, "their fields range from -1 to 1"),
        ({"offsets": [1, 1, 2]}, "offsets[0] is 1; expected 0"),
        ({"offsets": [0, 3, 2]}, "offsets decrease at row 1"),
        ({"values": [1]}, "have lengths (2, 2, 1); expected 2"),
    ],
)
def test_each_bounds_violation_has_its_own_message(changes, cause):
    arguments = {"n_fields": 2, **{name: np.array(items) for name, items in VALID_ARRAYS.items()}}
    Rows.from_sparse(**arguments).check_bounds(n_fields=2, n_features=5)
    with pytest.raises(ValueError, match=re.escape(cause)):
        Rows.from_sparse(**arguments | changes).check_bounds(n_fields=2, n_features=5)
