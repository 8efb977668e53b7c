"""Convert between a model and the state that the solver for positives works on."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fieldwise.arrays import BoolArray, Float32Array, Float64Array, Int32Array, Int64Array, Tensors
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.target import Target
from fieldwise.errors import FieldwiseError
from fieldwise.model.family import FFM
from fieldwise.model.model import Model
from fieldwise.model.parameters import Parameters
from fieldwise.training.positives.cold_start import transfer_to_side_features
from fieldwise.training.positives.inputs.log import (
    CONTEXT_FIELD,
    FIELD_NAMES,
    ITEM_FIELD,
    extract_ids,
    find_last_indices,
    get_feature_range,
)
from fieldwise.training.positives.popularity import HALF_LIVES, Popularity
from fieldwise.training.positives.solver import BIAS_INPUT, Embeddings

MAX_UNSEEN_FRACTION = 0.99  # Keeps a count finite.


@dataclass(frozen=True, eq=False)
class RankerState:
    encoder: Encoder
    target: Target
    embeddings: Embeddings
    counts: Float32Array  # Of each feature.
    popularity: Popularity  # Of each item id.
    items: Rows  # The current entries of each item that has an id.

    @property
    def item_range(self) -> slice:
        return get_feature_range(self.encoder, self.target.item_columns[0])

    @property
    def item_ids(self) -> Int32Array:
        """The id of each row of `items`."""
        return extract_ids(self.items, self.item_range)

    def replace_items(self, items: Rows) -> Self:
        """Add or replace the entries of `items`. Of rows with the same id, the last counts."""
        items = Rows.concat([self.items, items])
        ids = extract_ids(items, self.item_range)
        rows = find_last_indices(ids)
        return replace(self, items=items.take(rows[ids[rows] > 0]))

    def expect_unseen_contexts(self, fraction: float) -> Self:
        """Record that this fraction of rows have a new context id, which is then no drift.

        It is stored as the fallback feature's share of the id's counts.
        """
        vocabulary = self.encoder.get_vocabulary()
        counts = vocabulary.counts.copy()
        id_counts = counts[get_feature_range(self.encoder, self.target.context_id)]
        fraction = min(fraction, MAX_UNSEEN_FRACTION)
        id_counts[0] = id_counts[1:].sum() * fraction / (1 - fraction)
        encoder = replace(self.encoder, vocabulary=replace(vocabulary, counts=counts))  # type: ignore[type-var]
        return replace(self, encoder=encoder)

    def build_model(self, training: dict[str, Any], **extra_state: Any) -> Model:
        table = self.embeddings.table
        encoder = self.encoder
        parameters = Parameters.create_zeros(len(table), len(FIELD_NAMES), table.shape[1] - 1)
        first_item_feature = encoder.field_bounds[ITEM_FIELD]
        parameters.factors[:first_item_feature, ITEM_FIELD] = table[:first_item_feature, :-1]
        parameters.factors[first_item_feature:, CONTEXT_FIELD] = table[first_item_feature:, :-1]
        parameters.bias, popularity_weights = self._decompose_popularity()
        parameters.linear[:] = BIAS_INPUT * table[:, -1] + popularity_weights

        means = self.counts / self.counts[self.item_range].sum()
        for index, transform in enumerate(encoder.transforms):
            if transform.is_vector:  # Its coordinates are centered, and `counts` sums magnitudes.
                means[encoder.feature_starts[index] + 1 : encoder.feature_starts[index + 1]] = 0
        encoder = replace(encoder, vocabulary=replace(encoder.get_vocabulary(), means=means))  # type: ignore[type-var]
        offsets, _, features, values = self.items.arrays
        state: Tensors = {
            "counts": self.counts,
            "biases": table[:, -1].copy(),
            "popularity": self.popularity.counts,
            "mixture": self.popularity.mixture.astype(np.float32),
            "item_offsets": offsets,
            "item_features": features,
            "item_values": values,
        }
        return Model(encoder, parameters, self.target, FFM.name, training, state | extra_state)

    def _decompose_popularity(self) -> tuple[float, Float64Array]:
        """Return a bias and linear weights whose sum for each item is its log popularity."""
        log_shares = np.log(self.popularity.compute_shares()[self.item_ids])
        bias = float(log_shares.mean())
        weights = np.zeros((len(self.counts), 1))
        weights[self.item_range.start + self.item_ids, 0] = log_shares - bias
        transfer_to_side_features(weights, self.items, self.item_range, np.ones(len(self.items)))
        return bias, weights[:, 0]

    @classmethod
    def from_model(
        cls, model: Model, encoder: Encoder, source_features: Int64Array, is_new: BoolArray
    ) -> Self:
        """Return the state for an updated `encoder`. The arrays are those of `WarmStart`."""
        state = model.state
        old_items = _read_items(model)
        factors = model.parameters.factors
        embeddings = Embeddings.create_zeros(encoder.n_features, model.parameters.n_factors)
        partner_fields = 1 - encoder.transform_fields[encoder.feature_transforms]
        embeddings.table[:, :-1] = factors[source_features, partner_fields]
        embeddings.table[:, -1] = state["biases"][source_features]
        embeddings.table[is_new] = 0
        counts = np.where(is_new, 0, state["counts"][source_features]).astype(np.float32)

        item_id = model.target.item_columns[0]
        item_range = get_feature_range(encoder, item_id)
        source_ids = source_features[item_range] - get_feature_range(model.encoder, item_id).start
        recent_counts = np.where(is_new[item_range], 0, state["popularity"][:, source_ids])
        popularity = Popularity(recent_counts.astype(np.float32), state["mixture"].astype(float))

        # An evicted feature becomes its transform's fallback.
        new_features = encoder.feature_starts[model.encoder.feature_transforms].astype(np.int32)
        new_features[source_features[~is_new]] = np.flatnonzero(~is_new)
        arrays = old_items.arrays._replace(features=new_features[old_items.arrays.features])
        items = Rows(old_items.n_fields, arrays)
        items = items.take(np.flatnonzero(extract_ids(items, item_range)))
        return cls(encoder, model.target, embeddings, counts, popularity, items)


def check_ranker_state(model: Model) -> None:
    """Raise `FieldwiseError` unless `RankerState.from_model` can read the model."""
    try:
        _check_tensors(model)
    except (KeyError, ValueError, IndexError) as error:
        raise FieldwiseError(
            f"This model's training state is damaged: {error}. Train it again."
        ) from None


def _check_tensors(model: Model) -> None:
    if tuple(model.encoder.field_names) != FIELD_NAMES or model.family != FFM.name:
        raise ValueError(f"its fields are not {FIELD_NAMES}")
    get_feature_range(model.encoder, model.target.context_id)
    item_range = get_feature_range(model.encoder, model.target.item_columns[0])
    expected_shapes = {
        "counts": (model.encoder.n_features,),
        "biases": (model.encoder.n_features,),
        "popularity": (len(HALF_LIVES), item_range.stop - item_range.start),
        "mixture": HALF_LIVES.shape,
    }
    for name, expected in expected_shapes.items():
        tensor = model.state[name]
        if tensor.shape != expected:
            raise ValueError(f"state.{name} has shape {tensor.shape}; expected {expected}")
        if not np.isfinite(tensor).all() or (name != "biases" and (tensor < 0).any()):
            raise ValueError(f"state.{name} has a value out of range")
    items = _read_items(model)
    items.check_bounds(len(FIELD_NAMES), model.encoder.n_features)
    if items.is_dense or len(extract_ids(items, item_range)) != len(items):
        raise ValueError("state.item_features lacks an item's id")


def _read_items(model: Model) -> Rows:
    offsets, features, values = (
        model.state[f"item_{name}"].ravel() for name in ("offsets", "features", "values")
    )
    fields = np.full(len(features), ITEM_FIELD, np.int16)
    return Rows.from_sparse(len(FIELD_NAMES), offsets, fields, features, values)
