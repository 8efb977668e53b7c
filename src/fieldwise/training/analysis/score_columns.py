"""Find the column of another tool's scores among ids, labels and other columns."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.arrays import Float64Array
from fieldwise.data.base.batch import Batch, format_names
from fieldwise.data.base.cells import ListCells, NumberCells
from fieldwise.data.base.names import has_id_name
from fieldwise.data.encoding.target import CONVENTIONAL_CLASS_INDICES, Target, normalize_labels
from fieldwise.data.profiling.numeric_columns import are_integers
from fieldwise.errors import DataError, quote_value
from fieldwise.kernels.parsing.cells import TEXT
from fieldwise.training.analysis.score_files import N_CLASSES

MAX_PROBABILITY_SUM_ERROR = 0.02  # Allows for two probabilities that were rounded to two decimals.
_SCORE_NAME_PATTERN = re.compile(
    r"(y|raw)?[\W_]?(scores?|pred(s|ict|icted|ictions?)?|prob(s|as?|abilit(y|ies))?|p|pctr|hat"
    r"|logits?)([\W\d_].*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class ScoreColumn:
    name: str
    item_index: int = 0  # In a column of lists.
    list_length: int = 1

    def read_values(self, batch: Batch) -> Float64Array:
        """Return the numbers, with NaN for missing cells."""
        cells = batch.read_column(self.name)
        if not isinstance(cells, ListCells):
            return batch.read_numbers(self.name)
        lengths = np.diff(cells.offsets)
        cause = f"holds {{}}; expected a list of length {self.list_length}. Correct the row"
        batch.check_rows((lengths != self.list_length) & (lengths > 0), self.name, cause)
        values = np.full(len(batch), np.nan)
        values[lengths > 0] = cells.items.parse_numbers()[1][self.item_index :: self.list_length]
        return values


def find_class_index(target: Target, label: Any) -> int | None:
    """Return 1 if `label` is the positive class, 0 if it is the negative one, and else None."""
    label, *classes = normalize_labels([label, *target.classes])
    if label in classes:
        return classes.index(label)
    indices = [CONVENTIONAL_CLASS_INDICES.get(name) for name in classes]
    return CONVENTIONAL_CLASS_INDICES.get(label) if indices == [0, 1] else None


def _list_item_columns(batch: Batch, name: str) -> list[ScoreColumn]:
    """Return the column, or one for each item if it has lists."""
    cells = batch.read_column(name)
    length = int(np.diff(cells.offsets).max()) if isinstance(cells, ListCells) else 1
    if not 1 <= length <= N_CLASSES:
        raise DataError(
            f"{batch.origin}: column {quote_value(name)} has lists of {length} items. "
            "Give each row one score, or the probabilities of two classes."
        )
    return [ScoreColumn(name, index, length) for index in range(length)]


def _read_numeric_columns(batch: Batch) -> dict[ScoreColumn, Float64Array]:
    """Return the finite numbers of each column that has mostly numbers, or a score's name."""
    columns: dict[ScoreColumn, Float64Array] = {}
    for name in batch.names:
        with suppress(DataError):  # Such a column cannot have scores.
            cells = batch.read_column(name)
            items = cells.items if isinstance(cells, ListCells) else cells
            cell_kinds, numbers = items.parse_numbers()
            numbers = numbers[np.isfinite(numbers)]
            is_time = isinstance(items, NumberCells) and items.is_time
            n_words = np.count_nonzero(cell_kinds == TEXT)
            is_empty_score = not n_words and _SCORE_NAME_PATTERN.fullmatch(name)
            if (len(numbers) > n_words or is_empty_score) and not is_time:
                columns |= dict.fromkeys(_list_item_columns(batch, name), numbers)
    return columns


def _repeats_data(batch: Batch, data_batch: Batch, column: ScoreColumn) -> bool:
    """Whether the data has `column` with the same values. Scores may have the label's name."""
    with suppress(DataError):
        values, data_values = column.read_values(batch), column.read_values(data_batch)
        n_rows = min(len(values), len(data_values))
        return np.allclose(values[:n_rows], data_values[:n_rows], equal_nan=True)
    return False


