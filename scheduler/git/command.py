"""Run git so that no commit content, hook or variable of the bot's environment can influence it."""

import asyncio
import logging
import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from crewboard.models.core.errors import CrewboardError
from crewboard.models.verification.schema import redact_url_credentials
from crewboard.scheduler.environment import get_sanitized_environment

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 600
# How long git may run after its caller is cancelled. Most commands finish much sooner.
_CANCELLATION_GRACE_SECONDS = 0.5
# The delay between SIGTERM, on which git removes its locks, and SIGKILL.
GRACE_SECONDS = 5
# Followed by the bot's PID. git ignores this option; the next bot uses it to identify orphaned commands.
PARENT_PID_OPTION = "crewboard.startedBy="
MAX_OUTPUT_BYTES = 128 << 20
# With --porcelain, `list_push_rejections` can read the result.
PUSH_ARGUMENTS = ("push", "--quiet", "--porcelain", "--no-follow-tags", "--no-recurse-submodules")
_READ_BYTES = 1 << 16
_MAX_ERROR_LENGTH = 1000
# A hook may be a file in the commit under verification, and signing may block on a passphrase.
_CONFIG_OVERRIDES = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    # By default git syncs only packs, and the store must not reference a commit that a power failure can lose.
    "core.fsync=loose-object",
    "commit.gpgSign=false",
    "maintenance.auto=false",
    "rerere.enabled=false",
    "submodule.recurse=false",
)
_INHERITED_GIT_VARIABLES = ("GIT_SSH", "GIT_SSL", "GIT_CONFIG", "GIT_ASKPASS", "GIT_EXEC_PATH")
_ENV_OVERRIDES = {
    "LC_ALL": "C",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_LITERAL_PATHSPECS": "1",
}

_thread_pool = ThreadPoolExecutor(16, thread_name_prefix="git")


class GitError(CrewboardError):
    code = "GIT_ERROR"

    def __init__(
        self, message: str, hint: str = "Repair the repository or its remote, then try again."
    ) -> None:
        super().__init__(message, hint)


@dataclass(frozen=True)
class GitResult:
    ok: bool
    # Decoded with the file system encoding, so that a path in it can be passed back to git.
    output: str
    error_message: str


class _GitProcess(subprocess.Popen[bytes]):
    def wait(self, timeout: float | None = None) -> int:
        """Wait without a timeout, which would poll and double the duration of a fast command.

        At this point git has closed its pipes or been killed.
        """
        return super().wait()


async def try_git(
    working_directory: Path,
    *arguments: str,
    env: Mapping[str, str] | None = None,
    truncate_at_bytes: int | None = None,
    must_finish: bool = False,
) -> GitResult:
    """Run git in `working_directory` and return its result, whatever the exit code.

    git does not outlive a cancelled caller, which stops it or, with `must_finish`, waits for it. With
    `truncate_at_bytes`, git is stopped after that much output; use this only for read-only commands.
    """
    cancelled = threading.Event()
    future = _thread_pool.submit(
        _run_git_process, working_directory, arguments, env or {}, truncate_at_bytes, cancelled
    )
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if must_finish:
            log.warning("Waiting for git %s to finish in %s.", _get_subcommand(arguments), working_directory)
        else:
            cancelled.set()
        await _wait_despite_cancellation(future)
        raise
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = error.strerror if isinstance(error, OSError) else f"it timed out after {TIMEOUT_SECONDS} s"
        raise GitError(f"git {_get_subcommand(arguments)} could not be run: {cause}.") from None


async def run_git(
    working_directory: Path,
    *arguments: str,
    env: Mapping[str, str] | None = None,
    truncate_at_bytes: int | None = None,
) -> str:
    result = await try_git(working_directory, *arguments, env=env, truncate_at_bytes=truncate_at_bytes)
    if not result.ok:
        raise GitError(f"git {_get_subcommand(arguments)} failed: {result.error_message}")
    return result.output


