"""Parsing of libffm and libsvm text."""

import gzip
import re
import sys
from importlib import import_module

import numpy as np
import pytest
from data.encoded import (
    build_encoder_and_target,
    encode_data,
    encode_training_data,
    read_batches,
    write_file,
)
from data.sample_files import LIBFFM_TEXT, LIBSVM_TEXT, set_chunk_size
from hypothesis import given
from hypothesis import strategies as st

from fieldwise import DataError

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def make_line_rewriter(rewrite_tokens):
    """Return a function that replaces each line's tokens by `rewrite_tokens(label, *entries)`."""
    return lambda text: "".join(
        " ".join(rewrite_tokens(*line.split())) + "\n" for line in text.splitlines()
    )


SIGNED_LABELS = {"0": "-1", "1": "+1"}
TEXT_REWRITERS = {
    "tabs": lambda text: text.replace(" ", "\t"),
    "repeated spaces": lambda text: text.replace(" ", "   "),
    "reversed entries": make_line_rewriter(lambda label, *entries: [label, *entries[::-1]]),
    "trailing spaces and crlf": lambda text: text.replace("\n", " \r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n"),
    "no final newline": str.rstrip,
    "byte-order mark": lambda text: "\ufeff" + text,
    "exponents": lambda text: text.replace("0.0025", "2.5e-3").replace(":1 ", ":1.0 "),
    "signed labels": make_line_rewriter(lambda label, *entries: [SIGNED_LABELS[label], *entries]),
    "float labels": make_line_rewriter(lambda label, *entries: [label + ".0", *entries]),
    "zero-padded ids": lambda text: text.replace("9:0.0", "009:0.0"),
    "explicit zeros": lambda text: re.sub(r"(\S+):0.0025", r"\1:0.0025 \1:0", text),
    "comments": lambda text: "# made today\n" + text.replace("\n", " # row: 1\n"),
    "qid": make_line_rewriter(lambda label, *entries: [label, "qid:4", *entries]),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: zstd.compress(text.encode()),
}
IDS = st.integers(0, 2**63 - 1) | st.integers(0, 9)
ENTRIES = st.tuples(IDS, IDS, st.just(1) | st.floats(-(2.0**90), 2.0**90, width=32))


@pytest.mark.parametrize("text", [LIBFFM_TEXT, LIBSVM_TEXT], ids=["libffm", "libsvm"])
@pytest.mark.parametrize("variant", TEXT_REWRITERS)
def test_text_formatting_does_not_change_the_rows(variant, text, tmp_path):
    treatments, rows, labels = encode_training_data(write_file(tmp_path, text))
    assert [len(row) for row in rows] == [3] * 30
    rewritten = write_file(tmp_path, TEXT_REWRITERS[variant](text))
    assert encode_training_data(rewritten) == (treatments, rows, labels)


def test_entry_parsing_matches_int_and_float(tmp_path):
    @given(st.lists(st.lists(ENTRIES, min_size=1, max_size=5), min_size=1, max_size=5))
    def check_round_trip(rows):
        lines = [" ".join(["1", *("{}:{}:{}".format(*entry) for entry in row)]) for row in rows]
        entries = read_batches(write_file(tmp_path, "\n".join(lines)))[0].entries
        actual = zip(entries.fields.tolist(), entries.features.tolist(), entries.values.tolist())
        assert list(actual) == [entry for row in rows for entry in row]
        assert np.diff(entries.offsets).tolist() == list(map(len, rows))

    check_round_trip()


@pytest.mark.parametrize(
    "token",
    ["3:17", "3:17:", "3:x:1", "x:17:1", "-3:17:1", "3:17:14:9:1", "3:17:nan", "3:17:inf", "3::1",
     "3:17:1e40", "3:17:1,250", "3:17:1%ID_4", "17"],
)  # fmt: skip
def test_malformed_token_is_rejected_with_its_line_number(token, tmp_path):
    lines = (LIBFFM_TEXT * 30).splitlines()
    lines[811] += f" {token} 2:4:1"
    with pytest.raises(DataError, match=f"rows.txt, line 812: '{re.escape(token)}' "):
        build_encoder_and_target(write_file(tmp_path, "\n".join(lines)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LIBFFM_TEXT + "```\n", "line 31: '```' is not field:feature:value"),
        (LIBFFM_TEXT + "0:1:1\n", "line 31: column 'label' has no label"),
        (LIBSVM_TEXT + "1 0:1:1\n", "line 31: '0:1:1' is not feature:value"),
        ("1  0,4,2.5 1,7,1\n0 0,3,1\n", "line 1: '0,4,2.5' is not field:feature:value"),
        ("1,0:4:1,1:7:1\n0,0:3:1,1:2:1\n", "line 1: .* spaces between"),
        ("0:4:1 1:7:1\n", "has no labels"),
    ],
    ids=["code fence", "one unlabeled", "mixed", "inner commas", "outer commas", "all unlabeled"],
)
def test_line_with_another_syntax_is_rejected(text, message, tmp_path):
    with pytest.raises(DataError, match=message):
        build_encoder_and_target(write_file(tmp_path, text))


