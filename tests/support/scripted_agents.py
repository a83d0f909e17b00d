"""Scripted agents of kind `command`. Each run executes the next bash step, and the last step repeats."""

import json
import shlex

from tests.support.wait_utils import wait_until

_RUNNER_TEMPLATE = """
run=1
until mkdir "{directory}/run$run" 2>/dev/null; do run=$((run + 1)); done
PROMPT="{directory}/run$run/prompt"
cat > "$PROMPT.new" && mv "$PROMPT.new" "$PROMPT"
. "{directory}/step$((run < {steps} ? run : {steps}))"
"""


def build_json_command(**fields):
    return f"printf '%s\\n' {shlex.quote(json.dumps(fields))}"


APPROVE_COMMAND = build_json_command(verdict="approve", note="It does what the plan says.", findings=[])


class ScriptedAgent:
    def __init__(self, directory, role, *steps, **settings):
        self.directory = directory
        directory.mkdir()
        for step_number, step in enumerate(steps, 1):
            (directory / f"step{step_number}").write_text(step)
        (directory / "agent").write_text(_RUNNER_TEMPLATE.format(directory=directory, steps=len(steps)))
        self.settings = {
            "kind": "command",
            "roles": role,
            "command": ["bash", str(directory / "agent")],
            **settings,
        }

    @property
    def run_count(self):
        return len(list(self.directory.glob("run*/prompt")))

    def wait_for_prompt(self, run_number):
        prompt_path = self.directory / f"run{run_number}" / "prompt"
        wait_until(prompt_path.exists, f"the prompt of run {run_number}")
        return prompt_path.read_text()


def wait_for_status(client, task_id, *statuses):
    """Wait until the task has one of `statuses` and no pending action, and return the task."""

    def get_task_if_ready():
        task = client("show", id=task_id)
        return task if task["status"] in statuses and not task["pending_action"] else None

    return wait_until(get_task_if_ready, f"task {task_id} to be {' or '.join(statuses)}")


def wait_for_escalation(board):
    """Wait for an escalation and return it. There must be exactly one."""
    (escalation,) = wait_until(lambda: board.owner("escalations")["items"], "an escalation")
    return escalation


def get_agent_state(board, name):
    return next(agent for agent in board.owner("status")["agents"] if agent["name"] == name)
