"""Checks each figure in the table of limits in docs/settings.md against the code."""

import re
from datetime import timedelta
from pkgutil import resolve_name

from crewboard.models.jobs.records import JobConfig
from crewboard.models.settings import Settings
from crewboard.models.settings.schema import AgentSettings, ProjectSettings
from tests.docs.doc_examples import read_section
from tests.support.boards import REPOSITORY

MIB = 1 << 20
UNITS = {"": 1, "KiB": 1 << 10, "MiB": MIB, "second": 1, "minute": 60, "hour": 3600, "day": 86_400}
UNITS["year"] = 365 * UNITS["day"]
FIGURE_PATTERN = re.compile(rf"(?<![\w-])(\d[\d,]*)(?: ({'|'.join(filter(None, UNITS))}))?")
SETTINGS, JOBS = Settings(), JobConfig()
BUDGET = SETTINGS.budget


def resolve_constants(module, *names):
    return [resolve_name(f"crewboard.{module}:{name}") for name in names]


def get_field_defaults(section, *names):
    return [section.model_fields[name].default for name in names]


def get_max_match_length(pattern):
    return [max(size for size in range(1000) if pattern.fullmatch("x" * size))]


def get_retention_periods(table):
    (rules,) = resolve_constants("models.system.retention", "_RETENTION_RULES")
    return [age for statement, age in rules if statement._clause.table.name == table]


