"""Supervise one try of a job: start its process group, enforce its timeouts and record its exit."""

import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from crewboard.scheduler.jobs.shim.log_writer import LogWriter
from crewboard.scheduler.jobs.shim.protocol import (
    INTERRUPT_FIRST_VARIABLE,
    STOP_FILE_SUFFIX,
    SpawnRequest,
    StatusEvent,
    StatusFile,
)
from crewboard.scheduler.sandbox.init import GRACE_SECONDS
from crewboard.scheduler.sandbox.status import StatusSocket, is_sandboxed

# How long to wait for output after the exit, from a `tee` or a daemon that still holds the pipe.
_OUTPUT_DRAIN_SECONDS = 0.25
_OUTPUT_EVENT_INTERVAL_SECONDS = 0.02
_POLL_SECONDS = 0.02
_MAX_PIPE_BYTES = 1 << 20
_MAX_ERROR_LENGTH = 200


class ProcessGroup:
    """The process group of one try, which may be a sandbox."""

    def __init__(self, request: SpawnRequest, base_environment: dict[str, str]) -> None:
        """Start the process. Raises OSError, or ValueError for a null character."""
        with ExitStack() as child_resources, ExitStack() as parent_resources:
            stdin = _open_stdin(request, child_resources)
            # The read end of the output pipe.
            self.output_descriptor, write_descriptor = os.pipe()
            child_resources.callback(os.close, write_descriptor)
            parent_resources.callback(os.close, self.output_descriptor)
            os.set_blocking(self.output_descriptor, False)
            self._status_socket = StatusSocket() if is_sandboxed(request["argv"]) else None
            environment = base_environment | request["env"]
            if self._status_socket:
                environment |= self._status_socket.environment
                child_resources.callback(os.close, self._status_socket.child_descriptor)
                parent_resources.callback(self._status_socket.close)
            self._popen = subprocess.Popen(
                request["argv"],
                cwd=request["cwd"],
                env=environment,
                stdin=stdin,
                stdout=write_descriptor,
                stderr=write_descriptor,
                pass_fds=[self._status_socket.child_descriptor] if self._status_socket else (),
                start_new_session=True,
            )
            parent_resources.pop_all()
        self.pid = self._popen.pid

    @property
    def is_unstarted_sandbox(self) -> bool:
        return bool(self._status_socket and not self._status_socket.has_started())

    def send_signal(self, signal_number: int) -> bool:
        """Send `signal_number` to the process group. Return whether any of its processes still exists."""
        try:
            os.killpg(self.pid, signal_number)
        except ProcessLookupError, PermissionError:
            return False
        return True

    def record_exit(self, wait_status: int) -> None:
        self._popen.returncode = os.waitstatus_to_exitcode(wait_status)

    def get_returncode(self, *, was_stopped: bool) -> int:
        """Return the command's own exit code, which is negative for a signal."""
        returncode = self._popen.returncode
        # bubblewrap's own exit status is meaningful only if another process has killed it.
        if self._status_socket and self._status_socket.has_started() and (was_stopped or returncode >= 0):
            command_returncode = self._status_socket.get_returncode()
            return -signal.SIGKILL.value if command_returncode is None else command_returncode
        return returncode

    def close(self) -> None:
        if self._status_socket:
            self._status_socket.close()


