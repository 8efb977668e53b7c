import numpy as np
import pytest

from fieldwise.data.base.cells import TextCells
from fieldwise.data.encoding.table_encoder import TableEncoder
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.encoding.vocabulary import ValueCounts, build_vocabulary

pytest.importorskip("matplotlib")
from fieldwise.report.identifiers import is_id_like

CATEGORIES = {"north": 500, "south": 500}


def build_encoder(column, counts_by_value):
    transforms = [ColumnTransform(column, "category", column)]
    texts = TextCells.from_strings(list(counts_by_value))
    counts = np.array(list(counts_by_value.values()), float)
    value_counts = ValueCounts(texts.compute_keys(numeric_keys=False), counts, texts)
    return TableEncoder(transforms, build_vocabulary(transforms, [value_counts], min_count=2))


@pytest.mark.parametrize("column", ["user", "userId", "USERID", "order_id", "E-Mail", "name 2"])
def test_a_name_can_mark_an_id(column):
    assert is_id_like(build_encoder(column, CATEGORIES), 0)


@pytest.mark.parametrize("column", ["user_country", "paid", "liquid", "device", "c7", "0"])
def test_a_few_frequent_values_are_categories(column):
    assert not is_id_like(build_encoder(column, CATEGORIES), 0)


@pytest.mark.parametrize(
    "counts_by_value",
    [
        {f"v{index}": 100 for index in range(60)},
        {f"v{index}": 3 for index in range(10)},
        CATEGORIES | {f"v{index}": 1 for index in range(300)},
        CATEGORIES | {"ann@example.com": 500},
        CATEGORIES | {"192.0.2.7": 500},
        CATEGORIES | {"(555) 010-0199": 500},
        CATEGORIES | {"68fd1e64": 500},
    ],
    ids=["many", "small table", "mostly rare", "email", "address", "phone", "digest"],
)
def test_the_values_can_mark_an_id(counts_by_value):
    assert is_id_like(build_encoder("c7", counts_by_value), 0)
