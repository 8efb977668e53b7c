import random
import warnings

import pytest
from data.encoded import build_encoder_and_target, encode_data

from fieldwise.errors import FieldwiseWarning

RNG = random.Random(0)
IDS = [7123 * 10**14 + RNG.randrange(10**14) for _ in range(40)]
MESSAGE = "Column 'user(_id)?' holds ids that a spreadsheet has rounded"


def build_encoder(name, values):
    columns = {name: list(map(str, values)) * 5, "label": [0, 1] * 100}
    return build_encoder_and_target(columns)[0]


@pytest.mark.parametrize("name", ["user_id", "user"])
def test_scientific_notation_gets_a_warning_in_training_and_in_scoring(name):
    ids = [value // 1000 for value in IDS]
    rounded_ids = [f"{value:.5E}" for value in ids]
    with pytest.warns(FieldwiseWarning, match=MESSAGE):
        build_encoder(name, rounded_ids)
    with pytest.warns(FieldwiseWarning, match=MESSAGE):
        encode_data(build_encoder("user_id", ids), {"user_id": rounded_ids[:1]})


def test_ids_of_fifteen_significant_digits_get_a_warning():
    with pytest.warns(FieldwiseWarning, match=MESSAGE):
        build_encoder("user_id", [value // 1000 * 1000 for value in IDS])


def test_exact_ids_and_large_quantities_get_no_warning():
    with warnings.catch_warnings(action="error"):
        build_encoder("user_id", IDS)
        build_encoder("assets", [f"{1.37**i * 1e9:.5E}" for i in range(40)])
