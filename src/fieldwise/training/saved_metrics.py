"""Measure a finished model on the user's validation rows."""

from fieldwise.model.model import Model
from fieldwise.training.evaluation import evaluate
from fieldwise.training.metrics import get_logit_shift, select_epoch_metrics
from fieldwise.training.preparation.request import TrainingRequest


def record_validation_metrics(model: Model, request: TrainingRequest) -> Model:
    """Make `model.training["metrics"]` equal to what `evaluate` gives. Return `model`.

    The best epoch's metrics differ only if the validation rows were reweighted, or if a target
    statistic hid later rows from them. Copies of training rows stay excluded.
    """
    target = model.target
    is_reweighted = get_logit_shift(target) != 0 or bool(target.exposure and target.weight)
    may_differ = is_reweighted or model.encoder.n_cross_keys > 0
    if request.validation_source is not None and may_differ and not model.training["copies"]:
        metrics = evaluate(model, request.validation_source, n_jobs=request.threads)
        model.training["metrics"] = select_epoch_metrics(metrics)
    return model
