"""The ONNX form of `TableEncoder`: one input for each column.

ONNX matches strings exactly, so the graph knows each category only by its *canonical string*.
docs/serving.md defines those. If the vocabulary has no texts, the graph takes keys instead.
"""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fieldwise.arrays import Int64Array
from fieldwise.data.base.batch import Batch
from fieldwise.data.base.cells import ScalarCells, TextCells
from fieldwise.data.base.time_formats import CLOCK, DURATION
from fieldwise.data.encoding.table_encoder import TableEncoder
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.errors import FieldwiseError, quote_value
from fieldwise.interop.onnx_adapter import EncodedRows, InputValues
from fieldwise.kernels.parsing.cells import FRACTION_KEY, INTEGER, MISSING_KEY, TEXT
from fieldwise.kernels.parsing.hash_table import FALLBACK_KEY
from fieldwise.kernels.parsing.vectors import MAX_COORDINATE

if TYPE_CHECKING:
    from fieldwise.interop.onnx_graph import GraphBuilder

MISSING_ITEM = " "  # A missing value inside a list, where the empty string is padding.
PADDING_FEATURE = -1  # The result of looking up a list's padding.
TRIMMED_CHARACTERS = "".join(map(chr, range(ord(" ") + 1)))  # Control characters and the space.
# Other strings that the graph accepts for a canonical string.
STRING_ALIASES = {"": [MISSING_ITEM], "0": ["false", "False"], "1": ["true", "True"]}
TIME_FORMAT_MEANINGS: dict[str | None, str] = {CLOCK: "Seconds since midnight", DURATION: "Seconds"}
SUPPORTED_KINDS = frozenset(
    ["category", "list", "list-sum", "vector", "number", "time", "weekday", "hour", "minute"]
)


class _CalendarCycle(NamedTuple):
    """A time in seconds is in the unit (floor(time / unit_seconds) + epoch_unit) mod period."""

    unit_seconds: float
    epoch_unit: float
    period: float


CALENDAR_CYCLES = {
    # Monday is 0, and 1970-01-01 was a Thursday.
    "weekday": _CalendarCycle(unit_seconds=86_400.0, epoch_unit=3.0, period=7.0),
    "hour": _CalendarCycle(unit_seconds=3600.0, epoch_unit=0.0, period=24.0),
    "minute": _CalendarCycle(unit_seconds=60.0, epoch_unit=0.0, period=1440.0),
}


class _CategoryFormat(NamedTuple):
    """How the graph's inputs represent categories."""

    dtype: type
    missing: str | int
    padding: str | int  # Of a list.


_STRINGS = _CategoryFormat(str, missing="", padding="")
_KEYS = _CategoryFormat(np.int64, missing=MISSING_KEY, padding=FALLBACK_KEY)  # No value has that.


class TransformOutput(NamedTuple):
    """The names of tensors of shape (rows, entries)."""

    features: str
    values: str | None = None  # None if all are 1.


