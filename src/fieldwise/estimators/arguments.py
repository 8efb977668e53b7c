"""Convert the per-row arguments of `fit` to columns, which training reads beside those of X."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import column_or_1d

from fieldwise.data.base.batch import Source
from fieldwise.data.readers.files import is_in_memory, open_source
from fieldwise.data.readers.frames import FrameSource, get_library_name
from fieldwise.data.readers.text import ReadOptions
from fieldwise.errors import DataError, FieldwiseError
from fieldwise.estimators.added_columns import SourceWithColumns

# The angle brackets avoid collisions with the columns of X.
LABEL_COLUMN = "<y>"
WEIGHT_COLUMN = "<sample_weight>"
IMPRESSIONS_COLUMN = "<impressions>"


class TargetColumns(NamedTuple):
    """The names of the columns that hold the per-row arguments, or None for an omitted one."""

    label: str | None
    weight: str | None
    impressions: str | None


@dataclass(frozen=True, eq=False)
class FitArguments:
    """The arguments of `fit` for the training rows, or those for the validation rows.

    `y`, `sample_weights` and `impressions` may each be the name of a column of `X`.
    """

    X: Any = None
    y: Any = None
    sample_weights: Any = None
    impressions: Any = None
    classes: NDArray[Any] | None = None
    items: Any = None  # The catalogue of a log of positives.

    @property
    def _values(self) -> dict[str, Any]:
        """The per-row arguments, by their default column names, in the order of `TargetColumns`."""
        return {
            LABEL_COLUMN: self.y,
            WEIGHT_COLUMN: self.sample_weights,
            IMPRESSIONS_COLUMN: self.impressions,
        }

    @property
    def columns(self) -> TargetColumns:
        names = (
            values if values is None or isinstance(values, str) else default_name
            for default_name, values in self._values.items()
        )
        return TargetColumns(*names)

    def build_extra_columns(self) -> dict[str, Any]:
        """Return the columns to append to X. A scalar weight stays a scalar."""
        return {
            name: values
            if np.isscalar(values) and name != LABEL_COLUMN
            else _convert_to_column(values, name)
            for name, values in self._values.items()
            if values is not None and not isinstance(values, str)
        }

    def find_labels(self, source: Source) -> Any:
        """Return the labels of a result of `open_source`, or None if they are not in memory."""
        if isinstance(source, FrameSource):
            return source.columns[source.read_batch(0, 0).get_column_index(str(self.columns.label))]
        return source.columns.get(LABEL_COLUMN) if isinstance(source, SourceWithColumns) else None

    def open_source(self, name: str) -> Source:
        """Return `X` with the extra columns. Messages call it `name`, unless it is a file."""
        columns = self.build_extra_columns()
        if not is_in_memory(self.X):
            source = open_source(self.X, name, ReadOptions(label=self.columns.label))
            return SourceWithColumns(source, columns) if columns else source
        for column_name, values in columns.items():
            if np.isscalar(values):
                columns[column_name] = np.full(FrameSource(self.X, name=name).n_rows, values)
        return FrameSource(self.X, columns, name)


def _convert_to_column(values: Any, name: str) -> Any:
    """Return a pandas or Polars series unchanged, and anything else as a 1-D array."""
    if get_library_name(values) and len(values.shape) == 1:
        return values
    array = np.asarray(values)
    if array.ndim == 1:
        return array
    if name == LABEL_COLUMN:  # scikit-learn accepts a column vector for y, with a warning.
        return column_or_1d(array, warn=True)
    raise DataError(f"{name.strip('<>')} has shape {array.shape}. Give one number for each row.")


def match_validation_arguments(
    training: FitArguments, validation: FitArguments
) -> tuple[FitArguments, FitArguments]:
    """Return arguments that one `DataSpec` describes. Raise `FieldwiseError` if there are none."""
    if all(value is None for value in vars(validation).values()):
        return training, validation
    if validation.y is None and isinstance(training.y, str):
        validation = replace(validation, y=training.y)
    if validation.impressions is None and isinstance(training.impressions, str):
        validation = replace(validation, impressions=training.impressions)
    if validation.X is None or (validation.y is None and training.y is not None):
        raise FieldwiseError(
            "Validation rows need both `X_val` and `y_val`. Pass both, or neither."
        )
    if (training.impressions is None) != (validation.impressions is None):
        raise FieldwiseError(
            "Only one of impressions and impressions_val is set. Pass both, or neither."
        )
    if training.sample_weights is None and validation.sample_weights is not None:
        training = replace(training, sample_weights=1.0)
    parameters = "y", "sample_weight", "impressions"
    for parameter, *names in zip(parameters, training.columns, validation.columns, strict=True):
        if None not in names and names[0] != names[1]:
            raise FieldwiseError(
                f"{parameter} and {parameter}_val differ in form. Pass the same column name for "
                "both, or values for both."
            )
    return training, validation
