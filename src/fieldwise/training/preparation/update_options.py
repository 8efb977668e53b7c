"""Decide what an update does with each option of `Settings` and `DataSpec`.

An option that is omitted takes the model's value. One that is given is applied, or else it must
agree with the model.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from fieldwise.data.base.batch import normalize_name
from fieldwise.data.encoding.id_fields import IdFields
from fieldwise.data.encoding.target import normalize_labels
from fieldwise.data.encoding.transforms import ColumnTransform
from fieldwise.data.profiling.profile import Profile
from fieldwise.data.spec import list_field_members
from fieldwise.defaults import is_given
from fieldwise.errors import FieldwiseError, quote_value
from fieldwise.losses import get_loss_name
from fieldwise.model.model import Model
from fieldwise.training.preparation.class_ratio import get_class_weight
from fieldwise.training.preparation.request import TrainingRequest

# The transform kinds that each role of `DataSpec.columns` can produce.
_ROLE_KINDS: Mapping[str, tuple[str, ...]] = {
    "category": ("category",),
    "text": ("category",),
    "number": ("number",),
    "date": ("time", "weekday", "hour", "minute"),
    "list": ("list",),
    "list-sum": ("list-sum",),
    "vector": ("vector",),
    "ignore": (),
}


@dataclass(frozen=True, eq=False)
class _Update:
    model: Model
    request: TrainingRequest
    profile: Profile  # Has no rows. It resolves the names of columns.

    def find_transforms(self, column: Any) -> list[ColumnTransform]:
        """Return the model's transforms of a column, or of a field of sparse entries."""
        encoder = self.model.encoder.base
        if not encoder.is_tabular:
            return [item for item in encoder.transforms if item.column == str(column)]
        if column in encoder.training_columns and column not in encoder.required_columns:
            return []  # The new rows may lack a column that the model ignores.
        resolve_name = self.profile.resolve_column_name
        names = self.profile.resolve_column_names(column)
        return [item for item in encoder.transforms if resolve_name(item.column) in names]


# Takes the value of an option. Returns None, or the reason why the update cannot apply it.
_ConflictFinder = Callable[[_Update, Any], str | None]


def _require_equal(description: str, get_value: Callable[[Model], Any]) -> _ConflictFinder:
    def find_conflict(update: _Update, value: Any) -> str | None:
        expected = get_value(update.model)
        return None if value == expected else f"the model has {description.format(expected)}"

    return find_conflict


def _require_same_columns(option: str) -> _ConflictFinder:
    """`option` is an attribute of `Target` that holds a column's name, or several."""

    def normalize_names(names: Any) -> list[str]:
        return [normalize_name(str(name)) for name in list_field_members(names)]

    def find_conflict(update: _Update, value: Any) -> str | None:
        expected = getattr(update.model.target, option)
        is_equal = normalize_names(value) == normalize_names(expected)
        return (
            None if is_equal else f"the model has {quote_value(expected) if expected else 'none'}"
        )

    return find_conflict


def _find_solver_conflict(update: _Update, solver: str) -> str | None:
    return None if solver in ("auto", "sgd") else "every update uses sgd"


def _find_effort_conflict(update: _Update, effort: float) -> str | None:
    if effort == update.model.training.get("effort", effort):
        return None
    return "an update runs neither the sampler nor the search"


def _find_negative_rate_conflict(update: _Update, negative_rate: float) -> str | None:
    if negative_rate == 1 or update.model.target.loss.is_classification:
        return None
    return "it applies to binary labels only"


def _find_power_conflict(update: _Update, power: float) -> str | None:
    spec, expected = update.request.spec, update.model.target.power
    if (spec.loss_power if is_given(spec.loss) else power) == expected:
        return None
    return f"the model has {f'the power {expected}' if expected else 'no count loss'}"


def _find_time_column_conflict(update: _Update, column: str) -> str | None:
    is_applied = is_given(update.request.settings.validation_fraction)
    if is_applied or column == update.model.training.get("time_column", column):
        return None
    return "an update splits off validation rows only if `validation_fraction` is given"


def _find_target_column_conflict(update: _Update, column: str) -> str | None:
    is_input = update.model.encoder.is_tabular and update.find_transforms(column)
    return "that column is an input of the model" if is_input else None


def _find_classes_conflict(update: _Update, classes: tuple[Any, ...]) -> str | None:
    expected = update.model.target.classes
    is_equal = set(normalize_labels(classes)) == set(normalize_labels(expected))
    return None if is_equal else f"the model has {expected}"


def _find_positive_label_conflict(update: _Update, label: Any) -> str | None:
    target = update.model.target
    if not target.loss.is_classification:
        return "it applies to binary labels only"
    given, expected = normalize_labels([label, target.classes[1]])
    return None if given == expected else f"the model's is {quote_value(target.classes[1])}"


