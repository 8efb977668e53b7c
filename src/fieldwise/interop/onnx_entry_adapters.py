"""The ONNX forms of the encoders of sparse entries. Their inputs have the shape (rows, entries)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fieldwise.data.base.batch import Batch
from fieldwise.data.encoding.entry_encoder import EntryEncoder
from fieldwise.data.encoding.id_fields import DEFAULT_FIELD
from fieldwise.data.encoding.imported_encoder import ImportedEncoder
from fieldwise.errors import DataError
from fieldwise.interop.onnx_adapter import EncodedRows, InputValues

if TYPE_CHECKING:
    from fieldwise.interop.onnx_graph import GraphBuilder

NOT_FOUND = -1  # The result of a failed lookup. It is less than any index.


@dataclass(frozen=True, eq=False)
class EntryAdapter:
    encoder: EntryEncoder

    @property
    def has_field_input(self) -> bool:
        return self.encoder.id_fields is None

    def add_encoding(self, graph: "GraphBuilder") -> EncodedRows:
        encoder = self.encoder
        input_fields, ids, values = _add_entry_inputs(graph, self.has_field_input)
        if input_fields is None:
            transforms = self._look_up_id_transforms(graph, ids)
        else:
            indices = {key: index for index, key in enumerate(encoder.transform_keys.tolist())}
            transforms = graph.look_up_keys(input_fields, indices, default=NOT_FOUND)
        # An entry in an unknown field becomes padding.
        is_unknown_field = graph.add_node("Less", transforms, 0)
        values = graph.add_node("Where", is_unknown_field, np.float32(0), values)
        transforms = graph.add_node("Max", transforms, 0)

        features = self._look_up_features(graph, ids, transforms)
        scales = encoder.get_vocabulary().scales
        if len(scales):
            values = graph.add_node("Mul", values, graph.add_node("Gather", scales, features))
        limit = np.float32(encoder.max_value)
        values = graph.add_node("Clip", values, -limit, limit)
        fields = graph.add_node("Gather", encoder.transform_fields.astype(np.int64), transforms)
        return EncodedRows(fields, features, values)

    def read_inputs(self, batch: Batch) -> dict[str, InputValues]:
        return _read_entry_inputs(batch, self.has_field_input)

    def _look_up_id_transforms(self, graph: "GraphBuilder", ids: str) -> str:
        """Return the transform of each id of libsvm text, or NOT_FOUND."""
        encoder = self.encoder
        indices = {transform.column: index for index, transform in enumerate(encoder.transforms)}
        default_transform = indices.get(DEFAULT_FIELD, NOT_FOUND)
        # The edges split the ids into intervals that alternate between a gap and a field's range.
        edges = []
        interval_transforms = [default_transform]
        for first_id, last_id, field in encoder.id_fields.ranges if encoder.id_fields else ():
            edges += [first_id - 1, last_id]
            interval_transforms += [indices.get(field, NOT_FOUND), default_transform]
        return graph.add_node("Gather", interval_transforms, graph.count_edges_below(ids, edges))

    def _look_up_features(self, graph: "GraphBuilder", ids: str, transforms: str) -> str:
        """Return the feature of each id in its transform, or that transform's fallback feature."""
        vocabulary = self.encoder.get_vocabulary()
        n_transforms = len(self.encoder.transforms)
        # Ids are mapped to consecutive codes, so that code * n_transforms + transform fits int64.
        distinct_keys, feature_codes = np.unique(vocabulary.keys, return_inverse=True)
        codes_by_key = {key: code for code, key in enumerate(distinct_keys.tolist())}
        codes = graph.look_up_keys(ids, codes_by_key, default=NOT_FOUND)
        feature_keys = (
            feature_codes.astype(np.int64) * n_transforms + self.encoder.feature_transforms
        )
        features_by_key = {key: feature for feature, key in enumerate(feature_keys.tolist())}
        entry_keys = graph.add_node("Add", graph.add_node("Mul", codes, n_transforms), transforms)
        features = graph.look_up_keys(entry_keys, features_by_key, default=NOT_FOUND)
        fallback_features = graph.add_node("Gather", vocabulary.starts, transforms)
        return graph.add_node("Max", features, fallback_features)


