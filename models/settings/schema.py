"""Every setting, with its type, its validation and its default."""

import os
import re
import shlex
from dataclasses import dataclass
from datetime import time, timedelta
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    SecretStr,
    model_validator,
)
from tzlocal import get_localzone

from crewboard.models.core.datetimes import parse_duration, parse_time_of_day
from crewboard.models.core.enums import PassName
from crewboard.models.core.errors import format_suggestion, quote_value
from crewboard.models.core.field_types import DelimitedList, Name, Title, UniqueList, make_enum_annotations
from crewboard.models.core.schedules import CronSchedule, IntervalSchedule, Schedule
from crewboard.models.verification.schema import Glob, Ref, ShellCommand


class SettingsSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


@dataclass(frozen=True)
class DailyTimeRange:
    """A time range that repeats daily and may span midnight."""

    start: time
    end: time

    def __contains__(self, time_of_day: time) -> bool:
        if self.start <= self.end:
            return self.start <= time_of_day < self.end
        return time_of_day >= self.start or time_of_day < self.end


def _is_disabled(value: object) -> bool:
    return value is None or str(value).strip().lower() in ("off", "false", "none", "")


def _parse_duration_setting(value: object) -> timedelta:
    if (duration := parse_duration(value)) < timedelta(seconds=1):
        raise ValueError("it must be at least 1s")
    return duration


def _parse_cron_schedule(value: object) -> CronSchedule | None:
    return None if _is_disabled(value) else CronSchedule.from_text(value)


def _parse_interval_schedule(value: object) -> IntervalSchedule | None:
    return None if _is_disabled(value) else IntervalSchedule(_parse_duration_setting(value))


def _parse_time_range(value: object) -> DailyTimeRange | None:
    if _is_disabled(value):
        return None
    bounds = re.split(r"[-–—]", str(value))
    if len(bounds) != 2:
        raise ValueError(f"{quote_value(value)} is not a time range. Write it like 23:00-07:00")
    return DailyTimeRange(*map(parse_time_of_day, bounds))


@cache
def _load_timezone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


def parse_timezone(value: object) -> ZoneInfo:
    if isinstance(value, ZoneInfo):
        return value
    zone_names = _load_timezone_names()
    normalized_name = str(value).strip().lower().replace(" ", "_")
    if normalized_name in zone_names:
        return ZoneInfo(zone_names[normalized_name])
    city_matches = [name for key, name in zone_names.items() if key.endswith(f"/{normalized_name}")]
    if city_matches:
        suggestion_text = f" Did you mean {min(city_matches)}?"
    else:
        suggestion_text = format_suggestion(normalized_name, zone_names.values())
    raise ValueError(f"{quote_value(value)} is not a time zone name, such as Europe/Paris.{suggestion_text}")


def _parse_url(value: str) -> str:
    url = value.strip()
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it must be a URL that starts with https:// or http://")
    return url


def parse_bot_token(value: object) -> SecretStr | None:
    token = str(value or "").strip()
    if token and not re.fullmatch(r"[0-9]+:[\w-]+", token, re.ASCII):
        raise ValueError(
            "it is not a bot token. Copy the whole token from @BotFather: digits, a colon, letters"
        )
    return SecretStr(token) if token else None


def parse_database_url(value: object) -> SecretStr | None:
    """Parse a PostgreSQL URL. Error messages omit `value`, which may contain a password."""
    text = (value.get_secret_value() if isinstance(value, SecretStr) else str(value or "")).strip()
    if not text:
        return None
    # Other tools include a driver name in the scheme.
    if not (match := re.fullmatch(r"postgres(?:ql)?(?:\+\w+)?://(.*)", text)):
        raise ValueError("it must be a URL like postgresql://USER:PASSWORD@HOST:5432/NAME")
    # The driver would parse part of such a password as the host, and then show it in an error.
    if re.search(r"[@/?]|%(?![0-9A-Fa-f]{2})", match[1].rpartition("@")[0]):
        raise ValueError("in its user and password, write @ as %40, / as %2F, ? as %3F and % as %25")
    return SecretStr(f"postgresql://{match[1]}")


Duration = Annotated[timedelta, PlainValidator(_parse_duration_setting)]
OptionalCronSchedule = Annotated[CronSchedule | None, PlainValidator(_parse_cron_schedule)]
OptionalIntervalSchedule = Annotated[IntervalSchedule | None, PlainValidator(_parse_interval_schedule)]
OptionalTimeRange = Annotated[DailyTimeRange | None, PlainValidator(_parse_time_range)]
Timezone = Annotated[ZoneInfo, PlainValidator(parse_timezone)]
Url = Annotated[str, AfterValidator(_parse_url)]
BaseUrl = Annotated[Url, AfterValidator(lambda url: url.rstrip("/"))]
DatabaseUrl = Annotated[SecretStr | None, PlainValidator(parse_database_url)]
BotToken = Annotated[SecretStr | None, PlainValidator(parse_bot_token)]


