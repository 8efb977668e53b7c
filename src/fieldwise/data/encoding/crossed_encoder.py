"""Encode a table, and add a field for each cross of its columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fieldwise.arrays import Int32Array, Int64Array, Tensors, add_prefix, strip_prefix
from fieldwise.data.base.batch import Batch
from fieldwise.data.base.key_counter import build_hash_table
from fieldwise.data.encoding.cross_lookup import CrossHasher, CrossLookup
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.encoding.table_encoder import TableEncoder
from fieldwise.data.encoding.target_statistics import TargetStatistic, compute_statistic_bins
from fieldwise.data.encoding.transforms import ColumnTransform, list_table_kinds
from fieldwise.data.encoding.vocabulary import ValueCounts, Vocabulary, build_vocabulary
from fieldwise.errors import quote_value
from fieldwise.limits import MAX_CROSS_MEMBERS, MAX_CROSSES


@dataclass(frozen=True, eq=False)
class CrossedEncoder(TableEncoder):
    """The crosses are the last transforms, and each has its own field.

    The features of `base` therefore have the same indices in this encoder.
    """

    kind = "crossed-table"
    # By transform index, for each cross of the kind "statistic".
    statistics: Mapping[int, TargetStatistic] = field(default_factory=dict)

    @classmethod
    def from_base(
        cls,
        base: Encoder,
        crosses: Sequence[ColumnTransform],
        counts: Sequence[ValueCounts | TargetStatistic],
    ) -> Self:
        """Add `crosses` to an encoder of a table. Each key in a `ValueCounts` gets a feature."""
        value_counts = [item if isinstance(item, ValueCounts) else None for item in counts]
        cross_vocabulary = build_vocabulary(crosses, value_counts, min_count=0)
        return cls(
            [*base.transforms, *crosses],
            Vocabulary.concat([base.get_vocabulary(), cross_vocabulary]),
            training_columns=base.training_columns,
            label_position=base.label_position,
            statistics={
                index: item
                for index, item in enumerate(counts, len(base.transforms))
                if isinstance(item, TargetStatistic)
            },
        )

    def replace_base(self, base: Encoder) -> Self:
        """Return an encoder with the vocabulary of `base`, which has the same transforms."""
        crosses = self.vocabulary.select_transforms(len(base.transforms), len(self.transforms))
        return replace(self, vocabulary=Vocabulary.concat([base.get_vocabulary(), crosses]))

    # Structure.

    @cached_property
    def base(self) -> TableEncoder:
        n_transforms = len(self.transforms) - len(self.crosses)
        return TableEncoder(
            self.transforms[:n_transforms],
            self.vocabulary.select_transforms(0, n_transforms),
            training_columns=self.training_columns,
            label_position=self.label_position,
        )

    @property
    def n_cross_keys(self) -> int:
        return len(self.cross_lookup.key_features)

    def iter_key_features(self) -> Iterator[tuple[Int64Array, Int32Array]]:
        """Yield the known keys of each cross, and their features."""
        for index, transform in enumerate(self.crosses, len(self.base.transforms)):
            start, stop = self.feature_starts[index : index + 2].tolist()
            if statistic := self.statistics.get(index):
                bins = compute_statistic_bins(transform, statistic.counts, statistic.sums)
                yield statistic.keys, start + bins
            else:
                features = np.arange(start + 1, stop, dtype=np.int32)
                yield self.vocabulary.keys[features], features

    @cached_property
    def cross_lookup(self) -> CrossLookup:
        keys, features = map(np.concatenate, zip(*self.iter_key_features(), strict=True))
        return self._create_cross_lookup(build_hash_table(keys), features[:, None].copy())

    def _create_cross_lookup(self, hash_table: Int64Array, key_features: Int32Array) -> CrossLookup:
        hasher = CrossHasher.create(self.base, [cross.members for cross in self.crosses])
        fallback_features = self.feature_starts[len(self.base.transforms) : -1].copy()
        return CrossLookup(hasher, hash_table, key_features, fallback_features)

    def export_lookup_tables(self) -> Tensors:
        lookup = self.cross_lookup
        cross_tables: Tensors = {
            "cross_hash_table": lookup.hash_table,
            "key_features": lookup.key_features,
        }
        return self.base.export_lookup_tables() | cross_tables

    def attach_lookup_tables(self, tables: Tensors) -> None:
        self.base.attach_lookup_tables(tables)
        lookup = self._create_cross_lookup(tables["cross_hash_table"], tables["key_features"])
        vars(self)["cross_lookup"] = lookup  # Preempts the `cached_property`.

    # Encoding.

    def encode(self, batch: Batch) -> Rows:
        return self.cross_lookup.append_crosses(self.base.encode(batch))

    def encode_records(self, records: Sequence[Mapping[Any, Any]]) -> Rows:
        return self.cross_lookup.append_crosses(self.base.encode_records(records))

    # Serialization.

    def to_state(self) -> tuple[dict[str, Any], Tensors]:
        state, tensors = super().to_state()
        for index, statistic in self.statistics.items():
            tensors |= add_prefix(f"statistic.{index}", statistic.to_tensors())
        return state, tensors

    @classmethod
    def list_transform_kinds(cls) -> list[str]:
        return list_table_kinds(with_crosses=True)

    @classmethod
    def from_state(cls, state: dict[str, Any], tensors: Tensors) -> Self:
        encoder = super().from_state(state, tensors)
        encoder._check_crosses()
        statistics = {
            index: TargetStatistic.from_tensors(strip_prefix(f"statistic.{index}", tensors))
            for index, transform in enumerate(encoder.transforms)
            if transform.kind == "statistic"
        }
        vars(encoder)["statistics"] = statistics
        keys = np.sort(np.concatenate([keys for keys, _ in encoder.iter_key_features()]))
        if (keys[1:] == keys[:-1]).any():
            raise ValueError(
                "two combinations of a cross have the same key; expected distinct keys"
            )
        return encoder

    def _check_crosses(self) -> None:
        """Raise ValueError unless the kernels can index by the crosses' members and fields."""
        n_crosses = len(self.crosses)
        base_transforms = self.transforms[: len(self.transforms) - n_crosses]
        if not 1 <= n_crosses <= MAX_CROSSES:
            raise ValueError(f"the encoder has {n_crosses} crosses; expected 1 to {MAX_CROSSES}")
        if any(transform.is_cross for transform in base_transforms):
            raise ValueError("a cross precedes the transform of a column; expected crosses last")
        if self.n_fields != len({transform.field for transform in base_transforms}) + n_crosses:
            raise ValueError("a cross shares its field; expected a field for each cross")
        scalar_indices = {
            index for index, transform in enumerate(base_transforms) if transform.is_scalar
        }
        for cross in self.crosses:
            members = set(cross.members)
            if not (2 <= len(members) == len(cross.members) <= MAX_CROSS_MEMBERS) or (
                members - scalar_indices
            ):
                raise ValueError(
                    f"the cross {quote_value(cross.field)} has the members "
                    f"{quote_value(cross.members)}; expected 2 to {MAX_CROSS_MEMBERS} distinct "
                    "indices of transforms that are not lists or vectors"
                )
        # All crosses share one hash table, so these would get each other's features.
        if len({frozenset(cross.members) for cross in self.crosses}) < n_crosses:
            raise ValueError("two crosses have the same members; expected distinct sets")
