"""Handling of a planner's reply: it becomes a validated plan, is retried once with its errors, or is escalated.

A stopped front gets one correction from the planner, and is not escalated while that correction is pending.
"""

from collections.abc import Sequence

from sqlalchemy import exists, select

from crewboard.models.agents import registry, replies
from crewboard.models.agents.replies import Json
from crewboard.models.core.enums import BOT_ACTOR, Actor, Status, TaskKind
from crewboard.models.core.errors import InvalidInputError
from crewboard.models.messages import escalations
from crewboard.models.plans import sync
from crewboard.models.plans.records import PlanRow, find_story_plan
from crewboard.models.plans.schema import PlanSpec, make_slug, parse_plan
from crewboard.models.plans.validation import PlanValidator, RepositoryFileIndex
from crewboard.models.queues import placement
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.agents import AgentRun, RunOutcome
from crewboard.models.tables.messages import ESCALATION, EscalationCause
from crewboard.models.tables.plans import PLAN, PlanLocation
from crewboard.models.tables.tasks import TASK, Task
from crewboard.models.tasks import actions, blockers, edits, stories

PLAN_AGAIN_OPTION = "Plan it again"
_MAX_PLANNER_RUNS = 2

_UNESCALATED_STOPPED_SLICES = Statement[Task](
    select(TASK).where(
        TASK.c.kind == TaskKind.SLICE,
        TASK.c.status.in_([Status.BLOCKED, Status.UNMERGED]),
        TASK.c.pending_action.is_(None),
        ~exists().where(ESCALATION.c.task_id == TASK.c.id, ESCALATION.c.closed_at.is_(None)),
        ~exists().where(
            ~PLAN.c.is_finalized, PLAN.c.fixes == TASK.c.id, PLAN.c.location != PlanLocation.SHELF
        ),
    )
)


def add_correction(tx: Transaction, planner: Actor, stopped_task: Task, spec: PlanSpec) -> PlanRow:
    """Add a corrective plan for `stopped_task`.

    The plan cannot edit that slice's checks, and it inherits that slice's protected paths.
    """
    slices = [
        slice_spec.model_copy(
            update={"protect": list(dict.fromkeys([*slice_spec.protect, *stopped_task.protect]))}
        )
        for slice_spec in spec.slices
    ]
    title = spec.title or f"Correction for #{stopped_task.id}"
    story = edits.add_story(
        tx, planner, title, stopped_task.priority, plan=spec.intent, project=stopped_task.project
    )
    plan = sync.convert_story_to_plan(
        tx,
        planner,
        story,
        placement.get_correction_queue(tx, stopped_task),
        name=spec.name,
        fixed_task_id=stopped_task.id,
    )
    return sync.sync_slices(tx, planner, plan, spec.model_copy(update={"slices": slices}))


def escalate_stopped_slice(tx: Transaction, stopped_task: Task, reason: str) -> None:
    """Raise the escalation that `stopped_task` would have had if no correction had been attempted."""
    is_unmerged = stopped_task.status is Status.UNMERGED
    cause = EscalationCause.UNMERGED if is_unmerged else EscalationCause.ATTEMPTS
    options = blockers.CONFLICT_OPTIONS if is_unmerged else blockers.DEFAULT_OPTIONS
    subject = escalations.format_task_subject(stopped_task.id)
    text = f"{stopped_task.reason}\n{reason}"
    escalations.raise_escalation(tx, BOT_ACTOR, subject, cause, text, options, stopped_task.id)


def escalate_uncorrected_slices(tx: Transaction) -> None:
    """Escalate stopped slices whose correction was cancelled, shelved, or landed without restarting them."""
    for stopped_task in tx.fetch_rows(_UNESCALATED_STOPPED_SLICES):
        escalate_stopped_slice(tx, stopped_task, "Its correction has not restarted it.")


