"""Member roles, and the operations that each role permits."""

import re

BOT, RUNNER, COMPETITION = "crewboard", "crewboard:run", "crewboard:compete"

_WORKER_OPERATION_PATTERN = re.compile(
    "board|list|show|inbox|digest|history|status|escalations|whoami|help|open|subscribe|watch"
    "|claim|report|unclaim|heartbeat|ask|comment|add|story|edit"
    "|recurring list|plan (show|list)|queue (list|validate)|member list|transfer read"
    "|job (status|list|inspect|wait|logs|watch|link|config)|worker .*"
)
_OWNER_OPERATION_PATTERN = re.compile("member (add|invite|token|role|remove)|here")


def get_required_role(operation):
    if _WORKER_OPERATION_PATTERN.fullmatch(operation):
        return "worker"
    return "owner" if _OWNER_OPERATION_PATTERN.fullmatch(operation) else "orchestrator"


def has_role(snapshot, name, role):
    role_order = ["worker", "orchestrator", "owner"]
    member_role = (
        "orchestrator" if name == BOT else snapshot.members[name].role if name in snapshot.members else None
    )
    return member_role is not None and role_order.index(member_role) >= role_order.index(role)


def can_orchestrate(snapshot, name):
    return has_role(snapshot, name, "orchestrator")


def is_person(snapshot, name):
    return name in snapshot.members and not snapshot.members[name].is_agent
