"""Compact, picklable forms of a batch's columns and entries. Unpacking restores them exactly.

Cells are rebuilt with `dataclasses.replace`, so their other attributes need no code here.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fieldwise.arrays import Int64Array, compute_offsets
from fieldwise.data.base.batch import Entries
from fieldwise.data.base.cells import Cells, ListCells, NumberCells, TextCells
from fieldwise.data.base.float_lists import FloatLists
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.caching.dictionary_cells import DictionaryCells
from fieldwise.kernels.parsing.dictionary import encode_dictionary
from fieldwise.kernels.parsing.hash_table import SALT
from fieldwise.limits import MAX_FIELDS

_PACKED_ENTRY_ATTRIBUTES = [
    "offsets",
    "fields",
    "features",
    "values",
    "get_field_name",
    "get_feature_names",
]
_NO_INDICES = np.empty(0, np.int64)


class PackedArray(NamedTuple):
    """An array whose integers are stored in the narrowest dtype that holds them."""

    values: NDArray[Any]
    dtype: np.dtype[Any]

    @classmethod
    def pack(cls, array: NDArray[Any]) -> "PackedArray":
        if array.dtype.kind not in "iu" or not len(array):
            return cls(array, array.dtype)
        low, high = int(array.min()), int(array.max())
        narrow_dtype = np.min_scalar_type(high if low >= 0 else min(low, -high - 1))
        return cls(array.astype(narrow_dtype), array.dtype)

    def unpack(self) -> NDArray[Any]:
        return self.values.astype(self.dtype, copy=False)


def _pack_codes(codes: NDArray[Any], n_codes: int) -> PackedArray:
    return PackedArray(codes.astype(np.min_scalar_type(n_codes)), np.dtype(np.int64))


class _PackedText(NamedTuple):
    dictionary: TextCells  # The distinct cells, contiguous, without `starts` and `stops`.
    lengths: PackedArray  # Of the distinct cells.
    codes: PackedArray

    @classmethod
    def pack(cls, cells: TextCells) -> "_PackedText":
        n_cells = len(cells)
        slots = np.zeros(1 << (2 * n_cells).bit_length(), np.int32)
        codes = np.empty(n_cells, np.int32)
        first_rows, fingerprints = np.empty((2, n_cells), np.int64)
        n_codes = encode_dictionary(
            cells.text, cells.starts, cells.stops, slots, codes, first_rows, fingerprints
        )
        dictionary = cells.take(first_rows[:n_codes]).compact()
        return cls(
            replace(dictionary, starts=_NO_INDICES, stops=_NO_INDICES),
            PackedArray.pack(dictionary.stops - dictionary.starts),
            _pack_codes(codes, n_codes),
        )

    def unpack(self) -> TextCells:
        offsets = compute_offsets(self.lengths.unpack())
        dictionary = replace(self.dictionary, starts=offsets[:-1], stops=offsets[1:])
        return DictionaryCells.from_codes(dictionary, self.codes.unpack())


class _PackedNumbers(NamedTuple):
    cells: NumberCells  # With narrow `values`.
    dtype: np.dtype[Any]

    @classmethod
    def pack(cls, cells: NumberCells) -> "_PackedNumbers":
        values, dtype = PackedArray.pack(cells.values)
        return cls(replace(cells, values=values), dtype)

    def unpack(self) -> NumberCells:
        return replace(self.cells, values=self.cells.values.astype(self.dtype, copy=False))


class _PackedLists(NamedTuple):
    cells: ListCells  # With packed `offsets` and `items`.

    @classmethod
    def pack(cls, cells: ListCells) -> "_PackedLists":
        packed: Any = {"offsets": PackedArray.pack(cells.offsets), "items": pack_cells(cells.items)}
        return cls(replace(cells, **packed))

    def unpack(self) -> ListCells:
        cells: Any = self.cells
        return replace(self.cells, offsets=cells.offsets.unpack(), items=cells.items.unpack())


class _PackedFloatLists(NamedTuple):
    cells: FloatLists  # With each distinct list once.

    def unpack(self) -> FloatLists:
        return self.cells.take(slice(None))  # Its cached items must not outlive the pass.


PackedCells = _PackedText | _PackedNumbers | _PackedLists | _PackedFloatLists


def pack_cells(cells: Cells) -> PackedCells:
    if isinstance(cells, TextCells):
        return _PackedText.pack(cells)
    if isinstance(cells, NumberCells):
        return _PackedNumbers.pack(cells)
    if isinstance(cells, FloatLists):
        return _PackedFloatLists(cells.deduplicate())
    return _PackedLists.pack(cells)


class _PackedKeys(NamedTuple):
    """The field and the feature of each entry, or of each distinct pair."""

    fields: PackedArray | None
    features: PackedArray
    # Names have 64-bit keys, so entries with names are codes of the distinct pairs.
    codes: PackedArray | None = None
    feature_names: _PackedText | None = None

    @classmethod
    def pack(cls, entries: Entries) -> "_PackedKeys":
        fields, features = entries.fields, entries.features
        codes = names = None
        if entries.get_feature_names is not None:
            pair_keys = features if fields is None else features + SALT * fields
            pair_codes, first_entries = KeyCounter(capacity=len(features) + 1).add(pair_keys)
            codes = _pack_codes(pair_codes, len(first_entries))
            names = _PackedText.pack(entries.get_feature_names(first_entries))
            fields = None if fields is None else fields[first_entries]
            features = features[first_entries]
        packed_fields = None if fields is None else PackedArray.pack(fields)
        return cls(packed_fields, PackedArray.pack(features), codes, names)


class PackedEntries(NamedTuple):
    metadata: Entries  # Without the attributes that `unpack` restores.
    offsets: PackedArray
    keys: _PackedKeys
    values: NDArray[np.float32] | None  # None if all are 1.

    @classmethod
    def pack(cls, entries: Entries, field_names: dict[int, str]) -> "PackedEntries":
        """Add the names of new fields to `field_names`, which all batches of a source share."""
        keys = _PackedKeys.pack(entries)
        if keys.fields is not None and _may_have_new_keys(keys.fields.values, field_names):
            _add_field_names(entries, field_names)
        values = entries.values if (entries.values != 1).any() else None
        cleared: dict[str, Any] = dict.fromkeys(_PACKED_ENTRY_ATTRIBUTES)
        return cls(replace(entries, **cleared), PackedArray.pack(entries.offsets), keys, values)

    def unpack(self, field_names: Mapping[int, str]) -> Entries:
        keys = self.keys
        fields = None if keys.fields is None else keys.fields.unpack()
        features = keys.features.unpack()
        get_feature_names = None
        if keys.codes is not None and keys.feature_names is not None:
            codes = keys.codes.unpack()
            fields = None if fields is None else fields.take(codes)
            features = features.take(codes)
            get_feature_names = partial(_take_names, keys.feature_names, codes)
        return replace(
            self.metadata,
            offsets=self.offsets.unpack(),
            fields=fields,
            features=features,
            values=np.ones(len(features), np.float32) if self.values is None else self.values,
            get_field_name=None if fields is None else partial(_get_name, field_names, fields),
            get_feature_names=get_feature_names,
        )


def _take_names(names: _PackedText, codes: Int64Array, entry_indices: Int64Array) -> TextCells:
    return names.unpack().take(codes[entry_indices])


def _get_name(field_names: Mapping[int, str], fields: Int64Array, entry_index: int) -> str:
    key = int(fields[entry_index])
    return field_names.get(key, str(key))


def _may_have_new_keys(keys: NDArray[Any], field_names: Mapping[int, str]) -> bool:
    """Return False if every integer in the range of `keys` has a name, as numbered fields do."""
    key_range = range(int(keys.min()), int(keys.max()) + 1) if len(keys) else ()
    return not all(key in field_names for key in key_range)


def _add_field_names(entries: Entries, field_names: dict[int, str]) -> None:
    """Keep at most `MAX_FIELDS` names. Profiling refuses data that has more."""
    assert entries.fields is not None
    _, first_entries = KeyCounter().add(entries.fields)
    for entry_index in first_entries[:MAX_FIELDS].tolist():
        key = int(entries.fields[entry_index])
        if key not in field_names and len(field_names) < MAX_FIELDS and entries.get_field_name:
            field_names[key] = entries.get_field_name(entry_index)
