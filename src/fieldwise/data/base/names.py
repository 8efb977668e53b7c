"""What a column's name says about it."""

import re

NESTING_SEPARATOR = "."  # As in user.age, the field `age` of the struct or dict `user`.

_WORD_PATTERN = re.compile(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])|\d+")  # Splits userID too.
_ID_WORD_PATTERN = re.compile(r".*id|sku")
_ORDINARY_WORD_PATTERN = re.compile(
    r"(?!(job|club|pub|sub|web|hub|lab|tab|.*db)id).*bid"  # maxbid is an amount, but jobid is not.
    r"|.*(paid|valid|acid|grid|fluid|liquid|lipid|centroid|thyroid|steroid)"
    r"|aid|amid|android|avoid|covid|humid|hybrid|kid|laid|mid|raid|rapid|rigid|said|solid|void"
)
_INDEX_LEVEL_PATTERN = re.compile(r"__index_level_\d+__")


def has_id_name(name: str) -> bool:
    """Whether the last word marks an id: `user_id`, `userId`, `userid`, `uid`, but not `paid`."""
    *other_words, word = ["", *map(str.casefold, _WORD_PATTERN.findall(name))]
    if other_words[-1:] == ["per"]:  # price_per_sku is a quantity.
        return False
    return bool(_ID_WORD_PATTERN.fullmatch(word) and not _ORDINARY_WORD_PATTERN.fullmatch(word))


def format_index_level_name(level: int) -> str:
    """Return the name under which pandas stores an unnamed index level in Parquet."""
    return f"__index_level_{level}__"


def is_index_level_name(name: str) -> bool:
    return bool(_INDEX_LEVEL_PATTERN.fullmatch(name))


def is_nested_in(name: str, parent_name: str) -> bool:
    return name.startswith(parent_name + NESTING_SEPARATOR)
