"""Operations on the bot itself: show its status, run a pass, pause and resume."""

from datetime import datetime
from typing import Annotated

from pydantic import ConfigDict

from crewboard.bot.operations.framework import (
    Arg,
    NoParams,
    OperationCall,
    OperationRequest,
    Params,
    operation,
)
from crewboard.models.core.enums import OPEN_STATUSES, PassName, Role, Status
from crewboard.models.core.field_types import Name, View, make_enum_annotations
from crewboard.models.messages import escalations, outbox
from crewboard.models.queues.views import QueueState, list_notable_queues
from crewboard.models.reports import status
from crewboard.models.reports.status import AgentView, BudgetUsage, WorkerView, list_worker_views
from crewboard.models.store import Transaction
from crewboard.models.system import leadership, pass_runs, pause
from crewboard.models.system.hosts import VERSION
from crewboard.models.system.leadership import ProcessView
from crewboard.models.system.state import PauseState, get_pause_state, get_system_value
from crewboard.models.tables.system import PassRun
from crewboard.models.tasks.queries import count_slices_by_status
from crewboard.scheduler import host_monitor
from crewboard.scheduler.passes import self_check
from crewboard.scheduler.sandbox.sandbox import SandboxState
from crewboard.scheduler.supervisor import LoopState


class PassState(View):
    name: PassName
    last: datetime | None
    next: datetime | None


class TelegramState(View):
    configured: bool
    username: str | None
    team_chat: int | None


class BotStatus(View):
    healthy: bool
    problems: list[str]
    version: str
    timezone: str
    telegram: TelegramState
    # The PostgreSQL database, or None for the SQLite database in the home directory.
    database: str | None
    # The process that served this request, and all processes.
    process: str
    processes: list[ProcessView]
    loops: list[LoopState]
    passes: list[PassState]
    counts: dict[Status, int]
    escalations: int
    unsent_messages: int
    waiting_workers: int
    paused: PauseState | None
    queues: list[QueueState]
    agents: list[AgentView]
    workers: list[WorkerView]
    spend: BudgetUsage
    sandbox: SandboxState


def list_pass_states(tx: Transaction) -> list[PassState]:
    schedules = tx.settings.schedule.enabled_passes
    states = []
    for name in PassName:
        run = pass_runs.find_latest_finished_run(tx, name)
        schedule = schedules.get(name)
        next_due = schedule.get_next_due_time(tx.now, tx.settings.timezone) if schedule else None
        states.append(PassState(name=name, last=run.finished_at if run else None, next=next_due))
    return states


@operation("status", "GET /api/status", role=Role.WORKER)
def get_status(call: OperationCall, params: NoParams) -> BotStatus:
    """See whether the bot is healthy, and what it will do next."""
    tx, services = call.tx, call.services
    database = services.store.database
    process_name = services.jobs.host
    processes = host_monitor.list_processes(tx, database, process_name, len(services.claim_waiters))
    loops = host_monitor.list_all_loop_states(
        tx, database, process_name, services.supervisor.list_loop_states()
    )
    loop_errors = [loop.error for loop in loops if loop.error]
    health_problems = self_check.find_problems(tx, database, process_name, loops)
    problems = list(dict.fromkeys([*loop_errors, *health_problems.values()]))
    remote_workers = list_worker_views(tx)
    waiting_local_count = sum(process.waiting_workers for process in processes)
    waiting_remote_count = sum(worker.state == "waiting" for worker in remote_workers)
    has_team_chat = get_system_value(tx, outbox.TEAM_CHAT_KEY)
    return BotStatus(
        healthy=not problems,
        problems=problems,
        version=VERSION,
        timezone=str(tx.settings.timezone),
        telegram=TelegramState(
            configured=tx.settings.telegram.token is not None,
            username=leadership.get_bot_username(tx),
            team_chat=outbox.get_team_chat(tx).chat_id if has_team_chat else None,
        ),
        database=str(database) if database.is_shared else None,
        process=process_name,
        processes=processes,
        loops=loops,
        passes=list_pass_states(tx),
        counts=count_slices_by_status(tx, OPEN_STATUSES),
        escalations=escalations.list_open_escalations(tx, limit=0).total,
        unsent_messages=outbox.get_backlog(tx)[0],
        waiting_workers=waiting_local_count + waiting_remote_count,
        paused=get_pause_state(tx),
        queues=list_notable_queues(tx),
        agents=status.list_agent_views(tx),
        workers=remote_workers,
        spend=status.get_budget_usage(tx),
        sandbox=services.sandbox.state,
    )


class RunPassParams(Params):
    name: Annotated[
        PassName, *make_enum_annotations(PassName), Arg("The pass", positional=True, question="Which pass?")
    ]


class PassResult(View):
    """The pass's counts are included as extra fields."""

    model_config = ConfigDict(extra="allow")

    run: int
    name: PassName
    finished: bool
    error: str | None


@operation("pass", "POST /api/passes/{name}", role=Role.ORCHESTRATOR)
def run_pass(call: OperationCall, params: RunPassParams) -> PassResult:
    """Run a pass now, as well as at its usual time."""
    return _build_pass_result(pass_runs.request_pass(call.tx, params.name))


@run_pass.register_wait_step(condition=lambda request, result: True)
async def wait_for_pass(
    request: OperationRequest[RunPassParams, PassResult], initial_result: PassResult | None
) -> PassResult:
    assert initial_result
    return await request.wait_until(
        [pass_runs.PASS_FINISHED_TOPIC],
        lambda call: _build_pass_result(call.tx.find_rows(PassRun, id=initial_result.run)[0]),
        lambda result: result.finished,
    )


class PauseParams(Params):
    agent: Annotated[Name | None, Arg("Only this agent, or this remote worker", positional=True)] = None


class PauseResult(View):
    agent: str | None = None
    paused: bool
    # False if it was already in the requested state.
    changed: bool


@operation("pause", "POST /api/pause", role=Role.ORCHESTRATOR)
def pause_bot(call: OperationCall, params: PauseParams) -> PauseResult:
    """Stop the bot from starting anything: jobs, checks, landings, plans and agents. Running work continues."""
    changed = pause.pause_bot_or_agent(call.tx, call.actor, params.agent)
    return PauseResult(agent=params.agent, paused=True, changed=changed)


@operation("resume", "POST /api/resume", role=Role.ORCHESTRATOR)
def resume_bot(call: OperationCall, params: PauseParams) -> PauseResult:
    """Let the bot start work again, or an agent that is paused, in cooldown or stopped."""
    changed = pause.resume_bot_or_agent(call.tx, call.actor, params.agent)
    return PauseResult(agent=params.agent, paused=False, changed=changed)


def _build_pass_result(run: PassRun) -> PassResult:
    return PassResult(
        run=run.id, name=run.name, finished=bool(run.finished_at), error=run.error, **run.counts
    )
