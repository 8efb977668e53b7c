"""A synthetic click log in which some pairs of fields interact, each with its own factors.

The values of field f are ranked by frequency. For a row whose value in field f has rank r_f,

    linear = sum over fields f of  weights_f[r_f]
    interaction = sum over planted pairs (f, g) of  dot(left_factors[r_f], right_factors[r_g])
    logit = BASE_LOGIT + TERM_STD * (standardize(linear) + standardize(interaction))

A list column contributes the mean over its values.
"""

from typing import IO, NamedTuple

import numpy as np
import polars as pl

from fieldwise.arrays import Float64Array, Int64Array
from fieldwise.losses import LOGISTIC

DEFAULT_FIELDS = 39  # As in the Criteo click logs.
DEFAULT_MAX_VOCABULARY = 300_000  # Large enough that most values of a field are rare.
MIN_VOCABULARY = 4  # Sizes are spaced geometrically from this to `largest`.
ZIPF_EXPONENT = 1.05  # Of each field's value frequencies: a long tail of rare values.
LIST_LENGTH = 3  # The number of values in each cell of a list column.
PAIRS_PER_FIELD = 2  # With many fields, most pairs then have no interaction.
PLANTED_FACTORS = 2  # The rank of each planted interaction.
STANDARDIZATION_ROWS = 20_000  # The sample that estimates each term's mean and variance.
TERM_STD = 0.8  # In logits. The linear and the interaction term have equal variance.
MIN_TERM_STD = 1e-9  # Prevents a division by zero: one field has no interaction term.
BASE_LOGIT = -1.3  # Makes about a quarter of the rows positive.
MAX_STABLE_VOCABULARY = 100  # Fields this small, such as a device type, never replace ids.


class PlantedPair(NamedTuple):
    """Two fields that interact. The factors have shape (vocabulary size, PLANTED_FACTORS)."""

    left_field: int
    right_field: int
    left_factors: Float64Array
    right_factors: Float64Array


def _format_column_name(field: int) -> str:
    return f"c{field}"


class ClickLog:
    """An unbounded stream of labeled rows with categorical columns.

    Vocabulary sizes range from 4 to `largest`. There are twice as many planted pairs as fields,
    and no two pairs have factors in common.

    Parameters
    ----------
    fields : int
        The number of categorical columns.
    seed : int, default 0
        Determines the true model and the rows.
    largest : int
        The number of distinct ids in the largest column.
    lists : int, default 0
        The number of leading columns that have three ids in a cell.

    Examples
    --------
    >>> from fieldwise.datasets import ClickLog
    >>> log = ClickLog(fields=3, largest=50)
    >>> monday = log.sample(100)
    >>> log.next_day()
    >>> tuesday = log.sample(100)
    """

    def __init__(
        self,
        fields: int = DEFAULT_FIELDS,
        seed: int = 0,
        largest: int = DEFAULT_MAX_VOCABULARY,
        lists: int = 0,
    ) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._n_list_fields = lists
        sizes = rng.permutation(np.geomspace(MIN_VOCABULARY, largest, fields).astype(np.int64))
        self.vocabulary_sizes = sizes
        # These three have an array for each field, indexed by rank.
        self._cumulative_frequencies = [
            np.cumsum(np.arange(1.0, size + 1) ** -ZIPF_EXPONENT) for size in sizes
        ]
        self._ids = [rng.permutation(size) for size in sizes]
        self._linear_weights = [rng.standard_normal((size,)) for size in sizes]

        n_pairs = PAIRS_PER_FIELD * fields if fields > 1 else 0
        field_pairs = [rng.choice(fields, 2, replace=False) for _ in range(n_pairs)]
        self._pairs = [
            PlantedPair(
                left_field=f,
                right_field=g,
                left_factors=rng.standard_normal((sizes[f], PLANTED_FACTORS)),
                right_factors=rng.standard_normal((sizes[g], PLANTED_FACTORS)),
            )
            for f, g in field_pairs
        ]
        terms = self._compute_terms(self._sample_ranks(STANDARDIZATION_ROWS))
        self._term_means = terms.mean(axis=1)
        self._term_scales = TERM_STD / np.maximum(terms.std(axis=1), MIN_TERM_STD)

    def _sample_ranks(self, n_rows: int) -> list[Int64Array]:
        """Return, for each field, ranks of shape (n_rows, values in a cell)."""
        ranks = []
        for f, cumulative in enumerate(self._cumulative_frequencies):
            shape = n_rows, LIST_LENGTH if f < self._n_list_fields else 1
            ranks.append(np.searchsorted(cumulative, self._rng.random(shape) * cumulative[-1]))
        return ranks

    def _compute_terms(self, ranks: list[Int64Array]) -> Float64Array:
        """Return the linear and the interaction term, in an array of shape (2, n_rows)."""
        terms = np.zeros((2, len(ranks[0])))
        linear, interaction = terms
        for weights, field_ranks in zip(self._linear_weights, ranks, strict=True):
            linear += weights[field_ranks].mean(axis=1)
        for f, g, left_factors, right_factors in self._pairs:
            products = np.einsum("rak,rbk->r", left_factors[ranks[f]], right_factors[ranks[g]])
            interaction += products / ranks[f].shape[1] / ranks[g].shape[1]
        return terms

    def next_day(self, drift: float = 0.01, turnover: float = 0.02) -> None:
        """Change the true model, as a day would.

        Parameters
        ----------
        drift : float, default 0.01
            The fraction of each parameter's variance that is resampled.
        turnover : float, default 0.02
            The fraction of the ids in a large column that new ids replace.

        Examples
        --------
        >>> from fieldwise.datasets import ClickLog
        >>> log = ClickLog(fields=2, largest=200)
        >>> log.next_day(turnover=0.5)
        >>> log.sample(100)["c1"].max() >= 200
        True
        """
        field_parameters = list(enumerate(self._linear_weights))
        for f, g, left_factors, right_factors in self._pairs:
            field_parameters += [(f, left_factors), (g, right_factors)]
        replacement_masks = [
            self._rng.random(size) < (turnover if size > MAX_STABLE_VOCABULARY else 0)
            for size in self.vocabulary_sizes
        ]
        for f, parameters in field_parameters:
            noise = self._rng.standard_normal(parameters.shape)
            parameters[:] = np.sqrt(1 - drift) * parameters + np.sqrt(drift) * noise
            parameters[replacement_masks[f]] = noise[replacement_masks[f]]
        for ids, is_replaced in zip(self._ids, replacement_masks, strict=True):
            ids[is_replaced] = ids.max() + 1 + np.arange(np.count_nonzero(is_replaced))

    def sample(self, rows: int) -> pl.DataFrame:
        """Return the next rows as a Polars frame: `label`, then ids in `c0`, `c1`, and so on.

        Parameters
        ----------
        rows : int
            The number of rows.

        Examples
        --------
        >>> from fieldwise.datasets import ClickLog
        >>> ClickLog(fields=2, largest=10).sample(5).columns
        ['label', 'c0', 'c1']
        """
        ranks = self._sample_ranks(rows)
        centered_terms = self._compute_terms(ranks) - self._term_means[:, None]
        logits = self._term_scales @ centered_terms + BASE_LOGIT
        labels = self._rng.random(rows) < LOGISTIC.link.apply_inverse(logits)
        columns = [pl.Series("label", labels, pl.Int8)]
        for f, (ids, field_ranks) in enumerate(zip(self._ids, ranks, strict=True)):
            name = _format_column_name(f)
            if f < self._n_list_fields:
                columns.append(pl.Series(name, ids[field_ranks].astype(np.int32)).arr.to_list())
            else:
                columns.append(pl.Series(name, ids[field_ranks[:, 0]].astype(np.int32)))
        return pl.DataFrame(columns)


