import asyncio

from crewboard.models.core.datetimes import get_system_time
from crewboard.scheduler.supervisor import TaskSupervisor


def test_failing_loop_is_reported_and_restarted():
    async def run_scenario():
        supervisor, errors_at_start, restarted = TaskSupervisor(get_system_time), [], asyncio.Event()

        async def fail_once():
            errors_at_start.append(supervisor.get_health("fragile").state.error)
            if len(errors_at_start) == 1:
                raise RuntimeError
            restarted.set()
            await asyncio.Event().wait()

        supervisor.start_loop("fragile", fail_once)
        await restarted.wait()
        await supervisor.stop()
        return errors_at_start

    assert asyncio.run(run_scenario()) == [
        None,
        "The fragile loop keeps failing (RuntimeError). See the log.",
    ]
