"""Runs the quickstart verbatim: its commands, chat message, buttons and documented output."""

import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.clients import CREWBOARD, build_clean_environment
from tests.support.telegram.users import TelegramUser
from tests.support.terminal import Terminal
from tests.support.wait_utils import TIMEOUT_SECONDS, wait_until

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs" / "quickstart.md"
STEP_PATTERN = re.compile(
    r"^\$ (?P<command>.+)\n(?P<shown>(?:[^$`\n].*\n)*)|^```chat\n(?P<message>[^`]+)|Tap \*\*(?P<button>[^*]+)\*\*",
    re.MULTILINE,
)
EXIT_STATUS_MARKER = "exit status: "


class QuickstartRunner:
    def __init__(self, telegram, directory, exit_stack):
        self.telegram, self.exit_stack = telegram, exit_stack
        self.telegram_user = TelegramUser(telegram, "owner")
        self.environment = build_clean_environment(
            directory, CREWBOARD_SERVER__PORT="0", CREWBOARD_TELEGRAM__API_URL=telegram.url
        )
        self.environment["PATH"] = f"{Path(CREWBOARD).parent}:{self.environment['PATH']}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.shell = exit_stack.enter_context(
            subprocess.Popen(["sh"], env=self.environment, cwd=directory, text=True, bufsize=1, **pipes)
        )

    def run_command(self, command):
        if command == "crewboard init":
            return self._run_init()
        if command == "crewboard run":
            return self._start_bot_and_join()
        self.shell.stdin.write(f"{command} </dev/null; echo {EXIT_STATUS_MARKER}$?\n")
        output = ""
        while not (line := self.shell.stdout.readline()).startswith(EXIT_STATUS_MARKER):
            assert line, output
            output += line
        assert line == f"{EXIT_STATUS_MARKER}0\n", output
        return output

    def click_button(self, label):
        def find_message():
            return next(
                (m for m in self.telegram_user.messages if any(label in text for text in m.buttons)), None
            )

        button_message = wait_until(find_message, f"the button {label}")
        assert not self.telegram_user.click_button(button_message, label)
        if label == "Plan now":
            self.telegram_user.wait_for_message("0/2")

    def _run_init(self):
        with Terminal(self.environment, "init") as terminal:
            terminal.answer_prompt("without Telegram): ", self.telegram.token)
            terminal.answer_prompt("default: UTC): ", "Europe/Paris")
            terminal.answer_prompt("Repository directory (", "skip")
            assert terminal.wait_for_exit() == 0
            return terminal.screen

    def _start_bot_and_join(self):
        self.bot = self.exit_stack.enter_context(Terminal(self.environment, "run"))
        link = wait_until(lambda: re.search(r"\?start=(\w+)\s", self.bot.screen), "the owner's link")
        self.telegram_user.push_message(f"/start {link[1]}")
        self.telegram_user.wait_for_message("Welcome")
        return self.bot.screen


def test_quickstart_runs_from_bot_token_to_first_digest(telegram, tmp_path):
    with ExitStack() as exit_stack:
        runner = QuickstartRunner(telegram, tmp_path, exit_stack)
        for step in STEP_PATTERN.finditer(PAGE.read_text(encoding="utf-8")):
            if step["command"]:
                output = runner.run_command(step["command"])
                assert all(line in output for line in step["shown"].splitlines()), output
            elif step["message"]:
                runner.telegram_user.push_message(step["message"].strip())
            else:
                runner.click_button(step["button"])
        assert "Add the cart" in runner.telegram_user.wait_for_message("1 finished").text
        runner.bot.process.terminate()
        assert runner.bot.process.wait(TIMEOUT_SECONDS) == 0
