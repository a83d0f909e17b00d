"""The documented transition table, tested through the API."""

import pytest

from tests.support.clients import OperationError
from tests.support.tasks import add_claimed_slice, add_reported_slice, complete_slice, get_task_status

VERBS = {
    "accept": ("owner", "accept", {}),
    "claim": ("coder", "claim", {}),
    "unclaim": ("coder", "unclaim", {"reason": "x"}),
    "report": ("coder", "report", {"evidence": "x"}),
    "ask": ("coder", "ask", {"question": "x"}),
    "approve": ("owner", "verify", {"approve": True}),
    "reject": ("owner", "verify", {"reject": True, "note": "x"}),
    "retry": ("owner", "retry", {}),
    "cancel": ("owner", "cancel", {}),
    "reopen": ("owner", "reopen", {}),
}
TRANSITIONS = {
    "proposed": {"accept": "pending", "cancel": "cancelled"},
    "pending": {"claim": "in_progress", "cancel": "cancelled"},
    "in_progress": {"unclaim": "pending", "report": "review", "ask": "blocked", "cancel": "cancelled"},
    "review": {"approve": "completed", "reject": "in_progress", "ask": "blocked", "cancel": "cancelled"},
    "blocked": {"retry": "in_progress", "cancel": "cancelled"},
    "completed": {"reopen": "pending"},
    "cancelled": {"reopen": "pending"},
}


def create_slice_with_status(status, owner, coder):
    return {
        "proposed": lambda: coder("add", title="x")["id"],
        "pending": lambda: owner("add", title="x")["id"],
        "in_progress": lambda: add_claimed_slice(coder),
        "review": lambda: add_reported_slice(coder),
        "blocked": lambda: coder("ask", id=add_claimed_slice(coder), question="x")["id"],
        "completed": lambda: complete_slice(coder, owner("add", title="x")["id"])["id"],
        "cancelled": lambda: owner("cancel", id=owner("add", title="x")["id"])["id"],
    }[status]()


@pytest.mark.parametrize("status", TRANSITIONS)
def test_status_allows_only_its_transitions(board, status):
    members = {"owner": board.owner, "coder": board.add_agent("coder")}
    task, transitions = create_slice_with_status(status, **members), {}
    for verb, (member, operation, options) in VERBS.items():
        try:
            transitions[verb] = members[member](operation, id=task, **options)["status"]
            task = create_slice_with_status(status, **members)
        except OperationError as error:
            assert (error.status, "`crewboard " in error.hint) == (409, True), error
            assert get_task_status(board, task) == status
    assert transitions == TRANSITIONS[status]


def test_every_transition_records_event(board):
    complete_slice(board.add_agent("coder"), board.owner("add", title="x")["id"])
    events = board.owner("show", id=1)["events"]
    assert [(event["type"], event["actor"]) for event in events] == [
        ("task:added", "owner"),
        ("task:claimed", "coder"),
        ("task:reported", "coder"),
        ("task:approved", "owner"),
    ]
