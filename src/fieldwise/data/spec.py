"""The user's description of the training data. Profiling infers whatever it leaves unset."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from numbers import Integral
from typing import Any, Literal, cast, get_args

from fieldwise.defaults import is_given, mark_default
from fieldwise.errors import FieldwiseError, quote_value
from fieldwise.limits import MAX_CROSS_MEMBERS, MAX_CROSSES
from fieldwise.losses import (
    DEFAULT_POWER,
    RANKING,
    SQUARED,
    RegressionLossName,
    Task,
    get_loss,
    resolve_power,
)

# The values of `DataSpec.columns`. `data.profiling.roles` creates the transforms of each.
ROLES = "category", "text", "number", "date", "list", "list-sum", "vector", "ignore"
WeightKind = Literal["auto", "counts", "importance"]
DEFAULT_TASK = cast(Task, mark_default("binary"))
DEFAULT_LOSS = cast(RegressionLossName, mark_default("squared"))


def list_field_members(members: Any) -> Iterable[Any]:
    """Return the columns or ids in a value of `DataSpec.fields`, which may be a single one."""
    return members if isinstance(members, Iterable) and not isinstance(members, str) else [members]


def _check_crosses(crosses: Any) -> None:
    if crosses is None or (isinstance(crosses, str) and crosses == "auto"):
        return
    if not isinstance(crosses, (list, tuple)) or not all(
        isinstance(cross, (list, tuple)) for cross in crosses
    ):
        raise FieldwiseError(
            f"`crosses` is {quote_value(crosses)}. Give 'auto', None, or a list of tuples of "
            "columns, as in [('origin', 'destination')]."
        )
    if len(crosses) > MAX_CROSSES:
        raise FieldwiseError(f"There are {len(crosses):,} crosses. Give at most {MAX_CROSSES}.")
    for cross in crosses:
        if not 2 <= len(cross) <= MAX_CROSS_MEMBERS:
            raise FieldwiseError(
                f"The cross {quote_value(cross)} must have 2 to {MAX_CROSS_MEMBERS} columns. "
                "Name them as in `crosses=[('origin', 'destination')]`."
            )


@dataclass(frozen=True, slots=True)
class DataSpec:
    """The label, the sample weights, and the roles and fields of the other columns.

    Whatever it leaves unset is inferred from the data.

    Parameters
    ----------
    label : str, optional
        The label's column.
    task : {"binary", "regression", "ranking"}, default "binary"
        What the model predicts. `group` or `item_columns` sets it to "ranking".
    threshold : float, optional
        Labels above it are positive.
    weight : str, optional
        The column of sample weights.
    impressions : str, optional
        A column of impression counts. The label then counts clicks.
    time_column : str, optional
        The latest rows by this column are the validation rows.
    fields : dict
        The columns of each field; for libsvm text and sparse matrices, its feature ids. Every other
        column is its own field.
    columns : dict
        Maps a column to its role: "category", "text", "number", "date", "list", "list-sum",
        "vector" or "ignore".
    min_count : int, optional
        The values of a column that occur less often share one feature.
    classes : tuple, optional
        Both labels, for data that may contain only one.
    crosses : "auto", None or a list of tuples, default "auto"
        The columns of each cross. "auto" selects crosses by validation, and None gives none.
    weight_kind : {"auto", "counts", "importance"}, default "auto"
        What the column `weight` means.
    keep_copies : bool, default False
        Whether to train on the rows that look like copies of others too.
    pos_label : object, optional
        The positive class.
    group : str, optional
        For slates: the column whose rows are ranked against each other.
    item_columns : sequence of str, optional
        For a log of positives: the item's id, followed by its other columns.
    context_id : str, optional
        For a log of positives: the column that identifies a context.
    loss : {"squared", "poisson", "tweedie"}, default "squared"
        The loss of a regression.
    power : float, default 1.5
        The power of the Tweedie loss: at least 1 and below 2.
    exposure : str, optional
        For the Poisson or Tweedie loss: the column that multiplies the prediction.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=3, largest=10)
    >>> spec = fieldwise.DataSpec(label="label", fields={"user": ["c0", "c1"]})
    >>> sorted(fieldwise.fit(clicks, spec).encoder.field_names)
    ['c2', 'user']
    """

    label: str | None = None  # The label's column.
    task: Task = DEFAULT_TASK
    threshold: float | None = None  # Labels above it are positive.
    weight: str | None = None  # The column of sample weights.
    impressions: str | None = None  # A column of impression counts. The label then counts clicks.
    time_column: str | None = None  # The latest rows by this column are the validation rows.
    # The columns of each field; for libsvm text and sparse matrices, its feature ids.
    fields: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    columns: Mapping[str, str] = field(default_factory=dict)  # Maps a column to one of `ROLES`.
    min_count: int | None = None  # Values that occur less often get the fallback feature.
    classes: tuple[Any, ...] | None = None  # Both labels, for data that may contain only one.
    # The columns of each cross. "auto" selects crosses by validation, and None gives none.
    crosses: Literal["auto"] | Sequence[Sequence[Any]] | None = "auto"
    weight_kind: WeightKind = "auto"  # What the column `weight` means.
    keep_copies: bool = False  # Train on the rows that look like copies of others too.
    pos_label: Any = None  # The positive class. By default, it is inferred from the labels.
    # `group` or `item_columns` sets `task` to ranking.
    group: str | None = None  # For slates: the column whose rows are ranked against each other.
    # For a log of positives: the item's id and its other columns, and the context's id.
    item_columns: Sequence[str] | None = None
    context_id: str | None = None
    # The loss of a regression. Giving it sets `task` to regression.
    loss: RegressionLossName = DEFAULT_LOSS
    power: float = DEFAULT_POWER  # Of the Tweedie loss: at least 1 and below 2.
    exposure: str | None = None  # For a count loss: the column that multiplies the prediction.

    @property
    def loss_power(self) -> float | None:
        """The power of the count loss that `loss` and `power` select, or None."""
        return resolve_power(self.loss, self.power)

    @property
    def named_crosses(self) -> Sequence[Sequence[Any]]:
        return () if self.crosses is None or isinstance(self.crosses, str) else self.crosses

    @property
    def has_class_labels(self) -> bool:
        """Whether each label is the name of a class, as opposed to a quantity."""
        is_classification = get_loss(self.task).is_classification
        return is_classification and self.threshold is None and not self.impressions

    def _resolve_ranking_options(self) -> None:
        if self.item_columns is not None:
            names = tuple(map(str, list_field_members(self.item_columns)))
            if not names:
                raise FieldwiseError("`item_columns` is empty. Name at least the item's id.")
            object.__setattr__(self, "item_columns", names)
        if self.group is not None and self.item_columns:
            raise FieldwiseError(
                "`group` is for labeled slates, and `item_columns` for positives. Give one."
            )
        if self.context_id is not None and not self.item_columns:
            raise FieldwiseError("`context_id` is for a log of positives. Give `item_columns` too.")
        if self.group is None and not self.item_columns:
            return
        if is_given(self.task) and not get_loss(self.task).is_ranking:
            option = "item_columns" if self.item_columns else "group"
            raise FieldwiseError(
                f"`{option}` is for ranking, but `task` is {self.task!r}. Remove one."
            )
        object.__setattr__(self, "task", RANKING.name)

    def check_count_options(self) -> None:
        """Raise `FieldwiseError` for an `exposure` or a `power` that `loss` does not use."""
        if self.power not in (DEFAULT_POWER, self.loss_power):
            raise FieldwiseError(
                f"`power` is {self.power!r}, but `loss` is {self.loss!r}. Pass `loss='tweedie'`."
            )
        if self.exposure is not None and self.loss_power is None:
            raise FieldwiseError(
                f"`exposure` needs a count loss, but `loss` is {self.loss!r}. "
                "Pass `loss='poisson'` or `loss='tweedie'`."
            )

    def _resolve_loss_options(self) -> None:
        if is_given(self.loss) and not is_given(self.task):
            object.__setattr__(self, "task", SQUARED.name)
        if self.loss_power is not None:
            get_loss(self.task, self.loss_power)
            if self.impressions:
                raise FieldwiseError(
                    f"`impressions` is for click rates, but `loss` is {self.loss!r}. "
                    "Name that column as `exposure` instead."
                )
        elif is_given(self.loss) and get_loss(self.task) is not SQUARED:
            raise FieldwiseError(
                f"`loss` is for regression, but `task` is {self.task!r}. Remove one."
            )
        if is_given(self.loss):  # Otherwise, an update takes the model's.
            self.check_count_options()
        if self.exposure is not None and not (isinstance(self.exposure, str) and self.exposure):
            raise FieldwiseError(
                f"`exposure` is {quote_value(self.exposure)}. Give the name of a column."
            )

    def __post_init__(self) -> None:
        self._resolve_ranking_options()
        self._resolve_loss_options()
        for name, mapping in ("fields", self.fields), ("columns", self.columns):
            if not isinstance(mapping, Mapping):
                raise FieldwiseError(f"`{name}` must be a dict, not {type(mapping).__name__}.")
        for column, role in self.columns.items():
            if role not in ROLES:
                raise FieldwiseError(
                    f"{quote_value(role)} is not a role for column {quote_value(column)}. "
                    f"Use one of {', '.join(ROLES)}."
                )
        _check_crosses(self.crosses)
        if self.weight_kind not in get_args(WeightKind):
            raise FieldwiseError(
                f"`weight_kind` is {quote_value(self.weight_kind)}. "
                f"Use one of {', '.join(get_args(WeightKind))}."
            )
        if self.classes is not None and len(self.classes) != 2:
            raise FieldwiseError(
                f"`classes` has {len(self.classes)} labels. "
                "Only binary classification is supported."
            )
        min_count = self.min_count
        if min_count is not None and not (isinstance(min_count, Integral) and min_count >= 1):
            raise FieldwiseError(f"`min_count` is {min_count!r}. Give a positive whole number.")
        loss = get_loss(self.task)
        if self.classes is not None and not loss.is_classification:
            raise FieldwiseError(f"`classes` is set, but `task` is {self.task!r}. Remove one.")
        if self.pos_label is not None and not self.has_class_labels:
            raise FieldwiseError(
                f"`pos_label` is {quote_value(self.pos_label)}, but with regression, ranking, a "
                "threshold or impressions the labels are not classes. Remove `pos_label`."
            )
        if self.threshold is None:
            return
        if not isfinite(self.threshold):
            raise FieldwiseError(f"`threshold` is {self.threshold}. Give a finite number.")
        if not loss.is_classification:
            raise FieldwiseError(
                f"`threshold` converts labels to two classes, but `task` is {self.task!r}. "
                "Remove the threshold."
            )
        if self.impressions:
            raise FieldwiseError(
                "`threshold` converts labels to two classes, but with `impressions` a label is a "
                "click count. Remove the threshold."
            )
