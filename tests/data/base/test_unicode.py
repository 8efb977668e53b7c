import random
import unicodedata

import polars as pl
import pytest

from fieldwise.data.base import unicode
from fieldwise.data.base.cells import TextCells
from fieldwise.data.readers.column_conversion import convert_polars_series

# Marks of several classes, characters that decompose to marks, and marks outside the BMP.
MARKS = "\u0301\u0308\u0316\u0323\u0327\u0344\u0345\u0f71\u0f73\u0f81\U0001d165\U0001d16d"
STARTERS = "aeo\u1e69\u0f40\u1100\u1161\u11a8\U0001d15e\U0001f600\U00011099"


def test_normalization_equals_that_of_the_standard_library():
    rng = random.Random(0)
    for _ in range(100):
        text = "".join(
            rng.choice(STARTERS) + "".join(rng.choices(MARKS, k=rng.choice([0, 1, 31, 32, 150])))
            for _ in range(12)
        )
        assert unicode.normalize_unicode(text) == unicodedata.normalize("NFC", text)


@pytest.mark.parametrize("marks", ["\u0301\u0316", "\u0f73\u0f73", "\U0001d16d\U0001d165"])
def test_the_quadratic_sort_gets_no_long_unordered_text(marks, monkeypatch):
    normalize = unicodedata.normalize
    text = "a" + marks[0] * 2000 + marks[1] * 2000
    expected_keys = TextCells.from_strings([normalize("NFC", text)]).compute_keys(False)

    def normalize_if_cheap(form, text):
        assert len(text) <= unicode.MAX_DIRECT_LENGTH or unicodedata.is_normalized("NFD", text)
        return normalize(form, text)

    monkeypatch.setattr(unicodedata, "normalize", normalize_if_cheap)
    for cells in TextCells.from_strings([text]), convert_polars_series(pl.Series([text])):
        assert cells.compute_keys(False) == expected_keys
