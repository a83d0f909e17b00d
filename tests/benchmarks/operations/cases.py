"""Benchmark cases. Each sets up its operation's preconditions, yields the parameters, and may clean up."""

from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from crewboard.models.core.enums import PassName
from crewboard.models.system import events
from tests.benchmarks.backlog import COMMON_WORD, TAGS
from tests.benchmarks.operations.board_setups import OTHER, REMOTE, TITLE, WORKER

OPERATIONS = get_catalog(Interface.ALL | Interface.WORKER)


class Case(NamedTuple):
    # The operation's name, optionally followed by options.
    label: str
    setup: Callable
    # A substring of the error message, if an error is the expected response.
    expected_error: str | None = None
    skips: tuple[str, ...] = ()

    @property
    def operation(self):
        return OPERATIONS[
            max((name for name in OPERATIONS if f"{self.label} ".startswith(f"{name} ")), key=len)
        ]


CASES = []


def register_case(*labels, **options):
    def register_setup(set_up_case):
        CASES.extend(Case(label, contextmanager(set_up_case), **options) for label in labels)

    return register_setup


def register_simple_case(label, params=lambda board: {}, **options):
    @register_case(label, **options)
    def set_up_case(board):
        yield params(board) if callable(params) else params


def list_cases():
    """Return the cases in the order that help lists their operations. Fail if an operation has no case."""
    missing = OPERATIONS.keys() - {case.operation.name for case in CASES}
    assert not missing, f"Add a case for {', '.join(sorted(missing))} to {__file__}."
    return sorted(CASES, key=lambda case: list(OPERATIONS).index(case.operation.name))


for _name in (
    *("board", "list", "inbox", "digest", "history", "status", "escalations", "whoami", "help", "open"),
    *("recurring list", "plan list", "queue list", "queue validate", "member list", "subscribe"),
    *("job status", "job list", "job config", "transfer read"),
):
    register_simple_case(_name)

register_simple_case("list --claimable", {"claimable": True})
register_simple_case("list --all", {"all": True})
register_simple_case("list --all --mine", {"all": True, "mine": True})
register_simple_case(f"list --all --tag {TAGS[0]}", {"all": True, "tag": TAGS[0]})
register_simple_case(f"list --all --search {COMMON_WORD}", {"all": True, "search": COMMON_WORD})
register_simple_case(f"list --search {COMMON_WORD} --page 20", {"search": COMMON_WORD, "page": 20})
register_simple_case("list --search t", {"search": "t"})
register_simple_case("list --search 'the to fix'", {"search": "the to fix"})
register_simple_case("list --project app", {"project": "app"})
register_simple_case("show", lambda board: {"id": board.shown_slice})
register_simple_case("plan show", lambda board: {"name": board.shown_plan})
register_simple_case("plan validate", lambda board: {"name": board.shown_plan})
for _name in ("job link", "job inspect", "job wait", "job logs"):
    register_simple_case(_name, lambda board: {"id": board.shown_job})
for _name in PassName:
    register_simple_case(f"pass {_name}", {"name": str(_name)})

register_simple_case("add", lambda board: {"title": TITLE, "plan": board.text})
register_simple_case("add --after", lambda board: {"title": TITLE, "after": board.create_prerequisites()})
register_simple_case("claim ID", lambda board: {"id": board.add_slice()})
register_simple_case("claim --tag unused", {"tag": "unused"}, expected_error="is claimable for you")
register_simple_case("report", lambda board: {"id": board.add_claimed_slice(), "evidence": board.text})
register_simple_case("unclaim", lambda board: {"id": board.add_claimed_slice(), "reason": board.text})
register_simple_case("heartbeat", lambda board: {"id": board.add_claimed_slice()})
register_simple_case("ask", lambda board: {"id": board.add_claimed_slice(), "question": board.text})
register_simple_case("comment", lambda board: {"id": board.add_slice(), "text": board.text})
register_simple_case("edit", lambda board: {"id": board.add_slice(), "plan": f"Now {board.text[:-4]}"})
register_simple_case(
    "edit --after", lambda board: {"id": board.add_slice(), "after": board.create_prerequisites()}
)
register_simple_case("accept", lambda board: {"id": board.add_slice(by=WORKER)})
register_simple_case("assign", lambda board: {"id": board.add_slice(), "name": OTHER})
register_simple_case("cancel", lambda board: {"id": board.add_slice(), "reason": board.text})
register_simple_case("story", lambda board: {"title": TITLE, "body": board.text})
register_simple_case(
    "split", lambda board: {"id": board("story", title=TITLE, body="- One\n- Two\n- Three")["id"]}
)
register_simple_case(
    "recurring stop", lambda board: {"id": board("add", title=TITLE, every="1w")["recurrence"]["id"]}
)


