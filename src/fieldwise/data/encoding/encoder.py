"""The interface of every encoder. Callers use it without testing an encoder's type."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from fieldwise.arrays import BoolArray, Int16Array, Int32Array, Int64Array, Tensors
from fieldwise.data.base.batch import Batch, Source
from fieldwise.data.encoding.id_fields import IdFields
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.encoding.vocabulary import ValueCounts, Vocabulary, build_vocabulary
from fieldwise.data.readers.files import await_columns, expect_columns, open_source
from fieldwise.data.readers.frames import FrameSource, as_records
from fieldwise.errors import FieldwiseError

MISSING_NAME = "(missing)"  # The display name of a missing value.

RawRows = Batch | Sequence[Mapping[Any, Any]]  # The input of `encode` or of `encode_records`.


class Encoder(ABC):
    """Converts raw rows to features that are in range. A model has one, as `model.encoder`.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> list(model.encoder.field_names)
    ['c0', 'c1']
    """

    kind: ClassVar[str]  # Its name in a model file.
    # Each transform starts with a fallback feature, and each feature belongs to one field.
    # Training, and the methods under "Vocabulary" below, require this.
    has_vocabulary: ClassVar[bool]
    # A record maps column names to cells. Otherwise, it may map fields to weighted features.
    is_tabular: ClassVar[bool] = False

    transforms: Sequence[ColumnTransform]  # Empty if the input has only global feature ids.
    training_columns: Sequence[str] = ()  # Of a table, in order, without the label.
    # Of a table: the label's name, and its column index in the training data.
    label_position: tuple[str, int] | None = None
    id_fields: IdFields | None = None  # Assigns fields to entries that have none.

    # Structure.

    @property
    @abstractmethod
    def field_names(self) -> Sequence[str]: ...

    @property
    def n_fields(self) -> int:
        """The number of fields, including those of crosses."""
        return len(self.field_names)

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @property
    @abstractmethod
    def feature_starts(self) -> Int64Array:
        """Transform t owns the features from `feature_starts[t]` up to `feature_starts[t + 1]`."""

    @cached_property
    def feature_transforms(self) -> Int16Array:
        """The index of the transform that owns each feature."""
        indices = np.arange(len(self.transforms), dtype=np.int16)
        return np.repeat(indices, np.diff(self.feature_starts))

    @cached_property
    def transform_fields(self) -> Int16Array:
        """The index of each transform's field."""
        indices = {name: index for index, name in enumerate(self.field_names)}
        return np.array([indices[transform.field] for transform in self.transforms], np.int16)

    @cached_property
    def field_bounds(self) -> Int64Array:
        """Field f owns the features from `field_bounds[f]` up to `field_bounds[f + 1]`."""
        first_transforms = np.searchsorted(self.transform_fields, np.arange(self.n_fields + 1))
        return self.feature_starts[first_transforms]

    @property
    def base(self) -> "Encoder":
        """This encoder without its crosses. Each of its transforms reads one column."""
        return self

    @cached_property
    def crosses(self) -> Sequence[ColumnTransform]:
        """The transforms that follow those of `base`."""
        return [transform for transform in self.transforms if transform.is_cross]

    @property
    def n_cross_keys(self) -> int:
        """The number of combinations that the crosses know."""
        return 0

    @property
    def required_columns(self) -> Sequence[str]:
        """The columns that every row must have. Empty if rows are sparse entries."""
        return list(dict.fromkeys(transform.column for transform in self.base.transforms))

    def describe(self) -> list[dict[str, Any]]:
        """Return a record for each transform: its column, field, treatment and feature count.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> [(record["column"], record["treatment"]) for record in model.encoder.describe()]
        [('c0', 'category'), ('c1', 'category')]
        """
        feature_counts = np.diff(self.feature_starts).tolist()
        return [
            {
                "column": transform.column,
                "field": transform.field,
                "treatment": transform.kind,
                "features": feature_count,
            }
            for transform, feature_count in zip(self.transforms, feature_counts, strict=True)
        ]

    @abstractmethod
    def get_feature_names(self, features: Int32Array | Int64Array) -> list[str]:
        """Return the value that each feature encodes. Not defined for bins."""

    # Encoding.

    @abstractmethod
    def encode(self, batch: Batch) -> Rows: ...

    def encode_records(self, records: Sequence[Mapping[Any, Any]]) -> Rows:
        """Encode a short list of dicts."""
        source = FrameSource(as_records(records), name="The input")
        return self.encode(source.read_batch(0, len(records)))

    def open_source(self, data: Any) -> Source:
        """Open rows to encode. A file's first row is a header if it has the training columns."""
        source = await_columns(open_source(data), self.required_columns)
        return expect_columns(source, self.training_columns)

    def align_columns(self, batch: Batch) -> Batch:
        """Give a batch with no header the names of the training columns."""
        return batch

    def drop_foreign_keys(self, record: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """Remove the keys, such as an item's title, that `encode_records` would reject."""
        return record

    def check_separable(self) -> None:  # noqa: B027 (Overriding is optional.)
        """Raise `FieldwiseError` unless a context and an item can be encoded independently."""

    def warn_about_drift(self, rows: Rows, raw_rows: RawRows) -> None:  # noqa: B027 (Optional.)
        """Warn, once for each column, if most of its values are missing, unseen or out of range.

        `rows` encode some or all columns of `raw_rows`.
        """

    def with_label_column(self, name: str) -> Self:
        """Return an encoder that expects the label as `name`, after the training columns."""
        return self

    # Vocabulary.

    def get_vocabulary(self) -> Vocabulary:
        raise FieldwiseError("An imported model has no vocabulary. Train a model with fieldwise.")

    def estimate_unseen_fraction(self, transform_index: int) -> float | None:
        """Estimate how often new rows will get a transform's fallback feature, if that is known."""
        return None

    def extend_vocabulary(
        self, value_counts: Sequence[ValueCounts | None], min_count: float
    ) -> Self:
        """Return an encoder that also has the new values that occur `min_count` times or more."""
        return self._with_vocabulary(
            build_vocabulary(self.transforms, value_counts, min_count, self.get_vocabulary())
        )

    def select_features(self, mask: BoolArray) -> Self:
        """Return an encoder with only the features in `mask`, which has all fallbacks and bins."""
        return self._with_vocabulary(self.get_vocabulary().select(mask))

    def select_transforms(self, indices: Sequence[int]) -> Self:
        """Return an encoder with only these transforms, in ascending order. It has no crosses."""
        vocabulary = self.get_vocabulary()
        sections = [vocabulary.select_transforms(index, index + 1) for index in indices]
        transforms = [self.transforms[index] for index in indices]
        return replace(self, transforms=transforms, vocabulary=Vocabulary.concat(sections))  # type: ignore[type-var]

    @cached_property
    def pair_ids(self) -> Int32Array:
        """See `Vocabulary.pair_ids`."""
        return self.get_vocabulary().pair_ids if self.has_vocabulary else np.empty(0, np.int32)

    def with_pair_ids(self, pair_ids: Int32Array) -> Self:
        return self._with_vocabulary(replace(self.get_vocabulary(), pair_ids=pair_ids))

    def _with_vocabulary(self, vocabulary: Vocabulary) -> Self:
        return replace(self, vocabulary=vocabulary)  # type: ignore[type-var]

    # Serialization.

    @abstractmethod
    def to_state(self) -> tuple[dict[str, Any], Tensors]:
        """Return what a model file stores: JSON data and tensors."""

    @classmethod
    @abstractmethod
    def from_state(cls, state: dict[str, Any], tensors: Tensors) -> Self:
        """Invert `to_state`. Raise ValueError, KeyError or TypeError if the state is invalid."""

    def export_lookup_tables(self) -> Tensors:
        """Return the derived tables that processes can share instead of rebuilding."""
        return {}

    def attach_lookup_tables(self, tables: Tensors) -> None:  # noqa: B027 (Overriding is optional.)
        """Use the result of `export_lookup_tables` of an identical encoder."""
