import json
import re

from fastapi.openapi.models import OpenAPI

from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface


def test_openapi_document_is_valid_and_has_every_route_and_parameter(board):
    document = board.owner.send_request("GET", "/openapi.json").json()
    OpenAPI.model_validate(document)
    references = set(re.findall(r'"\$ref": "([^"]+)"', json.dumps(document)))
    assert references <= {f"#/components/schemas/{name}" for name in document["components"]["schemas"]}

    operation_ids = []
    for operation in get_catalog(Interface.HTTP).values():
        for method, path in operation.routes:
            entry = document["paths"][path][method.lower()]
            operation_ids.append(entry["operationId"])
            locations = {parameter["name"]: parameter["in"] for parameter in entry.get("parameters", [])}
            body = entry.get("requestBody", {}).get("content", {}).get("application/json", {})
            documented_names = {*locations, *body.get("schema", {}).get("properties", {})} - {
                "Idempotency-Key"
            }
            assert documented_names == set(operation.parameters), path
            assert {name for name in locations if locations[name] == "path"} == set(
                re.findall(r"{(\w+)}", path)
            )
            assert {"200", "4XX"} <= set(entry["responses"])
    assert len(set(operation_ids)) == len(operation_ids)
