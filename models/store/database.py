"""The interface between the store and a database engine. Subclasses hold all engine-specific code."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Protocol

from pydantic_core import from_json, to_json
from sqlalchemy import URL, Connection, NullPool, Table, create_engine

from crewboard.models.core.errors import PersistenceError, StartupError
from crewboard.models.settings import Settings
from crewboard.models.store.signals import TopicNotifier
from crewboard.models.store.transaction import Transaction

# A shared database closes the session of a process that has been idle for this long.
SESSION_IDLE_TIMEOUT_SECONDS = 6

_RETRY_TIMEOUT_SECONDS = 15
_RETRY_INTERVAL_SECONDS = 0.1


class Database(ABC):
    """A database engine. Write transactions are serialized on every engine, so all share one set of rules.

    `create_connection` returns the connections that a `Transaction` runs on. `engine` is for schema changes and
    bulk table access. Neither starts a transaction implicitly.
    """

    # Whether several bot processes can use it at once.
    is_shared: ClassVar[bool]
    # The hint for errors when the database cannot be opened.
    failure_hint: ClassVar[str]
    begin_write_statements: ClassVar[Sequence[str]]
    begin_read_statement: ClassVar[str]

    def __init__(self, url: URL, **options: Any) -> None:
        self.engine = create_engine(
            url,
            creator=self._open_connection,
            poolclass=NullPool,
            json_serializer=lambda value: to_json(value).decode(),
            json_deserializer=from_json,
            **options,
        )

    @abstractmethod
    def __str__(self) -> str:
        """Return the location of the database, without its password."""

    @abstractmethod
    def _open_connection(self) -> Any: ...

    @abstractmethod
    def create_connection(self, *, writing: bool) -> Any: ...

    @abstractmethod
    def flush_statements(self, cursor: Any) -> None:
        """Wait for the deferred statements of `cursor`, and raise the first error among them."""

    @abstractmethod
    def rollback_sequences(self, cursor: Any, first_ids: Mapping[str, int]) -> None:
        """Reset each table's sequence to `first_ids`, the first id that was rolled back.

        A rejected request therefore leaves no gap in the task numbers.
        """

    @abstractmethod
    def commit_transaction(self, cursor: Any, topics: Collection[str] = ()) -> None:
        """Commit, and signal `topics` to any other processes."""

    @abstractmethod
    def is_database_failure(self, error: Exception) -> bool:
        """Return whether `error` is a failure of the database itself, rather than of one statement."""

    @abstractmethod
    def is_connection_error(self, error: Exception) -> bool:
        """Return whether a new connection may succeed after `error`."""

    @abstractmethod
    def may_have_committed(self, error: Exception) -> bool:
        """Return whether a commit that raised `error` may still have taken effect."""

    @abstractmethod
    def to_persistence_error(self, error: Exception) -> PersistenceError:
        """Return the user-facing error for a failure that changed nothing."""

    @abstractmethod
    def prepare_upgrade(self, connection: Connection, revision: str) -> None:
        """Prepare a non-empty store for a safe migration to `revision`. The caller holds the write lock."""

    @abstractmethod
    def require_unused(self, connection: Connection, consequence: str) -> None:
        """Raise StartupError if a bot with another home directory is using the database.

        Otherwise prevent any from starting until the transaction ends.
        """

    @abstractmethod
    def load_rows(self, connection: Connection, table: Table, rows: Iterable[Sequence[Any]]) -> None:
        """Insert complete `rows` into `table`. They may be in any order."""

    @abstractmethod
    def get_last_ids(self, connection: Connection) -> dict[str, int]:
        """Return the highest id that each table has ever allocated, even if that row was deleted."""

    @abstractmethod
    def set_last_ids(self, connection: Connection, last_ids: Mapping[str, int]) -> None: ...

    def list_credential_files(self) -> list[Path]:
        """Return the files outside the home directory that grant access to the database."""
        return []

    def begin_transaction(self, cursor: Any, *, writing: bool) -> None:
        for statement in self.begin_write_statements if writing else [self.begin_read_statement]:
            cursor.execute(statement)
        if writing:
            self.flush_statements(cursor)

    @contextmanager
    def open_transaction(
        self, settings: Settings, now: datetime, *, writing: bool = False
    ) -> Iterator[Transaction]:
        """Open one transaction, for a program without a `Store`. Commits unless the block raises."""
        with closing(self.create_connection(writing=writing)) as connection:
            cursor = connection.cursor()
            self.begin_transaction(cursor, writing=writing)
            tx = Transaction(cursor, self.engine.dialect, now, settings)
            yield tx
            self.commit_transaction(cursor, tx.topics)

    @contextmanager
    def open_engine_transaction(self, *, writing: bool = False) -> Iterator[Connection]:
        """Open one transaction on `engine`. SQLite does not enforce foreign keys in it."""
        with self.engine.connect() as connection:
            for statement in self.begin_write_statements if writing else [self.begin_read_statement]:
                connection.exec_driver_sql(statement)
            yield connection
            connection.commit()


class DatabaseSession(Protocol):
    """The session that registers a process with a shared database."""

    async def send_heartbeat(self, *, try_leader_lock: bool) -> bool:
        """Keep the session alive, and return whether this process holds the leader lock."""

    async def forward_notifications(self, notifier: TopicNotifier, duration_seconds: float) -> None:
        """Forward the topics that other processes signal to `notifier`, for `duration_seconds`."""


class DuplicateHostError(StartupError):
    def __init__(self, host: str) -> None:
        super().__init__(
            f"Another running process is also named {host}.",
            "If this home directory is a copy of that process's, delete the copy's jobs directory and owner.token.",
        )


class SharedDatabase(Database):
    is_shared = True

    @abstractmethod
    def open_session(self, host: str) -> AbstractAsyncContextManager[DatabaseSession]:
        """Open the session of `host`.

        Raises PersistenceError, on entry or later, if the database is unreachable.
        """

    @abstractmethod
    def filter_connected_hosts(self, tx: Transaction, hosts: Collection[str]) -> set[str]:
        """Return those of `hosts` that currently have a session."""


class ConnectionRetryPolicy:
    """Retries on connection errors, such as during a restart of the database server.

    All callers share one deadline, `_RETRY_TIMEOUT_SECONDS` after the outage starts, so that queued operations do
    not each wait for a full timeout.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._deadline: float | None = None
        self._is_disabled = False

    def disable_retries(self) -> None:
        """Stop retrying, because the bot is shutting down."""
        self._is_disabled = True

    def call_with_retry[R](self, operation: Callable[[], R]) -> R:
        """Call `operation` until it succeeds, raises a non-connection error, or the deadline passes.

        `operation` must be safe to repeat, and must discard a connection that has failed.
        """
        is_first_attempt = True
        while True:
            try:
                result = operation()
            except Exception as error:
                if not self._database.is_connection_error(error):
                    self._deadline = None
                    raise
                # The first failure may only be a stale connection from an earlier outage.
                if not is_first_attempt:
                    deadline = self._deadline = self._deadline or time.monotonic() + _RETRY_TIMEOUT_SECONDS
                    if self._is_disabled or time.monotonic() > deadline:
                        raise
                    time.sleep(_RETRY_INTERVAL_SECONDS)
                is_first_attempt = False
            else:
                self._deadline = None
                return result
