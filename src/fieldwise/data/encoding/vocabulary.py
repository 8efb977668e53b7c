"""The vocabulary: the values that have a dedicated feature, transform by transform."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fieldwise.arrays import (
    BoolArray,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    Tensors,
    compute_offsets,
)
from fieldwise.data.base.cells import TextCells
from fieldwise.data.base.key_counter import build_hash_table, look_up_keys
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.errors import DataError
from fieldwise.kernels.parsing.hash_table import FALLBACK_KEY
from fieldwise.limits import MAX_FEATURES

MAX_TRAINING_VALUE = 8.0  # Of a scaled entry. Larger values make the steps of SGD unstable.

# The names and dtypes are part of the model format.
_TENSOR_DTYPES = {
    "starts": "int64",
    "keys": "int64",
    "counts": "float32",
    "scales": "float32",
    "means": "float32",
    "text": "uint8",
    "text_lengths": "uint32",
}


@dataclass(frozen=True, slots=True, eq=False)
class ValueCounts:
    """The distinct values of one transform's input, in order of first appearance."""

    keys: Int64Array
    counts: Float64Array
    texts: TextCells | None = None  # A text is empty where the key is the value itself.
    squared_sums: Float64Array | None = (
        None  # Sums of squared entry values. None if all values are 1.
    )
    max_magnitudes: Float64Array | None = None  # Of the entry values, or 1 if that is more.


@dataclass(frozen=True, slots=True, eq=False)
class Vocabulary:
    """Arrays indexed by feature. Transform t owns those from `starts[t]` up to `starts[t + 1]`."""

    starts: Int64Array
    keys: Int64Array
    counts: Float32Array  # Occurrences in training; 0 for bins, which are not counted.
    texts: TextCells  # A text is empty where the key is the value itself.
    scales: Float32Array  # Multipliers for the values of sparse entries. Empty if all are 1.
    # Each feature's mean value in a training row, for explanations. Empty if it is not recorded.
    means: Float32Array = field(default_factory=lambda: np.empty(0, np.float32))
    has_texts: bool = True  # If False, all `texts` are empty, and a key may be a hash.
    # What Poly2 hashes in place of each feature's index. Empty if they equal the indices. An
    # update assigns them last, so the methods that select or add features drop them.
    pair_ids: Int32Array = field(default_factory=lambda: np.empty(0, np.int32))

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def scales_or_ones(self) -> Float32Array:
        return self.scales if len(self.scales) else np.ones(len(self), np.float32)

    @property
    def means_or_zeros(self) -> Float32Array:
        return self.means if len(self.means) else np.zeros(len(self), np.float32)

    def remove_texts(self) -> "Vocabulary":
        """Return a vocabulary that knows its values only by their keys."""
        return replace(self, texts=TextCells.create_empty(len(self)), has_texts=False)

    def select(self, mask: BoolArray) -> "Vocabulary":
        """Return a vocabulary with only the features in `mask`."""
        features = np.flatnonzero(mask)
        return Vocabulary(
            starts=np.searchsorted(features, self.starts).astype(np.int64),
            keys=self.keys[features],
            counts=self.counts[features],
            texts=self.texts.take(features).compact(),
            scales=self.scales[features] if len(self.scales) else self.scales,
            means=self.means[features] if len(self.means) else self.means,
            has_texts=self.has_texts,
        )

    def select_transforms(self, first_index: int, stop_index: int) -> "Vocabulary":
        """Return a view of the features of a range of transforms."""
        starts = self.starts[first_index : stop_index + 1]
        features = slice(starts[0], starts[-1])
        return Vocabulary(
            starts=starts - starts[0],
            keys=self.keys[features],
            counts=self.counts[features],
            texts=self.texts.take(features),
            scales=self.scales[features],
            means=self.means[features],
            has_texts=self.has_texts,
        )

    @classmethod
    def concat(cls, sections: Sequence["Vocabulary"]) -> "Vocabulary":
        """Return a vocabulary with the transforms of all `sections`."""
        starts = compute_offsets(np.concatenate([np.diff(section.starts) for section in sections]))
        if starts[-1] > MAX_FEATURES:
            raise DataError(f"The data has over {MAX_FEATURES:,} features. Raise `min_count`.")
        scales = np.concatenate([section.scales_or_ones for section in sections])
        means = np.concatenate([section.means_or_zeros for section in sections])
        return cls(
            starts=starts,
            keys=np.concatenate([section.keys for section in sections]),
            counts=np.concatenate([section.counts for section in sections]),
            texts=TextCells.concat([section.texts for section in sections]),
            scales=np.empty(0, np.float32) if (scales == 1).all() else scales,
            means=means if means.any() else np.empty(0, np.float32),
            has_texts=all(section.has_texts for section in sections),
        )

    def to_tensors(self) -> Tensors:
        texts = self.texts.compact() if self.has_texts else TextCells.create_empty(0)
        return {
            "starts": self.starts,
            "keys": self.keys,
            "counts": self.counts,
            "scales": self.scales,
            **({"means": self.means} if len(self.means) else {}),
            "text": texts.text,
            "text_lengths": (texts.stops - texts.starts).astype(np.uint32),
            **({"pair_ids": self.pair_ids} if len(self.pair_ids) else {}),
        }

    @classmethod
    def from_tensors(cls, tensors: Tensors, n_transforms: int) -> "Vocabulary":
        """Invert `to_tensors`. Raise ValueError if the tensors are inconsistent."""
        tensors = {"means": np.empty(0, np.float32)} | tensors
        _check_tensors(tensors, n_transforms)
        text_offsets = np.concatenate([[0], np.cumsum(tensors["text_lengths"], dtype=np.int64)])
        vocabulary = cls(
            starts=tensors["starts"],
            keys=tensors["keys"],
            counts=tensors["counts"],
            texts=TextCells.from_offsets(tensors["text"], text_offsets),
            scales=tensors["scales"],
            means=tensors["means"],
            pair_ids=tensors.get("pair_ids", np.empty(0, np.int32)),
        )
        return vocabulary if len(tensors["text_lengths"]) else vocabulary.remove_texts()


