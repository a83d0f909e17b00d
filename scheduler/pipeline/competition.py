"""Verify each candidate of a competition as it is reported, and select a winner once all are."""

import asyncio
import copy

from crewboard.models.agents import competitions, registry
from crewboard.models.store import Transaction
from crewboard.models.tables.tasks import Attempt, Task
from crewboard.models.tasks import actions
from crewboard.models.tasks.attempts import AttemptRef
from crewboard.models.verification.outcomes import VerificationFindings
from crewboard.models.verification.records import update_proof
from crewboard.models.verification.schema import VerificationError
from crewboard.scheduler.git import remote_refs
from crewboard.scheduler.pipeline import checks, verification
from crewboard.scheduler.pipeline.context import ActionContext
from crewboard.scheduler.pipeline.errors import to_infrastructure_error


async def judge_competition(context: ActionContext) -> None:
    store = context.services.store
    verifications: dict[int, asyncio.Task[None]] = {}
    try:
        with store.notifier.subscribe(actions.ACTIONS_TOPIC) as subscription:
            while not await context.write_if_current(competitions.finalize_competition_if_ready):
                for candidate in await store.read(competitions.list_unchecked_candidates, context.task):
                    if candidate.number not in verifications:
                        verifications[candidate.number] = asyncio.create_task(
                            _verify_candidate(context, candidate)
                        )
                        verifications[candidate.number].add_done_callback(
                            lambda _: subscription.notify_subscriber()
                        )
                await subscription.wait()
                for finished_verification in filter(asyncio.Task.done, verifications.values()):
                    finished_verification.result()
    finally:
        for running_verification in verifications.values():
            running_verification.cancel()


async def _verify_candidate(competition_context: ActionContext, candidate: Attempt) -> None:
    attempt_ref = AttemptRef.from_row(candidate)
    context = copy.replace(competition_context, attempt_ref=attempt_ref)
    try:
        assert candidate.commit, "a reported candidate must have a commit"
        await checks.stop_stale_checks(context)
        await remote_refs.ensure_commit_available(
            context.services.store, context.repository, candidate.commit, context.task.id
        )
        findings = await verification.run_verification(context, candidate.commit)
        await context.write_if_current(_record_candidate_pass, attempt_ref, findings)
    except VerificationError as failure:
        await context.write_if_current(_record_candidate_failure, attempt_ref, failure.note)
    except Exception as error:
        reason = to_infrastructure_error(error, f"A candidate for task {context.task.id}").reason
        await context.write_if_current(_record_candidate_failure, attempt_ref, reason)


def _record_candidate_pass(
    tx: Transaction, task: Task, attempt_ref: AttemptRef, findings: VerificationFindings
) -> None:
    update_proof(tx, attempt_ref, passed=True, **findings._asdict())
    tx.notify_topics(registry.AGENTS_TOPIC)


def _record_candidate_failure(tx: Transaction, task: Task, attempt_ref: AttemptRef, reason: str) -> None:
    update_proof(tx, attempt_ref, passed=False)
    competitions.eliminate_candidate(tx, attempt_ref, reason.partition("\n")[0])