@dataclass(frozen=True, eq=False)
class TableAdapter:
    encoder: TableEncoder

    @property
    def _category_format(self) -> _CategoryFormat:
        return _STRINGS if self.encoder.get_vocabulary().has_texts else _KEYS

    def add_encoding(self, graph: "GraphBuilder") -> EncodedRows:
        encoder = self.encoder
        outputs = self._add_transforms(graph)
        features = graph.add_node("Concat", *(output.features for output in outputs), axis=1)
        if all(transform.is_scalar for transform in encoder.transforms):
            return EncodedRows(
                fields=graph.broadcast_like(features, encoder.transform_fields.astype(np.int64)),
                features=features,
                values=graph.broadcast_like(features, np.float32(1)),
                is_dense=len(outputs) == encoder.n_fields,
            )
        feature_fields = encoder.transform_fields[encoder.feature_transforms].astype(np.int32)
        fields = graph.add_node("Gather", feature_fields, features)
        transform_values = [
            output.values or graph.broadcast_like(output.features, np.float32(1))
            for output in outputs
        ]
        values = graph.add_node("Concat", *transform_values, axis=1)
        return EncodedRows(graph.cast(fields, np.int64), features, values)

    def read_inputs(self, batch: Batch) -> dict[str, InputValues]:
        # The transforms of one column, such as a date's, all read the same input.
        transforms = {transform.column: transform for transform in self.encoder.base.transforms}
        return {
            column: _read_input(batch, transform, self._category_format)
            for column, transform in transforms.items()
        }

    def _add_transforms(self, graph: "GraphBuilder") -> list[TransformOutput]:
        @cache  # A date column is the input of several transforms.
        def add_scalar_input(column: str, dtype: type, description: str) -> str:
            return graph.expand_dims(graph.add_input(column, dtype, ["rows"], description), [1])

        category_format = self._category_format
        outputs = []
        for index, transform in enumerate(self.encoder.base.transforms):
            if transform.kind not in SUPPORTED_KINDS:
                raise FieldwiseError(
                    f"Column {quote_value(transform.column)} has the treatment {transform.kind}, "
                    "which has no ONNX form. Export a model file."
                )
            fallback = int(self.encoder.feature_starts[index])
            if transform.is_binned:
                meaning = "A number" if transform.kind == "number" else "Seconds since 1970 UTC"
                meaning = TIME_FORMAT_MEANINGS.get(transform.time_format, meaning)
                numbers = add_scalar_input(transform.column, float, f"{meaning}; NaN if missing.")
                output = TransformOutput(_add_binning(graph, transform, numbers, fallback))
            elif transform.is_vector:
                output = _add_vector_input(graph, transform, fallback)
            elif transform.is_list:
                output = _add_list_input(
                    graph, transform, category_format, self._map_categories(index), fallback
                )
            else:
                description = f"A category; {category_format.missing!r} if missing."
                cells = add_scalar_input(transform.column, category_format.dtype, description)
                features = graph.look_up_keys(cells, self._map_categories(index), default=fallback)
                output = TransformOutput(features)
            outputs.append(output)
        return outputs

    def _map_categories(self, transform_index: int) -> dict[Any, int]:
        """Map each string or key that the graph accepts to its feature in one transform."""
        vocabulary = self.encoder.get_vocabulary()
        start = int(vocabulary.starts[transform_index]) + 1  # After the fallback feature.
        stop = int(vocabulary.starts[transform_index + 1])
        keys = vocabulary.keys[start:stop]
        if not vocabulary.has_texts:
            return dict(zip(keys.tolist(), range(start, stop), strict=True))
        strings = _format_canonical_strings(
            keys,
            vocabulary.texts.take(slice(start, stop)),
            numeric_keys=self.encoder.transforms[transform_index].numeric_keys,
        )
        features_by_string = {}
        for feature, key, string in zip(range(start, stop), keys.tolist(), strings, strict=True):
            features_by_string[string] = feature
            if key < 0 and string == str(key):  # An unsigned id of 2^63 or more has a negative key.
                features_by_string[str(key + 2**64)] = feature
        features_by_alias = {
            alias: features_by_string[string]
            for string, aliases in STRING_ALIASES.items()
            if string in features_by_string
            for alias in aliases
        }
        return features_by_string | features_by_alias


def _add_binning(
    graph: "GraphBuilder", transform: ColumnTransform, numbers: str, fallback_feature: int
) -> str:
    """Return the feature of each number's bin, or `fallback_feature` for NaN."""
    is_missing = graph.add_node("IsNaN", numbers)
    if cycle := CALENDAR_CYCLES.get(transform.kind):
        elapsed_units = graph.add_node("Floor", graph.add_node("Div", numbers, cycle.unit_seconds))
        units = graph.add_node("Add", elapsed_units, cycle.epoch_unit)
        cycle_count = graph.add_node("Floor", graph.add_node("Div", units, cycle.period))
        numbers = graph.add_node("Sub", units, graph.add_node("Mul", cycle_count, cycle.period))
    bins = graph.count_edges_below(numbers, transform.edges)
    features = graph.add_node("Add", bins, fallback_feature + 1)
    return graph.add_node("Where", is_missing, fallback_feature, features)


def _add_list_input(
    graph: "GraphBuilder",
    transform: ColumnTransform,
    category_format: _CategoryFormat,
    features_by_category: dict[Any, int],
    fallback_feature: int,
) -> TransformOutput:
    shape = ["rows", f"{transform.column}.items"]
    dtype, missing, padding = category_format
    items = graph.add_input(transform.column, dtype, shape, f"Pad with {padding!r}.")
    item_features = graph.look_up_keys(
        items, features_by_category | {padding: PADDING_FEATURE}, default=fallback_feature
    )
    item_values = graph.cast(graph.add_node("GreaterOrEqual", item_features, 0), np.float32)
    lengths = graph.reduce_sum(item_values, axes=[1], keepdims=True)
    is_empty = graph.cast(graph.add_node("Equal", lengths, np.float32(0)), np.float32)
    if transform.kind == "list":  # Mean pooling.
        divisors = graph.add_node("Max", lengths, np.float32(1))
        item_values = graph.add_node("Div", item_values, divisors)
    # Each row gets an additional entry, the missing value, which is nonzero only for an empty list.
    missing_features = graph.broadcast_like(
        lengths, features_by_category.get(missing, fallback_feature)
    )
    valid_features = graph.add_node("Max", item_features, fallback_feature)
    return TransformOutput(
        features=graph.add_node("Concat", valid_features, missing_features, axis=1),
        values=graph.add_node("Concat", item_values, is_empty, axis=1),
    )