def get_limits_from_code():
    """Return the limits, keyed by each row's prefix. None marks a figure that has no constant."""
    rate_limits = resolve_constants(
        "bot.telegram.outbox_dispatcher", "_CHAT_LIMIT", "_GROUP_LIMIT", "_GLOBAL_LIMIT"
    )
    return {
        "A title": resolve_constants("models.core.field_types", "MAX_TITLE_LENGTH"),
        "A plan, body": resolve_constants("models.core.field_types", "MAX_TEXT_LENGTH"),
        "A message in the web": resolve_constants("bot.web.chat", "MAX_MESSAGE_LENGTH"),
        "Words in a search": resolve_constants("models.tasks.queries", "MAX_SEARCH_WORDS"),
        "A tag": get_max_match_length(*resolve_constants("models.core.field_types", "_TAG_PATTERN")),
        "A member's name": get_max_match_length(
            *resolve_constants("models.core.field_types", "_NAME_PATTERN")
        ),
        "A plan's": resolve_constants("models.plans.schema", "MAX_NAME_LENGTH"),
        "A path": resolve_constants("models.verification.schema", "MAX_PATH_LENGTH"),
        "Tags": resolve_constants("models.core.field_types", "MAX_LIST_LENGTH"),
        "Options": resolve_constants("models.agents.replies", "MAX_OPTIONS"),
        "A request body": resolve_constants("models.core.field_types", "MAX_REQUEST_BYTES"),
        "A request's URL": resolve_constants("bot.http.protocol", "MAX_HEADER_BYTES")
        + resolve_constants("bot.client.api_client", "_MAX_TARGET_LENGTH"),
        "Data that a client": resolve_constants("bot.http.protocol", "MAX_DRAINED_BYTES"),
        "A message to a WebSocket": resolve_constants("bot.http_server", "MAX_WEBSOCKET_MESSAGE_BYTES"),
        "A line of input": resolve_constants("bot.mcp.stdio_proxy", "MAX_LINE_BYTES"),
        "An idempotency key": resolve_constants("models.system.events", "MAX_IDEMPOTENCY_KEY_LENGTH"),
        "A page": resolve_constants("bot.operations.shared_parameters", "MAX_PAGE_SIZE"),
        "`--wait`": resolve_constants("bot.operations.shared_parameters", "MAX_WAIT"),
        "Any other duration": resolve_constants("models.core.datetimes", "MAX_DURATION"),
        "A plan file, an attachment": resolve_constants("models.core.field_types", "MAX_FILE_BYTES"),
        "A file to import": [
            resolve_constants("bot.transfer.files", "MAX_BACKLOG_FILE_MIB")[0] * MIB,
            *resolve_constants("bot.transfer.drafts", "MAX_TASKS"),
        ],
        "One file": [resolve_constants("bot.transfer.files", "MAX_TASK_FILE_MIB")[0] * MIB],
        "Prerequisites": resolve_constants("models.transfer.schema", "MAX_IMPORTED_PREREQUISITES"),
        "Slices": resolve_constants("models.plans.schema", "MAX_SLICES"),
        "Nesting": resolve_constants("models.plans.loader", "MAX_DEPTH"),
        "A plan file with": resolve_constants("models.plans.loader", "MAX_VALUES", "MAX_CHARACTERS"),
        "Items": resolve_constants("models.tasks.stories", "MAX_OUTLINE_ITEMS"),
        "Queues": resolve_constants("models.queues.records", "MAX_QUEUES")
        + resolve_constants("models.queues.commands", "MAX_PARALLEL_PLANS"),
        "Recurring": resolve_constants("models.tasks.recurrences", "MAX_RECURRENCES")
        + resolve_constants("models.core.schedules", "MIN_RECURRENCE_INTERVAL"),
        "Comments": resolve_constants("models.tasks.edits", "MAX_COMMENTS", "MAX_TOTAL_COMMENT_LENGTH"),
        "Questions": resolve_constants("models.tasks.blockers", "MAX_QUESTIONS"),
        "Events": resolve_constants("models.tasks.details", "_MAX_EVENTS"),
        "A task's number": resolve_constants("models.core.field_types", "MAX_ID"),
        "[Changes]": [BUDGET.agent_changes_per_day],
        "Changes by one person": [BUDGET.person_changes_per_day],
        "Waits": resolve_constants("bot.services", "MAX_OPEN_WAITS"),
        "Proposals": resolve_constants("models.tasks.edits", "MAX_PROPOSALS"),
        "Replies to non-members": resolve_constants(
            "models.members.rate_limits", "MAX_NON_MEMBER_REPLIES_PER_CHAT", "MAX_NON_MEMBER_REPLIES"
        ),
        "Messages sent": [figure for rate in rate_limits for figure in rate],
        "Routine notices": resolve_constants("models.messages.outbox", "BURST_THRESHOLD"),
        "One message": resolve_constants("bot.telegram.message_splitter", "MAX_UTF16_UNITS", "MAX_ENTITIES"),
        "A job's command": resolve_constants("bot.operations.job_commands", "_MAX_ARGUMENT_BYTES"),
        "Jobs waiting": [JOBS.max_pending],
        "Members' jobs": [JOBS.max_concurrency, *resolve_constants("models.jobs.records", "_MAX_SLOTS")],
        "Retries of a job": [
            JOBS.default_max_retries,
            *resolve_constants("models.jobs.records", "MAX_RETRIES"),
        ],
        "The log of one try": [JOBS.max_log_mb * MIB],
        "A log in one JSON": resolve_constants("bot.operations.streams", "MAX_LOG_RESPONSE_LENGTH"),
        "A log as a file": resolve_constants("scheduler.jobs.log_reader", "MAX_LOG_TEXT_BYTES"),
        "A log in an MCP": resolve_constants("bot.mcp.results", "_MAX_LOG_LENGTH"),
        "The log of a queue run": resolve_constants(
            "models.jobs.logs", "RETAINED_LINE_COUNT", "MAX_LINE_LENGTH"
        ),
        "The bot's own log": resolve_constants("bot.logging_config", "_MAX_LOG_FILE_BYTES"),
        "Attempts": [BUDGET.attempts_per_slice],
        "Files that": resolve_constants("scheduler.git.repository", "MAX_CHANGED_FILES"),
        "A setup": get_field_defaults(ProjectSettings, "check_timeout"),
        "A `run`": [BUDGET.command_timeout],
        "One git": resolve_constants("scheduler.git.command", "TIMEOUT_SECONDS", "MAX_OUTPUT_BYTES"),
        "A wait for the remote, when": resolve_constants(
            "scheduler.git.repository", "_LIST_FILES_TIMEOUT_SECONDS"
        ),
        "A wait for the remote, in": resolve_constants("bot.chat.handler", "_REMOTE_TIMEOUT_SECONDS"),
        "Reports": resolve_constants("scheduler.pipeline.dispatcher", "_MAX_CONCURRENT_VERIFICATIONS"),
        "Retries after": resolve_constants("models.tasks.blockers", "MAX_ERROR_RETRIES"),
        "Merges": resolve_constants("scheduler.pipeline.landing", "_MAX_MERGE_ATTEMPTS"),
        "Agent runs": [
            BUDGET.agent_runs_per_day,
            BUDGET.usd_per_day,
            *resolve_constants("models.agents.budget", "BUDGET_WINDOW"),
        ],
        "One agent run": get_field_defaults(AgentSettings, "timeout", "silence"),
        "A planner's": resolve_constants("models.agents.plan_results", "_MAX_PLANNER_RUNS"),
        "Corrections": None,
        "Approaches": resolve_constants("models.agents.competitions", "MAX_CANDIDATES"),
        "Agent output": resolve_constants("scheduler.agents.adapters.json_extractor", "MAX_EVENT_COUNT")
        + resolve_constants("scheduler.agents.program", "MAX_ANSWER_LENGTH"),
        "An agent's question": resolve_constants("models.agents.replies", "_MAX_NOTE_LENGTH"),
        "An endpoint's": resolve_constants(
            "scheduler.agents.chat_completion", "_MAX_ANSWER_LENGTH", "MAX_BUFFER_BYTES"
        ),
        "The diff": resolve_constants("scheduler.agents.reviewer", "MAX_DIFF_LENGTH"),
        "A sign-in link": resolve_constants(
            "models.members.auth", "SIGN_IN_CODE_LIFETIME", "SESSION_LIFETIME"
        ),
        "A watch link": resolve_constants("models.members.auth", "WATCH_LINK_LIFETIME"),
        "An invitation": [SETTINGS.stale.invitation],
        "A stored idempotency key": get_retention_periods("idempotency_record"),
        "An item": resolve_constants("models.reports.board", "_INBOX_RETENTION"),
        "A bot message": get_retention_periods("chat_message"),
        "Input that Telegram": None,
    }


def test_documented_limits_match_code():
    section = read_section("settings.md", "Limits")
    rows = re.findall(r"^\| ([^|*]+) \| ([^|]+) \|", section, re.MULTILINE)[1:]
    for (label, limit), (prefix, figures) in zip(rows, get_limits_from_code().items(), strict=True):
        assert label.startswith(prefix)
        documented_values = [
            int(number.replace(",", "")) * UNITS[unit] for number, unit in FIGURE_PATTERN.findall(limit)
        ]
        if figures is not None:
            assert documented_values == [
                figure.total_seconds() if isinstance(figure, timedelta) else figure for figure in figures
            ], label


def test_client_limits_match_server_limits():
    body, file = resolve_constants("models.core.field_types", "MAX_REQUEST_BYTES", "MAX_FILE_BYTES")
    assert resolve_constants("bot.client.api_client", "MAX_REQUEST_BYTES") + resolve_constants(
        "bot.cli.parser", "MAX_FILE_BYTES"
    ) == [body, file]
    script = (REPOSITORY / "templates/web/page.js").read_text(encoding="utf-8")
    assert f"MAX_FILE_BYTES = {file >> 20} << 20" in script
