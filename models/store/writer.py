"""The single write connection. Pending writes commit as one batch, with one sync to disk."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from crewboard.models.core.errors import CrewboardError, OutcomeUnknownError, ShuttingDownError
from crewboard.models.store.database import ConnectionRetryPolicy, Database
from crewboard.models.store.signals import TopicNotifier
from crewboard.models.store.transaction import QueryCache, Transaction

_MAX_BATCH_SIZE = 200


@dataclass(slots=True)
class _WriteRequest:
    transaction_function: Callable[[Transaction], Any]
    future: asyncio.Future[Any]
    result: Any = None
    error: Exception | None = None
    topics: set[str] = field(default_factory=set)


class BatchWriter:
    def __init__(
        self,
        database: Database,
        create_transaction: Callable[[Any, QueryCache], Transaction],
        notifier: TopicNotifier,
        retry_policy: ConnectionRetryPolicy,
    ) -> None:
        self._database = database
        self._retry_policy = retry_policy
        self._create_transaction = create_transaction
        self._notifier = notifier
        self._loop = asyncio.get_running_loop()
        self._connection: Any = database.create_connection(writing=True)
        self._submitted: list[_WriteRequest] = []
        self._queue: SimpleQueue[_WriteRequest | None] = SimpleQueue()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run_write_loop, name="store-writer", daemon=True)
        self._thread.start()

    def submit_write(self, transaction_function: Callable[[Transaction], Any]) -> asyncio.Future[Any]:
        if self._is_closed:
            raise ShuttingDownError
        request = _WriteRequest(transaction_function, self._loop.create_future())
        # If woken immediately, the writer thread would contend for the GIL while the event loop reads the next request.
        if not self._submitted:
            self._loop.call_soon(self._flush_submitted)
        self._submitted.append(request)
        return request.future

    async def close(self) -> None:
        """Commit all submitted writes, then stop the thread and disconnect."""
        self._is_closed = True
        self._flush_submitted()
        self._queue.put(None)
        await asyncio.to_thread(self._thread.join)
        self._close_connection()

    def _flush_submitted(self) -> None:
        submitted, self._submitted = self._submitted, []
        for request in submitted:
            self._queue.put(request)

    def _run_write_loop(self) -> None:
        while first_request := self._queue.get():
            batch = [first_request]
            self._fill_batch(batch)
            self._commit_batch(batch)
            self._loop.call_soon_threadsafe(self._resolve_futures, batch)

    def _commit_batch(self, batch: list[_WriteRequest]) -> None:
        """Apply and commit `batch`. Writes that arrive meanwhile join it instead of waiting for its sync."""
        is_committing = False
        try:
            cursor = self._retry_policy.call_with_retry(self._start_transaction)
            query_cache = QueryCache()
            for request in batch:
                if not request.future.cancelled():
                    self._apply_write(cursor, request, query_cache)
                self._fill_batch(batch)
            is_committing = True
            topics = {topic for request in batch for topic in request.topics}
            self._database.commit_transaction(cursor, topics)
        except Exception as error:
            self._reset_connection()
            is_outcome_unknown = is_committing and self._database.may_have_committed(error)
            for request in batch:
                if is_outcome_unknown:
                    request.error = OutcomeUnknownError()
                else:
                    request.error = self._database.to_persistence_error(error)

    def _start_transaction(self) -> Any:
        try:
            self._connection = self._connection or self._database.create_connection(writing=True)
            cursor = self._connection.cursor()
            self._database.begin_transaction(cursor, writing=True)
        except Exception:
            self._reset_connection()
            raise
        return cursor

    def _reset_connection(self) -> None:
        # A new connection also finds the new primary if this server has become a standby.
        if self._database.is_shared:
            self._close_connection()
        else:
            with suppress(Exception):
                self._connection.rollback()

    def _close_connection(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _fill_batch(self, batch: list[_WriteRequest]) -> None:
        while len(batch) < _MAX_BATCH_SIZE and not self._queue.empty():
            request = self._queue.get()
            if request is None:
                self._queue.put(None)  # Leave the stop sentinel for `_run_write_loop`.
                return
            batch.append(request)

    def _apply_write(self, cursor: Any, request: _WriteRequest, query_cache: QueryCache) -> None:
        tx = self._create_transaction(cursor, query_cache)
        cursor.execute("SAVEPOINT work")
        try:
            try:
                request.result = request.transaction_function(tx)
            finally:
                self._database.flush_statements(cursor)
        except Exception as error:
            if self._database.is_database_failure(error):
                raise
            request.error = error
            if not (isinstance(error, CrewboardError) and error.keep_changes):
                cursor.execute("ROLLBACK TO work")
                query_cache.clear_entries()
                self._database.rollback_sequences(cursor, tx.first_ids)
                tx.topics.clear()
        cursor.execute("RELEASE work")
        request.topics = tx.topics

    def _resolve_futures(self, batch: list[_WriteRequest]) -> None:
        for request in batch:
            self._notifier.publish_topics(request.topics)
            if request.future.cancelled():
                continue
            if request.error:
                request.future.set_exception(request.error)
            else:
                request.future.set_result(request.result)
