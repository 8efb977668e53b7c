"""`DictionaryCells`, a text column that is stored as its distinct cells and a code for each row."""

from dataclasses import dataclass, field, fields
from typing import Any

from fieldwise.arrays import Float64Array, Int8Array, Int64Array, RowIndex
from fieldwise.data.base.cells import TextCells

_SPAN_ATTRIBUTES = ("starts", "stops")
_SHARED_ATTRIBUTES = [item.name for item in fields(TextCells) if item.name not in _SPAN_ATTRIBUTES]


@dataclass(frozen=True, slots=True, eq=False)
class DictionaryCells(TextCells):
    """Behaves like `TextCells`, but parses each distinct cell once."""

    # The distinct cells, and each cell's index among them. `replace` resets an attribute that
    # `__init__` does not take, so its result has no encoding that could be stale.
    encoding: tuple[TextCells, Int64Array] | None = field(default=None, init=False)

    @classmethod
    def from_codes(cls, dictionary: TextCells, codes: Int64Array) -> TextCells:
        """Return the equivalent of `dictionary.take(codes)`."""
        if len(codes) <= len(dictionary):  # Parsing the dictionary would save nothing.
            return dictionary.take(codes)
        cells = object.__new__(cls)  # Leaves `starts` and `stops` to `__getattr__`.
        for name in _SHARED_ATTRIBUTES:
            object.__setattr__(cells, name, getattr(dictionary, name))
        object.__setattr__(cells, "encoding", (dictionary, codes))
        return cells

    def __getattr__(self, name: str) -> Any:
        """Compute `starts` or `stops` on first use. Most passes need neither."""
        if name not in _SPAN_ATTRIBUTES or self.encoding is None:
            raise AttributeError(name)
        dictionary, codes = self.encoding
        offsets = getattr(dictionary, name).take(codes)
        object.__setattr__(self, name, offsets)
        return offsets

    def __len__(self) -> int:
        return len(self.starts if self.encoding is None else self.encoding[1])

    def take(self, rows: RowIndex) -> Any:
        if self.encoding is None:
            return TextCells.take(self, rows)
        dictionary, codes = self.encoding
        return self.from_codes(dictionary, codes[rows])

    def compute_keys(self, numeric_keys: bool) -> Int64Array:
        if self.encoding is None:
            return TextCells.compute_keys(self, numeric_keys)
        dictionary, codes = self.encoding
        return dictionary.compute_keys(numeric_keys).take(codes)

    def parse_numbers(self) -> tuple[Int8Array, Float64Array]:
        if self.encoding is None:
            return TextCells.parse_numbers(self)
        dictionary, codes = self.encoding
        cell_kinds, numbers = dictionary.parse_numbers()
        return cell_kinds.take(codes), numbers.take(codes)

    def parse_times(self, day_first: bool) -> Float64Array:
        if self.encoding is None:
            return TextCells.parse_times(self, day_first)
        dictionary, codes = self.encoding
        return dictionary.parse_times(day_first).take(codes)
