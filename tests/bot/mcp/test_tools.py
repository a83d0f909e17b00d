"""The MCP tool list and the tools' results."""

import json
import re
import shlex
import tomllib

import jsonschema
import pytest
from mcp import MCPError

from crewboard.bot.mcp import protocol, tools
from crewboard.bot.mcp.tools import format_tool_hint
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from tests.support import plans

WORKER_TOOLS = {
    *("task_list", "task_claim", "task_unclaim", "task_report", "get_plan", "queue_list", "queue_validate"),
    *("watch_job", "get_job_status", "get_job_logs"),
}
ORCHESTRATOR_TOOLS = {
    "task_verify",
    "validate_plan",
    "queue_create",
    "queue_move",
    "queue_remove",
    "queue_run",
}
TASK_FIELDS = {"id", "kind", "title", "status", "priority", "assignee", "reason", "commit"}
JOB_FIELDS = {"id", "status", "command", "cwd", "exit_code", "retries", "pid"}


def test_member_can_list_and_call_only_tools_of_its_role(board, connect):
    worker, lead = connect(board.add_agent("ada")), connect(board.add_agent("lead", "orchestrator"))
    all_tool_names = connect(board.owner).get_tools_by_name().keys()
    worker_tool_names = worker.get_tools_by_name().keys()
    lead_tool_names = lead.get_tools_by_name().keys()
    assert WORKER_TOOLS <= worker_tool_names < lead_tool_names < all_tool_names
    assert lead_tool_names - worker_tool_names >= ORCHESTRATOR_TOOLS
    for member in (worker, lead):
        unlisted_names = all_tool_names - member.get_tools_by_name().keys()
        assert {member.assert_error(name).code for name in unlisted_names} == {"FORBIDDEN"}


def test_role_change_applies_to_next_call(board, connect):
    lead = connect(board.add_agent("lead", "orchestrator"))
    lead("queue_create", queue="docs")
    board.owner("member role", name="lead", role="worker")
    assert lead.assert_error("queue_create", queue="more").code == "FORBIDDEN"


def test_every_operation_is_tool_unless_secret_or_streaming(board, connect):
    owner = connect(board.owner)
    excluded_names = get_catalog(Interface.HTTP).keys() - get_catalog(Interface.MCP).keys()
    assert excluded_names >= {"member add", "member token", "member invite", "watch", "job watch"}
    assert not any(operation.secret for operation in get_catalog(Interface.MCP).values())
    assert len(owner.get_tools_by_name()) == len(get_catalog(Interface.MCP))
    assert owner.assert_error("member_token", name="owner").code == "NOT_FOUND"


def test_tools_have_self_contained_schemas_and_mutation_hints(board, connect):
    tools_by_name = connect(board.owner).get_tools_by_name()
    for tool in tools_by_name.values():
        jsonschema.Draft202012Validator.check_schema(tool.input_schema)
        assert re.fullmatch(r"[a-z_]{1,40}", tool.name)
        assert not re.search(r"\$ref|--\w|standard input|HEAD", tool.model_dump_json())

    def get_mutation_hints(*names):
        annotations = [tools_by_name[name].annotations for name in names]
        return {(hints.read_only_hint, hints.destructive_hint) for hints in annotations}

    assert get_mutation_hints("task_list", "queue_validate", "watch_job") == {(True, False)}
    assert get_mutation_hints("task_claim", "validate_plan") == {(False, False)}
    assert get_mutation_hints("task_cancel", "job_clean", "job_enqueue") == {(False, True)}


def test_self_approval_is_rejected_over_mcp(board, connect):
    owner = connect(board.owner)
    owner("task_claim", id=owner("task_add", title="Mine")["id"])
    owner("task_report", id=1, evidence="Trust me")
    assert "override" not in owner.get_tools_by_name()["task_verify"].input_schema["properties"]
    assert owner.assert_error("task_verify", id=1, approve=True).code == "SELF_VERIFY"
    assert (
        owner.assert_error("task_verify", id=1, approve=True, override=True).code == "CONFIRMATION_REQUIRED"
    )
    assert owner("task_show", id=1)["status"] == "review"


