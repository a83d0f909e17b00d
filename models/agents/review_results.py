"""Handling of a reviewer's verdict. A review runs only after the checks pass, so it never overrules a check."""

from crewboard.models.agents import registry, replies
from crewboard.models.agents.replies import InvalidReplyError, Json
from crewboard.models.core.enums import BOT_ACTOR, Actor, TaskAction
from crewboard.models.jobs.records import format_job_id
from crewboard.models.messages import escalations
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Transaction
from crewboard.models.tables.agents import AgentRun
from crewboard.models.tables.messages import EscalationCause
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import actions, verdicts
from crewboard.models.tasks.attempts import AttemptRef, has_ever_held
from crewboard.models.verification.records import update_proof
from crewboard.models.verification.schema import AgentReview, Finding, Verdict

APPROVE_OPTION = "Approve"
_APPROVAL_ANSWERS = ("approve", "approved", "approve it", "lgtm")


def apply_review_result(
    tx: Transaction,
    run: AgentRun,
    task: Task,
    objects: list[Json],
    failure: str | None,
    *,
    saw_full_diff: bool,
) -> None:
    """Record and apply a review.

    `saw_full_diff` is False if the diff was too long for the prompt and the reviewer could not read the rest.
    """
    reviewer = registry.get_agent_actor(tx.settings, run.agent, AgentRole.REVIEW)
    review = _parse_review(reviewer.name, objects, failure, format_job_id(run.job_id) if run.job_id else "")
    if escalation_reason := _get_escalation_reason(tx, reviewer, task, review, saw_full_diff):
        review = review.model_copy(
            update={"verdict": Verdict.ESCALATE, "note": f"{escalation_reason}\n{review.note}".strip()}
        )
    update_proof(tx, AttemptRef.from_run(run), review=review)
    if task.pending_action is TaskAction.COMPETE:
        return
    task = actions.finish_agent_request(tx, task)
    if review.verdict is Verdict.APPROVE:
        verdicts.approve_slice(tx, reviewer, task, review.note or None)
    elif review.verdict is Verdict.REJECT:
        verdicts.reject_slice(tx, reviewer, task, review.summary_text)
    else:
        text = f"{reviewer.name} leaves the verdict to you. Approve it, or answer with the gap to reject it."
        subject = escalations.format_task_subject(task.id)
        escalations.raise_escalation(
            tx,
            BOT_ACTOR,
            subject,
            EscalationCause.REVIEW,
            f"{text}\n{review.summary_text}",
            (APPROVE_OPTION,),
            task.id,
        )


def handle_review_answer(tx: Transaction, actor: Actor, task: Task, answer: str) -> None:
    """Approve on an explicit approval. Any other `answer` is the rejection note, so an ambiguous one never approves."""
    if answer.casefold().rstrip(".!") in _APPROVAL_ANSWERS:
        verdicts.approve_slice(tx, actor, task, None)
    else:
        verdicts.reject_slice(tx, actor, task, answer)


def _parse_review(reviewer_name: str, objects: list[Json], failure: str | None, job_name: str) -> AgentReview:
    try:
        if failure:
            raise InvalidReplyError(failure)
        reply = replies.parse_review_reply(objects)
        if reply.verdict is Verdict.REJECT and not (reply.note or reply.findings):
            raise InvalidReplyError("The reply rejects the work without naming the gap.")
    except InvalidReplyError as error:
        note = (
            f"The reviewer's answer could not be used (job {job_name}). {error}"
            if job_name
            else f"The reviewer could not be started. {error}"
        )
        return AgentReview(
            by=reviewer_name, job=job_name, verdict=Verdict.ESCALATE, note=note, findings=[], is_valid=False
        )
    findings = [Finding(**dict(finding)) for finding in reply.findings]
    return AgentReview(
        by=reviewer_name,
        job=job_name,
        verdict=reply.verdict,
        note=reply.note,
        findings=findings,
        is_valid=True,
    )


def _get_escalation_reason(
    tx: Transaction, reviewer: Actor, task: Task, review: AgentReview, saw_full_diff: bool
) -> str | None:
    """Return why an approval in `review` must be escalated instead, or None if there is no such approval."""
    if review.verdict is not Verdict.APPROVE:
        return None
    if review.severe_finding:
        return "The reviewer approves despite a severe finding."
    if not saw_full_diff:
        return "The reviewer approves, but the diff was too long for it to read in full."
    if has_ever_held(tx, task, reviewer.name):
        return "The reviewer approves, but it has itself worked on this slice."
    return None
