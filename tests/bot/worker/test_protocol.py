import pytest

from crewboard.bot.operations import get_catalog, workers
from crewboard.bot.operations.framework import Interface
from crewboard.models.system.hosts import VERSION
from tests.support.scripted_agents import wait_for_status
from tests.support.wait_utils import wait_until
from tests.support.workers import get_worker_state

REGISTER_REQUEST = {
    "instance": "one",
    "home_id": "here",
    "host": "far",
    "projects": ["app"],
    "agents": [{"name": "coder", "kind": "command", "slots": 1}],
}
POLL_REQUEST = {"version": VERSION, "instance": "one", "running": [], "stopping": [], "wait": False}


def post_worker_request(client, name, **params):
    body = client.send_request("POST", f"/api/worker/{name}", json=params).json()
    return body["data"] if body["ok"] else body["error"]


def test_misconfigured_worker_prints_error_and_exits(bot, new_worker, monkeypatch, tmp_path):
    token = bot.add_agent("box").token
    # The same bot, through an address spelling that the loopback check does not recognize.
    non_local_url = bot.url.replace("127.0.0.1", "127.1")
    cases = {
        "needs a token of its own": new_worker(bot, token=""),
        "missing, wrong or revoked": new_worker(bot, token="cb_" + "x" * 43),
        "would send your token unencrypted": new_worker(bot, token=token, url=non_local_url),
        "no agent with the role work": new_worker(bot, token=token, settings={"agents": {}}),
        "has no remote “upstream”": new_worker(bot, token=token, project={"remote": "upstream"}),
        "and the bot is “99.0”": new_worker(bot, token=token),
    }
    monkeypatch.setattr(workers, "VERSION", "99.0")
    for worker in cases.values():
        worker.spawn_process()
    for expected_text, worker in cases.items():
        assert worker.wait_for_exit() in (1, 2)
        assert (expected_text in worker.output, "Hint: " in worker.output, "cb_" in worker.output) == (
            True,
            True,
            False,
        )
    assert bot.owner("status")["workers"] == []


def test_owner_token_shared_token_and_unknown_projects_are_rejected(bot):
    box = bot.add_agent("box")
    assert (
        "cannot use an owner's token"
        in post_worker_request(bot.owner, "join", registration=REGISTER_REQUEST, running=[])["message"]
    )
    assert (
        "It has: app."
        in post_worker_request(box, "join", registration=REGISTER_REQUEST | {"projects": ["ap"]}, running=[])[
            "message"
        ]
    )
    assert post_worker_request(
        box, "join", registration=REGISTER_REQUEST | {"projects": ["app", "web"]}, running=[]
    )["warnings"] == ["The bot has no project web."]
    post_worker_request(box, "listen", **POLL_REQUEST)
    duplicate_registration = REGISTER_REQUEST | {"instance": "two", "home_id": "elsewhere", "host": "near"}
    assert (
        "already running on far"
        in post_worker_request(box, "join", registration=duplicate_registration, running=[])["message"]
    )
    bot.advance_clock("2m")
    assert post_worker_request(box, "join", registration=duplicate_registration, running=[])["name"] == "box"
    assert "on near has replaced this one" in post_worker_request(box, "listen", **POLL_REQUEST)["message"]


def test_assignment_is_redelivered_until_acknowledged_and_only_its_worker_can_finish_it(bot):
    box, other = bot.add_agent("box"), bot.add_agent("other")
    post_worker_request(box, "join", registration=REGISTER_REQUEST, running=[])
    bot.owner("add", title="One")
    for _ in range(2):
        assert [
            assignment["run"]
            for assignment in post_worker_request(box, "listen", **POLL_REQUEST | {"wait": True})[
                "assignments"
            ]
        ] == [1]
    assert post_worker_request(box, "listen", **POLL_REQUEST | {"running": [1]})["assignments"] == []

    work = {"commit": "a" * 40, "is_changed": True, "objects": [], "output_tail": ""}
    assert post_worker_request(other, "finish", run=1, result={"work": work})["code"] == "NOT_FOUND"
    assert "has no commit" in post_worker_request(box, "finish", run=1, result={"work": work})["message"]
    for result in ({"usage": {"cost_usd": -1}}, {"work": work | {"commit": "--all"}}):
        assert post_worker_request(box, "finish", run=1, result=result)["code"] == "INVALID_INPUT"

    # The run never started, so it counts as neither an attempt nor a run.
    bot.advance_clock("4m")
    wait_for_status(bot.owner, 1, "pending")
    assert post_worker_request(box, "listen", **POLL_REQUEST | {"running": [1], "wait": True})["stop"] == [1]
    assert post_worker_request(box, "start", run=1, token_digest="0" * 64) == {"granted": False}
    assert bot.owner("show", id=1)["attempts_used"] == 0


def test_bot_downtime_does_not_mark_worker_lost(bot):
    box = bot.add_agent("box")
    post_worker_request(box, "join", registration=REGISTER_REQUEST, running=[])
    bot.owner("add", title="One")
    post_worker_request(box, "listen", **POLL_REQUEST | {"wait": True})
    bot.stop()
    bot.clock.set_time(bot.clock.time.replace(hour=12))
    bot.start().advance_clock("2m")
    assert get_worker_state(bot.owner, "box")["state"] == "unreachable"
    assert post_worker_request(box, "listen", **POLL_REQUEST | {"running": [1]})["stop"] == []


@pytest.mark.parametrize("interface", [Interface.CHAT, Interface.HTTP, Interface.MCP])
def test_worker_operations_are_not_exposed_on_other_interfaces(interface):
    assert get_catalog(Interface.WORKER)
    assert not get_catalog(Interface.WORKER).keys() & get_catalog(interface).keys()


def test_morning_pass_reserves_no_slice_for_remote_worker(bot):
    post_worker_request(bot.add_agent("box"), "join", registration=REGISTER_REQUEST, running=[])
    wait_until(lambda: all(member["seen_at"] for member in bot.owner("member list")["items"]))
    bot.owner("add", title="For a person", project="none", priority="urgent")
    bot.owner("pass", name="morning")
    assert bot.owner("show", id=1)["reserved_for"] is None
