"""The TLS context for outgoing requests."""

from functools import cache
from ssl import SSLContext

import httpx


@cache
def get_ssl_context() -> SSLContext:
    """Return a shared context. httpx would reload the certificates per client, blocking for 20 ms or more."""
    return httpx.create_ssl_context()
