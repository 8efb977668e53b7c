import json
from datetime import date

import polars as pl
import pytest
from model.ranking_data import CONTEXT, ITEMS
from random_models import get_shop_model

COLUMNS = {
    "in_stock": [True, False, True, None],
    "code": ["007", "7", "07", "7"],
    "weight": [0.1, 2.5, None, 10.0],
    "genres": [["rock", "pop"], ["pop"], [], ["jazz"]],
    "added": [date(2024, 1, day) for day in (1, 2, 3, 4)],
}
TABLE = ITEMS.head(4).with_columns(**{name: pl.Series(cells) for name, cells in COLUMNS.items()})
CASES = [
    ({}, [0, 1, 2, 3]),
    ({"in_stock": True}, [0, 2]),
    ({"In Stock": "TRUE", "code": ["007", 7]}, [0]),
    ({"in_stock": None}, [3]),
    ({"in_stock": {"!=": False}}, [0, 2, 3]),
    ({"code": 7}, [1, 3]),
    ({"code": []}, []),
    ({"weight": ["2.50", 10, 0.1]}, [0, 1, 3]),
    ({"weight": {"<=": 0.1}}, [0]),
    ({"weight": {">": "0.1", "<": 10}}, [1]),
    ({"weight": {">=": 2.5}}, [1, 3]),
    ({"genres": "pop"}, [0, 1]),
    ({"genres": {"!=": {"rock", "jazz"}}}, [1, 2]),
    ({"added": date(2024, 1, 2)}, [1]),
    ({"added": {">": "2024-01-02"}}, [2, 3]),
]


@pytest.mark.parametrize("form", ["float32", "pandas", "csv", "json"])
def test_a_filter_has_one_meaning_for_every_form_of_the_items(form, tmp_path):
    items = tmp_path / "items"
    if form == "csv":
        TABLE.with_columns(pl.col(pl.List(str)).list.join("|")).write_csv(items, float_precision=2)
    elif form == "json":
        items.write_text(json.dumps(TABLE.to_dicts(), default=str))
    else:
        items = TABLE.to_pandas() if form == "pandas" else TABLE.cast({"weight": pl.Float32})
    catalogue = get_shop_model().catalogue(items)
    for item_filter, expected_rows in CASES:
        rows, _ = catalogue.top(CONTEXT, filter=item_filter)
        assert sorted(rows) == expected_rows, item_filter
        rows, _ = catalogue.top(CONTEXT, filter=item_filter, candidates=TABLE["sku"][1:])
        assert sorted(rows) == [row for row in expected_rows if row], item_filter
