"""The prediction target: how to read labels and sample weights, and how to convert raw scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.arrays import Float64Array, FloatArray, Int32Array, Int64Array
from fieldwise.data.base.batch import INLINE_WEIGHT_COLUMN, Batch, format_names
from fieldwise.data.base.cells import (
    NumberCells,
    ScalarCells,
    TextCells,
    format_cell,
    normalize_unicode,
)
from fieldwise.data.base.key_counter import KeyCounter
from fieldwise.data.spec import DataSpec
from fieldwise.errors import DataError, quote_value
from fieldwise.kernels.parsing.cells import MISSING_KEY, TEXT
from fieldwise.limits import MAX_VALUE
from fieldwise.losses import LOGISTIC, Loss, Task, get_loss

DEFAULT_LABEL_COLUMN = "label"
MAX_DISTINCT_LABELS = 1000  # Bounds a Python loop. A third class is an error in any case.
MAX_SAMPLE_WEIGHT = 1e15  # A weight times a number of impressions still fits a float32.
MAX_RATE = 1e100  # A label over its exposure. Its square is finite as a float64.

# The class index, 0 for negative and 1 for positive, of each label with a conventional meaning.
CONVENTIONAL_CLASS_INDICES: dict[Any, int] = {
    **dict.fromkeys((0, -1, "no", "n", "f", "-"), 0),
    **dict.fromkeys((1, "yes", "y", "t", "+"), 1),
}
# These mark a missing value among numeric labels, but name a class among text labels.
_AMBIGUOUS_NULL_MARKERS = "none", "-"
_RESERVED_PURPOSES = {"group": "identifies each slate", "exposure": "multiplies the prediction"}
_MISSING_LABEL_CAUSE = "has no label ({}). Give the row a label, or drop it"


def find_distinct_labels(cells: ScalarCells) -> tuple[list[Any], Int32Array]:
    """Return the distinct labels, and each cell's index among them.

    A label is a number, a string, or None if it is missing.
    """
    keys = cells.compute_keys(numeric_keys=isinstance(cells, NumberCells))
    codes, first_rows = KeyCounter().add(keys)
    distinct_cells = cells.take(first_rows[:MAX_DISTINCT_LABELS])
    cell_kinds, numbers = distinct_cells.parse_numbers()
    class_names = _AMBIGUOUS_NULL_MARKERS if np.isnan(numbers).all() else ()
    labels: list[Any] = []
    for text, kind, number in zip(distinct_cells.to_strings(), cell_kinds, numbers, strict=True):
        if kind != TEXT and np.isfinite(number):
            labels.append(int(number) if number.is_integer() else float(number))
        elif kind == TEXT or text.strip().casefold() in class_names:
            labels.append(text.strip())
        else:
            labels.append(None)
    return labels, np.minimum(codes, MAX_DISTINCT_LABELS - 1)


def normalize_label(label: Any) -> Any:
    """Convert a label from `find_distinct_labels` to the form in which labels are compared."""
    return normalize_unicode(label).casefold() if isinstance(label, str) else label


def normalize_labels(values: Sequence[Any]) -> list[Any]:
    """Convert Python values to the form in which labels are compared: "1" and True are both 1."""
    labels, codes = find_distinct_labels(TextCells.from_strings(list(map(format_cell, values))))
    return [normalize_label(labels[code]) for code in codes]


def find_label_column(batch: Batch, name: str | None) -> str:
    """Return the column `name`, or else `label`, or else the first of a table with no header."""
    if name is not None:
        return batch.names[batch.get_column_index(name)]
    index = batch.find_column(DEFAULT_LABEL_COLUMN)
    if index is not None:
        return batch.names[index]
    if batch.names and not batch.has_header:
        return batch.names[0]
    if batch.entries:
        raise DataError(
            f"{batch.origin} has no labels. Start each line with one, as in '1 0:17:1'. "
            "If the lines start with label:weight, write the label with a point, as in '1.0:5'."
        )
    raise DataError(
        f"{batch.origin} has no column {DEFAULT_LABEL_COLUMN!r}; it has "
        f"{format_names(batch.names)}. Name one with `label`."
    )


def find_reserved_column(spec: DataSpec, batch: Batch, option: str) -> str | None:
    """Return the data's name for the column of `option`, which must have no other purpose.

    `option` is "group" or "exposure". The result is None if `spec` does not set it.
    """
    if getattr(spec, option) is None:
        return None
    index = batch.get_column_index(str(getattr(spec, option)))
    other_columns = {"label": find_label_column(batch, spec.label), "weight": spec.weight}
    for other_option, name in other_columns.items():
        if name and batch.find_column(name) == index:
            raise DataError(
                f"{batch.origin}: column {quote_value(name)} is both the {option} and the "
                f"{other_option}. Name the column that {_RESERVED_PURPOSES[option]} as the "
                f"{option}."
            )
    for name, role in spec.columns.items():
        if role != "ignore" and batch.find_column(str(name)) == index:
            raise DataError(
                f"{batch.origin}: column {quote_value(name)} is the {option}, which is not an "
                f"input. Remove its role {role!r}, or give that role to a copy of the column."
            )
    return batch.names[index]


@dataclass(frozen=True, slots=True)
class Target:
    """A score is `shift + scale * raw score`, and a prediction is its inverse link.

    With `exposure`, that prediction is a rate, which the row's exposure multiplies. For a count
    loss, `shift` is the logarithm of the mean rate. The field names are keys in a model file.
    """

    task: Task = LOGISTIC.name
    column: str = DEFAULT_LABEL_COLUMN
    classes: tuple[Any, Any] = (0, 1)  # Negative, positive.
    threshold: float | None = None  # Labels above it are positive.
    weight: str | None = None  # The column of sample weights.
    impressions: str | None = None  # A column of impression counts. The label then counts clicks.
    shift: float = 0.0
    scale: float = 1.0
    # Set if the last training data had outliers: training leaves out the labels beyond these.
    min_label: float | None = None
    max_label: float | None = None
    group: str | None = None  # For slates: the column whose rows are ranked against each other.
    # For a log of positives: the item's id and its other columns, and the context's id.
    item_columns: tuple[str, ...] = ()
    context_id: str | None = None
    power: float | None = None  # Selects a count loss: 1 for Poisson, and above for Tweedie.
    exposure: str | None = None  # The column of exposures.
    exposure_scale: float = 1.0  # The exposure that solvers give a sample weight of 1.

    @property
    def loss(self) -> Loss:
        return get_loss(self.task, self.power)

    # Conversion between the solver's units and the label's.

    def compute_scores(self, raw_scores: Any) -> Any:
        """Convert raw scores, an array or a float, to logits or to values in the label's units."""
        return self.shift + self.scale * raw_scores

    def compute_predictions(self, raw_scores: Float64Array) -> Float64Array:
        return self.loss.link.apply_inverse(self.compute_scores(raw_scores))

    def compute_batch_predictions(self, batch: Batch, raw_scores: Float64Array) -> Float64Array:
        """Like `compute_predictions`, times the exposures of `batch`."""
        predictions = self.compute_predictions(raw_scores)
        exposures = self.read_exposures(batch)
        return predictions if exposures is None else predictions * exposures

    def convert_to_rates(
        self, labels: Float64Array, sample_weights: Float64Array | None, exposures: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        """Return the labels and sample weights that have the same loss without `exposures`."""
        assert self.power is not None
        weights = (exposures / self.exposure_scale) ** (2 - self.power)
        rates = np.minimum(labels, MAX_RATE * exposures) / exposures
        return rates, weights if sample_weights is None else weights * sample_weights

    def restore_exposures(self, weights: FloatArray) -> tuple[Float64Array, FloatArray | None]:
        """Return exposures and sample weights that `convert_to_rates` turns into `weights`.

        With a `weight` column the two cannot be separated, so all rows get a typical exposure.
        """
        assert self.power is not None
        if self.weight:
            return np.full(len(weights), self.exposure_scale), weights
        exposures = self.exposure_scale * weights.astype(np.float64) ** (1 / (2 - self.power))
        return np.maximum(exposures, 1 / MAX_RATE), None

    def compute_raw_labels(self, labels: Float64Array) -> Float64Array:
        """Convert labels, or with `exposure` their rates, to the labels that a solver fits."""
        if self.power is not None:
            return np.minimum(labels * math.exp(-self.shift), MAX_VALUE)
        return (labels - self.shift) / self.scale if self.loss.standardizes_labels else labels

    def restore_labels(self, raw_labels: FloatArray) -> Float64Array:
        """Invert `compute_raw_labels`, in float64."""
        labels = np.asarray(raw_labels, np.float64)
        if self.power is not None:
            return labels * math.exp(self.shift)
        return self.compute_scores(labels) if self.loss.standardizes_labels else labels

    # Reading.

    def read_labels(self, batch: Batch) -> Float64Array:
        """Return the labels in the user's units; for classification, each row's positive rate."""
        if self.impressions:
            return self._read_click_rates(batch, self.impressions)
        if not self.loss.is_classification:
            return self._read_numeric_labels(batch)
        if self.threshold is not None:
            return (self._read_numeric_labels(batch) > self.threshold).astype(np.float64)
        return self._read_class_indices(batch)

    def read_distinct_labels(self, batch: Batch) -> tuple[list[Any], Int32Array]:
        """Apply `find_distinct_labels` to the label column. Raise if a label is missing."""
        labels, codes = find_distinct_labels(batch.read_scalars(self.column))
        if None in labels:
            batch.check_rows(codes == labels.index(None), self.column, _MISSING_LABEL_CAUSE)
        return labels, codes

    def _read_numeric_labels(self, batch: Batch) -> Float64Array:
        labels = batch.read_numbers(self.column)
        batch.check_rows(np.isnan(labels), self.column, _MISSING_LABEL_CAUSE)
        loss = self.loss
        cause = f"holds {{}}, but a label must be {loss.label_requirement}. Correct the label"
        batch.check_rows(loss.find_invalid_labels(labels), self.column, cause)
        return labels

    def _read_click_rates(self, batch: Batch, impressions_column: str) -> Float64Array:
        clicks = self._read_numeric_labels(batch)
        impressions = read_weight_column(batch, impressions_column)
        cause = (
            f"holds {{}}, which is not from 0 to {quote_value(impressions_column)}. Correct the row"
        )
        batch.check_rows((clicks < 0) | (clicks > impressions), self.column, cause)
        return np.divide(clicks, impressions, out=np.zeros(len(batch)), where=impressions > 0)

    def _read_class_indices(self, batch: Batch) -> Float64Array:
        index_by_label = {label: i for i, label in enumerate(normalize_labels(self.classes))}
        if all(CONVENTIONAL_CLASS_INDICES.get(label) == i for label, i in index_by_label.items()):
            # A model that was trained on 0 and 1 also accepts -1, "no", "yes" and so on.
            index_by_label = CONVENTIONAL_CLASS_INDICES
        labels, codes = self.read_distinct_labels(batch)
        class_indices = np.array(
            [index_by_label.get(normalize_label(label), np.nan) for label in labels], np.float64
        )
        negative, positive = map(quote_value, self.classes)
        cause = f"holds {{}}, but the classes are {negative} and {positive}. Correct the label"
        batch.check_rows(np.isnan(class_indices)[codes], self.column, cause)
        return class_indices[codes]

    def read_sample_weights(self, batch: Batch) -> Float64Array | None:
        """Return the product of the `weight` and `impressions` columns, or None for all ones.

        A row with an exposure of 0 has a weight of 0.
        """
        names = self.weight, self.impressions
        columns = [read_weight_column(batch, name) for name in names if name]
        exposures = self.read_exposures(batch)
        if exposures is not None and not exposures.all():
            is_checked = np.all([exposures == 0, *columns], axis=0)
            cause = f"holds {{}}, but {quote_value(self.exposure)} is 0. Correct the row"
            has_label = np.nan_to_num(batch.read_numbers(self.column)) != 0
            batch.check_rows(is_checked & has_label, self.column, cause)
            columns.append(np.sign(exposures))
        return np.prod(columns, axis=0) if columns else None

    def read_exposures(self, batch: Batch) -> Float64Array | None:
        """Return the `exposure` column, if that is set."""
        if self.exposure is None:
            return None
        if not len(batch):
            return np.empty(0)
        exposures = batch.read_numbers(self.exposure)
        is_valid = (exposures >= 0) & (exposures <= MAX_VALUE)  # False for NaN.
        cause = f"holds {{}}, but an exposure is a number from 0 to {MAX_VALUE:g}. Correct the row"
        batch.check_rows(~is_valid, self.exposure, cause)
        return exposures

    def read_groups(self, batch: Batch) -> Int64Array | None:
        """Return the key of each row's value in the `group` column, if that is set."""
        if self.group is None:
            return None
        keys = batch.read_scalars(self.group).compute_keys(numeric_keys=False)
        cause = "has no group. Give the row a group, or drop it"
        batch.check_rows(keys == MISSING_KEY, self.group, cause)
        return keys

    def adapt_to_batch(self, batch: Batch) -> "Target":
        """Unset `weight` if `batch` lacks that column, as validation data often does."""
        lacks_weights = self.weight and batch.find_column(self.weight) is None
        return replace(self, weight=None) if lacks_weights else self

    def with_inline_weights(self, batch: Batch) -> "Target":
        """Use the weights of sparse text if `batch` has them, unless `weight` is another column."""
        if batch.entries is None or self.weight not in (None, INLINE_WEIGHT_COLUMN):
            return self
        has_weights = INLINE_WEIGHT_COLUMN in batch.names
        return replace(self, weight=INLINE_WEIGHT_COLUMN if has_weights else None)


def read_weight_column(batch: Batch, name: str) -> Float64Array:
    if batch.entries and name == INLINE_WEIGHT_COLUMN and name not in batch.names:
        return np.ones(len(batch))  # Another file of the same source has weights.
    sample_weights = batch.read_numbers(name)
    is_valid = (sample_weights >= 0) & (sample_weights <= MAX_SAMPLE_WEIGHT)  # False for NaN.
    cause = (
        "holds {}, but a weight is a finite number of zero or more, and at most "
        f"{MAX_SAMPLE_WEIGHT:g}. Correct the row"
    )
    batch.check_rows(~is_valid, name, cause)
    return sample_weights
