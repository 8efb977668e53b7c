"""Count, across updates, the values that have no feature yet. Only their keys are stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, Int32Array, Int64Array, Tensors
from fieldwise.data.base.key_counter import build_hash_table, look_up_keys
from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.encoding.vocabulary import ValueCounts
from fieldwise.model.model import Model

# The entries of `Model.state`, which are parallel arrays. The names are part of the model format.
PENDING_DTYPES = {
    "pending_terms": np.int16,
    "pending_keys": np.int64,
    "pending_counts": np.float32,
    "pending_last_seen": np.int32,
}
VALUE_BYTES = sum(np.dtype(dtype).itemsize for dtype in PENDING_DTYPES.values())
MIN_CAPACITY = 100_000  # Under 2 MB. A model with more features keeps one value for each feature.
MAX_MEMORY_FRACTION = 0.1  # Of `max_memory`. It lowers `MIN_CAPACITY` for a small budget.


class _Section(NamedTuple):
    """The pending values of one transform."""

    keys: Int64Array
    counts: Float32Array
    last_seen: Int32Array  # The index of the last update that had the value.

    def take(self, indices: Int64Array) -> "_Section":
        return _Section(self.keys[indices], self.counts[indices], self.last_seen[indices])

    def add_counts(self, values: ValueCounts) -> tuple[Float64Array, "_Section"]:
        """Return the total count of each of `values`, and the pending values that it lacks."""
        totals = values.counts.astype(np.float64)
        if not len(self.keys):
            return totals, self
        indices = look_up_keys(build_hash_table(values.keys), self.keys)
        totals[indices[indices >= 0]] += self.counts[indices >= 0]
        return totals, self.take(np.flatnonzero(indices < 0))


_EMPTY_SECTION = _Section(np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0, np.int32))


@dataclass(frozen=True, eq=False)
class PendingCounts:
    sections: Mapping[int, _Section]  # By transform index.
    capacity: int  # The maximum number of values in all sections.
    update_index: int

    @classmethod
    def from_model(cls, model: Model, update_index: int, max_memory: int | None) -> Self:
        capacity = MIN_CAPACITY
        if max_memory is not None:
            capacity = min(capacity, int(MAX_MEMORY_FRACTION * max_memory / VALUE_BYTES))
        transforms, *columns = (
            np.asarray(model.state.get(name, ()), dtype) for name, dtype in PENDING_DTYPES.items()
        )
        stored = _Section._make(columns)
        sections = {
            index: stored.take(np.flatnonzero(transforms == index))
            for index in np.unique(transforms).tolist()
        }
        return cls(sections, max(capacity, model.encoder.n_features), update_index)

    def to_tensors(self) -> Tensors:
        sizes = [len(section.keys) for section in self.sections.values()]
        transforms = np.repeat(np.array(list(self.sections), np.int16), sizes)
        columns = map(np.concatenate, zip(_EMPTY_SECTION, *self.sections.values(), strict=True))
        return dict(zip(PENDING_DTYPES, (transforms, *columns), strict=True))

    def promote_values(
        self, value_counts: Sequence[ValueCounts | None], min_count: float
    ) -> list[ValueCounts | None]:
        """Return `value_counts` with the total count of each value whose total is `min_count`
        or more. The earlier rows of the others are already in their fallback feature's count.
        """
        promoted = list(value_counts)
        for index, values in enumerate(value_counts):
            if values is None or index not in self.sections:
                continue
            totals, _ = self.sections[index].add_counts(values)
            counts = np.where(totals >= min_count, totals, values.counts)
            squared_sums = values.squared_sums
            if squared_sums is not None:  # Preserves the mean square, which gives the scale.
                squared_sums = squared_sums * (counts / values.counts)
            promoted[index] = replace(values, counts=counts, squared_sums=squared_sums)
        return promoted

    def record_values(self, value_counts: Sequence[ValueCounts | None], encoder: Encoder) -> Self:
        """Add the values of this update that have no feature in `encoder`, and drop the others."""
        sections = dict(self.sections)
        for index, values in enumerate(value_counts):
            if values is None:
                continue
            totals, absent = sections.get(index, _EMPTY_SECTION).add_counts(values)
            start, stop = encoder.feature_starts[index : index + 2]
            known_keys = build_hash_table(encoder.get_vocabulary().keys[start:stop])
            is_pending = (look_up_keys(known_keys, values.keys) < 0) & (totals > 0)
            last_seen = np.full(np.count_nonzero(is_pending), self.update_index, np.int32)
            section = _Section(
                np.concatenate([absent.keys, values.keys[is_pending]]),
                np.concatenate([absent.counts, totals[is_pending].astype(np.float32)]),
                np.concatenate([absent.last_seen, last_seen]),
            )
            sections[index] = self._truncate_section(section, self.capacity)
        return replace(self, sections=self._share_capacity(sections))

    def _share_capacity(self, sections: Mapping[int, _Section]) -> dict[int, _Section]:
        """Truncate only the largest sections, so that unique ids evict no other column's values."""
        truncated = {}
        remaining = self.capacity
        for rank, index in enumerate(sorted(sections, key=lambda i: (len(sections[i].keys), i))):
            size = remaining // (len(sections) - rank)
            truncated[index] = self._truncate_section(sections[index], size)
            remaining -= len(truncated[index].keys)
        return truncated

    def _truncate_section(self, section: _Section, size: int) -> _Section:
        """Keep the `size` values with the highest count / (1 + updates since the last occurrence).

        Ties are broken differently in each update, so a recurring value is eventually kept.
        """
        if len(section.keys) <= size:
            return section
        section = section.take(
            np.random.default_rng(self.update_index).permutation(len(section.keys))
        )
        priorities = section.counts / (1 + np.maximum(self.update_index - section.last_seen, 0))
        return section.take(np.argsort(-priorities, kind="stable")[:size])
