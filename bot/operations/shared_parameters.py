"""Parameter types and choices that several operation modules share."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from math import ceil
from typing import Annotated

from pydantic import Field, PlainValidator, WithJsonSchema

from crewboard.bot.operations.framework import Arg, OperationCall, Params
from crewboard.models.core.datetimes import parse_duration
from crewboard.models.core.enums import Priority, Role, Status, TaskKind
from crewboard.models.core.errors import InputChoice
from crewboard.models.core.field_types import MAX_ID, Page, View, make_enum_annotations
from crewboard.models.members import members
from crewboard.models.tasks.queries import TaskFilter, get_task_page
from crewboard.models.tasks.views import TaskSummary

MAX_CHOICES = 8
MAX_PAGE_SIZE = 1000
MAX_WAIT = timedelta(hours=24)
Count = Annotated[int, Field(ge=1, le=MAX_ID)]
PriorityChoice = Annotated[Priority, *make_enum_annotations(Priority)]
StatusChoice = Annotated[Status, *make_enum_annotations(Status)]
KindChoice = Annotated[TaskKind, *make_enum_annotations(TaskKind)]
RoleChoice = Annotated[Role, *make_enum_annotations(Role)]


def parse_duration_or_seconds(value: object) -> timedelta:
    is_bare_number = str(value).replace(".", "", 1).isdigit()
    return parse_duration(f"{value}s" if is_bare_number else value)


def _parse_wait_duration(value: object) -> timedelta:
    if (wait := parse_duration_or_seconds(value)) > MAX_WAIT:
        raise ValueError("the maximum wait is 24h")
    return wait


WaitDuration = Annotated[
    timedelta, PlainValidator(_parse_wait_duration), WithJsonSchema({"type": "string", "examples": ["10m"]})
]


class Paged[V: View](Page[V]):
    page: int
    pages: int


class PagingParams(Params):
    limit: Annotated[
        Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)] | None,
        Arg("How many to show: 50, or 10 in chat", short="-n", metavar="N", tool_default=20),
    ] = None
    page: Annotated[Count, Arg("Which page to show", metavar="N")] = 1

    def fetch_page[V: View](
        self, call: OperationCall, result_type: type[Paged[V]], read_page: Callable[[int, int], Page[V]]
    ) -> Paged[V]:
        """Return the requested page, read with `read_page(limit, offset)`."""
        limit = self.limit or (10 if call.chat_address else 50)
        page = read_page(limit, (self.page - 1) * limit)
        return result_type(items=page.items, total=page.total, page=self.page, pages=ceil(page.total / limit))


def build_task_choices(tasks: Iterable[TaskSummary]) -> list[InputChoice]:
    return [InputChoice(f"#{task.id} {task.title}", {"id": task.id}) for task in tasks]


def build_task_arg(
    question: str,
    task_filter: TaskFilter | Callable[[OperationCall], TaskFilter],
    help: str = "The task's number",
) -> Arg:
    """Return an `Arg` for a task id. If it is omitted in chat, tasks matching `task_filter` are offered."""

    def list_choices(call: OperationCall) -> list[InputChoice]:
        resolved_filter = task_filter(call) if callable(task_filter) else task_filter
        return build_task_choices(get_task_page(call.tx, resolved_filter, MAX_CHOICES).items)

    return Arg(help, positional=True, question=question, list_choices=list_choices)


def build_member_arg(question: str) -> Arg:
    def list_choices(call: OperationCall) -> list[InputChoice]:
        return [InputChoice(member.name, {"name": member.name}) for member in members.list_members(call.tx)]

    return Arg("The member's name", positional=True, question=question, list_choices=list_choices)
