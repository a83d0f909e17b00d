"""The OpenAPI schema, generated from the declarations on first request."""

from functools import cache
from typing import Any, Literal

from pydantic import TypeAdapter

from crewboard.bot.http.websockets import get_websocket_path
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface, Operation
from crewboard.models.core.field_types import View
from crewboard.models.system.hosts import VERSION

_REF_TEMPLATE = "#/components/schemas/{model}"


class Success[V: View](View):
    ok: Literal[True]
    data: V


class Error(View):
    code: str
    message: str
    hint: str


class Failure(View):
    ok: Literal[False]
    error: Error


@cache
def build_openapi_schema() -> dict[str, Any]:
    operations = get_catalog(Interface.HTTP)
    response_types = {name: _get_response_type(operation) for name, operation in operations.items()}
    response_schemas, definitions = TypeAdapter.json_schemas(
        [
            (key, "serialization", TypeAdapter(response_type))
            for key, response_type in [*response_types.items(), (Failure, Failure)]
        ],
        ref_template=_REF_TEMPLATE,
    )
    components = definitions["$defs"]
    paths: dict[str, dict[str, Any]] = {}
    for name, operation in operations.items():
        params_schema = operation.params.model_json_schema(ref_template=f"{_REF_TEMPLATE}Input")
        components |= {f"{model}Input": schema for model, schema in params_schema.pop("$defs", {}).items()}
        responses = {
            "200": {"description": "Success", **_wrap_json(response_schemas[name, "serialization"])},
            "4XX": {"description": "Error", **_wrap_json(response_schemas[Failure, "serialization"])},
        }
        for index, (method, path) in enumerate(operation.routes):
            paths.setdefault(path, {})[method.lower()] = {
                "operationId": name.replace(" ", "_") + (f"_{index + 1}" if index else ""),
                "summary": operation.summary,
                "description": _describe_operation(operation),
                "tags": [operation.help_section],
                "responses": responses,
                **_describe_inputs(operation, params_schema, method, path),
            }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Crewboard",
            "summary": "A task board for coding agents and people.",
            "version": VERSION,
        },
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}],
    }


def _get_response_type(operation: Operation[Any, Any]) -> Any:
    envelope: Any = Success
    if operation.stream_item is None:
        return envelope[operation.result]
    if operation.stream_condition:
        return envelope[operation.result] | operation.stream_item
    return operation.stream_item


def _wrap_json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


def _describe_operation(operation: Operation[Any, Any]) -> str:
    description = f"{operation.description}\n\nMinimum role: {operation.role}."
    if operation.stream_step:
        path = get_websocket_path(operation)
        description += f" A stream is one JSON object per line, and is also served as the WebSocket {path}."
    return description


def _describe_inputs(
    operation: Operation[Any, Any], schema: dict[str, Any], method: str, path: str
) -> dict[str, Any]:
    fields = schema.get("properties", {})
    required = schema.get("required", [])
    path_fields = {name: field for name, field in fields.items() if f"{{{name}}}" in path}
    other_fields = {name: field for name, field in fields.items() if name not in path_fields}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": field} for name, field in path_fields.items()
    ]
    if operation.writes:
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}})
    if method in ("GET", "DELETE") or not other_fields:
        query_parameters = [
            {"name": name, "in": "query", "required": name in required, "schema": field}
            for name, field in other_fields.items()
        ]
        return {"parameters": parameters + query_parameters}
    body = schema | {
        "properties": other_fields,
        "required": [name for name in required if name in other_fields],
    }
    return {"parameters": parameters, "requestBody": {"required": bool(body["required"]), **_wrap_json(body)}}
