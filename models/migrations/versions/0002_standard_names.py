"""Rename tables, columns, enum values and stored JSON keys, and merge a task's two action columns."""

import json
import re
from itertools import batched
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_TABLE_NAMES = {
    "closed_tally": "closed_task_counter",
    "fact": "system_value",
    "follow_up": "deferred_reply",
    "imported": "import_record",
    "job_tally": "job_counter",
    "pane_message": "web_chat_message",
    "receipt": "idempotency_record",
}

_COLUMN_NAMES = {
    "agent_run": {
        "ending": "outcome",
        "is_unaccounted": "awaits_late_result",
        "quoted": "prompt_json_digests",
        "round": "generation",
    },
    "agent_state": {"is_priced": "reports_cost", "resting_until": "cooldown_until", "trouble": "error"},
    "chat_message": {"asked": "prompted_member", "slot": "message_key"},
    "closed_task_counter": {"tasks": "task_count"},
    "deferred_reply": {"until": "expires_at"},
    "discarded_log": {"folder": "directory_name"},
    "host": {"abandoned": "abandoned_job_ids"},
    "import_record": {"likeness": "fingerprint", "parts": "part_count", "whole": "is_complete"},
    "job": {"tell": "notify_member"},
    "job_counter": {"jobs": "job_count"},
    "outbox": {"reader": "recipient", "slot": "message_key"},
    "pass_run": {"slot": "schedule_key"},
    "plan": {
        "let_through_at": "activated_at",
        "logged_event": "last_logged_event_id",
        "settled": "is_finalized",
    },
    "queue": {"on_since": "enabled_at", "shown": "message_digest", "slot": "message_key"},
    "recurrence": {"made": "created_count", "slot": "schedule_key", "slot_at": "last_due_at"},
    "shared_output": {"arrived": "received_at"},
    "task": {
        "chore": "pending_action",
        "errors": "consecutive_error_count",
        "forgiven_up_to": "attempts_reset_after",
        "round": "generation",
    },
    "web_chat_message": {"slot": "message_key"},
    "worker": {"listening_until": "polling_until", "place": "home_id"},
}

# SQLite cannot rename an index. Each entry is the new name, the table, the columns and the condition.
_INDEXES = {
    "ix_chat_message_slot": (
        "ix_chat_message_message_key",
        "chat_message",
        ["message_key"],
        "message_key IS NOT NULL",
    ),
    "ix_imported_at": ("ix_import_record_at", "import_record", ["at"], None),
    "ix_imported_source": ("ix_import_record_source", "import_record", ["source"], "source IS NOT NULL"),
    "ix_outbox_slot": ("ix_outbox_message_key", "outbox", ["message_key"], "message_key IS NOT NULL"),
    "ix_pane_message_at": ("ix_web_chat_message_at", "web_chat_message", ["at"], None),
    "ix_pane_message_chat": ("ix_web_chat_message_chat", "web_chat_message", ["chat_id", "id"], None),
    "ix_pane_message_slot": (
        "ix_web_chat_message_message_key",
        "web_chat_message",
        ["message_key"],
        "message_key IS NOT NULL",
    ),
    "ix_receipt_at": ("ix_idempotency_record_at", "idempotency_record", ["at"], None),
    "ix_task_chore": ("ix_task_pending_action", "task", ["pending_action"], "pending_action IS NOT NULL"),
}

_TEMPLATE_NAMES = {
    "family": "subcommands",
    "notices/allowance_used": "notices/write_limit_reached",
    "notices/contest": "notices/competition_won",
    "refusal": "error",
    "stranger": "non_member",
}

_COLUMN_VALUES = {
    ("agent_run", "outcome"): {"cut_short": "aborted", "put_off": "deferred"},
    ("attempt", "outcome"): {"put_off": "deferred"},
    ("outbox", "delivery"): {"settle": "finalize"},
    ("outbox", "template"): _TEMPLATE_NAMES,
    ("system_value", "name"): {
        "budget_announced": "budget_escalated",
        "evening_list": "review_summary",
        "stalls_told": "stalls_notified",
        "strangers_answered": "non_member_replies",
    },
    ("web_chat_message", "template"): _TEMPLATE_NAMES,
    ("worker", "presence"): {"here": "connected", "left": "disconnected"},
}

# The columns that hold serialized views, with the primary key of their table.
_JSON_COLUMNS = {
    ("attempt", "proof"): ["task_id", "number"],
    ("deferred_reply", "first_result"): ["key"],
    ("host", "loops"): ["name"],
    ("idempotency_record", "result"): ["key"],
    ("outbox", "data"): ["id"],
    ("system_value", "value"): ["name"],
    ("web_chat_message", "data"): ["id"],
}

