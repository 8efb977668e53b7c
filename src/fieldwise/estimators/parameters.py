"""The parameters of the estimators, and their conversion to `Settings` and `DataSpec`.

A parameter is a dataclass field, so a subclass adds one by declaring it, and documents it in
`docstrings`. If `Settings` or `DataSpec` has a field of the same name, training receives it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from fieldwise.data.spec import DataSpec, WeightKind
from fieldwise.devices import create_backend_factory
from fieldwise.estimators.arguments import FitArguments
from fieldwise.losses import Task
from fieldwise.model.family import FamilyName
from fieldwise.model.model import Model
from fieldwise.model.recorded_options import record_options
from fieldwise.training.base.observer import Callback
from fieldwise.training.settings import Settings, SolverName

SEED_BOUND = 2**31  # The exclusive bound of a drawn seed, which fits an int32.
# These describe the first fit. `partial_fit` passes on only those that have changed since.
FIRST_FIT_PARAMETERS = frozenset({
    "n_factors", "solver", "max_epochs", "effort", "fields", "columns", "validation_fraction",
    "time_column", "item_columns", "context_id", "group", "loss", "power", "exposure",
})  # fmt: skip
# A model file holds no code, and the machine that loads it may lack the device.
UNSAVED_PARAMETERS = "callbacks", "device"


@dataclass(kw_only=True, repr=False, eq=False)
class CommonParameters(BaseEstimator):
    """The parameters of every estimator."""

    _task: ClassVar[Task]

    n_factors: int | None = None
    solver: SolverName = "auto"
    family: FamilyName = "ffm"
    max_epochs: int | None = None
    learning_rate: float | None = None
    l2: float | None = None
    effort: float = 1.0
    fields: Mapping[str, Sequence[Any]] | None = None
    columns: Mapping[Any, str] | None = None
    crosses: Literal["auto"] | Sequence[Sequence[Any]] | None = "auto"
    min_count: int | None = None
    max_memory: int | None = None
    validation_fraction: float = 0.1
    time_column: str | None = None
    patience: int | None = None
    callbacks: Sequence[Callback] | None = None
    random_state: int | np.random.RandomState | None = 0
    n_jobs: int | None = None
    verbose: bool | None = None

    def __sklearn_clone__(self) -> Self:
        """Share the callbacks. A deep copy would report to a copy of their trial or their file."""
        source = object.__new__(type(self))
        source.__dict__.update(vars(self), callbacks=None)
        cloned: Self = BaseEstimator.__sklearn_clone__(source)
        cloned.callbacks = self.callbacks
        return cloned

    def _collect_parameters(self) -> dict[str, Any]:
        """Unlike `get_params`, this has those that the `__init__` of a user's subclass fixes."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _select_parameters(self, options_type: type, omitted: Collection[str]) -> dict[str, Any]:
        """Return the parameters that are fields of the dataclass `options_type`."""
        names = {field.name for field in fields(options_type)}.difference(omitted)
        return {name: value for name, value in self._collect_parameters().items() if name in names}

    def _build_settings(self, omitted: Collection[str] = ()) -> Settings:
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(SEED_BOUND)
        options = self._select_parameters(Settings, omitted)
        options["seed"] = seed
        options["threads"] = self.n_jobs
        options["backend"] = create_backend_factory(getattr(self, "device", "cpu"))
        return Settings(**options)

    def _build_data_spec(self, training: FitArguments, omitted: Collection[str] = ()) -> DataSpec:
        unset = [name for name in ("fields", "columns") if getattr(self, name) is None]
        return DataSpec(
            **training.columns._asdict(),
            **self._select_parameters(DataSpec, [*omitted, *unset]),
            task=self._task,
            classes=None if training.classes is None else tuple(training.classes.tolist()),
        )

    def _describe_first_fit(self) -> dict[str, str]:
        """Return the `repr` of each parameter, which later changes to its value do not affect."""
        parameters = self._collect_parameters()
        return {name: repr(parameters[name]) for name in FIRST_FIT_PARAMETERS & parameters.keys()}

    def _record_parameters(self, model: Model) -> None:
        """Store the parameters in `model`, for `restore_parameters`."""
        defaults = {field.name: field.default for field in fields(self)}
        parameters = self._collect_parameters()
        for name in UNSAVED_PARAMETERS:
            parameters.pop(name, None)
        if not (self.random_state is None or isinstance(self.random_state, Integral)):
            parameters["random_state"] = model.training["seed"]
        record_options(model, parameters, defaults)


@dataclass(kw_only=True, repr=False, eq=False)
class RowParameters(CommonParameters):
    """The parameters of the estimators whose rows each have their own label and loss."""

    pos_label: Any = None
    negative_rate: float = 1.0
    weight_kind: WeightKind = "auto"
    keep_copies: bool = False
    device: str = "cpu"
