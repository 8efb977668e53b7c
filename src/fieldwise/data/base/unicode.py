"""Unicode normalization in O(n log n) time.

`unicodedata.normalize` orders adjacent combining marks with an insertion sort, which is quadratic
and holds the GIL. Long runs of marks are therefore sorted first, which leaves the result unchanged.
"""

import re
import unicodedata
from functools import cache
from itertools import groupby

MAX_DIRECT_LENGTH = 256  # Characters. Up to here, the insertion sort takes microseconds.
MIN_SORTED_RUN = 32  # Characters. No natural language has this many consecutive marks.
_BMP_SIZE = 0x10000  # The code points of the Basic Multilingual Plane.


@cache
def _compile_mark_run_pattern() -> re.Pattern[str]:
    """Match long runs of characters that may decompose to nothing but combining marks."""
    marks = "".join(
        character
        for character in map(chr, range(_BMP_SIZE))
        if unicodedata.combining(unicodedata.normalize("NFD", character)[0])
    )
    # One range for all other planes is quicker to build and to match than a list of their marks.
    return re.compile(rf"[{marks}\U00010000-\U0010ffff]{{{MIN_SORTED_RUN},}}")


def _sort_marks(match: re.Match[str]) -> str:
    """Return the NFD form of the matched text."""
    text = match[0]
    decomposed = "".join(
        unicodedata.normalize("NFD", text[start : start + MIN_SORTED_RUN])
        for start in range(0, len(text), MIN_SORTED_RUN)
    )
    runs = groupby(decomposed, key=lambda character: unicodedata.combining(character) > 0)
    return "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)


def is_decomposed(text: str) -> bool:
    """Return whether `text` is not in NFC. This is linear: it stops at the first unordered mark."""
    return not unicodedata.is_normalized("NFC", text)


def normalize_unicode(text: str) -> str:
    """Convert to NFC, which most systems store: a letter and its accents are one character."""
    if len(text) > MAX_DIRECT_LENGTH:
        if not is_decomposed(text):
            return text
        text = _compile_mark_run_pattern().sub(_sort_marks, text)
    return unicodedata.normalize("NFC", text)
