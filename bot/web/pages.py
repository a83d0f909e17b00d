"""Page handlers, for members and for holders of a watch link."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import cache, wraps
from typing import Any

from pydantic import BaseModel
from starlette.responses import HTMLResponse, JSONResponse, Response

from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface, Operation
from crewboard.bot.presentation.filters import sanitize_output
from crewboard.bot.web import graph_layout, sse
from crewboard.bot.web.context import Handler, WebRequestContext
from crewboard.models.core.enums import Status, TaskKind
from crewboard.models.core.errors import (
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
)
from crewboard.models.jobs.records import format_job_id
from crewboard.models.members import auth
from crewboard.models.members.auth import Credential, WatchLink

_MAX_TASKS_PER_COLUMN = 6
_TASK_FILTERS = ("search", "status", "kind", "tag", "project", "story", "mine", "claimable", "all")
_INITIAL_LOG_LINE_COUNT = 2000


class _SignInBody(BaseModel):
    code: str


def _render_errors_in_layout(handler: Handler) -> Handler:
    """Wrap `handler` so that its NotFoundError and InvalidInputError pages keep the navigation and the chat."""

    @wraps(handler)
    async def handle_request(context: WebRequestContext) -> Response:
        try:
            return await handler(context)
        except (NotFoundError, InvalidInputError) as error:
            return await context.render_page("layout_error", error.http_status, **error.to_dict())

    return handle_request


async def show_sign_in_page(context: WebRequestContext) -> Response:
    """Render the sign-in page. Only its button redeems the code, so a link scanner that runs scripts does not."""
    return HTMLResponse(await context.render_template("sign_in"))


async def handle_sign_in(context: WebRequestContext) -> Response:
    body = await context.parse_body(_SignInBody)
    session = await context.services.store.write(auth.create_session, body.code)
    response = JSONResponse({"ok": True, "data": {"key": session.key}})
    response.set_cookie(
        context.cookie_name,
        session.cookie,
        max_age=int(auth.SESSION_LIFETIME.total_seconds()),
        secure=context.http.headers["origin"].startswith("https:"),
        httponly=True,
        samesite="lax",
    )
    return response


async def handle_sign_out(context: WebRequestContext) -> Response:
    await context.authenticate_member()
    await context.services.store.write(auth.delete_session, context.session)
    response = JSONResponse({"ok": True, "data": {}})
    response.delete_cookie(context.cookie_name)
    return response


async def show_board(context: WebRequestContext) -> Response:
    board_view, pending, open_escalations, history = await asyncio.gather(
        context.call_operation("board"),
        context.call_operation(
            "list", status=Status.PENDING, kind=TaskKind.SLICE, limit=_MAX_TASKS_PER_COLUMN
        ),
        context.call_operation("escalations", limit=2),
        context.call_operation("history"),
    )
    return await context.render_page(
        "board",
        board=board_view,
        pending=pending.items,
        escalations=open_escalations,
        days=history.days,
        max_tasks=_MAX_TASKS_PER_COLUMN,
    )


@_render_errors_in_layout
async def show_tasks(context: WebRequestContext) -> Response:
    query = context.http.query_params
    filters = {name: query[name] for name in _TASK_FILTERS if query.get(name, "").strip()}
    task_page = await context.call_operation("list", page=query.get("page"), **filters)
    return await context.render_page("tasks", tasks=task_page, filters=filters, statuses=list(Status))


@_render_errors_in_layout
async def show_task(context: WebRequestContext) -> Response:
    task_detail = await context.call_operation("show", id=context.http.path_params["id"])
    story_plan = None
    if task_detail.kind is TaskKind.STORY:
        with suppress(NotFoundError):
            story_plan = await context.call_operation("plan show", name=str(task_detail.id))
    return await context.render_page(
        "task",
        task=task_detail,
        plan=story_plan,
        graph=story_plan and graph_layout.compute_layout(story_plan.slices),
    )


@_render_errors_in_layout
async def show_plan(context: WebRequestContext) -> Response:
    plan_view = await context.call_operation("plan show", name=context.http.path_params["name"])
    return await context.render_page(
        "plan", plan=plan_view, graph=graph_layout.compute_layout(plan_view.slices)
    )


@_render_errors_in_layout
async def show_queues(context: WebRequestContext) -> Response:
    queue_page, plans = await asyncio.gather(
        context.call_operation("queue list"),
        context.call_operation("plan list", page=context.http.query_params.get("page")),
    )
    return await context.render_page("queues", queues=queue_page.items, plans=plans)


@_render_errors_in_layout
async def show_escalations(context: WebRequestContext) -> Response:
    open_escalations = await context.call_operation(
        "escalations", limit=20, page=context.http.query_params.get("page")
    )
    return await context.render_page("escalations", escalations=open_escalations)


async def show_api_reference(context: WebRequestContext) -> Response:
    await context.authenticate_member()
    return await context.render_page("api", sections=await asyncio.to_thread(_group_operations_by_section))


@_render_errors_in_layout
async def show_jobs(context: WebRequestContext) -> Response:
    page = await context.call_operation("job list", all=True, page=context.http.query_params.get("page"))
    return await context.render_page("jobs", jobs=page)


@_render_errors_in_layout
async def show_job(context: WebRequestContext) -> Response:
    job_view = await context.call_operation("job inspect", id=context.http.path_params["id"])
    return await context.render_page("job", job=job_view)


async def stream_job_log(context: WebRequestContext) -> Response:
    await context.authenticate_member()
    return _build_log_response(context, context.session, context.http.path_params["id"])


async def show_watched_job(context: WebRequestContext) -> Response:
    link = await _require_watch_link(context)
    job_view = await context.call_operation("job inspect", link, id=format_job_id(link.job_id))
    return HTMLResponse(
        await context.render_template("watch", job=job_view, token=link.token, expires_at=link.expires_at)
    )


async def stream_watched_log(context: WebRequestContext) -> Response:
    link = await _require_watch_link(context)
    return _build_log_response(context, link, format_job_id(link.job_id))


async def _require_watch_link(context: WebRequestContext) -> WatchLink:
    link = WatchLink.from_token(context.http.path_params["token"])
    if link is None or await context.services.store.read(link.find_member) is None:
        raise ForbiddenError(
            "This link is invalid or has expired.", "A member can get a new one with `job link ID`."
        )
    return link


def _build_log_response(context: WebRequestContext, credential: Credential, job_id: str) -> Response:
    after = context.http.headers.get("last-event-id") or context.http.query_params.get("after")

    async def iter_log_events() -> AsyncGenerator[bytes]:
        request = context.build_request(
            "job logs", credential, id=job_id, follow=True, tail=_INITIAL_LOG_LINE_COUNT, after=after
        )
        await request.validate_params()
        chunk: Any
        async with aclosing((await request.open_stream()).batches) as batches:
            async for batch in batches:
                for chunk in batch:
                    yield sse.format_event("output", sanitize_output(chunk.text), chunk.cursor)
        yield sse.format_event("ended")

    return sse.build_sse_response(context.services, iter_log_events())


@cache
def _group_operations_by_section() -> dict[str, list[dict[str, Any]]]:
    sections: dict[str, list[dict[str, Any]]] = {}
    for operation in get_catalog(Interface.HTTP).values():
        sections.setdefault(operation.help_section, []).append(_describe_operation(operation))
    return sections


def _describe_operation(operation: Operation[Any, Any]) -> dict[str, Any]:
    schemas = operation.params.model_json_schema().get("properties", {})
    always_streams = operation.stream_item and not operation.stream_condition
    result_model: Any = operation.stream_item if always_streams else operation.result
    return {
        "name": operation.name,
        "routes": operation.routes,
        "role": operation.role,
        "summary": operation.summary,
        "details": operation.description.partition("\n")[2].strip(),
        "streams": operation.stream_step is not None,
        "fields": [name for name, field in result_model.model_fields.items() if not field.exclude],
        "parameters": [
            {
                "name": parameter.name,
                "type": " | ".join(parameter.choices) or _get_schema_type(schemas[parameter.name]),
                "required": parameter.required,
                "help": parameter.arg.help,
            }
            for parameter in operation.parameters.values()
        ],
    }


def _get_schema_type(schema: dict[str, Any]) -> str:
    return str(schema.get("anyOf", [schema])[0].get("type", "string"))
