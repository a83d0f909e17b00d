import json
import re

import pytest

from crewboard.bot.logging_config import redact_secrets
from tests.support.wait_utils import wait_until
from tests.support.web_client import WebClient, extract_text

PAGE_PATHS = ["/", "/tasks", "/tasks/1", "/plans/a", "/queues", "/escalations", "/jobs", "/jobs/j1", "/docs"]
FEED_PATHS = ["/chat", "/live", "/jobs/j1/log"]


def test_anonymous_client_gets_only_sign_in_instructions(board):
    board.owner("add", title="A private title")
    anonymous_client = WebClient(board)
    for path in PAGE_PATHS + FEED_PATHS:
        response = anonymous_client.get(path)
        assert (path, response.status_code) == (path, 401)
        assert "crewboard open" in response.text
        assert "A private title" not in response.text
    assert anonymous_client.post("/chat/say", {"key": "12345678", "text": "/board"}).status_code == 401


def test_sign_in_link_survives_previews_and_is_single_use(board):
    link = board.owner.run_cli("open", "--quiet").stdout.strip()
    assert board.http.get(link).status_code == board.http.head(link).status_code == 200
    web_client = WebClient(board)
    cookie = web_client.submit_sign_in_link(link).headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    assert "Your role is owner" in web_client.get_page("/")
    assert (
        "mistyped, used or expired" in WebClient(board).submit_sign_in_link(link).json()["error"]["message"]
    )


def test_links_and_sessions_survive_restart_and_expire(board, owner):
    link = board.owner("open")["link"]
    board.restart().advance_clock("16m")
    assert WebClient(board).submit_sign_in_link(link).status_code == 401
    assert owner.get("/").status_code == 200
    board.advance_clock("30d")
    assert owner.get("/").status_code == 401


@pytest.mark.parametrize("revocation_method", ["member remove", "member token", "signing out"])
def test_session_revocation_is_immediate_and_closes_stream(board, revocation_method):
    member = board.add_member("tester")
    web_client, unused_link = WebClient.create_signed_in(member), member("open")["link"]
    with web_client.open_event_stream("/live") as events:
        assert next(events)["event"] == "changed"
        if revocation_method == "signing out":
            web_client.post("/signout", {})
        else:
            board.owner(revocation_method, name="tester")
            assert WebClient(board).submit_sign_in_link(unused_link).status_code == 401
        assert json.loads(list(events)[-1]["data"])["code"] == "UNAUTHORIZED"
    if revocation_method == "member remove":
        board.add_member("tester")
    assert web_client.get("/").status_code == 401


def test_agent_cannot_get_sign_in_link(board):
    assert board.add_agent("coder").assert_error("open").code == "FORBIDDEN"


def test_run_prints_link_whose_secrets_are_neither_logged_nor_stored(new_board):
    board = new_board(process=True, real_clock=True)
    link = wait_until(lambda: re.search(r"http\S+/signin#\S+", board.output))[0]
    web_client = WebClient(board)
    assert web_client.submit_sign_in_link(link).is_success
    board.stop()
    stored_bytes = b"".join(path.read_bytes() for path in board.home.directory.rglob("*") if path.is_file())
    for secret in (link.partition("#")[2], web_client.cookie, web_client.key):
        assert secret.encode() not in stored_bytes
        assert redact_secrets(f"at {secret}.") == "at [secret]."


def test_run_prints_no_link_to_systemd_journal(new_board, monkeypatch, capfd):
    monkeypatch.setenv("JOURNAL_STREAM", "8:1")
    new_board()
    output = capfd.readouterr().out
    assert "For a link to the web page: `crewboard open`" in output
    assert "/signin" not in output


def test_open_in_telegram_requires_public_url(chat_board):
    assert "Set server.public_url" in chat_board.add_person("owner").send_message("/open").text
    chat_board.update_settings(server={"public_url": "https://board.example/crew"})
    reply = chat_board.restart().add_person("tester").send_message("/open")
    link = re.search(r"https://board.example/crew/signin#\w+", reply.params["text"])[0]
    web_client = WebClient(chat_board)
    web_client.submit_sign_in_link(link)
    assert "tester Your role is worker" in extract_text(web_client.get_page("/"))
