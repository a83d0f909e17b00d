"""The store's public interface: asynchronous reads and writes on the database that the settings select."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, Concatenate

from pydantic import SecretStr

from crewboard.models.core.datetimes import Clock
from crewboard.models.core.errors import StartupError
from crewboard.models.settings import Settings
from crewboard.models.store.database import ConnectionRetryPolicy, Database
from crewboard.models.store.signals import TopicNotifier
from crewboard.models.store.sqlite import SQLite
from crewboard.models.store.transaction import QueryCache, Transaction
from crewboard.models.store.writer import BatchWriter

# The driver is an optional dependency, so its ImportError must wait for the first use.
lazy from crewboard.models.store.postgres import Postgres

_READER_THREAD_COUNT = 4


class Store:
    """Runs functions of a `Transaction` on dedicated threads. The database must already be migrated."""

    def __init__(self, database: Database, settings: Settings, clock: Clock) -> None:
        self.database = database
        self.settings = settings
        self.clock = clock
        self.notifier = TopicNotifier()
        self.retry_policy = ConnectionRetryPolicy(database)
        self._guard: Callable[[Transaction], None] | None = None
        self._writer = BatchWriter(database, self._create_transaction, self.notifier, self.retry_policy)
        self._reader_pool = ThreadPoolExecutor(_READER_THREAD_COUNT, thread_name_prefix="store-reader")
        self._idle_connections: list[Any] = []

    def copy_with_guard(self, guard: Callable[[Transaction], None]) -> Store:
        """Return a view of this store that calls `guard` before each write. `guard` may raise to reject it."""
        guarded_store = copy(self)
        guarded_store._guard = guard
        return guarded_store

    async def write[**P, R](
        self,
        transaction_function: Callable[Concatenate[Transaction, P], R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Run `transaction_function` atomically, and return its result once the commit is durable."""

        def run_guarded_function(tx: Transaction) -> R:
            if self._guard:
                self._guard(tx)
            return transaction_function(tx, *args, **kwargs)

        result: R = await self._writer.submit_write(run_guarded_function)
        return result

    async def read[**P, R](
        self,
        transaction_function: Callable[Concatenate[Transaction, P], R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Run `transaction_function` on one snapshot, which includes every write that has returned."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(
            self._reader_pool, self._read_with_retry, lambda tx: transaction_function(tx, *args, **kwargs)
        )

    async def close(self) -> None:
        self.retry_policy.disable_retries()
        await asyncio.to_thread(self._reader_pool.shutdown)
        self._close_idle_connections()
        await self._writer.close()

    def _create_transaction(self, cursor: Any, query_cache: QueryCache | None = None) -> Transaction:
        return Transaction(cursor, self.database.engine.dialect, self.clock(), self.settings, query_cache)

    def _read_with_retry[R](self, transaction_function: Callable[[Transaction], R]) -> R:
        try:
            return self.retry_policy.call_with_retry(lambda: self._read_once(transaction_function))
        except Exception as error:
            if self.database.is_database_failure(error):
                raise self.database.to_persistence_error(error) from error
            raise

    def _read_once[R](self, transaction_function: Callable[[Transaction], R]) -> R:
        connection = self._acquire_connection()
        try:
            cursor = connection.cursor()
            self.database.begin_transaction(cursor, writing=False)
            return transaction_function(self._create_transaction(cursor))
        finally:
            self._release_connection(connection)

    def _release_connection(self, connection: Any) -> None:
        try:
            connection.rollback()
        except Exception:
            # The cause of this connection's failure has probably broken the idle connections too.
            connection.close()
            self._close_idle_connections()
        else:
            self._idle_connections.append(connection)

    def _close_idle_connections(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle_connections.pop().close()

    def _acquire_connection(self) -> Any:
        try:
            return self._idle_connections.pop()
        except IndexError:
            return self.database.create_connection(writing=False)


def create_database(url: SecretStr | None, sqlite_path: Path) -> Database:
    if url is None:
        return SQLite(sqlite_path)
    try:
        return Postgres(url)
    except ImportError as error:
        raise StartupError(
            f"The PostgreSQL driver is not installed ({str(error).splitlines()[0]}).",
            "Install Crewboard with its postgres extra. In a clone: pip install '.[postgres]'",
        ) from None