# Stored JSON does not name its type, so an object is recognized by a set of keys that no other type has.
_KEY_NAMES_BY_SIGNATURE = {
    ("agents_keep_off",): {"agents_keep_off": "agents_excluded"},
    ("assignment", "quoted"): {"quoted": "prompt_json_digests"},
    ("carries", "checks"): {"carries": "included_task_ids"},
    ("chasing", "task"): {"chasing": "is_reminder"},
    ("command", "on", "round"): {"round": "generation"},
    ("commission", "salt"): {"commission": "work_spec"},
    ("complaint", "why_off"): {"complaint": "error_message", "why_off": "disabled_reason"},
    ("differs_in", "leads"): {"differs_in": "differing_sections", "leads": "is_leader"},
    ("earlier_commit",): {"earlier_commit": "start_commit"},
    ("every", "made"): {"made": "created_count"},
    ("last_good", "trouble"): {
        "last_good": "last_success_at",
        "trouble": "error",
        "trouble_since": "error_since",
    },
    ("let_through",): {"let_through": "is_active"},
    ("not_whole",): {"not_whole": "incomplete"},
    ("resting_until", "trouble"): {"resting_until": "cooldown_until", "trouble": "error"},
    ("slot",): {"slot": "message_key"},
    ("verdict", "was_read"): {"was_read": "is_valid"},
}
_CHECK_TARGETS = {
    "the base": "base",
    "the merge": "merge",
    "the work": "work",
    "the work with the tests as they were": "old_tests",
}
_EXIT_DESCRIPTION_PATTERN = re.compile(r"exited (\d+)")
# These hold the user's own JSON, whose keys can match a signature by chance.
_USER_DATA_KEYS = ("metadata", "params")
_ROW_BATCH_SIZE = 500


def upgrade() -> None:
    for name in (*_INDEXES, "ix_task_errand"):
        op.drop_index(name)
    for old_name, new_name in _TABLE_NAMES.items():
        op.rename_table(old_name, new_name)
    for table, column_names in _COLUMN_NAMES.items():
        for old_name, new_name in column_names.items():
            op.alter_column(table, old_name, new_column_name=new_name)

    # No task had both a `chore` and an `errand`.
    op.execute("UPDATE task SET pending_action = errand WHERE errand IS NOT NULL")
    op.drop_column("task", "errand")

    for name, table, columns, condition in _INDEXES.values():
        where = sa.text(condition) if condition else None
        op.create_index(name, table, columns, sqlite_where=where, postgresql_where=where)
    for (table, column), values in _COLUMN_VALUES.items():
        for old_value, new_value in values.items():
            op.execute(f"UPDATE {table} SET {column} = '{new_value}' WHERE {column} = '{old_value}'")
    for (table, column), primary_key in _JSON_COLUMNS.items():
        _convert_json_column(table, column, primary_key)


def _convert_json_column(table_name: str, column_name: str, key_names: list[str]) -> None:
    """Apply `convert_json` to a column in batches, so that a large store needs little memory."""
    connection = op.get_bind()
    table = sa.table(table_name, *map(sa.column, [*key_names, column_name]))
    column = table.c[column_name]
    key_columns = [table.c[name] for name in key_names]
    select_texts = sa.select(sa.cast(column, sa.Text), *key_columns).where(
        sa.tuple_(*key_columns).in_(sa.bindparam("keys", expanding=True))
    )
    condition = " AND ".join(f"{name} = :{name}" for name in key_names)
    update_text = sa.text(f"UPDATE {table_name} SET {column_name} = :text WHERE {condition}")

    all_keys = connection.execute(sa.select(*key_columns).where(column.is_not(None))).all()
    for keys in batched(map(tuple, all_keys), _ROW_BATCH_SIZE, strict=False):
        updates = []
        for text, *key in connection.execute(select_texts, {"keys": keys}).all():
            value = json.loads(text)
            if (converted_value := convert_json(value)) != value:
                converted_text = json.dumps(converted_value, ensure_ascii=False, separators=(",", ":"))
                updates.append(dict(zip(key_names, key, strict=True), text=converted_text))
        if updates:
            connection.execute(update_text, updates)


def convert_json(value: Any) -> Any:
    """Return `value`, a serialized view of format 0001, with the keys and enum values of format 0002."""
    if isinstance(value, list):
        return [convert_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    key_names: dict[str, str] = {}
    for signature, names in _KEY_NAMES_BY_SIGNATURE.items():
        if all(key in value for key in signature):
            key_names |= names
    converted = {key_names.get(key, key): _convert_field(key, item) for key, item in value.items()}
    if "round" in key_names:
        converted["on"] = _CHECK_TARGETS.get(str(converted["on"]))
        exit_match = _EXIT_DESCRIPTION_PATTERN.fullmatch(str(converted.get("ending")))
        converted["exit_code"] = int(exit_match[1]) if exit_match else None
    if converted.get("outcome") == "put_off":
        converted["outcome"] = "deferred"
    if "agents" in converted and converted.get("state") == "left":
        converted["state"] = "disconnected"
    if "chore" in converted and "errand" in converted:
        chore, errand = converted.pop("chore"), converted.pop("errand")
        converted["pending_action"] = errand or chore
    return converted


def _convert_field(key: str, value: Any) -> Any:
    if key in _USER_DATA_KEYS:
        return value
    # The keys of this mapping are queue names, which users choose.
    if key == "queues" and isinstance(value, dict):
        return {name: convert_json(report) for name, report in value.items()}
    return convert_json(value)
