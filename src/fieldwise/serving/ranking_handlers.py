"""The handlers of /recommend and /similar."""

from collections.abc import Set
from http import HTTPStatus
from itertools import chain, pairwise
from typing import Any

import numpy as np

from fieldwise.data.readers.in_memory_table import InMemoryTable
from fieldwise.errors import quote_value
from fieldwise.model.items.selection import SelectionOptions
from fieldwise.model.ranking import Catalogue
from fieldwise.model.top_k import DEFAULT_K
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.handlers import RecordObserver
from fieldwise.serving.loaded_model import LoadedModel
from fieldwise.serving.request_body import (
    CONTAINER_TYPES,
    JsonObject,
    RequestError,
    check_cell_nesting,
    check_required_columns,
    flatten_rows,
    get_rows,
    parse_body,
)

SHARED_KEYS = frozenset(["k", "exclude", "candidates", "filter", "items"])
RECOMMEND_KEYS = SHARED_KEYS | {
    "context",
    "contexts",
    "context_id",
    "request_id",
    "exclude_columns",
}
RECOMMEND_EXAMPLE = '{"context": {...}, "k": 10}'
SIMILAR_KEYS = SHARED_KEYS | {"item_id"}
SIMILAR_EXAMPLE = '{"item_id": 42, "k": 10}'
RESULTS_PER_ROW = 10  # A response has up to this many times --max-rows items: some megabytes.


def _get_k(request: JsonObject, max_k: int) -> int:
    k = request.get("k", DEFAULT_K)
    if type(k) is not int:
        raise RequestError(f"'k' must be an integer, not {quote_value(k)}.")
    if not 1 <= k <= max_k:
        raise RequestError(f"'k' must be from 1 to {max_k:,}, not {k}.")
    return k


def _get_item_ids(request: JsonObject, key: str, *, per_context: bool) -> list[Any] | None:
    """Return a list of ids or, if `per_context`, also one of lists of ids, or one of pairs."""
    values = request.get(key)
    if values is None:
        return None
    if type(values) is not list:  # In particular, a string must not be opened as a path.
        raise RequestError(f"'{key}' must be a list of item ids.")
    value_types = set(map(type, values))
    if value_types.isdisjoint(CONTAINER_TYPES):
        return values
    if value_types == {dict} and per_context:
        return values
    is_list_of_lists = value_types == {list} and per_context and "contexts" in request
    if is_list_of_lists and CONTAINER_TYPES.isdisjoint(map(type, chain.from_iterable(values))):
        return values
    raise RequestError(
        f"'{key}' must be a list of item ids, but it has a list or an object. With 'contexts', it "
        "may have one flat list of ids for each context."
    )


def _get_column_name(request: JsonObject, key: str) -> str | None:
    name = request.get(key)
    if name is not None and type(name) is not str:
        raise RequestError(f"'{key}' must be the name of a context column.")
    return name


def _get_selection_options(request: JsonObject) -> SelectionOptions:
    exclude_columns = request.get("exclude_columns")
    if exclude_columns is not None and (
        type(exclude_columns) is not list or any(type(name) is not str for name in exclude_columns)
    ):
        raise RequestError("'exclude_columns' must be a list of the names of context columns.")
    return SelectionOptions(
        request_id=_get_column_name(request, "request_id"),
        candidates=_get_item_ids(request, "candidates", per_context=True),
        filter=request.get("filter"),
        exclude_columns=exclude_columns,
    )


def _select_catalogue(
    loaded_model: LoadedModel, request: JsonObject, config: ServerConfig
) -> tuple[Catalogue, JsonObject]:
    """Return the request's items or else the server's, and the ids that the response names."""
    response_ids = {"model": loaded_model.model_id}
    if request.get("items") is None:
        if loaded_model.catalogue is None:
            raise RequestError(
                "There are no items to rank. Send 'items', or serve with --items FILE."
            )
        return loaded_model.catalogue, response_ids | {"catalogue": loaded_model.catalogue_id}
    items = get_rows(request, "items", config.max_rows)
    if not items:
        raise RequestError("'items' is empty. Send at least one item.")
    flat_items = flatten_rows(items, loaded_model.dotted_columns)
    item_columns = loaded_model.required_columns & {key for item in flat_items for key in item}
    check_required_columns(flat_items, item_columns, "items[{}]")
    check_cell_nesting(
        flat_items, loaded_model.required_columns, loaded_model.list_columns, "items[{}]"
    )
    return loaded_model.model.catalogue(items, config.item_id), response_ids


def _get_contexts(request: JsonObject, config: ServerConfig) -> list[JsonObject]:
    if "contexts" not in request:
        if type(request.get("context")) is not dict:
            raise RequestError("'context' must be an object from column to value.")
        return [request["context"]]
    if "context" in request:
        raise RequestError("The body has both 'context' and 'contexts'. Send one.")
    return get_rows(request, "contexts", config.max_contexts, limit_option="--max-contexts")


