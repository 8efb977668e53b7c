"""A transform converts one column to features. Most columns have one; a date has several.

A *cross* is a transform of the features of other transforms, which `CrossedEncoder` applies.

`KIND_DEFINITIONS` holds everything that depends on a transform's kind. To add a column role, name
it in `data.spec.ROLES`, create its transforms in `data.profiling.roles`, and define its kind here.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from fieldwise.arrays import Float64Array, Int32Array, Int64Array
from fieldwise.data.base.batch import Batch
from fieldwise.data.base.cells import Cells, ListCells
from fieldwise.data.base.list_text import LIST_SEPARATORS
from fieldwise.data.base.time_formats import NUMBER_FORMATS, TIME_FORMATS, read_seconds
from fieldwise.data.encoding.feature_lookup import FeatureLookup
from fieldwise.data.encoding.vectors.projection import Projection
from fieldwise.data.encoding.vectors.reading import Vectors, read_vectors
from fieldwise.errors import DataError, quote_value
from fieldwise.kernels.parsing import records

TransformKind = Literal[
    "category", "list", "list-sum", "number", "time", "weekday", "hour", "minute",
    "vector", "cross", "statistic", "entries", "index",
]  # fmt: skip
# A statistic has bins for each level of its count. The edges lie between integers, so that a
# decayed count keeps its level for a while. Part of the model format.
STATISTIC_COUNT_EDGES = 0.5, 1.5, 2.5, 4.5, 8.5, 16.5, 64.5
TAIL_FRACTION = 0.005  # At most this fraction of the values, at each end, can be outliers.
MAX_TAIL_RATIO = 1  # A tail longer than this multiple of the other values' range ends in outliers.


class ColumnFeatures(NamedTuple):
    """The entries that one transform produces for a batch."""

    features: Int32Array
    # Only list kinds set these.
    lengths: Int64Array | None = None  # Each row's number of entries.
    values: Float64Array | None = None  # None if all are 1.


class NumberSummary(NamedTuple):
    """The training values of a number or a date, with which `drift` compares later values."""

    # The range, without outliers: one sentinel such as 1e9 would hide a change of unit.
    low: float
    high: float
    missing_fraction: float
    extreme_fraction: float  # Of the other values, those at the minimum or maximum: often zeros.

    @classmethod
    def from_histogram(
        cls, values: Float64Array, counts: Float64Array, total_count: float
    ) -> Self | None:
        """Summarize sorted, finite `values`. `total_count` includes the missing values."""
        if not len(values):
            return None
        fractions = np.cumsum(counts) / counts.sum()
        low, high = values[np.searchsorted(fractions, [TAIL_FRACTION, 1 - TAIL_FRACTION])].tolist()
        max_tail_length = MAX_TAIL_RATIO * (high - low) or np.inf
        inliers = values[(values >= low - max_tail_length) & (values <= high + max_tail_length)]
        missing_fraction = max(1 - counts.sum() / total_count, 0)
        extreme_fraction = max(1 - counts[1:-1].sum() / counts.sum(), 0)
        return cls(*map(float, (inliers[0], inliers[-1], missing_fraction, extreme_fraction)))


@dataclass(frozen=True, slots=True)
class ColumnTransform:
    """The first feature of a transform is its fallback: for rare and unseen values, or for NaN."""

    column: str
    kind: TransformKind
    field: str
    numeric_keys: bool = False  # All values are numbers, so 7, +7 and 7e0 have the same key.
    edges: tuple[float, ...] = ()  # The bin of a number is the count of edges below it.
    day_first: bool | None = None  # The order of day and month in the training dates.
    # Of a list: what separates items in text, as a bar does. None keeps the syntax of format 1.
    separator: str | None = None
    members: tuple[int, ...] = ()  # Of a cross: the indices of the transforms that it combines.
    prior: float = 0.0  # Of a statistic: the raw label toward which a mean is shrunk.
    # Of a number, a date, or the norm of a vector's coordinates. Format 1 has none.
    summary: NumberSummary | None = None
    time_format: str | None = None  # See `data.base.time_formats`. None for calendar dates.
    projection: Projection | None = None  # Of a vector. The encoder stores it as tensors.

    @property
    def definition(self) -> "KindDefinition":
        return KIND_DEFINITIONS[self.kind]

    @property
    def is_binned(self) -> bool:
        return self.definition.is_binned

    @property
    def is_list(self) -> bool:
        return self.definition.split_cells is not None

    @property
    def is_vector(self) -> bool:
        return self.kind == "vector"

    @property
    def is_scalar(self) -> bool:
        """Whether a row of a table has exactly one entry of this transform."""
        return not (self.is_list or self.is_vector)

    @property
    def is_counted(self) -> bool:
        """Whether its features are values that training counts, and that an update can add."""
        return not (self.is_binned or self.is_vector)

    @property
    def is_cross(self) -> bool:
        return self.definition.is_cross

    @property
    def name(self) -> str:
        if self.field.startswith(f"{self.column}."):  # One of several resolutions of a date.
            return self.field
        return f"{self.column}.{self.kind}" if self.definition.is_secondary else self.column

    @property
    def n_fixed_features(self) -> int:
        """The number of features for no counted value: the fallback, bins and coordinates."""
        if self.projection is not None:
            return 1 + self.projection.rank
        return 1 + self.definition.n_bin_levels * (len(self.edges) + 1) if self.is_binned else 1

    def read_numbers(self, batch: Batch) -> Float64Array:
        """Return what a binned transform bins: numbers or seconds, with NaN for missing cells."""
        if self.time_format:
            return read_seconds(batch, self.column, self.time_format)
        if self.kind == "number":
            return batch.read_numbers(self.column)
        return batch.read_times(self.column, self.day_first)

    def get_projection(self) -> Projection:
        assert self.projection is not None, f"{self.kind} has no projection"
        return self.projection

    def read_vectors(self, batch: Batch) -> Vectors:
        return read_vectors(batch, self.column, self.get_projection().length, self.separator)

    def encode_column(self, batch: Batch, lookup: FeatureLookup) -> ColumnFeatures:
        encode = self.definition.encode
        assert encode is not None, f"{self.kind} is not a kind of table column"
        return encode(self, batch, lookup)

    def split_cells(self, cells: Cells) -> ListCells:
        """For a list kind, convert cells to lists of items, both to count and to encode them."""
        split_cells = self.definition.split_cells
        assert split_cells is not None
        try:
            return split_cells(cells, self.separator)
        except DataError as error:
            raise DataError(f"Column {quote_value(self.column)}: {error}") from None

    def to_state(self) -> dict[str, Any]:
        """Return an element of `terms` in a model file. The keys are part of the format."""
        cross_state = {"members": self.members, "prior": self.prior} if self.is_cross else {}
        return {
            "column": self.column,
            "kind": self.kind,
            "field": self.field,
            "loose": self.numeric_keys,
            "edges": self.edges,
            "day_first": self.day_first,
            **({"separator": self.separator} if self.separator else {}),
            **cross_state,
            **({"summary": list(self.summary)} if self.summary else {}),
            **({"time_format": self.time_format} if self.time_format else {}),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], valid_kinds: Sequence[str]) -> Self:
        """Invert `to_state`. Raise ValueError if `state` is invalid."""
        for key, expected_type, description in _STATE_TYPES:
            if not isinstance(state[key], expected_type):
                raise ValueError(
                    f"a transform's {key!r} is {quote_value(state[key])}; expected {description}"
                )
        subject = f"the transform of column {quote_value(state['column'])}"
        if state["kind"] not in valid_kinds:
            raise ValueError(
                f"{subject} has the kind {quote_value(state['kind'])}; "
                f"expected {' or '.join(valid_kinds)}"
            )
        separator = state.get("separator")
        if separator not in (None, *LIST_SEPARATORS):
            raise ValueError(
                f"{subject} has the separator {quote_value(separator)}; "
                f"expected one of {''.join(LIST_SEPARATORS)!r}"
            )
        edges = np.array(list(map(float, state["edges"])))
        if np.isnan(edges).any():
            raise ValueError(f"{subject} has a bin edge that is NaN; expected numbers")
        if (edges[1:] < edges[:-1]).any():
            raise ValueError(f"{subject} has unsorted bin edges; expected ascending order")
        prior = float(state.get("prior", 0))
        if not np.isfinite(prior):
            raise ValueError(f"{subject} has the prior {prior}; expected a finite number")
        time_format = state.get("time_format")
        is_number = state["kind"] == "number"
        if time_format not in TIME_FORMATS or (
            time_format and (time_format in NUMBER_FORMATS) != is_number
        ):
            raise ValueError(
                f"{subject} has the time format {quote_value(time_format)}, which its kind lacks"
            )
        return cls(
            column=state["column"],
            kind=state["kind"],
            field=state["field"],
            numeric_keys=state["loose"],
            edges=tuple(edges.tolist()),
            day_first=state["day_first"],
            separator=separator,
            members=tuple(map(operator.index, state.get("members", ()))),
            prior=prior,
            summary=_parse_summary(state["summary"], subject) if "summary" in state else None,
            time_format=time_format,
        )


def _parse_summary(state: Any, subject: str) -> NumberSummary:
    summary = NumberSummary(*map(float, state))
    low, high, *fractions = summary
    if not (-np.inf < low <= high < np.inf and all(0 <= fraction <= 1 for fraction in fractions)):
        raise ValueError(
            f"{subject} has the summary {quote_value(state)}; expected a finite minimum, a finite "
            "maximum and two fractions"
        )
    return summary


_STATE_TYPES: tuple[tuple[str, Any, str], ...] = (
    ("column", str, "a string"),
    ("field", str, "a string"),
    ("loose", bool, "a boolean"),
    ("day_first", bool | None, "a boolean or null"),
)


@dataclass(frozen=True, slots=True)
class KindDefinition:
    """How one kind of transform reads its column and produces features."""

    # None if the kind does not occur in a `TableEncoder`.
    encode: Callable[[ColumnTransform, Batch, FeatureLookup], ColumnFeatures] | None = None
    # Its code in `kernels.parsing.records`. If None, `encode_records` uses the slower `encode`.
    kernel_code: int | None = None
    # Set for list kinds. Takes the cells and the transform's separator.
    split_cells: Callable[[Cells, str | None], ListCells] | None = None
    is_binned: bool = False  # The features are the bins between `edges`, not counted values.
    is_secondary: bool = False  # An additional transform of a column, named `column.kind`.
    is_cross: bool = False  # It reads no column. Its `column` and `field` are its name.
    n_bin_levels: int = 1  # The number of times that the bins between `edges` are repeated.


def _encode_categories(
    transform: ColumnTransform, batch: Batch, lookup: FeatureLookup
) -> ColumnFeatures:
    return ColumnFeatures(lookup.look_up_cells(batch.read_scalars(transform.column)))


def _encode_bins(
    kernel_code: int, transform: ColumnTransform, batch: Batch, lookup: FeatureLookup
) -> ColumnFeatures:
    return ColumnFeatures(lookup.assign_bins(transform.read_numbers(batch), kernel_code))


def _encode_summed_lists(
    transform: ColumnTransform, batch: Batch, lookup: FeatureLookup
) -> ColumnFeatures:
    """Produce an entry of value 1 for each item. An empty list counts as one missing value."""
    lists = transform.split_cells(batch.read_column(transform.column))
    lengths = np.diff(lists.offsets)
    empty_list_offsets = lists.offsets[:-1][lengths == 0]
    item_features = lookup.look_up_cells(lists.items)
    features = np.insert(item_features, empty_list_offsets, lookup.look_up_missing_value())
    return ColumnFeatures(features, lengths=np.maximum(lengths, 1))


def _encode_averaged_lists(
    transform: ColumnTransform, batch: Batch, lookup: FeatureLookup
) -> ColumnFeatures:
    features, lengths, _ = _encode_summed_lists(transform, batch, lookup)
    assert lengths is not None
    return ColumnFeatures(features, lengths, values=np.repeat(1 / lengths, lengths))


def _encode_missing_vectors(
    transform: ColumnTransform, batch: Batch, lookup: FeatureLookup
) -> ColumnFeatures:
    """`TableEncoder` then replaces the fallback feature of each row that has a vector."""
    return ColumnFeatures(np.full(len(batch), lookup.fallback_feature, np.int32))


def _split_lists(cells: Cells, separator: str | None) -> ListCells:
    return cells.as_lists(separator)


def _define_binned_kind(kernel_code: int, *, is_secondary: bool) -> KindDefinition:
    encode = partial(_encode_bins, kernel_code)
    return KindDefinition(encode, kernel_code, is_binned=True, is_secondary=is_secondary)


KIND_DEFINITIONS: Mapping[TransformKind, KindDefinition] = {
    "category": KindDefinition(_encode_categories, records.CATEGORY),
    "list": KindDefinition(_encode_averaged_lists, records.MEAN_LIST, split_cells=_split_lists),
    "list-sum": KindDefinition(_encode_summed_lists, records.SUM_LIST, split_cells=_split_lists),
    "number": _define_binned_kind(records.NUMBER, is_secondary=False),
    "time": _define_binned_kind(records.TIME, is_secondary=False),
    "weekday": _define_binned_kind(records.WEEKDAY, is_secondary=True),
    "hour": _define_binned_kind(records.HOUR, is_secondary=True),
    "minute": _define_binned_kind(records.MINUTE, is_secondary=True),
    "vector": KindDefinition(_encode_missing_vectors, records.CATEGORY),  # Of an empty cell.
    "cross": KindDefinition(is_cross=True),  # A feature for each frequent combination.
    "statistic": KindDefinition(  # Bins of a combination's count and mean label.
        is_cross=True, is_binned=True, n_bin_levels=len(STATISTIC_COUNT_EDGES)
    ),
    "entries": KindDefinition(),  # One input field of an `EntryEncoder`.
    "index": KindDefinition(),  # One column of indices of an `ImportedEncoder`.
}


def list_table_kinds(*, with_crosses: bool) -> list[str]:
    return [
        kind
        for kind, definition in KIND_DEFINITIONS.items()
        if definition.encode or (with_crosses and definition.is_cross)
    ]
