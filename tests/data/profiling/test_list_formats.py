"""Lists in text give the features of the same lists in a frame, on every scoring path."""

import json
from dataclasses import replace

import numpy as np
import pytest
from data.encoded import build_encoder_and_target, convert_rows_to_lists, encode_data

from fieldwise import DataError
from fieldwise.data.base.cells import TextCells
from fieldwise.data.encoding.table_encoder import TableEncoder

LABELS = [0, 1, 0, 1]
ID_LISTS = [[501, 7], [7], [], [12, 501, -3]]
WORD_LISTS = [["New York", "it's"], ['12" é😀', "a, b\\"], [], ["it's"]]
PRINTERS = {
    "list": str,
    "json": json.dumps,
    "tuple": lambda items: str(tuple(items)),
    "set": lambda items: str(set(items)),
    "numpy str": lambda items: np.array2string(np.array(items), max_line_width=9),
    "numpy repr": lambda items: repr(np.array(items)),
    "numpy scalars": lambda items: str(list(np.array(items))),
}


def assert_texts_equal_lists(texts, lists, **spec_options):
    encoder, _ = build_encoder_and_target({"x": texts, "label": LABELS}, **spec_options)
    encoder = TableEncoder.from_state(*encoder.to_state())
    expected = encode_data(encoder, {"x": lists})
    assert [len(row) for row in expected] == [len(items) or 1 for items in lists]
    assert encoder.feature_starts[0] not in [entry[1] for row in expected for entry in row]
    assert encode_data(encoder, {"x": texts}) == expected
    assert encode_data(encoder, {"x": [lists[0], *texts[1:]]}) == expected
    for text, row in zip(texts, expected):
        assert convert_rows_to_lists(encoder.encode_records([{"x": text}])) == [row]


@pytest.mark.parametrize("separator", ["|", "^", " ", ",", ", ", ";"])
def test_separator_is_inferred_and_stored(separator):
    texts = [separator.join(map(str, items)) for items in ID_LISTS]
    assert_texts_equal_lists(texts, ID_LISTS, columns={"x": "list"})


@pytest.mark.parametrize("separator", ["|", "^", ","])
def test_spaces_and_parentheses_inside_items_are_kept(separator):
    lists = [["Science Fiction", "Drama"], ["(no genres listed)"], ["Film Noir"], ["Drama"]]
    assert_texts_equal_lists(list(map(separator.join, lists)), lists, columns={"x": "list"})


@pytest.mark.parametrize("lists", [ID_LISTS, WORD_LISTS], ids=["ids", "words"])
@pytest.mark.parametrize("printer", PRINTERS)
def test_printed_lists_are_parsed(printer, lists):
    texts = list(map(PRINTERS[printer], lists))
    assert_texts_equal_lists(texts, lists, columns={"x": "list"})
    if lists is ID_LISTS:
        assert_texts_equal_lists(texts, lists)


def test_nulls_and_unquoted_words_in_brackets():
    cells = TextCells.from_strings(["['a', None]", "[ 1. nan]", "[New York, Oslo]", "{a,b}"])
    expected = [["a", ""], ["1.", "nan"], ["New York", "Oslo"], ["a", "b"]]
    assert cells.as_lists().to_lists() == expected


@pytest.mark.parametrize("array", [np.arange(2000), np.array(["a"] * 2000)], ids=["ids", "words"])
def test_array_that_numpy_has_abbreviated_is_rejected(array):
    with pytest.raises(DataError, match="Column 'x': .* NumPy printed with"):
        build_encoder_and_target({"x": [str(array)] * 4, "label": LABELS})


def test_transform_without_a_separator_splits_as_in_format_1():
    encoder, _ = build_encoder_and_target({"x": ID_LISTS, "label": LABELS})
    transform = replace(encoder.transforms[0], separator=None)
    assert "separator" not in transform.to_state()
    lists = transform.split_cells(TextCells.from_strings(["[1 2]", "(1, 2)", "a b|c"]))
    assert lists.to_lists() == [["1 2"], ["(1, 2)"], ["a b", "c"]]
