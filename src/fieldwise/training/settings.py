"""The user's training settings. A setting that is None is chosen from the data.

An update takes the settings that are not `is_given` from its model.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, cast, get_args

from fieldwise.defaults import is_given, mark_default
from fieldwise.errors import FieldwiseError, quote_value
from fieldwise.limits import MAX_FACTORS
from fieldwise.locations.paths import PathOrUrl
from fieldwise.model.family import FamilyName, get_family
from fieldwise.training.base.backend import BackendFactory

SolverName = Literal["auto", "sgd", "bayes"]
ClassWeight = Mapping[Any, float] | Literal["balanced"]

_DEFAULT_FAMILY = cast(FamilyName, mark_default("ffm"))
_DEFAULT_VALIDATION_FRACTION = mark_default(0.1)
_DEFAULT_EFFORT = mark_default(1.0)
_DEFAULT_NEGATIVE_RATE = mark_default(1.0)
# The settings that cannot change the trained weights.
_EXECUTION_SETTINGS = "threads", "checkpoint", "checkpoint_seconds"


class _Range(NamedTuple):
    is_integer: bool
    minimum: float
    maximum: float = math.inf

    def convert_value(self, name: str, value: Any) -> float:
        """Return `value` as a Python number, or raise `FieldwiseError` if it is out of range."""
        is_number = isinstance(value, Integral if self.is_integer else Real)
        if is_number and self.minimum <= value <= self.maximum:
            return int(value) if self.is_integer else float(value)
        expected = "a whole number" if self.is_integer else "a number"
        if self.maximum < math.inf:
            expected += f" from {self.minimum:g} to {self.maximum:g}"
        else:
            expected += f" of {self.minimum:g} or more"
        raise FieldwiseError(f"`{name}` is {value!r}. Give {expected}.")


_RANGES = {
    "n_factors": _Range(is_integer=True, minimum=0, maximum=MAX_FACTORS),
    "max_epochs": _Range(is_integer=True, minimum=1),
    "learning_rate": _Range(is_integer=False, minimum=1e-12, maximum=1e30),
    "l2": _Range(is_integer=False, minimum=0, maximum=1e30),
    "patience": _Range(is_integer=True, minimum=1),
    "validation_fraction": _Range(is_integer=False, minimum=0, maximum=0.9),
    "effort": _Range(is_integer=False, minimum=0.01, maximum=1000),
    "negative_rate": _Range(is_integer=False, minimum=1e-12, maximum=1),
    "max_memory": _Range(is_integer=True, minimum=1),
    "seed": _Range(is_integer=True, minimum=0),
    "threads": _Range(is_integer=True, minimum=-math.inf),
    "checkpoint_seconds": _Range(is_integer=False, minimum=0),
}


# The ratio of two class weights, and its product with a sample weight, must fit a float32.
_CLASS_WEIGHT_RANGE = _Range(is_integer=False, minimum=1e-9, maximum=1e9)


def check_class_weight(class_weight: Any) -> None:
    if class_weight is None or (isinstance(class_weight, str) and class_weight == "balanced"):
        return
    if not isinstance(class_weight, Mapping):
        raise FieldwiseError(
            f"`class_weight` is {quote_value(class_weight)}. Pass 'balanced', or a dict from class "
            "to weight, as in {0: 1, 1: 10}."
        )
    for label, weight in class_weight.items():
        _CLASS_WEIGHT_RANGE.convert_value(f"class_weight[{quote_value(label)}]", weight)


@dataclass(frozen=True, slots=True)
class Settings:
    """How `fit` trains. A setting that is None is chosen from the data.

    Parameters
    ----------
    solver : {"auto", "sgd", "bayes"}, default="auto"
        "bayes" is the Gibbs sampler, which "auto" selects if the data is small.
    family : {"ffm", "fm", "poly2", "linear"}, default="ffm"
        The form of the pair terms.
    n_factors : int, optional
        The length of each feature's vector for each field.
    max_epochs : int, optional
        The maximum number of epochs.
    learning_rate, l2 : float, optional
        The step size of SGD, and its penalty on the factors. Either selects that solver.
    patience : int, optional
        The number of epochs without an improvement before training stops.
    validation_fraction : float, default=0.1
        The fraction of rows to use for validation, if no validation rows are given.
    effort : float, default=1.0
        Scales the work that the sampler and the search may do.
    negative_rate : float, default=1.0
        The fraction of negative rows that downsampling kept.
    max_memory : int, optional
        Bytes for the parameters during training.
    seed : int, default=0
        The same seed gives the same model on any number of threads.
    threads : int, optional
        By default, the number of cores that the process may use.
    checkpoint : path or URL, optional
        The file that SGD saves its state to, and resumes from.
    checkpoint_seconds : float, default=60.0
        The interval between two checkpoints.
    backend : callable, optional
        Creates what takes the SGD steps instead of the CPU's threads.
    class_weight : dict or "balanced", optional
        A factor for the sample weights of each class, as in `FFMClassifier`.

    Examples
    --------
    >>> from fieldwise import Settings, fit
    >>> rows = {"site": ["news", "shop"] * 50, "label": [0, 1] * 50}
    >>> fit(rows, settings=Settings(solver="sgd", max_epochs=2)).training["solver"]
    'sgd'
    """

    solver: SolverName = "auto"
    family: FamilyName = _DEFAULT_FAMILY
    n_factors: int | None = None
    max_epochs: int | None = None
    learning_rate: float | None = None
    l2: float | None = None
    patience: int | None = None
    validation_fraction: float = _DEFAULT_VALIDATION_FRACTION
    effort: float = _DEFAULT_EFFORT
    negative_rate: float = _DEFAULT_NEGATIVE_RATE
    max_memory: int | None = None
    seed: int = 0
    threads: int | None = None
    checkpoint: PathOrUrl | None = None
    checkpoint_seconds: float = 60.0
    backend: BackendFactory | None = None
    class_weight: ClassWeight | None = None

    def __post_init__(self) -> None:
        solvers = get_args(SolverName)
        if self.solver not in solvers:
            raise FieldwiseError(f"`solver` is {self.solver!r}. Use one of {', '.join(solvers)}.")
        get_family(self.family)
        check_class_weight(self.class_weight)
        for field in fields(self):
            value = getattr(self, field.name)
            is_unspecified = field.default is None if value is None else not is_given(value)
            if field.name in _RANGES and not is_unspecified:
                number = _RANGES[field.name].convert_value(field.name, value)
                object.__setattr__(self, field.name, number)
        if self.solver == "bayes" and self.requires_sgd:
            raise FieldwiseError(
                "The sampler takes no `learning_rate`, `l2`, GPU or Poly2. Use `solver='sgd'`."
            )

    def describe_training(self) -> dict[str, Any]:
        """Return every setting that can change the weights. A checkpoint must match them all."""
        names = (field.name for field in fields(self) if field.name not in _EXECUTION_SETTINGS)
        # A backend factory has no representation that is equal in two processes.
        # JSON cannot hold every label as a key.
        converted = {"backend": bool(self.backend), "class_weight": repr(self.class_weight)}
        return {name: getattr(self, name) for name in names} | converted

    @property
    def requires_sgd(self) -> bool:
        sgd_settings = self.learning_rate, self.l2, self.backend
        has_sgd_setting = any(value is not None for value in sgd_settings)
        return has_sgd_setting or not get_family(self.family).supports_sampler
