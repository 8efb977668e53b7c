"""The parts of docstrings that the estimators share. A line such as `$X` stands for one entry."""

import inspect
from collections.abc import Callable
from string import Template
from typing import Any, TypeVar

Documented = TypeVar("Documented", bound=Callable[..., Any])

_ENTRIES = {
    "common_parameters": """
        n_factors : int, optional
            The length of each feature's vector for each field.
        solver : {"auto", "sgd", "bayes"}, default="auto"
            "bayes" is the Gibbs sampler, which "auto" selects if the data is small.
        family : {"ffm", "fm", "poly2", "linear"}, default="ffm"
            The form of the pair terms. The others are baselines.
        max_epochs : int, optional
            The maximum number of epochs of `fit`.
        learning_rate : float, optional
            The step size of SGD. Setting it selects that solver.
        l2 : float, optional
            The penalty on the factors in SGD. Setting it selects that solver.
        effort : float, default=1.0
            Scales the work of the sampler, and of the search for settings and crosses.
        fields : dict of str to list, optional
            The columns to pool into each field. Every other column is its own field.
        columns : dict, optional
            A column's role, such as "category", "number", "date", "list", "vector" or "ignore".
        crosses : "auto", None or list of tuple, default="auto"
            The columns whose combinations each get a field. "auto" selects them by validation.
        min_count : int, optional
            The values of a column that occur fewer times share one fallback feature.
        max_memory : int, optional
            Bytes for the weights during training. The rarest values are merged to fit.
        validation_fraction : float, default=0.1
            The fraction of rows to use for validation if `X_val` is None.
        time_column : str, optional
            Validate on the latest rows by this column, instead of on random rows.
        patience : int, optional
            The number of epochs without improvement after which SGD stops.
        callbacks : list of callable, optional
            Each is called after an epoch, with a dict of `step`, `epoch`, `seconds` and the
            metrics. If one returns True, training stops. An exception propagates to the caller.
        random_state : int, RandomState or None, default=0
            The seed. The same seed gives the same model on any number of threads.
        n_jobs : int, optional
            The number of threads. By default, the cores that the process may use.
        verbose : bool, optional
            Whether to show progress. By default, only on a terminal.
    """,
    "row_parameters": """
        weight_kind : {"auto", "counts", "importance"}, default="auto"
            Whether sample weights count events or express importance. "auto" tells from the rows.
        keep_copies : bool, default=False
            Whether to train on rows that look like copies of other rows.
        device : str, default="cpu"
            "cuda" runs the gradient steps on a GPU, and requires the torch extra.
    """,
    "attributes": """
        model_ : fieldwise.Model
            The fitted model. Its `training` records the settings that were chosen from the data.
        history_ : list of dict
            Each epoch's number, duration and metrics.
        n_iter_ : int
            The length of `history_`.
        n_features_in_ : int
            The number of input columns.
        feature_names_in_ : ndarray of shape (n_columns,)
            Their names. It is absent if they have none.
        feature_importances_ : ndarray of shape (n_columns,)
            The importance of each input column, including its pairs and crosses.
    """,
    "X": """
        X : frame, array, sparse matrix, dict of columns, list of dicts, path or stream
            Raw columns. Those of a table are matched by name.
    """,
    "sample_weight": """
        sample_weight : array-like of shape (n_rows,), float or str, optional
            The weight of each row, or the name of that column of `X`.
    """,
    "validation": """
        X_val : same types as `X`, optional
            Validation rows, which are never learned from.
        y_val : array-like or str, optional
            Their labels. If `y` names a column, it defaults to that name.
        sample_weight_val : array-like, float or str, optional
            Their weights.
    """,
    "returns_self": """
        Returns
        -------
        self
            The fitted estimator.
    """,
}
_CLEAN_ENTRIES = {name: inspect.cleandoc(text) for name, text in _ENTRIES.items()}


def expand_docstring(documented: Documented) -> Documented:
    """Replace each `$name` in the docstring of a class or a function with its entry."""
    template = inspect.cleandoc(documented.__doc__ or "")  # None under `python -OO`.
    documented.__doc__ = Template(template).substitute(_CLEAN_ENTRIES)
    return documented
