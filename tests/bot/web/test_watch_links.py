import re

from tests.support import plans
from tests.support.jobs import run_job
from tests.support.web_client import WebClient, parse_buttons

PUBLIC_SERVER_SETTINGS = {"public_url": "https://board.example"}


def extract_watch_path(text):
    return re.search(r"/watch/[\w-]+", text)[0]


def test_link_shows_one_job_for_one_day_and_survives_restart(board):
    path, anonymous_client = extract_watch_path(run_job(board, "echo one")["watch_url"]), WebClient(board)
    run_job(board, "echo two")
    board.restart().advance_clock("23h")
    response = anonymous_client.get(path)
    assert "echo one" in response.text
    assert not parse_buttons(response.text)
    assert "set-cookie" not in response.headers
    with anonymous_client.open_event_stream(f"{path}/log") as events:
        assert next(events)["data"] == '"one\\n"'
    job, expiry, signature = path.split("-")
    for tampered_path in (path.replace("j1", "j2"), f"{job}-{int(expiry) + 1}-{signature}", path[:-1]):
        assert anonymous_client.get(tampered_path).status_code == 403
        assert anonymous_client.get(f"{tampered_path}/log").status_code == 403
    board.advance_clock("61m")
    assert "has expired" in anonymous_client.get(path).text
    assert anonymous_client.get(f"{path}/log").status_code == 403


def test_link_is_limited_to_issuer_permissions(board):
    job, anonymous_client = run_job(board, "echo private")["id"], WebClient(board)
    assert board.add_member("tester").assert_error("job link", id=job).code == "FORBIDDEN"
    assert board.add_member("other")("job wait", id=job)["watch_url"] is None
    path = extract_watch_path(board.add_member("lead", "orchestrator")("job link", id=job)["link"])
    board.owner("member role", name="lead", role="worker")
    assert "private" not in anonymous_client.get_page(path)
    with anonymous_client.open_event_stream(f"{path}/log") as events:
        assert [event["event"] for event in events] == ["refused"]
    board.owner("member remove", name="lead")
    assert anonymous_client.get(path).status_code == 403


def test_queue_run_returns_watch_link(board):
    plans.add_plan(board, "api")
    assert "queue run default" in WebClient(board).get_page(
        extract_watch_path(board.owner.request_text("queue run"))
    )
    assert board.owner("queue run")["runs"][0]["watch_url"].startswith(f"{board.url}/watch/")


def test_telegram_gets_links_only_with_public_url(chat_board):
    assert "/watch/" not in chat_board.add_person("owner").send_message("/job enqueue true").params["text"]
    chat_board.update_settings(server=PUBLIC_SERVER_SETTINGS)
    lead = chat_board.restart().add_person("lead", "orchestrator")
    plans.add_plan(chat_board, "api")
    for command in ("/queue run", "/job inspect j1", "/job link j1"):
        html = lead.send_message(command).params["text"]
        assert 'href="https://board.example/watch/' in html
        WebClient(chat_board).get_page(extract_watch_path(html))
