"""`crewboard init` and `doctor`: commands that configure and check this machine."""

import sys
from typing import Annotated

from crewboard.bot.cli.commands.output import print_json, print_result
from crewboard.bot.cli.parser import Options
from crewboard.bot.client.errors import EXIT_FAILURE
from crewboard.bot.home import Home
from crewboard.bot.operations.framework import Arg, NoParams, Params
from crewboard.bot.presentation.terminal import render_terminal_text
from crewboard.bot.setup.config_file import ConfigFile
from crewboard.bot.setup.prompts import SetupPrompter
from crewboard.bot.setup.service_file import prompt_for_service
from crewboard.bot.setup.wizard import SETUP_STEPS, find_overriding_variable
from crewboard.scheduler.sandbox.sandbox import probe_sandbox
lazy from crewboard.bot.setup.doctor import Level, run_checks
lazy from crewboard.bot.setup.doctor_checks import CHECKS


class InitParams(Params):
    token: Annotated[
        str | None,
        Arg("The token from @BotFather; - reads it from standard input", metavar="TOKEN", free_text=True),
    ] = None
    timezone: Annotated[str | None, Arg("Your time zone, such as Europe/Paris", metavar="ZONE")] = None
    repo: Annotated[str | None, Arg("A git repository for slices to work on", metavar="DIR")] = None
    branch: Annotated[str | None, Arg("The branch that approved work lands on", metavar="NAME")] = None
    check: Annotated[str | None, Arg("A command that every slice must keep passing", metavar="CMD")] = None
    agent: Annotated[
        str | None,
        Arg(
            "The program that plans, works and reviews: claude, codex, gemini, opencode or aider",
            metavar="KIND",
        ),
    ] = None
    service: Annotated[
        str | None,
        Arg("Write a file that runs the bot as a service: yes, no, systemd or launchd", metavar="KIND"),
    ] = None
    offline: Annotated[bool, Arg("Save the token without checking it with Telegram")] = False
    yes: Annotated[bool, Arg("Do not prompt, and leave omitted settings unchanged", short="-y")] = False


def run_init(params: InitParams, options: Options) -> int:
    """Connect Telegram, and choose your time zone, repository and agent program.

    It prompts for omitted options, and leaves the rest of config.toml unchanged.
    """
    home = Home.from_environment()
    home.create_directories()
    config = ConfigFile(home.config_path)
    prompter = SetupPrompter(config, dict(params), interactive=sys.stdin.isatty() and not params.yes)
    for run_step in SETUP_STEPS:
        run_step(prompter)
    service = prompt_for_service(prompter, home)
    config.save_changes()

    settings = config.build_settings()
    overridden = {key: variable for key in config.changes if (variable := find_overriding_variable(key))}
    result = {
        "config": str(config.path),
        "changed": list(config.changes),
        "overridden": overridden,
        "timezone": str(settings.timezone),
        "has_token": settings.telegram.token is not None,
        "token_variable": find_overriding_variable("telegram.token"),
        "projects": {
            name: {"repo": str(project.repo), "check": project.check}
            for name, project in settings.projects.items()
        },
        "agents": {
            name: {"kind": agent.kind, "roles": agent.roles} for name, agent in settings.agents.items()
        },
        "service": service and service.write(),
        "sandbox": probe_sandbox(settings.sandbox).model_dump(),
        "username": None,
        "running": home.get_running_pid() is not None,
    } | prompter.summary_data
    prompter.print_message("")
    return print_result(options, "init/done", result)


def run_doctor(params: NoParams, options: Options) -> int:
    """Check the setup, and get the remedy for each fault.

    It changes nothing, and is safe beside a running bot. A fault makes the exit status 1.
    """
    findings = run_checks(Home.from_environment(), CHECKS)
    faults = [finding for finding in findings if finding.level is Level.FAULT]
    if options.json:
        print_json({"healthy": not faults, "findings": findings})
    elif visible_findings := faults if options.quiet else findings:
        print(render_terminal_text("doctor/report", findings=visible_findings, fault_count=len(faults)))
    return EXIT_FAILURE if faults else 0