def list_push_rejections(result: GitResult) -> list[str]:
    """Return git's summary for each ref that a push with PUSH_ARGUMENTS failed to update."""
    # A porcelain status line is a flag, the refspec and a summary, separated by tabs. "!" marks a rejection.
    return [line.rpartition("\t")[2] for line in result.output.splitlines() if line.startswith("!\t")]


async def _wait_despite_cancellation(future: Future[GitResult]) -> None:
    while not future.done():
        with suppress(asyncio.CancelledError, GitError, OSError, subprocess.TimeoutExpired):
            await asyncio.wrap_future(future)


def _run_git_process(
    working_directory: Path,
    arguments: tuple[str, ...],
    env: Mapping[str, str],
    truncate_at_bytes: int | None,
    cancelled: threading.Event,
) -> GitResult:
    max_bytes = truncate_at_bytes or MAX_OUTPUT_BYTES
    config_options = (f"{PARENT_PID_OPTION}{os.getpid()}", *_CONFIG_OVERRIDES)
    config_arguments = [argument for option in config_options for argument in ("-c", option)]
    with _GitProcess(
        ["git", "-C", str(working_directory), *config_arguments, *arguments],
        env=_build_environment() | dict(env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            output, stderr = _read_output(process, max_bytes, cancelled)
        except subprocess.TimeoutExpired:
            _terminate_process_group(process)
            raise
        if len(output) > max_bytes:
            process.terminate()
            if truncate_at_bytes:
                return GitResult(True, os.fsdecode(output[:max_bytes]), "")
            raise GitError(
                f"git {_get_subcommand(arguments)} printed more than the limit of {max_bytes >> 20} MiB.",
                "Add generated files to the repository's .gitignore.",
            )
    # A killed git has no result and must not be read as a negative one. SIGPIPE comes with the remote's error message.
    if process.returncode < 0 and process.returncode != -signal.SIGPIPE:
        raise GitError(
            f"git {_get_subcommand(arguments)} was killed by signal {-process.returncode}.", "Try again."
        )
    error_output = (stderr or output).decode(errors="replace") if process.returncode else ""
    error_message = redact_url_credentials(error_output).strip()[-_MAX_ERROR_LENGTH:]
    return GitResult(process.returncode == 0, os.fsdecode(output).removesuffix("\n"), error_message)


def _read_output(process: _GitProcess, max_bytes: int, cancelled: threading.Event) -> tuple[bytes, bytes]:
    """Return stdout, read until EOF or until it exceeds `max_bytes`, and the tail of stderr."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    output = bytearray()
    stderr = b""
    with selectors.PollSelector() as pipes:
        for pipe in filter(None, (process.stdout, process.stderr)):
            pipes.register(pipe, selectors.EVENT_READ)
        while pipes.get_map() and len(output) <= max_bytes:
            if cancelled.is_set():
                deadline = min(deadline, time.monotonic() + _CANCELLATION_GRACE_SECONDS)
            if time.monotonic() >= deadline:
                raise subprocess.TimeoutExpired(process.args, TIMEOUT_SECONDS)
            for ready, _ in pipes.select(_CANCELLATION_GRACE_SECONDS):
                if not (data := os.read(ready.fd, _READ_BYTES)):
                    pipes.unregister(ready.fileobj)
                elif ready.fileobj is process.stdout:
                    output += data
                else:
                    stderr = (stderr + data)[-_READ_BYTES:]
    return bytes(output), stderr


def _terminate_process_group(process: _GitProcess) -> None:
    """Terminate git, together with any ssh or filter process that it is waiting for."""
    os.killpg(process.pid, signal.SIGTERM)
    try:
        process.communicate(timeout=GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _get_subcommand(arguments: tuple[str, ...]) -> str:
    return arguments[2] if arguments[0] == "-c" else arguments[0]


def _build_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in get_sanitized_environment().items()
        if not name.startswith("GIT_") or name.startswith(_INHERITED_GIT_VARIABLES)
    } | _ENV_OVERRIDES
