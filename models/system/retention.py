"""Deletion of expired rows. Tasks, attempts and events are never deleted."""

from datetime import timedelta
from typing import Any

from sqlalchemy import Column, ColumnElement, bindparam, delete, exists, select, tuple_

from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.members import INVITATION, SIGN_IN_CODE, WEB_SESSION
from crewboard.models.tables.messages import CHAT_MESSAGE, LONG_BUTTON, OUTBOX, WEB_CHAT_MESSAGE
from crewboard.models.tables.system import IDEMPOTENCY_RECORD, PASS_RUN

# Rows are deleted in batches, so that other writes never wait long.
DELETE_BATCH_SIZE = 2000

_newer_pass_run = PASS_RUN.alias("newer")
_is_superseded = exists().where(
    _newer_pass_run.c.name == PASS_RUN.c.name, _newer_pass_run.c.schedule_key > PASS_RUN.c.schedule_key
)


def _build_expiry_statement(column: Column[Any], *conditions: ColumnElement[bool]) -> Statement[None]:
    primary_key = column.table.primary_key.columns
    batch = (
        select(*primary_key)
        .where(column < bindparam("cutoff"), *conditions)
        .limit(DELETE_BATCH_SIZE)
        .correlate(None)
    )
    return Statement(delete(column.table).where(tuple_(*primary_key).in_(batch)))


_RETENTION_RULES = (
    (_build_expiry_statement(IDEMPOTENCY_RECORD.c.at), timedelta(days=7)),
    (_build_expiry_statement(OUTBOX.c.sent_at), timedelta(days=14)),
    (_build_expiry_statement(CHAT_MESSAGE.c.sent_at), timedelta(days=90)),
    (_build_expiry_statement(LONG_BUTTON.c.sent_at), timedelta(days=90)),
    (_build_expiry_statement(WEB_CHAT_MESSAGE.c.at), timedelta(days=14)),
    (_build_expiry_statement(SIGN_IN_CODE.c.expires_at), timedelta(0)),
    (_build_expiry_statement(WEB_SESSION.c.expires_at), timedelta(0)),
    (_build_expiry_statement(INVITATION.c.expires_at), timedelta(0)),
    # The latest scheduled run of a pass is kept at any age: it records that the pass is not due.
    (
        _build_expiry_statement(PASS_RUN.c.finished_at, PASS_RUN.c.schedule_key.is_(None) | _is_superseded),
        timedelta(days=14),
    ),
)


def delete_expired_batch(tx: Transaction) -> int:
    return sum(
        tx.execute_statement_returning(statement, cutoff=tx.now - retention_period)
        for statement, retention_period in _RETENTION_RULES
    )
