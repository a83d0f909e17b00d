"""Runs in the work role, local or remote: their input, and the handling of their results."""

from typing import Annotated

from pydantic import Field

from crewboard.models.agents import competitions, registry, replies
from crewboard.models.agents.replies import Json
from crewboard.models.core.enums import BOT_ACTOR, Actor, AttemptOutcome, Status, TaskAction
from crewboard.models.core.field_types import Text, View
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Transaction
from crewboard.models.system import projects
from crewboard.models.tables.agents import AgentRun
from crewboard.models.tables.tasks import Attempt, Task
from crewboard.models.tasks import blockers, details, leases, submissions
from crewboard.models.tasks.attempts import AttemptRef, find_attempt, update_attempt
from crewboard.models.tasks.records import get_task
from crewboard.models.tasks.views import TaskBrief
from crewboard.models.verification import outcomes
from crewboard.models.verification.schema import CheckKind, Proof, VerificationError


class WorkSpec(View):
    """The input of a run in the work role."""

    task: TaskBrief
    keeps: list[str]
    approach: str | None
    # The commit to continue from. None means the branch tip.
    start_commit: str | None


class WorkResult(View):
    """The output of a run in the work role."""

    commit: Annotated[str, Field(pattern="^[0-9a-f]{40,64}$")] | None = None
    is_changed: bool = False
    objects: list[Json]
    output_tail: Text
    # Why the run is incomplete: it timed out, stopped producing output, or failed without a result.
    failure: Text | None = None


def get_worker_actor(tx: Transaction, name: str) -> Actor:
    return registry.get_agent_actor(tx.settings, name, AgentRole.WORK)


def list_held_slices(tx: Transaction, name: str) -> list[Task]:
    """Return the project slices that `name` holds. A slice stays assigned after a rejection or an answer."""
    return [task for task in tx.find_rows(Task, assignee=name, status=Status.IN_PROGRESS) if task.project]


def build_work_spec(tx: Transaction, attempt_ref: AttemptRef) -> WorkSpec:
    task = get_task(tx, attempt_ref.task_id)
    attempt = find_attempt(tx, attempt_ref)
    return WorkSpec(
        task=details.build_task_brief(tx, task),
        keeps=projects.get_effective_keeps(tx.settings, task.project, task.keeps),
        approach=attempt and attempt.approach,
        start_commit=(attempt and attempt.commit) or _find_start_commit(tx, task, attempt_ref),
    )


def apply_work_result(tx: Transaction, run: AgentRun, task: Task, work_result: WorkResult) -> None:
    """Apply `work_result`. Whatever success the agent claims, the work is only reported, and the checks decide."""
    reply_objects = replies.extract_worker_reply(work_result.objects)
    question = replies.parse_last_reply(reply_objects, replies.QuestionReply)
    hand_back = replies.parse_last_reply(reply_objects, replies.HandBackReply)
    evidence_reply = replies.parse_last_reply(reply_objects, replies.EvidenceReply)
    evidence = (
        evidence_reply.evidence
        if evidence_reply
        else work_result.output_tail or "The agent printed no output."
    )
    holder = get_worker_actor(tx, run.worker or run.agent)
    if task.pending_action is TaskAction.COMPETE:
        failure = work_result.failure
        if not failure and question:
            failure = f"It asked: {question.question}"
        elif not failure and hand_back:
            failure = hand_back.hand_back
        competitions.submit_candidate(tx, AttemptRef.from_run(run), work_result.commit, evidence, failure)
    elif question:
        blockers.ask_question(tx, holder, task.id, question.question, question.options)
    elif hand_back:
        leases.unclaim_slice(tx, holder, task.id, hand_back.hand_back)
    elif work_result.failure:
        # The fingerprint includes the commit: a run that advances the work is progress, even if it fails the same way.
        fingerprint = f"{work_result.failure}{work_result.commit}"
        error = VerificationError(f"{work_result.failure} (job j{run.job_id})", fingerprint)
        outcomes.record_verification_failure(tx, task, error)
    else:
        submissions.submit_report(tx, holder, task.id, evidence, commit=work_result.commit)


def save_attempt_commit(tx: Transaction, run: AgentRun, work_result: WorkResult) -> None:
    """Store the commit on the attempt, whatever its outcome, so that the next attempt can continue from it."""
    attempt_ref = AttemptRef.from_run(run)
    if work_result.is_changed and (attempt := find_attempt(tx, attempt_ref)) and not attempt.reported_at:
        update_attempt(tx, attempt_ref, commit=work_result.commit)


def defer_slice(tx: Transaction, task: Task, reason: str) -> None:
    """Release a slice whose agent is unavailable. This uses no attempt, and another agent may claim it."""
    if task.pending_action is not TaskAction.COMPETE:
        leases.release_lease(tx, BOT_ACTOR, task, AttemptOutcome.DEFERRED, reason, uses_attempt=False)


def _find_start_commit(tx: Transaction, task: Task, attempt_ref: AttemptRef) -> str | None:
    """Return the previous attempt's commit to continue from, or None for the branch tip."""
    previous_attempts = [
        attempt
        for attempt in tx.find_rows(Attempt, task_id=task.id)
        if attempt.number < attempt_ref.number and attempt.commit
    ]
    if not previous_attempts or task.pending_action is TaskAction.COMPETE:
        return None
    previous_attempt = previous_attempts[-1]
    if previous_attempt.outcome in (AttemptOutcome.APPROVED, AttemptOutcome.LOST):
        return None
    proof = Proof.model_validate(previous_attempt.proof or {})
    # Do not build on a diff that was rejected for the paths it changes, before any check ran.
    was_rejected = previous_attempt.outcome is AttemptOutcome.REJECTED and proof.passed is False
    if was_rejected and all(check.kind is CheckKind.SETUP for check in proof.checks):
        return None
    return previous_attempt.commit
