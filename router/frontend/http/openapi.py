"""The OpenAPI document, made from the records that the routes parse and send."""

import re
from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from router.frontend import llm_d_headers as llm_d
from router.frontend.http.operations import OPERATIONS, Operation
from router.frontend.http.service import Readiness

Json = dict[str, Any]
KEY_SCHEMES = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_MILLISECONDS = {"anyOf": [{"const": 0}, {"type": "number", "minimum": 1, "maximum": llm_d.MAX_OBJECTIVE_MS}]}
SCHEDULING_HEADERS = [
    {"name": name, "in": "header", "description": description, "schema": schema}
    for name, description, schema in (
        (llm_d.TTFT_HEADER, "The objective for the time to the first token, in ms; 0 sets none", _MILLISECONDS),
        (llm_d.TPOT_HEADER, "The objective for the mean gap between tokens, in ms; 0 sets none", _MILLISECONDS),
        (
            llm_d.FAIRNESS_HEADER,
            "The part of its tenant's share that the request uses",
            {"type": "string", "maxLength": llm_d.MAX_FAIRNESS_ID_BYTES},
        ),
    )
]
RETRY_AFTER = {"description": "The seconds to wait", "schema": {"type": "integer", "minimum": 1}}


@cache
def openapi_document() -> Json:
    types = [shape for op in OPERATIONS for shape in (op.errors.body, op.body, op.response, *op.events) if shape]
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, Json] = {}
    for operation in OPERATIONS:
        methods = paths.setdefault(operation.path.replace(":path", ""), {})
        methods[operation.method.lower()] = _describe(operation, schemas)
        if operation.body:
            _allow_nulls(components[operation.body.__name__])
    return {
        "openapi": "3.1.0",
        "info": {"title": "clusterctl", "version": version("clusterctl")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": KEY_SCHEMES},
    }


def _allow_nulls(body: Json) -> None:
    """Let every optional field be null, because `parse_body` drops nulls before the record sees them."""
    null = {"type": "null"}
    for name, schema in body["properties"].items():
        if name not in body["required"] and null not in schema.get("anyOf", ()):
            body["properties"][name] = {"anyOf": [schema, null]}


def _describe(operation: Operation, schemas: dict[Any, Json]) -> Json:
    """Return the OpenAPI operation object of one route."""

    def content(shape: Any) -> Json:
        return {"text/plain" if shape is str else "application/json": {"schema": schemas[shape]}}

    success = content(operation.response)
    responses = {"200": {"description": "The answer", "content": success}}
    described: Json = {"summary": operation.summary, "responses": responses}
    if operation.events:
        event = {"anyOf": [schemas[shape] for shape in (*operation.events, operation.errors.body)]}
        data = {"anyOf": [{"const": "[DONE]"}, {"contentMediaType": "application/json", "contentSchema": event}]}
        success["text/event-stream"] = {"schema": {"type": "object", "properties": {"data": data}}}
    if operation.response is Readiness:
        responses["503"] = {"description": "Requests cannot be served", "content": success}
    if operation.needs_key:
        responses["default"] = {"description": "An error", "content": content(operation.errors.body)}
        described["security"] = [*({name: []} for name in KEY_SCHEMES), {}]  # a cluster without keys needs none
    if operation.body:
        described["requestBody"] = {"required": True, "content": content(operation.body)}
    if operation.runs:
        described["parameters"] = SCHEDULING_HEADERS
        responses["429"] = responses["default"] | {
            "description": "The cluster is full, or the tenant is at a limit",
            "headers": {"Retry-After": RETRY_AFTER},
        }
    if named := re.search(r"{(\w+)", operation.path):
        described["parameters"] = [{"name": named[1], "in": "path", "required": True, "schema": {"type": "string"}}]
    return described
