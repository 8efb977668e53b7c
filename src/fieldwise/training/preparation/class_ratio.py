"""The ratio between the classes: that of `class_weight`, and that of the validation rows.

A constant factor between the weights of the classes only shifts every logit, so class weights go
into `Target.shift`, as the equivalent sample weights do.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from fieldwise.data.encoding.store import ExampleStore
from fieldwise.data.encoding.target import Target, normalize_labels
from fieldwise.data.profiling.profile import Profile
from fieldwise.errors import DataError, FieldwiseError, quote_value
from fieldwise.model.model import Model
from fieldwise.training.metrics import Record, reweight_negatives
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.settings import ClassWeight

MIN_DETECTABLE_SHIFT = 0.3  # Base rates differ by as much between samples and between days.


def resolve_class_weights(
    class_weight: ClassWeight, classes: Sequence[Any], class_totals: Sequence[float]
) -> list[float]:
    """Return the weights of `classes`, whose sample weights sum to `class_totals`.

    As in scikit-learn, a class that a dict omits has a weight of 1, and a key that is no class is
    an error only if a class is omitted.
    """
    if isinstance(class_weight, str):
        if not all(class_totals):
            return [1.0, 1.0]
        return [sum(class_totals) / (len(classes) * total) for total in class_totals]
    keys = normalize_labels(list(class_weight)) if class_weight else []
    weights = dict(zip(keys, class_weight.values(), strict=True))
    labels = normalize_labels(classes)
    unknown = [name for name, key in zip(class_weight, keys, strict=True) if key not in labels]
    if unknown and not weights.keys() >= set(labels):
        raise DataError(
            f"`class_weight` has the key {quote_value(unknown[0])}, but the classes are "
            f"{' and '.join(map(quote_value, classes))}. Use those as the keys."
        )
    return [float(weights.get(label, 1)) for label in labels]


def describe_class_weights(
    class_weight: ClassWeight | None, profile: Profile, logit_shift: float
) -> Record:
    """Return the entries of `Model.training`. `logit_shift` undoes any resampling of the rows."""
    if class_weight is None:
        return {}
    if not profile.target.loss.is_classification:
        raise FieldwiseError("`class_weight` applies to binary labels only. Omit it.")
    fraction = profile.positive_fraction
    totals = [
        profile.weight_sum * (1 - fraction) * math.exp(-logit_shift),
        profile.weight_sum * fraction,
    ]
    weights = resolve_class_weights(class_weight, profile.target.classes, totals)
    return {"class_weights": weights, "class_totals": totals}


def compute_class_shift(training: Record) -> float:
    """Return the part of `Target.shift` that the class weights in `training` account for."""
    negative_weight, positive_weight = training.get("class_weights", (1, 1))
    return math.log(positive_weight / negative_weight)


def get_class_weight(model: Model) -> dict[Any, float] | None:
    """Return the `class_weight` that keeps the weights of `model`, if it has any."""
    weights = model.training.get("class_weights")
    return dict(zip(model.target.classes, weights, strict=True)) if weights else None


def match_class_ratio(
    validation: ExampleStore, training: ExampleStore, target: Target, request: TrainingRequest
) -> ExampleStore:
    """Reweight `validation`, unless its base rate shows that it was resampled like `training`.

    `accumulate_metrics` undoes this, so the metrics of reweighted rows are those of `evaluate`.
    """
    training_logit, validation_logit = (
        target.loss.compute_initial_score(store.label_sum, store.weight_sum)
        for store in (training, validation)
    )
    difference = validation_logit - training_logit
    if (
        abs(difference - target.shift) <= abs(difference)
        or abs(target.shift) < MIN_DETECTABLE_SHIFT
    ):
        return validation.map_windows(partial(reweight_negatives, factor=math.exp(target.shift)))
    request.observer.on_message(
        "The validation rows have the base rate of the training rows before the correction, so "
        f"each epoch's metrics weight their negatives by {math.exp(-target.shift):.3g}."
    )
    return validation
