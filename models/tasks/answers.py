"""Handling of answers to escalations."""

from crewboard.models.agents import availability, budget, review_results
from crewboard.models.core.enums import Actor, Role, Status
from crewboard.models.members.members import require_role
from crewboard.models.messages import escalations, outbox
from crewboard.models.queues.commands import handle_queue_answer
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Transaction
from crewboard.models.system import events
from crewboard.models.tables.messages import Escalation, EscalationCause
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import actions, blockers, dependencies, edits, records, stories
from crewboard.models.tasks.views import TaskSummary


def answer_escalation(tx: Transaction, actor: Actor, escalation: Escalation, text: str) -> Escalation:
    require_role(actor, Role.ORCHESTRATOR, "answer an escalation")
    text = _match_option(escalation, text)
    escalation = escalations.close_escalation(tx, escalation, actor, text)
    if escalation.cause is EscalationCause.AGENT:
        availability.handle_agent_answer(tx, actor, escalation.subject, text)
    elif escalation.cause is EscalationCause.BUDGET:
        budget.handle_budget_answer(tx, actor, text)
    if escalation.task_id is None:
        if slice_escalation := handle_queue_answer(tx, actor, escalation, text):
            answer_escalation(tx, actor, slice_escalation, text)
        return escalation
    task = records.get_task(tx, escalation.task_id)
    # The bot's own options are commands. A worker's options are plain text, whatever they say.
    if text == blockers.CANCEL_OPTION and escalation.cause is not EscalationCause.QUESTION:
        edits.cancel_task(tx, actor, task.id, escalation.text)
    elif escalation.cause is EscalationCause.UNPLANNED:
        _handle_planning_answer(tx, actor, task, text, is_option=text in escalation.options)
    elif escalation.cause is EscalationCause.REVIEW:
        review_results.handle_review_answer(tx, actor, task, text)
    else:
        _resume_with_answer(tx, actor, task, escalation, text)
    return escalation


def _handle_planning_answer(
    tx: Transaction, actor: Actor, story: Task, text: str, *, is_option: bool
) -> None:
    """Turn a list into slices. Other text guides the planner or, without a planner, becomes a single slice."""
    if text == stories.SINGLE_SLICE_OPTION:
        stories.add_single_slice(tx, actor, story, story.plan)
        return
    blockers.enforce_question_limit(tx, actor, story)
    # A planner may have numbered its options, which does not make an option a list.
    is_split = not is_option and stories.add_slices_from_outline(tx, actor, story, text)
    if not (is_split or actions.request_agent(tx, story, AgentRole.PLAN)):
        stories.add_single_slice(tx, actor, story, f"{story.plan}\n\n{text}".strip())


def _resume_with_answer(tx: Transaction, actor: Actor, task: Task, escalation: Escalation, text: str) -> None:
    if escalation.cause is EscalationCause.PREREQUISITE:
        task = dependencies.drop_cancelled_prerequisites(tx, task)
    if escalation.cause is EscalationCause.UNMERGED and text == blockers.LAND_AGAIN_OPTION:
        task = records.update_task(tx, task, resumes_at=Status.LANDING)
    events.record_event(tx, actor, "task:answered", task.id, text=text, addressee=task.assignee)
    task = blockers.resume_slice(tx, actor, task, None, notify_holder=False)
    if escalation.cause is EscalationCause.QUESTION and task.assignee and task.assignee != actor.name:
        data = {
            "task": TaskSummary.from_row(task),
            "actor": actor.name,
            "question": escalation.text,
            "answer": text,
        }
        outbox.notify_member(tx, task.assignee, "notices/answered", data)


def _match_option(escalation: Escalation, text: str) -> str:
    """Return the option that `text` spells, so that typing an option equals pressing its button, or else `text`."""
    normalized_text = text.casefold().rstrip(".!")
    if escalation.cause is not EscalationCause.QUESTION and normalized_text == "cancel":
        normalized_text = blockers.CANCEL_OPTION.casefold()
    return next((option for option in escalation.options if option.casefold() == normalized_text), text)
