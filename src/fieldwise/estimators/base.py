"""The training, the fitted attributes and the persistence that the estimators share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any, Self

import numpy as np
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from fieldwise.arrays import Float64Array
from fieldwise.data.base.batch import Source
from fieldwise.data.readers.files import is_in_memory, open_source
from fieldwise.data.readers.frames import is_table, make_default_names
from fieldwise.data.spec import DataSpec
from fieldwise.errors import DataError, FieldwiseError, ModelFileError, rename_parameters
from fieldwise.estimators.arguments import FitArguments, match_validation_arguments
from fieldwise.estimators.input_columns import (
    COLUMNS_KEY,
    compute_column_importances,
    count_input_columns,
    list_input_columns,
)
from fieldwise.estimators.parameters import CommonParameters
from fieldwise.estimators.restored_parameters import restore_parameters
from fieldwise.estimators.scores import replace_weight_columns
from fieldwise.estimators.source_file import compute_version, identify_file, save_update
from fieldwise.locations.paths import PathOrUrl, is_path, parse_location
from fieldwise.model.model import Model, load
from fieldwise.progress import open_observer
from fieldwise.training.base.observer import attach_callbacks
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings
from fieldwise.training.update import update

# The parameters of `fieldwise.fit` and its options that an estimator has in another form.
ESTIMATOR_NAMES = {
    "label": "y",
    "seed": "random_state",
    "task='regression'": "FFMRegressor",
    "threads": "n_jobs",
    "threshold": "y > threshold",
    "valid": "X_val",
    "weight": "sample_weight",
}


class BaseFFM(CommonParameters):
    """A subclass sets `_task`, and defines `fit`, `partial_fit` and its prediction methods."""

    _first_fit_parameters: Mapping[str, str] = {}  # The result of `_describe_first_fit`.
    _source_path: str | None = None  # The file that `load` read.
    _versions: set[int]  # With a `_source_path`: of that file's model, and of each update of it.

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @property
    def feature_importances_(self) -> Float64Array:
        """The importance of each input column. The values sum to 1, unless the model is constant.

        It is proportional to the root mean square change of the score if that column is shuffled,
        so it includes the column's pairs and crosses. Each access estimates it from the weights
        and the frequencies of the values, with the columns taken to be independent.
        """
        check_is_fitted(self)
        return compute_column_importances(self.model_)

    # Persistence.

    def __getstate__(self) -> dict[str, Any]:
        """A fitted estimator omits its callbacks, so that its pickle needs none of their code."""
        state: dict[str, Any] = super().__getstate__()
        return state | {"callbacks": None} if self.__sklearn_is_fitted__() else state

    def save(self, path: PathOrUrl | IO[bytes]) -> None:
        """Write the fitted model to one file, which `fieldwise.load` and the command also read.

        After `load` and `partial_fit`, it refuses to overwrite another update of the same file.

        Parameters
        ----------
        path : str, path-like or binary file object
            A path or a URL is written atomically.

        Examples
        --------
        >>> import io
        >>> import fieldwise
        >>> X, y = {"site": ["news", "shop"] * 50}, [0, 1] * 50
        >>> file = io.BytesIO()
        >>> fieldwise.FFMClassifier().fit(X, y).save(file)
        >>> fieldwise.load(file.getvalue()).predict_one({"site": "shop"}) > 0.9
        True
        """
        check_is_fitted(self)
        if is_path(path) and identify_file(path) == self._source_path and len(self._versions) > 1:
            save_update(self.model_, parse_location(path), self._versions)
        else:
            self.model_.save(path)

    @classmethod
    def load(cls, path: PathOrUrl | IO[bytes] | bytes) -> Self:
        """Read a fitted estimator from a model file.

        Parameters
        ----------
        path : str, path-like, binary file object or bytes
            A model file with this estimator's task, from `save` or from the command.

        Returns
        -------
        estimator
            It has the parameters that trained the model, except `callbacks` and `device`.

        Examples
        --------
        >>> from fieldwise import FFMClassifier
        >>> X, y = {"site": ["news", "shop"] * 50}, [0, 1] * 50
        >>> content = FFMClassifier(n_factors=2).fit(X, y).model_.to_bytes()
        >>> FFMClassifier.load(content)
        FFMClassifier(n_factors=2)
        """
        model = load(path)
        if model.target.task != cls._task:
            origin = parse_location(path) if is_path(path) else "The file"
            raise ModelFileError(
                f"{origin} holds a {model.target.task} model, but {cls.__name__} expects a "
                f"{cls._task} model. Load it with the estimator for that task."
            )
        parameters = restore_parameters(model)
        estimator = cls()
        estimator.set_params(
            **{name: parameters[name] for name in parameters.keys() & estimator.get_params()}
        )
        estimator._first_fit_parameters = estimator._describe_first_fit()
        estimator._source_path = identify_file(path)
        estimator._versions = set()
        estimator._set_model(model)
        estimator._set_classes(labels=None)
        estimator._set_feature_names()
        return estimator

    # Training.

    @rename_parameters(ESTIMATOR_NAMES)
    def _fit(self, training: FitArguments, validation: FitArguments) -> Self:
        fitted_attributes = [name for name in vars(self) if name.endswith("_")]
        for name in fitted_attributes:
            delattr(self, name)
        training, validation = match_validation_arguments(training, validation)
        settings = self._build_settings()
        source = self._build_source(training, "X", reset=True)
        validation_source = None
        if validation.X is not None:
            validation_source = self._build_source(validation, "X_val", reset=False)
        with open_observer(self.verbose) as observer:
            spec = self._build_data_spec(training)
            observer = attach_callbacks(observer, self.callbacks)
            model = fit(source, spec, settings, validation_source, observer, items=training.items)
        _rename_target_columns(model, training)
        self._record_parameters(model)
        self._first_fit_parameters = self._describe_first_fit()
        self._source_path = None
        self._set_model(model)
        has_only_inputs = not isinstance(training.y, str) and training.items is None
        if has_only_inputs and hasattr(self, "n_features_in_"):
            self._record_input_columns(training.X)
        else:
            self._set_feature_names()
        if training.classes is not None:
            self._set_classes(training.classes)
        elif training.y is not None:
            self._set_classes(training.find_labels(source))
        return self

    @rename_parameters(ESTIMATOR_NAMES)
    def _partial_fit(self, training: FitArguments) -> Self:
        if not self.__sklearn_is_fitted__():
            return self._fit(training, validation=FitArguments())
        model = self._update_model(training)
        model.training = model.training | {
            key: value for key, value in self.model_.training.items() if key == COLUMNS_KEY
        }
        self._record_parameters(model)
        self._set_model(model)
        if not model.encoder.is_tabular:  # Sparse text may have brought larger feature ids.
            self._set_feature_names()
        return self

    def _update_model(self, training: FitArguments) -> Model:
        source = self._build_source(training, "X", reset=False)
        target = self.model_.target
        spec, settings = self._build_update_options(training)
        with open_observer(self.verbose) as observer:
            observer = attach_callbacks(observer, self.callbacks, self.model_.training)
            initial_model = replace_weight_columns(self.model_)
            model = update(
                initial_model, source, spec, settings, observer=observer, items=training.items
            )
        model.training = model.training | observer.summarize_steps()
        model.target = replace(target, shift=model.target.shift)
        return model

    def _build_update_options(self, training: FitArguments) -> tuple[DataSpec, Settings]:
        unchanged = {
            name
            for name, text in self._describe_first_fit().items()
            if text == self._first_fit_parameters.get(name, text)
        }
        settings = self._build_settings(omitted=unchanged)
        if settings.max_epochs not in (None, 1) and not self.model_.target.item_columns:
            raise FieldwiseError(
                f"`max_epochs` was changed to {self.max_epochs}, but partial_fit trains for one "
                "epoch. Set it to 1, and call partial_fit once for each epoch."
            )
        return self._build_data_spec(training, omitted=unchanged), settings

    # Fitted attributes.

    def _record_input_columns(self, X: Any) -> None:
        """Store in `model_` the columns that scikit-learn found in X, if its own differ."""
        names = list(getattr(self, "feature_names_in_", ()))
        if not is_table(X):
            names = make_default_names(self.n_features_in_)
        if names and list_input_columns(self.model_) not in (None, names):
            self.model_.training[COLUMNS_KEY] = names
        elif count_input_columns(self.model_) != self.n_features_in_:
            self._set_feature_names()

    def _set_feature_names(self) -> None:
        """Describe the input columns of `model_`, as scikit-learn does those of an `X`."""
        self.n_features_in_: int = count_input_columns(self.model_)
        self.__dict__.pop("feature_names_in_", None)
        names = list_input_columns(self.model_)
        if names is not None and names != make_default_names(len(names)):
            self.feature_names_in_ = np.array(names, object)

    def _set_model(self, model: Model) -> None:
        self.model_ = model
        if self._source_path is not None:
            self._versions.add(compute_version(model))
        self.history_ = model.training.get("history", [])
        self.n_iter_ = len(self.history_)

    def _set_classes(self, labels: Any) -> None:
        """A hook for classifiers. `labels` are the training labels, or None if not in memory."""

    # Input.

    def _open_scored_input(self, X: Any) -> Source:
        check_is_fitted(self)
        return open_source(self._validate_input(X, reset=False), name="X")

    def _compute_scores(self, X: Any) -> Float64Array:
        source = self._open_scored_input(X)
        return self.model_.decision_function(source, self.n_jobs)

    def _build_source(self, arguments: FitArguments, name: str, reset: bool) -> Source:
        if arguments.y is None and self.__sklearn_tags__().target_tags.required:
            raise DataError(
                f"{type(self).__name__} requires y to be passed, but the target y is None. "
                "Pass the labels, or the name of their column."
            )
        return replace(arguments, X=self._validate_input(arguments.X, reset)).open_source(name)

    def _validate_input(self, X: Any, reset: bool) -> Any:
        """Return X as a table, an array or a CSR matrix. Paths and streams are unchanged.

        With `reset`, record its column count and names. Otherwise, check the column count, except
        for a table, whose columns are matched by name.
        """
        if not is_in_memory(X):
            return X
        if not is_table(X):
            if isinstance(X, (list, tuple)):
                X = np.array(X, object)  # Keeps the type of each cell.
            X = check_array(
                X, accept_sparse="csr", dtype=None, ensure_all_finite=False, estimator=self
            )
        if reset and hasattr(X, "shape"):
            validate_data(self, X, skip_check_array=True)
        elif not is_table(X) and not self._accepts_width(X.shape[1]):
            raise DataError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Give the columns that it was fitted on."
            )
        return X

    def _accepts_width(self, width: int) -> bool:
        """A model of sparse text has feature ids, and so no width."""
        if not self.__sklearn_is_fitted__():
            return width == getattr(self, "n_features_in_", width)
        encoder = self.model_.encoder
        has_width = encoder.is_tabular or getattr(encoder, "matrix_width", None)
        return not has_width or width in (self.n_features_in_, len(encoder.training_columns))


def _rename_target_columns(model: Model, training: FitArguments) -> None:
    """Replace placeholders such as `<y>` with column names that a data file can have."""
    target = replace(model.target, weight=None)
    if target.impressions and not isinstance(training.impressions, str):
        target = replace(target, impressions="impressions")
    if not isinstance(training.y, str):
        name = getattr(training.y, "name", None)
        is_usable = isinstance(name, str) and name not in ("", *model.encoder.training_columns)
        target = replace(target, column=str(name) if is_usable else "label")
        model.encoder = model.encoder.with_label_column(target.column)
    model.target = target