def test_misspelled_name_error_suggests_closest_match(board, connect):
    ada = connect(board.add_agent("ada"))
    error = ada.assert_error("task_claim", wiat="10s")
    assert (error.code, error.hint) == ("INVALID_INPUT", "task_claim takes id, wait, tag, project.")
    assert "Did you mean wait?" in error.message
    assert "Did you mean task_claim?" in ada.assert_error("task_clam").message
    assert "`task_list(all=true)`" in ada.assert_error("task_show", id=7).hint


@pytest.mark.parametrize(
    "hint, expected",
    [
        ("`claim --wait 10m` waits.", '`task_claim(wait="45s")` waits.'),
        ("Write `verify 3 --reject --note TEXT`.", "Write `task_verify(id=3, reject=true, note=…)`."),
        ("`queue run docs --parallel-run 2`", '`queue_run(queue=["docs"], parallel_run=2)`'),
        ("`job logs j4 --follow`", '`watch_job(id="j4")`'),
        ("Add --dry-run, or see `queue list`.", "Add dry_run, or see `queue_list`."),
        ("`member token ada`", "`crewboard member token ada`"),
        ("`verify 3 --approve --override`", "`crewboard verify 3 --approve --override`"),
    ],
)
def test_hint_is_rewritten_as_tool_call(hint, expected):
    assert format_tool_hint(hint) == expected


def test_results_are_truncated_and_report_omitted_counts(board, connect):
    for number in range(25):
        board.owner("add", title=f"Slice {number}")
        board.owner("comment", id=1, text=f"Comment {number}")
    ada = connect(board.add_agent("ada"))
    page = ada("task_list")
    assert (len(page["items"]), page["total"], page["pages"]) == (20, 25, 2)
    task = page["items"][0]
    assert task.keys() >= TASK_FIELDS
    assert {name for name, value in task.items() if value in (None, "", [])} == {
        "assignee",
        "reason",
        "commit",
    }
    assert not task.keys() & {"attempt", "slices_total", "created_at"}
    assert len(ada("task_list", limit=25)["items"]) == 25
    assert ada("task_list", mine=True)["items"] == []
    task = ada("task_show", id=1)
    assert (len(task["events"]), task["events_omitted"], task["comments_omitted"]) == (10, 16, 5)
    assert (task["comments"][-1]["text"], task["attempts"]) == ("Comment 24", [])


def test_orchestrator_runs_queue_to_completion(board, connect):
    lead, ada = connect(board.add_agent("lead", "orchestrator")), board.add_agent("ada")
    for name in ("client", "api"):
        plan = lead(
            "plan_add", file={"name": name, "slices": [{"key": "main", "title": f"Write the {name}"}]}
        )
    assert (plan["verified"], plan["verification_errors"], plan["queue"]) == (True, [], "default")
    assert lead("validate_plan", name="api")["slices"][0].keys() >= TASK_FIELDS | {"key"}
    lead("queue_move", plan="api", front=True)
    assert lead("queue_remove", id="client")["queue"] is None

    report = lead("queue_validate")
    queue = report["queues"]["default"]
    assert (report["cross_queue_warnings"], queue["order_problems"], queue["job_id"]) == ([], [], None)
    assert (queue["runnable"], queue["runner_active"], queue["front"]["stopped_by"]) == (True, False, None)
    assert '`queue_run(queue=["default"])`' in queue["next_action"]

    [run] = lead("queue_run")["runs"]
    assert run["queue"] == "default"
    watch_result = lead("watch_job", id=run["job_id"], timeout="0.05s")
    assert watch_result["status"] == "running"
    for link in (run["watch_url"], watch_result["watch_url"]):
        assert "queue run default" in board.http.get(link).text
    board.wait_until_idle()
    plans.finish_slice(board, ada, plans.get_first_slice_id(plan))
    final_result = lead("watch_job", id=run["job_id"])
    assert final_result["status"] == "completed"
    assert "api" in final_result["output"]
    assert lead("get_plan", id=plan["id"])["slices"][0]["status"] == "completed"