@pytest.mark.parametrize("text", [LIBFFM_TEXT, LIBSVM_TEXT], ids=["libffm", "libsvm"])
@pytest.mark.parametrize("prefixes", [("0:1", "1:2.5"), ("-1:1", "+1:2.5"), ("0", "1:2.5")])
def test_label_weight_prefix_gives_sample_weights(prefixes, text, tmp_path):
    expected = encode_training_data(write_file(tmp_path, text))
    rewrite = make_line_rewriter(lambda label, *entries: [prefixes[int(label)], *entries])
    source = write_file(tmp_path, rewrite(text))
    assert encode_training_data(source) == expected
    _, target = build_encoder_and_target(source)
    assert target.read_sample_weights(read_batches(source)[0]).tolist() == [1, 2.5] * 15


@pytest.mark.parametrize(
    "text", ["0:1 5:1\n1:1 6:1\n", "0:0.3 1:0.5 2:1\n1:0.7 2:1\n", "1:0.3 2:4\n1:0.2 2:5\n"]
)
def test_first_entry_of_an_unlabeled_line_is_not_a_weighted_label(text, tmp_path):
    (batch,) = read_batches(write_file(tmp_path, text))
    assert len(batch.entries.features) == text.count(":")


def test_weighted_labels_are_detected_in_a_file_that_is_sorted_by_label(tmp_path):
    (batch,) = read_batches(write_file(tmp_path, "0:1 1:1 7:1\n" * 300 + "1:5 2:1 7:1\n"))
    assert batch.read_numbers("weight")[-2:].tolist() == [1, 5]


def test_weighted_label_after_the_head_is_not_a_feature(tmp_path):
    (batch,) = read_batches(write_file(tmp_path, LIBSVM_TEXT * 200 + "1:5 7:1\n"))
    assert batch.entries.take(np.array([6000])).features.tolist() == [7]
    assert batch.read_numbers("weight")[-2:].tolist() == [1, 5]


def test_labels_are_optional_for_scoring(tmp_path):
    encoder, _ = build_encoder_and_target(write_file(tmp_path, LIBFFM_TEXT))
    expected = encode_data(encoder, write_file(tmp_path, LIBFFM_TEXT))
    unlabeled_text = re.sub("(?m)^. ", "", LIBFFM_TEXT)
    assert encode_data(encoder, write_file(tmp_path, unlabeled_text)) == expected


def test_field_and_feature_names_are_preserved(tmp_path):
    text = "1 user:age#20:1 ad:1e3:1\n0 user:age#30:1 ad:1000:1\n0 user:age#30:1 ad:Åsa:1\n"
    encoder, _ = build_encoder_and_target(write_file(tmp_path, text))
    assert list(encoder.field_names) == ["ad", "user"]
    assert encoder.vocabulary.texts.to_strings() == ["", "1e3", "", "Åsa", "", "age#30", "age#20"]


def test_chunk_size_does_not_change_rows_or_line_numbers(tmp_path, monkeypatch):
    text = "".join(f"{i % 2} 0:{i % 7}:1 1:{'n' * (i % 9 < 2)}{i % 11}:0.5\n\n" for i in range(90))
    expected = encode_training_data(write_file(tmp_path, text))
    set_chunk_size(monkeypatch, 300)
    assert len(read_batches(write_file(tmp_path, text))) > 1
    assert encode_training_data(write_file(tmp_path, text)) == expected
    with pytest.raises(DataError, match="line 181: '0:1'"):
        build_encoder_and_target(write_file(tmp_path, text + "1 0:1"))
