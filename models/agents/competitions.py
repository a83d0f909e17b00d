"""Competitions: several approaches to one slice, each a separate attempt, ranked by a fixed rule."""

from collections.abc import Sequence
from math import inf

from crewboard.models.agents import registry
from crewboard.models.core.enums import (
    BOT_ACTOR,
    COMPETITION_ACTOR,
    STOPPED_STATUSES,
    Actor,
    AttemptOutcome,
    Role,
    Status,
    TaskAction,
    VerdictBasis,
)
from crewboard.models.core.errors import InvalidInputError, NotClaimableError
from crewboard.models.members.members import require_role
from crewboard.models.messages import outbox
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Transaction
from crewboard.models.system import events
from crewboard.models.tables.agents import AgentRun
from crewboard.models.tables.tasks import Attempt, Task
from crewboard.models.tasks import actions, blockers, claims, details, leases, lifecycle, submissions
from crewboard.models.tasks.attempts import AttemptRef, end_attempt, start_attempt, update_attempt
from crewboard.models.tasks.records import get_slice, update_task
from crewboard.models.verification.records import update_proof
from crewboard.models.verification.schema import HeldApproval, Proof, Verdict

MAX_CANDIDATES = 8
_RANKING_LOSS_REASONS = ("had more findings", "cost more", "was slower", "was listed later")
_UNKNOWN_SCORE_LOSS_REASONS = ("its review could not be read", "cost an unknown amount")


def start_competition(tx: Transaction, actor: Actor, task_id: int, approaches: Sequence[str]) -> Task:
    require_role(actor, Role.ORCHESTRATOR, "start a competition")
    task = get_slice(tx, task_id)
    if not 2 <= len(approaches) <= MAX_CANDIDATES:
        raise InvalidInputError(
            f"A competition takes from 2 to {MAX_CANDIDATES} different approaches, and this has {len(approaches)}.",
            f"Write `compete {task.id} --plan TEXT --plan TEXT`.",
        )
    if not task.project or not registry.list_agents_with_role(tx.settings, AgentRole.WORK):
        missing_requirement = (
            "no agent has the role work" if task.project else f"task {task.id} has no project"
        )
        hint = "Add one to config.toml." if task.project else "Add the work as a slice of a project."
        raise InvalidInputError(
            f"Candidates are agents working in worktrees, and {missing_requirement}.", hint
        )
    task = _release_for_competition(tx, actor, task)
    claim_filter = claims.ClaimFilter(task.reserved_for or COMPETITION_ACTOR.name, task.id)
    if claims.find_best_claimable(tx, claim_filter) is None:
        claim_error = claims.build_claim_error(tx, claim_filter)
        raise NotClaimableError(
            claim_error.message,
            "A competition needs a slice that is claimable, stopped, or held by one of the bot's agents.",
        )
    first_attempt_number = task.attempt + 1
    last_attempt_number = task.attempt + len(approaches)
    task = lifecycle.transition_task(
        tx,
        COMPETITION_ACTOR,
        task,
        lifecycle.CLAIM,
        assignee=COMPETITION_ACTOR.name,
        attempt=last_attempt_number,
    )
    for number, approach in enumerate(approaches, first_attempt_number):
        start_attempt(tx, AttemptRef(task.id, number), COMPETITION_ACTOR.name, approach)
    events.record_event(tx, actor, "task:contest_begun", task.id, candidates=len(approaches))
    tx.notify_topics(registry.AGENTS_TOPIC)
    return update_task(tx, task, **actions.prepare_action_changes(tx, task, TaskAction.COMPETE))


def list_active_competitions(tx: Transaction) -> list[Task]:
    return tx.find_rows(Task, pending_action=TaskAction.COMPETE)


def list_remaining_candidates(tx: Transaction, task: Task) -> list[Attempt]:
    return [
        attempt
        for attempt in tx.find_rows(Attempt, task_id=task.id)
        if attempt.approach and not attempt.ended_at
    ]


def list_candidates_awaiting(tx: Transaction, role: AgentRole) -> list[tuple[Task, AttemptRef]]:
    """Return each candidate that an agent in `role` must still implement or review, with its slice."""
    return [
        (task, AttemptRef.from_row(candidate))
        for task in list_active_competitions(tx)
        for candidate in list_remaining_candidates(tx, task)
        if _is_awaiting_role(tx, candidate, role)
    ]


def list_unchecked_candidates(tx: Transaction, task: Task) -> list[Attempt]:
    return [
        candidate
        for candidate in list_remaining_candidates(tx, task)
        if candidate.reported_at and _get_proof(candidate).passed is None
    ]


def submit_candidate(
    tx: Transaction, attempt_ref: AttemptRef, commit: str | None, evidence: str, failure: str | None
) -> None:
    if failure:
        eliminate_candidate(tx, attempt_ref, failure)
    else:
        update_attempt(tx, attempt_ref, reported_at=tx.now, evidence=evidence, commit=commit)


def eliminate_candidate(tx: Transaction, attempt_ref: AttemptRef, reason: str) -> None:
    end_attempt(tx, BOT_ACTOR, attempt_ref, AttemptOutcome.LOST, reason)
    tx.notify_topics(actions.ACTIONS_TOPIC)


