"""The `info` command."""

import json
from typing import TYPE_CHECKING, Any

from fieldwise.cli.options import JsonOption, ModelArgument

if TYPE_CHECKING:
    from fieldwise.data.encoding.encoder import Encoder

OPTIONAL_COLUMNS = "exposure", "group", "item_columns", "context_id"  # Attributes of `Target`.


def _describe_crosses(encoder: "Encoder") -> list[dict[str, Any]]:
    records = encoder.describe()[len(encoder.base.transforms) :]
    return [
        {
            "cross": cross.name,
            "treatment": record["treatment"],
            "features": record["features"],
            "members": [encoder.transforms[index].name for index in cross.members],
        }
        for cross, record in zip(encoder.crosses, records, strict=True)
    ]


def describe_model(model_file: ModelArgument, as_json: JsonOption = False) -> None:
    """Describe a model: its columns and crosses, its settings and its training history."""
    from fieldwise.losses import get_loss_name
    from fieldwise.model.model import load
    from fieldwise.progress import format_key_values, format_table

    model = load(model_file)
    target = model.target
    class_description = {"classes": list(target.classes), "positive_class": target.classes[1]}
    count_description = {"loss": get_loss_name(target.loss), "power": target.power}
    description = {
        "task": target.task,
        **(count_description if target.power else {}),
        "label": target.column,
        **(class_description if target.loss.is_classification else {}),
        **{name: value for name in OPTIONAL_COLUMNS if (value := getattr(target, name))},
        "family": model.family,
        "n_fields": model.encoder.n_fields,
        "n_features": model.encoder.n_features,
        "history": [],  # The default for a model whose `training` has none.
        **model.training,
        "n_factors": model.parameters.n_factors,
        "bytes": model_file.stat().st_size,
        "columns": model.encoder.base.describe(),
        "crosses": _describe_crosses(model.encoder),
    }
    if as_json:
        print(json.dumps(description))
        return
    for record in description["crosses"]:
        del record["members"]  # The name of a cross already lists them.
    description |= description.pop("metrics", {})
    tables = [format_table(description.pop(key)) for key in ("columns", "crosses", "history")]
    print("\n\n".join(filter(None, [format_key_values(description), *tables])))
