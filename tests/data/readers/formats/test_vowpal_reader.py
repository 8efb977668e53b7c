"""Vowpal Wabbit text, compared with the same rows as libffm text."""

import pytest
from data.encoded import build_encoder_and_target, encode_training_data, read_batches, write_file
from data.sample_files import assert_file_is_rejected, set_chunk_size

from fieldwise.data.caching.source import open_cached_source

LIBFFM_TEMPLATE = "{label} user:u{user}:1 user:age:0.5 item:{item}:1"
VOWPAL_TEMPLATES = {
    "plain": "{label} |user u{user} age:0.5 |item {item}",
    "tight": "{label} |user u{user} age:.5|item {item}|unused",
    "padded": " {label}  |user  u{user}\tage:5e-1  |item {item}:1 \r\n",
    "tag": "{label} row{user}|user u{user} age:0.5 |item {item}",
    "numeric tag": "{label} 7|user u{user} age:0.5 |item {item}",
    "importance and quoted tag": "{label} 1.0 'id |user u{user} age:0.5 |item {item}",
    "scaled and repeated namespace": "{label} |user:2 age:0.25 |item {item} |user u{user}",
}


def format_lines(template):
    rows = (template.format(label=i % 2 * 2 - 1, user=i % 3, item=i % 5) for i in range(30))
    return "\n".join(rows) + "\n"


@pytest.mark.parametrize("variant", VOWPAL_TEMPLATES)
def test_namespaces_are_fields(variant, tmp_path):
    expected = encode_training_data(write_file(tmp_path, format_lines(LIBFFM_TEMPLATE)))
    assert [len(row) for row in expected[1]] == [3] * 30
    actual = encode_training_data(write_file(tmp_path, format_lines(VOWPAL_TEMPLATES[variant])))
    assert actual == expected


def test_default_namespace_and_text_values(tmp_path):
    source = write_file(tmp_path, "1 | price:.2 city:oslo\n0 | price:.1 new\n")
    encoder, _ = build_encoder_and_target(source)
    assert list(encoder.field_names) == ["default"]
    assert set(encoder.vocabulary.texts.to_strings()) == {"", "price", "city:oslo", "new"}


def test_importance_weight_in_a_later_chunk_is_a_sample_weight(tmp_path, monkeypatch):
    set_chunk_size(monkeypatch, 200)
    source = write_file(tmp_path, format_lines(VOWPAL_TEMPLATES["plain"]) + "1 2.5 |item 3\n")
    source = open_cached_source(source)
    _, target = build_encoder_and_target(source)
    weights = [w for batch in read_batches(source) for w in target.read_sample_weights(batch)]
    assert weights == [1] * 30 + [2.5]


def test_rows_to_score_need_no_label(tmp_path):
    (batch,) = read_batches(write_file(tmp_path, "|a x y\n'id |a x\nid|a z\n"))
    assert batch.names == []
    assert batch.entries.offsets.tolist() == [0, 2, 3, 4]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 |a x:nan", "'x:nan' does not end in a finite number"),
        ("1 |a x:1,250", "'x:1,250' does not end in a finite number"),
        ("1 |a :3", "':3' has no name"),
        ("1:0.5 2:1 |a x", "'1:0.5' is not a label"),
        ("1 1 0.3 |a x", "'0.3' is an initial prediction"),
        ("1 x y", "'1' is on a line with no bar"),
    ],
)
def test_invalid_token_is_rejected_with_its_line_number(line, message, tmp_path):
    content = format_lines(VOWPAL_TEMPLATES["plain"]) + line
    assert_file_is_rejected(tmp_path, content, f"line 31: in Vowpal Wabbit text, {message}")


@pytest.mark.parametrize(
    "line", ["1|New York|Science Fiction", "1 | New York | 12:30", "1\t7\tDrama|Science Fiction"]
)
def test_table_with_bars_is_not_vowpal_wabbit_text(line, tmp_path):
    (batch,) = read_batches(write_file(tmp_path, f"{line}\n" * 5))
    assert batch.entries is None and len(batch.names) == 3
