"""Count the distinct values of a column, or of sparse entries, in bounded memory.

A value's *code* is its index in order of first appearance. Past its limit of distinct values, a
counter downsamples them to half the limit, mostly by dropping the rarest.
"""

from collections.abc import Callable, Iterator

import numpy as np

from fieldwise.arrays import Float64Array, Int8Array, Int64Array, compute_offsets
from fieldwise.data.base.batch import Entries
from fieldwise.data.base.cells import Cells, ListCells, NumberCells, ScalarCells, TextCells
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.encoding.vectors.detection import (
    VectorFormat,
    are_empty_lists,
    detect_vector_format,
    select_probe_cells,
)
from fieldwise.data.encoding.vocabulary import ValueCounts
from fieldwise.errors import DataError
from fieldwise.kernels.parsing.cells import INTEGER, MISSING_KEY, NUMBER, TEXT
from fieldwise.kernels.parsing.hash_table import SALT
from fieldwise.limits import MAX_FIELDS

MAX_VALUES = 1 << 22  # Bounds the memory for each column.
MAX_FRACTIONS = 1 << 17  # Lower, as a column of fractions needs only its quantiles.
MAX_ENTRIES = 1 << 26  # Higher, as one counter holds the features of all fields.
MIN_FRACTION_SAMPLE = 100  # With no more new values, a batch cannot show that they are fractions.
INITIAL_ENTRY_CAPACITY = 1 << 12  # The counter grows as needed.
MIN_MEAN_SQUARE = 1e-30  # Keeps a merged entry's value above 0, at which it would be dropped.


def _sample_by_priority(weights: Float64Array, size: int) -> tuple[Int64Array, Float64Array]:
    """Return fewer than `size` indices, and weights for them that keep all subset sums unbiased.

    This is priority sampling (Duffield, Lund and Thorup, 2007).
    """
    rng = np.random.default_rng(int(weights.sum()))
    priorities = weights / (1 - rng.random(len(weights)))
    threshold = np.partition(priorities, -size)[-size]
    indices = np.flatnonzero(priorities > threshold)
    return indices, np.maximum(weights[indices], threshold)


def compute_spelling_keys(cells: ScalarCells) -> Int64Array:
    """Return keys that keep apart the spellings of a number in text, such as 7 and 007.

    They also keep apart the fractions that are equal as float32, and so share a feature's key.
    """
    keys = cells.compute_keys(numeric_keys=isinstance(cells, NumberCells))
    if isinstance(cells, NumberCells) and cells.is_float:
        numbers = cells.values.astype(np.float64, copy=False)
        np.copyto(keys, numbers.view(np.int64), where=np.floor(numbers) < numbers)
    return keys


def _format_values(cells: ScalarCells, numeric_keys: bool) -> TextCells:
    """Return the cells as feature names: empty for a missing value, or if the key is the value."""
    if isinstance(cells, TextCells):
        is_missing = cells.compute_keys(numeric_keys) == MISSING_KEY
        return TextCells(cells.text, cells.starts, np.where(is_missing, cells.starts, cells.stops))
    needs_text = cells.differs_from_key()
    texts = cells.take(np.flatnonzero(needs_text)).as_text()
    empty_and_texts = TextCells.concat([TextCells.create_empty(1), texts])
    return empty_and_texts.take(np.where(needs_text, np.cumsum(needs_text), 0))


