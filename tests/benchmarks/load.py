"""Concurrent REST clients. They share the CPU with the bot, so they use raw sockets."""

import asyncio
import time
from urllib.parse import urlsplit

import uvloop
from pydantic_core import from_json, to_json

from tests.benchmarks.backlog import WORKERS

CLIENT_COUNT = 16
OPERATIONS_PER_LIFECYCLE = 4


class Client:
    """One keep-alive HTTP connection."""

    @classmethod
    async def connect(cls, bot):
        client, address = cls(), urlsplit(bot.url)
        client._reader, client._writer = await asyncio.open_connection(address.hostname, address.port)
        return client

    async def post(self, token, path, **fields):
        body = to_json(fields)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
        self._writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        headers = await self._reader.readuntil(b"\r\n\r\n")
        length = int(headers.partition(b"content-length:")[2].partition(b"\r")[0])
        response = from_json(await self._reader.readexactly(length))
        assert response["ok"], response
        return response["data"]

    def close(self):
        self._writer.close()


def measure_lifecycle_rate(bot, count):
    """Run `count` slices through add, claim, report and verify. Return lifecycles per second."""
    owner, worker, numbers = bot.token, bot.issue_token(WORKERS[0]), iter(range(count))

    async def run_client():
        client = await Client.connect(bot)
        for number in numbers:
            task = await client.post(owner, "/api/tasks", title=f"Fix the export of invoice {number % 500}")
            path = f"/api/tasks/{task['id']}"
            await client.post(worker, f"{path}/claim")
            await client.post(worker, f"{path}/report", evidence="41 passed in 3.2 s")
            task = await client.post(owner, f"{path}/verify", approve=True)
            assert task["status"] == "completed"
        client.close()

    async def run_all_clients():
        started_at = time.perf_counter()
        await asyncio.gather(*(run_client() for _ in range(CLIENT_COUNT)))
        return count / (time.perf_counter() - started_at)

    return uvloop.run(run_all_clients())
