"""Defer no-op jobs, run them, and print the throughput in jobs per second."""

import asyncio
import sys
import time

import procrastinate

url, job_count, client_count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))


@app.task(name="nothing")
async def run_noop(number):
    pass


async def defer_jobs(numbers):
    for number in numbers:
        await run_noop.defer_async(number=number)


async def main():
    async with app.open_async():
        if not await app.check_connection_async():
            await app.schema_manager.apply_schema_async()
        numbers, started_at = iter(range(job_count)), time.perf_counter()
        await asyncio.gather(*(defer_jobs(numbers) for _ in range(client_count)))
        await app.run_worker_async(concurrency=client_count, wait=False)
        seconds = time.perf_counter() - started_at
        assert not list(await app.job_manager.list_jobs_async(status="todo"))
        print(job_count / seconds)


asyncio.run(main())