def _check_tensors(tensors: Tensors, n_transforms: int) -> None:
    def create_error(name: str, problem: str) -> ValueError:
        return ValueError(f"the vocabulary tensor {name!r} {problem}")

    def check_length(name: str, expected: int) -> None:
        if len(tensors[name]) != expected:
            raise create_error(name, f"has length {len(tensors[name])}; expected {expected}")

    for name, dtype in _TENSOR_DTYPES.items():
        if tensors[name].dtype != dtype:
            raise create_error(name, f"has dtype {tensors[name].dtype}; expected {dtype}")
        if tensors[name].ndim != 1:
            raise create_error(name, f"has {tensors[name].ndim} dimensions; expected 1")

    starts = tensors["starts"]
    check_length("starts", n_transforms + 1)
    if starts[0] != 0:
        raise create_error("starts", f"begins with {starts[0]}; expected 0")
    if (starts[1:] <= starts[:-1]).any():
        raise create_error("starts", "has an empty or negative range; expected increasing values")

    n_features = starts[-1]
    for name in "keys", "counts":
        check_length(name, n_features)
    for name in "scales", "means", "text_lengths":
        if len(tensors[name]):
            check_length(name, n_features)
    check_length("text", tensors["text_lengths"].sum(dtype=np.int64))
    if (pair_ids := tensors.get("pair_ids")) is not None and (
        pair_ids.dtype != np.int32 or pair_ids.shape != (n_features,) or pair_ids.min() < 0
    ):
        raise create_error("pair_ids", f"is invalid; expected {n_features} non-negative int32")
    for name in "counts", "scales", "means":
        if not np.isfinite(tensors[name]).all():
            raise create_error(name, "has NaN or infinite values; expected finite values")


def _compute_scales(squared_sums: Any, counts: Any) -> Float64Array:
    """Return the multipliers that reduce a root mean square above 1 to 1."""
    return 1 / np.sqrt(np.maximum(squared_sums / np.maximum(counts, 1), 1))


def _create_fixed_features(transform: ColumnTransform) -> Vocabulary:
    """Return the vocabulary of one transform before any value is counted."""
    n_features = transform.n_fixed_features
    return Vocabulary(
        starts=np.array([0, n_features]),
        keys=FALLBACK_KEY + np.arange(n_features),
        counts=np.zeros(n_features, np.float32),
        texts=TextCells.create_empty(n_features),
        scales=np.empty(0, np.float32),
    )


def _append_values(
    known: Vocabulary, value_counts: ValueCounts, min_count: float, *, keep_scales: bool
) -> Vocabulary:
    """Extend the vocabulary of one transform with its new values, the most frequent first.

    With `keep_scales`, the `known` features keep the scales that their weights were trained with.
    """
    features = look_up_keys(build_hash_table(known.keys), value_counts.keys)  # -1 if not known.
    new_indices = np.flatnonzero((features < 0) & (value_counts.counts >= min_count))
    new_indices = new_indices[np.argsort(-value_counts.counts[new_indices], kind="stable")]
    features[new_indices] = len(known) + np.arange(len(new_indices))
    features = np.maximum(features, 0)  # Rare values go to the fallback feature.
    n_features = len(known) + len(new_indices)

    counts = np.bincount(features, value_counts.counts, n_features).astype(np.float64)
    scales = np.ones(n_features)
    if value_counts.squared_sums is not None:
        squared_sums = np.bincount(features, value_counts.squared_sums, n_features)
        scales = _compute_scales(squared_sums, counts)
        if not counts[0]:  # With no rare values, the fallback gets the scale of all values.
            scales[0] = _compute_scales(squared_sums.sum(), counts.sum())
    if value_counts.max_magnitudes is not None:
        np.minimum.at(scales, features, MAX_TRAINING_VALUE / value_counts.max_magnitudes)
    if keep_scales:
        scales[: len(known)] = known.scales_or_ones
    counts[: len(known)] += known.counts

    if value_counts.texts is None:
        new_texts = TextCells.create_empty(len(new_indices))
    else:
        new_texts = value_counts.texts.take(new_indices)
    return Vocabulary(
        starts=np.array([0, n_features]),
        keys=np.concatenate([known.keys, value_counts.keys[new_indices]]),
        counts=counts.astype(np.float32),
        texts=TextCells.concat([known.texts, new_texts]),
        scales=scales.astype(np.float32),
        means=np.pad(known.means_or_zeros, (0, len(new_indices))),
        has_texts=known.has_texts,
    )


def build_vocabulary(
    transforms: Sequence[ColumnTransform],
    value_counts: Sequence[ValueCounts | None],
    min_count: float,
    previous: Vocabulary | None = None,
) -> Vocabulary:
    """Give a feature to each value that occurs at least `min_count` times.

    `value_counts` has an element for each transform. Within a transform, the features of
    `previous` come first and keep their order.
    """
    sections = []
    for index, (transform, counts) in enumerate(zip(transforms, value_counts, strict=True)):
        if previous is None:
            section = _create_fixed_features(transform)
        else:
            section = previous.select_transforms(index, index + 1)
        if counts is not None:
            section = _append_values(section, counts, min_count, keep_scales=previous is not None)
        sections.append(section)
    return Vocabulary.concat(sections)
