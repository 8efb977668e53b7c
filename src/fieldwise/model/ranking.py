"""Find the exact top items for a context, without encoding a row for each (context, item) pair.

The raw score of a context c with an item a is

    s(c) + s(a) + dot(q(c), e(a))

s scores the entries of one side as a row of their own; only s(c) includes the bias. The query q and
the embedding e concatenate the pooled vectors (see `model.pooling`) of every pair of a context
field and an item field. The work that depends on both sides is therefore one matrix product.
A cross with members on both sides adds a correction (see `model.spanning_crosses`).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Unpack

import numpy as np

from fieldwise.arrays import Float32Array, Float64Array, Int64Array
from fieldwise.data.base.batch import Batch, make_unique_name
from fieldwise.data.encoding.rows import Rows
from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.data.readers.polars_frames import concat_frames
from fieldwise.errors import FieldwiseError, quote_value
from fieldwise.model.exclusions import Exclusions, IdIndex, SharedItems
from fieldwise.model.items.embeddings import ItemEmbeddings
from fieldwise.model.items.filters import FilterCompiler
from fieldwise.model.items.identity import find_distinct_items
from fieldwise.model.items.selection import (
    Selection,
    SelectionBuilder,
    SelectionOptions,
    build_shared_selection,
)
from fieldwise.model.items.similarity import ItemSimilarity
from fieldwise.model.partial_encoder import split_encoder
from fieldwise.model.pooling import compute_chunk_size
from fieldwise.model.scorer import Scorer
from fieldwise.model.spanning_crosses import SpanningCrosses
from fieldwise.model.top_k import check_k, select_top_k

MAX_CORRECTED_ITEMS = 10_000  # Their exported vectors take 400 MB.
MAX_CROSS_NAME_LENGTH = 200  # In error messages. It fits the names of six members.
CONTEXT_TABLE_NAME = "The table of contexts"  # In error messages.


@dataclass(frozen=True, slots=True, eq=False)
class RankedItems:
    """The top items of several contexts, sorted by context and rank."""

    contexts: Int64Array  # Row indices of the contexts.
    ranks: Int64Array  # From 1.
    items: Int64Array  # Row indices of `Catalogue.items`.
    scores: Float64Array  # Predictions, as in the `score` column of `recommend`.


class Catalogue:
    """Items with their precomputed embeddings for one model. `Model.catalogue` creates it.

    Threads may share a catalogue. It has one item for each id: the last row that has that id.

    Parameters
    ----------
    scorer : object
        The model's encoder, weights and target.
    items : frame, list of dict, path or Catalogue
        The items.
    item_id : str, optional
        The id column.

    Examples
    --------
    >>> import fieldwise
    >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
    >>> model = fieldwise.fit(clicks)
    >>> catalogue = model.catalogue([{"c1": 1}, {"c1": 2}, {"c1": 3}])
    >>> len(catalogue), catalogue.item_id
    (3, 'c1')
    """

    def __init__(self, scorer: Scorer, items: Any, item_id: str | None = None) -> None:
        if scorer.family.has_hashed_pairs:
            raise FieldwiseError(
                f"A {scorer.family.title} has a weight for each pair of values, so its score does "
                "not split into a context term and an item term. Train an ffm or fm model, or use "
                "predict."
            )
        self.scorer = scorer
        self.input_table: InMemoryTable
        self._given_item_id: str | None = item_id
        if isinstance(items, Catalogue):
            self.input_table = items.input_table
            self._given_item_id = item_id or items._given_item_id
        else:
            self.input_table = InMemoryTable(items, "The catalogue")
        target = scorer.target
        self.context_encoder, item_encoder = split_encoder(
            scorer.encoder, self.input_table, target.item_columns
        )
        # Rows of a log of positives have context columns, which say nothing about an item.
        context_columns = [*self.context_encoder.columns, target.context_id or ""]
        self.ids, self._source_rows, self._row_items = find_distinct_items(
            self.input_table,
            item_encoder,
            item_id=self._given_item_id or next(iter(target.item_columns), None),
            group=target.group,
            dropped_columns=list(filter(None, context_columns)) if target.item_columns else [],
        )
        self.items = self.ids.table
        self.item_id: str = self.ids.column
        self.item_columns = item_encoder.columns  # Those that the model reads.
        item_rows = item_encoder.encode(self.items)
        self._embeddings = ItemEmbeddings(scorer, self.context_encoder.fields, item_rows)
        self._compile_filter = FilterCompiler(
            self.items, item_encoder.encoder.transforms
        ).compile_filter
        self._spanning_crosses: SpanningCrosses | None = None
        if transform_indices := self.context_encoder.spanning_crosses:
            self._spanning_crosses = SpanningCrosses(scorer, transform_indices, item_rows)

    def __len__(self) -> int:
        return len(self._embeddings)

    def __repr__(self) -> str:
        return f"<Catalogue: {len(self):,} items, by {self.item_id!r}>"

    def records(self, rows: Any) -> list[dict[Any, Any]]:
        """Return items as dicts.

        Parameters
        ----------
        rows : sequence of int
            Row indices of the input, as `top` returns them.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> catalogue = model.catalogue([{"c1": 1}, {"c1": 2}, {"c1": 3}])
        >>> catalogue.records([2, 0])
        [{'c1': 3}, {'c1': 1}]
        """
        return self.items.take_records(self._row_items[np.asarray(rows, np.int64)])

    # Selecting items.

    def build_context_index(self, contexts: InMemoryTable, column: str | None = None) -> IdIndex:
        """Index `contexts` by `column`, the model's context id, or their first input column."""
        trained_id = self.scorer.target.context_id
        if not column and trained_id and contexts.first_batch.find_column(trained_id) is not None:
            column = trained_id
        encoder = self.context_encoder
        column = contexts.resolve_column_name(column or encoder.find_id_column(contexts))
        return IdIndex(contexts, column, numeric_keys=encoder.has_numeric_keys(column))

    def _index_one_context(
        self, context: Mapping[Any, Any], pairs: Batch, column: str | None
    ) -> IdIndex:
        """The order of a dict's keys is arbitrary, so the default `column` is one of `pairs`."""
        names = [name for name in context if pairs.find_column(str(name)) is not None]
        names = [name for name in names if name != self.item_id]
        if names and not column:
            context = {name: context[name] for name in names}
        return self.build_context_index(InMemoryTable([context], "The context"), column)

    def build_selection(
        self,
        contexts: InMemoryTable | Mapping[Any, Any],
        exclude: Any = None,
        context_id: str | None = None,
        **options: Unpack[SelectionOptions],
    ) -> Selection:
        """Convert the arguments of `Model.recommend`, for a table of contexts or for one."""
        if isinstance(contexts, Mapping):
            get_table = cache(partial(InMemoryTable, [contexts], "The context"))
            index_contexts = partial(self._index_one_context, contexts)
            builder = SelectionBuilder(self.ids, 1, get_table, index_contexts)
        else:
            builder = SelectionBuilder(
                self.ids,
                len(contexts),
                get_contexts=lambda: contexts,
                index_contexts=lambda _, column: self.build_context_index(contexts, column),
            )
        return builder.build_selection(self._compile_filter, exclude, context_id, **options)

    def _validate_k(self, k: int) -> int:
        """Return `k` as an int, capped at a value that selects every item."""
        check_k(k)
        return min(int(k), len(self) + 1)

    # Ranking.

    def _score_items(
        self, rows: Rows, queries: list[Float32Array], items: Int64Array | None
    ) -> Float32Array:
        """Return all terms but s(c), for `items` or for all items."""
        crosses = self._spanning_crosses
        if crosses is not None and items is not None:
            if not self._embeddings.should_gather(items, len(rows)):
                return self._score_items(rows, queries, None).take(items, axis=1)
            crosses = crosses.take(items)
        scores = self._embeddings.multiply_queries(queries, items)
        if crosses is not None:
            crosses.add_corrections(rows, scores)
        return scores

    def _rank_rows(self, rows: Rows, k: int, selection: Selection, start: int = 0) -> RankedItems:
        """Rank for the encoded contexts from `start`. s(c) does not affect the order."""
        items = selection.list_items(start, start + len(rows))
        context_scores, queries = self._embeddings.compute_queries(rows)
        item_scores = self._score_items(rows, queries, items)
        selection.mask_scores(item_scores, start, items)
        contexts, ranks, columns = select_top_k(item_scores, k)
        raw_scores = context_scores[contexts] + item_scores[contexts, columns]
        predictions = self.scorer.target.compute_predictions(raw_scores)
        top_items = columns if items is None else items[columns]
        return RankedItems(contexts + start, ranks, top_items, predictions)

    def top(
        self,
        context: Mapping[Any, Any],
        k: int = 10,
        exclude: Any = None,
        context_id: str | None = None,
        **options: Unpack[SelectionOptions],
    ) -> tuple[Int64Array, Float64Array]:
        """Return the top `k` items as row indices of the input, best first, and their predictions.

        Parameters
        ----------
        context : dict
            One context.
        k : int, default 10
            The length of each list.
        exclude : list or table, optional
            Item ids to omit, as in `Model.recommend`.
        context_id : str, optional
            The context column that a table of `exclude` or `candidates` refers to.
        **options
            `request_id`, `candidates`, `filter` and `exclude_columns`, as in `Model.recommend`.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> catalogue = model.catalogue([{"c1": 1}, {"c1": 2}, {"c1": 3}])
        >>> rows, predictions = catalogue.top({"c0": 1}, exclude=[1, 2])
        >>> rows.tolist()
        [2]
        """
        selection = self.build_selection(context, exclude, context_id, **options)
        rows = self.context_encoder.encode_record(context)
        ranked = self._rank_rows(rows, self._validate_k(k), selection)
        return self._source_rows[ranked.items], ranked.scores

    def rank(
        self, contexts: InMemoryTable, k: int, exclusions: Exclusions | Selection
    ) -> Iterator[RankedItems]:
        """Yield the top items for each chunk of `contexts`, in order, and at least one chunk."""
        selection = exclusions if isinstance(exclusions, Selection) else Selection([exclusions])
        rows = self.context_encoder.encode(contexts)
        k = self._validate_k(k)
        n_fields = max(rows.max_row_length, len(self._embeddings.context_fields))
        n_vectors = n_fields * len(self._embeddings.item_fields)
        query_floats = n_vectors * self.scorer.parameters.n_factors
        max_contexts, max_items = selection.limit_chunk(len(self))
        chunk_size = min(compute_chunk_size(max(max_items, query_floats)), max_contexts)
        for start in range(0, max(len(rows), 1), chunk_size):
            yield self._rank_rows(rows.take(slice(start, start + chunk_size)), k, selection, start)

    def iter_result_frames(
        self,
        contexts: Any,
        k: int = 10,
        exclude: Any = None,
        context_id: str | None = None,
        **options: Unpack[SelectionOptions],
    ) -> Iterator[Any]:
        """Yield the result of `recommend` for a table of contexts, one chunk at a time."""
        table = InMemoryTable(contexts, CONTEXT_TABLE_NAME)
        id_columns = [self.build_context_index(table, context_id).column]
        if request_id := options.get("request_id"):
            id_columns.insert(0, table.resolve_column_name(request_id))
        selection = self.build_selection(table, exclude, context_id, **options)
        for ranked in self.rank(table, k, selection):
            leading_columns = {
                "context" if table.has_entries else name: table.take_column(name, ranked.contexts)
                for name in id_columns
            }
            leading_columns[make_unique_name("rank", leading_columns)] = ranked.ranks
            yield self.items.take(ranked.items, leading_columns, score=ranked.scores)

    def recommend(
        self,
        context: Any,
        k: int = 10,
        exclude: Any = None,
        context_id: str | None = None,
        **options: Unpack[SelectionOptions],
    ) -> Any:
        """Return the result of `Model.recommend` for these items.

        Parameters
        ----------
        context : dict, frame or path
            One context as a dict, or a table of contexts.
        k : int, default 10
            The length of each list.
        exclude : list or table, optional
            Item ids to omit, as in `Model.recommend`.
        context_id : str, optional
            The context column that a table of `exclude` or `candidates` refers to.
        **options
            `request_id`, `candidates`, `filter` and `exclude_columns`, as in `Model.recommend`.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> catalogue = model.catalogue([{"c1": 1}, {"c1": 2}, {"c1": 3}])
        >>> catalogue.recommend(clicks.select("c0").head(2), k=1).columns
        ['c0', 'rank', 'c1', 'score']
        """
        if isinstance(context, Mapping):
            rows, predictions = self.top(context, k, exclude, context_id, **options)
            return self.items.take(self._row_items[rows], {}, score=predictions)
        frames = list(self.iter_result_frames(context, k, exclude, context_id, **options))
        if self.items.is_pandas:
            import pandas as pd

            return pd.concat(frames, ignore_index=True)
        return concat_frames(frames)

    # Similar items.

    @cached_property
    def _similarity(self) -> ItemSimilarity:
        return ItemSimilarity(self.scorer, self.context_encoder, self._embeddings)

    def rank_similar(
        self, item_ids: Sequence[Any], k: int, exclude: Any, candidates: Any, filter: Any
    ) -> Iterator[RankedItems]:
        """Yield the result of `find_similar` for each id, whose row is given as the context."""
        selection = build_shared_selection(
            self.ids, exclude, candidates, self._compile_filter(filter)
        )
        items = selection.list_items(0, 1)
        k = self._validate_k(k)
        for own_rows in [self.ids.require_rows(item_id) for item_id in item_ids]:
            similarities = self._similarity.compute_similarities(own_rows[-1:], items)
            selection.mask_scores(similarities, 0, items)
            similarities[SharedItems(own_rows).get_score_index(0, 1, items)] = -np.inf
            contexts, ranks, columns = select_top_k(similarities, k)
            scores = similarities[contexts, columns].astype(np.float64)
            top_items = columns if items is None else items[columns]
            yield RankedItems(contexts + own_rows[-1], ranks, top_items, scores)

    def iter_similar_frames(
        self, item_ids: Sequence[Any], k: int, exclude: Any, *, candidates: Any, filter: Any
    ) -> Iterator[Any]:
        """Yield `find_similar` of each id, after the columns `similar_to` and `rank`."""
        for ranked in self.rank_similar(item_ids, k, exclude, candidates, filter):
            query_ids = self.items.take_column(self.item_id, ranked.contexts)
            leading_columns = {"similar_to": query_ids, "rank": ranked.ranks}
            yield self.items.take(ranked.items, leading_columns, score=ranked.scores)

    def find_similar(
        self,
        item_id: Any,
        k: int = 10,
        exclude: Any = None,
        *,
        candidates: Any = None,
        filter: Any = None,
    ) -> Any:
        """Return the `k` other items that the model treats most like this one, best first.

        `score`, from -1 to 1, is the correlation of the two items' scores over contexts.

        Parameters
        ----------
        item_id : object
            The id of an item in the catalogue.
        k : int, default 10
            The length of the list.
        exclude : list, optional
            Item ids to omit.
        candidates : list, optional
            The only item ids to consider.
        filter : dict, optional
            As in `Model.recommend`.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> catalogue = model.catalogue([{"c1": 1}, {"c1": 2}, {"c1": 3}])
        >>> catalogue.find_similar(1, exclude=[2])["c1"].to_list()
        [3]
        """
        (ranked,) = self.rank_similar([item_id], k, exclude, candidates, filter)
        return self.items.take(ranked.items, {}, score=ranked.scores)

    # Exported vectors.

    def _count_correction_columns(self) -> int:
        """With a spanning cross, a context's vector holds its correction for every item."""
        if self._spanning_crosses is None:
            return 0
        if len(self) > MAX_CORRECTED_ITEMS:
            raise FieldwiseError(
                f"The cross {quote_value(self._spanning_crosses.names[0], MAX_CROSS_NAME_LENGTH)} "
                "combines context and item columns, so exact vectors need an element for each "
                f"item, and the limit is {MAX_CORRECTED_ITEMS:,} items. Use recommend, or train "
                "with `crosses=None`."
            )
        return len(self)

    def item_vectors(self) -> Float32Array:
        """Return a vector for each input row. Its dot product with a context's is their score.

        The score is that of `Model.decision_function`. Raise `FieldwiseError` if a cross of the
        model combines context and item columns, and there are over 10,000 items.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> catalogue = model.catalogue([{"c1": 1}, {"c1": 2}, {"c1": 3}])
        >>> len(catalogue.item_vectors())
        3
        """
        identity = np.eye(self._count_correction_columns(), len(self), dtype=np.float32)
        ones = np.ones(len(self), np.float32)  # Multiplies s(c).
        vectors = np.vstack([self._embeddings.to_matrix(), identity, ones])
        return np.ascontiguousarray(vectors.T[self._row_items])

    def context_vectors(self, contexts: Any) -> Float32Array:
        """Return a query for `item_vectors` for each context.

        Parameters
        ----------
        contexts : dict, frame or path
            One context as a dict, or a table of contexts.

        Examples
        --------
        >>> import fieldwise
        >>> clicks = fieldwise.datasets.make_clicks(200, fields=2, largest=10)
        >>> model = fieldwise.fit(clicks)
        >>> catalogue = model.catalogue([{"c1": 1}, {"c1": 2}, {"c1": 3}])
        >>> (catalogue.context_vectors({"c0": 1}) @ catalogue.item_vectors().T).shape
        (1, 3)
        """
        n_correction_columns = self._count_correction_columns()
        if isinstance(contexts, Mapping):
            rows = self.context_encoder.encode_record(contexts)
        else:
            rows = self.context_encoder.encode(InMemoryTable(contexts, CONTEXT_TABLE_NAME))
        context_scores, queries = self._embeddings.compute_queries(rows)
        corrections = np.zeros((len(rows), n_correction_columns), np.float32)
        if self._spanning_crosses is not None:
            self._spanning_crosses.add_corrections(rows, corrections)
        target = self.scorer.target
        # Every term is scaled, but the shift applies once, so it joins s(c).
        vectors = target.scale * np.column_stack([*queries, corrections, context_scores])
        vectors[:, -1] = target.compute_scores(context_scores)
        return vectors.astype(np.float32)
