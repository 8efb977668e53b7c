"""`FFMClassifier`, the estimator for two classes and for click counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fieldwise.arrays import Float64Array
from fieldwise.data.base.cells import ListCells, format_cell
from fieldwise.data.encoding.target import find_distinct_labels, normalize_label, normalize_labels
from fieldwise.data.readers.frames import read_column_slice
from fieldwise.data.spec import DataSpec
from fieldwise.errors import DataError
from fieldwise.estimators.arguments import FitArguments
from fieldwise.estimators.base import BaseFFM
from fieldwise.estimators.class_weights import reweight_classes
from fieldwise.estimators.docstrings import expand_docstring
from fieldwise.estimators.parameters import RowParameters
from fieldwise.estimators.scores import score_classifier
from fieldwise.losses import LOGISTIC
from fieldwise.model.model import Model
from fieldwise.training.preparation.class_ratio import get_class_weight
from fieldwise.training.settings import ClassWeight, Settings


@expand_docstring
@dataclass(kw_only=True, repr=False, eq=False)
class FFMClassifier(ClassifierMixin, BaseFFM, RowParameters):
    """A field-aware factorization machine for two classes.

    A setting that is None is chosen from the data.

    Parameters
    ----------
    $common_parameters
    $row_parameters
    pos_label : label, optional
        The class whose probability `model_` predicts. `classes_` stays sorted.
    negative_rate : float, default=1.0
        The fraction of negative rows that downsampling kept in the training data.
    class_weight : dict or "balanced", optional
        A factor for the sample weights of each class, which is 1 for a class that the dict omits.
        "balanced" gives both classes the same total weight. With `impressions`, 1 is the class of
        the clicks and 0 that of the rest. The predicted probabilities include these weights.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        The labels, sorted.
    $attributes

    Examples
    --------
    >>> from fieldwise import FFMClassifier
    >>> X = {"site": ["news", "shop"] * 50, "device": ["phone"] * 50 + ["laptop"] * 50}
    >>> classifier = FFMClassifier().fit(X, ["no", "yes"] * 50)
    >>> classifier.predict([{"site": "shop", "device": "phone"}]).tolist()
    ['yes']
    >>> classifier.feature_names_in_[classifier.feature_importances_.argmax()]
    'site'
    """

    __module__ = "fieldwise.estimators"
    _task = LOGISTIC.name
    # With metadata routing, `y` is meaningless without its impressions, so they need no request.
    __metadata_request__fit: ClassVar = {"impressions": True}
    __metadata_request__partial_fit: ClassVar = {"impressions": True}
    __metadata_request__score: ClassVar = {"impressions": True}

    class_weight: ClassWeight | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    @expand_docstring
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        *,
        sample_weight_val: Any = None,
        impressions: Any = None,
        impressions_val: Any = None,
    ) -> Self:
        """Train a new model.

        Parameters
        ----------
        $X
        y : array-like of shape (n_rows,) or str
            The labels, or the name of their column. With `impressions`, the numbers of clicks.
        $sample_weight
        $validation
        impressions : array-like of shape (n_rows,), float or str, optional
            The number of impressions that each row stands for, or the name of that column.
        impressions_val : array-like, float or str, optional
            The same for the validation rows.

        $returns_self

        Examples
        --------
        >>> from fieldwise import FFMClassifier
        >>> X = {"site": ["news", "shop"] * 20, "clicks": [10, 40] * 20, "views": [100] * 40}
        >>> classifier = FFMClassifier().fit(X, "clicks", impressions="views")
        >>> classifier.predict_proba([{"site": "shop"}]).round(1).tolist()
        [[0.6, 0.4]]
        """
        return self._fit(
            training=FitArguments(X, y, sample_weight, impressions),
            validation=FitArguments(X_val, y_val, sample_weight_val, impressions_val),
        )

    @expand_docstring
    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        impressions: Any = None,
    ) -> Self:
        """Train for one epoch on new rows, which may have unseen values.

        The first call is equivalent to `fit`. A later one applies a parameter that `set_params`
        has changed, or raises an error.

        Parameters
        ----------
        $X
        y : array-like of shape (n_rows,) or str
            As in `fit`.
        classes : array-like of shape (2,), optional
            Both labels. The first call needs them if `y` lacks one.
        $sample_weight
        impressions : array-like of shape (n_rows,), float or str, optional
            As in `fit`.

        $returns_self

        Examples
        --------
        >>> from fieldwise import FFMClassifier
        >>> classifier = FFMClassifier().fit({"site": ["news", "shop"] * 50}, [0, 1] * 50)
        >>> classifier.partial_fit({"site": ["blog"] * 50}, [1] * 50).model_.training["updates"]
        1
        """
        if classes is not None:
            classes = np.unique(classes)
            if hasattr(self, "classes_") and not np.array_equal(classes, self.classes_):
                raise DataError(
                    f"classes is {classes}, but the model has {self.classes_}. Omit classes."
                )
        return self._partial_fit(FitArguments(X, y, sample_weight, impressions, classes=classes))

    @expand_docstring
    def decision_function(self, X: Any) -> Float64Array:
        """Return the logit of `classes_[1]` for each row.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> from fieldwise import FFMClassifier
        >>> classifier = FFMClassifier().fit({"site": ["news", "shop"] * 50}, [0, 1] * 50)
        >>> (classifier.decision_function({"site": ["news", "shop"]}) > 0).tolist()
        [False, True]
        """
        scores = self._compute_scores(X)
        return -scores if self._classes_reversed else scores

    @expand_docstring
    def predict_proba(self, X: Any) -> Float64Array:
        """Return the probabilities of `classes_` for each row.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows, 2)

        Examples
        --------
        >>> from fieldwise import FFMClassifier
        >>> classifier = FFMClassifier().fit({"site": ["news", "shop"] * 50}, [0, 1] * 50)
        >>> classifier.predict_proba({"site": ["shop"]}).round().tolist()
        [[0.0, 1.0]]
        """
        probabilities = LOGISTIC.link.apply_inverse(self.decision_function(X))
        return np.column_stack([1 - probabilities, probabilities])

    @expand_docstring
    def predict(self, X: Any) -> NDArray[Any]:
        """Return the more probable class of each row.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> from fieldwise import FFMClassifier
        >>> classifier = FFMClassifier().fit({"site": ["news", "shop"] * 50}, ["no", "yes"] * 50)
        >>> classifier.predict({"site": ["shop", "news"]}).tolist()
        ['yes', 'no']
        """
        class_indices = (self.decision_function(X) > 0).astype(np.intp)
        return self.classes_[class_indices]

    @expand_docstring
    def score(self, X: Any, y: Any, sample_weight: Any = None, *, impressions: Any = None) -> float:
        """Return the accuracy, or for click counts the fraction of log loss that is explained.

        That fraction is the D² of `sklearn.metrics.d2_log_loss_score` over all impressions: 0 for
        always predicting their click rate, and at most 1.

        Parameters
        ----------
        $X
        y : array-like of shape (n_rows,) or str
            As in `fit`.
        $sample_weight
        impressions : array-like of shape (n_rows,), float or str, optional
            As in `fit`. By default, the column of that name in training, if `X` has it.

        Returns
        -------
        float

        Examples
        --------
        >>> from fieldwise import FFMClassifier
        >>> X, y = {"site": ["news", "shop"] * 50}, [0, 1] * 50
        >>> FFMClassifier().fit(X, y).score(X, y)
        1.0
        """
        check_is_fitted(self)
        has_counts = impressions is not None or self.model_.target.impressions
        if not (has_counts or isinstance(y, str) or isinstance(sample_weight, str)):
            return super().score(X, y, sample_weight)
        arguments = FitArguments(X, y, sample_weight, impressions)
        source = self._build_source(arguments, "X", reset=False)
        return score_classifier(self.model_, source, arguments.columns, self.n_jobs)

    def _build_update_options(self, training: FitArguments) -> tuple[DataSpec, Settings]:
        spec, settings = super()._build_update_options(training)
        if self.class_weight is None:
            return spec, settings
        return spec, replace(settings, class_weight=get_class_weight(self.model_) or {})

    def _update_model(self, training: FitArguments) -> Model:
        model = super()._update_model(training)
        reweight_classes(model, self.class_weight, self.model_.training)
        return model

    def _set_classes(self, labels: Any) -> None:
        target = self.model_.target
        if labels is None or target.impressions:
            negative, positive = target.classes
            dtype = None if type(negative) is type(positive) else object
            classes = np.array(target.classes, dtype)
        else:
            classes = _find_original_labels(target.classes, labels)
            negative, positive = map(_convert_label_to_json, classes.tolist())
            self.model_.target = replace(target, classes=(negative, positive))
        # scikit-learn's metrics assume that `classes_` is sorted. The model's order is (negative,
        # positive), which can differ: "Yes" sorts before "no".
        is_comparable = isinstance(classes[0], str) == isinstance(classes[1], str)
        self._classes_reversed = bool(is_comparable and classes[1] < classes[0])
        self.classes_ = classes[::-1].copy() if self._classes_reversed else classes


def _find_original_labels(classes: Sequence[Any], labels: Any) -> NDArray[Any]:
    """Return the first element of `labels` in each class, with its original spelling and dtype."""
    cells = read_column_slice(labels, 0, len(labels))
    assert not isinstance(cells, ListCells)  # Training has already rejected lists.
    distinct_labels, codes = find_distinct_labels(cells)
    normalized_labels = list(map(normalize_label, distinct_labels))
    class_codes = map(normalized_labels.index, normalize_labels(classes))
    first_rows = [int(np.argmax(codes == code)) for code in class_codes]
    return np.asarray(labels)[first_rows]


def _convert_label_to_json(label: Any) -> str | int | float:
    return label if isinstance(label, (str, int, float)) else format_cell(label)
