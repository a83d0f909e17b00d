"""Logging configuration. Secrets are redacted in the formatters, so that tracebacks are covered too."""

import json
import logging
import os
import re
import sys
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from queue import SimpleQueue

from crewboard.models.members import auth
from crewboard.models.members.membership import INVITATION_CODE_PREFIX

_SECRET_PATTERN = re.compile(
    r"[0-9]+(?::|%3A)[\w-]{20,}|(?<=/bot)[0-9]+(?::|%3A)[\w-]+"
    rf"|{auth.TOKEN_PREFIX}[\w-]{{20,}}|{INVITATION_CODE_PREFIX}\w{{20,}}"
    rf"|{auth.WEB_SECRET_PREFIX}[0-9a-f]{{20,}}|{auth.WATCH_TOKEN_PREFIX}j[0-9a-f-]{{20,}}"
)
_PASSWORD_PATTERN = re.compile(r"(://[^\s:/@]*:(?=[^\s/]*@)|\bpassword=)(?:[^\s/]*(?=@)|[^\s&]+)")
# At INFO, httpx logs every request URL, and Telegram's URLs contain the token.
_VERBOSE_LOGGERS = ("httpx", "httpcore", "telegram", "apscheduler", "alembic", "uvicorn")
_MAX_LOG_FILE_BYTES = 5 * 1024 * 1024
_MAX_QUEUED_LINES = 1000
_FLUSH_TIMEOUT_SECONDS = 1


class NonBlockingWriter:
    """Writes to a standard stream from a background thread.

    A direct write would block while the stream is unread, as after Ctrl-S or in a pager.
    The thread is a daemon and takes none of the stream's locks, so the process can exit while it is blocked.
    """

    def __init__(self, stream_name: str, errors: str) -> None:
        self._stream_name = stream_name
        # The terminal's encoding may lack emoji or the characters of a member's name.
        self._errors = errors
        self._queue: SimpleQueue[tuple[str, Future[None]]] = SimpleQueue()
        self._start_lock = threading.Lock()

    @property
    def queue_size(self) -> int:
        return self._queue.qsize()

    def write(self, text: str) -> Future[None]:
        """Queue `text` and return immediately. It is written even if the caller stops waiting for the future."""
        write_future: Future[None] = Future()
        write_future.set_running_or_notify_cancel()
        self._queue.put((text, write_future))
        if self._start_lock.acquire(blocking=False):
            threading.Thread(target=self._drain_queue, name=self._stream_name, daemon=True).start()
        return write_future

    def _drain_queue(self) -> None:
        while True:
            text, write_future = self._queue.get()
            # A closed terminal must not stop the bot.
            with suppress(OSError, ValueError):
                if stream := getattr(sys, self._stream_name):
                    descriptor, data = stream.fileno(), text.encode(stream.encoding, self._errors)
                    while data:
                        data = data[os.write(descriptor, data) :]
            write_future.set_result(None)


STDOUT = NonBlockingWriter("stdout", errors="replace")
STDERR = NonBlockingWriter("stderr", errors="backslashreplace")


def configure_logging(log_directory: Path, level: int, *, as_json: bool = False) -> None:
    handlers: list[logging.Handler] = [
        _TerminalHandler(),
        RotatingFileHandler(
            log_directory / "crewboard.log", maxBytes=_MAX_LOG_FILE_BYTES, backupCount=3, encoding="utf-8"
        ),
    ]
    text_formatter = _RedactingFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    for handler in handlers:
        handler.setFormatter(_JsonFormatter() if as_json else text_formatter)
    logging.basicConfig(level=level, handlers=handlers, force=True)
    logging.captureWarnings(True)
    for name in _VERBOSE_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)


def redact_secrets(text: str) -> str:
    return _PASSWORD_PATTERN.sub(r"\1[secret]", _SECRET_PATTERN.sub("[secret]", text))


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact_secrets(super().format(record))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "process": record.process,
            "message": redact_secrets(record.getMessage()),
        }
        if record.exc_info:
            entry["exception"] = redact_secrets(self.formatException(record.exc_info))
        return json.dumps(entry)


class _TerminalHandler(logging.Handler):
    """Queues lines while the terminal is blocked, so that logging does not block the caller.

    Beyond `_MAX_QUEUED_LINES`, lines go only to the log file.
    """

    _last_write: Future[None] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        is_drained = self._last_write is None or self._last_write.done()
        if STDERR.queue_size < _MAX_QUEUED_LINES:
            try:
                self._last_write = STDERR.write(f"{self.format(record)}\n")
            except Exception:
                self.handleError(record)
        if is_drained:
            self.flush()

    def flush(self) -> None:
        if self._last_write:
            wait([self._last_write], _FLUSH_TIMEOUT_SECONDS)
