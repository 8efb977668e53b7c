import numpy as np
import polars as pl
import pytest
from external_model_files import N_FEATURES, make_weights, serialize_libffm

from fieldwise import DataError
from fieldwise.interop import import_libffm


@pytest.mark.parametrize(
    ("n_factors", "sse"), [(4, True), (4, False), (6, True), (6, False), (8, False)]
)
@pytest.mark.parametrize("normalise", [True, False])
def test_both_layouts_match_the_reference(
    write_file, assert_reference_scores, n_factors, sse, normalise
):
    _, _, factors = make_weights(n_factors)
    model = import_libffm(write_file(serialize_libffm(factors, normalise, sse)))
    assert_reference_scores(model, "ffm", (0, np.zeros(N_FEATURES), factors), normalise)


def test_input_that_libffm_cannot_score_is_rejected(write_file):
    _, _, factors = make_weights(4)
    model = import_libffm(write_file(serialize_libffm(factors, normalise=False)))
    for data, cause in [
        (write_file("1 3:1 4:1\n", "rows.svm"), "without fields"),
        (pl.DataFrame({"a": [1]}), "is a table"),
        (write_file("1 0:3:1e25 1:4:1e25\n", "rows.ffm"), "overflow"),
    ]:
        with pytest.raises(DataError, match=cause):
            model.predict(data)