def list_previous_errors(tx: Transaction, run: AgentRun) -> list[str]:
    """Return the errors in the planner's previous replies to the same request."""
    failed_runs = tx.find_rows(
        AgentRun,
        task_id=run.task_id,
        generation=run.generation,
        role=AgentRole.PLAN,
        outcome=RunOutcome.FAILED,
    )
    return [failed_run.note or "" for failed_run in failed_runs]


def accept_plan(
    tx: Transaction, run: AgentRun, task: Task, objects: Sequence[Json], file_index: RepositoryFileIndex
) -> None:
    """Store and admit the plan in `objects`.

    If the reply is not a valid plan, raise an error that describes why, which rolls back the caller's transaction.
    """
    planner = registry.get_agent_actor(tx.settings, run.agent, AgentRole.PLAN)
    raw_plan = next((value for value in reversed(objects) if "slices" in value), None)
    if raw_plan is None and (question := replies.parse_last_reply(objects, replies.QuestionReply)):
        return abandon_planning(tx, task, f"{planner.name} asks: {question.question}", question.options)
    if raw_plan is None:
        raise InvalidInputError(
            "The reply contains no plan.", "Print one JSON object with the fields name and slices."
        )
    spec = _parse_plan_spec(raw_plan, task)
    task = actions.finish_agent_request(tx, task)
    if task.kind is TaskKind.STORY and not stories.is_awaiting_split(tx, task):
        return None
    if task.kind is TaskKind.STORY:
        plan = _populate_story(tx, planner, task, spec)
    else:
        plan = add_correction(tx, planner, task, spec)
    validation_result = PlanValidator(tx, file_index).validate_plan(plan)
    if errors := [
        *validation_result.errors,
        *(problem.message for problem in validation_result.order_problems),
    ]:
        raise InvalidInputError(
            " ".join(errors[:10]), "Cite only paths that exist, or that an earlier slice creates."
        )
    return placement.place_plan(tx, planner, plan, file_index)


def handle_invalid_plan(tx: Transaction, run: AgentRun, task: Task) -> None:
    """Abandon planning if the planner has failed twice. Call after `run` has ended as failed.

    After the first failure the request stays pending, so the planner runs again.
    """
    errors = list_previous_errors(tx, run)
    if len(errors) >= _MAX_PLANNER_RUNS:
        abandon_planning(
            tx, task, f"{run.agent} twice failed to give a valid plan (job j{run.job_id}). {errors[-1]}"
        )


def abandon_planning(tx: Transaction, task: Task, reason: str, options: Sequence[str] = ()) -> None:
    task = actions.finish_agent_request(tx, task)
    if task.kind is TaskKind.SLICE:
        escalate_stopped_slice(tx, task, f"There is no correction: {reason}")
    elif stories.is_awaiting_split(tx, task):
        text = f"{reason}\nAnswer with guidance for the planner, or with a list to make the slices from."
        choices = (*(options or [PLAN_AGAIN_OPTION]), stories.SINGLE_SLICE_OPTION, blockers.CANCEL_OPTION)
        subject = escalations.format_task_subject(task.id)
        escalations.raise_escalation(
            tx, BOT_ACTOR, subject, EscalationCause.UNPLANNED, text, choices, task.id
        )


def _parse_plan_spec(raw_plan: Json, task: Task) -> PlanSpec:
    """Parse `raw_plan`. The project is always the story's, whatever the planner specifies."""
    fields = {name: value for name, value in raw_plan.items() if name not in ("cost_usd", "project")}
    spec = parse_plan(fields | {"name": fields.get("name") or make_slug(task.title) or "story"})
    if spec.cwd or any(slice_spec.cwd for slice_spec in spec.slices):
        raise InvalidInputError(
            "A planner cannot choose a cwd.", "Omit it. With no project, give no commands."
        )
    return spec


def _populate_story(tx: Transaction, planner: Actor, story: Task, spec: PlanSpec) -> PlanRow:
    """Store `spec` as the story's plan, which goes to the pool unless the story names a queue."""
    plan = find_story_plan(tx, story.id) or sync.convert_story_to_plan(
        tx, planner, story, None, name=spec.name
    )
    return sync.sync_slices(tx, planner, plan, spec)