class ColumnValueCounter:
    """Counts each spelling of a column's values. The items of lists are counted individually.

    With the `role` "vector" or None, it looks for vectors in the first cells that are not missing.
    Vectors are not counted: each is treated as an empty list.
    """

    def __init__(self, role: str | None = "category") -> None:
        self.is_list = False
        self.vector_format: VectorFormat | None = None
        self._has_vector_role = role == "vector"
        self._detects_vectors = role in (None, "vector")
        self.chunks: list[ScalarCells] = []  # The distinct values, in order of their codes.
        self._max_values = MAX_VALUES
        self._key_counter = KeyCounter()
        self._parsed_numbers: tuple[Int8Array, Float64Array] | None = None  # A cache.
        # The counts of dropped values, as assigned to the values that survived downsampling.
        self._dropped_counts = np.zeros(0)

    @property
    def is_time(self) -> bool:
        """Whether the column has a date or time dtype, as opposed to dates in text."""
        return any(isinstance(chunk, NumberCells) and chunk.is_time for chunk in self.chunks)

    @property
    def is_duration(self) -> bool:
        return any(isinstance(chunk, NumberCells) and chunk.is_duration for chunk in self.chunks)

    @property
    def is_categorical(self) -> bool:
        """Whether the column has a categorical dtype."""
        return not self.is_list and any(chunk.is_categorical for chunk in self.chunks)

    def add(self, cells: Cells, row_counts: Float64Array | None) -> int:
        """Count each cell `row_counts` times, or once if that is None. Return the entry count."""
        if self._detects_vectors and len(probe := select_probe_cells(cells)):
            self.vector_format = detect_vector_format(probe, has_vector_role=self._has_vector_role)
            # Text such as `[]` shows nothing yet.
            self._detects_vectors = not self.vector_format and are_empty_lists(probe)
        if self.vector_format:
            self.is_list = True
            self._add_scalars(TextCells.create_empty(1), None)
        elif isinstance(cells, ListCells):
            self._add_lists(cells, row_counts)
            return len(cells.items)
        else:
            self._add_scalars(cells, row_counts)
        return len(cells)

    def _add_scalars(self, cells: ScalarCells, row_counts: Float64Array | None) -> None:
        self._parsed_numbers = None
        _, first_rows = self._key_counter.add(compute_spelling_keys(cells), row_counts)
        if len(first_rows):
            self.chunks.append(cells.take(first_rows).compact())
        if self._key_counter.size > MAX_FRACTIONS and len(first_rows) > MIN_FRACTION_SAMPLE:
            cell_kinds, _ = self.chunks[-1].parse_numbers()
            is_mostly_fractions = (cell_kinds == NUMBER).mean() > 0.5
            if is_mostly_fractions and not (cell_kinds == TEXT).any():
                self._max_values = MAX_FRACTIONS
        if self._key_counter.size > self._max_values:
            self._downsample_values()

    def _add_lists(self, lists: ListCells, row_counts: Float64Array | None) -> None:
        self.is_list = True
        lengths = np.diff(lists.offsets)
        empty_rows = np.flatnonzero(lengths == 0)
        if len(empty_rows):  # An empty list counts as one missing value.
            missing_cells = TextCells.create_empty(len(empty_rows))
            self._add_scalars(missing_cells, None if row_counts is None else row_counts[empty_rows])
        self._add_scalars(
            lists.items, None if row_counts is None else np.repeat(row_counts, lengths)
        )

    def merge(self, other: "ColumnValueCounter") -> None:
        # The quantiles of a column of fractions must account for the dropped values.
        holds_fractions = other._max_values < MAX_VALUES
        counts = other.estimate_counts() if holds_fractions else other._key_counter.counts
        self.is_list |= other.is_list
        self.vector_format = self.vector_format or other.vector_format
        for chunk, chunk_counts in other._iter_chunks(counts):
            self._add_scalars(chunk, chunk_counts)

    def _iter_chunks(self, counts: Float64Array) -> Iterator[tuple[ScalarCells, Float64Array]]:
        """Yield each chunk with its slice of `counts`, which is indexed by code."""
        start = 0
        for chunk in self.chunks:
            yield chunk, counts[start : start + len(chunk)]
            start += len(chunk)

    def _downsample_values(self) -> None:
        codes, estimated_counts = _sample_by_priority(self.estimate_counts(), self._max_values // 2)
        counts = self._key_counter.counts[codes]
        chunk_offsets = compute_offsets(list(map(len, self.chunks)))
        codes_by_chunk = np.split(codes, np.searchsorted(codes, chunk_offsets[1:-1]))
        self.chunks = [
            chunk.take(chunk_codes - first_code).compact()
            for chunk, chunk_codes, first_code in zip(
                self.chunks, codes_by_chunk, chunk_offsets[:-1], strict=True
            )
            if len(chunk_codes)
        ]
        self._dropped_counts = estimated_counts - counts
        self._key_counter = KeyCounter(self._max_values)
        keys = np.concatenate([compute_spelling_keys(chunk) for chunk in self.chunks])
        self._key_counter.add(keys, counts)

    def estimate_counts(self) -> Float64Array:
        """Return each value's count, corrected for dropped values, as quantiles require."""
        counts = self._key_counter.counts.copy()
        counts[: len(self._dropped_counts)] += self._dropped_counts
        return counts

    def parse_numbers(self) -> tuple[Int8Array, Float64Array]:
        """Return each value's cell kind, and its number or NaN."""
        if self._parsed_numbers is None:
            cell_kinds, numbers = zip(
                *(chunk.parse_numbers() for chunk in self.chunks), strict=True
            )
            self._parsed_numbers = np.concatenate(cell_kinds), np.concatenate(numbers)
        return self._parsed_numbers

    def get_text(self, code: int) -> str:
        index = code
        for chunk in self.chunks:
            if index < len(chunk):
                return chunk.take(slice(index, index + 1)).to_strings()[0]
            index -= len(chunk)
        raise IndexError(code)

    def count_items(self, split_cells: Callable[[Cells], ListCells]) -> "ColumnValueCounter":
        """Return a counter of the items that `split_cells` finds in values such as `a|b`."""
        if self.is_list:
            return self
        item_counter = ColumnValueCounter()
        for chunk, counts in self._iter_chunks(self._key_counter.counts):
            item_counter.add(split_cells(chunk), counts)
        return item_counter

    def compute_value_counts(self, numeric_keys: bool) -> ValueCounts:
        """Return the counts, with the spellings that have the same key combined."""
        self._parsed_numbers = None  # Frees memory: only the choice of a role needs them.
        keys = np.concatenate([chunk.compute_keys(numeric_keys) for chunk in self.chunks])
        key_counter = KeyCounter()
        _, first_codes = key_counter.add(keys, self._key_counter.counts)
        texts = TextCells.concat([_format_values(chunk, numeric_keys) for chunk in self.chunks])
        return ValueCounts(keys[first_codes], key_counter.counts, texts.take(first_codes))


def _pad_with_zeros(array: Float64Array, min_length: int) -> Float64Array:
    if len(array) >= min_length:
        return array
    return np.concatenate([array, np.zeros(min_length - len(array))])


def _clear_integer_names(names: TextCells) -> TextCells:
    """Return a compact copy of `names`, without those that their key already spells."""
    cell_kinds, _ = names.parse_numbers()
    stops = np.where(cell_kinds == INTEGER, names.starts, names.stops)
    return TextCells(names.text, names.starts, stops).compact()


def _compute_pair_keys(fields: Int64Array, features: Int64Array) -> Int64Array:
    return features + SALT * fields


class EntryValueCounter:
    """Counts the distinct (field, feature) pairs of sparse entries."""

    def __init__(self) -> None:
        self.field_names: dict[int, str] = {}  # By field key.
        self._n_rows = 0
        self._key_counter = KeyCounter(INITIAL_ENTRY_CAPACITY)
        # Arrays of shape (3, n): the field key, feature key and first row of n consecutive codes.
        self._pair_chunks: list[Int64Array] = []
        # By index in `_pair_chunks`, for the chunks whose features have names.
        self._name_chunks: dict[int, TextCells] = {}
        # By code, the sum of value^2 - 1. It stays empty while all values are 1.
        self._excess_squares = np.zeros(0)
        self._max_magnitudes = np.zeros(0)  # By code. Those up to 1 may be missing.

    def add(
        self,
        entries: Entries,
        row_counts: Float64Array | None,
        magnitudes: Float64Array | None = None,
    ) -> None:
        """Count each row's entries `row_counts` times, or once if that is None.

        If each entry summarizes several, `magnitudes` has the largest of each.
        """
        entries = entries.drop_zeros()
        assert entries.fields is not None
        entry_counts = (
            None if row_counts is None else np.repeat(row_counts, np.diff(entries.offsets))
        )
        pair_keys = _compute_pair_keys(entries.fields, entries.features)
        codes, first_entries = self._key_counter.add(pair_keys, entry_counts)

        fields = entries.fields[first_entries]
        first_rows = np.searchsorted(entries.offsets, first_entries, "right") + self._n_rows
        if entries.get_feature_names:
            names = _clear_integer_names(entries.get_feature_names(first_entries))
            self._name_chunks[len(self._pair_chunks)] = names
        self._pair_chunks.append(np.stack([fields, entries.features[first_entries], first_rows]))
        self._n_rows += len(entries.offsets) - 1
        self._add_field_names(entries, fields, first_entries)

        if (entries.values != 1).any() or (magnitudes is not None and (magnitudes > 1).any()):
            capacity = 1 << self._key_counter.size.bit_length()  # Doubles, to amortize the copy.
            self._excess_squares = _pad_with_zeros(self._excess_squares, capacity)
            excess_squares = entries.values.astype(np.float64) ** 2 - 1
            if entry_counts is not None:
                excess_squares *= entry_counts
            np.add.at(self._excess_squares, codes, excess_squares)
            self._max_magnitudes = _pad_with_zeros(self._max_magnitudes, capacity)
            if magnitudes is None:
                magnitudes = np.abs(entries.values, dtype=np.float64)
            np.maximum.at(self._max_magnitudes, codes, magnitudes)
        if self._key_counter.size > MAX_ENTRIES:
            self._downsample_values()

    def _add_field_names(
        self, entries: Entries, fields: Int64Array, entry_indices: Int64Array
    ) -> None:
        """Record the names of `fields`, which are those of the entries at `entry_indices`."""
        assert entries.get_field_name is not None
        distinct_fields, first_indices = np.unique(fields, return_index=True)
        if len(self.field_names.keys() | set(distinct_fields.tolist())) > MAX_FIELDS:
            raise DataError(
                f"The data has over {MAX_FIELDS:,} fields, which is the limit. "
                "Check that entries are field:feature:value, in that order."
            )
        first_entries = entry_indices[first_indices].tolist()
        for field, entry in zip(distinct_fields.tolist(), first_entries, strict=True):
            if field not in self.field_names:
                self.field_names[field] = entries.get_field_name(entry)

    def merge(self, other: "EntryValueCounter") -> None:
        counts_by_field = other.compute_value_counts()
        for field, field_name in other.field_names.items():
            if field in counts_by_field:  # Downsampling may have dropped all of its features.
                self._add_value_counts(field, field_name, counts_by_field[field])

    def _add_value_counts(self, field: int, field_name: str, value_counts: ValueCounts) -> None:
        """Add each feature as a row with one entry, whose value is its root mean square."""
        assert value_counts.squared_sums is not None
        n_features = len(value_counts.keys)
        mean_squares = np.maximum(value_counts.squared_sums / value_counts.counts, MIN_MEAN_SQUARE)
        entries = Entries(
            offsets=np.arange(n_features + 1),
            fields=np.full(n_features, field),
            features=value_counts.keys,
            values=np.sqrt(mean_squares).astype(np.float32),
            get_field_name=lambda _: field_name,
            get_feature_names=None if value_counts.texts is None else value_counts.texts.take,
        )
        self.add(entries, value_counts.counts, value_counts.max_magnitudes)

    def _concat_names(self) -> TextCells | None:
        """Return the feature name of each code, or None if no feature has a name."""
        if not self._name_chunks:
            return None
        empty_names = {
            index: TextCells.create_empty(chunk.shape[1])
            for index, chunk in enumerate(self._pair_chunks)
        }
        return TextCells.concat(list((empty_names | self._name_chunks).values()))

    def _downsample_values(self) -> None:
        codes, _ = _sample_by_priority(self._key_counter.counts, MAX_ENTRIES // 2)
        counts = self._key_counter.counts[codes]
        names = self._concat_names()
        pairs = np.concatenate(self._pair_chunks, axis=1)[:, codes]
        self._name_chunks = {0: names.take(codes).compact()} if names else {}
        self._pair_chunks = [pairs]
        self._excess_squares = _pad_with_zeros(self._excess_squares, self._key_counter.size)[codes]
        self._max_magnitudes = _pad_with_zeros(self._max_magnitudes, self._key_counter.size)[codes]
        fields, features, _ = pairs
        self._key_counter = KeyCounter(MAX_ENTRIES)
        self._key_counter.add(_compute_pair_keys(fields, features), counts)

    def compute_value_counts(self) -> dict[int, ValueCounts]:
        """Return the counts by field key.

        Features are sorted by first row and then by key, so the order within a row has no effect.
        """
        fields, features, first_rows = np.concatenate(self._pair_chunks, axis=1)
        if not len(fields):
            return {}
        order = np.lexsort((features, first_rows, fields))
        codes_by_field = np.split(order, np.flatnonzero(np.diff(fields[order])) + 1)
        counts = self._key_counter.counts
        squared_sums = counts + _pad_with_zeros(self._excess_squares, len(counts))[: len(counts)]
        max_magnitudes = np.maximum(_pad_with_zeros(self._max_magnitudes, len(counts)), 1)
        names = self._concat_names()
        return {
            int(fields[codes[0]]): ValueCounts(
                keys=features[codes],
                counts=counts[codes],
                texts=names.take(codes) if names else None,
                squared_sums=squared_sums[codes],
                max_magnitudes=max_magnitudes[codes],
            )
            for codes in codes_by_field
        }
