"""Expected responses: a permitted request succeeds, and any other fails without changing state."""

import re

from tests.state_machine.oracle.roles import can_orchestrate, get_required_role, has_role, is_person
from tests.state_machine.snapshot import CLOSED_STATUSES, STOPPED_STATUSES

_PRIORITIES = ["urgent", "high", "normal", "low"]
_READ_OPERATION_PATTERN = re.compile(
    "board|inbox|digest|history|escalations|whoami|transfer read|queue validate|plan show|worker greet"
    "|(.* )?(list|status|watch)|job (inspect|logs|wait|link)"
)


def check_response(step, transition_checker):
    if step.member_name is None:
        return
    assert step.status < 500, f"An internal error: {step.response_text}"
    if _READ_OPERATION_PATTERN.fullmatch(step.operation) or step.is_repeat or not step.ok:
        _assert_no_changes(step)
    if step.is_repeat:
        return
    if step.member_name not in step.before.members:
        assert step.status == 401, f"Expected 401 for a removed member; got {step.status}."
    elif not has_role(step.before, step.member_name, get_required_role(step.operation)):
        assert step.status == 403, f"Expected 403 for an insufficient role; got {step.status}."
    elif step.operation == "claim":
        _assert_best_slice_claimed(step)
    elif step.operation == "list" and step.params == {"claimable": True, "limit": 200} and step.data:
        expected = [task.id for task in list_claimable_slices(step.before, step.member_name)]
        assert [item["id"] for item in step.data["items"]] == expected, (
            f"The claimable slices are {expected}."
        )
    elif (task := step.before.tasks.get(step.params.get("id"))) and task.kind == "slice":
        permitted = _is_permitted(step, task, transition_checker.task_states[task.id])
        assert permitted in (None, step.ok), f"Expected ok={permitted}; got status {step.status}."


def list_claimable_slices(snapshot, member):
    """Return the slices that `member` can claim, in claim order."""
    ready_slices = [
        task for task in snapshot.list_slices("pending") if snapshot.is_ready(task) and not task.run
    ]
    eligible_slices = [task for task in ready_slices if task.reserved_for in (None, member)]
    return sorted(eligible_slices, key=lambda task: (_PRIORITIES.index(task.priority), task.id))


def _assert_no_changes(step):
    # The evidence of a late report is stored as a comment.
    allowed_events = ["task:commented"] if step.operation == "report" and not step.ok else []
    assert [event.type for event in step.events] in ([], allowed_events), (
        "The request recorded an unexpected event."
    )
    assert not (changed := step.before.list_differences(step.after)), (
        f"The request unexpectedly changed {changed}."
    )


def _assert_best_slice_claimed(step):
    snapshot, claim_filter = step.before, step.params

    def matches_filter(task):
        if "id" in claim_filter:
            return task.id == claim_filter["id"]
        attempts = snapshot.attempts.get(task.id, ())
        was_unclaimed = any(
            (attempt.worker, attempt.outcome) == (step.member_name, "unclaimed") for attempt in attempts
        )
        has_tag = "tag" not in claim_filter or claim_filter["tag"] in task.tags
        return (
            has_tag
            and claim_filter.get("project") in (None, task.project or "none")
            and (task.reserved_for or not was_unclaimed)
        )

    expected = [
        task.id for task in list_claimable_slices(snapshot, step.member_name) if matches_filter(task)
    ][:1]
    claimed = [event.task_id for event in step.events if event.type == "task:claimed"][:1]
    assert claimed == expected and step.ok == bool(expected), (
        f"Expected a claim of {expected}; got {claimed}."
    )


def _is_permitted(step, task, task_state):
    """Return whether the request is permitted, or None if that depends on more than status and member."""
    member_name, params, status = step.member_name, step.params, task.status
    is_holder, is_human = task_state.holder == member_name, is_person(step.before, member_name)
    is_current = params.get("attempt") in (None, task.attempt)
    match step.operation:
        case "accept":
            return status == "proposed"
        case "heartbeat":
            return status == "in_progress" and is_holder
        case "report":
            return (
                status == "in_progress"
                and is_holder
                and is_current
                and ("commit" in params) == bool(task.project)
            )
        case "unclaim":
            return status == "in_progress" and (is_holder or can_orchestrate(step.before, member_name))
        case "ask":
            return status in ("in_progress", "review") and is_holder
        case "verify" if params.get("reject"):
            return status == "review" and is_current and "note" in params
        case "verify":
            overrides = (
                bool(params.get("override"))
                and step.confirmed
                and has_role(step.before, member_name, "owner")
            )
            return (
                status == "review"
                and is_current
                and (member_name not in task_state.past_holders or overrides)
            )
        case "cancel":
            return status not in ("landing", *CLOSED_STATUSES)
        case "reopen":
            return status in CLOSED_STATUSES and (is_human or None)
        case "retry":
            return status in STOPPED_STATUSES and ((is_human and "commit" not in params) or None)
        case "comment" | "show":
            return True
    return None