# In chat, `claim` only lists the claimable slices, which `list --claimable` already measures.
@register_case("claim", skips=("Chat",))
def _claim_next_slice(board):
    board.add_slice(priority="urgent")
    yield {}


def _create_reported_slice(board):
    return board("report", WORKER, id=board.add_claimed_slice(by=WORKER), evidence=board.text)["id"]


def _create_slice_with_question(board):
    return board(
        "show", id=board("ask", WORKER, id=board.add_claimed_slice(by=WORKER), question=board.text)["id"]
    )


register_simple_case("verify --approve", lambda board: {"id": _create_reported_slice(board), "approve": True})
register_simple_case(
    "verify --reject", lambda board: {"id": _create_reported_slice(board), "reject": True, "note": board.text}
)
register_simple_case(
    "reopen", lambda board: {"id": board("verify", id=_create_reported_slice(board), approve=True)["id"]}
)
register_simple_case("retry", lambda board: {"id": _create_slice_with_question(board)["id"]})
register_simple_case(
    "answer", lambda board: {"id": _create_slice_with_question(board)["escalation"], "text": board.text}
)
register_simple_case("ack", lambda board: {"id": _create_slice_with_question(board)["escalation"]})


@register_case("compete")
def _start_competition(board):
    task = board.add_slice(project="app")
    yield {"id": task, "plan": ["Rewrite it.", board.text]}
    _cancel_slice(board, task)


def _cancel_slice(board, task):
    # Move the dependents to a new slice first, so that the cancellation does not block them.
    board.add_slice()
    board("cancel", id=task)


@contextmanager
def _create_temporary_queue(board, *, with_plan=True):
    """Yield the names of a new queue and of the plan in it, and remove both afterwards."""
    queue = board("queue create", queue=board.generate_name())["name"]
    plan = board.add_plan(queue=queue) if with_plan else board.generate_name()
    yield queue, plan
    board("cancel", id=board("plan show", name=plan)["id"])
    board("queue pause", queue=queue)
    board("queue delete", queue=queue)


def _register_queue_case(label, params, **options):
    @register_case(label)
    def set_up_case(board):
        with _create_temporary_queue(board, **options) as (queue, plan):
            yield params(board, queue, plan)


_register_queue_case(
    "plan add", lambda board, q, plan: {"file": board.build_plan_file(plan), "queue": q}, with_plan=False
)
_register_queue_case(
    "plan edit", lambda board, _, plan: {"name": plan, "file": board.build_plan_file(plan, "Changed")}
)
_register_queue_case("queue move", lambda board, _, plan: {"plan": plan, "to": "default"})
_register_queue_case("queue remove", lambda board, _, plan: {"plan": plan})
_register_queue_case("queue run", lambda board, queue, _: {"queue": queue})
_register_queue_case("nudge", lambda board, queue, _: {"queue": queue})
_register_queue_case(
    "queue pause", lambda board, queue, _: {"queue": board("queue run", queue=queue) and queue}
)
_register_queue_case("escalate", lambda board, queue, _: {"queue": queue, "text": board.text})
register_simple_case(
    "queue delete", lambda board: {"queue": board("queue create", queue=board.generate_name())["name"]}
)


@register_case("queue create")
def _create_queue(board):
    yield (params := {"queue": board.generate_name()})
    board("queue delete", **params)


@register_case("job enqueue")
def _enqueue_job(board):
    yield {"command": f"true {board.text[:-5]}"}
    for job in board("job list")["items"]:
        if job["lane"] == "command":
            board("job wait", id=job["id"])