def finalize_competition_if_ready(tx: Transaction, task: Task) -> bool:
    candidates = list_remaining_candidates(tx, task)
    if any(not _get_proof(attempt).passed or _is_awaiting_review(tx, attempt) for attempt in candidates):
        return False
    ranked: list[tuple[tuple[float, ...], Attempt]] = []
    for candidate in candidates:
        if rejection_reason := _get_rejection_reason(candidate):
            eliminate_candidate(tx, AttemptRef.from_row(candidate), rejection_reason)
        else:
            ranked.append((_compute_score(tx, candidate), candidate))
    ranked.sort(key=lambda entry: entry[0])
    for score, loser in ranked[1:]:
        index = next(index for index, value in enumerate(score) if value != ranked[0][0][index])
        loss_reason = (_UNKNOWN_SCORE_LOSS_REASONS if score[index] == inf else _RANKING_LOSS_REASONS)[index]
        eliminate_candidate(tx, AttemptRef.from_row(loser), f"It passed, but {loss_reason}.")
    if ranked:
        _promote_winner(tx, task, ranked[0][1])
    else:
        _abandon_competition(tx, task)
    return True


def _release_for_competition(tx: Transaction, actor: Actor, task: Task) -> Task:
    """Make the slice claimable. A local agent claims a slice as soon as it is added, so this revokes that claim."""
    if task.status is Status.IN_PROGRESS and task.assignee in tx.settings.agents:
        return leases.release_lease(
            tx,
            actor,
            task,
            AttemptOutcome.DEFERRED,
            "A competition replaced this attempt.",
            uses_attempt=False,
        )
    if task.status in STOPPED_STATUSES and task.resumes_at is Status.PENDING:
        return blockers.resume_slice(tx, actor, task, "A competition has started.")
    return task


def _get_proof(candidate: Attempt) -> Proof:
    return Proof.model_validate(candidate.proof or {})


def _is_awaiting_review(tx: Transaction, candidate: Attempt) -> bool:
    proof = _get_proof(candidate)
    return bool(
        proof.passed and not proof.review and registry.list_agents_with_role(tx.settings, AgentRole.REVIEW)
    )


def _get_rejection_reason(candidate: Attempt) -> str | None:
    review = _get_proof(candidate).review
    if review and review.severe_finding:
        return f"A {review.severe_finding.severity} finding: {review.severe_finding.text}"
    if review and review.verdict is Verdict.REJECT:
        return f"{review.by} rejects it: {review.summary_text}"
    return None


def _compute_score(tx: Transaction, candidate: Attempt) -> tuple[float, ...]:
    """Return the sort key, in the order of `_RANKING_LOSS_REASONS`.

    The review's cost is excluded because it does not depend on the approach's merit.
    """
    review = _get_proof(candidate).review
    work_runs = tx.find_rows(
        AgentRun, task_id=candidate.task_id, attempt=candidate.number, role=AgentRole.WORK
    )
    finding_count: float = 0
    if review:
        finding_count = len(review.findings) if review.is_valid else inf
    cost = inf if work_runs[-1].cost_usd is None else work_runs[-1].cost_usd
    return finding_count, cost, work_runs[-1].seconds or 0, candidate.number


def _promote_winner(tx: Transaction, task: Task, winner: Attempt) -> None:
    """Submit `winner` as the slice's report, subject to the same checks and verdict as any other report."""
    end_attempt(tx, BOT_ACTOR, AttemptRef.from_row(winner), AttemptOutcome.WON, None)
    task = update_task(
        tx,
        task,
        assignee=winner.worker,
        attempt=task.attempt + 1,
        **actions.prepare_action_changes(tx, task, None),
    )
    start_attempt(tx, AttemptRef.from_task(task), winner.worker)
    review = _get_proof(winner).review
    # A winner with concerns is reviewed again, because only a person may resolve some concerns.
    if review and review.verdict is Verdict.APPROVE and not _get_proof(winner).concerns:
        approval = HeldApproval(by=review.by, basis=VerdictBasis.AGENT, note=review.note or None)
        update_proof(tx, AttemptRef.from_task(task), review=review, approval=approval)
    worker = Actor(winner.worker, Role.WORKER, is_agent=True)
    assert winner.evidence is not None, f"candidate {winner.number} was reported, so it must have evidence"
    task = submissions.submit_report(tx, worker, task.id, winner.evidence, commit=winner.commit)
    outbox.notify_team(tx, "notices/competition_won", {"task": details.build_task_brief(tx, task)})


def _abandon_competition(tx: Transaction, task: Task) -> None:
    reason = "No candidate qualified."
    task = lifecycle.transition_task(
        tx,
        BOT_ACTOR,
        task,
        lifecycle.UNCLAIM,
        note=reason,
        assignee=None,
        attempts_used=task.attempts_used + 1,
    )
    blockers.block_if_unable_to_proceed(tx, task, reason)


def _is_awaiting_role(tx: Transaction, candidate: Attempt, role: AgentRole) -> bool:
    if role is AgentRole.REVIEW:
        return _is_awaiting_review(tx, candidate)
    return role is AgentRole.WORK and not candidate.reported_at
