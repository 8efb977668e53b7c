"""Run handlers, which map a request body to a JSON response; and the handler of /predict."""

from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import NamedTuple

from fieldwise.errors import FieldwiseError
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.drift_recorder import ColumnCounts, count_records
from fieldwise.serving.loaded_model import LoadedModel
from fieldwise.serving.polling import logger
from fieldwise.serving.request_body import (
    JsonObject,
    RequestError,
    check_cell_nesting,
    check_required_columns,
    flatten_rows,
    get_rows,
    parse_body,
    serialize_body,
)

# Receives the records that a handler has scored, for the drift metrics.
RecordObserver = Callable[[LoadedModel, list[JsonObject]], None]
Handler = Callable[[LoadedModel, bytes, ServerConfig, RecordObserver], JsonObject]

PREDICT_KEYS = frozenset(["rows"])
PREDICT_EXAMPLE = '{"rows": [{...}]}'
STATUS_OK = HTTPStatus.OK.value  # A plain int avoids an enum lookup in each request.


class HandlerResult(NamedTuple):
    """A response and its metrics. It is cheap to pass between processes."""

    status: int
    body: bytes
    n_scores: int = 0
    column_counts: Sequence[ColumnCounts] = ()


def handle_predict(
    loaded_model: LoadedModel, body: bytes, config: ServerConfig, observe_records: RecordObserver
) -> JsonObject:
    request = parse_body(body, PREDICT_KEYS, PREDICT_EXAMPLE)
    rows = flatten_rows(get_rows(request, "rows", config.max_rows), loaded_model.dotted_columns)
    check_required_columns(rows, loaded_model.required_columns, "rows[{}]")
    model = loaded_model.model
    try:
        if len(rows) == 1:
            predictions = [model.predict_one(rows[0])]
        else:
            predictions = model.predict_records(rows).tolist()
    except TypeError:
        # This check locates the cell. It is too slow to run before every prediction.
        check_cell_nesting(
            rows, loaded_model.required_columns, loaded_model.list_columns, "rows[{}]"
        )
        raise
    observe_records(loaded_model, rows)
    return {"scores": predictions, "model": loaded_model.model_id}


def describe_error(error: Exception, model_id: str) -> HandlerResult:
    """Return the response for `error`, and log it unless the request caused it."""
    content = {"detail": str(error), "model": model_id}
    if isinstance(error, RequestError):
        status = error.status
    elif isinstance(error, FieldwiseError):
        status = HTTPStatus.UNPROCESSABLE_ENTITY
    else:
        logger.error("Could not handle a request.", exc_info=error)
        status = HTTPStatus.INTERNAL_SERVER_ERROR
        content = {"detail": "The server failed. Its log has the cause."}
    return HandlerResult(status.value, serialize_body(content))


def run_handler(
    handler: Handler,
    loaded_model: LoadedModel,
    body: bytes,
    config: ServerConfig,
    observe_records: RecordObserver | None = None,
) -> HandlerResult:
    """Handle a request. Without `observe_records`, the result has the counts of its values."""
    column_counts = []

    def count_values(loaded_model: LoadedModel, records: list[JsonObject]) -> None:
        if counts := count_records(loaded_model, records):
            column_counts.append(counts)

    try:
        content = handler(loaded_model, body, config, observe_records or count_values)
        if "scores" in content:
            n_scores = len(content["scores"])
        else:
            n_scores = sum(len(result["scores"]) for result in content["results"])
        return HandlerResult(STATUS_OK, serialize_body(content), n_scores, column_counts)
    except Exception as error:
        return describe_error(error, loaded_model.model_id)
