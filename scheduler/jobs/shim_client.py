"""The bot's shim client: start a shim, send it requests, and receive status events from all shims."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic_core import from_json, to_json

from crewboard.models.jobs.records import format_job_id
from crewboard.models.tables.jobs import Job, Lane
from crewboard.scheduler.environment import get_sanitized_environment
from crewboard.scheduler.jobs import shim
from crewboard.scheduler.jobs.directory import get_path_prefix
from crewboard.scheduler.jobs.shim.protocol import SHIM_LOG_NAME, STATUS_PIPE_NAME, SpawnRequest, StatusEvent

_READ_BYTES = 1 << 16


class ShimClient(asyncio.Protocol):
    def __init__(self, working_directory: Path, url: str, on_disconnect: Callable[[], None]) -> None:
        self._working_directory = working_directory
        self._url = url
        self._on_disconnect = on_disconnect
        self._bash = shutil.which("bash") or "bash"
        self._transport: asyncio.Transport | None = None

    async def ensure_running(self) -> None:
        """Start a shim unless this client's shim is running."""
        if self._transport is None:
            parent_socket = await asyncio.to_thread(self._start_shim)
            self._transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: self, sock=parent_socket
            )

    def spawn_job(self, job: Job, max_log_bytes: int) -> None:
        """Request a try of `job`. If the shim dies first, the runner sends the request again."""
        request = SpawnRequest(
            stem=get_path_prefix(job),
            argv=[*(job.wrapper or ()), self._bash, "-c", "--", job.command],
            cwd=job.cwd or "/",
            env={"CREWBOARD_URL": self._url, "CREWBOARD_JOB": format_job_id(job.id), **(job.env or {})},
            stdin_text=job.stdin_text,
            stdin_file=job.stdin_file,
            timeout=job.timeout_seconds,
            silence=job.silence_seconds,
            log_limit=max_log_bytes,
            stop_leftovers=job.lane is not Lane.COMMAND,
            stop_if_orphaned=job.lane is Lane.REMOTE,
        )
        if self._transport:
            self._transport.write(to_json(request) + b"\n")

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._on_disconnect()

    def _start_shim(self) -> socket.socket:
        parent_socket, child_socket = socket.socketpair()
        with child_socket, (self._working_directory / SHIM_LOG_NAME).open("ab") as shim_log:
            subprocess.run(
                [sys.executable, "-P", "-m", shim.__name__],
                cwd=self._working_directory,
                env=get_sanitized_environment(),
                stdin=child_socket.fileno(),
                stdout=shim_log,
                stderr=shim_log,
                start_new_session=True,
                check=True,
            )
        return parent_socket


@contextmanager
def listen_for_status_events(
    working_directory: Path, on_event: Callable[[StatusEvent], None]
) -> Iterator[None]:
    with suppress(FileExistsError):
        os.mkfifo(working_directory / STATUS_PIPE_NAME, 0o600)
    pipe = os.open(working_directory / STATUS_PIPE_NAME, os.O_RDWR | os.O_NONBLOCK)
    partial_line = b""

    def read_events() -> None:
        nonlocal partial_line
        with suppress(BlockingIOError):
            *lines, partial_line = (partial_line + os.read(pipe, _READ_BYTES)).split(b"\n")
            for line in lines:
                # The previous bot may have exited after reading part of a line.
                with suppress(ValueError):
                    on_event(from_json(line))

    loop = asyncio.get_running_loop()
    loop.add_reader(pipe, read_events)
    try:
        yield
    finally:
        loop.remove_reader(pipe)
        os.close(pipe)
