"""The OpenAPI description of the scoring paths, with the columns of the current model."""

from typing import Any

from fieldwise.model.items.filters import COMPARISONS, EQUALS, MAX_FILTER_COLUMNS, NOT_EQUALS
from fieldwise.model.top_k import DEFAULT_K
from fieldwise.serving.config import ServerConfig
from fieldwise.serving.loaded_model import LoadedModel
from fieldwise.serving.ranking_handlers import RESULTS_PER_ROW

JsonSchema = dict[str, Any]

SCALAR_TYPES = ["string", "number", "boolean", "null"]
LIST_SCHEMA = {
    "type": ["array", "string", "null"],
    "items": {"type": SCALAR_TYPES},
    "examples": [[]],
}
DATE_SCHEMA = {"type": ["string", "null"], "examples": ["2024-01-31T09:30:00Z"]}
TIME_FORMAT_SCHEMA = {"type": ["number", "string", "null"]}  # As in Unix times and 13:45:10.
CELL_SCHEMAS: dict[str, JsonSchema] = {  # By `ColumnTransform.kind`.
    "category": {"type": SCALAR_TYPES},
    "number": {"type": ["number", "string", "null"]},
    "vector": {"type": ["array", "null"], "items": {"type": "number"}, "examples": [None]},
    "index": {"type": ["integer", "null"], "minimum": 0},
    **dict.fromkeys(["list", "list-sum"], LIST_SCHEMA),
    **dict.fromkeys(["time", "weekday", "hour", "minute"], DATE_SCHEMA),
}
RESPONSE_PROPERTIES: dict[str, JsonSchema] = {  # Every scoring path returns these.
    "scores": {"type": "array", "items": {"type": "number"}},
    "model": {"type": "string"},
}
SCALAR_LIST_SCHEMA = {"type": "array", "items": {"type": SCALAR_TYPES}}
VALUES_SCHEMA = {"type": [*SCALAR_TYPES, "array"], "items": {"type": SCALAR_TYPES}}
FILTER_SCHEMA = {
    "type": "object",
    "description": "From item column to a value, a list of values, or operators and operands.",
    "maxProperties": MAX_FILTER_COLUMNS,
    "additionalProperties": {
        "anyOf": [
            VALUES_SCHEMA,
            {
                "type": "object",
                "additionalProperties": False,
                "properties": {
                    **dict.fromkeys([EQUALS, NOT_EQUALS], VALUES_SCHEMA),
                    **{symbol: {"type": ["number", "string"]} for symbol in COMPARISONS},
                },
            },
        ]
    },
    "examples": [{"in_stock": True, "category": ["a", "b"], "price": {"<": 20}}],
}
ITEM_SETS_SCHEMA = {
    "description": "Item ids for all contexts, a list of ids for each of 'contexts', or objects "
    "that pair an item id with a 'context_id' or 'request_id'.",
    "anyOf": [
        SCALAR_LIST_SCHEMA,
        {"type": "array", "items": SCALAR_LIST_SCHEMA},
        {"type": "array", "items": {"type": "object"}},
    ],
}
BEARER_COMPONENTS = {"securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}}


def _describe_object(required: list[str], **properties: JsonSchema) -> JsonSchema:
    return {"type": "object", "required": required, "properties": properties}


def _describe_rows(row_schema: JsonSchema, config: ServerConfig) -> JsonSchema:
    return {"type": "array", "maxItems": config.max_rows, "items": row_schema}


def _describe_body(description: str, schema: JsonSchema) -> JsonSchema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _describe_post(
    summary: str, request: JsonSchema, response: JsonSchema, config: ServerConfig
) -> JsonSchema:
    error = _describe_object(["detail"], detail={"type": "string"})
    responses = {
        "200": _describe_body("The scores, and the id of the model that gave them.", response),
        "413": _describe_body("The body has too many bytes or rows.", error),
        "422": _describe_body("The body cannot be scored.", error),
        "503": _describe_body("The queue is full. Retry later.", error),
    }
    operation: JsonSchema = {
        "summary": summary,
        "requestBody": {**_describe_body("", request), "required": True},
    }
    if config.token:
        operation["security"] = [{"bearer": []}]
        responses["401"] = _describe_body("The bearer token is missing or invalid.", error)
    return {"post": {**operation, "responses": responses}}


def _describe_predict(row_schema: JsonSchema, config: ServerConfig) -> JsonSchema:
    complete_row_schema = {**row_schema, "required": list(row_schema["properties"])}
    request = _describe_object(["rows"], rows=_describe_rows(complete_row_schema, config))
    response = _describe_object(list(RESPONSE_PROPERTIES), **RESPONSE_PROPERTIES)
    return _describe_post("Score rows", request, response, config)


def _describe_ranking_request(
    required_key: str, row_schema: JsonSchema, config: ServerConfig, **properties: JsonSchema
) -> JsonSchema:
    return _describe_object(
        [required_key] if config.items_path else [required_key, "items"],
        **properties,
        k={"type": "integer", "minimum": 1, "maximum": config.max_rows, "default": DEFAULT_K},
        filter=FILTER_SCHEMA,
        items=_describe_rows(row_schema, config),
    )


def _describe_ranking_response(row_schema: JsonSchema) -> JsonSchema:
    return _describe_object(
        ["items", *RESPONSE_PROPERTIES],
        items={"type": "array", "items": row_schema},
        **RESPONSE_PROPERTIES,
        catalogue={"type": "string", "description": "The id of the server's items, if ranked."},
    )


def _describe_recommend(row_schema: JsonSchema, config: ServerConfig) -> JsonSchema:
    max_result_count = RESULTS_PER_ROW * config.max_rows
    request = _describe_ranking_request(
        "context",
        row_schema,
        config,
        context=row_schema,
        contexts={
            **_describe_rows(row_schema, config),
            "maxItems": config.max_contexts,
            "description": f"Their number times 'k' is at most {max_result_count:,}.",
        },
        exclude=ITEM_SETS_SCHEMA,
        candidates=ITEM_SETS_SCHEMA,
        exclude_columns={
            "type": "array",
            "items": {"type": "string"},
            "description": "Context columns that hold item ids to exclude.",
        },
        context_id={"type": "string", "description": "The context column that identifies a user."},
        request_id={"type": "string", "description": "A context column that each result repeats."},
    )
    request["required"].remove("context")
    request["oneOf"] = [{"required": ["context"]}, {"required": ["contexts"]}]

    response = _describe_ranking_response(row_schema)
    properties = response["properties"]
    properties["request_id"] = {"type": SCALAR_TYPES}
    result = _describe_object(
        ["items", "scores"], **{key: properties[key] for key in ("items", "scores", "request_id")}
    )
    properties["results"] = {"type": "array", "items": result}
    response["required"] = ["model"]
    response["oneOf"] = [{"required": ["items", "scores"]}, {"required": ["results"]}]
    return _describe_post("Rank items for one context or for several", request, response, config)


def _describe_similar(row_schema: JsonSchema, config: ServerConfig) -> JsonSchema:
    request = _describe_ranking_request(
        "item_id",
        row_schema,
        config,
        item_id={"type": ["string", "number"]},
        exclude=SCALAR_LIST_SCHEMA,
        candidates=SCALAR_LIST_SCHEMA,
    )
    response = _describe_ranking_response(row_schema)
    return _describe_post("Find the items most like one item", request, response, config)


def _describe_cells(loaded_model: LoadedModel) -> dict[str, JsonSchema]:
    return {
        transform.column: TIME_FORMAT_SCHEMA
        if transform.time_format
        else CELL_SCHEMAS[transform.kind]
        for transform in loaded_model.model.encoder.base.transforms
        if transform.column in loaded_model.required_columns
    }


def add_scoring_paths(
    document: JsonSchema, loaded_model: LoadedModel | None, config: ServerConfig
) -> JsonSchema:
    """Return a copy of FastAPI's OpenAPI `document` that also has the scoring paths.

    Without `loaded_model`, it names no column.
    """
    cell_schemas = _describe_cells(loaded_model) if loaded_model else {}
    if loaded_model and (exposure := loaded_model.model.target.exposure):
        cell_schemas[exposure] = {"type": "number", "minimum": 0}
    row_schema = {"type": "object", "properties": cell_schemas}  # No column is required.
    return {
        **document,
        "paths": {
            "/predict": _describe_predict(row_schema, config),
            "/recommend": _describe_recommend(row_schema, config),
            "/similar": _describe_similar(row_schema, config),
            **document["paths"],
        },
        "components": document.get("components", {}) | (BEARER_COMPONENTS if config.token else {}),
    }