def _add_vector_input(
    graph: "GraphBuilder", transform: ColumnTransform, fallback_feature: int
) -> TransformOutput:
    """Each row gets all features of the transform. Those that it lacks have the value 0."""
    projection = transform.get_projection()
    vectors = graph.add_input(
        transform.column, np.float32, ["rows", projection.length], "A vector; all NaN if missing."
    )
    is_nan = graph.cast(graph.add_node("IsNaN", vectors), np.float32)
    missing_values = graph.add_node("ReduceMin", is_nan, axes=[1], keepdims=1)
    centered = graph.add_node("Sub", vectors, projection.mean)
    products = graph.add_node("MatMul", centered, projection.weights.T)
    clipped = graph.add_node(
        "Clip", products, np.float32(-MAX_COORDINATE), np.float32(MAX_COORDINATE)
    )
    # A graph cannot refuse a row. Adding x - x makes the score NaN if an element is not finite.
    checked = graph.add_node("Add", clipped, graph.add_node("Sub", products, products))
    coordinates = graph.add_node("Where", graph.cast(missing_values, bool), np.float32(0), checked)
    values = graph.add_node("Concat", missing_values, coordinates, axis=1)
    features = fallback_feature + np.arange(transform.n_fixed_features)
    return TransformOutput(graph.broadcast_like(values, features), values)


def _read_vector_input(batch: Batch, transform: ColumnTransform) -> InputValues:
    vectors = transform.read_vectors(batch)
    transform.get_projection().project_vectors(vectors, batch, transform.column)  # Validates them.
    is_present = vectors.codes >= 0
    matrix = np.full((len(batch), vectors.matrix.shape[1]), np.nan, np.float32)
    matrix[is_present] = vectors.matrix[vectors.codes[is_present]]
    return InputValues(matrix)


def _read_input(
    batch: Batch, transform: ColumnTransform, category_format: _CategoryFormat
) -> InputValues:
    column = transform.column
    if transform.is_vector:
        return _read_vector_input(batch, transform)
    if transform.is_list:
        lists = transform.split_cells(batch.read_column(column))
        items = _format_cells(lists.items, transform.numeric_keys, category_format)
        if category_format is _STRINGS:
            items = np.where(items == "", MISSING_ITEM, items)
        return InputValues(items, np.diff(lists.offsets), category_format.padding)
    if transform.is_binned:
        return InputValues(transform.read_numbers(batch))
    return InputValues(
        _format_cells(batch.read_scalars(column), transform.numeric_keys, category_format)
    )


def _format_cells(
    cells: ScalarCells, numeric_keys: bool, category_format: _CategoryFormat
) -> NDArray[Any]:
    """Return the key of each cell, or its canonical string in an object array."""
    keys = cells.compute_keys(numeric_keys)
    if category_format is _KEYS:
        return keys
    return np.array(_format_canonical_strings(keys, cells.as_text(), numeric_keys), object)


def _format_canonical_strings(keys: Int64Array, texts: TextCells, numeric_keys: bool) -> list[str]:
    """Return the canonical string of each value, given its key and its text, which may be empty."""
    cell_kinds, _ = texts.parse_numbers()
    is_text = cell_kinds == TEXT if numeric_keys else cell_kinds > INTEGER
    is_text_hash = is_text & (texts.compute_keys(numeric_keys) == keys)
    strings = []
    for key, text, key_is_hash in zip(
        keys.tolist(), texts.to_strings(), is_text_hash.tolist(), strict=True
    ):
        if key == MISSING_KEY:
            strings.append("")
        elif key >> 32 == FRACTION_KEY >> 32:  # The low 32 bits are those of a float32.
            strings.append(str(np.uint32(key - FRACTION_KEY).view(np.float32)))
        elif key_is_hash:
            strings.append(text.strip(TRIMMED_CHARACTERS))
        else:
            strings.append(str(key))
    return strings
