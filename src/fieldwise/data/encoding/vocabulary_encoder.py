"""The base class of the encoders that fieldwise builds from training data."""

import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from fieldwise.arrays import Int32Array, Int64Array, Tensors, add_prefix, strip_prefix
from fieldwise.data.base.key_counter import build_hash_table
from fieldwise.data.encoding.drift.monitor import MIN_WARNING_ROWS, DriftMonitor
from fieldwise.data.encoding.encoder import MISSING_NAME, Encoder, RawRows
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.encoding.vectors.projection import Projection
from fieldwise.data.encoding.vocabulary import Vocabulary
from fieldwise.errors import FieldwiseWarning, quote_value
from fieldwise.kernels.parsing.cells import MISSING_KEY
from fieldwise.kernels.parsing.hash_table import SALT

MAX_TRANSFORMS = 2**15 - 1  # A transform index is an int16.
FALLBACK_NAME = "(rare)"  # The display name of a fallback feature.


@dataclass(frozen=True, eq=False)
class VocabularyEncoder(Encoder):
    """Features are grouped by transform, and transforms by field."""

    has_vocabulary = True
    transforms: Sequence[ColumnTransform]
    vocabulary: Vocabulary
    _warning_keys: set[str] = field(default_factory=set, init=False, repr=False)

    # Structure.

    @cached_property
    def field_names(self) -> Sequence[str]:
        return list(dict.fromkeys(transform.field for transform in self.transforms))

    @property
    def n_features(self) -> int:
        return len(self.vocabulary)

    @property
    def feature_starts(self) -> Int64Array:
        return self.vocabulary.starts

    def get_vocabulary(self) -> Vocabulary:
        return self.vocabulary

    def get_feature_names(self, features: Int32Array | Int64Array) -> list[str]:
        texts = self.vocabulary.texts.take(features).to_strings()
        keys = self.vocabulary.keys[features].tolist()
        fallback_mask = np.isin(features, self.feature_starts).tolist()
        return [
            FALLBACK_NAME if is_fallback else _format_value(key, text)
            for text, key, is_fallback in zip(texts, keys, fallback_mask, strict=True)
        ]

    # Hashing.

    @cached_property
    def transform_keys(self) -> Int64Array:
        """The key of each transform, from which its salt is derived."""
        return np.arange(len(self.transforms))

    @cached_property
    def salts(self) -> Int64Array:
        """Added to the keys of each transform's values, so that all can share one hash table."""
        return SALT * self.transform_keys

    @cached_property
    def hash_table(self) -> Int64Array:
        """Maps a salted key to its feature."""
        return build_hash_table(self._compute_salted_keys())

    def _compute_salted_keys(self) -> Int64Array:
        return self.vocabulary.keys + self.salts[self.feature_transforms]

    def export_lookup_tables(self) -> Tensors:
        return {"hash_table": self.hash_table}

    def attach_lookup_tables(self, tables: Tensors) -> None:
        vars(self)["hash_table"] = tables["hash_table"]  # Preempts the `cached_property`.

    # Drift.

    def estimate_unseen_fraction(self, transform_index: int) -> float | None:
        start, stop = self.feature_starts[transform_index : transform_index + 2]
        counts = self.vocabulary.counts[start:stop]
        transform = self.transforms[transform_index]
        if not transform.is_counted or transform.is_cross or not counts.any():
            return None
        # Good-Turing: values seen once in training are about as frequent as values never seen.
        return float((counts[0] + np.count_nonzero(counts[1:] == 1)) / counts.sum())

    @cached_property
    def drift_monitor(self) -> DriftMonitor:
        return DriftMonitor(self)

    def warn_about_drift(self, rows: Rows, raw_rows: RawRows) -> None:
        if len(rows) >= MIN_WARNING_ROWS:
            monitor = self.drift_monitor
            for key, message in monitor.describe_drift(monitor.count_sample(rows, raw_rows)):
                self.warn_once(key, message)

    def warn_once(self, key: str, message: str) -> None:
        """Issue a warning, unless this encoder has issued one with the same `key`."""
        if key not in self._warning_keys:
            self._warning_keys.add(key)
            warnings.warn(message, FieldwiseWarning, stacklevel=3)

    # Serialization.

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties."""
        attributes = vars(self).items()
        return {name: value for name, value in attributes if name in self.__dataclass_fields__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def to_state(self) -> tuple[dict[str, Any], Tensors]:
        state = {"terms": [transform.to_state() for transform in self.transforms]}
        tensors = self.vocabulary.to_tensors()
        for index, transform in enumerate(self.transforms):
            if transform.projection is not None:
                tensors |= add_prefix(f"projection.{index}", transform.projection.to_tensors())
        return state, tensors

    @classmethod
    @abstractmethod
    def list_transform_kinds(cls) -> list[str]:
        """Return the kinds that a model file may give this encoder."""

    @classmethod
    def read_state(
        cls, state: dict[str, Any], tensors: Tensors
    ) -> tuple[list[ColumnTransform], Vocabulary]:
        """Invert this class's `to_state`, for the `from_state` of a subclass.

        Together with `check_unique_keys`, this raises ValueError for any state that would fail,
        or give wrong features, at the first prediction.
        """
        transforms = [
            ColumnTransform.from_state(transform_state, cls.list_transform_kinds())
            for transform_state in state["terms"]
        ]
        if not 1 <= len(transforms) <= MAX_TRANSFORMS:
            raise ValueError(
                f"the encoder has {len(transforms)} transforms; expected 1 to {MAX_TRANSFORMS}"
            )
        for index, transform in enumerate(transforms):
            if transform.is_vector:
                projection = Projection.from_tensors(strip_prefix(f"projection.{index}", tensors))
                transforms[index] = replace(transform, projection=projection)
        _check_fields_are_contiguous(transforms)
        vocabulary = Vocabulary.from_tensors(tensors, len(transforms))
        for transform, n_features in zip(transforms, np.diff(vocabulary.starts), strict=True):
            if not transform.is_counted and n_features != transform.n_fixed_features:
                basis = f"{len(transform.edges)} bin edges" if transform.is_binned else "its rank"
                raise ValueError(
                    f"the transform {quote_value(transform.name)} has {n_features} features; "
                    f"expected {transform.n_fixed_features} for {basis}"
                )
        return transforms, vocabulary

    def check_unique_keys(self) -> None:
        """Raise ValueError if `hash_table`, which is built on first use, could not be built."""
        keys = np.sort(self._compute_salted_keys())
        duplicates = keys[1:][keys[1:] == keys[:-1]]
        if len(duplicates):
            raise ValueError(
                f"two features have the salted key {duplicates[0]}; expected distinct keys"
            )


def _format_value(key: int, text: str) -> str:
    return MISSING_NAME if key == MISSING_KEY else text or str(key)


def _check_fields_are_contiguous(transforms: Sequence[ColumnTransform]) -> None:
    run_counts = Counter(name for name, _ in groupby(transform.field for transform in transforms))
    for name, run_count in run_counts.items():
        if run_count > 1:
            raise ValueError(
                f"the transforms of field {quote_value(name)} are in {run_count} separate ranges; "
                "expected one contiguous range"
            )
