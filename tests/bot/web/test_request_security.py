import re

import pytest

from tests.support.jobs import run_job
from tests.support.web_client import WebClient

ADD_REQUEST = {"key": "12345678", "text": "/add Forged"}


def test_foreign_host_header_is_rejected_for_pages_streams_and_sign_in(board, owner):
    watch_path = run_job(board, "echo private")["watch_url"].removeprefix(board.url)
    code = board.owner("open")["link"].partition("#")[2]
    for host in (
        "elsewhere.example",
        "localhost.elsewhere.example:80",
        "127.0.0.1.elsewhere.example",
        "[bad",
    ):
        for path in ("/", "/live", "/chat", "/jobs/j1/log", watch_path, f"{watch_path}/log", "/signin"):
            assert (path, owner.get(path, {"Host": host}).status_code) == (path, 403)
        rebinding_headers = {"Host": host, "Origin": f"http://{host}"}
        assert owner.post("/signin", {"code": code}, rebinding_headers).status_code == 403
        assert owner.post("/chat/say", ADD_REQUEST, rebinding_headers).status_code == 403
    assert owner.get("/", {"Host": "localhost:9000"}).status_code == 200


def test_forged_request_changes_nothing(board, owner):
    for forged_headers in (
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Origin": None},
        {"Sec-Fetch-Site": "same-site"},
        # A server on another port of this host could obtain only the cookie.
        {"Crewboard-Key": None},
        {"Crewboard-Key": owner.cookie},
    ):
        assert owner.post("/chat/say", ADD_REQUEST, forged_headers).status_code in (401, 403), forged_headers
        assert owner.post("/signout", {}, forged_headers).status_code in (401, 403), forged_headers
    assert board.owner("list")["total"] == 0
    assert owner.post("/chat/say", ADD_REQUEST).is_success


def test_cross_site_navigation_is_allowed_and_cross_site_read_is_rejected(owner):
    cross_site_headers = {"Sec-Fetch-Site": "cross-site"}
    assert owner.get("/", cross_site_headers | {"Sec-Fetch-Mode": "navigate"}).status_code == 200
    assert owner.get("/live", cross_site_headers | {"Sec-Fetch-Mode": "cors"}).status_code == 403
    assert owner.get("/live", {"Origin": "https://elsewhere.example"}).status_code == 403


def test_session_cookie_does_not_authenticate_api_routes(owner):
    assert owner.get("/api/board").status_code == 401


def test_public_url_is_served_with_secure_cookie(new_board):
    board = new_board(server={"public_url": "https://board.example"})
    code = board.owner("open")["link"].removeprefix("https://board.example/signin#")
    proxy_headers = {"Host": "board.example", "Origin": "https://board.example"}
    assert "Secure" in WebClient(board).post("/signin", {"code": code}, proxy_headers).headers["set-cookie"]


def test_pages_neither_allow_nor_reference_external_resources(owner):
    for path in ("/", "/signin", "/docs", "/tasks/9"):
        response = owner.get(path)
        assert response.headers["content-security-policy"].startswith(
            "default-src 'none'; script-src 'self';"
        )
        assert "unsafe" not in response.headers["content-security-policy"]
        assert not re.search(r'(src|href)="(\w+:|/)| style=', response.text)


@pytest.mark.parametrize(
    "body, status",
    [
        ([], 400),
        ({"key": "x"}, 400),
        (ADD_REQUEST | {"message": 2**70}, 400),
        (ADD_REQUEST | {"text": "x" * (3 << 20)}, 413),
    ],
    ids=["a list", "a short key", "a huge number", "a huge text"],
)
def test_malformed_message_is_rejected(owner, body, status):
    assert owner.post("/chat/say", body).status_code == status