def test_watch_job_returns_log_tail(board, connect):
    lead, ada = connect(board.add_agent("lead", "orchestrator")), connect(board.add_agent("ada"))
    job = lead("job_enqueue", command="seq 500", cwd=str(board.directory), metadata={"none": None})["id"]
    watch_result = lead("watch_job", id=job)
    assert watch_result.keys() >= JOB_FIELDS
    assert (watch_result["exit_code"], watch_result["metadata"]) == (0, {"none": None})
    assert watch_result["output"].split() == [str(number) for number in range(471, 501)]
    assert lead("get_job_logs", id=job)["text"].split() == [str(number) for number in range(401, 501)]
    assert "watch_job" in lead.assert_error("get_job_logs", id=job, follow=True).hint
    assert "output" not in ada("watch_job", id=job)
    assert ada.assert_error("get_job_logs", id=job).code == "FORBIDDEN"
    assert board.owner.request_text("job wait", id=job, tail=2).endswith("499\n500\n")


def test_very_long_log_line_is_truncated(board, connect):
    lead = connect(board.owner)
    job = lead("job_enqueue", command="seq 200000 | tr '\\n' ' '", cwd=str(board.directory))["id"]
    for text in (lead("watch_job", id=job)["output"], lead("get_job_logs", id=job)["text"]):
        assert len(text) == 20_000
        assert text.split()[-1] == "200000"


def test_guides_are_filtered_by_role(board, connect):
    ada, lead = connect(board.add_agent("ada")), connect(board.add_agent("lead", "orchestrator"))
    assert [prompt.name for prompt in ada.call_method("list_prompts").prompts] == ["worker_guide"]
    uri = lead.call_method("list_resources").resources[1].uri
    text = lead.call_method("read_resource", uri).contents[0].text
    assert text == lead.call_method("get_prompt", "orchestrator_guide").messages[0].content.text
    assert "queue_validate" in text
    with pytest.raises(MCPError, match="no guide"):
        ada.call_method("get_prompt", "orchestrator_guide")


def test_guides_mention_only_tools_available_to_their_role():
    for guide in protocol.GUIDES:
        assert set(re.findall(r"`(\w+)`", guide.text)) <= {
            operation.tool_name for operation in tools.list_operations_for_role(guide.role)
        }
    instructions = protocol.render_guide_template("instructions")
    assert set(re.findall(r"\w+_\w+", instructions)) <= tools.get_tool_operations().keys()
    assert len(instructions) < 2000


def test_adding_agent_prints_mcp_client_configuration(new_board):
    board = new_board(server={"public_url": "https://board.example.org/crew/"})
    text = board.owner.request_text("member add", name="ada", agent=True)
    url, bearer = "https://board.example.org/crew/mcp", "Bearer " + re.search(r"TOKEN=(\S+)", text)[1]
    for program in ("claude", "gemini"):
        arguments = shlex.split(re.search(rf"^{program} mcp add .*", text, re.MULTILINE)[0])
        assert arguments[-6:] == [
            "--transport",
            "http",
            "crewboard",
            url,
            "--header",
            f"Authorization: {bearer}",
        ]
    codex = tomllib.loads(re.search(r"\[mcp_servers.*\n.*\n.*", text)[0])["mcp_servers"]["crewboard"]
    assert codex == {"url": url, "http_headers": {"Authorization": bearer}}
    json_config = json.loads(re.search(r'\{"mcpServers.*', text)[0])["mcpServers"]["crewboard"]
    assert json_config == {"type": "http", "url": url, "headers": {"Authorization": bearer}}
    assert "/mcp" not in board.owner.request_text("member add", name="bob")


def test_write_repeated_with_idempotency_key_is_applied_once(board, connect):
    owner = connect(board.owner)
    for tool in owner.get_tools_by_name().values():
        assert ("idempotency_key" in tool.input_schema["properties"]) != tool.annotations.read_only_hint
    assert [owner("task_add", title="Once", idempotency_key="k")["id"] for _ in range(2)] == [1, 1]
    assert owner.assert_error("task_add", title="Other", idempotency_key="k").code == "CONFLICT"
    for invalid_key in ("k" * 201, "k\0"):
        assert (
            owner.assert_error("task_add", title="Other", idempotency_key=invalid_key).code == "INVALID_INPUT"
        )
    assert owner("task_list", idempotency_key="k")["total"] == 1


def test_pass_tool_returns_counts(board, connect):
    board.owner("story", title="Checkout", body="- Cart\n- Payment")
    counts = connect(board.owner)("pass", name="morning")
    assert 2 in counts.values() and counts.keys() == board.owner("pass", name="morning").keys() - {"error"}