class SupervisedProcess:
    def __init__(
        self, request: SpawnRequest, status_file: StatusFile, send_status: Callable[[StatusEvent], None]
    ) -> None:
        self.request = request
        self.process: ProcessGroup | None = None
        # None once the shim has read it to EOF.
        self.output_descriptor: int | None = None
        self._path_prefix = request["stem"]
        self._send_status = send_status
        self._log = LogWriter(self._path_prefix, request["log_limit"])
        self._status_file = status_file
        self._started_at = self._last_output_at = time.monotonic()
        self._last_output_event_at = -math.inf
        self._exited_at = math.inf
        # During termination: the signals still to be sent, and when the next one is due.
        self._pending_signals: list[int] | None = None
        self._next_signal_at = -math.inf
        self._stop_reason: str | None = None
        self._final_event: StatusEvent | None = None
        self._output_tail = b""

    def start_process(self, base_environment: dict[str, str]) -> None:
        if self._is_stop_requested():
            self._final_event = {"ended": time.time(), "outcome": "stopped"}
            return
        try:
            self.process = ProcessGroup(self.request, base_environment)
        except (OSError, ValueError) as error:
            self._final_event = build_start_failure_event(error)
            return
        self.output_descriptor = self.process.output_descriptor
        start_event: StatusEvent = {"pid": self.process.pid, "started": time.time()}
        with suppress(OSError):
            self._status_file.write(start_event)
        self._send_status({"stem": self._path_prefix, **start_event})

    def handle_output(self, data: bytes) -> None:
        if not self._final_event:
            self._log.write(data)
            self._output_tail = (self._output_tail + data[-_MAX_ERROR_LENGTH:])[-_MAX_ERROR_LENGTH:]
            self._last_output_at = time.monotonic()

    def record_exit(self, wait_status: int) -> None:
        assert self.process
        self.process.record_exit(wait_status)
        self._exited_at = time.monotonic()
        if self.request["stop_leftovers"]:
            self._terminate_with_signals(signal.SIGTERM, signal.SIGKILL)

    def stop_if_requested(self) -> None:
        if self._is_stop_requested():
            self._stop_process("stopped")

    def handle_disconnect(self) -> None:
        if self.request["stop_if_orphaned"]:
            self._stop_process("stopped")

    def poll_state(self) -> float | None:
        """Perform any due step. Return the deadline for the next call, or None once the try is finalized."""
        now = time.monotonic()
        if not self._final_event:
            next_poll_at = min(self._send_output_event(now), self._supervise_process(now))
            if not self._final_event:
                return next_poll_at
        try:
            self._status_file.write(self._final_event)
        except OSError:
            # The result stays in memory until it can be written to disk.
            return now + 1
        finally:
            self._send_status({"stem": self._path_prefix, **self._final_event})
        self._log.close()
        if self.process:
            self.process.close()
        self._status_file.close()
        return None

    def _supervise_process(self, now: float) -> float:
        if self._exited_at == math.inf:
            return min(self._enforce_timeouts(now), self._send_signal_if_due(now))
        if self._pending_signals and self._send_signal(0):
            return min(self._send_signal_if_due(now), now + _POLL_SECONDS)
        if self.output_descriptor is not None:
            if now < self._exited_at + _OUTPUT_DRAIN_SECONDS:
                return self._exited_at + _OUTPUT_DRAIN_SECONDS
            with suppress(BlockingIOError):
                self.handle_output(os.read(self.output_descriptor, _MAX_PIPE_BYTES))
        assert self.process
        self._final_event = self._build_final_event(self.process)
        return now

    def _enforce_timeouts(self, now: float) -> float:
        deadlines = {
            "timed_out": self._started_at + (self.request["timeout"] or math.inf),
            "silent": self._last_output_at + (self.request["silence"] or math.inf),
        }
        for reason, deadline in deadlines.items():
            if now >= deadline:
                self._stop_process(reason)
        return math.inf if self._stop_reason else min(deadlines.values())

    def _send_signal_if_due(self, now: float) -> float:
        if self._pending_signals and now >= self._next_signal_at:
            self._next_signal_at = now + GRACE_SECONDS
            # A suspended process would not handle the signal without SIGCONT.
            if not (self._send_signal(self._pending_signals.pop(0)) and self._send_signal(signal.SIGCONT)):
                self._pending_signals.clear()
        return self._next_signal_at if self._pending_signals else math.inf

    def _send_output_event(self, now: float) -> float:
        if self._last_output_at <= max(self._last_output_event_at, self._started_at):
            return math.inf
        if now < self._last_output_event_at + _OUTPUT_EVENT_INTERVAL_SECONDS:
            return self._last_output_event_at + _OUTPUT_EVENT_INTERVAL_SECONDS
        self._last_output_event_at = now
        self._send_status({"stem": self._path_prefix, "output": True})
        return math.inf

    def _stop_process(self, reason: str) -> None:
        if self.process and self._exited_at == math.inf and not self._stop_reason:
            self._stop_reason = reason
            if self.process.is_unstarted_sandbox:
                # An unstarted sandbox would miss any other signal, and has nothing to clean up.
                self._terminate_with_signals(signal.SIGKILL)
            elif self.request["env"].get(INTERRUPT_FIRST_VARIABLE):
                self._terminate_with_signals(signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
            else:
                self._terminate_with_signals(signal.SIGTERM, signal.SIGKILL)

    def _terminate_with_signals(self, *signals: int) -> None:
        """Send `signals` in sequence while any process of the group remains."""
        if self._pending_signals is None:
            self._pending_signals = list(signals)
            self._send_signal_if_due(time.monotonic())

    def _build_final_event(self, process: ProcessGroup) -> StatusEvent:
        returncode = process.get_returncode(was_stopped=bool(self._stop_reason))
        if process.is_unstarted_sandbox and not self._stop_reason:
            error_output = " ".join(self._output_tail.decode(errors="replace").split()).rstrip(".")
            return build_start_failure_event(OSError(f"the sandbox failed ({error_output or returncode})"))
        outcome = self._stop_reason or ("signalled" if returncode < 0 else "exited")
        result: StatusEvent = {"signal": -returncode} if returncode < 0 else {"exit_code": returncode}
        return {"pid": process.pid, "ended": time.time(), "outcome": outcome, **result}

    def _send_signal(self, signal_number: int) -> bool:
        return self.process is not None and self.process.send_signal(signal_number)

    def _is_stop_requested(self) -> bool:
        return os.access(self._path_prefix + STOP_FILE_SUFFIX, os.F_OK)


def build_start_failure_event(error: Exception) -> StatusEvent:
    filename = getattr(error, "filename", None)
    cause = getattr(error, "strerror", None) or str(error)
    # Truncated, because only a short write to a pipe is atomic.
    text = f"{cause}: {str(filename)[-150:]}" if filename else cause
    return {"ended": time.time(), "outcome": "could_not_start", "error": text[:_MAX_ERROR_LENGTH]}


def _open_stdin(request: SpawnRequest, exit_stack: ExitStack) -> int:
    if (text := request["stdin_text"]) is not None:
        spool = exit_stack.enter_context(tempfile.TemporaryFile(dir=Path(request["stem"]).parent))  # noqa: SIM115
        spool.write(text.encode(errors="replace"))
        spool.seek(0)
        return spool.fileno()
    if stdin_path := request["stdin_file"]:
        return exit_stack.enter_context(Path(stdin_path).open("rb")).fileno()
    return subprocess.DEVNULL