def _find_role_conflict(update: _Update, roles: Mapping[Any, str]) -> str | None:
    for column, role in roles.items():
        transforms = update.find_transforms(column)
        if not transforms and role not in ("ignore", "date"):  # The search may drop a date.
            return f"the model does not use {quote_value(column)}"
        for transform in transforms:
            subject = f"the model treats {quote_value(column)} as {transform.kind}"
            is_time = role == "date" and transform.time_format  # A time of day is a number.
            if transform.kind not in _ROLE_KINDS[role] and not is_time:
                return subject
            if role == "text" and transform.numeric_keys:
                return f"{subject}, with numbers as its values"
    return None


def _find_field_conflict(update: _Update, members_by_field: Mapping[str, Any]) -> str | None:
    encoder = update.model.encoder.base
    if members_by_field and encoder.id_fields is not None:
        is_equal = IdFields.from_mapping(members_by_field) == encoder.id_fields
        return None if is_equal else "the model has other ranges of ids"
    for field, members in members_by_field.items():
        actual = [item for item in encoder.transforms if item.field == str(field)]
        requested = {
            item for name in list_field_members(members) for item in update.find_transforms(name)
        }
        if requested != set(actual):
            names = ", ".join(dict.fromkeys(item.column for item in actual))
            description = quote_value(names) if names else "no column"
            return f"the model has {description} in the field {quote_value(field)}"
    return None


# Every value of these options is applied. `crosses.updating` checks `crosses`.
APPLIED_OPTIONS = frozenset({
    "max_epochs", "learning_rate", "l2", "patience", "validation_fraction", "max_memory", "seed",
    "threads", "checkpoint", "checkpoint_seconds", "backend", "min_count", "crosses",
    "weight_kind", "keep_copies", "class_weight",
})  # fmt: skip
CHECKED_OPTIONS: Mapping[str, _ConflictFinder] = {
    "solver": _find_solver_conflict,
    "family": _require_equal("the family {!r}", lambda model: model.family),
    "n_factors": _require_equal("{} factors", lambda model: model.parameters.n_factors),
    "effort": _find_effort_conflict,
    "negative_rate": _find_negative_rate_conflict,
    "label": _find_target_column_conflict,
    "task": _require_equal("the task {!r}", lambda model: model.target.task),
    "loss": _require_equal("the loss {!r}", lambda model: get_loss_name(model.target.loss)),
    "power": _find_power_conflict,
    "threshold": _require_equal("the threshold {}", lambda model: model.target.threshold),
    "weight": _find_target_column_conflict,
    "impressions": _find_target_column_conflict,
    "time_column": _find_time_column_conflict,
    "fields": _find_field_conflict,
    "columns": _find_role_conflict,
    "classes": _find_classes_conflict,
    "pos_label": _find_positive_label_conflict,
    **{
        name: _require_same_columns(name)
        for name in ("exposure", "group", "item_columns", "context_id")
    },
}


def check_update_options(model: Model, request: TrainingRequest, profile: Profile) -> None:
    """Raise `FieldwiseError` for an option that is given, and that the update cannot apply."""
    if model.target.group is not None:
        request.check_slate_options()
    update = _Update(model, request, profile)
    for options in request.settings, request.spec:
        for name in (field.name for field in fields(options)):
            value = getattr(options, name)
            if name in APPLIED_OPTIONS or not is_given(value):
                continue
            if conflict := CHECKED_OPTIONS[name](update, value):
                raise FieldwiseError(
                    f"Cannot update the model: `{name}` is {value!r}, but {conflict}. "
                    "Omit that option, or train a new model."
                )


def get_negative_rate(model: Model) -> float:
    """Return the negative rate of the rows that `model` was last trained on."""
    if not model.target.loss.is_classification:
        return 1.0
    # In a model without this key, the shift is the logarithm of the rate.
    return float(model.training.get("negative_rate", math.exp(min(model.target.shift, 0))))


def inherit_options(model: Model, request: TrainingRequest) -> TrainingRequest:
    """Return `request` with the value that an update uses for each omitted option."""
    inherited: dict[str, Any] = {
        "family": model.family,
        "validation_fraction": 0,
        "negative_rate": get_negative_rate(model),
        "class_weight": get_class_weight(model),
        "max_memory": model.training.get("max_memory"),
    }
    settings = request.settings
    omitted = {name: x for name, x in inherited.items() if not is_given(getattr(settings, name))}
    settings = replace(settings, solver="sgd", **omitted)
    time_column = request.spec.time_column or model.training.get("time_column")
    splits_rows = settings.validation_fraction > 0 and request.validation_source is None
    spec = replace(request.spec, time_column=time_column if splits_rows else None)
    return replace(request, settings=settings, spec=spec)
