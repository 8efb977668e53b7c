"""`FFMRanker`, the estimator for logs of positives and for slates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fieldwise.arrays import Float64Array
from fieldwise.data.caching.source import open_scored_source
from fieldwise.data.readers.files import is_in_memory
from fieldwise.errors import FieldwiseError
from fieldwise.estimators.arguments import FitArguments
from fieldwise.estimators.base import BaseFFM
from fieldwise.estimators.docstrings import expand_docstring
from fieldwise.losses import RANKING
from fieldwise.training.evaluation import evaluate
from fieldwise.training.retrieval import evaluate_ranking


@expand_docstring
@dataclass(kw_only=True, repr=False, eq=False)
class FFMRanker(BaseFFM):
    """A field-aware factorization machine that orders items. Give `item_columns` or `group`.

    A setting that is None is chosen from the data. `family`, `fields`, `crosses` and `patience`
    apply to slates only. For positives without `callbacks`, `history_` has one record in all.

    Parameters
    ----------
    $common_parameters
    item_columns : list of str, optional
        For a log of positives: the item's id, and then its other columns.
    context_id : str, optional
        For a log of positives: the id of a user or a session. By default, it is inferred.
    group : str, optional
        For labeled slates: the column whose rows are ranked against each other.

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> from fieldwise import FFMRanker
    >>> log = {"user": ["ann", "bob"] * 20, "item": ["tea", "jam"] * 20}
    >>> ranker = FFMRanker(item_columns=["item"], l2=0.1).fit(log)
    >>> ranker.recommend({"user": "bob"}, {"item": ["tea", "jam"]}, k=1)["item"].to_list()
    ['jam']
    """

    _task = RANKING.name

    item_columns: Sequence[str] | None = None
    context_id: str | None = None
    group: str | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        tags.target_tags.required = self.group is not None
        return tags

    @expand_docstring
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        *,
        sample_weight_val: Any = None,
        items: Any = None,
    ) -> Self:
        """Train a new model on positives or on slates.

        Parameters
        ----------
        $X
        y : array-like of shape (n_rows,) or str, optional
            For slates: 0/1 or graded labels, or the name of their column.
        $sample_weight
        $validation
        items : frame or path, optional
            For positives: a catalogue, which supplies the item columns that `X` lacks.

        $returns_self

        Examples
        --------
        >>> from fieldwise import FFMRanker
        >>> slates = {"query": [row // 2 for row in range(100)], "item": ["tea", "jam"] * 50}
        >>> ranker = FFMRanker(group="query").fit(slates, [0, 1] * 50)
        >>> ranker.score(slates, [0, 1] * 50)
        1.0
        """
        if self.item_columns is None and self.group is None:
            raise FieldwiseError(
                "There is neither `item_columns` nor `group`. Give `item_columns` for a log of "
                "positives, or `group` for labeled slates."
            )
        return self._fit(
            training=FitArguments(X, y, sample_weight, items=items),
            validation=FitArguments(X_val, y_val, sample_weight_val),
        )

    @expand_docstring
    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, items: Any = None
    ) -> Self:
        """Learn from newer rows, which may have new items. The first call is equivalent to `fit`.

        Parameters
        ----------
        $X
        y : array-like of shape (n_rows,) or str, optional
            As in `fit`.
        $sample_weight
        items : frame or path, optional
            For positives: the current catalogue.

        $returns_self

        Examples
        --------
        >>> from fieldwise import FFMRanker
        >>> log = {"user": ["ann", "bob"] * 20, "item": ["tea", "jam"] * 20}
        >>> ranker = FFMRanker(item_columns=["item"], l2=0.1).fit(log)
        >>> ranker.partial_fit({"user": ["ann"], "item": ["pie"]}).model_.training["rows"]
        41
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight, items=items)
        if isinstance(X, (list, tuple)) and not X:
            return self
        return self._partial_fit(FitArguments(X, y, sample_weight, items=items))

    @expand_docstring
    def predict(self, X: Any) -> Float64Array:
        """Return a score for each row. Only the order within one context or group matters.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> from fieldwise import FFMRanker
        >>> log = {"user": ["ann", "bob"] * 20, "item": ["tea", "jam"] * 20}
        >>> ranker = FFMRanker(item_columns=["item"], l2=0.1).fit(log)
        >>> int(ranker.predict({"user": ["bob", "bob"], "item": ["tea", "jam"]}).argmax())
        1
        """
        return self._compute_scores(X)

    def recommend(
        self, context: Any, items: Any, k: int = 10, exclude: Any = None, **options: Any
    ) -> Any:
        """Return the top `k` rows of `items`, best first.

        Parameters
        ----------
        context : dict, frame or path
            One context, or a row for each of several.
        items : frame, list of dicts, path or catalogue
            The items to rank.
        k : int, default=10
            The number of items for each context.
        exclude : list or table, optional
            The ids of the items to omit.
        **options
            The other arguments of `Model.recommend`.

        Returns
        -------
        frame
            The items with their `score`. It is a pandas frame if `items` is, and otherwise Polars.

        Examples
        --------
        >>> from fieldwise import FFMRanker
        >>> log = {"user": ["ann", "bob"] * 20, "item": ["tea", "jam"] * 20}
        >>> ranker = FFMRanker(item_columns=["item"], l2=0.1).fit(log)
        >>> ranker.recommend({"user": "ann"}, {"item": ["jam", "tea"]})["item"].to_list()
        ['tea', 'jam']
        """
        check_is_fitted(self)
        return self.model_.recommend(context, items, k, exclude, **options)

    @expand_docstring
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return NDCG@10: within each slate, or for positives, among all the items of `X`.

        Parameters
        ----------
        $X
        y : array-like of shape (n_rows,) or str, optional
            As in `fit`.
        $sample_weight

        Returns
        -------
        float

        Examples
        --------
        >>> from fieldwise import FFMRanker
        >>> log = {"user": ["ann", "bob"] * 20, "item": ["tea", "jam"] * 20}
        >>> FFMRanker(item_columns=["item"], l2=0.1).fit(log).score(log)
        1.0
        """
        check_is_fitted(self)
        if self.model_.target.item_columns:
            X = X if is_in_memory(X) else open_scored_source(X)  # It is the catalogue too.
            return float(evaluate_ranking(self.model_, X, items=X)[RANKING.primary_metric])
        arguments = FitArguments(X, y, sample_weight)
        source = self._build_source(arguments, "X", reset=False)
        label, weight, _ = arguments.columns
        metrics = evaluate(self.model_, source, label=label, weight=weight, n_jobs=self.n_jobs)
        return float(metrics[RANKING.primary_metric])
