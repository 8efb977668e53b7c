"""The first pass over the data: validate it, and collect the statistics that an encoder needs."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fieldwise.arrays import Float64Array, Int32Array
from fieldwise.data.base.batch import Batch, Source, check_row_lengths, map_batches
from fieldwise.data.base.cells import Cells
from fieldwise.data.base.names import is_index_level_name, is_nested_in
from fieldwise.data.encoding.id_fields import IdFields
from fieldwise.data.encoding.target import (
    DEFAULT_LABEL_COLUMN,
    Target,
    find_label_column,
    find_reserved_column,
)
from fieldwise.data.profiling.class_order import order_classes
from fieldwise.data.profiling.column_samples import ColumnSamples
from fieldwise.data.profiling.label_statistics import ClassIndexer, LabelProfile, WeightedLabels
from fieldwise.data.profiling.value_counters import ColumnValueCounter, EntryValueCounter
from fieldwise.data.spec import DataSpec, list_field_members
from fieldwise.errors import DataError, FieldwiseWarning, quote_value
from fieldwise.limits import MAX_FIELDS


def drop_excluded_rows(batch: Batch, target: Target) -> tuple[Batch, Float64Array | None]:
    """Return the rows whose sample weight is not zero, and their sample weights.

    A row whose label is an outlier has a weight of zero.
    """
    if target.min_label is not None and len(batch):
        labels = target.read_labels(batch)
        is_inlier = labels == np.clip(labels, target.min_label, target.max_label)
        batch = batch if is_inlier.all() else batch.take(np.flatnonzero(is_inlier))
    sample_weights = target.read_sample_weights(batch)
    if sample_weights is None or sample_weights.all():
        return batch, sample_weights
    rows = np.flatnonzero(sample_weights)
    return batch.take(rows), sample_weights[rows]


def check_field_count(n_fields: int, origin: str) -> None:
    if n_fields > MAX_FIELDS:
        raise DataError(
            f"{origin} has {n_fields:,} fields, and the limit is {MAX_FIELDS:,}. "
            "Pool columns into fields with `fields`, or ignore some."
        )


def _get_format_name(batch: Batch) -> str:
    if batch.entries is None:
        return "table"
    return "libsvm" if batch.entries.fields is None else "libffm"


def _create_target(spec: DataSpec, first_batch: Batch) -> Target:
    """Return the target that `spec` describes, without the attributes that depend on the labels."""
    spec.check_count_options()
    target = Target(
        spec.task,
        threshold=spec.threshold,
        weight=spec.weight,
        impressions=spec.impressions,
        group=find_reserved_column(spec, first_batch, "group"),
        power=spec.loss_power,
        exposure=find_reserved_column(spec, first_batch, "exposure"),
    )
    if spec.classes is None:
        return replace(target, column=find_label_column(first_batch, spec.label))
    first, second = spec.classes  # `Profile.finish` orders them.
    return replace(target, column=spec.label or DEFAULT_LABEL_COLUMN, classes=(first, second))


@dataclass(frozen=True, slots=True, eq=False)
class _ParsedBatch:
    batch: Batch  # Without the rows of zero weight.
    sample_weights: Float64Array | None
    columns: dict[str, Cells] = field(default_factory=dict)
    # If the classes are still to be inferred, the result of `Target.read_distinct_labels`.
    labels: Float64Array | tuple[list[Any], Int32Array] = field(default_factory=lambda: np.empty(0))
    exposures: Float64Array | None = None


class Profile:
    """The value counts of every input column or field, and statistics of the labels.

    Call `add_source` or `merge` any number of times, and then `finish`, which completes `target`.
    """

    def __init__(
        self,
        first_batch: Batch,
        spec: DataSpec,
        target: Target | None = None,
        id_fields: IdFields | None = None,
    ) -> None:
        """`target` and `id_fields` are those of an existing model, and override `spec`."""
        self.first_batch = first_batch
        self.spec = spec
        self.target = replace(
            target or _create_target(spec, first_batch), min_label=None, max_label=None
        ).with_inline_weights(first_batch)
        self.has_fixed_target = target is not None

        # For entries, `spec.columns` and `spec.fields` refer to fields or ids, not to columns.
        roles = {} if first_batch.entries else spec.columns
        self.roles = {
            name: role
            # The role of a struct's field overrides that of the struct.
            for column, role in sorted(roles.items(), key=lambda item: len(str(item[0])))
            for name in self.resolve_column_names(column)
        }
        if self.target.exposure:  # Prediction needs it, so it is one of the input columns.
            self.roles[self.resolve_column_name(self.target.exposure)] = "ignore"
        self.input_columns = self._list_input_columns()
        self.column_counters = {
            name: ColumnValueCounter(self.roles.get(name))
            for name in self.input_columns
            if self.roles.get(name) != "ignore"
        }
        self._check_field_count()
        self._seen_column_names = set(first_batch.names)

        self.entry_counter = EntryValueCounter() if first_batch.entries else None
        if id_fields is None and first_batch.entries and first_batch.entries.fields is None:
            id_fields = IdFields.from_mapping(spec.fields)
        self.id_fields = id_fields

        self.n_rows = 0
        self.n_entries = 0
        self.samples = ColumnSamples(self.column_counters)
        self._class_indexer = ClassIndexer()
        self._labels = LabelProfile(self.target)

    @property
    def weight_sum(self) -> float:
        return self._labels.statistics.weight_sum

    @property
    def positive_fraction(self) -> float:
        """The fraction of `weight_sum` that the positive class has, after `finish`."""
        mean_label = self._labels.statistics.mean
        counted_classes = self.spec.classes or self._class_indexer.classes or self.target.classes
        return mean_label if counted_classes[1] == self.target.classes[1] else 1 - mean_label

    @property
    def has_integer_weights(self) -> bool:
        return self._labels.statistics.has_integer_weights

    @property
    def _infers_classes(self) -> bool:
        spec = self.spec
        return not self.has_fixed_target and spec.has_class_labels and spec.classes is None

    # Columns.

    def resolve_column_name(self, column: Any) -> str:
        """Return the data's name for a column that the user gave by name or by index."""
        names = self.first_batch.names
        is_index = (
            isinstance(column, (int, np.integer))
            and self.first_batch.find_column(str(column)) is None
        )
        if is_index and 0 <= column < len(names):
            return names[column]
        return names[self.first_batch.get_column_index(str(column))]

    def resolve_column_names(self, column: Any) -> list[str]:
        """Like `resolve_column_name`, but a struct or a dict stands for all of its fields."""
        names = []
        if self.first_batch.find_column(str(column)) is None:
            names = [name for name in self.first_batch.names if is_nested_in(name, str(column))]
        return names or [self.resolve_column_name(column)]

    def _list_input_columns(self) -> list[str]:
        target = self.target
        target_columns = target.column, target.weight, target.impressions, target.group
        excluded_names = {self.resolve_column_name(name) for name in target_columns if name}
        excluded_names |= set(filter(is_index_level_name, self.first_batch.names)) - set(self.roles)
        if self.first_batch.entries:  # Its only other column is `qid`.
            return []
        return [name for name in self.first_batch.names if name not in excluded_names]

    def _check_field_count(self) -> None:
        """Reject a table with too many fields before it is read."""
        n_fields = len(self.column_counters)
        if not self.first_batch.entries:
            for members in self.spec.fields.values():
                n_fields -= len(list(list_field_members(members))) - 1
        check_field_count(n_fields, self.first_batch.origin)

    def _warn_about_new_columns(self, batch: Batch) -> None:
        for name in batch.names:
            if name in self._seen_column_names:
                continue
            self._seen_column_names.add(name)
            if self.first_batch.find_column(name) is None and not is_index_level_name(name):
                message = (
                    f"{batch.origin}: column {quote_value(name)} is left out, as the first rows "
                    "lack it. Add it to the first row to train on it."
                )
                warnings.warn(message, FieldwiseWarning, stacklevel=2)

    # Accumulation.

    def add_source(
        self, source: Source, threads: int, on_rows: Callable[[int], None] = lambda _: None
    ) -> None:
        """Add every row of `source`. Call `on_rows` with `n_rows` after each batch."""
        for parsed_batch in map_batches(self._parse_batch, source, threads):
            if len(parsed_batch.batch):
                self._add_batch(parsed_batch)
            on_rows(self.n_rows)

    def _parse_batch(self, batch: Batch) -> _ParsedBatch:
        """Do the work that modifies no state, and so can run on any thread."""
        if _get_format_name(batch) != _get_format_name(self.first_batch):
            raise DataError(
                f"{batch.origin} is not in the format of {self.first_batch.origin}. "
                "Train on one format."
            )
        batch, sample_weights = drop_excluded_rows(batch, self.target)
        if batch.entries:
            check_row_lengths(batch, batch.entries.offsets)
            if self.id_fields is not None:
                batch = replace(batch, entries=self.id_fields.assign_fields(batch.entries))
        if not len(batch):
            return _ParsedBatch(batch, sample_weights)
        target = self.target
        target.read_groups(batch)  # Rejects a missing value in the first pass.
        labels = (
            target.read_distinct_labels(batch)
            if self._infers_classes
            else target.read_labels(batch)
        )
        columns = {name: batch.read_column(name) for name in self.column_counters}
        return _ParsedBatch(batch, sample_weights, columns, labels, target.read_exposures(batch))

    def _add_batch(self, parsed_batch: _ParsedBatch) -> None:
        batch = parsed_batch.batch
        sample_weights = parsed_batch.sample_weights
        self._warn_about_new_columns(batch)
        labels = parsed_batch.labels
        if isinstance(labels, tuple):
            labels = self._class_indexer.add(*labels, batch, self.target.column)

        # A row counts as at least one occurrence of its values, however small its weight.
        row_counts = None if sample_weights is None else np.maximum(sample_weights, 1)
        for name, cells in parsed_batch.columns.items():
            self.n_entries += self.column_counters[name].add(cells, row_counts)
        if self.entry_counter and batch.entries:
            if batch.entries.fields is None:
                raise DataError(f"{batch.origin} has no fields. Give field:feature:value entries.")
            self.entry_counter.add(batch.entries, row_counts)
            self.n_entries += len(batch.entries.features)

        self.n_rows += len(batch)
        rows = WeightedLabels.from_columns(labels, sample_weights, parsed_batch.exposures)
        self.samples.add(parsed_batch.columns, self._labels.compute_sample_labels(rows))
        self._labels.add(rows)

    def can_merge(self, other: "Profile") -> bool:
        """Return False if `other` would add a third class."""
        return self._class_indexer.can_merge(other._class_indexer)

    def merge(self, other: "Profile") -> None:
        """Add the rows of `other`, which was created with the same first batch and arguments."""
        if not other.n_rows:
            return
        for name, counter in self.column_counters.items():
            counter.merge(other.column_counters[name])
        if self.entry_counter and other.entry_counter:
            self.entry_counter.merge(other.entry_counter)
        is_reversed = self._class_indexer.merge(other._class_indexer)
        self.samples.merge(other.samples, flip_labels=is_reversed)
        self._labels.merge(other._labels, flip_labels=is_reversed)
        self.n_rows += other.n_rows
        self.n_entries += other.n_entries

    def finish(self, source_name: str) -> None:
        """Check that the rows suffice to train, and set the target's classes or shift and scale."""
        if not self.n_rows:
            factor = "weight or exposure" if self.target.exposure else "weight"
            required = f"rows whose {factor} is not zero" if len(self.first_batch) else "rows"
            raise DataError(
                f"{source_name} has no {required}. Give at least one sample to learn from."
            )
        if self._labels.has_outlier_test:
            self._exclude_label_outliers(source_name)
        if self.has_fixed_target:
            return
        self.target = self._labels.set_units(self.target)
        mean_label = self._labels.statistics.mean
        if self.target.power is not None and not mean_label:
            raise DataError(
                f"{source_name}: column {quote_value(self.target.column)} is 0 in every row. "
                "Give rows with a positive label too."
            )
        has_one_class = self.target.loss.is_classification and mean_label in (0, 1)
        if has_one_class and self.spec.classes is None:
            raise DataError(
                f"{source_name}: column {quote_value(self.target.column)} has only one class. "
                "Give both positive and negative rows."
            )
        if self.spec.has_class_labels:
            labels = self.spec.classes or self._class_indexer.classes
            classes = order_classes(labels, mean_label, self.spec.pos_label)
            self.target = replace(self.target, classes=classes)

    def _exclude_label_outliers(self, source_name: str) -> None:
        outliers = self._labels.find_outliers(self.n_rows, is_update=self.has_fixed_target)
        if outliers is None:
            return
        (labels, _, _), inliers, low, high = outliers
        self.target = replace(self.target, min_label=low, max_label=high)
        self.samples.replace_outlier_labels(*self._labels.describe_sample_range(outliers))
        self.n_rows -= len(labels)
        message = (
            f"{source_name}: column {quote_value(self.target.column)} holds {labels[0]:g}, and its "
            f"ordinary labels range from {inliers.min():g} to {inliers.max():g}. Rows with such a "
            f"label are left out: {len(labels)}. Correct them."
        )
        warnings.warn(message, FieldwiseWarning, stacklevel=2)

    def release_value_counts(self) -> None:
        """Free the counters and the samples, once the encoder is built."""
        self.column_counters = {}
        self.entry_counter = None
        self.samples = ColumnSamples(columns=())


def read_first_batch(source: Source) -> Batch:
    """Return the first batch that has rows, or the last batch if all are empty."""
    batch = None
    for load_batch in source.iter_batch_loaders():
        batch = load_batch()
        if len(batch):
            break
    if batch is None:
        raise DataError(f"{source.name} has no rows. Check the step that wrote it.")
    return batch


def profile_data(
    source: Source,
    spec: DataSpec,
    threads: int,
    target: Target | None = None,
    id_fields: IdFields | None = None,
    on_rows: Callable[[int], None] = lambda _: None,
) -> Profile:
    """Return the finished profile of `source`. See `Profile` for `target` and `id_fields`."""
    profile = Profile(read_first_batch(source), spec, target, id_fields)
    profile.add_source(source, threads, on_rows)
    profile.finish(source.name)
    return profile