@dataclass(frozen=True, eq=False)
class ImportedAdapter:
    encoder: ImportedEncoder

    @property
    def has_field_input(self) -> bool:
        return self.encoder.n_known_fields > 0

    def add_encoding(self, graph: "GraphBuilder") -> EncodedRows:
        encoder = self.encoder
        input_fields, ids, values = _add_entry_inputs(graph, self.has_field_input)
        if input_fields is None:
            fields = graph.broadcast_like(ids, 0)
        else:
            # If the encoder has no overflow field, this one is out of range and drops the entry.
            overflow_field = encoder.n_known_fields
            is_known_field = graph.is_in_range(input_fields, 0, encoder.n_known_fields)
            fields = graph.add_node("Where", is_known_field, input_fields, overflow_field)
        is_valid_id = graph.is_in_range(ids, 0, encoder.n_ids)
        is_valid_field = graph.add_node("Less", fields, encoder.n_fields)
        is_valid = graph.add_node("And", is_valid_id, is_valid_field)
        # Dropped entries still count in the norm.
        norms = graph.broadcast_like(values, np.float32(1))
        if encoder.normalise:
            norms = _add_row_norms(graph, values)
        ids = graph.add_node("Where", is_valid, ids, 0)
        values = graph.add_node("Where", is_valid, values, np.float32(0))
        values = graph.add_node("Div", values, norms)
        if not encoder.has_separate_factor_features:
            return EncodedRows(fields, ids, values)
        fields = graph.add_node("Concat", fields, fields, axis=1)
        factor_features = graph.add_node("Add", ids, encoder.n_ids)
        features = graph.add_node("Concat", ids, factor_features, axis=1)
        factor_values = graph.add_node("Div", values, norms)
        values = graph.add_node("Concat", values, factor_values, axis=1)
        return EncodedRows(fields, features, values)

    def read_inputs(self, batch: Batch) -> dict[str, InputValues]:
        return _read_entry_inputs(batch, self.has_field_input)


def _add_row_norms(graph: "GraphBuilder", values: str) -> str:
    """Return the L2 norm of each row as (rows, 1), or 1 for a row of zeros."""
    float64_norms = graph.add_node("ReduceL2", graph.cast(values, np.float64), axes=[1])
    norms = graph.cast(float64_norms, np.float32)
    is_positive = graph.add_node("Greater", norms, np.float32(0))
    return graph.add_node("Where", is_positive, norms, np.float32(1))


def _add_entry_inputs(graph: "GraphBuilder", has_field_input: bool) -> tuple[str | None, str, str]:
    """Add the inputs `fields`, `features` and `values`, and return their names."""
    shape = ["rows", "entries"]
    return (
        graph.add_input("fields", np.int64, shape, "Field numbers.") if has_field_input else None,
        graph.add_input("features", np.int64, shape, "Feature ids."),
        graph.add_input("values", np.float32, shape, "Pad with 0."),
    )


def _read_entry_inputs(batch: Batch, has_field_input: bool) -> dict[str, InputValues]:
    entries = batch.entries
    if entries is None:
        raise DataError(
            f"{batch.origin} is a table, but this graph takes sparse entries. Give libffm text, "
            "libsvm text or a sparse matrix."
        )
    row_lengths = np.diff(entries.offsets)
    inputs = {
        "features": InputValues(entries.features, row_lengths),
        "values": InputValues(entries.values, row_lengths),
    }
    if has_field_input:
        if entries.fields is None:
            raise DataError(
                f"{batch.origin} has entries without fields, but this graph takes fields. "
                "Write them as field:feature:value."
            )
        inputs["fields"] = InputValues(entries.fields, row_lengths)
    return inputs
