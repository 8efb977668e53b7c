"""Accept a fitted estimator wherever a function takes a `Model`, without importing scikit-learn."""

from typing import Protocol, cast

from fieldwise.errors import FieldwiseError
from fieldwise.model.model import Model


class FittedEstimator(Protocol):
    model_: Model


def unwrap_model(model: Model | FittedEstimator, parameter: str = "model") -> Model:
    """Return the `model_` of an estimator, and any other value unchanged.

    An error calls the argument `parameter`.
    """
    if not hasattr(type(model), "get_params"):
        return cast(Model, model)
    unwrapped = getattr(model, "model_", None)
    if not isinstance(unwrapped, Model):
        raise FieldwiseError(
            f"`{parameter}` has type {type(model).__name__}, and holds no trained model. Pass a "
            "Model, or an FFMClassifier, FFMRegressor or FFMRanker after its `fit`."
        )
    return unwrapped