def _list_candidates(batch: Batch, data_batch: Batch, target: Target) -> list[ScoreColumn]:
    """Return the columns that may have the scores. `data_batch` has the evaluated rows."""
    numbers = {
        column: values
        for column, values in _read_numeric_columns(batch).items()
        if not has_id_name(column.name)
    }
    fractional = [
        column for column, values in numbers.items() if not (len(values) and are_integers(values))
    ]
    # A classifier's integers are its predicted classes.
    columns = fractional if target.loss.is_classification and fractional else list(numbers)
    named = [column for column in columns if _SCORE_NAME_PATTERN.fullmatch(column.name)]
    added = [column for column in columns if not _repeats_data(batch, data_batch, column)]
    return (
        [column for column in named if column in added]
        or named + [column for column in added if column in fractional]
        # Without fractions, the scores may be counts. An index increases by one in each row.
        or [column for column in added if (np.diff(numbers[column]) != 1).any()]
    )


def _are_class_probabilities(batch: Batch, columns: Sequence[ScoreColumn]) -> bool:
    if len(columns) != N_CLASSES:
        return False
    first, second = (column.read_values(batch) for column in columns)
    return not (np.abs(first + second - 1) > MAX_PROBABILITY_SUM_ERROR).any()


def _find_named_positive(columns: Sequence[ScoreColumn], target: Target) -> ScoreColumn | None:
    """Return the column whose name ends in the positive class, if the other's has the negative."""
    names = [column.name for column in columns]
    for length in range(min(map(len, names)) + 1):  # Of a common prefix, such as "prob_".
        if names[0][:length] != names[1][:length]:
            break
        indices = [find_class_index(target, name[length:].strip("()[]")) for name in names]
        if set(indices) == {0, 1}:
            return columns[indices.index(1)]
    return None


def _choose_class_column(
    columns: Sequence[ScoreColumn], target: Target, class_index: int | None, *, has_header: bool
) -> tuple[ScoreColumn, int | None]:
    if has_header and (positive := _find_named_positive(columns, target)):
        return positive, None if class_index is None else 1
    if class_index is None:  # scikit-learn's `predict_proba` has the classes in sorted order.
        negative, positive_label = target.classes
        is_reversed = type(negative) is type(positive_label) and positive_label < negative
        return columns[0 if is_reversed else 1], None
    return columns[class_index], 1


def select_score_column(
    batch: Batch, data_batch: Batch, target: Target, name: str | None, class_index: int | None
) -> tuple[ScoreColumn, int | None]:
    """Return the column of `batch` that has the scores, and the index of their class if stated.

    `name` is `against_column`. `class_index` is that of `against_class`, which for a pair of
    probabilities is the class of the second.
    """
    if name is not None:
        columns = _list_item_columns(batch, batch.names[batch.get_column_index(name)])
    elif len(batch.names) == 1 and not has_id_name(batch.names[0]):
        columns = _list_item_columns(batch, batch.names[0])
    else:
        columns = _list_candidates(batch, data_batch, target)
    if len(columns) == 1:
        return columns[0], class_index
    if target.loss.is_classification and _are_class_probabilities(batch, columns):
        return _choose_class_column(columns, target, class_index, has_header=batch.has_header)
    names = list(dict.fromkeys(column.name for column in columns))
    if len(names) == 1:
        raise DataError(
            f"{batch.origin}: column {quote_value(names[0])} has pairs that are not the "
            "probabilities of a classifier's two classes. Give each row one score."
        )
    remedy = "Name one with `against_column`"
    if not batch.has_header and batch.line_unit == "line" and len(batch.names) == N_CLASSES:
        remedy += ", or if the numbers have decimal commas, write them with points"
    raise DataError(
        f"{batch.origin}: cannot tell which column has the scores, of "
        f"{format_names(names or batch.names)}. {remedy}."
    )