class AgentRole(StrEnum):
    WORK = "work"
    PLAN = "plan"
    REVIEW = "review"


class AgentKind(StrEnum):
    CLAUDE = "claude"
    CODEX = "codex"
    GEMINI = "gemini"
    OPENCODE = "opencode"
    AIDER = "aider"
    COMMAND = "command"
    OPENAI = "openai"


# The agent kinds that run an executable of the same name, and the command that installs each.
AGENT_INSTALL_COMMANDS: dict[str, str] = {
    AgentKind.CLAUDE: "npm install -g @anthropic-ai/claude-code",
    AgentKind.CODEX: "npm install -g @openai/codex",
    AgentKind.GEMINI: "npm install -g @google/gemini-cli",
    AgentKind.OPENCODE: "npm install -g opencode-ai",
    AgentKind.AIDER: "uv tool install --python 3.12 aider-chat",
}


def _split_arguments(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _parse_agent_command(arguments: list[str]) -> list[str]:
    if not arguments or not arguments[0].strip():
        raise ValueError('it is empty. Write it like ["my-agent", "--quiet"]')
    return [os.path.expanduser(arguments[0]), *arguments[1:]]  # noqa: PTH111 (Path would drop a leading "./")


def _validate_variable_name(name: str) -> str:
    # The error omits the value, since it may be an API key entered in the wrong setting.
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError("it must be the name of an environment variable, such as OPENAI_API_KEY")
    return name


def _parse_api_key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", text := key.get_secret_value().strip()):
        raise ValueError("it is not a valid API key. Copy it again, with no spaces")
    return SecretStr(text)


ArgumentList = Annotated[list[str], BeforeValidator(_split_arguments)]
VariableName = Annotated[str, AfterValidator(_validate_variable_name)]


class AgentSettings(SettingsSection):
    """A program or an endpoint that works, plans or reviews."""

    kind: Annotated[AgentKind, *make_enum_annotations(AgentKind)]
    roles: DelimitedList[Annotated[AgentRole, *make_enum_annotations(AgentRole)]] = [AgentRole.WORK]
    slots: int = Field(1, ge=1, le=200)
    timeout: Duration = timedelta(minutes=45)
    silence: Duration = timedelta(minutes=10)
    command: Annotated[ArgumentList, AfterValidator(_parse_agent_command)] | None = None
    model: Title | None = None
    args: ArgumentList = []
    env: dict[VariableName, SecretStr] = {}
    base_url: BaseUrl | None = None
    api_key: Annotated[SecretStr, AfterValidator(_parse_api_key)] | None = None
    api_key_env: VariableName | None = None
    # For agent kinds that report token counts but no cost.
    usd_per_million_in: float | None = Field(None, ge=0, allow_inf_nan=False)
    usd_per_million_out: float | None = Field(None, ge=0, allow_inf_nan=False)

    @property
    def can_run_git(self) -> bool:
        """Whether a planner or reviewer of this kind can read more of a diff than its prompt contains."""
        return self.kind in (AgentKind.CODEX, AgentKind.COMMAND)

    @model_validator(mode="after")
    def _validate_kind_fields(self) -> Self:
        if not self.roles:
            raise ValueError("the agent has no roles. Set roles to one or more of work, plan and review")
        if (self.usd_per_million_in is None) != (self.usd_per_million_out is None):
            raise ValueError("set both usd_per_million_in and usd_per_million_out, or neither")
        if self.kind is AgentKind.COMMAND and not self.command:
            raise ValueError('an agent of kind “command” needs a command, like command = ["my-agent"]')
        if self.kind is AgentKind.OPENAI:
            self._validate_endpoint_fields()
        elif endpoint_fields := [key for key in ("base_url", "api_key", "api_key_env") if getattr(self, key)]:
            raise ValueError(
                f"{endpoint_fields[0]} applies only to kind “openai”. "
                f"For {quote_value(self.kind)}, set its own variables in env"
            )
        return self

    def _validate_endpoint_fields(self) -> None:
        if not (self.base_url and self.model):
            raise ValueError("an agent of kind “openai” needs base_url and model")
        if AgentRole.WORK in self.roles:
            raise ValueError('an endpoint cannot edit files, so set roles = ["plan", "review"]')
        if self.command or self.args:
            raise ValueError("an endpoint has no command or args")
        if self.api_key and self.api_key_env:
            raise ValueError("set api_key or api_key_env, not both")


NO_PROJECT = "none"

DEFAULT_TEST_PATTERNS = [
    *("test", "tests", "spec", "specs", "__tests__", "testdata", "__snapshots__"),
    *("test_*", "*_test.*", "*_tests.*", "tests.py"),
    *("*.test.*", "*.spec.*", "*_spec.*", "*Test.*", "*Tests.*"),
]


def _parse_absolute_path(path: Path) -> Path:
    if not str(path).startswith(("/", "~/")):
        raise ValueError(
            "it must start with / or ~/, so that it does not depend on where the bot was started"
        )
    return path.expanduser()


def _validate_project_name(name: str) -> str:
    if name.lower() == NO_PROJECT:
        raise ValueError(f"“{NO_PROJECT}” means no project, so choose another project name")
    return name


AbsolutePath = Annotated[Path, AfterValidator(_parse_absolute_path)]
ProjectName = Annotated[Name, AfterValidator(_validate_project_name)]


class ProjectSettings(SettingsSection):
    """A git repository that slices work on."""

    repo: AbsolutePath
    branch: Ref | None = None
    setup: ShellCommand | None = None
    check: ShellCommand | None = None
    check_timeout: Duration = timedelta(minutes=20)
    tests: UniqueList[Glob] = DEFAULT_TEST_PATTERNS
    land: Literal["merge", "push"] = "merge"
    remote: Ref = "origin"


class SandboxMode(StrEnum):
    AUTO = "auto"
    REQUIRED = "required"
    OFF = "off"


class SandboxSettings(SettingsSection):
    """The sandbox that agents and checks run in."""

    mode: Annotated[SandboxMode, *make_enum_annotations(SandboxMode)] = SandboxMode.AUTO
    writable: UniqueList[AbsolutePath] = []
    hidden: UniqueList[AbsolutePath] = []


class ServerSettings(SettingsSection):
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8765, ge=0, le=65535)
    public_url: BaseUrl | None = None


