"""The prediction for encoded rows, as ONNX nodes. docs/format.md has the formulas."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fieldwise.arrays import Tensors
from fieldwise.interop.onnx_adapter import EncodedRows
from fieldwise.interop.onnx_graph import GraphBuilder
from fieldwise.model.family import PAIR_HASH_MULTIPLIER
from fieldwise.model.quantization import MAX_INT8_CODE
from fieldwise.model.scorer import Scorer

WORD_BASE = 2**32  # The 64-bit pair hash is computed in 32-bit words, so that no int64 overflows.
MULTIPLIER_HIGH_WORD, MULTIPLIER_LOW_WORD = divmod(PAIR_HASH_MULTIPLIER, WORD_BASE)


@dataclass(frozen=True, slots=True)
class GraphOps:
    """`ElementwiseOps` for the names of float64 tensors in `graph`."""

    graph: GraphBuilder

    def exp(self, values: str, /) -> str:
        return self.graph.add_node("Exp", values)

    def sigmoid(self, values: str, /) -> str:
        # Runtimes approximate the Sigmoid operator, which would lose small probabilities.
        exponentials = self.exp(self.graph.add_node("Neg", values))
        return self.graph.add_node("Div", 1.0, self.graph.add_node("Add", exponentials, 1.0))


def add_predictions(
    graph: GraphBuilder, scorer: Scorer, weights: Tensors, rows: EncodedRows
) -> str:
    """Add the nodes that compute `Model.predict`. `weights` is from `quantize_parameters`."""
    linear = graph.add_constant(weights["linear"])
    raw_scores = _add_linear_term(graph, linear, rows.features, rows.values, axes=[1])
    if scorer.family.has_hashed_pairs:
        hashed_pair_term = _add_hashed_pair_term(graph, scorer, linear, rows)
        raw_scores = graph.add_node("Add", raw_scores, hashed_pair_term)
    elif scorer.parameters.n_factors:
        raw_scores = graph.add_node("Add", raw_scores, _add_pair_term(graph, scorer, weights, rows))
    # `raw_scores` omits the bias, which is folded into the constant `intercept`.
    target = scorer.target
    intercept = float(target.compute_scores(scorer.parameters.bias))
    scaled_scores = graph.add_node("Mul", raw_scores, float(target.scale))
    scores = graph.add_node("Add", scaled_scores, intercept)
    return target.loss.link.apply_inverse(scores, GraphOps(graph))


def _add_linear_term(
    graph: GraphBuilder, linear: str, features: str, values: str, axes: Sequence[int]
) -> str:
    """Return the float64 sum of `linear[features] * values` over `axes`."""
    weights = graph.cast(graph.add_node("Gather", linear, features), np.float32)
    return graph.reduce_sum(graph.cast(graph.add_node("Mul", weights, values), np.float64), axes)


def _add_scaled_vectors(graph: GraphBuilder, weights: Tensors, rows: EncodedRows) -> str:
    """Return each entry's dequantized factors times its value: (rows, entries, fields, factors)."""
    scales = rows.values
    if "peaks" in weights:
        peaks = graph.cast(graph.add_node("Gather", weights["peaks"], rows.features), np.float32)
        quantization_steps = graph.add_node("Div", peaks, np.float32(MAX_INT8_CODE))
        scales = graph.add_node("Mul", scales, quantization_steps)
    vectors = graph.cast(graph.add_node("Gather", weights["factors"], rows.features), np.float32)
    return graph.add_node("Mul", vectors, graph.expand_dims(scales, axes=[2, 3]))


def _add_dot_products(graph: GraphBuilder, left: str, right: str) -> str:
    """Return the float64 dot products of two 4-dimensional tensors along their last axis."""
    return graph.cast(graph.reduce_sum(graph.add_node("Mul", left, right), axes=[3]), np.float64)


def _add_field_pair_products(graph: GraphBuilder, pooled: str) -> str:
    """Return dot(pooled[r, f, g], pooled[r, g, f]) for each row r and all fields f and g."""
    return _add_dot_products(graph, pooled, graph.add_node("Transpose", pooled, perm=[0, 2, 1, 3]))