def _keep_columns(records: list[JsonObject], columns: Set[str]) -> list[JsonObject]:
    """Keep one side's columns of a model that has required columns."""
    if not columns:
        return records
    return [{name: record.get(name) for name in columns} for record in records]


def _rank_contexts(
    catalogue: Catalogue,
    contexts: list[JsonObject],
    k: int,
    arguments: tuple[Any, str | None],
    options: SelectionOptions,
) -> list[JsonObject]:
    """Return a result for each context. `arguments` are `exclude` and `context_id`."""
    if not contexts:
        return []
    table = InMemoryTable(contexts, "contexts")
    chunks = list(catalogue.rank(table, k, catalogue.build_selection(table, *arguments, **options)))
    items = catalogue.items.take_records(np.concatenate([chunk.items for chunk in chunks]))
    scores = np.concatenate([chunk.scores for chunk in chunks]).tolist()
    item_contexts = np.concatenate([chunk.contexts for chunk in chunks])
    offsets = np.searchsorted(item_contexts, np.arange(len(contexts) + 1)).tolist()
    return [
        {"items": items[start:stop], "scores": scores[start:stop]}
        for start, stop in pairwise(offsets)
    ]


def handle_recommend(
    loaded_model: LoadedModel,
    body: bytes,
    config: ServerConfig,
    observe_records: RecordObserver = lambda *_: None,
) -> JsonObject:
    request = parse_body(body, RECOMMEND_KEYS, RECOMMEND_EXAMPLE)
    request = {key: value for key, value in request.items() if value is not None or key == "k"}
    contexts = _get_contexts(request, config)
    k = _get_k(request, config.max_rows)
    exclude = _get_item_ids(request, "exclude", per_context=True) or None
    context_id = _get_column_name(request, "context_id")
    options = _get_selection_options(request)
    catalogue, response_ids = _select_catalogue(loaded_model, request, config)
    max_result_count = RESULTS_PER_ROW * config.max_rows
    if len(contexts) * min(k, len(catalogue)) > max_result_count:
        raise RequestError(
            f"'k' of {k:,} for {len(contexts):,} contexts exceeds the limit of "
            f"{max_result_count:,} items in a response. Ask for fewer, or raise --max-rows.",
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )

    model_columns = loaded_model.required_columns
    context_columns = model_columns.intersection(catalogue.context_encoder.columns)
    location = "contexts[{}]" if "contexts" in request else "context"
    contexts = flatten_rows(contexts, loaded_model.dotted_columns)
    check_required_columns(contexts, context_columns, location)
    check_cell_nesting(contexts, model_columns, loaded_model.list_columns, location)
    if request_id := options["request_id"]:
        for index, context in enumerate(contexts):
            if request_id not in context:
                raise RequestError(
                    f"{location.format(index)} lacks {quote_value(request_id)}, the 'request_id'."
                )

    if "contexts" in request:
        results = _rank_contexts(catalogue, contexts, k, (exclude, context_id), options)
    else:
        rows, predictions = catalogue.top(contexts[0], k, exclude, context_id, **options)
        results = [{"items": catalogue.records(rows), "scores": predictions.tolist()}]
    if request_id:
        for result, context in zip(results, contexts, strict=True):
            result["request_id"] = context[request_id]
    if context_columns or not model_columns:
        observe_records(loaded_model, _keep_columns(contexts, context_columns))
    item_columns = model_columns - context_columns
    observe_records(loaded_model, _keep_columns(request.get("items", []), item_columns))
    return ({"results": results} if "contexts" in request else results[0]) | response_ids


def handle_similar(
    loaded_model: LoadedModel,
    body: bytes,
    config: ServerConfig,
    observe_records: RecordObserver = lambda *_: None,
) -> JsonObject:
    request = parse_body(body, SIMILAR_KEYS, SIMILAR_EXAMPLE)
    item_id = request.get("item_id")
    if item_id is None or type(item_id) in CONTAINER_TYPES:
        raise RequestError(f"'item_id' must be the id of one item. Send {SIMILAR_EXAMPLE}.")
    k = _get_k(request, config.max_rows)
    exclude = _get_item_ids(request, "exclude", per_context=False)
    candidates = _get_item_ids(request, "candidates", per_context=False)
    catalogue, response_ids = _select_catalogue(loaded_model, request, config)
    (ranked,) = catalogue.rank_similar([item_id], k, exclude, candidates, request.get("filter"))
    items = catalogue.items.take_records(ranked.items)
    return {"items": items, "scores": ranked.scores.tolist(), **response_ids}
