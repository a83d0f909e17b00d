import re

from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from crewboard.models.core.field_types import MAX_REQUEST_BYTES


def test_unauthenticated_request_gets_same_response_on_every_route(board):
    routes = [route for operation in get_catalog(Interface.HTTP).values() for route in operation.routes]
    routes += [("GET", "/openapi.json"), ("GET", "/nowhere"), ("GET", "/api/tasks/"), ("PUT", "/api/board")]
    responses = {
        (response.status_code, response.json()["error"]["code"], response.text)
        for method, path in routes
        for headers in ({}, {"Authorization": "Bearer cb_wrong"})
        for response in [
            board.http.request(method, board.url + re.sub(r"{\w+}", "1", path), headers=headers, content="{")
        ]
    }
    assert [response[:2] for response in responses] == [(401, "UNAUTHORIZED")]


def test_health_requires_no_token_and_returns_only_status(board):
    assert board.http.get(f"{board.url}/health").json() == {"ok": True, "data": {"status": "ok"}}


def test_unknown_route_or_method_error_names_path(board):
    for method, path, status in [("GET", "/api/task", 404), ("DELETE", "/api/tasks/1", 405)]:
        response = board.owner.send_request(method, path)
        assert (response.status_code, path in response.json()["error"]["message"]) == (status, True)


def test_body_that_is_not_json_object_is_rejected(board):
    for body in (
        b"{",
        b"[]",
        b"title=x",
        b"\xff\xfe",
        b'{"title": NaN}',
        b'{"title": "\\ud800"}',
        b"[" * 9999,
    ):
        response = board.owner.send_request("POST", "/api/tasks", content=body)
        assert (response.status_code, "The body is not" in response.json()["error"]["message"]) == (400, True)


def test_body_needs_no_content_type_and_may_start_with_bom(board):
    response = board.owner.send_request("POST", "/api/tasks", content='\ufeff{"title": "One"}\r\n'.encode())
    assert response.json()["data"]["title"] == "One"


def test_request_over_size_limit_is_rejected(board):
    response = board.owner.send_request("POST", "/api/tasks", content=b" " * (MAX_REQUEST_BYTES + 1))
    assert (response.status_code, "2 MiB" in response.json()["error"]["message"]) == (413, True)


def test_query_flag_needs_no_value(board):
    board.owner("cancel", id=board.owner("add", title="One")["id"])
    assert board.owner.send_request("GET", "/api/tasks?all&tag=").json()["data"]["total"] == 1
