"""Recover an estimator's parameters from a model, so that a refit trains a like model."""

from collections import defaultdict
from typing import Any

from fieldwise.data.encoding.encoder import Encoder
from fieldwise.data.spec import ROLES
from fieldwise.losses import POISSON, get_loss_name
from fieldwise.model.family import get_family
from fieldwise.model.model import Model
from fieldwise.model.recorded_options import read_options
from fieldwise.training.preparation.class_ratio import get_class_weight
from fieldwise.training.preparation.update_options import get_negative_rate


def restore_parameters(model: Model) -> dict[str, Any]:
    """Return parameters by name, including some that a given estimator may lack."""
    options = read_options(model)
    if options is None:
        options = _infer_options(model)
    defaults = {"random_state": options.get("seed", 0)}
    return defaults | options | {"negative_rate": get_negative_rate(model)}


def _infer_options(model: Model) -> dict[str, Any]:
    """For a model that records no options, return those that give it the same structure."""
    target, training = model.target, model.training
    options = {name: training[name] for name in ("seed", "time_column") if name in training} | {
        "family": model.family,
        "max_memory": training.get("max_memory"),
        "class_weight": get_class_weight(model),
        "group": target.group,
        "item_columns": list(target.item_columns) or None,
        "context_id": target.context_id,
    }
    if target.power is not None:
        options |= {"loss": get_loss_name(target.loss), "exposure": target.exposure}
        if target.loss != POISSON:
            options["power"] = target.power
    if get_family(model.family).has_factors:
        options["n_factors"] = model.parameters.n_factors
    if model.encoder.is_tabular:
        options["columns"] = _infer_roles(model.encoder.base)
    if not target.item_columns:
        options["fields"] = _infer_fields(model.encoder.base) or None
    return options


def _infer_roles(encoder: Encoder) -> dict[str, str]:
    roles = dict.fromkeys(encoder.training_columns, "ignore")
    for transform in encoder.transforms:
        is_date = transform.kind not in ROLES or transform.time_format
        roles[transform.column] = "date" if is_date else transform.kind
    return roles


def _infer_fields(encoder: Encoder) -> dict[str, list[str]]:
    members = defaultdict(list)
    if encoder.id_fields is not None:
        for first_id, last_id, field in encoder.id_fields.ranges:
            members[field].append(f"{first_id}-{last_id}")
        return dict(members)
    for transform in encoder.transforms:
        if transform.column not in members[transform.field]:
            members[transform.field].append(transform.column)
    return {field: columns for field, columns in members.items() if len(columns) > 1}
