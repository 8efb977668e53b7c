import json

import pytest
from data.encoded import (
    build_encoder_and_target,
    convert_rows_to_lists,
    encode_data,
    get_treatments,
    read_batches,
    write_file,
)
from data.sample_files import (
    COLUMN_NAMES,
    ROWS,
    assert_equivalent_to_sample_table,
    assert_file_is_rejected,
    set_chunk_size,
)

from fieldwise.data.readers.text import TextFile

RECORDS = [dict(zip(COLUMN_NAMES, row)) for row in ROWS]
INVALID_JSON_BY_MESSAGE = {
    "line 3: not JSON": '{"label": 1}\n\n{"label": 0,}\n',
    "line 1: not JSON": '// clicks\n{"label": 1}\n',
    "line 2: not a JSON object": '{"label": 1}\n[0]\n',
    "'user': A cell holds a dict": '{"label": 1, "user": 7}\n{"label": 0, "user": {"id": 7}}',
    "line 3: not JSON .Expecting ',' or": '[{"label": 1},\n{"label": 0}\n{"label": 0}]',
    "line 2: not JSON .Expecting value": '[{"label": 1},\n]',
    "line 1: not JSON .Expecting ',' or": '[{"label": 1}',
    "row 2: not a JSON object": '[{"label": 1}, 7]',
    "line 1: .* too deeply nested": '[{"a": ' + "[" * 100_000,
}


def format_json_lines(records):
    return "\n".join(map(json.dumps, records))


def test_json_lines_give_the_same_rows_as_csv(tmp_path):
    assert_equivalent_to_sample_table(tmp_path, format_json_lines(RECORDS))


def test_json_array_gives_the_same_rows_as_csv(tmp_path):
    assert_equivalent_to_sample_table(tmp_path, json.dumps(RECORDS, indent=2))


@pytest.mark.parametrize("message", INVALID_JSON_BY_MESSAGE)
def test_invalid_json_is_rejected_with_its_location_and_cause(message, tmp_path):
    assert_file_is_rejected(tmp_path, INVALID_JSON_BY_MESSAGE[message], message)


@pytest.mark.parametrize("format_records", [format_json_lines, json.dumps], ids=["lines", "array"])
def test_key_that_first_appears_in_a_later_batch_is_a_column(format_records, tmp_path, monkeypatch):
    set_chunk_size(monkeypatch, 50)
    monkeypatch.setattr(TextFile.iter_blocks, "__defaults__", (50,))
    records = [{"label": 1, "tag": "x"}, *[{"label": 0}] * 9, {"label": 1, "late": "y"}]
    source = write_file(tmp_path, format_records(records))
    batches = read_batches(source)
    assert len(batches) > 2
    cells = [cell for batch in batches for cell in batch.read_column("late").to_strings()]
    assert cells == [""] * 10 + ["y"]
    assert get_treatments(source) == {"late": "category", "tag": "category"}


@pytest.mark.parametrize("block_size", [1, 7, 64])
def test_array_is_parsed_across_any_block_boundary(block_size, tmp_path, monkeypatch):
    monkeypatch.setattr(TextFile.iter_blocks, "__defaults__", (block_size,))
    records = [{"a": '}, {"\\' + "é😀" * i, "b": -1.5e-7 * i, "c": [True, None]} for i in range(9)]
    batches = read_batches(write_file(tmp_path, "\ufeff" + json.dumps(records, indent=1)))
    assert [record for batch in batches for record in batch.records] == records
    assert max(map(len, batches)) <= 2


@pytest.mark.parametrize("format_records", [format_json_lines, json.dumps], ids=["lines", "array"])
def test_nested_objects_are_columns_with_dotted_names(format_records, tmp_path, monkeypatch):
    set_chunk_size(monkeypatch, 50)
    monkeypatch.setattr(TextFile.iter_blocks, "__defaults__", (50,))
    users = [None] * 5 + [{"id": 7}] * 5 + [{"id": 8, "geo": {"city": "Oslo"}}]
    records = [{"label": index % 2, "user": user} for index, user in enumerate(users)]
    source = write_file(tmp_path, format_records(records))
    assert get_treatments(source) == {"user.id": "category", "user.geo.city": "category"}
    encoder, _ = build_encoder_and_target(source)
    assert encode_data(encoder, source) == convert_rows_to_lists(encoder.encode_records(records))
