"""Split the evaluated rows into segments: the combinations of the classes of some segment keys."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fieldwise.arrays import Int64Array, compute_offsets, take_ragged
from fieldwise.data.base.batch import Batch, format_names
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.errors import DataError, FieldwiseError
from fieldwise.training.analysis.segment_keys import MAX_SEGMENTS, RowClasses, SegmentKey
from fieldwise.training.analysis.segment_syntax import create_segment_key

SegmentColumns = str | Sequence[str] | None  # The argument `by`.


class Segment(NamedTuple):
    # Its class under one key, or under each of several by the key's text. None is a missing value.
    name: str | dict[str, str | None] | None
    rows: Int64Array


def _rank_classes(classes: RowClasses) -> Int64Array:
    """Return each class's index in the output: in order, or else the most frequent first."""
    if classes.is_ordered:
        return np.arange(len(classes.names))
    counts = np.bincount(classes.codes, minlength=len(classes.names)).tolist()
    order = sorted(range(len(counts)), key=lambda code: (-counts[code], classes.names[code] or ""))
    return np.argsort(np.array(order, np.int64))


class Segmenter:
    """Collects the keys of each batch. A text that names no column is split at its commas."""

    def __init__(self, by: SegmentColumns, encoder: Encoder) -> None:
        self._texts = [by] if isinstance(by, str) or not np.iterable(by) else list(by)
        if not all(isinstance(text, str) for text in self._texts):
            raise FieldwiseError(f"`by` is {type(by).__name__}. Give a column name, or several.")
        self._encoder = encoder
        self._keys: dict[str, SegmentKey] = {}

    def _create_keys(self, batch: Batch) -> None:
        for text in map(str, self._texts):
            column_names = text, text.rpartition(".")[0]
            is_one_key = any(batch.find_column(name) is not None for name in column_names)
            for part in [text] if is_one_key else map(str.strip, text.split(",")):
                self._keys[part] = create_segment_key(part, self._encoder, batch)

    def add_batch(self, batch: Batch) -> None:
        if not self._keys:
            self._create_keys(batch)
        for key in self._keys.values():
            key.add_batch(batch)

    def _combine_classes(
        self, all_classes: Sequence[RowClasses], n_rows: int
    ) -> tuple[Int64Array, Int64Array, Int64Array]:
        """Return the row and the segment of each membership, and each segment's class by key."""
        rows, segments = np.arange(n_rows), np.zeros(n_rows, np.int64)
        segment_classes = np.empty((1, 0), np.int64)
        for classes in all_classes:
            indices = rows
            if classes.offsets is not None:
                offsets, indices = take_ragged(classes.offsets, rows)
                rows, segments = (np.repeat(array, np.diff(offsets)) for array in (rows, segments))
            codes = classes.codes[indices]
            new_segments, first_indices = KeyCounter().add(segments * len(classes.names) + codes)
            if len(first_indices) > MAX_SEGMENTS:
                raise DataError(
                    f"`by` gives over {MAX_SEGMENTS:,} segments for "
                    f"{format_names(list(self._keys))}. Use fewer or coarser columns."
                )
            segment_classes = np.column_stack(
                [segment_classes[segments[first_indices]], codes[first_indices]]
            )
            segments = new_segments.astype(np.int64)
        return rows, segments, segment_classes

    def split_rows(self, n_rows: int) -> list[Segment]:
        """Return the segments: the largest first, unless the classes of a key have an order."""
        all_classes = [key.classify_rows() for key in self._keys.values()]
        rows, segments, segment_classes = self._combine_classes(all_classes, n_rows)
        sizes = np.bincount(segments, minlength=len(segment_classes))
        sort_keys = [
            _rank_classes(classes)[codes]
            for classes, codes in zip(all_classes, segment_classes.T, strict=True)
        ]
        if not any(classes.is_ordered for classes in all_classes):
            sort_keys.insert(0, -sizes)
        # `MAX_SEGMENTS` fits an int16, which NumPy sorts in linear time.
        rows = rows[np.argsort(segments.astype(np.int16), kind="stable")]
        offsets = compute_offsets(sizes)
        result = []
        for index in np.lexsort(sort_keys[::-1]):
            codes = zip(all_classes, segment_classes[index], strict=True)
            names = [classes.names[code] for classes, code in codes]
            name = dict(zip(self._keys, names, strict=True)) if len(names) > 1 else names[0]
            result.append(Segment(name, rows[offsets[index] : offsets[index + 1]]))
        return result
