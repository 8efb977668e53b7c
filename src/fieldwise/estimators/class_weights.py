"""Apply `class_weight` in `partial_fit`.

An update trains with the weights that the model has. Other weights only shift every logit, so they
are applied afterwards and in full, where gradient steps would take many rows to learn them.
"""

from dataclasses import replace

from fieldwise.model.model import Model
from fieldwise.training.metrics import Record
from fieldwise.training.preparation.class_ratio import compute_class_shift, resolve_class_weights
from fieldwise.training.settings import ClassWeight

_CLASS_WEIGHT_KEYS = "class_weights", "class_totals"


def reweight_classes(
    model: Model, class_weight: ClassWeight | None, previous_training: Record
) -> None:
    """Modify `model`, the result of an update. "balanced" also counts the earlier rows."""
    training = model.training
    if "class_totals" not in training:
        return
    old_shift = compute_class_shift(training)
    if class_weight is None:
        model.training = {key: x for key, x in training.items() if key not in _CLASS_WEIGHT_KEYS}
    else:
        previous_totals = previous_training.get("class_totals", (0, 0))
        totals = list(map(sum, zip(training["class_totals"], previous_totals, strict=True)))
        weights = resolve_class_weights(class_weight, model.target.classes, totals)
        training |= {"class_weights": weights, "class_totals": totals}
    difference = compute_class_shift(model.training) - old_shift
    model.target = replace(model.target, shift=model.target.shift + difference)
    if "statistic_shift" in model.state:  # It is compared with the target's shift.
        model.state["statistic_shift"] = model.state["statistic_shift"] + difference