@register_case("job retry")
def _retry_job(board):
    job = board.run_job("false")
    yield {"id": job, "reset_count": True}
    board("job wait", id=job)


@register_case("job cancel")
def _cancel_job(board):
    board("pause")
    yield {"id": board("job enqueue", command="true")["id"]}
    board("resume")


@register_case("job clean")
def _clean_jobs(board):
    board.run_job("false")
    yield {"status": "failed", "force": True}


@register_case("job watch", "watch")
def _watch_events(board):
    with board.open_transaction() as tx:
        latest_event_id = events.get_latest_event_id(tx)
    yield {"after": latest_event_id - 20}


@register_case("pause")
def _pause_bot(board):
    yield {}
    board("resume")


@register_case("resume")
def _resume_bot(board):
    board("pause")
    yield {}


@register_case("here")
def _set_team_chat(board):
    yield {}
    board.wait_for_empty_outbox()
    board.use_team_chat()


def _add_member(board):
    return board("member add", name=board.generate_name())["name"]


register_simple_case("member add", lambda board: {"name": board.generate_name()})
register_simple_case("member invite", lambda board: {"name": board.generate_name()})
register_simple_case("member token", lambda board: {"name": _add_member(board)})
register_simple_case("member role", lambda board: {"name": _add_member(board), "role": "orchestrator"})
register_simple_case("member remove", lambda board: {"name": _add_member(board)})


def _build_imported_tasks(board):
    return [
        {"key": board.generate_name(), "source": "a test", "title": TITLE, "plan": board.text}
        for _ in range(3)
    ]


def _build_import_links(board):
    board("transfer add", tasks=(tasks := _build_imported_tasks(board)))
    keys = [task["key"] for task in tasks]
    return [{"key": key, "after": keys[:index]} for index, key in enumerate(keys)]


# In the CLI, `import` sends these operations, and it has its own benchmark row.
register_simple_case("transfer add", lambda board: {"tasks": _build_imported_tasks(board)}, skips=("CLI",))
register_simple_case("transfer link", lambda board: {"links": _build_import_links(board)}, skips=("CLI",))


@register_case("admit")
def _admit_imported_tasks(board):
    board("transfer link", links=_build_import_links(board))
    yield {}


_AGENT_CAPACITY = {"name": "coder", "kind": "command", "slots": 1}
_REGISTER_REQUEST = {
    "instance": "one",
    "home_id": "here",
    "host": "remote",
    "projects": ["site"],
    "agents": [_AGENT_CAPACITY],
}
_INTERRUPTED = {"interruption": "The machine is shutting down."}


def _register_worker(board):
    board("worker join", REMOTE, registration=_REGISTER_REQUEST, running=[])
    return {"version": board("status")["version"], "instance": "one", "running": [], "stopping": []}


def _register_agent_run_case(label, params):
    @register_case(label)
    def set_up_case(board):
        poll_params, task = _register_worker(board), board.add_slice(project="site")
        # An agent is in cooldown after its worker reports an infrastructure error.
        board("resume", agent=REMOTE)
        (assignment,) = board("worker listen", REMOTE, **poll_params, wait=True)["assignments"]
        yield {"run": assignment["run"]} | params(board)
        _cancel_slice(board, task)
        board("worker finish", REMOTE, run=assignment["run"], result=_INTERRUPTED)


register_simple_case("worker greet", lambda board: {"version": board("status")["version"]})
register_simple_case("worker join", {"registration": _REGISTER_REQUEST, "running": []})
register_simple_case("worker listen", lambda board: _register_worker(board) | {"wait": False})
register_simple_case(
    "worker leave", lambda board: _register_worker(board) and {"instance": "one", "running": []}
)
_register_agent_run_case(
    "worker start", lambda board: {"token_digest": board.generate_name().encode().hex().zfill(64)}
)
_register_agent_run_case("worker log", lambda board: {"after": 0, "upto": 1, "lines": [board.text]})
_register_agent_run_case("worker finish", lambda board: {"result": {"infrastructure_error": board.text}})