def _add_pair_term(graph: GraphBuilder, scorer: Scorer, weights: Tensors, rows: EncodedRows) -> str:
    """Return half of: all products of pooled vectors, minus each entry's product with itself."""
    n_fields = scorer.parameters.n_fields
    n_factors = scorer.parameters.n_factors
    keeps_fields = scorer.family.keeps_fields
    vectors = _add_scaled_vectors(graph, weights, rows)
    if rows.is_dense and keeps_fields:  # Each vector is already the pooled vector of its field.
        products = _add_field_pair_products(graph, vectors)
        upper_triangle = np.triu(np.ones((n_fields, n_fields)), 1)
        return graph.reduce_sum(graph.add_node("Mul", products, upper_triangle), axes=[1, 2])

    fields = rows.fields if keeps_fields else graph.broadcast_like(rows.features, 0)
    is_in_field = graph.add_node("Equal", graph.expand_dims(fields, axes=[2]), np.arange(n_fields))
    one_hot_fields = graph.cast(is_in_field, np.float32)  # (rows, entries, fields)
    # In the shape of a Reshape, 0 keeps that dimension of the input.
    flat_vectors = graph.add_node("Reshape", vectors, [0, 0, n_fields * n_factors])
    pooling_matrix = graph.add_node("Transpose", one_hot_fields, perm=[0, 2, 1])
    flat_pooled = graph.add_node("MatMul", pooling_matrix, flat_vectors)
    pooled = graph.add_node("Reshape", flat_pooled, [0, n_fields, n_fields, n_factors])
    product_sum = graph.reduce_sum(_add_field_pair_products(graph, pooled), axes=[1, 2])
    squared_norms = _add_dot_products(graph, vectors, vectors)
    self_products = graph.add_node("Mul", squared_norms, graph.cast(one_hot_fields, np.float64))
    self_product_sum = graph.reduce_sum(self_products, axes=[1, 2])
    return graph.add_node("Mul", graph.add_node("Sub", product_sum, self_product_sum), 0.5)


def _add_pair_hashes(graph: GraphBuilder, features: str) -> str:
    """Return the 32-bit hash of each pair of entries, as (rows, entries, entries).

    As in `model.family`, it is the high word of key * PAIR_HASH_MULTIPLIER mod 2^64, where the key
    has the smaller feature as its high word and the larger one as its low word.
    """
    pair_members = [graph.expand_dims(features, axes=[axis]) for axis in (1, 2)]
    key_high_word = graph.add_node("Min", *pair_members)
    key_low_word = graph.add_node("Max", *pair_members)
    low_product = graph.add_node("Mul", key_low_word, MULTIPLIER_LOW_WORD)
    carry = graph.add_node("Div", low_product, WORD_BASE)
    cross_products = graph.add_node(
        "Add",
        graph.add_node("Mul", key_high_word, MULTIPLIER_LOW_WORD),
        graph.add_node("Mul", key_low_word, MULTIPLIER_HIGH_WORD),
    )
    return graph.add_node("Mod", graph.add_node("Add", cross_products, carry), WORD_BASE)


def _add_hashed_pair_term(
    graph: GraphBuilder, scorer: Scorer, linear: str, rows: EncodedRows
) -> str:
    """Return Poly2's sum over pairs of entries."""
    n_features = scorer.encoder.n_features
    n_hashed_pairs = len(scorer.parameters.linear) - n_features
    ids = rows.features
    if len(pair_ids := scorer.encoder.pair_ids):
        ids = graph.cast(graph.add_node("Gather", graph.add_constant(pair_ids), ids), np.int64)
    hashes = _add_pair_hashes(graph, ids)
    buckets = graph.add_node("Div", graph.add_node("Mul", hashes, n_hashed_pairs), WORD_BASE)
    pair_members = [graph.expand_dims(rows.values, axes=[axis]) for axis in (1, 2)]
    # Zeroing the diagonal and the lower triangle leaves each pair once.
    pair_values = graph.add_node("Trilu", graph.add_node("Mul", *pair_members), 1)
    pair_features = graph.add_node("Add", buckets, n_features)
    return _add_linear_term(graph, linear, pair_features, pair_values, axes=[1, 2])
