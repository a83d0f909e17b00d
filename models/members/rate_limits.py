"""Rate limits on members' writes and on replies to non-members."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from crewboard.models.core.enums import Actor
from crewboard.models.core.errors import TooManyRequestsError
from crewboard.models.messages import outbox
from crewboard.models.store import Transaction
from crewboard.models.system.state import get_system_value, set_system_value
from crewboard.models.tables.messages import MessagePurpose

# Each multiple of this many characters in a request counts as one additional change.
CHARACTERS_PER_CHANGE = 1000
_DAY = timedelta(days=1)
_EXEMPT_OPERATIONS = frozenset(
    # The attempt limit bounds these, and finished work must never be rejected.
    {"claim", "report", "verify"}
    # A heartbeat stores nothing new, and rejecting it would expire the lease.
    | {"heartbeat"}
    # Blocked work must reach a person, and a slice cannot ask again until it is answered.
    | {"ask"}
    # These are the ways to stop a runaway loop.
    | {"pause", "member remove", "member token"}
    # An import is idempotent: it adds each task once.
    | {"transfer add", "transfer link"}
)

MAX_NON_MEMBER_REPLIES_PER_CHAT = 5
MAX_NON_MEMBER_REPLIES = 200
_NON_MEMBER_REPLIES_KEY = "non_member_replies"


@dataclass(slots=True)
class _TokenBucket:
    remaining: float
    updated_at: datetime
    team_notified_at: datetime | None = None


class WriteRateLimiter:
    """A daily limit on each member's writes, so that a program in a tight loop cannot fill the store.

    Each member has a token bucket that permits any burst size and refills evenly over a day. Buckets are kept in
    memory, since a database row would slow every write. Not thread-safe: use only in write transactions, which are
    serialized.
    """

    def __init__(self) -> None:
        self._buckets: dict[str, _TokenBucket] = {}

    @staticmethod
    def is_rate_limited(operation: str) -> bool:
        return operation not in _EXEMPT_OPERATIONS

    def check_limit(self, tx: Transaction, actor: Actor) -> None:
        budget = tx.settings.budget
        daily_limit = budget.agent_changes_per_day if actor.is_agent else budget.person_changes_per_day
        if (bucket := self._buckets.get(actor.name)) is None:
            bucket = self._buckets[actor.name] = _TokenBucket(daily_limit, tx.now)
        refill = daily_limit * max((tx.now - bucket.updated_at) / _DAY, 0)
        bucket.remaining = min(bucket.remaining + refill, daily_limit)
        bucket.updated_at = tx.now
        if bucket.remaining < 1:
            raise _report_limit_exceeded(tx, actor, bucket, daily_limit)

    def charge_request(self, actor: Actor, character_count: int) -> None:
        self._buckets[actor.name].remaining -= 1 + character_count // CHARACTERS_PER_CHANGE


def try_acquire_non_member_reply(tx: Transaction, chat_id: int) -> bool:
    """Count one reply to `chat_id` and return True, unless this hour's limit has been reached.

    These replies share Telegram's rate limits with the replies to members.
    """
    hour = f"{tx.now:%Y-%m-%d %H}"
    usage = get_system_value(tx, _NON_MEMBER_REPLIES_KEY)
    chat_ids = usage["chats"] if usage and usage["hour"] == hour else []
    if len(chat_ids) >= MAX_NON_MEMBER_REPLIES or chat_ids.count(chat_id) >= MAX_NON_MEMBER_REPLIES_PER_CHAT:
        return False
    set_system_value(tx, _NON_MEMBER_REPLIES_KEY, {"hour": hour, "chats": [*chat_ids, chat_id]})
    return True


def _report_limit_exceeded(
    tx: Transaction, actor: Actor, bucket: _TokenBucket, daily_limit: int
) -> TooManyRequestsError:
    setting = f"budget.{'agent' if actor.is_agent else 'person'}_changes_per_day"
    should_notify = bucket.team_notified_at is None or tx.now - bucket.team_notified_at >= _DAY
    if should_notify:
        bucket.team_notified_at = tx.now
        data = {"name": actor.name, "limit": daily_limit, "setting": setting}
        outbox.notify_team(tx, "notices/write_limit_reached", data, MessagePurpose.ALERT)
    return TooManyRequestsError(
        f"You have reached the limit of {daily_limit:,} changes a day. Claims, heartbeats and reports still work.",
        f"If this is a loop, stop it. If not, retry later, or ask an owner to raise {setting}.",
        keep_changes=should_notify,
    )
