from dataclasses import replace
from typing import get_args

import polars as pl
import pyarrow as pa
import pytest
from data.encoded import encode_data
from data.single_column import DATETIMES, build_column_encoder, encode_as_records

from fieldwise.data.base.cells import TextCells
from fieldwise.data.encoding.table_encoder import TableEncoder
from fieldwise.data.encoding.transforms import KIND_DEFINITIONS, TransformKind


def test_every_kind_has_a_definition():
    assert set(KIND_DEFINITIONS) == set(get_args(TransformKind))


def test_a_date_is_encoded_with_its_hour_and_weekday():
    encoder = build_column_encoder(DATETIMES)
    _, first_hour_bin, first_weekday_bin, _ = encoder.feature_starts + 1
    rows = encode_data(encoder, {"x": DATETIMES})
    for time, row in zip(DATETIMES, rows, strict=True):
        _, hour_feature, weekday_feature = (feature for _, feature, _ in row)
        assert hour_feature - first_hour_bin == time.hour
        assert weekday_feature - first_weekday_bin == time.weekday()


@pytest.mark.parametrize(("role", "item_value"), [("list", 0.5), ("list-sum", 1)])
def test_a_list_has_the_same_entries_in_any_order_and_format(role, item_value):
    encoder = build_column_encoder([["folk", "jazz"], ["jazz"], []], role)
    two_item_row = [(0, 1, item_value), (0, 3, item_value)]
    missing_row = [(0, 2, 1)]

    two_item_cells = [["jazz", "folk"], {"folk", "jazz"}, "folk|jazz", '["folk", "jazz"]']
    cells = [*two_item_cells, [], None, ""]
    expected = [two_item_row] * 4 + [missing_row] * 3
    assert encode_data(encoder, {"x": cells}) == expected
    assert encode_as_records(encoder, cells) == expected

    lists = [["folk", "jazz"], None, []]
    for frame in pl.DataFrame({"x": lists}), pa.table({"x": lists}).to_pandas():
        assert encode_data(encoder, frame) == [two_item_row, missing_row, missing_row]


def test_a_new_kind_needs_only_a_definition_to_load_and_to_encode_records(monkeypatch):
    def split_words(cells, separator):
        texts = [text.replace(" ", "|") for text in cells.to_strings()]
        return TextCells.from_strings(texts).as_lists()

    definition = replace(KIND_DEFINITIONS["list-sum"], kernel_code=None, split_cells=split_words)
    monkeypatch.setitem(KIND_DEFINITIONS, "words", definition)
    state, tensors = build_column_encoder(["folk|jazz", "jazz"], "list-sum").to_state()
    state["terms"][0]["kind"] = "words"
    encoder = TableEncoder.from_state(state, tensors)
    # The record kernel would look up the whole cell as one item.
    assert encode_as_records(encoder, ["folk jazz"]) == [[(0, 1, 1), (0, 2, 1)]]
