"""`crewboard demo`: runs the demo scenario in a temporary directory, and prints each scene."""

import asyncio
import io
import json
import sys
import tempfile
import webbrowser
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import uvloop

from crewboard.bot.app import start_services
from crewboard.bot.cli.parser import Options
from crewboard.bot.demo import scenario
from crewboard.bot.demo.scenario import DemoScenario
from crewboard.bot.home import Home
from crewboard.bot.operations.framework import Arg, Params
from crewboard.bot.presentation import Renderer
from crewboard.bot.shutdown import set_stop_signal_handler

_SCENE_PAUSE_SECONDS = 3


class DemoParams(Params):
    open: Annotated[bool, Arg("Afterwards, keep the bot running and open its web page")] = False
    fast: Annotated[bool, Arg("Do not pause between the scenes")] = False


def run_demo(params: DemoParams, options: Options) -> int:
    """Watch a simulated overnight run, in under a minute. It needs no token and no model.

    The bot, its store, git and the checks are real, and the agents are scripted. The demo runs in a temporary
    directory, and does not change your own board.
    """
    with tempfile.TemporaryDirectory(prefix="crewboard-demo-", ignore_cleanup_errors=True) as directory:
        uvloop.run(_run_demo_scenario(Path(directory).resolve(), params, options))
    return 0


async def _run_demo_scenario(directory: Path, params: DemoParams, options: Options) -> None:
    repository = directory / "shop"
    home = Home(directory / "home")
    stdout = sys.stdout
    settings = scenario.build_demo_settings(directory, repository)
    clock = scenario.DemoClock(settings.timezone)
    renderer = Renderer(settings, clock)

    async def print_scene(scene: str, **data: Any) -> None:
        text = renderer.render_terminal(f"demo/{scene}", data | {"now": clock()}, show_next_steps=False)
        if options.json:
            print(json.dumps({"scene": scene, "text": text}), file=stdout, flush=True)
        elif not options.quiet:
            print(f"{text}\n", file=stdout, flush=True)
            await asyncio.sleep(_SCENE_PAUSE_SECONDS if stdout.isatty() and not params.fast else 0)

    await scenario.create_demo_repository(repository)
    await print_scene("opening", repository=str(repository))
    # The bot's console output would duplicate the scenes, out of order.
    with redirect_stdout(io.StringIO()):
        async with start_services(home, settings, clock) as services:
            demo_scenario = DemoScenario(services, clock, repository, print_scene)
            await demo_scenario.run()
            if not params.open:
                await print_scene("closing")
                return
            clock.set_time(None)
            link = (await demo_scenario.call_operation("open")).link
            stop_requested = asyncio.Event()
            set_stop_signal_handler(stop_requested.set)
            await print_scene("still_running", link=link, home=str(home.directory))
            if stdout.isatty():
                await asyncio.to_thread(webbrowser.open, link)
            await stop_requested.wait()
