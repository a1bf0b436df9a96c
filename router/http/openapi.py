"""This module makes the OpenAPI document from the records that the routes really parse and send."""

from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from router.http.operations import OPERATIONS, Operation
from router.http.responses import ErrorBody, Readiness

Json = dict[str, Any]


@cache
def openapi_document() -> Json:
    types = [ErrorBody, *(shape for op in OPERATIONS for shape in (op.body, op.response, op.event) if shape)]
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    for operation in OPERATIONS:
        if operation.body:
            _allow_nulls(components[operation.body.__name__])
    return {
        "openapi": "3.1.0",
        "info": {"title": "clusterctl", "version": version("clusterctl")},
        "paths": {op.path.replace(":path", ""): {op.method.lower(): _describe(op, schemas)} for op in OPERATIONS},
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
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
    if operation.event:
        event = {"anyOf": [schemas[operation.event], schemas[ErrorBody]]}
        data = {"anyOf": [{"const": "[DONE]"}, {"contentMediaType": "application/json", "contentSchema": event}]}
        success["text/event-stream"] = {"schema": {"type": "object", "properties": {"data": data}}}
    if operation.response is Readiness:
        responses["503"] = {"description": "Requests cannot be served", "content": success}
    if operation.needs_key:
        responses["default"] = {"description": "An error", "content": content(ErrorBody)}
        described["security"] = [{"key": []}, {}]  # a cluster without keys needs none
    if operation.body:
        described["requestBody"] = {"required": True, "content": content(operation.body)}
    if "{model" in operation.path:
        described["parameters"] = [{"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}]
    return described
