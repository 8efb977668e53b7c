"""`FFMRegressor`, the estimator for numeric labels."""

from dataclasses import dataclass
from typing import Any, Self

from sklearn.base import RegressorMixin
from sklearn.metrics import d2_tweedie_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fieldwise.arrays import Float64Array
from fieldwise.estimators.arguments import FitArguments
from fieldwise.estimators.base import BaseFFM
from fieldwise.estimators.docstrings import expand_docstring
from fieldwise.estimators.parameters import RowParameters
from fieldwise.estimators.scores import read_labels_and_scores
from fieldwise.losses import DEFAULT_POWER, SQUARED, RegressionLossName


@expand_docstring
@dataclass(kw_only=True, repr=False, eq=False)
class FFMRegressor(RegressorMixin, BaseFFM, RowParameters):
    """A field-aware factorization machine for numeric labels, counts and amounts.

    A setting that is None is chosen from the data.

    Parameters
    ----------
    loss : {"squared", "poisson", "tweedie"}, default="squared"
        "poisson" is for counts, and "tweedie" for amounts with many zeros. Both have a log link,
        and need labels of zero or more.
    power : float, default=1.5
        Of the Tweedie loss: at least 1 and below 2.
    exposure : str, optional
        For those two losses: the column of `X` that multiplies the prediction, such as a duration.
        It is not a feature, and `predict` needs it too.
    $common_parameters
    $row_parameters
    pos_label : None
        Applies to `FFMClassifier` only. Another value is an error.
    negative_rate : float, default=1.0
        Applies to `FFMClassifier` only. Another value is an error.

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> from fieldwise import FFMRegressor
    >>> regressor = FFMRegressor().fit({"size": ["small", "large"] * 50}, [10, 30] * 50)
    >>> regressor.predict([{"size": "large"}]).round().tolist()
    [30.0]
    >>> X = {"road": ["quiet", "busy"] * 50, "days": [2] * 100}
    >>> regressor = FFMRegressor(loss="poisson", exposure="days").fit(X, [2, 8] * 50)
    >>> regressor.predict([{"road": "busy", "days": 1}]).round().tolist()
    [4.0]
    """

    __module__ = "fieldwise.estimators"
    _task = SQUARED.name

    loss: RegressionLossName = "squared"
    power: float = float(DEFAULT_POWER)
    exposure: str | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss != FFMRegressor.loss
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
    ) -> Self:
        """Train a new model.

        Parameters
        ----------
        $X
        y : array-like of shape (n_rows,) or str
            The labels, or the name of their column.
        $sample_weight
        $validation

        $returns_self

        Examples
        --------
        >>> from fieldwise import FFMRegressor
        >>> rows = {"size": ["small", "large"] * 50, "price": [10, 30] * 50}
        >>> FFMRegressor().fit(rows, "price").feature_names_in_.tolist()
        ['size']
        """
        return self._fit(
            training=FitArguments(X, y, sample_weight),
            validation=FitArguments(X_val, y_val, sample_weight_val),
        )

    @expand_docstring
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on new rows, which may have unseen values.

        The first call is equivalent to `fit`. A later one applies a parameter that `set_params`
        has changed, or raises an error.

        Parameters
        ----------
        $X
        y : array-like of shape (n_rows,) or str
            As in `fit`.
        $sample_weight

        $returns_self

        Examples
        --------
        >>> from fieldwise import FFMRegressor
        >>> regressor = FFMRegressor().fit({"size": ["small", "large"] * 50}, [10, 30] * 50)
        >>> regressor.partial_fit({"size": ["medium"] * 50}, [25] * 50).model_.training["updates"]
        1
        """
        return self._partial_fit(FitArguments(X, y, sample_weight))

    @expand_docstring
    def predict(self, X: Any) -> Float64Array:
        """Return the expected label of each row, for its exposure if the model has one.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> from fieldwise import FFMRegressor
        >>> regressor = FFMRegressor().fit({"size": ["small", "large"] * 50}, [10, 30] * 50)
        >>> regressor.predict({"size": ["large", "small"]}).round().tolist()
        [30.0, 10.0]
        """
        source = self._open_scored_input(X)
        return self.model_.predict(source, self.n_jobs)

    @expand_docstring
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², or for a Poisson or Tweedie loss `sklearn.metrics.d2_tweedie_score`.

        Parameters
        ----------
        $X
        y : array-like of shape (n_rows,) or str
            As in `fit`.
        $sample_weight

        Returns
        -------
        float

        Examples
        --------
        >>> from fieldwise import FFMRegressor
        >>> X, y = {"size": ["small", "large"] * 50}, [10, 30] * 50
        >>> round(FFMRegressor().fit(X, y).score(X, y), 2)
        1.0
        """
        check_is_fitted(self)
        loss = self.model_.target.loss
        if loss.power is None and not (isinstance(y, str) or isinstance(sample_weight, str)):
            return super().score(X, y, sample_weight)
        arguments = FitArguments(X, y, sample_weight)
        source = self._build_source(arguments, "X", reset=False)
        labels, scores, weights = read_labels_and_scores(
            self.model_, source, arguments.columns, self.n_jobs
        )
        if loss.power is None:
            return float(r2_score(labels, scores, sample_weight=weights))
        predictions = loss.link.apply_inverse(scores)
        return float(d2_tweedie_score(labels, predictions, sample_weight=weights, power=loss.power))