def make_clicks(
    rows: int,
    fields: int = DEFAULT_FIELDS,
    seed: int = 0,
    largest: int = DEFAULT_MAX_VOCABULARY,
    lists: int = 0,
) -> pl.DataFrame:
    """Return the first rows of a `ClickLog`, as a Polars frame.

    Parameters
    ----------
    rows : int
        The number of rows.
    fields : int
        The number of categorical columns.
    seed : int, default 0
        Determines the true model and the rows.
    largest : int
        The number of distinct ids in the largest column.
    lists : int, default 0
        The number of leading columns that have three ids in a cell.

    Examples
    --------
    >>> from fieldwise.datasets import make_clicks
    >>> make_clicks(100, fields=3, largest=50).shape
    (100, 4)
    """
    return ClickLog(fields=fields, seed=seed, largest=largest, lists=lists).sample(rows)


class LibffmWriter:
    """Writes a log's rows as libffm text, with consecutive feature indices, as libffm needs.

    Parameters
    ----------
    log : ClickLog
        The log whose rows will be written.

    Examples
    --------
    >>> from fieldwise.datasets import ClickLog, LibffmWriter
    >>> log = ClickLog(fields=2, largest=10)
    >>> writer = LibffmWriter(log)
    >>> for name in "train.ffm", "test.ffm":  # One writer gives both the same indices.
    ...     with open(name, "wb") as file:
    ...         writer.write(log.sample(100), file)
    """

    UNASSIGNED = -1  # The feature index of an id that has not been written yet.

    def __init__(self, log: ClickLog) -> None:
        self._features_by_id = [np.full(size, self.UNASSIGNED) for size in log.vocabulary_sizes]
        self.n_features = 0

    def write(self, rows: pl.DataFrame, file: IO[bytes]) -> None:
        """Write a line for each row. An id gets the next free index when it first occurs.

        Parameters
        ----------
        rows : Polars frame
            A result of the log's `sample`.
        file : binary file object
            The output.

        Examples
        --------
        >>> import io
        >>> from fieldwise.datasets import ClickLog, LibffmWriter
        >>> log, file = ClickLog(fields=2, largest=10), io.BytesIO()
        >>> LibffmWriter(log).write(log.sample(1), file)
        >>> file.getvalue().split()[1:]
        [b'0:0:1', b'1:1:1']
        """
        entry_columns = []
        for f, features_by_id in enumerate(self._features_by_id):
            ids = rows[_format_column_name(f)].explode().to_numpy().reshape(len(rows), -1)
            new_ids = np.unique(ids[features_by_id[ids] == self.UNASSIGNED])
            features_by_id[new_ids] = self.n_features + np.arange(len(new_ids))
            self.n_features += len(new_ids)
            value = f"{1 / ids.shape[1]:.4g}"
            for index, features in enumerate(features_by_id[ids].T):
                entries = f"{f}:" + pl.lit(pl.Series(features)).cast(pl.String) + f":{value}"
                entry_columns.append(entries.alias(f"{f}.{index}"))
        rows.select("label", *entry_columns).write_csv(file, separator=" ", include_header=False)
