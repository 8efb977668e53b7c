"""Keep the settings of sampled negatives in a classifier, and apply them to its updates."""

from dataclasses import replace

from fieldwise.data.base.batch import Source
from fieldwise.data.negatives import WithNegatives
from fieldwise.model.model import Model
from fieldwise.training.preparation.request import TrainingRequest


def record_sampling(model: Model, source: Source, previous: Model | None = None) -> None:
    """Set `model.training["sampling"]` from `source`, or else from the model that was updated."""
    if isinstance(source, WithNegatives):
        model.training["sampling"] = source.describe_sampling()
    elif previous is not None and "sampling" in previous.training:
        model.training["sampling"] = previous.training["sampling"]


def repeat_sampling(model: Model, request: TrainingRequest) -> TrainingRequest:
    """If `model` was trained on sampled negatives, add them to sources that have only positives."""
    if "sampling" not in model.training:
        return request
    target = replace(model.target, column=request.spec.label or model.target.column)

    def add_negatives(source: Source, seed: int) -> Source:
        for load_batch in source.iter_batch_loaders():
            batch = load_batch()
            if batch.find_column(target.column) is None:
                break
            if not target.read_labels(batch).all():
                return source
        return WithNegatives(source, **model.training["sampling"], label=target.column, seed=seed)

    seed = request.settings.seed
    validation = request.validation_source
    return replace(
        request,
        source=add_negatives(request.source, seed),
        validation_source=None if validation is None else add_negatives(validation, seed + 1),
    )