class TelegramSettings(SettingsSection):
    token: BotToken = None
    api_url: BaseUrl = "https://api.telegram.org"
    quiet_hours: OptionalTimeRange = None
    flood_limits: bool = True


class ScheduleSettings(SettingsSection):
    morning: OptionalCronSchedule = CronSchedule.from_text("07:00")
    evening: OptionalCronSchedule = CronSchedule.from_text("19:00")
    digest: OptionalCronSchedule = CronSchedule.from_text("08:30")
    sweep_every: OptionalIntervalSchedule = IntervalSchedule(timedelta(minutes=10))
    self_check_every: OptionalIntervalSchedule = IntervalSchedule(timedelta(minutes=10))
    heartbeat_url: Url | None = None
    judge_at_once: bool = True

    @property
    def enabled_passes(self) -> dict[PassName, Schedule]:
        """The schedule of each enabled pass."""
        schedules = {
            PassName.MORNING: self.morning,
            PassName.EVENING: self.evening,
            PassName.SWEEP: self.sweep_every,
            PassName.DIGEST: self.digest,
            PassName.SELF_CHECK: self.self_check_every,
        }
        return {name: schedule for name, schedule in schedules.items() if schedule}


class StaleSettings(SettingsSection):
    review: Duration = timedelta(hours=24)
    agent_lease: Duration = timedelta(hours=2)
    person_lease: Duration = timedelta(days=3)
    worker: Duration = timedelta(minutes=3)
    reservation: Duration = timedelta(hours=1)
    escalation: Duration = timedelta(hours=4)
    errored: Duration = timedelta(seconds=30)
    untaken: Duration = timedelta(hours=1)
    process: Duration = timedelta(minutes=2)
    invitation: Duration = timedelta(days=3)
    due_warning: Duration = timedelta(days=1)
    skip_weekends: bool = False


class BudgetSettings(SettingsSection):
    attempts_per_slice: int = Field(3, ge=1, le=1000)
    agent_runs_per_day: int = Field(100, ge=0)
    usd_per_day: float = Field(25, gt=0, allow_inf_nan=False)
    usd_per_run: float = Field(5, gt=0, allow_inf_nan=False)
    agent_changes_per_day: int = Field(100_000, ge=1, le=10**12)
    person_changes_per_day: int = Field(1_000_000, ge=1, le=10**12)
    # For `run` slices, and for the checks of slices that have no project.
    commands_at_once: int = Field(3, ge=1, le=200)
    command_timeout: Duration = timedelta(minutes=45)
    check_timeout: Duration = timedelta(minutes=20)


class Settings(SettingsSection):
    timezone: Timezone = Field(default_factory=get_localzone)
    database: DatabaseUrl = None
    log_format: Literal["text", "json"] = "text"
    server: ServerSettings = ServerSettings()
    telegram: TelegramSettings = TelegramSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    stale: StaleSettings = StaleSettings()
    budget: BudgetSettings = BudgetSettings()
    sandbox: SandboxSettings = SandboxSettings()
    projects: dict[ProjectName, ProjectSettings] = {}
    agents: dict[Name, AgentSettings] = {}
    worktrees: AbsolutePath | None = None
