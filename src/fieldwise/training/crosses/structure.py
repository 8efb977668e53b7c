"""The structure of a model: the transforms that it keeps, and its crosses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fieldwise.data.encoding.rows import Examples, Rows
from fieldwise.model.pooling import filter_entries
from fieldwise.training.crosses.building import Cross, add_crosses
from fieldwise.training.crosses.folds import choose_folds
from fieldwise.training.preparation.pipeline import TrainingData
from fieldwise.training.preparation.unseen_values import tie_rare_features


class Structure(NamedTuple):
    """All indices refer to an encoder that has every optional transform."""

    transform_indices: tuple[int, ...]  # In ascending order. They include every cross's members.
    crosses: tuple[Cross, ...] = ()

    @property
    def n_transforms(self) -> int:
        return len(self.transform_indices) + len(self.crosses)

    def drop_statistics(self) -> "Structure":
        crosses = tuple(cross for cross in self.crosses if cross.kind != "statistic")
        return self._replace(crosses=crosses)

    def renumber_crosses(self) -> list[Cross]:
        """Return the crosses with their members as indices among the kept transforms."""
        return [
            cross._replace(members=tuple(map(self.transform_indices.index, cross.members)))
            for cross in self.crosses
        ]


def create_minimal_structure(data: TrainingData, crosses: Sequence[Cross] = ()) -> Structure:
    """Return the structure that has `crosses`, and only the optional transforms that they need."""
    n_required = len(data.problem.encoder.transforms) - data.plan.n_optional_transforms
    members = {index for cross in crosses for index in cross.members}
    return Structure(tuple(sorted({*range(n_required), *members})), tuple(crosses))


def apply_structure(
    data: TrainingData, structure: Structure, time_column: str | None, max_memory: int | None
) -> TrainingData:
    data = select_transforms(structure.transform_indices, data)
    if structure.crosses:
        folds = choose_folds(data, time_column)
        data = add_crosses(data, structure.renumber_crosses(), folds, max_memory)
    return tie_rare_features(data)


def select_transforms(transform_indices: Sequence[int], data: TrainingData) -> TrainingData:
    """Drop the other transforms from the encoder and the rows. Each must have its own field."""
    encoder = data.problem.encoder
    if len(transform_indices) == len(encoder.transforms):
        return data
    selected = encoder.select_transforms(transform_indices)
    is_kept_feature = np.isin(encoder.feature_transforms, transform_indices)
    new_features = (np.cumsum(is_kept_feature) - 1).astype(np.int32)
    kept_fields = np.unique(encoder.transform_fields[list(transform_indices)])
    new_fields = np.searchsorted(kept_fields, np.arange(encoder.n_fields)).astype(np.int16)

    def convert_rows(window: Examples) -> Rows:
        rows = window.rows
        if rows.is_dense:
            return Rows.from_dense(new_features.take(rows.matrix.take(kept_fields, axis=1)))
        kept_rows = filter_entries(rows, is_kept_feature[rows.arrays.features])
        offsets, fields, features, values = kept_rows.arrays
        return Rows.from_sparse(
            selected.n_fields, offsets, new_fields[fields], new_features[features], values
        )

    data = data.map_rows(selected, convert_rows, convert_rows)
    return replace(data, plan=replace(data.plan, n_optional_transforms=0))
