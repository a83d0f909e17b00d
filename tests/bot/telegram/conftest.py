from tests.support.telegram.fixtures import owner, short_backoff, team, worker

__all__ = ["owner", "short_backoff", "team", "worker"]
